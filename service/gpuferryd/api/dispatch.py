"""The one table of methods that both carriers serve."""

import asyncio
import importlib.metadata
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar

from google.protobuf.message import Message

from gpuferry.errors import AccessDenied, Cancelled, InvalidRequest, NotFound, Unsupported
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1 import local_pb2
from gpuferryd.api.durations import seconds_in, within
from gpuferryd.api.frame_kinds import optional_kinds
from gpuferryd.api.listing import list_transfers
from gpuferryd.api.news import write_outcome
from gpuferryd.api.regions import decode_allocation, decode_registration, encode_parts
from gpuferryd.api.tokens import TokenCalls
from gpuferryd.api.transfers import TransferCalls, fingerprint_of
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.node import Node, SetUp
from gpuferryd.core.clients.outbox import Outbox
from gpuferryd.core.clients.tenant import Tenant
from gpuferryd.core.memory.device import Handle
from gpuferryd.core.transfers.region_io import RegionIo
from gpuferryd.core.transfers.transfer import Outcome
from gpuferryd.devices.owner import Owners
from gpuferryd.runtime.budgets import WAIT_BYTES
from gpuferryd.runtime.large_messages import LargeMessages
from gpuferryd.transports.link.dialer import Dialer

T = TypeVar("T")
#: None stands for the method's empty response.
Result: TypeAlias = Message | None
Method: TypeAlias = Callable[[Client, Any], Result | Awaitable[Result]]


class NodeFacts(NamedTuple):
    """What the daemon tells clients about itself."""

    status: Callable[[Tenant], pb.StatusResponse]
    diagnose: Callable[[str], Coroutine[Any, Any, pb.DiagnoseResponse]]
    #: Its NICs may reach GPU memory, so clients should prepare that memory for them.
    gpudirect: bool


