"""Pinned host buffers, in pools of a fixed size, and the packing of windows into them."""

import ctypes
from collections.abc import Callable
from typing import Any, TypeAlias, cast

from gpuferry.errors import DeviceError, Error
from gpuferry.v1.ferry_pb2 import StagingStatus
from gpuferryd.core.device import Buffer, Gpu, Host, Mapping, Place, check_writable
from gpuferryd.core.half import Half
from gpuferryd.core.job import as_error
from gpuferryd.core.layout import Cut
from gpuferryd.core.owner import Served
from gpuferryd.core.polling import Poller
from gpuferryd.core.scheduling import Pool
from gpuferryd.core.transfer import Transfer
from gpuferryd.settings import MIB, Settings

LARGE, SMALL = 14 * MIB, 32 << 10
_SMALL_BUFFERS = 64

#: Takes the bytes that were read, if any, and the failure.
Copied: TypeAlias = Callable[[bytes, Error | None], None]


class Staging:
    def __init__(self, settings: Settings, poller: Poller, host: Host) -> None:
        self._poller, self.host = poller, host
        self.width = (settings.staging_bytes - _SMALL_BUFFERS * SMALL) // (2 * LARGE)
        # Apart, or two nodes that put to each other could each wait for the other's buffers.
        self.sending = Pool(Buffer(host, LARGE) for _ in range(self.width))
        self.receiving = Pool(Buffer(host, LARGE) for _ in range(self.width))
        #: For receiving buffers that wait on another node's owner, which may stall.
        self.served_turns = Pool([None] * max(1, self.width // 2))
        self._small = Pool(Buffer(host, SMALL) for _ in range(_SMALL_BUFFERS))

    def status(self) -> list[StagingStatus]:
        pools = (
            ("sending", self.sending, LARGE),
            ("receiving", self.receiving, LARGE),
            ("small", self._small, SMALL),
        )
        return [
            StagingStatus(pool=name, used_bytes=pool.lent * size, limit_bytes=pool.size * size)
            for name, pool, size in pools
        ]

    async def pack(
        self, transfer: Transfer, half: Half, begin: int, end: int, buffer: Mapping, outward: bool
    ) -> None:
        """Copy a window into a buffer, or unless `outward` out of it."""
        at = buffer.address
        for place, cut in half.cuts(begin, end):
            await self.pack_cut(transfer, place, cut, buffer, at, outward)
            at += cut.size

    async def pack_cut(
        self, transfer: Transfer, place: Place, cut: Cut, buffer: Mapping, at: int, outward: bool
    ) -> None:
        packed = Cut(at, cut.size)
        if isinstance(place, Served):
            assert at == buffer.address
            await place.pack(transfer, cut, buffer, outward)
        elif place is self.host:
            await self.host.copy(transfer, *((cut, packed) if outward else (packed, cut)))
        else:
            await admit(gpu := cast(Gpu, place), buffer)
            if outward:
                await gpu.send(transfer, cut, packed.runs())
            else:
                await gpu.fetch(transfer, packed.runs(), cut)

    def copy_small(
        self,
        transfer: Transfer,
        half: Half,
        data: bytes | None,
        done: Copied,
    ) -> None:
        """Write `data` over a half of at most `SMALL` bytes, or with None read the half."""
        size = half.nbytes
        if half.piece and not half.served:
            gpu: Any = half.piece[0].device
            address = half.piece[1]
            if gpu is self.host:
                if data is not None:
                    ctypes.memmove(address, data, size)
                done(ctypes.string_at(address, size) if data is None else b"", None)
                return
            if buffer := self._small.try_take(transfer):
                if (made := buffer.made) and gpu.admitted(made):

                    def copied(error: Error | None) -> None:
                        read = ctypes.string_at(made.address, size) if data is None else b""
                        self._small.give(buffer)
                        done(read, error)

                    if data is None:
                        gpu.start_copy(transfer, made.address, address, size, copied)
                    else:
                        ctypes.memmove(made.address, data, size)
                        gpu.start_copy(transfer, address, made.address, size, copied)
                    return
                self._small.give(buffer)
        self._poller.spawn(self._copy_small(transfer, half, data, done))

    async def _copy_small(
        self,
        transfer: Transfer,
        half: Half,
        data: bytes | None,
        done: Copied,
    ) -> None:
        read, begin, reading = b"", 0, data is None
        try:
            check_writable(() if reading else half.mappings)
            while begin < half.nbytes:
                end, owner = half.stretch(begin, half.nbytes)
                pool = owner.slots(reading) if owner else self._small
                async with pool.lend(transfer, end - begin) as buffer:
                    made = await buffer.mapping()
                    if data is not None:
                        ctypes.memmove(made.address, data[begin:end], end - begin)
                    await self.pack(transfer, half, begin, end, made, outward=reading)
                    read += ctypes.string_at(made.address, end - begin) if reading else b""
                begin = end
        except Exception as error:
            done(b"", as_error(error))
        else:
            done(read, None)


async def admit(gpu: Gpu, buffer: Mapping) -> None:
    if closed := await gpu.admit(buffer):
        buffer.admissions.clear()  # The buffer outlives this transfer, so let others retry.
        raise DeviceError(f"staging: {closed}")
