"""Convert whatever NIXL accepts as descriptors into tables of (address, length, device)."""

import enum
import sys
from collections.abc import Sequence
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuferry.nixl.errors import Missing, nixlInvalidParamError, nixlMismatchError

#: Integers, usually with one row or one entry for each descriptor.
Table: TypeAlias = NDArray[np.int64]


class nixl_mem_t(enum.IntEnum):
    """The kinds of memory that the adapter offers: the host's and a GPU's."""

    DRAM_SEG = 0
    VRAM_SEG = 1


_KINDS = {
    **dict.fromkeys(("DRAM", "cpu"), nixl_mem_t.DRAM_SEG),
    **dict.fromkeys(("VRAM", "cuda"), nixl_mem_t.VRAM_SEG),
}


def kind_named(name: str | None) -> nixl_mem_t:
    if name is None:
        raise nixlInvalidParamError("mem_type: needed, unless the descriptors are tensors")
    if name not in _KINDS:
        raise Missing(f"the memory type {name!r}, only DRAM and VRAM")
    return _KINDS[name]


def table_of(rows: Any, width: int) -> Table:
    """Copy rows of `width` integers into a table.

    A number that needs all 64 bits turns negative, and is later refused as lying outside any
    memory.
    """
    try:
        table = np.array(rows) if len(rows) else np.zeros((0, width), np.int64)
    except ValueError as error:
        raise nixlInvalidParamError(f"descriptors: {error}") from None
    if table.ndim != 2 or table.shape[1] != width or table.dtype.kind not in "iu":
        raise nixlInvalidParamError(
            f"descriptors: need N x {width} integers, not {table.shape} of {table.dtype}"
        )
    return table.astype(np.int64, copy=False)


def tensors_in(descs: Any) -> list[Any]:
    """The PyTorch tensors that were given as descriptors, or [] if anything else was given."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    if isinstance(descs, tensor):
        return [descs]
    return (
        list(descs)
        if isinstance(descs, Sequence) and descs and isinstance(descs[0], tensor)
        else []
    )


class DescriptorList:
    """Descriptors of one kind of memory, as a table of its own.

    Like NIXL's lists, it has no `len` and is true even when empty.
    """

    #: The length of one descriptor's tuple in NIXL's API.
    _WIDTH: ClassVar[int]

    def __init__(self, kind: nixl_mem_t, descs: Sequence[Any] | NDArray[Any] = ()) -> None:
        if not isinstance(descs, np.ndarray):
            if any(not isinstance(row, tuple) or len(row) != self._WIDTH for row in descs):
                raise nixlInvalidParamError(f"descriptors: need tuples of {self._WIDTH}")
            descs = [row[:3] for row in descs]
        self.kind, self.table = nixl_mem_t(kind), table_of(descs, 3)

    @classmethod
    def of(cls, descs: Any, mem_type: str | None) -> Self:
        """Convert tensors, tuples or an array. A list of this class is returned as it is."""
        if isinstance(descs, cls):
            return descs
        if not hasattr(descs, "__len__"):
            raise nixlInvalidParamError(f"a {type(descs).__name__} is no {cls.__name__}")
        if not (tensors := tensors_in(descs)):
            return cls(kind_named(mem_type), descs)
        descs = tensors
        if len({it.device for it in descs}) > 1 or not all(it.is_contiguous() for it in descs):
            raise nixlInvalidParamError("tensors: must be contiguous, and on one device")
        rows = [(it.data_ptr(), it.nbytes, it.device.index or 0) for it in descs]
        return cls(kind_named(descs[0].device.type), np.array(rows))

    def descCount(self) -> int:
        return len(self.table)

    def isEmpty(self) -> bool:
        return not len(self.table)

    def getType(self) -> nixl_mem_t:
        return self.kind

    def __getitem__(self, position: int) -> tuple[Any, ...]:
        return (*self.table[position].tolist(), b"")[: self._WIDTH]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DescriptorList) and serialize(self) == serialize(other)

    def __getattr__(self, name: str) -> Any:
        raise Missing(f"{type(self).__name__}.{name}")


class nixlXferDList(DescriptorList):
    """Descriptors of memory to transfer."""

    _WIDTH = 3


class nixlRegDList(DescriptorList):
    """Descriptors of memory to register. NIXL's fourth field is for storage, and is dropped."""

    _WIDTH = 4

    def trim(self) -> nixlXferDList:
        return nixlXferDList(self.kind, self.table)


_HEADERS = {
    b"gfdesc%c%c" % (letter, kind): (kind_of_list, kind)
    for letter, kind_of_list in zip(b"xr", (nixlXferDList, nixlRegDList), strict=True)
    for kind in nixl_mem_t
}


def serialize(descs: DescriptorList) -> bytes:
    for header, meaning in _HEADERS.items():
        if meaning == (type(descs), getattr(descs, "kind", None)):
            return header + descs.table.astype("<i8").tobytes()
    raise nixlInvalidParamError(f"a {type(descs).__name__} is no descriptor list")


def deserialize(data: bytes) -> DescriptorList:
    if (header := bytes(data[:8])) not in _HEADERS or (len(data) - 8) % 24:
        raise nixlMismatchError("these bytes are not from this adapter's get_serialized_descs")
    kind_of_list, kind = _HEADERS[header]
    return kind_of_list(kind, np.frombuffer(data, "<i8", offset=8).reshape(-1, 3))
