"""Have a prepared transfer recorded, once its client starts it again and again and waits for it.

That is possible for a copy within one GPU, and for a small put to another node. This is where
prepared transfers meet the ring, and it goes with either.
"""

from gpuferry._shared.compact import PREPARED_FIELDS
from gpuferry._shared.ring import FINISHED, LAUNCHED
from gpuferryd.api.frame_kinds import Decoded, FrameKind
from gpuferryd.api.local.news import LocalNews
from gpuferryd.api.local.ring.early import EarlyLaunches, follow
from gpuferryd.api.local.ring.ring import Ring
from gpuferryd.api.local.ring.starters import RingStarters, Starter
from gpuferryd.core.clients.client import Client
from gpuferryd.core.memory.device import Replay
from gpuferryd.core.prepared.prepared import Prepared, PreparedTable
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.poller import Poller

# Recording takes as long as this many replays save.
_STARTS_BEFORE_RECORDING = 4
# For each client, so that one cannot take all the graphs that a GPU may have.
_MOST_REPLAYS = 64
# A flag's value is fixed when a copy is recorded, so it cannot be the transfer's id. It is this
# plus the prepared transfer's number, which keeps it apart from the ids.
_FIRST_VALUE = 1 << 62


class _Recorded(set[int]):
    """The numbers of one client's prepared transfers that are recorded, or being recorded."""


class Replays:
    """It owns nothing. Each replay goes when its prepared transfer does."""

    def __init__(self, poller: Poller, decode_prepared: FrameKind) -> None:
        self._poller, self._decode_prepared = poller, decode_prepared

    def decode_frame(self, client: Client, description: bytes, size: int) -> Decoded:
        """A prepared transfer's template, which now also has it recorded when that is worth it."""
        unpack, start = self._decode_prepared(client, description, size)
        number, table = PREPARED_FIELDS.unpack_from(description)[1], client.state(PreparedTable)
        prepared = table.planned.get(number) or table.unplanned.get(number)
        if not (prepared and prepared.is_plain):
            return unpack, start
        starts, needed = 0, _STARTS_BEFORE_RECORDING
        running, recorded = client.transfers, client.state(_Recorded)

        def counted(transfer: Transfer, _: object) -> bool:
            nonlocal starts, needed
            start(transfer, ())
            # A replay could have started it. The one before may have finished and not been retired.
            starts += len(running) <= 2 and transfer.flag != 0
            if starts >= needed and number not in recorded:
                needed = 2 * starts  # If that fails, it is tried ever more rarely.
                self._begin_recording(transfer.client, number)
            return True

        return unpack, counted

    def _begin_recording(self, client: Client, number: int) -> None:
        prepared = client.state(PreparedTable).planned.get(number)
        assert isinstance(client.outbox, LocalNews), "only the local socket has compact frames"
        if not isinstance(ring := client.outbox.connection.bypass, Ring):
            return
        recorded = client.state(_Recorded)
        if prepared and prepared.is_plain and len(recorded) < _MOST_REPLAYS:
            recorded.add(number)
            prepared.running += 1  # So that it stays meanwhile.
            self._poller.spawn(_record(client, number, prepared, ring))


async def _record(client: Client, number: int, prepared: Prepared, ring: Ring) -> None:
    recorded, value, replay = client.state(_Recorded), _FIRST_VALUE + number, None
    try:
        if replay := await prepared.transport.record(client, prepared.plan, ring.flag, value):
            prepared.held.callback(recorded.discard, number)
            prepared.held.callback(replay.close)
            prepared.held.callback(ring.remove_replay, number)
            if number in client.state(PreparedTable).planned:
                ring.add_replay(number, _ReplayStarter(ring.early, prepared, replay, value))
    finally:
        if not replay:
            recorded.discard(number)
        prepared.transfer_ended()


class _ReplayStarter(Starter):
    """For a prepared transfer that has a replay. It owns neither."""

    work: Replay

    def __init__(
        self, early: EarlyLaunches, prepared: Prepared, replay: Replay, value: int
    ) -> None:
        """`value` is what the replay stores at the ring's flag, if it is one that sets that."""
        self._early, self._prepared, self.work, self._value = early, prepared, replay, value

    def check(self, ring: RingStarters, number: int, values: bytes) -> bool:
        if not (self._early.may_start(ring, number, self._prepared.accesses) and self.work.check()):
            return False
        # Both may be left from the last start, which had the same value.
        ring.words[LAUNCHED] = ring.words[FINISHED] = 0
        return True

    def launched(self, ring: RingStarters, number: int, began: float) -> None:
        prepared, work = self._prepared, self.work
        value = self._value if work.sets_flag else number
        nbytes, about = prepared.nbytes, prepared.about
        if transfer := self._early.settle(ring, work, number, value, nbytes, began, about):
            prepared.run_by(transfer)
            follow(ring, work, transfer)
