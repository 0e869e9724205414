"""Where a publisher's boxes lie in a buffer, and how they are cut up to travel.

A buffer holds some of the boxes, end to end. Each box is cut into *spans*, which are compared and
patched one at a time, and consecutive spans form *chunks*, which are fetched one at a time. A set
of boxes or of chunks is an int with one bit for each.
"""

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuferry._shared.dtypes import itemsize
from gpuferry.v1.weights_pb2 import PublishedBox

Int64: TypeAlias = NDArray[np.int64]

ALIGNMENT = 256
LONGEST_SPAN = 4 << 20
#: The most room for one publisher's deltas on a node, unless it asks for another.
DELTA_BYTES = 1 << 30
_SHORTEST_CUT = 64 << 10
# With more chunks, relays start sooner, but the publisher has more messages to answer.
_CHUNKS = 32


class Placement(NamedTuple):
    """Where things lie in a buffer. Entries for what it has no room for mean nothing."""

    box_offsets: Int64
    span_offsets: Int64
    #: For each span, whether the buffer has room for it.
    has_span: NDArray[np.bool_]
    nbytes: int


class Layout:
    """Publishers and subscribers each work this out from the manifest, and so must agree on it."""

    def __init__(self, boxes: Sequence[PublishedBox], delta_bytes: int = DELTA_BYTES) -> None:
        self.delta_bytes = delta_bytes
        self.boxes, self.all_boxes = list(boxes), (1 << len(boxes)) - 1
        sizes = [aligned(bytes_of(it)) for it in self.boxes]
        self._sizes, total = np.array(sizes, np.int64), sum(sizes)
        cut = min(max(aligned(total // _CHUNKS), _SHORTEST_CUT), LONGEST_SPAN)
        spans = [
            (box, at, min(cut, size - at))
            for box, size in enumerate(sizes)
            for at in range(0, size, cut)
        ]
        self._span_boxes, self._span_starts, self.span_lengths = (
            np.array(spans, np.int64).reshape(-1, 3).T
        )
        starts = np.cumsum(self.span_lengths) - self.span_lengths
        self.chunk_bytes = max(-(-total // _CHUNKS), cut)
        firsts = np.flatnonzero(np.diff(starts // self.chunk_bytes, prepend=-1)).tolist()
        self._chunks = list(pairwise([*firsts, len(spans)]))
        #: For each chunk, the boxes that it has some of.
        self.chunk_boxes = [mask_of(self._span_boxes[a:b].tolist()) for a, b in self._chunks]
        self.placement = lru_cache(maxsize=64)(self._placement)

    def _placement(self, boxes: int) -> Placement:
        has_box = np.zeros(len(self.boxes), bool)
        has_box[list(bits_in(boxes))] = True
        offsets = np.cumsum(sizes := self._sizes * has_box) - sizes
        spans = offsets[self._span_boxes] + self._span_starts
        return Placement(offsets, spans, has_box[self._span_boxes], int(sizes.sum()))

    def spans_in(self, chunk: int, boxes: int) -> Int64:
        first, end = self._chunks[chunk]
        return first + np.flatnonzero(self.placement(boxes).has_span[first:end])


def bytes_of(box: PublishedBox) -> int:
    return math.prod(box.shape) * itemsize(box.dtype)


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def mask_of(positions: Iterable[int]) -> int:
    return sum(1 << it for it in set(positions))


def bits_in(mask: int) -> Iterator[int]:
    return (at for at, digit in enumerate(bin(mask)[:1:-1]) if digit == "1")


@lru_cache(maxsize=256)
def packed(mask: int) -> bytes:
    return zlib.compress(mask.to_bytes(-(-mask.bit_length() // 8), "little"))


def unpacked(data: bytes) -> int:
    return int.from_bytes(zlib.decompress(data), "little")
