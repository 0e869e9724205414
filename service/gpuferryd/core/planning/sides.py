"""Collect what is selected on one side of a transfer, and refuse any overlap with a write."""

from collections.abc import Sequence

import numpy as np

from gpuferry._shared.array_spec import MAX_BYTES
from gpuferry.errors import InvalidRequest, LimitExceeded
from gpuferryd.core.memory.device import Device, Mapping
from gpuferryd.core.memory.regions import Part
from gpuferryd.core.planning.plan import Int64, Integers, Layout, running_total
from gpuferryd.core.planning.views import Pattern
from gpuferryd.runtime.checks import CheckBudget

_ZERO = np.zeros(1, np.int64)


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


class SideBuilder:
    """Takes views and spans in the order in which their bytes move, until `finish`."""

    def __init__(self, name: str, max_pieces: int, budget: CheckBudget) -> None:
        self.name, self._max_pieces, self._budget = name, max_pieces, budget
        self.nbytes = self.pieces = 0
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

    def add(self, part: Part, pattern: Pattern) -> None:
        if self.journal is not None:
            self.journal.append((part, pattern))
        if pattern.number < 0:
            pattern.number = len(self._patterns)
            self._patterns.append(pattern)
        if self._triples is None:
            self._spell_out()
            self._triples = []
            self._batches.append(self._triples)
        self._triples += (part.address, part.alias, pattern.number)
        mapping = part.mapping
        assert mapping is not None
        self.mappings.add(mapping)
        if mapping.device is not self._device:
            self._device = mapping.device
            self.devices.append((self.nbytes, mapping.device))
        self.nbytes += pattern.nbytes
        self.pieces += pattern.pieces

    def add_spans(
        self, parts: Sequence[Part], which: Integers, offsets: Integers, lengths: Integers
    ) -> None:
        """`which` gives each span's position in `parts`. All three arrays are equally long."""
        self._budget.spend(500 * len(parts))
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
        self.nbytes, self.pieces = layout.nbytes, len(which)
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

    def finish(self) -> Extents:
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


def check_overlap(
    source: Extents | None, destination: Extents, may_overlap_itself: bool, budget: CheckBudget
) -> None:
    """Refuse to write a byte twice, or to write one that is read. A remote source is None."""
    # Whole views rarely interleave, and then no piece has to be looked at.
    if not may_overlap_itself and not _clash(source, destination):
        return
    if clash := _clash(source and source.exact(budget), destination.exact(budget)):
        raise InvalidRequest(f"destination: overlaps {clash}")


def _clash(source: Extents | None, destination: Extents) -> str:
    """What the destination's ranges overlap, or an empty string."""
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
