"""However a lease ends, its memory is then quiet and its token is dead."""

import signal
import time

import numpy as np
import pytest

import gpuferry
from tests.support.hardware import Memory, busy_stream
from tests.support.nodes import nodes, under_way
from tests.support.processes import child, eventually, metric


def assert_dead(ferry, token, cause):
    with pytest.raises(gpuferry.Error, match=cause):
        ferry.put(ferry.allocate(8), token).wait()


def test_it_ends_with_the_last_of_its_transfers(ferry, owner):
    mine, owned = ferry.allocate(8), owner.allocate(8)
    lease = owned.lease(write=True, transfers=3)
    for _ in range(3):
        with pytest.raises(TimeoutError):
            lease.wait(0.01)
        ferry.put(mine, lease.token).wait()
    assert lease.done()
    lease.cancel()
    lease.wait()
    assert_dead(ferry, lease.token, "all its transfers have succeeded")


def test_each_start_of_a_prepared_transfer_counts(ferry, owner, device):
    lease = owner.allocate(8, device=device).lease(write=True, transfers=20)
    prepared = ferry.prepare_put(ferry.allocate(8, device=device), lease.token)
    for _ in range(20):
        assert not lease.done()
        prepared.start().wait()
    lease.wait(5)
    with pytest.raises(gpuferry.AccessDenied, match="lease has ended"):
        prepared.start().wait()


def test_one_transfer_too_many_fails_it(ferry, other):
    mine, lease = ferry.allocate(8, device="cuda:0"), other.allocate(8).lease(write=True)
    with busy_stream() as (stream, _):
        first = ferry.put(mine, lease.token, stream=stream)
        for ending in ferry.put(mine, lease.token, stream=False), first, lease:
            with pytest.raises(gpuferry.AccessDenied, match="have been started"):
                ending.wait(5)


def test_it_hears_of_a_transfer_that_never_reached_it(ferry, owner):
    lease = owner.allocate(8).lease(write=True, transfers=2)
    with pytest.raises(gpuferry.InvalidRequest, match="out of range"):
        ferry.put(ferry.allocate(8)[[8]], lease.token).wait()
    with pytest.raises(gpuferry.InvalidRequest, match=r"a transfer failed.*out of range"):
        lease.wait(2)
    assert_dead(ferry, lease.token, "a transfer failed")


def test_its_timeout_says_how_far_it_had_come(ferry, owner):
    owned = owner.allocate(8)
    unused, begun = (owned.lease(write=True, transfers=2, timeout=0.7) for _ in range(2))
    ferry.put(ferry.allocate(8), begun.token).wait()
    for lease, cause in (unused, "0 of 2.*nobody had opened"), (begun, "1 of 2.*started no other"):
        with pytest.raises(gpuferry.DeadlineExceeded, match=cause):
            lease.wait(5)
        assert_dead(ferry, lease.token, "lease has ended: timeout")


def holds(run_dir, token, how):
    ferry = gpuferry.connect(run_dir, name="prefill", reconnect=30 * (how == "reconnecting"))
    if how == "used":
        ferry.put(ferry.allocate(8), token).wait()
    else:
        ferry.open(token)
    print("holding")
    input()


@pytest.mark.parametrize("how", ["opened", "used", "reconnecting"])
def test_it_ends_with_its_holder(daemon, owner, how):
    lease = owner.allocate(8).lease(write=True, transfers=2)
    with child(holds, daemon.run_dir, lease.token, how) as holder:
        assert holder.hear() == "holding"
        assert not lease.done()
    with pytest.raises(gpuferry.Unavailable, match="its holder 'prefill' has died"):
        lease.wait(2)


def test_a_holder_may_close_once_it_has_done_its_share(daemon, owner):
    shared, abandoned = (owner.allocate(8).lease(write=True, transfers=2) for _ in range(2))
    for _ in range(2):
        time.sleep(0.1)
        assert not shared.done()
        with daemon.connect() as ferry:
            ferry.put(ferry.allocate(8), shared.token).wait()
    shared.wait(2)
    with daemon.connect() as ferry:
        ferry.open(abandoned.token)
    with pytest.raises(gpuferry.Unavailable, match="has closed"):
        abandoned.wait(2)


def test_it_ends_with_its_holders_node(node, far_node):
    with far_node.connect(reconnect=0) as owner, node.connect(reconnect=0) as ferry:
        held, idle = (owner.allocate(8).lease() for _ in range(2))
        ferry.open(held.token)
        node.stop(signal.SIGKILL)
        with pytest.raises(gpuferry.Unavailable, match="its holder's node is gone"):
            held.wait(2)
        assert not idle.done()


def sends(run_dir, size):
    ferry = gpuferry.connect(run_dir)
    source = Memory(size, "cpu", seed=1)
    mine = ferry.register(source.view())
    print("ready")
    transfer = ferry.put(mine, input())
    input()
    transfer.cancel()
    try:
        transfer.wait()
    finally:
        input()


