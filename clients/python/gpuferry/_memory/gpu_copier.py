"""Copy pieces to or from a slot with one of this process's GPUs, for the serving thread."""

import logging
from contextlib import ExitStack
from functools import cache

import numpy as np

from gpuferry._memory.allocations import ShareableBuffer
from gpuferry._shared import serving_area
from gpuferry._shared.array_spec import checked_spec
from gpuferry._shared.gpu import driver as drivers
from gpuferry._shared.gpu import scatter
from gpuferry._shared.gpu.grid_launch import GridLaunch, grid_work
from gpuferry._shared.grids import Grid
from gpuferry._shared.pieces import Int64
from gpuferry.errors import Error

log = logging.getLogger("gpuferry.serving")

# Up to this many pieces, a copy each is quicker than a kernel and its table.
_FEW_PIECES = 4
# Four columns with a row for each piece, the end of the last row, and one offset; see scatter.cu.
_TABLE_WORDS = 4 * serving_area.MOST_PIECES + 2


@cache
def _kernels(gpu: int) -> scatter.Kernels:
    """A module is never unloaded, so all of this process's clients share one on each GPU."""
    driver = drivers.load()
    return scatter.Kernels(driver, driver.gpus[gpu])


class GpuCopier:
    """Owns a stream on one GPU, the kernel's table there, and any slots there, until `close`.

    Loading a kernel, allocating and freeing may each wait for all of the GPU's other work, which
    may in turn be waiting for a transfer. So `copy` does none of them.
    """

    def __init__(self, gpu: int, area: ShareableBuffer) -> None:
        """`area` is the serving area, already pinned."""
        self._gpu, self._driver = gpu, drivers.load()
        #: `GPU_SLOTS` slots, end to end, if the daemon may have them.
        self.slots: ShareableBuffer | None = None
        words = area.numpy(checked_spec("int64", [area.size // 8]))
        self._host_table = words[serving_area.TABLE_OFFSET // 8 :][:_TABLE_WORDS]
        self._gpu_table: ShareableBuffer | None = None
        self._launch: scatter.Launch | None = None
        self._grid_launch: GridLaunch | None = None
        with drivers.on_gpu(self._driver, gpu), ExitStack() as undo:
            #: The address at which this GPU's kernels find the serving area.
            self.area_address = self._driver.pinned_address(area.address)
            self._stream = self._driver.create_stream(urgent=True)
            undo.callback(self._driver.destroy_stream, self._stream)
            try:
                self._load_kernel()
            except Error as error:
                # A container may have the driver but not its compiler. Copies still work there.
                log.warning("memory on cuda:%d will be served piece by piece: %s", gpu, str(error))
            undo.pop_all()

    def _load_kernel(self) -> None:
        launch, grid_launch = scatter.Launch(_kernels(self._gpu)), GridLaunch(_kernels(self._gpu))
        self._gpu_table = ShareableBuffer(8 * _TABLE_WORDS, self._gpu)
        # The driver may put off part of the loading until the first launch, so make an empty one.
        launch.describe(scatter.contiguous(0), scatter.contiguous(0), 0, 1)
        launch.queue(self._stream)
        grid_launch.queue(self._stream)
        self._launch, self._grid_launch = launch, grid_launch

    def slot_address(self, position: int) -> int:
        assert self.slots is not None, "the daemon names only slots that it has been given"
        return self.slots.address + position * (self.slots.size // serving_area.GPU_SLOTS)

    def copy(
        self, addresses: Int64, sizes: Int64, slot: int, outward: bool, across_pcie: bool
    ) -> None:
        """Copy pieces, end to end, to the address `slot`. Unless `outward`, from it.

        `across_pcie` says that the pieces or the slot are in pinned host memory. However this ends,
        the GPU has finished with both.
        """
        with drivers.on_gpu(self._driver, self._gpu):
            try:
                if self._launch and len(sizes) > _FEW_PIECES:
                    table, packed = self._upload_table(addresses, sizes), scatter.contiguous(slot)
                    sides = (table, packed) if outward else (packed, table)
                    self._launch.describe(*sides, int(sizes.sum()), len(sizes), across_pcie)
                    self._launch.queue(self._stream)
                    return
                for address, size in zip(addresses.tolist(), sizes.tolist(), strict=True):
                    destination, source = (slot, address) if outward else (address, slot)
                    self._driver.copy(destination, source, size, self._stream)
                    slot += size
            finally:
                self._driver.synchronize(self._stream)

    def copy_grid(self, grid: Grid, slot: int, outward: bool, across_pcie: bool) -> None:
        """`copy`, for the pieces of a box."""
        if not (self._grid_launch and self._gpu_table):
            for box in grid.boxes(0, grid.nbytes, serving_area.MOST_PIECES * grid.length):
                sizes = np.full(box.pieces, box.length)
                self.copy(box.addresses(), sizes, slot, outward, across_pcie)
                slot += box.nbytes
            return
        packed, tables = Grid(slot, (), grid.nbytes), self._gpu_table.address
        work = grid_work(*((grid, packed) if outward else (packed, grid)))
        with drivers.on_gpu(self._driver, self._gpu):
            try:
                if size := len(work.tables):
                    self._host_table[: size // 8] = np.frombuffer(work.tables, np.int64)
                    self._driver.copy(tables, self._host_table.ctypes.data, size, self._stream)
                self._grid_launch.describe(work, tables, across_pcie)
                self._grid_launch.queue(self._stream)
            finally:
                self._driver.synchronize(self._stream)

    def _upload_table(self, addresses: Int64, sizes: Int64) -> scatter.Side:
        """Queue the upload of a table in which each piece is a row of its own."""
        assert self._gpu_table is not None
        rows = len(sizes)
        table = self._host_table[: 4 * rows + 2]
        table[0] = 0
        np.add.accumulate(sizes, out=table[1 : rows + 1])
        table[rows + 1 : 2 * rows + 1] = addresses
        table[2 * rows + 1 : 3 * rows + 1] = sizes
        table[3 * rows + 1 :] = 0  # Every row uses the first offset, and that offset is 0.
        self._driver.copy(self._gpu_table.address, table.ctypes.data, table.nbytes, self._stream)
        return self._gpu_table.address, rows, 0, 8, 1, 0, 0, 0

    def close(self) -> None:
        self.slots = self._gpu_table = None
        del self._host_table  # It keeps the serving area alive.
        with drivers.on_gpu(self._driver, self._gpu):
            self._driver.destroy_stream(self._stream)
