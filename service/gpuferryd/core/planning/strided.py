"""Lay out a side that has grids: views with too many pieces to list, such as a transposed matrix.

Such a side alternates between grids and stretches of an ordinary `Layout`. Whoever can copy a grid
gets windows that are one box of it. Anybody else gets the pieces, a bounded number at a time.
"""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gpuferry._shared.grids import Grid, common_bytes
from gpuferryd.core.planning.plan import Int64, Layout, Run, ScatterList, Table

# Opposite a grid, a piece of at least this size is worth a window of its own.
_LONG_PIECE = 16 << 10


class Box(ScatterList):
    """A window that is a grid. Its pieces are listed only if somebody asks."""

    grid: Grid

    def __init__(self, grid: Grid) -> None:
        self.grid, self.pieces = grid, grid.pieces
        super().__init__(0, self.pieces * grid.length)

    def expand(self) -> tuple[Int64, Int64]:
        return self.grid.addresses(), np.arange(self.pieces + 1) * self.grid.length

    def runs(self) -> list[Run]:
        return [Run(address, self.grid.length) for address in self.grid.addresses().tolist()]

    def write_table(self, out: Int64) -> tuple[int, Table]:
        return _listed([self]).write_table(out)


def grids_of(source: ScatterList, destination: ScatterList) -> tuple[Grid, Grid] | None:
    """Both sides of a window as grids, if one is a box and the other a box or a single piece."""
    reads, writes = source.grid, destination.grid
    if reads and (writes or destination.pieces == 1):
        return reads, writes or Grid(destination.address, (), destination.size)
    if writes and source.pieces == 1:
        return Grid(source.address, (), source.size), writes
    return None


class StridedLayout(Layout):
    """It answers for windows as a `Layout` does, but has no rows of its own."""

    strided = True

    def __init__(self, ordinary: Layout, grids: Sequence[tuple[int, Grid]]) -> None:
        """Each grid comes with its position in the sequence. `ordinary` has all other bytes."""
        self._ordinary = ordinary
        self.nbytes = ordinary.nbytes + sum(grid.nbytes for _, grid in grids)
        self.pieces = ordinary.pieces + sum(grid.pieces for _, grid in grids)
        self.words = ordinary.words + sum(
            4 + len(axis.offsets) // 8 for _, grid in grids for axis in grid.axes
        )
        #: Where each stretch begins, and where the last one ends.
        self._edges = [0]
        #: Each is a grid, or the position in `ordinary` at which it begins.
        self._stretches: list[Grid | int] = []
        in_grids = 0
        for position, grid in (*grids, (self.nbytes, None)):
            if position > self._edges[-1]:
                self._stretches.append(self._edges[-1] - in_grids)
                self._edges.append(position)
            if grid:
                self._stretches.append(grid)
                self._edges.append(position + grid.nbytes)
                in_grids += grid.nbytes

    def _stretch(self, position: int) -> tuple[Grid | int, int, int]:
        """The stretch that holds a byte, with its beginning and its end."""
        at = bisect_right(self._edges, position) - 1
        return self._stretches[at], self._edges[at], self._edges[at + 1]

    @cached_property
    def _whole(self) -> Box | None:
        """All of it as one box, if it is one. A plan that is run again then works nothing out."""
        first = self._stretches[0]
        box = Box(first.box(0, self._edges[1])) if isinstance(first, Grid) else None
        return box if box and box.size == self.nbytes else None

    def box(self, begin: int, end: int) -> Grid | None:
        if end - begin == self.nbytes and self._whole:
            return self._whole.grid
        stretch, start, stop = self._stretch(begin)
        if not isinstance(stretch, Grid):
            return None
        return stretch.box(begin - start, min(end, stop) - start)

    def window_end(self, begin: int, pieces: int) -> int:
        stretch, start, stop = self._stretch(begin)
        if isinstance(stretch, Grid):
            return min(stop, start + ((begin - start) // stretch.length + pieces) * stretch.length)
        shift = stretch - start
        return min(stop, self._ordinary.window_end(begin + shift, pieces) - shift)

    def paired_end(self, other: Layout, begin: int, end: int) -> int:
        if not (ours := self.box(begin, end)):
            return 0
        if theirs := other.box(begin, end):
            return begin + common_bytes(ours, theirs)
        piece_end = min(end, other.window_end(begin, 1))
        if piece_end < min(begin + _LONG_PIECE, begin + ours.nbytes):
            return 0
        return begin + (self.box(begin, piece_end) or ours).nbytes

    def scatter_list(self, begin: int, end: int) -> ScatterList:
        if end - begin == self.nbytes and self._whole and self._whole.pieces > 1:
            return self._whole
        found: list[ScatterList] = []
        while begin < end:
            stretch, start, stop = self._stretch(begin)
            first, last = begin - start, min(end, stop) - start
            if isinstance(stretch, Grid):
                found += (
                    Box(box) if box.axes else ScatterList(box.address, box.length)
                    for box in stretch.boxes(first, last)
                )
            else:
                found.append(self._ordinary.scatter_list(stretch + first, stretch + last))
            begin = stop
        return found[0] if len(found) == 1 else _listed(found)


def _listed(lists: Sequence[ScatterList]) -> ScatterList:
    """The same pieces as an ordinary scatter list, with a row for each."""
    expanded = [it.expand() for it in lists]
    addresses = np.concatenate([addresses for addresses, _ in expanded])
    lengths = np.concatenate([np.diff(edges) for _, edges in expanded])
    zeros = np.zeros_like(lengths)
    layout = Layout(addresses, lengths, zeros + 1, zeros, zeros[:1])
    return layout.scatter_list(0, layout.nbytes)
