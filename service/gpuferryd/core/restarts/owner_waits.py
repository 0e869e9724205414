"""Let transfers and calls wait for the owner of a token to come back from a restart."""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpuferry.errors import DeadlineExceeded, Error, Unavailable, again
from gpuferryd.core.restarts.identities import Identities, owner_of
from gpuferryd.core.transfers.about import Wait
from gpuferryd.core.transfers.transfer import Transfer

OWNER_AWAY = "token: its owner has not come back since its daemon restarted"
_RETURN = Wait("restart", "the token's owner and its daemon")


class OwnerWaits:
    """Knows all who wait, on this node or for another. None of them has moved a byte yet."""

    def __init__(self, identities: Identities) -> None:
        self._identities = identities
        self._waiting: set[Transfer] = set()
        self._refusal: Error | None = None

    def __len__(self) -> int:
        return len(self._waiting)

    def refuse(self, refusal: Error) -> None:
        """End all waits, now and later. A daemon that is exiting must not be held up by them."""
        self._refusal = refusal
        for transfer in tuple(self._waiting):
            transfer.stop(refusal)

    @contextmanager
    def waiting(self, transfer: Transfer, why: Callable[[], str]) -> Iterator[None]:
        """Stop the transfer if the block takes longer than it may wait."""
        if self._refusal:
            raise again(self._refusal)
        timer, seconds = None, transfer.patience
        if seconds < math.inf:
            loop = asyncio.get_running_loop()
            timer = loop.call_later(seconds, lambda: transfer.stop(Unavailable(why())))
        self._waiting.add(transfer)
        try:
            with transfer.waiting(_RETURN):
                yield
        except DeadlineExceeded as error:
            raise DeadlineExceeded(f"{error}; {why()}") from None
        finally:
            self._waiting.discard(transfer)
            if timer:
                timer.cancel()

    async def until_back(self, transfer: Transfer, token: str) -> None:
        """Until the owner of a token of this node is back, or will not come."""
        with self.waiting(transfer, lambda: OWNER_AWAY):
            while left := self._identities.seconds_left(token):
                with self._identities.news_of(owner_of(token), left) as news:
                    await transfer.unless_stopped(news)
