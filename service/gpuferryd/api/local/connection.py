"""One connection to the local socket: serve its frames in fair turns, and write without blocking.

Once it has a `Bypass`, frames come that way too, and are served in the order sent.
"""

import asyncio
import os
import select
import socket
import stat
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any, Protocol

from google.protobuf.message import EncodeError, Message

from gpuferry._shared.compact import DOORBELL
from gpuferry._shared.framing import MAX_DESCRIPTORS, FrameSocket, close_all, framed
from gpuferry.errors import Error, InvalidRequest, LimitExceeded, Unavailable
from gpuferryd.api.local.bypass import Bypass, Reader
from gpuferryd.runtime.failures import as_error
from gpuferryd.runtime.large_messages import LargeMessage
from gpuferryd.runtime.poller import Poller

#: Protobuf raises either when an allocation fails.
NO_MEMORY_TO_ENCODE = MemoryError, EncodeError
# After so long, a connection's remaining frames wait until the others have had a turn.
_TURN_SECONDS = 0.002
# How long after a read we look whether it was the last that the loop will report.
_HANG_UP_SECONDS = 0.1
# The limits on a connection that has not yet said who it is.
_GREETING_SECONDS, _GREETING_BYTES = 10, 4096
# A client with this much unread is not listened to until it reads.
_UNSENT_BYTES = 8 << 20


class FrameHandler(Protocol):
    """What gives a connection's frames their meaning."""

    def serve(self, frame: bytes) -> None:
        """An exception ends the connection."""

    def collect(self, size: int) -> LargeMessage:
        """Something to receive a large frame in."""

    async def serve_large(self, message: LargeMessage) -> None: ...
    def end_of_turn(self) -> None:
        """No more frames will be served until the loop has run."""

    def extra_unread_allowed(self) -> int:
        """How much more than usual may be left unread."""

    def end(self, reason: Error) -> None:
        """No more frames will come. The handler closes the connection when it is ready to."""

    def closed(self) -> None: ...


