"""Counts of ended transfers: plain numbers, since a metrics library's locks cost too much here."""

from bisect import bisect_left
from collections import Counter, defaultdict

from gpuferryd.core.transfer import Route

SECONDS_BUCKETS = (25e-6, 1e-4, 25e-5, 1e-3, 25e-4, 0.01, 0.025, 0.1, 0.25, 1.0, 10.0, 60.0)


class RouteTally:
    def __init__(self) -> None:
        self.nbytes = 0
        self.seconds = 0.0
        self.buckets = [0] * (len(SECONDS_BUCKETS) + 1)


class Tally:
    def __init__(self) -> None:
        #: By transport, and by whether it staged.
        self.routes: defaultdict[tuple[str, bool], RouteTally] = defaultdict(RouteTally)
        #: By status code.
        self.errors: Counter[int] = Counter()
        #: By cause.
        self.fallbacks: Counter[str] = Counter()

    def count(self, route: Route, nbytes: int, seconds: float) -> None:
        tally = self.routes[route.transport, route.staged]
        tally.nbytes += nbytes
        tally.seconds += seconds
        tally.buckets[bisect_left(SECONDS_BUCKETS, seconds)] += 1
        if route.causes:
            self.fallbacks.update(route.causes)
