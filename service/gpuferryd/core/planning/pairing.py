"""Pair selections part by part, checking them whole, and collect both sides."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from gpuferry._shared.array_spec import ArraySpec
from gpuferry.errors import InvalidRequest, LimitExceeded
from gpuferry.v1 import memory_pb2 as pb
from gpuferry.v1 import peer_pb2
from gpuferryd.config.settings import Settings
from gpuferryd.core.memory.regions import Part, RegionShape
from gpuferryd.core.planning.half import TransferSide
from gpuferryd.core.planning.overlap import check_overlap
from gpuferryd.core.planning.pattern import Pattern
from gpuferryd.core.planning.plan import Plan, Segment
from gpuferryd.core.planning.sides import SideBuilder
from gpuferryd.core.planning.views import Term, View, integers, terms_of, view_of
from gpuferryd.runtime.checks import CheckBudget

Selected: TypeAlias = tuple[RegionShape, pb.Selection]


class Pairing:
    def __init__(self, limits: Settings, budget: CheckBudget, selections: int) -> None:
        self._limits, self._budget, self._many = limits, budget, selections > 1
        self._source = SideBuilder("source", limits.max_pieces, budget)
        self._destination = SideBuilder("destination", limits.max_pieces, budget)
        self.sides = self._source, self._destination
        self._terms: dict[tuple[bytes, ...], list[Term]] = {}
        self._patterns: dict[tuple[View, View], tuple[Pattern, Pattern]] = {}
        self._seen: set[object] = set()
        self._parts = 0

    def add(self, number: int, source: Selected, destination: Selected) -> None:
        self._budget.spend(20_000)
        try:
            if source[1].HasField("spans") or destination[1].HasField("spans"):
                self._add_bytes(source, destination)
            else:
                self._add_arrays(source, destination)
        except InvalidRequest as error:
            raise InvalidRequest(
                f"selection {number}: {error}" if self._many else str(error)
            ) from None
        self._source.check_size()
        self._destination.check_size()

    def add_step(self, side: SideBuilder, region: RegionShape, step: peer_pb2.Step) -> None:
        self._budget.spend(20_000)
        if max(len(step.parts), len(step.orders)) > len(region.parts):
            raise InvalidRequest(f"{side.name}: the offer names parts that the region lacks")
        selection, positions, orders = step.selection, step.parts[:], step.orders[:]
        if selection.HasField("spans"):
            self._add_spans(side, _parts(side.name, (region, selection)), selection)
        elif len(positions) != len(orders) or max(positions, default=-1) >= len(region.parts):
            raise InvalidRequest(f"{side.name}: the offer names parts that the region lacks")
        else:
            self._add_views(side, selection, [region.parts[at] for at in positions], orders)
        side.check_size()

    def side(self, side: SideBuilder) -> TransferSide:
        if not side.nbytes:
            return TransferSide()
        extents = side.finish()
        if side is self._destination:
            check_overlap(None, extents, side.may_overlap_itself, self._budget)
        return TransferSide.of_layout(extents.layout, side.devices, side.mappings)

    def _add_arrays(self, source: Selected, destination: Selected) -> None:
        pairs = _pair_parts(source, destination)
        self._count_parts(len(pairs))
        terms = self._index("source", source[1]), self._index("destination", destination[1])
        known: dict[tuple[ArraySpec, ArraySpec], tuple[Pattern, Pattern]] = {}
        for ours, theirs in pairs:
            specs = ours.spec, theirs.spec
            if specs not in known:
                self._source.check_size()
                self._destination.check_size()
                known[specs] = self._pair_patterns(ours, terms[0], theirs, terms[1])
            patterns = known[specs]
            identity = ours.alias, theirs.alias, patterns
            if patterns[0].nbytes and identity not in self._seen:  # Tied weights move once.
                self._seen.add(identity)
                self._source.add(ours, patterns[0])
                self._destination.add(theirs, patterns[1])

    def _count_parts(self, count: int) -> None:
        """Empty and tied parts make no piece, but they take time to find that out."""
        self._parts += count
        if self._parts > self._limits.max_pieces:
            raise LimitExceeded(
                f"more parts are selected than max_pieces ({self._limits.max_pieces})"
            )
        self._budget.spend(2000 * count)

    def _pair_patterns(
        self, source: Part, source_terms: list[Term], destination: Part, terms: list[Term]
    ) -> tuple[Pattern, Pattern]:
        self._budget.spend(20_000)
        views = _view("source", source, source_terms), self._written(destination, terms)
        ours, theirs = views[0].spec, views[1].spec
        for what, a, b in ("dtype", ours.dtype, theirs.dtype), ("shape", ours.shape, theirs.shape):
            if a != b:
                raise InvalidRequest(
                    f"source {source} has {what} {a}, but destination {destination} has {b}"
                )
        if views not in self._patterns:
            # Any order pairs the same elements, so take the one that gives the longest pieces.
            order = sorted(range(len(theirs.shape)), key=lambda axis: -abs(theirs.strides[axis]))
            self._patterns[views] = Pattern(views[0], order), Pattern(views[1], order)
        return self._patterns[views]

    def _written(self, part: Part, terms: list[Term]) -> View:
        view = _view("destination", part, terms)
        if view.spec.nbytes:
            if view.positions and (twice := view.positions.repeated) is not None:
                raise InvalidRequest(f"destination: overlaps itself, since index {twice} repeats")
            self._destination.may_overlap_itself |= part.spec.may_alias
        return view

    def _index(self, name: str, selection: pb.Selection) -> list[Term]:
        index, limit = selection.index, self._limits.max_pieces
        try:
            if not self._many:
                return terms_of(index, limit, self._budget)
            # Selections in a list often repeat one index array; they then share its tables.
            self._budget.spend(selection.ByteSize())
            key = tuple(term.SerializeToString() for term in index)
            if key not in self._terms:
                self._terms[key] = terms_of(index, limit, self._budget)
            return self._terms[key]
        except InvalidRequest as error:
            raise InvalidRequest(f"{name} {error}") from None

    def _add_bytes(self, source: Selected, destination: Selected) -> None:
        if self._many:
            identity = source[1].SerializeToString(), destination[1].SerializeToString()
            if identity in self._seen:
                return
            self._seen.add(identity)
        begin = self._source.nbytes
        for side, selected in zip(self.sides, (source, destination), strict=True):
            parts, selection = _parts(side.name, selected), selected[1]
            if selection.HasField("spans"):
                self._add_spans(side, parts, selection)
            else:
                self._add_views(side, selection, parts, [b""] * len(parts))
        if self._source.nbytes != self._destination.nbytes:
            raise InvalidRequest(
                f"source selects {self._source.nbytes - begin} bytes, "
                f"but destination selects {self._destination.nbytes - begin}"
            )

    def _add_views(
        self,
        side: SideBuilder,
        selection: pb.Selection,
        parts: Sequence[Part],
        orders: Sequence[bytes],
    ) -> None:
        """An empty order of dimensions stands for row-major."""
        self._count_parts(len(parts))
        terms = self._index(side.name, selection)
        known: dict[tuple[ArraySpec, bytes], Pattern] = {}
        for part, order in zip(parts, orders, strict=True):
            if (pattern := known.get((part.spec, order))) is None:
                side.check_size()
                self._budget.spend(10_000)
                writing = side is self._destination
                view = self._written(part, terms) if writing else _view(side.name, part, terms)
                axes = range(len(view.spec.shape))
                if order and sorted(order) != list(axes):
                    raise InvalidRequest(f"{side.name} {part}: the offer misorders its dimensions")
                pattern = known[part.spec, order] = Pattern(view, order or axes)
            if pattern.nbytes:
                side.add(part, pattern)

    def _add_spans(self, side: SideBuilder, parts: Sequence[Part], selection: pb.Selection) -> None:
        name, spans = side.name, selection.spans
        if selection.index:
            raise InvalidRequest(f"{name}: has both an index and spans")
        if not spans.HasField("parts") and len(parts) != 1:
            raise InvalidRequest(
                f"{name} spans: `parts` is needed to choose among {len(parts)} parts"
            )
        which, offsets, lengths = (
            integers(
                getattr(spans, field), f"{name} {field}", self._limits.max_pieces, self._budget
            )
            for field in ("parts", "offsets", "lengths")
        )
        try:
            which, offsets, lengths = np.broadcast_arrays(
                which if spans.HasField("parts") else 0, offsets, lengths
            )
        except ValueError:
            raise InvalidRequest(
                f"{name} spans: {len(offsets)} offsets, {len(lengths)} lengths "
                f"and {len(which)} parts do not go together"
            ) from None
        if not len(which):
            return
        distinct = which if which.strides[0] else which[:1]
        if distinct.min() < 0 or distinct.max() >= len(parts):
            bad = distinct.min() if distinct.min() < 0 else distinct.max()
            raise InvalidRequest(f"{name} spans: no part {bad} among {len(parts)}")
        used = np.bincount(distinct) > 0
        parts = [parts[position] for position in np.flatnonzero(used).tolist()]
        for part in parts:
            if not part.spec.contiguous:
                raise InvalidRequest(f"{name} spans: {part} is not contiguous")
        which = np.broadcast_to((used.cumsum() - 1)[distinct], which.shape)
        side.add_spans(parts, which, offsets, lengths)

    def finish(self) -> Plan | None:
        source, destination = self._source, self._destination
        if not source.nbytes:
            return None
        if len(source.devices) + len(destination.devices) > 2 * self._limits.max_parts:
            raise LimitExceeded("the selections change device more often than max_parts allows")
        read, written = source.finish(), destination.finish()
        check_overlap(read, written, destination.may_overlap_itself, self._budget)
        starts = [[start for start, _ in side.devices] for side in (source, destination)]
        segments = [
            Segment(
                begin,
                end,
                source.devices[bisect_right(starts[0], begin) - 1][1],
                destination.devices[bisect_right(starts[1], begin) - 1][1],
            )
            for begin, end in pairwise(sorted({*starts[0], *starts[1], source.nbytes}))
        ]
        return Plan(read.layout, written.layout, segments, source.mappings, destination.mappings)


def _view(name: str, part: Part, terms: list[Term]) -> View:
    try:
        return view_of(part.spec, terms)
    except InvalidRequest as error:
        raise InvalidRequest(f"{name} {part}, {error}") from None


def _parts(name: str, selected: Selected) -> Sequence[Part]:
    region, selection = selected
    if not selection.HasField("part"):
        return region.parts
    if selection.part >= len(region.parts):
        raise InvalidRequest(f"{name}: no part {selection.part} among {len(region.parts)}")
    return [region.parts[selection.part]]


def _pair_parts(source: Selected, destination: Selected) -> list[tuple[Part, Part]]:
    ours, theirs = _parts("source", source), _parts("destination", destination)
    names = source[0].by_name, destination[0].by_name
    if all(names) and not (source[1].HasField("part") or destination[1].HasField("part")):
        if names[0].keys() != names[1].keys():
            stray = min(names[0].keys() ^ names[1].keys())
            lacking = "destination" if stray in names[0] else "source"
            raise InvalidRequest(f"{lacking}: has no part named {stray!r}")
        return [(part, names[1][part.name]) for part in ours]
    if len(ours) != len(theirs):
        raise InvalidRequest(f"source has {len(ours)} parts, but destination has {len(theirs)}")
    return list(zip(ours, theirs, strict=True))
