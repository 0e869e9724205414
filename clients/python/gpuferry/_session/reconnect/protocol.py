"""The protocol of a client that outlives its daemon.

It is in one of three states:

- *Attached*, in which it differs from `Protocol` only in keeping each request until it has ended.
- *Paused*, from the first sign that the daemon is exiting. New transfers queue here, and so do
  those that the daemon hands back unstarted. Calls still go to the daemon, which may hand them
  back too.
- *Away*, from the daemon's end until `resume`. Nothing is sent.
"""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial

from gpuferry import errors
from gpuferry._session.carriers.absent import RESTARTING
from gpuferry._session.carriers.carrier import AT_MOST_ONCE
from gpuferry._session.protocol import Pending, Protocol, Queued
from gpuferry._session.reconnect import frames
from gpuferry._session.reconnect.record import Record
from gpuferry._shared import compact
from gpuferry._shared.defaults import DEFAULT_TIMEOUT
from gpuferry.errors import Cancelled, Error, Unavailable
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Request, Response

# Each of these is one of several calls that must all reach the same daemon. At a restart it fails,
# and `Session.across_restarts` begins them all again.
_FOR_ONE_DAEMON = frozenset(
    {"attach", "deposit", "register", "allocate", "keep", "kept"}
    | {"share_signals", "share_ring", "share_window", "share_slots"}
)


