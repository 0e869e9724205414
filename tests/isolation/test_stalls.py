"""However many peers or owners stall, a healthy one gets its buffers, sockets and slots."""

import os
import signal
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import psutil
import pytest

from tests.conftest import checked_daemon
from tests.python_client.test_served import plain_owner
from tests.support.hardware import noise
from tests.support.processes import child, eventually

MIB = 1 << 20
PATIENT = {"peer_timeout": 60, "owner_timeout": 60, "transports": "local,tcp"}
TWO_BUFFERS = 64 * MIB


@contextmanager
def frozen(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
        eventually(lambda: psutil.Process(pid).status() == "stopped")
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def staged(ferry, rows):
    """Every other row of new memory, in pieces that are too small for a socket."""
    region = ferry.allocate((2 * rows, 1024))
    return region[::2], np.asarray(region)[::2]


@pytest.mark.parametrize("way", ["get", "put"])
@pytest.mark.slow
def test_frozen_peers_give_up_staging_and_finish_once_they_thaw(way):
    def move(ferry, mine, theirs):
        return ferry.put(mine, theirs) if way == "put" else ferry.get(theirs, mine)

    def lent():
        return any(it.used_bytes == it.limit_bytes for it in bystander.status().staging)

    rows, data = 64 << 10, noise((64 << 10, 1024), seed=1)
    with ExitStack() as stack:
        here = stack.enter_context(checked_daemon(staging_bytes=TWO_BUFFERS, **PATIENT))
        healthy, *peers = (stack.enter_context(checked_daemon(**PATIENT)) for _ in range(4))
        victim, bystander = (stack.enter_context(here.connect()) for _ in range(2))
        owned = stack.enter_context(healthy.connect()).allocate((1024, 1024))
        small = staged(bystander, 1024)[0], bystander.open(owned.share(write=True))
        pairs, targets = [], []
        for peer in peers:
            far = stack.enter_context(peer.connect()).allocate((rows, 1024))
            mine, view = staged(victim, rows)
            pairs.append((mine, victim.open(far.share(write=True))))
            move(victim, *pairs[-1]).wait()  # Its sockets are open from now on.
            source, target = (view, np.asarray(far))[:: 1 if way == "put" else -1]
            source[:] = data
            targets.append(target)
        with ExitStack() as thaw:
            with frozen(*(peer.pid for peer in peers)):
                stuck = [move(victim, *pair) for pair in pairs for _ in range(2)]
                time.sleep(0.5)  # They are planned and offered.
                thaw.enter_context(frozen(here.pid))
            time.sleep(0.3)  # The peers answer the offers, and freeze again before any window.
            with frozen(*(peer.pid for peer in peers)):
                thaw.close()
                eventually(lent)
                for _ in range(3):
                    assert move(bystander, *small).wait(1.5).staged
                    time.sleep(0.3)
                assert not any(transfer.done() for transfer in stuck)
        for transfer in stuck:
            transfer.wait(30)
        assert all(np.array_equal(target, data) for target in targets)


@pytest.mark.parametrize("where", ["one node", "two nodes"])
@pytest.mark.parametrize("into", ["staging", "served memory"])
@pytest.mark.slow
def test_stopped_owners_do_not_hold_up_a_healthy_owner(where, into):
    def destination(size):
        if into == "staging":
            return ferry.allocate(size, device="cuda:0")
        return ferry.register(np.zeros(size, np.uint8))

    with ExitStack() as stack:
        here = stack.enter_context(checked_daemon(staging_bytes=TWO_BUFFERS, **PATIENT))
        there = here if where == "one node" else stack.enter_context(checked_daemon(**PATIENT))
        ferry, healthy = stack.enter_context(here.connect()), stack.enter_context(there.connect())
        owners = [stack.enter_context(child(plain_owner, there.run_dir)) for _ in range(3)]
        sources = [ferry.open(owner.hear()) for owner in owners]
        targets = [destination(48 * MIB) for _ in owners]
        small = ferry.open(healthy.register(data := noise(MIB, seed=1)).share()), destination(MIB)
        ferry.get(*small).wait()
        with frozen(*(owner.pid for owner in owners)):
            stuck = [
                ferry.get(*pair) for pair in zip(sources, targets, strict=True) for _ in range(3)
            ]
            for _ in range(3):
                time.sleep(0.3)
                ferry.get(*small).wait(1.5)
            assert not any(transfer.done() for transfer in stuck)
        for transfer in stuck:
            transfer.wait(30)
        assert small[1].read() == data.tobytes()
        assert all(target.read() == b"\1" * 48 * MIB for target in targets)
