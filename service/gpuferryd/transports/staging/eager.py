"""Get an eager payload out of a transfer's memory, and into it, with no task where that can be."""

import ctypes
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from gpuferry._shared.compact import Bytes
from gpuferry._shared.pieces import MEMORY
from gpuferry.errors import Error
from gpuferryd.config.settings import MIB
from gpuferryd.core.memory.device import SMALL_COPY_BYTES, Buffer, Done, Gpu, Host, Mapping
from gpuferryd.core.planning.plan import TransferSide
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.failures import as_error
from gpuferryd.runtime.poller import Poller
from gpuferryd.transports.staging.inline import on_host
from gpuferryd.transports.staging.small import Read, SmallCopies, start_in

#: The largest payload that a peer may send with a request or its answer.
EAGER_BYTES = 8 * MIB
# The loop itself goes through so many pieces of host memory.
_FEW_PIECES = 256

Pack: TypeAlias = Callable[[Transfer, TransferSide, int, int, Mapping, bool], Awaitable[None]]


class Payload:
    """Bytes that have come from a peer. If they lie in a staging buffer, it owns that.

    Whoever is given one either calls `keep` at once and `release` later, or leaves it alone. Its
    `data` may move meanwhile, until `move_to_heap`.
    """

    #: The staging buffer that they lie at the start of, and what gives that back.
    buffer: Mapping | None = None
    _give_back: Callable[[], None] | None = None
    kept = False

    def __init__(self, data: Bytes, borrowed: bool = False) -> None:
        """The memory of `borrowed` data is used again after `handed_over`."""
        self.data, self._borrowed = data, borrowed

    def lie_in(self, buffer: Mapping, give_back: Callable[[], None]) -> None:
        self.buffer, self._give_back = buffer, give_back

    def keep(self) -> "Payload":
        self.kept = True
        return self

    def handed_over(self) -> None:
        """Whoever was given it has had the chance to `keep` it."""
        if not self.kept:
            self.release()
        elif self._borrowed:
            self.move_to_heap()

    def move_to_heap(self) -> None:
        """Before a wait of any length, since others need the memory that it lies in."""
        if self.buffer or self._borrowed:
            data = bytes(self.data)
            self.release()
            self.data = data

    def release(self) -> None:
        self.data, self._borrowed = b"", False
        if give_back := self._give_back:
            self.buffer = self._give_back = None
            give_back()


NO_PAYLOAD = Payload(b"")


class EagerCopies:
    """Borrows a slot or a staging buffer for each payload that needs one. It owns nothing.

    Host memory in a few pieces needs neither. Many pieces there, a device that is not addressable,
    or a wait for a buffer take a task.
    """

    def __init__(
        self,
        poller: Poller,
        host: Host,
        small: SmallCopies,
        pools: tuple[Pool[Buffer], Pool[Buffer]],
        pack: Pack,
    ) -> None:
        """The `pools` are those for sending and for receiving."""
        self._poller, self._host, self._small, self._pack = poller, host, small, pack
        self._sending, self._receiving = pools

    def room_for(self, size: int) -> Payload:
        """Memory to receive a payload in: pinned if that can be spared, so a GPU can take it."""
        if spare := self._receiving.take_spare():
            if made := spare.made:
                payload = Payload(MEMORY[made.address : made.address + size])
                payload.lie_in(made, partial(self._receiving.give, spare))
                return payload
            self._receiving.give(spare)
        return Payload(np.empty(size, np.uint8).data)

    def read(self, transfer: Transfer, side: TransferSide, done: Read) -> None:
        if side.device is self._host and side.pieces <= _FEW_PIECES:
            done(on_host(side.runs(), None), None)
        elif not self._small.start(transfer, side, None, done):
            self._through_a_buffer(transfer, side, None, done)

    def write(self, transfer: Transfer, side: TransferSide, payload: Payload, done: Done) -> None:
        """The payload must be kept until `done` is called."""
        gpu, buffer = side.device, payload.buffer
        if gpu is self._host and side.pieces <= _FEW_PIECES:
            on_host(side.runs(), payload.data)
            return done(None)

        def written(_: object, error: Error | None) -> None:
            done(error)

        if self._small.start(transfer, side, payload.data, written):
            return payload.release()
        pinned = buffer and isinstance(gpu, Gpu) and gpu.admitted(buffer)
        if pinned and gpu.start_pack(transfer, side, buffer.address, False, done):  # type: ignore[union-attr]
            return None
        try:
            payload.move_to_heap()
        except MemoryError as error:
            return done(as_error(error))
        return self._through_a_buffer(transfer, side, payload.data, written)

    def _through_a_buffer(
        self, transfer: Transfer, side: TransferSide, data: Bytes | None, done: Read
    ) -> None:
        """Write `data` over a side, or with None read the side."""
        small, gpu = side.nbytes <= SMALL_COPY_BYTES, side.device
        pool = self._small.buffers if small else self._sending if data is None else self._receiving

        def in_task() -> None:
            self._poller.spawn(self._in_task(transfer, side, data, pool, done))

        if not isinstance(gpu, Gpu):
            in_task()
        elif small:
            self._small.copy(transfer, gpu, side, data, done, in_task)
        elif not (lent := pool.try_take(transfer)):
            in_task()
        else:
            give_back, made = partial(pool.give, lent), lent.made
            pinned = made and gpu.admitted(made)
            if not (
                made
                and pinned
                and start_in(made.address, transfer, gpu, side, data, done, give_back)
            ):
                give_back()
                in_task()

    async def _in_task(
        self,
        transfer: Transfer,
        side: TransferSide,
        data: Bytes | None,
        shared: Pool[Buffer],
        done: Read,
    ) -> None:
        read, begin, reading = list[bytes](), 0, data is None
        try:
            if not reading:
                side.check_writable()
            while begin < side.nbytes:
                end, pool = side.next_buffer(begin, side.nbytes, reading)
                async with (pool or shared).lend(transfer, size := end - begin) as buffer:
                    at = (made := await buffer.mapping()).address
                    if data is not None:
                        MEMORY[at : at + size] = memoryview(data)[begin:end]
                    await self._pack(transfer, side, begin, end, made, reading)
                    read += [ctypes.string_at(at, size)] if reading else []
                begin = end
        except Exception as error:
            done((), as_error(error))
        else:
            done(read, None)
