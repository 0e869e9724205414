"""Small and prepared transfers write with no round trip before, and keep every promise."""

import time
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

import gpuferry
from tests.rdma.null_nodes import null_nic_only, null_nodes
from tests.support.faults import frozen_for
from tests.support.hardware import busy_stream, fault, noise, standin_only
from tests.support.nodes import EVERYTHING
from tests.support.processes import eventually

pytestmark = null_nic_only
ROWS, WIDTH, MOST_UNREAD = 32, 64 << 10, 6
READS, WRITES = [3, 9, 4, 20, 11, 0], [30, 1, 7, 5, 12, 17]


@pytest.fixture(scope="module")
def pair():
    with null_nodes(max_unread=MOST_UNREAD) as made:
        yield made


@pytest.fixture
def world(ends, device):
    return ends(ROWS * WIDTH, (device, device), shape=(ROWS, WIDTH))


def rows(memory):
    return memory.read().reshape(ROWS, WIDTH)


def clear(memory):
    memory.write(np.zeros(ROWS * WIDTH, np.uint8))


@contextmanager
def partition(pair):
    pair.proxy.stalled = EVERYTHING
    try:
        yield
    finally:
        pair.proxy.stalled = set()


def writes_unasked(pair, start):
    """Whether a put is written while nothing passes between the daemons. It then succeeds."""
    pair.posted()
    with partition(pair):
        transfer = start()
        time.sleep(0.05)
        written = any(request.size for request in pair.posted())
    transfer.wait(10)
    return written


def prepared_with_a_grant(pair, world, **options):
    prepared = world.ferry.prepare_put(world.mine[READS], world.theirs[WRITES])

    def start():
        world.owner.notifications()
        return prepared.start(**options)

    eventually(lambda: writes_unasked(pair, start))
    world.owner.notifications()
    clear(world.destination)
    return prepared


@pytest.mark.parametrize(
    "selection",
    [np.s_[2:4], np.s_[[5, 1, 8]], np.s_[list(range(31, 0, -2)), :4000]],
    ids=["piece", "rows", "fine"],
)
def test_a_small_put_is_written_before_its_offer_arrives(pair, world, selection):
    def start():
        return world.ferry.put(world.mine[selection], world.theirs[selection])

    eventually(lambda: writes_unasked(pair, start))
    for seed in range(3):  # The grant stands.
        world.source.write(noise(ROWS * WIDTH, seed))
        expected = np.zeros((ROWS, WIDTH), np.uint8)
        expected[selection] = rows(world.source)[selection]
        receipt = start().wait()
        assert (receipt.transport, receipt.staged) == ("rdma", True), receipt
        assert "eager" in receipt.path
        assert np.array_equal(rows(world.destination), expected)


def test_a_small_put_that_is_refused_touches_nothing(pair, world):
    eventually(
        lambda: writes_unasked(pair, lambda: world.ferry.put(world.mine[1], world.theirs[1]))
    )
    clear(world.destination)
    read_only = world.ferry.open(world.owned.share())
    with pytest.raises(gpuferry.AccessDenied):
        world.ferry.put(world.mine[1], read_only[1]).wait()
    assert not world.destination.read().any()
    assert not world.ferry.put(world.mine[1], world.theirs[1], direct=True).wait().staged


@pytest.mark.parametrize("notify", [None, b"ready"])
def test_a_prepared_put_lands_before_its_offer_arrives(pair, world, notify):
    prepared = prepared_with_a_grant(pair, world, notify=notify)
    with partition(pair):
        transfer = prepared.start(notify=notify)
        eventually(
            lambda: np.array_equal(rows(world.destination)[WRITES], rows(world.source)[READS])
        )
        assert not transfer.done()
        assert not world.owner.notifications()
    assert not transfer.wait().staged
    assert len(world.owner.notifications()) == (notify is not None)
    assert np.count_nonzero(rows(world.destination).any(1)) == len(WRITES)


@pytest.mark.parametrize("ending", ["revoke", "close"])
def test_a_standing_grant_ends_with_its_token_whatever_the_network_does(pair, world, ending):
    prepared = prepared_with_a_grant(pair, world)
    with partition(pair):
        world.owned.revoke(world.token) if ending == "revoke" else world.owned.close()
        pair.posted()
        transfer = prepared.start()
        time.sleep(0.1)
    with pytest.raises((gpuferry.AccessDenied, gpuferry.NotFound)):
        transfer.wait()
    assert not world.destination.read().any()


