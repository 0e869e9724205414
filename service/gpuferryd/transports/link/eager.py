"""Both ends of a transfer of up to a few MiB, whose bytes travel with the offer or its answer.

That takes one round trip and no channel. It is the fast path between nodes, on callbacks. A get
that notifies takes a second round trip, since its notification must follow the bytes' arrival.
"""

import asyncio
from collections.abc import Sequence
from functools import lru_cache, reduce

from gpuferry import errors
from gpuferry._shared.compact import EAGER_ROUTE, HEAD, Bytes
from gpuferry._shared.old_names import keep_old_names
from gpuferry.errors import Error, InvalidRequest, Unavailable
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.memory.device import SMALL_COPY_BYTES
from gpuferryd.core.planning.plan import RemotePlan, TransferSide
from gpuferryd.core.transfers.transfer import Outcome, Route, Transfer
from gpuferryd.transports.link.compact import SUCCEEDED, SUCCESS
from gpuferryd.transports.link.link import GRACE_SECONDS, Link
from gpuferryd.transports.link.target import LONGEST_REASON, Target, write_verdict
from gpuferryd.transports.staging.eager import EAGER_BYTES, NO_PAYLOAD, Payload
from gpuferryd.transports.staging.windows import Staging

EAGER = Route(*EAGER_ROUTE)


@lru_cache(maxsize=64)
def _without(*skipped: tuple[str, str]) -> Route:
    """The eager route, with the name of each faster fabric and why it is not used."""
    fallbacks = (Route("", "", False, why, frozenset({f"no_{name}"})) for name, why in skipped)
    return reduce(Route.joined, fallbacks, EAGER)


def eager_route(link: Link, nbytes: int) -> Route:
    """For a transfer that may use any fabric. A faster one would have had all but a small one."""
    return _without(*link.skipped.items()) if link.skipped and nbytes > SMALL_COPY_BYTES else EAGER


def _route(link: Link, transfer: Transfer, side: TransferSide) -> Route:
    route = EAGER if transfer.transport else eager_route(link, transfer.nbytes)
    device = side.unaddressable
    return route.joined(device.staged_route(EAGER.transport)) if device else route


class _Abandoned:
    """An offer whose transfer has ended. Its bytes still fill the link, until the answer comes."""

    def __init__(self, link: Link, number: int, nbytes: int) -> None:
        self._link, self._number, self._nbytes = link, number, nbytes
        link.exchanges[number] = self
        link.eager_bytes += nbytes

    def hear(self, kind: str, message: pb.PeerMessage, payload: Payload) -> None:
        self.lose(None)

    def lose(self, error: Error | None) -> None:
        del self._link.exchanges[self._number]
        self._link.eager_bytes -= self._nbytes


