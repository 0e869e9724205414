"""Offer NIXL's descriptor lists, as tables of (address, length, device)."""

import io
import operator
import pickle
import pickletools
import sys
from collections.abc import Sequence
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuferry.nixl.constants import nixl_mem_t as nixl_mem_t
from gpuferry.nixl.errors import Missing, both, nixlMismatchError, nixlNotFoundError

#: Integers, usually with one row or one entry for each descriptor.
Table: TypeAlias = NDArray[np.int64]

KINDS = {
    "DRAM": nixl_mem_t.DRAM_SEG,
    "VRAM": nixl_mem_t.VRAM_SEG,
    "FILE": nixl_mem_t.FILE_SEG,
    "BLOCK": nixl_mem_t.BLK_SEG,
    "OBJ": nixl_mem_t.OBJ_SEG,
    "cpu": nixl_mem_t.DRAM_SEG,
    "cuda": nixl_mem_t.VRAM_SEG,
}


def kind_named(name: str | None) -> nixl_mem_t:
    if name is None:
        raise both(ValueError)("mem_type: needed, unless the descriptors are tensors")
    if name not in KINDS:
        raise both(KeyError, Missing)(f"the memory type {name!r}")
    return KINDS[name]


def table_of(rows: Any, width: int) -> Table:
    """Copy rows of `width` unsigned integers into a table.

    A number that needs all 64 bits turns negative, and is later refused as lying outside any
    memory.
    """
    if not isinstance(rows, np.ndarray):
        try:
            numbers = [operator.index(number) for row in rows for number in row]
            if min(numbers, default=0) < 0:
                raise OverflowError("one is negative")
            rows = np.array(numbers, np.uint64).reshape(len(rows), width)
        except (TypeError, ValueError, OverflowError) as error:
            raise both(RuntimeError)(f"descriptors: need unsigned integers: {error}") from None
    elif rows.shape[1:] != (width,) or rows.dtype.kind not in "iu" or rows.itemsize != 8:
        raise both(ValueError)(
            f"descriptors: need N x {width} of uint64 or int64, not {rows.shape} of {rows.dtype}"
        )
    table: Table = rows.astype(np.int64)
    return table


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


def as_bytes(text: Any, what: str) -> bytes:
    """Wherever NIXL takes a string, it takes bytes too."""
    if isinstance(text, str):
        return text.encode()
    if not isinstance(text, bytes | bytearray | memoryview):
        raise TypeError(f"{what}: must be bytes or a str, not {type(text).__name__}")
    return bytes(text)


