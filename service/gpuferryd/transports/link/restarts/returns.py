"""Wait for another node's daemon, and then for a token's owner there, to come back.

Once an owner has been seen through a link, that link notes it. Offers for its tokens then need no
further question, and the other node never has to hold one back.
"""

import asyncio
from collections.abc import Callable

from gpuferry.errors import Error, Unavailable
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.restarts.identities import owner_of, seconds_to_wait
from gpuferryd.core.restarts.owner_waits import OwnerWaits
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.poller import Poller
from gpuferryd.transports.link.gate import Gate
from gpuferryd.transports.link.peer import NotReady, Peer

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.1
_MOST_OWNERS = 65_536


class _Inquiry:
    """The questions about one owner, which all who wait for it share."""

    task: "asyncio.Task[None]"

    def __init__(self, address: str) -> None:
        self.waiters = 0
        self.last_failure = f"peer {address}: no answer yet"


class Returns(Gate):
    """Owns an inquiry for each owner that somebody waits for, until nobody does."""

    def __init__(self, poller: Poller, waits: OwnerWaits, peer_at: Callable[[str], Peer]) -> None:
        self._poller, self._waits, self._peer_at = poller, waits, peer_at
        self.key_of = owner_of
        self._inquiries: dict[tuple[str, str], _Inquiry] = {}

    async def wait(self, transfer: Transfer, address: str, token: str) -> None:
        name = owner_of(token)
        if not (inquiry := self._inquiries.get((address, name))):
            inquiry = self._inquiries[address, name] = _Inquiry(address)
            inquiry.task = self._poller.spawn(self._inquire(inquiry, address, token))
        inquiry.waiters += 1
        try:
            with self._waits.waiting(transfer, lambda: inquiry.last_failure):
                await transfer.follow(inquiry.task)
        finally:
            inquiry.waiters -= 1

    async def _inquire(self, inquiry: _Inquiry, address: str, token: str) -> None:
        """Raises once no daemon has answered for as long as the owner waits for one."""
        name, seconds = owner_of(token), seconds_to_wait(token)
        now, pause = self._poller.loop.time, _FIRST_PAUSE
        answered = now()
        try:
            while inquiry.waiters:
                try:
                    return await self._ask(address, name, token)
                except Unavailable as error:
                    inquiry.last_failure = str(error)
                    if isinstance(error, NotReady):  # It is draining, or waits for the owner too.
                        answered = now()
                if now() - answered > seconds:
                    raise Unavailable(inquiry.last_failure)
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
        finally:
            del self._inquiries[address, name]

    async def _ask(self, address: str, name: str, token: str) -> None:
        """Raises `Unavailable` if the daemon or the owner is not back."""
        peer = self._peer_at(address)
        link = await asyncio.shield(peer.opening)
        try:
            await peer.call("Describe", pb.DescribeRequest(token=token))
        except Unavailable:
            raise
        except Error:
            pass  # That this token is dead is an answer too. Its transfers will be told so.
        if len(link.cleared) > _MOST_OWNERS:
            link.cleared = {""}
        link.cleared.add(name)
