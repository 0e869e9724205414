"""Let transfers and calls wait for the owner of a token to come back from a restart."""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from gpuferry.errors import DeadlineExceeded, Error, Unavailable, again
from gpuferryd.core.memory.tokens import OwnerAway, Tokens, owner_of
from gpuferryd.core.transfers.about import Wait
from gpuferryd.core.transfers.transfer import Transfer

T = TypeVar("T")

_RETURN = Wait("restart", "the token's owner and its daemon")


class OwnerWaits:
    """Knows all who wait, on this node or for another. None of them has moved a byte yet."""

    def __init__(self, tokens: Tokens) -> None:
        self._identities = tokens.identities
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
        timer, seconds = None, transfer.longest_owner_wait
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
        name, seconds = owner_of(token)
        with self.waiting(transfer, lambda: str(OwnerAway.of(token))):
            while left := self._identities.seconds_left(name, seconds):
                with self._identities.news_of(name, left) as news:
                    await transfer.unless_stopped(news)

    async def retry(self, transfer: Transfer, attempt: Callable[[], T]) -> T:
        """Call `attempt` until it no longer raises `OwnerAway`."""
        while True:
            try:
                return attempt()
            except OwnerAway as away:
                token = away.token
            await self.until_back(transfer, token)
