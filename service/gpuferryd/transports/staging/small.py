"""Pass a few bytes of a GPU's through pinned slots, on callbacks."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

from gpuferry._shared.compact import Bytes
from gpuferry._shared.pieces import MEMORY
from gpuferry.errors import Error
from gpuferryd.core.memory.device import INLINE_BYTES, SMALL_COPY_BYTES, Buffer, Done, Gpu, Host
from gpuferryd.core.planning.plan import Piece, ScatterList, TransferSide
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.failures import as_error
from gpuferryd.runtime.poller import Poller

# With the inline copies' memory, so many slots fill one huge page.
_SLOTS, _BUFFERS = 47, 32
#: Room for a frame with the largest payload that is copied inline.
INBOX_BYTES = INLINE_BYTES + SMALL_COPY_BYTES
# The slots, and then a buffer and an inbox for inline copies.
_PINNED_BYTES = _SLOTS * SMALL_COPY_BYTES + INLINE_BYTES + INBOX_BYTES
_RETRY_SECONDS = 60
#: All the memory that small copies use.
SMALL_POOL_BYTES = _PINNED_BYTES + _BUFFERS * SMALL_COPY_BYTES

#: Takes the bytes that were read, in pieces that are valid only during the call, and the failure.
Read: TypeAlias = Callable[[Sequence[Bytes], Error | None], None]


class _Copy(NamedTuple):
    """The arguments of `SmallCopies.copy`, after the transfer."""

    gpu: Gpu
    side: TransferSide
    data: Bytes | None
    done: Read
    in_task: Callable[[], None]


def start_in(
    at: int,
    transfer: Transfer,
    gpu: Gpu,
    side: TransferSide,
    data: Bytes | None,
    done: Read,
    give_back: Callable[[], None],
) -> bool:
    """Write `data` over a side, or with None read the side, through the pinned memory `at`.

    That memory is given back at the end. If this returns False, nothing has begun.
    """
    pinned = MEMORY[at : at + side.nbytes]

    def copied(error: Error | None) -> None:
        try:
            done([pinned] if data is None and not error else (), error)
        finally:
            give_back()

    if data is not None:
        pinned[:] = data
    return gpu.start_pack(transfer, side, at, data is None, copied)


class SmallCopies:
    """Lends pinned slots for small copies. It owns `SMALL_POOL_BYTES` until the daemon exits."""

    def __init__(self, poller: Poller, host: Host) -> None:
        self._poller = poller
        #: For small copies that take a task.
        self.buffers = Pool(Buffer(host, SMALL_COPY_BYTES) for _ in range(_BUFFERS))
        #: The slots, the offsets of those that are free, and the GPUs that can reach them.
        self._slots, self._making = Buffer(host, _PINNED_BYTES), asyncio.Lock()
        self._free = list(range(0, _SLOTS * SMALL_COPY_BYTES, SMALL_COPY_BYTES))
        self.pinned_for: set[Gpu] = set()
        #: When pinning may next be tried for a GPU.
        self._pin_at: dict[Gpu, float] = {}
        self._address = 0
        #: Of `INLINE_BYTES` and then `INBOX_BYTES` that are pinned with the slots.
        self.inline_address = 0
        #: Copies that wait for a slot. It is first come, first served, so it only takes those of
        #: one flow and one GPU. Others get their fair turn from the pool of buffers.
        self._queue: OrderedDict[Transfer, _Copy] = OrderedDict()
        self._queue_is_for: object = None

    @property
    def used_bytes(self) -> int:
        return (_SLOTS - len(self._free) + self.buffers.lent) * SMALL_COPY_BYTES

    def start(self, transfer: Transfer, side: TransferSide, data: Bytes | None, done: Read) -> bool:
        """`start_in` a slot, if the side fits one and that needs no waiting."""
        gpu: Any = side.device
        if gpu not in self.pinned_for or side.nbytes > SMALL_COPY_BYTES:
            return False
        return (
            bool(self._free) and not self._queue and self._in_slot(transfer, gpu, side, data, done)
        )

    def copy(
        self,
        transfer: Transfer,
        gpu: Gpu,
        side: TransferSide,
        data: Bytes | None,
        done: Read,
        in_task: Callable[[], None],
    ) -> None:
        """`start_in` a slot, now or when one is free. If that will not do, call `in_task`."""
        if gpu not in self.pinned_for:
            self._poller.spawn(self._after_pinning(transfer, _Copy(gpu, side, data, done, in_task)))
        elif self._free and not self._queue:
            if not self._in_slot(transfer, gpu, side, data, done):
                in_task()
        elif self._queue and self._queue_is_for != (transfer.flow(), gpu):
            in_task()
        else:
            self._queue_is_for = transfer.flow(), gpu
            self._queue[transfer] = _Copy(gpu, side, data, done, in_task)
            transfer.on_stop = lambda why: self._poller.defer(lambda: self._drop(transfer, why))

    def _drop(self, transfer: Transfer, error: Error) -> None:
        if waiting := self._queue.pop(transfer, None):
            waiting.done((), error)

    def pin_soon(self, gpu: Gpu) -> None:
        """For a caller that can do without the slots meanwhile."""
        if perf_counter() > self._pin_at.get(gpu, 0.0):
            self._pin_at[gpu] = perf_counter() + _RETRY_SECONDS
            self._poller.spawn(self._pin(gpu))

    async def _pin(self, gpu: Gpu) -> None:
        async with self._making:
            await gpu.admit_buffer(slots := await self._slots.mapping())
            self._address = slots.address
            self.inline_address = slots.address + _SLOTS * SMALL_COPY_BYTES
            self.pinned_for.add(gpu)

    async def _after_pinning(self, transfer: Transfer, copy: _Copy) -> None:
        try:
            await self._pin(copy.gpu)
            transfer.raise_if_stopped()
        except Exception as error:
            copy.done((), as_error(error))
        else:
            self.copy(transfer, *copy)

    def _in_slot(
        self, transfer: Transfer, gpu: Gpu, side: TransferSide, data: Bytes | None, done: Read
    ) -> bool:
        release = partial(self._release, offset := self._free.pop())
        if start_in(self._address + offset, transfer, gpu, side, data, done, release):
            return True
        release()
        return False

    def bounce(
        self, transfer: Transfer, gpu: Gpu, source: Piece, destination: Piece, done: Done
    ) -> bool:
        """Start a copy within a GPU by way of a slot. False if none is at hand."""
        if gpu not in self.pinned_for:
            self.pin_soon(gpu)
            return False
        if not self._free:
            return False
        offset = self._free.pop()
        slot = ScatterList(self._address + offset, source.size)

        def end(error: Error | None) -> None:
            self._release(offset)
            done(error)

        def copy_back(error: Error | None) -> None:
            if error:
                end(error)
            else:
                gpu.start_copy(transfer, slot, destination, end, True)

        return gpu.start_copy(transfer, source, slot, copy_back)

    def _release(self, offset: int) -> None:
        self._free.append(offset)
        if self._queue:  # Deferred, so that no copy starts inside another's callback.
            self._poller.defer(self._advance)

    def _advance(self) -> None:
        while self._queue and self._free:
            transfer, copy = self._queue.popitem(last=False)
            transfer.on_stop = None
            if transfer.failure:
                copy.done((), transfer.failure)
            elif not self._in_slot(transfer, copy.gpu, copy.side, copy.data, copy.done):
                copy.in_task()
