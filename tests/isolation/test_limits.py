"""Limits, budgets and priorities."""

import threading

import numpy as np
import pytest

import gpuferry
from tests.conftest import checked_daemon, target
from tests.support.hardware import Memory, busy_stream, fault, standin_only
from tests.support.raw import Raw, memfd

LIMITS = {
    "max_pieces": 100,
    "max_parts": 4,
    "max_unread": 3,
    "max_in_flight": 4,
    "max_clients": 3,
    "max_message_bytes": 4 << 20,
    "client_regions": 5,
    "client_parts": 8,
    "client_tokens": 2,
    "client_descriptors": 2,
    "client_mapped_bytes": 16 << 20,
    "client_allocated_bytes": 1 << 20,
    "client_unread_bytes": 400_000,
}


@pytest.fixture(scope="module")
def daemon():
    with checked_daemon(**LIMITS) as running:
        yield running


def exceeding(setting):
    return pytest.raises(gpuferry.LimitExceeded, match=setting)


def test_pieces_are_counted_before_they_are_expanded(ferry):
    memory = Memory(4096, "cpu")
    huge = ferry.register(memory.view((1 << 20, 1 << 20), strides=(0, 0)))
    with exceeding("max_pieces"):
        ferry.put(huge, huge).wait()
    rows = ferry.register(memory.view((128, 32)))
    assert ferry.put(rows[:100, :1], rows[:100, 1:2]).wait().nbytes == 100
    with exceeding("101 pieces"):
        ferry.put(rows[:101, :1], rows[:101, 1:2]).wait()


def test_a_message_past_the_limit_is_not_sent(daemon, carrier):
    with gpuferry.connect(target(daemon, carrier)) as ferry:
        region = ferry.allocate(8)
        with exceeding("max_message_bytes"):
            ferry.put(region[np.full(3 << 20, 1)], region)
        assert region.read() == bytes(8)


def test_budgets_come_back_with_what_used_them(daemon, ferry, other):
    empty = np.zeros(0)
    with exceeding("max_parts"):
        ferry.register([empty] * 5)
    for setting, count, make in (
        ("client_regions", 5, lambda: ferry.register(empty)),
        ("client_parts", 2, lambda: ferry.register([empty] * 4)),
        ("client_mapped_bytes", 2, lambda: ferry.allocate(7 << 20)),
    ):
        for _ in range(2):
            regions = [make() for _ in range(count)]
            with exceeding(setting):
                make()
            other.allocate(1).close()
            for region in regions:
                region.close()
    with exceeding("client_descriptors"):
        ferry.register([Memory(1, "cpu").view() for _ in range(3)])
    region = ferry.allocate(1)
    first, _ = region.share(), region.share()
    with exceeding("client_tokens"):
        region.share()
    region.revoke(first)
    region.share()
    with gpuferry.connect(target(daemon, "grpc")) as third:
        with exceeding("client_allocated_bytes"):
            third.allocate((1 << 20) + 1)
        for carrier in "local", "grpc":
            with exceeding("max_clients"):
                gpuferry.connect(target(daemon, carrier))


def test_unread_notifications_are_limited_per_token_before_a_byte_moves(ferry, other):
    mine, owned = ferry.allocate(1), other.allocate(1)
    mine.write(b"x")
    noisy, quiet = (ferry.open(owned.share(write=True)) for _ in range(2))
    for _ in range(3):
        noisy.notify(b"n")
    with exceeding("max_unread"):
        ferry.put(mine, noisy, notify=b"n").wait()
    assert owned.read() == b"\0"
    quiet.notify(bytes(60_000))
    with exceeding("client_unread_bytes"):
        quiet.notify(bytes(60_000))
    assert owned.receive(timeout=0) == b"n"
    other.status()
    ferry.put(mine, noisy, notify=b"room again").wait()
    assert [len(owned.receive(timeout=0)) for _ in range(4)] == [1, 1, 60_000, 10]


