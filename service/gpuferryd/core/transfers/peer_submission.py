"""Admit other nodes' transfers. Nothing that a peer has checked is taken on trust."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from time import perf_counter

from gpuferry import errors
from gpuferry.errors import InvalidRequest, LimitExceeded
from gpuferry.v1 import ferry_pb2
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.config.settings import Settings
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.node import Node
from gpuferryd.core.planning.half import TransferSide
from gpuferryd.core.planning.piece import checked_part
from gpuferryd.core.planning.planner import plan_answer
from gpuferryd.core.transfers.job import NO_OPTIONS, Job
from gpuferryd.core.transfers.runner import Gate, Runner
from gpuferryd.core.transfers.transport import Serving
from gpuferryd.runtime.budgets import Budget
from gpuferryd.runtime.failures import as_error


class Guests:
    """The clients at the far end of one link. Together they may queue as much as one of ours."""

    def __init__(self, settings: Settings) -> None:
        #: By the dialer's number, the least recently heard first.
        self.clients: OrderedDict[int, Client] = OrderedDict()
        self.budgets = {"queued_bytes": Budget("client_queued_bytes", settings.client_queued_bytes)}


class Inbound:
    def __init__(self, node: Node, runner: Runner) -> None:
        self._node, self._runner = node, runner
        self._settings, self._tokens = node.settings, node.registry.tokens
        self.dismiss = node.dismiss

    def describe(self, token: str) -> pb.DescribeResponse:
        access, firsts = self._tokens.find(token), dict[int, int]()
        aliases = [firsts.setdefault(part.alias, part.position) for part in access.region.parts]
        return pb.DescribeResponse(region=access.describe(), aliases=aliases)

    def notify(self, notification: ferry_pb2.NotifyRequest) -> None:
        self._tokens.find(notification.token).notify(notification.payload)

    def admit(self, guests: Guests, number: int, offer: pb.Offer, serving: Serving) -> None:
        """The transfer ends whatever happens, which `serving` learns from its job."""
        guest = guests.clients.get(offer.client) or self._guest(guests, offer.client, offer.tenant)
        job = Job(guest, number, guest.tenant.served)
        guest.heard = job.began
        if offer.client in guests.clients:
            guests.clients.move_to_end(offer.client)
        job.timeout = float("inf")  # The dialer keeps the time, and a silent one loses its link.
        serving.begin(job)
        try:
            self._admit(job, offer, serving)
        except Exception as error:
            job.end(as_error(error))

    def _guest(self, guests: Guests, number: int, tenant: str) -> Client:
        # No word comes of a far client's end. An idle guest holds nothing, and can be made again.
        known, most = guests.clients, self._settings.max_clients
        stale = perf_counter() - (0 if len(known) >= most else self._settings.peer_timeout)
        busy = 0
        while known and busy < 4 and known[oldest := next(iter(known))].heard <= stale:
            if known[oldest].transfers:
                known.move_to_end(oldest)
                busy += 1
            else:
                self.dismiss([known.pop(oldest)])
        if len(known) >= most:
            return next(iter(known.values()))
        known[number] = self._node.new_guest(tenant, guests.budgets)
        return known[number]

    def _admit(self, job: Job, offer: pb.Offer, serving: Serving) -> None:
        if refusal := self._node.transfers.refusal:
            raise errors.again(refusal)
        if len(job.client.transfers) > self._settings.client_calls:
            raise LimitExceeded("more transfers are running than the owner's client_calls")
        token, putting, job.nbytes = offer.token, offer.put, offer.nbytes
        steps = () if token else offer.steps
        if len(steps) > self._settings.max_parts:
            raise LimitExceeded("more selections than the owner's max_parts")
        tokens = [token] if token else [step.selection.token for step in steps]
        job.use([self._tokens.allowing(one, putting) for one in tokens])
        job.rank(offer.priority, offer.direct)
        job.transport = offer.transport
        if offer.HasField("notify"):
            job.will_notify(job.accesses, offer.notify)
        if not token:
            self._runner.run(
                job, NO_OPTIONS, partial(self._check_and_serve, job, offer, serving.run)
            )
            return
        part = checked_part(job.accesses[0].region, offer.part, offer.offset, job.nbytes)
        if not job.nbytes or part.mapping is None:
            raise InvalidRequest("piece: length must not be 0")
        side = TransferSide.of_piece(part.mapping, part.address + offer.offset, job.nbytes)
        if side.served and offer.eager:  # Its payload waits here for as long as the owner takes.
            (budget := job.client.budgets.queued_bytes).take(job.nbytes)
            job.on_end(lambda _: budget.give(side.nbytes))
        if not serving.start(side, job.end):
            self._runner.run(job, NO_OPTIONS, lambda *_: serving.run(side))

    async def _check_and_serve(
        self,
        job: Job,
        offer: pb.Offer,
        serve: Callable[[TransferSide], Awaitable[None]],
        _: Gate,
        held: ExitStack,
    ) -> None:
        budget = job.client.budgets.queued_bytes
        held.enter_context(budget.held(offer.ByteSize() + offer.eager * offer.nbytes))
        regions = [access.region for access in job.accesses]
        side = await self._runner.check(
            job, partial(plan_answer, regions, offer, self._settings), 0
        )
        if side.nbytes != offer.nbytes:
            raise InvalidRequest(f"one side selects {offer.nbytes} bytes, the other {side.nbytes}")
        held.enter_context(budget.held(side.footprint))
        await serve(side)
