"""Find a buffer for a window whose memory its channel cannot use as it is."""

from contextlib import ExitStack
from typing import Any, NamedTuple

from gpuferry.errors import LimitExceeded
from gpuferryd.core.memory.device import Buffer, Gpu, Mapping
from gpuferryd.core.planning.plan import Piece, TransferSide
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.transfer import Route, Transfer
from gpuferryd.transports.channel import Addressing, Channel, TransferChannels
from gpuferryd.transports.staging.windows import Staging


class Lent(NamedTuple):
    """A buffer, as one channel reaches it."""

    buffer: Mapping
    #: Those that others may be waiting for while it is held.
    pools: list[Pool[Any]]
    #: If its route is staged, the channel cannot reach even this.
    addressing: Addressing
    #: How the window goes with it.
    route: Route


class WindowBuffers:
    """For one side of one transfer. Each buffer is lent until the caller's `held` closes."""

    def __init__(self, staging: Staging, side: TransferSide, outward: bool) -> None:
        self._side = side
        self._on_host = staging.sending if outward else staging.receiving
        self._on_gpus = staging.gathering if outward else staging.scattering

    async def shared(
        self,
        attempt: Transfer,
        fabric: TransferChannels,
        channel: Channel,
        window: tuple[int, int],
        route: Route,
        held: ExitStack,
    ) -> Lent:
        """On the window's GPU if only the size of its pieces made its `route` staged, and the
        channel reaches that GPU. Otherwise on the host."""
        begin, end = window
        device, stop = self._side.device_at(begin, end)
        if isinstance(device, Gpu) and stop == end and "small_pieces" in route.causes:
            with ExitStack() as trying:
                pool = self._on_gpus[device]
                try:
                    buffer, _ = await borrow(pool, attempt, end - begin, trying)
                    found = await addressing(fabric, channel, buffer, trying)
                except LimitExceeded as error:
                    found = Addressing(Route("", "", True, str(error)))
                if not found.route.staged:
                    held.push(trying.pop_all())
                    return Lent(buffer, [pool], found, gathered(route, found.route))
            route = route.joined(found.route)
        lent, pools = await self._on_host.borrow(attempt, end - begin, channel.numa_node, held)
        buffer = lent.made or await lent.mapping()
        return Lent(buffer, pools, await addressing(fabric, channel, buffer, held), route)


def gathered(route: Route, to_buffer: Route) -> Route:
    """What becomes of a staged route if its buffer is on the GPU."""
    return route._replace(path="gather", staged=False).joined(to_buffer)


async def borrow(
    pool: Pool[Buffer], attempt: Transfer, size: int, held: ExitStack
) -> tuple[Mapping, Pool[Buffer]]:
    held.callback(pool.give, lent := await pool.take(attempt, size))
    return lent.made or await lent.mapping(), pool


async def addressing(
    fabric: TransferChannels, channel: Channel, buffer: Mapping, held: ExitStack
) -> Addressing:
    return await fabric.buffer_addressing(channel, Piece(buffer, buffer.address, buffer.size), held)
