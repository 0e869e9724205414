"""Turn scatter lists and indexed sides into launches of the kernels in `scatter.cu`."""

import ctypes
import itertools
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from gpuferry._shared.array_spec import MOST_INDICES
from gpuferry._shared.gpu import scatter
from gpuferry._shared.gpu.driver import Stream
from gpuferry._shared.gpu.grid_launch import GridLaunch, grid_work
from gpuferryd.core.planning.indexed import IndexedSide
from gpuferryd.core.planning.plan import TABLE_WORDS, Int64, ScatterList
from gpuferryd.core.planning.strided import grids_of
from gpuferryd.devices.gpu.completion import Completions

# A table for each side of a window.
TABLE_BYTES = 2 * 8 * TABLE_WORDS
# The check of indices uses the same memory. On the host that is its verdict, then the indices as
# they came. On the GPU it is the checked indices, then a stamp for each possible destination.
STAMPS_AT = 2 * 4 * MOST_INDICES
#: The GPU can check indices into a dimension of at most this size.
MOST_STAMPS = (TABLE_BYTES - STAMPS_AT) // 4


class CopyStream:
    """A stream with the buffers that one window needs, lent to one window at a time.

    Each field is filled on first use, and kept until the daemon exits.
    """

    made = False
    #: Only once it is `made`.
    completions: Completions
    #: Tables are written in pinned memory and uploaded, since the kernel reads them at random.
    host_tables = 0
    gpu_tables = 0
    staging = 0
    #: Two words on the GPU for its kernels: `Copy::finished`, then `Copy::refused`.
    words = 0

    @cached_property
    def tables(self) -> Int64:
        memory = (ctypes.c_char * TABLE_BYTES).from_address(self.host_tables)
        return np.frombuffer(memoryview(memory), np.int64)


def write_tables(
    source: ScatterList, destination: ScatterList, out: Int64
) -> tuple[int, Callable[[int], list[scatter.Side]]]:
    """Returns the bytes written, and what gives both sides once those lie at a GPU's address."""
    first, its_table = source.write_table(out)
    second, other_table = destination.write_table(out[first:])

    def sides(address: int) -> list[scatter.Side]:
        return [
            (address if first else source.address, *its_table, 0, 0, 0),
            (address + 8 * first if second else destination.address, *other_table, 0, 0, 0),
        ]

    return 8 * (first + second), sides


def indexed_side(side: IndexedSide, indices: int = 0) -> scatter.Side:
    form = side.form
    return form.table or form.first, form.rows, 0, 0, form.scale, form.length, side.count, indices


def _as_int64(side: IndexedSide) -> bytes:
    return side.indices if side.width == 8 else side.values.astype(np.int64).tobytes()


class Launcher:
    """Launches one GPU's kernels. An indexed side of several rows must have its `form.table`."""

    def __init__(self, kernels: scatter.Kernels) -> None:
        self.kernels, self._driver, self._launch = kernels, kernels.driver, scatter.Launch(kernels)
        self._grid_launch = GridLaunch(kernels)
        #: One for each check of indices.
        self.serials = itertools.count(1)
        self._empty = scatter.Launch(kernels)
        self._empty.describe(scatter.contiguous(0), scatter.contiguous(0), 0, 1)

    def probe(self, stream: Stream) -> None:
        """Launch a kernel that does nothing."""
        self._empty.queue(stream)

    def prepare(
        self,
        lent: CopyStream,
        source: ScatterList,
        destination: ScatterList,
        across_pcie: bool = False,
    ) -> Callable[[], None]:
        """Queue the upload of the tables. The result queues the kernel."""
        stream = lent.completions.stream
        if grids := grids_of(source, destination):
            work = grid_work(*grids)
            if size := len(work.tables):
                lent.tables[: size // 8] = np.frombuffer(work.tables, np.int64)
                self._driver.copy(lent.gpu_tables, lent.host_tables, size, stream)
            self._grid_launch.describe(work, lent.gpu_tables, across_pcie)
            return partial(self._grid_launch.queue, stream)
        size, sides = write_tables(source, destination, lent.tables)
        self._driver.copy(lent.gpu_tables, lent.host_tables, size, stream)
        reads, writes = sides(lent.gpu_tables)
        pieces = max(source.pieces, destination.pieces)
        self._launch.describe(reads, writes, source.size, pieces, across_pcie)
        return partial(self._launch.queue, stream)

    def indexed(
        self, source: IndexedSide, destination: IndexedSide, launch: scatter.Launch | None = None
    ) -> scatter.Launch:
        """A launch that carries its few indices itself: the given one, or one to queue at once."""
        launch, across_pcie = launch or self._launch, source.device is not destination.device
        launch.describe(
            indexed_side(source),
            indexed_side(destination),
            source.nbytes,
            source.pieces,
            across_pcie,
        )
        launch.set_indices(_as_int64(source), _as_int64(destination))
        return launch

    def packing(self, side: IndexedSide, at: int, outward: bool) -> scatter.Launch:
        """The same between one indexed side and pinned host memory."""
        launch, sides = self._launch, (indexed_side(side), scatter.contiguous(at))
        launch.describe(sides[not outward], sides[outward], side.nbytes, side.pieces, True)
        launch.set_indices(indices := _as_int64(side), indices)
        return launch
