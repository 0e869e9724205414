"""Track the client's unanswered calls and transfers, and its unread notifications. Does no I/O."""

import itertools
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from gpuferry import errors
from gpuferry._memory.serving import ServingThread
from gpuferry._shared import compact
from gpuferry._shared.compact import DESCRIBED
from gpuferry._shared.defaults import DEFAULT_TIMEOUT
from gpuferry._shared.ring import ANSWER
from gpuferry.errors import Cancelled, DeadlineExceeded, Error, LimitExceeded, NotFound
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Request, Response

#: The numbers of a `pb.Piece`, in field order.
Piece: TypeAlias = tuple[int, int, int, int, int, int, int]

_pack_head, _unpack = compact.HEAD.pack, ANSWER.unpack


class Pending:
    """Something that ends once, with a result or an error: usually a call or a transfer.

    It is like a future, but has no lock and no way to wait. `Connection` provides both.
    """

    #: The id by which the daemon's answer names it.
    number = 0
    #: When it was sent, if that was in a compact frame.
    sent = 0.0
    #: That frame after its head, in case it must be sent again: its fields, and then more parts.
    frame = b""
    frame_parts: Sequence[compact.Bytes] = ()
    ended = False
    value: Any = None
    error: Error | None = None
    #: For a transfer that has succeeded: the seconds before its first byte moved.
    waited = 0.0
    #: And the names that it has left out.
    skipped: tuple[str, ...] = ()
    #: A dict serves as an ordered set. It is made on first use, since most transfers need none.
    callbacks: dict[Callable[[], None], None] | None = None

    def end(self, result: Any, error: Error | None) -> None:
        """Record the outcome, unless there already is one, and run the callbacks.

        After an interruption this is called again, so a callback must be safe to run twice.
        """
        if not self.ended:
            self.value, self.error, self.ended = result, error, True
        if self.callbacks:
            for callback in self.callbacks:
                callback()
            self.callbacks = None

    def on_end(self, callback: Callable[[], None]) -> None:
        """Call `callback` when this ends, or at once if it has ended."""
        if self.ended:
            callback()
        elif self.callbacks is None:
            self.callbacks = {callback: None}
        else:
            self.callbacks[callback] = None

    def forget(self, callback: Callable[[], None]) -> None:
        """Undo `on_end`."""
        if self.callbacks:
            self.callbacks.pop(callback, None)

    def unwrap(self) -> Any:
        """Return the result, or raise a copy of the error."""
        if self.error:
            raise errors.again(self.error)
        return self.value


class Inbox:
    """A region's unread notifications. They can still be read after the region has closed."""

    def __init__(self, region: int) -> None:
        self.region = region
        #: Each payload, after a number that orders it among the notifications of all regions.
        self.payloads: deque[tuple[int, bytes]] = deque()
        #: Why no more will arrive, once the region or the client has ended.
        self.closed: Error | None = None
        #: For asyncio to wait on. It ends, and is replaced, at each arrival and at the closing.
        self.change = Pending()

    def check_open(self) -> None:
        if self.closed:
            raise errors.again(self.closed)

    def changed(self) -> None:
        self.change.end(None, None)
        self.change = Pending()


class Queued:
    """A transfer that has not been sent yet, with the requests about it that must follow it."""

    def __init__(self, request: Request, message: pb.Transfer, after: Sequence[Pending]) -> None:
        self.requests, self.message, self.after = [request], message, after
        self.since = time.monotonic()


