"""A client's transfer: its options, what it comes after, the task that runs it, and its end."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from time import perf_counter
from typing import TypeVar

from gpuferry import errors
from gpuferry.errors import Cancelled, Error, InvalidRequest, Unsupported
from gpuferry.v1 import ferry_pb2 as pb
from gpuferryd.core.budgets import WAIT_BYTES
from gpuferryd.core.clients import Client
from gpuferryd.core.effort import Effort, TooLong
from gpuferryd.core.polling import Poller
from gpuferryd.core.regions import Access
from gpuferryd.core.tally import Tally
from gpuferryd.core.transfer import WEIGHTS, Outcome, Route, Transfer

log = logging.getLogger(__name__)
T = TypeVar("T")

_TRANSPORTS = ("local", "rdma", "tcp")
_NOTHING = Route("local", "none")
#: Stands for the options of a transfer that came in a short frame.
NO_OPTIONS = pb.Transfer()


class Job(Transfer):
    accesses: Sequence[Access] = ()
    #: It came in a short frame, and may be answered in one.
    short = False
    #: Its other side is on another node.
    far = False
    _notice: tuple[Access, bytes] | None = None

    def __init__(self, client: Client, number: int, tally: Tally) -> None:
        self._flows = client.flows
        self.client, self.number, self._tally = client, number, tally
        self.began = perf_counter()
        client.transfers[number] = self

    def use(self, accesses: Sequence[Access]) -> None:
        """From now on it ends with any of these, and they wait for it."""
        self.accesses = accesses
        for access in accesses:
            access.transfers.add(self)

    def read_options(self, message: pb.Transfer, transports: Sequence[str]) -> bool:
        """Returns whether it has to wait for something."""
        if message.HasField("timeout"):
            self.timeout = message.timeout
            if not self.timeout > 0:
                raise InvalidRequest(f"timeout: must be positive seconds, not {self.timeout}")
        self.rank(message.priority, message.direct)
        wanted = self.transport = message.transport
        if wanted and wanted not in transports:
            if wanted not in _TRANSPORTS:
                raise InvalidRequest(f"transport: {wanted!r} is not local, rdma or tcp")
            usable = " or ".join(transports)
            raise Unsupported(f"transport: {wanted} cannot be used here; only {usable} can")
        return bool(message.after or message.ready or message.held)

    def rank(self, priority: "pb.Priority.ValueType", direct: bool) -> None:
        if priority not in WEIGHTS:
            raise InvalidRequest(f"priority: {priority} is unknown")
        self.priority, self.direct = priority, direct

    def will_notify(self, others: Sequence[Access], payload: bytes) -> None:
        if len({access.region for access in others}) != 1:
            raise InvalidRequest("notify: the other side must be exactly one region")
        others[0].region.mailbox.reserve(others[0], payload)
        self._notice = others[0], payload

    def end(self, error: Error | None) -> None:
        """Call once, when the memory is quiet."""
        seconds, client, route = perf_counter() - self.began, self.client, self.route or _NOTHING
        told = (
            self.short and not error and client.tell_short(self.number, self.nbytes, seconds, route)
        )
        for access in self.accesses:
            access.transfers.discard(self)
        if error is None:
            outcome = tuple.__new__(Outcome, (None, self.nbytes, seconds, route))
            self._tally.count(route, self.nbytes, seconds, self.queued)
            client.moved += self.nbytes
        else:
            outcome = Outcome(errors.encode(error), 0, seconds, route)
            transport = "unknown" if self.far and not self.route else route.transport
            self._tally.errors[transport, error.code] += 1
        if self._notice:
            mailbox = self._notice[0].region.mailbox
            (mailbox.release if error else mailbox.deliver)(*self._notice)
        client.record(self.number, outcome, told)
        if self._endings:
            self.announce(outcome)


class Gate:
    """What a transfer waits for before it may move a byte."""

    def __init__(self, job: Job, message: pb.Transfer, held: ExitStack) -> None:
        self._job, client = job, job.client
        waits = len(message.after) + len(message.ready)
        held.enter_context(client.budgets.queued_bytes.held(WAIT_BYTES * waits))
        self._ready = client.page().checked(message.ready) if message.ready else []
        self._earlier = [self._follow(number, held) for number in set(message.after)]
        if message.held:
            job.started = asyncio.get_running_loop().create_future()
        self.shut = bool(waits or message.held)

    def _follow(self, number: int, held: ExitStack) -> "asyncio.Future[Outcome]":
        if number == self._job.number:
            raise InvalidRequest("after: a transfer cannot come after itself")
        ended = self._job.client.ended(number)
        # A failure stops this one at once, whatever else it is waiting for.
        ended.add_done_callback(self._judge)
        held.callback(ended.cancel)
        return ended

    def _judge(self, ended: "asyncio.Future[Outcome]") -> None:
        if not ended.cancelled() and not ended.exception() and (error := ended.result().error):
            self._job.stop(Cancelled(f"after: an earlier transfer failed: {error.message}"))

    async def wait(self) -> None:
        job = self._job
        for ended in self._earlier:
            await job.unless_stopped(ended)
            self._judge(ended)
        if job.started:
            await job.unless_stopped(job.started)
        for slot, value in self._ready:
            await job.unless_stopped(job.client.page().given(slot, value))
        job.check()
        job.queued = 0.0  # A turn at planning was not its first at moving.


class Runner:
    """Runs the transfers that cannot simply be started and called back."""

    def __init__(self, poller: Poller) -> None:
        self.poller = poller
        self._planners = ThreadPoolExecutor(2, thread_name_prefix="plan")

    def run(
        self, job: Job, message: pb.Transfer, work: Callable[[Gate, ExitStack], Awaitable[None]]
    ) -> None:
        """Raises a refusal, or else sees to the job's end."""
        with ExitStack() as held:
            gate = Gate(job, message, held)
            if job.timeout < math.inf:
                held.callback(self.poller.loop.call_later(job.timeout, job.expire).cancel)
            self.poller.spawn(self._run(job, partial(work, gate), held.pop_all()))

    @staticmethod
    async def _run(job: Job, work: Callable[[ExitStack], Awaitable[None]], held: ExitStack) -> None:
        failure = None
        try:
            with held:
                await work(held)
        except Exception as error:
            failure = as_error(error)
        job.end(failure)
        job.client.flush()

    async def check(
        self, job: Job, check: Callable[[Effort], T], size: int, short: bool = True
    ) -> T:
        """Check a request of `size` bytes: on the loop if that is `short`, else on a thread."""
        if short:
            try:
                return check(Effort())
            except TooLong:
                pass
        with job.client.budgets.queued_bytes.held(size):
            async with job.client.planning.lend(job, 1):
                return await self.poller.in_thread(
                    partial(check, Effort(job.check)), self._planners
                )


def as_error(error: Exception) -> Error:
    """Keeps a bug of ours from leaving its caller waiting."""
    if isinstance(error, Error):
        return error
    log.error("internal error", exc_info=error)
    return Error(f"internal error in the daemon: {error!r}")
