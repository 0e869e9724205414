"""One GPU's fast paths: copies that are queued at once, with no task, and end in a callback."""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeAlias

import numpy as np

from gpuferry._shared.gpu import scatter
from gpuferry._shared.gpu.driver import DriverError, GpuInfo, Stream
from gpuferry.errors import Error
from gpuferryd.config.settings import Settings
from gpuferryd.core.memory.device import Done, IndexedCopy, ResidentCopy
from gpuferryd.core.planning.indexed import Form, IndexedSide
from gpuferryd.core.planning.plan import (
    TABLE_WORDS,
    Int64,
    Piece,
    ScatterList,
    TransferSide,
    paired,
)
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.devices.gpu.completion import Completions, Context
from gpuferryd.devices.gpu.launcher import MOST_STAMPS, CopyStream, Launcher, write_tables
from gpuferryd.devices.gpu.memory import GpuMemory
from gpuferryd.devices.gpu.tables import TableStore
from gpuferryd.runtime.failures import as_error

# Work up to this size goes straight to the urgent stream. It is over in less time than waiting for
# a stream of the pool would take.
_SMALL = 256 << 10
# So does work up to this size, if that stream has nothing else to do.
_BRIEF = 4 << 20
#: A GPU works through its copies in turn, so an urgent one waits for all that are queued. To keep
#: that wait short, at most three windows past this size are queued at once.
LONG = 64 << 20
#: Up to this many pieces, a copy each is quicker than a kernel and its tables.
FEW_PIECES = 4
# To or from the host it is more: a copy engine needs no time slice, while a kernel first waits for
# the GPU to switch from whichever process used it last.
_PIECES_BY_COPY_ENGINE = 32
# A kernel sets a flag sooner than a write that is queued behind it does. But each of its threads
# then needs a fence, which slows a large copy down.
_KERNEL_SETS_FLAG = 4 << 20

#: Queues a transfer's work on a stream.
_Queue: TypeAlias = Callable[[CopyStream, Stream], None]


def _report(done: Done, failure: Error, _: Error | None) -> None:
    """Report a failure to queue, once whatever did get queued has finished."""
    done(failure)


