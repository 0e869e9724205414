"""A client carries on with a new daemon."""

import asyncio
import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import gpuferry
from gpuferry._session.connection import Connection
from tests.conftest import target
from tests.support import faults
from tests.support.hardware import Memory, busy_stream, memory, noise, on_gpu
from tests.support.processes import eventually, metric

KINDS = "plain", "cpu", "cuda:0", "private"


def test_every_kind_of_region_works_afterwards_with_its_tokens_and_prepared_transfers(node, how):
    with node.connect() as ferry, node.connect() as owner:
        made = [(memory(kind, 4096), memory(kind, 4096)) for kind in KINDS]
        made.append((Memory.chunked(1), Memory.chunked(1)))
        pairs = []
        for source, destination in made:
            mine = ferry.register(source.view((8, 512)))
            owned = owner.register(destination.view((8, 512)))
            theirs = ferry.open(owned.share(write=True))
            pairs.append((mine, owned, theirs, ferry.prepare_put(mine[4:], theirs[4:])))
        for seed in 1, 2:
            node.restart(how)
            for (source, destination), (mine, owned, theirs, rest) in zip(made, pairs, strict=True):
                source.write(data := noise(4096, seed))
                ferry.put(mine[0], theirs[0]).wait()
                ferry.put(mine[[3, 1]], theirs[[3, 1]]).wait()
                ferry.put(mine[2], theirs[2], notify=b"here").wait()
                rest.start().wait()
                assert owned.receive(10) == b"here"
                assert np.array_equal(destination.read()[:4096], data)
        assert metric(node, "gpuferry_reconnects_total") == 2


def test_views_of_allocated_memory_keep_their_contents(node, how):
    with node.connect() as ferry:
        view = np.asarray(region := ferry.allocate(5))
        view[:] = list(b"hello")
        node.restart(how)
        assert region.read() == b"hello"
        region.write(b"j")
        assert bytes(view) == b"jello"


def test_an_idle_owner_comes_back_by_itself(node, how):
    with node.connect() as owner:
        token = owner.register(np.arange(4, dtype="uint8")).share()
        node.restart(how)
        with node.connect(reconnect=0) as ferry:
            ferry.get(ferry.open(token), mine := ferry.allocate(4)).wait()
            assert mine.read() == bytes(range(4))


def test_without_reconnect_a_restart_ends_the_client(node):
    with node.connect(reconnect=0) as ferry:
        node.restart()
        with pytest.raises(gpuferry.Unavailable, match="shut down"):
            ferry.status()


def test_calls_made_meanwhile_wait_past_their_own_timeout(node, how, carrier):
    with node.connect(timeout=2, carrier=carrier) as ferry, ThreadPoolExecutor(5) as threads:
        made = Memory(64, "cuda:0", seed=1)
        region = ferry.register(made.view((2, 32)))
        node.stop(how)
        eventually(lambda: ferry._session.reconnecting.away)
        calls = [
            threads.submit(region.share),
            threads.submit(ferry.allocate, 8),
            threads.submit(lambda: ferry.put(region[0], region[1]).wait()),
            threads.submit(ferry.prepare_put, region[1], region[0]),
        ]
        time.sleep(2.5)
        assert not any(call.done() for call in calls)
        node.start()
        token, allocated, receipt, prepared = (call.result(30) for call in calls)
        assert ferry.open(token).parts[0].shape == (2, 32)
        assert allocated.read() == bytes(8)
        assert receipt.nbytes == prepared.start().wait().nbytes == 32
        assert np.array_equal(made.read(32), noise(64, 1)[:32])


def test_a_transfer_that_waits_for_a_daemon_still_times_out_and_can_be_cancelled(node):
    async def main():
        async with gpuferry.aio.connect(node.run_dir, reconnect=60) as ferry:
            region = await ferry.allocate((2, 8))
            await asyncio.to_thread(node.stop)
            late = ferry.put(region[0], region[1], timeout=0.2)
            (unwanted := ferry.put(region[0], region[1])).cancel()
            for transfer, kind in (late, gpuferry.DeadlineExceeded), (unwanted, gpuferry.Cancelled):
                with pytest.raises(kind) as failure:
                    await transfer
                assert not failure.value.outcome_unknown

    asyncio.run(main())


