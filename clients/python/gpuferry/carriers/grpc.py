"""gRPC: the same calls, each as its own method, made in order by one thread."""

import os
import queue
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote

import grpc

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


def _address(target: str) -> str:
    address = target.partition("://")[2]
    return f"unix:{quote(address)}" if target.startswith("grpc+unix://") else address


def status_of(target: str, timeout: float) -> pb.StatusResponse:
    """Without attaching, so it works while a daemon drains or is full."""
    address = _address(target if "://" in target else f"grpc+unix://{target}/grpc.sock")
    with grpc.insecure_channel(address, _OPTIONS) as channel:
        try:
            call: Any = channel.unary_unary(_SERVICE + "Status")
            answer: bytes = call(b"", timeout=timeout)
        except grpc.RpcError as error:
            raise Unavailable(f"no daemon answers at {target}: {error.details()}") from None
    return pb.StatusResponse.FromString(answer)


class GrpcCarrier:
    passes_descriptors = False

    def __init__(self, target: str, credentials: grpc.ChannelCredentials | None) -> None:
        self.nearby = target.startswith("grpc+unix://")
        address = _address(target)
        self._channel = (
            grpc.secure_channel(address, credentials, _OPTIONS)
            if credentials
            else grpc.insecure_channel(address, _OPTIONS)
        )
        self._header: tuple[tuple[str, str], ...] = ()
        self._outbox: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._inbox: deque[Response] = deque()
        self._eventfd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._closing = threading.Lock()
        threading.Thread(target=self._make_calls, name="gpuferry-calls", daemon=True).start()

    def fileno(self) -> int:
        return self._eventfd

    def backed_up(self) -> bool:
        return False

    def send(self, request: Request, descriptors: Sequence[int]) -> None:
        self._outbox.put(request)

    def send_short(self, frame: bytes) -> None:
        raise Unsupported("gRPC has no short frames")

    def receive(self) -> list[Response]:
        with suppress(BlockingIOError):
            os.eventfd_read(self._eventfd)
        return [self._inbox.popleft() for _ in range(len(self._inbox))]

    def give_up(self) -> None:
        self._outbox.put(Request(detach=pb.DetachRequest()))

    def close(self) -> None:
        self._outbox.put(None)
        with self._closing:
            os.close(self._eventfd)
            self._eventfd = -1
        self._channel.close()

    def abandon(self) -> None:
        os.close(self._eventfd)

    def _deliver(self, response: Response) -> None:
        with self._closing:
            if self._eventfd >= 0:
                self._inbox.append(response)
                os.eventfd_write(self._eventfd, 1)

    def _make_calls(self) -> None:
        with suppress(ValueError):  # The channel was closed under us.
            while (request := self._outbox.get()) is not None:
                self._make(request)

    def _make(self, request: Request) -> None:
        name = request.WhichOneof("call") or ""
        method, argument = _SERVICE + name.title(), getattr(request, name).SerializeToString()
        channel: Any = self._channel
        try:
            if name == "attach":
                stream = channel.unary_stream(method)(argument, wait_for_ready=True)
                threading.Thread(
                    target=self._listen, args=(request.id, stream), daemon=True
                ).start()
            elif name == "read":
                (chunk,) = channel.unary_stream(method)(argument, metadata=self._header)
                self._deliver(Response(id=request.id, result=chunk))
            elif name == "write":
                result = channel.stream_unary(method)(iter([argument]), metadata=self._header)
                self._deliver(Response(id=request.id, result=result))
            elif request.id:
                call = channel.unary_unary(method).future(argument, metadata=self._header)
                call.add_done_callback(partial(self._answered, request))
            else:  # Nobody waits for it, so we do, or the next call could overtake it.
                channel.unary_unary(method)(argument, metadata=self._header)
        except grpc.RpcError as failure:
            self._failed(request, failure)

    def _answered(self, request: Request, call: Any) -> None:
        if call.code() == grpc.StatusCode.OK:
            self._deliver(Response(id=request.id, result=call.result()))
        else:
            self._failed(request, call)

    def _failed(self, request: Request, failure: Any) -> None:
        error = _error(failure)
        if request.id:
            self._deliver(Response(id=request.id, error=error))
        elif number := request.put.transfer.id or request.get.transfer.id:
            error.outcome_unknown = error.code == Unavailable.code
            outcome = pb.Outcome(id=number, error=error)
            self._deliver(Response(news=pb.AttachResponse(outcomes=[outcome])))

    def _listen(self, number: int, stream: Any) -> None:
        error = pb.Error(code=Unavailable.code, message="lost the daemon")
        try:
            for data in stream:
                news = pb.AttachResponse.FromString(data)
                if news.HasField("welcome"):
                    self._header = (("gpuferry-client", news.welcome.client),)
                    self._deliver(Response(id=number, result=data))
                else:
                    self._deliver(Response(news=news))
        except grpc.RpcError as failure:
            error.message += f": {failure.details()}"
            if not self._header:
                error = _error(failure)
        self._deliver(Response(news=pb.AttachResponse(farewell=error)))


def _error(failure: Any) -> pb.Error:
    return pb.Error(code=failure.code().value[0], message=failure.details())
