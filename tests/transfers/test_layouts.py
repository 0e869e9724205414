"""Any strided view arrives by value, on every path, and overlap is still refused."""

import time

import numpy as np
import pytest

import gpuferry
from gpuferry._shared import serving_area
from tests.support.hardware import STANDIN, Memory, memory, noise
from tests.support.layouts import DTYPES, Strided, random_indices, random_parts

KINDS = [
    ("cpu", "cpu"),
    ("cuda:0", "cuda:0"),
    ("cpu", "cuda:0"),
    ("cuda:0", "cpu"),
    ("plain", "plain"),
    ("plain", "cuda:0"),
    ("private", "private"),
    ("cuda:0", "private"),
]
every_kind = pytest.mark.parametrize("kinds", KINDS, ids="-to-".join)


def check(ferry, owner, kinds, sources, destinations, how="put", indices=(..., ...)):
    """Move one region to another, and compare all of the destination's memory with NumPy's."""
    source, destination = memory(kinds[0], sources[-1].end), memory(kinds[1], destinations[-1].end)
    source.write(data := noise(sources[-1].end, seed=1))
    expected = np.zeros(destinations[-1].end, np.uint8)
    for read, written in zip(sources, destinations, strict=True):
        written.over(expected)[indices[1]] = read.over(data)[indices[0]]
    reader, writer = (owner, ferry) if how == "get" else (ferry, owner)
    with (
        reader.register([it.of(source) for it in sources]) as reads,
        writer.register([it.of(destination) for it in destinations]) as writes,
    ):
        if how == "get":
            ferry.get(ferry.open(reads.share())[indices[0]], writes[indices[1]]).wait()
        elif how == "put":
            ferry.put(reads[indices[0]], ferry.open(writes.share(write=True))[indices[1]]).wait()
        else:
            theirs = ferry.open(writes.share(write=True))
            with ferry.prepare_put(reads[indices[0]], theirs[indices[1]]) as prepared:
                for _ in range(6):  # The later starts are replays.
                    destination.write(np.zeros_like(expected))
                    prepared.start().wait()
        assert np.array_equal(destination.read(), expected), (how, sources, destinations, indices)


def transposed(rows, columns, dtype="uint8"):
    """A dense matrix and a column-major one."""
    size = np.dtype(dtype).itemsize
    return [
        [Strided((rows, columns), dtype, 0, strides, rows * columns * size)]
        for strides in ((columns * size, size), (size, rows * size))
    ]


@every_kind
def test_random_layouts_arrive_as_numpy_copies_them(ferry, owner, kinds):
    random = np.random.default_rng(KINDS.index(kinds))
    for number in range(18 if STANDIN else 60):
        sources, destinations = random_parts(random, 60_000 if number % 6 == 5 else 3000)
        indices = (..., ...)
        if len({it.shape for it in sources}) == 1 and random.random() < 0.5:
            indices = random_indices(random, sources[0].shape)
        how = random.choice(["put", "get", "prepared"])
        check(ferry, owner, kinds, sources, destinations, how, indices)


@every_kind
def test_a_transpose_with_more_elements_than_max_pieces(ferry, owner, kinds):
    dense, turned = transposed(2100, 1031, "int16") if STANDIN else transposed(7168, 4099, "int32")
    check(ferry, owner, kinds, dense, turned, "put")
    check(ferry, owner, kinds, turned, dense, "get")


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_kernel_transposes_every_size_of_element_and_tile(ferry, other, dtype):
    for shape in (64, 256), (33, 257), (300, 3), (3, 300), (16, 17), (1000, 48):
        check(ferry, other, ("cuda:0", "cuda:0"), *transposed(*shape, dtype))


def test_tensors_of_one_layout_keep_their_own_addresses_and_alignments(ferry, other):
    for read, written in (0, 0), (16, 48), (1, 0), (17, 32), (4, 8), (20, 40), (0, 2):
        for strides in (1, 40), (96, 1), (-96, 1):
            first = 96 * 39 if strides[0] < 0 else 0
            source = Strided((40, 32), "uint8", read + first, strides, 4096)
            dense = Strided((40, 32), "uint8", written, (32, 1), 4096)
            check(ferry, other, ("cuda:0", "cuda:0"), [source], [dense])


