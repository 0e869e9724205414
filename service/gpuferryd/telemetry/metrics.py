"""The node's own counts, read out as Prometheus metrics when they are scraped."""

from collections.abc import Iterator, Mapping, Sized
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from gpuferry.errors import Error
from gpuferryd.core.node import Node
from gpuferryd.core.tally import SECONDS_BUCKETS


class NodeCollector(Collector):
    """Must be collected on the loop's thread."""

    def __init__(self, node: Node, links: Mapping[str, Sized]) -> None:
        self._node, self._links = node, links

    def collect(self) -> Iterator[Metric]:
        yield from self._transfers()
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
        yield from (count, moved, took, failed)
