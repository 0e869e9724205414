"""Find the 16-bit words that differ between two versions of a span, and write them into a copy.

A delta is a list of 4-byte records: the distance from the previous record's word, and the new word.
A buffer of deltas begins with each span's size of delta, and then has room for each delta. A span
that has changed too much for its room has the size `TOO_LARGE`, and travels whole.
"""

import numpy as np
from numpy.typing import NDArray

from gpuferry.weights._buffers import Buffer, HostAccess
from gpuferry.weights._layout import Int64, Layout, aligned

TOO_LARGE = 0xFFFFFFFF
SIZE_BYTES = 4
# A delta has room for at most one changed word in 16. Beyond that, patching costs more than it
# saves.
_LEAST_SHRINKAGE = 8
# One word in so many always gets a record, so that every distance fits 16 bits.
_LONGEST_GAP = 1 << 15
_SAMPLE = 1 << 14
# A span of fewer bytes is sent sooner than it is compared and patched.
_SHORTEST_SPAN = 4 << 10


def buffer_bytes(layout: Layout, boxes: int) -> int:
    return _table_bytes(layout) + int(room_for(layout, layout.placement(boxes).nbytes))


def room_for(layout: Layout, nbytes: Int64 | int) -> Int64:
    """For the deltas of so many bytes of values. All spans get the same share, in whole records."""
    whole = layout.placement(layout.all_boxes).nbytes
    shrinkage = max(_LEAST_SHRINKAGE, -(-whole // max(1, layout.delta_bytes)))
    records: Int64 = np.asarray(nbytes) // (4 * shrinkage)
    return 4 * records


def _table_bytes(layout: Layout) -> int:
    return aligned(SIZE_BYTES * len(layout.span_lengths))


def offsets_of(layout: Layout, boxes: int, spans: Int64 | int) -> Int64:
    """Where the deltas of these spans lie in a buffer for these boxes."""
    return _table_bytes(layout) + room_for(layout, layout.placement(boxes).span_offsets[spans])


def sizes_in(deltas: Buffer) -> NDArray[np.uint32]:
    return np.asarray(deltas.region)[: _table_bytes(deltas.layout)].view("<u4")


def _records(deltas: Buffer, span: int, nbytes: int) -> NDArray[np.uint16]:
    start = int(offsets_of(deltas.layout, deltas.boxes, span))
    return np.asarray(deltas.region)[start : start + nbytes].view("<u2").reshape(2, -1)


def begin_encoding(deltas: Buffer, spans: Int64) -> list[int]:
    """Mark the spans to travel whole, and return those that are worth giving to `encode`."""
    sizes_in(deltas)[spans] = TOO_LARGE
    worthwhile: list[int] = spans[deltas.layout.span_lengths[spans] >= _SHORTEST_SPAN].tolist()
    return worthwhile


def encode(access: HostAccess, base: Buffer, target: Buffer, deltas: Buffer, span: int) -> None:
    old, new = access.read(base, span, 0), access.read(target, span, 1)
    sizes, room = sizes_in(deltas), room_for(deltas.layout, new.nbytes)
    # After full fine-tuning nearly every word differs, and a sample shows that at little cost.
    if np.count_nonzero(old[:_SAMPLE] != new[:_SAMPLE]) > _SAMPLE // 2:
        return
    changed = old != new
    changed[_LONGEST_GAP - 1 :: _LONGEST_GAP] = True
    if (nbytes := 4 * int(np.count_nonzero(changed))) <= room:
        at, (gaps, words) = np.flatnonzero(changed), _records(deltas, span, nbytes)
        gaps[:], words[:], sizes[span] = np.diff(at, prepend=0), new[at], nbytes


def patch(access: HostAccess, base: Buffer, target: Buffer, deltas: Buffer, span: int) -> None:
    """Raises `IndexError` or `ValueError` if the delta was being overwritten as it was fetched."""
    gaps, words = _records(deltas, span, sizes_in(deltas).item(span))
    access.patch(base, target, span, np.cumsum(gaps, dtype=np.int64), words)
