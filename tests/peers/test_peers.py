"""Between nodes, when peers and networks misbehave."""

import os
import signal
import time

import numpy as np
import psutil
import pytest

import gpuferry
from tests.conftest import checked_daemon
from tests.support.census import census, countable
from tests.support.hardware import busy_stream, fault, standin_only
from tests.support.nodes import EVERYTHING, SIZE, nodes, under_way
from tests.support.processes import eventually, metric


def test_receipts_say_how_the_bytes_went_and_links_are_reused():
    with nodes(size=1 << 20) as world:
        ferry, mine, theirs = world.ferry, world.mine, world.theirs
        reason = "no RDMA: rdma is not in --transports"
        assert ferry.put(mine, theirs, direct=True).wait()[2:] == ("tcp", False, reason, "sockets")
        assert ferry.put(mine, theirs, transport="tcp").wait().reason == ""
        assert ferry.put(mine[:9], theirs[:9]).wait().path == "eager"
        assert ferry.get(theirs[:90:2], mine[:45]).wait().path == "eager"
        assert "too small" in ferry.put(mine[::2], theirs[::2]).wait().reason
        on_gpu = world.owner.allocate(1 << 20, device="cuda:0")
        assert "GPU" in ferry.put(mine, ferry.open(on_gpu.share(write=True))).wait().reason
        for other, options, cause in (
            (ferry.open(on_gpu.share(write=True)), {"direct": True}, "direct: .*GPU"),
            (theirs, {"transport": "local"}, "only rdma or tcp"),
        ):
            with pytest.raises(gpuferry.Unsupported, match=cause):
                ferry.put(mine, other, **options).wait()
        with pytest.raises(gpuferry.Unsupported, match="several nodes"):
            ferry.put([mine[0], mine[1]], [theirs[0], mine[2]]).wait()
        assert [kind for kind, *_ in world.proxy.pairs].count("messages") == 2  # One is eager.
        assert metric(world.here, "gpuferry_links", direction="dialled") == 1
        assert metric(world.there, "gpuferry_served_bytes_total") > 2 << 20


@pytest.mark.parametrize("how", ["killed", "stopped", "cut off", "no payload"])
@pytest.mark.parametrize("putting", [True, False], ids=["put", "get"])
def test_a_lost_peer_fails_its_transfers_and_new_work_reconnects(how, putting):
    with nodes(peer_timeout=1) as world:
        ferry, mine, theirs = world.ferry, world.mine, world.theirs
        start = (lambda: ferry.put(mine, theirs)) if putting else lambda: ferry.get(theirs, mine)
        transfer = under_way(world, start)
        if how in ("killed", "stopped"):
            os.kill(world.there.pid, signal.SIGKILL if how == "killed" else signal.SIGSTOP)
        else:
            world.proxy.stalled = EVERYTHING if how == "cut off" else {"payload"}
        try:
            with pytest.raises(gpuferry.Unavailable):
                transfer.wait(3 if how == "no payload" else 1.7)  # Its buffers fill first.
            if how != "no payload":
                with pytest.raises(gpuferry.Unavailable):
                    start().wait(1.7)
        finally:
            os.kill(world.there.pid, signal.SIGCONT)
        world.proxy.stalled, world.proxy.pause = set(), 0
        if how == "killed":
            with checked_daemon(**world.far_settings) as again, again.connect() as owner:
                fresh = owner.allocate(SIZE)  # It may well have the old region's number.
                token = fresh.share(write=True)
                with pytest.raises(gpuferry.NotFound, match="restarted"):
                    start().wait(20)
                assert not np.asarray(fresh).any()
                assert ferry.put(mine, ferry.open(token)).wait(20).nbytes == SIZE
        else:
            start().wait(20)
            assert np.array_equal(world.source.read(), world.destination.read())


@pytest.mark.parametrize("size", [100, 1 << 16])
def test_losing_contact_after_the_last_byte_leaves_the_outcome_unknown(size):
    with nodes(size=size, peer_timeout=1) as world:
        world.ferry.put(world.mine, world.theirs).wait()
        world.proxy.stalled = {"payload", "messages"} if size == 100 else {"payload"}
        transfer = world.ferry.put(world.mine, world.theirs)
        time.sleep(0.3)
        world.proxy.stalled = EVERYTHING
        with pytest.raises(gpuferry.Unavailable) as caught:
            transfer.wait(1.7)
        assert caught.value.outcome_unknown


