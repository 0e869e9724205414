"""Carry a whole transfer in one window on one queue pair, with no task."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from operator import attrgetter
from time import perf_counter
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from gpuferry.errors import Error
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.config.settings import Settings
from gpuferryd.core.memory.device import INLINE_BYTES, INLINE_PIECES, Device, Mapping
from gpuferryd.core.planning.plan import Layout, Piece, ScatterList, TransferSide
from gpuferryd.core.transfers.pools import Loan, StallTracker
from gpuferryd.core.transfers.transfer import Route, Transfer
from gpuferryd.transports.channel import (
    Addressing,
    Moved,
    OneWindowChannels,
    StandingChannel,
    Window,
)
from gpuferryd.transports.rdma import work
from gpuferryd.transports.rdma.channel import SERIAL_BITS, QueuePairChannel
from gpuferryd.transports.rdma.queue_pair import BATCHES
from gpuferryd.transports.rdma.registrations import NicMemory
from gpuferryd.transports.rdma.turns import SHORT_PER_LONG

if TYPE_CHECKING:
    from gpuferryd.transports.rdma.rails import Rail, Rails

# A sender looks for its completion when the peer says that the bytes have arrived, which saves an
# interrupt. If that takes this long, the write may have failed, and its completion is awaited.
_QUIET_SECONDS = 0.02
_LINGER_SECONDS = 0.02
_MOST_PIECES, _ONE_PIECE, _LOAD = 2048, Layout.of(0, 1), attrgetter("load")


def _at_once(finding: Coroutine[Any, Any, Addressing]) -> Addressing | None:
    """The result, unless it would have to wait. A registration that it has begun goes on."""
    try:
        finding.send(None)
    except StopIteration as ended:
        return ended.value  # type: ignore[no-any-return]
    except Error:
        return None
    finding.close()
    return None


def _whole(side: TransferSide) -> ScatterList:
    return side if isinstance(side, Piece) else side.layout.scatter_list(0, side.nbytes)


class _Reach:
    """How one NIC gets at some mappings.

    Windows that run together share it. It keeps the registrations from being evicted until the last
    of them has closed.
    """

    lingers = False

    def __init__(self, found: Addressing, held: ExitStack) -> None:
        (self.route, self.keys), self.held, self.users = found, held, 0

    def stop_lingering(self) -> None:
        self.lingers = False
        self.release()

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self.held.close()


class RdmaOneWindow(OneWindowChannels):
    """One for each link. Its windows own all that it holds."""

    name = "rdma"

    def __init__(self, rails: "Rails", settings: Settings) -> None:
        self._rails, self._min_piece = rails, settings.rdma_min_piece
        self.largest = settings.rdma_window_bytes // SHORT_PER_LONG
        self._distances: dict[Device, bytes] = {}
        #: Those that have been found registered with all their nearest NICs, for sending and for
        #: receiving. So no channel is likely to wait for a registration.
        self.ready: tuple[WeakSet[Mapping], WeakSet[Mapping]] = WeakSet(), WeakSet()
        self._quiet: set[QueuePairChannel] = set()
        self._reaches: dict[tuple[object, ...], _Reach] = {}

    def distances(self, side: TransferSide) -> bytes:
        """As the rails give them, but remembered for each device."""
        if not (device := side.device) or not device.addressable:
            return self._rails.distances(side)
        if device not in self._distances:
            self._distances[device] = self._rails.distances(side)
        return self._distances[device]

    def forget_distances(self) -> None:
        self._distances.clear()

    def connects(self, ours: bytes, theirs: bytes) -> bool:
        return bool(self._rails.nearest(ours, theirs))

    def introduce(self, transfer: Transfer, side: TransferSide, receiving: bool) -> bytes | None:
        device, pieces = side.device, side.pieces
        if not (device and device.addressable and 0 < side.nbytes <= self.largest):
            return None
        if pieces > 1:
            fine = side.finer_than(self._min_piece) and not (_is_small(side) or transfer.direct)
            if fine or pieces > _MOST_PIECES:
                return None
        ours = self._distances.get(device) or self.distances(side)
        ready = self.ready[receiving]
        for mapping in side.mappings:
            if mapping not in ready:
                nics = zip(self._rails.memories, ours, strict=True)
                nearest = [nic for nic, distance in nics if distance == min(ours)]
                reaches = [self._reach(transfer, nic, side, receiving) for nic in nearest]
                for reach in filter(None, reaches):
                    reach.release()
                if not all(reaches):
                    return None
                ready.update(side.mappings)
        return ours

    def _reach(
        self, transfer: Transfer, nic: NicMemory, side: TransferSide, receiving: bool
    ) -> _Reach | None:
        key = nic, receiving, transfer.direct, *side.mappings
        if not (reach := self._reaches.get(key)):
            held = ExitStack()
            found = _at_once(nic.addressing(transfer, _as_one_piece(side), receiving, held))
            if not found or found.route.staged:
                held.close()
                return None
            reach = self._reaches[key] = _Reach(found, held)
            held.callback(self._reaches.pop, key)
        elif not reach.lingers:  # Windows follow each other closely, so more are likely.
            reach.users, reach.lingers = reach.users + 1, True
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, reach.stop_lingering)
        reach.users += 1
        return reach

    def send(
        self, transfer: Transfer, side: TransferSide, ours: bytes, grant: pb.Grant, moved: Moved
    ) -> Window | None:
        channel = self._rails.outward(grant.berth)
        if channel and channel.pair.pending:
            channel.pair.take_completions()
        if not channel or channel.closed or channel.pair.pending:
            return None
        if grant.begin or grant.end < side.nbytes:
            return None
        if ours[self._rails.memories.index(channel.memory)] > min(ours):
            return None
        if not (reach := self._reach(transfer, channel.memory, side, receiving=False)):
            return None
        pair, serial = channel.pair, grant.serial & SERIAL_BITS
        try:
            columns = work.requests_for(reach.keys, _whole(side), grant, 0)
            if (count := len(columns[0])) <= BATCHES * pair.batch:
                while count > pair.batch:
                    pair.write(work.some_rows(columns, 0, pair.batch), None)
                    count -= pair.batch
                    columns = work.some_rows(columns, pair.batch, count)
                written = pair.write(columns, serial)
                self._keep_quiet(channel)
                return _Outward(channel, reach, side.nbytes, written, moved)
        except OSError as error:
            channel.close(str(error.strerror))
        except Error:
            pass  # The grant makes no sense, which the general way will say.
        reach.release()
        return None

    def _keep_quiet(self, channel: QueuePairChannel) -> None:
        if not self._quiet:
            asyncio.get_running_loop().call_later(_QUIET_SECONDS, self._end_quiet)
        self._quiet.add(channel)
        channel.pair.quiet = True

    def _end_quiet(self) -> None:
        while self._quiet:
            if (pair := self._quiet.pop().pair).pending:
                pair.resume_wake_ups()

    def receive(
        self,
        transfer: Transfer,
        side: TransferSide,
        distances: tuple[bytes, bytes],
        stalls: StallTracker,
        grant: pb.Grant,
        granted: Callable[[], None],
        moved: Moved,
    ) -> Window | None:
        if stalls.suspected or not (rails := self._rails.nearest(*distances)):
            return None
        rail = min(rails, key=_LOAD)
        if not (rail.idle or rail.load >= rail.turns.size):
            return None  # A queue pair has to be opened.
        if not (reach := self._reach(transfer, rail.memory, side, receiving=True)):
            return None
        work.write_grant(grant, reach.keys, (_whole(side),))
        return _Inward(rail, reach, transfer, stalls, grant, granted, moved)

    async def stand(self, holder: Transfer, ours: bytes, theirs: bytes) -> StandingChannel | None:
        rails = self._rails.nearest(ours or bytes(len(self._rails.memories)), theirs)
        if not rails:
            return None
        rail = min(rails, key=lambda rail: len(rail.standing))
        channel = await self._rails.take_for_good(rail, holder)
        return _Standing(channel, rail) if channel else None

    def sending_channel(self, number: int) -> QueuePairChannel | None:
        return self._rails.outward(number)


def _is_small(side: TransferSide) -> bool:
    """Its pieces are posted sooner than a GPU or a thread would gather them."""
    return side.nbytes <= INLINE_BYTES and side.pieces <= INLINE_PIECES


def _as_one_piece(side: TransferSide) -> TransferSide:
    """The same memory, for a question about registrations and not about the size of pieces."""
    return side if side.pieces == 1 else TransferSide(_ONE_PIECE, side.devices, side.mappings)


class _Outward(Window):
    def __init__(
        self,
        channel: QueuePairChannel,
        reach: _Reach,
        nbytes: int,
        written: "asyncio.Future[int | None]",
        moved: Moved,
    ) -> None:
        self._channel, self._reach, self._nbytes, self.route = channel, reach, nbytes, reach.route
        self._written, self._moved = written, moved
        written.add_done_callback(self._completed)

    def _completed(self, written: "asyncio.Future[int | None]") -> None:
        moved, self._moved = self._moved, _nobody
        if has_moved := written.result() is not None:
            self._channel.memory.nic.status.sent_bytes += self._nbytes
        moved(has_moved)

    def has_left(self) -> bool:
        written, pair = self._written, self._channel.pair
        # Without its callback, the loop has nothing to do when it completes.
        if written.remove_done_callback(self._completed):
            pair.take_completions()
            if not written.done():
                written.add_done_callback(self._completed)
                pair.resume_wake_ups()
            elif written.result() is not None:
                self._channel.memory.nic.status.sent_bytes += self._nbytes
        return written.done()

    def close(self, declined: bool = False) -> None:
        self._moved = _nobody
        if not self._written.done():
            self._channel.close()
        self._reach.release()


class _Inward(Window):
    """It has a place in a rail's queue, then a turn and a channel, and at last neither."""

    _turn: "asyncio.Future[bool] | None" = None
    _channel: QueuePairChannel | None = None

    def __init__(
        self,
        rail: "Rail",
        reach: _Reach,
        transfer: Transfer,
        stalls: StallTracker,
        grant: pb.Grant,
        granted: Callable[[], None],
        moved: Moved,
    ) -> None:
        self._rail, self._reach, self.route = rail, reach, reach.route
        self._transfer, self._stalls, self._grant = transfer, stalls, grant
        self._granted, self._moved = granted, moved
        rail.load += 1
        rail.turns.note(transfer.flow())
        if rail.turns.try_take(transfer):
            self._begin()
        else:
            transfer.waits_for = stalls
            self._turn = rail.turns.join_queue(transfer, grant.end)
            self._turn.add_done_callback(self._served)

    def _leave_queue(self, served: bool) -> None:
        self._rail.turns.leave_queue(self._transfer, self._grant.end, served)
        self._turn = self._transfer.waits_for = None

    def _served(self, _: object) -> None:
        if self._turn:
            self._leave_queue(served=True)
            self._begin()

    def _begin(self) -> None:
        rail = self._rail
        channel = rail.idle.pop() if rail.up and rail.idle else None
        try:
            self._marked = channel.pair.expect() if channel else None
        except OSError as error:
            assert channel is not None
            channel.close(str(error.strerror))
        if not channel or channel.closed or not self._marked:
            rail.release(None, 0)
            asyncio.get_running_loop().call_soon(self._report, False)
            return
        self._channel, self._grant.berth = channel, channel.number
        self._loan = Loan(self._stalls, perf_counter(), channel.silence, self._recall)
        rail.turns.at_risk.add(self._loan)
        self._marked.add_done_callback(self._completed)
        self._transfer.note_turn()
        self._granted()

    def _recall(self) -> None:
        if self._channel:
            self._stalls.suspect()
            self._channel.close()

    def _completed(self, marked: "asyncio.Future[int | None]") -> None:
        if channel := self._channel:
            has_moved = channel.has_received(marked.result(), self._grant.serial, self._grant.end)
            self._give_back(channel)
            self._report(has_moved)

    def _give_back(self, channel: QueuePairChannel) -> None:
        self._rail.turns.at_risk.discard(self._loan)
        self._channel = None
        del self._loan  # It refers back to us.
        self._rail.release(channel, 0)

    def _report(self, has_moved: bool) -> None:
        moved, self._moved = self._moved, _nobody
        moved(has_moved)

    def close(self, declined: bool = False) -> None:
        self._moved = self._granted = _nobody
        if turn := self._turn:
            self._leave_queue(served=turn.done())
            if turn.cancel():
                self._rail.load -= 1
            else:
                self._rail.release(None, 0)
        elif channel := self._channel:
            if not (
                declined and self._marked and self._marked.remove_done_callback(self._completed)
            ):
                channel.close()
            self._give_back(channel)
        self._reach.release()


