"""The client's end of the ring, which carries requests and answers with no system call."""

import fcntl
import mmap
import os

from gpuferry._shared import compact, ring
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

_pack_prefix, _ANSWER = ring.PREFIX.pack_into, compact.SUCCESS_BODY.size


def new_file() -> int:
    """A sealed memfd for a ring, for the caller to close. Raises OSError."""
    descriptor = os.memfd_create("gpuferry-ring", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        # Its pages are made now, so that they are charged to this process and not to the daemon.
        os.posix_fallocate(descriptor, 0, ring.SIZE)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class Ring:
    """Owns a mapping, which goes with the last reference. Call its methods inside a step.

    A thread that spins may read `words` outside one.
    """

    def __init__(self, descriptor: int) -> None:
        memory = memoryview(mmap.mmap(descriptor, ring.SIZE, mmap.MAP_SHARED | mmap.MAP_POPULATE))
        self.words = memory[: ring.HEADER_BYTES].cast("Q")
        self._answers, self._requests = memory[ring.ANSWERS_AT :], memory[ring.REQUESTS_AT :]
        self._fence = ring.new_fence()
        #: How far requests have been written, and how far they may be without a new look.
        self._written, self._limit = 0, REQUEST_BYTES
        #: The daemon's sleep that we last ended.
        self._woken = 0
        self.answers_read = 0
        #: The daemon's count of its writes to the socket, when that was last read.
        self.socket_writes = 0

    def write(self, frame: bytes, socket_frames: int) -> bool:
        """Returns False if there is no room. `socket_frames` have been sent before this one."""
        size, written = len(frame), self._written
        at, length = written % REQUEST_BYTES, size + 15 & -8
        skipped = REQUEST_BYTES - at if at + length > REQUEST_BYTES else 0
        written += skipped + length
        if written > self._limit:
            self._limit = self.words[REQUESTS_READ] + REQUEST_BYTES
        if written > self._limit or size > ring.LONGEST_FRAME:
            return False
        if skipped:
            _pack_prefix(self._requests, at, 0, 0)
            at = 0
        _pack_prefix(self._requests, at, size, socket_frames & 0xFFFFFFFF)
        self._requests[at + 8 : at + 8 + size] = frame
        self.words[REQUESTS_WRITTEN] = self._written = written
        return True

    def needs_doorbell(self) -> bool:
        """Call after `write`. True once for each time that the daemon has gone to sleep."""
        with self._fence:
            sleeps = self.words[DAEMON_SLEEPS]
        if not sleeps & 1 or sleeps == self._woken:
            return False
        self._woken = sleeps
        return True

    def read(self) -> list[bytes]:
        """The answers that have arrived."""
        frames, written = [], self.words[ANSWERS_WRITTEN]
        for count in range(self.answers_read, written):
            at = count % ANSWERS * ANSWER_BYTES
            frames.append(self._answers[at : at + _ANSWER].tobytes())
        self.words[ANSWERS_READ] = self.answers_read = written
        return frames

    def about_to_sleep(self) -> None:
        """Ask for a doorbell with the next answer. Then `read` once more before sleeping."""
        if (sleeps := self.words[CLIENT_SLEEPS]) != NEVER_POLLS:
            self.words[CLIENT_SLEEPS] = sleeps + 1
            with self._fence:
                pass

    def never_poll(self) -> None:
        """Have all answers sent on the socket. Call it before the first transfer."""
        self.words[CLIENT_SLEEPS] = NEVER_POLLS
