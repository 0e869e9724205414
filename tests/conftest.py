import atexit
import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

import gpuferry
from gpuferry._shared.gpu import driver
from tests.support import standin

os.environ["PYTHONPATH"] = os.pathsep.join(
    [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
)
try:
    driver.load()
except gpuferry.Unsupported:
    if os.environ.get("GPUFERRY_GPU_DRIVER"):
        raise  # A run that names its driver must not pass on another.
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ["STANDIN_MEMORY"] = tempfile.mkdtemp(prefix="standin-")
    atexit.register(shutil.rmtree, os.environ["STANDIN_MEMORY"])
    standin.install()

GPUS = [f"cuda:{gpu.ordinal}" for gpu in driver.load().gpus][:3]
DEVICES = ["cpu", "cuda:0"]
PAIRS = [(a, b) for a in DEVICES for b in DEVICES] + [("cuda:0", gpu) for gpu in GPUS[1:]]


def pytest_addoption(parser):
    parser.addoption(
        "--rdma",
        metavar="DEVICES/DEVICES",
        help="join the two shared daemons by RDMA alone, giving each these devices",
    )


def shared_settings(config, side):
    rdma = config.getoption("--rdma")
    if not rdma:
        # With this limit, tests of a few MiB cover windows, and smaller ones eager payloads.
        return {"transports": "local,tcp", "eager_bytes": 512 << 10}
    return {"transports": "local,rdma", "rdma_devices": rdma.split("/")[side]}


@pytest.fixture
def between(request):
    """The transport between the two shared daemons."""
    return "rdma" if request.config.getoption("--rdma") else "tcp"


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """More than the cores, as tests often wait. None on a real GPU, whose free memory some read."""
    return min(len(os.sched_getaffinity(0)) + 2, 12) if "STANDIN_MEMORY" in os.environ else 0


def pytest_report_header():
    return f"GPUs: {', '.join(gpu.name for gpu in driver.load().gpus)}"


@contextmanager
def checked_daemon(**settings):
    with gpuferry.embedded(**settings) as running:
        yield running
        _, found, rest = running.log().partition("Traceback")
        assert not found, rest[:6000]


@pytest.fixture(scope="session")
def shared_daemon(request):
    with gpuferry.embedded(**shared_settings(request.config, 0)) as running:
        yield running


@pytest.fixture
def daemon(shared_daemon):
    """One daemon serves most tests, so each also shows that the earlier ones did it no harm."""
    seen = len(shared_daemon.log())
    yield shared_daemon
    assert "Traceback" not in shared_daemon.log()[seen:], shared_daemon.log()[seen:]


@pytest.fixture(scope="session")
def second_daemon(request):
    with gpuferry.embedded(**shared_settings(request.config, -1)) as running:
        yield running


@pytest.fixture(params=["one node", "two nodes"])
def far_daemon(request, daemon):
    """The daemon of whoever owns the other side."""
    if request.param == "one node":
        yield daemon
        return
    far = request.getfixturevalue("second_daemon")
    seen = len(far.log())
    yield far
    assert "Traceback" not in far.log()[seen:], far.log()[seen:]


@pytest.fixture
def owner(far_daemon):
    with far_daemon.connect() as client:
        yield client


@pytest.fixture(params=["local", "grpc"])
def carrier(request):
    return request.param


def target(daemon, carrier):
    return daemon.run_dir if carrier == "local" else f"grpc+unix://{daemon.run_dir}/grpc.sock"


@pytest.fixture
def ferry(daemon):
    with daemon.connect() as client:
        yield client


@pytest.fixture
def other(daemon):
    with daemon.connect() as client:
        yield client


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=PAIRS, ids="-to-".join)
def devices(request):
    return request.param
