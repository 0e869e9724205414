"""The node's own counts, read out as Prometheus metrics when they are scraped."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, product
from time import perf_counter
from typing import TypeAlias

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from gpuferry.errors import Error
from gpuferry.v1.ferry_pb2 import StatusResponse
from gpuferryd.core.clients.node import Node
from gpuferryd.core.transfers.about import WAIT_KINDS
from gpuferryd.core.transfers.counters import SECONDS_BUCKETS, Counters, RouteCounters, Times
from gpuferryd.core.transfers.transfer import FALLBACKS

_LAG_PERIOD = 0.25
_TRANSPORTS = "local", "rdma", "tcp"
_KINDS: list[type[Error]] = [*Error.__subclasses__(), Error]
_ERRORS = {kind.code: kind.__name__ for kind in _KINDS}
# A series that first appears with a count has no rate, so the usual ones start at zero.
_ROUTES = dict.fromkeys(product(_TRANSPORTS, (False, True)), RouteCounters())

#: A value for each list of labels.
Samples: TypeAlias = Mapping[tuple[str, ...], float]


def _gauge(name: str, meaning: str, labels: Sequence[str], samples: Samples) -> Metric:
    family = GaugeMetricFamily(f"gpuferry_{name}", meaning, labels=labels)
    for values, value in samples.items():
        family.add_metric(values, value)
    return family


def _counter(name: str, meaning: str, labels: Sequence[str], samples: Samples) -> Metric:
    family = CounterMetricFamily(f"gpuferry_{name}", meaning, labels=labels)
    for values, value in samples.items():
        family.add_metric(values, value)
    return family


def _histogram(
    name: str, meaning: str, labels: Sequence[str], samples: Mapping[tuple[str, ...], Times]
) -> Metric:
    family = HistogramMetricFamily(f"gpuferry_{name}", meaning, labels=labels)
    bounds = [*map(str, SECONDS_BUCKETS), "+Inf"]
    for values, times in samples.items():
        buckets = list(zip(bounds, accumulate(times.buckets), strict=True))
        family.add_metric(values, buckets, times.seconds)
    return family


def _queued(route: RouteCounters) -> Times:
    times = Times()
    times.seconds, times.buckets = route.queued.seconds, route.queued.buckets.copy()
    times.buckets[0] += sum(route.buckets) - sum(times.buckets)
    return times


def _all_routes(counters: Counters) -> RouteCounters:
    total = RouteCounters()
    for route in counters.routes.values():
        total.nbytes += route.nbytes
        for times, more in (total, route), (total.queued, route.queued):
            times.seconds += more.seconds
            times.buckets = [a + b for a, b in zip(times.buckets, more.buckets, strict=True)]
    return total


def _errors(counters: Mapping[tuple[str, ...], Counters]) -> Samples:
    """By those labels and the kind of error."""
    samples = Counter(dict.fromkeys(((*key, it) for key in counters for it in _ERRORS.values()), 0))
    for key, counted in counters.items():
        for (_, code), count in counted.errors.items():
            samples[(*key, _ERRORS[code])] += count
    return samples


class NodeCollector(Collector):
    """Reads the counters, and times the loop's lag until the daemon exits.

    It must be collected on the loop's thread. No label holds anything that a client chose.
    """

    def __init__(
        self, node: Node, status: Callable[[], StatusResponse], dropped_lines: Callable[[], int]
    ) -> None:
        self._dropped_lines = dropped_lines
        self._node, self._status, self._lag = node, status, Times()
        self._tick(perf_counter())

    def _tick(self, due: float) -> None:
        now = perf_counter()
        self._lag.add(max(0.0, now - due))
        asyncio.get_running_loop().call_later(_LAG_PERIOD, self._tick, now + _LAG_PERIOD)

    def collect(self) -> Iterable[Metric]:
        status = self._status()
        transfers = *self._transfers(), *self._served(), *self._peers(), *self._stalls()
        return [*transfers, *self._holdings(status), *self._network(status)]

    def _transfers(self) -> Iterator[Metric]:
        tenants, labels = self._node.tenants.values(), ("tenant", "transport", "staged")
        routes: dict[tuple[str, ...], RouteCounters] = {
            (tenant.name, transport, str(staged).lower()): route
            for tenant in tenants
            for (transport, staged), route in (_ROUTES | tenant.counters.routes).items()
        }
        counts = {key: sum(route.buckets) for key, route in routes.items()}
        yield _counter("transfers", "Successful transfers.", labels, counts)
        moved = {key: route.nbytes for key, route in routes.items()}
        yield _counter("transfer_bytes", "Their bytes.", labels, moved)
        yield _histogram("transfer_seconds", "Their time from arrival to end.", labels, routes)
        queued = {key: _queued(route) for key, route in routes.items()}
        yield _histogram("queue_seconds", "The part of it before their first turn.", labels, queued)
        errors: Samples = {
            (tenant.name, transport, _ERRORS[code]): tenant.counters.errors[transport, code]
            for tenant in tenants
            for transport, code in {
                *product((*_TRANSPORTS, "unknown"), _ERRORS),
                *tenant.counters.errors,
            }
        }
        labels = "tenant", "transport", "error"
        yield _counter("transfer_errors", "Refused and failed transfers.", labels, errors)
        fallbacks: Samples = {
            (tenant.name, cause): tenant.counters.fallbacks[cause] + tenant.served.fallbacks[cause]
            for tenant, cause in product(tenants, FALLBACKS)
        }
        meaning = "Transfers for which this node left a faster path."
        yield _counter("fallbacks", meaning, ("tenant", "reason"), fallbacks)

    def _served(self) -> Iterator[Metric]:
        counters: dict[tuple[str, ...], Counters] = {
            (tenant.name,): tenant.served for tenant in self._node.tenants.values()
        }
        times = {key: _all_routes(it) for key, it in counters.items()}
        meaning = "The time on this node of successful transfers that peers started."
        yield _histogram("served_seconds", meaning, ["tenant"], times)
        meaning = "Refused and failed transfers that peers started."
        yield _counter("served_errors", meaning, ["tenant", "error"], _errors(counters))

    def _peers(self) -> Iterator[Metric]:
        counters: dict[tuple[str, ...], Counters] = {
            (peer, "peer" if served else "us"): it
            for (peer, served), it in self._node.history.peers.items()
        }
        labels, totals = ("peer", "started_by"), {k: _all_routes(v) for k, v in counters.items()}
        moved = {key: it.nbytes for key, it in totals.items()}
        yield _counter("peer_bytes", "Bytes of successful transfers with a peer.", labels, moved)
        yield _histogram("peer_seconds", "Their time on this node.", labels, totals)
        waited = {key: it.queued.seconds for key, it in totals.items()}
        meaning = "The part of it before their first byte moved."
        yield _counter("peer_waited_seconds", meaning, labels, waited)
        meaning = "Refused and failed transfers with a peer."
        yield _counter("peer_errors", meaning, (*labels, "error"), _errors(counters))

    def _stalls(self) -> Iterator[Metric]:
        history, tenants = self._node.history, self._node.tenants
        # Each starts at zero, or the first slow transfer with a peer would have no rate.
        peers = {"", *(peer for peer, _ in history.peers)}
        slow: Samples = {key: history.slow[key] for key in product(tenants, peers)}
        meaning = "Transfers that took longer than slow_seconds."
        yield _counter("slow_transfers", meaning, ("tenant", "peer"), slow)
        stalled = Counter[tuple[str, ...]](dict.fromkeys(product(tenants, [""], WAIT_KINDS), 0))
        long_ago = perf_counter() - history.slow_seconds
        for it in self._node.running_transfers():
            if it.began < long_ago:
                tenant = (it.about.owner or it.client.record).tenant
                peer = history.peer_label(it.about, it.offer)
                stalled[tenant, peer, it.waiting_for().kind] += 1
        meaning = "Transfers that have run for longer than that, by what they are waiting for."
        yield _gauge("slow_transfers_running", meaning, ("tenant", "peer", "waiting_for"), stalled)

    def _holdings(self, status: StatusResponse) -> Iterator[Metric]:
        for make, name, field, meaning in (
            (_gauge, "clients", "clients", "Attached clients."),
            (_gauge, "regions", "regions", "Open regions."),
            (_gauge, "tokens", "tokens", "Live tokens."),
            (_gauge, "leases", "leases", "Leases that have not ended."),
            (_gauge, "transfers_in_flight", "transfers", "Running transfers."),
            (_gauge, "mapped_bytes", "mapped_bytes", "Memory mapped or allocated for regions."),
            (_gauge, "kept_regions", "kept_regions", "Regions that are kept under a name."),
            (_gauge, "kept_bytes", "kept_bytes", "Their memory."),
            (_gauge, "tenant_weight", "weight", "The tenant's share of what is busy."),
            (_counter, "served_bytes", "served_bytes", "Bytes of transfers that peers started."),
            (_counter, "reconnects", "reconnects", "Clients that came back after a restart."),
        ):
            samples: Samples = {(it.name,): getattr(it, field) for it in status.tenants}
            yield make(name, meaning, ["tenant"], samples)
        for name, meaning, value in (
            ("mappings", "Mappings of clients' memory.", status.mappings),
            ("gpus", "GPUs that the daemon can see.", len(status.gpus)),
            ("pinned_bytes", "Host memory that is pinned for GPUs.", status.pinned_bytes),
            ("draining", "1 from SIGTERM on.", status.draining),
            (
                "awaiting_owners",
                "Requests that wait for an owner to return.",
                status.awaiting_owners,
            ),
        ):
            yield _gauge(name, meaning, (), {(): value})
        yield _gauge("build_info", "The release.", ["version"], {(status.version,): 1})
        mappings = self._node.registry.mappings
        lookups: Samples = {("hit",): mappings.hits, ("miss",): mappings.misses}
        yield _counter("mapping_lookups", "Look-ups in the mapping cache.", ["result"], lookups)
        for field, meaning in ("used", "Staging that is lent."), ("limit", "All staging."):
            samples = {(it.pool,): getattr(it, f"{field}_bytes") for it in status.staging}
            yield _gauge(f"staging_{field}_bytes", meaning, ["pool"], samples)
        meaning = "Lines of the log that were dropped: it went unread, or memory ran out."
        yield _counter("log_lines_dropped", meaning, (), {(): self._dropped_lines()})
        yield _histogram("loop_lag_seconds", "How late the loop's timer was.", (), {(): self._lag})

    def _network(self, status: StatusResponse) -> Iterator[Metric]:
        settings = self._node.settings
        expected = settings.allows_rdma and bool(status.nics or settings.rdma_devices)
        meaning = "1 if the node may use RDMA, and has a port or names one in rdma_devices."
        yield _gauge("rdma_expected", meaning, (), {(): expected})
        links: Samples = {
            (name,): sum(link.dialled == dialled for link in status.links)
            for name, dialled in (("dialled", True), ("accepted", False))
        }
        yield _gauge("links", "Links with peers.", ["direction"], links)
        meaning = "Links that ended for any reason but idleness, or could not be opened."
        yield _counter("link_failures", meaning, (), {(): status.link_failures})
        for make, field, meaning in (
            (_counter, "sent_bytes", "Bytes that a NIC has written to peers."),
            (_counter, "received_bytes", "Bytes that peers have written through it."),
            (_counter, "failures", "Its queue pairs that have failed."),
            (_counter, "evictions", "Its idle registrations that had to make room."),
            (_gauge, "registered_bytes", "Memory that is registered with it."),
            (_gauge, "rails_up", "Its rails that work, over all links."),
            (_gauge, "rails_down", "Its rails that have failed, over all links."),
        ):
            samples: Samples = {(nic.name,): getattr(nic, field) for nic in status.nics}
            yield make(f"rdma_{field}", meaning, ["nic"], samples)
