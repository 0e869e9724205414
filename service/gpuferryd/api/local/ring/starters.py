"""Find the starter for a ring's next request, and launch that before the last one's bookkeeping."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from time import perf_counter

from gpuferry._shared import compact, ring
from gpuferry._shared.compact import DESCRIBED
from gpuferry._shared.ring import (
    AWAITED,
    DAEMON_SLEEPS,
    FINISHED,
    LAUNCHED,
    LAUNCHED_VALUE,
    PREVIEW_BYTES,
    PREVIEWED,
    PREVIEWED_PREPARED,
    REQUEST_BYTES,
    REQUESTS_READ,
    REQUESTS_WRITTEN,
)
from gpuferryd.api.local.ring.answers import RingAnswers
from gpuferryd.core.memory.device import EarlyLaunch, Gpu, Mapping
from gpuferryd.runtime.poller import Poller

_prefix = ring.PREFIX.unpack_from
# The ring's prefix, a compact frame's first two bytes, its id, and the size of its description.
_START = struct.Struct("<II2sQH")
_unpack_start, _DESCRIPTION_AT = _START.unpack_from, _START.size
_DESCRIBED = bytes((0, DESCRIBED))
# The whole of a request that starts a prepared transfer.
_PREPARED = ring.request_layout(len(compact.prepared_description(0)))
_pack_prepared, _PREPARED_FRAME_BYTES = _PREPARED.pack, _PREPARED.size - ring.PREFIX.size


class Starter(ABC):
    """Makes the early launches for one description."""

    work: EarlyLaunch

    @abstractmethod
    def check(self, ring: "RingStarters", number: int, values: bytes) -> bool:
        """Whether `work` may now be launched for a frame with this id and values. Nothing moves."""

    @abstractmethod
    def launched(self, ring: "RingStarters", number: int, began: float) -> None:
        """Do all that is left after that launch."""


class RingStarters(RingAnswers):
    """The part of `Ring` that makes early launches. It holds their starters until `close`."""

    __slots__ = (
        "_closed", "_declined", "_last", "_preview", "_previewed", "_put_off", "_read", "_replays",
        "_report", "_requests", "_seen", "_sleeps", "_starters", "_time_to_spare", "socket_frames",
    )  # fmt: skip

    def __init__(
        self,
        mapping: Mapping,
        poller: Poller,
        gpus: Sequence[Gpu],
        ring_doorbell: Callable[[], None],
    ) -> None:
        super().__init__(mapping, poller, gpus, ring_doorbell)
        self._time_to_spare = poller.time_to_spare
        self.socket_frames: int | None = None
        self._requests, self._closed = self._memory[ring.REQUESTS_AT :], False
        self._preview = self._memory[ring.PREVIEW_AT : ring.PREVIEW_AT + PREVIEW_BYTES]
        #: How far we have read, and the client's counter of requests when we last looked.
        self._read = self._seen = 0
        #: The id of the last preview that we have looked at.
        self._previewed = 0
        #: Odd while we sleep.
        self._sleeps = 1
        self.words[DAEMON_SLEEPS] = self._sleeps
        #: The ids of the last request that its starter has declined, and of the last one put off.
        self._declined = self._put_off = 0
        #: From `prefer_next_request`.
        self._last = 0
        self._report: Callable[[], object] | None = None
        #: By the length of a request, and then by its description.
        self._starters: dict[int, dict[bytes, Starter]] = {}
        #: Those of prepared transfers again, by their numbers, with what follows a frame's head.
        self._replays: dict[int, tuple[Starter, bytes]] = {}

    def add_starter(self, description: bytes, size: int, starter: Starter) -> None:
        """Try it first on a lone request whose frame has this description and this size."""
        if not (size % 8 or self._closed):
            self._starters.setdefault(ring.PREFIX.size + size, {})[description] = starter

    def remove_starter(self, description: bytes, size: int) -> None:
        if starters := self._starters.get(length := ring.PREFIX.size + size):
            starters.pop(description, None)
            if not starters:
                del self._starters[length]

    def add_replay(self, prepared: int, starter: Starter) -> None:
        """`add_starter` for the prepared transfer that has this number."""
        if not self._closed:
            sized = compact.prepared_description(prepared)  # It begins with its own size.
            self.add_starter(sized[2:], _PREPARED_FRAME_BYTES, starter)
            self._replays[prepared] = starter, sized

    def remove_replay(self, prepared: int) -> None:
        if replay := self._replays.pop(prepared, None):
            self.remove_starter(replay[1][2:], _PREPARED_FRAME_BYTES)

    def _start_early(self) -> bool:
        """Try the next request's starter, if it has one and no other request has come.

        The checks can be made on a preview, while the client makes its own. The request must then
        come within a moment, and have the very same bytes.
        """
        words = self.words
        previewed, self._previewed = self._previewed, words[PREVIEWED]
        if length := words[REQUESTS_WRITTEN] - self._read:
            return self._start_from(self._requests, self._read % REQUEST_BYTES, length, 0.0)
        if previewed == self._previewed or not (patience := self._time_to_spare()):
            return False
        if not (prepared := words[PREVIEWED_PREPARED]):
            length = ring.PREFIX.size + _prefix(self._preview)[0]
            return self._start_from(self._preview, 0, length, patience)
        if not (replay := self._replays.get(prepared)) or (follows := self.socket_frames) is None:
            return False
        (starter, body), number = replay, self._previewed
        request = _pack_prepared(_PREPARED_FRAME_BYTES, follows, DESCRIBED, number, body)
        return self._launch(starter, request, number, b"", patience)

    def _start_from(self, memory: memoryview, at: int, length: int, patience: float) -> bool:
        """For the request, or its preview, that lies there."""
        if not ((starters := self._starters.get(length)) and at + length <= len(memory)):
            return False
        request = memory[at : at + length].tobytes()
        size, follows, kind, number, described = _unpack_start(request)
        if size + 8 != length or kind != _DESCRIBED or follows != self.socket_frames:
            return False
        values_at = _DESCRIPTION_AT + described
        if not (starter := starters.get(request[_DESCRIPTION_AT:values_at])):
            return False
        return self._launch(starter, request, number, request[values_at:], patience)

    def _launch(
        self, starter: Starter, request: bytes, number: int, values: bytes, patience: float
    ) -> bool:
        """Check a request, and launch it if it is in the ring, or comes within `patience`."""
        if number == self._last or not starter.check(self, number, values):
            self._declined = number
            return False
        words, read, launch = self.words, self._read, starter.work.launch
        at, end = read % REQUEST_BYTES, read + len(request)
        in_ring, until = self._requests[at : at + len(request)], (now := perf_counter()) + patience
        while (written := words[REQUESTS_WRITTEN]) == read and now < until:
            now = perf_counter()
        if not (written == end and in_ring.tobytes() == request and launch()):
            return False
        # No frame is being kept, since nothing else runs but perhaps an early launch.
        words[REQUESTS_READ] = self._read = self._seen = end
        starter.launched(self, number, now)
        return True

    def _waits_for_retiring(self) -> bool:
        """Once for a declined request, if the client has seen the last transfer's flag.

        That transfer is then all that is in the way. A client that is quicker than the general way
        would otherwise find one there each time, and never get an early launch again.
        """
        if self._declined == self._put_off:
            return False
        self._put_off = self._declined
        return self.words[FINISHED] == self.words[LAUNCHED_VALUE]

    def _start_those_that_follow(self) -> None:
        """After a small copy the next request is so close that the poller would delay it."""
        until = perf_counter() + self._poller.time_alone()
        while self._report and perf_counter() < until:
            if not (self._next_request_comes() and self._start_early()):
                break

    def prefer_next_request(self, number: int, report: Callable[[], object] | None) -> None:
        """Give the client's next request a moment to come before this transfer's bookkeeping.

        That would delay the request, and a client that waits for the flag does not need it. If the
        transfer has succeeded already, `report` is its bookkeeping.
        """
        words = self.words
        # Ids grow, and a quick client may be waiting for its next transfer by now.
        if report and not words[AWAITED] >= words[LAUNCHED] == number:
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
        words, seen, previewed, until = self.words, self._seen, self._previewed, 0.0
        while words[PREVIEWED] == previewed and words[REQUESTS_WRITTEN] == seen:
            now = perf_counter()
            if not until:
                is_told = words[FINISHED] == words[LAUNCHED_VALUE] and words[AWAITED] >= self._last
                if not (is_told or self._report):
                    return False
                until = now + self._time_to_spare()
            if now >= until:
                self.report_last()
                return False
        return True

    def report_last(self) -> None:
        """Do any bookkeeping that has been put off."""
        self._last = 0
        if report := self._report:
            self._report = None
            report()
