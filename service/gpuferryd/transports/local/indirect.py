"""Within one node, to or from a device that is not addressable."""

from contextlib import AsyncExitStack
from functools import partial

from gpuferry.errors import Unsupported
from gpuferryd.core.memory.device import STAGING_WINDOW, Buffer, Device, Host
from gpuferryd.core.planning.plan import TABLE_PIECES, Plan, ScatterList, Segment, Windows
from gpuferryd.core.transfers.pools import Attempt, Pool, StallTracker
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.transports.staging.windows import run_windows


class IndirectCopy:
    """The segments of one transfer that one device packs into a buffer and the other unpacks."""

    def __init__(
        self, host: Host, transfer: Transfer, plan: Plan, sender: Device, receiver: Device
    ) -> None:
        """Raises `Unsupported` if the transfer must be direct."""
        self._host, self._transfer, self._plan = host, transfer, plan
        self._sender, self._receiver = sender, receiver
        self._route = (receiver if sender.addressable else sender).staged_route("local")
        if transfer.direct:
            raise Unsupported(
                f"direct: the bytes would bounce through host memory: {self._route.reason}"
            )

    async def run(self, segment: Segment) -> None:
        sender, receiver = self._sender, self._receiver
        outboxes, inboxes = sender.staging(True), receiver.staging(False)
        pool = outboxes or inboxes
        assert pool is not None, "a device that is not addressable brings its own staging"
        move = partial(self._through_one_buffer, pool)
        if outboxes and inboxes:
            move = partial(self._through_two_buffers, outboxes, inboxes)
        pieces = min(sender.most_pieces, receiver.most_pieces, TABLE_PIECES)
        windows = Windows(self._plan, segment, pieces)
        size = min(sender.largest_window, receiver.largest_window, STAGING_WINDOW)
        await run_windows(self._transfer, windows, move, size, pool.size)
        self._transfer.took(self._route)

    async def _through_one_buffer(
        self, pool: Pool[Buffer], source: ScatterList, destination: ScatterList
    ) -> None:
        async with pool.lend(self._transfer, source.size) as lent:
            buffer = await lent.mapping()
            await self._sender.pack(self._transfer, source, buffer, buffer.address, True)
            await self._receiver.pack(self._transfer, destination, buffer, buffer.address, False)

    async def _through_two_buffers(
        self,
        outboxes: Pool[Buffer],
        inboxes: Pool[Buffer],
        source: ScatterList,
        destination: ScatterList,
    ) -> None:
        """Each device takes only its own buffers, so the daemon copies from one to the other."""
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
                await self._host.pack(attempt, packed, inbox, inbox.address, True)
                await sending.aclose()
                await receiver.pack(attempt, destination, inbox, inbox.address, False)

        await (sender.stalls or StallTracker()).attempt(self._transfer, move)
