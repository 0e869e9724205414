"""Translate NIXL's raw addresses into regions, parts and offsets."""

import ctypes
import mmap
from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import gpuferry
from gpuferry.nixl.descriptors import Table, nixl_mem_t
from gpuferry.nixl.errors import nixlInvalidParamError, nixlNotFoundError
from gpuferry.nixl.handles import nixl_prepped_dlist_handle as nixl_prepped_dlist_handle

# An address, with its device's number above it, makes one sortable number.
ADDRESS_BITS, _DEVICES = 50, 4096
_MS_ASYNC = 1
_msync = ctypes.CDLL(None).msync

#: A registered descriptor: its kind, device, address and length.
Key: TypeAlias = tuple[int, int, int, int]


def keys_of(kind: int, table: Table) -> list[Key]:
    return [(kind, device, address, length) for address, length, device in table.tolist()]


def could_exist(device: int, address: int, length: int) -> bool:
    return 0 <= address <= address + length < 1 << ADDRESS_BITS and 0 <= device < _DEVICES


class OnGpu:
    """Presents a range of GPU addresses as an array that can be registered. It owns no memory."""

    def __init__(self, address: int, shape: tuple[int, ...]) -> None:
        self.__cuda_array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": shape,
            "data": (address, False),
        }


def arrays_at(kind: nixl_mem_t, table: Table) -> list[Any]:
    """What `Client.register` takes for these descriptors."""
    arrays: list[Any] = []
    for number, (address, size, device) in enumerate(table.tolist()):
        if not could_exist(device, address, size):
            raise nixlInvalidParamError(f"descriptor {number}: it lies outside any memory")
        # For host memory, `msync` serves only as a test: it fails if any of the range is unmapped.
        skip = address % mmap.PAGESIZE
        if kind == nixl_mem_t.VRAM_SEG:
            arrays.append(OnGpu(address, (size,)))
        elif not size:
            arrays.append(np.zeros(0, np.uint8))
        elif _msync(ctypes.c_void_p(address - skip), ctypes.c_size_t(skip + size), _MS_ASYNC):
            raise nixlInvalidParamError(f"descriptor {number}: no memory is mapped at {address:#x}")
        else:
            arrays.append(np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8))
    return arrays


class Registration:
    """Descriptors that were registered together, here or at a peer: a region with a part for each.

    A peer's has no `region` until its token has been opened. `closed` is set once the region is
    known to have ended.
    """

    def __init__(
        self,
        region: gpuferry.Region | gpuferry.RemoteRegion | None,
        token: str,
        keys: Sequence[Key] = (),
    ) -> None:
        self.region, self.token, self.closed = region, token, False
        #: By position, the descriptor of each part. Partial metadata names only some.
        self.keys = dict(enumerate(keys))
        #: For our own: the tensors that were given as descriptors, if any were.
        self.tensors: Sequence[Any] = ()
        #: For our own: its entry in metadata, once that has been asked for.
        self.entry = b""
        #: For a peer's: the version of the newest metadata that has listed it.
        self.version = 0
        self._parts: dict[int | str, Any] = {}

    def part(self, key: int | str) -> Any:
        if (part := self._parts.get(key)) is None:
            assert self.region
            part = self._parts[key] = self.region.part(key)
        return part


#: Where a registered descriptor is: a registration, and the position of a part.
Place: TypeAlias = tuple[Registration, int]


class Spans(NamedTuple):
    """Where some descriptors lie: for each, a position in `registrations`, part, offset and length.

    A column whose values are all the same is one int, which travels and is checked far faster.
    """

    registrations: Sequence[Registration]
    which: Table | int
    parts: Table | int
    offsets: Table
    lengths: Table | int

    def picked(self, rows: Any) -> "Spans":
        which, parts, offsets, lengths = (c if type(c) is int else c[rows] for c in self[1:])  # type: ignore[index]
        return Spans(self.registrations, which, parts, offsets, lengths)  # type: ignore[arg-type]

    def one(self, row: int, further: int = 0) -> "Span":
        """The descriptor in one row, moved on by `further` bytes."""
        registrations, which, parts, offsets, lengths = self
        return Span(
            registrations[which if isinstance(which, int) else which.item(row)],
            parts if isinstance(parts, int) else parts.item(row),
            offsets.item(row) + further,
            lengths if isinstance(lengths, int) else lengths.item(row),
        )

    def used(self) -> list[Registration]:
        """The registrations that the descriptors lie in."""
        if isinstance(self.which, int):
            return [self.registrations[self.which]]
        return [self.registrations[it] for it in np.flatnonzero(np.bincount(self.which)).tolist()]

    def selection(self, which: int) -> gpuferry.Selection:
        region = self.registrations[which].region
        assert region
        return region.spans(self.offsets, self.lengths, self.parts)


class Span(NamedTuple):
    """Where one descriptor lies, in plain ints, since NumPy would take longer than the transfer."""

    registration: Registration
    part: int
    offset: int
    length: int

    def used(self) -> list[Registration]:
        return [self.registration]

    def selection(self) -> gpuferry.Selection:
        part = self.registration.part(self.part)
        selection: gpuferry.Selection = part.spans(self.offset, self.length)
        return selection


def single(column: Table) -> Table | int:
    """The column's one value if all are equal, and otherwise the column."""
    return column.item(0) if (column == column[0]).all() else column


