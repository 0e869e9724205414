"""What every device, carrier and transport must do, against real daemons."""

import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

import gpuferry
from tests.conftest import target
from tests.support.hardware import busy_stream, noise, on_gpu
from tests.support.processes import eventually

ROWS, WIDTH = 64, 1000


def contents(region):
    return np.frombuffer(region.read(), np.uint8).reshape(region.parts[0].shape)


@pytest.fixture
def world(daemon, far_daemon, carrier, devices, between):
    """A sender with a full region, and a receiver with an empty one that the sender has opened."""
    here, there = target(daemon, carrier), target(far_daemon, carrier)
    transport = "local" if far_daemon is daemon else between
    with gpuferry.connect(here) as sender, gpuferry.connect(there) as receiver:
        mine = sender.allocate((ROWS, WIDTH), device=devices[0])
        owned = receiver.allocate((ROWS, WIDTH), device=devices[1])
        data = noise((ROWS, WIDTH), seed=1)
        mine.write(data)
        token = owned.share(write=True)
        theirs = sender.open(token)
        yield SimpleNamespace(**locals())


def test_put_moves_the_selection_and_nothing_else(world):
    sources, destinations = [5, 0, 63, 17, 9, 30], [1, 40, 2, 63, 20, 11]
    receipt = world.sender.put(
        world.mine[sources, 3:900], world.theirs[destinations, 100:997], notify=b"req-17"
    ).wait()
    expected = np.zeros_like(world.data)
    expected[destinations, 100:997] = world.data[sources, 3:900]
    assert world.owned.receive(timeout=5) == b"req-17"
    assert np.array_equal(contents(world.owned), expected)
    assert (receipt.nbytes, receipt.transport) == (6 * 897, world.transport)
    assert receipt.seconds > 0
    assert receipt.reason or not (receipt.staged or receipt.transport == "tcp")
    with pytest.raises(TimeoutError):
        world.owned.receive(timeout=0)


def test_get_pulls_and_tells_the_owner(world):
    source = world.receiver.open(world.mine.share())
    assert source.parts == world.mine.parts
    world.receiver.get(source, world.owned, notify=b"").wait()
    assert world.mine.receive(timeout=5) == b""
    assert np.array_equal(contents(world.owned), world.data)


def test_lists_and_spans_make_one_transfer(world):
    mine, theirs = world.mine, world.theirs
    receipt = world.sender.put(
        [mine[0], mine.spans([1001, 7], [13, 987]), mine[2:4, ::2], mine[[]]],
        [theirs[9], theirs[1], theirs.spans(20_001, 1000), theirs[5:5]],
    ).wait()
    flat, expected = world.data.ravel(), np.zeros_like(world.data)
    expected[9], expected[1] = world.data[0], np.concatenate([flat[1001:1014], flat[7:994]])
    expected.ravel()[20_001:21_001] = world.data[2:4, ::2].ravel()
    assert receipt.nbytes == 3000
    assert np.array_equal(contents(world.owned), expected)


def test_notifications_of_all_regions_come_in_order(world):
    second = world.receiver.allocate(1)
    for number, region in enumerate([world.theirs, world.sender.open(second.share())] * 2):
        region.notify(bytes([number]))
    taken = []
    eventually(lambda: taken.extend(world.receiver.notifications()) or len(taken) == 4)
    assert taken == [b"\0", b"\1", b"\2", b"\3"]
    assert world.receiver.notifications() == []


def test_an_empty_transfer_still_notifies(world):
    assert world.sender.put(world.mine[[]], world.theirs[0:0], notify=b"none").wait().nbytes == 0
    assert world.owned.receive(timeout=5) == b"none"


def test_many_transfers_in_flight_and_flush(world):
    transfers = [world.sender.put(world.mine[row], world.theirs[-1 - row]) for row in range(ROWS)]
    world.sender.flush()
    assert all(transfer.done() for transfer in transfers)
    assert np.array_equal(contents(world.owned), world.data[::-1])


