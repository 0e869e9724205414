"""A plan: where each byte of each side of a transfer lies.

Each side is one sequence of bytes, and byte N of the source goes to byte N of the destination. A
window is a range of that sequence, and a scatter list says where one side of a window is in memory.

A plan holds no state of a running transfer, and never changes. It can be run any number of times,
for as long as its regions stay open.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuferry._shared.grids import Grid
from gpuferry.errors import InvalidRequest
from gpuferryd.core.memory.device import Buffer, Device, Gpu, Mapping, ResidentCopy
from gpuferryd.core.memory.regions import Part, RegionShape
from gpuferryd.core.transfers.pools import Pool

if TYPE_CHECKING:
    from gpuferryd.core.planning.indexed import Indexed

Int64: TypeAlias = NDArray[np.int64]
#: uint16, int32 or int64.
Integers: TypeAlias = NDArray[np.integer[Any]]
#: The number of rows, the first position, an offset's width and the scale; see scatter.cu.
Table: TypeAlias = tuple[int, int, int, int]

#: The most 64-bit words that `ScatterList.write_table` writes.
TABLE_WORDS = 1 << 18
#: A scatter list of at most this many pieces always fits in a table.
TABLE_PIECES = TABLE_WORDS // 4 - 1
_FEW_PIECES = 8


class Run(NamedTuple):
    """Contiguous bytes, which a copy engine moves in one call."""

    address: int
    size: int


class Layout:
    """A sequence of bytes cut into rows, and each row into pieces of one length.

    Piece `j` of row `r` is at `addresses[r] + scale * offsets[firsts[r] + j]`. Rows share their
    offsets, so 64 tensors under 8,192 indices take 64 rows and those very indices, not half a
    million entries.
    """

    #: Set for a `StridedLayout`, which has grids.
    strided = False

    def __init__(
        self,
        addresses: Int64,
        lengths: Int64,
        counts: Int64,
        firsts: Int64,
        offsets: Integers,
        scale: int = 1,
    ) -> None:
        """No row may be empty: the kernel depends on it."""
        self.addresses, self.lengths, self.counts = addresses, lengths, counts
        self.firsts, self.offsets, self.scale = firsts, offsets, scale
        #: Where each row begins in the sequence, and where the last one ends.
        self.starts = running_total(lengths * counts)
        self.nbytes = int(self.starts[-1])
        self.words = 4 * len(addresses) + 2 + offsets.nbytes // 8

    @classmethod
    def of(cls, address: int, size: int) -> "Layout":
        """One piece."""
        return cls(*np.array([[address], [size], [1], [0], [0]]))

    @cached_property
    def before(self) -> Int64:
        """The number of pieces before each row, and their total."""
        return running_total(self.counts)

    @cached_property
    def pieces(self) -> int:
        return self.before.item(-1)

    def locate(self, position: int) -> tuple[int, int]:
        """The row of a byte, and its piece within that row."""
        row = int(self.starts.searchsorted(position, "right")) - 1 if len(self.counts) > 1 else 0
        return row, (position - self.starts.item(row)) // self.lengths.item(row)

    def window_end(self, begin: int, pieces: int) -> int:
        """How far a window from `begin` may go if it is to have at most so many pieces."""
        if self.pieces <= pieces:
            return self.nbytes
        row, piece = self.locate(begin)
        last = self.before.item(row) + piece + pieces
        if last >= self.pieces:
            return self.nbytes
        row = int(self.before.searchsorted(last, "right")) - 1
        return self.starts.item(row) + (last - self.before.item(row)) * self.lengths.item(row)

    def box(self, begin: int, end: int) -> Grid | None:
        """If a window begins in a grid: the largest box at its start."""
        return None

    def paired_end(self, other: "Layout", begin: int, end: int) -> int:
        """How far a window may go if it is to be one copy of a grid of ours. 0 if it cannot be."""
        return 0

    def scatter_list(self, begin: int, end: int) -> "ScatterList":
        (row, piece), last = self.locate(begin), self.locate(end - 1)
        if last != (row, piece):
            return _ManyPieces(self, begin, end, (row, piece), last)
        skip = begin - self.starts.item(row) - piece * self.lengths.item(row)
        offset = self.scale * self.offsets.item(self.firsts.item(row) + piece)
        return ScatterList(self.addresses.item(row) + offset + skip, end - begin)


class ScatterList:
    """Where one side of one window lies in memory. This base class is for a single piece."""

    pieces = 1
    #: Set for a box of a grid, which may have far more pieces than should ever be listed.
    grid: Grid | None = None

    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size

    def expand(self) -> tuple[Int64, Int64]:
        """Each piece's address, and the edges between pieces from 0 to `size`."""
        return np.array([self.address]), np.array([0, self.size])

    def even(self) -> Int64 | None:
        """Each piece's address, if all have one length and that is quicker than `expand`."""
        return None

    def merged(self) -> tuple[Int64, Int64]:
        """`expand`, with neighbours merged."""
        return self.expand()

    def runs(self) -> list[Run]:
        """`merged` as a list. No run leaves its mapping, which a copy engine would refuse."""
        return [Run(self.address, self.size)]

    def write_table(self, out: Int64) -> tuple[int, Table]:
        """Write what the kernel needs. Returns how many words that took, and their meaning."""
        return 0, (0, 0, 0, 0)


