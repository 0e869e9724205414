"""The two ends of a queue pair, as channels."""

import asyncio
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.planning.plan import ScatterList
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.transports.rdma import work
from gpuferryd.transports.rdma.queue_pair import BATCHES, QueuePair
from gpuferryd.transports.rdma.registrations import NicMemory
from gpuferryd.transports.staging import numa

if TYPE_CHECKING:
    from gpuferryd.transports.rdma.rails import Rail

#: Sockets are numbered below this.
FIRST_NUMBER, LAST_NUMBER = 1 << 32, (1 << 48) - 1
# As much of a grant's serial number as fits in immediate data.
SERIAL_BITS = (1 << 31) - 1


class QueuePairChannel:
    """Owns one queue pair, which `close` fences. Only the receiver's end has a rail."""

    def __init__(
        self,
        number: int,
        memory: NicMemory,
        rail: "Rail | None",
        send: Callable[[pb.PeerMessage], None],
        on_closed: Callable[["QueuePairChannel", str], None],
    ) -> None:
        """Raises OSError."""
        self.number, self.memory, self.rail = number, memory, rail
        self._send, self._on_closed = send, on_closed
        #: Its rail's when it was last known to work. All that fail together then count as one.
        self.epoch = rail.epoch if rail else 0
        self.closed = False
        #: The most that its turn allows its window to be.
        self.room = 0
        self.on_closed: Callable[[], None] | None = None
        self.numa_node = numa.node_of(memory.nic.device)
        self.pair = QueuePair(memory.nic, rail is not None, self.close)

    @property
    def pool(self) -> Pool[bool]:
        assert self.rail is not None
        return self.rail.turns

    def silence(self) -> float:
        return math.inf  # A NIC says nothing until a window's last write.

    def say(self, stage: "pb.Stage.ValueType", port: int = 0) -> None:
        pairing = self.pair.describe()
        pairing.stage, pairing.berth, pairing.port = stage, self.number, port
        self._send(pb.PeerMessage(pairing=pairing))

    async def receive(
        self,
        transfer: Transfer,
        message: pb.PeerMessage,
        keys: work.Keys,
        scatter_lists: Iterable[ScatterList],
    ) -> bool:
        grant = message.grant
        work.write_grant(grant, keys, list(scatter_lists))
        transfer.raise_if_stopped()
        if self.closed:
            return False
        mark = None
        with self._fenced_on_failure():
            marked = self.pair.expect()
            self._send(message)
            mark = await transfer.unless_stopped(marked)
        return self.has_received(mark, grant.serial, grant.end - grant.begin)

    def has_received(self, mark: int | None, serial: int, nbytes: int) -> bool:
        """Whether the immediate data `mark` has ended that window. If not, this closes."""
        if mark != serial & SERIAL_BITS:
            self.close("the peer ended a window that was not granted")
            return False
        self.memory.nic.status.received_bytes += nbytes
        if self.rail:
            self.rail.failures = 0
        return True

    async def send(
        self,
        transfer: Transfer,
        grant: pb.Grant,
        begin: int,
        keys: work.Keys,
        scatter_lists: Iterable[ScatterList],
    ) -> bool:
        pair, at = self.pair, begin
        written: asyncio.Future[int | None] | None = None
        with self._fenced_on_failure():
            pair.resume_wake_ups()
            if pair.pending:  # An earlier window's, whose transfer alone may cancel it.
                await transfer.follow(asyncio.gather(pair.pending[-1], return_exceptions=True))
            for scatter_list in scatter_lists:
                columns = work.requests_for(keys, scatter_list, grant, at - grant.begin)
                at, count = at + scatter_list.size, len(columns[0])
                for first in range(0, count, pair.batch):
                    while len(pair.pending) >= BATCHES:
                        await transfer.unless_stopped(pair.pending[0])
                    transfer.raise_if_stopped()
                    if self.closed:
                        return False
                    last = at == grant.end and first + pair.batch >= count
                    batch = work.some_rows(columns, first, pair.batch)
                    written = pair.write(batch, grant.serial & SERIAL_BITS if last else None)
            assert written is not None
            if await transfer.unless_stopped(written) is not None:
                self.memory.nic.status.sent_bytes += at - begin
                return True
        return False

    @contextmanager
    def _fenced_on_failure(self) -> Iterator[None]:
        """The NIC's own failure is not raised, since another channel can take the window."""
        try:
            yield
        except OSError as error:
            self.close(str(error.strerror))
        except BaseException:
            self.close()
            raise

    def release(self) -> None:
        assert self.rail is not None
        self.rail.release(self, self.room)

    def close(self, failure: str = "") -> None:
        if not self.closed:
            self.closed = True
            self.pair.fence()
            self._on_closed(self, failure)
            if on_closed := self.on_closed:
                self.on_closed = None
                on_closed()
            if rail := self.rail:
                rail.standing.discard(self)
                # Otherwise each would take a queue pair's timeout to find the rail dead.
                while rail.standing and not rail.up:
                    rail.standing.pop().close()
