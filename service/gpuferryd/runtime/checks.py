"""Keep long checks off the loop: one that turns out to be long is started over on a thread."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from gpuferryd.runtime.failures import drop_frames
from gpuferryd.runtime.poller import Poller
from gpuferryd.runtime.workers import Workers

T = TypeVar("T")

_LOOP_NANOSECONDS, _QUICK_NANOSECONDS = 1_500_000, 30_000_000


class TooLong(Exception):
    """A check has used up its budget, and must be started over where it may take longer."""


class CheckBudget:
    """How long one check may take. The check gives each step's cost first, in rough nanoseconds."""

    def __init__(
        self, wanted: Callable[[], None] | None = None, limit: float = _LOOP_NANOSECONDS
    ) -> None:
        """`wanted` raises if the result is no longer needed."""
        self._wanted, self._left = wanted, limit

    def spend(self, nanoseconds: int) -> None:
        self._left -= nanoseconds
        if self._wanted:
            self._wanted()
        if self._left < 0:
            raise TooLong


class LongChecks:
    """Two threads for checks that are too long for the loop: one for quick ones, one for the rest.

    A check's memory grows with its time, so only one check at once can take hundreds of megabytes.
    Nor can a few huge checks keep an ordinary one waiting.
    """

    def __init__(self, poller: Poller) -> None:
        self._poller = poller
        self._quick, self._slow = Workers("check", 1), Workers("check-slow", 1)

    async def run_on_loop_or_thread(
        self, check: Callable[[CheckBudget], T], wanted: Callable[[], None]
    ) -> T:
        """`wanted` raises if the result is no longer needed."""
        try:
            return check(CheckBudget())
        except TooLong:
            pass
        return await self.run_on_thread(check, wanted)

    async def run_on_thread(
        self, check: Callable[[CheckBudget], T], wanted: Callable[[], None] | None
    ) -> T:
        try:
            quickly = partial(check, CheckBudget(wanted, _QUICK_NANOSECONDS))
            return await self._poller.in_thread(quickly, self._quick)
        except TooLong as error:
            drop_frames(error)
        return await self._poller.in_thread(
            partial(check, CheckBudget(wanted, math.inf)), self._slow
        )
