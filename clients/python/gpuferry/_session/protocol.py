"""The client's side of the conversation with a daemon. Does no I/O."""

import itertools
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gpuferry import errors
from gpuferry._memory.serving import ServingThread
from gpuferry._shared import compact
from gpuferry.errors import Cancelled, DeadlineExceeded, Error, LimitExceeded, NotFound
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Request, Response

#: The numbers of a `pb.Piece`, in field order.
Piece: TypeAlias = tuple[int, int, int, int, int, int, int]

_pack, _unpack = compact.REQUEST.pack, compact.SUCCESS_BODY.unpack
_COMPACT_BODY_BYTES = compact.REQUEST_BODY.size


class Pending:
    """A call or a transfer that the daemon has yet to answer."""

    number = 0
    ended = False
    result: Any = None
    error: Error | None = None
    callbacks: dict[Callable[[], None], None] | None = None

    def end(self, result: Any, error: Error | None) -> None:
        """May be repeated after an interruption, so an callback must bear being called twice."""
        if not self.ended:
            self.result, self.error, self.ended = result, error, True
        if self.callbacks:
            for callback in self.callbacks:
                callback()
            self.callbacks = None

    def on_end(self, callback: Callable[[], None]) -> None:
        if self.ended:
            callback()
        elif self.callbacks is None:
            self.callbacks = {callback: None}
        else:
            self.callbacks[callback] = None

    def forget(self, callback: Callable[[], None]) -> None:
        if self.callbacks:
            self.callbacks.pop(callback, None)

    def unwrap(self) -> Any:
        if self.error:
            raise errors.again(self.error)
        return self.result


class Inbox:
    """A region's unread notifications."""

    def __init__(self, region: int) -> None:
        self.region = region
        #: Each with its place in the order of arrival.
        self.payloads: deque[tuple[int, bytes]] = deque()
        self.closed: Error | None = None
        #: Ends, and is replaced, whenever there is something new to see.
        self.change = Pending()

    def check_open(self) -> None:
        if self.closed:
            raise errors.again(self.closed)

    def changed(self) -> None:
        self.change.end(None, None)
        self.change = Pending()


class _Queued:
    """A transfer that waits for room, with the requests that must follow it."""

    def __init__(self, request: Request, message: pb.Transfer, after: Sequence[Pending]) -> None:
        self.requests, self.message, self.after = [request], message, after
        self.since = time.monotonic()


