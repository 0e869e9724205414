"""Make plans: pair selections part by part, and check them whole before a byte moves.

Planning may run on any thread. It reads only what never changes, and all that it writes is a
shape's `last_plan`, in one assignment.
"""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from gpuferry._shared.array_spec import ArraySpec
from gpuferry.errors import InvalidRequest, LimitExceeded
from gpuferryd.config.settings import Settings
from gpuferryd.core.memory.regions import Part, RegionShape
from gpuferryd.core.planning.overlap import check_overlap
from gpuferryd.core.planning.pairing import Selected, check_alike, pair_parts, selected_parts
from gpuferryd.core.planning.plan import Plan, TransferSide
from gpuferryd.core.planning.selection import Selection, Spans, Step
from gpuferryd.core.planning.sides import SideBuilder
from gpuferryd.core.planning.views import Pattern, Positions, Term, View, view_of
from gpuferryd.runtime.checks import CheckBudget

# Opposite more spans than this, a view's pieces are better listed: each span would be a launch.
_FEW_SPANS = 4
# By a part's label: how much slower than on a GPU its short pieces are. The slower side of a
# transposition gets the long ones.
_SLOWNESS = {"cpu": 1, "file": 2}


def plan_local(
    sources: Sequence[Selected],
    destinations: Sequence[Selected],
    limits: Settings,
    budget: CheckBudget,
) -> Plan:
    """Both sides are on this node."""
    # Weights go whole, again and again, and planning costs a tenth of their copy. So a source
    # keeps the plan for its last whole destination.
    whole = len(sources) == 1 and _is_whole(sources[0][1]) and _is_whole(destinations[0][1])
    if whole and (kept := sources[0][0].last_plan) and kept[0] == destinations[0][0].number:
        return kept[1]
    planner = _Planner(limits, budget, len(sources))
    for number, (source, destination) in enumerate(zip(sources, destinations, strict=True)):
        planner.add(number, source, destination)
    plan = planner.finish()
    plan.skipped = list(planner.skipped)
    if whole and not plan.skipped and plan.footprint < 1024 * len(sources[0][0].parts):
        sources[0][0].last_plan = destinations[0][0].number, plan
    return plan


def _is_whole(selection: Selection) -> bool:
    return selection.part is None and not (selection.terms or selection.spans)


def plan_initiator(
    ours: Sequence[Selected],
    theirs: Sequence[Selected],
    putting: bool,
    limits: Settings,
    budget: CheckBudget,
) -> tuple[TransferSide, list[Step], list[str]]:
    """Our side of a transfer with another node, that node's steps, and the names left out."""
    planner, steps = _Planner(limits, budget, len(ours)), []
    our_side, their_side = planner.sides if putting else planner.sides[::-1]
    for number, pair in enumerate(zip(ours, theirs, strict=True)):
        their_side.journal, before, selection = [], their_side.nbytes, pair[1][1]
        planner.add(number, *(pair if putting else pair[::-1]))
        if their_side.nbytes == before:  # Empty, or a repeat: only its token is left to be checked.
            steps.append(Step(Selection(0, selection.token)))
        else:
            parts = [part.position for part, _ in their_side.journal]
            steps.append(
                Step(selection, parts, [pattern.order for _, pattern in their_side.journal])
            )
    return planner.finish_side(our_side), steps, list(planner.skipped)


def plan_target(
    shapes: Sequence[RegionShape],
    steps: Sequence[Step],
    putting: bool,
    limits: Settings,
    budget: CheckBudget,
) -> TransferSide:
    """Our side of a transfer that another node has started. `putting` is as that node sees it."""
    planner = _Planner(limits, budget, len(steps))
    side = planner.destination if putting else planner.source
    for shape, step in zip(shapes, steps, strict=True):
        planner.add_step(side, shape, step)
    return planner.finish_side(side)


