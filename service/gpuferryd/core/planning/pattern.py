"""A view as rows of equal pieces, wherever its part lies. Counts first and expands later."""

import math
from collections.abc import Sequence

import numpy as np

from gpuferryd.core.planning.layout import Int64, Integers
from gpuferryd.core.planning.views import View
from gpuferryd.runtime.checks import CheckBudget

_ZERO = np.zeros(1, np.int64)


class Pattern:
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
        self.low, self.high = view.offset + spec.low, view.offset + spec.high
        if view.positions is not None:
            stride, last = spec.strides[view.axis], spec.shape[view.axis] - 1
            lowest, highest = view.positions.least * stride, (view.positions.most - last) * stride
            self.low += lowest if stride > 0 else highest
            self.high += highest if stride > 0 else lowest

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
