"""The dialer's end of a transfer: offer it, and learn the owner's verdict."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress

from gpuferry import errors, short
from gpuferry.errors import Error, Unavailable
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.device import Done
from gpuferryd.core.half import Half
from gpuferryd.core.owner import served_route
from gpuferryd.core.transfer import Route, Transfer
from gpuferryd.settings import MIB
from gpuferryd.transports.link.link import Link
from gpuferryd.transports.link.pipeline import Pipeline
from gpuferryd.transports.staging import SMALL, Staging

EAGER = Route(*short.ROUTES[-1])
SERVED = served_route("tcp")
_EAGER_BYTES = 8 * MIB
# A stopped transfer waits this long to hear that the owner has stopped too, or had finished.
_GRACE_SECONDS = 1.0


def _unknown(error: Error) -> Error:
    return type(error)(str(error), outcome_unknown=True)


class Eager:
    """A small transfer, whose bytes travel with the offer or with the verdict."""

    @staticmethod
    def fits(link: Link, offer: pb.Offer, transfer: Transfer) -> bool:
        if not 0 < transfer.nbytes <= SMALL or transfer.direct or link.eager_bytes > _EAGER_BYTES:
            return False
        if transfer.transport == "rdma" or not link.sockets.width:
            return False
        # A get's notification has to wait until the bytes have landed here.
        return not link.lost and (offer.put or not offer.HasField("notify"))

    def __init__(
        self,
        link: Link,
        staging: Staging,
        transfer: Transfer,
        message: pb.PeerMessage,
        half: Half,
        done: Done,
    ) -> None:
        self._link, self._staging, self._transfer = link, staging, transfer
        self._message, self._half, self._done = message, half, done
        self._number = 0
        self._timer: asyncio.TimerHandle | None = None
        offer = message.offer
        offer.eager, self._putting, transfer.route = True, offer.put, EAGER
        link.eager_bytes += half.nbytes
        if half.served:
            transfer.took(SERVED)
        if self._putting:
            staging.copy_small(transfer, half, None, self._offer)
        else:
            self._offer(b"", None)

    def _offer(self, payload: bytes, error: Error | None) -> None:
        link, transfer = self._link, self._transfer
        if error := error or transfer.failure or link.lost:
            return self._end(b"", error)
        self._number = self._message.id = next(link.numbers)
        link.send(self._message, payload)
        link.exchanges[self._number], transfer.on_stop = self, self._stopped
        if transfer.timeout < math.inf:
            self._timer = link.poller.loop.call_later(transfer.timeout, transfer.expire)
        return None

    def _stopped(self, error: Error) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._link.poller.loop.call_later(_GRACE_SECONDS, self.lose, error)

    def _settle(self) -> None:
        del self._link.exchanges[self._number]
        self._transfer.on_stop = None

    def hear(self, kind: str, message: pb.PeerMessage, payload: bytes) -> None:
        self._settle()
        verdict = message.verdict
        if verdict.staged:
            self._transfer.took(Route("", verdict.path[:99], True, verdict.staged[:2000]))
        if verdict.HasField("error"):
            self._end(b"", errors.decode(verdict.error))
        elif kind != "verdict" or len(payload) != (0 if self._putting else self._half.nbytes):
            self._end(
                b"", _unknown(Unavailable(f"peer {self._link.name}: its answer makes no sense"))
            )
        elif self._putting or self._transfer.failure:
            self._end(b"", None if self._putting else self._transfer.failure)
        else:
            self._staging.copy_small(self._transfer, self._half, payload, self._end)

    def lose(self, error: Error) -> None:
        self._settle()
        self._end(b"", _unknown(error) if self._putting else error)

    def _end(self, _: bytes, error: Error | None) -> None:
        self._done(error)
        self._link.eager_bytes -= self._half.nbytes
        if self._timer:
            self._timer.cancel()


class Offering:
    """A transfer in windows."""

    def __init__(
        self, link: Link, staging: Staging, transfer: Transfer, half: Half, putting: bool
    ) -> None:
        self._link, self._transfer, self._half = link, transfer, half
        self._number = next(link.numbers)
        self._pipeline = Pipeline(link, staging, self._number, transfer, half, not putting)
        self._accepted: asyncio.Future[pb.PeerMessage] = link.poller.loop.create_future()
        #: None if the link is lost first.
        self._verdict: asyncio.Future[pb.Verdict | None] = link.poller.loop.create_future()
        self._may_have_succeeded = False

    async def run(
        self, message: pb.PeerMessage, gate: Callable[[], Awaitable[None]] | None
    ) -> None:
        link, transfer, pipeline = self._link, self._transfer, self._pipeline
        try:
            await pipeline.survey()
            if link.lost:
                raise errors.again(link.lost)
        except BaseException:
            await pipeline.quiet()
            raise
        message.offer.held, message.offer.staged = gate is not None, pipeline.staged
        link.exchanges[self._number] = self
        try:
            link.send(pipeline.introduced(message))
            await self._converse(message.offer.put, gate)
        except Error as error:
            transfer.stop(error)
            link.cue(self._number, pb.CUE_ABORT)
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.shield(self._verdict), _GRACE_SECONDS)
        finally:
            del link.exchanges[self._number]
            await pipeline.quiet()
        verdict = self._verdict.result() if self._verdict.done() else None
        possible = self._may_have_succeeded and (
            not message.offer.put or pipeline.pushed >= self._half.nbytes
        )
        if verdict is None or verdict.HasField("error") or not possible:
            transfer.route = pipeline.route()
            failure = transfer.failure or Unavailable(f"peer {link.name}: it committed too early")
            raise _unknown(failure) if verdict is None and possible else errors.again(failure)
        transfer.route = pipeline.route(verdict)

    async def _converse(self, putting: bool, gate: Callable[[], Awaitable[None]] | None) -> None:
        link, transfer = self._link, self._transfer
        if gate:
            await gate()
            link.cue(self._number, pb.CUE_GO)
        if putting:
            self._pipeline.sending = True
        else:
            accepted = await transfer.unless_stopped(self._accepted)
            await self._pipeline.receive(accepted.cue == pb.CUE_ACCEPT_STAGED, accepted)
            link.cue(self._number, pb.CUE_COMMIT)
        self._may_have_succeeded = True
        await transfer.follow(self._verdict)

    def hear(self, kind: str, message: pb.PeerMessage, payload: bytes) -> None:
        if kind == "grant" or message.cue == pb.CUE_OUT_OF_REACH:
            self._pipeline.hear(message)
        elif kind == "verdict" and not self._verdict.done():
            self._verdict.set_result(message.verdict)
            if message.verdict.HasField("error"):
                self._transfer.stop(errors.decode(message.verdict.error))
        elif message.cue in (pb.CUE_ACCEPT, pb.CUE_ACCEPT_STAGED) and not self._accepted.done():
            self._accepted.set_result(message)

    def lose(self, error: Error) -> None:
        if not self._verdict.done():
            self._verdict.set_result(None)
        self._transfer.stop(error)
