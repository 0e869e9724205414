"""Between a GPU and another device's memory: choose the path, and say why not a faster one."""

from functools import partial
from typing import cast

from gpuferry.errors import Unsupported
from gpuferryd.config.settings import GIB, MIB, Settings
from gpuferryd.core.memory.device import STAGING_WINDOW, Buffer, Device, Gpu
from gpuferryd.core.planning.plan import Plan, ScatterList, Segment, Windows
from gpuferryd.core.transfers.transfer import COPY, KERNEL, Route, Transfer
from gpuferryd.transports.staging.windows import BUFFER_BYTES, Staging, run_windows

_GATHERED = Route("local", "gather")
_SCATTERED = "the host side is in small pieces"
_BUSY = f"{_SCATTERED}, and another process is using the GPU"

# The copy engine needs a call per piece, which pays from about this size.
_LARGE_PIECE, _FEW_PIECES, _MOST_CALLS = MIB // 2, 8, 256
# An application that wakes up shares its GPU with our kernel for at most this much.
_KERNEL_WINDOW = GIB
# A kernel of up to this size is launched with no probe of whether the GPU is busy.
_SHORT_KERNEL = MIB


class CrossDeviceCopy:
    """The segments of one transfer that go from one device to another, with a GPU at either end."""

    def __init__(
        self, settings: Settings, staging: Staging, transfer: Transfer, plan: Plan
    ) -> None:
        self._settings, self._host, self._staging = settings, staging.host, staging
        self._transfer, self._plan = transfer, plan

    async def open(self, source: Device, destination: Device) -> None:
        """Raises `Unsupported` if the transfer must be direct and cannot be."""
        plan, self._outward = self._plan, source is not self._host
        # The GPU whose copy engine does the work, and the memory that it has to reach.
        self._gpu = cast(Gpu, source if self._outward else destination)
        self._far = destination if self._outward else source
        far_side = plan.destination if self._outward else plan.source
        large = far_side.pieces <= max(_FEW_PIECES, far_side.nbytes // _LARGE_PIECE)
        self._scattered = self._far is self._host and not large
        # Single elements cross PCIe slowly, and a cancel has to wait for the kernel's end.
        self._kernel_window = STAGING_WINDOW if far_side.layout.strided else _KERNEL_WINDOW
        self._many_pieces = far_side.pieces > _MOST_CALLS
        #: Why staging is the only way, if it is.
        self._unreachable = ""
        for mapping in far_side.mappings:
            if mapping.device is self._far and not self._unreachable:
                self._unreachable = await self._gpu.admit(mapping)
        if self._scattered and not (self._unreachable or self._gpu.reaches_host):
            self._unreachable = f"{_SCATTERED}, and this GPU's kernels cannot reach it"
        if self._unreachable and self._transfer.direct:
            raise Unsupported(
                f"direct: the bytes would bounce through host memory: {self._unreachable}"
            )

    async def run(self, segment: Segment) -> None:
        transfer = self._transfer
        # With small pieces the path depends on whether the GPU is busy, so it is chosen often.
        step = self._kernel_window if self._scattered else segment.end - segment.begin
        for begin in range(segment.begin, segment.end, step):
            end = min(begin + step, segment.end)
            windows = Windows(self._plan, segment._replace(begin=begin, end=end))
            if reason := self._why_staged():
                move = partial(self._staged, reason)
                await run_windows(transfer, windows, move, BUFFER_BYTES, self._staging.width)
            elif self._scattered:
                await run_windows(transfer, windows, self._by_kernel, step, 1, False)
            else:
                # A window on the host may yet turn out to need staging.
                size = (
                    BUFFER_BYTES
                    if self._far is self._host and self._many_pieces
                    else STAGING_WINDOW
                )
                by_engine = self._by_engine if self._far is self._host else self._to_peer
                await run_windows(transfer, windows, by_engine, size, self._settings.max_streams)

    def _why_staged(self) -> str:
        if self._unreachable or not self._scattered or self._transfer.direct:
            return self._unreachable
        if not self._settings.kernel_across_pcie:
            return f"{_SCATTERED}, and kernel_across_pcie is off"
        # Staging needs a kernel too, and a short one across PCIe delays nobody.
        short = self._plan.source.nbytes <= _SHORT_KERNEL and not self._gpu.contended()
        return "" if short or self._gpu.idle() else _BUSY

    async def _by_kernel(self, source: ScatterList, destination: ScatterList) -> None:
        """A kernel reaches into host memory. It holds the GPU for as long as PCIe takes."""
        await self._gpu.copy_across(self._transfer, source, destination)
        self._transfer.took(KERNEL)

    async def _by_engine(self, source: ScatterList, destination: ScatterList) -> None:
        """Small pieces are packed on the GPU, and the copy engine crosses."""
        transfer, far = self._transfer, destination if self._outward else source
        if far.pieces > _MOST_CALLS:  # The pieces are large on average, but not in this window.
            if not transfer.direct:
                return await self._staged(_SCATTERED, source, destination)
            if self._gpu.reaches_host:
                return await self._by_kernel(source, destination)
        if self._outward:
            packed = await self._gpu.send(transfer, source, destination.runs())
        else:
            packed = await self._gpu.fetch(transfer, source.runs(), destination)
        transfer.took(_GATHERED if packed else COPY)

    async def _to_peer(self, source: ScatterList, destination: ScatterList) -> None:
        """Only the copy engine crosses between GPUs; kernels stay within their own memory."""
        if destination.pieces <= _FEW_PIECES:
            return await self._by_engine(source, destination)
        transfer, far = self._transfer, cast(Gpu, self._far)
        async with far.inboxes.lend(transfer, source.size) as inbox:
            packed = await self._admitted(inbox, source.size)
            await self._gpu.send(transfer, source, packed.runs())
            await far.copy(transfer, packed, destination)
        transfer.took(_GATHERED)

    async def _staged(self, reason: str, source: ScatterList, destination: ScatterList) -> None:
        """Through pinned memory of the daemon's own."""
        transfer = self._transfer
        pool = self._staging.sending if self._outward else self._staging.receiving
        async with pool.lend(transfer, source.size) as buffer:
            packed = await self._admitted(buffer, source.size)
            if not self._outward:
                await self._host.copy(transfer, source, packed)
                await self._gpu.fetch(transfer, packed.runs(), destination)
            else:
                await self._gpu.send(transfer, source, packed.runs())
                if self._far is self._host:
                    await self._host.copy(transfer, packed, destination)
                else:
                    await cast(Gpu, self._far).fetch(transfer, packed.runs(), destination)
        cause = (
            "out_of_reach"
            if self._unreachable
            else "gpu_busy"
            if reason == _BUSY
            else "small_pieces"
        )
        transfer.took(Route("local", "staging", True, reason, frozenset({cause})))

    async def _admitted(self, buffer: Buffer, size: int) -> ScatterList:
        mapping = await buffer.mapping()
        await self._gpu.admit_buffer(mapping)
        return ScatterList(mapping.address, size)