def test_it_gives_up_when_no_successor_comes(node, how, carrier):
    with node.connect(reconnect=0.5, carrier=carrier) as ferry:
        region = ferry.allocate(8)
        node.stop(how)
        with pytest.raises(gpuferry.Unavailable, match=r"found no other in 0\.5 s"):
            region.share()
        node.start()
        with pytest.raises(gpuferry.Unavailable):
            ferry.status()


def test_true_is_a_minute_and_not_one_second(node, caplog):
    with node.connect(reconnect=True) as ferry:
        node.restart()
        ferry.status()
    assert "waiting up to 60 s" in caplog.text


def test_thousands_of_leases_are_looked_through_less_often_but_still_time_out(node, monkeypatch):
    """Looking every 20 ms made a restart cost the number of leases times that of regions."""
    pauses, real = [], Connection.wait_until

    def wait_until(self, ready, timeout):
        if threading.current_thread().name == "gpuferry-watcher":
            pauses.append(timeout)
        return real(self, ready, timeout)

    monkeypatch.setattr(Connection, "wait_until", wait_until)
    with node.connect() as ferry:
        region = ferry.allocate(8)
        leases = [region.lease() for _ in range(4000)]
        brief = region.lease(timeout=1)
        node.stop(signal.SIGKILL)
        with pytest.raises(gpuferry.DeadlineExceeded):
            brief.wait(10)
        assert min(pauses) >= 0.04
        node.start()
        assert ferry.status().tenants[0].leases == len(leases)


def test_closing_does_not_wait_for_a_successor_and_leaves_nothing(node, how):
    gc.collect()
    node.connect().close()  # The process's signal page stays.
    before = psutil.Process().num_fds(), set(threading.enumerate())
    ferry = node.connect(reconnect=3600)
    ferry.register(np.zeros(8))
    node.restart(how)
    ferry.status()
    node.stop(how)
    ferry.close()
    del ferry
    node.start()
    eventually(lambda: set(threading.enumerate()) <= before[1])
    eventually(lambda: gc.collect() >= 0 and psutil.Process().num_fds() <= before[0])


def test_a_transfer_that_may_have_started_at_a_kill_is_in_doubt_and_never_repeated(node, carrier):
    with node.connect(carrier=carrier) as ferry:
        made = Memory(16, "cuda:0", seed=1)
        region = ferry.register(made.view((2, 8)))
        itself = ferry.open(region.share(write=True))
        os.kill(node.pid, signal.SIGSTOP)
        transfer = ferry.put(region[0], itself[1], notify=b"once")
        with ThreadPoolExecutor(1) as threads:
            note = threads.submit(itself.notify, b"once too")
            eventually(lambda: ferry._session.reconnecting._requests)
            node.restart(signal.SIGKILL)
            for ending in transfer.wait, note.result:
                with pytest.raises(gpuferry.Unavailable) as failure:
                    ending()
                assert failure.value.outcome_unknown
        itself.notify(b"later")
        assert region.receive(10) == b"later"
        assert np.array_equal(made.read(), noise(16, 1))