@pytest.mark.parametrize("ending", ["revoke", "close"])
def test_revoke_during_a_partition_returns_and_no_byte_lands_late(device, ending):
    with nodes(device, peer_timeout=60) as world:
        ferry, mine = world.ferry, world.mine
        transfer = under_way(world, lambda: ferry.put(mine, world.theirs, notify=b"never"))
        world.proxy.stalled = EVERYTHING
        late = ferry.put(mine[-9:], world.theirs[-9:])
        began = time.monotonic()
        world.owned.revoke(world.token) if ending == "revoke" else world.owned.close()
        assert time.monotonic() - began < 1
        world.destination.write(np.zeros(SIZE, np.uint8))
        world.proxy.stalled, world.proxy.pause = set(), 0
        for stopped in transfer, late:
            with pytest.raises(gpuferry.AccessDenied if ending == "revoke" else gpuferry.NotFound):
                stopped.wait(20)
        bystander = world.owner.allocate(SIZE, device=device)
        ferry.put(mine, ferry.open(bystander.share(write=True))).wait(20)
        assert bystander.read() == world.source.read().tobytes()
        assert not world.destination.read().any()
        with pytest.raises((TimeoutError, gpuferry.NotFound)):
            world.owned.receive(timeout=0)


@pytest.mark.parametrize("ending", ["cancel", "timeout"])
def test_a_get_stopped_during_a_partition_is_quiet(device, ending):
    with nodes(device, peer_timeout=60) as world:
        world.destination.write(np.ones(SIZE, np.uint8))
        world.ferry.get(world.theirs[: 1 << 20], world.mine[: 1 << 20]).wait()  # It connects.
        timeout = 2 if ending == "timeout" else 60
        transfer = under_way(
            world, lambda: world.ferry.get(world.theirs, world.mine, timeout=timeout)
        )
        world.proxy.stalled = EVERYTHING
        small = world.ferry.get(world.theirs[:9], world.mine[:9], timeout=timeout)
        for stopped in transfer, small:
            if ending == "cancel":
                stopped.cancel()
            with pytest.raises(
                gpuferry.Cancelled if ending == "cancel" else gpuferry.DeadlineExceeded
            ):
                stopped.wait(1.7 + 2 * (ending == "timeout"))
        world.source.write(np.zeros(SIZE, np.uint8))
        world.proxy.stalled, world.proxy.pause = set(), 0
        spare = world.ferry.allocate(SIZE)
        world.ferry.get(world.theirs, spare).wait(20)
        assert np.asarray(spare).all()
        assert not world.source.read().any()


def test_windows_on_broken_sockets_are_sent_again(device):
    with nodes(device) as world:
        transfer = under_way(world, lambda: world.ferry.put(world.mine, world.theirs, notify=b"1"))
        world.proxy.cut("payload")
        world.proxy.pause = 0
        assert transfer.wait(20).nbytes == SIZE
        assert np.array_equal(world.source.read(), world.destination.read())
        assert world.owned.receive(timeout=0) == b"1"
        world.proxy.cut("payload")
        world.ferry.get(world.theirs, world.mine).wait(20)


@standin_only
def test_success_waits_for_a_slow_receiver_whose_memory_stays_bounded():
    with nodes("cuda:0", 256 << 20, staging_bytes=34 << 20) as world:

        def owned():
            daemons = psutil.Process(world.here.pid), psutil.Process(world.there.pid)
            return np.array([(info := d.memory_info()).rss - info.shared for d in daemons])

        before = owned()
        with fault(world.there, "stall"):
            transfer = world.ferry.put(world.mine, world.theirs, notify=b"there")
            with pytest.raises(TimeoutError):
                transfer.wait(1)
            with pytest.raises(TimeoutError):
                world.owned.receive(timeout=0)
            assert world.proxy.payload_bytes < 15 << 20
        transfer.wait(60)
        assert (owned() - before).max() < 34 << 20
        assert np.array_equal(world.source.read(), world.destination.read())