class GpuFastPaths(GpuMemory):
    """The part of `GpuDevice` that owns its streams, and starts work on one that is at hand."""

    def __init__(self, context: Context, info: GpuInfo, settings: Settings) -> None:
        super().__init__(context, info, settings.mapping_cache)
        self._urgent = CopyStream()
        self._pooled = [CopyStream() for _ in range(settings.max_streams - 1)]
        # Two windows at once keep a GPU busy.
        self._copy_streams = Pool(self._pooled, shared=2)
        self._long_turns = Pool([True] * 3)
        self._kernel_across_pcie = info.reaches_host and settings.kernel_across_pcie
        self._launcher: Launcher
        self.tables = TableStore(self._reserve)

    @abstractmethod
    async def _upload(self, address: int, words: Int64) -> None:
        """Copy an array to this GPU."""

    def launch(
        self, transfer: Transfer, size: int, queue: _Queue, done: Done, tables: bool = False
    ) -> bool:
        """Have `queue` put `size` bytes of work on a stream, which has `tables` if need be."""
        lent = self._urgent
        if tables or (size > _SMALL and (size > _BRIEF or lent.completions.pending)):  # type: ignore[union-attr]
            if (pooled := self._copy_streams.try_take(transfer)) is None:
                return False
            # Making a stream or its tables blocks, so the first use of each is left to a task.
            lent, long = pooled, size > LONG
            ready = lent.completions and (lent.host_tables or not tables)
            if not ready or (long and not self._long_turns.try_take(transfer)):
                self._copy_streams.give(lent)
                return False
            done = partial(self._give_back, lent, long, done)
        completions: Completions = lent.completions  # type: ignore[assignment]
        try:
            self._context.use()
            queue(lent, completions.stream)
        except Exception as error:
            if isinstance(error, DriverError):
                self._context.note(error)
            done = partial(_report, done, as_error(error))  # Some of it may have been queued.
        completions.when_done(done)
        return True

    def _give_back(self, lent: CopyStream, long: bool, done: Done, error: Error | None) -> None:
        self._copy_streams.give(lent)
        if long:
            self._long_turns.give(True)
        done(error)

    def queue_kernel(
        self,
        launch: scatter.Launch,
        transfer: Transfer,
        flag: int,
        lent: CopyStream,
        stream: Stream,
    ) -> None:
        if flag and transfer.nbytes > _KERNEL_SETS_FLAG:
            launch.queue(stream)
            self._driver.write_word(stream, flag, transfer.number)
        else:
            launch.queue(stream, lent.words, flag, transfer.number if flag else 0)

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
        flag: int = 0,
    ) -> bool:
        driver, size, tables = self._driver, source.size, source.pieces + destination.pieces > 2

        def queue(lent: CopyStream, stream: Stream) -> None:
            if tables:
                self._launcher.prepare(lent, source, destination)()
            else:
                copy = driver.upload if upload else driver.copy
                copy(destination.address, source.address, size, stream)
            if flag:
                driver.write_word(stream, flag, transfer.number)

        return self.launch(transfer, size, queue, done, tables)

    def start_indexed(
        self,
        transfer: Transfer,
        source: IndexedSide,
        destination: IndexedSide,
        done: Done,
        flag: int,
    ) -> bool:
        if source.count > scatter.FEW_INDICES or not self._has_rows(source.form, destination.form):
            return False
        if source.device is not destination.device and not self._may_cross_pcie():
            return False
        launch = self._launcher.indexed(source, destination)
        queue = partial(self.queue_kernel, launch, transfer, flag)
        return self.launch(transfer, source.nbytes, queue, done)

    def indexed_copy(self, source: IndexedSide, destination: IndexedSide) -> IndexedCopy | None:
        if source.count > scatter.FEW_INDICES or not self._has_rows(source.form, destination.form):
            return None
        launch = self._launcher.indexed(source, destination, scatter.Launch(self._launcher.kernels))
        return _IndexedKernel(self, launch, (source.form, destination.form))

    def start_unchecked(
        self,
        transfer: Transfer,
        source: IndexedSide,
        destination: IndexedSide,
        done: Done,
        doubted: Callable[[], None],
        flag: int,
    ) -> bool:
        if destination.form.limit > MOST_STAMPS or not self.reaches_host:
            return False
        if not self._has_rows(source.form, destination.form):
            return False
        verdicts: list[Int64] = []

        def queue(lent: CopyStream, stream: Stream) -> None:
            verdicts.append(lent.tables)
            launch = self._launcher.checking(lent, source, destination)
            # Only the kernel knows whether it has copied, so only the kernel may set the flag.
            early = flag if source.nbytes <= LONG else 0
            launch.queue(stream, lent.words, early, transfer.number if early else 0)

        def ended(error: Error | None) -> None:
            # The stream is back in its pool, but whoever is next has not had a turn yet.
            if not error and verdicts[0][0]:
                doubted()
            else:
                done(error)

        return self.launch(transfer, source.nbytes, queue, ended, tables=True)

    def start_pack(
        self, transfer: Transfer, side: TransferSide, at: int, outward: bool, done: Done
    ) -> bool:
        packed = ScatterList(at, size := side.nbytes)
        if type(side) is Piece:
            if outward:
                return self.start_copy(transfer, side, packed, done)
            return self.start_copy(transfer, packed, side, done, True)
        if side.pieces <= _PIECES_BY_COPY_ENGINE:
            return self.launch(transfer, size, partial(self._queue_runs, side, at, outward), done)
        if not self._kernel_across_pcie:
            return False
        few = type(side) is IndexedSide and side.count <= scatter.FEW_INDICES
        if few and self._has_rows(side.form):  # type: ignore[attr-defined]
            launch = self._launcher.packing(side, at, outward)  # type: ignore[arg-type]
            return self.launch(
                transfer, size, partial(self.queue_kernel, launch, transfer, 0), done
            )
        if side.layout.words > TABLE_WORDS:
            return False
        lists = side.layout.scatter_list(0, size), packed
        queue = partial(self._queue_copy, lists[not outward], lists[outward], True)
        return self.launch(transfer, size, queue, done, tables=True)

    def _queue_runs(
        self, side: TransferSide, at: int, outward: bool, _: CopyStream, stream: Stream
    ) -> None:
        for address, size in side.runs():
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
        words = np.empty(2 * TABLE_WORDS, np.int64)
        size, sides = write_tables(source, destination, words)
        if not (address := await self.tables.take(size)):
            return None
        launch, (reads, writes) = scatter.Launch(self._launcher.kernels), sides(address)
        launch.describe(reads, writes, source.size, max(source.pieces, destination.pieces))
        copy = _ResidentKernel(self, launch, partial(self.tables.give, address, size))
        try:
            await self._upload(address, words[: size // 8])
        except Error:
            copy.close()
            raise
        return copy


class _ResidentKernel(ResidentCopy):
    gpu: GpuFastPaths

    def __init__(self, gpu: GpuFastPaths, launch: scatter.Launch, free: Callable[[], None]) -> None:
        self.gpu, self._launch, self._free = gpu, launch, free

    def start(self, transfer: Transfer, done: Done, flag: int) -> bool:
        queue = partial(self.gpu.queue_kernel, self._launch, transfer, flag)
        return self.gpu.launch(transfer, transfer.nbytes, queue, done)

    def close(self) -> None:
        self._free()


class _IndexedKernel(_ResidentKernel, IndexedCopy):
    def __init__(self, gpu: GpuFastPaths, launch: scatter.Launch, forms: tuple[Form, Form]) -> None:
        super().__init__(gpu, launch, lambda: None)
        self._forms = forms  # Their rows stay on the GPU for as long as they live.

    def set_indices(self, reads: bytes, writes: bytes) -> None:
        self._launch.set_indices(reads, writes)
