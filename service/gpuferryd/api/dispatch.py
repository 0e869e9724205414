"""The one table of methods that both carriers serve."""

import asyncio
import importlib.metadata
import math
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack, suppress
from typing import Any, TypeAlias, TypeVar

from google.protobuf.message import Message

from gpuferry.errors import Cancelled, InvalidRequest, NotFound, Unavailable
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1 import local_pb2
from gpuferryd.core.clients.client import Client, write_outcome
from gpuferryd.core.clients.node import Node
from gpuferryd.core.clients.tenants import Tenant
from gpuferryd.core.transfers.region_io import Contents
from gpuferryd.runtime.budgets import WAIT_BYTES
from gpuferryd.runtime.large_messages import LargeMessages

T = TypeVar("T")
#: None stands for the method's empty response.
Result: TypeAlias = Message | None
Method: TypeAlias = Callable[[Client, Any], Result | Awaitable[Result]]


class Dispatch:
    """A method takes effect before it returns, so calls act in order, though some answer later."""

    def __init__(
        self,
        node: Node,
        contents: Contents,
        status: Callable[[Tenant], pb.StatusResponse],
        check_up: Callable[[str], Coroutine[Any, Any, pb.DiagnoseResponse]],
        gpudirect: bool,
        large_messages: LargeMessages,
    ) -> None:
        self.large_messages = large_messages
        self.node, self._contents, self.status, self._check_up = node, contents, status, check_up
        self._registry, self._transfers = node.registry, node.transfers
        self._tokens = node.registry.tokens
        self._version = importlib.metadata.version("gpuferry")
        self._gpudirect = gpudirect
        calls = local_pb2.Request.DESCRIPTOR.oneofs_by_name["call"].fields
        #: By the name of their field in the local socket's envelope.
        self.methods: dict[str, Method] = {
            call.name: getattr(self, f"_{call.name}")
            for call in calls
            if call.name not in ("attach", "deposit", "serve", "served")
        }

    def welcome(self, client: Client) -> pb.AttachResponse:
        settings = self.node.settings
        welcome = pb.Welcome(
            client=client.secret,
            version=self._version,
            max_message_bytes=settings.max_message_bytes,
            max_in_flight=settings.max_in_flight,
            gpudirect=self._gpudirect,
            allows_pings=True,
        )
        return pb.AttachResponse(welcome=welcome)

    def _to_the_end(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Work that threads or hardware take part in goes on even if its caller hangs up."""
        return asyncio.shield(self.node.poller.spawn(work))

    def _detach(self, client: Client, _: pb.DetachRequest) -> Awaitable[None]:
        return asyncio.shield(self.node.detach(client, Cancelled("the client was closed")))

    def _register(self, client: Client, request: pb.RegisterRequest) -> Awaitable[Result]:
        async def register() -> Result:
            with ExitStack() as stack:
                descriptors = client.withdraw(request.bundle, stack)
                stack.enter_context(client.budgets.queued_bytes.held(request.ByteSize()))
                self._check_open()
                region = await self._registry.register(client, request, descriptors)
            return pb.RegisterResponse(region=region.number)

        return self._to_the_end(register())

    def _allocate(self, client: Client, request: pb.AllocateRequest) -> Awaitable[Result]:
        async def allocate() -> Result:
            self._check_open()
            region = await self._registry.allocate(client, request)
            return pb.AllocateResponse(region=region.number, part=region.parts[0].describe())

        return self._to_the_end(allocate())

    def _check_open(self) -> None:
        if self._transfers.refusal:
            raise Unavailable(str(self._transfers.refusal))

    def _share_signals(
        self, client: Client, request: local_pb2.ShareSignalsRequest
    ) -> Awaitable[None]:
        return self._to_the_end(_hand(self._registry.share_signals, client, request.bundle))

    def _share_window(
        self, client: Client, request: local_pb2.ShareWindowRequest
    ) -> Awaitable[None]:
        return self._to_the_end(_hand(self._registry.share_window, client, request.bundle))

    def _close(self, client: Client, request: pb.CloseRequest) -> Awaitable[None] | None:
        self._registry.close(client, [request.region], NotFound("the region has been closed"))
        closing = client.closing.get(request.region)
        return asyncio.shield(closing) if closing else None

    def _share(self, client: Client, request: pb.ShareRequest) -> Result:
        region, ttl = client.region(request.region), _seconds(request, "ttl")
        token = self._tokens.share(region, client.budgets.tokens, request.read, request.write, ttl)
        return pb.ShareResponse(token=token)

    def _revoke(self, client: Client, request: pb.RevokeRequest) -> Awaitable[None] | None:
        return self._tokens.revoke(client.region(request.region), request.token)

    def _open(self, client: Client, request: pb.OpenRequest) -> Result | Awaitable[Result]:
        if address := self._tokens.abroad(request.token):
            return self._transfers.outbound.open(client, address, request.token)
        return self._tokens.find(request.token).describe()

    def _put(self, client: Client, request: pb.PutRequest) -> Awaitable[None] | None:
        return self._transfers.submit(client, request.transfer, True, _fingerprint(request))

    def _get(self, client: Client, request: pb.GetRequest) -> Awaitable[None] | None:
        return self._transfers.submit(client, request.transfer, False, _fingerprint(request))

    def _start(self, client: Client, request: pb.StartRequest) -> None:
        transfer = client.running(request.id)
        if transfer and transfer.started and not transfer.started.done():
            transfer.started.set_result(None)

    def _cancel(self, client: Client, request: pb.CancelRequest) -> None:
        if transfer := client.running(request.id):
            transfer.stop(Cancelled("the transfer was cancelled"))

    def _signal_end(self, client: Client, request: local_pb2.SignalEndRequest) -> None:
        client.check_alive()
        page = client.page()
        (signal,) = page.checked([request.signal])
        if request.id not in client.transfers:
            page.give(*signal)
            return
        client.budgets.queued_bytes.take(WAIT_BYTES)

        def give(_: object) -> None:
            page.give(*signal)
            client.budgets.queued_bytes.give(WAIT_BYTES)

        client.transfers[request.id].on_end(give)

    async def _wait(self, client: Client, request: pb.WaitRequest) -> Result:
        response, ended = pb.WaitResponse(), client.ended(request.id)
        with suppress(TimeoutError):
            async with _within(request):
                outcome = await ended
            write_outcome(response.outcome, request.id, outcome)
        return response

    def _notify(self, _: Client, request: pb.NotifyRequest) -> Awaitable[None] | None:
        if address := self._tokens.abroad(request.token):
            return self._transfers.outbound.network.notify(address, request)
        self._tokens.find(request.token).notify(request.payload)
        return None

    async def _receive(self, client: Client, request: pb.ReceiveRequest) -> Result:
        if client.push:
            raise InvalidRequest("this client's notifications come on its attach stream")
        response = pb.ReceiveResponse()
        with suppress(TimeoutError):
            async with _within(request):
                response.payload = await client.region(request.region).mailbox.receive()
        return response

    def _acknowledge(self, client: Client, request: pb.AcknowledgeRequest) -> None:
        client.region(request.region).mailbox.acknowledge(request.count)

    def _read(self, client: Client, request: pb.ReadRequest) -> Awaitable[Result]:
        return self._to_the_end(self._contents.read(client, request))

    def _write(self, client: Client, request: pb.WriteRequest) -> Awaitable[Result]:
        return self._to_the_end(self._contents.write(client, request))

    def _status(self, client: Client, _: pb.StatusRequest) -> Result:
        return self.status(client.tenant)

    def _diagnose(self, _: Client, request: pb.DiagnoseRequest) -> Awaitable[Result]:
        return self._to_the_end(self._check_up(request.peer))


async def _hand(
    take: Callable[[Client, list[int]], Awaitable[None]], client: Client, bundle: int
) -> None:
    with ExitStack() as stack:
        await take(client, client.withdraw(bundle, stack))


def _fingerprint(request: pb.PutRequest | pb.GetRequest) -> int:
    """Equal for a request and its retry, which may well have less time left."""
    transfer = request.transfer
    timeout = transfer.timeout if transfer.HasField("timeout") else None
    transfer.ClearField("timeout")
    fingerprint = hash((type(request), transfer.SerializeToString()))
    if timeout is not None:
        transfer.timeout = timeout
    return fingerprint


def _seconds(request: Any, field: str) -> float:
    seconds: float = getattr(request, field) if request.HasField(field) else math.inf
    if not seconds >= 0:
        raise InvalidRequest(f"{field}: {seconds} is not a number of seconds")
    return seconds


def _within(request: pb.WaitRequest | pb.ReceiveRequest) -> asyncio.Timeout:
    seconds = _seconds(request, "timeout")
    return asyncio.timeout(seconds if seconds < math.inf else None)
