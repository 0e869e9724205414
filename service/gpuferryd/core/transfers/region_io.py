"""Read and write a region's bytes on behalf of a client that cannot map it."""

import ctypes

from gpuferry.errors import LimitExceeded
from gpuferryd.core.clients.client import Client
from gpuferryd.core.memory.device import Buffer, Host
from gpuferryd.core.memory.regions import Access
from gpuferryd.core.planning.plan import Piece, ScatterList, checked_part, checked_piece
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.transfer import UNREPORTED, Transfer

READ_CHUNK = 2 << 20
_BUFFER = 4 << 20


class RegionIo:
    """Owns two host buffers, for the life of the daemon, that all such bytes pass through."""

    def __init__(self, host: Host) -> None:
        self._buffers = Pool(Buffer(host, _BUFFER) for _ in range(2))

    async def read(
        self, client: Client, access: Access, part: int, offset: int, length: int | None
    ) -> tuple[bytes, int]:
        """One chunk, and how many bytes remain. No `length` means to the end of the part."""
        spec = checked_part(access.shape, part, offset, length or 0).spec
        length = spec.nbytes - offset if length is None else length
        if not (size := min(length, READ_CHUNK)):
            return b"", 0
        piece = checked_piece(access.shape, part, offset, size)
        return await self._move(client, access, piece, None), length - size

    async def write(
        self, client: Client, access: Access, part: int, offset: int, data: bytes
    ) -> None:
        if len(data) >= _BUFFER:
            raise LimitExceeded(f"data: a chunk must be under 4 MiB, not {len(data)} bytes")
        checked_part(access.shape, part, offset, len(data))
        if data:
            piece = checked_piece(access.shape, part, offset, len(data))
            piece.check_writable()
            await self._move(client, access, piece, data)

    async def _move(
        self, client: Client, access: Access, piece: Piece, data: bytes | None
    ) -> bytes:
        """Write `data` over a piece, or with None read it."""
        device, reading, read = piece.mapping.device, data is None, b""
        # As a transfer, it takes fair turns and keeps the region mapped. Nobody is told its end.
        (transfer := Transfer(client.flows)).use([access])
        try:
            with client.budgets.queued_bytes.held(piece.size):
                for at in range(0, piece.size, device.largest_window):
                    size = min(device.largest_window, piece.size - at)
                    window = ScatterList(piece.address + at, size)
                    pool = device.staging(reading) or self._buffers
                    async with pool.lend(transfer, size) as lent:
                        buffer = await lent.mapping()
                        if data is not None:
                            ctypes.memmove(buffer.address, data[at : at + size], size)
                        await device.pack(transfer, window, buffer, buffer.address, reading)
                        read += ctypes.string_at(buffer.address, size) if reading else b""
            return read
        finally:
            transfer.release(UNREPORTED)
