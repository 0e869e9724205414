"""Lay out the ring: shared memory through which a client and its daemon pass frames.

`ShareRingRequest` in `local.proto` describes how the two sides use it.
"""

import platform
import struct
import threading

from gpuferry._shared.compact import HEAD

#: Python has no memory barriers. On x86-64 other cores see stores in order, and loads are not
#: reordered either, so the ring needs only `new_fence`. Elsewhere, frames go by the socket.
SUPPORTED = platform.machine() == "x86_64"

# The positions of the header's 64-bit words. Those that different sides write, and those that
# change at different times, lie in different cache lines.
REQUESTS_WRITTEN, CLIENT_SLEEPS, ANSWERS_READ, AWAITED = 0, 1, 2, 3
PREVIEWED, PREVIEWED_PREPARED = 4, 5
REQUESTS_READ = 16
DAEMON_SLEEPS = 32
ANSWERS_WRITTEN, SOCKET_WRITES = 48, 49
LAUNCHED, LAUNCHED_BYTES, LAUNCHED_ROUTE, LAUNCHED_VALUE = 64, 65, 66, 67
FINISHED = 80
#: In `CLIENT_SLEEPS`: the client waits in an event loop, so answer it on the socket.
NEVER_POLLS = (1 << 64) - 1

HEADER_BYTES = PREVIEW_AT = 1024
PREVIEW_BYTES, ANSWERS_AT = 3072, 4096
ANSWERS, ANSWER_BYTES = 1024, 32
#: A compact frame's body, and then the seconds that the transfer has waited.
ANSWER = struct.Struct("<xBQQdf")
ROUTES_AT, ROUTES, ROUTE_BYTES = 36 << 10, 28, 1024
REQUESTS_AT, REQUEST_BYTES = 64 << 10, 1 << 20
SIZE = REQUESTS_AT + REQUEST_BYTES
#: Only a compact frame may be longer than the socket's `LARGE_FRAME`, and then up to this.
LONGEST_FRAME = REQUEST_BYTES // 2 - 8

#: Before each request: its frame's size, and how many frames have gone by the socket.
PREFIX = struct.Struct("<II")


def request_layout(body_bytes: int) -> struct.Struct:
    """`PREFIX`, and a compact frame that has so many bytes after its head."""
    return struct.Struct(f"{PREFIX.format}{HEAD.format[1:]}{body_bytes}s")


def new_fence() -> "threading.RLock":
    """A lock that one thread uses as `with fence: pass`, between a store and a later load.

    A load may otherwise overtake the store. One side could then go to sleep having seen no new
    frame, while the other writes a frame having seen no sleeper. Taking a lock is an atomic
    instruction, which no load overtakes.
    """
    return threading.RLock()
