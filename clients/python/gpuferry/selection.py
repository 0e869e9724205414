"""Name some of a region's bytes. The daemon checks them against the region."""

import operator
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from gpuferry.errors import InvalidRequest
from gpuferry.v1 import memory_pb2 as pb

_MOST = (1 << 63) - 1

_Term: TypeAlias = int | slice | pb.Integers | None  # None is the ellipsis.
_Spans: TypeAlias = tuple[int | pb.Integers, int | pb.Integers, int | pb.Integers | None]


@dataclass(frozen=True)
class Part:
    """One array of a region."""

    #: None unless the region was made from a dict.
    name: str | None
    dtype: str
    shape: tuple[int, ...]
    #: In bytes.
    strides: tuple[int, ...]
    #: "cpu", or "cuda:N" as the region's owner counts.
    device: str

    @classmethod
    def decode(cls, part: pb.Part) -> "Part":
        return cls(
            part.name or None, part.dtype, tuple(part.shape), tuple(part.strides), part.device
        )


class Selection:
    """Bytes of a region, as a side of `put` or `get`. It holds its own copy of any index array."""

    __slots__ = ("_index", "_part", "_spans", "region")

    def __init__(
        self,
        region: "Selectable",
        part: int | None = None,
        index: tuple[_Term, ...] = (),
        spans: _Spans | None = None,
    ) -> None:
        self.region, self._part, self._index, self._spans = region, part, index, spans

    def encode(self, message: pb.Selection) -> None:
        region = self.region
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
            elif isinstance(term, pb.Integers):
                message.index.add().array.CopyFrom(term)
            else:
                message.index.add().ellipsis = True
        if self._spans:
            for name, numbers in zip(("offsets", "lengths", "parts"), self._spans, strict=True):
                if isinstance(numbers, int):
                    getattr(message.spans, name).values.append(numbers)
                elif numbers is not None:
                    getattr(message.spans, name).CopyFrom(numbers)


class Indexable(Selection):
    """A selection of whole parts, which can be narrowed."""

    __slots__ = ()
    # Otherwise Python would iterate by indexing, for ever.
    __iter__: ClassVar[None] = None

    def __getitem__(self, index: Any) -> Selection:
        """Index each part as PyTorch does: ints, slices, `...` and at most one 1-D array."""
        if type(index) is int and -_MOST <= index <= _MOST:
            return Selection(self.region, self._part, (index,))
        terms = index if isinstance(index, tuple) else (index,)
        return Selection(self.region, self._part, tuple(map(_term, terms)))

    def spans(self, offsets: Any, lengths: Any, parts: Any = None) -> Selection:
        """Byte ranges of contiguous parts. Each argument is an array, or one int for all spans."""
        which = None if parts is None else _integers(parts, "parts")
        spans = _integers(offsets, "offsets"), _integers(lengths, "lengths"), which
        return Selection(self.region, self._part, (), spans)


class Selectable(Indexable):
    """A region, the caller's own or another's."""

    #: One of these two names it to the daemon.
    number = 0
    token = ""

    def __init__(self, parts: tuple[Part, ...]) -> None:
        super().__init__(self)
        self.parts = parts
        self._positions = {part.name: at for at, part in enumerate(parts) if part.name}

    def part(self, key: str | int) -> Indexable:
        """One part, by name or position."""
        return Indexable(self, self._position(key))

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
    try:
        start, stop, step = (
            default if bound is None else max(-_MOST, min(_MOST, operator.index(bound)))
            for bound, default in ((term.start, 0), (term.stop, None), (term.step, 1))
        )
    except TypeError:
        raise InvalidRequest(f"index: {term} must be made of integers") from None
    return slice(start, stop, step)


def _integers(value: Any, what: str) -> int | pb.Integers:
    if type(value) is int and -_MOST <= value <= _MOST:
        return value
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
        return pb.Integers()
    # PyTorch reads a uint8 tensor as a mask, so it must not pass for positions either.
    if array.dtype.kind not in "iu" or str(getattr(value, "dtype", "")) == "torch.uint8":
        kind = type(value).__name__ if array.dtype == object else array.dtype
        raise InvalidRequest(f"{what}: needs integers that fit 64 bits, not {kind} (nor a mask)")
    least, most = int(array.min()), int(array.max())
    if most > _MOST:
        raise InvalidRequest(f"{what}: {most} is out of range")
    if not array.ndim:
        return most
    if least >= -(1 << 31) and most < 1 << 31:
        return pb.Integers(packed32=array.astype("<i4", copy=False).tobytes())
    return pb.Integers(packed64=array.astype("<i8", copy=False).tobytes())
