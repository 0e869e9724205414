"""Collect what is selected on one side of a transfer, and lay it out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuferry._shared.array_spec import MAX_BYTES
from gpuferry._shared.grids import Axis, Grid
from gpuferry.errors import InvalidRequest, LimitExceeded
from gpuferryd.core.memory.device import Device, Mapping
from gpuferryd.core.memory.regions import Part
from gpuferryd.core.planning.plan import NO_ROWS, Int64, Integers, Layout, running_total
from gpuferryd.core.planning.strided import StridedLayout
from gpuferryd.core.planning.views import Pattern
from gpuferryd.runtime.checks import CheckBudget

_ZERO = np.zeros(1, np.int64)
# Pieces of up to this length are copied faster by their strides than from a table.
_SHORT_PIECE = 256
# Up to this many pieces are always listed, which keeps them on the paths for small transfers.
_FEW_PIECES = 256


class Extents:
    """A layout, with a range that each of its views and spans stays within.

    The ranges are of aliases, not addresses, so memory that is mapped twice still overlaps itself.
    """

    def __init__(self, layout: Layout, aliases: Int64, lows: Int64, highs: Int64) -> None:
        self.layout, self._aliases, self.lows, self.highs = layout, aliases, lows, highs

    def exact(self, budget: CheckBudget) -> "Extents":
        """The same with one range for each piece."""
        old = self.layout
        budget.spend(60 * old.pieces)
        aliased = Layout(self._aliases, old.lengths, old.counts, old.firsts, old.offsets, old.scale)
        lows, edges = aliased.scatter_list(0, old.nbytes).expand()
        return Extents(old, self._aliases, lows, lows + np.diff(edges))


_NO_EXTENTS = Extents(NO_ROWS, _ZERO[:0], _ZERO[:0], _ZERO[:0])


class GridParts(NamedTuple):
    """Parts on one device that have one pattern and follow each other, and so make one grid."""

    #: In the side's sequence of bytes.
    position: int
    pattern: Pattern
    parts: list[Part]

    def grid(self) -> Grid:
        offset, axes, length = self.pattern.grid()
        first = self.parts[0].address
        if len(self.parts) > 1:
            offsets = np.array([part.address - first for part in self.parts])
            axes = Axis(len(offsets), MAX_BYTES, offsets.tobytes()), *axes
        return Grid(first + offset, axes, length)


class SideBuilder:
    """Takes views and spans in the order in which their bytes move, until `finish`."""

    #: Of all but the grids, once it is finished.
    extents: Extents

    def __init__(self, name: str, max_pieces: int, budget: CheckBudget) -> None:
        self.name, self._max_pieces, self._budget = name, max_pieces, budget
        #: A grid counts for as many pieces as it lists: its parts, and its indices.
        self.nbytes = self.pieces = 0
        self.grids: list[GridParts] = []
        #: Whose the ordinary bytes are: a part with its size, or the arguments of `add_spans`.
        self._origins: list[tuple[Part, int] | tuple[Sequence[Part], Integers, Integers]] = []
        self.mappings: set[Mapping] = set()
        #: Each position in the sequence at which the device changes.
        self.devices: list[tuple[int, Device]] = []
        #: Some view may overlap itself, which its extent cannot show.
        self.may_overlap_itself = False
        #: If set, each view is noted here, for a peer that will lay this side out.
        self.journal: list[tuple[Part, Pattern]] | None = None
        self._device: Device | None = None
        self._patterns: list[Pattern] = []
        # What has been added, in order. A run of views is one list of (address, alias, pattern)
        # triples. Spans are an array with a row each for their addresses, aliases and lengths.
        self._batches: list[list[int] | Int64] = []
        self._triples: list[int] | None = None
        #: The finished side, if all that it has so far is spans of one length; see `_add_even`.
        self._even: Extents | None = None

    def suits_a_grid(self, pattern: Pattern, parts: int, by_strides: bool = True) -> bool:
        """Whether so many parts with this pattern had better not have their pieces listed.

        `by_strides` says that the other side would let a grid be copied by its strides.
        """
        pieces = pattern.pieces * parts
        if pieces <= _FEW_PIECES:
            return False
        if by_strides and is_faster_as_grid(pattern, parts):
            return True
        return self.pieces + pieces > self._max_pieces and pattern.is_regular

    def add_to_grid(self, part: Part, pattern: Pattern) -> None:
        last = self.grids[-1] if self.grids else None
        if not (
            last
            and last.pattern is pattern
            and last.position + len(last.parts) * pattern.nbytes == self.nbytes
            and part.device is self._device
        ):
            indices = len(pattern.view.positions.values) if pattern.view.positions else 0
            self._budget.spend(30_000 + 4 * indices)
            self.grids.append(last := GridParts(self.nbytes, pattern, []))
            self.pieces += indices
        last.parts.append(part)
        self._note_view(part, pattern)
        self.pieces += 1

    def add(self, part: Part, pattern: Pattern) -> None:
        if pattern.number < 0:
            pattern.number = len(self._patterns)
            self._patterns.append(pattern)
        if self._triples is None:
            self._spell_out()
            self._triples = []
            self._batches.append(self._triples)
        self._triples += (part.address, part.alias, pattern.number)
        self._origins.append((part, pattern.nbytes))
        self._note_view(part, pattern)
        self.pieces += pattern.pieces

    def _note_view(self, part: Part, pattern: Pattern) -> None:
        if self.journal is not None:
            self.journal.append((part, pattern))
        mapping = part.mapping
        assert mapping is not None
        self.mappings.add(mapping)
        if mapping.device is not self._device:
            self._device = mapping.device
            self.devices.append((self.nbytes, mapping.device))
        self.nbytes += pattern.nbytes

    def add_spans(
        self, parts: Sequence[Part], which: Integers, offsets: Integers, lengths: Integers
    ) -> None:
        """`which` gives each span's position in `parts`. All three arrays are equally long."""
        self._budget.spend(500 * len(parts))
        self._origins.append((parts, which, lengths))
        facts = np.array([(part.address, part.alias, part.spec.nbytes) for part in parts])
        if not (self._batches or lengths.strides[0]) and self._add_even(
            parts, facts, which, offsets, lengths.item(0)
        ):
            return
        self._spell_out()
        self._budget.spend(60 * len(which))
        addresses, aliases, sizes = facts.T[:, which]
        offsets, lengths = offsets.astype(np.int64), lengths.astype(np.int64)
        # Compared one by one first, so that the sum cannot overflow.
        outside = (offsets < 0) | (lengths < 0) | (offsets > sizes) | (lengths > sizes - offsets)
        if outside.any():
            bad = int(outside.argmax())
            raise InvalidRequest(
                f"{self.name}: span {bad} (offset {offsets[bad]}, length {lengths[bad]}) "
                f"is outside its part of {sizes[bad]} bytes"
            )
        if lengths.sum(dtype=np.float64) >= MAX_BYTES:
            raise LimitExceeded(f"{self.name}: the spans are larger than any memory")
        rows = np.stack((addresses + offsets, aliases + offsets, lengths))
        if not lengths.all():
            rows, which = rows[:, lengths > 0], which[lengths > 0]
        if len(which):
            self._note_devices(parts, which, rows[2])
            self._batches.append(rows)
            self._triples = None
            self.nbytes += int(rows[2].sum())
            self.pieces += len(which)

    def _add_even(
        self, parts: Sequence[Part], facts: Int64, which: Integers, offsets: Integers, length: int
    ) -> bool:
        """Spans of one length, in long runs within a part, become a row for each run.

        That keeps the caller's offsets as the table, with no copy. Returns False for other spans,
        and for wrong ones, whose error message `add_spans` then works out.
        """
        self._budget.spend(15 * len(which))
        heads = np.flatnonzero(np.diff(which, prepend=-1)) if which.strides[0] else _ZERO
        if 4 * len(heads) > len(which) or not 0 < length * len(which) < MAX_BYTES:
            return False
        addresses, aliases, sizes = facts.T[:, which[heads]]
        least, most = (
            extreme.reduceat(offsets, heads).astype(np.int64)
            for extreme in (np.minimum, np.maximum)
        )
        if (least < 0).any() or (most > sizes - length).any():
            return False
        counts = np.diff(heads, append=len(which))
        if self.name == "destination":  # Extents show overlap between rows, but not within one.
            starts = offsets + aliases.repeat(counts) if len(heads) > 1 else offsets.copy()
            starts.sort()
            self.may_overlap_itself |= int((starts[1:] - starts[:-1]).min()) < length
        layout = Layout(addresses, np.full_like(heads, length), counts, heads, offsets)
        self._even = Extents(layout, aliases, aliases + least, aliases + most + length)
        self._note_devices(parts, which[heads], counts * length)
        self._batches.append(_ZERO)
        self.nbytes += layout.nbytes
        self.pieces += len(which)
        return True

    def _spell_out(self) -> None:
        """Turn what `_add_even` made into a span for each piece, since more is being added."""
        if even := self._even:
            self._even, exact = None, even.exact(self._budget)
            addresses = even.layout.scatter_list(0, even.layout.nbytes).expand()[0]
            self._batches[0] = np.stack((addresses, exact.lows, exact.highs - exact.lows))

    def _note_devices(self, parts: Sequence[Part], which: Integers, lengths: Int64) -> None:
        mappings = [part.mapping for part in parts if part.mapping]
        self.mappings.update(mappings)
        devices = list(dict.fromkeys(mapping.device for mapping in mappings))
        changes = [(0, 0)]
        if len(devices) > 1:
            numbers = np.array([devices.index(p.mapping.device) if p.mapping else 0 for p in parts])
            heads = np.flatnonzero(np.diff(numbers[which], prepend=-1))
            self._budget.spend(500 * len(heads))
            starts = running_total(lengths)[heads].tolist()
            changes = list(zip(starts, numbers[which[heads]].tolist(), strict=True))
        for start, number in changes:
            if devices[number] is not self._device:
                self._device = devices[number]
                self.devices.append((self.nbytes + start, devices[number]))

    def check_size(self) -> None:
        if self.pieces > self._max_pieces:
            raise LimitExceeded(
                f"{self.name}: {self.pieces} pieces exceed max_pieces ({self._max_pieces})"
            )
        if self.nbytes >= MAX_BYTES:
            raise LimitExceeded(f"{self.name}: {self.nbytes} bytes are more than any memory holds")

    def ordinary_part(self, position: int) -> Part:
        """The part that holds a byte of the sequence, counted without the grids."""
        for origin in self._origins:
            if len(origin) == 2:
                if position < origin[1]:
                    return origin[0]
                position -= origin[1]
            else:
                parts, which, lengths = origin
                ends = lengths.cumsum(dtype=np.int64)
                if position < ends[-1]:
                    return parts[which.item(int(ends.searchsorted(position, "right")))]
                position -= ends.item(-1)
        raise IndexError(position)

    def finish(self) -> Layout:
        self.extents = self._ordinary() if self._batches else _NO_EXTENTS
        if not self.grids:
            return self.extents.layout
        return StridedLayout(self.extents.layout, [(it.position, it.grid()) for it in self.grids])

    def _ordinary(self) -> Extents:
        if self._even:
            return self._even
        expanded = [pattern.expand(self._budget) for pattern in self._patterns]
        if len(self._batches) == 1 == len(expanded) and self._triples:
            return self._one_pattern(self._triples, *expanded[0])
        # The offsets begin with a zero, which every row of one piece can share.
        offsets, facts, row_first, first = [_ZERO], [], 0, 1
        for pattern, (rows, columns, scale) in zip(self._patterns, expanded, strict=True):
            place = pattern.view.offset, pattern.low, pattern.high
            facts.append((pattern.length, len(columns), first, len(rows), row_first, *place))
            offsets.append(np.multiply(columns, scale, dtype=np.int64))
            row_first, first = row_first + len(rows), first + len(columns)
        row_offsets = np.concatenate([_ZERO[:0], *(rows for rows, _, _ in expanded)])
        table = np.array(facts, np.int64).T  # A column for each pattern.
        made = [
            self._view_rows(batch, table, row_offsets)
            if isinstance(batch, list)
            else self._span_rows(batch)
            for batch in self._batches
        ]
        whole = made[0] if len(made) == 1 else list(map(np.concatenate, zip(*made, strict=True)))
        addresses, aliases, lengths, counts, firsts, lows, highs = whole
        layout = Layout(addresses, lengths, counts, firsts, np.concatenate(offsets))
        return Extents(layout, aliases, lows, highs)

    def _one_pattern(
        self, triples: list[int], rows: Int64, columns: Integers, scale: int
    ) -> Extents:
        """All parts have one pattern, as in a KV cache. This takes a third of the NumPy calls."""
        (pattern,), count = self._patterns, len(rows) * len(triples) // 3
        self._budget.spend(20 * count)
        places = np.array((triples[0::3], triples[1::3]))
        addresses, aliases = np.add.outer(places, rows + pattern.view.offset).reshape(2, count)
        lengths, counts, firsts = np.array([[pattern.length], [len(columns)], [0]]).repeat(count, 1)
        layout = Layout(addresses, lengths, counts, firsts, columns, scale)
        return Extents(layout, aliases, places[1] + pattern.low, places[1] + pattern.high)

    def _view_rows(self, triples: list[int], table: Int64, row_offsets: Int64) -> list[Int64]:
        """Addresses, aliases, lengths, counts and firsts for each row; lows and highs by view."""
        address, alias, number = np.array(triples, np.int64).reshape(-1, 3).T
        lengths, counts, firsts, rows, first_rows, moved, lows, highs = table[:, number]
        lows, highs = alias + lows, alias + highs
        if len(row_offsets) > table.shape[1]:  # Some view has several rows.
            before = running_total(rows)
            self._budget.spend(40 * int(before[-1]))
            view = np.arange(len(number)).repeat(rows)
            row = first_rows[view] + np.arange(len(view)) - before[view]
            address, alias, moved = address[view], alias[view], moved[view] + row_offsets[row]
            lengths, counts, firsts = lengths[view], counts[view], firsts[view]
        return [address + moved, alias + moved, lengths, counts, firsts, lows, highs]

    @staticmethod
    def _span_rows(rows: Int64) -> list[Int64]:
        addresses, aliases, lengths = rows
        ones, zeros = np.ones_like(lengths), np.zeros_like(lengths)
        return [addresses, aliases, lengths, ones, zeros, aliases, aliases + lengths]


def is_faster_as_grid(pattern: Pattern, parts: int = 1) -> bool:
    """Whether so many parts with this pattern are copied sooner by strides than from a table."""
    many = pattern.pieces * parts > _FEW_PIECES
    return many and pattern.length <= _SHORT_PIECE and pattern.is_regular
