"""Where each byte of one side of a transfer lies.

A side is a sequence of bytes cut into rows, and each row into pieces of one length. Piece `j` of
row `r` is at `addresses[r] + scale * offsets[firsts[r] + j]`. Rows share their offsets, so 64
tensors under 8,192 indices take 64 rows and those very indices, not side a million entries.
"""

from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Int64: TypeAlias = NDArray[np.int64]
#: uint16, int32 or int64.
Integers: TypeAlias = NDArray[np.integer[Any]]
#: The number of rows, the first position, an offset's width and the scale; see scatter.cu.
Table: TypeAlias = tuple[int, int, int, int]

#: The most 64-bit words that `ScatterList.write_table` writes.
TABLE_WORDS = 1 << 18
#: A cut of at most this many pieces always fits in a table.
TABLE_PIECES = TABLE_WORDS // 4 - 1


class Run(NamedTuple):
    address: int
    size: int


class Layout:
    def __init__(
        self,
        addresses: Int64,
        lengths: Int64,
        counts: Int64,
        firsts: Int64,
        offsets: Integers,
        scale: int = 1,
    ) -> None:
        """No row may be empty: the kernel depends on it."""
        self.addresses, self.lengths, self.counts = addresses, lengths, counts
        self.firsts, self.offsets, self.scale = firsts, offsets, scale
        #: Where each row begins in the sequence, and where the last one ends.
        self.starts = running_total(lengths * counts)
        self.nbytes = int(self.starts[-1])
        self.words = 4 * len(addresses) + 2 + offsets.nbytes // 8

    @classmethod
    def of(cls, address: int, size: int) -> "Layout":
        """One piece."""
        return cls(*np.array([[address], [size], [1], [0], [0]]))

    @cached_property
    def before(self) -> Int64:
        """The number of pieces before each row, and their total."""
        return running_total(self.counts)

    @cached_property
    def pieces(self) -> int:
        return self.before.item(-1)

    def locate(self, position: int) -> tuple[int, int]:
        """The row of a byte, and its piece within that row."""
        row = int(self.starts.searchsorted(position, "right")) - 1 if len(self.counts) > 1 else 0
        return row, (position - self.starts.item(row)) // self.lengths.item(row)

    def reach(self, begin: int, pieces: int) -> int:
        """How far a cut from `begin` may go if it is to have at most so many pieces."""
        if self.pieces <= pieces:
            return self.nbytes
        row, piece = self.locate(begin)
        last = self.before.item(row) + piece + pieces
        if last >= self.pieces:
            return self.nbytes
        row = int(self.before.searchsorted(last, "right")) - 1
        return self.starts.item(row) + (last - self.before.item(row)) * self.lengths.item(row)

    def scatter_list(self, begin: int, end: int) -> "ScatterList":
        (row, piece), last = self.locate(begin), self.locate(end - 1)
        if last != (row, piece):
            return _ManyPieces(self, begin, end, (row, piece), last)
        skip = begin - self.starts.item(row) - piece * self.lengths.item(row)
        offset = self.scale * self.offsets.item(self.firsts.item(row) + piece)
        return ScatterList(self.addresses.item(row) + offset + skip, end - begin)


class ScatterList:
    """One side of one window. This base class is the contiguous kind."""

    pieces = 1

    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size

    def expand(self) -> tuple[Int64, Int64]:
        """Each piece's address, and the edges between pieces from 0 to `size`."""
        return np.array([self.address]), np.array([0, self.size])

    def merged(self) -> tuple[Int64, Int64]:
        """The same, with neighbours merged."""
        return self.expand()

    def runs(self) -> list[Run]:
        """`merged` as a list. No run leaves its mapping, which a copy engine would refuse."""
        return [Run(self.address, self.size)]

    def write_table(self, out: Int64) -> tuple[int, Table]:
        """Write what the kernel needs. Returns how many words that took, and their meaning."""
        return 0, (0, 0, 0, 0)