class ReconnectingProtocol(Protocol):
    """Until its `Watcher` has set `on_away`, losing the daemon ends it as it does any other."""

    def __init__(
        self,
        send: Callable[[Request, Sequence[int]], None],
        send_compact: Callable[[bytes, Sequence[compact.Bytes]], bool],
    ) -> None:
        super().__init__(send, send_compact)
        self.record = Record()
        #: Called inside the step in which the daemon is lost.
        self.on_away: Callable[[], None] | None = None
        #: How long it waits for a new daemon.
        self.seconds = 0.0
        self.paused = self.away = self._detaching = False
        #: Ends with the pause, or with the client.
        self.resumed = Pending()
        #: The unanswered calls that can be made again, and those of them that have had no effect.
        self._requests: dict[int, Request] = {}
        self._not_started: set[int] = set()
        #: The protobuf transfers that have not ended, each with its timeout as first given. Each
        #: way of ending removes them, since a callback would slow the wait for them down.
        self._submitted: dict[int, tuple[Queued, float]] = {}
        #: By transfer: the requests about it that have been sent after it.
        self._followers: dict[int, list[Request]] = {}

    # Sending.

    def call(self, request: Request, descriptors: Sequence[int] = ()) -> Pending:
        self.check_alive()
        kind = request.WhichOneof("call")
        self._detaching |= kind == "detach"
        if self.away and (self._detaching or kind in _FOR_ONE_DAEMON):
            if self._detaching:
                self.end_all(Cancelled("the client was closed"))
            (refused := Pending()).end(None, Unavailable(RESTARTING))
            return refused
        self.record.sending(request)
        pending = super().call(request, descriptors)
        if kind not in _FOR_ONE_DAEMON:
            self._requests[pending.number] = request
            if self.away:
                self._not_started.add(pending.number)
        pending.on_end(partial(self._answered, pending, request))
        return pending

    def _answered(self, call: Pending, request: Request) -> None:
        self._requests.pop(call.number, None)
        if not self.lost:
            self.record.answered(request, None if call.error else call.value)

    def tell(self, request: Request) -> None:
        if request.HasField("release"):
            upcoming = next(self.numbers)
            oldest = next(iter(self.transfers), upcoming)
            self.record.release(request.release.prepared, upcoming, oldest)
        super().tell(request)

    def submit(
        self, transfer: Pending, request: Request, message: pb.Transfer, after: Sequence[Pending]
    ) -> None:
        submitted = Queued(request, message, after), message.timeout
        super().submit(transfer, request, message, after)
        if not transfer.ended:
            self._submitted[transfer.number] = submitted
            self.record.leases.note_transfer(message)

    def cancel_lease(self, lease: Pending) -> None:
        self.record.sending(Request(cancel=pb.CancelRequest(lease=lease.number)))
        super().cancel_lease(lease)

    def send_after(self, transfer: Pending, request: Request) -> None:
        if not transfer.ended:
            self._followers.setdefault(transfer.number, []).append(request)
            transfer.on_end(partial(self._forget_followers, transfer.number))
        super().send_after(transfer, request)

    def _forget_followers(self, number: int) -> None:
        self._followers.pop(number, None)

    def _end_if_queued(self, transfer: Pending, error: Error) -> bool:
        if was_queued := super()._end_if_queued(transfer, error):
            self._submitted.pop(transfer.number, None)
        return was_queued

    # Receiving.

    def feed(self, response: Response | bytes) -> None:
        if isinstance(response, bytes):
            if not response[0]:
                if not self.away:
                    super().feed(response)
                return
            response = Response.FromString(response)
        if response.id:
            self._feed_answer(response)
            return
        news = response.news
        if news.ended_names:
            self.record.end_names(news.ended_names)
        if not self.on_away:
            super().feed(response)
        elif not self.away:
            self._feed_news(response)
        elif news.HasField("farewell") and not news.exiting:
            super().feed(response)  # An abort. Anything else has followed the daemon's farewell.

    def _hear_lease(self, status: pb.LeaseStatus) -> None:
        self.record.leases.hear(status)
        super()._hear_lease(status)

    def _feed_answer(self, response: Response) -> None:
        if self.away:
            return
        if self.on_away and response.error.not_started:
            self.pause()
            if response.id in self._requests:
                self._not_started.add(response.id)
                return
        super().feed(response)

    def _feed_news(self, response: Response) -> None:
        news, usual = response.news, not self.paused
        for outcome in news.outcomes[:]:
            if outcome.HasField("error") and outcome.error.not_started:
                usual = False
            elif outcome.id not in self.queued:
                self._submitted.pop(outcome.id, None)
        if usual and not news.exiting:
            super().feed(response)
        else:
            self._feed_news_of_restart(response)

    def _feed_news_of_restart(self, response: Response) -> None:
        news = response.news
        # Over gRPC a refusal comes twice, as an outcome and as its call's status.
        outcomes = [it for it in news.outcomes if it.id not in self.queued]
        for outcome in outcomes:
            if outcome.error.not_started and (transfer := self.transfers.get(outcome.id)):
                self.pause()
                self._take_back(transfer)
        ended = [it for it in outcomes if not it.error.not_started]
        leaving = news.exiting and not self._detaching
        farewell = errors.decode(news.farewell)
        if leaving:
            self.pause()
        if leaving or len(ended) < len(news.outcomes):
            response = Response(news=news)
            del response.news.outcomes[:]
            response.news.outcomes.extend(ended)
            if leaving:
                response.news.ClearField("farewell")
        super().feed(response)
        if leaving:
            self._lose(farewell)

    # The daemon goes.

    def pause(self) -> None:
        if not (self.paused or self.lost):
            self.paused, self.max_in_flight, self.resumed = True, 0, Pending()
            self.patient_until = time.monotonic() + self.seconds

    def _take_back(self, transfer: Pending) -> None:
        """Queue a transfer that was sent, and of which the daemon has done nothing."""
        if submitted := self._submitted.get(transfer.number):
            queued, timeout = submitted
            message = queued.message
            message.ClearField("after")
            message.timeout = timeout or DEFAULT_TIMEOUT
            # Its prepared transfer may have been released since, so it no longer counts on that.
            if made := self.record.request_of(message.prepared):
                message.prepared = 0
                message.sources.extend(made.transfer.sources)
                message.destinations.extend(made.transfer.destinations)
        else:
            frame = b"".join((transfer.frame, *transfer.frame_parts))
            queued = Queued(*frames.request_for(frame, self.record), ())
            queued.message.id = transfer.number
            queued.since -= time.perf_counter() - transfer.sent
            self._submitted[transfer.number] = queued, queued.message.timeout
        followers = self._followers.get(transfer.number, [])
        queued.requests[1:] = followers
        self.queued[transfer.number] = queued
        if any(request.HasField("cancel") for request in followers):
            self.cancel(transfer)

    def _lose(self, farewell: Error) -> None:
        """The daemon has gone, and no longer touches the client's memory."""
        assert self.on_away is not None
        if self.serving_thread:
            self.serving_thread.hang_up()
        self.away, self.patient_until = True, math.inf
        self.generation += 1
        self.on_away()
        for number, transfer in list(self.transfers.items()):
            if number in self.queued:
                continue
            if farewell.not_started and not transfer.ended:
                self._take_back(transfer)
            else:
                if not transfer.ended:
                    self.record.leases.note_transfer(self._message_of(transfer), farewell)
                transfer.end(None, errors.in_doubt(farewell))
                del self.transfers[number]
                self._submitted.pop(number, None)
        for number, call in list(self._calls.items()):
            request = self._requests.get(number)
            untouched = farewell.not_started or number in self._not_started
            if not request or (request.WhichOneof("call") in AT_MOST_ONCE and not untouched):
                call.end(None, errors.in_doubt(farewell) if request else Unavailable(RESTARTING))
                del self._calls[number]

    def _message_of(self, transfer: Pending) -> pb.Transfer:
        """One that names its sides, however it was sent."""
        if submitted := self._submitted.get(transfer.number):
            made = self.record.request_of(submitted[0].message.prepared)
            return made.transfer if made else submitted[0].message
        frame = b"".join((transfer.frame, *transfer.frame_parts))
        return frames.request_for(frame, self.record)[1]

    def _end_leases_that_are_over(self) -> None:
        for number, error in self.record.leases.over(self.record.regions):
            self.record.leases.forget(number)
            self._end_lease(number, error)

    def expire_overdue(self) -> None:
        """Fail the queued transfers and the leases that are over. No daemon is timing them."""
        if self.away:
            self._end_leases_that_are_over()
        now = time.monotonic()
        for number, queued in list(self.queued.items()):
            if now - queued.since >= (queued.message.timeout or DEFAULT_TIMEOUT):
                self.expire(self.transfers[number])

    # Its successor is there.

    def resume(self, successor: "ReconnectingProtocol", call_timeout: float) -> None:
        """Go on where `successor` has left off, once its carrier has become ours."""
        self.routes, self.max_message_bytes = successor.routes, successor.max_message_bytes
        self.max_in_flight = successor.max_in_flight
        self.record.end_names(successor.record.ended_names)
        self.paused = self.away = False
        self.patient_until = time.monotonic() + call_timeout
        self._end_leases_that_are_over()
        for request in self.record.restoring():
            self.send(request, ())
        for number in sorted(self.queued):
            self.queued.move_to_end(number)
        self._send_queued()
        self._not_started.clear()
        for request in list(self._requests.values()):
            self.record.sending(request)
            self.send(request, ())
        for request in self.record.leases.cancels_to_repeat():
            self.send(request, ())
        self.resumed.end(None, None)

    def end_all(self, error: Error) -> None:
        super().end_all(error)
        self.on_away, self.patient_until = None, 0.0
        self.record.clear()
        self._submitted.clear()
        self.resumed.end(None, None)

    def drop_callbacks(self) -> None:
        super().drop_callbacks()
        self.resumed.callbacks = None