def test_bad_requests_are_named_and_write_nothing(world):
    mine, theirs, put = world.mine, world.theirs, world.sender.put
    wrong_type = world.sender.allocate((ROWS, WIDTH), "int8")
    for cause, attempt in {
        "64 is out of range": lambda: put(mine[[0, 1]], theirs[[1, 64]]),
        "-65 is out of range": lambda: put(mine[-65], theirs[0]),
        r"shape \(3, 1000\)": lambda: put(mine[:3], theirs[:4]),
        "dtype int8": lambda: put(wrong_type, theirs),
        "index 7 repeats": lambda: put(mine[:3], theirs[[7, 1, 7]]),
        "written twice": lambda: put([mine[0], mine[1, :5]], [theirs[0], theirs[0, 995:]]),
        "overlaps the source": lambda: put(mine[0:2], mine[1:3]),
        "span 1 .* outside": lambda: put(mine.spans([0, 9], 2), theirs.spans([0, 63_999], 2)),
        "span 0 .* outside": lambda: put(mine.spans(2**63 - 1, 2), theirs.spans(0, 2)),
        "selects 5 bytes": lambda: put(mine.spans(0, 5), theirs[0]),
        "2 sources, but 1": lambda: put([mine[0], mine[1]], [theirs[0]]),
        "selection 1: .* too many terms": lambda: put([mine[0], mine[0, 0, 0]], [theirs[0]] * 2),
        "only one array": lambda: put(mine[[0, 1], [0, 1]], theirs[0, :2]),
        "step must be positive": lambda: put(mine[::-1], theirs),
        "caller's own": lambda: put(theirs, mine),
        "timeout": lambda: put(mine, theirs, timeout=0),
        "priority": lambda: put(mine, theirs, priority="urgent"),
        "transport": lambda: put(mine, theirs, transport="pigeon"),
        "notify": lambda: put(mine, theirs, notify="text"),
        "another client's": lambda: put(mine, world.owned),
        "register an array first": lambda: put(world.data, theirs),
    }.items():
        with pytest.raises(gpuferry.InvalidRequest, match=cause):
            attempt().wait()
    for transport in {"local", "rdma", "tcp"} - {world.transport}:
        with pytest.raises(gpuferry.Unsupported, match=transport):
            put(mine, theirs, transport=transport).wait()
    with pytest.raises(gpuferry.LimitExceeded, match="max_notification_bytes"):
        put(mine, theirs, notify=bytes(65_537)).wait()
    assert not contents(world.owned).any()
    assert np.array_equal(contents(mine), world.data)
    assert put(mine, theirs, transport=world.transport).wait().nbytes == ROWS * WIDTH


def test_rights(world):
    sender, mine = world.sender, world.mine
    readable = sender.open(world.owned.share())
    writable = sender.open(world.owned.share(read=False, write=True))
    for index in 0, [3, 1]:
        with pytest.raises(gpuferry.AccessDenied, match="write=True"):
            sender.put(mine[index], readable[index]).wait()
        with pytest.raises(gpuferry.AccessDenied, match="read=True"):
            sender.get(writable[index], mine[index]).wait()
    readable.notify(b"any token will do")
    assert world.owned.receive(timeout=5) == b"any token will do"
    assert not contents(world.owned).any()


