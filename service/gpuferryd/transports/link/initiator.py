"""The end of a transfer in windows at the node that starts it: offer it, and await the verdict."""

import asyncio
from collections.abc import Hashable
from contextlib import suppress

from gpuferry import errors
from gpuferry.errors import Error, Unavailable
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.memory.tokens import region_key
from gpuferryd.core.planning.plan import RemotePlan
from gpuferryd.core.transfers.transfer import Route, Transfer
from gpuferryd.runtime.failures import as_error
from gpuferryd.transports.link.link import GRACE_SECONDS, Link
from gpuferryd.transports.link.pipeline import Pipeline
from gpuferryd.transports.link.target import LONGEST_REASON
from gpuferryd.transports.staging.eager import Payload
from gpuferryd.transports.staging.windows import Staging


def other_side(plan: RemotePlan) -> Hashable:
    """Equal for gets whose other sides probably lie on the same device."""
    return region_key(plan.token), plan.part, plan.number, plan.indexed and plan.indexed.form


class WindowedInitiator:
    """One run of one plan. It is among its link's exchanges for the length of `run`."""

    def __init__(
        self, link: Link, staging: Staging, transfer: Transfer, plan: RemotePlan, number: int
    ) -> None:
        self._link, self._transfer, self._number, self._plan = link, transfer, number, plan
        # We cannot know which process owns the other region, so stalls are tracked by region.
        stalls, receiving = link.stalls(region_key(plan.token)), not plan.putting
        self._pipeline = Pipeline(
            link, staging, self._number, transfer, plan.ours, receiving, stalls
        )
        self._accepted: asyncio.Future[pb.PeerMessage] = link.poller.loop.create_future()
        #: None if the link is lost first.
        self._verdict: asyncio.Future[pb.Verdict | None] = link.poller.loop.create_future()
        self._awaiting_verdict = False
        #: Until it may move a byte, it can be withdrawn, and offered to the peer's successor.
        self._can_withdraw = False

    async def run(self, message: pb.PeerMessage, can_withdraw: bool) -> bool:
        """Returns False if the peer has gone before anything moved. The caller may try again."""
        link, transfer, pipeline = self._link, self._transfer, self._pipeline
        self._can_withdraw = can_withdraw
        try:
            await pipeline.find_routes()
            if link.lost and not self._can_withdraw:
                raise errors.again(link.lost)
        except BaseException:
            await pipeline.quiet()
            raise
        if link.lost:
            await pipeline.quiet()
            return False
        message.offer.held = transfer.preconditions is not None
        link.exchanges[self._number], transfer.offer = self, self._number
        return await self._follow(message)

    def take_over(self, routes: tuple[Route, ...]) -> None:
        """Go on with a transfer that has been offered, and end it.

        If all of its bytes have moved already, they did so by these `routes`.
        """
        link, transfer, pipeline = self._link, self._transfer, self._pipeline
        link.exchanges[self._number], self._can_withdraw = self, False
        pipeline.sending, pipeline.routes = self._plan.putting, dict.fromkeys(routes)
        if routes:
            self._awaiting_verdict, pipeline.pushed = True, transfer.nbytes

        async def follow() -> None:
            failure = None
            try:
                await self._follow(None)
            except Exception as error:
                failure = as_error(error)
            transfer.end(failure)

        link.poller.spawn(follow())

    async def _follow(self, offer: pb.PeerMessage | None) -> bool:
        link, transfer, pipeline = self._link, self._transfer, self._pipeline
        try:
            if offer:
                link.send(pipeline.with_our_side(offer))
            if await self._must_withdraw():
                await self._abort()
                return False
            await self._converse(self._plan.putting)
        except Error as error:
            transfer.stop(error)
            await self._abort()
        finally:
            del link.exchanges[self._number]
            await pipeline.quiet()
        verdict = self._verdict.result() if self._verdict.done() else None
        # A peer is not believed if it reports success before every byte can have arrived.
        all_bytes_moved = self._awaiting_verdict and (
            not self._plan.putting or pipeline.pushed >= transfer.nbytes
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
        return True

    async def _must_withdraw(self) -> bool:
        """Wait for its turn, unless the link ends first.

        A peer that is leaving would wait for this offer, whose turn may in turn be waiting for a
        transfer that needs the peer's successor.
        """
        link, waits = self._link, self._transfer.preconditions
        if self._can_withdraw and waits:
            await asyncio.wait([waits.settled(), link.ending], return_when=asyncio.FIRST_COMPLETED)
        self._can_withdraw &= waits is not None and link.ending.done()
        return self._can_withdraw

    async def _abort(self) -> None:
        if not self._link.lost:
            self._link.cue(self._number, pb.CUE_ABORT)
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.shield(self._verdict), GRACE_SECONDS)

    async def _converse(self, putting: bool) -> None:
        link, transfer = self._link, self._transfer
        if transfer.preconditions:
            await transfer.wait_for_preconditions()
            link.cue(self._number, pb.CUE_GO)
        if putting:
            self._pipeline.sending = True
        elif not self._awaiting_verdict:
            accepted = await transfer.unless_stopped(self._accepted)
            await self._pipeline.receive(accepted)
            link.cue(self._number, pb.CUE_COMMIT)
        self._awaiting_verdict = True
        await transfer.follow(self._verdict)

    def hear(self, kind: str, message: pb.PeerMessage, payload: Payload) -> None:
        if kind == "grant" or message.cue == pb.CUE_OUT_OF_REACH:
            self._transfer.note_turn()
            self._pipeline.hear(message)
        elif kind == "verdict" and not self._verdict.done():
            self._verdict.set_result(message.verdict)
            self._transfer.peer_waited_for = message.verdict.waiting_for[:LONGEST_REASON]
            if (held := self._link.standing) and not self._plan.putting:
                held.note_distances(other_side(self._plan), message.distances)
            if message.verdict.kept:
                self._link.note_kept(self._plan.number)
            if message.verdict.HasField("error") and not self._is_withdrawn():
                self._transfer.stop(errors.decode(message.verdict.error))
        elif message.cue in (pb.CUE_ACCEPT, pb.CUE_ACCEPT_STAGED) and not self._accepted.done():
            self._accepted.set_result(message)

    def lose(self, error: Error) -> None:
        if not self._verdict.done():
            self._verdict.set_result(None)
        if not self._is_withdrawn():
            self._transfer.stop(error)

    def _is_withdrawn(self) -> bool:
        return self._can_withdraw and self._link.ending.done()