class Memory:
    """All that one agent has registered, searchable by address.

    Its owner makes one change at a time. Searching needs no lock, and so is safe even if a
    finalizer deregisters something in the middle of it.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.places: dict[Key, Place] = {}
        self._sorted: list[Key] = []
        self.changes = 0
        #: The number of descriptors that `locate` has been asked for since the last change.
        self._asked = 0
        #: By kind, and whether closed regions count: the number of changes at which an index was
        #: built, its registrations, and the index.
        self._indexes: dict[tuple[int, bool], tuple[int, list[Registration], Table]] = {}

    def put(self, key: Key, place: Place) -> None:
        if key not in self.places:
            insort(self._sorted, key)
        self.places[key] = place
        self.changed()

    def remove(self, key: Key) -> None:
        del self._sorted[bisect_left(self._sorted, key)], self.places[key]
        self.changed()

    def changed(self) -> None:
        """Call this too once a registration has closed and its descriptors stay known."""
        self.changes, self._asked = self.changes + 1, 0
        self._indexes.clear()

    def has(self, kind: int) -> bool:
        at = bisect_left(self._sorted, (kind,))
        return any(key[0] == kind for key in self._sorted[at : at + 1])

    def _index(self, kind: int, closed_too: bool) -> tuple[list[Registration], Table]:
        """A table for finding the registered descriptor around an address, cached until a change.

        Its five rows are keys, starts, ends, positions among the registrations, and parts. The keys
        are the descriptors' starts, sorted. Descriptors may overlap, so the other rows do not
        describe a key's own descriptor, but whichever ends last among those that start at or before
        that key. The first column is a sentinel that contains nothing.
        """
        changes = self.changes
        if not (built := self._indexes.get((kind, closed_too))) or built[0] != changes:
            positions, rows = dict[Registration, int](), [(-1, -1, -1, 0, 0)]
            for (its_kind, device, address, length), (it, part) in self.places.copy().items():
                if its_kind == kind and (closed_too or not it.closed):
                    start, which = device << ADDRESS_BITS | address, len(positions)
                    which = positions.setdefault(it, which)
                    rows.append((start, start, start + length, which, part))
            index = np.array(sorted(rows))
            farthest = index[:, 2] == np.maximum.accumulate(index[:, 2])
            index[:, 1:] = index[np.maximum.accumulate(farthest * np.arange(len(index))), 1:]
            built = self._indexes[kind, closed_too] = changes, list(positions), index.T.copy()
        return built[1:]

    def _nearest(self, kind: int, address: int, length: int, device: int) -> Span | None:
        """Where a descriptor lies, if it is a registered one or in the last to start before it."""
        # A peer's old descriptors stay known, and one of them may lie around this very one.
        if (place := self.places.get((kind, device, address, length))) and not place[0].closed:
            return Span(*place, 0, length)
        at = bisect_left(self._sorted, (kind, device, address + 1))
        for key in self._sorted[max(at - 1, 0) : at]:
            fits = key[:2] == (kind, device) and 0 <= length <= key[2] + key[3] - address
            if (
                fits
                and key[2] <= address
                and (place := self.places.get(key))
                and not place[0].closed
            ):
                return Span(*place, address - key[2], length)
        return None

    def locate_one(self, kind: nixl_mem_t, table: Table) -> Span:
        """`locate` for a table of one row."""
        return self._nearest(kind, *table[0].tolist()) or self.locate(kind, table).one(0)

    def locate(self, kind: nixl_mem_t, table: Table, extents: Table | None = None) -> Spans:
        """Find the registration, part and offset of each descriptor, or raise.

        Each must lie within one registered descriptor. For strided ones, `extents` gives the bytes
        from the start of the first block to the end of the last, and is checked in place of the
        length.
        """
        if not len(table):
            raise nixlNotFoundError("the descriptor list is empty")
        # Building the index visits every registered descriptor. So after a change, descriptors are
        # looked up one by one until that has taken about as long.
        self._asked += len(table)
        if self._asked <= len(self.places) and (spans := self._one_by_one(kind, table, extents)):
            return spans
        try:
            return self._search(kind, table, extents, closed_too=False)
        except nixlNotFoundError:
            # As in NIXL, what a peer has deregistered stays known. Only its transfers fail.
            return self._search(kind, table, extents, closed_too=True)

    def _one_by_one(self, kind: nixl_mem_t, table: Table, extents: Table | None) -> Spans | None:
        addresses, lengths, devices = table.T[:3]
        sizes = lengths if extents is None else extents
        positions, rows = dict[Registration, int](), []
        for row in zip(addresses.tolist(), sizes.tolist(), devices.tolist(), strict=True):
            if not (span := self._nearest(kind, *row)):
                return None
            which = positions.setdefault(span.registration, len(positions))
            rows.append((which, span.part, span.offset))
        whiches, parts, offsets = np.array(rows).T.copy()
        return Spans(list(positions), single(whiches), single(parts), offsets, single(lengths))

    def _search(
        self, kind: nixl_mem_t, table: Table, extents: Table | None, closed_too: bool
    ) -> Spans:
        addresses, lengths, devices = table.T[:3]
        extents = lengths if extents is None else extents
        registrations, (keys, starts, ends, which, parts) = self._index(kind, closed_too)
        wanted = devices << ADDRESS_BITS | addresses
        at = keys.searchsorted(wanted, "right") - 1
        wild = ((addresses | extents) >> ADDRESS_BITS != 0) | (devices // _DEVICES != 0)
        if (outside := wild | (wanted + extents > ends[at])).any():
            bad = int(outside.argmax())
            raise nixlNotFoundError(
                f"descriptor {bad} ({addresses[bad]:#x}, {extents[bad]} bytes, device "
                f"{devices[bad]}) lies in no {kind.name[:4]} that {self.name!r} has registered"
            )
        columns = single(which[at]), single(parts[at]), wanted - starts[at], single(lengths)
        return Spans(registrations, *columns)
