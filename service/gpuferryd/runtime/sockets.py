"""Read from a non-blocking socket on the loop, never past the bytes that were asked for."""

import asyncio
import socket


async def exactly(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := await asyncio.get_running_loop().sock_recv(sock, size - len(data))):
            raise ConnectionError("it hung up")
        data += more
    return data
