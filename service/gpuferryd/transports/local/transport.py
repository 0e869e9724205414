"""Choose how each segment of a plan moves within this node."""

import asyncio
import ctypes
from functools import partial
from typing import Any, cast

from gpuferryd.config.settings import GIB, MIB, Settings
from gpuferryd.core.memory.device import STAGING_WINDOW, Device, Gpu
from gpuferryd.core.planning.plan import Piece, Plan, ScatterList, Windows
from gpuferryd.core.transfers.transfer import Route, Transfer
from gpuferryd.core.transfers.transport import Transport
from gpuferryd.transports.local.cross_device import COPY, KERNEL, CrossDeviceCopy
from gpuferryd.transports.local.indirect import IndirectCopy
from gpuferryd.transports.staging.small import SMALL_COPY_BYTES
from gpuferryd.transports.staging.windows import Staging, run_windows

# Each launch on a busy GPU waits for a time slice, so windows there are as large as a prompt
# cancel allows: about a millisecond.
_GPU_WINDOW = GIB
_HOST_WINDOW, _HOST_INLINE = 16 * MIB, MIB // 4
_MEMCPY = Route("local", "memcpy")
_WAITS = "another process is using the GPU, so a copy within it would wait for a time slice"
_BOUNCE = Route("local", "staging", True, _WAITS, frozenset({"gpu_busy"}))


class LocalTransport(Transport[Plan]):
    """Moves bytes between devices of this node. It keeps nothing between transfers."""

    def __init__(self, settings: Settings, staging: Staging) -> None:
        self._settings, self._staging, self._host = settings, staging, staging.host

    def start(self, transfer: Transfer, plan: Plan) -> bool:
        source, destination = plan.source, plan.destination
        if type(source) is not Piece or type(destination) is not Piece:
            return self._start_within_a_gpu(transfer, plan)
        size, reads, writes = source.size, source.mapping.device, destination.mapping.device
        if not (reads.addressable and writes.addressable):
            return False
        if reads is writes is self._host:
            if size > _HOST_INLINE:
                return False
            ctypes.memmove(destination.address, source.address, size)
            transfer.route = _MEMCPY
            transfer.end(None)
            return True
        upload = reads is self._host
        gpu: Any = writes if upload else reads  # A cast would be a call, on the hottest path.
        if reads is writes:
            if size > _GPU_WINDOW:
                return False
            if size <= SMALL_COPY_BYTES and not transfer.direct and gpu.contended():
                transfer.route = _BOUNCE
                if self._staging.small.bounce(transfer, gpu, source, destination, transfer.end):
                    return True
        elif size > STAGING_WINDOW or not gpu.admitted((source if upload else destination).mapping):
            return False
        transfer.route = COPY
        if gpu.start_copy(transfer, source, destination, transfer.end, upload):
            return True
        transfer.route = None
        return False

    @staticmethod
    def _start_within_a_gpu(transfer: Transfer, plan: Plan) -> bool:
        """Any number of pieces, if one launch moves them all."""
        if len(plan.segments) != 1:
            return False
        _, size, gpu, other = plan.segments[0]
        if gpu is not other or not isinstance(gpu, Gpu) or size > _GPU_WINDOW:
            return False
        source, destination = Windows(plan, plan.segments[0]).take(size, expanded=False)
        transfer.route = COPY if source.pieces == 1 == destination.pieces else KERNEL
        if source.size == size and gpu.start_copy(transfer, source, destination, transfer.end):
            return True
        transfer.route = None
        return False

    async def prepare(self, transfer: Transfer, plan: Plan) -> None:
        await transfer.wait_for_preconditions()

    async def run(self, transfer: Transfer, plan: Plan) -> None:
        plan.destination.check_writable()
        # Every path is chosen first, so that `direct=True` is refused before a byte moves.
        copies: dict[tuple[Device, Device], CrossDeviceCopy | IndirectCopy] = {}
        for _, _, source, destination in plan.segments:
            if (ends := (source, destination)) in copies:
                continue
            if not (source.addressable and destination.addressable):
                copies[ends] = IndirectCopy(self._host, transfer, plan, *ends)
            elif source is not destination:
                across = CrossDeviceCopy(self._settings, self._staging, transfer, plan)
                await across.open(*ends)
                copies[ends] = across
        for number, segment in enumerate(plan.segments):
            if copy := copies.get((segment.source, segment.destination)):
                await copy.run(segment)
            elif segment.source is self._host:
                await self._on_host(transfer, Windows(plan, segment))
            else:
                await self._on_gpu(transfer, Windows(plan, segment), cast(Gpu, segment.source))
            if number % 64 == 63:
                await asyncio.sleep(0)  # Small host segments never give the loop a turn.

    async def _on_host(self, transfer: Transfer, windows: Windows) -> None:
        host = self._host
        # A window for each thread, rounded down to a power of two.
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
