"""One GPU: queue copies and the scatter kernel on its streams."""

import asyncio
import ctypes
import logging
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from functools import cached_property, partial
from time import perf_counter

import numpy as np

from gpuferry._shared.gpu import scatter
from gpuferry._shared.gpu.driver import Driver, DriverError, GpuInfo, Stream
from gpuferry._shared.pages import map_pages, unmap_pages
from gpuferry.errors import DeviceError, Error
from gpuferryd.config.settings import Settings
from gpuferryd.core.memory.device import STAGING_WINDOW, Buffer, Done, GpuState, Mapping
from gpuferryd.core.planning.plan import TABLE_WORDS, Int64, Run, ScatterList
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.devices.gpu.completion import Completions, Context
from gpuferryd.devices.gpu.memory import GpuMemory
from gpuferryd.runtime.failures import as_error
from gpuferryd.runtime.poller import Poller

log = logging.getLogger(__name__)

# A single copy up to this size goes straight to the urgent stream. It is over in less time than
# waiting for a stream of the pool would take.
_SMALL = 256 << 10
# A GPU works through its copies in turn, so an urgent one waits for all that are queued. To keep
# that wait short, at most three windows past this size are queued at once.
_LONG = 64 << 20
# Up to this many pieces, a copy each is quicker than a kernel and its tables.
_FEW_PIECES = 4
# An empty kernel takes some 10 us, or over 1 ms if another process has the time slice. A GPU
# that has been found busy counts as busy for a while, with no new probe.
_BUSY_AFTER_SECONDS, _STAYS_BUSY_SECONDS = 0.0002, 0.25
# A table for each side of a window.
TABLE_BYTES = 2 * 8 * TABLE_WORDS


class CopyStream:
    """A stream with the buffers that one window needs, lent to one window at a time.

    Each field is filled on first use, and kept until the daemon exits.
    """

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
    """Launches the kernel in `scatter.cu`, which copies between two layouts."""

    def __init__(self, kernels: scatter.Kernels) -> None:
        self._driver, self._launch = kernels.driver, scatter.Launch(kernels)

    def probe(self, stream: Stream) -> None:
        """Launch a kernel that does nothing."""
        self._launch.describe(scatter.contiguous(0), scatter.contiguous(0), 0, 1)
        self._launch.queue(stream)

    def prepare(
        self,
        lent: CopyStream,
        source: ScatterList,
        destination: ScatterList,
        across_pcie: bool = False,
    ) -> Callable[[], None]:
        """Queue the upload of the tables. The result queues the kernel."""
        assert lent.completions is not None
        stream, used = lent.completions.stream, 0
        sides: list[scatter.Side] = []
        for scatter_list in source, destination:
            written, table = scatter_list.write_table(lent.tables[used:])
            first = lent.gpu_tables + 8 * used if written else scatter_list.address
            sides.append((first, *table, 0, 0, 0))
            used += written
        self._driver.copy(lent.gpu_tables, lent.host_tables, 8 * used, stream)
        pieces = max(source.pieces, destination.pieces)
        self._launch.describe(sides[0], sides[1], source.size, pieces, across_pcie)
        return partial(self._launch.queue, stream)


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


def _report(done: Done, failure: Error, _: Error | None) -> None:
    """Report a failure to queue, once whatever did get queued has finished."""
    done(failure)


