"""Within one node, to or from memory that its owner serves."""

from contextlib import AsyncExitStack
from functools import partial

from gpuferry.errors import Unsupported
from gpuferry.window import SLOT_BYTES, SLOTS
from gpuferryd.core.device import Mapping, Place
from gpuferryd.core.layout import Cut
from gpuferryd.core.owner import ORDER_PIECES, Served, served_route
from gpuferryd.core.plan import Leg, Plan, Windows
from gpuferryd.core.transfer import Transfer
from gpuferryd.transports.staging import Staging
from gpuferryd.transports.windows import run_windows

_ROUTE = served_route("local")


class Relay:
    def __init__(self, staging: Staging, transfer: Transfer, plan: Plan) -> None:
        if transfer.direct:
            raise Unsupported(
                f"direct: the bytes would bounce through host memory: {_ROUTE.reason}"
            )
        self._staging, self._transfer, self._plan = staging, transfer, plan

    async def run(self, leg: Leg) -> None:
        windows, move = Windows(self._plan, leg, ORDER_PIECES), partial(self._move, leg)
        # One slot is left, in case the other side is an owner that stalls.
        await run_windows(self._transfer, windows, move, SLOT_BYTES, SLOTS // 2 - 1)
        self._transfer.took(_ROUTE)

    async def _move(self, leg: Leg, source: Cut, destination: Cut) -> None:
        transfer, pack, size = self._transfer, self._staging.pack_cut, source.size
        async with AsyncExitStack() as receiving:
            inbox = await self._slot(leg.destination, False, size, receiving)
            async with AsyncExitStack() as sending:
                outbox = await self._slot(leg.source, True, size, sending)
                first, last = outbox or inbox, inbox or outbox
                assert first is not None
                assert last is not None
                await pack(transfer, leg.source, source, first, first.address, True)
                if first is not last:
                    ends = Cut(first.address, size), Cut(last.address, size)
                    await self._staging.host.copy(transfer, *ends)
                    await sending.aclose()
                await pack(transfer, leg.destination, destination, last, last.address, False)

    async def _slot(
        self, place: Place, outward: bool, size: int, held: AsyncExitStack
    ) -> Mapping | None:
        if not isinstance(place, Served):
            return None
        lent = place.owner.slots(outward).lend(self._transfer, size)
        return await (await held.enter_async_context(lent)).mapping()
