"""Let the daemon see equal blocks of a large GPU buffer as rows that an index array picks.

The daemon plans an index array several times sooner than the same blocks as spans, and in a small
hand-off planning is most of the time. But an index needs a part whose rows are blocks, and the
blocks' size is not known when memory is registered. So a large buffer is registered once more for
each likely size, as further parts of the same region. They share its mapping, and copy nothing.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

import gpuferry
from gpuferry.nixl.memory import Key, OnGpu, Spans

_ROW_BYTES = [4096 << doublings for doublings in range(6)]
# An engine's cache is one large buffer, or a few.
_LEAST_BYTES, _MOST_BUFFERS = 64 << 20, 8
# Blocks of several rows lengthen the index, which pays only in a transfer of up to this size.
_SMALL_BYTES = 4 << 20
_MOST_INDICES = 1 << 16
_any_bits = np.bitwise_or.reduce


def with_rows(arrays: list[Any], keys: Sequence[Key]) -> list[Any] | dict[str, Any]:
    """What to register for these descriptors of GPU memory: their arrays, and any further parts."""
    views = {
        f"{part}/{row}": OnGpu(address, (length // row, row))
        for part, (_, _, address, length) in enumerate(keys if len(keys) <= _MOST_BUFFERS else ())
        if length >= _LEAST_BYTES
        for row in _ROW_BYTES
    }
    return {str(part): it for part, it in enumerate(arrays)} | views if views else arrays


def as_rows(ours: Any, theirs: Any) -> tuple[Any, Any] | None:
    """Index selections for two `Spans` that each lie in one region, if their blocks are rows."""
    length, count = ours.lengths, len(ours.offsets)
    if not (type(length) is type(ours.parts) is type(theirs.parts) is int and length):
        return None
    near, far = ours.registrations[ours.which], theirs.registrations[theirs.which]
    if not (near.region.parts[0].name and far.region.parts[0].name):
        return None
    # The lowest bit that is set in any of these is the longest row that they are all multiples of.
    bits = int(_any_bits(ours.offsets | theirs.offsets)) | length | _ROW_BYTES[-1]
    row = bits & -bits
    each = length // row
    if row < _ROW_BYTES[0] or count > _MOST_INDICES or (each > 1 and count * length > _SMALL_BYTES):
        return None
    try:
        here, there = near.part(f"{ours.parts}/{row}"), far.part(f"{theirs.parts}/{row}")
    except gpuferry.InvalidRequest:  # The blocks are in a smaller buffer.
        return None
    return here[_indices(ours, row, each)], there[_indices(theirs, row, each)]


def _indices(spans: Spans, row: int, each: int) -> Any:
    firsts = spans.offsets >> (row.bit_length() - 1)
    return firsts if each == 1 else np.add.outer(firsts, np.arange(each)).ravel()
