"""Launch a copy within one GPU before it has a transfer, and give it one only if it is late."""

from gpuferry._shared.gpu import scatter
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

    _size: int
    _lent: CopyStream
    #: From a call that may have queued work.
    _failure: Exception | None = None

    def __init__(self, streams: Streams) -> None:
        self._streams, self._context, self._urgent = streams, streams.context, streams.urgent

    def _choose_stream(self) -> bool:
        """Set `_lent`, unless the copy would have to wait or should take another path."""
        if self._size > BRIEF:
            if lent := self._streams.next_free(self._size):
                self._lent = lent
            return lent is not None
        self._lent, completions = self._urgent, self._urgent.completions
        # On a busy GPU, the transport takes a small piece round through the host.
        goes_round = completions.was_slow and self.route is COPY and self._size <= SMALL_COPY_BYTES
        return not (goes_round or completions.pending)

    def finish(self) -> bool:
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
    """All of one GPU's clients share it, since the loop is never in two launches at once."""

    route = COPY

    def __init__(self, streams: Streams, kernels: scatter.Kernels) -> None:
        super().__init__(streams)
        self._kernels = kernels

    def launch(self, write: int, read: int, size: int, flag: int, value: int) -> bool:
        self._size, self._failure = size, None
        if not (flag and self._choose_stream()):
            return False
        try:
            self._context.use()
            queue_piece(self._kernels, self._lent, write, read, size, flag, value)
        except Exception as error:
            self._failure = error
        return True


class GpuEarlyKernel(GpuEarlyLaunch):
    """A kernel that has been described in advance."""

    route = KERNEL

    def __init__(self, streams: Streams, kernel: scatter.Launch, size: int, forms: object) -> None:
        """`forms` are as in `Transfer`."""
        super().__init__(streams)
        self._kernel, self._size, self._forms = kernel, size, forms

    def launch(self, flag: int, value: int) -> bool:
        self._failure = None
        if not (flag and self._choose_stream()):
            return False
        try:
            self._context.use()
            self._kernel.queue(self._lent.completions.stream, self._lent.words, flag, value)
        except Exception as error:
            self._failure = error
        return True

    def follow(self, transfer: Transfer) -> None:
        transfer.forms = self._forms
        super().follow(transfer)


def queue_piece(
    kernels: scatter.Kernels,
    lent: CopyStream,
    write: int,
    read: int,
    size: int,
    flag: int,
    value: int,
) -> None:
    """Queue a copy in the way that is quickest for its size. A `flag` then gets the value."""
    stream = lent.completions.stream
    if size > BRIEF:
        kernels.copy_long_piece(stream, write, read, size)
        if flag:  # This call is made while the copy runs, and so costs nothing.
            kernels.driver.write_word(stream, flag, value)
    elif flag:
        kernels.copy_piece(stream, write, read, size, lent.words, flag, value)
    else:
        kernels.driver.copy(write, read, size, stream)
