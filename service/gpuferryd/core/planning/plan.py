"""A checked pair of selections, and the windows that it yields."""

from dataclasses import dataclass
from typing import NamedTuple

from gpuferryd.core.memory.device import Mapping, Place
from gpuferryd.core.planning.layout import TABLE_PIECES, TABLE_WORDS, Layout, ScatterList


class Segment(NamedTuple):
    """A stretch of a plan with one device at each end."""

    begin: int
    end: int
    source: Place
    destination: Place


@dataclass(frozen=True)
class Plan:
    source: Layout
    destination: Layout
    segments: list[Segment]
    source_mappings: set[Mapping]
    destination_mappings: set[Mapping]

    @property
    def footprint(self) -> int:
        """About how much memory the plan itself takes."""
        return 12 * (self.source.words + self.destination.words) + 200 * len(self.segments)


class Windows:
    """Deals a segment out in order. Each taker says how much it can carry."""

    def __init__(self, plan: Plan, segment: Segment, pieces: int = TABLE_PIECES) -> None:
        self._pieces = pieces
        self._layouts = plan.source, plan.destination
        self._at, self._end = segment.begin, segment.end

    @property
    def left(self) -> int:
        return self._end - self._at

    def take(self, size: int, expanded: bool = True) -> tuple[ScatterList, ScatterList]:
        """Unless `expanded`, the window has any number of pieces as long as its tables fit."""
        begin, end = self._at, min(self._at + size, self._end)
        for layout in self._layouts:
            if expanded or layout.words > TABLE_WORDS:
                end = min(end, layout.reach(begin, self._pieces))
        self._at = end
        return self._layouts[0].scatter_list(begin, end), self._layouts[1].scatter_list(begin, end)