def test_requests_that_a_stopping_daemon_never_began_go_to_its_successor(node):
    """It is frozen meanwhile, so that it learns of the signal and of them together."""
    with node.connect() as ferry:
        source, destination = Memory(4096 * 8, "cpu", seed=1), Memory(4096 * 8, "cpu")
        mine = ferry.register(source.view((2, 2048, 8)))
        theirs = ferry.open(ferry.register(destination.view((2, 2048, 8))).share(write=True))
        prepared, many = ferry.prepare_put(mine[0, 1:8], theirs[0, 1:8]), np.arange(2047, 7, -1)
        holder = node.connect(reconnect=0)
        with holder, busy_stream() as (stream, finish):
            held = holder.allocate((2, 8))
            holder.put(held[0], held[1], stream=stream)  # This keeps it draining.
            holder.status()
            ferry._session.reconnecting.pause = lambda: None
            os.kill(node.pid, signal.SIGTERM)
            eventually(lambda: metric(node, "gpuferry_draining"))
            with faults.frozen_for(0.2, node):
                transfers = [
                    ferry.put(mine[0, 0], theirs[0, 0]),
                    ferry.put(mine[:, many], theirs[:, many]),
                    ferry.get(theirs[1, 8], mine[1, 8], after=[]),
                    ferry.put(mine[1, [0, 1, 2]], theirs[1, [0, 1, 2]]),
                    prepared.start(),
                    prepared.start(notify=b"twice"),
                ]
                transfers.append(ferry.put(mine[1, 3:8], theirs[1, 3:8], after=transfers))
                prepared.close()
                del ferry._session.reconnecting.pause
            eventually(
                lambda: [it.done() for it in transfers] and ferry._session.reconnecting.paused
            )
            assert not any(transfer.done() for transfer in transfers)
            finish()
            node.restart()
        assert [transfer.wait(30).nbytes for transfer in transfers] == [8, 32640, 8, 24, 56, 56, 40]
        assert ferry.notifications() == [b"twice"]
        assert np.array_equal(destination.read(), source.read())


def test_a_notification_sent_to_a_daemon_that_has_just_stopped_arrives_once(node, carrier):
    with node.connect(carrier=carrier) as ferry:
        itself = ferry.open((region := ferry.register(Memory(8, "cuda:0").view())).share())
        session, request = ferry._session, itself._notify(b"once")

        def before_the_farewell_is_read():
            node.stop()
            return session.connection.protocol.call(request)

        call = session.connection.run(before_the_farewell_is_read)
        node.start()
        session.wait_for_answer(call)
        itself.notify(b"last")
        assert [region.receive(10), region.receive(10)] == [b"once", b"last"]


def test_a_stream_stays_held_for_a_transfer_that_is_handed_back(node):
    with node.connect() as ferry, busy_stream() as (stream, finish):
        made = Memory(16, "cuda:0", seed=1)
        region = ferry.register(made.view((2, 8)))
        transfer = ferry.put(region[0], region[1], stream=stream)
        transfer.wait_on(int(follower := on_gpu("create_stream", False)))
        ferry.status()
        node.stop()
        assert on_gpu("stream_state", 0, int(follower)) == "busy"
        node.start()
        finish()
        on_gpu("synchronize", follower)
        assert np.array_equal(made.read(8), noise(16, 1)[:8])


def test_notifications_that_an_idle_owner_has_not_read_survive_a_stop(node):
    """There are more than its socket holds."""
    notes = [b"%d" % number * 20_000 for number in range(200)]
    with node.connect() as owner, node.connect() as ferry:
        theirs = ferry.open(owner.allocate(0).share())
        for note in notes:
            theirs.notify(note)
        node.restart()
        theirs.notify(b"last")
        owner.status()
        assert owner.notifications() == [*notes, b"last"]


def test_a_region_whose_memory_has_been_freed_is_left_behind(node):
    with node.connect() as ferry:
        made, other = Memory.chunked(1), ferry.allocate(1)
        token = (region := ferry.register(made.view())).share()
        made.remap()
        node.restart()
        assert other.read() == b"\0"
        with pytest.raises(gpuferry.NotFound, match=r"lost when the daemon restarted.*freed"):
            region.receive(0)
        with pytest.raises(gpuferry.NotFound, match="closed"):
            ferry.open(token)
        region.close()


def test_memory_that_was_the_daemons_is_lost_with_it(node):
    with node.connect(carrier="grpc") as ferry:
        region = ferry.allocate(8)
        node.restart()
        with pytest.raises(gpuferry.NotFound):
            region.read()
        assert ferry.allocate(8).number != region.number


def test_a_successor_with_too_small_a_budget_for_the_tokens_ends_the_client(node):
    with node.connect() as ferry:
        region = ferry.allocate(1)
        tokens = [region.share() for _ in range(1500)]
        node.restart()
        assert all(ferry.open(token).parts for token in tokens[::499])
        node.restart(client_tokens=1100)
        with pytest.raises(gpuferry.LimitExceeded, match=r"cannot be brought back.*client_tokens"):
            region.share()