class _ManyPieces(ScatterList):
    """A range of a layout. Its pieces are listed one by one only if somebody asks."""

    def __init__(
        self, layout: Layout, begin: int, end: int, first: tuple[int, int], last: tuple[int, int]
    ) -> None:
        super().__init__(0, end - begin)
        self._layout, self._begin = layout, begin
        self._rows = slice(first[0], last[0] + 1)
        self._one_row = first[0] == last[0]
        self._first, self._last = first[1], last[1]
        self.pieces = last[1] + 1 - first[1]
        if not self._one_row:
            self.pieces += layout.before.item(last[0]) - layout.before.item(first[0])

    def _row_offsets(self) -> Integers:
        first = self._layout.firsts.item(self._rows.start)
        return self._layout.offsets[first + self._first : first + self._last + 1]

    def expand(self) -> tuple[Int64, Int64]:
        layout, rows = self._layout, self._rows
        piece = np.arange(self._first, self._first + self.pieces + 1)
        if self._one_row:
            addresses = np.multiply(self._row_offsets(), layout.scale, dtype=np.int64)
            addresses += layout.addresses.item(rows.start)
            edges = piece * layout.lengths.item(rows.start)
            edges += layout.starts.item(rows.start) - self._begin
        else:
            counts = layout.counts[rows].copy()
            counts[-1] = self._last + 2  # One more, for the closing edge.
            counts[0] -= self._first
            row = np.arange(rows.start, rows.stop).repeat(counts)
            piece -= layout.before[row] - layout.before.item(rows.start)
            edges = layout.starts[row] + piece * layout.lengths[row] - self._begin
            row, piece = row[:-1], piece[:-1]
            offsets = layout.offsets[layout.firsts[row] + piece]
            addresses = layout.addresses[row] + np.multiply(offsets, layout.scale, dtype=np.int64)
        addresses[0] -= edges[0]
        edges[0], edges[-1] = 0, self.size
        return addresses, edges

    def even(self) -> Int64 | None:
        layout, rows = self._layout, self._rows
        if self.size != self.pieces * (length := layout.lengths.item(rows.start)):
            return None
        if self._one_row:
            addresses: Int64 = self._row_offsets().astype(np.int64)
            addresses *= layout.scale
            addresses += layout.addresses.item(rows.start)
            return addresses
        # Rows that share their offsets, as the layers of a KV cache do.
        count, first = layout.counts.item(rows.start), layout.firsts.item(rows.start)
        alike = (layout.counts[rows] == count) & (layout.firsts[rows] == first)
        if count > self.pieces or not (alike & (layout.lengths[rows] == length)).all():
            return None
        offsets = np.multiply(layout.offsets[first : first + count], layout.scale, dtype=np.int64)
        addresses = np.add.outer(layout.addresses[rows], offsets).ravel()
        return addresses[self._first : self._first + self.pieces]

    def merged(self) -> tuple[Int64, Int64]:
        addresses, edges = self.expand()
        shifts, before = addresses - edges[:-1], self._layout.before[self._rows]
        heads = np.concatenate(([True], shifts[1:] != shifts[:-1], [True]))
        heads[before[1:] - before[0] - self._first] = True  # Rows may be in different mappings.
        return addresses[heads[:-1]], edges[heads]

    def runs(self) -> list[Run]:
        addresses, edges = self.merged()
        return list(map(Run, addresses.tolist(), np.diff(edges).tolist()))

    def write_table(self, out: Int64) -> tuple[int, Table]:
        layout, rows, begin = self._layout, self._rows, self._begin
        count, offsets = rows.stop - rows.start, layout.offsets
        if self._one_row:
            length = layout.lengths.item(rows.start)
            start = layout.starts.item(rows.start) + self._first * length
            address, offsets = layout.addresses.item(rows.start), self._row_offsets()
            out[:5] = start, start + self.pieces * length, address, length, 0
        elif 4 * count + 2 + offsets.nbytes // 8 <= TABLE_WORDS:
            starts = layout.starts[rows.start : rows.stop + 1]
            columns = starts, layout.addresses[rows], layout.lengths[rows], layout.firsts[rows]
            np.concatenate(columns, out=out[: 4 * count + 1])
        else:
            addresses, edges = self.expand()
            count, begin, offsets = self.pieces, 0, np.zeros(1, np.int64)
            columns = edges, addresses, np.diff(edges), np.zeros(count, np.int64)
            np.concatenate(columns, out=out[: 4 * count + 1])
        words = 4 * count + 1
        out[words:].view(offsets.dtype)[: len(offsets)] = offsets
        return words - (-offsets.nbytes // 8), (count, begin, offsets.itemsize, layout.scale)


def running_total(values: Int64) -> Int64:
    """0, then the sum after each value."""
    totals = np.zeros(len(values) + 1, np.int64)
    np.add.accumulate(values, out=totals[1:])
    return totals


NO_ROWS = Layout(*np.zeros((5, 0), np.int64))


def paired(
    sources: Iterable[tuple[int, int]], destinations: Iterable[tuple[int, int]]
) -> Iterator[tuple[int, int, int]]:
    """Destination, source and size of the copies between two equally long lists of runs."""
    writes = iter(destinations)
    write = room = 0
    for read, left in sources:
        while left:
            if not room:
                write, room = next(writes)
            size = min(left, room)
            yield write, read, size
            read, left, write, room = read + size, left - size, write + size, room - size


def recut(addresses: Int64, edges: Int64, finer: Int64) -> tuple[Int64, Int64]:
    """The addresses of pieces between `finer` edges, and which old piece holds each."""
    piece = edges.searchsorted(finer[:-1], "right") - 1
    return addresses[piece] + finer[:-1] - edges[piece], piece


#: The address and the size of each contiguous stretch of a side.
Runs: TypeAlias = Sequence[tuple[int, int]]


class TransferSide:
    """The source or the destination of a plan: a layout, and the memory that it lies in."""

    def __init__(
        self, layout: Layout, devices: Sequence[tuple[int, Device]], mappings: Collection[Mapping]
    ) -> None:
        self.layout, self.nbytes, self.pieces = layout, layout.nbytes, layout.pieces
        #: Each position in the sequence at which the device changes, with the new device.
        self.devices, self.mappings = devices, mappings

    @classmethod
    def empty(cls) -> "TransferSide":
        return cls(NO_ROWS, (), ())

    @property
    def footprint(self) -> int:
        """About how much of the daemon's memory it takes."""
        return 12 * self.layout.words + 100 * len(self.devices)

    @cached_property
    def gpus(self) -> set[Gpu]:
        return {device for _, device in self.devices if isinstance(device, Gpu)}

    @cached_property
    def unaddressable(self) -> Device | None:
        """One of its devices that is not addressable, if it has any."""
        return next((device for _, device in self.devices if not device.addressable), None)

    @cached_property
    def device(self) -> Device | None:
        """The device that holds all of it, if one does."""
        return self.devices[0][1] if len(self.devices) == 1 else None

    def runs(self) -> Sequence[tuple[int, int]]:
        """The address and the size of each contiguous stretch. For a side of few pieces."""
        return self._runs

    @cached_property
    def _runs(self) -> Sequence[tuple[int, int]]:
        return self.layout.scatter_list(0, self.nbytes).runs() if self.nbytes else ()

    def simplified(self) -> "TransferSide":
        """The same as a `Piece`, if it is just one."""
        if self.pieces != 1 or len(self.mappings) != 1:
            return self
        (mapping,), ((address, size),) = self.mappings, self.runs()
        return Piece(mapping, address, size)

    def check_writable(self) -> None:
        for mapping in self.mappings:
            if mapping.read_only:
                raise InvalidRequest(f"destination: {mapping.read_only} is read-only")

    def finer_than(self, size: int) -> bool:
        """Whether it has more than a few pieces, and they are on average smaller than this."""
        return self.pieces > max(_FEW_PIECES, self.nbytes // size)

    def window_end(self, begin: int, pieces: int) -> int:
        return self.layout.window_end(begin, pieces)

    def device_at(self, begin: int, end: int) -> tuple[Device, int]:
        """The device at the start of a window, and how far into the window it lasts."""
        after = bisect_right(self.devices, begin, key=lambda change: change[0])
        change = self.devices[after][0] if after < len(self.devices) else end
        return self.devices[after - 1][1], min(end, change)

    def next_buffer(self, begin: int, end: int, outward: bool) -> tuple[int, Pool[Buffer] | None]:
        """How much of a window can share one staging buffer, and the pool that it must come from.

        The pool is None if any will do. Another process may be able to read a device's own
        buffers, so they never hold bytes of a different device.
        """
        if not self.unaddressable:
            return end, None
        device, end = self.device_at(begin, end)
        end = min(end, begin + device.largest_window)
        if device.takes_grids and (box := self.layout.box(begin, end)):
            return begin + box.nbytes, device.staging(outward)
        return min(end, self.window_end(begin, device.most_pieces)), device.staging(outward)

    def scatter_lists(
        self, begin: int, end: int, packing: bool = False
    ) -> Iterator[tuple[Device, ScatterList]]:
        """A window, in as few scatter lists as its devices and the size of a table allow.

        If they are for `packing` by their devices, a box may have any number of pieces.
        """
        while begin < end:
            device, stop = self.device_at(begin, end)
            box = self.layout.box(begin, stop) if packing and device.takes_grids else None
            stop = begin + box.nbytes if box else min(stop, self.window_end(begin, TABLE_PIECES))
            yield device, self.layout.scatter_list(begin, stop)
            begin = stop


class Piece(ScatterList, TransferSide):
    """A side that is one contiguous piece. It is cheap to make, and is its own scatter list."""

    footprint = 0
    device: Device

    def __init__(self, mapping: Mapping, address: int, size: int, alias: int = 0) -> None:
        self.mapping, self.address, self.alias = mapping, address, alias
        self.size = self.nbytes = size
        self.device = device = mapping.device
        self.unaddressable = None if device.addressable else device

    @property
    def devices(self) -> Sequence[tuple[int, Device]]:  # type: ignore[override]
        return ((0, self.mapping.device),)

    @property
    def mappings(self) -> Collection[Mapping]:  # type: ignore[override]
        return (self.mapping,)

    @cached_property
    def layout(self) -> Layout:  # type: ignore[override]
        return Layout.of(self.address, self.size)

    def runs(self) -> Any:
        return ((self.address, self.size),)  # Plain tuples, which are quicker to make than `Run`.

    def window_end(self, begin: int, pieces: int) -> int:
        return self.size

    def scatter_lists(
        self, begin: int, end: int, packing: bool = False
    ) -> Iterator[tuple[Device, ScatterList]]:
        yield self.mapping.device, ScatterList(self.address + begin, end - begin)


def checked_part(shape: RegionShape, position: int, offset: int, length: int) -> Part:
    """The part that holds a span."""
    if position >= len(shape.parts):
        raise InvalidRequest(f"part: no part {position} among {len(shape.parts)}")
    part = shape.parts[position]
    if offset + length <= part.span:
        return part
    if part.span < 0:
        raise InvalidRequest(f"{part} is not contiguous")
    raise InvalidRequest(
        f"offset {offset} and length {length} are outside the {part.span} bytes of {part}"
    )


def checked_piece(shape: RegionShape, position: int, offset: int, length: int) -> Piece:
    if length and position < len(shape.parts):
        part = shape.parts[position]
        if part.mapping and offset + length <= part.span:
            return Piece(part.mapping, part.address + offset, length, part.alias + offset)
    checked_part(shape, position, offset, length)  # It words every other refusal.
    raise InvalidRequest("piece: length must not be 0")


class Segment(NamedTuple):
    """A range of a plan that has one device at each end."""

    begin: int
    end: int
    source: Device
    destination: Device


class Plan:
    """Both sides of a transfer within this node."""

    #: For a prepared transfer within one GPU: its launch, with the tables already there.
    resident: ResidentCopy | None = None
    #: The names of the parts that only one side has, and that it leaves out.
    skipped: Sequence[str] = ()

    def __init__(self, source: TransferSide, destination: TransferSide) -> None:
        self.source, self.destination = source, destination

    @property
    def footprint(self) -> int:
        return self.source.footprint + self.destination.footprint + 8 * len(self.skipped)

    @cached_property
    def segments(self) -> list[Segment]:
        source, destination = self.source, self.destination
        edges = sorted({at for at, _ in (*source.devices, *destination.devices)} | {source.nbytes})
        return [
            Segment(
                begin, end, source.device_at(begin, end)[0], destination.device_at(begin, end)[0]
            )
            for begin, end in pairwise(edges)
        ]


class RemotePlan(NamedTuple):
    """The initiator's plan for a transfer between nodes. The other node lays out its own side."""

    #: HOST:PORT of the other daemon.
    address: str
    putting: bool
    ours: TransferSide
    #: With `part` and `offset`, the other side if it is one piece. Otherwise its first token.
    token: str
    part: int = 0
    offset: int = 0
    #: The other side, unless it is one piece, as the network has encoded it.
    steps: bytes = b""
    #: Instead of steps, if the other side has an index array and nothing else that varies.
    indexed: "Indexed | None" = None
    #: For a prepared transfer: the number under which the other node is to keep its own plan.
    number: int = 0
    #: The rest of the tokens in its steps.
    other_tokens: tuple[str, ...] = ()
    #: As in `Plan`.
    skipped: Sequence[str] = ()
    #: Its `steps` describe our own side instead; see `expected.py`.
    is_unopened: bool = False

    @property
    def where(self) -> int | bytes:
        """The values of the other side: its indices, or its offset if it is one piece."""
        return self.indexed.indices if self.indexed else self.offset

    @property
    def footprint(self) -> int:
        # The steps are held once here, and once more in the offer.
        return self.ours.footprint + 2 * len(self.steps) + 8 * len(self.skipped)


class Windows:
    """Cuts one segment of a plan into windows, in order, for one run of that plan."""

    def __init__(self, plan: Plan, segment: Segment, pieces: int = TABLE_PIECES) -> None:
        """No window has more than so many `pieces` on either side, unless it is a box."""
        self._pieces = pieces
        self._takes_grids = segment.source.takes_grids and segment.destination.takes_grids
        self._layouts = plan.source.layout, plan.destination.layout
        self._at, self._end = segment.begin, segment.end

    @property
    def left(self) -> int:
        return self._end - self._at

    def take(self, size: int, expanded: bool = True) -> tuple[ScatterList, ScatterList]:
        """The source and the destination of the next window, of at most `size` bytes.

        A kernel reads a layout's tables as they are, with no entry for each piece. For such a
        taker `expanded` is False, and the window has any number of pieces if the tables fit.
        """
        begin, end = self._at, min(self._at + size, self._end)
        reads, writes = self._layouts
        if reads.strided or writes.strided:
            end = self._strided_end(begin, end, expanded)
        else:
            for layout in reads, writes:
                if expanded or layout.words > TABLE_WORDS:
                    end = min(end, layout.window_end(begin, self._pieces))
        self._at = end
        return reads.scatter_list(begin, end), writes.scatter_list(begin, end)

    def _strided_end(self, begin: int, end: int, expanded: bool) -> int:
        reads, writes = self._layouts
        paired = reads.paired_end(writes, begin, end) or writes.paired_end(reads, begin, end)
        if paired and self._takes_grids:
            return paired
        for layout in reads, writes:
            whole = not (expanded or layout.words > TABLE_WORDS or layout.box(begin, end))
            end = min(end, layout.window_end(begin, layout.pieces if whole else self._pieces))
        return end
