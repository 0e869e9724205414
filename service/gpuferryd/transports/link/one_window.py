"""Both ends of a transfer that is one window, between memory that the fabric reaches directly.

A node that fills eight NICs with 32 MiB at a time has 84 us for each transfer, which is less than
tasks and a pipeline take. So this is a fast path, on callbacks. It speaks the pipeline's messages,
and at anything unusual either end fences its window and goes on in a pipeline.
"""

from gpuferry import errors
from gpuferry.errors import Error
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.memory.device import INLINE_BYTES
from gpuferryd.core.memory.tokens import region_key
from gpuferryd.core.planning.plan import RemotePlan, TransferSide
from gpuferryd.core.transfers.transfer import Outcome, Transfer
from gpuferryd.runtime.failures import as_error
from gpuferryd.transports.channel import OneWindowChannels, Window
from gpuferryd.transports.link.given_grants import GivenGrants
from gpuferryd.transports.link.held_grants import HeldGrants
from gpuferryd.transports.link.initiator import WindowedInitiator
from gpuferryd.transports.link.link import Link
from gpuferryd.transports.link.receipts import route_of
from gpuferryd.transports.link.target import WindowedTarget, write_verdict
from gpuferryd.transports.staging.eager import Payload
from gpuferryd.transports.staging.windows import Staging


def _make_visible(side: TransferSide) -> Error | None:
    device = side.device
    try:
        for gpu in side.gpus if device is None or device.name != "cpu" else ():
            gpu.flush_remote_writes()
    except Exception as error:
        return as_error(error)
    return None


