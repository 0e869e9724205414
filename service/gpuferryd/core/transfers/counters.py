"""Count transfers, their bytes and their times, for status and metrics."""

from bisect import bisect_left
from collections import Counter, defaultdict

from gpuferryd.core.transfers.transfer import Route

# The counters are plain numbers, since a metrics library's locks would slow a small transfer down.
SECONDS_BUCKETS = (25e-6, 1e-4, 25e-5, 1e-3, 25e-4, 0.01, 0.025, 0.1, 0.25, 1.0, 10.0, 60.0)


class Times:
    """A histogram of durations."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.buckets = [0] * (len(SECONDS_BUCKETS) + 1)

    def add(self, seconds: float) -> None:
        self.seconds += seconds
        self.buckets[bisect_left(SECONDS_BUCKETS, seconds)] += 1


class RouteCounters(Times):
    """The successful transfers that went one way."""

    def __init__(self) -> None:
        super().__init__()
        self.nbytes = 0
        #: Only of those that waited at all.
        self.queued = Times()


class Counters:
    """The transfers of one tenant or peer since the daemon started."""

    def __init__(self) -> None:
        #: By transport, and by whether it staged.
        self.routes: defaultdict[tuple[str, bool], RouteCounters] = defaultdict(RouteCounters)
        #: By transport and status code.
        self.errors: Counter[tuple[str, int]] = Counter()
        #: By cause.
        self.fallbacks: Counter[str] = Counter()
        #: Most transfers go the way of the one before, which saves looking their counters up.
        self._last_route: Route | None = None
        self._last = RouteCounters()

    @property
    def nbytes(self) -> int:
        return sum(route.nbytes for route in self.routes.values())

    def count(self, route: Route, nbytes: int, seconds: float, queued: float) -> None:
        if route is not self._last_route:
            self._last_route, self._last = route, self.routes[route.transport, route.staged]
        counters = self._last
        counters.nbytes += nbytes
        counters.seconds += seconds
        counters.buckets[bisect_left(SECONDS_BUCKETS, seconds)] += 1
        if queued:
            counters.queued.add(queued)
        if route.causes:
            self.fallbacks.update(route.causes)
