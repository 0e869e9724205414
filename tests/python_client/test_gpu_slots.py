"""Memory with no handle that its owner copies with a kernel, through slots on a GPU."""

import ctypes
import itertools
import time
import weakref

import numpy as np
import psutil
import pytest

import gpuferry
from gpuferry._memory import gpu_copier, held
from gpuferry._session import registration
from gpuferry._shared import pieces, serving_area
from gpuferry._shared.gpu import driver as drivers
from gpuferry._shared.pages import map_pages, unmap_pages
from tests.conftest import GPUS, checked_daemon
from tests.support.copies import caught_copying, end_by
from tests.support.hardware import CHUNK, STANDIN, Memory, View, noise, on_gpu, used_gpu_bytes
from tests.support.processes import child, eventually
from tests.support.raw import Raw, memfd

MIB = 1 << 20
SLOTS = serving_area.GPU_SLOTS


class Pinned:
    """Host memory that this process has pinned, all of it or the first `pinned` bytes."""

    def __init__(self, size, pinned=None):
        self.size, self.address = size, map_pages(size)
        self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.address))
        self.read = self.bytes.copy
        weakref.finalize(self, unmap_pages, self.address, size).atexit = False
        on_gpu("pin", self.address, pinned or size)
        self.unpin = weakref.finalize(self, on_gpu, "unpin", self.address)
        self.unpin.atexit = False

    def write(self, data):
        self.bytes[:] = data

    def view(self, shape=None):
        return View(self, 0, shape or (self.size,), "uint8", None)


