"""PyTorch, CuPy and JAX on a real GPU. A process each, since allocators are set at import."""

import numpy as np
import pytest

import gpuferry
from tests.support.hardware import memory, real_gpu_only
from tests.support.processes import run_child

pytestmark = real_gpu_only


def torch_cache(run_dir):
    import torch

    with gpuferry.connect(run_dir) as ferry, gpuferry.connect(run_dir) as other:
        shape, ids = (2, 512, 16, 8, 128), torch.randperm(512, device="cuda")
        source = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(4)]
        destination = [torch.nn.Parameter(torch.zeros_like(layer)) for layer in source]
        mine, owned = ferry.register(source), other.register(destination)
        theirs = ferry.open(owned.share(write=True))
        assert theirs.parts == owned.parts
        assert theirs.parts[0].device == "cuda:0"
        for stream in torch.cuda.default_stream(), torch.cuda.Stream():
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                torch.cuda._sleep(200_000_000)
                for layer in source:
                    layer.add_(1)
                host_ids = torch.arange(512).flip(0)
                transfer = ferry.put(mine[:, host_ids, :, 0:4], theirs[:, :, :, 4:8])
                assert not transfer.done() or stream.query()
            reader = torch.cuda.Stream()
            transfer.wait_on(reader)
            with torch.cuda.stream(reader):
                for ours, others in zip(source, destination, strict=True):
                    assert torch.equal(others[..., 4:8, :], ours.flip(1)[..., 0:4, :])
                    assert not others[..., 0:4, :].any()
        receipt = ferry.put(mine[:, ids], theirs).wait()
        assert all(torch.equal(a[:, ids], b) for a, b in zip(source, destination, strict=True))
        print(receipt.path)


@pytest.mark.parametrize("allocator", ["expandable_segments:False", "expandable_segments:True"])
def test_torch_put_straight_after_a_slow_kernel(daemon, allocator):
    env = {"PYTORCH_CUDA_ALLOC_CONF": allocator}
    assert run_child(torch_cache, daemon.run_dir, env=env) == "kernel"


def torch_capture(run_dir):
    import torch

    with gpuferry.connect(run_dir) as ferry:
        region = ferry.allocate((2, 4), "float8_e5m2", "cuda")
        view, graph = torch.from_dlpack(region), torch.cuda.CUDAGraph()
        assert (view.dtype, view.is_cuda) == (torch.float8_e5m2, True)
        with torch.cuda.graph(graph):
            view.view(torch.uint8)[0].add_(3)
            for attempt in lambda: ferry.put(region[0], region[1]), lambda: ferry.register(view):
                with pytest.raises(gpuferry.InvalidRequest, match="capturing"):
                    attempt()
        graph.replay()
        ferry.put(region[0], region[1]).wait()
        print(view.view(torch.uint8).sum().item())


def test_calls_during_graph_capture_are_refused_and_spoil_nothing(daemon):
    assert run_child(torch_capture, daemon.run_dir) == "24"