def test_two_nodes_put_to_each_other_with_all_staging_in_use():
    with nodes("cuda:0", staging_bytes=32 << 20) as world:
        ferry, owner, half = world.ferry, world.owner, SIZE // 2
        world.destination.write(world.source.read()[::-1])
        expected = np.concatenate([world.source.read(0, half), world.destination.read(half)])
        back = owner.open(world.mine.share(write=True))
        transfers = [
            start
            for _ in range(3)
            for start in (
                ferry.put(world.mine[:half], world.theirs[:half]),
                owner.put(world.owned[half:], back[half:]),
                ferry.get(world.theirs[half:], world.mine[half:]),
            )
        ]
        assert [transfer.wait(60).nbytes for transfer in transfers] == [half] * 9
        assert np.array_equal(world.source.read(), expected)
        assert np.array_equal(world.destination.read(), expected)


def test_a_draining_daemon_finishes_what_a_peer_has_begun():
    with nodes(drain_timeout=30) as world:
        transfer = under_way(world, lambda: world.ferry.put(world.mine, world.theirs))
        world.there._process.terminate()
        world.proxy.pause = 0
        assert transfer.wait(20).nbytes == SIZE
        assert world.there._process.wait(20) == 0


@pytest.mark.parametrize("size", [100, 1 << 20])
def test_one_source_to_two_regions_fills_both(ferry, owner, size):
    mine, owned = ferry.allocate(size), [owner.allocate(size) for _ in range(2)]
    np.asarray(mine)[:] = 7
    theirs = [ferry.open(region.share(write=True)) for region in owned]
    assert ferry.put([mine, mine], theirs).wait().nbytes == 2 * size
    assert all(np.asarray(region).all() for region in owned)
    with pytest.raises(gpuferry.InvalidRequest, match="written twice"):
        ferry.get(theirs, [mine, mine]).wait()
    again = ferry.open(owned[0].share(write=True))
    assert ferry.put([mine, mine], [theirs[0], again]).wait().nbytes == size


def test_clients_that_share_a_link_have_their_own_turns_and_budgets():
    with nodes(size=1 << 20, client_calls=100) as world, world.here.connect() as other:
        ferry, theirs, mine = world.ferry, other.open(world.token), other.allocate(1 << 20)
        ferry.put(world.mine, world.theirs).wait()
        world.proxy.stalled = {"payload"}
        for _ in range(110):
            refused = ferry.put(world.mine, world.theirs, notify=b"crowd")
        with pytest.raises(gpuferry.LimitExceeded, match="client_calls"):
            refused.wait(20)
        lone = other.put(mine, theirs, notify=b"lone")
        assert (
            other.put(mine[0], theirs[0], after=[other.put(mine[1], mine[2])]).wait().path
            == "eager"
        )
        world.proxy.stalled = set()
        lone.wait(20)
        assert b"lone" in [world.owned.receive(20) for _ in range(30)]


@standin_only
def test_a_slow_sender_is_not_taken_for_a_silent_one():
    with nodes("cuda:0", 1 << 20, peer_timeout=1) as world:
        with fault(world.here, "stall"):
            transfer = world.ferry.put(world.mine, world.theirs)
            time.sleep(1.5)
        assert transfer.wait(20).nbytes == 1 << 20


def test_idle_sockets_that_were_reset_are_replaced():
    with nodes(size=1 << 16) as world:
        world.ferry.put(world.mine, world.theirs).wait()
        eventually(lambda: [kind for kind, *_ in world.proxy.pairs].count("payload") == 16)
        time.sleep(0.2)
        world.proxy.cut("payload")
        assert world.ferry.put(world.mine, world.theirs).wait(20).nbytes == 1 << 16


def test_limits_between_nodes(daemon, second_daemon):
    with (
        checked_daemon(max_links=1) as here,
        checked_daemon(max_message_bytes=4 << 20, transports="tcp") as there,
        here.connect() as ferry,
    ):
        for node in daemon, second_daemon, there:  # An idle link makes room for the next.
            owner = node.connect()
            owned = owner.allocate(4)
            theirs = ferry.open(owned.share())
            if node is not there:
                owner.close()
        mine = ferry.allocate(3 << 20)
        with pytest.raises(gpuferry.LimitExceeded, match="max_"):
            ferry.get(theirs[np.resize([-1, 0], 3 << 19)], mine[: 3 << 19]).wait()
        assert ferry.get(theirs, mine[:4]).wait().nbytes == 4
        with owner, pytest.raises(gpuferry.Unsupported, match="local is not in"):
            owner.put(owned[0], owned[1]).wait()


