"""A pytest plug-in: a Ray cluster on loopback, and actors that each use a given daemon."""

import gc
import os
import tempfile
from pathlib import Path

import psutil
import pytest

# Ray reads these as it is imported. With clusters off, its address is 127.0.0.1, and it aims no
# socket outside to find one.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}

import ray
import torch


@ray.remote(num_cpus=0, enable_tensor_transport=True)
class Worker:
    def __init__(self, run_dir):
        os.environ["GPUFERRY_RUN_DIR"] = run_dir

    def call(self, function, *arguments):
        return function(*arguments)


class Actor:
    """A worker whose tasks are plain functions."""

    def __init__(self, run_dir, **options):
        gpus = 0.01 if torch.cuda.is_available() else 0
        self.handle = Worker.options(num_gpus=gpus, **options).remote(run_dir)

    def __call__(self, function, *arguments):
        return ray.get(self.handle.call.remote(function, *arguments), timeout=50)

    def offer(self, function, *arguments, transport="gpuferry"):
        """A reference to what the function returns, whose tensors stay in the actor."""
        return self.handle.call.options(tensor_transport=transport).remote(function, *arguments)


def made(reference):
    assert ray.wait([reference], timeout=50)[0]
    return reference


@pytest.fixture(scope="session")
def cluster(shared_daemon):
    with tempfile.TemporaryDirectory(prefix="ray-") as home:
        # Without this file Ray asks the clouds' metadata addresses where it runs, even when its
        # usage reports are off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ |= {"HOME": home, "GPUFERRY_RUN_DIR": shared_daemon.run_dir}
        ray.init(
            address="local",
            num_cpus=1,
            num_gpus=min(1, torch.cuda.device_count()),
            include_dashboard=False,
            object_store_memory=100 << 20,
            _temp_dir=home,
        )
        try:
            yield
            for process in psutil.Process().children(recursive=True):
                assert not addresses_of(process) - {"127.0.0.1", "::ffff:127.0.0.1", "::1"}, (
                    process.cmdline()
                )
        finally:
            gc.collect()
            ray.shutdown()


def addresses_of(process):
    try:
        return {end.ip for it in process.net_connections() for end in (it.laddr, it.raddr) if end}
    except psutil.NoSuchProcess:
        return set()
