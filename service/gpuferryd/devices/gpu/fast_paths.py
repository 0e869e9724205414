"""One GPU's fast paths: copies that are queued at once, with no task, and end in a callback."""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeAlias

import numpy as np

from gpuferry._shared.gpu import scatter
from gpuferry._shared.gpu.driver import GpuInfo, Stream
from gpuferry._shared.gpu.grid_launch import GridLaunch, GridWork, grid_work
from gpuferry.errors import Error
from gpuferryd.config.settings import Settings
from gpuferryd.core.memory.device import SMALL_COPY_BYTES, Done, IndexedCopy, Recheck, ResidentCopy
from gpuferryd.core.planning.indexed import Form, IndexedSide
from gpuferryd.core.planning.plan import (
    TABLE_WORDS,
    Int64,
    Runs,
    ScatterList,
    TransferSide,
    paired,
)
from gpuferryd.core.planning.strided import grids_of
from gpuferryd.core.transfers.transfer import COPY, KERNEL, Transfer
from gpuferryd.devices.gpu.completion import INLINE_SECONDS, Context
from gpuferryd.devices.gpu.early import piece_launch
from gpuferryd.devices.gpu.graphs import Recorder
from gpuferryd.devices.gpu.launcher import MOST_STAMPS, CopyStream, Launcher, write_tables
from gpuferryd.devices.gpu.memory import GpuMemory
from gpuferryd.devices.gpu.ready_copies import FewIndices, ManyIndices, ResidentKernel, start_kernel
from gpuferryd.devices.gpu.streams import SMALL, Streams
from gpuferryd.devices.gpu.tables import TableStore

#: Up to this many pieces, a copy each is quicker than a kernel and its tables.
FEW_PIECES = 4
# To or from the host it is more: a copy engine needs no time slice, while a kernel first waits for
# the GPU to switch from whichever process used it last.
_PIECES_BY_COPY_ENGINE = 32

#: Queues a transfer's work on a stream.
_Queue: TypeAlias = Callable[[CopyStream, Stream], None]


