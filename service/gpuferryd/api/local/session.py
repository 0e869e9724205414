"""What the frames on one connection mean: a client's calls, or an owner's answers to orders."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeAlias

from google.protobuf.message import DecodeError, Message

from gpuferry import errors
from gpuferry._shared import linux
from gpuferry._shared.framing import framed
from gpuferry.errors import Error, InvalidRequest, LimitExceeded, Unavailable, Unsupported
from gpuferry.v1 import ferry_pb2
from gpuferry.v1 import local_pb2 as pb
from gpuferryd.api.dispatch import Dispatch, Result
from gpuferryd.api.local.bypass import Bypass, Reader
from gpuferryd.api.local.compact import GARBAGE, CompactFrames
from gpuferryd.api.local.connection import NO_MEMORY_TO_ENCODE, Connection
from gpuferryd.api.local.news import LocalNews
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.tenant import Tenant
from gpuferryd.devices.owner import Owner
from gpuferryd.runtime.failures import as_error
from gpuferryd.runtime.large_messages import LargeMessage
from gpuferryd.runtime.scanning import leading_number

# The field numbers that lead to a request's id, and to a put's or a get's.
_ID_PATHS = (1,), (2, 1, 1), (3, 1, 1)

#: By name, the calls that features add and that concern the connection itself.
SessionCalls: TypeAlias = dict[str, Callable[["Session", Client, Any], Awaitable[Result]]]


class Session:
    """Owns one connection, and the calls on it that have yet to be answered.

    Its first call makes it a client's main connection, or that of a client's serving thread. When a
    client ends, its connection stays open until its memory is quiet, so that the client can take
    the hang-up as proof of that.
    """

    def __init__(
        self,
        sock: socket.socket,
        dispatch: Dispatch,
        own_calls: SessionCalls,
        tenant: Tenant,
        on_closed: Callable[["Session"], None],
    ) -> None:
        self._dispatch, self._tenant, self._on_closed = dispatch, tenant, on_closed
        self._node, self._methods = dispatch.node, dispatch.methods
        self._transfers, self._own_calls = dispatch.transfers, own_calls
        self._poller = self._node.poller
        self._client: Client | None = None
        self._compact: CompactFrames | None = None
        self._owner: Owner | None = None
        self._calls: set[asyncio.Future[Result]] = set()
        #: Large requests, from their first byte until they have been checked.
        self._large: set[LargeMessage] = set()
        self.connection = Connection(sock, self, self._poller, self._node.settings.message_timeout)

    # What the connection calls; see `FrameHandler`.

    def serve(self, frame: bytes) -> None:
        # No protobuf message begins with a zero, so that marks a compact frame.
        if frame[:1] != b"\0":
            try:
                self._serve(pb.Request.FromString(frame), len(frame))
            except DecodeError:
                raise InvalidRequest(GARBAGE) from None
        elif self._compact:
            self._compact.serve(frame)
        else:
            raise InvalidRequest("the first call must be attach")

    def collect(self, size: int) -> LargeMessage:
        assert self._client is not None, "no frame may be large before attach"
        budget = self._client.budgets.queued_bytes
        self._large.add(message := LargeMessage(self._dispatch.large_messages, budget, size))
        return message

    async def serve_large(self, message: LargeMessage) -> None:
        try:
            call = self._serve(await message.decoded(pb.Request))
        except Exception as error:
            self._release(message)
            self._refuse_large(message, error)
        else:
            if call:
                call.add_done_callback(lambda _: self._release(message))
            else:
                self._release(message)

    def end_of_turn(self) -> None:
        if self._client:
            self._poller.hurry()
            self.news.flush()

    def extra_unread_allowed(self) -> int:
        # Notifications are sent by others, and have a budget of their own.
        return self._client.budgets.unread_bytes.used if self._client else 0

    def end(self, reason: Error) -> None:
        self.connection.stop_reading()
        if self._client:
            self._node.detach(self._client, reason)
        else:
            self._send(pb.Response(news=ferry_pb2.AttachResponse(farewell=errors.encode(reason))))
            self.connection.close()

    def closed(self) -> None:
        self._compact = None  # It refers back to us.
        while self._large:
            self._large.pop().close()
        if self._owner:
            self._owner.disconnect()
        self._on_closed(self)

    def open_bypass(self, make: Callable[[Reader], Bypass]) -> None:
        """For one of `SessionCalls`. It lasts until the connection's `close_bypass`."""
        if self._compact:
            self.connection.open_bypass(make, self._compact.serve)

    # Calls.

    def _serve(self, request: pb.Request, size: int = 0) -> "asyncio.Future[Result] | None":
        """Returns the call if it has yet to end. `size` bytes are charged to it until then."""
        name, client = request.WhichOneof("call"), self._client
        if client is None:
            self._serve_without_client(name, request)
            return None
        result: Result | Awaitable[Result]
        try:
            if name in ("put", "get") and not request.id:
                # With no answer to lose there is no retry, so it needs no fingerprint.
                transfer = getattr(request, name).transfer
                result = self._transfers.submit(client, transfer, name == "put")
            elif name in self._methods:
                result = self._methods[name](client, getattr(request, name))
            elif name == "deposit":
                result = self._deposit(client, request.deposit)
            elif name in self._own_calls:
                result = self._own_calls[name](self, client, getattr(request, name))
            else:
                raise Unsupported("this daemon has no such call")
            if result is not None and not isinstance(result, Message):
                return self._answer_later(client, request.id, result, size)
        except Exception as error:
            self._answer(request.id, as_error(error))
        else:
            if number := request.id:
                self._answer(number, result)
        return None

    def _serve_without_client(self, name: str | None, request: pb.Request) -> None:
        if self._owner and name == "served":
            self._owner.hear(request.served)
        elif not self._owner and name == "attach":
            self._attach(request)
        elif not self._owner and name == "serve":
            self._take_orders(request)
        elif not self._owner and name == "fetch":
            fetch, done = request.fetch, pb.Response(id=request.id, result=b"")
            self._send(done, self._dispatch.fetch(fetch.client, fetch.region))
            self.connection.close_soon()
        else:
            raise InvalidRequest("the first call must be attach")

    def _attach(self, request: pb.Request) -> None:
        attach = request.attach
        news = LocalNews(self._poller, attach.push, self.connection)
        self._client = self._dispatch.attach(attach, self._tenant, news)
        self.news = news
        self._compact = CompactFrames(
            self._dispatch, self._client, news, self.connection, self._serve
        )
        self.connection.greeted(self._node.settings.max_message_bytes)
        welcome = self._dispatch.welcome(self._client).SerializeToString()
        with ExitStack() as stack:
            # If the daemon is killed, its socket may close before its GPU work stops. Its pidfd
            # fires only after that, so the client waits for the pidfd.
            descriptors = []
            with suppress(OSError):
                descriptors.append(linux.pidfd_open(os.getpid()))
                stack.callback(os.close, descriptors[0])
            if self._client.resubmits:
                descriptors.append(news.new_pipe())
                stack.callback(os.close, descriptors[-1])
            self._send(pb.Response(id=request.id, result=welcome), descriptors)

    def _take_orders(self, request: pb.Request) -> None:
        client = self._node.clients.get(request.serve.client)
        if client is None or client.farewell:
            raise Unavailable("serve: that client has ended, or never attached")
        (owner := self._dispatch.owners.of(client)).connect(self._send, self.connection.close)
        self._owner = owner
        self.connection.greeted()
        self._answer(request.id, pb.Done())

    def _deposit(self, client: Client, request: pb.DepositRequest) -> Result:
        client.deposit(request.bundle, self.connection.take_descriptors(request.count))
        if request.discard:
            with ExitStack() as stack:
                client.take_bundle(request.bundle, stack)
        return pb.Done()

    def _release(self, message: LargeMessage) -> None:
        message.close()
        self._large.discard(message)

    def _refuse_large(self, message: LargeMessage, problem: Exception) -> None:
        """Fail just the call or the transfer, if the request's first bytes say which it is."""
        garbage = isinstance(problem, DecodeError)
        error = InvalidRequest(GARBAGE) if garbage else as_error(problem)
        call, *transfers = (leading_number(message.head, path) for path in _ID_PATHS)
        if garbage or not (self._client and (call or any(transfers))):
            self.end(error)
            return
        self._transfers.refuse(self._client, max(transfers), error)
        self._answer(call, error)

    # Answers.

    def _answer_later(
        self, client: Client, number: int, result: Awaitable[Result], size: int
    ) -> "asyncio.Future[Result] | None":
        call = asyncio.ensure_future(result)
        try:
            with ExitStack() as held:
                held.enter_context(client.budgets.calls.held())
                held.enter_context(client.budgets.queued_bytes.held(size))
                call.add_done_callback(partial(self._answered, held.pop_all(), number))
        except LimitExceeded as error:
            # The call has begun and its answer cannot be kept, so this client cannot go on.
            call.cancel()
            self.end(as_error(error))
            return None
        self._calls.add(call)
        return call

    def _answered(self, held: ExitStack, number: int, call: "asyncio.Future[Result]") -> None:
        self._calls.discard(call)
        held.close()
        if not call.cancelled():
            error = call.exception()
            self._answer(number, as_error(error) if error else call.result())

    def _answer(self, number: int, result: Result | Error) -> None:
        if not number:
            return
        if self._client:
            self.news.flush()  # Outcomes that the call waited for come before its answer.
        if isinstance(result, Error):
            self._send(pb.Response(id=number, error=errors.encode(result)))
            return
        try:
            encoded = result.SerializeToString() if result else b""
            frame = framed(pb.Response(id=number, result=encoded).SerializeToString())
        except NO_MEMORY_TO_ENCODE:
            self._answer(number, as_error(MemoryError()))
        else:
            self.connection.send(frame)

    def _send(self, response: pb.Response, descriptors: Sequence[int] = ()) -> None:
        self.connection.send_protobuf(response, descriptors)
