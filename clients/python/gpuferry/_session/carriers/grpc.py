"""Carry a client's messages over gRPC, where each kind of request is a method of its own."""

import os
import queue
import socket
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote

import grpc

from gpuferry import errors
from gpuferry._session.carriers.carrier import AT_MOST_ONCE
from gpuferry._session.carriers.ring import Ring
from gpuferry._shared.compact import Bytes
from gpuferry._shared.grpc_failures import NO_ANSWER, plain_cause
from gpuferry._threads import start_thread
from gpuferry.errors import Unavailable, Unsupported
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Request, Response

_SERVICE = "/gpuferry.v1.FerryService/"
_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.enable_http_proxy", 0),
)
_PING_SECONDS = 10
# What gRPC reports for a call whose connection or server has gone.
_BROKEN = errors.Cancelled.code, Unavailable.code
# A machine that dies closes no socket, so over TCP the daemon is pinged.
_KEEPALIVE = (
    ("grpc.keepalive_time_ms", 1000 * _PING_SECONDS),
    ("grpc.keepalive_timeout_ms", 1000 * _PING_SECONDS),
    ("grpc.http2.ping_timeout_ms", 1000 * _PING_SECONDS),
    ("grpc.http2.max_pings_without_data", 0),
)


def _channel(target: str, credentials: grpc.ChannelCredentials | None) -> Any:
    address, options = target.partition("://")[2], _OPTIONS + _KEEPALIVE
    if target.startswith("grpc+unix://"):
        address, options = f"unix:{quote(address)}", _OPTIONS  # type: ignore[assignment]
    if credentials:
        return grpc.secure_channel(address, credentials, options)
    return grpc.insecure_channel(address, options)


def _method_and_argument(request: Request) -> tuple[str, bytes]:
    name = request.WhichOneof("call") or ""
    return _SERVICE + name.title(), getattr(request, name).SerializeToString()


def call_once(
    target: str,
    credentials: grpc.ChannelCredentials | None,
    request: Request,
    secret: str,
    timeout: float,
) -> bytes:
    """Make one blocking call on a channel of its own, as the client that `secret` identifies."""
    method, argument = _method_and_argument(request)
    with _channel(target, credentials) as channel:
        try:
            call, header = channel.unary_unary(method), (("gpuferry-client", secret),)
            answer: bytes = call(argument, metadata=header, timeout=min(timeout, 1e6))
        except grpc.RpcError as failure:
            if failure.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise TimeoutError(f"the daemon has not answered in {timeout:g} s") from None
            raise errors.decode(_error(failure)) from None
    return answer


def status_of(target: str, timeout: float) -> pb.StatusResponse:
    return pb.StatusResponse.FromString(ask_unattached(target, "Status", b"", timeout))


def ask_unattached(target: str, method: str, argument: bytes, timeout: float) -> bytes:
    """Make a call that needs no client, and so works even while the daemon drains or is full."""
    with _channel(
        target if "://" in target else f"grpc+unix://{target}/grpc.sock", None
    ) as channel:
        try:
            call: Any = channel.unary_unary(_SERVICE + method)
            answer: bytes = call(argument, timeout=timeout)
        except grpc.RpcError as failure:
            if failure.code().name not in NO_ANSWER:
                raise errors.decode(_error(failure)) from None
            raise Unavailable(f"no daemon answers at {target}: {_cause(failure)}") from None
    return answer