class EagerInitiator:
    """From `start` or `follow_inline` on it owns its transfer, and ends it.

    It is an exchange from its offer until the verdict.
    """

    _ended = False
    #: The other node may already have done all that the transfer asks of it.
    _committed = False
    #: A get's payload is being written, and the verdict is still to come.
    _writing = False
    _payload = NO_PAYLOAD
    _grace: asyncio.TimerHandle | None = None

    def __init__(
        self,
        link: Link,
        staging: Staging,
        transfer: Transfer,
        plan: RemotePlan,
        number: int,
        offer: pb.PeerMessage | bytes,
    ) -> None:
        """The `offer` has this `number` as its id. As bytes, it is a compact frame."""
        self._link, self._staging, self._transfer = link, staging, transfer
        self._plan, self._side, self._number, self._message = plan, plan.ours, number, offer
        self._nbytes, transfer.route = transfer.nbytes, _route(link, transfer, self._side)
        link.eager_bytes += self._nbytes
        transfer.offer = number

    def start(self) -> None:
        if self._plan.putting:
            self._staging.eager.read(self._transfer, self._side, self._offer)
        else:
            self._offer((), None)
        if not self._ended:
            self._transfer.start_timer()  # Last, so that the offer does not wait for it.

    def follow_inline(self, sent: bool) -> None:
        """For a put that was copied inline. Unless its offer has been `sent`, that copy is late.

        Its side is not read again, so its plan need only be like the transfer's own.
        """
        self._transfer.start_timer()
        if sent:
            self._offered()
        else:
            self._staging.inline.when_done(self._offer)

    def _offer(self, payload: Sequence[Bytes], error: Error | None) -> None:
        link, transfer, message = self._link, self._transfer, self._message
        if error := error or transfer.failure or link.lost:
            return self._end(error)
        if not isinstance(message, bytes):
            link.send(message, payload, eager=True)
        else:
            link.send_on_eager_socket(message, payload, self._nbytes if payload else 0)
        return self._offered()

    def _offered(self) -> None:
        self._committed = self._plan.putting
        self._join_link()

    def _join_link(self) -> None:
        self._link.exchanges[self._number], self._transfer.on_stop = self, self._stopped

    def _stopped(self, error: Error) -> None:
        """The offer cannot be taken back, so its verdict gets a moment to arrive."""
        large = self._plan.putting and self._nbytes > SMALL_COPY_BYTES
        if large or isinstance(self._message, bytes):  # Behind the offer, or it could overtake it.
            abort = pb.PeerMessage(id=self._number, cue=pb.CUE_ABORT)
            self._link.send_on_eager_socket(abort.SerializeToString(), (), 0)
        else:
            self._link.cue(self._number, pb.CUE_ABORT)
        self._grace = self._link.poller.loop.call_later(GRACE_SECONDS, self._give_up, error)

    def _give_up(self, error: Error) -> None:
        self.lose(error)
        _Abandoned(self._link, self._number, self._nbytes)

    def _leave_link(self) -> None:
        del self._link.exchanges[self._number]
        self._transfer.on_stop = None
        if self._grace:
            self._grace.cancel()

    def hear(self, kind: str, message: pb.PeerMessage, payload: Payload) -> None:
        if message is SUCCESS and self._committed and not payload.data:  # The usual end of a put.
            self._transfer.set_flag()
            self._leave_link()
            self._end(None)
            return
        transfer, verdict, committed = self._transfer, message.verdict, self._committed
        if self._writing:  # Before our commit, only a failure can be reported.
            transfer.stop(errors.decode(verdict.error))
            return
        self._leave_link()
        if verdict.staged:
            transfer.took(Route("", verdict.path[:99], True, verdict.staged[:2000]))
        if verdict.kept:
            self._link.note_kept(self._plan.number)
        transfer.peer_waited_for = verdict.waiting_for[:LONGEST_REASON]
        must_commit = not committed and transfer.notification is not None
        expected = message.cue == pb.CUE_ACCEPT if must_commit else kind == "verdict"
        if verdict.HasField("error"):
            self._end(transfer.failure or errors.decode(verdict.error))
        elif not expected or len(payload.data) != (0 if committed else self._nbytes):
            nonsense = Unavailable(f"peer {self._link.name}: its answer makes no sense")
            self._end(errors.in_doubt(nonsense))
        elif committed or transfer.failure:
            self._end(None if committed else transfer.failure)
        else:
            self._payload = payload.keep()
            if must_commit:
                self._link.exchanges[self._number], self._writing = self, True
            written = self._commit if must_commit else self._end
            self._staging.eager.write(transfer, self._side, payload, written)

    def _commit(self, error: Error | None) -> None:
        link = self._link
        self._writing = False
        self._leave_link()
        self._payload.release()
        if error := error or self._transfer.failure or link.lost:
            link.cue(self._number, pb.CUE_ABORT)
            self._end(error)
        else:
            link.cue(self._number, pb.CUE_COMMIT)
            self._committed = True
            self._join_link()

    def lose(self, error: Error) -> None:
        if self._writing:
            self._transfer.stop(error)
            return
        self._leave_link()
        self._end(errors.in_doubt(error) if self._committed else error)

    def _end(self, error: Error | None) -> None:
        self._transfer.end(error)
        self._ended = True
        if self._payload is not NO_PAYLOAD:
            self._payload.release()
        self._link.eager_bytes -= self._nbytes