class _ManyPieces(ScatterList):
    def __init__(
        self, layout: Layout, begin: int, end: int, first: tuple[int, int], last: tuple[int, int]
    ) -> None:
        super().__init__(0, end - begin)
        self._layout, self._begin = layout, begin
        self._rows = slice(first[0], last[0] + 1)
        self._one_row = first[0] == last[0]
        self._first, self._last = first[1], last[1]
        self.pieces = last[1] + 1 - first[1]
        if not self._one_row:
            self.pieces += layout.before.item(last[0]) - layout.before.item(first[0])

    def _row_offsets(self) -> Integers:
        first = self._layout.firsts.item(self._rows.start)
        return self._layout.offsets[first + self._first : first + self._last + 1]

    def expand(self) -> tuple[Int64, Int64]:
        layout, rows = self._layout, self._rows
        piece = np.arange(self._first, self._first + self.pieces + 1)
        if self._one_row:
            addresses = np.multiply(self._row_offsets(), layout.scale, dtype=np.int64)
            addresses += layout.addresses.item(rows.start)
            edges = piece * layout.lengths.item(rows.start)
            edges += layout.starts.item(rows.start) - self._begin
        else:
            counts = layout.counts[rows].copy()
            counts[-1] = self._last + 2  # One more, for the closing edge.
            counts[0] -= self._first
            row = np.arange(rows.start, rows.stop).repeat(counts)
            piece -= layout.before[row] - layout.before.item(rows.start)
            edges = layout.starts[row] + piece * layout.lengths[row] - self._begin
            row, piece = row[:-1], piece[:-1]
            offsets = layout.offsets[layout.firsts[row] + piece]
            addresses = layout.addresses[row] + np.multiply(offsets, layout.scale, dtype=np.int64)
        addresses[0] -= edges[0]
        edges[0], edges[-1] = 0, self.size
        return addresses, edges

    def merged(self) -> tuple[Int64, Int64]:
        addresses, edges = self.expand()
        shifts, before = addresses - edges[:-1], self._layout.before[self._rows]
        heads = np.concatenate(([True], shifts[1:] != shifts[:-1], [True]))
        heads[before[1:] - before[0] - self._first] = True  # Rows may be in different mappings.
        return addresses[heads[:-1]], edges[heads]

    def runs(self) -> list[Run]:
        addresses, edges = self.merged()
        return list(map(Run, addresses.tolist(), np.diff(edges).tolist()))

    def write_table(self, out: Int64) -> tuple[int, Table]:
        layout, rows, begin = self._layout, self._rows, self._begin
        count, offsets = rows.stop - rows.start, layout.offsets
        if self._one_row:
            length = layout.lengths.item(rows.start)
            start = layout.starts.item(rows.start) + self._first * length
            address, offsets = layout.addresses.item(rows.start), self._row_offsets()
            out[:5] = start, start + self.pieces * length, address, length, 0
        elif 4 * count + 2 + offsets.nbytes // 8 <= TABLE_WORDS:
            starts = layout.starts[rows.start : rows.stop + 1]
            columns = starts, layout.addresses[rows], layout.lengths[rows], layout.firsts[rows]
            np.concatenate(columns, out=out[: 4 * count + 1])
        else:
            addresses, edges = self.expand()
            count, begin, offsets = self.pieces, 0, np.zeros(1, np.int64)
            columns = edges, addresses, np.diff(edges), np.zeros(count, np.int64)
            np.concatenate(columns, out=out[: 4 * count + 1])
        words = 4 * count + 1
        out[words:].view(offsets.dtype)[: len(offsets)] = offsets
        return words - (-offsets.nbytes // 8), (count, begin, offsets.itemsize, layout.scale)


def running_total(values: Int64) -> Int64:
    totals = np.zeros(len(values) + 1, np.int64)
    np.add.accumulate(values, out=totals[1:])
    return totals


def recut(addresses: Int64, edges: Int64, finer: Int64) -> tuple[Int64, Int64]:
    """The addresses of pieces between `finer` edges, and which old piece holds each."""
    piece = edges.searchsorted(finer[:-1], "right") - 1
    return addresses[piece] + finer[:-1] - edges[piece], piece
