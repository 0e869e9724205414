"""The call that lists running and recent transfers."""

import heapq
import time

from gpuferry import errors
from gpuferry.errors import InvalidRequest
from gpuferry.v1 import ferry_pb2 as pb
from gpuferryd.core.clients.node import Node
from gpuferryd.core.clients.tenant import Tenant
from gpuferryd.core.transfers.history import Entry, History

_STATES = "running", "done", "failed", "refused", "slow"
_USUALLY_LISTED, _MOST_LISTED = 100, 4096


def list_transfers(node: Node, viewer: Tenant, wanted: pb.TransfersRequest) -> pb.TransfersResponse:
    if unknown := set(wanted.states) - set(_STATES):
        raise InvalidRequest(f"states: {min(unknown)[:40]!r} is not one of {', '.join(_STATES)}")
    if wanted.limit > _MOST_LISTED:
        raise InvalidRequest(f"limit: at most {_MOST_LISTED} are listed")
    history, limit = node.history, wanted.limit or _USUALLY_LISTED
    seen = {name for name, it in node.tenants.items() if viewer.sees(it)}
    seen &= {wanted.tenant} if wanted.tenant else seen
    matches = _Filter(history, wanted)
    running = [
        (transfer, entry)
        for transfer in node.running_transfers()
        if (entry := Entry.of_running(transfer)).client.tenant in seen and matches(entry)
    ]
    ended = [entry for name in seen for entry in history.entries(name) if matches(entry)]
    answer = pb.TransfersResponse(omitted=max(0, len(running) + len(ended) - limit))
    for transfer, entry in heapq.nsmallest(limit, running, lambda it: it[0].began):
        _write(status := answer.transfers.add(), history, entry)
        status.waiting_for = transfer.waiting_for().text
        status.moved = min(transfer.moved, transfer.nbytes)
    for entry in heapq.nlargest(limit - len(answer.transfers), ended, lambda it: it.ended):
        _write(answer.transfers.add(), history, entry)
    return answer


class _Filter:
    """Tells whether an entry is among those that a request asks for."""

    def __init__(self, history: History, wanted: pb.TransfersRequest) -> None:
        self._history, self._id, self._states = history, wanted.id, set(wanted.states)
        self._client, self._label, self._peer = wanted.client, wanted.label, wanted.peer

    def __call__(self, entry: Entry) -> bool:
        about, states = entry.about, self._states
        is_slow = entry.outcome.seconds > self._history.slow_seconds
        return (
            (not states or entry.state in states or (is_slow and "slow" in states))
            and self._client in entry.client.name
            and self._label in about.label
            and self._peer in about.peer
            and (not self._id or self._id == self._history.id_of(entry))
        )


def _write(status: pb.TransferStatus, history: History, entry: Entry) -> None:
    client, _, _, about, (error, nbytes, seconds, route, waited), ended = entry
    status.id, status.state = history.id_of(entry), entry.state
    status.slow = seconds > history.slow_seconds
    status.client, status.tenant, status.label = client.name, client.tenant, about.label
    status.peer, status.served, status.direction = about.peer, about.served, about.direction
    status.nbytes, status.pieces = nbytes, about.pieces
    if route.path != "none":
        status.transport, status.path, status.reason = route.transport, route.path, route.reason
    status.waited, status.moving = waited, seconds - waited
    status.age = seconds + (ended and time.perf_counter() - ended)
    if error:
        status.error.CopyFrom(errors.encode(error))