def test_two_whole_views_are_checked_like_any_others(ferry):
    space = Memory(4096, "cuda:0", seed=1)
    before = space.read()

    def region(offset, strides, shape=(40, 32), dtype="uint8", name="w"):
        return ferry.register({name: space.view(shape, dtype, offset=offset, strides=strides)})

    turned = region(1280, (1, 40))
    for cause, destination in (
        ("overlaps", region(1, (32, 1))),
        ("overlaps", region(2559, (32, 1))),
        ("overlaps", region(2560, (16, 1))),
        ("no part named", region(0, (32, 1), name="b")),
        ("dtype", region(0, (32, 1), dtype="int8")),
        ("shape", region(0, (40, 1), (32, 40))),
    ):
        with pytest.raises(gpuferry.InvalidRequest, match=cause):
            ferry.put(turned, destination).wait()
    assert np.array_equal(space.read(), before)
    for offset in 0, 2560:
        ferry.put(turned, region(offset, (32, 1))).wait()
        assert np.array_equal(
            space.read()[offset:][:1280], before[1280:2560].reshape(32, 40).T.ravel()
        )


def test_a_long_index_array_beside_a_transpose(ferry, owner, device):
    rows = np.random.default_rng(0).permutation(70_000)
    check(ferry, owner, (device, device), *transposed(70_000, 5), indices=(rows, rows[::-1]))


def test_a_strided_view_to_and_from_spans(ferry, device):
    source, destination = Memory(1 << 17, device, seed=1), Memory(1 << 17, device)
    mine = ferry.register(source.view((512, 256), strides=(1, 512)))
    theirs, expected = ferry.register(destination.view()), source.read().reshape(256, 512).T
    for count in 1, 4, 1024:
        length = (1 << 17) // count
        spans = theirs.spans(np.arange(count)[::-1] * length, length)
        ferry.put(mine, spans).wait()
        assert np.array_equal(destination.read().reshape(count, -1)[::-1].ravel(), expected.ravel())
        source.write(np.zeros(1 << 17, np.uint8))
        ferry.put(spans, mine).wait()
        assert np.array_equal(source.read().reshape(256, 512).T, expected)


def test_an_owner_that_takes_no_grids_gets_every_piece_listed(ferry, other, monkeypatch):
    monkeypatch.setattr(serving_area, "TAKES_GRIDS_OFFSET", serving_area.TAKES_GRIDS_OFFSET + 1)
    monkeypatch.delattr("gpuferry._memory.serving.copy_grids")
    dense, turned = transposed(300, 200)
    check(ferry, other, ("plain", "plain"), turned, dense)


def test_interleaved_views_are_told_from_overlapping_ones_without_listing_them(ferry):
    block = Memory(4096 * 4096, "cpu", seed=1)
    matrix = block.view((4096, 4096))
    region = ferry.register({"w": matrix, "turned": matrix.T})
    w, turned, expected = region.part("w"), region.part("turned"), matrix.copy()
    began = time.monotonic()
    for source, destination in (w, turned), (w[:, :-2:2], w[:, 2::2]), (w[:2049], turned[2047:]):
        with pytest.raises(gpuferry.InvalidRequest, match="overlaps the source"):
            ferry.put(source, destination).wait()
    assert time.monotonic() - began < 2
    ferry.put(w[:, ::2], w[:, 1::2]).wait()
    ferry.put(w[:2048, :2048], turned[2048:, :2048]).wait()
    expected[:, 1::2] = expected[:, ::2]
    expected.T[2048:, :2048] = expected[:2048, :2048]
    assert np.array_equal(matrix, expected)


def test_a_huge_destination_that_may_overlap_itself_is_refused(ferry, owner):
    block = Memory(5 * 4096, "cpu")
    mine = ferry.register(Memory(1, "cpu").view((4096, 4096), strides=(0, 0)))
    owned = owner.register(block.view((4096, 4096), strides=(2, 3)))
    with pytest.raises(gpuferry.LimitExceeded, match=r"may overlap.*max_pieces"):
        ferry.put(mine, ferry.open(owned.share(write=True))).wait()


