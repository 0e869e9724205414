"""Staged windows over TCP grow to what the buffers of both daemons hold."""

import socket
from contextlib import ExitStack

import numpy as np
import pytest

from gpuferryd.config.settings import Settings
from gpuferryd.transports.staging.windows import host_buffer_bytes
from tests.conftest import checked_daemon
from tests.peers.test_peer_security import ask, connect, prove
from tests.support.hardware import Memory

MIB = 1 << 20
# Enough for windows that are longer than a GPU gathers at once.
ROWS = 340


@pytest.mark.parametrize(
    ("staging_bytes", "theirs", "window"),
    [
        ("512MiB", 28 * MIB, 28 * MIB),
        ("512MiB", 1 << 40, 28 * MIB),
        ("512MiB", 0, 14 * MIB),
        ("512MiB", 1, 14 * MIB),
        ("256MiB", 28 * MIB, 14 * MIB),
    ],
)
def test_a_grant_fits_the_buffers_of_both_ends(staging_bytes, theirs, window):
    size = 28 * 28 * MIB
    with ExitStack() as stack:
        daemon = stack.enter_context(checked_daemon(staging_bytes=staging_bytes))
        token = stack.enter_context(daemon.connect()).allocate(size).share(write=True)
        agreed = connect(daemon, buffer_bytes=theirs)
        messages, payloads = (
            stack.enter_context(prove(daemon, agreed.link, agreed.secret, role)) for role in (0, 1)
        )
        for sock in messages, payloads:
            sock.settimeout(None)
            sock.recv(32, socket.MSG_WAITALL)
        payloads.sendall(b"\1")  # It is ready.
        offer = {"put": True, "nbytes": size, "token": token, "staged": True}
        assert ask(messages, id=1, offer=offer).grant.end == window


def test_buffers_stay_small_where_no_socket_could_fill_them():
    assert host_buffer_bytes(Settings(transports="local,tcp")) == 28 * MIB
    assert host_buffer_bytes(Settings(transports="local,rdma")) == 14 * MIB


@pytest.mark.slow
@pytest.mark.parametrize("staging_there", ["512MiB", "32MiB"])
def test_shuffled_rows_of_a_gpu_arrive_whole_in_the_largest_windows(staging_there):
    settings = {"transports": "local,tcp", "tcp_sockets": 2}
    with (
        checked_daemon(**settings) as here,
        checked_daemon(staging_bytes=staging_there, **settings) as there,
        here.connect() as ferry,
        there.connect() as owner,
    ):
        ours, far = Memory(ROWS * MIB, "cuda:0", seed=1), Memory(ROWS * MIB, "cuda:0")
        mine = ferry.register(ours.view((ROWS, MIB)))
        theirs = ferry.open(owner.register(far.view((ROWS, MIB))).share(write=True))
        order, rows = np.random.default_rng(0).permutation(ROWS), ours.read().reshape(ROWS, MIB)

        ferry.put(mine[order], theirs[order[::-1]]).wait(120)
        assert np.array_equal(far.read().reshape(ROWS, MIB)[order[::-1]], rows[order])

        ferry.get(theirs[order], mine[order]).wait(120)
        assert np.array_equal(ours.read(), far.read())
