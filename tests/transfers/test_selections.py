"""Random selections over random strided views, against NumPy."""

import numpy as np
import pytest

import gpuferry
from tests.support.hardware import Memory, noise

SIZE = 1 << 16


def opened(ferry, owner, arrays):
    return ferry.open(owner.register(arrays).share(write=True))


class Strided:
    """A view with its axes permuted, gaps between elements and some axes reversed."""

    def __init__(self, random, shape, itemsize, start):
        strides, reach = [0] * len(shape), itemsize
        order = random.permutation(len(shape)) if random.random() < 0.4 else range(len(shape))
        for axis in reversed(order):
            reach += int(random.integers(4)) * (random.random() < 0.25)
            strides[axis] = -reach if random.random() < 0.1 else reach
            reach *= max(shape[axis], 1)
        backwards = sum(max(n - 1, 0) * -s for n, s in zip(shape, strides, strict=True) if s < 0)
        self.shape, self.strides, self.itemsize = tuple(shape), tuple(strides), itemsize
        self.offset, self.end = start + backwards, start + reach

    def on(self, memory):
        return memory.view(self.shape, f"u{self.itemsize}", self.offset, self.strides)

    def addresses(self, index):
        """The position in memory of every selected byte."""
        places = np.full(self.shape, self.offset)
        for axis, grid in enumerate(np.indices(self.shape)):
            places += grid * self.strides[axis]
        # PyTorch applies the array last, so unlike NumPy it never moves that axis to the front.
        places = places[tuple(slice(None) if isinstance(t, list) else t for t in index)]
        kept = [term for term in index if not isinstance(term, int)]
        places = places[tuple(t if t is ... or isinstance(t, list) else slice(None) for t in kept)]
        return np.add.outer(places, np.arange(self.itemsize)).ravel()


def random_index(random, wanted, repeats):
    """A part's shape, and an index that cuts `wanted` out of it."""
    shape, index = [], []
    array_axis = random.integers(len(wanted) + 1)
    for axis, count in enumerate(wanted):
        if random.random() < 0.15:
            shape.append(int(random.integers(1, 3)))
            index.append(int(random.integers(-shape[-1], shape[-1])))
        if axis == array_axis:
            size = count + int(random.integers(1, 3))
            positions = random.choice(size, count, replace=repeats)
            index.append((positions - size * (random.random(count) < 0.2)).tolist())
        elif random.random() < 0.5:
            size = count
            index.append(slice(None))
        else:
            start, step = int(random.integers(2)), int(random.integers(1, 3))
            size = start + count * step
            index.append(slice(start - size if size and count else start, size + 5, step))
        shape.append(size)
    whole = [at for at, term in enumerate(index) if term == slice(None)]
    if whole and random.random() < 0.5:
        index[whole[0]] = ...
    elif whole and whole[-1] == len(index) - 1:
        index.pop()
    return shape, tuple(index)


def random_side(random, wanted, itemsize, parts, repeats, start=0):
    shape, index = random_index(random, wanted, repeats)
    views = []
    for _ in range(parts):
        views.append(Strided(random, shape, itemsize, start + int(random.integers(17))))
        start = views[-1].end
    return views, index, np.concatenate([view.addresses(index) for view in views])


def test_indexing_matches_numpy(ferry, owner, devices):
    random = np.random.default_rng(7)
    source, destination = Memory(16 * SIZE, devices[0], seed=1), Memory(16 * SIZE, devices[1])
    data, expected = source.read(), destination.read()
    for case in range(80):
        wanted = random.choice(6, random.integers(4), p=[0.04, 0.16, 0.2, 0.2, 0.2, 0.2]).tolist()
        itemsize, parts = int(random.choice([1, 2, 8])), int(random.integers(1, 4))
        ours, index, reads = random_side(random, wanted, itemsize, parts, repeats=True)
        theirs, other_index, writes = random_side(random, wanted, itemsize, parts, repeats=False)
        with (
            ferry.register([view.on(source) for view in ours]) as mine,
            owner.register([view.on(destination) for view in theirs]) as owned,
        ):
            remote = ferry.open(owned.share(write=True))
            receipt = ferry.put(mine[index], remote[other_index]).wait()
        expected[writes] = data[reads]
        assert receipt.nbytes == len(reads), case
        assert np.array_equal(destination.read(), expected), case