class _Planner:
    """The work of making one plan. `budget` is told of each step's cost before it is taken."""

    def __init__(self, limits: Settings, budget: CheckBudget, selections: int) -> None:
        self._limits, self._budget, self._many = limits, budget, selections > 1
        self.source = SideBuilder("source", limits.max_pieces, budget)
        self.destination = SideBuilder("destination", limits.max_pieces, budget)
        self.sides = self.source, self.destination
        self._patterns: dict[tuple[View, View, bool], tuple[Pattern, Pattern]] = {}
        #: The pairs that have been added, so that a repeat is skipped.
        self._seen: set[object] = set()
        self._parts = 0
        #: The names that only one side has. A dict serves as an ordered set.
        self.skipped: dict[str, None] = {}

    def add(self, number: int, source: Selected, destination: Selected) -> None:
        self._budget.spend(20_000 + _index_cost(source[1]) + _index_cost(destination[1]))
        try:
            if source[1].spans or destination[1].spans:
                self._add_bytes(source, destination)
            else:
                self._add_arrays(source, destination)
        except InvalidRequest as error:
            raise InvalidRequest(
                f"selection {number}: {error}" if self._many else str(error)
            ) from None
        self.source.check_size()
        self.destination.check_size()

    def add_step(self, side: SideBuilder, region: RegionShape, step: Step) -> None:
        self._budget.spend(20_000 + _index_cost(step.selection))
        if max(len(step.parts), len(step.orders)) > len(region.parts):
            raise InvalidRequest(f"{side.name}: the offer names parts that the region lacks")
        selection, positions, orders = step
        if selection.spans:
            self._add_spans(side, selected_parts(side.name, (region, selection)), selection.spans)
        elif len(positions) != len(orders) or max(positions, default=-1) >= len(region.parts):
            raise InvalidRequest(f"{side.name}: the offer names parts that the region lacks")
        else:
            self._add_views(side, selection, [region.parts[at] for at in positions], orders)
        side.check_size()

    def finish_side(self, side: SideBuilder) -> TransferSide:
        """One side alone, since the other is on another node."""
        if not side.nbytes:
            return TransferSide.empty()
        layout = side.finish()
        if side is self.destination:
            check_overlap(None, side, self._limits.max_pieces, self._budget)
        return TransferSide(layout, side.devices, side.mappings)

    def _add_arrays(self, source: Selected, destination: Selected) -> None:
        pairs, skipped = pair_parts(source, destination)
        self._count_parts(len(pairs) + len(skipped))
        self.skipped.update(dict.fromkeys(skipped))
        terms = source[1].terms, destination[1].terms
        known: dict[tuple[ArraySpec, ArraySpec], tuple[Pattern, Pattern]] = {}
        # Parts that may become grids move last, with like ones together, so that each kind of
        # weight in a model is one grid and all the plain ones share one table.
        later: dict[tuple[Pattern, Pattern], list[tuple[Part, Part]]] = {}
        for ours, theirs in pairs:
            specs = ours.spec, theirs.spec
            if specs not in known:
                self.source.check_size()
                self.destination.check_size()
                known[specs] = read, written = self._pair_patterns(ours, terms[0], theirs, terms[1])
                if self._suit_grids(read, written, len(pairs)):
                    later.setdefault((read, written), [])
            patterns = known[specs]
            identity = ours.alias, theirs.alias, patterns
            if patterns[0].nbytes and identity not in self._seen:  # Tied weights move once.
                self._seen.add(identity)
                if later and patterns in later:
                    later[patterns].append((ours, theirs))
                else:
                    self.source.add(ours, patterns[0])
                    self.destination.add(theirs, patterns[1])
        for patterns, alike in later.items():
            as_grids = self._suit_grids(*patterns, len(alike))
            for at, side in enumerate(self.sides):
                add = side.add_to_grid if as_grids else side.add
                for pair in alike:
                    add(pair[at], patterns[at])
                side.check_size()

    def _suit_grids(self, read: Pattern, written: Pattern, parts: int) -> bool:
        """A grid can be copied only to a grid or a long piece, so both sides go the same way."""
        return self.source.suits_a_grid(read, parts) or self.destination.suits_a_grid(
            written, parts
        )

    def _count_parts(self, count: int) -> None:
        """Empty and tied parts make no piece, but they take time to find that out."""
        self._parts += count
        if self._parts > self._limits.max_pieces:
            raise LimitExceeded(
                f"more parts are selected than max_pieces ({self._limits.max_pieces})"
            )
        self._budget.spend(2000 * count)

    def _pair_patterns(
        self, source: Part, source_terms: Sequence[Term], destination: Part, terms: Sequence[Term]
    ) -> tuple[Pattern, Pattern]:
        self._budget.spend(20_000)
        views = view_in("source", source, source_terms), self._written(destination, terms)
        check_alike(source, views[0].spec, destination, views[1].spec)
        key = *views, _SLOWNESS.get(source.label, 0) > _SLOWNESS.get(destination.label, 0)
        if key not in self._patterns:
            self._patterns[key] = paired_patterns(*key)
        return self._patterns[key]

    def _written(self, part: Part, terms: Sequence[Term]) -> View:
        """A view of the destination, in which no index may repeat."""
        view = view_in("destination", part, terms)
        if view.spec.nbytes:
            if view.positions and (twice := view.positions.repeated) is not None:
                raise InvalidRequest(f"destination: overlaps itself, since index {twice} repeats")
            self.destination.may_overlap_itself |= part.spec.may_alias
        return view

    def _add_bytes(self, source: Selected, destination: Selected) -> None:
        """One side has spans, so only the totals of bytes have to agree."""
        if (identity := (id(source[1]), id(destination[1]))) in self._seen:
            return
        self._seen.add(identity)
        begin = self.source.nbytes
        spans = source[1].spans or destination[1].spans or ()
        few_spans = all(it is None or len(it) <= _FEW_SPANS for it in spans)
        for side, selected in zip(self.sides, (source, destination), strict=True):
            parts, selection = selected_parts(side.name, selected), selected[1]
            if selection.spans:
                self._add_spans(side, parts, selection.spans)
            else:
                self._add_views(side, selection, parts, [b""] * len(parts), few_spans)
        if self.source.nbytes != self.destination.nbytes:
            raise InvalidRequest(
                f"source selects {self.source.nbytes - begin} bytes, "
                f"but destination selects {self.destination.nbytes - begin}"
            )

    def _add_views(
        self,
        side: SideBuilder,
        selection: Selection,
        parts: Sequence[Part],
        orders: Sequence[bytes],
        by_strides: bool = True,
    ) -> None:
        """An empty order of dimensions stands for row-major."""
        self._count_parts(len(parts))
        terms = selection.terms
        known: dict[tuple[ArraySpec, bytes], Pattern] = {}
        alike = groupby(zip(parts, orders, strict=True), key=lambda it: (it[0].spec, it[1]))
        for (spec, order), group in alike:
            run = [part for part, _ in group]
            if (pattern := known.get((spec, order))) is None:
                side.check_size()
                self._budget.spend(10_000)
                part, writing = run[0], side is self.destination
                view = self._written(part, terms) if writing else view_in(side.name, part, terms)
                axes = range(len(view.spec.shape))
                if order and sorted(order) != list(axes):
                    raise InvalidRequest(f"{side.name} {part}: the offer misorders its dimensions")
                pattern = known[spec, order] = Pattern(view, order or axes)
            if pattern.nbytes:
                as_grid = side.suits_a_grid(pattern, len(run), by_strides)
                add = side.add_to_grid if as_grid else side.add
                for part in run:
                    add(part, pattern)

    def _add_spans(self, side: SideBuilder, parts: Sequence[Part], spans: Spans) -> None:
        name, (offsets, lengths, chosen) = side.name, spans
        if chosen is None and len(parts) != 1:
            raise InvalidRequest(
                f"{name} spans: `parts` is needed to choose among {len(parts)} parts"
            )
        try:
            which, offsets, lengths = np.broadcast_arrays(
                0 if chosen is None else chosen, offsets, lengths
            )
        except ValueError:
            raise InvalidRequest(
                f"{name} spans: {len(offsets)} offsets, {len(lengths)} lengths "
                f"and {0 if chosen is None else len(chosen)} parts do not go together"
            ) from None
        if not len(which):
            return
        self._budget.spend(8 * len(which))
        # A single part number has been broadcast, and need not be looked at for every span.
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

    def finish(self) -> Plan:
        source, destination = self.source, self.destination
        if not source.nbytes:
            return Plan(TransferSide.empty(), TransferSide.empty())
        if len(source.devices) + len(destination.devices) > 2 * self._limits.max_parts:
            raise LimitExceeded("the selections change device more often than max_parts allows")
        read, written = source.finish(), destination.finish()
        check_overlap(source, destination, self._limits.max_pieces, self._budget)
        self._budget.spend(2000 * (len(source.devices) + len(destination.devices)))
        plan = Plan(
            TransferSide(read, source.devices, source.mappings),
            TransferSide(written, destination.devices, destination.mappings),
        )
        _ = plan.segments  # Worked out here, since there may be too many for the loop.
        return plan


