"""Plan `region[:, indices]` with almost no work, by keeping all that the indices do not change.

A server moves other blocks of the same KV cache every time. Where the rows lie, how long a block
is, and whether two regions match or overlap depend only on the *form* of the index: the part, and
the terms before the array. That is worked out once. What is left is to check the array itself.

Nothing here raises. Whatever is unusual or wrong gives None, and the planner then takes the same
selections, and plans them or words the refusal.
"""

import copy
import itertools
import struct
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuferry._shared.array_spec import INDEX_DTYPES, MOST_INDICES, MOST_TERMS, ArraySpec, spec_of
from gpuferry.errors import InvalidRequest
from gpuferryd.core.memory.device import Device, Gpu
from gpuferryd.core.memory.regions import Part, RegionShape
from gpuferryd.core.planning.plan import Int64, Integers, Layout, Plan, Runs, TransferSide
from gpuferryd.core.planning.selection import Selection
from gpuferryd.core.planning.views import Positions, Term, view_of

#: Up to this many indices, Python checks them sooner than NumPy would.
FEW_INDICES = 64
_MOST_ROWS, _MOST_FORMS, _MOST_PARTNERS = 2048, 4096, 64
#: Past this size it pays to let the planner merge neighbouring pieces for a copy engine or a NIC.
#: Within a GPU one kernel moves any pieces at full speed, so there the size does not matter.
LARGEST_INDEXED = 4 << 20

# Read as unsigned, a negative index is simply too large.
_UNSIGNED: dict[int, Any] = {2: "H", 4: "I", 8: "Q"}
_ALL = slice(0, None, 1)


class Indexed(NamedTuple):
    """A selection whose last term is an index array. Nothing here has been checked."""

    region: int
    token: str
    #: The position of its part, then the terms before the array. Each is -1 for "all".
    form: tuple[int, ...]
    #: Packed, with `width` bytes each: 2 (unsigned), 4 or 8.
    indices: bytes
    width: int

    @classmethod
    def of(cls, selection: Selection) -> "Indexed | None":
        if not (selection.terms and isinstance(last := selection.terms[-1], Positions)):
            return None
        form = [-1 if selection.part is None else selection.part]
        for term in selection.terms[:-1]:
            if isinstance(term, int) and term >= 0:
                form.append(term)
            elif term == _ALL:
                form.append(-1)
            else:
                return None
        if len(last.values) > MOST_INDICES or len(form) > 1 + MOST_TERMS or max(form) >= 1 << 31:
            return None
        indices, width = last.values.tobytes(), last.values.itemsize
        return cls(selection.region, selection.token, tuple(form), indices, width)

    def selection(self) -> Selection:
        terms = *_terms(self.form), Positions(np.frombuffer(self.indices, INDEX_DTYPES[self.width]))
        return Selection(self.region, self.token, None if self.form[0] < 0 else self.form[0], terms)


def _terms(form: tuple[int, ...]) -> list[Term]:
    return [_ALL if term < 0 else term for term in form[1:]]


