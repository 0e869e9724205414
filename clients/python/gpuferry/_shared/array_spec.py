"""Describe how an array is laid out in memory, apart from its address."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from gpuferry._shared import dtypes
from gpuferry.errors import InvalidRequest

MAX_DIMENSIONS = 32
#: Every size and offset is less than this, so sums of a few of them cannot overflow 64 bits.
MAX_BYTES = 1 << 50
#: The most indices on a side that travel as one packed array. More would take the daemon's loop too
#: long to check, and would not fit the table that it keeps for them on a GPU.
MOST_INDICES = 1 << 16
#: The most terms that may come before such an array.
MOST_TERMS = 7
#: How an index array is packed, by the size of an index, narrowest first.
INDEX_DTYPES: dict[int, np.dtype[np.integer[Any]]] = {
    2: np.dtype("<u2"),
    4: np.dtype("<i4"),
    8: np.dtype("<i8"),
}


class ArraySpec:
    """A dtype, a shape and strides in bytes, with what follows from them. Make with `spec_of`."""

    def __init__(self, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
        self.dtype, self.shape, self.strides = dtype, shape, strides
        self.itemsize = dtypes.itemsize(dtype)
        self.nbytes = math.prod(shape) * self.itemsize
        steps = zip(shape, strides, row_major(shape, self.itemsize), strict=True)
        self.contiguous = not self.nbytes or all(n == 1 or a == b for n, a, b in steps)
        reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
        # The bytes touched lie in [low, high), counted from the first element.
        self.low = sum(r for r in reaches if r < 0) if self.nbytes else 0
        self.high = sum(r for r in reaches if r > 0) + self.itemsize if self.nbytes else 0

    @cached_property
    def may_alias(self) -> bool:
        """Whether two elements might share a byte. False is certain, but True is not."""
        reach = self.itemsize
        for stride, n in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if n > 1 and stride < reach:
                return True
            reach += (n - 1) * stride
        return False


_SPECS: WeakValueDictionary[object, ArraySpec] = WeakValueDictionary()


@lru_cache(maxsize=1024)
def spec_of(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> ArraySpec:
    """The one `ArraySpec` with these values. Equal specs can therefore be compared by identity."""
    return _SPECS.setdefault((dtype, shape, strides), ArraySpec(dtype, shape, strides))


def row_major(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """The strides, in bytes, of a contiguous array of this shape."""
    strides = []
    for n in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(n, 1)
    return tuple(reversed(strides))


def checked_spec(dtype: str, shape: Sequence[int], strides: Sequence[int] = ()) -> ArraySpec:
    """Check an untrusted description of an array, and return its spec. No strides is row-major."""
    if len(shape) > MAX_DIMENSIONS:
        raise InvalidRequest(f"shape: {len(shape)} dimensions; at most {MAX_DIMENSIONS} work")
    shape = tuple(shape)
    if any(n < 0 for n in shape):
        raise InvalidRequest(f"shape: {shape} has a negative size")
    if strides and len(strides) != len(shape):
        raise InvalidRequest(f"strides: {len(strides)} of them for {len(shape)} dimensions")
    size = dtypes.itemsize(dtype)
    spec = spec_of(dtype, shape, tuple(strides) or row_major(shape, size))
    if max(math.prod(n for n in shape if n) * size, spec.high - spec.low) >= MAX_BYTES:
        raise InvalidRequest(
            f"shape: {shape} with strides {spec.strides} is larger than any memory"
        )
    return spec