def test_past_the_limit_in_flight_the_next_call_waits(daemon, carrier):
    with gpuferry.connect(target(daemon, carrier)) as ferry:
        region, late = ferry.allocate((8, 4)), []
        with busy_stream() as (stream, finish):
            running = [ferry.put(region[0], region[n], stream=stream) for n in range(1, 5)]
            with pytest.raises(gpuferry.DeadlineExceeded):
                ferry.put(region[0], region[5], timeout=0.05).wait()
            thread = threading.Thread(target=lambda: late.append(ferry.put(region[0], region[6])))
            thread.start()
            thread.join(0.1)
            assert thread.is_alive()
            finish()
            thread.join()
        assert [transfer.wait().nbytes for transfer in running + late] == [4] * 5


def test_after_works_for_a_transfer_that_the_daemon_has_forgotten(ferry):
    region = ferry.allocate((2, 4))
    good, bad = ferry.put(region[0], region[1]), ferry.put(region[0], region[2])
    for _ in range(20):
        ferry.put(region[0], region[1]).wait()
    assert ferry.put(region[0], region[1], after=[good]).wait().nbytes == 4
    with pytest.raises(gpuferry.Cancelled, match="out of range"):
        ferry.put(region[0], region[1], after=[bad]).wait()


@standin_only
def test_priorities_and_clients_share_a_gpu_and_nobody_starves():
    with checked_daemon(max_streams=2) as daemon, daemon.connect() as ferry:
        region = ferry.allocate((2, 4, 1024), device="cuda:0")
        theirs = ferry.open(region.share(write=True))

        def order(*submissions):
            with fault(daemon, "stall"):
                for client, priority, count in submissions:
                    note = priority[0].encode() if client is ferry else b"o"
                    source = client.allocate((2, 1024), device="cuda:0")
                    for _ in range(count):
                        client.put(source, theirs[1, ::2], priority=priority, notify=note)
                    client.status()
            return b"".join(region.receive(10) for _ in range(sum(s[2] for s in submissions)))

        seen = order((ferry, "low", 4), (ferry, "normal", 8), (ferry, "high", 24))
        assert seen[1:11].count(b"h") >= 8
        assert b"l" in seen[1 : seen.rindex(b"h")]
        with daemon.connect() as other:
            assert b"o" in order((ferry, "normal", 20), (other, "normal", 1))[:4]


def test_a_long_check_is_bounded_and_can_be_stopped():
    with checked_daemon() as daemon, daemon.connect() as ferry:
        views = [Memory(4096, "cpu").view((4096, 1)) for _ in range(2)]
        mine, theirs = (ferry.register(list(view)) for view in views)
        with pytest.raises(gpuferry.DeadlineExceeded):
            ferry.put([mine] * 500, [theirs] * 500, timeout=0.01).wait()
        with exceeding("max_pieces"):
            ferry.put([mine] * 30_000, [theirs] * 30_000).wait()


def test_waits_and_sparse_files_count_against_budgets():
    limits = {"client_queued_bytes": 1 << 20, "client_allocated_bytes": 1 << 20}
    with checked_daemon(**limits) as daemon, daemon.connect() as ferry:
        region = ferry.allocate((2, 4))
        with busy_stream() as (stream, _):
            held = [ferry.put(region[0], region[1], stream=stream) for _ in range(40)]
            with exceeding("client_queued_bytes"):
                ferry.put(region[0], region[1], after=held).wait()
        with Raw(daemon) as raw, memfd(2 << 20) as file, exceeding("client_allocated_bytes"):
            raw.register({"memfd": 0}, {"shape": [1]}, 0, [file.fileno()])


def test_unread_notifications_do_not_hold_up_their_owner(shared_daemon):
    with shared_daemon.connect() as owner, shared_daemon.connect() as sender:
        owned, sink = owner.allocate(1), sender.allocate(1)
        back, remote = owner.open(sink.share(write=True)), sender.open(owned.share())
        for _ in range(300):
            remote.notify(bytes(1 << 16))
        owner.put(owned, back, notify=b"heard")
        assert sink.receive(10) == b"heard"
