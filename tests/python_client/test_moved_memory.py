"""A framework frees, moves or copies memory that has been registered."""

import ctypes

import numpy as np
import pytest
import torch

import gpuferry
from gpuferry._shared import dlpack
from gpuferry._shared.array_spec import checked_spec
from gpuferry._streams import ordering, signals
from gpuferry.nixl import nixl_agent, nixlInvalidParamError
from tests.conftest import GPUS
from tests.support.hardware import CHUNK, Memory, on_gpu
from tests.support.processes import child

MOVES = {
    "share_memory_": lambda tensor: tensor.share_memory_(),
    "resize_(0)": lambda tensor: tensor.untyped_storage().resize_(0),
    "resize_": lambda tensor: tensor.resize_(1 << 20),
    "data": lambda tensor: setattr(tensor, "data", tensor.clone()),
}
GONE = "'weight'.*freed or moved"


@pytest.fixture
def sevens(ferry):
    np.asarray(region := ferry.allocate(4096, "float32"))[:] = 7
    return region


@pytest.mark.parametrize("move", MOVES)
def test_every_way_to_a_moved_tensor_is_refused_and_its_neighbours_work(ferry, sevens, move):
    weight, bias = torch.zeros(4096), torch.zeros(4096)
    region = ferry.register({"bias": bias, "weight": weight})
    by_token = ferry.open(region.share(write=True))
    MOVES[move](weight)
    successors = [torch.zeros(4096) for _ in range(16)]
    for attempt in (
        lambda: ferry.put(sevens, region.part("weight")),
        lambda: ferry.put(sevens[::2], by_token.part("weight")[::2]),
        lambda: ferry.get(region, [sevens]),
        lambda: ferry.put(sevens.spans(0, 4), region.spans([0], 4, [1])),
        lambda: region.read("weight"),
        lambda: region.write(b"7", "weight"),
    ):
        with pytest.raises(gpuferry.InvalidRequest, match=GONE):
            attempt()
    ferry.put(sevens, region.part("bias")).wait()
    assert bias.all()
    assert not any(tensor.any() for tensor in successors)


def test_each_prepared_transfer_checks_its_own_part(ferry, sevens):
    tensors = {"bias": torch.zeros(4096), "weight": torch.zeros(4096)}
    region = ferry.register(tensors)
    to_bias, to_weight = (ferry.prepare_put(sevens, region.part(name)) for name in tensors)
    tensors["weight"].share_memory_()
    with pytest.raises(gpuferry.InvalidRequest, match=GONE):
        to_weight.start()
    to_bias.start().wait()
    assert tensors["bias"].all()