class Protocol:
    """Every call and transfer that has no answer yet, and every unread notification.

    A method may be cut short at any point, after which only `end_all` is sure to work. So nothing
    leaves these tables before it has ended.
    """

    def __init__(
        self, send: Callable[[Request, Sequence[int]], None], send_compact: Callable[[bytes], None]
    ) -> None:
        self._send, self._send_compact = send, send_compact
        self._numbers = itertools.count(1)
        self._calls: dict[int, Pending] = {}
        #: Submitted and not ended, whether sent or queued.
        self.transfers: dict[int, Pending] = {}
        self.queued: OrderedDict[int, _Queued] = OrderedDict()
        self.inboxes: dict[int, Inbox] = {}
        self._unread: set[Inbox] = set()
        self.max_in_flight, self.max_message_bytes = 1, 4096
        #: News that promises quiet waits for it; see `ShareWindowRequest`.
        self.serving_thread: ServingThread | None = None
        #: Why the client has ended.
        self.lost: Error | None = None

    def call(self, request: Request, descriptors: Sequence[int] = ()) -> Pending:
        """The result is the serialized response."""
        self.check_alive()
        pending = Pending()
        pending.number = request.id = next(self._numbers)
        self._calls[pending.number] = pending
        self._send(request, descriptors)
        return pending

    def check_alive(self) -> None:
        if self.lost:
            raise errors.again(self.lost)

    def check_size(self, request: Request) -> None:
        # A request still gains an id, and a transfer a few signals, after this check.
        if (size := request.ByteSize()) + 1024 > self.max_message_bytes:
            raise LimitExceeded(
                f"a request of {size} bytes exceeds max_message_bytes ({self.max_message_bytes})"
            )

    def submit(
        self, transfer: Pending, request: Request, message: pb.Transfer, after: Sequence[Pending]
    ) -> None:
        """`message` is the transfer inside `request`. The result is its receipt's fields."""
        self.check_alive()
        transfer.number = message.id = next(self._numbers)
        self.transfers[transfer.number] = transfer
        if after or len(self.transfers) > self.max_in_flight or self.queued:
            self.queued[transfer.number] = _Queued(request, message, after)
            self._send_queued()
        else:
            self._send(request, ())

    def submit_compact(self, transfer: Pending, putting: bool, piece: Piece, token: bytes) -> bool:
        """False if it cannot go at once."""
        if self.lost or self.queued or len(self.transfers) >= self.max_in_flight:
            return False
        number = transfer.number = next(self._numbers)
        self.transfers[number] = transfer
        self._send_compact(_pack(_COMPACT_BODY_BYTES + len(token), putting, number, *piece) + token)
        return True

    def running(self) -> list[Pending]:
        return list(self.transfers.values())

    def send_after(self, transfer: Pending, request: Request) -> None:
        """Send a request about a transfer, but not ahead of it."""
        if transfer.number in self.queued:
            self.queued[transfer.number].requests.append(request)
        elif not transfer.ended:
            self._send(request, ())

    def cancel(self, transfer: Pending) -> None:
        if not self._end_if_queued(transfer, Cancelled("the transfer was cancelled")):
            self.send_after(transfer, Request(cancel=pb.CancelRequest(id=transfer.number)))

    def expire(self, transfer: Pending) -> None:
        self._end_if_queued(
            transfer, DeadlineExceeded("timeout: passed while waiting for its turn")
        )

    def _end_if_queued(self, transfer: Pending, error: Error) -> bool:
        """End a transfer here, if it has not been sent."""
        if transfer.number not in self.queued:
            return False
        transfer.end(None, error)
        del self.queued[transfer.number], self.transfers[transfer.number]
        return True

    def _send_queued(self) -> None:
        while self.queued and len(self.transfers) - len(self.queued) < self.max_in_flight:
            number, queued = next(iter(self.queued.items()))
            transfer, message = self.transfers[number], queued.message
            # Ended ones are judged here, because the daemon forgets old outcomes.
            if failure := next((earlier.error for earlier in queued.after if earlier.error), None):
                self._end_if_queued(
                    transfer, Cancelled(f"after: an earlier transfer failed: {failure}")
                )
                continue
            message.after.extend({earlier.number for earlier in queued.after if not earlier.ended})
            waited = time.monotonic() - queued.since
            if waited > 0.001:
                message.timeout = (message.timeout or 60) - waited
                if message.timeout <= 0:
                    self.expire(transfer)
                    continue
            del self.queued[number]
            for request in queued.requests:
                self._send(request, ())

    def take_notification(self, inbox: Inbox) -> bytes | None:
        """The next notification, if there is one."""
        if not inbox.payloads:
            return None
        self._acknowledge(inbox, 1)
        return inbox.payloads.popleft()[1]

    def take_all_notifications(self) -> list[bytes]:
        """The unread notifications of all regions."""
        if not self._unread:
            self.check_alive()
        taken: list[tuple[int, bytes]] = []
        while self._unread:
            if (inbox := self._unread.pop()).payloads:
                self._acknowledge(inbox, len(inbox.payloads))
                taken += inbox.payloads
                inbox.payloads.clear()
        return [payload for _, payload in sorted(taken)]

    def _acknowledge(self, inbox: Inbox, count: int) -> None:
        if not inbox.closed:
            request = pb.AcknowledgeRequest(region=inbox.region, count=count)
            self._send(Request(acknowledge=request), ())

    def open_inbox(self, region: int) -> Inbox:
        inbox = self.inboxes[region] = Inbox(region)
        inbox.closed = self.lost
        return inbox

    def close_inbox(self, inbox: Inbox) -> None:
        self.inboxes.pop(inbox.region, None)
        if not inbox.payloads:
            self._unread.discard(inbox)
        inbox.closed = NotFound("the region has been closed")
        inbox.changed()

    def feed(self, response: Response | bytes) -> None:
        if isinstance(response, bytes):
            if response[0]:
                response = Response.FromString(response)
            else:
                route, number, nbytes, seconds = _unpack(response)
                transport, path, staged, reason = compact.ROUTES[route]
                receipt = nbytes, seconds, transport, staged, reason, path
                self.transfers[number].end(receipt, None)
                del self.transfers[number]
                if self.queued:
                    self._send_queued()
                return
        if self.serving_thread:
            self.serving_thread.wait_for_withdrawn_copy()
        if number := response.id:
            if call := self._calls.get(number):
                failed = response.HasField("error")
                call.end(response.result, errors.decode(response.error) if failed else None)
                del self._calls[number]
            return
        news = response.news
        for note in news.notifications[:]:
            if inbox := self.inboxes.get(note.region):
                inbox.payloads.append((next(self._numbers), note.payload))
                self._unread.add(inbox)
                inbox.changed()
        for it in news.outcomes[:]:
            if transfer := self.transfers.get(it.id):
                receipt = it.nbytes, it.seconds, it.transport, it.staged, it.reason, it.path
                transfer.end(receipt, errors.decode(it.error) if it.HasField("error") else None)
                del self.transfers[it.id]
        if news.HasField("farewell"):
            self.end_all(errors.decode(news.farewell))
        elif self.queued:
            self._send_queued()

    def end_all(self, error: Error) -> None:
        """End everything. The daemon must no longer be touching our memory."""
        if self.serving_thread:
            self.serving_thread.stop()
        error = self.lost = self.lost or error
        for number, transfer in self.transfers.items():
            transfer.end(None, error if number in self.queued else errors.in_doubt(error))
        for call in self._calls.values():
            call.end(None, error)
        for inbox in self.inboxes.values():
            inbox.closed = error
            inbox.changed()
        for table in self.transfers, self.queued, self._calls, self.inboxes:
            table.clear()

    def drop_callbacks(self) -> None:
        changes = [inbox.change for inbox in self.inboxes.values()]
        for pending in *self.transfers.values(), *self._calls.values(), *changes:
            pending.callbacks = None
