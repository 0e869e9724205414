"""The dialer's end of a transfer in windows: offer it, and learn the owner's verdict."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from gpuferry import errors
from gpuferry.errors import Error, Unavailable
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.memory.tokens import region_key
from gpuferryd.core.planning.half import TransferSide
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.transports.link.link import GRACE_SECONDS, Link
from gpuferryd.transports.link.pipeline import Pipeline
from gpuferryd.transports.staging.buffers import Staging


class Offering:
    def __init__(
        self, link: Link, staging: Staging, transfer: Transfer, side: TransferSide, offer: pb.Offer
    ) -> None:
        self._link, self._transfer, self._side = link, transfer, side
        self._number = next(link.numbers)
        # The far region stands for its owner, which we cannot know.
        token = offer.token or (offer.steps[0].selection.token if offer.steps else "")
        party = link.party(region_key(token))
        self._pipeline = Pipeline(link, staging, self._number, transfer, side, not offer.put, party)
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
                await asyncio.wait_for(asyncio.shield(self._verdict), GRACE_SECONDS)
        finally:
            del link.exchanges[self._number]
            await pipeline.quiet()
        verdict = self._verdict.result() if self._verdict.done() else None
        possible = self._may_have_succeeded and (
            not message.offer.put or pipeline.pushed >= self._side.nbytes
        )
        if verdict is None or verdict.HasField("error") or not possible:
            transfer.route = pipeline.routes.summary()
            failure = transfer.failure or Unavailable(f"peer {link.name}: it committed too early")
            raise (
                errors.in_doubt(failure) if verdict is None and possible else errors.again(failure)
            )
        transfer.route = pipeline.routes.summary(verdict)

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
