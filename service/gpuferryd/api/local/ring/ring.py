"""The daemon's end of a client's ring. The client can write any of it at any time.

So each byte of a request is copied out before anything looks at it. What the daemon must rely on,
such as how far it has read, is kept here and only shown to the client.
"""

from collections.abc import Sequence
from time import perf_counter

from gpuferry._shared import ring
from gpuferry._shared.framing import LARGE_FRAME
from gpuferry._shared.ring import (
    DAEMON_SLEEPS,
    PREVIEWED,
    REQUEST_BYTES,
    REQUESTS_READ,
    REQUESTS_WRITTEN,
)
from gpuferry.errors import InvalidRequest
from gpuferryd.api.frame_kinds import Unpack
from gpuferryd.api.local.bypass import Reader
from gpuferryd.api.local.ring.early import EarlyLaunches, TemplateStarter
from gpuferryd.api.local.ring.starters import RingStarters
from gpuferryd.config.settings import Settings
from gpuferryd.core.memory.device import Gpu, Mapping
from gpuferryd.core.transfers.about import About
from gpuferryd.core.transfers.shortcuts import EarlyTemplate, Template
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.failures import as_error
from gpuferryd.runtime.poller import Poller, Spin

_prefix = ring.PREFIX.unpack_from
_LONG_BYTES = 8 << 10
_SCRIBBLED = "ring: it does not hold a request where its counter says so"


class Ring(RingStarters):
    """A `Bypass`, until `close`. Its client owns the mapping."""

    __slots__ = (
        "_kept", "_longest", "_reader", "_serve_compact", "_serving", "_spin", "early",
    )  # fmt: skip

    def __init__(
        self,
        mapping: Mapping,
        poller: Poller,
        settings: Settings,
        gpus: Sequence[Gpu],
        early: EarlyLaunches,
        reader: Reader,
    ) -> None:
        super().__init__(mapping, poller, gpus, reader.ring_doorbell)
        self._spin = Spin(settings.spin_seconds, settings.max_spin_seconds)
        self._reader, self._serve_compact, self.early = reader, reader.serve_compact, early
        self._longest = min(ring.LONGEST_FRAME, settings.max_message_bytes)
        #: Where the request that is being served begins, counted like `_read`.
        self._serving = 0
        #: The same for each request that a GPU is still reading, oldest first.
        self._kept: dict[Transfer, int] = {}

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
            elif was_idle or self._waits_for_retiring():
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
        self._kept[transfer] = self._serving
        transfer.on_end(lambda _: self._release_frame(transfer))

    def _release_frame(self, transfer: Transfer) -> None:
        del self._kept[transfer]
        if not self._closed:
            self.words[REQUESTS_READ] = next(iter(self._kept.values()), self._read)

    def add_template(
        self, description: bytes, size: int, unpack: Unpack, template: Template, about: About
    ) -> None:
        if isinstance(template, EarlyTemplate) and template.early:
            starter = TemplateStarter(self.early, template, template.early, unpack, about)
            self.add_starter(description, size, starter)

    def remove_template(self, description: bytes, size: int, template: Template) -> None:
        if isinstance(template, EarlyTemplate):
            self.remove_starter(description, size)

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
        self._replays.clear()
        del self._reader, self._serve_compact, self._ring_doorbell  # They refer back to us.
