"""Copy many pieces of host memory with no Python per piece and without the GIL.

Memory is viewed as a NumPy array whose row `i` is the `length` bytes from address `i`, so indexing
it with addresses is one `memmove` per piece inside NumPy, at any alignment.
"""

import ctypes
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Int64: TypeAlias = NDArray[np.int64]

# From here on a piece is worth a call of its own.
_LARGE = 64 << 10
# Scattered on both sides, pieces pass through a buffer: small enough to stay in a cache, and large
# enough that threads seldom meet at the GIL.
_BOUNCE = 2 << 20
_FEW_LENGTHS = 8


def copy_pieces(
    reads: Int64, writes: Int64, lengths: Int64, packed_source: bool, packed_end: bool
) -> None:
    """A side is packed if its pieces lie end to end."""
    if (lengths == lengths[0]).all():
        _copy_equal(reads, writes, int(lengths[0]), packed_source, packed_end)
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
