"""Run NIXL's transfer handles as gpuferry transfers."""

import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

import gpuferry
from gpuferry.nixl import errors
from gpuferry.nixl.memory import Span, Spans
from gpuferry.nixl.peers import Peer

_CLOSED = attrgetter("closed")
# NIXL's transfers do not wait for the caller's streams, so ours must not either.
_UNORDERED: dict[str, Any] = {"stream": False}


class nixlXferTelemetry(NamedTuple):
    """The figures of one finished transfer. Times are in microseconds."""

    startTime: int
    postDuration: int
    xferDuration: int
    totalBytes: int
    descCount: int


class nixl_xfer_handle:
    """A transfer whose two sides are worked out once, and which can be posted again and again.

    It owns the gpuferry transfers of its latest post. `release` cancels any that are still running.
    """

    def __init__(
        self,
        client: gpuferry.Client,
        writing: bool,
        ours: Spans | Span,
        theirs: Spans | Span,
        peer: Peer,
        note: bytes,
        on_disconnect: Callable[[Peer], None],
    ) -> None:
        self._client, self._writing, self._peer = client, writing, peer
        self.note, self._on_disconnect = note, on_disconnect
        self._running: list[gpuferry.Transfer] = []
        self._released = False
        self._prepared: gpuferry.Prepared | None = None
        self._succeeded = False
        self._lists: tuple[Spans, Spans] | None = None
        self._sides: tuple[Any, Any]
        if isinstance(ours, Span) and isinstance(theirs, Span) and ours.length == theirs.length:
            self._registrations, self._one_region = [ours.registration], True
            self._sides = ours.selection(), theirs.selection()
        elif isinstance(ours, Spans) and isinstance(theirs, Spans) and _alike(ours, theirs):
            self._select(ours, theirs)
        else:
            raise errors.nixlInvalidParamError(
                "the two sides' descriptors differ in number or length"
            )

    def _select(self, ours: Spans, theirs: Spans) -> None:
        """Set the transfer's sides, with one pair of selections for each pair of regions."""
        self._lists = ours, theirs
        if isinstance(ours.which, int) and isinstance(theirs.which, int):
            groups = [(ours.which, theirs.which, ours, theirs)]
        else:
            pairs, groups = ours.which * len(theirs.registrations) + theirs.which, []
            for pair in np.flatnonzero(np.bincount(pairs)).tolist():
                near, far = divmod(pair, len(theirs.registrations))
                groups.append((near, far, ours.picked(pairs == pair), theirs.picked(pairs == pair)))
        self._registrations = [ours.registrations[near] for near, *_ in groups]
        self._one_region = len({far for _, far, *_ in groups}) == 1
        here = [spans.selection(near) for near, _, spans, _ in groups]
        there = [spans.selection(far) for _, far, _, spans in groups]
        self._sides = here, there

    def post(self) -> str:
        if self._released:
            raise errors.nixlInvalidParamError("this transfer handle has been released")
        if self._running and not self._running[-1].done():
            raise errors.nixlRepostActiveError("this handle's transfer has not ended")
        if self._peer.memory.removed:
            raise errors.nixlNotFoundError(f"agent {self._peer.memory.name!r} has been removed")
        if self._closed_here():
            raise errors.nixlNotFoundError("some of its local memory has been deregistered")
        # A transfer can carry the note only if its far side is one region. Otherwise the note
        # follows as a transfer of its own.
        notify = self._peer.addressed(self.note) if self.note and self._one_region else None
        self._began = time.monotonic()
        try:
            self._running = [self._start(notify)]
            if self.note and not self._one_region:
                self._running.append(self._peer.notify_after(self._running, self.note))
        except gpuferry.Error as error:
            raise errors.translate(error) from error
        self._posting = time.monotonic() - self._began
        return "PROC"

    def _start(self, notify: bytes | None) -> gpuferry.Transfer:
        client, sides = self._client, self._sides if self._writing else self._sides[::-1]
        # Preparing waits for the daemon, and most handles are posted once. So it is left until a
        # handle that has worked is posted again. One piece is as quick without.
        if self._succeeded and self._lists and not self._prepared:
            self._succeeded = False
            with suppress(gpuferry.Error, TimeoutError):  # A plain transfer reports any refusal.
                prepare = client.prepare_put if self._writing else client.prepare_get
                self._prepared = prepare(*sides, **_UNORDERED)
                self._free = weakref.finalize(self, self._prepared.close)
                self._free.atexit = False
        if self._prepared:
            return self._prepared.start(notify)
        options = _UNORDERED if notify is None else {**_UNORDERED, "notify": notify}
        return (client.put if self._writing else client.get)(*sides, **options)

    def _closed_here(self) -> bool:
        return any(map(_CLOSED, self._registrations))

    def state(self) -> str:
        """Return "PROC" while the transfer runs and "DONE" once it has succeeded, or raise."""
        if not self._running:
            raise errors.nixlNotPostedError("this handle has not been posted")
        if not self._running[-1].done():
            return "PROC"
        try:
            for transfer in self._running:
                transfer.wait()
        except gpuferry.Error as error:
            if isinstance(error, gpuferry.InvalidRequest) and self._drop_repeats():
                return self.post()
            raise self._failed(error) from error
        self._succeeded = True
        return "DONE"

    def _failed(self, error: gpuferry.Error) -> errors.NixlError:
        """Forget the peer if the error says that it has gone, and return NIXL's exception.

        A variable of `state` must not hold that, since its traceback holds that frame in turn.
        """
        failure = errors.translate(error, with_peer=not self._closed_here())
        if isinstance(failure, errors.nixlRemoteDisconnectError):
            self._on_disconnect(self._peer)
        return failure

    def _drop_repeats(self) -> bool:
        """Remove repeated pairs of descriptors, and return whether there were any.

        NIXL allows a pair to appear twice, which the daemon refuses as an overlap. That is rare, so
        it is looked for only after a refusal.
        """
        if self._lists is None:
            return False
        ours, theirs = self._lists
        columns = np.stack(np.broadcast_arrays(*ours[1:], *theirs[1:]), axis=1)
        firsts = np.sort(np.unique(columns, axis=0, return_index=True)[1])
        if len(firsts) == len(columns):
            return False
        self._select(ours.picked(firsts), theirs.picked(firsts))
        return True

    def telemetry(self) -> nixlXferTelemetry:
        if self.state() != "DONE":
            raise errors.nixlNoTelemetryError("this handle's transfer has not ended")
        receipt = self._running[0].wait()
        times = self._began, self._posting, self._posting + receipt.seconds
        began, posting, whole = (round(1e6 * seconds) for seconds in times)
        count = len(self._lists[0].offsets) if self._lists else 1
        return nixlXferTelemetry(began, posting, whole, receipt.nbytes, count)

    def release(self) -> None:
        """End the handle, cancelling any running transfer. On return, its memory is quiet."""
        self._released = True
        if self._prepared:
            self._free()
        for transfer in self._running:
            if not transfer.done():
                transfer.cancel()
                with suppress(gpuferry.Error):
                    transfer.wait()


def _alike(ours: Spans, theirs: Spans) -> bool:
    return len(ours.offsets) == len(theirs.offsets) and bool(np.all(ours.lengths == theirs.lengths))