class Dispatch:
    """A method for each call in `local.proto`'s `Request`: its own `_name`, or a feature's.

    Each decodes its request, calls the core and encodes the answer. It takes effect before it
    returns, so a client's calls act in order, though some are answered later. It owns no state.
    """

    def __init__(
        self,
        node: Node,
        region_io: RegionIo,
        owners: Owners,
        dialer: Dialer,
        large_messages: LargeMessages,
        facts: NodeFacts,
    ) -> None:
        self.node, self.owners = node, owners
        self.large_messages, self.facts = large_messages, facts
        self.transfers = TransferCalls(node)
        self._registry, self._region_io = node.registry, region_io
        tokens = TokenCalls(node, dialer)
        self._share, self._revoke = tokens.share, tokens.revoke
        self._open, self._notify = tokens.open, tokens.notify
        self._version = importlib.metadata.version("gpuferry")
        calls = local_pb2.Request.DESCRIPTOR.oneofs_by_name["call"].fields
        #: By the name of their field in the local socket's envelope. Features add theirs.
        self.methods: dict[str, Method] = {
            call.name: getattr(self, f"_{call.name}", _refuse)
            for call in calls
            # These concern the connection itself, so the carrier handles them.
            if call.name not in ("attach", "deposit", "serve", "served", "share_ring", "fetch")
        }
        #: Reads what an Attach asks of a feature. It may raise, or say how to set the client up.
        self.on_attach: Callable[[pb.AttachRequest], SetUp | None] = lambda request: None
        #: Gives the descriptors that a Fetch asks for, by a client's secret and its region.
        self.fetch: Callable[[str, int], list[int]] = _refuse
        #: What each client is told of the features that have been added.
        self.offered = pb.Welcome()
        #: What decodes the compact frames that are not the data path's own.
        self.frame_kinds = optional_kinds()

    def divert(self, name: str, field: str, method: Method) -> None:
        """Have `method` serve those requests of one call in which that field is set."""
        usual = self.methods[name]
        self.methods[name] = lambda client, it: (method if getattr(it, field) else usual)(
            client, it
        )

    def attach(self, request: pb.AttachRequest, tenant: Tenant, outbox: Outbox) -> Client:
        call_timeout, set_up = seconds_in(request, "call_timeout", 10), self.on_attach(request)
        client = self.node.attach(request.name, request.process, tenant, outbox, set_up)
        client.call_timeout = call_timeout
        return client

    def welcome(self, client: Client) -> pb.AttachResponse:
        settings = self.node.settings
        welcome = pb.Welcome(
            client=client.secret,
            version=self._version,
            max_message_bytes=settings.max_message_bytes,
            max_in_flight=settings.max_in_flight,
            gpudirect=self.facts.gpudirect,
            allows_pings=True,
            takes_gpu_slots=True,
            address=self._registry.tokens.address,
        )
        welcome.MergeFrom(self.offered)
        return pb.AttachResponse(welcome=welcome)

    def _to_the_end(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Work that threads or hardware take part in goes on even if its caller hangs up."""
        return asyncio.shield(self.node.poller.spawn(work))

    def _detach(self, client: Client, _: pb.DetachRequest) -> Awaitable[None]:
        return asyncio.shield(self.node.detach(client, Cancelled("the client was closed")))

    def _register(self, client: Client, request: pb.RegisterRequest) -> Awaitable[Result]:
        async def register() -> Result:
            with ExitStack() as stack:
                descriptors = client.take_bundle(request.bundle, stack)
                stack.enter_context(client.budgets.queued_bytes.held(request.ByteSize()))
                self.node.transfers.check_open()
                if not client.on_this_machine:
                    raise AccessDenied("clients over TCP cannot register memory; use Allocate")
                decode = partial(decode_registration, request, descriptors, self.node.settings)
                decoded = await self.large_messages.checks.run_on_loop_or_thread(
                    decode, client.check_alive
                )
                region = await self._registry.register(client, *decoded, request.region)
            return pb.RegisterResponse(region=region.number)

        return self._to_the_end(register())

    def _allocate(self, client: Client, request: pb.AllocateRequest) -> Awaitable[Result]:
        async def allocate() -> Result:
            self.node.transfers.check_open()
            decode = partial(decode_allocation, request, self.node.settings)
            checks = self.large_messages.checks
            wanted = await checks.run_on_loop_or_thread(decode, client.check_alive)
            region = await self._registry.allocate(client, wanted)
            parts = encode_parts(region.own.shape)
            return pb.AllocateResponse(region=region.number, part=parts[0], parts=parts)

        return self._to_the_end(allocate())

    def _share_signals(
        self, client: Client, request: local_pb2.ShareSignalsRequest
    ) -> Awaitable[None]:
        return self._to_the_end(_with_bundle(self._registry.share_signals, client, request.bundle))

    def _share_window(
        self, client: Client, request: local_pb2.ShareWindowRequest
    ) -> Awaitable[None]:
        return self._to_the_end(_with_bundle(self.owners.share_area, client, request.bundle))

    def _share_slots(self, client: Client, request: local_pb2.ShareSlotsRequest) -> Awaitable[None]:
        memory = request.memory
        handle = Handle("cuda_ipc", memory.gpu, (), memory.cuda_ipc)
        sharing = self.owners.share_slots(client, request.gpu, handle, request.slot_bytes)
        return self._to_the_end(sharing)

    def _close(self, client: Client, request: pb.CloseRequest) -> Awaitable[None] | None:
        self._registry.close(client, [request.region], NotFound("the region has been closed"))
        closing = client.closing.get(request.region)
        return asyncio.shield(closing) if closing else None

    def _put(self, client: Client, request: pb.PutRequest) -> Awaitable[None] | None:
        return self.transfers.submit(client, request.transfer, True, fingerprint_of(request))

    def _get(self, client: Client, request: pb.GetRequest) -> Awaitable[None] | None:
        return self.transfers.submit(client, request.transfer, False, fingerprint_of(request))

    def _start(self, client: Client, request: pb.StartRequest) -> None:
        if (transfer := client.running(request.id)) and transfer.preconditions:
            transfer.preconditions.start()

    def _cancel(self, client: Client, request: pb.CancelRequest) -> None:
        if transfer := client.running(request.id):
            transfer.stop(Cancelled("the transfer was cancelled"))

    def _signal_end(self, client: Client, request: local_pb2.SignalEndRequest) -> None:
        client.check_alive()
        page, signal = client.signal_page(), (request.signal.slot, request.signal.value)
        page.check_slot(request.signal.slot)
        # A transfer that is handed back has not ended: its client will start it again after the
        # restart. If this one has really ended, the client's own thread gives the signal.
        if request.id not in client.transfers:
            if not (client.resubmits and self.node.transfers.refusal):
                page.give(*signal)
            return
        client.budgets.queued_bytes.take(WAIT_BYTES)

        def give(outcome: Outcome) -> None:
            if not (client.resubmits and outcome.error and outcome.error.not_started):
                page.give(*signal)
            client.budgets.queued_bytes.give(WAIT_BYTES)

        client.transfers[request.id].on_end(give)

    async def _wait(self, client: Client, request: pb.WaitRequest) -> Result:
        response = pb.WaitResponse()
        with suppress(TimeoutError):
            async with within(request):
                outcome = await client.ended(request.id)
                write_outcome(response.outcome, request.id, outcome, client.outbox)
        if running := client.transfers.get(request.id):
            response.moved, response.nbytes = min(running.moved, running.nbytes), running.nbytes
        return response

    async def _receive(self, client: Client, request: pb.ReceiveRequest) -> Result:
        if client.outbox.pushes:
            raise InvalidRequest("this client's notifications come on its attach stream")
        response = pb.ReceiveResponse()
        with suppress(TimeoutError):
            async with within(request):
                response.payload = await client.region(request.region).mailbox.receive()
        return response

    def _acknowledge(self, client: Client, request: pb.AcknowledgeRequest) -> None:
        client.region(request.region).mailbox.acknowledge(request.count)

    def _read(self, client: Client, request: pb.ReadRequest) -> Awaitable[Result]:
        async def read() -> Result:
            length = request.length if request.HasField("length") else None
            where = client.region(request.region).own, request.part, request.offset
            data, remaining = await self._region_io.read(client, *where, length)
            return pb.ReadResponse(data=data, remaining=remaining)

        return self._to_the_end(read())

    def _write(self, client: Client, request: pb.WriteRequest) -> Awaitable[Result]:
        async def write() -> Result:
            where = client.region(request.region).own, request.part, request.offset
            await self._region_io.write(client, *where, data := request.data)
            return pb.WriteResponse(nbytes=len(data))

        return self._to_the_end(write())

    def _status(self, client: Client, _: pb.StatusRequest) -> Result:
        return self.facts.status(client.tenant)

    def _transfers(self, client: Client, request: pb.TransfersRequest) -> Result:
        return list_transfers(self.node, client.tenant, request)

    def _diagnose(self, _: Client, request: pb.DiagnoseRequest) -> Awaitable[Result]:
        return self._to_the_end(self.facts.diagnose(request.peer))


def _refuse(*_: object) -> NoReturn:
    raise Unsupported("this daemon has no such call")


async def _with_bundle(
    take: Callable[[Client, Sequence[int]], Awaitable[None]], client: Client, bundle: int
) -> None:
    with ExitStack() as stack:
        await take(client, client.take_bundle(bundle, stack))
