"""Launch the kernel `copy_grid` of `scatter.cu`, which explains its parameters."""

import ctypes
import math
import struct
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpuferry._shared.gpu.driver import THREADS, KernelCall, Stream
from gpuferry._shared.gpu.scatter import BLOCKS_ACROSS_PCIE, Kernels
from gpuferry._shared.grids import Axis, Grid, GridCopy

#: The most bytes of one launch. Every axis has two entries or more, so there are at most 30.
_MOST_BYTES, _MOST_AXES = 1 << 30, 30
# `CopyOfGrid` in scatter.cu is a flag, the address of its tables, a head, and the axes.
_FLAG, _HEAD, _AXIS = struct.Struct("<3Q"), struct.Struct("<10q"), struct.Struct("<IHHQqq")
#: The head begins with these.
_ADDRESSES = struct.Struct("<2q")
_TABLES_AT, _HEAD_AT = _FLAG.size, _FLAG.size + 8
_PARAMETER_BYTES = _HEAD_AT + _HEAD.size + _MOST_AXES * _AXIS.size

#: `RUN` in scatter.cu, for each size of a word, and `BATCH`.
_RUNS, _BATCH = {1: 16, 2: 16, 4: 8, 8: 4, 16: 4}, 4
_SECTOR_BYTES, _WIDEST = 32, 16
# With fewer words than this side by side in the destination, turning would scatter the writes.
_NARROWEST_TURN = 16


class GridWork(NamedTuple):
    """One launch, worked out but for where its tables will lie."""

    parameter: bytes
    tiles: int
    #: The offsets of its listed axes, which have to be uploaded. Often there are none.
    tables: bytes


def grid_work(source: Grid, destination: Grid) -> GridWork:
    """The grids must be as `GridCopy.between` needs them."""
    if any(axis.offsets for axis in source.axes + destination.axes):
        return _work(source, destination)
    # Only an address's alignment affects the work, so all tensors of one layout can share it.
    read, write = source.address, destination.address
    work = _kept_work(Grid(read % _WIDEST, *source[1:]), Grid(write % _WIDEST, *destination[1:]))
    first, second = _ADDRESSES.unpack_from(work.parameter)
    moved = _ADDRESSES.pack(first + (read & -_WIDEST), second + (write & -_WIDEST))
    return GridWork(moved + work.parameter[_ADDRESSES.size :], work.tiles, b"")


def _work(source: Grid, destination: Grid) -> GridWork:
    if source.nbytes > _MOST_BYTES:
        raise ValueError("a grid is too large for one launch")
    copy = GridCopy.between(source, destination)
    word, axes = _word(copy), list(copy.axes)
    if copy.length > word:
        axes.append((Axis(copy.length // word, word),) * 2)
    turning, turn, lanes = copy.turning_axis(), (0, 0, 0), THREADS
    if (
        turning is not None
        and copy.length == word
        and abs(axes[turning][0].stride) < _SECTOR_BYTES
        and math.prod(ours.size for ours, _ in axes[turning + 1 :]) >= _NARROWEST_TURN
    ):
        ours, theirs = axes.pop(turning)
        turn, runs = (ours.size, ours.stride, theirs.stride), -(-ours.size // _RUNS[word])
        lanes = max(32, THREADS >> (runs - 1).bit_length())
    count = math.prod(ours.size for ours, _ in axes)
    tiles = -(-count // (THREADS * _BATCH))
    if turn[0]:
        tiles = -(-count // lanes) * -(-runs // (THREADS // lanes))
    head = copy.read, copy.write, word, count, len(axes), tiles, *turn, lanes.bit_length() - 1
    packed, tables = [_HEAD.pack(*head)], b""
    for pair in reversed(axes):
        listed, steps = 0, []
        for side, axis in enumerate(pair):
            listed |= bool(axis.offsets) << side
            steps.append(len(tables) // 8 if axis.offsets else axis.stride)
            tables += axis.offsets
        size = pair[0].size
        shift = 31 + (size - 1).bit_length()
        packed.append(_AXIS.pack(size, shift, listed, -(-(1 << shift) // size), *steps))
    return GridWork(b"".join(packed), tiles, tables)


# A model has few layouts, and a small copy takes less time than `_work` does.
_kept_work = lru_cache(maxsize=1024)(_work)


def _word(copy: GridCopy) -> int:
    """The widest load for which every piece is aligned on both sides."""
    bits = _WIDEST | copy.read | copy.write | copy.length
    for pair in copy.axes:
        for axis in pair:
            bits |= int(np.bitwise_or.reduce(axis.steps())) if axis.offsets else axis.stride
    return bits & -bits


class GridLaunch:
    """The parameters of `copy_grid`. It is used as `scatter.Launch` is."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernel, self._most_blocks, self._blocks = kernels.copy_grid, kernels.warps, 1
        parameters = ctypes.create_string_buffer(_PARAMETER_BYTES)
        self._bytes = memoryview(parameters).cast("B")
        self._launch = kernels.driver.bind(self._kernel, parameters)

    def describe(self, work: GridWork, tables: int, across_pcie: bool = False) -> None:
        """`tables` is the address on the GPU at which `work.tables` will lie."""
        self._bytes[_TABLES_AT:_HEAD_AT] = tables.to_bytes(8, "little")
        self._bytes[_HEAD_AT : _HEAD_AT + len(work.parameter)] = work.parameter
        self._blocks = min(work.tiles, BLOCKS_ACROSS_PCIE if across_pcie else self._most_blocks)

    def queue(self, stream: Stream, counter: int = 0, flag: int = 0, value: int = 0) -> None:
        """Until it has been described, this launches a kernel that does nothing."""
        _FLAG.pack_into(self._bytes, 0, counter, flag, value)
        self._launch(self._blocks, stream)

    def call(self) -> KernelCall:
        """What `queue` would launch with no flag."""
        parameter = bytes(_FLAG.size) + self._bytes[_FLAG.size :].tobytes()
        return KernelCall(self._kernel, self._blocks, parameter)