class GpuDevice(GpuMemory):
    """Owns a context, its streams and the kernel, from first use until the daemon exits."""

    def __init__(
        self,
        driver: Driver,
        info: GpuInfo,
        settings: Settings,
        poller: Poller,
        on_lost: Callable[[DeviceError], None],
    ) -> None:
        context = Context(driver, info.ordinal, settings, poller, on_lost)
        super().__init__(context, info, settings.mapping_cache)
        # Two windows at once keep a GPU busy.
        self._copy_streams = Pool((CopyStream() for _ in range(settings.max_streams - 1)), shared=2)
        self._long_turns = Pool([True] * 3)
        self.inboxes = Pool(Buffer(self, STAGING_WINDOW) for _ in range(2))
        self._starting = asyncio.Lock()
        self._launcher: Launcher
        self._urgent: Completions | None = None
        self._busy_until = 0.0

    def state(self) -> GpuState:
        return GpuState(
            model=self._info.name,
            pinned_bytes=self.pinned_bytes(),
            active=self._urgent is not None,
            streams=len(self._context.streams),
            events=self._context.events,
        )

    async def start(self) -> None:
        async with self._starting:
            if not hasattr(self, "_launcher"):
                kernels = await self._blocking(scatter.Kernels, self._driver, self._info)
                self._launcher = Launcher(kernels)
            if self._urgent is None:
                self._urgent = await self._new_stream(urgent=True)
                log.info("made a context on %s", self.name)

    async def _new_stream(self, urgent: bool) -> Completions:
        stream = await self._blocking(self._driver.create_stream, urgent)
        try:
            return Completions(self._context, stream)
        except (DriverError, OSError):
            await self._blocking(self._driver.destroy_stream, stream)
            raise

    def start_copy(
        self,
        transfer: Transfer,
        source: ScatterList,
        destination: ScatterList,
        done: Done,
        upload: bool = False,
    ) -> bool:
        if source.size > _SMALL or source.pieces + destination.pieces > 2:
            return self._start_on_pooled_stream(transfer, source, destination, done)
        urgent = self._urgent
        assert urgent is not None
        try:
            self._context.use()
            copy = self._driver.upload if upload else self._driver.copy
            copy(destination.address, source.address, source.size, urgent.stream)
        except Exception as error:
            # An upload may have been queued in part.
            urgent.when_done(partial(_report, done, self._failure(error)))
        else:
            urgent.when_done(done)
        return True

    def _start_on_pooled_stream(
        self, transfer: Transfer, source: ScatterList, destination: ScatterList, done: Done
    ) -> bool:
        lent, long = self._copy_streams.try_take(transfer), source.size > _LONG
        if lent is None:
            return False
        # Making a stream or its tables blocks, so the first use of each is left to `copy`.
        ready = lent.host_tables or source.pieces + destination.pieces == 2
        if not (lent.completions and ready) or (long and not self._long_turns.try_take(transfer)):
            self._copy_streams.give(lent)
            return False
        try:
            self._context.use()
            self._queue_copy(source, destination, False, lent, lent.completions.stream)
        except Exception as error:
            done = partial(_report, done, self._failure(error))
        lent.completions.when_done(partial(self._give_back, lent, long, done))
        return True

    def _failure(self, error: Exception) -> Error:
        if isinstance(error, DriverError):
            self._context.note(error)
        return as_error(error)

    def _give_back(self, lent: CopyStream, long: bool, done: Done, error: Error | None) -> None:
        self._copy_streams.give(lent)
        if long:
            self._long_turns.give(True)
        done(error)

    def contended(self) -> bool:
        urgent = self._urgent
        assert urgent is not None
        if not urgent.was_slow or urgent.pending:
            # Behind other copies, this one would share their wait for a time slice.
            return False
        urgent.was_slow = not self.idle()
        return urgent.was_slow

    def idle(self) -> bool:
        assert self._urgent is not None
        if perf_counter() < self._busy_until:
            return False
        try:
            self._context.use()
            self._launcher.probe(self._urgent.stream)
            if self._urgent.answers_within(_BUSY_AFTER_SECONDS):
                return True
        except DriverError as error:
            self._context.note(error)
            raise
        self._busy_until = perf_counter() + _STAYS_BUSY_SECONDS
        return False

    @asynccontextmanager
    async def _queueing(self, completions: Completions) -> AsyncIterator[None]:
        """The body queues work without awaiting. However it ends, that work is then waited for."""
        try:
            self._context.use()
            yield
        except DriverError as error:
            self._context.note(error)
            raise
        finally:
            await completions.finished()

    async def _window(
        self,
        transfer: Transfer,
        size: int,
        queue: Callable[[CopyStream, Stream], None],
        tables: bool,
        staging: bool = False,
    ) -> None:
        """Borrow a stream with the buffers that are asked for, queue work on it, and await that."""
        lent = await self._copy_streams.take(transfer, size)
        try:
            if lent.completions is None:
                lent.completions = await self._new_stream(urgent=False)
            if tables and not lent.host_tables:
                lent.gpu_tables = lent.gpu_tables or await self._reserve(TABLE_BYTES)
                lent.host_tables = await self._blocking(self._pinned, TABLE_BYTES)
            if staging and not lent.staging:
                lent.staging = await self._reserve(STAGING_WINDOW)
            transfer.raise_if_stopped()
            async with self._queueing(lent.completions):
                queue(lent, lent.completions.stream)
        finally:
            self._copy_streams.give(lent)

    def _pinned(self, size: int) -> int:
        address = map_pages(size)
        try:
            self._driver.pin(address, size)
        except DriverError:
            unmap_pages(address, size)
            raise
        return address

    def _copy_runs(self, sources: Sequence[Run], targets: Sequence[Run], stream: Stream) -> None:
        for destination, source, size in paired(sources, targets):
            self._driver.copy(destination, source, size, stream)

    async def copy(self, transfer: Transfer, source: ScatterList, destination: ScatterList) -> None:
        long = source.size > _LONG
        async with self._long_turns.lend(transfer, source.size) if long else nullcontext():
            await self._copy(transfer, source, destination, across_pcie=False)

    async def copy_across(
        self, transfer: Transfer, source: ScatterList, destination: ScatterList
    ) -> None:
        await self._copy(transfer, source, destination, across_pcie=True)

    async def _copy(
        self, transfer: Transfer, source: ScatterList, destination: ScatterList, across_pcie: bool
    ) -> None:
        queue = partial(self._queue_copy, source, destination, across_pcie)
        await self._window(transfer, source.size, queue, source.pieces + destination.pieces > 2)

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

    async def pack(
        self, transfer: Transfer, pieces: ScatterList, buffer: Mapping, at: int, outward: bool
    ) -> None:
        await self.admit_buffer(buffer)
        if outward:
            await self.send(transfer, pieces, [Run(at, pieces.size)])
        else:
            await self.fetch(transfer, [Run(at, pieces.size)], pieces)

    async def send(self, transfer: Transfer, source: ScatterList, runs: Sequence[Run]) -> bool:
        gathered = source.pieces > _FEW_PIECES

        def queue(lent: CopyStream, stream: Stream) -> None:
            packed = ScatterList(lent.staging, source.size) if gathered else source
            if gathered:
                self._launcher.prepare(lent, source, packed)()
            self._copy_runs(packed.runs(), runs, stream)

        await self._window(transfer, source.size, queue, tables=gathered, staging=gathered)
        return gathered

    async def fetch(
        self, transfer: Transfer, runs: Sequence[Run], destination: ScatterList
    ) -> bool:
        scattered = destination.pieces > _FEW_PIECES

        def queue(lent: CopyStream, stream: Stream) -> None:
            if not scattered:
                self._copy_runs(runs, destination.runs(), stream)
                return
            packed = ScatterList(lent.staging, destination.size)
            # The tables go first, or they would queue behind other streams' payloads.
            launch = self._launcher.prepare(lent, packed, destination)
            self._copy_runs(runs, packed.runs(), stream)
            launch()

        await self._window(transfer, destination.size, queue, tables=scattered, staging=scattered)
        return scattered