def moved_owner(run_dir, move):
    import torch

    from tests.python_client.test_moved_memory import MOVES

    with gpuferry.connect(run_dir) as ferry:
        weight = torch.zeros(4096)
        token = ferry.register({"weight": weight}).share(write=True)
        MOVES[move](weight)
        successors = [torch.zeros(4096) for _ in range(16)]  # One probably has the old address.
        print(token, ferry.register(successors).share(write=True))
        input()
        print(*(int(tensor.sum()) // 4096 for tensor in successors))


@pytest.mark.parametrize("move", ["share_memory_", "resize_(0)"])
def test_an_owner_refuses_to_serve_moved_memory_to_another_process(ferry, sevens, far_daemon, move):
    with child(moved_owner, far_daemon.run_dir, move) as owner:
        stale, fresh = map(ferry.open, owner.hear().split())
        ferry.put([sevens] * 16, [fresh.part(n) for n in range(16)]).wait()
        np.asarray(sevens)[:] = 9
        for start, ends in (ferry.put, (sevens, stale)), (ferry.get, (stale, sevens)):
            with pytest.raises(gpuferry.NotFound, match=GONE):
                start(*ends).wait()
        owner.say()
        assert owner.hear().split() == ["7"] * 16


def test_a_numpy_view_of_a_moved_tensor_is_refused(ferry, sevens):
    tensor = torch.zeros(2, 4096)
    region = ferry.register({"weight": tensor.numpy()[1]})
    tensor.share_memory_()
    with pytest.raises(gpuferry.InvalidRequest, match=GONE):
        ferry.put(sevens, region)


@pytest.mark.parametrize("size", [0, 4095 * 4])
def test_freed_storage_cannot_be_registered(ferry, size):
    tensor = torch.ones(4096)
    views = tensor, tensor[-1:]
    tensor.untyped_storage().resize_(size)
    for view in views:
        with pytest.raises(gpuferry.InvalidRequest, match="freed or shrunk"):
            ferry.register(view)


def test_the_adapter_notices_too_when_it_is_given_tensors(daemon, monkeypatch):
    monkeypatch.setenv("GPUFERRY_RUN_DIR", daemon.run_dir)
    agent, tensors = nixl_agent("a"), [torch.zeros(8), torch.ones(8)]
    agent.register_memory(tensors)
    handle = agent.initialize_xfer("READ", *map(agent.get_xfer_descs, tensors), "a")
    tensors[0].share_memory_()
    with pytest.raises(nixlInvalidParamError, match="freed or moved"):
        agent.transfer(handle)


@pytest.mark.parametrize("chunks", [1, 5])
def test_gpu_memory_that_is_mapped_anew_at_the_same_address_is_refused(ferry, chunks):
    made, source = Memory.chunked(chunks), ferry.allocate(chunks * CHUNK)
    region = ferry.register({"weight": made.view()})
    ferry.put(source, region.part(0)).wait()
    made.remap()
    with pytest.raises(gpuferry.InvalidRequest, match=GONE):
        ferry.put(source, region.part(0))


class Producer:
    """An array of a framework that we have never heard of."""

    def __init__(self, block, flags=0, device=None):
        self.block, self.flags, self.device = block, flags, device

    def __dlpack__(self, *, max_version=None, copy=None):
        capsule = self.block.capsule(checked_spec("uint8", [self.block.size]), max_version)
        tensor = dlpack.tensor_in(capsule)
        ctypes.c_uint64.from_address(ctypes.addressof(tensor) - 8).value = self.flags
        if self.device:
            tensor.device_type, tensor.device_id = self.device, 0
        return capsule


class Copier:
    """It would hand over a copy, as the standard allows unless `copy` is False."""

    def __dlpack__(self, *, max_version=None, copy=None):
        if copy is False:
            raise BufferError("it cannot be shared")
        return np.zeros(4).__dlpack__(max_version=max_version)


def test_dlpack_never_registers_a_copy(ferry):
    for array, cause in (
        (Copier(), "cannot be shared"),
        (Producer(Memory(4, "cpu").block, dlpack.IS_COPIED), "only be exported as a copy"),
    ):
        with pytest.raises(gpuferry.Unsupported, match=cause):
            ferry.register(array)


def test_dlpacks_read_only_flag_is_honoured(ferry):
    class ReadOnly:
        __dlpack__ = np.frombuffer(b"abcd", np.uint8).__dlpack__

    region = ferry.register(ReadOnly())
    with pytest.raises(gpuferry.InvalidRequest, match="read-only"):
        region.write(b"x")
    assert region.read() == b"abcd"


@pytest.mark.skipif(len(GPUS) < 2, reason="needs two GPUs")
def test_managed_memory_is_on_its_true_gpu_though_dlpack_says_0(ferry):
    producer = Producer(Memory(4, "cuda:1").block, device=dlpack.CUDA_MANAGED)
    assert ferry.register(producer).parts[0].device == "cuda:1"


@pytest.mark.parametrize("kind", ["gpu", "pinned"])
def test_a_transfer_waits_for_the_stream_that_the_export_ordered(ferry, kind):
    made, sink = Memory(8, "cuda:0" if kind == "gpu" else "cpu"), ferry.allocate(8)
    if kind == "pinned":
        on_gpu("pin", made.address, 8)
    (page := signals.page()).address_on(0)
    signal, idle = page.issue(), int(on_gpu("create_stream", False))
    ferry.put(ferry.register(made.view()), sink).wait()  # Nothing is left to set up.
    ordering.hold((0, 0), signal)
    try:
        region = ferry.register(Producer(made.block, device=kind == "pinned" and dlpack.CUDA_HOST))
        transfer = ferry.put(region, sink, stream=idle)
        with pytest.raises(TimeoutError):
            transfer.wait(0.2)
    finally:
        page.give(signal)
    assert transfer.wait(5).nbytes == 8
    if kind == "pinned":
        on_gpu("unpin", made.address)
