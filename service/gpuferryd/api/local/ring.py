"""The daemon's end of a client's ring. The client can write any of it at any time.

So each byte of a request is copied out before anything looks at it. What the daemon must rely on,
such as how far it has read, is kept here and only shown to the client.
"""

import asyncio
from collections.abc import Callable
from time import perf_counter

from gpuferry._shared import compact, ring
from gpuferry._shared.framing import LARGE_FRAME
from gpuferry._shared.pieces import MEMORY
from gpuferry._shared.ring import (
    ANSWER_BYTES,
    ANSWERS,
    ANSWERS_READ,
    ANSWERS_WRITTEN,
    CLIENT_SLEEPS,
    DAEMON_SLEEPS,
    LAUNCHED,
    LAUNCHED_BYTES,
    LAUNCHED_ROUTE,
    NEVER_POLLS,
    REQUEST_BYTES,
    REQUESTS_READ,
    REQUESTS_WRITTEN,
    SOCKET_WRITES,
)
from gpuferry.errors import InvalidRequest
from gpuferryd.config.settings import Settings
from gpuferryd.core.memory.device import Gpu, Mapping
from gpuferryd.core.transfers.transfer import Route, Transfer
from gpuferryd.runtime.poller import Poller
from gpuferryd.runtime.spinning import Spin

#: The number by which a compact frame names each route.
COMPACT_ROUTES = {Route(*route): number for number, route in enumerate(compact.ROUTES)}

_prefix, _pack_answer = ring.PREFIX.unpack_from, compact.SUCCESS_BODY.pack_into
_LONG_BYTES = 8 << 10
_SCRIBBLED = "ring: it does not hold a request where its counter says so"


