"""The client's end of the ring, which carries requests and answers with no system call."""

import mmap
from collections.abc import Callable, Sequence

from gpuferry._shared import compact, ring
from gpuferry._shared.compact import Bytes
from gpuferry._shared.ring import (
    ANSWER_BYTES,
    ANSWERS,
    ANSWERS_READ,
    ANSWERS_WRITTEN,
    CLIENT_SLEEPS,
    DAEMON_SLEEPS,
    NEVER_POLLS,
    REQUEST_BYTES,
    REQUESTS_READ,
    REQUESTS_WRITTEN,
)

_pack_prefix, _ANSWER = ring.PREFIX.pack, ring.ANSWER.size
_unpack_answer = ring.ANSWER.unpack_from


class Ring:
    """Owns a mapping, which goes with the last reference. Call its methods inside a step.

    Outside one, a thread may read `words`, and write `AWAITED` and a preview.
    """

    def __init__(self, descriptor: int, routes: list[compact.Route]) -> None:
        """`routes` gains each that the daemon names, before an answer that has it is returned."""
        memory = memoryview(mmap.mmap(descriptor, ring.SIZE, mmap.MAP_SHARED | mmap.MAP_POPULATE))
        self.words = memory[: ring.HEADER_BYTES].cast("Q")
        self._answers, self.requests = memory[ring.ANSWERS_AT :], memory[ring.REQUESTS_AT :]
        self.preview = memory[ring.PREVIEW_AT : ring.PREVIEW_AT + ring.PREVIEW_BYTES]
        self._routes, self._route_table = routes, memory[ring.ROUTES_AT :]
        self._fence = ring.new_fence()
        #: How far requests have been written, and how far they may be without a new look.
        self.written, self.limit = 0, REQUEST_BYTES
        #: The daemon's sleep that we last ended.
        self._woken = 0
        #: The low 32 bits of the number of frames that have gone by the socket, or None to take no
        #: request. The carrier keeps it current, and says how to wake the daemon.
        self.socket_frames: int | None = None
        self.ring_doorbell: Callable[[], None] = lambda: None
        self.answers_read = 0
        #: The daemon's count of its writes to the socket, when that was last read.
        self.socket_writes = 0

    def send(self, frame: bytes, rest: Sequence[Bytes] = ()) -> bool:
        """Send a frame of at most `LONGEST_FRAME`, which goes on with the parts in `rest`.

        Returns False, having done nothing, if the ring cannot take it now.
        """
        if self.socket_frames is None:
            return False
        size = len(frame) + sum(map(len, rest)) if rest else len(frame)
        length = size + 15 & -8
        if self.written + length > self.limit and not self.make_room(length):
            return False
        at = self.written % REQUEST_BYTES
        frame = _pack_prefix(size, self.socket_frames) + frame
        self.requests[at : (at := at + len(frame))] = frame
        for part in rest:
            self.requests[at : (at := at + len(part))] = part
        self.words[REQUESTS_WRITTEN] = self.written = self.written + length
        self.wake_daemon()
        return True

    def wake_daemon(self) -> None:
        with self._fence:
            sleeps = self.words[DAEMON_SLEEPS]
        if sleeps & 1 and sleeps != self._woken:  # Once for each time that it has gone to sleep.
            self._woken = sleeps
            self.ring_doorbell()

    def make_room(self, length: int) -> bool:
        """Look how far the daemon has read, and go on at the start if the end is too near."""
        at, free_until = self.written % REQUEST_BYTES, self.words[REQUESTS_READ] + REQUEST_BYTES
        skipped = REQUEST_BYTES - at if at + length > REQUEST_BYTES else 0
        if self.written + skipped + length > free_until:
            return False
        if skipped:
            ring.PREFIX.pack_into(self.requests, at, 0, 0)
        self.written += skipped
        self.limit = min(free_until, (self.written // REQUEST_BYTES + 1) * REQUEST_BYTES)
        return True

    def read(self) -> list[bytes]:
        """The answers that have arrived."""
        frames, written = [], self.words[ANSWERS_WRITTEN]
        for count in range(self.answers_read, written):
            at = count % ANSWERS * ANSWER_BYTES
            frames.append(frame := self._answers[at : at + _ANSWER].tobytes())
            while frame[1] >= len(self._routes):
                self._read_route()
        self.words[ANSWERS_READ] = self.answers_read = written
        return frames

    def peek(self, count: int) -> tuple[int, int, int, float, float]:
        """The fields of the answer with this count, which stays unread. This needs no step."""
        return _unpack_answer(self._answers, count % ANSWERS * ANSWER_BYTES)

    def _read_route(self) -> None:
        entry = self._route_table[len(self._routes) * ring.ROUTE_BYTES :]
        text = str(entry[2 : 2 + int.from_bytes(entry[:2], "little")], "utf-8")
        transport, path, staged, reason = text.split("\0", 3)
        self._routes.append((transport, path, staged == "1", reason))

    def about_to_sleep(self) -> None:
        """Ask for a doorbell with the next answer. Then `read` once more before sleeping."""
        if (sleeps := self.words[CLIENT_SLEEPS]) != NEVER_POLLS:
            self.words[CLIENT_SLEEPS] = sleeps + 1
            with self._fence:
                pass

    def never_poll(self) -> None:
        """Have all answers sent on the socket. Call it before the first transfer."""
        self.words[CLIENT_SLEEPS] = NEVER_POLLS
