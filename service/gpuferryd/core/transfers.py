"""A transfer's life: admit, check, wait for what it comes after, move, notify, end."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from time import perf_counter

from gpuferry import errors
from gpuferry.errors import (
    AccessDenied,
    Cancelled,
    DeadlineExceeded,
    Error,
    InvalidRequest,
    Unsupported,
)
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1 import memory_pb2
from gpuferryd.core.budgets import WAIT_BYTES
from gpuferryd.core.clients import Client
from gpuferryd.core.effort import Effort, TooLong
from gpuferryd.core.piece import checked_part, piece_plan
from gpuferryd.core.plan import Plan
from gpuferryd.core.planner import make_plan
from gpuferryd.core.polling import Poller
from gpuferryd.core.regions import Access
from gpuferryd.core.tally import Tally
from gpuferryd.core.tokens import Tokens
from gpuferryd.core.transfer import WEIGHTS, Outcome, Route, Transfer
from gpuferryd.core.transport import Transport
from gpuferryd.settings import Settings

log = logging.getLogger(__name__)

_DEFAULT_TIMEOUT = 60.0
_TRANSPORTS = ("local", "rdma", "tcp")


class _Job(Transfer):
    """A transfer with what only this module needs to know."""

    accesses: Sequence[Access] = ()
    timeout = _DEFAULT_TIMEOUT
    #: It came in a short frame, and may be answered in one.
    short = False
    notice: tuple[Access, bytes] | None = None

    def __init__(self, client: Client, number: int, tally: Tally) -> None:
        self._flows = client.flows
        self.client, self.number, self._tally = client, number, tally
        self.began = perf_counter()

    def end(self, error: Error | None) -> None:
        """Call once, when the memory is quiet."""
        seconds, client, route = perf_counter() - self.began, self.client, self.route or _NOTHING
        told = (
            self.short
            and error is None
            and client.tell_short(self.number, self.nbytes, seconds, route)
        )
        for access in self.accesses:
            access.transfers.discard(self)
        if error is None:
            outcome = tuple.__new__(Outcome, (None, self.nbytes, seconds, route))
            self._tally.count(route, self.nbytes, seconds)
        else:
            outcome = Outcome(errors.encode(error), 0, seconds, route)
            self._tally.errors[error.code] += 1
        if self.notice:
            mailbox = self.notice[0].region.mailbox
            (mailbox.release if error else mailbox.deliver)(*self.notice)
        client.record(self.number, outcome, told)
        if self._endings:
            self.announce(outcome)


_NOTHING = Route("local", "none")
_NO_OPTIONS = pb.Transfer()


class Transfers:
    def __init__(
        self, settings: Settings, poller: Poller, tokens: Tokens, transport: Transport
    ) -> None:
        self._settings, self._poller = settings, poller
        self._tokens, self._transport = tokens, transport
        self._max_in_flight = settings.max_in_flight
        self._tasks: set[asyncio.Task[None]] = set()
        self._planners = ThreadPoolExecutor(2, thread_name_prefix="plan")
        self.tally = Tally()
        #: Set while the daemon drains.
        self.refusal: Error | None = None

    def submit(self, client: Client, message: pb.Transfer, putting: bool) -> Awaitable[None] | None:
        """Raises a refusal, or returns something that may yet. A refusal is an outcome too."""
        number = message.id
        if number in client.transfers or number in client.outcomes:
            return self._repeat(client, number)
        if not number:
            raise InvalidRequest("id: must not be 0")
        if len(client.transfers) >= self._max_in_flight:
            return self._submit_later(client, message, putting)
        job = client.transfers[number] = _Job(client, number, self.tally)
        try:
            if refusal := client.farewell or self.refusal:
                raise errors.again(refusal)
            if message.HasField("piece"):
                it = message.piece
                if message.sources or message.destinations:
                    raise InvalidRequest("piece: cannot be combined with selections")
                ours = it.length, it.region, it.part, it.offset
                piece = *ours, it.other_region, it.other_part, it.other_offset
                return self._admit_piece(job, message, putting, piece, it.token)
            return self._admit_lists(job, message, putting)
        except Exception as error:
            job.end(as_error(error))
            raise

    def submit_short(
        self, client: Client, putting: bool, number: int, piece: Sequence[int], token: str
    ) -> bool:
        """`submit` for a short frame. False if anything but its outcome would need saying."""
        transfers = client.transfers
        if (
            number in transfers
            or number in client.outcomes
            or len(transfers) >= self._max_in_flight
        ):
            return False
        if client.farewell or self.refusal or not number:
            return False
        job = transfers[number] = _Job(client, number, self.tally)
        job.short = True
        try:
            self._admit_piece(job, _NO_OPTIONS, putting, piece, token)
        except Exception as error:
            job.end(as_error(error))
        return True

    @staticmethod
    def _repeat(client: Client, number: int) -> None:
        if number in client.outcomes and (error := client.outcomes[number].error):
            raise errors.decode(error)

    async def _submit_later(self, client: Client, message: pb.Transfer, putting: bool) -> None:
        with client.budgets.queued_bytes.held(message.ByteSize()):
            while len(client.transfers) >= self._max_in_flight:
                client.crowd.append(room := self._poller.loop.create_future())
                await room
        if checking := self.submit(client, message, putting):
            await checking

    def _admit_piece(
        self, job: _Job, message: pb.Transfer, putting: bool, piece: Sequence[int], token: str
    ) -> Awaitable[None] | None:
        size, region, position, offset, other_region, other_position, other_offset = piece
        client = job.client
        own = (client.regions.get(region) or client.region(region)).own
        other = self._granted(token, putting) if token else client.region(other_region).own
        ours = checked_part(own.region, position, offset, size)
        theirs = checked_part(other.region, other_position, other_offset, size)
        if not size or ours.mapping is None or theirs.mapping is None:
            raise InvalidRequest("piece: length must not be 0")
        if abs(ours.alias + offset - theirs.alias - other_offset) < size:
            raise InvalidRequest("destination: overlaps the source")
        job.accesses, job.nbytes = (own, other) if putting else (other, own), size
        own.transfers.add(job)
        other.transfers.add(job)
        here, there = ours.address + offset, theirs.address + other_offset
        if putting:
            ends = ours.mapping, here, theirs.mapping, there
        else:
            ends = theirs.mapping, there, ours.mapping, here
        waits = message is not _NO_OPTIONS and self._read_options(job, message, putting)
        if not waits and self._transport.start_piece(job, *ends, job.end):
            return None
        return self._start(job, message, piece_plan(*ends, size))

    def _admit_lists(
        self, job: _Job, message: pb.Transfer, putting: bool
    ) -> Awaitable[None] | None:
        count, limit = len(message.sources), self._settings.max_parts
        if count != len(message.destinations):
            raise InvalidRequest(f"{count} sources, but {len(message.destinations)} destinations")
        if count > limit:
            raise errors.LimitExceeded(f"{count} selections exceed max_parts ({limit})")
        selections = message.sources[:] + message.destinations[:]
        job.accesses = [
            self._access(job.client, selection, putting, writing=number >= count)
            for number, selection in enumerate(selections)
        ]
        for access in job.accesses:
            access.transfers.add(job)
        waits = self._read_options(job, message, putting)
        selected = [(a.region, s) for a, s in zip(job.accesses, selections, strict=True)]
        planning = partial(make_plan, selected[:count], selected[count:], self._settings)
        try:
            plan = planning(Effort())
        except TooLong:
            return self._start(job, message, partial(planning, Effort(job.check)))
        if plan and not waits:
            job.nbytes = plan.source.nbytes
            if self._transport.start_plan(job, plan, job.end):
                return None
        return self._start(job, message, plan)

    def _access(
        self, client: Client, selection: memory_pb2.Selection, putting: bool, writing: bool
    ) -> Access:
        if not (token := selection.token):
            return client.region(selection.region).own
        if putting != writing:
            side = "source of a put" if putting else "destination of a get"
            raise InvalidRequest(f"the {side} must be the caller's own region, not a token")
        return self._granted(token, writing)

    def _granted(self, token: str, writing: bool) -> Access:
        access = self._tokens.find(token)
        if not (access.write if writing else access.read):
            side, right = ("destination", "write") if writing else ("source", "read")
            raise AccessDenied(f"{side}: the token was shared without {right}=True")
        return access

    def _read_options(self, job: _Job, message: pb.Transfer, putting: bool) -> bool:
        """Returns whether the transfer has to wait for something."""
        if message.HasField("timeout"):
            job.timeout = message.timeout
            if not job.timeout > 0:
                raise InvalidRequest(f"timeout: must be positive seconds, not {job.timeout}")
        if message.priority not in WEIGHTS:
            raise InvalidRequest(f"priority: {message.priority} is unknown")
        job.priority, job.direct = message.priority, message.direct
        if (wanted := message.transport) and wanted != self._transport.name:
            if wanted not in _TRANSPORTS:
                raise InvalidRequest(
                    f"transport: {wanted!r} is not one of {', '.join(_TRANSPORTS)}"
                )
            raise Unsupported(f"transport: both sides are on this node, so {wanted} cannot be used")
        if message.HasField("notify"):
            half = len(job.accesses) // 2
            others = job.accesses[half:] if putting else job.accesses[:half]
            if len({access.region for access in others}) != 1:
                raise InvalidRequest("notify: the other side must be exactly one region")
            notice = others[0], message.notify
            others[0].region.mailbox.reserve(*notice)
            job.notice = notice
        return bool(message.after or message.ready or message.held)

    def _start(
        self, job: _Job, message: pb.Transfer, plan: "Plan | partial[Plan | None] | None"
    ) -> Awaitable[None] | None:
        """Go on in a task. `plan` may be a check that is too long for the loop."""
        client, loop = job.client, self._poller.loop
        if max(len(message.after), len(message.ready)) > 2 * self._max_in_flight:
            raise errors.LimitExceeded("after: names more than twice max_in_flight transfers")
        ready = client.page().checked(message.ready) if message.ready else []
        with ExitStack() as held:
            waits = len(message.after) + len(ready)
            held.enter_context(client.budgets.queued_bytes.held(WAIT_BYTES * waits))
            earlier = [self._earlier(job, number, held) for number in set(message.after)]
            checked: asyncio.Future[None] | None = None
            if isinstance(plan, partial):
                checked = loop.create_future()
                held.enter_context(client.budgets.queued_bytes.held(message.ByteSize()))
            elif plan:
                held.enter_context(client.budgets.queued_bytes.held(plan.footprint))
            if message.held:
                job.started = loop.create_future()
            if job.timeout < math.inf:
                held.callback(loop.call_later(job.timeout, self._expire, job).cancel)
            task = loop.create_task(self._run(job, plan, checked, earlier, ready, held.pop_all()))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return checked

    def _earlier(self, job: _Job, number: int, held: ExitStack) -> "asyncio.Future[Outcome]":
        """Have `job` stop as soon as an earlier transfer fails, whatever else it waits for."""
        if number == job.number:
            raise InvalidRequest("after: a transfer cannot come after itself")
        ended = self.ended(job.client, number)

        def judge(_: object) -> None:
            if not ended.cancelled() and not ended.exception() and (error := ended.result().error):
                job.stop(Cancelled(f"after: an earlier transfer failed: {error.message}"))

        if ended.done():
            judge(None)
        else:
            ended.add_done_callback(judge)
        held.callback(ended.cancel)
        return ended

    @staticmethod
    def _expire(job: _Job) -> None:
        job.stop(DeadlineExceeded(f"timeout: not finished after {job.timeout:g} s"))

    async def _run(
        self,
        job: _Job,
        plan: "Plan | partial[Plan | None] | None",
        checked: "asyncio.Future[None] | None",
        earlier: "list[asyncio.Future[Outcome]]",
        ready: list[tuple[int, int]],
        held: ExitStack,
    ) -> None:
        client, failure = job.client, None
        try:
            with held:
                if isinstance(plan, partial):
                    async with client.planning.lend(job, 1):
                        plan = await self._poller.in_thread(plan, self._planners)
                    footprint = plan.footprint if plan else 0
                    held.enter_context(client.budgets.queued_bytes.held(footprint))
                    if checked and not checked.done():
                        checked.set_result(None)
                for ended in earlier:
                    if error := (await job.unless_stopped(ended)).error:
                        raise Cancelled(f"after: an earlier transfer failed: {error.message}")
                if job.started:
                    await job.unless_stopped(job.started)
                for slot, value in ready:
                    await job.unless_stopped(client.page().given(slot, value))
                job.check()
                if plan:
                    job.nbytes = plan.source.nbytes
                    await self._transport.run(job, plan)
        except Exception as error:
            failure = as_error(error)
            if checked and not checked.done():
                checked.set_exception(failure)
        job.end(failure)
        client.flush()

    def ended(self, client: Client, number: int) -> "asyncio.Future[Outcome]":
        if transfer := client.running(number):
            return transfer.ended()
        future: asyncio.Future[Outcome] = self._poller.loop.create_future()
        future.set_result(client.outcomes[number])
        return future


def as_error(error: Exception) -> Error:
    """Keeps a bug of ours from leaving its caller waiting."""
    if isinstance(error, Error):
        return error
    log.error("internal error", exc_info=error)
    return Error(f"internal error in the daemon: {error!r}")
