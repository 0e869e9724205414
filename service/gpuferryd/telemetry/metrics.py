"""The node's own counts, read out as Prometheus metrics when they are scraped."""

from collections.abc import Callable, Iterator, Mapping, Sized
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from gpuferry.errors import Error
from gpuferry.v1.ferry_pb2 import NicStatus
from gpuferryd.core.node import Node
from gpuferryd.core.tally import SECONDS_BUCKETS


class NodeCollector(Collector):
    """Must be collected on the loop's thread."""

    def __init__(
        self, node: Node, links: Mapping[str, Sized], nics: Callable[[], list[NicStatus]]
    ) -> None:
        self._node, self._links, self._nics = node, links, nics

    def collect(self) -> Iterator[Metric]:
        yield from self._transfers()
        yield from self._rdma()
        registry, clients = self._node.registry, self._node.clients.values()
        for name, meaning, value in (
            ("clients", "Attached clients.", len(clients)),
            ("regions", "Open regions.", sum(len(c.regions) for c in clients)),
            ("tokens", "Live tokens.", len(registry.tokens.live)),
            ("transfers_in_flight", "Running transfers.", sum(len(c.transfers) for c in clients)),
            ("mappings", "Mappings of clients' memory.", len(registry.mappings)),
            ("gpus", "GPUs that the daemon can see.", len(registry.gpus)),
        ):
            yield GaugeMetricFamily(f"gpuferry_{name}", meaning, value)
        lookups = CounterMetricFamily(
            "gpuferry_mapping_lookups", "Look-ups in the mapping cache.", labels=["result"]
        )
        lookups.add_metric(["hit"], registry.mappings.hits)
        lookups.add_metric(["miss"], registry.mappings.misses)
        yield lookups
        links = GaugeMetricFamily("gpuferry_links", "Links with peers.", labels=["direction"])
        for direction, group in self._links.items():
            links.add_metric([direction], len(group))
        yield links
        served = sum(route.nbytes for route in self._node.served.routes.values())
        yield CounterMetricFamily("gpuferry_served_bytes", "Bytes of peers' transfers.", served)

    def _transfers(self) -> Iterator[Metric]:
        tally, labels = self._node.transfers.tally, ["transport", "staged"]
        count = CounterMetricFamily("gpuferry_transfers", "Successful transfers.", labels=labels)
        moved = CounterMetricFamily("gpuferry_transfer_bytes", "Their bytes.", labels=labels)
        took = HistogramMetricFamily(
            "gpuferry_transfer_seconds", "Their time from arrival to end.", labels=labels
        )
        for (transport, staged), route in tally.routes.items():
            values = [transport, str(staged).lower()]
            count.add_metric(values, sum(route.buckets))
            moved.add_metric(values, route.nbytes)
            bounds = [*map(str, SECONDS_BUCKETS), "+Inf"]
            buckets = list(zip(bounds, accumulate(route.buckets), strict=True))
            took.add_metric(values, buckets, route.seconds)
        failed = CounterMetricFamily(
            "gpuferry_transfer_errors", "Refused and failed transfers.", labels=["error"]
        )
        kinds: list[type[Error]] = [Error, *Error.__subclasses__()]
        for kind in kinds:
            failed.add_metric([kind.__name__], tally.errors[kind.code])
        fallbacks = CounterMetricFamily(
            "gpuferry_fallbacks", "Transfers that left a faster path.", labels=["reason"]
        )
        for cause, times in (tally.fallbacks + self._node.served.fallbacks).items():
            fallbacks.add_metric([cause], times)
        yield from (count, moved, took, failed, fallbacks)

    def _rdma(self) -> Iterator[Metric]:
        nics = self._nics()
        for kind, field, meaning in (
            (CounterMetricFamily, "sent_bytes", "Bytes that a NIC has written to peers."),
            (CounterMetricFamily, "received_bytes", "Bytes that peers have written through it."),
            (CounterMetricFamily, "failures", "Its queue pairs that have failed."),
            (CounterMetricFamily, "evictions", "Its idle registrations that had to make room."),
            (GaugeMetricFamily, "registered_bytes", "Memory that is registered with it."),
            (GaugeMetricFamily, "rails_up", "Its rails that work, over all links."),
            (GaugeMetricFamily, "rails_down", "Its rails that have failed, over all links."),
        ):
            family = kind(f"gpuferry_rdma_{field}", meaning, labels=["nic"])
            for nic in nics:
                family.add_metric([nic.name], getattr(nic, field))
            yield family
