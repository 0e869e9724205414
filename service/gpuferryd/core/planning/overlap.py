"""Refuse a transfer that would write a byte twice, or write one that it reads."""

import numpy as np

from gpuferry.errors import InvalidRequest
from gpuferryd.core.planning.layout import Int64, Layout
from gpuferryd.runtime.checks import CheckBudget


class Extents:
    """A layout, with the alias range that each of its views and spans stays within."""

    def __init__(self, layout: Layout, aliases: Int64, lows: Int64, highs: Int64) -> None:
        self.layout, self._aliases, self.lows, self.highs = layout, aliases, lows, highs

    def exact(self, budget: CheckBudget) -> "Extents":
        """The same with one range for each piece."""
        old = self.layout
        budget.spend(60 * old.pieces)
        aliased = Layout(self._aliases, old.lengths, old.counts, old.firsts, old.offsets, old.scale)
        lows, edges = aliased.scatter_list(0, old.nbytes).expand()
        return Extents(old, self._aliases, lows, lows + np.diff(edges))


def check_overlap(
    source: Extents | None, destination: Extents, may_overlap_itself: bool, budget: CheckBudget
) -> None:
    """The source is None if it is on another node."""
    # Whole views rarely interleave, and then no piece has to be looked at.
    if not may_overlap_itself and not _clash(source, destination):
        return
    if clash := _clash(source and source.exact(budget), destination.exact(budget)):
        raise InvalidRequest(f"destination: overlaps {clash}")


def _clash(source: Extents | None, destination: Extents) -> str:
    if source and len(source.lows) == 1 == len(destination.lows):
        apart = source.highs[0] <= destination.lows[0] or destination.highs[0] <= source.lows[0]
        return "" if apart else "the source"
    # Ranges are disjoint exactly when their beginnings and ends, sorted apart, alternate.
    lows, highs = np.sort(destination.lows), np.sort(destination.highs)
    if (lows[1:] < highs[:-1]).any():
        return "itself, so some byte would be written twice"
    if not source or source.highs.max() <= lows[0] or source.lows.min() >= highs[-1]:
        return ""
    begun, ended = lows.searchsorted(source.highs), highs.searchsorted(source.lows, "right")
    return "the source" if (begun > ended).any() else ""
