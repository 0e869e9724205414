"""The daemon's end of a client's ring. The client can write any of it at any time.

So each byte of a request is copied out before anything looks at it. What the daemon must rely on,
such as how far it has read, is kept here and only shown to the client.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from gpuferry._shared import compact, ring
from gpuferry._shared.framing import LARGE_FRAME
from gpuferry._shared.ring import (
    AWAITED,
    DAEMON_SLEEPS,
    FINISHED,
    LAUNCHED,
    LAUNCHED_VALUE,
    PREVIEW_BYTES,
    PREVIEWED,
    REQUEST_BYTES,
    REQUESTS_READ,
    REQUESTS_WRITTEN,
)
from gpuferry.errors import Error, InvalidRequest
from gpuferryd.api.local.ring_answers import RingAnswers
from gpuferryd.config.settings import Settings
from gpuferryd.core.memory.device import EarlyLaunch, Gpu, Mapping
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.failures import as_error
from gpuferryd.runtime.poller import Poller, Spin

_prefix = ring.PREFIX.unpack_from
# The ring's prefix, a compact frame's first two bytes, its id, and the size of its description.
_START = struct.Struct("<II2sQH")
_unpack_start, _DESCRIPTION_AT = _START.unpack_from, _START.size
_LONG_BYTES = 8 << 10
_DESCRIBED = bytes((0, compact.DESCRIBED))
_SCRIBBLED = "ring: it does not hold a request where its counter says so"


class Starter(ABC):
    """Makes the early launches for one description."""

    work: EarlyLaunch

    @abstractmethod
    def check(self, ring: "Ring", number: int, values: bytes) -> bool:
        """Whether `work` may now be launched for a frame with this id and values. Nothing moves."""

    @abstractmethod
    def launched(self, ring: "Ring", number: int, began: float) -> None:
        """Do all that is left after that launch."""


class Reader(NamedTuple):
    """What a ring needs from its connection."""

    #: Each takes one frame. An exception from either goes to `end`.
    serve_compact: Callable[[Any], None]
    serve_protobuf: Callable[[bytes], None]
    #: Calls `Ring.serve_next` for as long as is fair to other clients, and then `Ring.wake`.
    serve_turn: Callable[[], None]
    ring_doorbell: Callable[[], None]
    end: Callable[[Error], None]


class Ring(RingAnswers):
    """Reads requests and writes answers, until `close`. Its client owns the mapping."""

    def __init__(
        self,
        mapping: Mapping,
        poller: Poller,
        settings: Settings,
        gpus: Sequence[Gpu],
        reader: Reader,
    ) -> None:
        super().__init__(mapping, poller, gpus, reader.ring_doorbell)
        self._spin = Spin(settings.spin_seconds, settings.max_spin_seconds)
        self._reader, self._serve_compact = reader, reader.serve_compact
        self._time_to_spare = poller.time_to_spare
        #: The low 32 bits of the number of frames that have been served from the socket. None while
        #: the connection is paused, so that no request matches it.
        self.socket_frames: int | None = None
        self._requests, self._closed = self._memory[ring.REQUESTS_AT :], False
        self._preview = self._memory[ring.PREVIEW_AT : ring.PREVIEW_AT + PREVIEW_BYTES]
        self._longest = min(ring.LONGEST_FRAME, settings.max_message_bytes)
        #: How far we have read, and the client's counter of requests when we last looked.
        self._read = self._seen = 0
        #: The last preview that we have looked at.
        self._previewed = 0
        #: Odd while we sleep.
        self._sleeps = 1
        self.words[DAEMON_SLEEPS] = self._sleeps
        #: Where the request that is being served begins, counted like `_read`.
        self._serving = 0
        #: The same for each request that a GPU is still reading, oldest first.
        self._kept: dict[Transfer, int] = {}
        #: From `prefer_next_request`.
        self._last = 0
        self._report: Callable[[], object] | None = None
        #: By the length of a request, and then by its description.
        self._starters: dict[int, dict[bytes, Starter]] = {}

    def poll(self) -> bool:
        if self._closed:
            return False
        was_idle = self.words[REQUESTS_WRITTEN] == self._seen
        is_silent = was_idle and self.words[PREVIEWED] == self._previewed
        if is_silent and not (self._last and self._next_request_comes()):
            return perf_counter() < self._spin.until or not self._sleep()
        # A lone request is served from here, which is the shortest way. A burst takes turns.
        reader = self._reader
        try:
            if served := self._start_early():
                self._start_those_that_follow()
            elif was_idle:
                # Either only a preview has come, or the last transfer is to be retired first, since
                # this one may need its stream.
                return True
            served = served or self._serve_frame()
        except Exception as error:
            reader.end(as_error(error))
        else:
            if served and self._read == self._seen and not self._closed:
                self.wake()
            else:
                reader.serve_turn()
        return True

    def serve_next(self) -> bool:
        """Serve the next request, unless there is none or it must follow a frame on the socket."""
        return self._start_early() or self._serve_frame()

    def _serve_frame(self) -> bool:
        """A long compact frame is only viewed. A GPU checks its index arrays as it copies them."""
        words, requests, read = self.words, self._requests, self._read
        self._seen = written = words[REQUESTS_WRITTEN]
        if written == read:
            return False
        self.report_last()
        at = read % REQUEST_BYTES
        size, follows = _prefix(requests, at)
        if not size:
            read, at = read + REQUEST_BYTES - at, 0
            size, follows = _prefix(requests, 0)
        frame, after = requests[at + 8 : at + 8 + size], read + (size + 15 & -8)
        if not (0 < size == len(frame) <= self._longest and 0 <= written - after <= REQUEST_BYTES):
            raise InvalidRequest(_SCRIBBLED)
        if follows != self.socket_frames:
            return False
        self._serving, self._read = read, after
        if size > _LONG_BYTES and not frame[0]:
            self._serve_compact(frame)
        elif size > LARGE_FRAME:  # Protobuf that long is decoded off the loop.
            raise InvalidRequest("ring: only a compact frame may have over 256 KiB")
        elif (copy := frame.tobytes())[0]:
            self._reader.serve_protobuf(copy)
        else:
            self._serve_compact(copy)
        if not self._kept:
            words[REQUESTS_READ] = after
        return True

    def keep_frame(self, transfer: Transfer) -> None:
        """Leave the frame that is being served where it is, until its transfer ends."""
        self._kept[transfer] = self._serving
        transfer.on_end(lambda _: self._release_frame(transfer))

    def _release_frame(self, transfer: Transfer) -> None:
        del self._kept[transfer]
        if not self._closed:
            self.words[REQUESTS_READ] = next(iter(self._kept.values()), self._read)

    def wake(self) -> None:
        """The client has been heard from, so poll for its next request."""
        if self._sleeps & 1:
            self.words[DAEMON_SLEEPS] = self._sleeps = self._sleeps + 1
        self._poller.watch_input(self, self._spin.renew())

    def arm(self) -> None:
        self.report_last()
        if not (self._closed or self._sleep()):
            self._poller.watch_input(self, 0.0)

    def _sleep(self) -> bool:
        """Ask for a doorbell, unless a request has come in the meantime."""
        self.words[DAEMON_SLEEPS] = self._sleeps = self._sleeps + 1 | 1
        with self._fence:
            return self.words[REQUESTS_WRITTEN] == self._seen

    def close(self) -> None:
        """Call before the mapping is undone, and touch the ring no more."""
        self.report_last()
        self._closed = True
        self._starters.clear()
        del self._reader, self._serve_compact, self._ring_doorbell  # They refer back to us.

    # Early launches.

    def add_starter(self, description: bytes, size: int, starter: Starter) -> None:
        """Try it first on a lone request whose frame has this description and this size."""
        if not (size % 8 or self._closed):
            self._starters.setdefault(ring.PREFIX.size + size, {})[description] = starter

    def remove_starter(self, description: bytes, size: int) -> None:
        if starters := self._starters.get(length := ring.PREFIX.size + size):
            starters.pop(description, None)
            if not starters:
                del self._starters[length]

    def _start_early(self) -> bool:
        """Try the next request's starter, if it has one and no other request has come.

        The checks can be made on a preview, while the client makes its own. The request must then
        come within a moment, and have the very same bytes.
        """
        words, read, at = self.words, self._read, self._read % REQUEST_BYTES
        previewed, self._previewed = self._previewed, words[PREVIEWED]
        length, patience = words[REQUESTS_WRITTEN] - read, 0.0
        if not length and previewed != self._previewed and (patience := self._time_to_spare()):
            length = ring.PREFIX.size + _prefix(self._preview)[0]
        starters = self._starters.get(length)
        if not (starters and at + length <= REQUEST_BYTES and length <= PREVIEW_BYTES):
            return False
        in_ring = self._requests[at : at + length]
        request = (self._preview[:length] if patience else in_ring).tobytes()
        size, follows, kind, number, described = _unpack_start(request)
        if size + 8 != length or kind != _DESCRIBED or follows != self.socket_frames:
            return False
        values_at = _DESCRIPTION_AT + described
        starter, values = starters.get(request[_DESCRIPTION_AT:values_at]), request[values_at:]
        if not (starter and number != self._last and starter.check(self, number, values)):
            return False
        end, work, until = read + length, starter.work, (now := perf_counter()) + patience
        while (written := words[REQUESTS_WRITTEN]) == read and now < until:
            now = perf_counter()
        if not (written == end and in_ring.tobytes() == request and work.launch()):
            return False
        # No frame is being kept, since nothing else runs but perhaps an early launch.
        words[REQUESTS_READ] = self._read = self._seen = end
        starter.launched(self, number, now)
        return True

    def _start_those_that_follow(self) -> None:
        """After a small copy the next request is so close that the poller would delay it."""
        until = perf_counter() + self._poller.time_alone()
        while self._report and perf_counter() < until:
            if not (self._next_request_comes() and self._start_early()):
                break

    def prefer_next_request(self, number: int, report: Callable[[], object] | None) -> None:
        """Give the client's next request a moment to come before this transfer's bookkeeping.

        That would delay the request, and a client that waits for the flag does not need it.
        If the transfer has succeeded already, `report` is its bookkeeping.
        """
        if report and not self.words[AWAITED] == self.words[LAUNCHED] == number:
            report()
        else:
            self._last, self._report = number, report

    def only_waits(self) -> bool:
        """Whether the client is waiting for the last launch, and has asked for nothing since.

        False while we sleep, since the poller is then serving some other input.
        """
        words, polled = self.words, not self._sleeps & 1
        awaited = words[AWAITED] == words[LAUNCHED] != 0
        return polled and awaited and words[REQUESTS_WRITTEN] == self._seen

    def _next_request_comes(self) -> bool:
        """Spin for it, or for its preview, if the client is polling a flag that has been set."""
        words, seen, previewed = self.words, self._seen, self._previewed
        if not (words[FINISHED] == words[LAUNCHED_VALUE] and words[AWAITED] == self._last):
            if self._report:
                self.report_last()
            return False
        until = 0.0
        while words[PREVIEWED] == previewed and words[REQUESTS_WRITTEN] == seen:
            now = perf_counter()
            if now >= (until := until or now + self._time_to_spare()):
                self.report_last()
                return False
        return True

    def report_last(self) -> None:
        """Do any bookkeeping that has been put off."""
        self._last = 0
        if report := self._report:
            self._report = None
            report()
