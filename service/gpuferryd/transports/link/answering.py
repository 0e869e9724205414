"""The owner's end of a transfer. Whatever the network does, stopping it makes its memory quiet."""

import asyncio
from functools import cached_property

from gpuferry.errors import Cancelled, Error, InvalidRequest
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.device import Done
from gpuferryd.core.half import Half
from gpuferryd.core.transfer import Outcome, Route, Transfer
from gpuferryd.transports.link.link import Link
from gpuferryd.transports.link.offering import EAGER
from gpuferryd.transports.link.pipeline import Pipeline
from gpuferryd.transports.staging import SMALL, Staging


class Answering:
    _pipeline: Pipeline | None = None
    _reply = b""

    def __init__(
        self, link: Link, staging: Staging, number: int, offer: pb.Offer, payload: bytes
    ) -> None:
        self._link, self._staging, self._number = link, staging, number
        self._offer, self._payload = offer, payload

    @cached_property
    def _cues(self) -> "dict[int, asyncio.Future[None]]":
        return {cue: self._link.poller.loop.create_future() for cue in (pb.CUE_GO, pb.CUE_COMMIT)}

    def begin(self, transfer: Transfer) -> None:
        self._transfer, self._link.exchanges[self._number] = transfer, self
        transfer.on_end(self._give_verdict)

    def start(self, half: Half, done: Done) -> bool:
        offer = self._offer
        if not offer.eager:
            return False
        if half.nbytes > SMALL or len(self._payload) != offer.put * half.nbytes:
            raise InvalidRequest("an eager offer does not match its payload")

        def copied(read: bytes, error: Error | None) -> None:
            self._reply = b"" if error else read
            done(error)

        self._transfer.route = EAGER
        self._staging.copy_small(self._transfer, half, self._payload if offer.put else None, copied)
        return True

    async def run(self, half: Half) -> None:
        link, transfer = self._link, self._transfer
        transfer.check()
        ended: asyncio.Future[Error | None] = link.poller.loop.create_future()
        if self.start(half, ended.set_result):
            if error := await ended:
                raise error
            return
        pipeline = self._pipeline = Pipeline(link, self._staging, self._number, transfer, half)
        transfer.route = Route(link.wire.name, "", bool(pipeline.staged), pipeline.staged)
        if self._offer.held:
            await transfer.unless_stopped(self._cues[pb.CUE_GO])
        if self._offer.put:
            return await pipeline.receive(self._offer.staged)
        pipeline.sending = True
        link.cue(self._number, pb.CUE_ACCEPT_STAGED if pipeline.staged else pb.CUE_ACCEPT)
        try:
            await transfer.unless_stopped(self._cues[pb.CUE_COMMIT])
        finally:
            await pipeline.quiet()

    def hear(self, kind: str, message: pb.PeerMessage, payload: bytes) -> None:
        if kind == "grant" and self._pipeline:
            self._pipeline.granted(message.grant)
        elif message.cue == pb.CUE_ABORT:
            self._transfer.stop(Cancelled("the transfer was stopped on the other node"))
        elif message.cue in self._cues and not self._cues[message.cue].done():
            self._cues[message.cue].set_result(None)

    def lose(self, error: Error) -> None:
        self._transfer.stop(error)

    def _give_verdict(self, outcome: Outcome) -> None:
        message = pb.PeerMessage()
        message.id = self._number
        if outcome.error:
            message.verdict.error.CopyFrom(outcome.error)
        else:
            message.verdict.staged = self._pipeline.staged if self._pipeline else ""
        self._link.send(message, self._reply)
        del self._link.exchanges[self._number]
