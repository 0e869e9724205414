"""Registering memory, and the ways in which that has gone wrong elsewhere."""

from itertools import product

import numpy as np
import pytest
import torch

import gpuferry
from gpuferry._shared.gpu import driver as drivers
from tests.conftest import GPUS, checked_daemon
from tests.support.hardware import CHUNK, Memory, View
from tests.support.processes import metric, run_child


def test_an_array_over_several_chunks_arrives_whole_by_the_fast_path(ferry, other):
    source, destination = Memory.chunked(4, seed=1), Memory.chunked(5)
    shape = 3, CHUNK + 1
    mine = ferry.register(source.view(shape, offset=CHUNK - 3))
    theirs = ferry.open(other.register(destination.view(shape, offset=CHUNK + 5)).share(write=True))
    receipt = ferry.put(mine[[2, 0, 1]], theirs).wait()
    expected = np.zeros(5 * CHUNK, np.uint8)
    expected[CHUNK + 5 : 4 * CHUNK + 8] = source.read(CHUNK - 3).reshape(shape)[[2, 0, 1]].ravel()
    assert np.array_equal(destination.read(), expected)
    assert (receipt.path, receipt.staged) == ("kernel", False)


def test_more_chunks_than_one_message_carries_descriptors(ferry):
    memory, small = Memory.chunked(260), Memory(260, "cpu", seed=2)
    ferry.put(ferry.register(small.view()), ferry.register(memory.view((260, CHUNK)))[:, -1]).wait()
    assert [memory.read(n * CHUNK - 1, 1)[0] for n in range(1, 261)] == list(small.read())


def test_overlap_is_seen_between_separate_mappings_of_the_same_chunks(ferry, other):
    memory = Memory.chunked(3)
    mine = ferry.register(memory.view((2 * CHUNK,)))
    theirs = ferry.open(other.register(memory.view(offset=CHUNK)).share(write=True))
    for length in 10, [5, 5]:
        offsets = np.array([0, 5]) if length != 10 else 0
        with pytest.raises(gpuferry.InvalidRequest, match="overlaps the source"):
            ferry.put(mine.spans(CHUNK + offsets, length), theirs.spans(offsets + 1, length)).wait()
    assert ferry.put(mine.spans(0, 10), theirs.spans(0, 10)).wait().nbytes == 10


@pytest.mark.parametrize("cache", [True, False])
def test_closing_one_of_two_arrays_in_an_allocation(cache):
    with checked_daemon(mapping_cache=cache) as daemon, daemon.connect() as ferry:
        for memory in Memory(CHUNK, "cuda:0"), Memory.chunked(1):
            source = Memory(100, "cuda:0", seed=1)
            mine, before = ferry.register(source.view()), ferry.status().mappings
            first, second = (ferry.register(memory.view((100,), offset=at)) for at in (3, 1001))
            assert ferry.status().mappings - before == (1 if cache else 2)
            first.close()
            ferry.put(mine, second).wait()
            expected = np.zeros(CHUNK, np.uint8)
            expected[1001:1101] = source.read()
            assert np.array_equal(memory.read(), expected)
        hits = metric(daemon, "gpuferry_mapping_lookups_total", result="hit")
        assert (hits > 0) == cache


def test_new_memory_at_an_old_address_is_not_taken_for_the_old(ferry, device):
    destination = ferry.allocate(CHUNK)
    for seed in range(5):
        memory = Memory(CHUNK, device, seed)
        with ferry.register(memory.view()) as region:
            ferry.put(region, destination).wait()
        assert np.array_equal(np.asarray(destination), memory.read())
        del memory, region


def test_a_view_anywhere_in_allocated_host_memory_is_mapped_not_served(ferry):
    size, sink = (5 << 20) + 3, ferry.allocate(1)
    views = [np.asarray(ferry.allocate(size)) for _ in range(2)]
    for value, (view, at) in enumerate(product(views, (0, 2 << 20, size - 1)), start=1):
        view[at] = value
        assert not ferry.put(ferry.register(view[at : at + 1]), sink).wait().staged
        assert sink.read() == bytes([value])


def fill_first_gpu(run_dir):
    with gpuferry.connect(run_dir) as ferry:
        region = ferry.allocate(4, device="cuda:0")
        region.write(b"here")
        for made in Memory(4, "cuda:0"), Memory.chunked(1):  # Each kind of handle names its GPU.
            ferry.put(region, ferry.register(made.view((4,)))).wait()
            assert made.read(0, 4).tobytes() == b"here"
        print(region.read().decode(), [gpu.active for gpu in ferry.status().gpus])


@pytest.mark.skipif(len(GPUS) < 2, reason="needs two GPUs")
def test_gpus_are_matched_by_uuid_not_by_number():
    with checked_daemon() as daemon:
        output = run_child(fill_first_gpu, daemon.run_dir, env={"CUDA_VISIBLE_DEVICES": "1"})
    assert output.startswith("here [False, True")


