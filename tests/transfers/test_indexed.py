"""Transfers with an index array on each side, which the daemon starts from what it remembers.

Each case runs several times, since the first is planned, the second makes a template, and so on.
"""

import time
from contextlib import ExitStack

import numpy as np
import pytest

import gpuferry
from gpuferry._session.reconnect import frames
from gpuferry._shared import ring
from tests.conftest import checked_daemon
from tests.isolation.test_stalls import frozen
from tests.support.hardware import Memory, fault, noise, standin_only
from tests.support.nodes import nodes
from tests.support.processes import eventually

LAYERS, SHAPE = 3, (2, 700, 48)
PART_BYTES = int(np.prod(SHAPE))
#: One piece, a few indices that travel in the launch, and two kinds that the GPU checks.
INDICES = [(0, 0), np.s_[:, np.array([5, 1])], np.s_[:, [5, 1]], np.s_[:, np.arange(600)[::-1]]]


class Cache:
    """A few layers in one allocation, as a region, and what they should hold."""

    def __init__(self, client, device, seed=None):
        self.memory = Memory(LAYERS * PART_BYTES, device, seed)
        layers = [self.memory.view(SHAPE, offset=at * PART_BYTES) for at in range(LAYERS)]
        self.region = client.register(layers)
        self.model = self.memory.read().reshape(LAYERS, *SHAPE)

    def is_right(self):
        return np.array_equal(self.memory.read(), self.model.ravel())


def test_random_indices_move_what_numpy_would(ferry, owner, devices):
    random = np.random.default_rng(0)
    mine, other = Cache(ferry, devices[0], 1), Cache(owner, devices[1], 2)
    theirs = ferry.open(other.region.share(write=True))
    for count in 1, 8, 64, 65, 600:
        for part, before in (None, np.s_[:,]), (1, np.s_[:,]), (None, (1,)), (2, (0,)):
            ends = [it if part is None else it.part(part) for it in (mine.region, theirs)]
            layers = slice(None) if part is None else slice(part, part + 1)
            for putting, dtype in (
                (True, np.int64),
                (True, np.int64),
                (False, np.int64),
                (True, np.int32),
            ):
                reads = (*before, random.integers(700, size=count).astype(dtype))
                writes = (*before, random.permutation(700)[:count].astype(dtype))
                source, destination = (mine, other) if putting else (other, mine)
                if putting:
                    receipt = ferry.put(ends[0][reads], ends[1][writes]).wait()
                else:
                    receipt = ferry.get(ends[1][reads], ends[0][writes]).wait()
                for read, written in zip(
                    source.model[layers], destination.model[layers], strict=True
                ):
                    written[writes] = read[reads]
                assert receipt.nbytes == len(source.model[layers]) * read[reads].nbytes
                assert mine.is_right()
                assert other.is_right()


@pytest.mark.parametrize("count", [8, 600])
def test_one_bad_index_among_good_ones_moves_nothing(ferry, owner, device, count):
    mine, other = Cache(ferry, device), Cache(owner, device)
    theirs, good = ferry.open(other.region.share(write=True)), np.arange(count)[::-1].copy()
    for _ in range(3):
        ferry.put(mine.region[:, good], theirs[:, good]).wait()
    mine.memory.write(noise(mine.memory.size, 1))
    for side, value, cause in (
        (0, 700, "out of range"),
        (1, 700, "out of range"),
        (1, -701, "out of range"),
        (1, 1 << 32, "out of range"),
        (1, good[0], "repeats"),
        (1, good[0] - 700, "repeats"),
    ):
        indices = [good.copy(), good.copy()]
        indices[side][-1] = value
        with pytest.raises(gpuferry.InvalidRequest, match=cause):
            ferry.put(mine.region[:, indices[0]], theirs[:, indices[1]]).wait()
        assert other.is_right()
    # A negative index in range is no mistake.
    ferry.put(mine.region[:, good - 700], theirs[:, good - 700]).wait()
    other.model[:, :, good] = mine.memory.read().reshape(other.model.shape)[:, :, good]
    assert other.is_right()


