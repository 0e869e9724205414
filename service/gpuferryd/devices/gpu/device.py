"""One GPU: map its memory, open other memory to it, and run windows on its streams."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from importlib import resources
from time import perf_counter
from typing import TypeVar

from gpuferry.errors import DeviceError, Error, InvalidRequest, LimitExceeded
from gpuferry.forms import MAX_BYTES
from gpuferry.gpu.driver import Driver, DriverError, GpuInfo, Stream, on_gpu
from gpuferry.pages import map_pages
from gpuferry.v1 import ferry_pb2, memory_pb2
from gpuferryd.core.device import STAGING_WINDOW, Buffer, DmaBuf, Done, Mapping
from gpuferryd.core.layout import Cut, Run
from gpuferryd.core.polling import Poller
from gpuferryd.core.scheduling import Pool
from gpuferryd.core.transfer import Transfer
from gpuferryd.devices.gpu.completion import Completions, Context
from gpuferryd.devices.gpu.lane import TABLE_BYTES, Lane, Launcher, paired
from gpuferryd.settings import Settings

log = logging.getLogger(__name__)
T = TypeVar("T")

# Copies up to this size take no turn: they are over before a turn could be arranged.
_SMALL = 256 << 10
# A GPU works through its copies in turn, so an urgent one waits for all that are queued. Of windows
# past this size, only three are.
_LONG = 64 << 20
# Up to this many pieces, a copy each is quicker than a kernel and its tables.
_FEW_PIECES = 4
# An empty kernel takes some 10 us, or over 1 ms if another process has the time slice.
_BUSY_LATENCY, _BUSY_MEMORY = 0.0002, 0.25


class GpuDevice:
    def __init__(
        self,
        driver: Driver,
        info: GpuInfo,
        settings: Settings,
        poller: Poller,
        on_lost: Callable[[DeviceError], None],
    ) -> None:
        self._driver, self._info, self._poller = driver, info, poller
        self._cache = settings.mapping_cache
        self.name, self.reaches_host = info.uuid, info.reaches_host
        self.pci, self.takes_remote_writes = info.pci, info.remote_writes != "unordered"
        self._context = Context(driver, info.ordinal, settings, poller, on_lost)
        # Two windows at once keep a GPU busy.
        self._lanes = Pool((Lane() for _ in range(settings.max_streams - 1)), shared=2)
        self._long_turns = Pool([True] * 3)
        self._pins: dict[int, int] = {}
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

    def pinned_bytes(self) -> int:
        return sum(self._pins.copy().values())  # A thread may be unpinning.

    def _within(self, call: Callable[..., T], *arguments: object) -> T:
        with on_gpu(self._driver, self._info.ordinal):
            return call(*arguments)

    async def _blocking(self, call: Callable[..., T], *arguments: object) -> T:
        try:
            return await self._poller.in_thread(partial(self._within, call, *arguments))
        except DriverError as error:
            self._context.note(error)
            raise

    async def start(self) -> None:
        """Make the context, which takes a good part of a second and some GPU memory."""
        async with self._starting:
            if self._express is None:
                here = resources.files(__package__)
                source, ptx = ((here / f"scatter.{kind}").read_bytes() for kind in ("cu", "ptx"))
                kernel = await self._blocking(self._driver.load_kernel, source, ptx, "scatter")
                self._launcher = Launcher(self._driver, self._info, kernel)
                stream: Stream = await self._blocking(self._driver.create_stream, True)
                self._express = Completions(self._context, stream)
                log.info("made a context on %s", self.name)

    def cache_key(self, memory: memory_pb2.Memory, descriptors: Sequence[int]) -> Hashable | None:
        if not self._cache:
            return None
        return self.name, memory.cuda_ipc, *((c.id, c.size) for c in memory.cuda_vmm.chunks)

    async def map(self, memory: memory_pb2.Memory, descriptors: Sequence[int]) -> Mapping:
        await self.start()
        driver, sizes = self._driver, [chunk.size for chunk in memory.cuda_vmm.chunks]
        try:
            if memory.HasField("cuda_ipc"):
                mapping = Mapping(self, *await self._blocking(driver.open_ipc, memory.cuda_ipc))
                mapping.undo.callback(self._within, driver.close_ipc, mapping.address)
                return mapping
            if not sizes or not all(sizes) or sum(sizes) >= MAX_BYTES:
                raise InvalidRequest("memory: needs chunks, of sizes that a GPU can have")
            address = await self._blocking(driver.map_chunks, descriptors, sizes)
        except DriverError as error:
            if error.sticky:
                raise
            raise InvalidRequest(f"memory: cannot be mapped on {self.name}: {error}") from None
        mapping = Mapping(self, address, sum(sizes), chunked=True)
        mapping.undo.callback(self._within, driver.unmap_chunks, address, sizes)
        return mapping

    async def allocate(self, size: int) -> Mapping:
        await self.start()
        mapping = Mapping(self, await self._reserve(size), size)
        mapping.undo.callback(self._within, self._driver.free, mapping.address)
        return mapping

    async def _reserve(self, size: int) -> int:
        try:
            return await self._blocking(self._driver.allocate, size)
        except DriverError as error:
            if error.out_of_memory:
                raise LimitExceeded(f"{self.name} has no room for {size} more bytes") from None
            raise

    def _admission(self, mapping: Mapping) -> Hashable:
        # Host memory is pinned once, for all GPUs.
        return self if isinstance(mapping.device, GpuDevice) else "pinned"

    def admitted(self, mapping: Mapping) -> bool:
        attempt = mapping.admissions.get(self._admission(mapping))
        return attempt is not None and attempt.done() and not attempt.result()

    async def admit(self, mapping: Mapping) -> str:
        key = self._admission(mapping)
        if key not in mapping.admissions:
            mapping.admissions[key] = asyncio.create_task(self._admit(mapping))
        return await mapping.admissions[key]

    async def _admit(self, mapping: Mapping) -> str:
        driver, owner, ordinal = self._driver, mapping.device, self._info.ordinal
        try:
            if not isinstance(owner, GpuDevice):
                await self._blocking(driver.pin, mapping.address, mapping.size)
                self._pins[mapping.address] = mapping.size
                mapping.undo.callback(self._pins.pop, mapping.address)
                mapping.undo.callback(self._within, driver.unpin, mapping.address)
            elif not driver.can_reach(ordinal, owner._info.ordinal):
                return f"{self.name} has no peer access to {owner.name}"
            elif mapping.chunked:
                await self._blocking(driver.share_chunks, mapping.address, mapping.size, ordinal)
            else:
                await self._blocking(driver.enable_peer, owner._info.ordinal)
        except DriverError as error:
            log.warning("memory of %s cannot be opened to %s: %s", owner.name, self.name, error)
            return f"memory of {owner.name} cannot be opened to {self.name}: {error}"
        return ""

    async def admit_nic(self, mapping: Mapping) -> None:
        if "nic" not in mapping.admissions:
            mapping.admissions["nic"] = asyncio.create_task(self._admit_nic(mapping))
        await mapping.admissions["nic"]

    async def _admit_nic(self, mapping: Mapping) -> str:
        driver, address = self._driver, mapping.address
        try:
            await self._blocking(driver.admit_nic, address)
            if not mapping.dma_buf:  # This works for all but what was opened by IPC handle.
                made = DmaBuf(*await self._blocking(driver.export_dma_buf, address, mapping.size))
                mapping.undo.callback(os.close, made.descriptor)
                mapping.dma_buf = made
        except DriverError as error:
            mapping.dma_buf = mapping.dma_buf or f"its owner sent none, and {error}"
        return ""

    def flush_remote_writes(self) -> None:
        if self._info.remote_writes == "flushed":
            try:
                self._context.use()
                self._driver.flush_remote_writes()
            except DriverError as error:
                self._context.note(error)
                raise

    def start_copy(
        self, transfer: Transfer, destination: int, source: int, size: int, done: Done
    ) -> bool:
        if size > _SMALL:
            return self.start_window(transfer, Cut(source, size), Cut(destination, size), done)
        express = self._express
        assert express is not None
        try:
            self._context.use()
            self._driver.copy(destination, source, size, express.stream)
        except DriverError as error:
            self._context.note(error)
            done(error)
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
        failure = None
        try:
            self._context.use()
            self._queue_copy(source, destination, False, lane, lane.completions.stream)
        except DriverError as error:
            self._context.note(error)
            failure = error
        lane.completions.when_done(partial(self._free_lane, lane, long, done, failure))
        return True

    def _free_lane(
        self, lane: Lane, long: bool, done: Done, failure: Error | None, error: Error | None
    ) -> None:
        self._lanes.give(lane)
        if long:
            self._long_turns.give(True)
        done(failure or error)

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
                stream = await self._blocking(self._driver.create_stream, False)
                lane.completions = Completions(self._context, stream)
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
        self._driver.pin(address, size)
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