@pytest.mark.parametrize("count", [2, len(WRITES)], ids=["small", "large"])
def test_no_prepared_put_lands_after_expiry_even_if_the_target_stands_still(pair, world, count):
    theirs = world.ferry.open(world.owned.share(write=True, ttl=1.5))
    expired = time.monotonic() + 1.5
    prepared = world.ferry.prepare_put(world.mine[READS[:count]], theirs[WRITES[:count]])
    unasked = [writes_unasked(pair, prepared.start) for _ in range(6)]
    clear(world.destination)
    with frozen_for((left := max(0, expired - time.monotonic())) + 0.3, pair.there):
        time.sleep(left + 0.05)
        transfer = prepared.start()
    with pytest.raises(gpuferry.AccessDenied):
        transfer.wait()
    assert not world.destination.read().any()
    assert any(unasked)


@pytest.mark.parametrize("device", ["cuda:0"])
def test_a_prepared_put_with_a_grant_still_waits_for_its_stream(pair, world):
    prepared = prepared_with_a_grant(pair, world)
    with busy_stream() as (stream, finish):
        pair.posted()
        transfer = prepared.start(stream=stream)
        time.sleep(0.2)  # Long enough for it to be offered meanwhile.
        assert not any(request.size for request in pair.posted())
        finish()
    transfer.wait(10)
    assert np.array_equal(rows(world.destination)[WRITES], rows(world.source)[READS])


def test_a_prepared_put_whose_notification_is_refused_touches_nothing(pair, world):
    prepared = prepared_with_a_grant(pair, world, notify=b"1")
    for _ in range(MOST_UNREAD):
        prepared.start(notify=b"1").wait()
    clear(world.destination)
    with pytest.raises(gpuferry.LimitExceeded, match="max_unread"):
        prepared.start(notify=b"1").wait()
    assert not world.destination.read().any()


def test_a_lease_counts_each_prepared_put_before_it_lands(pair, world):
    lease = world.owned[WRITES].lease(write=True, transfers=6)
    prepared = world.ferry.prepare_put(world.mine[READS], world.ferry.open(lease.token))
    for _ in range(6):
        clear(world.destination)
        with partition(pair):
            transfer = prepared.start()
            time.sleep(0.05)
            assert not world.destination.read().any()
        transfer.wait(10)
    lease.wait(5)


def test_a_closed_prepared_put_gives_up_its_grant(pair, world):
    prepared = prepared_with_a_grant(pair, world)
    before = psutil.Process(pair.there.pid).num_fds()
    prepared.close()
    eventually(lambda: psutil.Process(pair.there.pid).num_fds() < before)


def test_a_put_whose_standing_grant_is_broken_is_granted_anew(pair, world):
    prepared = prepared_with_a_grant(pair, world)
    pair.break_queue_pairs()
    assert prepared.start().wait().transport == "rdma"
    assert np.array_equal(rows(world.destination)[WRITES], rows(world.source)[READS])


@pytest.mark.parametrize("device", ["cuda:0"])
@standin_only
def test_a_prepared_put_is_flushed_before_it_succeeds(pair, world):
    prepared = prepared_with_a_grant(pair, world)
    with fault(pair.there, "flush"), pytest.raises(gpuferry.DeviceError, match="Flush"):
        prepared.start().wait()


@pytest.mark.parametrize("prepare", [False, True], ids=["small", "prepared"])
def test_a_get_is_written_as_soon_as_its_offer_arrives(pair, world, prepare):
    ferry, proxy, label = world.ferry, pair.proxy, "the only message that passes"
    world.destination.write(noise(ROWS * WIDTH, 2))
    reads, writes = (READS, WRITES) if prepare else (2, 5)
    sides = world.theirs[reads], world.mine[writes]
    prepared = ferry.prepare_get(*sides, label=label)

    def lands_unanswered():
        clear(world.source)
        proxy.recording = []
        proxy.gates["messages"] = lambda: label.encode() in b"".join(proxy.recording)
        try:
            transfer = prepared.start() if prepare else ferry.get(*sides, label=label)
            time.sleep(0.1)
            landed = world.source.read().any()
        finally:
            proxy.gates.clear()
        transfer.wait()
        assert np.array_equal(rows(world.source)[writes], rows(world.destination)[reads])
        return landed

    eventually(lands_unanswered)
    proxy.recording = None


def test_a_prepared_put_takes_its_turn_while_another_priority_uses_the_rails(pair, world):
    prepared = prepared_with_a_grant(pair, world)

    def rivals():
        return [world.ferry.put(world.mine[it], world.theirs[it], priority="high") for it in halves]

    def has_lost_its_grant():
        for transfer in *rivals(), prepared.start(), *rivals():
            transfer.wait()
        return not writes_unasked(pair, prepared.start)

    halves = np.s_[20:25], np.s_[25:30]
    eventually(has_lost_its_grant)