class Connection:
    """Owns a socket, and the descriptors that have arrived on it, until `close`."""

    def __init__(
        self, sock: socket.socket, handler: FrameHandler, poller: Poller, read_timeout: float
    ) -> None:
        self._handler, self._poller, self._loop = handler, poller, poller.loop
        self._frames = FrameSocket(sock, _GREETING_BYTES, handler.collect)
        self._fd, self._read_timeout = sock.fileno(), read_timeout
        #: Frames that have been read and not served, last first.
        self._backlog: list[bytes | LargeMessage] = []
        #: While it has any reason to pause, the socket is not read.
        self._pauses: set[str] = set()
        self._closed = self._resuming = False
        #: The frames that have been served from the socket, doorbells aside.
        self._served = 0
        self.bypass: Bypass | None = None
        self._hang_up_timer: asyncio.TimerHandle | None = None
        self._close_timer = self._loop.call_later(_GREETING_SECONDS, self.close)
        self._unread_timer: asyncio.TimerHandle | None = None
        self._loop.add_reader(self._fd, self._readable)

    def greeted(self, max_frame: int = _GREETING_BYTES) -> None:
        self._close_timer.cancel()
        self._frames.max_frame = max_frame

    def open_bypass(
        self, make: Callable[[Reader], Bypass], serve_compact: Callable[[Any], None]
    ) -> None:
        """It lasts until `close_bypass`. Its compact frames do not go through the handler."""
        if not self._closed:
            handler, doorbell = self._handler, partial(self.send, framed(DOORBELL))
            reader = Reader(serve_compact, handler.serve, self.serve_turn, doorbell, handler.end)
            self.bypass = make(reader)

    # Reading.

    def _readable(self) -> None:
        handler, frames, served = self._handler, self._frames, self._served
        if not self._hang_up_timer:
            self._hang_up_timer = self._loop.call_later(_HANG_UP_SECONDS, self._check_hang_up)
        if self._resuming:
            return
        if self.bypass:
            # Before the system call, and before we may learn that the client has hung up.
            self.serve_turn()
        try:
            if not (self._backlog or self._pauses):
                self._backlog = frames.read()
                self._backlog.reverse()
                if frames.descriptors:
                    self._check_descriptors()
        except OSError:
            handler.end(Unavailable("the client has disconnected"))
        except Exception as error:
            handler.end(as_error(error))
        self.serve_turn()
        if self._served != served:
            handler.end_of_turn()

    def _check_hang_up(self) -> None:
        """Read on if the client has hung up, since the loop may not tell us again.

        A client that dies with answers unread leaves an error on the socket. uvloop then calls its
        reader only once, and that call may find a last frame in place of the error.
        """
        self._hang_up_timer = None
        watcher = select.poll()
        watcher.register(self._fd, select.POLLHUP)
        if watcher.poll(0):
            self._readable()

    def serve_turn(self) -> None:
        """Serve frames until none is left, or it is time for others to have a turn."""
        if self._pauses or self._resuming:
            return
        handler, backlog, bypass = self._handler, self._backlog, self.bypass
        until = perf_counter() + _TURN_SECONDS
        try:
            while not self._pauses:
                if bypass:
                    bypass.socket_frames = self._served & 0xFFFFFFFF
                if bypass and bypass.serve_next():
                    pass
                elif not backlog:
                    break
                elif (frame := backlog.pop()) != DOORBELL:
                    self._served += 1
                    if bypass:
                        bypass.report_last()  # The frame may name that transfer.
                    if isinstance(frame, bytes):
                        handler.serve(frame)
                    else:
                        self._pause("large frame")  # Later requests must not overtake it.
                        self._poller.spawn(self._serve_large(frame))
                if perf_counter() > until:
                    self._resuming = True
                    self._hold_bypass()
                    self._loop.call_soon(self._resume)
                    self._poller.expect_events()
                    break
        except Exception as error:
            handler.end(as_error(error))
        if bypass and not self._pauses:
            bypass.wake()

    async def _serve_large(self, message: LargeMessage) -> None:
        if not self._closed:
            await self._handler.serve_large(message)
        self._unpause("large frame")
        self._poller.stay_awake()

    def _resume(self) -> None:
        self._resuming = False
        if not self._pauses:
            handler = self._handler
            self.serve_turn()
            handler.end_of_turn()

    def stop_reading(self) -> None:
        self._pause("ended")

    def _pause(self, reason: str) -> None:
        self._pauses.add(reason)
        self._hold_bypass()
        if not self._closed:
            self._loop.remove_reader(self._fd)

    def _hold_bypass(self) -> None:
        """Keep the bypass from serving requests by itself, until the next turn."""
        if self.bypass:
            self.bypass.socket_frames = None

    def _unpause(self, reason: str) -> None:
        self._pauses.discard(reason)
        if not self._pauses:
            self._loop.add_reader(self._fd, self._readable)
            if not self._resuming:
                self._resume()

    def _check_descriptors(self) -> None:
        descriptors = self._frames.descriptors
        if len(descriptors) > 2 * MAX_DESCRIPTORS:
            raise LimitExceeded("descriptors were sent without a deposit")
        # If we held a client's own end of this socket, we would never see that client die.
        if any(stat.S_ISSOCK(os.fstat(descriptor).st_mode) for descriptor in descriptors):
            raise InvalidRequest("deposit: a socket is not memory")

    def take_descriptors(self, count: int) -> list[int]:
        """The oldest that have arrived. They become the caller's."""
        arrived = self._frames.descriptors
        if self._frames.dropped_descriptors:
            self._frames.dropped_descriptors = False
            close_all(arrived)
            raise LimitExceeded("the daemon has too many open files to take this memory")
        if count > len(arrived):
            raise InvalidRequest(f"deposit: {count} descriptors named, {len(arrived)} sent")
        taken, arrived[:] = arrived[:count], arrived[count:]
        return taken

    # Writing.

    def send(self, data: bytes, descriptors: Sequence[int] = ()) -> None:
        """Whole frames. What the socket does not take now is sent later."""
        if self._closed:
            return
        frames = self._frames
        try:
            frames.write(data, descriptors)
        except OSError:
            self._broken()
            return
        if self.bypass:
            self.bypass.note_socket_write()
        if frames.unsent:
            self._loop.add_writer(self._fd, self._writable)
            too_much = frames.unsent > _UNSENT_BYTES + self._handler.extra_unread_allowed()
            if too_much and not self._unread_timer:
                self._pause("unread answers")
                seconds = self._read_timeout
                reason = LimitExceeded(f"the client has not read its answers in {seconds:g} s")
                self._unread_timer = self._loop.call_later(seconds, self._handler.end, reason)

    def send_protobuf(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        """With no memory to encode it, the client is ended, or it would wait for it in vain."""
        try:
            data = framed(message.SerializeToString())
        except NO_MEMORY_TO_ENCODE:
            if not self._closed:
                self._loop.call_soon(self._handler.end, as_error(MemoryError()))
        else:
            self.send(data, descriptors)

    def has_unsent(self) -> bool:
        return bool(self._frames.unsent)

    def _writable(self) -> None:
        try:
            self._frames.flush()
        except OSError:
            self._broken()
            return
        if not self._frames.unsent:
            self._loop.remove_writer(self._fd)
            if self._unread_timer:
                self._unread_timer.cancel()
                self._unread_timer = None
                self._unpause("unread answers")

    def _broken(self) -> None:
        # Not now: our caller may be in the middle of ending one of this client's transfers.
        self._loop.call_soon(self._handler.end, Unavailable("the client has disconnected"))
        self.close()

    # Closing.

    def close_bypass(self) -> None:
        if bypass := self.bypass:
            self.bypass = None
            bypass.close()

    def close_soon(self) -> None:
        """After a moment, so that the answer to a detach and whatever is unsent can still leave."""
        self.stop_reading()
        self._close_timer.cancel()
        self._close_timer = self._loop.call_later(1 if self._frames.unsent else 0.01, self.close)

    def close(self) -> None:
        if self._closed:
            return
        self.stop_reading()
        self._closed = True
        self.close_bypass()
        self._loop.remove_writer(self._fd)
        self._frames.close()
        self._backlog.clear()
        for timer in self._close_timer, self._unread_timer, self._hang_up_timer:
            if timer:
                timer.cancel()
        self._handler.closed()
        del self._handler  # It refers back to us.