def test_an_owner_keeps_nothing_of_far_clients_that_have_gone():
    with countable(), nodes(size=1 << 20, peer_timeout=1) as world:
        token = world.owner.allocate(8).share(write=True)

        def visit():
            with world.here.connect() as ferry:
                ferry.put(ferry.allocate(8), ferry.open(token)).wait()

        visit()
        before = census(world.there)
        for _ in range(20):
            visit()
        time.sleep(1)
        visit()
        after = census(world.there)
        # Only the list of recent transfers, which is bounded, still has their outcomes.
        assert after["Outcome"] == len(world.owner.transfers().transfers)
        assert after["Client"] == before["Client"] == 2  # The owner, and the last visitor.


@pytest.mark.parametrize("putting", [True, False], ids=["put", "get"])
def test_more_small_transfers_than_small_buffers_all_arrive(putting):
    with nodes(size=1 << 20) as world:
        ferry, rows = world.ferry, np.random.default_rng(0).permutation(1000).tolist()
        mine = ferry.allocate((1000, 512), device="cuda:0")
        owned = world.owner.allocate((1000, 512), device="cuda:0")
        theirs, sent = ferry.open(owned.share(write=True)), os.urandom(1000 * 512)
        source, destination = (mine, owned) if putting else (owned, mine)
        source.write(sent)
        start, ends = (ferry.put, (mine, theirs)) if putting else (ferry.get, (theirs, mine))
        for _ in range(2):  # The slots are pinned during the first round.
            destination.write(bytes(len(sent)))
            running = [start(ends[0][row], ends[1][at]) for at, row in enumerate(rows)]
            assert {transfer.wait(30).path for transfer in running} == {"eager"}
            assert destination.read() == b"".join(sent[512 * row :][:512] for row in rows)
        for client in ferry, world.owner:
            assert not any(pool.used_bytes for pool in client.status().staging)


@standin_only
def test_small_transfers_that_wait_for_a_slot_can_be_stopped():
    with nodes(size=1 << 20) as world:
        ferry, theirs = world.ferry, world.theirs
        mine = ferry.allocate(100, device="cuda:0")
        ferry.put(mine[0], theirs[0]).wait()
        with fault(world.here, "stall"):
            running = [ferry.put(mine[at], theirs[at]) for at in range(100)]
            (cancelled := running.pop()).cancel()
            with pytest.raises(gpuferry.Cancelled):
                cancelled.wait(20)
            with pytest.raises(gpuferry.DeadlineExceeded):
                ferry.put(mine[0], theirs[0], timeout=0.1).wait(20)
            assert not any(transfer.done() for transfer in running)
        assert {transfer.wait(20).path for transfer in running} == {"eager"}


@standin_only
def test_an_urgent_small_transfer_does_not_wait_behind_a_line_of_others():
    with nodes(size=1 << 20) as world:
        ferry, theirs = world.ferry, world.theirs
        mine = ferry.allocate(400, device="cuda:0")
        ferry.put(mine[0], theirs[0]).wait()
        with fault(world.here, "slow"):
            running = [ferry.put(mine[at], theirs[at], priority="low") for at in range(400)]
            ferry.put(mine[0], theirs[400], priority="high").wait(20)
            assert not running[-1].done()
        assert {transfer.wait(20).path for transfer in running} == {"eager"}


def test_the_other_sides_indices_count_against_the_budget_while_a_transfer_waits(second_daemon):
    with (
        checked_daemon(client_queued_bytes=1 << 20) as here,
        here.connect() as ferry,
        second_daemon.connect() as owner,
        busy_stream() as (stream, _),
    ):
        rows = np.random.default_rng(0).permutation(100_000)
        mine, theirs = ferry.allocate(len(rows)), ferry.open(owner.allocate(len(rows)).share())
        with pytest.raises(gpuferry.LimitExceeded, match="client_queued_bytes"):
            ferry.get(theirs[rows], mine, stream=stream).wait(10)