class OneWindowInitiator:
    """From `start` on it owns its transfer, and either ends it or hands it to a pipeline."""

    _window: Window | None = None
    _standing: pb.Standing | None = None
    _verdict: pb.PeerMessage | None = None
    _offered = _moved = _ended = False

    def __init__(
        self,
        link: Link,
        staging: Staging,
        transfer: Transfer,
        plan: RemotePlan,
        ours: bytes,
        message: pb.PeerMessage,
    ) -> None:
        """`ours` is what the link's `one_window` says of our side, and the `message` an offer."""
        self._link, self._staging, self._transfer, self._plan = link, staging, transfer, plan
        self._ours, self._message, self._number = ours, message, next(link.numbers)
        message.id = self._number

    def start(self, channels: OneWindowChannels, held: HeldGrants, theirs: bytes) -> bool:
        """A get needs `theirs`, the other side's distances. False if nothing has begun."""
        link, transfer, plan, message = self._link, self._transfer, self._plan, self._message
        self._channels, self._held = channels, held
        if plan.putting:
            message.distances = self._ours
            # The receiver may have to fall back on another fabric. Windows that suit staging
            # suit any memory there, so only a transfer that must not be staged needs to ask.
            message.offer.staged = not transfer.direct
            for name, endpoint in link.endpoints.items() if transfer.direct else ():
                if name != channels.name:
                    endpoint.for_transfer(transfer, plan.ours, False).introduce(message)
            if (plan.number or transfer.nbytes <= INLINE_BYTES) and not self._write_ahead():
                return False
            self._offer()
        else:
            grant, stalls = message.offer.grant, link.stalls(region_key(plan.token))
            grant.end, grant.serial = transfer.nbytes, self._number
            self._window = channels.receive(
                transfer, plan.ours, (self._ours, theirs), stalls, grant, self._offer, self._arrived
            )
            if not self._window:
                return False
        link.exchanges[self._number], transfer.on_stop = self, self._stopped
        transfer.start_timer()
        return True

    def _offer(self) -> None:
        self._offered, self._transfer.offer = True, self._number
        self._link.send_with_others(self._message)

    def _write_ahead(self) -> bool:
        """Into a standing grant, if one suits. False if only a pipeline can use that."""
        offer, held = self._message.offer, self._held
        if not (standing := held.take(self._transfer, self._plan, self._ours, offer)):
            return True
        standing.grant.serial = self._number
        if not self._write(standing.grant):
            held.add(standing)
            return False
        self._standing, offer.standing = standing, standing.grant.berth
        return True

    def _write(self, grant: pb.Grant) -> bool:
        transfer = self._transfer
        self._window = self._channels.send(transfer, self._plan.ours, self._ours, grant, self._left)
        if self._window:
            transfer.note_turn()
        return self._window is not None

    def _left(self, has_moved: bool) -> None:
        self._moved = has_moved
        if self._verdict:  # The bytes have arrived, even if their acknowledgement has been lost.
            self._succeed(self._verdict)
        elif has_moved:
            self._transfer.moved = self._transfer.nbytes
        else:
            self._hand_over()

    def _arrived(self, has_moved: bool) -> None:
        transfer = self._transfer
        if has_moved and (error := _make_visible(self._plan.ours)):
            transfer.stop(error)
        if has_moved and not transfer.failure:
            self._moved, transfer.moved = True, transfer.nbytes
            commit = pb.PeerMessage()  # Keywords would take longer.
            commit.id, commit.cue = self._number, pb.CUE_COMMIT
            self._link.send_with_others(commit)
        else:
            self._hand_over()

    def hear(self, kind: str, message: pb.PeerMessage, payload: Payload) -> None:
        putting, window = self._plan.putting, self._window
        if kind == "grant" and putting and not (window or self._transfer.failure):
            if message.grant.end == self._transfer.nbytes and self._write(message.grant):
                return
        elif kind == "verdict" and window and not message.verdict.HasField("error"):
            if self._moved or (putting and window.has_left()):
                self._succeed(message)
                return
            if putting:  # The NIC may still be reading.
                self._verdict = message
                return
        accepted = message.cue in (pb.CUE_ACCEPT, pb.CUE_ACCEPT_STAGED)
        if not (accepted and self._moved) and (general := self._hand_over(declined=accepted)):
            general.hear(kind, message, payload)

    def _leave(self, declined: bool = False) -> None:
        self._ended, self._transfer.on_stop = True, None
        del self._link.exchanges[self._number]
        if self._window:
            self._window.close(declined)

    def _succeed(self, message: pb.PeerMessage) -> None:
        assert self._window is not None
        self._leave()
        if self._standing:
            self._held.add(self._standing)
        if message.verdict.kept:
            self._link.note_kept(self._plan.number)
        routes = (self._window.route,)
        self._transfer.route = route_of(routes, self._channels.name, message.verdict)
        self._transfer.end(None)

    def _stopped(self, _: Error) -> None:
        # Deferred, since whoever stops it may be going through the set that its end changes.
        self._link.poller.defer(self._hand_over)  # type: ignore[arg-type]

    def lose(self, error: Error) -> None:
        self._transfer.stop(error)
        self._hand_over()

    def _hand_over(self, declined: bool = False) -> WindowedInitiator | None:
        """Fence the window. Unless the transfer can end at once, a pipeline goes on with it."""
        link, transfer, plan, window = self._link, self._transfer, self._plan, self._window
        if self._ended:
            return None
        if self._verdict:
            self._succeed(self._verdict)
            return None
        self._leave(declined)
        if self._standing:
            self._held.close(self._standing)
        has_moved = window is not None if plan.putting else self._moved
        routes = (window.route,) if window and has_moved else ()
        if not (plan.putting or self._moved) and (error := _make_visible(plan.ours)):
            transfer.stop(error)
        if failure := (link.lost or not self._offered) and (transfer.failure or link.lost):
            transfer.route = route_of(routes, self._channels.name)
            transfer.end(errors.in_doubt(failure) if has_moved else errors.again(failure))
            return None
        if not self._offered:
            self._message.offer.ClearField("grant")
            self._offer()
        elif not (plan.putting or has_moved or declined or transfer.failure):
            link.cue(self._number, pb.CUE_GO)
        general = WindowedInitiator(link, self._staging, transfer, plan, self._number)
        general.take_over(routes)
        return general


