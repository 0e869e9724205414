"""The kernels alone in one process, for `compute-sanitizer`: `make check-kernel`.

Each side's first and last pieces touch the ends of its allocation, so a stray byte lies outside.
"""

import asyncio
import itertools

import numpy as np

from gpuferry._shared.gpu import driver as drivers
from gpuferry._shared.gpu import scatter
from gpuferry._shared.grids import Axis, Grid
from gpuferryd.config.settings import Settings
from gpuferryd.core.planning.plan import Layout, ScatterList
from gpuferryd.core.planning.strided import Box
from gpuferryd.core.transfers.pools import FairShare, Flow
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.devices.gpu.device import GpuDevice
from gpuferryd.runtime.poller import Poller
from tests.support import standin
from tests.support.hardware import Memory

SIZE, ROWS = 3 * 2**14, 3


def side(length, gap, width, random, seed=None):
    """Memory, a cut of shuffled pieces in it, and the position there of each byte of the cut."""
    count, stride = SIZE // ROWS // length, length + gap
    memory, order = Memory(ROWS * count * stride - gap, "cuda:0", seed), random.permutation(count)
    rows = np.arange(ROWS) * count * stride
    columns = memory.address + rows, *np.full((ROWS, 3), (length, count, 0)).T
    layout = Layout(*columns, order.astype(width), stride)
    positions = np.add.outer(np.add.outer(rows, order * stride), np.arange(length)).ravel()
    return memory, layout.scatter_list(0, SIZE), positions


def copy_pieces(driver):
    """Returns the number of launches. Each piece ends where its two allocations end."""
    kernels, stream = scatter.Kernels(driver, driver.gpus[0]), driver.create_stream(False)
    words, cases = Memory(16, "cuda:0"), list(itertools.product((1, 1025, 8193, SIZE), range(17)))
    for number, (size, skip) in enumerate(cases, start=1):
        source, destination = Memory(skip + size, "cuda:0", 1), Memory(size, "cuda:0")
        piece = destination.address, source.address + skip, size
        kernels.piece(*piece, words.address, words.address + 8, number)(stream)
        driver.synchronize(stream)
        assert np.array_equal(destination.read(), source.read()[skip:]), (size, skip)
        assert words.read().view(np.int64).tolist() == [0, number]
    long_sizes = 16, 8192, 8208, SIZE, (8 << 20) + 16  # Only the last is long enough to prefetch.
    for size in long_sizes:
        source, destination = Memory(size, "cuda:0", 1), Memory(size, "cuda:0")
        kernels.long_piece(destination.address, source.address, size)(stream)
        driver.synchronize(stream)
        assert np.array_equal(destination.read(), source.read()), size
    source, destination = Memory(SIZE, "cuda:0", 2), Memory(SIZE, "cuda:0")
    copy = kernels.piece_call(destination.address, source.address, SIZE)
    if graph := driver.make_graph([copy, kernels.flag_call(words.address + 8, 1 << 62)]):
        graph.launch(stream)
        driver.synchronize(stream)
        assert np.array_equal(destination.read(), source.read())
        assert words.read().view(np.int64).tolist() == [0, 1 << 62]
    return len(cases) + len(long_sizes) + 2 * bool(graph)


def check_indices(driver):
    """Returns the number of launches. A destination's last index is good, or bad in some way."""
    kernels, stream = scatter.Kernels(driver, driver.gpus[0]), driver.create_stream(False)
    cases = list(itertools.product((2, 257, 4097), ("u2", "i4", "i8"), ("good", -1, 0, "limit")))
    for serial, (count, dtype, last) in enumerate(cases, start=1):
        reads = np.arange(count, dtype=dtype)
        writes = reads.copy()
        writes[-1] = np.array({"good": count - 1, "limit": count}.get(last, last)).astype(dtype)
        arrays = [Memory(reads.nbytes, "cuda:0") for _ in range(2)]
        arrays[0].write(reads)
        arrays[1].write(writes)
        checked, stamps, words = (Memory(size, "cuda:0") for size in (8 * count, 4 * count, 16))
        side, outputs = (reads.itemsize, count), (words.address, words.address + 8)
        check = scatter.Check(kernels, count, side, side, checked.address, stamps.address, *outputs)
        check.queue(stream, arrays[0].address, arrays[1].address, serial)
        driver.synchronize(stream)
        assert checked.read().view(np.int32).tolist() == [*reads, *writes], (count, dtype, last)
        assert words.read().view(np.int64).tolist() == 2 * [0 if last == "good" else serial]
    return len(cases)


async def copy_grids(gpu, transfer):
    """Returns the number of launches. Each view fills its allocation."""
    shapes = (1, 33, 65), (3, 64, 128), (70, 31, 3), (2, 3, 700)
    cases = list(itertools.product(shapes, (1, 2, 4, 8, 16), itertools.permutations(range(3))))
    for shape, length, order in cases:
        size = int(np.prod(shape)) * length
        source, spread, packed = (Memory(size, "cuda:0", seed) for seed in (1, None, None))
        view = source.read().view(f"V{length}").reshape(shape).transpose(order)
        axes = tuple(Axis(*it) for it in zip(view.shape, view.strides, strict=True) if it[0] > 1)
        reads, writes = (Box(Grid(it.address, axes, length)) for it in (source, spread))
        await gpu.copy(transfer, reads, ScatterList(packed.address, size))
        await gpu.copy(transfer, ScatterList(packed.address, size), writes)
        assert packed.read().tobytes() == view.tobytes(), (shape, length, order)
        assert np.array_equal(spread.read(), source.read()), (shape, length, order)
    return 2 * len(cases)


async def main():
    driver, random = drivers.load(), np.random.default_rng(0)
    gpu = GpuDevice(driver, driver.gpus[0], Settings(), Poller(0), print)
    transfer, packed = Transfer({0: Flow(1, FairShare(1))}), Memory(SIZE, "cuda:0")
    await gpu.start()
    cases = list(itertools.product((16, 512, 8192), (0, 1, 2, 4, 16), ("u2", "i4", "i8")))
    for length, gap, width in cases:
        source, reads, read = side(length, gap, width, random, seed=1)
        destination, writes, written = side(1024, 16 - gap, width, random)
        await gpu.copy(transfer, reads, writes)
        await gpu.copy(transfer, writes, ScatterList(packed.address, SIZE))
        expected = np.zeros(destination.size, np.uint8)
        expected[written] = source.read()[read]
        assert np.array_equal(destination.read(), expected), (length, gap, width)
        assert np.array_equal(packed.read(), expected[written]), (length, gap, width)
    launches = 2 * len(cases) + copy_pieces(driver) + check_indices(driver)
    launches += await copy_grids(gpu, transfer)
    print(f"{launches} launches on {driver.gpus[0].name}: every byte is right")


if __name__ == "__main__":
    standin.install()
    asyncio.run(main())
