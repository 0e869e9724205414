"""Transfers within one machine: choose each leg's path, and say why it is not a faster one."""

import asyncio
import ctypes
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeAlias, cast

from gpuferry.errors import DeviceError, Unsupported
from gpuferryd.core.device import STAGING_WINDOW, Buffer, Device, Done, Gpu, Host, Mapping
from gpuferryd.core.layout import Cut, Layout, Run
from gpuferryd.core.plan import Leg, Plan, Windows
from gpuferryd.core.scheduling import Pool
from gpuferryd.core.transfer import Route, Transfer
from gpuferryd.settings import Settings
from gpuferryd.transports.windows import run_windows

MIB = 1 << 20
# Each launch on a busy GPU waits for a time slice, so windows there are as large as a prompt
# cancel allows: about a millisecond.
_GPU_WINDOW = 1024 * MIB
_KERNEL_PCIE_WINDOW = 64 * MIB
_HOST_WINDOW, _HOST_INLINE = 16 * MIB, MIB // 4
# The copy engine needs a call per piece, which pays from about here.
_LARGE_PIECE, _FEW_PIECES = MIB // 2, 8

_MEMCPY = Route("local", "memcpy")
_COPY = Route("local", "copy")
_KERNEL = Route("local", "kernel")
_GATHERED = Route("local", "gather")
_SCATTERED = "the host side is in small pieces"

_Step: TypeAlias = Callable[[Transfer, Windows], Awaitable[None]]


