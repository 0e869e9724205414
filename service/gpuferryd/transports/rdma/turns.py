"""Whose window a rail carries next, and how long that window may be.

A window costs about the same CPU time whatever its size, so eight NICs need long ones. But nothing
overtakes a window that has been granted. So long windows get only half of a rail's queue pairs, and
none while flows that are owed different shares use it. Short ones never wait for them.
"""

from time import perf_counter

from gpuferryd.core.transfers.pools import SHARING_SECONDS, STALL_SECONDS, Flow, Pool
from gpuferryd.core.transfers.transfer import Transfer

#: A long window is as large as so many short ones.
SHORT_PER_LONG = 8


class _LongTurns(Pool[bool]):
    """If these jam, whoever waits is given False, and makes do with a short window."""

    jammed = False

    def _recall_if_jammed(self) -> None:
        self._watching = False
        if self._given_at < perf_counter() - STALL_SECONDS and not self._free:
            self.jammed = True
            while not self._free:
                self.give(False)
            self._free.clear()
        self._watch()


class Turns(Pool[bool]):
    """One for each queue pair of a rail."""

    def __init__(self, width: int, longest: int) -> None:
        super().__init__([True] * width)
        self._short, self._long = longest // SHORT_PER_LONG, _LongTurns([True] * (width // 2))
        self._waits_past = longest // 4
        self._last_flow: Flow | None = None
        self._noted_at = self._unequal_until = 0.0

    def note(self, flow: Flow) -> None:
        """A flow wants the rail. Unlike for a pool's reserve, priorities count as rivals too."""
        last, now = self._last_flow or flow, perf_counter()
        unequal = last.share is not flow.share or last.weight != flow.weight
        if unequal and (self.lent or now < self._noted_at + SHARING_SECONDS):
            self._unequal_until = now + SHARING_SECONDS
        self._last_flow, self._noted_at = flow, now

    @property
    def is_shared(self) -> bool:
        """By tenants or priorities, whose weights take effect only on windows that queue here."""
        return perf_counter() < self._unequal_until

    async def take_window(self, transfer: Transfer, size: int) -> int:
        """Take a turn. Returns the size that the window may have, which `give_window` needs."""
        self.note(transfer.flow())
        long = self._long
        if size > self._short:
            may_be_long = long.size and not (long.jammed or self.is_shared)
            # One that is not very long would rather be cut than wait behind those that are.
            may_be_long = may_be_long and (long.next_free() or size > self._waits_past)
            if not (may_be_long and await long.take(transfer, size)):
                size = self._short
        try:
            await self.take(transfer, size)
        except BaseException:
            self._give_long(size)
            raise
        return size

    def give_window(self, size: int) -> None:
        self.give(True)
        self._give_long(size)

    def _give_long(self, size: int) -> None:
        if size > self._short:
            self._long.jammed = False
            self._long.give(True)
