"""Turn the two sides of a window into work requests, with no Python per piece."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuferry.errors import Unavailable
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.planning.plan import Int64, ScatterList, recut, running_total

#: The most pieces in a window that is not staged, which bounds the size of its grant.
GRANT_PIECES = 8192


class Pieces(NamedTuple):
    """As a NIC names them. Each lies within one registration."""

    addresses: Int64
    #: From 0 to their total size.
    edges: Int64
    keys: Int64


class Keys:
    """Registered chunks, by their address in the daemon."""

    def __init__(self, chunks: Int64) -> None:
        """Each row has a chunk's start and end, the NIC's address for that start, and two keys."""
        self.chunks = chunks
        self._starts, self._ends, iovas, self._local, self._remote = chunks.T.copy()
        self._shifts = iovas - self._starts

    @classmethod
    def joined(cls, several: Sequence["Keys"]) -> "Keys":
        if len(several) == 1:
            return several[0]
        chunks = np.concatenate([keys.chunks for keys in several])
        # With the mapping cache off, one allocation may be there twice.
        return cls(chunks[np.unique(chunks[:, 0], return_index=True)[1]])

    def locate(self, scatter_list: ScatterList, remote: bool) -> Pieces:
        addresses, edges = scatter_list.merged()
        ends = addresses + (edges[1:] - edges[:-1])
        chunk = self._starts.searchsorted(addresses, "right") - 1
        if (ends > self._ends[chunk]).any():
            counts = self._starts.searchsorted(ends) - chunk
            piece = np.arange(len(chunk)).repeat(counts)
            chunk = (chunk - running_total(counts)[:-1])[piece] + np.arange(len(piece))
            addresses = np.maximum(addresses[piece], self._starts[chunk])
            edges = running_total(np.minimum(ends[piece], self._ends[chunk]) - addresses)
            assert edges[-1] == scatter_list.size, "a piece lies outside its registration"
        keys = self._remote if remote else self._local
        return Pieces(addresses + self._shifts[chunk], edges, keys[chunk])


def write_grant(grant: pb.Grant, several: Sequence[Pieces]) -> None:
    grant.addresses = b"".join(it.addresses.astype("<i8").tobytes() for it in several)
    grant.sizes = b"".join((it.edges[1:] - it.edges[:-1]).astype("<u4").tobytes() for it in several)
    grant.keys = b"".join(it.keys.astype("<u4").tobytes() for it in several)


def read_grant(grant: pb.Grant) -> Pieces:
    addresses, sizes, keys = grant.addresses, grant.sizes, grant.keys
    if len(addresses) == 2 * len(sizes) == 2 * len(keys) and not len(sizes) % 4:
        lengths = np.frombuffer(sizes, "<u4").astype(np.int64)
        edges = running_total(lengths)
        if edges[-1] == grant.end - grant.begin and lengths.all() and len(edges) < 1 << 16:
            remote = np.frombuffer(keys, "<u4").astype(np.int64)
            return Pieces(np.frombuffer(addresses, "<i8"), edges, remote)
    raise Unavailable("the peer granted pieces that do not make up their window")


def requests(ours: Pieces, theirs: Pieces, skip: int) -> tuple[Int64, ...]:
    """Sources, sizes, local keys, destinations and remote keys. Ours begin `skip` into theirs."""
    edges, targets = ours.edges, theirs.edges - skip
    if len(edges) == len(targets) and (edges == targets).all():
        return ours.addresses, edges[1:] - edges[:-1], ours.keys, theirs.addresses, theirs.keys
    edges = np.union1d(edges, targets[(targets > 0) & (targets < edges[-1])])
    reads, here = recut(ours.addresses, ours.edges, edges)
    writes, there = recut(theirs.addresses, targets, edges)
    return reads, edges[1:] - edges[:-1], ours.keys[here], writes, theirs.keys[there]
