"""A stream with the buffers that one window needs, and the launch of the scatter kernel."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from gpuferry._shared.gpu.driver import Driver, GpuInfo, Kernel, Stream
from gpuferryd.core.planning.layout import TABLE_WORDS, Int64, Run, ScatterList
from gpuferryd.devices.gpu.completion import Completions

TABLE_BYTES = 2 * 8 * TABLE_WORDS
_WARPS_PER_BLOCK = 8
# Enough warps to fill the link to the host, and few enough to leave most multiprocessors free.
_BLOCKS_ACROSS_PCIE = 16


class CopyStream:
    """Lent to one window at a time. Its fields are filled on first use."""

    completions: Completions | None = None
    #: Tables are written in pinned memory and uploaded, since the kernel reads them at random.
    host_tables = 0
    gpu_tables = 0
    staging = 0

    @cached_property
    def tables(self) -> Int64:
        memory = (ctypes.c_char * TABLE_BYTES).from_address(self.host_tables)
        return np.frombuffer(memoryview(memory), np.int64)


class Launcher:
    def __init__(self, driver: Driver, gpu: GpuInfo, kernel: Kernel) -> None:
        self._driver, self._kernel = driver, kernel
        self._warps = 32 * gpu.multiprocessors

    def probe(self, stream: Stream) -> None:
        """Launch a kernel that does nothing."""
        self._driver.launch(self._kernel, 1, (*[0] * 11, 1), stream)

    def prepare(
        self,
        copy_stream: CopyStream,
        source: ScatterList,
        destination: ScatterList,
        across_pcie: bool = False,
    ) -> Callable[[], None]:
        """Queue the upload of the tables. The result queues the kernel."""
        assert copy_stream.completions is not None
        stream = copy_stream.completions.stream
        words: list[int] = []
        used = 0
        for scatter_list in source, destination:
            written, table = scatter_list.write_table(copy_stream.tables[used:])
            words += (
                copy_stream.gpu_tables + 8 * used if written else scatter_list.address,
                *table,
            )
            used += written
        self._driver.copy(copy_stream.gpu_tables, copy_stream.host_tables, 8 * used, stream)
        # A tile is long enough to repay its table look-ups, and short enough to feed every warp.
        size = source.size
        mean_piece = size // max(source.pieces, destination.pieces)
        tile = min(16 << 10, max(1 << 10, size // self._warps), 8 * mean_piece)
        if across_pcie:
            tile = min(tile, 4 << 10)
        tile = 1 << (tile.bit_length() - 1)
        blocks = -(-size // (tile * _WARPS_PER_BLOCK))
        if across_pcie:
            blocks = min(blocks, _BLOCKS_ACROSS_PCIE)
        return lambda: self._driver.launch(self._kernel, blocks, (*words, size, tile), stream)


def paired(sources: Sequence[Run], destinations: Sequence[Run]) -> Iterator[tuple[int, int, int]]:
    """Destination, source and size of the copies between two equally long lists of runs."""
    writes = iter(destinations)
    write = room = 0
    for read, left in sources:
        while left:
            if not room:
                write, room = next(writes)
            size = min(left, room)
            yield write, read, size
            read, left, write, room = read + size, left - size, write + size, room - size
