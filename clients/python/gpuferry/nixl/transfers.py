"""Run NIXL's transfers between agents as gpuferry transfers.

Usually a post starts one gpuferry transfer, and a poll sees it end. All else would make the caller
wait, and is left to a thread: opening tokens, following memory that has moved to another region,
sending many descriptors in batches, and waiting for a receiver to make room for a notification.
"""

import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

import gpuferry
from gpuferry.nixl import errors, notifications
from gpuferry.nixl.handles import nixl_xfer_handle as nixl_xfer_handle
from gpuferry.nixl.memory import Span, Spans
from gpuferry.nixl.peers import Peer
from gpuferry.nixl.requests import Request
from gpuferry.nixl.requests import nixlXferTelemetry as nixlXferTelemetry
from gpuferry.nixl.rows import as_rows

if TYPE_CHECKING:
    from gpuferry.nixl.network import Network

#: Our own side of a transfer, and the peer's.
Sides: TypeAlias = tuple[Spans | Span, Spans | Span]

# NIXL's transfers do not wait for the caller's streams, so ours must not either.
_UNORDERED: dict[str, Any] = {"stream": False}
#: The daemon's limits that fewer descriptors at a time would stay within.
_SIZE_LIMITS = "max_pieces", "max_message_bytes", "client_queued_bytes"


