"""Go on with reads and writes of a socket that have moved only some of their bytes."""

import asyncio
import socket
from collections.abc import Sequence

from gpuferry._shared.compact import Bytes


async def exactly(sock: socket.socket, size: int) -> bytes:
    """Read from a non-blocking socket on the loop, never past the bytes that were asked for."""
    data = b""
    while len(data) < size:
        if not (more := await asyncio.get_running_loop().sock_recv(sock, size - len(data))):
            raise ConnectionError("it hung up")
        data += more
    return data


def without_first(pieces: Sequence[Bytes], count: int) -> list[memoryview]:
    """What is left of some pieces without their first `count` bytes."""
    for position, piece in enumerate(pieces):
        if count < len(piece):
            return [memoryview(piece)[count:], *(memoryview(it) for it in pieces[position + 1 :])]
        count -= len(piece)
    return []
