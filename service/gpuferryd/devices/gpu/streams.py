"""Lend one GPU's streams to work that is queued at once, and tell that work of its end."""

from functools import partial

from gpuferry._shared.gpu.driver import DriverError
from gpuferry.errors import Error
from gpuferryd.core.memory.device import GPU_WINDOW, Done
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.devices.gpu.completion import Context
from gpuferryd.devices.gpu.launcher import CopyStream
from gpuferryd.runtime.failures import as_error

#: Work up to this size goes straight to the urgent stream. It is over in less time than waiting for
#: a stream of the pool would take.
SMALL = 256 << 10
# So does work up to this size, if that stream has nothing else to do.
BRIEF = 4 << 20
#: A GPU works through its copies in turn, so an urgent one waits for all that are queued. To keep
#: that wait short, at most three windows past this size are queued at once.
LONG = 64 << 20


class Streams:
    """Owns a GPU's streams until the daemon exits.

    A fast path calls `take`, queues its work, and then calls `queued` whatever has happened.
    """

    def __init__(self, context: Context, count: int) -> None:
        self.context = context
        self.urgent, self.pooled = CopyStream(), [CopyStream() for _ in range(count - 1)]
        # Two windows at once keep a GPU busy.
        self.pool = Pool(self.pooled, shared=2)
        self.long_turns = Pool([True] * 3)

    def take(self, transfer: Transfer, size: int, tables: bool = False) -> CopyStream | None:
        """A stream for `size` bytes of work, with `tables` if need be. None if that must wait."""
        urgent = self.urgent
        if not tables and (size <= SMALL or (size <= BRIEF and not urgent.completions.pending)):
            return urgent
        if size > GPU_WINDOW or not (lent := self.pool.try_take(transfer)):
            return None
        # Making a stream or its tables blocks, so the first use of each is left to a task.
        ready = lent.made and (lent.host_tables or not tables)
        if ready and (size <= LONG or self.long_turns.try_take(transfer)):
            return lent
        self.pool.give(lent)
        return None

    def next_free(self, size: int) -> CopyStream | None:
        """What `take` is sure to give to any transfer for this size, which is over `BRIEF`."""
        has_turn = size <= LONG or (size <= GPU_WINDOW and self.long_turns.next_free())
        lent = self.pool.next_free() if has_turn else None
        return lent if lent and lent.made else None

    def queued(self, lent: CopyStream, size: int, done: Done, failure: Exception | None) -> None:
        """Even after a `failure` some work may have been queued, so that is waited for too."""
        if failure:
            if isinstance(failure, DriverError):
                self.context.note(failure)
            done = partial(_report, done, as_error(failure))
        if lent is not self.urgent:
            done = partial(self._give_back, lent, size > LONG, done)
        lent.completions.when_done(done)

    def _give_back(self, lent: CopyStream, long: bool, done: Done, error: Error | None) -> None:
        try:
            done(error)
        finally:
            self.pool.give(lent)
            if long:
                self.long_turns.give(True)


def _report(done: Done, failure: Error, _: Error | None) -> None:
    done(failure)