class Protocol:
    """Every call and transfer that has no answer yet, and every unread notification.

    Requests leave through the two functions that it is given, and responses come in through `feed`.
    It ends with `end_all`. Its methods must run inside a step of the `Connection` that owns it.

    An exception may cut a method short at any point, after which only `end_all` is sure to work. So
    an entry is ended first and removed from its table second, and `end_all` can always find it.
    """

    def __init__(
        self,
        send: Callable[[Request, Sequence[int]], None],
        send_compact: Callable[[bytes, Sequence[compact.Bytes]], bool],
    ) -> None:
        self.send = send
        #: Once there is a ring, compact frames go straight to that.
        self.send_compact = send_compact
        self.numbers = itertools.count(1)
        self._calls: dict[int, Pending] = {}
        #: Submitted and not ended, whether sent or queued.
        self.transfers: dict[int, Pending] = {}
        #: The transfers that wait here because `max_in_flight` others are running, oldest first.
        self.queued: OrderedDict[int, Queued] = OrderedDict()
        #: Checkpoints that are being saved. Each is ended by its own thread, even after `end_all`.
        self.saves: set[Pending] = set()
        #: From the request for each until its end.
        self.leases: dict[int, Pending] = {}
        #: By the number that a compact frame gives each.
        self.routes = list(compact.ROUTES)
        self.inboxes: dict[int, Inbox] = {}
        self._unread: set[Inbox] = set()
        # Enough to attach. The daemon's welcome then gives the real limits.
        self.max_in_flight, self.max_message_bytes = 1, 4096
        #: Set once the client serves memory. The daemon may report an end while this thread is
        #: still copying, so responses are held back until it has finished. See
        #: `ShareWindowRequest`.
        self.serving_thread: ServingThread | None = None
        #: Why the client has ended, whether it was closed or lost its daemon. None until then.
        self.lost: Error | None = None
        #: Ends once `lost` has been set.
        self.farewell = Pending()
        #: Until this time of `time.monotonic`, a restart excuses answers that are late.
        self.patient_until = 0.0
        #: Goes up each time that the client loses a daemon and waits for the next.
        self.generation = 0

    def call(self, request: Request, descriptors: Sequence[int] = ()) -> Pending:
        """Send a request. The result of what this returns is the serialized response."""
        self.check_alive()
        pending = Pending()
        pending.number = request.id = next(self.numbers)
        self._calls[pending.number] = pending
        self.send(request, descriptors)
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
        """Send a transfer, or queue it if too many are running.

        `message` is the transfer inside `request`. When `transfer` succeeds, its result is the
        fields of its receipt.
        """
        self.check_alive()
        transfer.number = message.id = next(self.numbers)
        self.transfers[transfer.number] = transfer
        # One with `after` always passes through the queue, where its predecessors are looked at.
        if after or len(self.transfers) > self.max_in_flight or self.queued:
            self.queued[transfer.number] = Queued(request, message, after)
            self._send_queued()
        else:
            self.send(request, ())

    def submit_compact(
        self, transfer: Pending, fields: bytes, rest: Sequence[compact.Bytes]
    ) -> bool:
        """Send a transfer as a compact frame, whose `fields` go on with the parts in `rest`.

        If it cannot go at once, this does nothing and returns False, and the caller uses `submit`.
        """
        if self.lost or self.queued or len(self.transfers) >= self.max_in_flight:
            return False
        number = transfer.number = next(self.numbers)
        self.transfers[number] = transfer
        if not self.send_compact(_pack_head(DESCRIBED, number) + fields, rest):
            del self.transfers[number]
            return False
        transfer.sent, transfer.frame, transfer.frame_parts = time.perf_counter(), fields, rest
        return True

    def running(self) -> list[Pending]:
        return [*self.transfers.values(), *self.saves]

    def send_after(self, transfer: Pending, request: Request) -> None:
        """Send a request about a transfer, but never before it is sent or after it has ended."""
        if transfer.number in self.queued:
            self.queued[transfer.number].requests.append(request)
        elif not transfer.ended:
            self.send(request, ())

    def tell(self, request: Request) -> None:
        """Send a request that gets no answer, unless the client has ended."""
        if not self.lost:
            self.send(request, ())

    def cancel(self, transfer: Pending) -> None:
        if not self._end_if_queued(transfer, Cancelled("the transfer was cancelled")):
            self.send_after(transfer, Request(cancel=pb.CancelRequest(id=transfer.number)))

    def expire(self, transfer: Pending) -> None:
        """Fail a transfer whose timeout has passed, if it is queued. The daemon times the rest."""
        self._end_if_queued(
            transfer, DeadlineExceeded("timeout: passed while waiting for its turn")
        )

    def _end_if_queued(self, transfer: Pending, error: Error) -> bool:
        """Fail a transfer if the daemon has not been sent it, and return whether that was so."""
        if transfer.number not in self.queued:
            return False
        transfer.end(None, error)
        del self.queued[transfer.number], self.transfers[transfer.number]
        return True

    def _send_queued(self) -> None:
        """Send queued transfers, oldest first, for as long as the daemon has room for more."""
        while self.queued and len(self.transfers) - len(self.queued) < self.max_in_flight:
            number, queued = next(iter(self.queued.items()))
            transfer, message = self.transfers[number], queued.message
            # The daemon forgets old outcomes, so predecessors that have ended are judged here, and
            # only those that still run are named in the request.
            if failure := next((earlier.error for earlier in queued.after if earlier.error), None):
                self._end_if_queued(
                    transfer, Cancelled(f"after: an earlier transfer failed: {failure}")
                )
                continue
            message.after.extend({earlier.number for earlier in queued.after if not earlier.ended})
            # The timeout counts from submission, so take off the time spent in this queue.
            waited = time.monotonic() - queued.since
            if waited > 0.001:
                message.timeout = (message.timeout or DEFAULT_TIMEOUT) - waited
                if message.timeout <= 0:
                    self.expire(transfer)
                    continue
            del self.queued[number]
            for request in queued.requests:
                self.send(request, ())

    def lease(self, lease: Pending, request: Request) -> Pending:
        """Send the request for a lease, and return that call."""
        if self.lost:  # Not raised, since an exception in a step would abort the carrier.
            (refused := Pending()).end(None, self.lost)
            return refused
        lease.number = request.lease.id = next(self.numbers)
        self.leases[lease.number] = lease
        (call := self.call(request)).on_end(partial(self._forget_if_refused, lease, call))
        return call

    def _forget_if_refused(self, lease: Pending, call: Pending) -> None:
        if call.error and not self.lost:
            lease.end(None, Cancelled("lease: it was refused"))
            self.leases.pop(lease.number, None)

    def cancel_lease(self, lease: Pending) -> None:
        if lease.number in self.leases:
            self.tell(Request(cancel=pb.CancelRequest(lease=lease.number)))

    def _hear_lease(self, status: pb.LeaseStatus) -> None:
        if status.ended:
            error = errors.decode(status.error) if status.HasField("error") else None
            self._end_lease(status.id, error)

    def _end_lease(self, number: int, error: Error | None) -> None:
        if lease := self.leases.get(number):
            lease.end(None, error)
            del self.leases[number]

    def take_notification(self, inbox: Inbox) -> bytes | None:
        """Take a region's oldest notification, or return None if it has none."""
        if not inbox.payloads:
            return None
        self._acknowledge(inbox, 1)
        return inbox.payloads.popleft()[1]

    def take_all_notifications(self) -> list[bytes]:
        """Take the unread notifications of all regions, oldest first."""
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
        """Tell the daemon that notifications have been read, which makes room for more."""
        if not inbox.closed:
            request = pb.AcknowledgeRequest(region=inbox.region, count=count)
            self.send(Request(acknowledge=request), ())

    def open_inbox(self, region: int) -> Inbox:
        inbox = self.inboxes[region] = Inbox(region)
        inbox.closed = self.lost
        return inbox

    def close_inbox(self, inbox: Inbox, reason: Error | None = None) -> None:
        self.inboxes.pop(inbox.region, None)
        if not inbox.payloads:
            self._unread.discard(inbox)
        inbox.closed = reason or NotFound("the region has been closed")
        inbox.changed()

    def feed(self, response: Response | bytes) -> None:
        """Act on one response: an answer to a call, or news of transfers and notifications."""
        if isinstance(response, bytes):
            # A compact frame begins with a zero byte, which no protobuf message does. It is a
            # doorbell, or reports the success of one transfer.
            if response[0]:
                response = Response.FromString(response)
            elif response == compact.DOORBELL:
                return
            else:
                # One from the socket lacks the last field, which is then 0.
                route, number, nbytes, seconds, waited = _unpack(response.ljust(ANSWER.size, b"\0"))
                transport, path, staged, reason = self.routes[route]
                receipt = nbytes, seconds, transport, staged, reason, path
                (transfer := self.transfers[number]).waited = waited
                transfer.end(receipt, None)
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
                inbox.payloads.append((next(self.numbers), note.payload))
                self._unread.add(inbox)
                inbox.changed()
        for it in news.outcomes[:]:
            if ended := self.transfers.get(it.id):
                receipt = it.nbytes, it.seconds, it.transport, it.staged, it.reason, it.path
                ended.waited, ended.skipped = it.waited, tuple(it.skipped[:])
                ended.end(receipt, errors.decode(it.error) if it.HasField("error") else None)
                del self.transfers[it.id]
        for status in news.leases[:]:
            self._hear_lease(status)
        if news.HasField("farewell"):
            self.end_all(errors.decode(news.farewell))
        elif self.queued:
            self._send_queued()

    def end_all(self, error: Error) -> None:
        """End the client, and fail all that is pending. Calling this again is harmless.

        Callers take the failure to mean that their memory is quiet, so call this only once the
        daemon has stopped touching it. A transfer that was sent may have succeeded all the same,
        and its error says so.
        """
        if self.serving_thread:
            self.serving_thread.stop()
        error = self.lost = self.lost or error
        for number, transfer in self.transfers.items():
            transfer.end(None, error if number in self.queued else errors.in_doubt(error))
        for call in *self._calls.values(), *self.leases.values():
            call.end(None, error)
        for inbox in self.inboxes.values():
            inbox.closed = error
            inbox.changed()
        self.farewell.end(None, None)
        for table in self.transfers, self.queued, self._calls, self.inboxes, self.leases:
            table.clear()

    def drop_callbacks(self) -> None:
        """Remove every callback, so that `end_all` in a forked child runs none of the parent's."""
        changes = [inbox.change for inbox in self.inboxes.values()]
        tables = self.transfers, self._calls, self.leases
        for pending in *(it for table in tables for it in table.values()), *changes, self.farewell:
            pending.callbacks = None