class _Standing(StandingChannel):
    def __init__(self, channel: QueuePairChannel, rail: "Rail") -> None:
        self._channel, self._rail, self._held = channel, rail, ExitStack()
        self.numa_node, self.on_closed = channel.numa_node, _nobody
        channel.on_closed = self._closed
        self._is_granted = self._is_given_back = False

    def _closed(self) -> None:
        self._held.close()
        asyncio.get_running_loop().call_soon(self.on_closed)
        self.on_closed = _nobody

    async def _addressing(
        self, holder: Transfer, side: TransferSide, held: ExitStack
    ) -> Addressing:
        asked = _as_one_piece(side) if _is_small(side) else side
        return await self._channel.memory.addressing(holder, asked, True, held)

    async def route_to(self, holder: Transfer, side: TransferSide) -> Route:
        with ExitStack() as held:
            return (await self._addressing(holder, side, held)).route

    async def grant(self, holder: Transfer, side: TransferSide, grant: pb.Grant) -> bool:
        channel = self._channel
        with ExitStack() as held:
            found = await self._addressing(holder, side, held)
            if found.route.staged or channel.closed or self._is_given_back:
                return False
            self._held, self._is_granted = held.pop_all(), True
        grant.end = min(grant.end, side.window_end(0, work.GRANT_PIECES))
        grant.berth = channel.number
        work.write_grant(grant, found.keys, [it for _, it in side.scatter_lists(0, grant.end)])
        self.renew()
        return not channel.closed

    def renew(self) -> None:
        try:
            if not self._channel.closed:
                self._marked = self._channel.pair.expect()
        except OSError as error:
            self._channel.close(str(error.strerror))

    def follow(self, transfer: Transfer, nbytes: int, moved: Moved) -> None:
        def completed(marked: "asyncio.Future[int | None]") -> None:
            moved(self._channel.has_received(marked.result(), transfer.number, nbytes))

        self._rail.turns.note(transfer.flow())
        self._marked.add_done_callback(completed)

    def is_contended(self) -> bool:
        return self._rail.turns.is_shared

    def close(self) -> None:
        channel = self._channel
        if self._is_granted:
            channel.close()
        elif not self._is_given_back:
            # Nobody writes to it, so it needs no fence. A peer that is declined keeps asking, and
            # the rail would have to open a new queue pair each time.
            self._is_given_back, channel.on_closed = True, None
            self._rail.standing.discard(channel)
            self._rail.keep(channel)
            self._closed()


def _nobody(*_: object) -> None:
    """Stands for a callback that has been made, or is no longer wanted."""
