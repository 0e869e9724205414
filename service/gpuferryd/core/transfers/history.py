"""Remember the transfers that have ended lately, and log the slow and the failed ones."""

import logging
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import NamedTuple

from gpuferry.errors import AccessDenied, InvalidRequest, LimitExceeded, NotFound, Unsupported
from gpuferryd.config.settings import Settings
from gpuferryd.core.transfers.about import About, ClientRecord
from gpuferryd.core.transfers.counters import Counters
from gpuferryd.core.transfers.transfer import Outcome, Transfer

log = logging.getLogger(__name__)

#: Stands for each peer that has no counters of its own.
OTHER_PEERS = "other"
_MOST_PEERS = 256
# A tenant's transfers log so many lines at once, and then so many a second.
_BURST_LINES, _LINES_PER_SECOND = 20, 2
_REFUSALS = InvalidRequest, AccessDenied, NotFound, LimitExceeded, Unsupported


class Entry(NamedTuple):
    """One listed transfer. Those that are kept are plain tuples, which are quicker to make."""

    client: ClientRecord
    #: The client's number for it, and that of its offer to another node or 0.
    number: int
    offer: int
    about: About
    outcome: Outcome
    #: By `perf_counter`. 0 while it runs.
    ended: float

    @classmethod
    def of_running(cls, transfer: Transfer) -> "Entry":
        client, about = transfer.client.record, transfer.about
        so_far = transfer.outcome(None)
        return cls(about.owner or client, transfer.number, transfer.offer, about, so_far, 0.0)

    @property
    def state(self) -> str:
        error, _, seconds, _, waited = self.outcome
        if not error:
            return "done" if self.ended else "running"
        return "refused" if isinstance(error, _REFUSALS) and waited == seconds else "failed"


class _TenantHistory:
    """Each tenant has its own, so that a busy one does not push another's transfers out."""

    def __init__(self, length: int) -> None:
        self.ordinary: deque[tuple[object, ...]] = deque(maxlen=length)
        #: The refused, failed and slow ones, which thousands of quick ones must not push out.
        self.notable: deque[tuple[object, ...]] = deque(maxlen=length)
        self.unlogged = 0
        self._lines, self._refilled = float(_BURST_LINES), perf_counter()

    def may_log(self) -> bool:
        before, self._refilled = self._refilled, perf_counter()
        self._lines = min(_BURST_LINES, self._lines + (self._refilled - before) * _LINES_PER_SECOND)
        if self._lines < 1:
            return False
        self._lines -= 1
        return True


class History:
    """Owns a bounded number of entries and of peers' counters, for as long as the daemon runs."""

    def __init__(self, settings: Settings, boot: str, tenants: Iterable[str]) -> None:
        self.slow_seconds, self._boot = settings.slow_seconds, boot
        self.tenants = {name: _TenantHistory(settings.listed_transfers) for name in tenants}
        #: By a peer's address, and by whether that peer has started the transfers.
        self.peers: dict[tuple[str, bool], Counters] = {}
        #: By tenant and peer.
        self.slow: Counter[tuple[str, str]] = Counter()

    def id_of(self, entry: Entry) -> str:
        """Both nodes know an offer's number, and its upper half is random for each link."""
        if offer := entry.offer:
            return f"{offer >> 32:08x}-{offer & 0xFFFFFFFF}"
        return f"{self._boot[-6:]}-{entry.client.number}-{entry.number}"

    def entries(self, tenant: str) -> Iterator[Entry]:
        kept = self.tenants[tenant]
        return map(Entry._make, (*kept.ordinary, *kept.notable))

    def peer_label(self, about: About, offer: int) -> str:
        """A token may name any address, so only a peer that has had an offer gets its own label."""
        if not about.peer or (about.peer, about.served) in self.peers:
            return about.peer
        name = about.peer if offer and len(self.peers) < _MOST_PEERS else OTHER_PEERS
        self.peers.setdefault((name, about.served), Counters())
        return name

    def add(self, entry: Entry) -> None:
        """A quick success within this node may go straight into `ordinary` instead."""
        client, _, offer, about, (error, nbytes, seconds, route, waited), _ = entry
        if about.peer:
            counters = self.peers[self.peer_label(about, offer), about.served]
            if error:
                counters.errors["", error.code] += 1
                client.served_errors += about.served
            else:
                counters.count(route, nbytes, seconds, waited)
                client.served_bytes += nbytes * about.served
        kept, slow = self.tenants[client.tenant], seconds > self.slow_seconds
        if not (error or slow):
            kept.ordinary.append(entry)
            return
        kept.notable.append(entry)
        if slow:
            self.slow[client.tenant, self.peer_label(about, offer)] += 1
        if kept.may_log():
            self._log(entry, kept.unlogged)
            kept.unlogged = 0
        else:
            kept.unlogged += 1

    def _log(self, entry: Entry, unlogged: int) -> None:
        client, _, _, about, (error, nbytes, seconds, route, waited), _ = entry
        kind = about.direction or "request"
        words = [f"transfer {self.id_of(entry)} {entry.state if error else 'was slow'}:"]
        words.append(f"{kind} of {nbytes} bytes" + f" labelled {about.label!r}" * bool(about.label))
        if about.served:
            words.append(f"by peer {about.peer}" + f" with {client}" * bool(client.number))
        else:
            words.append(f"by {client}" + f" with peer {about.peer}" * bool(about.peer))
        words.append(f"in tenant {client.tenant};")
        words.append(f"waited {waited:.3g} s, moved {seconds - waited:.3g} s")
        if route.path != "none":
            words.append(f"by {route.path} ({route.transport})")
        if cause := str(error or route.reason):
            words[-1] += f": {cause}"
        if unlogged:
            words.append(f"({unlogged} before it were not logged)")
        fields = {"transfer": self.id_of(entry), "tenant": client.tenant, "peer": about.peer}
        log.warning("%s", " ".join(words), extra={**fields, "label": about.label})
