"""Random strided views, and what NumPy makes of copying between them."""

import math
from typing import NamedTuple

import numpy as np

from tests.support.hardware import Plain, View

DTYPES = "uint8", "int16", "int32", "int64", "complex128"


class Strided(NamedTuple):
    """A view of some memory. `end` is the offset past its last byte."""

    shape: tuple[int, ...]
    dtype: str
    offset: int
    strides: tuple[int, ...]
    end: int = 0

    def over(self, data):
        """In a NumPy array of bytes. Its elements are opaque, so that every NaN keeps its bits."""
        kind = f"V{np.dtype(self.dtype).itemsize}"
        return np.ndarray(self.shape, kind, data, self.offset, self.strides)

    def of(self, memory):
        """What a client registers."""
        if isinstance(memory, Plain):
            return self.over(memory.bytes).view(self.dtype)
        if memory.gpu is None:
            return memory.view(self.shape, self.dtype, self.offset, self.strides)
        return View(memory, self.offset, self.shape, self.dtype, self.strides)


def random_shape(random, elements):
    """One to five dimensions, with about so many elements, often in round numbers."""
    shares = random.dirichlet(np.ones(random.integers(1, 6)))
    sizes = [max(1, round(elements**share)) for share in shares]
    return tuple(n - n % 16 if n > 16 and random.random() < 0.5 else n for n in sizes)


def random_view(random, shape, dtype, start=0, expanded=False):
    """Permuted, padded, stepped, reversed and misaligned at random, from byte `start` on."""
    size = np.dtype(dtype).itemsize
    strides, reach = [0] * len(shape), size
    offset = start + -start % 16 + int(random.choice([0, 0, 0, size, 1]))
    first, rank = offset, len(shape)
    for axis in random.permutation(rank) if random.random() < 0.8 else reversed(range(rank)):
        if expanded and random.random() < 0.1:
            continue
        strides[axis] = reach * (2 if random.random() < 0.12 else 1)
        reach = strides[axis] * (shape[axis] + (random.random() < 0.15))
        if random.random() < 0.15:
            offset += (shape[axis] - 1) * strides[axis]
            strides[axis] *= -1
    return Strided(shape, dtype, offset, tuple(strides), first + reach)


def random_parts(random, elements):
    """The parts of a source and of a destination. Some are alike, as a model's layers are."""
    kinds = [
        (random_shape(random, random.choice([elements, elements, 20])), str(random.choice(DTYPES)))
        for _ in range(random.choice([1, 1, 3]))
    ]
    seeds, sides = random.integers(1 << 30, size=(2, len(kinds))), ([], [])
    for kind in random.integers(len(kinds), size=random.choice([1, 1, 2, 7])):
        for side, parts in enumerate(sides):
            start, again = parts[-1].end if parts else 0, np.random.default_rng(seeds[side, kind])
            parts.append(random_view(again, *kinds[kind], start, expanded=side == 0))
    return sides


def random_indices(random, shape):
    """An index for each side, with an array on one or both of them."""
    axis = random.integers(len(shape))
    count = math.ceil(shape[axis] * random.uniform(0.5, 1))
    terms = [random.integers(shape[axis], size=count), random.permutation(shape[axis])[:count]]
    if (plain := random.integers(4)) < 2:
        terms[plain] = slice(count)
    return [(*[slice(None)] * axis, term) for term in terms]
