"""The task of a transfer that has to wait: for what comes before it, or for a long check."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from gpuferry.errors import Cancelled, InvalidRequest
from gpuferry.v1 import ferry_pb2 as pb
from gpuferryd.core.transfers.job import Job
from gpuferryd.core.transfers.transfer import Outcome
from gpuferryd.runtime.budgets import WAIT_BYTES
from gpuferryd.runtime.checks import CheckBudget, LongChecks, TooLong
from gpuferryd.runtime.failures import as_error
from gpuferryd.runtime.poller import Poller

T = TypeVar("T")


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
    def __init__(self, poller: Poller) -> None:
        self.poller = poller
        self.checks = LongChecks(poller)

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
        self, job: Job, check: Callable[[CheckBudget], T], size: int, short: bool = True
    ) -> T:
        """Check a request of `size` bytes: on the loop if that is `short`, else on a thread."""
        if short:
            try:
                return check(CheckBudget())
            except TooLong:
                pass
        with job.client.budgets.queued_bytes.held(size):
            async with job.client.planning.lend(job, 1):
                return await self.checks.run(check, job.check)
