"""Within one node, to or from memory that its owner serves."""

from contextlib import AsyncExitStack
from functools import partial
from typing import cast

from gpuferry._shared.serving_area import SLOT_BYTES, SLOTS
from gpuferry.errors import Unsupported
from gpuferryd.core.planning.layout import ScatterList
from gpuferryd.core.planning.plan import Plan, Segment, Windows
from gpuferryd.core.transfers.stalls import Attempt
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.devices.owner import ORDER_PIECES, Served, served_route
from gpuferryd.transports.staging.buffers import Staging
from gpuferryd.transports.staging.windows import run_windows

_ROUTE = served_route("local")


class Relay:
    def __init__(self, staging: Staging, transfer: Transfer, plan: Plan) -> None:
        if transfer.direct:
            raise Unsupported(
                f"direct: the bytes would bounce through host memory: {_ROUTE.reason}"
            )
        self._staging, self._transfer, self._plan = staging, transfer, plan

    async def run(self, segment: Segment) -> None:
        windows, move = Windows(self._plan, segment, ORDER_PIECES), partial(self._move, segment)
        await run_windows(self._transfer, windows, move, SLOT_BYTES, SLOTS // 2)
        self._transfer.took(_ROUTE)

    async def _move(self, segment: Segment, source: ScatterList, destination: ScatterList) -> None:
        sender, receiver = segment.source, segment.destination
        if isinstance(sender, Served) and isinstance(receiver, Served):
            between = partial(self._between_owners, sender, source, receiver, destination)
            return await sender.owner.party.attempt(self._transfer, between)
        served = sender if isinstance(sender, Served) else cast(Served, receiver)
        transfer, pack = self._transfer, self._staging.pack_cut
        async with served.owner.slots(served is sender).lend(transfer, source.size) as lent:
            slot = await lent.mapping()
            await pack(transfer, sender, source, slot, slot.address, True)
            await pack(transfer, receiver, destination, slot, slot.address, False)
        return None

    async def _between_owners(
        self,
        sender: Served,
        source: ScatterList,
        receiver: Served,
        destination: ScatterList,
        attempt: Attempt,
    ) -> None:
        """An owner can read its own slots, so each has one, and the daemon copies between them."""
        size, inboxes = source.size, receiver.owner.slots(False)
        async with inboxes.lend(attempt, size) as lent, AsyncExitStack() as sending:
            with attempt.holding([inboxes] if sender.owner is not receiver.owner else []):
                lending = sender.owner.slots(True).lend(attempt, size)
                outbox = await (await sending.enter_async_context(lending)).mapping()
                await sender.pack(attempt, source, outbox, True)
            inbox = await lent.mapping()
            ends = ScatterList(outbox.address, size), ScatterList(inbox.address, size)
            await self._staging.host.copy(attempt, *ends)
            await sending.aclose()
            await receiver.pack(attempt, destination, inbox, False)
