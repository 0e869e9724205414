"""Copy many pieces of host memory with no Python per piece and without the GIL.

Memory is viewed as a NumPy array whose row `i` is the `length` bytes from address `i`, so indexing
it with addresses is one `memmove` per piece inside NumPy, at any alignment.
"""

import ctypes

import numpy as np
from numpy.typing import NDArray

from gpuferryd.core.layout import Cut, Int64, recut

# From here on a piece is worth a call of its own.
_LARGE = 64 << 10
# Scattered on both sides, pieces pass through a buffer: small enough to stay in a cache, and large
# enough that threads seldom meet at the GIL.
_BOUNCE = 2 << 20
_FEW_LENGTHS = 8


def copy_cut(source: Cut, destination: Cut) -> None:
    if source.pieces == 1 == destination.pieces:
        ctypes.memmove(destination.address, source.address, source.size)
        return
    (reads, read_edges), (writes, write_edges) = source.expand(), destination.expand()
    if len(reads) == 1:
        edges, reads = write_edges, write_edges[:-1] + reads
    elif len(writes) == 1:
        edges, writes = read_edges, read_edges[:-1] + writes
    elif np.array_equal(read_edges, write_edges):
        edges = read_edges
    else:
        edges = np.union1d(read_edges, write_edges)
        reads, writes = recut(reads, read_edges, edges)[0], recut(writes, write_edges, edges)[0]
    lengths = edges[1:] - edges[:-1]
    if (lengths == lengths[0]).all():
        _copy_equal(reads, writes, int(lengths[0]), source.pieces == 1, destination.pieces == 1)
    else:
        _copy_ragged(reads, writes, lengths)


def _copy_ragged(reads: Int64, writes: Int64, lengths: Int64) -> None:
    distinct = np.unique(lengths)
    if len(distinct) <= _FEW_LENGTHS:
        for length in distinct.tolist():
            chosen = lengths == length
            _copy_equal(reads[chosen], writes[chosen], length)
        return
    large = lengths >= _LARGE
    for piece in np.flatnonzero(large).tolist():
        ctypes.memmove(writes.item(piece), reads.item(piece), lengths.item(piece))
    reads, writes, lengths = reads[~large], writes[~large], lengths[~large]
    # Each length is a sum of powers of two, and there are only sixteen of those.
    for bit in range(_LARGE.bit_length() - 1):
        chosen = np.flatnonzero(lengths & (1 << bit))
        if len(chosen):
            done = lengths[chosen] >> (bit + 1) << (bit + 1)
            _copy_equal(reads[chosen] + done, writes[chosen] + done, 1 << bit)


def _copy_equal(
    reads: Int64, writes: Int64, length: int, packed_source: bool = False, packed_end: bool = False
) -> None:
    if length >= _LARGE or len(reads) <= 4:
        for read, write in zip(reads.tolist(), writes.tolist(), strict=True):
            ctypes.memmove(write, read, length)
        return
    source, reads = _rows(reads, length)
    destination, writes = _rows(writes, length)
    if packed_end:
        rows, askew = np.divmod(reads, length)
        if not askew.any():  # `take` needs no bounce, but only moves whole rows.
            source[::length].take(rows, 0, destination[::length], "clip")
            return
    if packed_source:
        destination[writes] = source[::length]
        return
    step = _BOUNCE // length
    for at in range(0, len(reads), step):
        if packed_end:
            destination[::length][at : at + step] = source[reads[at : at + step]]
        else:
            destination[writes[at : at + step]] = source[reads[at : at + step]]


def _rows(addresses: Int64, length: int) -> tuple[NDArray[np.uint8], Int64]:
    low, high = int(addresses.min()), int(addresses.max())
    memory = _Memory(
        {
            "version": 3,
            "typestr": "|u1",
            "data": (low, False),
            "shape": (high - low + 1, length),
            "strides": (1, 1),
        }
    )
    return np.asarray(memory), addresses - low


class _Memory:
    def __init__(self, interface: dict[str, object]) -> None:
        self.__array_interface__ = interface
