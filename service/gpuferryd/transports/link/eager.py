"""Both ends of a small transfer, whose bytes travel with the offer or with the verdict.

That takes one round trip and no channel. It is the fast path between nodes, on callbacks.
"""

import asyncio

from gpuferry import errors
from gpuferry._shared import compact
from gpuferry._shared.old_names import keep_old_names
from gpuferry.errors import Error, InvalidRequest, Unavailable
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.planning.plan import TransferSide
from gpuferryd.core.transfers.transfer import Outcome, Route, Transfer
from gpuferryd.transports.link.link import GRACE_SECONDS, Link
from gpuferryd.transports.link.target import Target, write_verdict
from gpuferryd.transports.staging.small import SMALL_COPY_BYTES
from gpuferryd.transports.staging.windows import Staging

EAGER = Route(*compact.EAGER_ROUTE)


class EagerInitiator:
    """From `start` on it owns its transfer, and ends it. It is an exchange until the verdict."""

    def __init__(
        self,
        link: Link,
        staging: Staging,
        transfer: Transfer,
        message: pb.PeerMessage,
        side: TransferSide,
    ) -> None:
        self._link, self._staging, self._transfer = link, staging, transfer
        self._message, self._side = message, side
        self._number, self._ended = 0, False
        self._grace: asyncio.TimerHandle | None = None

    def start(self) -> None:
        link, transfer, side, offer = self._link, self._transfer, self._side, self._message.offer
        offer.eager, self._putting, transfer.route = True, offer.put, EAGER
        link.eager_bytes += side.nbytes
        if device := side.unaddressable:
            transfer.took(device.staged_route(EAGER.transport))
        if self._putting:
            self._staging.small.copy(transfer, side, None, self._offer)
        else:
            self._offer(b"", None)
        if not self._ended:
            transfer.start_timer()  # Last, so that the offer does not wait for it.

    def _offer(self, payload: bytes, error: Error | None) -> None:
        link, transfer = self._link, self._transfer
        if error := error or transfer.failure or link.lost:
            return self._end(b"", error)
        self._number = self._message.id = next(link.numbers)
        link.send(self._message, payload, eager=True)
        link.exchanges[self._number], transfer.on_stop = self, self._stopped
        return None

    def _stopped(self, error: Error) -> None:
        """The offer cannot be taken back, so its verdict gets a moment to arrive."""
        self._grace = self._link.poller.loop.call_later(GRACE_SECONDS, self.lose, error)

    def _leave_link(self) -> None:
        del self._link.exchanges[self._number]
        self._transfer.on_stop = None
        if self._grace:
            self._grace.cancel()

    def hear(self, kind: str, message: pb.PeerMessage, payload: bytes) -> None:
        self._leave_link()
        verdict = message.verdict
        if verdict.staged:
            self._transfer.took(Route("", verdict.path[:99], True, verdict.staged[:2000]))
        if verdict.HasField("error"):
            self._end(b"", errors.decode(verdict.error))
        elif kind != "verdict" or len(payload) != (0 if self._putting else self._side.nbytes):
            nonsense = Unavailable(f"peer {self._link.name}: its answer makes no sense")
            self._end(b"", errors.in_doubt(nonsense))
        elif self._putting or self._transfer.failure:
            self._end(b"", None if self._putting else self._transfer.failure)
        else:
            self._staging.small.copy(self._transfer, self._side, payload, self._end)

    def lose(self, error: Error) -> None:
        self._leave_link()
        self._end(b"", errors.in_doubt(error) if self._putting else error)

    def _end(self, _: bytes, error: Error | None) -> None:
        self._transfer.end(error)
        self._ended = True
        self._link.eager_bytes -= self._side.nbytes


class EagerTarget(Target):
    """Copies a put's payload into place, or reads the payload that answers a get."""

    #: What came with the offer.
    payload = b""
    _reply = b""

    def start(self, transfer: Transfer, plan: TransferSide) -> bool:
        putting = self._message.offer.put
        if plan.nbytes > SMALL_COPY_BYTES or len(self.payload) != (plan.nbytes if putting else 0):
            raise InvalidRequest("an eager offer does not match its payload")
        device = plan.unaddressable
        transfer.route = device.staged_route(EAGER.transport) if device else EAGER
        self._staging.small.copy(transfer, plan, self.payload if putting else None, self._copied)
        return True

    def _copied(self, read: bytes, error: Error | None) -> None:
        self._reply = b"" if error else read
        self._transfer.end(error)

    def give_verdict(self, message: pb.PeerMessage, outcome: Outcome) -> None:
        if outcome.error or outcome.route is not EAGER:
            write_verdict(message.verdict, outcome)
        else:
            message.verdict.staged = ""  # An empty verdict, which is the cheapest to send.
        self._link.send(message, self._reply, eager=True)


keep_old_names(__name__)