def paired_patterns(
    source: View, destination: View, slower_source: bool
) -> tuple[Pattern, Pattern]:
    """Any order of dimensions pairs the same elements, so take one that gives long pieces."""

    def in_order_of(view: View) -> tuple[Pattern, Pattern]:
        strides = view.spec.strides
        order = sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
        return Pattern(source, order), Pattern(destination, order)

    patterns = in_order_of(destination)
    if slower_source and patterns[0].length < patterns[1].length and patterns[0].is_regular:
        return max(patterns, in_order_of(source), key=lambda pair: pair[0].length)
    return patterns


def _index_cost(selection: Selection) -> int:
    """Of the passes over an index array that look for repeats."""
    return sum(8 * len(it.values) for it in selection.terms if isinstance(it, Positions))


def view_in(name: str, part: Part, terms: Sequence[Term]) -> View:
    try:
        return view_of(part.spec, terms)
    except InvalidRequest as error:
        raise InvalidRequest(f"{name} {part}, {error}") from None


def footprint(selections: Sequence[Selection]) -> int:
    """About how much of the daemon's memory they take."""
    arrays = {
        id(array): array.nbytes
        for it in selections
        for array in it.spans or (term.values for term in it.terms if isinstance(term, Positions))
        if array is not None
    }
    return sum(arrays.values()) + sum(200 + 64 * len(it.terms) for it in selections)
