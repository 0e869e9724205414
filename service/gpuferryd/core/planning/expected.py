"""Plan a transfer with another node whose region has not been described.

Asking for its shape would take a round trip. Instead the initiator lays out its own side, and says
what that looks like. The target pairs the two, and lays its side out in the initiator's order.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gpuferry._shared.array_spec import checked_spec
from gpuferry.errors import InvalidRequest
from gpuferryd.core.memory.regions import Part, RegionShape
from gpuferryd.core.planning.indexed import IndexedSide
from gpuferryd.core.planning.pairing import Selected, check_alike, pair_parts, selected_parts
from gpuferryd.core.planning.planner import view_in
from gpuferryd.core.planning.selection import Selection, Step
from gpuferryd.runtime.checks import CheckBudget


class Alike(NamedTuple):
    """Neighbouring parts from which an index selects the same dtype and shape."""

    parts: int
    dtype: str
    shape: tuple[int, ...]
    #: The dimensions from the slowest-moving to the fastest. Empty for row-major.
    order: bytes = b""


class Expected(NamedTuple):
    """What an initiator says of its own side, and which of the target's it wants."""

    #: A token, and perhaps a part.
    theirs: Selection
    #: None if its side is spans.
    kinds: Sequence[Alike] | None
    names: Sequence[str]


def kinds_of(side: str, selected: Selected, budget: CheckBudget, ordered: bool) -> list[Alike]:
    """Raises if the index does not fit. If `ordered`, each has the order of its memory."""
    shape, selection = selected
    runs = shape.alike if selection.part is None else [(1, selected_parts(side, selected)[0])]
    budget.spend(10_000 * len(runs))
    kinds = []
    for count, part in runs:
        spec = view_in(side, part, selection.terms).spec
        axes = range(len(spec.shape) if ordered else 0)
        order = sorted(axes, key=lambda axis: -abs(spec.strides[axis]))
        kinds.append(Alike(count, spec.dtype, spec.shape, bytes(order) * (order != list(axes))))
    return kinds


def kinds_of_indexed(side: IndexedSide) -> list[Alike]:
    """`kinds_of`, in row-major order, from what its form knows already."""
    parts, dtype, before, after = side.form.kind
    return [Alike(parts, dtype, (*before, side.count, *after))]


def names_of(selected: Selected) -> Sequence[str]:
    """Those by which its parts are paired, if they are."""
    return list(selected[0].by_name) if selected[1].part is None else ()


def step_in_order(selected: Selected, kinds: Sequence[Alike] | None) -> Step:
    """For the initiator's own side, whose `kinds` these are."""
    shape, selection = selected
    positions = range(len(shape.parts)) if selection.part is None else [selection.part]
    return Step(selection, positions, [it.order for it in kinds or () for _ in range(it.parts)])


def paired_step(shape: RegionShape, expected: Expected, putting: bool, budget: CheckBudget) -> Step:
    """For the target's side, which has this shape. `putting` is as the initiator sees it."""
    ours, name = (shape, expected.theirs), "destination" if putting else "source"
    if expected.kinds is None:
        positions = [part.position for part in selected_parts(name, ours)]
        return Step(expected.theirs, positions, [b""] * len(positions))
    budget.spend(3000 * sum(kind.parts for kind in expected.kinds) + 5000 * len(expected.kinds))
    specs, orders = [], list[bytes]()
    for kind in expected.kinds:
        specs += [checked_spec(kind.dtype, kind.shape)] * kind.parts
        orders += [kind.order] * kind.parts
    names = expected.names or [""] * len(specs)
    if len(names) != len(specs) or (expected.names and len(set(names) - {""}) != len(names)):
        raise InvalidRequest("the offer's names do not fit its parts")
    theirs = RegionShape(list(map(Part, range(len(specs)), names, specs))), Selection(0, "")
    positions = [0] * len(specs)
    pairs, _ = pair_parts(*((theirs, ours) if putting else (ours, theirs)))
    for source, destination in pairs:
        check_alike(source, source.spec, destination, destination.spec)
        far, near = (source, destination) if putting else (destination, source)
        positions[far.position] = near.position
    return Step(expected.theirs, positions, orders)