ENDS = {
    "cancel": (gpuferry.Cancelled, "cancelled"),
    "revoke": (gpuferry.Cancelled, "revoked"),
    "close": (gpuferry.NotFound, "closed"),
    "timeout": (gpuferry.DeadlineExceeded, "a transfer was waiting for peer"),
    "failure": (gpuferry.Cancelled, "a transfer failed"),
    "death": (gpuferry.Unavailable, "has died"),
}


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.slow
def test_each_end_stops_a_transfer_from_another_node(end, device):
    with nodes(device) as world, child(sends, world.here.run_dir, world.size) as holder:
        assert holder.hear() == "ready"
        lease = world.owned[:].lease(write=True, timeout=2 if end == "timeout" else 60)
        under_way(world, lambda: holder.say(lease.token))
        {
            "cancel": lease.cancel,
            "revoke": lambda: world.owned.revoke(lease.token),
            "close": world.owned.close,
            "timeout": lambda: None,
            "failure": holder.say,
            "death": holder.kill,
        }[end]()
        with pytest.raises(ENDS[end][0], match=ENDS[end][1]):
            lease.wait(4)
        world.destination.write(np.zeros(world.size, np.uint8))
        world.proxy.pause = 0
        time.sleep(0.5)
        assert not world.destination.read().any()
        assert_dead(world.ferry, lease.token, "lease has ended|revoked|closed")


@pytest.mark.parametrize("end", ["cancel", "timeout", "failure", "death"])
def test_each_end_stops_a_transfer_within_the_node(daemon, ferry, end):
    owned = ferry.allocate(32 << 20, device="cuda:0")
    lease = owned[:].lease(write=True, timeout=1 if end == "timeout" else 60)
    with daemon.connect() as holder:
        mine = holder.register(np.ones(32 << 20, "uint8"))
        with busy_stream() as (stream, finish):
            transfer = holder.put(mine, lease.token, stream=stream)
            eventually(lambda: ferry.transfers(states=["running"]).transfers)
            ends = {"cancel": lease.cancel, "failure": transfer.cancel, "death": holder.close}
            ends.get(end, lambda: None)()
            with pytest.raises(ENDS[end][0]):
                lease.wait(4)
            finish()
            with pytest.raises(gpuferry.Error):
                transfer.wait(5)
        assert not any(owned.read(length=1 << 20))


def test_nothing_is_left_of_leases_that_have_ended(node, far_node):
    with node.connect() as ferry, far_node.connect() as owner:
        mine, owned = ferry.register(np.ones(8, "uint8")), owner.register(np.zeros(8, "uint8"))
        leases = [owned.lease(write=True) for _ in range(50)]
        assert metric(far_node, "gpuferry_leases") == metric(far_node, "gpuferry_tokens") == 50
        for lease in leases[::2]:
            ferry.put(mine, lease.token).wait()
        for lease in leases:
            lease.cancel()
        assert metric(far_node, "gpuferry_leases") == metric(far_node, "gpuferry_tokens") == 0
        assert not owner._session.reconnecting.record.leases._granted
        assert gpuferry._memory.held.held_arrays_for(leases[0].token) is None


def test_it_counts_against_its_clients_tokens():
    with gpuferry.embedded(client_tokens=2) as daemon, daemon.connect() as ferry:
        region = ferry.allocate(8)
        first, _ = region.lease(), region.lease()
        with pytest.raises(gpuferry.LimitExceeded, match="client_tokens"):
            region.lease()
        first.cancel()
        assert not region.lease().done()


@pytest.mark.parametrize(
    ("index", "keywords", "cause"),
    [
        (np.s_[::-1], {}, "step must be positive"),
        (np.s_[:], {"timeout": 0}, "timeout: must be positive"),
        (np.s_[:], {"transport": "pigeon"}, "transport: 'pigeon'"),
    ],
)
def test_it_hears_of_a_request_that_could_not_be_decoded(ferry, owner, index, keywords, cause):
    lease = owner.allocate(8).lease(write=True)
    with pytest.raises(gpuferry.InvalidRequest, match=cause):
        ferry.put(ferry.allocate(8)[index], lease.token, **keywords).wait()
    with pytest.raises(gpuferry.InvalidRequest, match=f"a transfer failed.*{cause}"):
        lease.wait(2)


def test_each_lease_of_a_prepared_transfer_hears_that_another_has_refused_it(ferry, owner):
    mine = ferry.allocate(8)
    dead, *others = leases = [owner.allocate(8).lease(write=True) for _ in range(30)]
    prepared = ferry.prepare_put([mine] * len(leases), [lease.token for lease in leases])
    dead.cancel()
    with pytest.raises(gpuferry.AccessDenied, match="cancelled"):
        prepared.start().wait()
    for lease in others:
        with pytest.raises(gpuferry.AccessDenied, match="a transfer failed"):
            lease.wait(2)
