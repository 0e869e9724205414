"""Turn the two sides of a window into work requests, with no Python per piece."""

import struct
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from gpuferry.errors import Unavailable
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.planning.plan import Int64, Integers, ScatterList, recut, running_total

#: The most pieces in a window that is not staged, which bounds the size of its grant.
GRANT_PIECES = 8192
# Python goes through so many pieces sooner than NumPy would.
_FEW = 8
# So many pieces show whether a window has neighbours that are worth merging.
_SAMPLE = 128

#: Of work requests: their sources, sizes, local keys, destinations and remote keys.
Columns: TypeAlias = Sequence[Integers] | Sequence[list[int]]


class Pieces(NamedTuple):
    """As a NIC names them. Each lies within one registration."""

    addresses: Int64
    #: From 0 to their total size.
    edges: Int64
    keys: Integers


class Keys:
    """Registered chunks, by their address in the daemon."""

    def __init__(self, chunks: Int64) -> None:
        """Each row has a chunk's start and end, the NIC's address for that start, and two keys."""
        self.chunks = chunks
        self._starts, self._ends, iovas, local, remote = chunks.T.copy()
        self._local, self._remote = local.astype("<u4"), remote.astype("<u4")
        self._shifts = iovas - self._starts
        self._start_list: list[int] = self._starts.tolist()
        self._rows: list[list[int]] = chunks.tolist()
        #: Set if they begin this far apart, as in one allocation. Dividing beats searching.
        first, end, *_ = self._rows[0]
        steps = range(first, self._rows[-1][1], end - first)
        is_even = len(steps) == len(chunks) and self._start_list == list(steps)
        self._even_size = end - first if is_even else 0
        self._one_shift = len(set(self._shifts.tolist())) == 1

    @classmethod
    def joined(cls, several: Sequence["Keys"]) -> "Keys":
        if len(several) == 1:
            return several[0]
        chunks = np.concatenate([keys.chunks for keys in several])
        # With the mapping cache off, one allocation may be there twice.
        return cls(chunks[np.unique(chunks[:, 0], return_index=True)[1]])

    def locate_run(self, address: int, size: int, remote: bool) -> list[tuple[int, int, int]]:
        """`locate` for one piece: the address, the size and the key of each part of it."""
        chunk, parts = bisect_right(self._start_list, address) - 1, []
        while size:
            start, end, iova, local_key, remote_key = self._rows[chunk]
            assert start <= address < end, "a piece lies outside its registration"
            part = min(size, end - address)
            parts.append((address - start + iova, part, remote_key if remote else local_key))
            address, size, chunk = address + part, size - part, chunk + 1
        return parts

    def _chunks_of(self, addresses: Int64) -> Int64:
        chunks: Int64
        if self._even_size:
            chunks = addresses - self._start_list[0]
            chunks //= self._even_size
        else:
            chunks = self._starts.searchsorted(addresses, "right") - 1
        return chunks

    def locate_even(self, scatter_list: ScatterList, remote: bool) -> tuple[Int64, Integers] | None:
        """`locate` for pieces of one length that need no cutting or merging: addresses and keys."""
        if (addresses := scatter_list.even()) is None:
            return None
        length, sample = scatter_list.size // scatter_list.pieces, addresses[:_SAMPLE]
        # Merging a few by chance would save little, and make the two sides' pieces differ.
        if np.count_nonzero(sample[1:] - sample[:-1] == length) > len(sample) // 8:
            return None
        if (chunk := self._aligned_chunks(addresses, length)) is None:
            room = self._ends.take(chunk := self._chunks_of(addresses))
            if np.subtract(room, addresses, out=room).min() < length:
                return None
        keys = self._remote if remote else self._local
        return self._shifted(addresses, chunk), keys.take(chunk)

    def _aligned_chunks(self, addresses: Int64, length: int) -> Int64 | None:
        """`_chunks_of`, if all are aligned to a power of two, so that no piece can span two."""
        size, start = self._even_size, self._start_list[0]
        if size < length or size & (size - 1) or length & (length - 1):
            return None
        chunks: Int64 = addresses - start
        if np.bitwise_or.reduce(chunks) & (length - 1):
            return None
        chunks >>= size.bit_length() - 1
        return chunks

    def _shifted(self, addresses: Int64, chunk: Int64) -> Int64:
        shifts = self._shifts.item(0) if self._one_shift else self._shifts.take(chunk)
        shifted: Int64 = addresses if self._one_shift and not shifts else addresses + shifts
        return shifted

    def locate(self, scatter_list: ScatterList, remote: bool) -> Pieces:
        addresses, edges = scatter_list.merged()
        ends, chunk = addresses + (edges[1:] - edges[:-1]), self._chunks_of(addresses)
        if (ends > self._ends.take(chunk)).any():
            counts = self._starts.searchsorted(ends) - chunk
            piece = np.arange(len(chunk)).repeat(counts)
            chunk = (chunk - running_total(counts)[:-1])[piece] + np.arange(len(piece))
            addresses = np.maximum(addresses[piece], self._starts[chunk])
            edges = running_total(np.minimum(ends[piece], self._ends[chunk]) - addresses)
            assert edges[-1] == scatter_list.size, "a piece lies outside its registration"
        keys = self._remote if remote else self._local
        return Pieces(self._shifted(addresses, chunk), edges, keys.take(chunk))