@pytest.mark.parametrize("ending", ["cancel", "timeout", "revoke", "expire", "close", "leave"])
def test_a_waiting_transfer_ends_and_nothing_lands_late(world, ending):
    error = {
        "cancel": gpuferry.Cancelled,
        "timeout": gpuferry.DeadlineExceeded,
        "close": gpuferry.NotFound,
        "leave": gpuferry.NotFound,
    }.get(ending, gpuferry.AccessDenied)
    sender, spare = world.sender, world.sender.allocate(WIDTH)
    with busy_stream() as (stream, finish):
        token = world.owned.share(write=True, ttl=1 if ending == "expire" else None)
        theirs, timeout = sender.open(token), 0.05 if ending == "timeout" else 60
        transfer = sender.put(world.mine, theirs, stream=stream, timeout=timeout, notify=b"late")
        follower = sender.put(world.mine[0], spare, after=[transfer])
        sender.status()  # The daemon has seen both by the time that it answers this.
        kept = world.owned._views
        {
            "cancel": transfer.cancel,
            "revoke": lambda: world.owned.revoke(token),
            "close": world.owned.close,
            "leave": world.receiver.close,
        }.get(ending, lambda: None)()
        with pytest.raises(error):
            transfer.wait(2)
        with pytest.raises(gpuferry.Cancelled, match="earlier transfer failed"):
            follower.wait(2)
        finish()
        on_gpu("synchronize", stream)
    del kept
    assert not any(spare.read())
    if error is not gpuferry.NotFound:
        sender.put(world.mine[1], world.theirs[1]).wait()  # Other tokens are unaffected.
        assert not np.delete(contents(world.owned), 1, axis=0).any()
        with pytest.raises(TimeoutError):
            world.owned.receive(timeout=0)
    if error in (gpuferry.NotFound, gpuferry.AccessDenied):
        for attempt in lambda: sender.open(token), lambda: sender.put(world.mine, theirs).wait():
            with pytest.raises(error, match="token"):
                attempt()


def test_after_orders_transfers_and_a_timed_out_wait_stops_nothing(world):
    sender, mine, theirs = world.sender, world.mine, world.theirs
    with busy_stream() as (stream, finish):
        first = sender.put(mine[0], theirs[0], stream=stream)
        second = sender.put(mine[1], theirs[0], after=[first], stream=False)
        sender.put(mine[2], theirs[2], stream=False).wait()
        with pytest.raises(TimeoutError):
            second.wait(0.05)
        with pytest.raises(TimeoutError):
            sender.flush(timeout=0)
        assert not first.done()
        finish()
        second.wait()
    sender.put(mine[3], theirs[3], after=[first, second]).wait()
    assert np.array_equal(contents(world.owned)[0], world.data[1])


def test_wait_on_holds_a_stream_until_success_or_failure(world):
    for cancel in False, True:
        held = on_gpu("create_stream", False)
        with busy_stream() as (stream, finish):
            transfer = world.sender.put(world.mine, world.theirs, stream=stream)
            transfer.wait_on(int(held))
            time.sleep(0.02)
            assert on_gpu("stream_state", 0, held) == "busy"
            transfer.cancel() if cancel else finish()
            on_gpu("synchronize", held)  # With no call to the client meanwhile.
        assert np.array_equal(contents(world.owned), world.data)


def test_threads_share_one_client(world):
    def work(row):
        for _ in range(10):
            world.sender.put(world.mine[row], world.theirs[row], notify=bytes([row])).wait()

    threads = [threading.Thread(target=work, args=(row,)) for row in range(8)]
    for thread in threads:
        thread.start()
    notes = [world.owned.receive(timeout=10) for _ in range(80)]
    for thread in threads:
        thread.join()
    assert sorted(notes) == [bytes([row]) for row in range(8) for _ in range(10)]
    assert np.array_equal(contents(world.owned)[:8], world.data[:8])


@pytest.mark.parametrize("shuffled", ["neither", "source", "destination", "both"])
def test_transfers_of_several_windows(ferry, owner, devices, shuffled):
    rows, width = 1200, 32_771
    random = np.random.default_rng(2)
    data = noise((rows, width), seed=3)
    with ferry.allocate((rows, width), device=devices[0]) as source:
        owned = owner.allocate((rows, width), device=devices[1])
        destination = ferry.open(owned.share(write=True))
        source.write(data)
        reads, writes = (
            random.permutation(rows) if shuffled in (side, "both") else np.arange(rows)
            for side in ("source", "destination")
        )
        ferry.put(source[reads], destination[writes]).wait()
        assert np.array_equal(contents(owned)[writes], data[reads])
        ferry.get(destination[reads], source[writes]).wait()
        assert np.array_equal(contents(source)[writes], contents(owned)[reads])
