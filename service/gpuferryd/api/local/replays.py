"""Have a prepared transfer recorded, once its client starts it again and again and waits for it.

That is possible for a copy within one GPU, and for a small put to another node.
"""

from gpuferryd.api.local.connection import Connection
from gpuferryd.api.local.early import EarlyLaunches, ReplayStarter
from gpuferryd.api.local.ring import Ring
from gpuferryd.core.clients.client import Client
from gpuferryd.core.transfers.prepared import Prepared
from gpuferryd.core.transfers.shortcuts import Template
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.poller import Poller

# Recording takes as long as this many replays save.
_STARTS_BEFORE_RECORDING = 4
# For each client, so that one cannot take all the graphs that a GPU may have.
_MOST_REPLAYS = 64
# A flag's value is fixed when a copy is recorded, so it cannot be the transfer's id. It is this
# plus the prepared transfer's number, which keeps it apart from the ids.
_FIRST_VALUE = 1 << 62


class Replays:
    """Records one client's prepared transfers. Each replay goes when its prepared transfer does."""

    def __init__(
        self, poller: Poller, client: Client, connection: Connection, early: EarlyLaunches
    ) -> None:
        self._poller, self._client, self._connection = poller, client, connection
        self._early = early
        #: The numbers of the prepared transfers that have been recorded, or are being recorded.
        self._recorded: set[int] = set()

    def recording(self, number: int, start: Template) -> Template:
        """A prepared transfer's template, which now also has it recorded when that is worth it."""
        prepared = self._client.prepared.get(number) or self._client.unplanned.get(number)
        if not (prepared and prepared.is_plain):
            return start
        starts, needed = 0, _STARTS_BEFORE_RECORDING
        running = self._client.transfers

        def counted(transfer: Transfer, _: object) -> bool:
            nonlocal starts, needed
            start(transfer, ())
            starts += len(running) == 1 and transfer.flag != 0  # A replay could have started it.
            if starts >= needed and number not in self._recorded:
                needed = 2 * starts  # If that fails, it is tried ever more rarely.
                self._begin_recording(number)
            return True

        return counted

    def _begin_recording(self, number: int) -> None:
        prepared, ring = self._client.prepared.get(number), self._connection.ring
        if prepared and prepared.is_plain and ring and len(self._recorded) < _MOST_REPLAYS:
            self._recorded.add(number)
            prepared.running += 1  # So that it stays meanwhile.
            self._poller.spawn(self._record(number, prepared, ring))

    async def _record(self, number: int, prepared: Prepared, ring: Ring) -> None:
        record, value, replay = prepared.transport.record, _FIRST_VALUE + number, None
        try:
            if replay := await record(self._client, prepared.plan, ring.flag, value):
                prepared.held.callback(self._recorded.discard, number)
                prepared.held.callback(replay.close)
                prepared.held.callback(ring.remove_replay, number)
                if number in self._client.prepared:
                    ring.add_replay(number, ReplayStarter(self._early, prepared, replay, value))
        finally:
            if not replay:
                self._recorded.discard(number)
            prepared.transfer_ended()
