"""Get a small payload out of a transfer's memory, or into it, while the loop waits.

A GPU copies a few KiB in about the time that it takes to arrange for a callback and to make it. So
the loop spins on the copy's event for a moment, and falls back to a callback only if it is late.
"""

from collections.abc import Sequence
from typing import Any

from gpuferry._shared.compact import Bytes
from gpuferry._shared.pieces import MEMORY
from gpuferry.errors import Error
from gpuferryd.core.memory.device import INLINE_BYTES, Device, Gpu, Host
from gpuferryd.core.planning.plan import Runs
from gpuferryd.transports.staging.small import INBOX_BYTES, Read, SmallCopies


class PinnedInbox:
    """Memory for sockets to receive in, from which a GPU can take a payload with no copy between.

    It belongs to the small copies. Any socket may read into it, unless it has `users`.
    """

    def __init__(self) -> None:
        #: None until a GPU has pinned it.
        self.memory: memoryview | None = None
        self.address = 0
        #: Those who need what it holds: a socket with part of a frame there, or a late copy.
        self.users: set[object] = set()


class InlineCopies:
    """Uses one pinned buffer, which belongs to the small copies, for one copy at a time."""

    def __init__(self, host: Host, small: SmallCopies) -> None:
        self._host, self._small = host, small
        #: What the last copy has read. It is valid until the loop does anything else.
        self.payload: Sequence[Bytes] = ()
        #: The GPU that is using the buffer, and what has gone wrong there.
        self._gpu: Gpu | None = None
        self._failure: Exception | None = None
        self._last_was_on_host = False
        self.inbox = PinnedInbox()

    def begin(
        self, device: Device | None, runs: Runs, size: int, data: memoryview | None, at: int = 0
    ) -> bool:
        """Begin to write `data` over some runs, or with None to read them into `payload`.

        They have `size` bytes, which is at most `INLINE_BYTES`. A GPU uses the pinned memory `at`,
        if that is given: `data` lies there, or the payload is to. If this returns False, nothing
        has begun. Otherwise call `finish` before the loop goes on.
        """
        gpu: Any = device
        self._last_was_on_host = gpu is self._host
        if self._last_was_on_host:
            self.payload = on_host(runs, data)
            return True
        if self._gpu or gpu not in self._small.pinned_for:
            if isinstance(gpu, Gpu) and not self._gpu:
                self._small.pin_soon(gpu)
            return False
        if not at:
            at = self._small.inline_address
            if data is not None:
                MEMORY[at : at + size] = data
                self._open_inbox()
        self._gpu = gpu
        try:
            gpu.pack_inline(runs, at, data is None)
        except Exception as failure:  # Some of its pieces may have been queued all the same.
            self._failure = failure
        self.payload = (MEMORY[at : at + size],) if data is None else ()
        return True

    def _open_inbox(self) -> None:
        if not self.inbox.memory:
            at = self.inbox.address = self._small.inline_address + INLINE_BYTES
            self.inbox.memory = MEMORY[at : at + INBOX_BYTES]

    def finish(self) -> bool:
        """Whether the copy is done. If not, its memory is not quiet: call `when_done` at once."""
        if self._last_was_on_host:
            return True
        try:
            if self._gpu and not self._failure and self._gpu.packed_inline():
                self._gpu = None
        except Exception as failure:
            self._failure = failure
        return not self._gpu

    def when_done(self, done: Read) -> None:
        """Call back with the payload of the copy that is late."""
        assert self._gpu is not None
        payload, failure, self._failure = self.payload, self._failure, None
        self.inbox.users.add(self)

        def copied(error: Error | None) -> None:
            try:
                done(() if error else payload, error)
            finally:
                self._gpu = None
                self.inbox.users.discard(self)

        self._gpu.when_packed(copied, failure)


def on_host(runs: Runs, data: Bytes | None) -> Sequence[Bytes]:
    """Write `data` over a few pieces of host memory, or with None return views of them."""
    if data is None:
        return [MEMORY[at : at + size] for at, size in runs]
    data, begin = memoryview(data), 0
    for at, size in runs:
        MEMORY[at : at + size] = data[begin : (begin := begin + size)]
    return ()
