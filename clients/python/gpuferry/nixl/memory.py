"""Translate NIXL's raw addresses into regions, parts and offsets."""

import ctypes
import mmap
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

import gpuferry
from gpuferry.nixl.descriptors import Table, nixl_mem_t
from gpuferry.nixl.errors import nixlInvalidParamError, nixlNotFoundError

# An address, with its device's number above it, makes one sortable key.
_ADDRESS_BITS, _DEVICES = 54, 256
_MS_ASYNC = 1
_msync = ctypes.CDLL(None).msync


class _OnGpu:
    """Presents a range of GPU addresses as an array that can be registered. It owns no memory."""

    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, False),
        }


def arrays_at(kind: nixl_mem_t, table: Table) -> list[Any]:
    """What `Client.register` takes for these descriptors."""
    arrays: list[Any] = []
    for number, (address, size, device) in enumerate(table.tolist()):
        if not (0 <= address <= address + size < 1 << _ADDRESS_BITS and 0 <= device < _DEVICES):
            raise nixlInvalidParamError(f"descriptor {number}: it lies outside any memory")
        # For host memory, `msync` serves only as a test: it fails if any of the range is unmapped.
        skip = address % mmap.PAGESIZE
        if kind == nixl_mem_t.VRAM_SEG:
            arrays.append(_OnGpu(address, size))
        elif _msync(ctypes.c_void_p(address - skip), ctypes.c_size_t(skip + size), _MS_ASYNC):
            raise nixlInvalidParamError(f"descriptor {number}: no memory is mapped at {address:#x}")
        else:
            arrays.append(np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8))
    return arrays


class Registration:
    """One call of `register_memory`, here or at a peer: a region with a part for each descriptor.

    The agent that registered the memory closes the region when it deregisters, and sets `closed`.
    """

    def __init__(
        self,
        region: gpuferry.Region | gpuferry.RemoteRegion,
        token: str,
        kind: nixl_mem_t,
        table: Table,
    ) -> None:
        self.region, self.token, self.kind, self.table = region, token, kind, table
        self.closed = False
        self.part = cache(region.part)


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

    def selection(self, which: int) -> gpuferry.Selection:
        return self.registrations[which].region.spans(self.offsets, self.lengths, self.parts)


class Span(NamedTuple):
    """Where one descriptor lies, in plain ints, since NumPy would take longer than the transfer."""

    registration: Registration
    part: int
    offset: int
    length: int

    def selection(self) -> gpuferry.Selection:
        return self.registration.part(self.part).spans(self.offset, self.length)


def _single(column: Table) -> Table | int:
    """The column's one value if all are equal, and otherwise the column."""
    return column.item(0) if (column == column[0]).all() else column