class OneWindowTarget(WindowedTarget):
    """Takes the fast path if it can, and is otherwise an ordinary target."""

    _window: Window | None = None
    #: It is on the fast path, where no task ends its transfer.
    _fast = _committed = False
    #: For the verdict of a get: the next of this side may come with its grant.
    _ours = b""

    def __init__(
        self,
        link: Link,
        staging: Staging,
        given: GivenGrants,
        transfer: Transfer,
        message: pb.PeerMessage,
    ) -> None:
        WindowedTarget.__init__(self, link, staging, transfer, message)
        berth, self._given = message.offer.standing, given
        self._standing = given.claim(berth) if berth else None
        self.was_checked_in_advance = bool(self._standing and self._standing.is_destination)

    def start(self, transfer: Transfer, plan: TransferSide) -> bool:
        link, message, self._side = self._link, self._message, plan
        offer, channels = message.offer, link.one_window_for(transfer)
        if not channels or transfer.failure:
            self._give_up_standing()
            return False
        if offer.put and offer.wants_standing:
            plan.check_writable()
            self._given.consider(transfer, plan, message)
            offer.wants_standing = 0  # This is called again if it returns False.
        if self._standing and not (offer.put and self._standing.suits(transfer, plan)):
            self._give_up_standing()
        standing = self._standing
        if offer.held or (standing and not standing.takes_all_at_once(plan)):
            if not (standing and standing.is_destination):
                return False
            # The usual way to a pipeline has a budget, which must not refuse what has landed.
            link.poller.spawn(self._run_to_the_end())
            return True
        if transfer.nbytes > channels.largest:
            return False
        if offer.put:
            plan.check_writable()
            self._fast = self._follow_standing() or self._grant(channels)
        elif offer.HasField("grant") and (ours := channels.introduce(transfer, plan, False)):
            if offer.grant.end == transfer.nbytes:
                self._window = channels.send(transfer, plan, ours, offer.grant, self._left)
            if self._window:
                transfer.note_turn()
                self._fast, self._ours, self._route = True, ours, self._window.route
        if self._fast:
            transfer.on_stop = self._stopped
        return self._fast

    def _follow_standing(self) -> bool:
        if standing := self._standing:
            self._transfer.note_turn()
            self._route = standing.route
            standing.channel.follow(self._transfer, self._transfer.nbytes, self._arrived)
        return standing is not None

    def _grant(self, channels: OneWindowChannels) -> bool:
        link, transfer, message, side = self._link, self._transfer, self._message, self._side
        if message.served or message.staged:
            return False
        if not (ours := channels.introduce(transfer, side, True)):
            return False
        self._reply = reply = pb.PeerMessage()
        reply.id, grant, stalls = transfer.number, reply.grant, link.stalls(message.offer.client)
        grant.end, grant.serial = transfer.nbytes, next(link.numbers)
        self._window = window = channels.receive(
            transfer, side, (ours, message.distances), stalls, grant, self._send, self._arrived
        )
        if window:
            self._route = window.route
        return window is not None

    def _send(self) -> None:
        self._link.send_with_others(self._reply)

    def _arrived(self, has_moved: bool) -> None:
        transfer, standing = self._transfer, self._standing
        if not self._fast:
            return
        if not has_moved or transfer.failure:
            self._hand_over()
        elif standing and standing.buffer:
            self._fast, transfer.on_stop = False, None  # The copy ends it, stopped or not.
            payload = standing.payload(transfer.nbytes)
            self._staging.eager.write(transfer, self._side, payload, self._end)
        else:
            self._end(_make_visible(self._side))

    def _left(self, has_moved: bool) -> None:
        if self._committed:
            self._end(None)
        elif not has_moved:
            self._hand_over()

    def hear(self, kind: str, message: pb.PeerMessage, payload: Payload) -> None:
        cue = message.cue
        if self._fast and cue == pb.CUE_COMMIT and not self._message.offer.put:
            self._committed = True
            if self._window and self._window.has_left():
                self._end(None)
            return
        if cue == pb.CUE_OUT_OF_REACH:  # A pipeline that is yet to begin will read the offer.
            self._message.distances = message.distances
        if cue in (pb.CUE_GO, pb.CUE_OUT_OF_REACH):
            self._hand_over()
        super().hear(kind, message, payload)

    def _leave(self) -> None:
        self._fast, self._transfer.on_stop = False, None
        if window := self._window:
            self._window = None
            window.close()

    def _end(self, error: Error | None) -> None:
        self._leave()
        transfer = self._transfer
        transfer.route = route_of((self._route,), "")
        transfer.end(error or transfer.failure)

    def _stopped(self, _: Error) -> None:
        # Deferred, since whoever stops it may be going through the set that its end changes.
        self._link.poller.defer(self._hand_over)

    def _hand_over(self) -> None:
        """Fence the window. Unless the transfer has been stopped, a pipeline goes on with it."""
        if self._fast:
            self._leave()
            self._give_up_standing()
            transfer = self._transfer
            if self._message.offer.put and (error := _make_visible(self._side)):
                transfer.stop(error)
            if transfer.failure:
                transfer.end(transfer.failure)
            else:
                self._link.poller.spawn(self._run_to_the_end())

    async def _run_to_the_end(self) -> None:
        failure = None
        try:
            await self.run(self._transfer, self._side)
        except Exception as error:
            failure = as_error(error)
        self._transfer.end(failure)

    async def run(self, transfer: Transfer, plan: TransferSide) -> None:
        await super().run(transfer, plan)
        if (channels := self._link.one_window) and not self._message.offer.put:
            self._ours = channels.introduce(transfer, plan, False) or b""

    def _give_up_standing(self) -> None:
        if standing := self._standing:
            self._standing = None
            standing.give_up()

    def give_verdict(self, outcome: Outcome) -> None:
        if outcome.error:
            self._give_up_standing()
        elif self._standing:
            self._standing.stand_again()
        message = self._new_verdict()
        write_verdict(message.verdict, outcome)
        if self._ours:
            message.distances = self._ours
        self._link.send_with_others(message)