def without_handles(run_dir):
    import cupy
    import torch

    size, side = 9 << 20, torch.cuda.Stream()
    pooled, graphed = torch.zeros(size, dtype=torch.uint8, device="cuda"), torch.zeros(4).cuda()
    pinned = torch.zeros(size, dtype=torch.uint8).pin_memory()
    managed = cupy.ndarray(size, "uint8", cupy.cuda.malloc_managed(size))
    with gpuferry.connect(run_dir) as ferry:
        first, second, third = map(ferry.register, (pooled, managed, pinned))
        torch.cuda._sleep(200_000_000)
        pooled.add_(3)
        transfer = ferry.put(first, second)
        transfer.wait_on(side)
        with torch.cuda.stream(side):
            total = torch.as_tensor(managed, device="cuda").sum()
        side.synchronize()
        print(total.item() // size, transfer.wait().path)
        torch.cuda._sleep(200_000_000)
        pinned.copy_(pooled.add_(1), non_blocking=True)
        ferry.put(third, second).wait()
        print(int(managed.min()))
        # Serving somebody else must not spoil a capture.
        with gpuferry.connect(run_dir) as other:
            theirs, landed = other.open(first.share()), other.allocate(size)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                graphed.add_(1)
                other.get(theirs, landed).wait()
            graph.replay()
            print(np.asarray(landed).min(), graphed.sum().item())


def test_stream_ordered_managed_and_pinned_memory_are_served_in_order(daemon):
    pytest.importorskip("cupy")
    env = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    output = run_child(without_handles, daemon.run_dir, env=env)
    assert output.split() == ["3", "owner", "4", "4", "4.0"]


def jax_to_cupy(run_dir):
    import cupy
    import jax.numpy as jnp

    source = jnp.arange(1 << 22, dtype=jnp.int32).reshape(1024, -1) * 3
    middle, destination = cupy.zeros(source.shape, "int32"), cupy.zeros(source.shape, "int32")
    slow = cupy.RawKernel(
        'extern "C" __global__ void slow(int* x) {'
        " for (long long t = clock64(); clock64() - t < 200000000;); x[0] = -1; }",
        "slow",
    )
    with gpuferry.connect(run_dir) as ferry:
        first, second, third = map(ferry.register, (source, middle, destination))
        assert ferry.register(source.astype(jnp.bfloat16)).parts[0].dtype == "bfloat16"
        ferry.put(first[cupy.arange(1024)[::-1].copy()], second).wait()
        with cupy.cuda.Stream(non_blocking=True):
            slow((1,), (1,), (middle,))
            ferry.put(second, third).wait()
        expected = np.asarray(source)[::-1].copy()
        expected[0, 0] = -1
        print(np.array_equal(destination.get(), expected))


def test_jax_and_cupy(daemon):
    pytest.importorskip("cupy")
    env = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.05"}
    assert run_child(jax_to_cupy, daemon.run_dir, env=env) == "True"


def freed_and_remapped(run_dir):
    import torch

    with gpuferry.connect(run_dir) as ferry:
        weight, sevens = torch.zeros(64 << 20, device="cuda"), torch.full([64 << 20], 7.0).cuda()
        region, source = ferry.register(weight), ferry.register(sevens)
        ferry.put(source, region).wait()
        storage = weight.untyped_storage()
        storage.resize_(0)
        successor = torch.zeros_like(sevens)
        with pytest.raises(gpuferry.InvalidRequest, match="freed or moved"):
            ferry.put(source, region)
        assert not successor.any()
        # As FSDP does: the tensor comes back at its old address, but perhaps on other pages.
        del successor
        torch.cuda.empty_cache()
        storage.resize_(sevens.nbytes)
        weight.zero_()
        try:
            ferry.put(source, region).wait()
            print("arrived" if torch.equal(weight, sevens) else "lost")
        except gpuferry.InvalidRequest:
            print("refused")


@pytest.mark.parametrize("allocator", ["expandable_segments:False", "expandable_segments:True"])
def test_a_put_never_misses_a_tensor_whose_memory_was_freed(daemon, allocator):
    env = {"PYTORCH_CUDA_ALLOC_CONF": allocator}
    assert run_child(freed_and_remapped, daemon.run_dir, env=env) in ("arrived", "refused")


def blocked_after_wait_on(run_dir, action):
    import torch

    with gpuferry.connect(run_dir) as ferry:
        size, side, slow = 64 << 20, torch.cuda.Stream(), torch.cuda.Stream()
        served = memory("private", size)
        source, region = ferry.allocate(size, device="cuda:0"), ferry.register(served.view())
        spare, small = torch.empty(300 << 20, device="cuda"), torch.ones(4, device="cuda")
        source.write(b"1234")
        with torch.cuda.stream(slow):
            torch.cuda._sleep(300_000_000)
        ferry.put(source, region, stream=slow, timeout=5).wait_on(side)
        if action == "launch":  # A kernel's first launch loads it, which waits for every stream.
            with torch.cuda.stream(side):
                small.erfinv().cumsum(0)
        else:
            del spare
            torch.cuda.empty_cache()
        side.synchronize()
        print(served.read(0, 4).tobytes().decode())


@pytest.mark.parametrize("action", ["launch", "free"])
def test_wait_on_cannot_deadlock_with_memory_that_this_process_serves(daemon, action):
    assert run_child(blocked_after_wait_on, daemon.run_dir, action) == "1234"
