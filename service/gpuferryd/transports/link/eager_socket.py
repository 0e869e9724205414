"""A link's socket for compact frames, and for eager payloads too large for its message socket.

The loop itself moves them, with no thread and few copies of its own. They have a socket to
themselves so that grants never wait behind them.
"""

import errno
import io
import os
import socket
import struct
from collections.abc import Callable, Iterable, Sequence, Sized
from time import perf_counter
from typing import NamedTuple

import numpy as np

from gpuferry._shared.compact import Bytes
from gpuferry._shared.framing import LARGE_FRAME
from gpuferry._shared.spinning import YIELD_EVERY
from gpuferryd.core.memory.device import SMALL_COPY_BYTES
from gpuferryd.runtime.poller import Poller, Spin
from gpuferryd.runtime.sockets import without_first
from gpuferryd.transports.records import TAG_BYTES, Ciphers
from gpuferryd.transports.staging.eager import EAGER_BYTES, Payload
from gpuferryd.transports.staging.inline import PinnedInbox
from gpuferryd.transports.staging.small import INBOX_BYTES

#: The sizes of a message and of the payload after it.
HEADER = struct.Struct("<II")
HEARTBEAT = HEADER.pack(0, 0)
_HEADER_BYTES = HEADER.size
# A peer with this much unread has stopped reading: no dialer has half as much unanswered.
_MOST_UNSENT = 8 * EAGER_BYTES
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)
# A sandbox may answer `sendfile` with one of these, though the socket is sound.
_REFUSALS = errno.ENOSYS, errno.EPERM, errno.EINVAL
_NO_MEMORY = "this daemon is out of memory for an eager payload"


class Listener(NamedTuple):
    """What an eager socket needs from its link."""

    #: Gives the memory to receive a payload of some size in.
    room_for: Callable[[int], Payload]
    #: Takes a serialized message and its payload.
    hear: Callable[[bytes, Payload], None]
    #: Takes the reason for which the link must end.
    close: Callable[[str], None]
    #: Is tried before `hear`. It takes a compact frame, its payload's bytes, which it must not
    #: keep, and their address if they are pinned, or else 0. Returns whether it has dealt with it.
    hear_at_once: Callable[[bytes, memoryview, int], bool] = lambda frame, data, pinned_at: False
    #: To read into when that is free, in place of the socket's own inbox.
    pinned_inbox: PinnedInbox | None = None
    #: If only answers arrive: what awaits one. While that is empty, polling would be of no use.
    awaited: Sized = (True,)


class _Arriving(NamedTuple):
    """A frame that is sealed, or too large for the inbox."""

    header: bytes
    message: memoryview
    #: Where its payload arrives. Unless that is sealed, this is the data of `payload`.
    body: memoryview
    payload: Payload


