"""Admit a client's transfers, and start those that stay on this node."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from functools import partial

from gpuferry import errors
from gpuferry.errors import Error, InvalidRequest, LimitExceeded
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1 import memory_pb2
from gpuferryd.config.settings import Settings
from gpuferryd.core.clients.client import Client
from gpuferryd.core.memory.regions import Access
from gpuferryd.core.memory.tokens import Tokens
from gpuferryd.core.planning.piece import checked_part, piece_plan
from gpuferryd.core.planning.plan import Plan
from gpuferryd.core.planning.planner import make_plan
from gpuferryd.core.transfers.job import NO_OPTIONS, Job
from gpuferryd.core.transfers.remote_regions import Outbound
from gpuferryd.core.transfers.runner import Gate, Runner
from gpuferryd.core.transfers.transport import Transport
from gpuferryd.runtime.checks import CheckBudget, TooLong
from gpuferryd.runtime.failures import as_error


class Transfers:
    def __init__(
        self,
        settings: Settings,
        runner: Runner,
        tokens: Tokens,
        transport: Transport,
        outbound: Outbound,
    ) -> None:
        self._settings, self._runner, self._tokens = settings, runner, tokens
        self._transport, self.outbound = transport, outbound
        self._max_in_flight = settings.max_in_flight
        self._local = transport.name in settings.transports
        #: Set while the daemon drains.
        self.refusal: Error | None = None

    def submit(
        self, client: Client, message: pb.Transfer, putting: bool, fingerprint: int | None = None
    ) -> Awaitable[None] | None:
        """Raises a refusal, or returns something that may yet. A refusal is an outcome too."""
        number = message.id
        if number in client.transfers or number in client.outcomes:
            if fingerprint is not None and fingerprint != client.fingerprints.get(number):
                raise InvalidRequest(f"id: {number} already names another transfer; use a new one")
            if number in client.outcomes and (refused := client.outcomes[number].error):
                raise errors.decode(refused)
            return None
        if not number:
            raise InvalidRequest("id: must not be 0")
        if len(client.transfers) >= self._max_in_flight:
            return self._submit_later(client, message, putting, fingerprint)
        job = Job(client, number, client.counters)
        if fingerprint is not None:
            client.fingerprints[number] = fingerprint
        try:
            if refusal := client.farewell or self.refusal:
                raise errors.again(refusal)
            if not message.HasField("piece"):
                return self._admit_lists(job, message, putting)
            if message.sources or message.destinations:
                raise InvalidRequest("piece: cannot be combined with selections")
            it = message.piece
            ours = it.length, it.region, it.part, it.offset
            piece = *ours, it.other_region, it.other_part, it.other_offset
            self._admit_piece(job, message, putting, piece, it.token)
        except Exception as error:
            job.end(as_error(error))
            raise
        return None

    def submit_compact(
        self, client: Client, putting: bool, number: int, piece: Sequence[int], token: str
    ) -> bool:
        """`submit` for a short frame. False if anything but its outcome would need saying."""
        running = client.transfers
        if number in running or number in client.outcomes or len(running) >= self._max_in_flight:
            return False
        if client.farewell or self.refusal or not number:
            return False
        job = Job(client, number, client.counters)
        job.short = True
        try:
            self._admit_piece(job, NO_OPTIONS, putting, piece, token)
        except Exception as error:
            job.end(as_error(error))
        return True

    @staticmethod
    def refuse(client: Client, number: int, error: Error) -> None:
        """Give an outcome to a transfer whose request could not even be decoded."""
        if number and number not in client.transfers and number not in client.outcomes:
            Job(client, number, client.counters).end(error)

    async def _submit_later(
        self, client: Client, message: pb.Transfer, putting: bool, fingerprint: int | None
    ) -> None:
        with client.budgets.queued_bytes.held(message.ByteSize()):
            while len(client.transfers) >= self._max_in_flight:
                client.crowd.append(room := asyncio.get_running_loop().create_future())
                await room
        if checking := self.submit(client, message, putting, fingerprint):
            await checking

    def _admit_piece(
        self, job: Job, message: pb.Transfer, putting: bool, piece: Sequence[int], token: str
    ) -> None:
        size, region, position, offset, other_region, other_position, other_offset = piece
        client = job.client
        own = (client.regions.get(region) or client.region(region)).own
        ours = checked_part(own.region, position, offset, size)
        if not size or ours.mapping is None:
            raise InvalidRequest("piece: length must not be 0")
        job.nbytes, here = size, ours.address + offset
        if token and token not in self._tokens.live and (address := self._tokens.abroad(token)):
            job.far = True
            job.use((own,))
            far = token, other_position, other_offset
            self.outbound.piece(job, message, putting, address, ours.mapping, here, far)
            return
        other = self._tokens.allowing(token, putting) if token else client.region(other_region).own
        theirs = checked_part(other.region, other_position, other_offset, size)
        assert theirs.mapping is not None
        if abs(ours.alias + offset - theirs.alias - other_offset) < size:
            raise InvalidRequest("destination: overlaps the source")
        job.use((own, other))
        if putting:
            ends = ours.mapping, here, theirs.mapping, theirs.address + other_offset
        else:
            ends = theirs.mapping, theirs.address + other_offset, ours.mapping, here
        plain = message is NO_OPTIONS and self._local
        waits = not plain and self._read_options(job, message, (other,))
        if waits or not self._transport.start_piece(job, *ends, job.end):
            self._runner.run(job, message, partial(self._move, job, piece_plan(*ends, size)))

    def _admit_lists(self, job: Job, message: pb.Transfer, putting: bool) -> Awaitable[None] | None:
        count, limit = len(message.sources), self._settings.max_parts
        if count != len(message.destinations):
            raise InvalidRequest(f"{count} sources, but {len(message.destinations)} destinations")
        if count > limit:
            raise LimitExceeded(f"{count} selections exceed max_parts ({limit})")
        sources, destinations = message.sources[:], message.destinations[:]
        near, far = (sources, destinations) if putting else (destinations, sources)
        if any(selection.token for selection in near):
            side = "source of a put" if putting else "destination of a get"
            raise InvalidRequest(f"the {side} must be the caller's own region, not a token")
        own = [job.client.region(selection.region).own for selection in near]
        ours = [(access.region, selection) for access, selection in zip(own, near, strict=True)]
        addresses = {selection.token and self._tokens.abroad(selection.token) for selection in far}
        if len(addresses) > 1:
            raise errors.Unsupported("one transfer cannot reach several nodes; start one for each")
        if addresses and (address := addresses.pop()):
            job.far = True
            job.use(own)
            self.outbound.lists(job, message, putting, address, ours, far)
            return None
        others = [self._access(job.client, selection, putting) for selection in far]
        theirs = [(access.region, selection) for access, selection in zip(others, far, strict=True)]
        job.use(own + others)
        waits = self._read_options(job, message, others)
        sides = (ours, theirs) if putting else (theirs, ours)
        planning = partial(make_plan, *sides, self._settings)
        try:
            plan = planning(CheckBudget())
        except TooLong:
            checked: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            work = partial(self._check_and_move, job, planning, message.ByteSize(), checked)
            self._runner.run(job, message, work)
            return checked
        job.nbytes = plan.source.nbytes if plan else 0
        if waits or not plan or not self._transport.start_plan(job, plan, job.end):
            self._runner.run(job, message, partial(self._move, job, plan))
        return None

    def _access(self, client: Client, selection: memory_pb2.Selection, writing: bool) -> Access:
        token = selection.token
        return (
            self._tokens.allowing(token, writing) if token else client.region(selection.region).own
        )

    def _read_options(self, job: Job, message: pb.Transfer, others: Sequence[Access]) -> bool:
        if not self._local:
            raise errors.Unsupported(
                "both sides are on this node, and local is not in --transports"
            )
        waits = job.read_options(message, (self._transport.name,))
        if message.HasField("notify"):
            job.will_notify(others, message.notify)
        return waits

    async def _check_and_move(
        self,
        job: Job,
        planning: Callable[[CheckBudget], Plan | None],
        size: int,
        checked: "asyncio.Future[None]",
        gate: Gate,
        held: ExitStack,
    ) -> None:
        try:
            plan = await self._runner.check(job, planning, size, short=False)
        except Exception as error:
            refusal = as_error(error)
            if not checked.done():
                checked.set_exception(errors.again(refusal))
            raise errors.again(refusal) from None
        if not checked.done():
            checked.set_result(None)
        job.nbytes = plan.source.nbytes if plan else 0
        await self._move(job, plan, gate, held)

    async def _move(self, job: Job, plan: Plan | None, gate: Gate, held: ExitStack) -> None:
        held.enter_context(job.client.budgets.queued_bytes.held(plan.footprint if plan else 0))
        await gate.wait()
        if plan:
            await self._transport.run(job, plan)
