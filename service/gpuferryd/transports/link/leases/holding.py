"""At the end that has dialled: tell the peer which of our clients hold its leases."""

from collections.abc import Callable
from functools import partial

from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.leases.holders import Event, LeaseNetwork, LeaseNews
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.transports.link.dialer import Dialer
from gpuferryd.transports.link.leases.news import decode, encode
from gpuferryd.transports.link.link import Link


class LinkHolds(LeaseNetwork):
    """Remembers what each link has been told, until the lease or the link ends."""

    def __init__(self, dialer: Dialer) -> None:
        self._dialer = dialer
        #: By link and token, the numbers of our clients of which the peer knows that they hold it.
        self._told: dict[Link, dict[str, set[int]]] = {}

    def watch(self, on_ended: Callable[[str], None], link: Link) -> None:
        """For each new link. `on_ended` takes the token of a lease of the peer's that has ended."""
        if link.dialled and link.theirs.leases:
            self._told[link] = {}
            link.held.callback(self._told.pop, link)
            link.handlers["lease"] = partial(self._hear, link, on_ended)

    def tell(self, address: str, news: LeaseNews) -> bool:
        if not (link := self._dialer.ready_link(address, news.token)):
            return False
        if (told := self._told.get(link)) is None:
            return True
        holders = told.setdefault(news.token, set())
        is_hold = news.event in (Event.HELD, Event.HELD_ACROSS_RESTARTS)
        if not (is_hold and news.client in holders):
            # The peer would take the end of the link for the end of those who hold its leases.
            # It is sure to say when this one has ended.
            link.needed_for.add(news.token)
            (holders.add if is_hold else holders.discard)(news.client)
            link.send_soon(encode(news))
        return True

    async def tell_once_linked(self, call: Transfer, address: str, news: LeaseNews) -> None:
        await self._dialer.link(call, address, news.token)
        self.tell(address, news)

    def _hear(self, link: Link, on_ended: Callable[[str], None], message: pb.PeerMessage) -> None:
        if (news := decode(message.lease)) and self._told[link].pop(news.token, None) is not None:
            link.needed_for.discard(news.token)
            on_ended(news.token)
