"""Launch a prepared transfer straight from the ring, and do its bookkeeping while it runs.

This is for a copy within one GPU, or a small put to another node, that has no keywords, and that a
client starts again and again and waits for each time. Nothing else can happen on the loop between
the checks, the launch and the rest.
"""

from collections.abc import Callable
from functools import partial
from time import perf_counter

from gpuferry._shared import compact
from gpuferry._shared.ring import FINISHED, LAUNCHED
from gpuferryd.api.local.connection import Connection
from gpuferryd.api.local.news import LocalNews
from gpuferryd.api.local.ring import COMPACT_ROUTES, Ring
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.node import Node
from gpuferryd.core.memory.device import Replay
from gpuferryd.core.transfers.prepared import Prepared
from gpuferryd.core.transfers.shortcuts import Template
from gpuferryd.core.transfers.transfer import Transfer

# Recording takes as long as this many replays save.
_STARTS_BEFORE_RECORDING = 4
# For each client, so that one cannot take all the graphs that a GPU may have.
_MOST_REPLAYS = 64
# A flag's value is fixed when a copy is recorded, so it cannot be the transfer's id. It is this
# plus the prepared transfer's number, which keeps it apart from the ids.
_FIRST_VALUE = 1 << 62


class Replays:
    """Records one client's prepared transfers. Each replay goes when its prepared transfer does."""

    def __init__(self, node: Node, client: Client, news: LocalNews, connection: Connection) -> None:
        self._poller, self._transfers = node.poller, node.transfers
        self._client, self._news, self._connection = client, news, connection
        #: The numbers of the prepared transfers that have been recorded, or are being recorded.
        self._recorded: set[int] = set()

    def recording(self, number: int, start: Template) -> Template:
        """A prepared transfer's template, which now also has it recorded when that is worth it."""
        prepared = self._client.prepared.get(number)
        if not prepared or prepared.has_options:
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
        if prepared and ring and len(self._recorded) < _MOST_REPLAYS:
            self._recorded.add(number)
            prepared.running += 1  # So that it stays meanwhile.
            self._poller.spawn(self._record(number, prepared, ring))

    async def _record(self, number: int, prepared: Prepared, ring: Ring) -> None:
        record, value, replay = prepared.transport.record, _FIRST_VALUE + number, None
        try:
            if replay := await record(self._client, prepared.plan, ring.flag, value):
                prepared.held.callback(self._recorded.discard, number)
                key = compact.prepared_description(number)
                prepared.held.callback(replay.close)
                prepared.held.callback(partial(ring.replays.pop, key, None))
                if number in self._client.prepared:
                    ring.replays[key] = self._starter(prepared, replay, ring, value)
        finally:
            if not replay:
                self._recorded.discard(number)
            prepared.transfer_ended()

    def _starter(
        self, prepared: Prepared, replay: Replay, ring: Ring, value: int
    ) -> Callable[[int], bool]:
        client, transfers, accesses = self._client, self._transfers, prepared.accesses
        nbytes, route = prepared.nbytes, replay.route
        path = COMPACT_ROUTES[route] if route else 0
        news, words = self._news, ring.words

        def start(number: int) -> bool:
            if client.transfers or client.farewell or transfers.refusal:
                return False
            for access in accesses:
                if access.ended or (access.expires and access.has_expired()):
                    return False
            # Both may be left from the last start, which had the same value.
            words[LAUNCHED] = words[FINISHED] = 0
            began = perf_counter()
            if not number or number in client.outcomes or not replay.launch():
                return False
            if route:
                ring.explain_flag(value, number, nbytes, path)
            news.compact[number] = compact.DESCRIBED
            if route and replay.finish():
                client.succeeded(number, nbytes, perf_counter() - began, route)
                return True
            transfer = Transfer(client.flows, client, number)
            transfer.began, transfer.route = began, route
            prepared.run_by(transfer)
            replay.follow(transfer)
            if not route:  # Then no GPU sets the flag, but the transfer itself does as it ends.
                transfer.flag = ring.flag
                ring.launched(transfer)
            return True

        return start
