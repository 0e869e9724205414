"""Get a small payload out of a transfer's memory, or into it, while the loop waits.

A GPU copies a few KiB in about the time that it takes to arrange for a callback and to make it. So
the loop spins on the copy's event for a moment, and falls back to a callback only if it is late.
"""

import enum
from collections.abc import Sequence
from typing import Any

from gpuferry._shared.compact import Bytes
from gpuferry._shared.pieces import MEMORY
from gpuferry.errors import Error
from gpuferryd.core.memory.device import INLINE_BYTES, Gpu, Host
from gpuferryd.core.planning.plan import TransferSide
from gpuferryd.transports.staging.small import Read, SmallCopies

# Each piece takes a driver call, or a copy in Python.
_MOST_PIECES = 32


class Copied(enum.Enum):
    """How far an inline copy has got."""

    #: Nothing has begun, and the caller must find another way.
    NOT_BEGUN = enum.auto()
    DONE = enum.auto()
    #: The memory is not quiet yet. The caller must call `when_done` at once.
    LATE = enum.auto()


# A member of an enum takes as long to look up as a small function takes to run.
NOT_BEGUN, DONE, LATE = Copied


class InlineCopies:
    """Uses one pinned buffer, which belongs to the small copies, for one copy at a time."""

    def __init__(self, host: Host, small: SmallCopies) -> None:
        self._host, self._small = host, small
        #: What the last `copy` has read. It is valid until the loop does anything else.
        self.payload: Sequence[Bytes] = ()
        #: The GPU that is late with the buffer, and what has gone wrong there.
        self._late: tuple[Gpu, Exception | None] | None = None

    def copy(self, side: TransferSide, data: Bytes | None) -> Copied:
        """Write `data` over a side, or with None read the side into `payload`."""
        gpu: Any = side.device
        if side.nbytes > INLINE_BYTES or side.pieces > _MOST_PIECES:
            return NOT_BEGUN
        if gpu is self._host:
            self.payload = on_host(side, data)
            return DONE
        if self._late or gpu not in self._small.pinned_for:
            if isinstance(gpu, Gpu) and not self._late:
                self._small.pin_soon(gpu)
            return NOT_BEGUN
        at = self._small.inline_address
        if data is None:
            self.payload = (MEMORY[at : at + side.nbytes],)
        else:
            MEMORY[at : at + side.nbytes], self.payload = data, ()
        try:
            if gpu.pack_inline(side, at, data is None):
                return DONE
        except Exception as failure:  # Some of its pieces may have been queued all the same.
            self._late = gpu, failure
        else:
            self._late = gpu, None
        return LATE

    def when_done(self, done: Read) -> None:
        """Call back with the payload of the copy that is late."""
        assert self._late is not None
        (gpu, failure), payload = self._late, self.payload

        def copied(error: Error | None) -> None:
            try:
                done(() if error else payload, error)
            finally:
                self._late = None

        gpu.when_packed(copied, failure)


def on_host(side: TransferSide, data: Bytes | None) -> Sequence[Bytes]:
    """Write `data` over a few pieces of host memory, or with None return views of them."""
    if data is None:
        return [MEMORY[at : at + size] for at, size in side.runs()]
    data, begin = memoryview(data), 0
    for at, size in side.runs():
        MEMORY[at : at + size] = data[begin : (begin := begin + size)]
    return ()
