"""Copy between two cuts of host memory, which may be in different pieces."""

import ctypes

import numpy as np

from gpuferry._shared.pieces import copy_pieces
from gpuferryd.core.planning.layout import ScatterList, recut


def copy_scatter_lists(source: ScatterList, destination: ScatterList) -> None:
    if source.pieces == 1 == destination.pieces:
        ctypes.memmove(destination.address, source.address, source.size)
        return
    (reads, read_edges), (writes, write_edges) = source.expand(), destination.expand()
    if len(reads) == 1:
        edges, reads = write_edges, write_edges[:-1] + reads
    elif len(writes) == 1:
        edges, writes = read_edges, read_edges[:-1] + writes
    elif np.array_equal(read_edges, write_edges):
        edges = read_edges
    else:
        edges = np.union1d(read_edges, write_edges)
        reads, writes = recut(reads, read_edges, edges)[0], recut(writes, write_edges, edges)[0]
    copy_pieces(reads, writes, edges[1:] - edges[:-1], source.pieces == 1, destination.pieces == 1)
