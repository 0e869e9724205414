"""The owner's end of a transfer. Whatever the network does, stopping it makes its memory quiet."""

import asyncio
from functools import cached_property

from gpuferry.errors import Cancelled, Error, InvalidRequest
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.memory.device import Done
from gpuferryd.core.planning.half import TransferSide
from gpuferryd.core.transfers.transfer import Outcome, Transfer
from gpuferryd.transports.link.eager import EAGER, SERVED
from gpuferryd.transports.link.link import Link
from gpuferryd.transports.link.pipeline import Pipeline
from gpuferryd.transports.staging.buffers import Staging
from gpuferryd.transports.staging.small import SMALL


class Answering:
    _pipeline: Pipeline | None = None
    _reply = b""

    def __init__(
        self, link: Link, staging: Staging, message: pb.PeerMessage, payload: bytes
    ) -> None:
        self._link, self._staging, self._message = link, staging, message
        self.number, self.offer, self._payload = message.id, message.offer, payload

    @cached_property
    def _cues(self) -> "dict[int, asyncio.Future[None]]":
        return {cue: self._link.poller.loop.create_future() for cue in (pb.CUE_GO, pb.CUE_COMMIT)}

    def begin(self, transfer: Transfer) -> None:
        self._transfer, self._link.exchanges[self.number] = transfer, self
        transfer.on_end(self._give_verdict)

    def start(self, side: TransferSide, done: Done) -> bool:
        offer = self.offer
        if not offer.eager:
            return False
        if side.nbytes > SMALL or len(self._payload) != offer.put * side.nbytes:
            raise InvalidRequest("an eager offer does not match its payload")

        def copied(read: bytes, error: Error | None) -> None:
            self._reply = b"" if error else read
            done(error)

        self._transfer.route = SERVED if side.served else EAGER
        self._staging.small.copy(self._transfer, side, self._payload if offer.put else None, copied)
        return True

    async def run(self, side: TransferSide) -> None:
        link, transfer = self._link, self._transfer
        transfer.check()
        ended: asyncio.Future[Error | None] = link.poller.loop.create_future()
        if self.start(side, ended.set_result):
            if error := await ended:
                raise error
            return
        party = link.party(self.offer.client)
        pipeline = Pipeline(link, self._staging, self.number, transfer, side, self.offer.put, party)
        self._pipeline = pipeline
        try:
            await self._converse(pipeline)
        finally:
            await pipeline.quiet()
        transfer.route = pipeline.routes.summary()

    async def _converse(self, pipeline: Pipeline) -> None:
        await pipeline.survey()
        if self.offer.held:
            await self._transfer.unless_stopped(self._cues[pb.CUE_GO])
        if self.offer.put:
            return await pipeline.receive(self.offer.staged, self._message)
        pipeline.sending = True
        accept = pb.CUE_ACCEPT_STAGED if pipeline.staged else pb.CUE_ACCEPT
        self._link.send(pipeline.introduced(pb.PeerMessage(cue=accept)))
        return await self._transfer.unless_stopped(self._cues[pb.CUE_COMMIT])

    def hear(self, kind: str, message: pb.PeerMessage, payload: bytes) -> None:
        if self._pipeline and (kind == "grant" or message.cue == pb.CUE_OUT_OF_REACH):
            self._pipeline.hear(message)
        elif message.cue == pb.CUE_ABORT:
            self._transfer.stop(Cancelled("the transfer was stopped on the other node"))
        elif message.cue in self._cues and not self._cues[message.cue].done():
            self._cues[message.cue].set_result(None)

    def lose(self, error: Error) -> None:
        self._transfer.stop(error)

    def _give_verdict(self, outcome: Outcome) -> None:
        message = pb.PeerMessage()
        message.id = self.number
        if outcome.error:
            message.verdict.error.CopyFrom(outcome.error)
        elif outcome.route is not EAGER:
            verdict, route = message.verdict, outcome.route
            verdict.path = route.path
            setattr(verdict, "staged" if route.staged else "reason", route.reason)
        else:
            message.verdict.staged = ""
        self._link.send(message, self._reply, self.offer.eager)
        del self._link.exchanges[self.number]
