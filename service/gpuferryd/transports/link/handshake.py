"""How a socket proves that it belongs to a link. `peer.proto` describes the bytes."""

import asyncio
import enum
import hmac
import secrets
import socket
import struct
from collections.abc import Callable

from gpuferryd.runtime.sockets import exactly
from gpuferryd.transports.records import Ciphers

_MAGIC = b"gpuferry"
_HELLO = struct.Struct("<8s16sBI16s")
_NONCE, _PROOF = 16, 32


class Role(enum.IntEnum):
    """What a socket carries: messages, windows to the accepter or the dialer, or eager payloads."""

    MESSAGES = 0
    TO_OWNER = 1
    TO_DIALER = 2
    EAGER = 3


async def dial(
    host: str, port: int, link: bytes, secret: bytes, role: Role, number: int
) -> tuple[socket.socket, Ciphers]:
    loop = asyncio.get_running_loop()
    sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await loop.sock_connect(sock, (host, port))
        said = _HELLO.pack(_MAGIC, link, role, number, secrets.token_bytes(_NONCE))
        await loop.sock_sendall(sock, said)
        said += await exactly(sock, _NONCE)
        await loop.sock_sendall(sock, hmac.digest(secret, b"dialer" + said, "sha256"))
        await _expect(sock, secret, b"owner" + said)
    except BaseException:
        sock.close()
        raise
    return sock, Ciphers.derive(secret, said, dialled=True)


async def answer(
    sock: socket.socket, first: bytes, secret_of: Callable[[bytes], bytes | None]
) -> tuple[bytes, Role, int, Ciphers]:
    """The link, role, number and ciphers of a socket whose `first` bytes have been read."""
    loop = asyncio.get_running_loop()
    if first != _MAGIC:
        raise ConnectionError("it is not a gpuferry daemon")
    said = first + await exactly(sock, _HELLO.size - len(first))
    _, link, role, number, _ = _HELLO.unpack(said)
    secret = secret_of(link)
    if secret is None or role > max(Role):
        raise ConnectionError("it names no link of ours")
    nonce = secrets.token_bytes(_NONCE)
    await loop.sock_sendall(sock, nonce)
    await _expect(sock, secret, b"dialer" + said + nonce)
    await loop.sock_sendall(sock, hmac.digest(secret, b"owner" + said + nonce, "sha256"))
    return link, Role(role), number, Ciphers.derive(secret, said + nonce, dialled=False)


async def _expect(sock: socket.socket, secret: bytes, message: bytes) -> None:
    if not hmac.compare_digest(await exactly(sock, _PROOF), hmac.digest(secret, message, "sha256")):
        raise ConnectionError("it does not know the link's secret")