def make(kind, size, seed=None):
    """A kind is a device, "pinned", or "unshared" for GPU chunks that cannot be exported."""
    if kind == "unshared":
        return Memory.chunked(-(-size // CHUNK), seed, shareable=False)
    made = Pinned(size) if kind == "pinned" else Memory(size, kind)
    if seed is not None:
        made.write(noise(size, seed))
    return made


@pytest.fixture
def small_slots(monkeypatch):
    """A few MiB then get slots, and fill each of them more than once."""
    monkeypatch.setattr(registration, "_WORTH_GPU_SLOTS", 4 * MIB)
    monkeypatch.setattr(serving_area, "GPU_SLOT_BYTES", MIB)


@pytest.fixture
def as_if_apart(monkeypatch):
    """A caller does not recognise this process's own tokens, so only the owner's thread checks."""
    monkeypatch.setattr(held.HeldArrays, "note_token", lambda *_: None)


def put_on_a_gpu(ferry, source):
    """Put all of some memory on the GPU, check the bytes, and return the receipt."""
    landed = Memory(source.size, "cuda:0")
    with ferry.register(source.view()) as mine, ferry.register(landed.view()) as theirs:
        receipt = ferry.put(mine, theirs).wait()
    assert np.array_equal(landed.read(), source.read())
    return receipt


KINDS = "unshared", "pinned", "cuda:0", "cpu"
PAIRS = [pair for pair in itertools.product(KINDS, KINDS) if {"unshared", "pinned"} & set(pair)]


@pytest.mark.usefixtures("small_slots")
@pytest.mark.parametrize("kinds", PAIRS + [("unshared", gpu) for gpu in GPUS[1:]], ids="-to-".join)
def test_either_end_of_a_put_or_get(ferry, other, kinds):
    rows, width, random = 512, 20_480, np.random.default_rng(1)
    source, destination = make(kinds[0], rows * width, 1), make(kinds[1], rows * width)
    here, there = (it.read().reshape(rows, width) for it in (source, destination))
    mine = ferry.register(source.view((rows, width)))
    owned = other.register(destination.view((rows, width)))
    theirs = ferry.open(owned.share(write=True))
    on_gpus = "cpu" not in kinds and set(kinds) != {"pinned"}
    if kinds[1] in GPUS[1:]:
        on_gpus = drivers.load().can_reach(GPUS.index(kinds[1]), 0)
    for reads, writes, large in (
        (np.s_[:], np.s_[:], True),
        (random.permutation(rows)[:400], random.permutation(rows)[:400], True),
        (np.s_[:, 3:20_000], np.s_[:, 6:20_003], True),
        (np.s_[3, 5:99], np.s_[7, 1:95], False),
        (np.s_[:2, :18_000:2], np.s_[20:22, 1:18_001:2], False),  # More than one order holds.
    ):
        put = ferry.put(mine[reads], theirs[writes]).wait()
        there[writes] = here[reads]
        assert np.array_equal(destination.read(), there.ravel())
        there += 1
        destination.write(there.ravel())
        got = ferry.get(theirs[reads], mine[writes]).wait()
        here[writes] = there[reads]
        assert np.array_equal(source.read(), here.ravel())
        for receipt in put, got:
            expected = ("owner-gpu", False) if on_gpus and large else ("owner", True)
            assert (receipt.path, receipt.staged) == expected
            assert "Client.allocate" in receipt.reason
            if kinds[1] in GPUS[1:] and large and not on_gpus:
                assert "no peer access" in receipt.reason
    with pytest.raises(gpuferry.Unsupported, match="direct"):
        ferry.put(mine, theirs, direct=True).wait()


@pytest.mark.parametrize("kind", ["unshared", "pinned"])
def test_only_a_large_region_gets_slots(ferry, kind):
    small, large = make(kind, 62 * MIB, 1), make(kind, 64 * MIB, 2)
    receipt = put_on_a_gpu(ferry, small)
    assert receipt.path == "owner"
    assert "no slots on a GPU" in receipt.reason
    assert put_on_a_gpu(ferry, large).path == "owner-gpu"
    assert put_on_a_gpu(ferry, small).path == "owner-gpu"


@pytest.mark.skipif(STANDIN, reason="PyTorch needs a real GPU to pin")
def test_a_pinned_pytorch_tensor(ferry):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    source = torch.randint(256, (4096, 32_768), dtype=torch.uint8, device="cuda")
    pinned = torch.zeros(source.shape, dtype=torch.uint8, pin_memory=True)[1:]
    rows = np.random.default_rng(1).permutation(4095)
    receipt = ferry.put(ferry.register(source)[rows], ferry.register(pinned)).wait()
    assert receipt.path == "owner-gpu"
    assert torch.equal(pinned, source.cpu()[rows])


@pytest.mark.usefixtures("small_slots")
@pytest.mark.parametrize(
    "kinds", [("unshared", "cuda:0"), ("unshared", "cpu"), ("pinned", "cuda:0")]
)
def test_the_owner_makes_no_driver_call_for_each_piece(ferry, monkeypatch, kinds):
    mine, theirs = (ferry.register(make(kind, 4 * MIB).view((1024, 4096))) for kind in kinds)
    calls, real = [], drivers.load().copy
    monkeypatch.setattr(drivers.load(), "copy", lambda *given: calls.append(real(*given)))
    ferry.put(mine[np.random.default_rng(1).permutation(1024)], theirs).wait()
    assert 1 <= len(calls) <= 4  # A table for each window.


@pytest.mark.parametrize("outward", [True, False])
def test_large_host_pieces_take_no_call_each(monkeypatch, outward):
    scattered, packed = noise((32, 128 << 10), 1), noise((16, 128 << 10), 2)
    rows, width = np.random.default_rng(1).permutation(32)[:16], packed.shape[1]
    expected = scattered[rows] if outward else packed.copy()
    ends = scattered.ctypes.data + rows * width, packed.ctypes.data + np.arange(16) * width
    monkeypatch.setattr(pieces, "ctypes", None)
    reads, writes = ends if outward else ends[::-1]
    pieces.copy_pieces(reads, writes, np.full(16, width), not outward, outward)
    assert np.array_equal(scattered[rows], expected)
    assert np.array_equal(packed, expected)


@pytest.mark.usefixtures("small_slots")
def test_two_owners_put_to_each_other_with_every_slot_in_use(ferry, other):
    shape = 3, 8 * MIB
    ours, theirs = make("unshared", 24 * MIB, 1), make("unshared", 24 * MIB, 2)
    expected = np.concatenate([ours.read()[: 8 * MIB], theirs.read()[8 * MIB : 16 * MIB]])
    mine, owned = ferry.register(ours.view(shape)), other.register(theirs.view(shape))
    far, near = ferry.open(owned.share(write=True)), other.open(mine.share(write=True))
    mapped = ferry.allocate(8 * MIB, device="cuda:0")
    rounds = [
        (ferry.put(mine[0], far[0]), other.put(owned[1], near[1]), ferry.put(mine[2], mapped))
        for _ in range(3)
    ]
    assert {transfer.wait(60).path for transfer in itertools.chain(*rounds)} == {"owner-gpu"}
    for memory in ours, theirs:
        assert np.array_equal(memory.read()[: 16 * MIB], expected)


@pytest.mark.usefixtures("small_slots")
@pytest.mark.parametrize("lack", ["an older daemon", "no room", "no budget", "no kernel"])
def test_the_host_slots_remain_when_those_on_the_gpu_cannot_be_had(lack, monkeypatch, caplog):
    def fail(*_):
        raise drivers.DriverError("the driver says no")

    source = make("unshared", 8 * MIB, 1)
    settings = {"client_mapped_bytes": 128 * MIB} if lack == "no budget" else {}
    with checked_daemon(**settings) as daemon, daemon.connect() as ferry:
        if lack == "an older daemon":
            ferry._session.welcome.takes_gpu_slots = False
        elif lack == "no kernel":
            monkeypatch.setattr(gpu_copier, "_kernels", fail)
        else:
            size = 32 * MIB if lack == "no budget" else 1 << 40
            monkeypatch.setattr(serving_area, "GPU_SLOT_BYTES", size)
        rows, landed = (
            np.random.default_rng(1).permutation(64),
            ferry.allocate(8 * MIB, device="cuda:0"),
        )
        receipt = ferry.put(
            ferry.register(source.view((64, MIB // 8)))[rows], landed.spans(0, 8 * MIB)
        ).wait()
        assert landed.read() == source.read().reshape(64, -1)[rows].tobytes()
    assert receipt.path == ("owner-gpu" if lack == "no kernel" else "owner")
    cause = {"no room": "no room", "no budget": "client_mapped_bytes", "no kernel": "says no"}
    assert cause[lack] in caplog.text if lack in cause else not caplog.text


@pytest.mark.usefixtures("small_slots")
def test_no_kernel_crosses_to_pinned_memory_if_the_daemon_forbids_that():
    with checked_daemon(kernel_across_pcie=False) as daemon, daemon.connect() as ferry:
        assert put_on_a_gpu(ferry, make("pinned", 4 * MIB, 1)).path == "owner"


@pytest.mark.usefixtures("small_slots", "as_if_apart")
def test_no_kernel_touches_memory_that_is_not_pinned(ferry, other):
    whole, half = make("pinned", 8 * MIB, 1), Pinned(8 * MIB, pinned=4 * MIB)
    half.write(noise(8 * MIB, 2))
    owned = other.register(whole.view((64, MIB // 8)))
    assert put_on_a_gpu(other, half).path == "owner"
    theirs, mine = ferry.open(owned.share()), ferry.allocate((64, MIB // 8), device="cuda:0")
    whole.unpin()
    with pytest.raises(gpuferry.NotFound, match="freed or moved"):
        ferry.get(theirs[np.arange(64)[::-1]], mine).wait()


@pytest.mark.usefixtures("small_slots", "as_if_apart")
def test_memory_is_refused_while_its_engine_sleeps_and_served_once_it_wakes(ferry, other):
    cache, rows = make("unshared", 8 * MIB), np.arange(64)[::-1]
    owned = other.register(cache.view((64, MIB // 8)))
    theirs, mine = ferry.open(owned.share()), ferry.allocate((64, MIB // 8), device="cuda:0")
    with cache.unmapped(), pytest.raises(gpuferry.NotFound, match="freed or moved"):
        ferry.get(theirs[rows], mine).wait()
    cache.write(data := noise((64, MIB // 8), 1))
    assert ferry.get(theirs[rows], mine).wait().path == "owner-gpu"
    assert mine.read() == data[rows].tobytes()


def test_a_client_that_lies_about_its_slots_is_refused(daemon, ferry):
    slots, more = Memory(SLOTS * 2 * MIB, "cuda:0"), Memory(SLOTS * 2 * MIB, "cuda:0")
    uuid = drivers.load().gpus[0].uuid

    def request(memory=slots, gpu=0, slot_bytes=2 * MIB, **lies):
        handle = {"gpu": uuid, "cuda_ipc": on_gpu("export_ipc", memory.address), **lies}
        return {"gpu": gpu, "memory": handle, "slot_bytes": slot_bytes}

    def refused(message, **call):
        with pytest.raises(gpuferry.InvalidRequest, match=message):
            raw.call(**call)

    before = ferry.status().mappings
    with Raw(daemon) as raw, memfd(serving_area.SIZE) as area:
        refused("shared its window", share_slots=request())
        raw.call([area.fileno()], deposit={"bundle": 1, "count": 1})
        raw.call(share_window={"bundle": 1})
        with_area = ferry.status().mappings
        refused("do not fit", share_slots=request(slot_bytes=3 * MIB))
        for size in 0, 1, MIB + 1, 1 << 62, (1 << 64) - 1:
            refused("slot_bytes", share_slots=request(slot_bytes=size))
        refused("gpu: 256", share_slots=request(gpu=256))
        refused("cannot be mapped", share_slots=request(cuda_ipc=b"short"))
        refused("UUID", share_slots={"slot_bytes": MIB})
        assert ferry.status().mappings <= with_area
        raw.call(share_slots=request(gpu=255))
        refused("already shared", share_slots=request(more, gpu=255))
        # Both are sent before either has been mapped.
        for memory in slots, more:
            raw.send(share_slots=request(memory))
        answers = [raw.frame(), raw.frame()]
        assert sum(b"already shared" in answer for answer in answers) == 1
    eventually(lambda: ferry.status().mappings <= before, 2)


@pytest.mark.usefixtures("small_slots")
@pytest.mark.parametrize("ending", ["cancel", "revoke", "close", "leave", "daemon dies"])
def test_an_end_waits_for_the_copy_under_way_and_skips_the_rest(ending, monkeypatch):
    landed, ones = make("pinned", 16 * MIB), make("cuda:0", 16 * MIB, 1)
    with checked_daemon() as daemon, daemon.connect() as ferry, daemon.connect() as owner:
        source, owned = ferry.register(ones.view()), owner.register(landed.view())
        token = owned.share(write=True)
        with caught_copying(monkeypatch, gpu_copier.GpuCopier, "copy", 1) as await_copy:
            if ending in ("cancel", "daemon dies"):
                transfer = owner.get(owner.open(source.share()), owned)
            else:
                transfer = ferry.put(source, ferry.open(token))
            assert await_copy()
            time.sleep(0.2)  # More orders queue up behind it.
            end_by(ending, transfer, owned, token, owner, daemon)
            with pytest.raises(gpuferry.Error):
                transfer.wait(20)
            assert np.count_nonzero(landed.bytes) == MIB
            landed.bytes[:] = 0
            time.sleep(0.3)
            assert not landed.bytes.any()
        if ending in ("cancel", "revoke"):  # The slots of withdrawn orders have come back.
            assert owner.get(owner.open(source.share()), owned).wait(20).path == "owner-gpu"
            assert np.array_equal(landed.bytes, ones.read())


def unshared_owner(run_dir):
    from gpuferry._memory.gpu_copier import GpuCopier

    def stall(*_, **__):
        print("copying")
        time.sleep(600)

    cache = Memory.chunked(48, shareable=False)
    with gpuferry.connect(run_dir) as ferry:
        region = ferry.register(cache.view())
        print(region.share(write=True))
        input()
        GpuCopier.copy = stall
        print("ready")
        input()


@pytest.mark.parametrize("putting", [True, False], ids=["put", "get"])
def test_the_slots_are_released_when_their_owner_dies_in_a_transfer(daemon, ferry, putting):
    def start():
        return ferry.put(mine, theirs) if putting else ferry.get(theirs, mine)

    mine = ferry.allocate(48 * CHUNK, device="cuda:0")
    mappings = ferry.status().mappings
    with child(unshared_owner, daemon.run_dir) as process:
        theirs = ferry.open(process.hear())
        assert start().wait(20).path == "owner-gpu"
        process.say()
        assert process.hear() == "ready"
        doomed, used = start(), used_gpu_bytes()
        assert process.hear() == "copying"
        process.kill()
        with pytest.raises((gpuferry.NotFound, gpuferry.Unavailable)):
            doomed.wait(5)
        eventually(lambda: psutil.Process(process.pid).status() == "zombie")
        eventually(lambda: ferry.status().mappings <= mappings, 2)
        freed = 48 * CHUNK + SLOTS * serving_area.GPU_SLOT_BYTES
        eventually(lambda: used_gpu_bytes() <= used - freed, 2)


def test_a_client_that_closes_frees_its_slots(daemon):
    source = make("unshared", 64 * MIB)
    with daemon.connect() as ferry:
        ferry.register(source.view())
        used = used_gpu_bytes()
    eventually(lambda: used_gpu_bytes() <= used - SLOTS * serving_area.GPU_SLOT_BYTES, 2)