class EagerSocket:
    """Owns a socket, what waits to be sent, and the payload that is arriving, until `close`.

    The loop watches the socket. While traffic lasts the poller also polls it, which is quicker.
    """

    def __init__(
        self,
        sock: socket.socket,
        poller: Poller,
        spin: Spin,
        listener: Listener,
        ciphers: Ciphers | None,
        seals_payloads: bool,
    ) -> None:
        """With `ciphers`, messages and small payloads are sealed, as on the message socket."""
        self._sock, self._poller, self._loop, self._listener = sock, poller, poller.loop, listener
        self._ciphers, self._awaited = ciphers, listener.awaited
        #: Whether `write_file` may be called.
        self.takes_files = not ciphers
        self._largest_sealed = EAGER_BYTES if seals_payloads else SMALL_COPY_BYTES
        self._unsent = bytearray()
        self._can_send, self._closed = True, False
        #: When a byte last arrived, on the loop's clock.
        self.heard = self._loop.time()
        #: A small frame is used where it arrives. A larger payload goes on into memory of its own.
        self._inbox = self._own_inbox = _new(INBOX_BYTES)
        self._pinned = listener.pinned_inbox or PinnedInbox()  # A new one has no memory.
        #: The inbox begins with so many bytes of a frame.
        self._held = 0
        #: `next_frame_is` has left those bytes there, so they may be whole frames.
        self._unheard = False
        self._arriving: _Arriving | None = None
        #: The parts of that frame which have yet to be filled.
        self._missing: list[memoryview] = []
        self._spin = spin
        #: Gives None where `recv_into` would raise, which takes longer than the system call.
        self._read_into = io.FileIO(sock.fileno(), closefd=False).readinto
        self._loop.add_reader(sock.fileno(), self._readable)

    # Sending.

    def send(self, message: bytes, payload: Sequence[Bytes], size: int) -> None:
        """The payload, of `size` bytes, is not used after this returns."""
        self.write(message, payload, size)
        self.expect_answer()

    def write(self, message: bytes, payload: Sequence[Bytes], size: int) -> None:
        """`send`, for a caller that goes on to `next_frame_is` or `expect_answer`."""
        header = HEADER.pack(len(message), size)
        try:
            if ciphers := self._ciphers:
                seal = ciphers.outward.seal
                message = bytes(seal(header, message, _new(len(message) + TAG_BYTES)))
                if 0 < size <= self._largest_sealed:
                    whole = payload[0] if len(payload) == 1 else b"".join(payload)
                    payload = [seal(header, whole, _new(size := size + TAG_BYTES))]
            pieces = [header + message, *payload]
            if self._unsent:
                sent = 0
            elif payload:
                sent = self._send(self._sock.sendmsg, pieces, (), _NO_SIGNAL)
            else:  # A quicker call.
                sent = self._send(self._sock.send, pieces[0], _NO_SIGNAL)
            if sent < _HEADER_BYTES + len(message) + size:
                self._send_later(without_first(pieces, sent))
        except MemoryError:  # Part of the frame may have left, so no other can follow it.
            self._fail(_NO_MEMORY)

    def write_file(self, descriptor: int, offset: int, frame: memoryview) -> None:
        """`write` a whole frame that lies in a file, and must not change until the peer has it.

        `frame` views the same bytes.
        """
        size, target = len(frame), self._sock.fileno()
        sent = 0 if self._unsent else self._send(os.sendfile, target, descriptor, offset, size)
        try:
            if sent < size:
                self._send_later([frame[sent:]])
        except MemoryError:
            self._fail(_NO_MEMORY)

    def beat(self) -> None:
        if not self._unsent:
            sent = self._send(self._sock.send, HEARTBEAT, _NO_SIGNAL)
            if sent < _HEADER_BYTES:
                self._send_later([HEARTBEAT[sent:]])

    def _send(self, call: Callable[..., int], *arguments: object) -> int:
        """Make a system call that sends, and return how many bytes it took."""
        try:
            return call(*arguments) if self._can_send else 0
        except BlockingIOError:
            return 0
        except OSError as error:
            if call is os.sendfile and error.errno in _REFUSALS:
                self.takes_files = False
            else:
                self._fail(f"the connection has closed ({error})")
            return 0

    def _send_later(self, pieces: Iterable[Bytes]) -> None:
        if not self._can_send:  # Besides, uvloop refuses to watch a socket that has had an error.
            return
        # A copy, since the peer may take any time to read, and the memory must be quiet by then.
        for piece in pieces:
            self._unsent += piece
        if len(self._unsent) > _MOST_UNSENT:
            self._fail("it does not read its payloads")
        else:
            self._loop.add_writer(self._sock.fileno(), self._writable)
            self._poller.expect_events()

    def _writable(self) -> None:
        del self._unsent[: self._send(self._sock.send, self._unsent, _NO_SIGNAL)]
        if not (self._unsent and self._can_send):
            self._loop.remove_writer(self._sock.fileno())
        self._poller.expect_events()
        self._keep_polling()

    def _fail(self, reason: str) -> None:
        self._can_send = False
        # Not now: our caller may be in the middle of ending one of the link's transfers.
        self._loop.call_soon(self._listener.close, reason)

    # Receiving.

    def next_frame_is(self, expected: bytes, goes_on: Callable[[], bool]) -> bool:
        """Spin until just these bytes have come, for as long as the loop can wait and `goes_on()`.

        Whatever else comes is heard after the next `expect_answer`.
        """
        if self._held or self._arriving or self._unsent or self._ciphers or not self._can_send:
            return False
        read_into, inbox, now = self._read_into, self._own_inbox, perf_counter()
        until, yield_at = now + self._poller.time_alone(), now + YIELD_EVERY
        try:
            while (count := read_into(inbox)) is None:
                if (now := perf_counter()) > until or not goes_on():
                    return False
                if now > yield_at:
                    os.sched_yield()  # The other daemon may be waiting for this core.
                    yield_at = now + YIELD_EVERY
        except OSError as error:
            self._fail(f"the connection has closed ({error})")
            return False
        if inbox[:count] == expected:
            return True
        self._inbox, self._held, self._unheard = inbox, count, True
        return False

    def expect_answer(self) -> None:
        """Have the poller look for what follows a `write`."""
        self._poller.expect_lull()
        self._keep_polling()
        if self._unheard:  # The loop will not call for these, as they have left the socket.
            self._loop.call_soon(self.poll)

    def _keep_polling(self) -> None:
        self._poller.watch_input(self, self._spin.renew())

    def poll(self) -> bool:
        if self._closed or not (self._awaited or self._unheard):
            return False
        self._readable()  # Asking first whether there is anything would delay what there is.
        return bool(self._awaited) and perf_counter() < self._spin.until

    def arm(self) -> None:
        """The loop watches the socket all the time."""

    def _readable(self) -> None:
        """Read what has arrived, and pass on each frame that is then whole."""
        try:
            count: int | None
            if self._unheard:
                self._unheard, count = False, self._held
                self._split(count)
            elif self._arriving:
                count = self._read_rest(self._arriving)
            else:
                held, pinned = self._held, self._pinned
                if not held:
                    self._inbox = (not pinned.users and pinned.memory) or self._own_inbox
                if count := self._read_into(self._inbox[held:] if held else self._inbox):
                    self._split(held + count)
            if count is None:
                return
            if not count:
                raise ConnectionResetError("the peer has closed it")
        except BlockingIOError:
            return
        except (OSError, MemoryError) as error:
            if not self._closed:
                lost = f"the connection has closed ({error})"
                self._listener.close(lost if isinstance(error, OSError) else _NO_MEMORY)
            return
        self.heard = self._loop.time()
        if count > _HEADER_BYTES:  # Heartbeats alone must not keep an idle daemon polling.
            self._keep_polling()

    def _split(self, filled: int) -> None:
        """Go through the inbox's first `filled` bytes."""
        inbox, at = self._inbox, 0
        while filled - at >= _HEADER_BYTES and not self._closed:
            size, extra = HEADER.unpack_from(inbox, at)
            begin = at + _HEADER_BYTES
            end = (middle := begin + size) + extra
            if end <= filled and 0 < size <= LARGE_FRAME and not self._ciphers:
                at, message, data = end, inbox[begin:middle].tobytes(), inbox[middle:end]
                pinned_at = 0 if inbox is self._own_inbox else self._pinned.address + middle
                if message[0] or not self._listener.hear_at_once(message, data, pinned_at):
                    self._deliver(message, Payload(data, borrowed=True))
            elif end == begin:
                at = end  # A heartbeat.
            elif not (0 < size <= LARGE_FRAME and extra <= EAGER_BYTES):
                raise ConnectionError("it sent an eager frame of the wrong size")
            elif self._ciphers or end - at > INBOX_BYTES:
                arriving = self._expect(inbox[at:begin].tobytes(), size, extra)
                at = begin + self._fill(arriving, inbox[begin:filled])
            elif more := self._read_into(inbox[filled:]):  # The rest of it will fit the inbox.
                filled += more
            else:
                break
        self._held = filled - at
        if self._held and at:
            # Not within the pinned inbox, whose start a late copy may still be reading.
            self._inbox = self._own_inbox
            self._inbox[: self._held] = inbox[at:filled]
        if self._held and self._inbox is not self._own_inbox and not self._closed:
            self._pinned.users.add(self)
        else:
            self._pinned.users.discard(self)

    def _expect(self, header: bytes, size: int, extra: int) -> _Arriving:
        """Make room for the frame that has this header."""
        tag = TAG_BYTES if self._ciphers else 0
        message = _new(size + tag)
        sealed = _new(extra + tag) if tag and 0 < extra <= self._largest_sealed else None
        small = extra <= SMALL_COPY_BYTES
        payload = Payload(_new(extra)) if small else self._listener.room_for(extra)
        self._arriving = _Arriving(header, message, sealed or memoryview(payload.data), payload)
        self._missing = [message, self._arriving.body]
        return self._arriving

    def _fill(self, arriving: _Arriving, data: memoryview) -> int:
        """Add what has been read into the inbox. Returns how much of that was the frame's."""
        used = 0
        for part in self._missing:
            count = min(len(part), len(data) - used)
            part[:count] = data[used : (used := used + count)]
        self._advance(arriving, used)
        return used

    def _read_rest(self, arriving: _Arriving) -> int:
        count = self._sock.recvmsg_into(self._missing)[0]
        self._advance(arriving, count)
        return count

    def _advance(self, arriving: _Arriving, count: int) -> None:
        self._missing = without_first(self._missing, count)
        if self._missing:
            return
        header, message, body, payload = arriving
        if ciphers := self._ciphers:
            sealed, message = message, _new(len(message) - TAG_BYTES)
            ciphers.inward.open(header, sealed, message)
            if len(body) > len(payload.data):
                ciphers.inward.open(header, body, memoryview(payload.data))
        self._arriving, frame = None, message.tobytes()
        if frame[0] or not self._listener.hear_at_once(frame, memoryview(payload.data), 0):
            self._deliver(frame, payload)
        else:
            payload.release()

    def _deliver(self, message: bytes, payload: Payload) -> None:
        try:
            self._listener.hear(message, payload)
        finally:
            payload.handed_over()

    def close(self) -> None:
        self._can_send, self._closed = False, True
        self._loop.remove_reader(self._sock.fileno())
        self._loop.remove_writer(self._sock.fileno())
        # With a reset, so that bytes still queued here are dropped rather than delivered late.
        self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._sock.close()
        self._unsent.clear()
        self._pinned.users.discard(self)
        if self._arriving:
            self._arriving.payload.release()
        self._arriving, self._missing = None, []
        del self._listener  # It refers back to us.


def _new(size: int) -> memoryview:
    return np.empty(size, np.uint8).data