class GrpcCarrier:
    """The `Carrier` for gRPC, over a Unix socket or TCP.

    It owns a channel, an eventfd and two threads, until `close`. One thread starts the calls, in
    order. The other reads the Attach stream, which brings outcomes and notifications. Whatever
    arrives is put in a queue as a `Response`, like those of the local socket, and the eventfd wakes
    the reader.
    """

    passes_descriptors = False
    takes_compact_frames = False
    shares_signal_page = False
    allows_spinning = False
    supports_serving = False
    ring: Ring | None = None

    def __init__(self, target: str, credentials: grpc.ChannelCredentials | None) -> None:
        self.same_machine = target.startswith("grpc+unix://")
        self._channel = _channel(target, credentials)
        self._where = target, credentials
        #: An older daemon drops a connection that keeps pinging but makes no calls. For such a
        #: daemon, a Status call is made whenever the channel has been idle for this long.
        self._max_idle_seconds: float | None = None
        self._farewell: Response | None = None
        self._aborted = self._forked = False
        #: The client has an identity, and so makes unanswered calls again after a restart.
        self._reconnects = False
        self._departed: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._header: tuple[tuple[str, str], ...] = ()
        self._outbox: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._inbox: deque[Response] = deque()
        self._eventfd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        # Keeps a thread from writing to the eventfd's number after it has been closed and reused.
        self._eventfd_lock = threading.RLock()
        try:
            start_thread("gpuferry-calls", self._make_calls)
        except errors.Error:
            self.close()
            raise

    def fileno(self) -> int:
        return self._eventfd

    def has_unsent(self) -> bool:
        return False

    def send(self, request: Request, descriptors: Sequence[int]) -> None:
        self._outbox.put(request)

    def send_compact(self, frame: bytes, rest: Sequence[Bytes] = ()) -> bool:
        raise Unsupported("gRPC has no compact frames")

    def use_ring(self, ring: Ring) -> None:
        raise Unsupported("gRPC has no ring")

    def dial(self, timeout: float) -> socket.socket:
        raise Unsupported("gRPC has no connection for a serving thread")

    def receive(self) -> list[Response]:
        # Once there is a farewell, the eventfd stays readable and every call returns it, as a
        # closed socket would, in case its first reader is interrupted. If it arrives during this
        # call, its wake-up may just have been consumed, so that is written again.
        if not (farewell := self._farewell):
            with suppress(BlockingIOError):
                os.eventfd_read(self._eventfd)
        arrived = [self._inbox.popleft() for _ in range(len(self._inbox))]
        if self._farewell and not farewell:
            os.eventfd_write(self._eventfd, 1)
        return [*arrived, farewell] if farewell else arrived

    def departure(self) -> Callable[[], object]:
        return self._departed.get

    def abort(self) -> None:
        if not self._aborted:
            self._outbox.put(Request(detach=pb.DetachRequest()))
            self._aborted = True

    def call_out_of_band(self, request: Request, secret: str, timeout: float) -> bytes:
        return call_once(*self._where, request, secret, timeout)

    def confirm_ended(self) -> bool:
        return True  # Over gRPC nothing more can be known.

    def close(self) -> None:
        self._outbox.put(None)
        self._departed.put(None)
        with self._eventfd_lock:
            self._close_eventfd()
        if not self._forked:
            self._channel.close()

    def close_after_fork(self) -> None:
        # Closing or collecting the channel here would write to the parent's socket, so it stays
        # open and referenced. The lock is replaced because one of the parent's threads may hold it.
        self._eventfd_lock, self._forked = threading.RLock(), True
        self._close_eventfd()

    def _close_eventfd(self) -> None:
        eventfd, self._eventfd = self._eventfd, -1
        if eventfd >= 0:
            os.close(eventfd)

    def _deliver(self, response: Response) -> None:
        with self._eventfd_lock:
            if self._eventfd >= 0:
                self._inbox.append(response)
                os.eventfd_write(self._eventfd, 1)

    def _make_calls(self) -> None:
        with suppress(ValueError):  # gRPC raises this once the channel has been closed.
            while request := self._next_request():
                self._make(request)
                del request  # It may be large, so do not hold it while waiting for the next.

    def _next_request(self) -> Request | None:
        try:
            return self._outbox.get(timeout=self._max_idle_seconds)
        except queue.Empty:
            return Request(status=pb.StatusRequest())

    def _make(self, request: Request) -> None:
        """Start the gRPC call for one request. Its answer, if it wants one, goes to `_deliver`."""
        name, channel = request.WhichOneof("call"), self._channel
        method, argument = _method_and_argument(request)
        try:
            if name == "attach":
                self._reconnects = request.attach.HasField("identity")
                stream = channel.unary_stream(method)(argument, wait_for_ready=True)
                start_thread("gpuferry-news", partial(self._listen, request.id, stream))
            elif name == "read":
                (chunk,) = channel.unary_stream(method)(argument, metadata=self._header)
                self._deliver(Response(id=request.id, result=chunk))
            elif name == "write":
                result = channel.stream_unary(method)(iter([argument]), metadata=self._header)
                self._deliver(Response(id=request.id, result=result))
            elif request.id:
                header = self._header
                if self._reconnects and name in AT_MOST_ONCE:  # The stream then answers it too.
                    header += (("gpuferry-call", str(request.id)),)
                call = channel.unary_unary(method).future(argument, metadata=header)
                call.add_done_callback(partial(self._answered, request))
            else:
                # No caller waits for this answer before sending its next request. So wait for it
                # here, or that request could overtake this one.
                channel.unary_unary(method)(argument, metadata=self._header)
        except grpc.RpcError as failure:
            self._failed(request, failure)
        except (errors.Error, RuntimeError) as error:  # We or gRPC could not start a thread.
            cause = errors.LimitExceeded(f"the call could not be made: {error}")
            self._deliver(Response(id=request.id, error=errors.encode(cause)))

    def _answered(self, request: Request, call: Any) -> None:
        if call.code() == grpc.StatusCode.OK:
            self._deliver(Response(id=request.id, result=call.result()))
        else:
            self._failed(request, call)

    def _failed(self, request: Request, failure: Any) -> None:
        """Report a failed call as its answer, or a refused put or get as the transfer's end."""
        error = _error(failure)
        if self._reconnects and error.code in _BROKEN and not _refusal(failure):
            return  # The Attach stream breaks too, and its farewell settles this request.
        if request.id:
            self._deliver(Response(id=request.id, error=error))
        elif number := request.put.transfer.id or request.get.transfer.id:
            error.outcome_unknown = error.code == Unavailable.code and not error.not_started
            outcome = pb.Outcome(id=number, error=error)
            self._deliver(Response(news=pb.AttachResponse(outcomes=[outcome])))

    def _listen(self, number: int, stream: Any) -> None:
        """Pass on the Attach stream until it ends, and then report a farewell.

        The stream's first message is the welcome, which answers the Attach call with id `number`.
        """
        error = pb.Error(code=Unavailable.code, message="lost the daemon")
        try:
            for data in stream:
                news = pb.AttachResponse.FromString(data)
                if news.HasField("welcome"):
                    self._header = (("gpuferry-client", news.welcome.client),)
                    if not (self.same_machine or news.welcome.allows_pings):
                        self._max_idle_seconds = _PING_SECONDS
                        self._outbox.put(Request(status=pb.StatusRequest()))
                    self._deliver(Response(id=number, result=data))
                else:
                    for it in news.answers:
                        failed = it.error if it.HasField("error") else None
                        self._deliver(Response(id=it.id, error=failed))
                    self._deliver(Response(news=news))
        except grpc.RpcError as failure:
            error.message += f": {_cause(failure)}"
            if not self._header:
                error = _error(failure)
            # gRPC raises the stream object itself, and this frame holds that stream. With the
            # traceback they would form a reference cycle.
            failure.__traceback__ = None
        self._farewell = Response(news=pb.AttachResponse(farewell=error, exiting=True))
        self._deliver(self._farewell)
        self._departed.put(None)


def _error(failure: Any) -> pb.Error:
    code, not_started = failure.code().value[0], _refusal(failure) == "not-started"
    return pb.Error(code=code, message=_cause(failure), not_started=not_started)


def _cause(failure: Any) -> str:
    """The daemon's own words, or ours in place of gRPC's."""
    name, details = failure.code().name, str(failure.details())
    if _refusal(failure):
        return details
    if name == "UNIMPLEMENTED" and details.lower().startswith("method not found"):
        return "this daemon's release has no such call"
    if name == "RESOURCE_EXHAUSTED" and "larger than max" in details:
        return "the request exceeds max_message_bytes"
    return plain_cause(details) if name in NO_ANSWER else details


def _refusal(failure: Any) -> str:
    """What kind of refusal the daemon has answered with, or "" if it has not answered."""
    return str(dict(failure.trailing_metadata() or ()).get("gpuferry-refusal", ""))
