"""The end of a transfer at the node that owns the token.

Whatever the network does, stopping the transfer here makes this node's memory quiet.
"""

import asyncio
from collections import defaultdict
from typing import Any

from gpuferry.errors import Cancelled, Error, encode
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.clients.outbox import Outbox
from gpuferryd.core.planning.plan import TransferSide
from gpuferryd.core.transfers.transfer import Outcome, Transfer
from gpuferryd.core.transfers.transport import Transport
from gpuferryd.runtime.budgets import WAIT_BYTES
from gpuferryd.transports.link.link import Link
from gpuferryd.transports.link.pipeline import Pipeline
from gpuferryd.transports.link.standing_grant import StandingGrant
from gpuferryd.transports.staging.eager import NO_PAYLOAD, Payload
from gpuferryd.transports.staging.windows import Staging

#: Of what a peer says that it was waiting for.
LONGEST_REASON = 400


class Target(Transport[TransferSide]):
    """Answers one offer. It is among its link's exchanges until it has given its verdict."""

    #: The offer has asked for its plan to be kept, and that has been done.
    plan_is_kept = False
    #: Its bytes may have landed already, by a standing grant, so no limit may refuse it now.
    was_checked_in_advance = False
    _waited_for = ""

    def __init__(self, link: Link, staging: Staging, transfer: Transfer) -> None:
        self._link, self._staging, self._transfer = link, staging, transfer
        link.exchanges[transfer.number] = self

    def hear(self, kind: str, message: pb.PeerMessage, payload: Payload) -> None:
        if message.cue == pb.CUE_ABORT:
            self._abort()

    def _abort(self) -> None:
        transfer, stopped = self._transfer, f"peer {self._link.name} has stopped it"
        kind, text = transfer.waiting_for()
        # The verdict has it in the words that its receiver needs, for whom this node is the peer.
        if kind == "peer":
            self._waited_for = "this node"
        else:
            self._waited_for = text.replace("this node", "its node")
            stopped += f", while it was waiting for {text}"
        transfer.may_come_again = self._link.reports_failures
        transfer.stop(Cancelled(stopped))

    async def prepare(self, transfer: Transfer, plan: TransferSide) -> None:
        transfer.raise_if_stopped()  # Its preconditions are the initiator's to wait for.

    def note_kept(self) -> None:
        self.plan_is_kept = True

    def lose(self, error: Error) -> None:
        self._transfer.stop(error)

    def give_verdict(self, outcome: Outcome) -> None:
        message = self._new_verdict()
        write_verdict(message.verdict, outcome)
        self._link.send(message)

    def _new_verdict(self) -> pb.PeerMessage:
        message = pb.PeerMessage()
        message.id, message.verdict.kept = self._transfer.number, self.plan_is_kept
        if self._waited_for:
            message.verdict.waiting_for = self._waited_for
        return message


class Verdicts(Outbox):
    """Has the targets on one link answer as their transfers end. It owns nothing."""

    def __init__(self, link: Link) -> None:
        # All exchanges at this end of a link are targets.
        self._targets: dict[int, Any] = link.exchanges

    def tell_outcome(self, number: int, outcome: Outcome, alone: bool) -> None:
        self._targets[number].give_verdict(outcome)
        del self._targets[number]


def write_verdict(verdict: pb.Verdict, outcome: Outcome) -> None:
    if outcome.error:
        verdict.error.CopyFrom(encode(outcome.error))
    else:
        route = outcome.route
        verdict.path = route.path
        setattr(verdict, "staged" if route.staged else "reason", route.reason)


class WindowedTarget(Target):
    """Receives a put's windows, or pushes a get's."""

    #: What a put's first window is being written to.
    _standing: StandingGrant | None = None
    #: A get's grants that have come before it could be accepted.
    _early_grants: tuple[pb.PeerMessage, ...] = ()
    _has_accepted = False

    def __init__(
        self, link: Link, staging: Staging, transfer: Transfer, message: pb.PeerMessage
    ) -> None:
        self._pipeline: Pipeline | None = None
        #: The initiator says GO when a held transfer may begin, and COMMIT when a get has arrived.
        self._cues: dict[int, asyncio.Future[None]] = defaultdict(link.poller.loop.create_future)
        self._message = message
        super().__init__(link, staging, transfer)

    async def run(self, transfer: Transfer, plan: TransferSide) -> None:
        link, offer = self._link, self._message.offer
        stalls = link.stalls(offer.client)
        pipeline = Pipeline(link, self._staging, transfer.number, transfer, plan, offer.put, stalls)
        self._pipeline = pipeline
        try:
            await pipeline.find_routes()
            if offer.held:
                await transfer.unless_stopped(self._cues[pb.CUE_GO])
            if offer.put:
                await pipeline.receive(self._message, self._standing)
            else:
                pipeline.sending = True
                accept = pb.PeerMessage(cue=pb.CUE_ACCEPT, takes_early_grants=True)
                link.send(pipeline.with_our_side(accept))
                self._has_accepted, early, self._early_grants = True, self._early_grants, ()
                for grant in early:
                    self.hear("grant", grant, NO_PAYLOAD)
                await transfer.unless_stopped(self._cues[pb.CUE_COMMIT])
        finally:
            await pipeline.quiet()
        transfer.route = pipeline.route()

    def hear(self, kind: str, message: pb.PeerMessage, payload: Payload) -> None:
        pipeline = self._pipeline
        if kind == "grant" and self._message.offer.early_grants and not self._has_accepted:
            self._keep_early(message)
        elif pipeline and (kind == "grant" or message.cue == pb.CUE_OUT_OF_REACH):
            self._transfer.note_turn()
            pipeline.hear(message)
        elif message.cue in (pb.CUE_GO, pb.CUE_COMMIT) and not self._cues[message.cue].done():
            self._cues[message.cue].set_result(None)
        else:
            super().hear(kind, message, payload)

    def _keep_early(self, grant: pb.PeerMessage) -> None:
        try:
            self._transfer.charge(WAIT_BYTES + grant.ByteSize())
        except Error as error:
            self._transfer.stop(error)
        else:
            self._early_grants += (grant,)
