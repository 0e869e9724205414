"""One GPU: start it, and queue windows of copies and kernels on its streams."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from time import perf_counter

from gpuferry._shared.gpu import scatter
from gpuferry._shared.gpu.driver import Driver, DriverError, GpuInfo, Stream
from gpuferry._shared.pages import map_pages, unmap_pages
from gpuferry.errors import DeviceError
from gpuferryd.config.settings import Settings
from gpuferryd.core.memory.device import STAGING_WINDOW, Buffer, GpuState, Mapping
from gpuferryd.core.planning.plan import Int64, Run, ScatterList
from gpuferryd.core.transfers.pools import FairShare, Flow, Pool
from gpuferryd.core.transfers.request import NORMAL
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.devices.gpu.completion import Completions, Context
from gpuferryd.devices.gpu.early import GpuEarlyPiece
from gpuferryd.devices.gpu.fast_paths import FEW_PIECES, GpuFastPaths
from gpuferryd.devices.gpu.launcher import TABLE_BYTES, CopyStream, Launcher
from gpuferryd.devices.gpu.streams import LONG
from gpuferryd.runtime.poller import Poller

log = logging.getLogger(__name__)

# An empty kernel takes some 10 us, or over 1 ms if another process has the time slice. A GPU
# that has been found busy counts as busy for a while, with no new probe.
_BUSY_AFTER_SECONDS, _STAYS_BUSY_SECONDS = 0.0002, 0.25


class GpuDevice(GpuFastPaths):
    """Owns a context, its streams and the kernels, from first use until the daemon exits."""

    def __init__(
        self,
        driver: Driver,
        info: GpuInfo,
        settings: Settings,
        poller: Poller,
        on_lost: Callable[[DeviceError], None],
    ) -> None:
        super().__init__(Context(driver, info.ordinal, settings, poller, on_lost), info, settings)
        self.inboxes = Pool(Buffer(self, STAGING_WINDOW) for _ in range(2))
        self._starting = asyncio.Lock()
        self._busy_until = 0.0
        #: Uploads of resident tables take their turns as a tenant of their own.
        self._upload_flows = {NORMAL: Flow(1, FairShare(1))}

    def state(self) -> GpuState:
        return GpuState(
            model=self._info.name,
            pinned_bytes=self.pinned_bytes(),
            active=self.active,
            streams=len(self._context.streams),
            events=self._context.events,
        )

    async def start(self) -> None:
        async with self._starting:
            if not hasattr(self, "_launcher"):
                kernels = await self._blocking(scatter.Kernels, self._driver, self._info)
                streams = self._streams.urgent, *self._streams.pooled
                words = await self._reserve(16 * len(streams))
                for number, stream in enumerate(streams):
                    stream.words = words + 16 * number
                self._launcher = Launcher(kernels)
                self.early_piece = GpuEarlyPiece(self._streams, kernels)
            if not (urgent := self._streams.urgent).made:
                urgent.completions, urgent.made = await self._new_stream(urgent=True), True
                self.active = True
                log.info("made a context on %s", self.name)

    async def _make_streams(self, lent: CopyStream) -> None:
        """The pool's first two come together, since copies in quick succession use both."""
        async with self._starting:
            for stream in lent, *self._streams.pooled[:2]:
                if not stream.made:
                    stream.completions, stream.made = await self._new_stream(urgent=False), True

    async def _new_stream(self, urgent: bool) -> Completions:
        stream = await self._blocking(self._driver.create_stream, urgent)
        try:
            return Completions(self._context, stream)
        except (DriverError, OSError):
            await self._blocking(self._driver.destroy_stream, stream)
            raise

    def contended(self) -> bool:
        urgent = self._streams.urgent.completions
        if not urgent.was_slow or urgent.pending:
            # Behind other copies, this one would share their wait for a time slice.
            return False
        urgent.was_slow = not self.idle()
        return urgent.was_slow

    def idle(self) -> bool:
        urgent = self._streams.urgent.completions
        if perf_counter() < self._busy_until:
            return False
        try:
            self._context.use()
            self._launcher.probe(urgent.stream)
            urgent.begin_inline_wait()
            if urgent.finishes_within(_BUSY_AFTER_SECONDS):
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
        lent = await self._streams.pool.take(transfer, size)
        try:
            if not lent.made:
                await self._make_streams(lent)
            if tables and not lent.host_tables:
                lent.gpu_tables = lent.gpu_tables or await self._reserve(TABLE_BYTES)
                lent.host_tables = await self._blocking(self._pinned, TABLE_BYTES)
            if staging and not lent.staging:
                lent.staging = await self._reserve(STAGING_WINDOW)
            transfer.raise_if_stopped()
            async with self._queueing(lent.completions):
                queue(lent, lent.completions.stream)
        finally:
            self._streams.pool.give(lent)

    def _pinned(self, size: int) -> int:
        address = map_pages(size)
        try:
            self._driver.pin(address, size)
        except DriverError:
            unmap_pages(address, size)
            raise
        return address

    async def _upload(self, address: int, words: Int64) -> None:
        def queue(lent: CopyStream, stream: Stream) -> None:
            lent.tables[: len(words)] = words
            self._driver.copy(address, lent.host_tables, words.nbytes, stream)

        await self._window(Transfer(self._upload_flows), words.nbytes, queue, tables=True)

    async def copy(self, transfer: Transfer, source: ScatterList, destination: ScatterList) -> None:
        long = source.size > LONG
        async with self._streams.long_turns.lend(transfer, source.size) if long else nullcontext():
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

    async def pack(
        self, transfer: Transfer, pieces: ScatterList, buffer: Mapping, at: int, outward: bool
    ) -> None:
        await self.admit_buffer(buffer)
        if outward:
            await self.send(transfer, pieces, [Run(at, pieces.size)])
        else:
            await self.fetch(transfer, [Run(at, pieces.size)], pieces)

    async def send(self, transfer: Transfer, source: ScatterList, runs: Sequence[Run]) -> bool:
        gathered = source.pieces > FEW_PIECES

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
        scattered = destination.pieces > FEW_PIECES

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
