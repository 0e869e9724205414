"""The end of a transfer in windows at the node that starts it: offer it, and await the verdict."""

import asyncio
from contextlib import suppress

from gpuferry import errors
from gpuferry.errors import Error, Unavailable
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.memory.tokens import region_key
from gpuferryd.core.planning.plan import RemotePlan
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.transports.link.link import GRACE_SECONDS, Link
from gpuferryd.transports.link.pipeline import Pipeline
from gpuferryd.transports.staging.eager import Payload
from gpuferryd.transports.staging.windows import Staging


class WindowedInitiator:
    """One run of one plan. It is among its link's exchanges for the length of `run`."""

    def __init__(self, link: Link, staging: Staging, transfer: Transfer, plan: RemotePlan) -> None:
        self._link, self._transfer, self._number = link, transfer, next(link.numbers)
        # We cannot know which process owns the other region, so stalls are tracked by region.
        stalls, receiving = link.stalls(region_key(plan.token)), not plan.putting
        self._pipeline = Pipeline(
            link, staging, self._number, transfer, plan.ours, receiving, stalls
        )
        self._accepted: asyncio.Future[pb.PeerMessage] = link.poller.loop.create_future()
        #: None if the link is lost first.
        self._verdict: asyncio.Future[pb.Verdict | None] = link.poller.loop.create_future()
        self._awaiting_verdict, self._plan_number = False, plan.number

    async def run(self, message: pb.PeerMessage) -> None:
        link, transfer, pipeline = self._link, self._transfer, self._pipeline
        try:
            await pipeline.find_routes()
            if link.lost:
                raise errors.again(link.lost)
        except BaseException:
            await pipeline.quiet()
            raise
        message.offer.held = transfer.preconditions is not None
        link.exchanges[self._number] = self
        try:
            link.send(pipeline.with_our_side(message))
            await self._converse(message.offer.put)
        except Error as error:
            transfer.stop(error)
            link.cue(self._number, pb.CUE_ABORT)
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.shield(self._verdict), GRACE_SECONDS)
        finally:
            del link.exchanges[self._number]
            await pipeline.quiet()
        verdict = self._verdict.result() if self._verdict.done() else None
        # A peer is not believed if it reports success before every byte can have arrived.
        all_bytes_moved = self._awaiting_verdict and (
            not message.offer.put or pipeline.pushed >= transfer.nbytes
        )
        if verdict is None or verdict.HasField("error") or not all_bytes_moved:
            transfer.route = pipeline.route()
            failure = transfer.failure or Unavailable(f"peer {link.name}: it committed too early")
            raise (
                errors.in_doubt(failure)
                if verdict is None and all_bytes_moved
                else errors.again(failure)
            )
        transfer.route = pipeline.route(verdict)

    async def _converse(self, putting: bool) -> None:
        link, transfer = self._link, self._transfer
        if transfer.preconditions:
            await transfer.wait_for_preconditions()
            link.cue(self._number, pb.CUE_GO)
        if putting:
            self._pipeline.sending = True
        else:
            accepted = await transfer.unless_stopped(self._accepted)
            await self._pipeline.receive(accepted)
            link.cue(self._number, pb.CUE_COMMIT)
        self._awaiting_verdict = True
        await transfer.follow(self._verdict)

    def hear(self, kind: str, message: pb.PeerMessage, payload: Payload) -> None:
        if kind == "grant" or message.cue == pb.CUE_OUT_OF_REACH:
            self._pipeline.hear(message)
        elif kind == "verdict" and not self._verdict.done():
            self._verdict.set_result(message.verdict)
            if message.verdict.kept:
                self._link.note_kept(self._plan_number)
            if message.verdict.HasField("error"):
                self._transfer.stop(errors.decode(message.verdict.error))
        elif message.cue in (pb.CUE_ACCEPT, pb.CUE_ACCEPT_STAGED) and not self._accepted.done():
            self._accepted.set_result(message)

    def lose(self, error: Error) -> None:
        if not self._verdict.done():
            self._verdict.set_result(None)
        self._transfer.stop(error)