@pytest.mark.parametrize("index", INDICES)
@pytest.mark.parametrize("ending", ["revoke", "close", "close mine", "expire"])
def test_what_is_remembered_grants_nothing(ferry, owner, device, index, ending):
    mine, far = Cache(ferry, device), Cache(owner, device)
    source = mine.region.part(0)[index]
    token = far.region.share(write=True, ttl=1 if ending == "expire" else None)
    destination, forbidden = (ferry.open(it).part(0)[index] for it in (token, far.region.share()))
    for _ in range(3):
        ferry.put(source, destination).wait()
        ferry.get(forbidden, source).wait()
    mine.memory.write(noise(mine.memory.size, 1))
    with pytest.raises(gpuferry.AccessDenied, match="write=True"):
        ferry.put(source, forbidden).wait()
    {
        "revoke": lambda: far.region.revoke(token),
        "close": far.region.close,
        "close mine": mine.region.close,
        "expire": lambda: time.sleep(1),
    }[ending]()
    with pytest.raises(gpuferry.NotFound if "close" in ending else gpuferry.AccessDenied):
        ferry.put(source, destination).wait()
    assert far.is_right()


def test_one_piece_may_not_overlap_its_source(ferry, device):
    cache = Cache(ferry, device, 1)
    layer = cache.region.part(0)
    for start in ferry.put, ferry.get:
        for read, write in (0, 7), (7, 0):
            with pytest.raises(gpuferry.InvalidRequest, match="overlaps the source"):
                start(layer.spans(read, 8), layer.spans(write, 8)).wait()
    assert cache.is_right()


def test_blocks_within_one_cache_may_not_overlap(ferry, device):
    cache = Cache(ferry, device, 1)
    for _ in range(3):
        ferry.put(cache.region[:, [0, 1]], cache.region[:, [9, 7]]).wait()
    cache.model[:, :, [9, 7]] = cache.model[:, :, [0, 1]]
    with pytest.raises(gpuferry.InvalidRequest, match="overlaps the source"):
        ferry.put(cache.region[:, [2, 3]], cache.region[:, [3, 4]]).wait()
    assert cache.is_right()


@standin_only
@pytest.mark.parametrize("index", INDICES)
def test_success_is_not_seen_before_the_gpu_has_finished(daemon, ferry, other, index, monkeypatch):
    # Only a client that still spins sees the GPU's flag, and this GPU outlasts the usual spin.
    monkeypatch.setattr("gpuferry._session.connection._SPIN_SECONDS", 5)
    mine, far = Cache(ferry, "cuda:0"), Cache(other, "cuda:0")
    sides = mine.region.part(0)[index], ferry.open(far.region.share(write=True)).part(0)[index]
    for seed in range(6):
        mine.memory.write(data := noise(mine.memory.size, seed))
        far.model[0][index] = data.reshape(far.model.shape)[0][index]
        with fault(daemon, "slow"):
            receipt = ferry.put(*sides).wait()
            assert far.is_right()
        assert receipt.nbytes == far.model[0][index].nbytes


