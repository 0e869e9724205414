"""Apply an index to an array spec as PyTorch does, and cut the resulting view into pieces."""

import math
from collections.abc import Sequence
from functools import cached_property
from types import EllipsisType
from typing import NamedTuple, TypeAlias

import numpy as np

from gpuferry._shared.array_spec import ArraySpec, spec_of
from gpuferry._shared.grids import Axis, Grid
from gpuferry.errors import InvalidRequest
from gpuferryd.core.planning.plan import Int64, Integers
from gpuferryd.runtime.checks import CheckBudget

_ZERO = np.zeros(1, np.int64)
# Python looks at so many sooner than NumPy can be called.
_FEW_POSITIONS = 64


class Positions:
    """An index array. What is learnt about it is kept, since it applies to many parts."""

    def __init__(self, values: Integers) -> None:
        self.values = values
        if len(values) <= _FEW_POSITIONS:
            few = values.tolist()
            self.least, self.most = min(few, default=0), max(few, default=-1)
        else:
            self.least, self.most = int(values.min()), int(values.max())
        self._wrapped: tuple[int, Positions] | None = None

    def within(self, size: int, dimension: int) -> "Positions":
        """The same positions in a dimension of this size, none of them negative."""
        if self.least < -size or self.most >= size:
            raise _out_of_range(self.most if self.most >= size else self.least, dimension, size)
        if self.least >= 0:
            return self
        if self._wrapped is None or self._wrapped[0] != size:
            self._wrapped = size, Positions(self.values.astype(np.int64) % size)
        return self._wrapped[1]

    @cached_property
    def consecutive(self) -> bool:
        """Whether it counts up by one, and so is just a slice."""
        ends = len(self.values) and self.values.item(-1) - self.values.item(0)
        return len(self.values) < 2 or (
            ends == self.most - self.least == len(self.values) - 1
            and bool((self.values[1:] > self.values[:-1]).all())
        )

    @cached_property
    def repeated(self) -> int | None:
        """A position that occurs twice, if any does."""
        values = self.values.astype(np.intp, copy=False)  # NumPy is slow with narrower ones.
        if self.most < 32 * len(values):  # Marking is quicker than sorting, unless they are sparse.
            marks = np.zeros(self.most + 1, bool)
            marks[values] = True
            if np.count_nonzero(marks) == len(values):
                return None
        ordered = np.sort(values)
        twice = ordered[1:] == ordered[:-1]
        return int(ordered[twice.argmax()]) if twice.any() else None


Term: TypeAlias = int | slice | EllipsisType | Positions


class View(NamedTuple):
    """Part of an array: a strided array spec, one of whose dimensions may follow an index array."""

    offset: int
    spec: ArraySpec
    axis: int = -1
    positions: Positions | None = None


def view_of(spec: ArraySpec, terms: Sequence[Term]) -> View:
    """Raises if any position is out of range."""
    if not terms:
        return View(0, spec)
    spare = len(spec.shape) - len(terms) + (... in terms)
    if spare < 0:
        raise InvalidRequest(f"index: too many terms for a part of shape {spec.shape}")
    at = terms.index(...) if ... in terms else len(terms)
    full = [*terms[:at], *[slice(None)] * spare, *terms[at + 1 :]]
    offset, axis, positions = 0, -1, None
    shape: list[int] = []
    strides: list[int] = []
    for dimension, (term, size, stride) in enumerate(
        zip(full, spec.shape, spec.strides, strict=True)
    ):
        if isinstance(term, int):
            if not -size <= term < size:
                raise _out_of_range(term, dimension, size)
            offset += term % size * stride
            continue
        if isinstance(term, Positions):
            term = term.within(size, dimension)
            if not term.consecutive:
                axis, positions = len(shape), term
                shape.append(len(term.values))
                strides.append(stride)
                continue
            term = slice(term.least, term.most + 1)
        assert isinstance(term, slice)
        chosen = range(*term.indices(size))
        offset += chosen.start * stride
        shape.append(len(chosen))
        strides.append(stride * chosen.step if len(chosen) > 1 else stride)
    spec = spec_of(spec.dtype, tuple(shape), tuple(strides))
    return View(offset, spec, axis, positions) if spec.nbytes else View(0, spec)


def _out_of_range(position: int, dimension: int, size: int) -> InvalidRequest:
    return InvalidRequest(
        f"index: {position} is out of range for dimension {dimension} of size {size}"
    )


class Pattern:
    """A view as rows of equal pieces, counted from the start of its part.

    All parts with one array spec share it. Its pieces are counted when it is made, so that limits
    can be checked before `expand` spends memory on them.
    """

    #: Its position in its side's list of patterns, once it is in use.
    number = -1

    def __init__(self, view: View, order: Sequence[int]) -> None:
        """`order` lists the view's dimensions from the slowest-moving to the fastest."""
        spec = view.spec
        self.view, self.nbytes, self.length = view, spec.nbytes, spec.itemsize
        self.order = bytes(order)
        self._axes = [axis for axis in order if spec.shape[axis] > 1]
        while self._axes and self._axes[-1] != view.axis:
            if spec.strides[self._axes[-1]] != self.length:
                break
            self.length *= spec.shape[self._axes.pop()]
        self.pieces = self.nbytes // self.length
        #: Every byte lies in [low, high).
        self.low, self.high = view.offset + spec.low, view.offset + spec.high
        if view.positions is not None:
            stride, last = spec.strides[view.axis], spec.shape[view.axis] - 1
            lowest, highest = view.positions.least * stride, (view.positions.most - last) * stride
            self.low += lowest if stride > 0 else highest
            self.high += highest if stride > 0 else lowest

    @property
    def is_regular(self) -> bool:
        """Whether strides, and not only an index array, set its pieces apart."""
        return any(axis != self.view.axis for axis in self._axes)

    def grid(self) -> Grid:
        """Its pieces by their strides, with the start of its part as address 0."""
        view, axes = self.view, []
        for axis in self._axes:
            offsets = self._offsets([axis]).tobytes() if axis == view.axis else b""
            axes.append(Axis(view.spec.shape[axis], view.spec.strides[axis], offsets))
        return Grid(view.offset, tuple(axes), self.length)

    def expand(self, budget: CheckBudget) -> tuple[Int64, Integers, int]:
        """Offsets of the rows, those of the pieces in a row, and the scale of the latter."""
        view = self.view
        if not self._axes:
            return _ZERO, _ZERO, 1
        # Split the dimensions between rows and pieces so as to keep the tables small.
        sizes = [view.spec.shape[axis] for axis in self._axes]
        words, split = min(
            (8 * math.prod(sizes[:at]) + math.prod(sizes[at:]), at) for at in range(len(sizes))
        )
        budget.spend(10_000 + 2 * words)
        rows, columns = self._offsets(self._axes[:split]), self._axes[split:]
        if view.positions and columns == [view.axis]:
            return rows, view.positions.values, view.spec.strides[view.axis]
        return rows, self._offsets(columns), 1

    def _offsets(self, axes: list[int]) -> Int64:
        view, offsets = self.view, _ZERO
        for axis in axes:
            indexed = view.positions if axis == view.axis else None
            chosen = indexed.values if indexed else np.arange(view.spec.shape[axis])
            steps = np.multiply(chosen, view.spec.strides[axis], dtype=np.int64)
            offsets = steps if offsets is _ZERO else np.add.outer(offsets, steps).ravel()
        return offsets
