"""One GPU: run copies and windows on its streams."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from importlib import resources
from time import perf_counter

from gpuferry._shared.gpu.driver import Driver, DriverError, GpuInfo, Stream
from gpuferry._shared.pages import map_pages, unmap_pages
from gpuferry.errors import DeviceError, Error
from gpuferry.v1 import ferry_pb2
from gpuferryd.config.settings import Settings
from gpuferryd.core.memory.device import STAGING_WINDOW, Buffer, Done
from gpuferryd.core.planning.layout import Run, ScatterList
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.devices.gpu.completion import Completions, Context
from gpuferryd.devices.gpu.launcher import TABLE_BYTES, CopyStream, Launcher, paired
from gpuferryd.devices.gpu.memory import GpuMemory
from gpuferryd.runtime.failures import as_error
from gpuferryd.runtime.poller import Poller

log = logging.getLogger(__name__)

# Copies up to this size take no turn: they are over before a turn could be arranged.
_SMALL = 256 << 10
# A GPU works through its copies in turn, so an urgent one waits for all that are queued. Of windows
# past this size, only three are.
_LONG = 64 << 20
# Up to this many pieces, a copy each is quicker than a kernel and its tables.
_FEW_PIECES = 4
# An empty kernel takes some 10 us, or over 1 ms if another process has the time slice.
_BUSY_LATENCY, _BUSY_MEMORY = 0.0002, 0.25


def _report(done: Done, failure: Error, _: Error | None) -> None:
    done(failure)


class GpuDevice(GpuMemory):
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
        self._priority_stream: Completions | None = None
        self._busy_until = 0.0

    def status(self) -> ferry_pb2.GpuStatus:
        return ferry_pb2.GpuStatus(
            uuid=self.name,
            name=self._info.name,
            active=self._priority_stream is not None,
            streams=len(self._context.streams),
            events=self._context.events,
        )

    async def start(self) -> None:
        async with self._starting:
            if not hasattr(self, "_launcher"):
                here = resources.files(__package__)
                source, ptx = ((here / f"scatter.{kind}").read_bytes() for kind in ("cu", "ptx"))
                kernel = await self._blocking(self._driver.load_kernel, source, ptx, "scatter")
                self._launcher = Launcher(self._driver, self._info, kernel)
            if self._priority_stream is None:
                self._priority_stream = await self._new_stream(urgent=True)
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
        destination: int,
        source: int,
        size: int,
        done: Done,
        upload: bool = False,
    ) -> bool:
        if size > _SMALL:
            return self.start_window(
                transfer, ScatterList(source, size), ScatterList(destination, size), done
            )
        priority_stream = self._priority_stream
        assert priority_stream is not None
        try:
            self._context.use()
            copy = self._driver.upload if upload else self._driver.copy
            copy(destination, source, size, priority_stream.stream)
        except Exception as error:
            # An upload may have been queued in part.
            priority_stream.when_done(partial(_report, done, self._failure(error)))
        else:
            priority_stream.when_done(done)
        return True

    def start_window(
        self, transfer: Transfer, source: ScatterList, destination: ScatterList, done: Done
    ) -> bool:
        copy_stream, long = self._copy_streams.try_take(transfer), source.size > _LONG
        if copy_stream is None:
            return False
        ready = copy_stream.host_tables or source.pieces + destination.pieces == 2
        if not (copy_stream.completions and ready) or (
            long and not self._long_turns.try_take(transfer)
        ):
            self._copy_streams.give(copy_stream)
            return False
        try:
            self._context.use()
            self._queue_copy(
                source, destination, False, copy_stream, copy_stream.completions.stream
            )
        except Exception as error:
            done = partial(_report, done, self._failure(error))
        copy_stream.completions.when_done(partial(self._free_copy_stream, copy_stream, long, done))
        return True

    def _failure(self, error: Exception) -> Error:
        if isinstance(error, DriverError):
            self._context.note(error)
        return as_error(error)

    def _free_copy_stream(
        self, copy_stream: CopyStream, long: bool, done: Done, error: Error | None
    ) -> None:
        self._copy_streams.give(copy_stream)
        if long:
            self._long_turns.give(True)
        done(error)

    def contended(self) -> bool:
        priority_stream = self._priority_stream
        assert priority_stream is not None
        if (
            not priority_stream.was_slow or priority_stream.pending
        ):  # Copies in a queue share one wait.
            return False
        priority_stream.was_slow = not self.idle()
        return priority_stream.was_slow

    def idle(self) -> bool:
        assert self._priority_stream is not None
        if perf_counter() < self._busy_until:
            return False
        try:
            self._context.use()
            self._launcher.probe(self._priority_stream.stream)
            if self._priority_stream.answers_within(_BUSY_LATENCY):
                return True
        except DriverError as error:
            self._context.note(error)
            raise
        self._busy_until = perf_counter() + _BUSY_MEMORY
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
        copy_stream = await self._copy_streams.take(transfer, size)
        try:
            if copy_stream.completions is None:
                copy_stream.completions = await self._new_stream(urgent=False)
            if tables and not copy_stream.host_tables:
                copy_stream.gpu_tables = copy_stream.gpu_tables or await self._reserve(TABLE_BYTES)
                copy_stream.host_tables = await self._blocking(self._pinned, TABLE_BYTES)
            if staging and not copy_stream.staging:
                copy_stream.staging = await self._reserve(STAGING_WINDOW)
            transfer.check()
            async with self._queueing(copy_stream.completions):
                queue(copy_stream, copy_stream.completions.stream)
        finally:
            self._copy_streams.give(copy_stream)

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
        copy_stream: CopyStream,
        stream: Stream,
    ) -> None:
        if source.pieces + destination.pieces > 2:
            self._launcher.prepare(copy_stream, source, destination, across_pcie)()
        else:
            self._driver.copy(destination.address, source.address, source.size, stream)

    async def send(self, transfer: Transfer, source: ScatterList, runs: Sequence[Run]) -> bool:
        gathered = source.pieces > _FEW_PIECES

        def queue(copy_stream: CopyStream, stream: Stream) -> None:
            packed = ScatterList(copy_stream.staging, source.size) if gathered else source
            if gathered:
                self._launcher.prepare(copy_stream, source, packed)()
            self._copy_runs(packed.runs(), runs, stream)

        await self._window(transfer, source.size, queue, tables=gathered, staging=gathered)
        return gathered

    async def fetch(
        self, transfer: Transfer, runs: Sequence[Run], destination: ScatterList
    ) -> bool:
        scattered = destination.pieces > _FEW_PIECES

        def queue(copy_stream: CopyStream, stream: Stream) -> None:
            if not scattered:
                self._copy_runs(runs, destination.runs(), stream)
                return
            packed = ScatterList(copy_stream.staging, destination.size)
            # The tables go first, or they would queue behind other streams' payloads.
            launch = self._launcher.prepare(copy_stream, packed, destination)
            self._copy_runs(runs, packed.runs(), stream)
            launch()

        await self._window(transfer, destination.size, queue, tables=scattered, staging=scattered)
        return scattered
