"""The end of a transfer in windows at the node that starts it: offer it, and await the verdict."""

import asyncio
from collections.abc import Hashable
from contextlib import suppress

from gpuferry import errors
from gpuferry.errors import Error, Unavailable
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.memory.device import INLINE_BYTES
from gpuferryd.core.memory.tokens import region_key
from gpuferryd.core.planning.plan import RemotePlan
from gpuferryd.core.transfers.transfer import Route, Transfer
from gpuferryd.runtime.failures import as_error
from gpuferryd.transports.link.held_grants import HeldGrants, shortened
from gpuferryd.transports.link.link import GRACE_SECONDS, Link
from gpuferryd.transports.link.pipeline import Pipeline
from gpuferryd.transports.link.target import LONGEST_REASON
from gpuferryd.transports.staging.eager import NO_PAYLOAD, Payload
from gpuferryd.transports.staging.windows import Staging


def other_side(plan: RemotePlan) -> Hashable:
    """Equal for gets whose other sides probably lie on the same device."""
    return region_key(plan.token), plan.part, plan.number, plan.indexed and plan.indexed.form


class WindowedInitiator:
    """One run of one plan. It is among its link's exchanges for the length of `run`."""

    #: What a put writes its first window to.
    _standing: pb.Standing | None = None
    #: An earlier get's acceptance, by which this one grants without waiting for its own.
    _known: pb.PeerMessage | None = None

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
                self._offer(pipeline.with_our_side(offer))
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
        has_failed = verdict is None or verdict.HasField("error") or not all_bytes_moved
        if self._standing and (held := link.standing):
            (held.close if has_failed else held.add)(self._standing)
        if has_failed:
            transfer.route = pipeline.route()
            failure = transfer.failure or Unavailable(f"peer {link.name}: it committed too early")
            raise (
                errors.in_doubt(failure)
                if verdict is None and all_bytes_moved
                else errors.again(failure)
            )
        transfer.route = pipeline.route(verdict)
        return True

    def _offer(self, message: pb.PeerMessage) -> None:
        link, transfer, plan, offer = self._link, self._transfer, self._plan, message.offer
        if held := self._held():
            if plan.putting:
                self._standing = held.take(transfer, plan, message.distances, offer)
                offer.standing = self._standing.grant.berth if self._standing else 0
            else:
                self._known = held.acceptance(other_side(plan), message.distances)
                offer.early_grants = self._known is not None
        if offer.early_grants and not offer.held:
            link.send_soon(message)  # In one write with the first grant.
        else:
            link.send(message)

    def _held(self) -> HeldGrants | None:
        """If this is a transfer that may do without a round trip."""
        transfer = self._transfer
        if not (transfer.nbytes and self._link.one_window_for(transfer)):
            return None
        return self._link.standing if self._plan.number or transfer.nbytes <= INLINE_BYTES else None

    def _write_ahead(self) -> None:
        if not ((standing := self._standing) and (held := self._link.standing)):
            return
        if not held.is_still_good(standing):  # The target will then grant that window anew.
            held.close(standing)
            return
        grant = shortened(standing.grant, self._transfer.nbytes)
        grant.serial = self._number
        self.hear("grant", pb.PeerMessage(grant=grant), NO_PAYLOAD)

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
            self._write_ahead()
        elif not self._awaiting_verdict:
            known = None if self._accepted.done() else self._known
            accepted = known or await transfer.unless_stopped(self._accepted)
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
            if self._known:
                self._pipeline.learn(message)
            if held := self._held():
                held.note_acceptance(other_side(self._plan), message)

    def lose(self, error: Error) -> None:
        if not self._verdict.done():
            self._verdict.set_result(None)
        if not self._is_withdrawn():
            self._transfer.stop(error)

    def _is_withdrawn(self) -> bool:
        return self._can_withdraw and self._link.ending.done()
