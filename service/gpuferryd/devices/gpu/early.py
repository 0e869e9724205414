"""Launch a copy within one GPU before it has a transfer, and give it one only if it is late."""

from collections.abc import Callable
from functools import partial

from gpuferry._shared.gpu import scatter
from gpuferry._shared.gpu.driver import Stream
from gpuferryd.core.memory.device import SMALL_COPY_BYTES, EarlyLaunch, EarlyPiece
from gpuferryd.core.transfers.transfer import COPY, KERNEL, Transfer
from gpuferryd.devices.gpu.completion import INLINE_SECONDS
from gpuferryd.devices.gpu.launcher import CopyStream
from gpuferryd.devices.gpu.streams import BRIEF, Streams

# A larger copy cannot end within `INLINE_SECONDS`, so the loop does not wait for it.
_LARGEST_INLINE = 32 << 20


class GpuEarlyLaunch(EarlyLaunch):
    """Runs a brief copy on the urgent stream, and any other on the stream that the pool has next.

    It borrows that stream only in `follow`, and owns nothing.
    """

    sets_flag = True
    _size: int
    _lent: CopyStream
    _stream: Stream
    #: Queues the copy, and what sets its flag.
    _queue: scatter.Queue
    #: From a call that may have queued work.
    _failure: Exception | None = None

    def __init__(self, streams: Streams) -> None:
        self._streams, self._context, self._urgent = streams, streams.context, streams.urgent

    def _choose_stream(self) -> bool:
        """Set `_lent`, unless the copy would have to wait or should take another path."""
        if self._size > BRIEF:
            if not (lent := self._streams.next_free(self._size)):
                return False
        else:
            lent, completions = self._urgent, self._urgent.completions
            # On a busy GPU, the transport takes a small piece round through the host.
            small_piece = self.route is COPY and self._size <= SMALL_COPY_BYTES
            if completions.pending or (completions.was_slow and small_piece):
                return False
        self._lent, self._stream, self._failure = lent, lent.completions.stream, None
        return True

    def launch(self) -> bool:
        try:
            self._context.use()
            self._queue(self._stream)
        except Exception as error:
            self._failure = error
        return True

    def finish(self, is_awaited: Callable[[], bool]) -> bool:
        if self._failure or self._size > _LARGEST_INLINE:
            return False
        try:
            self._lent.completions.begin_inline_wait()
            return self._lent.completions.finishes_within(INLINE_SECONDS)
        except Exception as error:
            self._failure = error
            return False

    def follow(self, transfer: Transfer) -> None:
        if self._lent is not self._urgent:
            lent = self._streams.take(transfer, self._size)
            assert lent is self._lent, "the loop has done nothing else since the launch"
        self._streams.queued(self._lent, self._size, transfer.end, self._failure)


class GpuEarlyPiece(GpuEarlyLaunch, EarlyPiece):
    """All of one GPU's clients share it: the loop does nothing else from `check` to `follow`."""

    route = COPY

    def __init__(self, streams: Streams, kernels: scatter.Kernels) -> None:
        super().__init__(streams)
        self._kernels = kernels

    def check(self, write: int, read: int, size: int, flag: int, value: int) -> bool:
        self._size = size
        if not (flag and self._choose_stream()):
            return False
        self._queue = piece_launch(self._kernels, self._lent, write, read, size, flag, value)
        return True


class GpuEarlyKernel(GpuEarlyLaunch):
    """A kernel that has been described in advance."""

    route = KERNEL

    def __init__(self, streams: Streams, kernel: scatter.Launch, size: int, forms: object) -> None:
        """`forms` are as in `Transfer`."""
        super().__init__(streams)
        self._kernel, self._size, self._forms = kernel, size, forms

    def check(self, flag: int, value: int) -> bool:
        if not (flag and self._choose_stream()):
            return False
        self._queue = self._kernel.with_flag(self._lent.words, flag, value)
        return True

    def follow(self, transfer: Transfer) -> None:
        transfer.forms = self._forms
        super().follow(transfer)


def piece_launch(
    kernels: scatter.Kernels,
    lent: CopyStream,
    write: int,
    read: int,
    size: int,
    flag: int,
    value: int,
) -> scatter.Queue:
    """What queues a copy in the way that is quickest for its size. A `flag` then gets the value.

    Call it before making another.
    """
    if size <= BRIEF and flag:
        return kernels.piece(write, read, size, lent.words, flag, value)
    if size <= BRIEF:
        return partial(kernels.driver.copy, write, read, size)
    copy = kernels.long_piece(write, read, size)

    def with_flag(stream: Stream) -> None:
        copy(stream)
        # This call is made while the copy runs, and so costs nothing.
        kernels.driver.write_word(stream, flag, value)

    return with_flag if flag else copy
