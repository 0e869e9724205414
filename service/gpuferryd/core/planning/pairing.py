"""Decide which part of a source goes to which part of its destination."""

from collections.abc import Collection, Sequence
from typing import TypeAlias

from gpuferry._shared.array_spec import ArraySpec
from gpuferry.errors import InvalidRequest
from gpuferryd.core.memory.regions import Part, RegionShape
from gpuferryd.core.planning.selection import Selection

#: A selection, with the shape that its caller's rights show.
Selected: TypeAlias = tuple[RegionShape, Selection]

# A message shows so many of the names that one side lacks, and so much of each.
_EXAMPLES, _EXAMPLE_LENGTH = 3, 200


def selected_parts(name: str, selected: Selected) -> Sequence[Part]:
    region, selection = selected
    if selection.part is None:
        return region.parts
    if selection.part >= len(region.parts):
        raise InvalidRequest(f"{name}: no part {selection.part} among {len(region.parts)}")
    return [region.parts[selection.part]]


def pair_parts(
    source: Selected, destination: Selected
) -> tuple[list[tuple[Part, Part]], list[str]]:
    """By name if both sides are whole regions with names, and otherwise by position.

    Also returns the names that are skipped.
    """
    ours, theirs = selected_parts("source", source), selected_parts("destination", destination)
    sources, destinations = source[0].by_name, destination[0].by_name
    if not (sources and destinations and source[1].part is None and destination[1].part is None):
        if len(ours) != len(theirs):
            raise InvalidRequest(f"source has {len(ours)} parts, but destination has {len(theirs)}")
        return list(zip(ours, theirs, strict=True)), []
    pairs = [(part, destinations[part.name]) for part in ours if part.name in destinations]
    if len(pairs) == len(ours) == len(theirs):
        return pairs, []
    unread, unwritten = _unpaired(source[0], destinations), _unpaired(destination[0], sources)
    if (unread or unwritten) and not (source[1].skips_missing or destination[1].skips_missing):
        lacks = ("source", unwritten, len(theirs)), ("destination", unread, len(ours))
        raise _other_names(*lacks)
    return pairs, unread + unwritten


def check_alike(source: Part, read: ArraySpec, destination: Part, written: ArraySpec) -> None:
    """Raise unless what is selected from two paired parts has one dtype and one shape."""
    for what, a, b in ("dtype", read.dtype, written.dtype), ("shape", read.shape, written.shape):
        if a != b:
            raise InvalidRequest(
                f"source {source} has {what} {a}, but destination {destination} has {b}"
            )


def _unpaired(shape: RegionShape, others: Collection[str]) -> list[str]:
    """The names that the other side lacks. One that it has is enough for all that are tied."""
    paired = {(it.alias, it.spec) for it in shape.parts if it.mapping and it.name in others}
    return [
        it.name for it in shape.parts if it.name not in others and (it.alias, it.spec) not in paired
    ]


def _other_names(*lacks: tuple[str, list[str], int]) -> InvalidRequest:
    """For each side: its title, the names that it lacks, and how many the other side has.

    Seen together, the examples often show a prefix that one side adds.
    """
    faults, notes = [], []
    for (side, lacking, count), (other, _, _) in lacks, lacks[::-1]:
        if lacking:
            shown = [repr(name[:_EXAMPLE_LENGTH]) for name in lacking[:_EXAMPLES]]
            faults.append(
                f"{side}: has no part named {' or '.join(shown)} "
                f"(it lacks {len(lacking)} of the {other}'s {count} names)"
            )
        else:
            notes.append(f"{side}: lacks none of the {other}'s {count} names")
    return InvalidRequest("; ".join(faults + notes))