def write_grant(grant: pb.Grant, keys: Keys, scatter_lists: Sequence[ScatterList]) -> None:
    only = scatter_lists[0]
    if len(scatter_lists) == 1 == only.pieces:
        addresses = sizes = remote = b""
        for address, size, key in keys.locate_run(only.address, only.size, True):
            addresses += address.to_bytes(8, "little")
            sizes, remote = sizes + size.to_bytes(4, "little"), remote + key.to_bytes(4, "little")
        grant.addresses, grant.sizes, grant.keys = addresses, sizes, remote
        return
    if len(scatter_lists) == 1 and (even := keys.locate_even(only, remote=True)):
        grant.addresses, grant.keys = even[0].astype("<i8", copy=False).tobytes(), even[1].tobytes()
        grant.sizes = _even_sizes(only)
        return
    several = [keys.locate(scatter_list, remote=True) for scatter_list in scatter_lists]
    grant.addresses = b"".join(it.addresses.astype("<i8", copy=False).data for it in several)
    grant.sizes = b"".join((it.edges[1:] - it.edges[:-1]).astype("<u4").data for it in several)
    grant.keys = b"".join(it.keys.astype("<u4", copy=False).data for it in several)


def _even_sizes(pieces: ScatterList) -> bytes:
    return (pieces.size // pieces.pieces).to_bytes(4, "little") * pieces.pieces


def read_grant(grant: pb.Grant) -> Pieces:
    addresses, sizes, keys = grant.addresses, grant.sizes, grant.keys
    if len(addresses) == 2 * len(sizes) == 2 * len(keys) and not len(sizes) % 4:
        lengths = np.frombuffer(sizes, "<u4").astype(np.int64)
        edges = running_total(lengths)
        if edges[-1] == grant.end - grant.begin and lengths.all() and len(edges) < 1 << 16:
            remote = np.frombuffer(keys, "<u4").astype(np.int64)
            return Pieces(np.frombuffer(addresses, "<i8"), edges, remote)
    raise Unavailable("the peer granted pieces that do not make up their window")


def requests(ours: Pieces, theirs: Pieces, skip: int) -> Columns:
    """Their `Columns`. Ours begin `skip` into theirs."""
    edges, targets = ours.edges, theirs.edges - skip
    if len(edges) == len(targets) and (edges == targets).all():
        return ours.addresses, edges[1:] - edges[:-1], ours.keys, theirs.addresses, theirs.keys
    edges = np.union1d(edges, targets[(targets > 0) & (targets < edges[-1])])
    reads, here = recut(ours.addresses, ours.edges, edges)
    writes, there = recut(theirs.addresses, targets, edges)
    return reads, edges[1:] - edges[:-1], ours.keys[here], writes, theirs.keys[there]


def some_rows(columns: Columns, first: int, count: int) -> Columns:
    if len(columns[0]) <= count:
        return columns
    rows = slice(first, first + count)
    return [column[rows] for column in columns]  # type: ignore[return-value]


def requests_for(keys: Keys, ours: ScatterList, grant: pb.Grant, skip: int) -> Columns:
    """For a scatter list that goes `skip` bytes into a grant. One piece needs no NumPy."""
    addresses, sizes, remote = grant.addresses, grant.sizes, grant.keys
    count = len(sizes) // 4
    whole = len(addresses) == 2 * len(sizes) == 2 * len(remote) == 8 * count
    if whole and ours.pieces == 1 and count <= _FEW and not skip:
        theirs = struct.unpack(f"<{count}Q{2 * count}I", addresses + sizes + remote)
        fits = sum(theirs[count : 2 * count]) == grant.end - grant.begin >= ours.size
        if fits and max(theirs) < 1 << 63:
            return _paired(keys.locate_run(ours.address, ours.size, False), theirs, count)
    is_all = whole and ours.pieces == count and ours.size == grant.end - grant.begin
    # Both sides are cut alike, as two KV caches are.
    if is_all and sizes == _even_sizes(ours) and (even := keys.locate_even(ours, remote=False)):
        lengths, rkeys = np.frombuffer(sizes, "<u4"), np.frombuffer(remote, "<u4")
        return even[0], lengths, even[1], np.frombuffer(addresses, "<i8"), rkeys
    return requests(keys.locate(ours, remote=False), read_grant(grant), skip)


def _paired(ours: Sequence[tuple[int, int, int]], theirs: Sequence[int], count: int) -> Columns:
    """`theirs` has `count` addresses, then as many sizes, and then their keys."""
    if count == 1 == len(ours):
        ((read, size, key),) = ours
        return [read], [size], [key], [theirs[0]], [theirs[2]]
    rows, at, write, room = [], -1, 0, 0
    for read, left, key in ours:
        while left:
            while not room:
                at += 1
                write, room = theirs[at], theirs[count + at]
            size = min(left, room)
            rows.append((read, size, key, write, theirs[2 * count + at]))
            read, left, write, room = read + size, left - size, write + size, room - size
    return list(map(list, zip(*rows, strict=True)))