@pytest.mark.parametrize("step", [1, 2], ids=["pieces", "grids"])
def test_an_overlap_names_both_parts(ferry, step):
    data, spare = (Memory(1 << 16, "cpu").view()[::step] for _ in range(2))
    mine = ferry.register({"q": spare[:1000], "k\n": spare[1000:2000], "v": data[5000:6000]})
    theirs = ferry.register({"q": data[:1000], "k\n": data[5999:6999], "v": data[2000:3000]})
    with pytest.raises(gpuferry.InvalidRequest) as refusal:
        ferry.put(mine, theirs).wait()
    assert r"destination part 'k\n' shares memory with source part 'v'" in str(refusal.value)
    sources = ferry.register([spare[:1000], spare[1000:2000], spare[2000:3000]])
    theirs = ferry.register([data[:1000], data[3000:4000], data[999:1999]])
    with pytest.raises(gpuferry.InvalidRequest, match="part 0 and part 2 share memory"):
        ferry.put(sources, theirs).wait()


def test_an_overlap_of_spans_names_both_parts(ferry):
    data = Memory(4096, "cpu").view()
    mine = ferry.register(Memory(30, "cpu").view())
    theirs = ferry.register({"a": data[:100], "b": data[100:200], "c": data[150:250]})
    with pytest.raises(gpuferry.InvalidRequest, match="part 'b' and part 'c' share memory"):
        ferry.put(mine, theirs.spans([0, 0, 55], 10, parts=[2, 0, 1])).wait()


def test_a_mismatch_of_names_gives_counts_and_examples_from_both_sides(ferry):
    rows = Memory(64, "cpu").view((16, 4))
    mine = ferry.register({"head": rows[0], **{f"module.{n}": rows[n] for n in range(1, 6)}})
    theirs = ferry.register({"head": rows[8], **{f"{n}\x1b": rows[8 + n] for n in range(1, 3)}})
    with pytest.raises(gpuferry.InvalidRequest) as refusal:
        ferry.put(mine, theirs).wait()
    assert str(refusal.value) == (
        r"source: has no part named '1\x1b' or '2\x1b' (it lacks 2 of the destination's 3 names); "
        "destination: has no part named 'module.1' or 'module.2' or 'module.3' "
        "(it lacks 5 of the source's 6 names)"
    )


@pytest.mark.parametrize("keywords", [{}, {"label": "step", "timeout": 9, "stream": False}])
def test_a_repeated_one_is_prepared_and_ends_as_any_other_does(ferry, owner, keywords):
    source, destination = Memory(6000, "cuda:0"), Memory(6000, "cuda:0")
    mine = ferry.register(source.view((60, 100)))
    owned = owner.register(destination.view((60, 100), strides=(1, 60)))
    theirs = ferry.open(token := owned.share(write=True))
    expected = np.zeros((60, 100), "uint8")
    for seed in range(12):
        source.write(values := noise(6000, seed).reshape(60, 100))
        index = np.s_[:, seed % 2 :: 3]
        transfer, expected[index] = ferry.put(mine[index], theirs[index], **keywords), values[index]
        assert transfer.wait().nbytes == values[index].nbytes
        assert np.array_equal(destination.read().reshape(100, 60).T, expected)
        ferry.open(token)
    assert transfer.frame  # It went as a compact frame.
    assert ferry.transfers(limit=1).transfers[0].label == keywords.get("label", "")
    ferry.put(mine[index], theirs[index], label="other").wait()
    assert ferry.transfers(limit=1).transfers[0].label == "other"
    for _ in range(4):
        ferry.put(mine[index], theirs[index], notify=b"done").wait()
        assert owned.receive(5) == b"done"
    owned.revoke(token)
    with pytest.raises(gpuferry.AccessDenied, match="revoked"):
        ferry.put(mine[index], theirs[index]).wait()
    mine.close()
    with pytest.raises(gpuferry.Error, match=r"region|revoked"):
        ferry.put(mine[index], theirs[index]).wait()


def test_labels_that_change_leave_room_to_prepare_a_repeated_one(ferry):
    source, destination = Memory(600, "cuda:0"), Memory(600, "cuda:0")
    mine = ferry.register(source.view((6, 100)))
    theirs = ferry.register(destination.view((6, 100), strides=(1, 6)))
    for step in range(520):
        ferry.put(mine, theirs, label=f"step {step // 2}").wait()
    for _ in range(4):
        (transfer := ferry.put(mine, theirs)).wait()
        ferry.status()
    assert transfer.frame