class EagerTarget(Target):
    """Copies a put's payload into place, or reads the payload that answers a get."""

    _reply: Sequence[Bytes] = ()
    _awaits_commit = False
    #: A get's payload has left ahead of its verdict, by the eager socket.
    _sent_ahead = False

    def __init__(
        self,
        link: Link,
        staging: Staging,
        transfer: Transfer,
        putting: bool,
        payload: Payload,
        is_compact: bool,
    ) -> None:
        """It holds the `payload` that came with the offer until the verdict at most."""
        Target.__init__(self, link, staging, transfer)
        self._putting, self._is_compact = putting, is_compact
        self._payload, self._payload_bytes = payload.keep(), len(payload.data)
        link.eager_bytes += self._payload_bytes

    def start(self, transfer: Transfer, plan: TransferSide) -> bool:
        putting, largest = self._putting, EAGER_BYTES if self._link.eager_socket else 0
        matches = self._payload_bytes == (plan.nbytes if putting else 0)
        if not (matches and 0 < plan.nbytes <= max(largest, SMALL_COPY_BYTES)):
            raise InvalidRequest("an eager offer does not match its payload")
        device = plan.unaddressable
        transfer.route = device.staged_route(EAGER.transport) if device else EAGER
        if putting:
            self._staging.eager.write(transfer, plan, self._payload, transfer.end)
        else:
            self._staging.eager.read(transfer, plan, self._copied)
        return True

    def follow_inline(self) -> None:
        """In place of `start`, if an inline copy of the payload is late."""
        self._transfer.route = EAGER
        self._staging.inline.when_done(self._copied)

    def _copied(self, reply: Sequence[Bytes], error: Error | None) -> None:
        """The `reply` is a get's payload."""
        transfer = self._transfer
        if transfer.notification is None or (error := error or transfer.failure):
            self._reply = reply
            transfer.end(error)
        else:
            self._link.send(pb.PeerMessage(id=transfer.number, cue=pb.CUE_ACCEPT), reply)
            self._awaits_commit, self._sent_ahead = True, transfer.nbytes > SMALL_COPY_BYTES
            # Deferred, since whoever stops it may be going through the set that its end changes.
            transfer.on_stop = lambda _: self._link.poller.defer(self._settle)

    def hear(self, kind: str, message: pb.PeerMessage, payload: Payload) -> None:
        if message.cue == pb.CUE_COMMIT:
            self._settle()
        else:
            super().hear(kind, message, payload)

    def _settle(self) -> None:
        if self._awaits_commit:
            self._awaits_commit, self._transfer.on_stop = False, None
            self._transfer.end(self._transfer.failure)

    def give_verdict(self, outcome: Outcome) -> None:
        self._send_verdict(outcome)
        self._reply = ()
        self._payload.release()
        self._link.eager_bytes -= self._payload_bytes

    def _send_verdict(self, outcome: Outcome) -> None:
        link, transfer = self._link, self._transfer
        plain = outcome.route is EAGER and not outcome.error
        if plain and self._is_compact:
            size = transfer.nbytes if self._reply else 0
            link.send_on_eager_socket(HEAD.pack(SUCCEEDED, transfer.number), self._reply, size)
        else:
            message = self._new_verdict()
            if not plain:
                write_verdict(message.verdict, outcome)
            if outcome.error and self._sent_ahead:
                # Behind the payload, which the initiator counts as on its way until the verdict.
                link.send_on_eager_socket(message.SerializeToString(), (), 0)
            else:
                link.send(message, () if outcome.error else self._reply, eager=True)


keep_old_names(__name__)
