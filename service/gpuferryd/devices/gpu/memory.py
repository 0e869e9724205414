"""One GPU's memory: map and allocate it, and open it to other GPUs and to NICs."""

import asyncio
import logging
import os
from abc import abstractmethod
from collections.abc import Callable, Hashable
from functools import partial
from typing import TypeVar

from gpuferry._shared.array_spec import MAX_BYTES
from gpuferry._shared.gpu.driver import DriverError, GpuInfo, on_gpu
from gpuferry.errors import DeviceError, InvalidRequest, LimitExceeded
from gpuferryd.core.memory.device import DmaBuf, Gpu, Handle, Mapping
from gpuferryd.devices.gpu.completion import Context

log = logging.getLogger(__name__)
T = TypeVar("T")


class GpuMemory(Gpu):
    """The part of `GpuDevice` that deals with memory. All that it does ends with the mapping."""

    def __init__(self, context: Context, info: GpuInfo, cache: bool) -> None:
        self._context, self._driver, self._info = context, context.driver, info
        self._cache = cache
        self.name, self.reaches_host = info.uuid, info.reaches_host
        self.pci, self.takes_remote_writes = info.pci, info.remote_writes != "unordered"
        self._pins: dict[int, int] = {}

    @abstractmethod
    async def start(self) -> None:
        """Make the context, which takes a good part of a second and some GPU memory."""

    def pinned_bytes(self) -> int:
        return sum(self._pins.copy().values())  # A thread may be unpinning.

    def _within(self, call: Callable[..., T], *arguments: object) -> T:
        with on_gpu(self._driver, self._info.ordinal):
            return call(*arguments)

    async def _blocking(self, call: Callable[..., T], *arguments: object) -> T:
        """Make a driver call that may block, on a thread."""
        try:
            return await self._context.poller.in_thread(partial(self._within, call, *arguments))
        except DriverError as error:
            self._context.note(error)
            raise

    def cache_key(self, handle: Handle) -> Hashable | None:
        return (self.name, handle.ipc, handle.chunks) if self._cache else None

    async def map(self, handle: Handle) -> Mapping:
        await self.start()
        driver, sizes = self._driver, [size for _, size in handle.chunks]
        try:
            if handle.kind == "cuda_ipc":
                mapping = Mapping(self, *await self._blocking(driver.open_ipc, handle.ipc))
                mapping.undo.callback(self._within, driver.close_ipc, mapping.address)
                return mapping
            if not sizes or not all(sizes) or sum(sizes) >= MAX_BYTES:
                raise InvalidRequest("memory: needs chunks, of sizes that a GPU can have")
            address = await self._blocking(driver.map_chunks, handle.descriptors, sizes)
        except DriverError as error:
            if error.sticky or error.out_of_memory:
                raise
            raise InvalidRequest(f"memory: cannot be mapped on {self.name}: {error}") from None
        mapping = Mapping(self, address, sum(sizes), sizes)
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
        return self if isinstance(mapping.device, GpuMemory) else "pinned"

    def admitted(self, mapping: Mapping) -> bool:
        attempt = mapping.admissions.get(self._admission(mapping))
        return attempt is not None and attempt.done() and not attempt.result()

    async def admit(self, mapping: Mapping) -> str:
        key = self._admission(mapping)
        if key not in mapping.admissions:
            mapping.admissions[key] = asyncio.create_task(self._admit(mapping))
        return await mapping.admissions[key]

    async def admit_buffer(self, buffer: Mapping) -> None:
        if reason := await self.admit(buffer):
            buffer.admissions.clear()  # The buffer outlives this transfer, so let others retry.
            raise DeviceError(f"staging: {reason}")

    async def _admit(self, mapping: Mapping) -> str:
        driver, owner, ordinal = self._driver, mapping.device, self._info.ordinal
        try:
            if not isinstance(owner, GpuMemory):
                await self._blocking(driver.pin, mapping.address, mapping.size)
                self._pins[mapping.address] = mapping.size
                mapping.undo.callback(self._pins.pop, mapping.address)
                mapping.undo.callback(self._within, driver.unpin, mapping.address)
            elif not driver.can_reach(ordinal, owner._info.ordinal):
                return f"{self.name} has no peer access to {owner.name}"
            elif mapping.chunk_sizes:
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
            if not mapping.dma_buf:  # We can export any memory but that from an IPC handle.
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