@standin_only
@pytest.mark.parametrize("options", [{"timeout": 30}, {}], ids=["planned", "template"])
def test_a_queued_kernel_keeps_its_rows_when_the_daemon_forgets_them(options):
    with checked_daemon() as daemon, daemon.connect() as ferry, daemon.connect() as stranger:
        mine, copy = Cache(ferry, "cuda:0", 1), Cache(ferry, "cuda:0")
        bystanders = Cache(stranger, "cuda:0", 2), Cache(stranger, "cuda:0", 2)
        rows, kept = ferry.allocate((2100, 2, 1)), ferry.allocate((2100, 2, 1))
        pair = np.array([0, 2])
        for _ in range(3):
            ferry.put(mine.region[:, pair], copy.region[:, pair], **options).wait()
            time.sleep(0.1)  # The rows are uploaded in the background.
        with ExitStack() as slow:
            with fault(daemon, "stall"):
                blocks = (pair + at for at in range(0, 80, 4))
                sides = ((mine.region[:, it], copy.region[:, it]) for it in blocks)
                queued = [ferry.put(*it, **options) for it in sides]
                for row in range(2100):  # More forms and templates than the daemon remembers.
                    ferry.put(rows[row, [1, 0]], kept[row, [0, 1]]).wait()
                # The rows of these go to whichever tables are free, and overtake the kernels.
                last = stranger.put(*(it.region[:, [0, 2]] for it in bystanders))
                time.sleep(0.1)
                slow.enter_context(fault(daemon, "slow"))
            for transfer in *queued, last:
                transfer.wait(10)
        copy.model[:, :, :80:2] = mine.model[:, :, :80:2]
        assert copy.is_right()


@standin_only
@pytest.mark.parametrize("kind", ["cuda:0", "cpu"])
def test_the_flag_follows_the_copy_of_one_piece(daemon, ferry, kind, monkeypatch):
    monkeypatch.setattr("gpuferry._session.connection._SPIN_SECONDS", 5)
    size = 1 << 20  # On a GPU that seems busy, a small piece would go another way, with no flag.
    source, destination = Memory(size, kind), Memory(size, "cuda:0")
    sides = [ferry.register(it.view()) for it in (source, destination)]
    for seed in range(5):
        source.write(data := noise(size, seed))
        with fault(daemon, "slow"):
            ferry.put(*sides).wait()
            assert np.array_equal(destination.read(), data)


def waited_for(ferry, source, destination):
    """Make the client one that waits for each transfer, whose ring a GPU then reads directly."""
    for _ in range(4):
        ferry.put(source, destination).wait()
        time.sleep(0.02)


