"""A link's socket for eager payloads that are too large for its message socket.

The loop itself moves them, with no thread and mostly with no copy of its own. They have a socket to
themselves so that grants and small transfers never wait behind them.
"""

import socket
import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpuferry._shared.framing import LARGE_FRAME
from gpuferryd.runtime.poller import Poller
from gpuferryd.transports.records import TAG_BYTES, Ciphers
from gpuferryd.transports.staging.eager import EAGER_BYTES, Payload
from gpuferryd.transports.staging.small import Bytes

#: The sizes of a message and of the payload after it.
HEADER = struct.Struct("<II")
HEARTBEAT = HEADER.pack(0, 0)
# A peer with this much unread has stopped reading: no dialer has half as much unanswered.
_MOST_UNSENT = 8 * EAGER_BYTES
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)


class Listener(NamedTuple):
    """What an eager socket needs from its link."""

    #: Gives the memory to receive a payload of some size in.
    room_for: Callable[[int], Payload]
    #: Takes a serialized message and its payload.
    hear: Callable[[bytes, Payload], None]
    #: Takes the reason for which the link must end.
    close: Callable[[str], None]


class EagerSocket:
    """Owns a socket, what waits to be sent, and the payload that is arriving, until `close`."""

    def __init__(
        self,
        sock: socket.socket,
        poller: Poller,
        listener: Listener,
        ciphers: Ciphers | None,
        seals_payloads: bool,
    ) -> None:
        """With `ciphers`, messages are sealed, since they hold tokens."""
        self._sock, self._poller, self._loop, self._listener = sock, poller, poller.loop, listener
        self._ciphers, self._payload_ciphers = ciphers, ciphers if seals_payloads else None
        self._unsent: deque[memoryview] = deque()
        self._can_send = True
        #: When a byte last arrived, on the loop's clock.
        self.heard = self._loop.time()
        # A frame arrives in two steps, each filling `_missing`: its header, and then the rest.
        self._header = memoryview(bytearray(HEADER.size))
        self._missing = [self._header]
        self._rest: tuple[memoryview, memoryview] = self._header, self._header
        self._payload: Payload | None = None
        self._loop.add_reader(sock.fileno(), self._readable)

    # Sending.

    def send(self, message: bytes, payload: Sequence[Bytes], size: int) -> None:
        """The payload, of `size` bytes, is not used after this returns."""
        header = HEADER.pack(len(message), size)
        if ciphers := self._ciphers:
            message = bytes(ciphers.outward.seal(header, message, _new(len(message) + TAG_BYTES)))
        if ciphers := self._payload_ciphers:
            whole = payload[0] if len(payload) == 1 else b"".join(payload)
            payload = [ciphers.outward.seal(header, whole, _new(size + TAG_BYTES))]
        self._write([header + message, *payload])

    def beat(self) -> None:
        if not self._unsent:
            self._write([HEARTBEAT])

    def _write(self, pieces: list[Bytes]) -> None:
        sent = self._send(pieces) if self._can_send and not self._unsent else 0
        # After a failed send too: uvloop refuses to watch a socket that has had an error.
        if not self._can_send or not (rest := _after(pieces, sent)):
            return
        # A copy, since the peer may take any time to read, and the memory must be quiet by then.
        self._unsent.append(memoryview(b"".join(rest)))
        if sum(map(len, self._unsent)) > _MOST_UNSENT:
            self._fail("it does not read its payloads")
        else:
            self._loop.add_writer(self._sock.fileno(), self._writable)

    def _send(self, pieces: Sequence[Bytes]) -> int:
        try:
            return self._sock.sendmsg(pieces, (), _NO_SIGNAL)
        except BlockingIOError:
            return 0
        except OSError as error:
            self._fail(f"the connection has closed ({error})")
            return 0

    def _writable(self) -> None:
        first = self._unsent.popleft()
        self._unsent.extendleft(_after([first], self._send([first])))
        if not self._unsent:
            self._loop.remove_writer(self._sock.fileno())
        self._poller.expect_events()
        self._poller.stay_awake()

    def _fail(self, reason: str) -> None:
        self._can_send = False
        # Not now: our caller may be in the middle of ending one of the link's transfers.
        self._loop.call_soon(self._listener.close, reason)

    # Receiving.

    def _readable(self) -> None:
        """Read as much as has arrived, up to the end of one frame."""
        try:
            while count := self._sock.recvmsg_into(self._missing)[0]:
                self.heard, self._missing = self._loop.time(), _after(self._missing, count)
                if self._missing:
                    break
                if self._payload:
                    self._deliver(self._payload)
                    break
                if not self._expect_rest():
                    return
            else:
                raise ConnectionResetError("the peer has closed it")
        except BlockingIOError:
            pass
        except OSError as error:
            self._listener.close(f"the connection has closed ({error})")
            return
        self._poller.hurry()

    def _expect_rest(self) -> bool:
        """Make room for the frame whose header has arrived. False if it was only a heartbeat."""
        size, extra = HEADER.unpack(self._header)
        if not (size or extra):
            self._missing = [self._header]
            return False
        if not (0 < size <= LARGE_FRAME and extra <= EAGER_BYTES):
            raise ConnectionError("it sent an eager frame of the wrong size")
        self._payload = self._listener.room_for(extra) if extra else Payload(_new(0))
        message = memoryview(bytearray(size + (TAG_BYTES if self._ciphers else 0)))
        payload = _new(extra + TAG_BYTES) if self._payload_ciphers else self._payload.data
        self._rest = message, memoryview(payload)
        self._missing = list(self._rest)
        return True

    def _deliver(self, payload: Payload) -> None:
        (message, arrived), header = self._rest, self._header.tobytes()
        if ciphers := self._ciphers:
            sealed, message = message, _new(len(message) - TAG_BYTES)
            ciphers.inward.open(header, sealed, message)
        if ciphers := self._payload_ciphers:
            ciphers.inward.open(header, arrived, memoryview(payload.data))
        self._payload, self._missing, self._rest = None, [self._header], (self._header,) * 2
        try:
            self._listener.hear(message.tobytes(), payload)
        finally:
            if not payload.kept:
                payload.release()

    def close(self) -> None:
        self._can_send = False
        self._loop.remove_reader(self._sock.fileno())
        self._loop.remove_writer(self._sock.fileno())
        # With a reset, so that bytes still queued here are dropped rather than delivered late.
        self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._sock.close()
        self._unsent.clear()
        if self._payload:
            self._payload.release()
        del self._listener  # It refers back to us.


def _new(size: int) -> memoryview:
    return np.empty(size, np.uint8).data


def _after(pieces: Sequence[Bytes], count: int) -> list[memoryview]:
    """What is left of some pieces without their first `count` bytes."""
    for position, piece in enumerate(pieces):
        if count < len(piece):
            return [memoryview(piece)[count:], *(memoryview(it) for it in pieces[position + 1 :])]
        count -= len(piece)
    return []
