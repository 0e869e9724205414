"""Refuse to write a byte twice, or to write one that is read, and name the parts at fault.

Whole views rarely interleave, and then their extents settle it. Otherwise ordinary views are
compared piece by piece. A grid has too many pieces for that, so it is covered by ever finer ranges,
and NumPy's solver says whether the few ranges that still meet really share a byte.
"""

import itertools
import math
from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from gpuferry._shared.array_spec import ArraySpec
from gpuferry._shared.grids import Axis, Grid
from gpuferry._shared.pieces import array_at
from gpuferry.errors import InvalidRequest, LimitExceeded
from gpuferryd.core.memory.regions import Part
from gpuferryd.core.planning.plan import Int64
from gpuferryd.core.planning.sides import Extents, GridParts, SideBuilder
from gpuferryd.runtime.checks import CheckBudget

# The solver gets so many pairs of ranges in each round, and so many steps for each.
_MOST_PAIRS, _MOST_STEPS = 4096, 1000


class _Bounds(NamedTuple):
    lows: Int64
    highs: Int64


def check_overlap(
    source: SideBuilder | None, destination: SideBuilder, max_pieces: int, budget: CheckBudget
) -> None:
    """Both sides must be finished. A source on another node is None."""
    whole = _extents(source) if source else None, _extents(destination)
    if not (destination.may_overlap_itself or _meet(*whole)):
        return
    reads = _Cover(source, max_pieces, budget) if source else None
    writes = _Cover(destination, max_pieces, budget)
    for depth in itertools.count():
        read, written = reads.refine(depth) if reads else None, writes.refine(depth)
        if not _meet(read, written):
            return
        settled = _settle(writes, writes, *_pairs_within(written), budget)
        if reads and read:
            settled &= _settle(writes, reads, *_pairs_between(written, read), budget)
        if settled:
            return


def _extents(side: SideBuilder) -> _Bounds | Extents:
    """A range for each view and span."""
    if not side.grids:
        return side.extents
    lows, highs = [side.extents.lows], [side.extents.highs]
    for _, pattern, parts in side.grids:
        aliases = np.array([part.alias for part in parts])
        lows.append(aliases + pattern.low)
        highs.append(aliases + pattern.high)
    return _Bounds(np.concatenate(lows), np.concatenate(highs))


def _meet(source: _Bounds | Extents | None, destination: _Bounds | Extents) -> bool:
    """Whether a range of the destination meets another, or one of the source."""
    if source and len(source.lows) == 1 == len(destination.lows):
        return bool(source.highs[0] > destination.lows[0] and destination.highs[0] > source.lows[0])
    # Ranges are disjoint exactly when their beginnings and ends, sorted apart, alternate.
    lows, highs = np.sort(destination.lows), np.sort(destination.highs)
    if (lows[1:] < highs[:-1]).any():
        return True
    if not source or source.highs.max() <= lows[0] or source.lows.min() >= highs[-1]:
        return False
    begun, ended = lows.searchsorted(source.highs), highs.searchsorted(source.lows, "right")
    return bool((begun > ended).any())


