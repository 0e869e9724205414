import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from gpuferry import embedding
from tests.conftest import checked_daemon
from tests.support.hardware import Memory
from tests.support.nodes import free_address
from tests.support.proxy import Proxy

IN_GUEST = Path("/run/job/command").exists()
guest_only = pytest.mark.skipif(not IN_GUEST, reason="needs Soft-RoCE: run `make test-rdma`")

NEAR, FAR = "rxe0,rxe2", "rxe1,rxe3"
SETTINGS = {
    "rdma_window_bytes": 1 << 20,
    "rdma_queue_depth": 16,
    "rdma_ack_timeout": 15,
    "rdma_retry_seconds": 1,
    "peer_timeout": 60,
    "staging_bytes": 64 << 20,
    "tcp_sockets": 2,
}


def shell(*commands):
    for command in commands:
        subprocess.run(command.split(), check=True)


@contextmanager
def rdma_daemon(devices, prefix=(), **settings):
    shim = f"LD_PRELOAD={Path(__file__).parents[2]}/build/dma_buf.so"
    command = [*prefix, "env", shim, sys.executable, "-m", "tests.rdma.boundary"]
    with (
        mock.patch.object(embedding, "COMMAND", command),
        checked_daemon(**{**SETTINGS, "rdma_devices": devices, **settings}) as daemon,
    ):
        yield daemon


@contextmanager
def behind_a_proxy(devices):
    with Proxy() as proxy:
        proxy.upstream = free_address()
        with rdma_daemon(devices, listen=proxy.upstream, advertise=proxy.address) as daemon:
            yield proxy, daemon


@pytest.fixture(scope="session")
def pair():
    """Daemons take long to start in the guest, so most tests share these."""
    with rdma_daemon(NEAR) as here, behind_a_proxy(FAR) as (proxy, there):
        yield SimpleNamespace(here=here, there=there, proxy=proxy)


@pytest.fixture
def ends(pair):
    """Makes a full region on one daemon and an empty one on another."""
    with ExitStack() as stack:

        def make(size, devices=("cpu", "cpu"), here=pair.here, there=pair.there, shape=None):
            ferry, owner = (stack.enter_context(daemon.connect()) for daemon in (here, there))
            source, destination = Memory(size, devices[0], seed=1), Memory(size, devices[1])
            mine, owned = (
                ferry.register(source.view(shape)),
                owner.register(destination.view(shape)),
            )
            token = owned.share(write=True)
            theirs = ferry.open(token)

            def put(**options):
                receipt = ferry.put(mine, theirs, **options).wait(120)
                assert (source.read() == destination.read()).all()
                destination.write(source.read() * 0)
                return receipt

            return SimpleNamespace(**locals())

        yield make
