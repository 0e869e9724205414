"""Carry a client's messages over the daemon's local Unix socket, and through a ring beside it."""

import os
import select
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from gpuferry._session.carriers.carrier import ABORTED, farewell
from gpuferry._session.carriers.ring import Ring
from gpuferry._shared.compact import DOORBELL, Bytes
from gpuferry._shared.framing import LARGE_FRAME, FrameSocket, framed
from gpuferry._shared.ring import SOCKET_WRITES
from gpuferry._shared.target import check_ownership
from gpuferry.errors import AccessDenied, LimitExceeded, Unavailable
from gpuferry.v1.local_pb2 import Request, Response

# How long to wait for a daemon that seems to have gone to close its socket, or to exit.
_EXIT_MILLISECONDS = 2000


class LocalCarrier:
    """The `Carrier` for the local socket, which is the faster one and can do everything.

    It owns the socket, the ring and a pidfd of the daemon until `close`. It has no thread: whoever
    calls it does the reading and writing.
    """

    passes_descriptors = True
    takes_compact_frames = True
    shares_signal_page = True
    allows_spinning = True
    supports_serving = True
    same_machine = True

    def __init__(self, run_dir: Path, timeout: float) -> None:
        self._run_dir = run_dir.absolute()
        self._frames = FrameSocket(self.dial(timeout), max_frame=1 << 31)
        self._aborted = False
        self.ring: Ring | None = None
        #: The frames that have gone by the socket, doorbells aside.
        self._sent = 0
        self.fileno = self._frames.sock.fileno

    def dial(self, timeout: float) -> socket.socket:
        return _dial(self._run_dir / "local.sock", timeout)

    def use_ring(self, ring: Ring) -> None:
        self.ring, ring.ring_doorbell = ring, partial(self._write, DOORBELL, ())
        self._update_ring()

    def _update_ring(self) -> None:
        """Give the ring the socket's frame count, or pause it while the socket has unsent bytes.

        A request in the ring would wait for those bytes, and its sender does not flush the socket.
        """
        if self.ring:
            self.ring.socket_frames = None if self._frames.unsent else self._sent & 0xFFFFFFFF

    def has_unsent(self) -> bool:
        return bool(self._frames.unsent) and not self._aborted

    # Both ways of sending ignore a broken connection. `receive` finds it too, and reports it after
    # whatever the daemon sent before it went.

    def send(self, request: Request, descriptors: Sequence[int]) -> None:
        frame = request.SerializeToString()
        # Of the calls, only a lease is made for each hand-off, and so is worth a place in the ring.
        by_socket = request.id and not request.HasField("lease")
        if by_socket or descriptors or len(frame) > LARGE_FRAME:
            self._sent += 1
            self._write(frame, descriptors)
        else:
            self.send_compact(frame)

    def send_compact(self, frame: bytes, rest: Sequence[Bytes] = ()) -> bool:
        if self.ring and self.ring.send(frame, rest):
            return True
        if len(frame := b"".join((frame, *rest))) > LARGE_FRAME:
            return False
        self._sent += 1
        self._write(frame, ())
        return True

    def _write(self, frame: bytes, descriptors: Sequence[int]) -> None:
        with suppress(ConnectionError):
            self._frames.write(framed(frame), descriptors)
        self._update_ring()

    def receive(self) -> Sequence[Response | bytes]:
        frames, ring = self._frames, self.ring
        arrived: Sequence[Response | bytes]
        try:
            if self._aborted:
                return self._drain()
            if ring:
                ring.socket_writes = ring.words[SOCKET_WRITES]
            if arrived := frames.read_on():
                # Only the answer to Attach brings descriptors; see `local.proto`.
                frames.takes_descriptors = False
            elif frames.unsent:
                frames.flush()
                self._update_ring()
        except (ConnectionError, LimitExceeded) as error:
            self._await_exit()
            arrived = [farewell(f"lost the daemon: {error}", exiting=True)]
        # The ring is read last and passed on first. So whatever a frame on the socket has waited
        # for, such as the end of a transfer on a region that is closing, comes before that frame.
        return [*ring.read(), *arrived] if ring else arrived

    def departure(self) -> Callable[[], object]:
        if self._frames.dropped_descriptors or not self._frames.descriptors:
            raise LimitExceeded("this process has too many open files to watch its daemon")
        return partial(_await_closing, self._frames.descriptors.pop())

    def _await_exit(self) -> None:
        """Wait briefly for the daemon's process to exit.

        A killed daemon's socket may close while its GPU work still runs. That work has stopped once
        the pidfd that came with the answer to Attach is readable.
        """
        for descriptor in self._frames.descriptors[:1]:
            _poll_briefly(descriptor, select.POLLIN)

    def call_out_of_band(self, request: Request, secret: str, timeout: float) -> bytes:
        # gRPC is slow to import, and most clients never need it.
        from gpuferry._session.carriers.grpc import call_once

        return call_once(f"grpc+unix://{self._run_dir}/grpc.sock", None, request, secret, timeout)

    def confirm_ended(self) -> bool:
        if self.fileno() >= 0 and not _poll_briefly(self.fileno(), select.POLLRDHUP):
            return False
        self._await_exit()
        return True

    def abort(self) -> None:
        self._aborted = True
        self._leave_ring()
        # The daemon takes the end of our half of the stream as the end of the client.
        with suppress(OSError):
            self._frames.sock.shutdown(socket.SHUT_WR)

    def _leave_ring(self) -> None:
        if ring := self.ring:
            # The doorbell refers to this carrier, and that cycle would keep the ring mapped.
            ring.socket_frames, ring.ring_doorbell, self.ring = None, lambda: None, None

    def _drain(self) -> list[Response]:
        """After `abort`, discard what arrives, and report a farewell when the socket closes.

        The daemon closes it only once the client's memory is quiet.
        """
        with suppress(BlockingIOError):
            while self._frames.sock.recv(1 << 16):
                pass
            return [farewell(ABORTED)]
        return []

    def close(self) -> None:
        self._leave_ring()
        self._frames.close()

    close_after_fork = close


def _poll_briefly(descriptor: int, event: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, event)
    return bool(poll.poll(_EXIT_MILLISECONDS))


def _await_closing(pipe: int) -> None:
    os.read(pipe, 1)
    os.close(pipe)


def _dial(path: Path, timeout: float) -> socket.socket:
    """Connect, retrying until the timeout, since a container may start before the node's daemon."""
    deadline, pause = time.monotonic() + timeout, 0.005
    while True:
        sock = socket.socket(socket.AF_UNIX)
        sock.setblocking(False)
        try:
            check_ownership(path.parent)
            sock.connect(str(path))
            return sock
        except OSError as error:
            sock.close()
            if isinstance(error, PermissionError):
                raise AccessDenied(
                    f"no permission for {path}; see the daemon's socket_mode"
                ) from None
            transient = isinstance(error, FileNotFoundError | ConnectionError | BlockingIOError)
            if not transient or time.monotonic() + pause > deadline:
                raise Unavailable(
                    f"no daemon at {path} ({error.strerror or error}); start gpuferryd, "
                    "or name its run directory in connect() or GPUFERRY_RUN_DIR"
                ) from None
        time.sleep(pause)
        pause = min(2 * pause, 0.1)
