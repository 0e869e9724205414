"""The gRPC servers: FerryService over the dispatch table, with health and reflection."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeAlias

import grpc
from google.protobuf import message_factory
from google.protobuf.message import Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from gpuferry.errors import (
    AccessDenied,
    Error,
    InvalidRequest,
    LimitExceeded,
    Unavailable,
    before_start,
)
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1 import local_pb2
from gpuferryd.api.dispatch import Dispatch
from gpuferryd.api.grpc.reads import GuardedReads, server_options
from gpuferryd.api.grpc.written import WrittenRanges
from gpuferryd.api.listing import list_transfers
from gpuferryd.api.news import News
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.tenant import Tenant
from gpuferryd.runtime.failures import as_error

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

SERVICE = pb.DESCRIPTOR.services_by_name["FerryService"]
#: A machine that dies closes no socket, and a stranger may connect and say nothing.
TCP_OPTIONS = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    # Without this one, a keepalive ping's answer is awaited for a minute.
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    # How often the other end may ping us.
    ("grpc.http2.min_ping_interval_without_data_ms", 4000),
    ("grpc.server_handshake_timeout_ms", 3000),
]
_HEADER, _CALL_HEADER = "gpuferry-client", "gpuferry-call"
_STATUS = {code.value[0]: code for code in grpc.StatusCode}


class GrpcServer:
    """One listener for one tenant, until `close`. A client lasts as long as its Attach call."""

    def __init__(self, dispatch: Dispatch, tenant: Tenant, on_this_machine: bool) -> None:
        self._dispatch, self._node, self._tenant = dispatch, dispatch.node, tenant
        self._on_this_machine = on_this_machine
        options = [
            ("grpc.max_receive_message_length", self._node.settings.max_message_bytes),
            ("grpc.so_reuseport", 0),  # A second daemon must fail to bind, not share the port.
        ]
        options += [] if on_this_machine else TCP_OPTIONS
        self._large_messages, settings = dispatch.large_messages, self._node.settings
        self._server = grpc.aio.server(
            interceptors=[GuardedReads(settings)], options=options + server_options(settings)
        )
        handlers = {method.name: self._handler(method) for method in SERVICE.methods}
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)]
        )
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME
        reflection.enable_server_reflection(names, self._server)

    def bind(self, address: str, credentials: grpc.ServerCredentials | None = None) -> int:
        """Returns the port. Raises OSError."""
        try:
            if credentials:
                return self._server.add_secure_port(address, credentials)
            return self._server.add_insecure_port(address)
        except RuntimeError:
            raise OSError(f"cannot listen on {address}") from None

    async def start(self) -> None:
        for service in "", SERVICE.full_name:
            await self._health.set(service, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()

    async def fail_health(self) -> None:
        await self._health.enter_graceful_shutdown()

    async def close(self) -> None:
        await self._server.stop(grace=0.5)

    def _handler(self, method: Any) -> "grpc.RpcMethodHandler[Any, Any]":
        # Requests are decoded here and not by gRPC, so that garbage gets one of our errors.
        request, response = map(
            message_factory.GetMessageClass, (method.input_type, method.output_type)
        )
        encode = response.SerializeToString
        if method.client_streaming:
            return grpc.stream_unary_rpc_method_handler(self._write, None, encode)
        if method.server_streaming:
            stream = self._attach if method.name == "Attach" else self._read
            return grpc.unary_stream_rpc_method_handler(stream, None, encode)
        unary = partial(self._unary, method.name.lower(), request, response)
        return grpc.unary_unary_rpc_method_handler(unary, None, encode)

    async def _unary(
        self, name: str, kind: type[Message], empty: type[Message], data: bytes, context: Context
    ) -> Message | None:
        with reporting(context), ExitStack() as held:
            if name == "status":
                return self._dispatch.facts.status(self._tenant)
            if name == "transfers":
                wanted = await self._large_messages.decode(pb.TransfersRequest, data, None, held)
                return list_transfers(self._node, self._tenant, wanted)
            client = self._client(context)
            decoding = self._large_messages.decode(kind, data, client.budgets.queued_bytes, held)
            del data  # It may be large, and the call may wait for long.
            with _answered_on_stream(client, context):
                answer: Message = await self._call(name, client, await decoding) or empty()
            if name == "open":  # The one large answer, which stays here until its caller reads.
                client.budgets.queued_bytes.take(size := answer.ByteSize())
                context.add_done_callback(partial(self._answer_read, client.secret, size))  # type: ignore[arg-type]
            return answer
        return None

    def _answer_read(self, secret: str, size: int, _: object) -> None:
        # By secret, since gRPC may keep a call's callbacks until a garbage collection.
        if client := self._node.clients.get(secret):
            client.budgets.queued_bytes.give(size)

    async def _call(self, name: str, client: Client, request: Message) -> Any:
        with client.budgets.calls.held():
            result = self._dispatch.methods[name](client, request)
            return result if result is None or isinstance(result, Message) else await result

    def _client(self, context: Context) -> Client:
        secret = _header(context, _HEADER)
        if not isinstance(secret, str):
            raise InvalidRequest(f"the header {_HEADER} is missing; Attach gives its value")
        client = self._node.clients.get(secret)
        if client is None:
            raise before_start(Unavailable("this client has ended, or the daemon has restarted"))
        if (client.on_this_machine, client.tenant) != (self._on_this_machine, self._tenant):
            raise AccessDenied("a client must call through the listener that it attached to")
        return client

    async def _attach(self, data: bytes, context: Context) -> AsyncIterator[pb.AttachResponse]:
        # gRPC may keep this call's frame and callbacks until a garbage collection. So they hold
        # only the client's secret, and not the client.
        unsent, secret = asyncio.Queue[pb.AttachResponse](), ""
        with reporting(context), ExitStack() as held:
            request = await self._large_messages.decode(pb.AttachRequest, data, None, held)
            secret = self._new_client(request, unsent)
            del data, request  # They may be large, and this call lasts as long as the client.
        if not secret:
            return
        context.add_done_callback(
            lambda _: self._end_client(secret, Unavailable("the client has disconnected"))  # type: ignore[arg-type]
        )
        while not (news := await unsent.get()).HasField("farewell"):
            yield news
        yield news

    def _new_client(
        self, request: pb.AttachRequest, unsent: "asyncio.Queue[pb.AttachResponse]"
    ) -> str:
        node = self._node

        def send(response: local_pb2.Response) -> None:
            unsent.put_nowait(response.news)
            # Notifications have their own budget, and outcomes are limited by their number here.
            if unsent.qsize() > node.settings.client_calls + client.budgets.unread_bytes.used:
                reason = LimitExceeded("the client does not read its attach stream")
                node.poller.loop.call_soon(self._end_client, client.secret, reason)

        news = News(node.poller, request.push, send)
        client = self._dispatch.attach(request, self._tenant, news)
        client.on_this_machine = self._on_this_machine
        unsent.put_nowait(self._dispatch.welcome(client))
        return client.secret

    def _end_client(self, secret: str, reason: Error) -> None:
        if client := self._node.clients.get(secret):
            self._node.detach(client, reason)

    async def _read(self, data: bytes, context: Context) -> AsyncIterator[pb.ReadResponse]:
        with reporting(context), ExitStack() as held:
            budget = (client := self._client(context)).budgets.queued_bytes
            request = await self._large_messages.decode(pb.ReadRequest, data, budget, held)
            while True:
                chunk: pb.ReadResponse = await self._call("read", client, request)
                with budget.held(size := len(chunk.data)):  # Until the caller has taken it.
                    yield chunk
                if not chunk.remaining:
                    return
                request.offset, request.length = request.offset + size, chunk.remaining

    async def _write(self, chunks: AsyncIterator[bytes], context: Context) -> Message | None:
        total, written = pb.WriteResponse(), WrittenRanges()
        async for data in chunks:
            with reporting(context), ExitStack() as held:
                budget = (client := self._client(context)).budgets.queued_bytes
                chunk = await self._large_messages.decode(pb.WriteRequest, data, budget, held)
                written.add(chunk.region, chunk.part, chunk.offset, len(chunk.data))
                total.nbytes += (await self._call("write", client, chunk)).nbytes
                continue
            return None
        return total


def _header(context: Context, name: str) -> str | bytes | None:
    return dict(tuple(context.invocation_metadata() or ())).get(name)


@contextmanager
def _answered_on_stream(client: Client, context: Context) -> Iterator[None]:
    """Repeat the call's status on the Attach stream, if a client that reconnects asks for that.

    A call that fails as the daemon exits does not show whether it has had its effect.
    """
    number = _header(context, _CALL_HEADER) if client.resubmits else None
    if number is None:
        yield
        return
    if not re.fullmatch(r"[0-9]{1,18}", str(number)):
        raise InvalidRequest(f"the header {_CALL_HEADER} is not a number of up to 18 digits")
    try:
        yield
    except Error as error:
        client.outbox.tell_answer(int(number), error)
        raise
    client.outbox.tell_answer(int(number), None)


@contextmanager
def reporting(context: Context) -> Iterator[None]:
    """Makes an exception the call's status.

    `context.abort` would raise one that gRPC keeps in a cycle, with the request in its frames.
    """
    try:
        yield
    except Exception as problem:
        error = as_error(problem)
        context.set_code(_STATUS[error.code])
        context.set_details(str(error)[:600])
        refusal = "not-started" if error.not_started else "final"
        context.set_trailing_metadata((("gpuferry-refusal", refusal),))
