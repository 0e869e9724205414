"""Copy many pieces of host memory with no Python per piece and without the GIL.

Memory is viewed as a NumPy array whose row `i` is the `length` bytes from address `i`, so indexing
it with addresses is one `memmove` per piece inside NumPy, at any alignment.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Int64: TypeAlias = NDArray[np.int64]

#: The whole address space, so that `MEMORY[address : address + size]` views any bytes. Assigning
#: to such a slice takes half the time of `ctypes.memmove`, but keeps the GIL.
MEMORY = memoryview((ctypes.c_char * (1 << 56)).from_address(0)).cast("B")

# For a piece of at least this size, a `memmove` call from Python is quicker than a second copy.
_LARGE = 64 << 10
# When both sides are scattered, NumPy copies through a temporary array of this size. It is small
# enough to stay in a cache, and large enough that threads seldom compete for the GIL.
_BOUNCE = 2 << 20
# With up to this many different lengths, the pieces of each length are copied together.
_FEW_LENGTHS = 8


def address_of(view: memoryview) -> int:
    """Of the first byte of a view that may be written."""
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def copy_pieces(
    reads: Int64, writes: Int64, lengths: Int64, packed_source: bool, packed_end: bool
) -> None:
    """Copy `lengths[i]` bytes from address `reads[i]` to address `writes[i]`, for every `i`.

    `packed_source` and `packed_end` promise that the pieces lie end to end at the source and at the
    destination respectively, which allows a faster copy.
    """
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
    # Split each remaining piece into the powers of two that add up to its length. That leaves at
    # most sixteen different lengths, and all pieces of one length are copied together.
    for bit in range(_LARGE.bit_length() - 1):
        having = np.flatnonzero(lengths & (1 << bit))
        if len(having):
            done = lengths[having] >> (bit + 1) << (bit + 1)
            _copy_equal(reads[having] + done, writes[having] + done, 1 << bit)


def _copy_equal(
    reads: Int64, writes: Int64, length: int, packed_source: bool = False, packed_end: bool = False
) -> None:
    if len(reads) <= 4:
        _copy_each(reads, writes, length)
        return
    source, read_rows = _rows(reads, length)
    destination, write_rows = _rows(writes, length)
    # Where the two views overlap, NumPy copies twice, which costs large pieces more than calls do.
    if length < _LARGE or not np.may_share_memory(source, destination):
        if packed_end:
            rows, askew = np.divmod(read_rows, length)
            # `take` needs no temporary array, but works only if the pieces are whole lengths apart.
            if not askew.any():
                source[::length].take(rows, 0, destination[::length], "clip")
                return
        if packed_source:
            destination[write_rows] = source[::length]
            return
    if length >= _LARGE:
        _copy_each(reads, writes, length)
        return
    reads, writes = read_rows, write_rows
    step = _BOUNCE // length
    for at in range(0, len(reads), step):
        if packed_end:
            destination[::length][at : at + step] = source[reads[at : at + step]]
        else:
            destination[writes[at : at + step]] = source[reads[at : at + step]]


def _copy_each(reads: Int64, writes: Int64, length: int) -> None:
    for read, write in zip(reads.tolist(), writes.tolist(), strict=True):
        ctypes.memmove(write, read, length)


def _rows(addresses: Int64, length: int) -> tuple[NDArray[np.uint8], Int64]:
    """View memory as overlapping rows of `length` bytes. Returns that, and each address's row."""
    low, high = int(addresses.min()), int(addresses.max())
    return array_at(low, "|u1", (high - low + 1, length), (1, 1)), addresses - low


def array_at(address: int, kind: str, shape: Sequence[int], strides: Sequence[int]) -> NDArray[Any]:
    """View raw memory as an array. `kind` is a type string of NumPy's array interface."""
    interface = {
        "version": 3,
        "typestr": kind,
        "data": (address, False),
        "shape": tuple(shape),
        "strides": tuple(strides),
    }
    return np.asarray(_Memory(interface))


class _Memory:
    """Presents raw addresses to NumPy as an array. It owns no memory."""

    def __init__(self, interface: dict[str, object]) -> None:
        self.__array_interface__ = interface
