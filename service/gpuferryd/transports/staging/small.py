"""Pass a few bytes through host memory, with no task where one piece allows."""

import asyncio
import ctypes
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any, TypeAlias

from gpuferry.errors import Error
from gpuferryd.core.memory.device import Buffer, Done, Gpu, Host, Mapping, admit, check_writable
from gpuferryd.core.planning.half import TransferSide
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.failures import as_error
from gpuferryd.runtime.poller import Poller

SMALL = 32 << 10
_SLOTS, _BUFFERS = 64, 32
_RETRY_SECONDS = 60
#: All the memory that small copies use.
SMALL_BYTES = (_SLOTS + _BUFFERS) * SMALL

#: Takes the bytes that were read, if any, and the failure.
Copied: TypeAlias = Callable[[bytes, Error | None], None]
Pack: TypeAlias = Callable[[Transfer, TransferSide, int, int, Mapping, bool], Awaitable[None]]


class SmallCopies:
    def __init__(self, poller: Poller, host: Host, pack: Pack) -> None:
        self._poller, self._host, self._pack = poller, host, pack
        self._buffers = Pool(Buffer(host, SMALL) for _ in range(_BUFFERS))
        #: Slots for single pieces of GPU memory, and the offsets of those that are free.
        self._slots, self._making = Buffer(host, _SLOTS * SMALL), asyncio.Lock()
        self._free = list(range(0, _SLOTS * SMALL, SMALL))
        self._pin_at = 0.0
        #: Those that wait for a slot: all of one flow and GPU, since a line knows no fairness.
        self._line: OrderedDict[Transfer, tuple[TransferSide, bytes | None, Copied]] = OrderedDict()
        self._in_line: object = None

    @property
    def used_bytes(self) -> int:
        return (_SLOTS - len(self._free) + self._buffers.lent) * SMALL

    def copy(
        self, transfer: Transfer, side: TransferSide, data: bytes | None, done: Copied
    ) -> None:
        """Write `data` over a side of at most `SMALL` bytes, or with None read the side."""
        if not side.piece or side.served:
            self._poller.spawn(self._in_task(transfer, side, data, done))
            return
        gpu: Any = side.piece[0].device
        if gpu is self._host:
            address = side.piece[1]
            if data is not None:
                ctypes.memmove(address, data, side.nbytes)
            done(ctypes.string_at(address, side.nbytes) if data is None else b"", None)
        elif not (self._slots.made and gpu.admitted(self._slots.made)):
            self._poller.spawn(self._after_pinning(gpu, transfer, side, data, done))
        elif self._free and not self._line:
            self._in_slot(transfer, side, data, done)
        elif self._line and self._in_line != (transfer.flow(), gpu):
            self._poller.spawn(self._in_task(transfer, side, data, done))
        else:
            self._in_line, self._line[transfer] = (transfer.flow(), gpu), (side, data, done)
            transfer.on_stop = lambda why: self._poller.defer(lambda: self._drop(transfer, why))

    def _drop(self, transfer: Transfer, error: Error) -> None:
        if waiting := self._line.pop(transfer, None):
            waiting[2](b"", error)

    async def _pin(self, gpu: Gpu) -> None:
        async with self._making:
            await admit(gpu, await self._slots.mapping())

    async def _after_pinning(
        self, gpu: Gpu, transfer: Transfer, side: TransferSide, data: bytes | None, done: Copied
    ) -> None:
        try:
            await self._pin(gpu)
            transfer.check()
        except Exception as error:
            done(b"", as_error(error))
        else:
            self.copy(transfer, side, data, done)

    def _in_slot(
        self, transfer: Transfer, side: TransferSide, data: bytes | None, done: Copied
    ) -> None:
        assert side.piece
        assert self._slots.made
        gpu: Any = side.piece[0].device
        address, size, offset = side.piece[1], side.nbytes, self._free.pop()
        slot = self._slots.made.address + offset

        def copied(error: Error | None) -> None:
            read = ctypes.string_at(slot, size) if data is None and not error else b""
            self._release(offset)
            done(read, error)

        if data is None:
            gpu.start_copy(transfer, slot, address, size, copied)
        else:
            ctypes.memmove(slot, data, size)
            gpu.start_copy(transfer, address, slot, size, copied, True)

    def bounce(self, transfer: Transfer, gpu: Gpu, write_at: int, read_at: int, done: Done) -> bool:
        """Start a copy within a GPU by way of a slot. False if none is at hand."""
        if not (self._slots.made and gpu.admitted(self._slots.made)):
            if perf_counter() > self._pin_at:
                self._pin_at = perf_counter() + _RETRY_SECONDS
                self._poller.spawn(self._pin(gpu))
            return False
        if not self._free:
            return False
        size, offset = transfer.nbytes, self._free.pop()
        slot = self._slots.made.address + offset

        def end(error: Error | None) -> None:
            self._release(offset)
            done(error)

        def turn(error: Error | None) -> None:
            if error:
                end(error)
            else:
                gpu.start_copy(transfer, write_at, slot, size, end, True)

        return gpu.start_copy(transfer, slot, read_at, size, turn)

    def _release(self, offset: int) -> None:
        self._free.append(offset)
        if self._line:  # Later, so that no copy starts inside another's ending.
            self._poller.defer(self._advance)

    def _advance(self) -> None:
        while self._line and self._free:
            transfer, (side, data, done) = self._line.popitem(last=False)
            transfer.on_stop = None
            if transfer.failure:
                done(b"", transfer.failure)
            else:
                self._in_slot(transfer, side, data, done)

    async def _in_task(
        self, transfer: Transfer, side: TransferSide, data: bytes | None, done: Copied
    ) -> None:
        read, begin, reading = b"", 0, data is None
        try:
            check_writable(() if reading else side.mappings)
            while begin < side.nbytes:
                end, owner = side.stretch(begin, side.nbytes)
                pool = owner.slots(reading) if owner else self._buffers
                async with pool.lend(transfer, end - begin) as buffer:
                    made = await buffer.mapping()
                    if data is not None:
                        ctypes.memmove(made.address, data[begin:end], end - begin)
                    await self._pack(transfer, side, begin, end, made, reading)
                    read += ctypes.string_at(made.address, end - begin) if reading else b""
                begin = end
        except Exception as error:
            done(b"", as_error(error))
        else:
            done(read, None)