class _Cover:
    """Ranges of aliases that hold all of a side: its ordinary pieces, and then those of grids."""

    def __init__(self, side: SideBuilder, max_pieces: int, budget: CheckBudget) -> None:
        self._side, self._max_pieces, self._budget = side, max_pieces, budget
        self._pieces = side.extents.exact(budget) if side.extents.layout.nbytes else side.extents
        budget.spend(30_000 * len(side.grids))
        self._grids = [_in_memory_order(it) for it in side.grids]
        # Two pieces within one range are never compared, so a range must not overlap itself.
        self._tangled = [side.name == "destination" and _may_alias(it) for it in self._grids]

    def refine(self, depth: int) -> _Bounds:
        """Give each part of a grid a range for every entry of its `depth` widest axes."""
        self._depths = [
            len(grid.axes) if tangled else depth
            for grid, tangled in zip(self._grids, self._tangled, strict=True)
        ]
        grids = list(zip(self._side.grids, self._grids, self._depths, strict=True))
        counts = [len(it.parts) * math.prod(a.size for a in g.axes[:d]) for it, g, d in grids]
        #: The number of each grid's first range, and the total.
        self._firsts = list(itertools.accumulate(counts, initial=len(self._pieces.lows)))
        if self._firsts[-1] > self._max_pieces:
            raise LimitExceeded(
                f"{self._side.name}: its views may overlap, and ruling that out takes "
                f"{self._firsts[-1]} pieces, which exceed max_pieces ({self._max_pieces})"
            )
        self._budget.spend(60 * sum(counts) + 30_000 * len(counts))
        lows, highs = [self._pieces.lows], [self._pieces.highs]
        for it, grid, its_depth in grids:
            starts, size = grid.ranges(its_depth)
            lows.append(np.add.outer([part.alias for part in it.parts], starts).ravel())
            highs.append(lows[-1] + size)
        if not grids:
            self._bounds = _Bounds(lows[0], highs[0])
        else:
            self._bounds = _Bounds(np.concatenate(lows), np.concatenate(highs))
        return self._bounds

    def content(self, number: int) -> Grid:
        """What a range holds, at the address of its lowest byte."""
        low, at = self._bounds.lows.item(number), bisect_right(self._firsts, number) - 1
        if at < 0:
            return Grid(low, (), self._bounds.highs.item(number) - low)
        return Grid(low, self._grids[at].axes[self._depths[at] :], self._grids[at].length)

    def part(self, number: int) -> Part:
        """Whose a range is."""
        if (at := bisect_right(self._firsts, number) - 1) < 0:
            before = self._pieces.highs[:number] - self._pieces.lows[:number]
            return self._side.ordinary_part(int(before.sum()))
        parts, (first, end) = self._side.grids[at].parts, self._firsts[at : at + 2]
        return parts[(number - first) * len(parts) // (end - first)]


def _in_memory_order(grid_parts: GridParts) -> Grid:
    """One part's bytes in the fewest pieces, so that a transposed matrix is a single one."""
    address, unordered, length = grid_parts.pattern.grid()
    axes: list[Axis] = []
    for axis in sorted(unordered, key=lambda axis: abs(axis.stride)):
        if not axis.offsets:
            address, axis = address + axis.bounds()[0], Axis(axis.size, abs(axis.stride))
        if axis.stride == length and not (axes or axis.offsets):
            length *= axis.size
        else:
            axes.append(axis)
    return Grid(address, tuple(reversed(axes)), length)


def _hull(grid: Grid) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and strides of an array of bytes that has all of a grid, and any unlisted rows."""
    strides = [abs(axis.stride) for axis in grid.axes]
    shape = [
        (high - low) // stride + 1 if stride else axis.size
        for axis, stride in zip(grid.axes, strides, strict=True)
        for low, high in [axis.bounds()]
    ]
    return (*shape, grid.length), (*strides, 1)


def _may_alias(grid: Grid) -> bool:
    return ArraySpec("uint8", *_hull(grid)).may_alias


def _share_a_byte(one: Grid, other: Grid) -> bool | None:
    """For the contents of two ranges that meet. None if only finer ranges can tell."""
    if not (one.axes or other.axes):
        return True
    # Nothing is read from these arrays. NumPy only refuses the address 0.
    base = min(one.address, other.address) - 1
    a, b = (array_at(grid.address - base, "|u1", *_hull(grid)) for grid in (one, other))
    try:
        shared = np.shares_memory(a, b, _MOST_STEPS)  # type: ignore[arg-type, unused-ignore]
    except (np.exceptions.TooHardError, OverflowError):
        return None
    return None if shared and any(axis.offsets for axis in one.axes + other.axes) else shared


def _settle(
    writes: _Cover,
    others: _Cover,
    pairs: list[tuple[int, int]],
    complete: bool,
    budget: CheckBudget,
) -> bool:
    """Raise if a pair of ranges shares a byte. Returns whether it is certain that none does."""
    for ours, theirs in pairs:
        budget.spend(50_000)
        shared = _share_a_byte(writes.content(ours), others.content(theirs))
        if shared is None:
            return False
        if shared:
            raise _refusal(writes.part(ours), others.part(theirs), others is writes)
    return complete


def _refusal(written: Part, other: Part, both_written: bool) -> InvalidRequest:
    if not both_written:
        return InvalidRequest(
            f"destination: overlaps the source, since destination {written} "
            f"shares memory with source {other}"
        )
    first, second = sorted((written, other), key=lambda part: part.position)
    where = f"some byte of {first} would be written twice"
    if first is not second:
        where = f"{first} and {second} share memory, which would be written twice"
    return InvalidRequest(f"destination: overlaps itself, since {where}")


def _pairs_within(ranges: _Bounds) -> tuple[list[tuple[int, int]], bool]:
    """The numbers of some ranges that meet each other, and whether those are all."""
    order = ranges.lows.argsort()
    ends = ranges.lows[order].searchsorted(ranges.highs[order])
    pairs, complete = _some_pairs(np.arange(1, len(order) + 1), ends, order)
    return [(order.item(ours), theirs) for ours, theirs in pairs], complete


def _pairs_between(ours: _Bounds, theirs: _Bounds) -> tuple[list[tuple[int, int]], bool]:
    """The same for two sides. Of two ranges that meet, one begins within the other."""

    def beginning_within(outer: _Bounds, inner: _Bounds) -> tuple[list[tuple[int, int]], bool]:
        order = inner.lows.argsort()
        lows = inner.lows[order]
        return _some_pairs(lows.searchsorted(outer.lows), lows.searchsorted(outer.highs), order)

    (pairs, complete), (more, all_more) = (
        beginning_within(ours, theirs),
        beginning_within(theirs, ours),
    )
    return pairs + [(b, a) for a, b in more], complete and all_more


def _some_pairs(begins: Int64, ends: Int64, order: Int64) -> tuple[list[tuple[int, int]], bool]:
    """Range `n` meets those in `order[begins[n] : ends[n]]`."""
    pairs = (
        (ours, order.item(at))
        for ours in np.flatnonzero(ends > begins)[:_MOST_PAIRS].tolist()
        for at in range(begins.item(ours), ends.item(ours))
    )
    # With only some of the pairs nothing can be ruled out, so one will do, for a quick refusal.
    complete = int((ends - begins).sum()) <= _MOST_PAIRS
    return list(itertools.islice(pairs, _MOST_PAIRS if complete else 1)), complete
