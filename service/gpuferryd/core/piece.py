"""Recognise a transfer of one contiguous piece, which needs no plan and no NumPy."""

from typing import TypeAlias

from gpuferry.v1 import memory_pb2 as pb
from gpuferryd.core.regions import Part, Region

# A part, an offset, a size, and the shape (None for a span).
_Found: TypeAlias = tuple[Part, int, int, tuple[int, ...] | None]


def one_piece(
    source: Region, selected: pb.Selection, destination: Region, target: pb.Selection
) -> tuple[Part, int, Part, int, int] | None:
    """Source part and address, destination part and address, and size.

    Anything unusual or wrong gives None: the planner decides those, and words the errors.
    """
    ours, theirs = _find(source, selected), _find(destination, target)
    if ours is None or theirs is None:
        return None
    read, read_at, size, shape = ours
    written, written_at, other_size, other_shape = theirs
    if size != other_size or abs(read.alias + read_at - written.alias - written_at) < size:
        return None
    if shape is not None and other_shape is not None:
        if shape != other_shape or read.form.dtype != written.form.dtype:
            return None
        named = read.name != written.name and read.name and written.name
        if named and not (selected.HasField("part") or target.HasField("part")):
            return None
    return read, read.address + read_at, written, written.address + written_at, size


def _find(region: Region, selection: pb.Selection) -> _Found | None:
    parts, position = region.parts, selection.part
    if position >= len(parts) or (len(parts) > 1 and not selection.HasField("part")):
        return None
    part = parts[position]
    form = part.form
    if not (form.contiguous and form.nbytes):
        return None
    index, shape = selection.index, form.shape
    if selection.HasField("spans"):
        return None if index else _span(part, selection.spans)
    if len(index) > len(shape):
        return None
    offset, size, depth = 0, form.nbytes, 0
    for term in index[:]:
        kind, count = term.WhichOneof("kind"), shape[depth]
        size //= count
        depth += 1
        if kind == "at" and 0 <= (at := term.at) < count:
            offset += at * size
        elif kind == "slice" and depth == len(index) and not term.slice.HasField("step"):
            bounds = term.slice
            start, stop = bounds.start, bounds.stop if bounds.HasField("stop") else count
            if not 0 <= start < stop <= count:
                return None
            return (
                part,
                offset + start * size,
                (stop - start) * size,
                (stop - start, *shape[depth:]),
            )
        else:
            return None
    return part, offset, size, shape[depth:]


def _span(part: Part, spans: pb.Spans) -> _Found | None:
    offsets, lengths = spans.offsets, spans.lengths
    if spans.HasField("parts") or len(offsets.values) != 1 or len(lengths.values) != 1:
        return None
    if offsets.packed32 or offsets.packed64 or lengths.packed32 or lengths.packed64:
        return None
    offset, size = offsets.values[0], lengths.values[0]
    return (part, offset, size, None) if 0 <= offset < offset + size <= part.form.nbytes else None