class Memory:
    """All that one agent has registered, searchable by address.

    `removed` is set once that agent is no longer a peer, which makes lists and handles over it
    fail.
    """

    def __init__(self, name: str) -> None:
        self.name, self.removed = name, False
        #: A dict serves as an ordered set.
        self._registrations: dict[Registration, None] = {}
        #: The number of changes so far, and the registrations as they were after some number.
        self._changes = 0
        self._listed: tuple[int, tuple[Registration, ...]] = 0, ()
        self._indexed: tuple[object, dict[nixl_mem_t, Table]] = (), {}

    @property
    def registrations(self) -> tuple[Registration, ...]:
        """The same object until a change. It needs no lock."""
        if (listed := self._listed)[0] != (changes := self._changes):
            listed = self._listed = changes, tuple(self._registrations)
        return listed[1]

    @registrations.setter
    def registrations(self, registrations: tuple[Registration, ...]) -> None:
        self._registrations = dict.fromkeys(registrations)
        self._changes += 1

    def _index(self, registrations: tuple[Registration, ...], kind: nixl_mem_t) -> Table:
        """A table for finding the registered descriptor around an address, cached until a change.

        Its five rows are keys, starts, ends, positions in `registrations`, and parts. The keys are
        the descriptors' starts, sorted. Descriptors may overlap, so the other rows do not describe
        a key's own descriptor, but whichever ends last among those that start at or before that
        key. The first column is a sentinel that contains nothing.
        """
        if (indexed := self._indexed)[0] is not registrations:
            indexed = self._indexed = registrations, {}
        if kind not in indexed[1]:
            rows = [np.array([[-1, -1, -1, 0, 0]])]
            for which, it in enumerate(registrations):
                if it.kind == kind:
                    starts, parts = (
                        it.table[:, 2] << _ADDRESS_BITS | it.table[:, 0],
                        np.arange(len(it.table)),
                    )
                    columns = starts, starts, starts + it.table[:, 1], parts * 0 + which, parts
                    rows.append(np.stack(columns, axis=1))
            index = np.concatenate(rows)
            index = index[index[:, 0].argsort()]
            farthest = index[:, 2] == np.maximum.accumulate(index[:, 2])
            index[:, 1:] = index[np.maximum.accumulate(farthest * np.arange(len(index))), 1:]
            indexed[1][kind] = index.T.copy()
        return indexed[1][kind]

    def locate(self, kind: nixl_mem_t, table: Table, extents: Table | None = None) -> Spans:
        """Find the registration, part and offset of each descriptor, or raise.

        Each must lie within one registered descriptor. For strided ones, `extents` gives the bytes
        from the start of the first block to the end of the last, and is checked in place of the
        length.
        """
        if not len(table):
            raise nixlNotFoundError("the descriptor list is empty")
        registrations, (addresses, lengths, devices) = self.registrations, table.T[:3]
        extents = lengths if extents is None else extents
        keys, starts, ends, which, parts = self._index(registrations, kind)
        wanted = devices << _ADDRESS_BITS | addresses
        at = keys.searchsorted(wanted, "right") - 1
        wild = ((addresses | extents) >> _ADDRESS_BITS != 0) | (devices // _DEVICES != 0)
        if (outside := wild | (wanted + extents > ends[at])).any():
            bad = int(outside.argmax())
            raise nixlNotFoundError(
                f"descriptor {bad} ({addresses[bad]:#x}, {extents[bad]} bytes, device "
                f"{devices[bad]}) lies in no {kind.name[:4]} that {self.name!r} has registered"
            )
        columns = _single(which[at]), _single(parts[at]), wanted - starts[at], _single(lengths)
        return Spans(registrations, *columns)


class OwnMemory(Memory):
    """Our own agent's, which changes by one registration at a time, and under its lock."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        #: By kind, address, length and device: each registration that has it, and in which rows.
        self._places: dict[tuple[int, ...], dict[Registration, list[int]]] = {}

    def add(self, registration: Registration) -> None:
        for number, row in enumerate(registration.table.tolist()):
            holders = self._places.setdefault((registration.kind, *row), {})
            holders.setdefault(registration, []).append(number)
        self._registrations[registration] = None
        self._changes += 1

    def remove(self, registration: Registration) -> None:
        for key in {(registration.kind, *row) for row in registration.table.tolist()}:
            del self._places[key][registration]
            if not self._places[key]:
                del self._places[key]
        del self._registrations[registration]
        self._changes += 1

    def without(self, kind: nixl_mem_t, table: Table) -> dict[Registration, Any]:
        """The registrations to take these descriptors from, each with a mask of those that stay."""
        keys, masks = [(kind, *row) for row in table.tolist()], dict[Registration, Any]()
        # A descriptor may be registered twice. It is taken from the registration that this list
        # covers best, which is the one that the list made, if there is one.
        covered = Counter(it for key in keys for it in self._places.get(key, ()))
        for key in keys:
            places = [
                (it, number)
                for it, numbers in self._places.get(key, {}).items()
                for number in numbers
                if it not in masks or masks[it][number]
            ]
            if not places:
                raise nixlNotFoundError(f"({key[1]:#x}, {key[2]}, {key[3]}) is not registered")
            it, number = max(
                reversed(places), key=lambda at: (covered[at[0]] / len(at[0].table), covered[at[0]])
            )
            if it not in masks:
                masks[it] = np.ones(len(it.table), bool)
            masks[it][number] = False
        return masks


class nixl_prepped_dlist_handle:
    """A descriptor list that has been located once, so that transfers can pick from it by index.

    A strided descriptor (address, length, device, stride, count) stands for `count` blocks. It is
    not expanded, since there may be millions. The handle owns only its tables, which `release`
    drops.
    """

    def __init__(self, memory: Memory, local: bool, kind: nixl_mem_t, table: Table) -> None:
        self.memory, self.local, self._strides = memory, local, None
        extents, self._count = None, len(table)
        if table.shape[1] == 5:
            _, lengths, _, self._strides, counts = table.T.copy()
            unfit = (counts < 1) | (self._strides < lengths) | (lengths < 0)
            if (unfit | (counts * self._strides.astype(float) >= 1 << _ADDRESS_BITS)).any():
                raise nixlNotFoundError("a strided descriptor has no blocks, or ones that overlap")
            extents = (counts - 1) * self._strides + lengths
            # `_firsts` has the index of each descriptor's first block, and `_each` its count.
            self._firsts, self._count = counts.cumsum() - counts, int(counts.sum())
            self._each = _single(counts) if len(counts) else 0
        self._spans: Spans | None = memory.locate(kind, table, extents)

    def pick(self, indices: Any) -> Spans | Span:
        """Where the descriptors, or for a strided list the blocks, with these indices lie."""
        rows = np.asarray(indices)
        if self._spans is None:
            raise nixlInvalidParamError("this descriptor list has been released")
        if rows.ndim != 1 or rows.dtype.kind not in "iu" or not len(rows):
            raise nixlInvalidParamError("indices: need a list of integers that is not empty")
        if len(rows) == 1 and 0 <= (row := rows.item()) < self._count:
            if self._strides is None:
                return self._spans.one(row)
            run = int(self._firsts.searchsorted(row, "right")) - 1
            return self._spans.one(run, (row - self._firsts.item(run)) * self._strides.item(run))
        rows = rows.astype(np.int64, copy=False)
        # Seen as unsigned, a negative index is huge, so one pass checks both bounds.
        if int(rows.view(np.uint64).max()) >= self._count:
            raise nixlInvalidParamError(
                f"indices: some are not among the {self._count} descriptors"
            )
        if self._strides is None:
            return self._spans.picked(rows)
        even = isinstance(self._each, int)
        runs = rows // self._each if even else self._firsts.searchsorted(rows, "right") - 1
        spans = self._spans.picked(runs)
        within = (rows - self._firsts[runs]) * self._strides[runs]
        return spans._replace(offsets=spans.offsets + within)

    def release(self) -> None:
        self._spans = None
