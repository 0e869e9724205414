"""What a transfer waits for before it may move a byte."""

import asyncio
from contextlib import suppress

from gpuferry.errors import Cancelled, Error, InvalidRequest
from gpuferryd.core.transfers.about import Wait
from gpuferryd.core.transfers.request import Options
from gpuferryd.core.transfers.transfer import Outcome, Transfer
from gpuferryd.runtime.budgets import WAIT_BYTES

_EARLIER = Wait("earlier", "a transfer that it comes after")
_START = Wait("start", "its client to start it, which Python's does once its GPU stream is ready")
_STREAM = Wait("stream", "earlier work on its client's GPU stream")


class Preconditions:
    """Earlier transfers, a Start call, and signals from the caller's GPU streams.

    Its futures are among its transfer's resources, and so end with that transfer.
    """

    def __init__(self, transfer: Transfer, options: Options) -> None:
        self._transfer = transfer
        transfer.charge(WAIT_BYTES * (len(options.after) + len(options.ready)))
        self._ready = options.ready
        #: The first that is not known to hold.
        self.unmet: Wait | None = (
            _EARLIER if options.after else _STREAM if options.ready else _START
        )
        self._waiting: asyncio.Task[None] | None = None
        for slot, _ in options.ready:
            transfer.client.signal_page().check_slot(slot)
        self._earlier = [self._follow(number) for number in set(options.after)]
        self._started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        transfer.resources.callback(self._started.cancel)
        if not options.held:
            self.start()

    def _follow(self, number: int) -> "asyncio.Future[Outcome]":
        if number == self._transfer.number:
            raise InvalidRequest("after: a transfer cannot come after itself")
        ended = self._transfer.client.ended(number)
        # A failure stops our transfer at once, even while `wait` is waiting for another.
        ended.add_done_callback(self._stop_if_failed)
        self._transfer.resources.callback(ended.cancel)
        return ended

    def _stop_if_failed(self, ended: "asyncio.Future[Outcome]") -> None:
        if not ended.cancelled() and (error := ended.result().error):
            self._transfer.stop(Cancelled(f"after: an earlier transfer failed: {error}"))

    def start(self) -> None:
        """The client's Start call has come."""
        if not self._started.done():
            self._started.set_result(None)

    def settled(self) -> "asyncio.Task[None]":
        """Ends when `wait` would return or raise at once."""

        async def wait_quietly() -> None:
            with suppress(Error):  # It is the transfer's failure, which `wait` raises again.
                await self._wait()

        self._waiting = self._waiting or asyncio.create_task(wait_quietly())
        return self._waiting

    async def settle_within(self, seconds: float) -> bool:
        """Whether they have `settled`, after so long at most."""
        await asyncio.wait([settled := self.settled()], timeout=seconds)
        return settled.done()

    async def wait(self) -> None:
        await (self._waiting or self._wait())
        self._transfer.raise_if_stopped()

    async def _wait(self) -> None:
        transfer = self._transfer
        for ended in self._earlier:
            await transfer.unless_stopped(ended)
            self._stop_if_failed(ended)  # Its callback may not have run yet.
        self.unmet = _START
        await transfer.unless_stopped(self._started)
        self.unmet = _STREAM
        for slot, value in self._ready:
            await transfer.unless_stopped(transfer.client.signal_page().given(slot, value))
        self.unmet = None