class Ring:
    """Reads requests and writes answers, until `close`. Its client owns the mapping."""

    def __init__(
        self,
        mapping: Mapping,
        poller: Poller,
        settings: Settings,
        serve: Callable[[], None],
        ring_doorbell: Callable[[], None],
    ) -> None:
        """`serve` is called when there may be a request to `take`."""
        self._poller, self._spin = poller, Spin(settings.spin_seconds, settings.max_spin_seconds)
        self._serve, self._ring_doorbell = serve, ring_doorbell
        memory = MEMORY[mapping.address : mapping.address + ring.SIZE]
        self._words = memory[: ring.HEADER_BYTES].cast("Q")
        self._answers, self._requests = memory[ring.ANSWERS_AT :], memory[ring.REQUESTS_AT :]
        self._routes, self._paths = memory[ring.ROUTES_AT :], COMPACT_ROUTES.copy()
        self._fence, self._closed = ring.new_fence(), False
        self._longest = min(ring.LONGEST_FRAME, settings.max_message_bytes)
        self._read = self._answered = self._socket_writes = 0
        #: The client's counter of requests when we last looked, and its sleep that we last ended.
        self._seen = self._woken = 0
        #: Odd while we sleep.
        self._sleeps = 1
        self._words[DAEMON_SLEEPS] = self._sleeps
        self.flag = _Flag(mapping, poller, self._words)

    # Requests.

    def take(self, socket_frames: int) -> bytes | memoryview | None:
        """The next request, unless it must follow more than so many frames of the socket's.

        A long compact frame is only viewed, until the next call. Its index arrays can then be
        copied straight to where the GPU checks them.
        """
        self._words[REQUESTS_READ] = read = self._read
        self._seen = written = self._words[REQUESTS_WRITTEN]
        if written == read:
            return None
        size, follows = _prefix(self._requests, at := read % REQUEST_BYTES)
        if not size:
            read, at = read + REQUEST_BYTES - at, 0
            size, follows = _prefix(self._requests, 0)
        end, read = at + 8 + size, read + (size + 15 & -8)
        inside = end <= REQUEST_BYTES and read <= written <= read + REQUEST_BYTES
        if not (inside and 0 < size <= self._longest):
            raise InvalidRequest(_SCRIBBLED)
        if follows != socket_frames & 0xFFFFFFFF:
            return None
        self._read, frame = read, self._requests[at + 8 : end]
        if size > _LONG_BYTES and not frame[0]:
            return frame
        if size > LARGE_FRAME:  # Protobuf that long is decoded off the loop.
            raise InvalidRequest("ring: only a compact frame may have over 256 KiB")
        return frame.tobytes()

    def wake(self) -> None:
        """The client has been heard from, so poll for its next request."""
        if self._sleeps & 1:
            self._words[DAEMON_SLEEPS] = self._sleeps = self._sleeps + 1
        self._poller.watch_input(self, self._spin.renew())

    def poll(self) -> bool:
        if self._closed:
            return False
        if self._words[REQUESTS_WRITTEN] != self._seen:
            self._seen = self._words[REQUESTS_WRITTEN]
            self._serve()
            return True
        return perf_counter() < self._spin.until or not self._sleep()

    def arm(self) -> None:
        if not (self._closed or self._sleep()):
            self._poller.watch_input(self, 0.0)

    def _sleep(self) -> bool:
        """Ask for a doorbell, unless a request has come in the meantime."""
        self._words[DAEMON_SLEEPS] = self._sleeps = self._sleeps + 1 | 1
        with self._fence:
            return self._words[REQUESTS_WRITTEN] == self._seen

    # Answers.

    def answer(self, route: Route, number: int, nbytes: int, seconds: float) -> bool:
        """Report a transfer's success, or return False if that has to go by the socket."""
        words, count = self._words, self._answered
        if words[CLIENT_SLEEPS] == NEVER_POLLS or count - words[ANSWERS_READ] >= ANSWERS:
            return False
        if (path := self._paths.get(route)) is None and (path := self._name(route)) is None:
            return False
        _pack_answer(self._answers, count % ANSWERS * ANSWER_BYTES, path, number, nbytes, seconds)
        words[ANSWERS_WRITTEN] = self._answered = count + 1
        with self._fence:
            sleeps = words[CLIENT_SLEEPS]
        if sleeps != self._woken:
            self._woken = sleeps
            self._ring_doorbell()
        return True

    def _name(self, route: Route) -> int | None:
        """Write a route into the ring's table, and give it a number, if there is room."""
        path, text = len(self._paths), "\0".join(route[:2]) + f"\0{route.staged:d}\0{route.reason}"
        if path >= ring.ROUTES or len(data := text.encode()) > ring.ROUTE_BYTES - 2:
            return None
        at = path * ring.ROUTE_BYTES
        self._routes[at : at + 2 + len(data)] = len(data).to_bytes(2, "little") + data
        self._paths[route] = path
        return path

    def note_socket_write(self) -> None:
        self._words[SOCKET_WRITES] = self._socket_writes = self._socket_writes + 1

    def close(self) -> None:
        """Call before the mapping is undone, and touch the ring no more."""
        self._closed = True
        del self._serve, self._ring_doorbell  # They refer back to us.


class _Flag:
    """The `FinishFlag` in a ring's first page. That is pinned once a GPU first needs it."""

    def __init__(self, mapping: Mapping, poller: Poller, words: memoryview) -> None:
        self._poller, self._words = poller, words
        self._address = mapping.address + 8 * ring.FINISHED
        self._page = Mapping(mapping.device, mapping.address, ring.HEADER_BYTES)
        self._pinning: asyncio.Task[str] | None = None
        self._pinned = False
        mapping.undo.callback(self._page.undo.close)
        mapping.releases[self] = self._settled

    async def _settled(self) -> None:
        if self._pinning:
            await asyncio.wait([self._pinning])

    def address_for(self, transfer: Transfer, gpu: Gpu) -> int:
        words = self._words
        if not gpu.reaches_host or words[CLIENT_SLEEPS] == NEVER_POLLS:
            return 0
        if not self._pinned:
            self._pinning = self._pinning or self._poller.spawn(gpu.admit(self._page))
            self._pinned = gpu.admitted(self._page)
            return 0
        # The id goes first. A client that finds it unchanged after reading the rest can trust that.
        words[LAUNCHED], words[LAUNCHED_BYTES] = transfer.number, transfer.nbytes
        words[LAUNCHED_ROUTE] = COMPACT_ROUTES[transfer.route]  # type: ignore[index]
        return self._address
