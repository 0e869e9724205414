"""A link's rails: open queue pairs on them, spread windows over them, and learn which work."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import lru_cache

from gpuferry._shared.old_names import keep_old_names
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.config.settings import Settings
from gpuferryd.core.planning.plan import TransferSide
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.poller import Poller
from gpuferryd.transports.channel import MOST_STANDING, Endpoint
from gpuferryd.transports.rdma import topology
from gpuferryd.transports.rdma.channel import FIRST_NUMBER, QueuePairChannel
from gpuferryd.transports.rdma.one_window import RdmaOneWindow
from gpuferryd.transports.rdma.registrations import NicMemory
from gpuferryd.transports.rdma.segments import SegmentedChannels
from gpuferryd.transports.rdma.transfer_channels import RdmaChannels
from gpuferryd.transports.rdma.turns import Turns

log = logging.getLogger(__name__)

# A peer that has not confirmed a fence may still write to that number, so it is not reused at once.
_LINGER_SECONDS = 120
# After so many failures in a row, a rail is left alone for rdma_retry_seconds.
_GIVEN_UP = 2
_EMPTY_WRITE: list[list[int]] = [[]] * 5


class Rail:
    """A port of ours and one of the peer's, as the end that receives sees them.

    It owns its idle queue pairs, and closes them when it fails.
    """

    def __init__(self, name: str, memory: NicMemory, far: int, width: int) -> None:
        self.name, self.memory, self.far, self._width = name, memory, far, width
        self.turns = Turns(width, memory.nic.settings.rdma_window_bytes)
        self.idle: list[QueuePairChannel] = []
        #: Those that have left it for a standing grant, and need no turn.
        self.standing: set[QueuePairChannel] = set()
        #: Windows that have a turn or wait for one.
        self.load = 0
        self.up = self.testing = False
        #: Failures since its last good window, and the latest.
        self.failures, self.failure = 0, ""
        #: Goes up with each failure.
        self.epoch = 0
        self.retry_at = 0.0

    def release(self, end: QueuePairChannel | None, room: int) -> None:
        if end:
            self.keep(end)
        self.load -= 1
        self.turns.give_window(room)

    def keep(self, end: QueuePairChannel) -> None:
        if len(self.idle) >= self._width:
            end.close()
        elif not end.closed:
            end.epoch = self.epoch
            self.idle.append(end)


class Rails(Endpoint):
    """Owns all queue pairs with one peer until `close`. Each is opened by the end that receives."""

    def __init__(
        self,
        peer: str,
        memories: Sequence[NicMemory],
        ports: tuple[Sequence[pb.Port], Sequence[pb.Port]],
        dialled: bool,
        settings: Settings,
        poller: Poller,
        send: Callable[[pb.PeerMessage], None],
    ) -> None:
        """`ports` are ours and the peer's, and some pair of them must be of one kind.

        The fabric replaces an item of `memories` when its NIC has been reset.
        """
        self._peer, self.memories, self._ports = peer, memories, (list(ports[0]), list(ports[1]))
        self._settings, self._poller, self._send = settings, poller, send
        self.window = settings.rdma_window_bytes
        self._pairs = topology.possible(*ports)
        self._matches = topology.matched(self._pairs)
        self.rails: dict[topology.Ends, Rail] = {}
        self._tiers = lru_cache(maxsize=64)(self._rank)
        # Both ends number queue pairs, so one takes the odd numbers and the other the even ones.
        self._numbers, self._parity = itertools.count(FIRST_NUMBER + dialled, 2), dialled
        self._ends: dict[int, QueuePairChannel] = {}
        self._lingering: dict[int, QueuePairChannel] = {}
        self._tested: asyncio.Future[None] = poller.loop.create_future()
        self.closed = False
        self.one_window: RdmaOneWindow = RdmaOneWindow(self, settings)

    def for_transfer(self, transfer: Transfer, side: TransferSide, receiving: bool) -> RdmaChannels:
        return SegmentedChannels(self, transfer, side, receiving)

    def distances(self, side: TransferSide) -> bytes:
        """For each of our ports, how far it is from the nearest of a side's GPUs."""
        gpus = side.gpus
        return bytes(memory.distance(gpus) for memory in self.memories)

    def port_is_up(self, position: int, gid: bytes) -> None:
        """One of ours. Tell the peer, and have the next transfer test its rails."""
        self._send(pb.PeerMessage(pairing=pb.Pairing(stage=pb.STAGE_UP, port=position, gid=gid)))
        self._learn_address(0, position, gid)
        self.one_window.forget_distances()

    def _learn_address(self, side: int, position: int, gid: bytes) -> None:
        """Match the ports anew if one has its first real address. Side 0 is ours."""
        ports = self._ports[side]
        if position >= len(ports) or len(gid) != 16:
            return
        if topology.is_provisional(old := ports[position]) and old.gid != gid:
            ports[position] = pb.Port(name=old.name, ethernet=old.ethernet, gid=gid)
            self._pairs, former = topology.possible(*self._ports), self._matches
            self._matches = topology.matched(self._pairs)
            self._tiers.cache_clear()
            for ends in set(former).intersection(self.rails).difference(self._matches):
                self.rails[ends].failure = ""  # It was a makeshift, and is not missed.
        for ends, rail in self.rails.items():
            if ends[side] == position:
                rail.retry_at = min(rail.retry_at, self._poller.loop.time())

    def fail_all_of(self, memory: NicMemory, failure: str) -> None:
        """Close the queue pairs of a NIC, so that their windows need not wait for a timeout."""
        for end in [end for end in self._ends.values() if end.memory is memory]:
            end.close(failure)

    def follow_memories(self) -> None:
        """The NIC of one has been lost, or the fabric has replaced one."""
        for ends, rail in list(self.rails.items()):
            # Its new NIC gets a new rail. Whoever still holds this one may hold old keys too.
            if rail.memory is not self.memories[ends[0]]:
                del self.rails[ends]
        self._tiers.cache_clear()
        self.one_window.forget_distances()

    def peer_port(self, rail: Rail) -> str:
        return self._ports[1][rail.far].name[:64]

    def _rank(self, ours: bytes, theirs: bytes) -> list[list[Rail]]:
        """The rails for memory at these distances, in tiers of equal cost, the nearest first."""
        tiers = topology.tiers(self._matches, self._pairs, ours, theirs)
        for near, far in {ends for tier in tiers for ends in tier} - self.rails.keys():
            name = f"{self._ports[0][near].name} to {self._ports[1][far].name[:64]!r}"
            width = self._settings.rdma_queue_pairs
            self.rails[near, far] = Rail(name, self.memories[near], far, width)
        return [[self.rails[ends] for ends in tier] for tier in tiers]

    def width(self, ours: bytes, theirs: bytes) -> int:
        """How many windows can probably be on their way at once."""
        alive = (sum(r.up or r.failures < _GIVEN_UP for r in t) for t in self._tiers(ours, theirs))
        return next(filter(None, alive), 0) * self._settings.rdma_queue_pairs

    def nearest(self, ours: bytes, theirs: bytes) -> list[Rail]:
        """Those of the nearest tier that are known to work."""
        tier = tiers[0] if (tiers := self._tiers(ours, theirs)) else []
        for rail in tier:
            if not rail.up:
                self._test_those_due([tier], self._poller.loop.time())
                return [rail for rail in tier if rail.up]
        return tier

    async def take_for_good(self, rail: Rail, transfer: Transfer) -> QueuePairChannel | None:
        """A channel for a standing grant. It gives its turn back at once."""
        if end := await self._take_on(rail, transfer, 1, lambda _: asyncio.sleep(0)):
            rail.release(None, end.room)
            rail.standing.add(end)
        return end

    def why_none(self, more: Iterable[str]) -> str:
        failures = [*more, *(memory.nic.lost for memory in self.memories if memory.nic.lost)]
        failures += (f"{r.name}: {r.failure}" for r in self.rails.values() if r.failure)
        if not self._pairs:
            failures = ["at one end, no port has ever been up"]
        return f"no RDMA rail works ({', '.join(failures[:4]) or 'none reaches both sides'})"

    async def take(
        self,
        transfer: Transfer,
        size: int,
        distances: tuple[bytes, bytes],
        prepare: Callable[[NicMemory], Awaitable[object]],
        patient: bool,
    ) -> QueuePairChannel | None:
        """A channel on the nearest rail that works.

        A rail that has been given up is tested again in the background. Only a `patient` caller,
        which has no other fabric to turn to, waits for that.

        `prepare` is awaited for its NIC before anything that others need is held.
        """
        tiers = self._tiers(*distances)
        self._test_those_due(tiers, self._poller.loop.time())
        while True:
            transfer.raise_if_stopped()
            self._test_those_due(tiers, 0.0)
            for tier in tiers:
                if up := [rail for rail in tier if rail.up]:
                    rail = min(up, key=lambda rail: rail.load)
                    if end := await self._take_on(rail, transfer, size, prepare):
                        return end
                    break
                if any(rail.testing and rail.failures < _GIVEN_UP for rail in tier):
                    await transfer.follow(self._tested)
                    break
            else:
                if not (patient and any(rail.testing for tier in tiers for rail in tier)):
                    return None
                await transfer.follow(self._tested)

    async def test(self) -> list[Rail]:
        """The matched rails, once each has been tried."""
        tiers = self._tiers(bytes(len(self.memories)), b"") or [[]]
        self._test_those_due(tiers, float("inf"))
        while any(rail.testing for rail in tiers[0]):
            await asyncio.shield(self._tested)
        return tiers[0]

    def _test_those_due(self, tiers: list[list[Rail]], now: float) -> None:
        for rail in itertools.chain(*tiers):
            if not (rail.up or rail.testing) and rail.retry_at <= now:
                rail.testing = True
                self._poller.spawn(self._test(rail))

    async def _take_on(
        self,
        rail: Rail,
        transfer: Transfer,
        size: int,
        prepare: Callable[[NicMemory], Awaitable[object]],
    ) -> QueuePairChannel | None:
        rail.load += 1
        try:
            await prepare(rail.memory)
            room = await rail.turns.take_window(transfer, size)
        except BaseException:
            rail.load -= 1
            raise
        end = None
        try:
            while rail.up and not rail.idle:
                transfer.raise_if_stopped()
                await transfer.follow(self._poller.spawn(self._open(rail)))
            end = rail.idle.pop() if rail.up else None
        finally:
            if end is None:
                rail.release(None, room)
            else:
                end.room = room
        return end

    async def _test(self, rail: Rail) -> None:
        try:
            if await self._open(rail):
                if rail.retry_at:
                    log.info("rail %s of peer %s works again", rail.name, self._peer)
                rail.up = True
        finally:
            rail.testing = False
            self._tested.set_result(None)
            self._tested = self._poller.loop.create_future()

    async def _open(self, rail: Rail) -> bool:
        """Add a queue pair to the idle ones, once a write has come through it."""
        epoch, end, timeout = rail.epoch, None, self._settings.peer_timeout
        try:
            if self.closed:
                raise OSError(0, "the link has ended")
            end = QueuePairChannel(next(self._numbers), rail.memory, rail, self._send, self._closed)
            self._ends[end.number] = end
            written = end.pair.expect()
            end.say(pb.STAGE_ASK, rail.far)
            timer = self._poller.loop.call_later(timeout, end.close, "nothing came through")
            await written
            timer.cancel()
        except OSError as error:
            if end:
                end.close(str(error.strerror))
            else:
                self._note_failure(rail, epoch, str(error.strerror))
        if end is None or end.closed:
            self._note_failure(rail, epoch, "the peer closed its queue pair")
            return False
        rail.keep(end)
        return True

    def _note_failure(self, rail: Rail, epoch: int, failure: str) -> None:
        """A rail that was up is tested at once. If it fails again, it is left alone for a while."""
        if epoch != rail.epoch:
            return
        rail.epoch += 1
        rail.failures = rail.failures + 1 if rail.up else _GIVEN_UP
        given_up, news = rail.failures >= _GIVEN_UP, rail.up or not rail.failure
        if news and not self.closed:
            log.warning("rail %s of peer %s has failed: %s", rail.name, self._peer, failure)
        rail.up, rail.failure = False, failure
        rail.retry_at = (
            self._poller.loop.time() + self._settings.rdma_retry_seconds if given_up else 0
        )
        while rail.idle:
            rail.idle.pop().close()

    def _closed(self, end: QueuePairChannel, failure: str) -> None:
        number = end.number
        del self._ends[number]
        end.memory.nic.status.failures += bool(failure)
        self._send(pb.PeerMessage(broken=number, failure=failure))
        if not end.rail:
            return end.pair.destroy()
        self._lingering[number] = end
        self._poller.loop.call_later(_LINGER_SECONDS, self._destroy_lingering, number)
        if end in end.rail.idle:
            end.rail.idle.remove(end)
        if failure:
            self._note_failure(end.rail, end.epoch, failure)
        return None

    def _destroy_lingering(self, number: int) -> None:
        if end := self._lingering.pop(number, None):
            end.pair.destroy()

    def _drop(self, number: int, failure: str) -> None:
        """The peer has closed its end."""
        if end := self._ends.get(number):
            end.close((failure and end.rail and f"at the peer, {failure[:300]!r}") or "")
        self._destroy_lingering(number)

    def outward(self, number: int) -> QueuePairChannel | None:
        end = self._ends.get(number)
        return end if end and not end.rail else None

    def hear(self, kind: str, message: pb.PeerMessage) -> None:
        if kind == "broken":
            self._drop(message.broken, message.failure)
        elif kind == "pairing":
            self._pair(message.pairing)

    def _pair(self, pairing: pb.Pairing) -> None:
        """The receiver asks, the sender answers, and then tests the pair with an empty write."""
        number, end = pairing.berth, self._ends.get(pairing.berth)
        try:
            if pairing.stage == pb.STAGE_UP:
                self._learn_address(1, pairing.port, pairing.gid)
            elif pairing.stage == pb.STAGE_ASK and not end:
                self._poller.spawn(self._connect(self._answer(pairing), pairing, pb.STAGE_ANSWER))
            elif pairing.stage == pb.STAGE_ANSWER and end and end.rail:
                self._poller.spawn(self._connect(end, pairing, pb.STAGE_TEST))
            elif pairing.stage == pb.STAGE_TEST and end and not (end.rail or end.pair.pending):
                end.pair.write(_EMPTY_WRITE, 0)
        except OSError as error:
            if end:
                end.close(str(error.strerror))
            else:
                self._send(pb.PeerMessage(broken=number, failure=str(error.strerror)))

    @staticmethod
    async def _connect(end: QueuePairChannel, peer: pb.Pairing, then: "pb.Stage.ValueType") -> None:
        try:
            await end.pair.find(peer)
            if not end.closed:
                end.pair.connect(peer)
                end.say(then)
        except OSError as error:
            end.close(str(error.strerror))

    def _answer(self, asked: pb.Pairing) -> QueuePairChannel:
        number = asked.berth
        if number < FIRST_NUMBER or number % 2 == self._parity or asked.port >= len(self.memories):
            raise OSError(0, "it asked for a queue pair that cannot be")
        if len(self._ends) >= 64 * len(self._ports[0]) * len(self._ports[1]) + MOST_STANDING:
            raise OSError(0, "it asked for too many queue pairs")
        memory = self.memories[asked.port]
        self._ends[number] = QueuePairChannel(number, memory, None, self._send, self._closed)
        return self._ends[number]

    def close(self) -> None:
        self.closed = True
        while self._ends:
            next(iter(self._ends.values())).close()


keep_old_names(__name__)