def test_a_successor_with_no_room_for_the_prepared_transfers_ends_the_client(node):
    with node.connect() as ferry:
        region, rows = ferry.allocate((2, 50_000)), np.arange(50_000)
        for _ in range(20):
            ferry.prepare_put(region[0, rows], region[1, rows])
        node.restart(client_queued_bytes=1 << 20)
        with pytest.raises(gpuferry.LimitExceeded, match=r"cannot be brought back.*queued_bytes"):
            region.share()


def test_a_handler_closes_and_revokes_just_as_the_daemon_goes(node, how):
    with node.connect() as ferry:
        served, other = ferry.register(np.arange(4).reshape(2, 2)), ferry.allocate(8)
        token = served.share()

        def interrupted_step():
            node.stop(how)
            other.close()
            served.revoke(token)

        ferry._session.connection.run(interrupted_step)
        node.start()
        ferry.status()
        assert ferry.put(served[0], served[1], timeout=5).wait().nbytes == 16
        assert [it.nbytes for it in ferry.regions().regions] == [32]
        with pytest.raises(gpuferry.AccessDenied):
            ferry.open(token)


def test_transfers_that_have_not_begun_do_not_hold_the_far_daemon_up(node, far_node, how):
    """A large one is offered before its turn. Here that turn needs the far daemon's successor."""
    size = 16 << 20
    with node.connect() as ferry, far_node.connect() as owner, busy_stream() as (stream, finish):
        source, destination = Memory(2 * size, "cuda:0", seed=1), Memory(2 * size, "cpu")
        mine = ferry.register(source.view((2, size)))
        theirs = ferry.open(owner.register(destination.view((2, size))).share(write=True))
        first = ferry.put(mine[0, :64], theirs[0, :64], stream=stream)
        second = ferry.put(mine[1], theirs[1], after=[first], notify=b"once")
        eventually(lambda: [link.transfers for link in owner.status().links] == [1])
        far_node.restart(how)
        finish()
        assert second.wait().nbytes == size
        assert np.array_equal(destination.read(size), source.read(size))
        owner.status()
        assert owner.notifications() == [b"once"]


def test_a_long_drain_does_not_count_against_the_wait_for_an_owner(node, far_node):
    with (
        node.connect() as ferry,
        far_node.connect(reconnect=6) as owner,
        far_node.connect(reconnect=0) as laggard,
        busy_stream() as (stream, finish),
    ):
        theirs, held = ferry.open(owner.allocate(8).share(write=True)), laggard.allocate((2, 8))
        laggard.put(held[0], held[1], stream=stream)
        laggard.status()
        os.kill(far_node.pid, signal.SIGTERM)
        eventually(lambda: not ferry.status().links)
        transfer = ferry.put(ferry.allocate(8), theirs)
        time.sleep(6.5)
        finish()
        far_node.restart()
        assert transfer.wait().nbytes == 8


def test_the_asyncio_client(node, how, carrier):
    async def main():
        async with gpuferry.aio.connect(target(node, carrier), reconnect=60) as ferry:
            made = Memory(16, "cuda:0", seed=1)
            region = await ferry.register(made.view((2, 8)))
            itself = await ferry.open(await region.share(write=True))
            prepared = await ferry.prepare_put(region[0], itself[1])
            for _ in range(2):
                receiving = asyncio.create_task(region.receive())
                await asyncio.to_thread(node.stop, how)
                await asyncio.to_thread(eventually, lambda: ferry._session.reconnecting.away)
                transfer = prepared.start(notify=b"back")
                await asyncio.to_thread(node.start)
                assert (await transfer).nbytes == 8
                assert await receiving == b"back"
            assert np.array_equal(made.read(8), noise(16, 1)[:8])

    asyncio.run(main())


@pytest.mark.parametrize("value", [-1, "soon", float("nan")])
def test_a_bad_number_of_seconds(daemon, value):
    with pytest.raises(gpuferry.InvalidRequest, match="reconnect"):
        gpuferry.connect(daemon.run_dir, reconnect=value)
