"""The eager socket's frames, and sealed records, however the bytes are cut up or changed."""

import socket
import struct
from contextlib import suppress
from unittest import mock

import numpy as np

from gpuferry._shared.framing import LARGE_FRAME
from gpuferryd.core.planning.plan import ScatterList
from gpuferryd.runtime.poller import Spin
from gpuferryd.transports.link.eager_socket import HEADER, HEARTBEAT, EagerSocket, Listener
from gpuferryd.transports.records import Ciphers
from gpuferryd.transports.staging.eager import EAGER_BYTES, Payload
from gpuferryd.transports.tcp.sealed import SealedStream


def ciphers(dialled):
    return Ciphers.derive(b"secret", b"", dialled)


def connected():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sockets = socket.create_connection(listener.getsockname()), listener.accept()[0]
    for sock in sockets:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return sockets


def heard_from(wire, step, keys=None):
    """The messages and payloads that an eager socket passes on, given so many bytes at a time."""
    (ours, theirs), heard, ended = socket.socketpair(), [], []
    ours.setblocking(False)
    listener = Listener(
        lambda size: Payload(np.empty(size, np.uint8).data),
        lambda message, payload: heard.append((message, bytes(payload.data))),
        ended.append,
    )
    eager = EagerSocket(ours, mock.NonCallableMock(), Spin(0, 0), listener, keys, True)
    with theirs:
        for at in range(0, len(wire), step):
            theirs.sendall(wire[at : at + step])
            while not ended and has_input(ours):
                eager._readable()
            if ended:
                break
    eager.close()
    return heard


def has_input(sock):
    with suppress(BlockingIOError):
        return sock.recv(1, socket.MSG_PEEK)


def eager(data):
    """It takes the frames' sizes, and hears just the frames that a plain reading finds."""
    wire, expected = b"", []
    for size, extra in HEADER.iter_unpack(data[: min(len(data), 64) & -8]):
        wire += HEADER.pack(size, extra)
        if (size or extra) and not (0 < size <= LARGE_FRAME and extra <= EAGER_BYTES):
            wire += HEADER.pack(1, 0) + b"x"
            break
        body = np.random.default_rng(len(wire)).bytes(size + extra)
        expected += [(body[:size], body[size:])] if size else []
        wire += body
    step = max(1 + sum(data[-1:]) ** 2, len(wire) // 200)
    assert heard_from(wire, min(step, 1 << 16)) == expected


def edited(wire, edits):
    """Each four bytes flip some bits, cut some bytes out, or repeat some."""
    wire = bytearray(wire)
    for kind, place, amount in struct.iter_unpack("<BHB", edits[: len(edits) & -4]):
        at = place % (len(wire) or 1)
        if kind % 3 == 0 and wire:
            wire[at] ^= amount
        else:
            wire[at : at + amount] = wire[at : at + amount] * (2 * (kind % 3 - 1))
    return bytes(wire)


_SENT = [(b"\0one", b""), (b"two", b"p" * 90), (b"\0three", b"q" * 40_000), (b"four", b"")]


def sealed_eager(data):
    """It takes edits to the wire. What is heard is what was sent, in order, up to some point."""
    wire, seal = HEARTBEAT, ciphers(True).outward.seal
    for message, payload in _SENT:
        wire += (header := HEADER.pack(len(message), len(payload)))
        for clear in filter(None, (message, payload)):
            wire += seal(header, clear, memoryview(bytearray(len(clear) + 16)))
    heard = heard_from(changed := edited(wire, data), 997 + sum(data[-1:]), ciphers(False))
    assert heard == (_SENT if changed == wire else _SENT[: len(heard)])


def sealed_window(data):
    """Likewise: no byte lands unless it is the one that was sealed, and in its place."""
    memory, granted = np.zeros(64, np.uint8), np.r_[3:10, 20:21, 40:60]
    pieces = [ScatterList(memory.ctypes.data + at, n) for at, n in ((3, 7), (20, 1), (40, 20))]
    wire, seal, clear = b"", ciphers(True).outward.seal, bytes(range(1, 29))
    for record in clear[:5], clear[5:]:
        wire += (header := struct.pack("<QI", 7, len(record)))
        wire += seal(header, record, memoryview(bytearray(64)))
    ours, theirs = connected()
    stream = SealedStream(ours, 5, ciphers(False))
    with theirs:
        theirs.sendall(changed := edited(wire, data))
        theirs.shutdown(socket.SHUT_WR)
        try:
            stream.receive(7, pieces)
        except ConnectionError:
            assert not changed.startswith(wire)
            assert memory[granted].tobytes() in (bytes(28), clear[:5] + bytes(23))
        else:
            assert memory[granted].tobytes() == clear
        stream.close()
    assert not np.delete(memory, granted).any()


_EDITS = [b"", b"\0\x20\0\1", b"\1\x08\0\x1c", b"\2\x08\0\x1c"]
TARGETS = {
    "eager": (
        eager,
        None,
        [HEADER.pack(9, 0) + HEARTBEAT + HEADER.pack(40, 300_000) * 2 + b"\xff"],
    ),
    "sealed-eager": (sealed_eager, None, _EDITS),
    "sealed-window": (sealed_window, None, _EDITS),
}
