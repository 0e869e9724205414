"""Transfers within one machine."""

import asyncio
import ctypes
from functools import partial
from typing import Any, cast

from gpuferryd.config.settings import GIB, MIB, Settings
from gpuferryd.core.memory.device import STAGING_WINDOW, Done, Gpu, Mapping, Place, check_writable
from gpuferryd.core.planning.layout import ScatterList
from gpuferryd.core.planning.plan import Plan, Windows
from gpuferryd.core.transfers.transfer import Route, Transfer
from gpuferryd.devices.owner import Served
from gpuferryd.transports.local.cross_device import COPY, KERNEL, CrossDeviceCopy
from gpuferryd.transports.local.indirect import Relay
from gpuferryd.transports.staging.buffers import Staging
from gpuferryd.transports.staging.small import SMALL
from gpuferryd.transports.staging.windows import run_windows

# Each launch on a busy GPU waits for a time slice, so windows there are as large as a prompt
# cancel allows: about a millisecond.
_GPU_WINDOW = GIB
_HOST_WINDOW, _HOST_INLINE = 16 * MIB, MIB // 4
_MEMCPY = Route("local", "memcpy")
_WAITS = "another process is using the GPU, so a copy within it would wait for a time slice"
_BOUNCE = Route("local", "staging", True, _WAITS, frozenset({"gpu_busy"}))


class LocalTransport:
    name = "local"

    def __init__(self, settings: Settings, staging: Staging) -> None:
        self._settings, self._staging, self._host = settings, staging, staging.host

    def start_piece(
        self,
        transfer: Transfer,
        source: Mapping,
        read_at: int,
        destination: Mapping,
        write_at: int,
        done: Done,
    ) -> bool:
        if source.served or destination.served:
            return False
        gpu: Any  # A cast would be a call, on the hottest path.
        size, gpu, other = transfer.nbytes, source.device, destination
        if upload := source.device is self._host:
            gpu, other = destination.device, source
        if gpu is self._host:
            if size > _HOST_INLINE:
                return False
            ctypes.memmove(write_at, read_at, size)
            transfer.route = _MEMCPY
            done(None)
            return True
        if source.device is destination.device:
            if size > _GPU_WINDOW:
                return False
            if size <= SMALL and not transfer.direct and gpu.contended():
                transfer.route = _BOUNCE
                if self._staging.small.bounce(transfer, gpu, write_at, read_at, done):
                    return True
        elif size > STAGING_WINDOW or not gpu.admitted(other):
            return False
        transfer.route = COPY
        if gpu.start_copy(transfer, write_at, read_at, size, done, upload):
            return True
        transfer.route = None
        return False

    def start_plan(self, transfer: Transfer, plan: Plan, done: Done) -> bool:
        _, size, device, other = plan.segments[0]
        if (
            device is not other
            or device is self._host
            or size > _GPU_WINDOW
            or len(plan.segments) > 1
        ):
            return False
        if isinstance(device, Served):
            return False
        source, destination = Windows(plan, plan.segments[0]).take(size, expanded=False)
        transfer.route = COPY if source.pieces == 1 == destination.pieces else KERNEL
        if source.size == size and cast(Gpu, device).start_window(
            transfer, source, destination, done
        ):
            return True
        transfer.route = None
        return False

    async def run(self, transfer: Transfer, plan: Plan) -> None:
        # Crossings are settled first, so that `direct=True` refuses before a byte moves.
        check_writable(plan.destination_mappings)
        crossings: dict[tuple[Place, Place], CrossDeviceCopy | Relay] = {}
        for _, _, source, destination in plan.segments:
            if (source, destination) in crossings:
                continue
            if isinstance(source, Served) or isinstance(destination, Served):
                crossings[source, destination] = Relay(self._staging, transfer, plan)
            elif source is not destination:
                crossing = CrossDeviceCopy(self._settings, self._staging, transfer, plan)
                await crossing.open(source, destination)
                crossings[source, destination] = crossing
        for number, segment in enumerate(plan.segments):
            if (segment.source, segment.destination) in crossings:
                await crossings[segment.source, segment.destination].run(segment)
            elif segment.source is self._host:
                await self._on_host(transfer, Windows(plan, segment))
            else:
                await self._on_gpu(transfer, Windows(plan, segment), cast(Gpu, segment.source))
            if number % 64 == 63:
                await asyncio.sleep(0)  # Small host legs never yield by themselves.

    async def _on_host(self, transfer: Transfer, windows: Windows) -> None:
        host = self._host
        share = windows.left // host.threads
        size = min(_HOST_WINDOW, max(MIB, 1 << share.bit_length() >> 1))
        transfer.took(_MEMCPY)
        await run_windows(transfer, windows, partial(host.copy, transfer), size, 2 * host.threads)

    @staticmethod
    async def _on_gpu(transfer: Transfer, windows: Windows, gpu: Gpu) -> None:
        async def move(source: ScatterList, destination: ScatterList) -> None:
            await gpu.copy(transfer, source, destination)
            transfer.took(COPY if source.pieces == 1 == destination.pieces else KERNEL)

        await run_windows(transfer, windows, move, _GPU_WINDOW, 3, expanded=False)