class LocalTransport:
    name = "local"

    def __init__(self, settings: Settings, host: Host) -> None:
        self._host, self._kernel_across = host, settings.kernel_across_pcie
        self._lanes = settings.max_streams - 1
        self._buffers = settings.staging_bytes // STAGING_WINDOW
        self._staging = Pool(Buffer(host, STAGING_WINDOW) for _ in range(self._buffers))

    def start_piece(
        self,
        transfer: Transfer,
        source: Mapping,
        read_at: int,
        destination: Mapping,
        write_at: int,
        done: Done,
    ) -> bool:
        size, gpu, other = transfer.nbytes, source.device, destination
        if gpu is self._host:
            gpu, other = destination.device, source
        if gpu is self._host:
            if size > _HOST_INLINE:
                return False
            ctypes.memmove(write_at, read_at, size)
            transfer.route = _MEMCPY
            done(None)
            return True
        gpu = cast(Gpu, gpu)
        if other.device is gpu:
            if size > _GPU_WINDOW:
                return False
        elif size > STAGING_WINDOW or not gpu.admitted(other):
            return False
        transfer.route = _COPY
        if gpu.start_copy(write_at, read_at, size, done):
            return True
        transfer.route = None
        return False

    async def run(self, transfer: Transfer, plan: Plan) -> None:
        # Every path is settled first, so that `direct=True` refuses before a byte moves.
        paths: dict[tuple[Device, Device], tuple[_Step, int, int]] = {}
        for leg in plan.legs:
            if (leg.source, leg.destination) not in paths:
                paths[leg.source, leg.destination] = await self._choose(transfer, plan, leg)
        for number, leg in enumerate(plan.legs):
            step, window, most = paths[leg.source, leg.destination]
            windows = Windows(plan, leg)
            width = min(most, -(-(leg.end - leg.begin) // window))
            await run_windows(transfer, windows, partial(step, transfer, windows), width)
            if number % 64 == 63:
                await asyncio.sleep(0)  # Small host legs never yield by themselves.

    async def _choose(self, transfer: Transfer, plan: Plan, leg: Leg) -> tuple[_Step, int, int]:
        """A function that moves one window, the usual size of one, and how many run at once."""
        host, source, destination = self._host, leg.source, leg.destination
        if source is destination is host:
            share = (leg.end - leg.begin) // host.threads
            window = min(_HOST_WINDOW, max(MIB, 1 << share.bit_length() >> 1))
            return partial(self._on_host, window), window, 2 * host.threads
        if source is destination:
            return partial(self._on_gpu, source), _GPU_WINDOW, 2
        # The GPU whose copy engine does the work, and the memory that it has to reach.
        outward = source is not host
        gpu, far = cast(Gpu, source if outward else destination), destination if outward else source
        mappings = plan.destination_mappings if outward else plan.source_mappings
        layout = plan.destination if outward else plan.source
        closed = ""
        for mapping in mappings:
            if mapping.device is far and not closed:
                closed = await gpu.admit(mapping)
        crossing = _Crossing(self._host, self._staging, gpu, far, outward)
        step: _Step
        if closed:
            step = partial(crossing.staged, closed)
        elif far is not host:
            step = crossing.peer
        elif transfer.direct and gpu.reaches_host:
            step = crossing.by_engine if _coarse(layout) else crossing.by_kernel
        elif _coarse(layout):
            step = crossing.by_engine
        elif not gpu.reaches_host:
            closed = f"{_SCATTERED}, and this GPU's kernels cannot reach it"
            step = partial(crossing.staged, closed)
        elif self._kernel_across:
            step = crossing.by_kernel_if_idle
        else:
            step = partial(crossing.staged, f"{_SCATTERED}, and kernel_across_pcie is off")
        if closed and transfer.direct:
            raise Unsupported(f"direct: the bytes would bounce through host memory: {closed}")
        return step, STAGING_WINDOW, self._buffers

    async def _on_host(self, window: int, transfer: Transfer, windows: Windows) -> None:
        await self._host.copy(transfer, *windows.take(window))
        transfer.took(_MEMCPY)

    @staticmethod
    async def _on_gpu(gpu: Device, transfer: Transfer, windows: Windows) -> None:
        source, destination = windows.take(_GPU_WINDOW, expanded=False)
        await gpu.copy(transfer, source, destination)
        transfer.took(_COPY if source.pieces == 1 == destination.pieces else _KERNEL)


def _coarse(layout: Layout) -> bool:
    return layout.pieces <= max(_FEW_PIECES, layout.nbytes // _LARGE_PIECE)


class _Crossing:
    """The ways for a window to go between a GPU and the memory of another device."""

    def __init__(
        self, host: Host, staging: Pool[Buffer], gpu: Gpu, far: Device, outward: bool
    ) -> None:
        self._host, self._staging = host, staging
        self._gpu, self._far, self._outward = gpu, far, outward
        self._kernels = asyncio.Semaphore(2)

    async def by_engine(self, transfer: Transfer, windows: Windows) -> None:
        """Small pieces are packed on the GPU, and the copy engine crosses."""
        await self._engine(transfer, *windows.take(STAGING_WINDOW))

    async def _engine(self, transfer: Transfer, source: Cut, destination: Cut) -> None:
        far = destination if self._outward else source
        if far.pieces > 256 and self._far is self._host:  # A fine stretch of a coarse layout.
            if not transfer.direct:
                return await self._staged(_SCATTERED, transfer, source, destination)
            if self._gpu.reaches_host:
                return await self._kernel(transfer, source, destination)
        if self._outward:
            packed = await self._gpu.send(transfer, source, destination.runs())
        else:
            packed = await self._gpu.fetch(transfer, source.runs(), destination)
        transfer.took(_GATHERED if packed else _COPY)

    async def by_kernel(self, transfer: Transfer, windows: Windows) -> None:
        """A kernel reaches into host memory. It holds the GPU for as long as PCIe takes."""
        async with self._kernels:
            if windows:
                await self._kernel(transfer, *windows.take(_KERNEL_PCIE_WINDOW, expanded=False))

    async def _kernel(self, transfer: Transfer, source: Cut, destination: Cut) -> None:
        await self._gpu.copy_across(transfer, source, destination)
        transfer.took(_KERNEL)

    async def by_kernel_if_idle(self, transfer: Transfer, windows: Windows) -> None:
        async with self._kernels:
            if windows and await self._gpu.idle() and windows:
                return await self._kernel(transfer, *windows.take(_KERNEL_PCIE_WINDOW, False))
        if windows:
            await self.staged(
                f"{_SCATTERED}, and another process is using the GPU", transfer, windows
            )

    async def peer(self, transfer: Transfer, windows: Windows) -> None:
        """Only the copy engine crosses between GPUs; kernels stay within their own memory."""
        source, destination = windows.take(STAGING_WINDOW)
        if destination.pieces <= _FEW_PIECES:
            return await self._engine(transfer, source, destination)
        far = cast(Gpu, self._far)
        async with far.inboxes.lend(transfer, source.size) as inbox:
            packed = await self._admitted(inbox, source.size)
            await self._gpu.send(transfer, source, packed.runs())
            await far.copy(transfer, packed, destination)
        transfer.took(_GATHERED)

    async def staged(self, reason: str, transfer: Transfer, windows: Windows) -> None:
        """Through pinned memory of the daemon's own."""
        await self._staged(reason, transfer, *windows.take(STAGING_WINDOW))

    async def _staged(self, reason: str, transfer: Transfer, source: Cut, destination: Cut) -> None:
        async with self._staging.lend(transfer, source.size) as buffer:
            packed = await self._admitted(buffer, source.size)
            runs = [Run(packed.address, packed.size)]
            if not self._outward:
                await self._host.copy(transfer, source, packed)
                await self._gpu.fetch(transfer, runs, destination)
            else:
                await self._gpu.send(transfer, source, runs)
                if self._far is self._host:
                    await self._host.copy(transfer, packed, destination)
                else:
                    await cast(Gpu, self._far).fetch(transfer, runs, destination)
        transfer.took(Route("local", "staging", staged=True, reason=reason))

    async def _admitted(self, buffer: Buffer, size: int) -> Cut:
        mapping = await buffer.mapping()
        if closed := await self._gpu.admit(mapping):
            mapping.admissions.clear()  # The buffer outlives this transfer, so let others retry.
            raise DeviceError(f"staging: {closed}")
        return Cut(mapping.address, size)
