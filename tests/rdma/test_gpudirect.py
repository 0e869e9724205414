"""GPU memory on its way to a NIC. These mean most on a real GPU."""

import json
import mmap
import sys

import numpy as np
import psutil
import pytest

from gpuferry import embedding
from tests.conftest import checked_daemon
from tests.support.hardware import CHUNK, STANDIN, Memory, on_gpu, real_gpu_only
from tests.support.processes import await_probe_gone, run_child


@pytest.fixture
def witness(monkeypatch):
    monkeypatch.setattr(embedding, "COMMAND", [sys.executable, "-m", "tests.rdma.witness"])
    with checked_daemon() as daemon:
        yield daemon


def places(daemon):
    """For each part so far: its offset in its dma-buf, and that one's length."""
    lines = [line for line in daemon.log().splitlines() if line.startswith("dma-buf:")]
    seen = [json.loads(line.partition(":")[2]) for line in lines]
    assert all(isinstance(it, list) and (STANDIN or "dmabuf" in it[0]) for it in seen), seen
    return [(offset, size) for _, offset, size in seen]


def test_the_clients_dma_buf_reaches_the_daemon_and_is_closed_with_its_region(witness):
    daemon = psutil.Process(witness.pid)
    large, small = Memory(3 * CHUNK, "cuda:0"), [Memory(1000, "cuda:0") for _ in range(2)][1]
    with witness.connect() as ferry:
        first = ferry.register(small.view())
        await_probe_gone(witness)
        before = daemon.num_fds()
        region = ferry.register([large.view(), large.view((100,), offset=CHUNK + 5)])
        assert daemon.num_fds() == before + 1
        region.close()
        assert daemon.num_fds() == before
        on_gpu("flush_remote_writes")
        first.close()
    assert places(witness) == [
        (small.address % mmap.PAGESIZE, mmap.PAGESIZE),
        (0, 3 * CHUNK),
        (CHUNK + 5, 3 * CHUNK),
    ]


@real_gpu_only
def test_one_dma_buf_covers_the_chunks_under_an_array(witness):
    memory = Memory.chunked(5)
    with witness.connect() as ferry:
        ferry.register(memory.view((2 * CHUNK,), offset=CHUNK + 9))
    assert places(witness) == [(9, 3 * CHUNK)]


@real_gpu_only
@pytest.mark.parametrize("expandable", [False, True])
def test_dma_bufs_of_pytorch_tensors(witness, expandable):
    def program(run_dir):
        import torch
        from cuda.bindings import driver as cu

        tensors = [torch.empty(n, dtype=torch.uint8, device="cuda") for n in (700, 900, 100 << 20)]
        with gpuferry.connect(run_dir) as ferry:  # noqa: F821
            for tensor in *tensors, tensors[2][50 << 20 :]:
                ferry.register(tensor).close()
                first, last = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes - 1
                (_, start, _), (_, base, size) = map(cu.cuMemGetAddressRange, (first, last))
                print(first - int(start), int(base) + size - int(start))
        flag = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_SYNC_MEMOPS
        print(int(cu.cuPointerGetAttributes(1, [flag], first)[1][0]), 0)

    allocator = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}
    lines = run_child(program, witness.run_dir, env=allocator).splitlines()
    *expected, (synchronous, _) = (tuple(map(int, line.split())) for line in lines)
    assert places(witness) == expected
    assert expected[1][0] > 0
    assert synchronous or expandable


@pytest.mark.parametrize("chunked", [False, True])
def test_a_nic_reaches_gpu_memory_directly(between, ferry, second_daemon, chunked):
    if between != "rdma":
        pytest.skip("needs RDMA devices: run `make test-rdma` or `make check-rdma`")
    source, destination = (
        Memory.chunked(5, seed) if chunked else Memory(5 * CHUNK, "cuda:0", seed)
        for seed in (1, None)
    )
    shape, order = (100, 65_536), np.random.default_rng(1).permutation(100)
    with second_daemon.connect() as owner:
        mine = ferry.register(source.view(shape, offset=CHUNK + 512))
        owned = owner.register(destination.view(shape, offset=77))
        receipt = ferry.put(mine, ferry.open(owned.share(write=True))[order], direct=True).wait()
    expected = np.zeros(5 * CHUNK, np.uint8)
    rows = expected[77:][: 100 * 65_536].reshape(shape)
    rows[order] = source.read(CHUNK + 512, rows.nbytes).reshape(shape)
    assert np.array_equal(destination.read(), expected)
    assert receipt.path == ("peer-memory" if STANDIN else "dma-buf"), receipt.reason
