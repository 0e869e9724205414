"""How a transfer ended, and which way its bytes went."""

from typing import NamedTuple

from gpuferry.errors import Error

#: Every cause for which a faster path is left. They label a metric, so the list is fixed.
FALLBACKS = (
    *("no_rdma", "no_rail", "dma_buf", "peer_memory", "verbs", "gpudirect_off"),
    *("small_pieces", "owner_served", "gpu_busy", "out_of_reach"),
)
_LONGEST_MESSAGE = 2000


class Route(NamedTuple):
    """How bytes went, and why not faster. It becomes the client's receipt."""

    transport: str
    path: str
    #: The bytes bounced through the daemon's host memory.
    staged: bool = False
    reason: str = ""
    #: Some of `FALLBACKS`.
    causes: frozenset[str] = frozenset()

    def joined(self, other: "Route") -> "Route":
        """The route of a transfer whose windows went both ways."""
        return Route(
            _union("+", self.transport, other.transport),
            _union("+", self.path, other.path),
            self.staged or other.staged,
            _union("; ", self.reason, other.reason),
            self.causes | other.causes,
        )


def _union(separator: str, *lists: str) -> str:
    items = (item for text in lists for item in text.split(separator) if item)
    return separator.join(dict.fromkeys(items))


class Outcome(NamedTuple):
    """What is remembered of a transfer after its end."""

    error: Error | None
    nbytes: int
    seconds: float
    route: Route

    @classmethod
    def of_failure(cls, error: Error, seconds: float, route: Route) -> "Outcome":
        # Thousands are kept for each client, so this is a short copy, with no traceback.
        kept = type(error)(str(error)[:_LONGEST_MESSAGE], error.outcome_unknown)
        return cls(kept, 0, seconds, route)
