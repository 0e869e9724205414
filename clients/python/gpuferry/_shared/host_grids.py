"""Copy between two grids of host memory, inside NumPy and in tiles that stay in a cache."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuferry._shared.grids import Axis, Grid, GridCopy
from gpuferry._shared.pieces import array_at

# A tile fits the L2 cache, and is large enough that threads seldom compete for the GIL.
_TILE_BYTES = 256 << 10
# An entry of a listed axis that is this large is worth a call from Python.
_LARGE_ENTRY = 32 << 10
_CACHE_LINE = 64
# NumPy's inner loop follows the destination's fastest axis, and is slow if that is this short.
_SHORT_AXIS = 4


def copy_grids(source: Grid, destination: Grid) -> None:
    """The grids must be as `GridCopy.between` needs them."""
    copy = GridCopy.between(source, destination)
    listed = [bool(ours.offsets or theirs.offsets) for ours, theirs in copy.axes]
    turning = copy.turning_axis() if copy.length < _CACHE_LINE else None
    tile = _tile(copy, listed)
    cuts = [
        [
            [axis.cut(first, min(step, axis.size - first)) for axis in pair]
            for first in range(0, pair[0].size, step)
        ]
        for pair, step in zip(copy.axes, tile, strict=True)
    ]
    gathered = [is_listed and step > 1 for is_listed, step in zip(listed, tile, strict=True)]
    for chosen in itertools.product(*cuts):
        reads, writes = (
            Grid(
                address + sum(it[side][0] for it in chosen),
                tuple(it[side][1] for it in chosen),
                copy.length,
            )
            for side, address in enumerate((copy.read, copy.write))
        )
        if any(gathered):
            (out, written), (values, read) = _rows(writes, gathered), _rows(reads, gathered)
            out[written] = values[read]
        else:
            _copy_tile(_array(reads), _array(writes), turning)


def _tile(copy: GridCopy, listed: Sequence[bool]) -> list[int]:
    """How many entries of each axis a tile has. It is about as long on both sides."""
    tile = [ours.size for ours, _ in copy.axes]
    strides = [min(abs(a.stride) or abs(b.stride), abs(b.stride)) for a, b in copy.axes]
    while copy.length * math.prod(tile) > _TILE_BYTES and max(tile, default=1) > 1:
        widest = max(range(len(tile)), key=lambda at: (tile[at] - 1) * (strides[at] or 1))
        tile[widest] = -(-tile[widest] // 2)
    steps = list(zip(tile, listed, strict=True))
    entry = copy.length * math.prod(step for step, is_listed in steps if not is_listed)
    return [1 if is_listed and entry >= _LARGE_ENTRY else step for step, is_listed in steps]


def _array(grid: Grid) -> NDArray[Any]:
    """A regular grid as an array whose elements are its pieces."""
    kind = "u" if grid.length in (1, 2, 4, 8) else "V"
    shape, strides = [axis.size for axis in grid.axes], [axis.stride for axis in grid.axes]
    return array_at(grid.address, f"|{kind}{grid.length}", shape or [1], strides or [0])


def _rows(grid: Grid, gathered: Sequence[bool]) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """An array with a row at every byte, and the rows that the `gathered` axes pick from it."""
    picking = tuple(itertools.compress(grid.axes, gathered))
    rest = (axis for axis, picks in zip(grid.axes, gathered, strict=True) if not picks)
    addresses = Grid(grid.address, picking, 0).addresses()
    low, high = int(addresses.min()), int(addresses.max())
    return _array(Grid(low, (Axis(high - low + 1, 1), *rest), grid.length)), addresses - low


def _copy_tile(source: NDArray[Any], destination: NDArray[Any], turning: int | None) -> None:
    if destination.ndim > 1 and destination.shape[-1] <= _SHORT_AXIS:
        for at in range(destination.shape[-1]):
            destination[..., at] = source[..., at]
        return
    if turning is not None and source.shape[turning] * source.itemsize >= _CACHE_LINE:
        # Rows that lie a power of two apart evict each other from the cache, so reading across
        # them is slow. They are first copied whole, to rows an odd number of lines apart.
        rows = np.moveaxis(source, turning, -1)
        lines = -(-rows.shape[-1] * rows.itemsize // _CACHE_LINE) | 1
        width = -(-lines * _CACHE_LINE // rows.itemsize)
        padded = np.empty((*rows.shape[:-1], width), rows.dtype)[..., : rows.shape[-1]]
        padded[...] = rows
        source = np.moveaxis(padded, -1, turning)
    destination[...] = source