def random_spans(random, total, parts):
    """Disjoint spans of `total` bytes, some empty, in any order, and the bytes that they name."""
    edges = np.sort(random.integers(total + 1, size=random.integers(60)))
    lengths = np.diff(edges, prepend=0, append=total)
    offsets = np.cumsum(lengths + random.integers(3, size=len(lengths))) - lengths
    order, which = random.permutation(len(lengths)), random.integers(parts, size=len(lengths))
    offsets, lengths = offsets[order], lengths[order]
    starts = which * 4 * SIZE + offsets
    named = np.concatenate([np.arange(a, a + n) for a, n in zip(starts, lengths, strict=True)])
    return (offsets, lengths, which), named


def test_spans_cut_differently_on_the_two_sides(ferry, owner, devices):
    random = np.random.default_rng(8)
    source, destination = Memory(12 * SIZE, devices[0], seed=1), Memory(12 * SIZE, devices[1])
    mine, owned = (
        client.register([memory.view((4 * SIZE,), offset=n * 4 * SIZE) for n in range(3)])
        for client, memory in ((ferry, source), (owner, destination))
    )
    theirs = ferry.open(owned.share(write=True))
    data, expected = source.read(), destination.read()
    for case in range(40):
        total = int(random.choice([1, 50, 3000, 3 * SIZE]))
        (ours, reads), (others, writes) = (random_spans(random, total, 3) for _ in range(2))
        ferry.put(mine.spans(*ours), theirs.spans(*others)).wait()
        expected[writes] = data[reads]
        assert np.array_equal(destination.read(), expected), case


def test_spans_of_one_length_alone_or_in_a_list(ferry, owner, devices):
    random, rows = np.random.default_rng(10), SIZE // 16
    source, destination = Memory(3 * SIZE, devices[0], seed=1), Memory(3 * SIZE, devices[1])
    mine, owned = (
        client.register([memory.view((SIZE,), offset=n * SIZE) for n in range(3)])
        for client, memory in ((ferry, source), (owner, destination))
    )
    theirs = ferry.open(owned.share(write=True))
    data, expected, verdicts = source.read(), destination.read(), set()
    for case in range(60):
        length, parts = int(random.integers(1, 18)), random.integers(3, size=(2, 3)).repeat(6, 1)
        reads, writes = (16 * random.choice(rows - 2, 18, replace=case % 5 == 0) for _ in "ab")
        writes[1] = writes[0] + 8 if case % 7 == 0 else writes[1]
        which = (int(parts[0, 0]), int(parts[1, 0])) if case % 3 == 0 else parts
        sides = [mine.spans(reads, length, which[0])], [theirs.spans(writes, length, which[1])]
        read, written = (
            np.add.outer(at + SIZE * part, np.arange(length)).ravel()
            for at, part in zip((reads, writes), which, strict=True)
        )
        if case % 2:
            sides[0].append(mine.part(0)[:1] if case % 4 == 1 else mine.spans(0, 1, 0))
            sides[1].append(theirs.part(2)[-1:] if case % 4 == 1 else theirs.spans(SIZE - 1, 1, 2))
            read, written = np.append(read, 0), np.append(written, 3 * SIZE - 1)
        verdicts.add(apart := len(set(written)) == len(written))
        if apart:
            ferry.put(*sides).wait()
            expected[written] = data[read]
        else:
            with pytest.raises(gpuferry.InvalidRequest, match="written twice"):
                ferry.put(*sides).wait()
        assert np.array_equal(destination.read(), expected), case
    assert verdicts == {True, False}
    for offset in -1, SIZE - 3:
        with pytest.raises(gpuferry.InvalidRequest, match=r"span 7 .* outside"):
            ferry.put(
                mine.spans([0] * 8, 4, 0), theirs.spans([*range(0, 28, 4), offset], 4, 1)
            ).wait()