class NetworkRequest(Request):
    """A transfer to or from an agent. It owns the gpuferry transfers of its latest post."""

    _selections: tuple[Any, Any] | None = None
    _prepared: gpuferry.Prepared | None = None
    #: Its latest post succeeded as one transfer, so that preparing it is worth a try.
    _went_plainly = False
    #: The notification of its latest post, if that is to follow earlier ones through the outbox.
    _queued_note = b""

    def __init__(
        self, network: "Network", writing: bool, peer: Peer, locate: Callable[[], Sides]
    ) -> None:
        """`locate` finds both sides, and is called again if their regions are replaced."""
        self._network, self.writing, self.peer, self._locate = network, writing, peer, locate
        self._lock = threading.RLock()
        #: The transfers that a poll must look at, and the one that our thread waits for.
        self._polled: list[gpuferry.Transfer] = []
        self._awaited: gpuferry.Transfer | None = None
        self._take(locate())

    def _take(self, sides: Sides) -> None:
        ours, theirs = self._sides = sides
        if isinstance(ours, Span) and isinstance(theirs, Span):
            self._count, alike = 1, ours.length == theirs.length
        elif isinstance(ours, Spans) and isinstance(theirs, Spans):
            self._count, alike = len(ours.offsets), _alike(ours, theirs)
        else:
            alike = False
        if not alike:
            raise errors.nixlInvalidParamError(
                "the two sides' descriptors differ in number or length"
            )
        self._near, self._far = ours.used(), theirs.used()

    def _any_closed(self) -> bool:
        for registration in self._near + self._far:  # noqa: SIM110 (A generator is slower.)
            if registration.closed:
                return True
        return False

    def _locate_again(self) -> None:
        """Raises if some of the memory has been deregistered."""
        if self._prepared:
            self._free()
        self._selections = self._prepared = None
        # Another thread may close a region just after it has been found, so only a closed one that
        # is found again means that the memory has gone.
        while closed := {it for it in self._near + self._far if it.closed}:
            self._take(self._locate())
            if closed.intersection(self._near):
                raise errors.nixlNotFoundError("some of its local memory has been freed")
            if closed.intersection(self._far):
                raise self._disconnected(f"agent {self.peer.name!r} has deregistered this memory")

    def _disconnected(self, cause: str) -> errors.NixlError:
        """NIXL removes a peer whenever it reports a disconnect, and engines count on that."""
        self._network.peers.remove(self.peer)
        return errors.nixlRemoteDisconnectError(cause)

    def set_note(self, note: bytes) -> None:
        self.note = note

    def _count_descriptors(self) -> int:
        if self._count == 1 or not self.merges:
            return self._count
        follows: Any = True
        for _, which, parts, offsets, lengths in self._sides:  # type: ignore[misc]
            follows &= (offsets + lengths)[:-1] == offsets[1:]
            for column in which, parts:
                if not isinstance(column, int):
                    follows &= column[:-1] == column[1:]
        return self._count - int(np.count_nonzero(follows))

    def post(self) -> None:
        if self.peer.removed:
            raise errors.nixlNotFoundError(f"agent {self.peer.name!r} has been removed")
        self._began = time.monotonic()
        if self._any_closed():
            self._locate_again()
        # A notification must not overtake earlier ones, and the bytes need not wait for those. So
        # it then joins their queue once the bytes have moved, which is when NIXL sends it too.
        outbox = self._network.outbox
        self._queued_note = self.note if outbox.is_sending_to(self.peer.mailbox) else b""
        payload = outbox.signature + self.note if self.note and not self._queued_note else b""
        plain = self._count <= self.peer.most_descriptors and len(payload) <= notifications.LONGEST
        if plain and (self._selections or all(it.region for it in self._far)):
            try:
                started = self._start_plainly(payload)
            except (gpuferry.LimitExceeded, gpuferry.NotFound):
                started = []
            except gpuferry.Error as error:
                raise errors.translate(error) from error
        else:
            started = []
        self._posting = time.monotonic() - self._began
        self._posted, self.ended, self._thread = True, False, None
        self._network.running.add(self)
        self._polled = started
        if not started:
            self._in_thread(partial(self._run, payload))

    def _start_plainly(self, payload: bytes) -> list[gpuferry.Transfer]:
        client = self._network.client
        sides = self._selections = self._selections or self._select(*self._sides, True)
        # A transfer can carry the note only if its far side is one region. Otherwise the note
        # follows as a transfer of its own.
        notify = payload if payload and len(self._far) == 1 else None
        # Preparing waits for the daemon, and most handles are posted once. So it is left until a
        # handle that has worked is posted again. One piece is as quick without.
        if self._went_plainly and self._count > 1 and not self._prepared:
            with suppress(gpuferry.Error, TimeoutError):  # A plain transfer reports any refusal.
                prepare = client.prepare_put if self.writing else client.prepare_get
                self._prepared = prepare(*sides, **_UNORDERED)
                self._free = weakref.finalize(self, self._prepared.close)
                self._free.atexit = False
        self._went_plainly, self._payload = False, payload
        started = [self._prepared.start(notify) if self._prepared else self._start(sides, notify)]
        if payload and not notify:
            started.append(self._network.outbox.start(self.peer.mailbox, payload, started))
        return started

    def _select(self, ours: Any, theirs: Any, try_rows: bool = False) -> tuple[Any, Any]:
        """The source and the destination, with one pair of selections for each pair of regions."""
        here: Any
        if type(ours) is Span:
            here, there = ours.selection(), theirs.selection()
        elif type(ours.which) is int and type(theirs.which) is int:
            rows = try_rows and as_rows(ours, theirs)
            here, there = rows or (ours.selection(ours.which), theirs.selection(theirs.which))
        else:
            pairs, here, there = ours.which * len(theirs.registrations) + theirs.which, [], []
            order = pairs.argsort(kind="stable")
            for some in np.split(order, np.flatnonzero(np.diff(pairs[order])) + 1):
                near, far = divmod(pairs.item(some[0]), len(theirs.registrations))
                here.append(ours.picked(some).selection(near))
                there.append(theirs.picked(some).selection(far))
        return (here, there) if self.writing else (there, here)

    def _start(self, sides: tuple[Any, Any], notify: bytes | None) -> gpuferry.Transfer:
        client = self._network.client
        options = _UNORDERED if notify is None else {"stream": False, "notify": notify}
        return (client.put if self.writing else client.get)(*sides, **options)

    def poll(self) -> bool:
        if not (polled := self._polled):
            return super().poll()
        if polled[-1].done():
            with self._lock:  # The progress thread polls too.
                if polled is self._polled:
                    self._polled = []
                    self._conclude(polled)
        return self.ended

    def _conclude(self, ended: list[gpuferry.Transfer]) -> None:
        receipt = None
        try:
            receipt = ended[0].wait()
            if len(ended) > 1:
                ended[1].wait()
        except gpuferry.Error as error:
            if receipt:
                self._note_receipt(receipt)
            cause = type(error)(str(error))
            self._in_thread(partial(self._run, self._payload, cause, moved=bool(receipt)))
        else:
            self._went_plainly = True
            self._note_receipt(receipt)
            self._end()

    def _note_receipt(self, receipt: gpuferry.Receipt) -> None:
        self._nbytes, self._moving = receipt.nbytes, receipt.seconds
        if receipt.reason:
            self._network.check_path(receipt, self._near[0], self._far[0])

    def _end(self, failure: tuple[type[Exception], str] | None = None) -> None:
        if self._queued_note and not failure:
            try:
                self._network.outbox.enqueue(self.peer.mailbox, self._queued_note)
            except gpuferry.Error as error:
                failure = type(errors.translate(error, with_peer=True)), str(error)
        self._network.running.discard(self)
        super()._end(failure)

    # The rest runs on the request's own thread.

    def _run(
        self, payload: bytes, cause: gpuferry.Error | None = None, moved: bool = False
    ) -> None:
        """Do the transfer, after a plain attempt if that has failed with `cause`."""
        try:
            try:
                if cause and not _may_be_overcome(cause):
                    raise type(cause)(str(cause))
                if not moved:
                    payload = self._move_wherever_it_is(payload)
                for fragment in notifications.fragments(payload) if payload else ():
                    self._wait_for(partial(self._network.outbox.start, self.peer.mailbox, fragment))
            except TimeoutError as error:
                raise gpuferry.Unavailable(str(error)) from None
        except (gpuferry.Unavailable, gpuferry.NotFound) as error:
            raise self._disconnected(str(error)) from None
        self._moving = time.monotonic() - self._began - self._posting

    def _move_wherever_it_is(self, payload: bytes) -> bytes:
        """Returns the notification if that has yet to be sent."""
        dead: set[str] = set()
        while True:
            try:
                self.peer.open(self._far)
                return self._move(payload)
            except errors.TOKEN_ENDED as error:
                own = self.peer is self._network.peers.own
                if not (
                    self._any_closed() or (not own and self.peer.follow_moves(self._far, dead))
                ):
                    raise self._disconnected(str(error)) from None
            self._locate_again()

    def _move(self, payload: bytes) -> bytes:
        """Move the descriptors in order, in batches that the daemons accept."""
        ours: Any
        theirs: Any
        ours, theirs = self._sides
        carried = len(self._far) == 1 and len(payload) <= notifications.LONGEST
        batches = [np.arange(self._count)]
        while batches:
            rows = batches.pop()
            try:
                if len(rows) <= self.peer.most_descriptors:
                    whole = len(rows) == self._count
                    sides = (ours, theirs) if whole else (ours.picked(rows), theirs.picked(rows))
                    notify = payload if payload and carried and not batches else None
                    receipt = self._wait_for(partial(self._start, self._select(*sides), notify))
                    self._note_receipt(receipt)
                    continue
            except (gpuferry.LimitExceeded, gpuferry.InvalidRequest) as error:
                if len(rows) == 1 or not (_is_too_large(error) or _overlaps(error)):
                    raise
                if _is_too_large(error):
                    self.peer.most_descriptors = len(rows) // 2
                elif len(unique := _without_repeats(ours, theirs, rows)) < len(rows):
                    batches.append(unique)
                    continue
            batches += rows[len(rows) // 2 :], rows[: len(rows) // 2]
        if self._count > 1:
            self._nbytes = int(np.broadcast_to(ours.lengths, self._count).sum())
        return b"" if carried else payload

    def _wait_for(self, start: Callable[[], gpuferry.Transfer]) -> gpuferry.Receipt:
        def start_unless_released() -> gpuferry.Transfer:
            with self._lock:
                if self._released:
                    raise gpuferry.Cancelled("this transfer handle has been released")
                self._awaited = start()
                return self._awaited

        return notifications.once_there_is_room(start_unless_released)

    def release(self) -> None:
        with self._lock:
            self._released = True
            running = [*self._polled, self._awaited]
        if self._prepared:
            self._free()
        for transfer in running:
            if transfer and not transfer.done():
                transfer.cancel()
                with suppress(gpuferry.Error):
                    transfer.wait()


def _alike(ours: Spans, theirs: Spans) -> bool:
    if len(ours.offsets) != len(theirs.offsets):
        return False
    same = ours.lengths == theirs.lengths
    return same if isinstance(same, bool) else bool(same.all())


def _is_too_large(error: Exception) -> bool:
    too_much = isinstance(error, gpuferry.LimitExceeded)
    return too_much and any(limit in str(error) for limit in _SIZE_LIMITS)


def _overlaps(error: Exception) -> bool:
    """NIXL lets descriptors overlap, and the last one wins. The daemon refuses such a transfer."""
    return isinstance(error, gpuferry.InvalidRequest) and "overlaps" in str(error)


def _may_be_overcome(error: Exception) -> bool:
    """Whether the transfer's notification has surely not arrived, and another try may succeed."""
    too_much = _is_too_large(error) or notifications.is_full(error)
    return too_much or isinstance(error, (*errors.TOKEN_ENDED, gpuferry.InvalidRequest))


def _without_repeats(ours: Spans, theirs: Spans, rows: Any) -> Any:
    """Those of the rows whose pair of descriptors does not come again in a later one."""
    columns = np.stack(np.broadcast_arrays(*ours[1:], *theirs[1:]), axis=1)[rows[::-1]]
    return np.sort(rows[::-1][np.unique(columns, axis=0, return_index=True)[1]])