class DescriptorList:
    """Descriptors of one kind of memory.

    Like NIXL's lists, it has no `len` and is true even when empty. A `table` that has been
    taken never changes, so whoever keeps it need not copy it.
    """

    #: The length of one descriptor's tuple in NIXL's API.
    _WIDTH: ClassVar[int]
    #: Somebody may hold the table, so it must be copied before it is changed.
    _taken = True

    def __init__(
        self, type: Any = None, descs: Any = 0, *, init_size: int = 0, kind: Any = None
    ) -> None:
        """`descs` is a list of tuples, an array, or a number of empty descriptors.

        `kind` is release 0.1's name for `type`.
        """
        if type is None and kind is None:
            raise TypeError("type: a descriptor list needs a type of memory")
        self.kind = nixl_mem_t(kind if type is None else type)
        if isinstance(descs, int | np.integer):
            descs = np.zeros((descs or init_size, 3), np.int64)
        #: For tuples of four, each descriptor's last field.
        self.texts: list[bytes] = [b""] * len(descs) if self._WIDTH == 4 else []
        if not isinstance(descs, np.ndarray):
            for row in descs:
                if not isinstance(row, tuple) or len(row) != self._WIDTH:
                    wrong = ValueError if isinstance(row, tuple) else TypeError
                    raise both(wrong)(f"descriptors: need tuples of {self._WIDTH}, not {row!r}")
            if self._WIDTH == 4:
                if not all(isinstance(row[3], str | bytes | bytearray) for row in descs):
                    raise RuntimeError("descriptors: the fourth field must be a str or bytes")
                self.texts = [as_bytes(row[3], "descriptors") for row in descs]
                descs = [row[:3] for row in descs]
        self._table = table_of(descs, 3)
        #: Rows that follow the table's. Joining them one at a time would take quadratic time.
        self._appended: list[Table] = []

    @property
    def table(self) -> Table:
        self._taken = True
        return self._joined()

    def _joined(self) -> Table:
        if self._appended:
            self._table, self._appended = np.concatenate([self._table, *self._appended]), []
        return self._table

    def descCount(self) -> int:
        return len(self._table) + len(self._appended)

    def isEmpty(self) -> bool:
        return not self.descCount()

    def getType(self) -> nixl_mem_t:
        return self.kind

    def _one(self, desc: tuple[Any, ...]) -> Self:
        if not isinstance(desc, tuple):
            raise TypeError(f"a descriptor is a tuple, not a {type(desc).__name__}")
        return type(self)(self.kind, [tuple(desc[field] for field in range(self._WIDTH))])

    def append(self, desc: tuple[Any, ...]) -> None:
        one = self._one(desc)
        self._appended.append(one.table)
        self.texts += one.texts

    addDesc = append

    def remDesc(self, position: int) -> None:
        if not 0 <= position < self.descCount():
            raise IndexError(f"there is no descriptor {position} among {self.descCount()}")
        self._table = np.delete(self.table, position, axis=0)
        del self.texts[position : position + 1]

    def clear(self) -> None:
        self._table, self._appended, self.texts = self._table[:0], [], []

    def print(self) -> None:
        print(f"DescList of mem type {int(self.kind)}")
        for position in range(self.descCount()):
            print("   ", self[position])

    def __getitem__(self, position: int) -> tuple[Any, ...]:
        numbers = self._joined()[position].astype(np.uint64).tolist()
        return (*numbers, self.texts[position]) if self.texts else tuple(numbers)

    def __setitem__(self, position: int, desc: tuple[Any, ...]) -> None:
        one, table = self._one(desc), self._joined()
        if self._taken:
            self._table, self._taken = table.copy(), False
        self._table[position] = one.table[0]
        if self.texts:
            self.texts[position] = one.texts[0]

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._contents() == other._contents()

    def __getattr__(self, name: str) -> Any:
        raise Missing(f"{type(self).__name__}.{name}")

    def _contents(self) -> tuple[int, bytes, list[bytes]]:
        return self.kind, self._joined().tobytes(), self.texts

    def __reduce__(self) -> tuple[type, tuple[int, list[tuple[Any, ...]]]]:
        """A pickle holds only the constructor's arguments, so release 0.1 can load it too."""
        columns = self._joined().T.astype(np.uint64).tolist() + [self.texts] * (self._WIDTH - 3)
        return type(self), (int(self.kind), list(zip(*columns, strict=True)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only the pickles of release 0.1 have a state."""
        DescriptorList.__init__(self, state["kind"], state["table"])


class _Searchable(DescriptorList):
    def index(self, desc: tuple[Any, ...]) -> int:
        """The position of the first descriptor with this address, length and device."""
        if not (same := (self.table == self._one(desc).table).all(axis=1)).any():
            raise nixlNotFoundError(f"the list has no descriptor {desc!r}")
        return int(same.argmax())


class nixlXferDList(_Searchable):
    """Descriptors of memory to transfer."""

    _WIDTH = 3


class nixlRegDList(_Searchable):
    """Descriptors of memory to register. The fourth field may name a file."""

    _WIDTH = 4

    def trim(self) -> nixlXferDList:
        return nixlXferDList(self.kind, self.table)


class nixlRemoteDList(DescriptorList):
    """Descriptors whose fourth field names an agent. Only NIXL's GPU device API takes them."""

    _WIDTH = 4

    def __getitem__(self, position: int) -> tuple[Any, ...]:
        *numbers, agent = super().__getitem__(position)
        return *numbers, agent.decode()


class _ListUnpickler(pickle.Unpickler):
    """Serialized descriptors come from peers, so they may make lists but call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        for kind in nixlXferDList, nixlRegDList, nixlRemoteDList:
            if (module, name) == (kind.__module__, kind.__name__):
                # The class itself would also take a count, and allocate that many descriptors.
                return lambda memory, rows: kind(memory, list(rows))
        raise pickle.UnpicklingError(f"{module}.{name} is none of its descriptor lists")


def _check_opcodes(data: bytes) -> None:
    """Before loading, which makes its memo as long as the greatest position that it is given."""
    for opcode, argument, _ in pickletools.genops(data) if data else ():
        if opcode.name.endswith("PUT") and int(argument or 0) > len(data):
            raise ValueError("its memo is longer than it is")


#: Release 0.1 reads and writes only such a header and then the table. Other lists are pickled.
_HEADERS: dict[tuple[type[DescriptorList], nixl_mem_t], bytes] = {
    (kind_of_list, kind): b"gfdesc%c%c" % (letter, kind)
    for letter, kind_of_list in zip(b"xr", (nixlXferDList, nixlRegDList), strict=True)
    for kind in (nixl_mem_t.DRAM_SEG, nixl_mem_t.VRAM_SEG)
}


def serialize(descs: DescriptorList) -> bytes:
    is_plain = isinstance(descs, _Searchable) and not any(descs.texts)
    if is_plain and (header := _HEADERS.get((type(descs), descs.kind))):
        return header + descs.table.astype("<i8").tobytes()
    return pickle.dumps(descs)


def deserialize(data: bytes) -> Any:
    for (kind_of_list, memory), header in _HEADERS.items():
        if data[: len(header)] == header and not (len(data) - len(header)) % 24:
            return kind_of_list(memory, np.frombuffer(data[len(header) :], "<i8").reshape(-1, 3))
    try:
        _check_opcodes(data)
        return _ListUnpickler(io.BytesIO(data)).load()
    except Exception as error:  # Loading bytes that are no pickle may raise anything.
        kind = EOFError if isinstance(error, EOFError) else pickle.UnpicklingError
        raise both(kind, nixlMismatchError)(
            f"these bytes are not from this adapter's get_serialized_descs: {error}"
        ) from None
