"""The promises, under random steps. `make soak` keeps it up for ten minutes."""

import gc
import os
import time
from contextlib import closing

import psutil
import pytest

from tests.conftest import checked_daemon, shared_settings
from tests.support.census import census, countable
from tests.support.hardware import used_gpu_bytes
from tests.support.model import Model
from tests.support.processes import child, eventually


@pytest.fixture(scope="module")
def daemons(request):
    """Their own, since the model counts clients."""
    few = {"host_threads": 2, "max_streams": 3}  # So that their pools are soon full.
    with (
        countable(),
        checked_daemon(**few, **shared_settings(request.config, 0)) as here,
        checked_daemon(**few, **shared_settings(request.config, -1)) as there,
    ):
        yield here, there


@pytest.mark.parametrize("seed", range(3))
def test_every_byte_and_notification_follows_the_model(daemons, seed):
    with closing(Model(daemons, seed)) as model:
        for number in range(30):
            model.kill_a_process() if number % 10 == 5 else model.round()
    assert {type(None)} < model.outcomes
    for daemon in daemons:  # A loop that spins never sleeps.
        eventually(lambda: psutil.Process(daemon.pid).status() == psutil.STATUS_SLEEPING)


def holdings(daemons):
    """Once their clients have gone: what the daemons hold, and the GPU's used MiB."""
    for daemon in daemons:
        with daemon.connect() as ferry:
            eventually(lambda: len(ferry.status().clients) == 1 == ferry.status().mappings)
    processes = [psutil.Process(daemon.pid) for daemon in daemons]
    return {
        "MiB": sum(it.memory_info().rss - it.memory_info().shared for it in processes) >> 20,
        "objects": sum(census(daemon).total() for daemon in daemons),
        "descriptors": sum(it.num_fds() for it in processes),
        "threads": sum(it.num_threads() for it in processes),
        "GPU MiB": used_gpu_bytes() >> 20,
    }


@pytest.fixture
def busy_gpu():
    """With SOAK_BESIDE_GEMM set, another process multiplies matrices on the GPU meanwhile."""
    if "SOAK_BESIDE_GEMM" not in os.environ:
        yield
        return
    with child(multiply_for_ever) as process:
        assert process.hear() == "multiplying"
        yield
        assert process.poll() is None


def multiply_for_ever():
    import torch

    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    print("multiplying")
    while True:
        for _ in range(20):
            matrix @ matrix
        torch.cuda.synchronize()


@pytest.mark.timeout(0)
@pytest.mark.skipif("SOAK_SECONDS" not in os.environ, reason="takes long: run `make soak`")
def test_soak(daemons, busy_gpu):
    seconds, samples = float(os.environ["SOAK_SECONDS"]), []
    for seed in range(100, 110):
        until = time.monotonic() + seconds / 10
        with closing(Model(daemons, seed)) as model:
            while time.monotonic() < until:
                model.kill_a_process() if model.random.random() < 0.02 else model.round()
        transfers, model = model.notes, None
        gc.collect()
        samples.append(holdings(daemons))
        print(f"seed {seed}: {transfers} transfers; {samples[-1]}", flush=True)
    # Buffers, streams and threads are made on first use, so the first half is the baseline.
    slacks = {"MiB": 64, "objects": 2000, "descriptors": 8, "threads": 8, "GPU MiB": 64}
    for name, slack in slacks.items():
        assert samples[-1][name] <= max(sample[name] for sample in samples[:5]) + slack, name
