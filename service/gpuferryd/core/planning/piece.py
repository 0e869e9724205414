"""A transfer of one contiguous piece, which needs no NumPy to be checked."""

from gpuferry.errors import InvalidRequest
from gpuferryd.core.memory.device import Mapping
from gpuferryd.core.memory.regions import Part, Region
from gpuferryd.core.planning.layout import Layout
from gpuferryd.core.planning.plan import Plan, Segment


def checked_part(region: Region, position: int, offset: int, length: int) -> Part:
    """The part that holds a span."""
    if position >= len(region.parts):
        raise InvalidRequest(f"part: no part {position} among {len(region.parts)}")
    part = region.parts[position]
    if offset + length <= part.span:
        return part
    if part.span < 0:
        raise InvalidRequest(f"{part} is not contiguous")
    raise InvalidRequest(
        f"offset {offset} and length {length} are outside the {part.span} bytes of {part}"
    )


def piece_plan(
    source: Mapping, read_at: int, destination: Mapping, write_at: int, size: int
) -> Plan:
    segment = Segment(0, size, source.device, destination.device)
    return Plan(
        Layout.of(read_at, size), Layout.of(write_at, size), [segment], {source}, {destination}
    )
