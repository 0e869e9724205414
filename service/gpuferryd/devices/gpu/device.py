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
from gpuferryd.core.planning.layout import Cut, Run
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.devices.gpu.completion import Completions, Context
from gpuferryd.devices.gpu.launcher import TABLE_BYTES, Lane, Launcher, paired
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
        self._lanes = Pool((Lane() for _ in range(settings.max_streams - 1)), shared=2)
        self._long_turns = Pool([True] * 3)
        self.inboxes = Pool(Buffer(self, STAGING_WINDOW) for _ in range(2))
        self._starting = asyncio.Lock()
        self._launcher: Launcher
        self._express: Completions | None = None
        self._busy_until = 0.0

    def status(self) -> ferry_pb2.GpuStatus:
        return ferry_pb2.GpuStatus(
            uuid=self.name,
            name=self._info.name,
            active=self._express is not None,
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
            if self._express is None:
                self._express = await self._new_stream(urgent=True)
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
            return self.start_window(transfer, Cut(source, size), Cut(destination, size), done)
        express = self._express
        assert express is not None
        try:
            self._context.use()
            copy = self._driver.upload if upload else self._driver.copy
            copy(destination, source, size, express.stream)
        except Exception as error:
            # An upload may have been queued in part.
            express.when_done(partial(_report, done, self._failure(error)))
        else:
            express.when_done(done)
        return True

    def start_window(self, transfer: Transfer, source: Cut, destination: Cut, done: Done) -> bool:
        lane, long = self._lanes.try_take(transfer), source.size > _LONG
        if lane is None:
            return False
        ready = lane.host_tables or source.pieces + destination.pieces == 2
        if not (lane.completions and ready) or (long and not self._long_turns.try_take(transfer)):
            self._lanes.give(lane)
            return False
        try:
            self._context.use()
            self._queue_copy(source, destination, False, lane, lane.completions.stream)
        except Exception as error:
            done = partial(_report, done, self._failure(error))
        lane.completions.when_done(partial(self._free_lane, lane, long, done))
        return True

    def _failure(self, error: Exception) -> Error:
        if isinstance(error, DriverError):
            self._context.note(error)
        return as_error(error)

    def _free_lane(self, lane: Lane, long: bool, done: Done, error: Error | None) -> None:
        self._lanes.give(lane)
        if long:
            self._long_turns.give(True)
        done(error)

    def contended(self) -> bool:
        express = self._express
        assert express is not None
        if not express.was_slow or express.pending:  # Copies in a queue share one wait.
            return False
        express.was_slow = not self.idle()
        return express.was_slow

    def idle(self) -> bool:
        assert self._express is not None
        if perf_counter() < self._busy_until:
            return False
        try:
            self._context.use()
            self._launcher.probe(self._express.stream)
            if self._express.answers_within(_BUSY_LATENCY):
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
        queue: Callable[[Lane, Stream], None],
        tables: bool,
        staging: bool = False,
    ) -> None:
        lane = await self._lanes.take(transfer, size)
        try:
            if lane.completions is None:
                lane.completions = await self._new_stream(urgent=False)
            if tables and not lane.host_tables:
                lane.gpu_tables = lane.gpu_tables or await self._reserve(TABLE_BYTES)
                lane.host_tables = await self._blocking(self._pinned, TABLE_BYTES)
            if staging and not lane.staging:
                lane.staging = await self._reserve(STAGING_WINDOW)
            transfer.check()
            async with self._queueing(lane.completions):
                queue(lane, lane.completions.stream)
        finally:
            self._lanes.give(lane)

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

    async def copy(self, transfer: Transfer, source: Cut, destination: Cut) -> None:
        long = source.size > _LONG
        async with self._long_turns.lend(transfer, source.size) if long else nullcontext():
            await self._copy(transfer, source, destination, across_pcie=False)

    async def copy_across(self, transfer: Transfer, source: Cut, destination: Cut) -> None:
        await self._copy(transfer, source, destination, across_pcie=True)

    async def _copy(
        self, transfer: Transfer, source: Cut, destination: Cut, across_pcie: bool
    ) -> None:
        queue = partial(self._queue_copy, source, destination, across_pcie)
        await self._window(transfer, source.size, queue, source.pieces + destination.pieces > 2)

    def _queue_copy(
        self, source: Cut, destination: Cut, across_pcie: bool, lane: Lane, stream: Stream
    ) -> None:
        if source.pieces + destination.pieces > 2:
            self._launcher.prepare(lane, source, destination, across_pcie)()
        else:
            self._driver.copy(destination.address, source.address, source.size, stream)

    async def send(self, transfer: Transfer, source: Cut, runs: Sequence[Run]) -> bool:
        gathered = source.pieces > _FEW_PIECES

        def queue(lane: Lane, stream: Stream) -> None:
            packed = Cut(lane.staging, source.size) if gathered else source
            if gathered:
                self._launcher.prepare(lane, source, packed)()
            self._copy_runs(packed.runs(), runs, stream)

        await self._window(transfer, source.size, queue, tables=gathered, staging=gathered)
        return gathered

    async def fetch(self, transfer: Transfer, runs: Sequence[Run], destination: Cut) -> bool:
        scattered = destination.pieces > _FEW_PIECES

        def queue(lane: Lane, stream: Stream) -> None:
            if not scattered:
                self._copy_runs(runs, destination.runs(), stream)
                return
            packed = Cut(lane.staging, destination.size)
            # The tables go first, or they would queue behind other lanes' payloads.
            launch = self._launcher.prepare(lane, packed, destination)
            self._copy_runs(runs, packed.runs(), stream)
            launch()

        await self._window(transfer, destination.size, queue, tables=scattered, staging=scattered)
        return scattered