def test_overlap_is_refused_exactly_when_a_byte_is_shared(ferry, device):
    random = np.random.default_rng(9)
    memory, verdicts = Memory(SIZE, device, seed=1), set()
    for case in range(200):
        wanted = random.integers(1, 4, size=random.integers(1, 3)).tolist()
        (ours,), index, reads = random_side(random, wanted, 2, 1, repeats=True)
        start = int(random.integers(20))
        (theirs,), other_index, writes = random_side(random, wanted, 2, 1, case % 4 == 0, start)
        if case % 5 == 0:  # Rows of the destination run into each other.
            theirs.strides = tuple(abs(stride) // 2 for stride in theirs.strides)
            writes = theirs.addresses(other_index)
        clash = len(set(writes)) < len(writes) or bool(set(writes) & set(reads))
        verdicts.add(clash)
        expected = memory.read()
        with ferry.register(ours.on(memory)) as a, ferry.register(theirs.on(memory)) as b:
            transfer = ferry.put(a[index], b[other_index])
            if clash:
                with pytest.raises(gpuferry.InvalidRequest, match="overlaps"):
                    transfer.wait()
            else:
                transfer.wait()
                expected[writes] = expected[reads]
        assert np.array_equal(memory.read(), expected), case
    assert verdicts == {True, False}


def test_every_alignment(ferry, devices):
    source, destination = Memory(1 << 20, devices[0], seed=4), Memory(1 << 20, devices[1])
    skews = np.arange(256)
    reads, writes = skews * 4096 + skews % 16, skews * 4096 + skews // 16
    lengths = np.random.default_rng(5).choice([1, 15, 17, 511, 2049, 4000], 256)
    mine, theirs = ferry.register(source.view()), ferry.register(destination.view())
    ferry.put(mine.spans(reads, lengths), theirs.spans(writes, lengths)).wait()
    data, expected = source.read(), np.zeros(1 << 20, np.uint8)
    for read, write, length in zip(reads, writes, lengths, strict=True):
        expected[write : write + length] = data[read : read + length]
    assert np.array_equal(destination.read(), expected)


def test_more_pieces_than_one_table_holds(ferry, owner, device):
    count = 150_000
    source, destination = Memory(4 * count, device, seed=6), Memory(4 * count, device)
    order = np.random.default_rng(6).permutation(count)
    mine = ferry.register(source.view((count, 4)))
    ferry.put(mine[:, :3], opened(ferry, owner, destination.view()).spans(4 * order, 3)).wait()
    found = destination.read().reshape(count, 4)
    assert np.array_equal(found[order, :3], source.read().reshape(count, 4)[:, :3])
    assert not found[:, 3].any()


def test_parts_on_different_devices_in_one_transfer(ferry, owner):
    places = ["cpu", "cuda:0", "cuda:0", "cpu"]
    sources = [Memory(300, device, seed=n) for n, device in enumerate(places)]
    destinations = [Memory(300, device) for device in sorted(places)]
    mine = ferry.register([memory.view((30, 10)) for memory in sources])
    theirs = opened(ferry, owner, [memory.view((30, 10)) for memory in destinations])
    ferry.put(mine[[3, 1]], theirs[[0, 9]]).wait()
    ferry.put(mine.spans(7, 5, [3, 1, 0, 2]), theirs.spans(200, 5, [3, 1, 0, 2])).wait()
    for seed, memory in enumerate(destinations):
        data, expected = noise(300, seed), np.zeros(300, np.uint8)
        expected[:10], expected[90:100], expected[200:205] = data[30:40], data[10:20], data[7:12]
        assert np.array_equal(memory.read(), expected)


def test_parts_pair_by_name_and_tied_weights_move_once(ferry, owner, device):
    source, destination = Memory(300, device, seed=1), Memory(300, device)
    places = {"embed": 0, "body": 100, "head": 0}
    mine = ferry.register({name: source.view((100,), offset=at) for name, at in places.items()})
    theirs = opened(
        ferry,
        owner,
        {name: destination.view((100,), offset=200 - places[name]) for name in sorted(places)},
    )
    assert ferry.put(mine, theirs).wait().nbytes == 200
    assert np.array_equal(destination.read(200), source.read(0, 100))
    assert np.array_equal(destination.read(100, 100), source.read(100, 100))

    untied = ferry.register({name: source.view((100,), offset=n) for n, name in enumerate(places)})
    with pytest.raises(gpuferry.InvalidRequest, match="written twice"):
        ferry.put(untied, theirs).wait()
    with pytest.raises(gpuferry.InvalidRequest, match="source: has no part named 'embed'"):
        ferry.put(ferry.register({"body": source.view((100,))}), theirs).wait()
    ferry.put(mine.part("body")[:10], theirs.part("head")[90:]).wait()
    assert np.array_equal(destination.read(290), source.read(100, 10))


def test_an_index_array_may_be_changed_once_it_has_been_used(ferry):
    source, destination = Memory(4, "cpu", seed=1), Memory(2, "cpu")
    index = np.array([3, 1], np.int32)
    selection = ferry.register(source.view())[index]
    index[:] = 0
    ferry.put(selection, ferry.register(destination.view())).wait()
    assert np.array_equal(destination.read(), source.read()[[3, 1]])


@pytest.mark.parametrize(
    "index", [1.5, (0, "a"), None, True, [True, False], [[0]], [0, [1]], 2**70, slice("a", None)]
)
def test_what_is_no_index_is_refused(ferry, index):
    with pytest.raises(gpuferry.InvalidRequest, match="index"):
        ferry.allocate((2, 2))[index]
