"""Apply an index to an array's form as PyTorch does, checking every position."""

from collections.abc import Iterable
from functools import cached_property
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpuferry._shared.array_spec import ArraySpec, spec_of
from gpuferry.errors import InvalidRequest, LimitExceeded
from gpuferry.v1 import memory_pb2 as pb
from gpuferryd.core.planning.layout import Integers
from gpuferryd.runtime.checks import CheckBudget

_PACKINGS: dict[str, np.dtype[np.integer[Any]]] = {
    "packed16": np.dtype("<u2"),
    "packed32": np.dtype("<i4"),
    "packed64": np.dtype("<i8"),
}


def integers(message: pb.Integers, what: str, limit: int, budget: CheckBudget) -> Integers:
    fields = message.ListFields()
    if not fields:
        return np.zeros(0, np.int64)
    packing, content = _PACKINGS.get(fields[0][0].name), fields[0][1]
    count, rest = divmod(len(content), packing.itemsize if packing is not None else 1)
    if rest or len(fields) > 1:
        raise InvalidRequest(f"{what}: needs exactly one field, holding whole integers")
    if count > limit:
        raise LimitExceeded(f"{what}: {count} entries exceed max_pieces ({limit})")
    budget.spend(count * (100 if packing is None else 8))
    if packing is None:
        return np.fromiter(content, np.int64, count)
    return np.frombuffer(content, packing)


class Positions:
    """An index array. What is learnt about it is kept, since it applies to many parts."""

    def __init__(self, values: Integers) -> None:
        self.values = values
        self.least, self.most = (int(values.min()), int(values.max())) if len(values) else (0, -1)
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
    """Part of an array: a strided form, one of whose dimensions may follow an index array."""

    offset: int
    spec: ArraySpec
    axis: int = -1
    positions: Positions | None = None


def slice_of(bounds: pb.Slice) -> slice:
    step = bounds.step if bounds.HasField("step") else 1
    if step < 1:
        raise InvalidRequest(f"index: a slice's step must be positive, not {step}")
    return slice(bounds.start, bounds.stop if bounds.HasField("stop") else None, step)


def terms_of(index: Iterable[pb.Index], limit: int, budget: CheckBudget) -> list[Term]:
    terms: list[Term] = []
    for term in index:
        kind = term.WhichOneof("kind")
        if kind == "at":
            terms.append(term.at)
        elif kind == "slice":
            terms.append(slice_of(term.slice))
        elif kind == "ellipsis" and ... not in terms:
            terms.append(...)
        elif kind == "array" and not any(isinstance(earlier, Positions) for earlier in terms):
            terms.append(Positions(integers(term.array, "index", limit, budget)))
        else:
            raise InvalidRequest(
                f"index: only one {kind} is allowed" if kind else "index: empty term"
            )
        if len(terms) > 64:
            raise InvalidRequest("index: more terms than any part has dimensions")
    return terms


def view_of(spec: ArraySpec, terms: list[Term]) -> View:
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