class Form:
    """Rows in which an index picks one piece: `length` bytes, `scale` * index bytes in."""

    _numbers = itertools.count(1)

    def __init__(
        self, parts: Sequence[Part], named: bool, offset: int, view: ArraySpec, axis: int
    ) -> None:
        """All parts have the same `view`, `offset` bytes in, whose dimension `axis` is indexed."""
        self.number, spec = next(self._numbers), parts[0].spec
        self.limit, self.scale = view.shape[axis], view.strides[axis]
        self.length = spec_of(view.dtype, view.shape[axis + 1 :], view.strides[axis + 1 :]).nbytes
        rows = np.array([part.address + offset for part in parts])
        for size, stride in zip(view.shape[:axis], view.strides[:axis], strict=True):
            rows = np.add.outer(rows, stride * np.arange(size)).ravel()
        self.addresses: Int64 = rows
        self.rows, self.first = len(rows), rows.item(0)
        self.mappings = {part.mapping for part in parts if part.mapping}
        self.device: Device = next(iter(self.mappings)).device
        #: Set by the GPU that keeps a copy of `addresses`: itself, and later that copy's address.
        self.table_on: Device | None = None
        self.table = 0
        #: How many parts it has, their dtype, and their shape before and after the array.
        self.kind = len(parts), view.dtype, view.shape[:axis], view.shape[axis + 1 :]
        self._names = [part.name for part in parts] if named else None
        # The range of aliases that each part stays within, in order.
        starts = np.sort([part.alias + offset for part in parts])
        self._lows, self._highs = starts + view.low, starts + view.high
        #: No byte lies in two of its pieces, unless an index repeats.
        self.disjoint = not spec.may_alias and bool((self._lows[1:] >= self._highs[:-1]).all())
        #: The numbers of forms to which it is known to be safe to copy this one.
        self.destinations: set[int] = set()

    def accepts(self, values: Sequence[int], writing: bool) -> bool:
        """Whether a few unsigned indices are all in range and, for `writing`, different."""
        return max(values) < self.limit and not (writing and len(set(values)) < len(values))

    def runs(self, indices: Iterable[int]) -> Runs:
        rows = (self.first,) if self.rows == 1 else self.addresses.tolist()
        return [(row + self.scale * at, self.length) for row in rows for at in indices]

    def pairs_with(self, other: "Form") -> bool:
        """Whether the planner would pair the same rows, and find their pieces alike."""
        by_name = self._names and other._names
        return self.kind == other.kind and (not by_name or self._names == other._names)

    def can_copy_to(self, other: "Form") -> bool:
        """Whether any indices in range will do, so long as the destination's do not repeat."""
        if other.number in self.destinations:
            return True
        if not (other.disjoint and self.pairs_with(other)):
            return False
        begun = other._lows.searchsorted(self._highs)
        if (begun > other._highs.searchsorted(self._lows, "right")).any():
            return False
        if len(self.destinations) >= _MOST_PARTNERS:
            self.destinations.clear()
        self.destinations.add(other.number)
        return True


class IndexedSide(TransferSide):
    """A form with its indices. It is cheap to make, and has a layout only if somebody asks."""

    device: Device
    unaddressable = None

    def __init__(self, form: Form, indices: bytes, width: int) -> None:
        self.form, self.indices, self.width, self.device = form, indices, width, form.device
        self.count = count = len(indices) // width
        self.pieces = count * form.rows
        self.nbytes = self.pieces * form.length
        self.mappings = form.mappings

    @property
    def devices(self) -> Sequence[tuple[int, Device]]:  # type: ignore[override]
        return ((0, self.device),)

    @property
    def footprint(self) -> int:
        return len(self.indices) + 48 * self.form.rows

    @property
    def values(self) -> Integers:
        return np.frombuffer(self.indices, INDEX_DTYPES[self.width])

    @cached_property
    def layout(self) -> Layout:  # type: ignore[override]
        form = self.form
        lengths, counts, firsts = np.array([[form.length], [self.count], [0]]).repeat(form.rows, 1)
        return Layout(form.addresses, lengths, counts, firsts, self.values, form.scale)

    def without_indices(self) -> "IndexedSide":
        """One that has the same sizes, for keeping."""
        kept = copy.copy(self)
        kept.indices = b""
        return kept

    def unpacker(self) -> Callable[[bytes], tuple[int, ...]]:
        """What turns packed indices like its own into numbers."""
        return struct.Struct(f"<{self.count}{_UNSIGNED[self.width]}").unpack

    def is_valid(self, writing: bool) -> bool:
        """Whether its indices are in range and, if they are for `writing`, all different."""
        if self.count <= FEW_INDICES:
            values = memoryview(self.indices).cast(_UNSIGNED[self.width]).tolist()
            return self.form.accepts(values, writing)
        positions = Positions(self.values)
        if positions.least < 0 or positions.most >= self.form.limit:
            return False
        return not writing or positions.repeated is None

    def may_be_a_slice(self) -> bool:
        """Whether its indices might count up by one, so that neighbouring pieces would merge."""
        values = memoryview(self.indices).cast(_UNSIGNED[self.width])
        return bool(values[-1] - values[0] == self.count - 1)

    def runs(self) -> Runs:
        return self.form.runs(memoryview(self.indices).cast(_UNSIGNED[self.width]))


