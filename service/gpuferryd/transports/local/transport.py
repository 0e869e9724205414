"""Choose how each segment of a plan moves within this node."""

import asyncio
from functools import partial
from typing import Any, cast

from gpuferry._shared.pieces import MEMORY
from gpuferryd.config.settings import MIB, Settings
from gpuferryd.core.clients.client import Client
from gpuferryd.core.memory.device import (
    GPU_WINDOW,
    INLINE_BYTES,
    INLINE_PIECES,
    SMALL_COPY_BYTES,
    STAGING_WINDOW,
    Device,
    Gpu,
    Replay,
)
from gpuferryd.core.planning.indexed import IndexedSide
from gpuferryd.core.planning.plan import (
    Piece,
    Plan,
    ScatterList,
    Segment,
    TransferSide,
    Windows,
    paired,
)
from gpuferryd.core.planning.whole_views import GridSide
from gpuferryd.core.transfers.transfer import COPY, KERNEL, MEMCPY, Route, Transfer
from gpuferryd.core.transfers.transport import Transport
from gpuferryd.transports.local.cross_device import CrossDeviceCopy
from gpuferryd.transports.local.indirect import IndirectCopy
from gpuferryd.transports.staging.windows import Staging, run_windows

_HOST_WINDOW = 16 * MIB
_WAITS = "another process is using the GPU, so a copy within it would wait for a time slice"
_BOUNCE = Route("local", "staging", True, _WAITS, frozenset({"gpu_busy"}))


class LocalTransport(Transport[Plan]):
    """Moves bytes between devices of this node. It keeps nothing between transfers."""

    def __init__(self, settings: Settings, staging: Staging) -> None:
        self._settings, self._staging, self._host = settings, staging, staging.host

    def start(self, transfer: Transfer, plan: Plan) -> bool:
        source, destination = plan.source, plan.destination
        if type(source) is Piece and type(destination) is Piece:
            started = self._start_piece(transfer, source, destination)
        elif source.device is destination.device is self._host:
            started = self._copy_on_host_now(transfer, source, destination)
        elif resident := plan.resident:
            started = resident.start(transfer)
        elif type(source) is IndexedSide and type(destination) is IndexedSide:
            started = self._start_indexed(transfer, source, destination)
            started = started or self._start_within_a_gpu(transfer, plan)
        elif type(source) is GridSide and type(destination) is GridSide:
            transfer.route, boxes = KERNEL, (source.box, destination.box)
            started = source.device.start_copy(transfer, *boxes, transfer.end, whole=True)
        else:
            started = self._start_within_a_gpu(transfer, plan)
        if not started:
            transfer.route = None
        return started

    @staticmethod
    def _copy_on_host_now(
        transfer: Transfer, source: TransferSide, destination: TransferSide
    ) -> bool:
        if source.nbytes > INLINE_BYTES or source.pieces + destination.pieces > INLINE_PIECES:
            return False
        for write, read, size in paired(source.runs(), destination.runs()):
            MEMORY[write : write + size] = MEMORY[read : read + size]
        transfer.route = MEMCPY
        transfer.end(None)
        return True

    def _start_piece(self, transfer: Transfer, source: Piece, destination: Piece) -> bool:
        size, reads, writes = source.size, source.device, destination.device
        if reads is writes:
            started = reads.start_piece(transfer, destination.address, source.address, size)
            return started or self._start_round_a_busy_gpu(transfer, source, destination)
        if size > STAGING_WINDOW or not (reads.addressable and writes.addressable):
            return False
        upload = reads is self._host
        gpu, other = (writes, source) if upload else (reads, destination)
        if not (isinstance(gpu, Gpu) and gpu.admitted(other.mapping)):
            return False
        transfer.route = COPY
        return gpu.start_copy(transfer, source, destination, transfer.end, upload, whole=True)

    def _start_round_a_busy_gpu(self, transfer: Transfer, source: Piece, target: Piece) -> bool:
        gpu = source.device
        if source.size > SMALL_COPY_BYTES or transfer.direct or not isinstance(gpu, Gpu):
            return False
        transfer.route = _BOUNCE
        return self._staging.small.bounce(transfer, gpu, source, target, transfer.end)

    def _start_indexed(
        self, transfer: Transfer, source: IndexedSide, destination: IndexedSide
    ) -> bool:
        """Within a GPU, or between one and host memory that it has pinned."""
        near, far = (destination, source) if source.device is self._host else (source, destination)
        gpu: Any = near.device
        pinned = far.device is self._host and all(map(gpu.admitted, far.mappings))
        if not (pinned or far.device is gpu):
            return False
        started: bool = gpu.start_indexed(transfer, source, destination)
        return started

    @staticmethod
    def _start_within_a_gpu(transfer: Transfer, plan: Plan) -> bool:
        """Any number of pieces, if one launch moves them all."""
        if not (found := _one_launch(plan)):
            return False
        gpu, source, destination = found
        transfer.route = COPY if source.pieces == 1 == destination.pieces else KERNEL
        return gpu.start_copy(transfer, source, destination, transfer.end, whole=True)

    async def keep(self, plan: Plan) -> Plan:
        # A new plan, since the planner may give the same one to others.
        kept = Plan(plan.source.simplified(), plan.destination.simplified())
        if plan.source.nbytes and (found := _one_launch(plan)):
            kept.resident = await found[0].make_resident(*found[1:])
        return kept

    async def record(self, client: Client, plan: Plan, flag: int, value: int) -> Replay | None:
        return await plan.resident.record(flag, value) if plan.resident else None

    def drop(self, plan: Plan) -> None:
        if plan.resident:
            plan.resident.close()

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
        transfer.took(MEMCPY)
        await run_windows(transfer, windows, partial(host.copy, transfer), size, 2 * host.threads)

    @staticmethod
    async def _on_gpu(transfer: Transfer, windows: Windows, gpu: Gpu) -> None:
        async def move(source: ScatterList, destination: ScatterList) -> None:
            await gpu.copy(transfer, source, destination)
            transfer.took(COPY if source.pieces == 1 == destination.pieces else KERNEL)

        await run_windows(transfer, windows, move, GPU_WINDOW, 3, expanded=False)


def _one_launch(plan: Plan) -> tuple[Gpu, ScatterList, ScatterList] | None:
    """The GPU that holds both sides, and the sides as one window, if they fit one."""
    gpu, size = plan.source.device, plan.source.nbytes
    if gpu is not plan.destination.device or not isinstance(gpu, Gpu) or size > GPU_WINDOW:
        return None
    source, destination = Windows(plan, Segment(0, size, gpu, gpu)).take(size, expanded=False)
    return (gpu, source, destination) if source.size == size else None
