"""Name some of a region's bytes. The daemon checks them against the region."""

import itertools
import operator
from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, TypeAlias, overload

import numpy as np

from gpuferry._memory.index_shape import indexed_shape, shown_term, unpacked
from gpuferry._shared import compact
from gpuferry._shared.array_spec import MOST_INDICES, MOST_TERMS, spec_of
from gpuferry.errors import InvalidRequest
from gpuferry.v1 import memory_pb2 as pb

_MOST = (1 << 63) - 1
_ndarray, _INT64, _ALL = np.ndarray, np.dtype(np.int64), slice(0, None, 1)
# Up to this many indices go as they are, since packing them takes longer than sending them.
_FEW_INDICES = 2048
_new, _largest = object.__new__, np.maximum.reduce
_UNSIGNED = {_INT64: np.dtype(np.uint64), np.dtype(np.int32): np.dtype(np.uint32)}
_WIDTHS = compact.PACKED_WIDTHS
_pack_piece, _serials = compact.PIECE_VALUES.pack, itertools.count(1)

# The ways to pack an index array, narrowest first: the field of `pb.Integers`, its dtype, and the
# range of values that it holds.
_PACKINGS = tuple(
    (field, dtype, np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
    for field, dtype in compact.PACKED_DTYPES.items()
)

# A field of `pb.Integers`, and its bytes.
_Packed: TypeAlias = tuple[str, compact.Bytes]
_Term: TypeAlias = int | slice | _Packed | None  # None is the ellipsis.
# The offsets, lengths and parts that were given to `spans`.
_Spans: TypeAlias = tuple[int | _Packed, int | _Packed, int | _Packed | None]
# A part's position, an offset, a length, and the dtype and shape (None for a span).
_Piece: TypeAlias = tuple[int, int, int, tuple[str, tuple[int, ...]] | None]
#: A selection as a compact frame needs it. Three things, in a plain tuple since that is quickest:
#: - What it has in common with others like it: its region's serial number, and then either its
#:   part's position for a piece, or its packed form and an index's size.
#: - What the other side must match: a piece's size with its dtype and shape, or a count of indices.
#: - Its values: a piece's packed offset and size, or its index array.
Compact: TypeAlias = tuple[tuple[Any, ...], Any, compact.Bytes]


@dataclass(frozen=True)
class Part:
    """One array of a region."""

    #: None unless the region was made from a dict.
    name: str | None
    dtype: str
    shape: tuple[int, ...]
    #: In bytes.
    strides: tuple[int, ...]
    #: "cpu", "file", or "cuda:N" as the region's owner counts.
    device: str

    @classmethod
    def decode(cls, part: pb.Part) -> "Part":
        return cls(
            part.name or None, part.dtype, tuple(part.shape), tuple(part.strides), part.device
        )


class Selection:
    """Bytes of a region, as a side of `put` or `get`.

    It holds its own copy of any index array, can be used again and again, and needs no closing.
    """

    _spans: _Spans | None = None

    def __init__(
        self,
        region: "Selectable",
        part: int | None = None,
        index: tuple[_Term, ...] = (),
        spans: _Spans | None = None,
        compact: Compact | None = None,
    ) -> None:
        self.region, self._part, self._index = region, part, index
        #: Set if this is known to be one contiguous piece, or if its index ends in an array and is
        #: plain enough. It can then travel in a compact frame.
        self.compact, self._spans = compact, spans

    @property
    def shape(self) -> tuple[int, ...] | None:
        """What it selects in each part, or None if they differ. Spans count as one row of bytes."""
        if self._spans:
            given = (unpacked(it) for it in self._spans if it is not None)
            _, lengths, *_ = np.broadcast_arrays(*given)
            return (int(lengths.sum(dtype=np.int64)),)
        shapes = {indexed_shape(it, self._index) for it in {part.shape for part in self._parts()}}
        return shapes.pop() if len(shapes) == 1 else None

    def _parts(self) -> tuple[Part, ...]:
        parts = self.region.parts
        return parts if self._part is None else (parts[self._part],)

    def __repr__(self) -> str:
        parts = self._parts()
        what = (
            f"{len(parts)} parts" if self._part is None else f"part {parts[0].name or self._part!r}"
        )
        if self._spans:
            what = "spans({}, {}) of {}".format(*map(shown_term, self._spans[:2]), what)
        elif self._index:
            what = f"[{', '.join(map(shown_term, self._index))}] of {what}"
        try:
            shape = self.shape
        except (InvalidRequest, ValueError):  # A transfer of it would be refused.
            shape = None
        dtypes = "bytes" if self._spans else ", ".join(sorted({part.dtype for part in parts}))
        return f"<Selection {what}: {dtypes}{'' if shape is None else f', shape {shape}'}>"

    def lease(self, write: bool = False, transfers: int = 1, timeout: float | None = 60) -> Any:
        """A `Lease`, whose token reaches only this selection. In asyncio, await this call.

        Holders may put to it if `write` is set, and otherwise get from it. It ends once so many
        `transfers` have succeeded, or as soon as one fails, a holder dies or `timeout` passes.
        """
        return self.region._lease(self, write, transfers, timeout)

    def only_part(self) -> int | None:
        """The position of the one part that this touches, or None if it may touch several."""
        which = self._spans and self._spans[2]
        if self._part is None and isinstance(which, int) and 0 <= which < len(self.region.parts):
            return which
        return self._part

    def strided_form(self) -> Hashable:
        """Equal for selections of the same bytes. None if it has spans or an index array."""
        if self._spans or any(type(it) is tuple for it in self._index):
            return None
        terms = ((it.start, it.stop, it.step) if type(it) is slice else it for it in self._index)
        return self.region.serial, self._part, *terms

    def encode(self, message: pb.Selection) -> int:
        """Fill in `message`, and return an upper bound on its serialized size."""
        region = self.region
        size = 128 + len(region.token) + 64 * len(self._index)
        if region.token:
            message.token = region.token
        else:
            message.region = region.number
        if self._part is not None:
            message.part = self._part
        for term in self._index:
            if type(term) is int:
                message.index.add().at = term
            elif isinstance(term, slice):
                bounds = message.index.add().slice
                bounds.start = term.start
                if term.stop is not None:
                    bounds.stop = term.stop
                if term.step != 1:
                    bounds.step = term.step
            elif isinstance(term, tuple):
                setattr(message.index.add().array, term[0], bytes(term[1]))
                size += len(term[1])
            else:
                message.index.add().ellipsis = True
        if self._spans:
            for name, numbers in zip(("offsets", "lengths", "parts"), self._spans, strict=True):
                if isinstance(numbers, int):
                    getattr(message.spans, name).values.append(numbers)
                elif numbers is not None:
                    setattr(getattr(message.spans, name), numbers[0], bytes(numbers[1]))
                    size += len(numbers[1])
        return size


class Indexable(Selection):
    """A selection of whole parts, which can be narrowed."""

    # Otherwise Python would iterate by indexing, for ever.
    __iter__: ClassVar[None] = None

    def __init__(self, region: "Selectable", position: int | None) -> None:
        super().__init__(region, position)
        # If this is one contiguous part, `_rows` is its first dimension, and `_row` holds what
        # `__getitem__` needs to make the piece for one row quickly.
        self._rows = 0
        self._piece: _Piece | None = None
        # The forms of `[array]` and of `[:, array]`.
        self._forms = _form(position, ()), _form(position, (-1,))
        self._few_indices = region.serial, self._forms[0], 8
        parts = region.parts
        # A piece pairs by position. So a whole region is one only if its single part has no name: a
        # named part must be paired with the other side's by that name, which the daemon does.
        if position is not None or (len(parts) == 1 and not parts[0].name):
            part = parts[position or 0]
            spec = spec_of(part.dtype, part.shape, part.strides)
            if spec.contiguous and spec.nbytes:
                self._piece = position or 0, 0, spec.nbytes, (spec.dtype, spec.shape)
                self.compact = _compact_piece(region, self._piece)
                self._rows = rows = spec.shape[0] if spec.shape else 0
                size, kind = spec.nbytes // max(rows, 1), (spec.dtype, spec.shape[1:])
                self._row = (region.serial, position or 0), (size, kind), size

    @overload
    def __getitem__(self, index: str) -> "Indexable": ...
    @overload
    def __getitem__(self, index: Any) -> Selection: ...
    def __getitem__(self, index: Any) -> Selection:
        """Index each part as PyTorch does: ints, slices, `...` and at most one 1-D array.

        A str chooses a region's part by its name instead.
        """
        # The two usual indices take the fewest steps. That includes spelling out the constructor,
        # whose call would take as long as all the rest.
        found: Compact
        if type(index) is int and 0 <= index < self._rows:
            common, extent, size = self._row
            found = common, extent, _pack_piece(index * size, size)
        elif (
            type(index) is _ndarray
            and index.dtype is _INT64
            and index.ndim == 1
            and 0 < (count := len(index)) <= MOST_INDICES
        ):
            if count <= _FEW_INDICES:
                index = "packed64", index.tobytes()
                found = self._few_indices, count, index[1]
            else:
                index = _narrowest(index)
                found = (self.region.serial, self._forms[0], _WIDTHS[index[0]]), count, index[1]
        elif isinstance(index, str) and self._part is None:
            return self.region.part(index)
        else:
            return self._select(tuple(map(_term, index if isinstance(index, tuple) else (index,))))
        it = _new(Selection)
        it.region, it._part, it._index, it.compact = self.region, self._part, (index,), found
        return it

    def _select(self, terms: tuple[_Term, ...]) -> Selection:
        region, found = self.region, None
        if terms and type(array := terms[-1]) is tuple:
            usual = len(terms) == 1 or (len(terms) == 2 and terms[0] is _ALL)
            form = self._forms[len(terms) - 1] if usual else self._form_of(terms[:-1])
            count = len(array[1]) // (width := _WIDTHS[array[0]])
            if form and count <= MOST_INDICES:
                found = (region.serial, form, width), count, array[1]
        elif piece := _narrowed(self._piece, terms):
            found = _compact_piece(region, piece)
        return Selection(region, self._part, terms, None, found)

    def _form_of(self, terms: tuple[_Term, ...]) -> bytes:
        """Empty unless each term is ":" or a position that counts from the start."""
        plain: list[Any] = [
            -1 if it is _ALL else it for it in terms if it is _ALL or _is_position(it)
        ]
        fits = len(plain) == len(terms) <= MOST_TERMS
        return _form(self._part, tuple(plain)) if fits else b""

    def spans(self, offsets: Any, lengths: Any, parts: Any = None) -> Selection:
        """Byte ranges of contiguous parts. Each argument is an array, or one int for all spans."""
        offset, length = _integers(offsets, "offsets"), _integers(lengths, "lengths")
        which, found = None if parts is None else _integers(parts, "parts"), None
        if self._piece and which is None and isinstance(offset, int) and isinstance(length, int):
            piece = self._piece[0], offset, length, None
            inside = 0 <= offset < offset + length <= self._piece[2]
            found = _compact_piece(self.region, piece) if inside else None
        return Selection(self.region, self._part, (), (offset, length, which), found)


def _compact_piece(region: "Selectable", piece: _Piece) -> Compact:
    position, offset, size, kind = piece
    return (region.serial, position), (size, kind), _pack_piece(offset, size)


def _is_position(term: _Term) -> bool:
    return type(term) is int and 0 <= term < 1 << 31


@lru_cache(maxsize=4096)
def _form(part: int | None, terms: tuple[int, ...]) -> bytes:
    return compact.pack_form((-1 if part is None else part, *terms))


def _narrowed(whole: _Piece | None, terms: tuple[_Term, ...]) -> _Piece | None:
    """The piece that an index selects from a contiguous part, if it plainly selects just one.

    Anything unusual or wrong gives None. The index is then sent as it is, for the daemon to work
    out or to refuse.
    """
    if whole is None or whole[3] is None or len(terms) > len(whole[3][1]):
        return None
    position, offset, size, (dtype, shape) = whole[0], 0, whole[2], whole[3]
    for depth, term in enumerate(terms, start=1):
        count, shape = shape[0], shape[1:]
        size //= count
        if isinstance(term, int) and -count <= term < count:
            offset += term % count * size
        elif isinstance(term, slice) and term.step == 1 and depth == len(terms):
            start, stop, _ = term.indices(count)
            offset, size, shape = (
                offset + start * size,
                (stop - start) * size,
                (stop - start, *shape),
            )
        else:
            return None
    return (position, offset, size, (dtype, shape)) if size > 0 else None


class Selectable(Indexable):
    """A region seen as a selection of all its parts. It is the base of every kind of region."""

    #: The daemon knows the caller's own region by `number`, and an opened one by `token`.
    number = 0
    token = ""
    token_bytes = b""

    def __init__(self, parts: tuple[Part, ...], ties: tuple[int | None, ...] = ()) -> None:
        #: For each part, the position of an earlier one that is the very same array.
        self.ties = ties or (None,) * len(parts)
        #: No other region of this process has the same.
        self.serial, self.parts = next(_serials), parts
        super().__init__(self, None)
        self._positions = {part.name: at for at, part in enumerate(parts) if part.name}

    @property
    def region(self) -> "Selectable":
        """The region itself.

        It is not stored, since a reference cycle would keep the region, and its memory, alive until
        the next garbage collection.
        """
        return self

    @region.setter
    def region(self, _: "Selectable") -> None: ...

    def part(self, key: str | int) -> Indexable:
        """One part, by name or position."""
        return Indexable(self, self._position(key))

    def _lease(
        self, selection: Selection, write: bool, transfers: int, timeout: float | None
    ) -> Any:
        raise InvalidRequest("lease: only a region's owner can make one")

    def _position(self, key: str | int) -> int:
        count = len(self.parts)
        if isinstance(key, str) and key in self._positions:
            return self._positions[key]
        if isinstance(key, int | np.integer) and -count <= key < count:
            return int(key) % count
        raise InvalidRequest(f"part: no part {key!r} among {count}")


def _term(term: Any) -> _Term:
    if term is ...:
        return None
    if not isinstance(term, slice):
        return _integers(term, "index")
    if term.start is None and term.stop is None and term.step is None:
        return _ALL
    try:
        start, stop, step = (
            default if bound is None else max(-_MOST, min(_MOST, operator.index(bound)))
            for bound, default in ((term.start, 0), (term.stop, None), (term.step, 1))
        )
    except TypeError:
        raise InvalidRequest(f"index: {term} must be made of integers") from None
    return slice(start, stop, step)


def _narrowest(array: Any) -> _Packed:
    """Pack a 1-D array of integers, which is not empty and whose values fit int64."""
    # Read as unsigned, a negative value is at least 2**31. So one pass shows both that there is
    # none, and how many bits the values need.
    unsigned = _UNSIGNED.get(array.dtype)
    if unsigned is not None and (most := int(_largest(array.view(unsigned)))) < 1 << 31:
        field, dtype, _, _ = _PACKINGS[most >= 1 << 16]
    else:
        least, most = int(array.min()), int(array.max())
        field, dtype = next((f, d) for f, d, low, high in _PACKINGS if low <= least and most < high)
    # Every byte saved here is saved again at each of the copies on the way to the daemon.
    return field, array.astype(dtype).data.cast("B")


def _integers(value: Any, what: str) -> int | _Packed:
    """Convert an integer to an int, or an array of integers to its narrowest packing."""
    if type(value) is int and -_MOST <= value <= _MOST:
        return value
    if type(value) is _ndarray and value.dtype is _INT64 and value.ndim == 1 and len(value):
        return ("packed64", value.tobytes()) if len(value) <= _FEW_INDICES else _narrowest(value)
    try:
        if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
            array = np.asarray(value)
        else:
            array = np.from_dlpack(value, device="cpu")
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise InvalidRequest(f"{what}: cannot be read as integers: {error}") from None
    if array.ndim > 1:
        raise InvalidRequest(f"{what}: an array must be 1-D, not of shape {array.shape}")
    if not array.size:
        return "packed16", b""
    # PyTorch reads a uint8 tensor as a mask, so it must not pass for positions either.
    if array.dtype.kind not in "iu" or (array.itemsize == 1 and "torch" in str(type(value))):
        kind = type(value).__name__ if array.dtype == object else array.dtype
        raise InvalidRequest(f"{what}: needs integers that fit 64 bits, not {kind} (nor a mask)")
    if array.dtype.kind == "u" and array.itemsize == 8 and (most := int(array.max())) > _MOST:
        raise InvalidRequest(f"{what}: {most} is out of range")
    if not array.ndim:
        return int(array)
    field, packed = _narrowest(array)
    return field, bytes(packed)