def test_a_gpu_that_the_daemon_cannot_see_is_named(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with checked_daemon() as daemon, daemon.connect() as ferry:
        with pytest.raises(gpuferry.NotFound, match=drivers.load().gpus[0].uuid):
            ferry.allocate(4, device="cuda:0")
        assert ferry.allocate(4).read() == bytes(4)


@pytest.mark.parametrize(
    ("array", "error", "cause"),
    [
        (np.array([None]), gpuferry.Unsupported, "Python objects; pass astype"),
        ({"w": torch.ones(2).to_sparse()}, gpuferry.Unsupported, "part 'w'.*pass to_dense"),
        (torch.ones(2, device="meta"), gpuferry.Unsupported, "on meta; pass a copy on the CPU"),
        (torch.ones(2, dtype=torch.cfloat).conj(), gpuferry.Unsupported, "resolve_conj"),
        (np.array(["a"]), gpuferry.InvalidRequest, "dtype.*pass view"),
        (np.ones(2, ">f4"), gpuferry.InvalidRequest, "dtype.*pass view"),
        ([np.ones(0), "text"], gpuferry.InvalidRequest, "part 1: a str is not an array"),
        ({1: np.ones(0)}, gpuferry.InvalidRequest, "keys"),
    ],
)
def test_what_cannot_be_registered_says_why(ferry, array, error, cause):
    with pytest.raises(error, match=cause):
        ferry.register(array)


def test_a_dtensor_is_told_to_pass_its_shard(ferry, monkeypatch):
    from torch.distributed.tensor import DTensor, init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        sharded = DTensor.from_local(torch.ones(4), init_device_mesh("cpu", (1,)))
        with pytest.raises(gpuferry.Unsupported, match=r"DTensor; pass to_local\(\)"):
            ferry.register(sharded)
        assert ferry.register(sharded.to_local()).parts[0].shape == (4,)
    finally:
        torch.distributed.destroy_process_group()


def test_an_array_that_claims_more_than_its_allocation(ferry):
    memory = Memory(CHUNK, "cuda:0")
    with pytest.raises(gpuferry.InvalidRequest, match=f"claims bytes 0 to {1 << 34}"):
        ferry.register(View(memory, 0, (1 << 34,), "uint8", None))


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.int64, torch.complex128]
)
def test_torch_views_of_allocated_memory(ferry, dtype):
    pools = [torch.from_dlpack(ferry.allocate((4, 6), dtype)) for _ in range(2)]
    assert (pools[0].dtype, pools[0].shape) == (dtype, (4, 6))
    pools[0].view(torch.uint8).random_(2)
    sources, destinations = (
        {"scalar": p[0, 0], "empty": p[:0], "turned": torch.nn.Parameter(p[1:], False).T}
        for p in pools
    )
    mine = ferry.register(sources)
    size, name = dtype.itemsize, str(dtype).removeprefix("torch.")
    assert mine.parts[2] == gpuferry.Part("turned", name, (6, 3), (size, 6 * size), "cpu")
    assert ferry.put(mine, ferry.register(destinations)).wait().nbytes == 19 * size
    pools[0].view(torch.uint8)[0, size:] = 0
    assert torch.equal(pools[0].view(torch.uint8), pools[1].view(torch.uint8))


def test_offsets_past_four_gigabytes(ferry, device):
    rows, width = 4100, 1 << 20
    large, small = Memory(rows * width, device), Memory(64, device, seed=1)
    mine, theirs = ferry.register(small.view((4, 16))), ferry.register(large.view((rows, width)))
    ferry.put(mine[:2], theirs[[4099, 4097], 1:17]).wait()
    ferry.put(mine[2], theirs[4098, -16:]).wait()
    ferry.put(mine[3], theirs.spans([2**32 - 3, 2**32 + 5], 8)).wait()
    places = 4099 * width + 1, 4097 * width + 1, 4099 * width - 16, 2**32 - 3
    assert np.array_equal(np.concatenate([large.read(at, 16) for at in places]), small.read())
    assert not large.read(0, 4 * width).any()


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        (((2, -1),), gpuferry.InvalidRequest, "negative"),
        ((1.5,), gpuferry.InvalidRequest, "shape"),
        ((4, "float13"), gpuferry.InvalidRequest, "float13"),
        ((4, "uint8", "tpu"), gpuferry.InvalidRequest, "tpu"),
        ((4, "uint8", "cuda:99"), gpuferry.NotFound, "cuda:99"),
        (((2**40, 2**40),), gpuferry.InvalidRequest, "larger than any memory"),
        ((2**45,), gpuferry.LimitExceeded, "memory"),
        ((2**45, "uint8", "cuda:0"), gpuferry.LimitExceeded, "no room"),
    ],
)
def test_bad_allocations(ferry, arguments, error, cause):
    with pytest.raises(error, match=cause):
        ferry.allocate(*arguments)


def test_arguments_of_the_wrong_kind(ferry):
    region = ferry.allocate((2, 4))
    for call in (
        lambda: region.read(offset=1.5),
        lambda: region.write(b"x", offset=None),
        lambda: region.write(b"x", offset=8),
        lambda: region.share(ttl="soon"),
        lambda: region.receive(-1),
        lambda: ferry.register({"\ud800": np.ones(0)}),
        lambda: ferry.put(region[0], region[1], stream="default"),
    ):
        with pytest.raises(gpuferry.InvalidRequest):
            call()
    for timeout in np.float32(3), 10**400, None:
        assert ferry.put(region[0], region[1], timeout=timeout).wait(timeout).nbytes == 4


def test_allocations_that_are_mapped_end_to_end_are_not_copied_as_one(ferry, owner, devices):
    sources = [Memory(CHUNK, devices[0], seed) for seed in range(4)]
    mine = ferry.register([memory.view() for memory in sources])
    for order in [0, 1, 2, 3], [3, 2, 1, 0]:  # One of them follows the daemon's addresses.
        targets = [Memory(CHUNK, devices[1]) for _ in sources]
        owned = owner.register([memory.view() for memory in targets])
        theirs = ferry.open(owned.share(write=True))
        ferry.put([mine.part(n) for n in order], [theirs.part(n) for n in order]).wait()
        for source, target in zip(sources, targets, strict=True):
            assert np.array_equal(source.read(), target.read())
