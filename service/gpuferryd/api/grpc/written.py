"""The byte ranges that one Write call has covered, so that no chunk overwrites another."""

from bisect import bisect_right

from gpuferry.errors import InvalidRequest, LimitExceeded

_MOST_RANGES = 65_536


class WrittenRanges:
    """It lasts as long as its call."""

    def __init__(self) -> None:
        #: Each range's beginning and end in turn, as (region, part, offset). Neighbours are merged.
        self._edges: list[tuple[int, int, int]] = []

    def add(self, region: int, part: int, offset: int, size: int) -> None:
        if not size:
            return
        edges, begin, end = self._edges, (region, part, offset), (region, part, offset + size)
        at = bisect_right(edges, begin)
        if at % 2 or (at < len(edges) and edges[at] < end):
            raise InvalidRequest(
                f"offset: the chunk at {offset} overlaps an earlier one; give each its own offset"
            )
        if len(edges) >= 2 * _MOST_RANGES:
            raise LimitExceeded(f"one Write covers at most {_MOST_RANGES} separate ranges")
        edges[at:at] = begin, end
        for seam in at + 1, at - 1:
            if 0 <= seam < len(edges) - 1 and edges[seam] == edges[seam + 1]:
                del edges[seam : seam + 2]
