"""Within one node, to or from a device that is not addressable."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial, reduce

from gpuferry.errors import Unsupported
from gpuferryd.config.settings import MIB
from gpuferryd.core.memory.device import STAGING_WINDOW, Buffer, Device, Gpu, Host, Mapping
from gpuferryd.core.planning.plan import TABLE_PIECES, Plan, ScatterList, Segment, Windows
from gpuferryd.core.transfers.pools import Attempt, Pool, StallTracker
from gpuferryd.core.transfers.transfer import Route, Transfer
from gpuferryd.transports.staging.windows import run_windows

# Through buffers on a GPU, two processes each wait for a turn on it. A segment that is smaller than
# this gets through the host sooner.
_WORTH_GPU_BUFFERS = MIB
_NO_GPU_BUFFERS = "its owner has no slots on a GPU that can be used for it"


class IndirectCopy:
    """The segments of one transfer that one device packs into a buffer and the other unpacks."""

    def __init__(
        self, host: Host, transfer: Transfer, plan: Plan, sender: Device, receiver: Device
    ) -> None:
        """Raises `Unsupported` if the transfer must be direct."""
        self._host, self._transfer, self._plan = host, transfer, plan
        self._sender, self._receiver = sender, receiver
        routes = (it.staged_route("local") for it in (sender, receiver) if not it.addressable)
        self._route = reduce(Route.joined, routes)
        if transfer.direct:
            raise Unsupported(
                f"direct: the bytes would bounce through a buffer: {self._route.reason}"
            )

    async def run(self, segment: Segment) -> None:
        sender, receiver, route = self._sender, self._receiver, self._route
        if segment.end - segment.begin >= _WORTH_GPU_BUFFERS and self._concerns_a_gpu():
            if not (reason := await self._admit_gpu_buffers()):
                return await self._run_on_gpus(segment)
            route = route.joined(Route(route.transport, route.path, reason=reason))
        outboxes, inboxes = sender.staging(True), receiver.staging(False)
        pool = outboxes or inboxes
        assert pool is not None, "a device that is not addressable brings its own staging"
        move = partial(self._through_one_buffer, [pool])
        if outboxes and inboxes:
            move = partial(self._through_two_buffers, self._host, outboxes, inboxes)
        size = min(sender.largest_window, receiver.largest_window, STAGING_WINDOW)
        await run_windows(self._transfer, self._windows(segment), move, size, pool.size)
        self._transfer.took(route)

    def _windows(self, segment: Segment) -> Windows:
        pieces = min(self._sender.most_pieces, self._receiver.most_pieces, TABLE_PIECES)
        return Windows(self._plan, segment, pieces)

    def _concerns_a_gpu(self) -> bool:
        """Whether one side is on a GPU, and neither has to be copied on the host."""
        ends = self._sender, self._receiver
        able = all(isinstance(it, Gpu) or it.packs_on_gpus for it in ends)
        return able and any(isinstance(it, Gpu) or it.on_a_gpu for it in ends)

    async def _admit_gpu_buffers(self) -> str:
        """Open the buffers to the GPU that the daemon will copy with. Returns why not, or ""."""
        sender, receiver = self._sender, self._receiver
        sending, receiving = sender.gpu_staging(), receiver.gpu_staging()
        if sending and receiving:
            gpu, buffers = sending.gpu, receiving
        elif sending and isinstance(receiver, Gpu):
            gpu, buffers = receiver, sending
        elif receiving and isinstance(sender, Gpu):
            gpu, buffers = sender, receiving
        else:
            return _NO_GPU_BUFFERS
        return "" if gpu is buffers.gpu else await gpu.admit(buffers.memory)

    async def _run_on_gpus(self, segment: Segment) -> None:
        """Several windows are in flight, so one process fills a buffer as the other empties one."""
        sending, receiving = self._sender.gpu_staging(), self._receiver.gpu_staging()
        buffers = sending or receiving
        assert buffers is not None
        if sending and receiving:
            move = partial(
                self._through_two_buffers, sending.gpu, sending.outboxes, receiving.inboxes
            )
            size, width = min(sending.buffer_bytes, receiving.buffer_bytes), sending.outboxes.size
        else:
            # These windows wait for no second buffer, so those of either direction are safe to use.
            pools = buffers.outboxes, buffers.inboxes
            move = partial(self._through_one_buffer, pools)
            size, width = buffers.buffer_bytes, sum(pool.size for pool in pools)
            if buffers.gpu not in (self._sender, self._receiver):
                size = min(size, STAGING_WINDOW)  # The other GPU packs it in a buffer of its own.
        await run_windows(self._transfer, self._windows(segment), move, size, width)
        self._transfer.took(buffers.route)

    async def _through_one_buffer(
        self, pools: Sequence[Pool[Buffer]], source: ScatterList, destination: ScatterList
    ) -> None:
        pool = min(pools, key=lambda pool: pool.lent)
        async with pool.lend(self._transfer, source.size) as lent:
            buffer = await lent.mapping()
            await _pack(self._sender, self._transfer, source, buffer, True)
            await _pack(self._receiver, self._transfer, destination, buffer, False)

    async def _through_two_buffers(
        self,
        between: Device,
        outboxes: Pool[Buffer],
        inboxes: Pool[Buffer],
        source: ScatterList,
        destination: ScatterList,
    ) -> None:
        """Each device takes only its own buffers, so the daemon copies from one to the other.

        It does that with `between`, the device that holds the sender's buffers.
        """
        sender, receiver, size = self._sender, self._receiver, source.size

        async def move(attempt: Attempt) -> None:
            async with inboxes.lend(attempt, size) as lent, AsyncExitStack() as sending:
                # The receiver's buffer can be recalled while another process keeps us waiting.
                with attempt.holding([inboxes] if sender.stalls is not receiver.stalls else []):
                    lending = outboxes.lend(attempt, size)
                    outbox = await (await sending.enter_async_context(lending)).mapping()
                    await sender.pack(attempt, source, outbox, outbox.address, True)
                inbox = await lent.mapping()
                packed = ScatterList(outbox.address, size)
                await _pack(between, attempt, packed, inbox, True)
                await sending.aclose()
                await receiver.pack(attempt, destination, inbox, inbox.address, False)

        await (sender.stalls or StallTracker()).attempt(self._transfer, move)


async def _pack(
    device: Device, transfer: Transfer, pieces: ScatterList, buffer: Mapping, outward: bool
) -> None:
    """`Device.pack`, for a buffer on the host or on a GPU."""
    packed = ScatterList(buffer.address, pieces.size)
    if not (isinstance(device, Gpu) and isinstance(buffer.device, Gpu)):
        await device.pack(transfer, pieces, buffer, buffer.address, outward)
    elif device is buffer.device:
        await device.copy(transfer, *((pieces, packed) if outward else (packed, pieces)))
    elif outward:
        await device.send(transfer, pieces, packed.runs())
    else:
        await device.fetch(transfer, packed.runs(), pieces)
