"""Leases, and each of their ends, across a restart of either daemon."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import gpuferry
from tests.leases.test_ends import holds
from tests.support.hardware import Memory, busy_stream
from tests.support.nodes import Restartable
from tests.support.processes import child, eventually


@pytest.fixture(params=["one node", "owner's node", "holder's node"])
def world(request, node):
    """`restarted` is the daemon that a test restarts."""
    with Restartable(transports="local,tcp") as second:
        here, there = node, node if request.param == "one node" else second
        restarted = there if request.param == "owner's node" else here
        with here.connect() as ferry, there.connect() as owner:
            mine, owned = ferry.allocate(8), owner.allocate((4, 8))
            mine.write(b"12345678")
            yield SimpleNamespace(**locals())


@pytest.mark.slow
def test_it_goes_on_with_what_is_left(world, how):
    lease = world.owned[3].lease(write=True, transfers=3)
    theirs = world.ferry.open(lease.token)
    for side in theirs, lease.token:
        world.ferry.put(world.mine, side).wait()
        world.restarted.restart(how)
        time.sleep(0.2)
        assert not lease.done()
    world.ferry.put(world.mine, theirs).wait()
    lease.wait(5)
    assert world.owned.read() == bytes(24) + b"12345678"
    world.restarted.restart(how)
    with pytest.raises(gpuferry.AccessDenied, match="lease has ended"):
        world.ferry.put(world.mine, theirs).wait()


@pytest.mark.slow
def test_it_still_ends_with_its_holder(world, how):
    lease = world.owned[0].lease(write=True)
    with child(holds, world.here.run_dir, lease.token, "reconnecting") as holder:
        assert holder.hear() == "holding"
        world.restarted.restart(how)
        eventually(lambda: "prefill" in [it.name for it in world.ferry.status().clients])
        time.sleep(0.3)
        assert not lease.done()
    with pytest.raises(gpuferry.Unavailable, match="has died"):
        lease.wait(2)


def test_a_holder_that_ends_with_the_daemon_ends_it(node):
    with node.connect() as owner, node.connect(reconnect=0) as ferry:
        lease = owner.allocate(8).lease()
        ferry.open(lease.token)
        node.restart()
        with pytest.raises(gpuferry.Unavailable, match="holder"):
            lease.wait(2)


@pytest.mark.parametrize("end", ["cancel", "revoke", "timeout", "close"])
@pytest.mark.slow
def test_one_that_ends_while_the_daemon_is_away_stays_dead(node, how, end):
    with node.connect() as ferry, node.connect() as owner, ThreadPoolExecutor() as threads:
        mine, owned = ferry.allocate(8), owner.allocate(8)
        lease = owned.lease(write=True, timeout=3 if end == "timeout" else 60)
        node.stop(how)
        ends = {
            "cancel": lease.cancel,
            "close": owned.close,
            "revoke": lambda: owned.revoke(lease.token),
        }
        ending = threads.submit(ends.get(end, lambda: None))
        kinds = {"timeout": gpuferry.DeadlineExceeded, "close": gpuferry.NotFound}
        with pytest.raises(kinds.get(end, gpuferry.Cancelled)):
            lease.wait(5)
        node.start()
        ending.result()
        with pytest.raises(gpuferry.AccessDenied, match="lease has ended"):
            ferry.put(mine, lease.token).wait()


@pytest.mark.slow
def test_a_transfer_that_has_yet_to_begin(world, how):
    """An upgrade hands it on. A kill fails it, and the lease must hear of that."""
    ferry, size = world.ferry, 8 << 20
    source, owned = ferry.allocate(size, device="cuda:0"), world.owner.allocate(size)
    source.write(b"ok")
    lease = owned[:].lease(write=True)
    with busy_stream() as (stream, finish):
        transfer = ferry.put(source, lease.token, stream=stream)
        eventually(lambda: world.owner.transfers(states=["running"]).transfers)
        world.restarted.restart(how)
        finish()
    try:
        transfer.wait(20)
    except gpuferry.Unavailable:
        assert how == signal.SIGKILL
        with pytest.raises(gpuferry.Unavailable, match="a transfer failed"):
            lease.wait(5)
        assert not np.asarray(owned).any()
    else:
        lease.wait(5)
        assert owned.read(length=2) == b"ok"


def test_a_second_try_after_a_doubt_is_not_counted(node):
    with node.connect() as ferry, node.connect() as owner:
        mine, lease = ferry.allocate(8), owner.allocate(8).lease(write=True, transfers=2)
        os.kill(node.pid, signal.SIGSTOP)
        doubtful = ferry.put(mine, lease.token)
        node.restart(signal.SIGKILL)
        for ending in doubtful, ferry.put(mine, lease.token), lease:
            with pytest.raises(gpuferry.Error, match="lost the daemon"):
                ending.wait(10)


def test_many_come_back_over_either_carrier(node, carrier):
    with node.connect(carrier=carrier) as owner, node.connect() as ferry:
        owned = owner.register(Memory(1 << 16, "cuda:0").view())
        ids = np.arange(1 << 16)[::-1]
        leases = [owned[ids if at % 100 == 0 else ids[:2]].lease() for at in range(1100)]
        node.restart()
        ferry.get(leases[-1].token, ferry.allocate(2)).wait()
        leases[-1].wait(5)
        assert owner.status().tenants[0].leases == 1099
