"""Read or write the few bytes of an eager transfer, with no task where one piece allows."""

import ctypes
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from gpuferry.errors import Error
from gpuferryd.core.device import Buffer, Host, Mapping, check_writable
from gpuferryd.core.half import Half
from gpuferryd.core.job import as_error
from gpuferryd.core.polling import Poller
from gpuferryd.core.scheduling import Pool
from gpuferryd.core.transfer import Transfer

SMALL, SMALL_BUFFERS = 32 << 10, 64

#: Takes the bytes that were read, if any, and the failure.
Copied: TypeAlias = Callable[[bytes, Error | None], None]
Pack: TypeAlias = Callable[[Transfer, Half, int, int, Mapping, bool], Awaitable[None]]


class SmallCopies:
    def __init__(self, poller: Poller, host: Host, pack: Pack) -> None:
        self._poller, self._host, self._pack = poller, host, pack
        self.buffers = Pool(Buffer(host, SMALL) for _ in range(SMALL_BUFFERS))
        #: Pieces that a GPU is copying, and those that wait for one of their buffers.
        self._copying = 0
        self._line: deque[tuple[Transfer, Half, bytes | None, Copied]] = deque()

    def copy(self, transfer: Transfer, half: Half, data: bytes | None, done: Copied) -> None:
        """Write `data` over a half of at most `SMALL` bytes, or with None read the half."""
        if not half.piece or half.served:
            self._poller.spawn(self._in_task(transfer, half, data, done))
        elif half.piece[0].device is self._host:
            address = half.piece[1]
            if data is not None:
                ctypes.memmove(address, data, half.nbytes)
            done(ctypes.string_at(address, half.nbytes) if data is None else b"", None)
        elif self._line or not self._on_gpu(transfer, half, data, done):
            self._line.append((transfer, half, data, done))

    def _on_gpu(self, transfer: Transfer, half: Half, data: bytes | None, done: Copied) -> bool:
        """False if it should wait for a copy to end."""
        assert half.piece
        gpu: Any = half.piece[0].device
        address, size, buffer = half.piece[1], half.nbytes, self.buffers.try_take(transfer)
        if not (buffer and (made := buffer.made) and gpu.admitted(made)):
            if buffer:
                self.buffers.give(buffer)
            elif self._copying:
                return False
            self._poller.spawn(self._in_task(transfer, half, data, done))
            return True

        def copied(error: Error | None) -> None:
            read = ctypes.string_at(made.address, size) if data is None else b""
            self._copying -= 1
            self.buffers.give(buffer)
            if self._line:
                self._poller.defer(self._advance)
            done(read, error)

        self._copying += 1
        if data is None:
            gpu.start_copy(transfer, made.address, address, size, copied)
        else:
            ctypes.memmove(made.address, data, size)
            gpu.start_copy(transfer, address, made.address, size, copied)
        return True

    def _advance(self) -> None:
        while self._line:
            transfer, _, _, done = first = self._line[0]
            if transfer.failure:
                done(b"", transfer.failure)
            elif not self._on_gpu(*first):
                return
            self._line.popleft()

    async def _in_task(
        self, transfer: Transfer, half: Half, data: bytes | None, done: Copied
    ) -> None:
        read, begin, reading = b"", 0, data is None
        try:
            check_writable(() if reading else half.mappings)
            while begin < half.nbytes:
                end, owner = half.stretch(begin, half.nbytes)
                pool = owner.slots(reading) if owner else self.buffers
                async with pool.lend(transfer, end - begin) as buffer:
                    made = await buffer.mapping()
                    if data is not None:
                        ctypes.memmove(made.address, data[begin:end], end - begin)
                    await self._pack(transfer, half, begin, end, made, reading)
                    read += ctypes.string_at(made.address, end - begin) if reading else b""
                begin = end
        except Exception as error:
            done(b"", as_error(error))
        else:
            done(read, None)