class GpuFastPaths(GpuMemory):
    """The part of `GpuDevice` that starts work on a stream that is at hand."""

    def __init__(self, context: Context, info: GpuInfo, settings: Settings) -> None:
        super().__init__(context, info, settings.mapping_cache)
        self._streams = Streams(context, settings.max_streams)
        self._kernel_across_pcie = info.reaches_host and settings.kernel_across_pcie
        self._launcher: Launcher
        self._recorder = Recorder(self._streams, self._blocking)
        self.tables = TableStore(self._reserve)

    @abstractmethod
    async def _upload(self, address: int, words: Int64) -> None:
        """Copy an array to this GPU."""

    def _launch(
        self, transfer: Transfer, size: int, queue: _Queue, done: Done, tables: bool = False
    ) -> bool:
        """Have `queue` put `size` bytes of work on a stream, which has `tables` if need be."""
        if not (lent := self._streams.take(transfer, size, tables)):
            return False
        try:
            self._context.use()
            queue(lent, lent.completions.stream)
        except Exception as error:
            self._streams.queued(lent, size, done, error)
        else:
            self._streams.queued(lent, size, done, None)
        return True

    def start_piece(self, transfer: Transfer, write: int, read: int, size: int) -> bool:
        streams = self._streams
        if not (lent := streams.urgent if size <= SMALL else streams.take(transfer, size)):
            return False
        # On a busy GPU, the transport takes a small piece round through the host.
        may_go_round = lent.completions.was_slow and size <= SMALL_COPY_BYTES
        if may_go_round and not transfer.direct and self.contended():
            return False
        transfer.route, kernels, failure = COPY, self._launcher.kernels, None
        try:
            self._context.use()
            queue = piece_launch(kernels, lent, write, read, size, transfer.flag, transfer.number)
            queue(lent.completions.stream)
        except Exception as error:
            failure = error
        streams.queued(lent, size, transfer.end, failure)
        return True

    def _queue_copy(
        self,
        source: ScatterList,
        destination: ScatterList,
        across_pcie: bool,
        lent: CopyStream,
        stream: Stream,
    ) -> None:
        if source.pieces + destination.pieces > 2:
            self._launcher.prepare(lent, source, destination, across_pcie)()
        else:
            self._driver.copy(destination.address, source.address, source.size, stream)

    def _copy_runs(
        self, sources: Iterable[tuple[int, int]], targets: Iterable[tuple[int, int]], stream: Stream
    ) -> None:
        for destination, source, size in paired(sources, targets):
            self._driver.copy(destination, source, size, stream)

    def start_copy(
        self,
        transfer: Transfer,
        source: ScatterList,
        destination: ScatterList,
        done: Done,
        upload: bool = False,
        whole: bool = False,
    ) -> bool:
        driver, size, tables = self._driver, source.size, source.pieces + destination.pieces > 2

        def queue(lent: CopyStream, stream: Stream) -> None:
            if tables:
                self._launcher.prepare(lent, source, destination)()
            else:
                copy = driver.upload if upload else driver.copy
                copy(destination.address, source.address, size, stream)
            if whole and transfer.flag:
                driver.write_word(stream, transfer.flag, transfer.number)

        return self._launch(transfer, size, queue, done, tables)

    def start_indexed(
        self, transfer: Transfer, source: IndexedSide, destination: IndexedSide
    ) -> bool:
        if source.count > scatter.FEW_INDICES or not self._has_rows(source.form, destination.form):
            return False
        if source.device is not destination.device and not self._may_cross_pcie():
            return False
        launch = self._launcher.indexed(source, destination)
        transfer.forms = source.form, destination.form
        return start_kernel(self._streams, launch, transfer)

    def indexed_copy(
        self, source: IndexedSide, destination: IndexedSide, recheck: Recheck
    ) -> IndexedCopy | None:
        if not self._has_rows(source.form, destination.form):
            return None
        parts = self._streams, self._launcher, source, destination
        if source.count <= scatter.FEW_INDICES and source.width == destination.width == 8:
            return FewIndices(*parts)
        fits = destination.form.limit <= MOST_STAMPS and self.reaches_host
        return ManyIndices(*parts, recheck) if fits else None

    def start_pack(
        self, transfer: Transfer, side: TransferSide, at: int, outward: bool, done: Done
    ) -> bool:
        size = side.nbytes
        if side.pieces <= _PIECES_BY_COPY_ENGINE:
            queue = partial(self._queue_runs, side.runs(), at, outward)
            return self._launch(transfer, size, queue, done)
        if not self._kernel_across_pcie:
            return False
        few = type(side) is IndexedSide and side.count <= scatter.FEW_INDICES
        if few and self._has_rows(side.form):  # type: ignore[attr-defined]
            launch = self._launcher.packing(side, at, outward)  # type: ignore[arg-type]
            transfer.forms = side.form  # type: ignore[attr-defined]
            return self._launch(transfer, size, lambda _, stream: launch.queue(stream), done)
        if side.layout.words > TABLE_WORDS:
            return False
        if side.layout.strided and not ((box := side.layout.box(0, size)) and box.nbytes == size):
            return False
        lists = side.layout.scatter_list(0, size), ScatterList(at, size)
        queue = partial(self._queue_copy, lists[not outward], lists[outward], True)
        return self._launch(transfer, size, queue, done, tables=True)

    def pack_inline(self, runs: Runs, at: int, outward: bool) -> None:
        completions = self._streams.urgent.completions
        self._context.use()
        self._queue_runs(runs, at, outward, None, completions.stream)
        completions.begin_inline_wait()

    def packed_inline(self) -> bool:
        return self._streams.urgent.completions.finishes_within(INLINE_SECONDS)

    def when_packed(self, done: Done, failure: Exception | None) -> None:
        self._streams.queued(self._streams.urgent, 0, done, failure)

    def _queue_runs(self, runs: Runs, at: int, outward: bool, _: object, stream: Stream) -> None:
        for address, size in runs:
            if outward:
                self._driver.copy(at, address, size, stream)
            else:
                self._driver.upload(address, at, size, stream)
            at += size

    def _may_cross_pcie(self) -> bool:
        return self._kernel_across_pcie and not self.contended()

    def _has_rows(self, *forms: Form) -> bool:
        """Whether the kernel can find these forms' rows. If not yet, they are uploaded now."""
        ready = True
        for form in forms:
            if form.rows > 1 and not (form.table and form.table_on is self):
                ready = False
                if form.table_on is None:
                    form.table_on = self
                    self._context.poller.spawn(self._upload_rows(form))
        return ready

    async def _upload_rows(self, form: Form) -> None:
        size = form.addresses.nbytes
        if address := await self.tables.take(size):
            # Whatever launches a kernel on these rows holds the form until that has finished.
            weakref.finalize(form, self.tables.give, address, size).atexit = False
            await self._upload(address, form.addresses)
            form.table = address

    async def make_resident(
        self, source: ScatterList, destination: ScatterList
    ) -> ResidentCopy | None:
        if source.pieces == 1 == destination.pieces:
            return self._resident_piece(destination.address, source.address, source.size)
        if grids := grids_of(source, destination):
            return await self._resident_grid(grid_work(*grids), source.size)
        words = np.empty(2 * TABLE_WORDS, np.int64)
        size, sides = write_tables(source, destination, words)
        if not (address := await self.tables.take(size)):
            return None
        launch, (reads, writes) = scatter.Launch(self._launcher.kernels), sides(address)
        launch.describe(reads, writes, source.size, max(source.pieces, destination.pieces))
        return await self._resident_kernel(launch, source.size, address, words[: size // 8])

    async def _resident_grid(self, work: GridWork, size: int) -> ResidentCopy | None:
        address = await self.tables.take(len(work.tables)) if work.tables else 0
        if work.tables and not address:
            return None
        launch = GridLaunch(self._launcher.kernels)
        launch.describe(work, address)
        tables = np.frombuffer(work.tables, np.int64)
        return await self._resident_kernel(launch, size, address, tables)

    async def _resident_kernel(
        self, launch: scatter.Launch | GridLaunch, size: int, address: int, tables: Int64
    ) -> ResidentCopy:
        """The result owns the block at `address`, to which any `tables` are uploaded here."""
        start = partial(start_kernel, self._streams, launch)
        record = partial(self._recorder.record, self._launcher.kernels, launch.call(), size, KERNEL)
        if not address:
            return ResidentKernel(start, record)
        copy = ResidentKernel(start, record, partial(self.tables.give, address, tables.nbytes))
        try:
            await self._upload(address, tables)
        except Error:
            copy.close()
            raise
        return copy

    def _resident_piece(self, write: int, read: int, size: int) -> ResidentCopy:
        call = self._launcher.kernels.piece_call(write, read, size)
        return ResidentKernel(
            lambda transfer: self.start_piece(transfer, write, read, size),
            partial(self._recorder.record, self._launcher.kernels, call, size, COPY),
        )
