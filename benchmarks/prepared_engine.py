"""gpuferry with each transfer prepared outside the timing, so that only `start` is timed."""

from collections.abc import Callable
from typing import ClassVar

import gpuferry
from gpuferry.bench.engine import Ferry
from gpuferry.bench.tensors import Rows
from gpuferry.transfers import Options


class PreparedFerry(Ferry):
    """It owns the transfers that `mover` has prepared, until `release`."""

    name = "prepared"
    _options: ClassVar[Options] = {}

    def start(self, sending: bool) -> None:
        super().start(sending)
        self._prepared: list[gpuferry.Prepared] = []

    def mover(self, sources: Rows | None, destinations: Rows | None) -> Callable[[], str]:
        source, destination = (
            region if rows is None else region[int(rows[0]) if len(rows) == 1 else rows]
            for region, rows in ((self._ours, sources), (self._theirs, destinations))
        )
        prepared = self._client.prepare_put(source, destination, **self._options)
        self._prepared.append(prepared)
        return lambda: prepared.start().wait().path

    def release(self) -> None:
        while self._prepared:
            self._prepared.pop().close()


class UnorderedFerry(PreparedFerry):
    """Like NIXL and Mooncake, it does not look whether the caller's stream is still at work."""

    name = "unordered"
    _options: ClassVar[Options] = {"stream": False}
