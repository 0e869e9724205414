"""Describe very many equal pieces by their strides, so that nobody has to list them.

A transposed matrix has a piece for each element. As a `Grid` it is an address and two axes, and so
is any *box* of it: a range of its bytes that is itself a grid.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpuferry._shared.pieces import Int64

#: The most offsets on one axis of a box. Boxes have at most two such axes, so their tables fit
#: wherever a kernel's other tables do.
MOST_LISTED = 1 << 15


class Axis(NamedTuple):
    """One dimension, in bytes. It is *listed* if it has `offsets`, and otherwise *regular*."""

    size: int
    #: For a listed axis this is only a hint of how far apart its entries lie.
    stride: int
    #: One int64 for each entry. As bytes they are immutable, and ready to send or upload.
    offsets: bytes = b""

    def steps(self) -> Int64:
        """The offset of each entry."""
        if self.offsets:
            return np.frombuffer(self.offsets, np.int64)
        return np.arange(self.size) * self.stride

    def cut(self, first: int, count: int) -> tuple[int, "Axis"]:
        """Some of its entries, as an offset and an axis. An axis of one entry is always regular."""
        if not self.offsets:
            return first * self.stride, Axis(count, self.stride)
        if count == 1:
            return self.steps().item(first), Axis(1, self.stride)
        return 0, Axis(count, self.stride, self.offsets[8 * first : 8 * (first + count)])

    def bounds(self) -> tuple[int, int]:
        """The least and the greatest offset."""
        if self.offsets:
            return int(self.steps().min()), int(self.steps().max())
        last = (self.size - 1) * self.stride
        return min(0, last), max(0, last)


class Grid(NamedTuple):
    """A sequence of pieces of `length` bytes, each at `address` plus one offset from every axis."""

    address: int
    #: From the slowest-moving to the fastest. Each has at least two entries.
    axes: tuple[Axis, ...]
    length: int

    @property
    def pieces(self) -> int:
        return math.prod([axis.size for axis in self.axes])

    @property
    def nbytes(self) -> int:
        return self.pieces * self.length

    def box(self, begin: int, end: int) -> "Grid":
        """The largest box that starts at byte `begin` of the sequence, and stops by `end`."""
        piece, skip = divmod(begin, self.length)
        length = min(self.length - skip, end - begin)
        room = (end - begin) // length if length == self.length else 1
        address, axes = self.address + skip, list[Axis]()
        for axis in reversed(self.axes):
            piece, first = divmod(piece, axis.size)
            count = min(axis.size - first, room, MOST_LISTED if axis.offsets else room)
            offset, taken = axis.cut(first, count)
            address += offset
            if count > 1:
                axes.append(taken)
            # A slower axis can only repeat a faster one that has been taken whole.
            room = room // count if count == axis.size else 1
        return Grid(address, tuple(reversed(axes)), length)

    def boxes(self, begin: int, end: int, largest: int = 1 << 62) -> Iterator["Grid"]:
        """A range of the sequence, in boxes of at most `largest` bytes."""
        while begin < end:
            yield (box := self.box(begin, min(end, begin + largest)))
            begin += box.nbytes

    def addresses(self) -> Int64:
        """Of every piece, so only for a grid that is known to have few."""
        addresses = np.array([self.address])
        for axis in self.axes:
            addresses = np.add.outer(addresses, axis.steps()).ravel()
        return addresses

    def ranges(self, depth: int) -> tuple[Int64, int]:
        """The starts and the size of ranges that cover it: one for each entry of `depth` axes."""
        bounds = [axis.bounds() for axis in self.axes[depth:]]
        low, high = sum(low for low, _ in bounds), sum(high for _, high in bounds)
        return Grid(self.address + low, self.axes[:depth], 0).addresses(), high - low + self.length


class GridCopy(NamedTuple):
    """A copy between two grids, with both cut alike. Its pieces may move in any order."""

    read: int
    write: int
    #: Each axis in the source and in the destination, with the destination's fastest last.
    axes: tuple[tuple[Axis, Axis], ...]
    length: int

    @classmethod
    def between(cls, source: Grid, destination: Grid) -> "GridCopy":
        """The grids must be such that `common_bytes` is all of either."""
        read, write, axes = source.address, destination.address, []
        for ours, theirs in _matched(source, destination):
            size = min(ours.size, theirs.size)
            (skip, ours), (other_skip, theirs) = ours.cut(0, size), theirs.cut(0, size)
            read, write = read + skip, write + other_skip
            if theirs.stride < 0 and not (ours.offsets or theirs.offsets):
                # Walked backwards on both sides, the axis pairs the same pieces and may merge.
                read, write = read + (size - 1) * ours.stride, write + (size - 1) * theirs.stride
                ours, theirs = Axis(size, -ours.stride), Axis(size, -theirs.stride)
            if size > 1:
                axes.append((ours, theirs))
        merged = [(Axis(1, 1), Axis(1, 1))]  # This one grows into the bytes of a piece.
        for pair in sorted(axes, key=lambda pair: abs(pair[1].stride)):
            if all(map(_continues, pair, merged[-1])):
                size = pair[0].size * merged[-1][0].size
                merged[-1] = Axis(size, merged[-1][0].stride), Axis(size, merged[-1][1].stride)
            else:
                merged.append(pair)
        copy = cls(read, write, tuple(merged[:0:-1]), merged[0][0].size)
        size = copy.length * math.prod([ours.size for ours, _ in copy.axes])
        if not size == source.nbytes == destination.nbytes:
            raise ValueError("the two grids are not cut alike")
        return copy

    def turning_axis(self) -> int | None:
        """If the copy transposes: the axis that is the source's fastest, but not the last."""
        strides = [abs(ours.stride) for ours, _ in self.axes]
        regular = [
            at
            for at, (ours, theirs) in enumerate(self.axes)
            if ours.stride and not (ours.offsets or theirs.offsets)
        ]
        fastest = min(regular, key=strides.__getitem__, default=None)
        return fastest if fastest is not None and strides[fastest] < strides[-1] else None


def common_bytes(source: Grid, destination: Grid) -> int:
    """How many bytes from the start of both grids one `GridCopy` can move."""
    return math.prod([min(a.size, b.size) for a, b in _matched(source, destination)])


def _matched(source: Grid, destination: Grid) -> Iterator[tuple[Axis, Axis]]:
    """Pair axes from the fastest on. The shorter of a pair says how many entries of both count."""
    reads, writes = ([*grid.axes, Axis(grid.length, 1)] for grid in (source, destination))
    while reads and writes:
        ours, theirs = reads.pop(), writes.pop()
        yield ours, theirs
        if ours.size != theirs.size:
            size = min(ours.size, theirs.size)
            longer, slower = (ours, reads) if ours.size > size else (theirs, writes)
            if longer.offsets:
                return
            if longer.size % size:  # The remainder is left out, so nothing may follow it.
                slower.clear()
            slower.append(Axis(longer.size // size, longer.stride * size))


def _continues(slower: Axis, faster: Axis) -> bool:
    return not (slower.offsets or faster.offsets) and slower.stride == faster.size * faster.stride