@pytest.mark.parametrize("count", [1500, 4097])
@pytest.mark.parametrize("wide", ["source", "destination"])
def test_long_indices_of_either_size_are_read_in_the_ring(ferry, count, wide):
    """An odd number of narrow indices leaves the wide ones after them misaligned."""
    random, rows = np.random.default_rng(0), {"source": 5000, "destination": 5000} | {wide: 70_000}
    ends = [Memory(4 * rows[side], "cuda:0", seed) for seed, side in enumerate(rows)]
    source, destination = (ferry.register(it.view((it.size // 4, 4))) for it in ends)
    expected = ends[1].read().reshape(-1, 4)
    waited_for(ferry, source[0], source[1])
    data = ends[0].read().reshape(-1, 4)
    for _ in range(4):
        reads, writes = (random.permutation(size)[:count] for size in rows.values())
        ferry.put(source[reads], destination[writes]).wait()
        expected[writes] = data[reads]
    writes[-1] = writes[0]
    with pytest.raises(gpuferry.InvalidRequest, match="repeats"):
        ferry.put(source[reads[::-1]], destination[writes]).wait()
    assert np.array_equal(ends[1].read(), expected.ravel())


@standin_only
def test_indices_stay_in_the_ring_until_the_gpu_has_read_them(daemon, ferry):
    count, puts = 2048, 40  # Together they go more than once round the ring.
    ends = [Memory(count * puts, "cuda:0", seed) for seed in range(2)]
    source, destination = (ferry.register(it.view((it.size, 1))) for it in ends)
    order = np.random.default_rng(0).permutation(count * puts).reshape(puts, count)
    waited_for(ferry, source[order[-1]], destination[order[-1]])
    with fault(daemon, "stall"):
        transfers = []
        for rows in order:
            transfers.append(ferry.put(source[rows], destination[rows]))
            time.sleep(0.005)
    for transfer in transfers:
        transfer.wait(60)
    assert np.array_equal(ends[1].read(), ends[0].read())


@standin_only
def test_a_slow_transfer_that_has_copied_its_indices_leaves_the_ring_free():
    with nodes("cuda:0", 4096) as world:
        ferry, rows, small = world.ferry, np.arange(2000), world.ferry.allocate((2, 8))
        waited_for(ferry, world.mine[0], world.mine[1])
        ferry.put(world.mine[rows], world.theirs[rows]).wait()
        words = ferry._session.connection.carrier.ring.words
        with frozen(world.there.pid):
            slow = ferry.put(world.mine[rows], world.theirs[rows])
            ferry.put(small[0], small[1]).wait()
            eventually(lambda: words[ring.REQUESTS_READ] == words[ring.REQUESTS_WRITTEN])
        slow.wait(5)


@pytest.mark.parametrize("size", [1, 1023, 1025, 8193, 300_000, (4 << 20) + 1])
def test_a_piece_that_its_client_waits_for_moves_at_any_alignment(ferry, size):
    ends = [Memory(size + 64, "cuda:0", seed) for seed in range(2)]
    source, destination = (ferry.register(it.view((it.size,))) for it in ends)
    waited_for(ferry, source[:1], source[1:2])
    data, expected = (it.read() for it in ends)
    for read, write in (0, 16), (3, 19), (4, 8), (2, 32), (7, 0):
        receipt = ferry.put(source[read : read + size], destination[write : write + size]).wait()
        expected[write : write + size] = data[read : read + size]
        assert receipt.nbytes == size
        assert np.array_equal(ends[1].read(), expected)


@pytest.mark.parametrize("count", [1, 8, 65, 600])
def test_a_notification_travels_in_the_frame_and_follows_the_bytes(ferry, owner, device, count):
    random = np.random.default_rng(count)
    mine, other = Cache(ferry, device, 1), Cache(owner, device, 2)
    theirs = ferry.open(other.region.share(write=True))
    for turn, note in enumerate([b"", b"req-17", b"\0\0", bytes(4096), b"x" * 4097, b"last"]):
        near, far = (random.permutation(SHAPE[1])[:count] for _ in range(2))
        keywords = {"notify": note} | ({"stream": False} if turn % 3 else {})
        if turn % 2:
            transfer = ferry.put(mine.region[:, near], theirs[:, far], **keywords)
            other.model[:, :, far] = mine.model[:, :, near]
        else:
            transfer = ferry.get(theirs[:, far], mine.region[:, near], **keywords)
            mine.model[:, :, near] = other.model[:, :, far]
        transfer.wait()
        assert bool(transfer.frame) == (len(note) <= 4096)
        assert owner.notifications() == [note]
        assert mine.is_right()
        assert other.is_right()


def test_a_frame_that_is_refused_delivers_no_notification(ferry, owner, device):
    mine, other, good = Cache(ferry, device, 1), Cache(owner, device, 2), np.array([5, 1])
    theirs, read_only = (ferry.open(other.region.share(write=it)) for it in (True, False))
    revoked = ferry.open(token := other.region.share(write=True))
    other.region.revoke(token)
    for cause, destination in (
        ("out of range", theirs[:, np.array([5, 700])]),
        ("repeats", theirs[:, np.array([5, 5])]),
        ("write=True", read_only[:, good]),
        ("revoked", revoked[:, good]),
    ):
        with pytest.raises(gpuferry.Error, match=cause):
            ferry.put(mine.region[:, good], destination, notify=b"no").wait()
    assert owner.notifications() == []
    assert other.is_right()


def test_a_frame_with_a_notification_becomes_the_same_request_after_a_restart(ferry):
    region, ids = ferry.allocate((4, 8)), np.array([3, 1])
    theirs = ferry.open(ferry.allocate((4, 8)).share(write=True))
    transfer = ferry.get(theirs[ids], region[ids[::-1]], notify=b"req-17")
    request, message = frames.request_for(transfer.frame, None)
    assert (request.WhichOneof("call"), message.notify) == ("get", b"req-17")
    assert message.sources[0].index[0].array.packed64 == ids.tobytes()
    assert message.destinations[0].index[0].array.packed64 == ids[::-1].tobytes()