class IndexedPlans:
    """Plans from the forms of all regions, which it owns. None means that the planner decides."""

    def __init__(self, max_pieces: int) -> None:
        self._max_pieces = max_pieces
        #: Each form is kept in its region's shape. This lists them, to bound how many there are.
        self._made: deque[tuple[weakref.ref[RegionShape], tuple[int, ...]]] = deque()

    def _find(self, shape: RegionShape, key: tuple[int, ...]) -> Form | None:
        if key in shape.forms:
            return shape.forms[key]
        if len(self._made) >= _MOST_FORMS:
            oldest, its_key = self._made.popleft()
            if owner := oldest():
                del owner.forms[its_key]
        form = shape.forms[key] = _form(shape, key)
        self._made.append((weakref.ref(shape), key))
        return form

    def _side(self, shape: RegionShape, selection: Indexed) -> IndexedSide | None:
        """Its indices have not been checked."""
        _, _, key, indices, width = selection
        if not (indices and (form := shape.forms.get(key) or self._find(shape, key))):
            return None
        side = IndexedSide(form, indices, width)
        return side if side.pieces <= self._max_pieces else None

    def unchecked(
        self, putting: bool, own: RegionShape, ours: Indexed, other: RegionShape, theirs: Indexed
    ) -> tuple[IndexedSide, IndexedSide] | None:
        """A source and a destination on this node, which will do if their indices are good."""
        near, far = self._side(own, ours), self._side(other, theirs)
        reads, writes = (near, far) if putting else (far, near)
        return (reads, writes) if reads and writes and self.match(reads, writes) else None

    @staticmethod
    def match(reads: IndexedSide, writes: IndexedSide) -> bool:
        """Whether they match, do not overlap, and have nothing to gain from the planner."""
        if reads.count != writes.count:
            return False
        if reads.device is not writes.device:
            if reads.nbytes > LARGEST_INDEXED or reads.may_be_a_slice() or writes.may_be_a_slice():
                return False
        elif reads.nbytes > LARGEST_INDEXED and not isinstance(reads.device, Gpu):
            return False
        return reads.form.can_copy_to(writes.form)

    def plan(
        self, putting: bool, own: RegionShape, ours: Indexed, other: RegionShape, theirs: Indexed
    ) -> Plan | None:
        """`unchecked`, and then the check of the indices."""
        if not (sides := self.unchecked(putting, own, ours, other, theirs)):
            return None
        reads, writes = sides
        return Plan(reads, writes) if reads.is_valid(False) and writes.is_valid(True) else None

    def unchecked_remote(
        self, own: RegionShape, ours: Indexed, other: RegionShape, theirs: Indexed
    ) -> tuple[IndexedSide, IndexedSide] | None:
        """Our side and that on another node, which match if their indices are good."""
        near, far = self._side(own, ours), self._side(other, theirs)
        if not (near and far and near.count == far.count):
            return None
        if near.nbytes > LARGEST_INDEXED and (near.may_be_a_slice() or far.may_be_a_slice()):
            return None
        # Tied parts move only once, which the planner sees to.
        return (near, far) if near.form.disjoint and near.form.pairs_with(far.form) else None

    def for_target(self, shape: RegionShape, ours: Indexed, putting: bool) -> IndexedSide | None:
        """`putting` is as the other node sees it."""
        side = self._side(shape, ours)
        return side if side and side.form.disjoint and side.is_valid(putting) else None


def _form(shape: RegionShape, key: tuple[int, ...]) -> Form | None:
    """It needs alike parts on one addressable device, and each piece to be contiguous."""
    whole, terms, axis = key[0] < 0, _terms(key), key[1:].count(-1)
    parts = shape.parts if whole else shape.parts[key[0] : key[0] + 1]
    if not 0 < len(parts) <= _MOST_ROWS or not (first := parts[0].mapping):
        return None
    spec = parts[0].spec
    alike = all(
        it.spec == spec and it.mapping and it.mapping.device is first.device for it in parts
    )
    if not (alike and first.device.addressable and len(terms) < len(spec.shape)):
        return None
    try:
        offset, view, *_ = view_of(spec, terms)
    except InvalidRequest:
        return None
    piece = spec_of(view.dtype, view.shape[axis + 1 :], view.strides[axis + 1 :])
    if not view.nbytes:
        return None
    rows = len(parts) * view.nbytes // (piece.nbytes * view.shape[axis])
    if not piece.contiguous or rows > _MOST_ROWS or view.shape[axis] >= 1 << 31:
        return None
    return Form(parts, whole and bool(shape.by_name), offset, view, axis)
