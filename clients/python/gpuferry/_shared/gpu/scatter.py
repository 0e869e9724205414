"""Load and launch the kernels in `scatter.cu`, which explains their parameters."""

import ctypes
import struct
from collections.abc import Callable
from functools import partial
from importlib import resources
from typing import TypeAlias

from gpuferry._shared.gpu.driver import THREADS, Driver, GpuInfo, KernelCall, Stream

#: The fields of `Side` in scatter.cu: table, rows, begin, width, scale, length, count, indices.
Side: TypeAlias = tuple[int, int, int, int, int, int, int, int]
#: Queues a copy on a stream.
Queue: TypeAlias = Callable[[Stream], None]

#: The most indices of a side that travel in the launch itself.
FEW_INDICES = 64

# `Copy` in scatter.cu is its sides and sizes, then the flag. `CopyOfFew` adds each side's indices.
_COPY, _FLAG = struct.Struct("<20q"), struct.Struct("<QQQ")
_UNLESS = struct.Struct("<2q")
_UNLESS_AT, _FLAG_AT = _COPY.size - _UNLESS.size, _COPY.size
_FEW_READS = _FLAG_AT + _FLAG.size
_FEW_WRITES = _FEW_READS + 8 * FEW_INDICES
_PARAMETER_BYTES = _FEW_WRITES + 8 * FEW_INDICES
_PIECE, _LONG_PIECE = struct.Struct("<6Q"), struct.Struct("<4Q")
_pack_flag, _pack_piece = _FLAG.pack_into, _PIECE.pack_into

_WARPS_PER_BLOCK = THREADS // 32
_PIECE_BLOCK_BYTES = 1024 * _WARPS_PER_BLOCK
_WORD_BYTES = 16
_LONG_PIECE_BLOCK_BYTES = _WORD_BYTES * THREADS
# `long_piece` prefetches this fraction of the L2 cache ahead. Much further, and lines could be
# evicted before they are used.
_PREFETCHED_SHARE = 1 / 32
# Enough warps to fill the link to the host, and few enough to leave most multiprocessors free.
BLOCKS_ACROSS_PCIE = 16


def contiguous(address: int) -> Side:
    return address, 0, 0, 0, 0, 0, 0, 0


class Kernels:
    """The kernels, loaded on one GPU until the process exits.

    Loading may wait for the GPU's other work. Do it with that GPU current.
    """

    def __init__(self, driver: Driver, gpu: GpuInfo) -> None:
        here = resources.files(__package__)
        source, ptx = ((here / f"scatter.{kind}").read_bytes() for kind in ("cu", "ptx"))
        self.driver, self.warps = driver, 32 * gpu.multiprocessors
        blocks_ahead = int(gpu.l2_bytes * _PREFETCHED_SHARE) // _LONG_PIECE_BLOCK_BYTES
        self._words_ahead = blocks_ahead * THREADS
        names = "scatter", "scatter_few", "check", "piece", "long_piece", "store_word", "copy_grid"
        loaded = driver.load_kernels(source, ptx, names)
        self.scatter, self.scatter_few, self.check = loaded[:3]
        self._piece, self._long_piece, self._store_word, self.copy_grid = loaded[3:]
        self._parameter = ctypes.create_string_buffer(_PIECE.size)
        self._launch_piece = driver.bind(self._piece, self._parameter)
        long_one = (ctypes.c_char * _LONG_PIECE.size).from_buffer(self._parameter)
        self._launch_long_piece = driver.bind(self._long_piece, long_one)

    def piece(self, write: int, read: int, size: int, counter: int, flag: int, value: int) -> Queue:
        """What queues `piece`. The last three are as for `Launch.queue`.

        This and `long_piece` share their parameters, so use the result before calling either again.
        """
        _pack_piece(self._parameter, 0, write, read, size, counter, flag, value)
        return partial(self._launch_piece, -(-size // _PIECE_BLOCK_BYTES))

    def long_piece(self, write: int, read: int, size: int) -> Queue:
        """What queues `long_piece`, or the driver's copy if the piece is not aligned for that."""
        if (write | read | size) % _WORD_BYTES:
            return partial(self.driver.copy, write, read, size)
        words = size // _WORD_BYTES
        _LONG_PIECE.pack_into(self._parameter, 0, write, read, words, self._words_ahead)
        return partial(self._launch_long_piece, -(-size // _LONG_PIECE_BLOCK_BYTES))

    def piece_call(self, write: int, read: int, size: int) -> KernelCall:
        """The launch that copies a piece."""
        if (write | read | size) % _WORD_BYTES:
            parameter = _PIECE.pack(write, read, size, 0, 0, 0)
            return KernelCall(self._piece, -(-size // _PIECE_BLOCK_BYTES), parameter)
        parameter = _LONG_PIECE.pack(write, read, size // _WORD_BYTES, self._words_ahead)
        blocks = -(-size // _LONG_PIECE_BLOCK_BYTES)
        return KernelCall(self._long_piece, blocks, parameter)

    def flag_call(self, flag: int, value: int) -> KernelCall:
        """The launch that sets a flag, after one that copies."""
        return KernelCall(self._store_word, 1, struct.pack("<2Q", flag, value))


class Check:
    """The parameters of `check` for `count` pairs of indices, which can be queued many times."""

    def __init__(
        self,
        kernels: Kernels,
        count: int,
        reads: tuple[int, int],
        writes: tuple[int, int],
        checked: int,
        stamps: int,
        refused: int,
        verdict: int,
    ) -> None:
        """`reads` and `writes` are each side's width and limit. The rest are addresses."""
        words = 0, *reads, 0, *writes, count, checked, stamps, 0, refused, verdict
        parameters = ctypes.create_string_buffer(struct.pack("<12q", *words), 8 * len(words))
        self._words, self._blocks = (
            memoryview(parameters).cast("B").cast("q"),
            -(-count // THREADS),
        )
        self._launch = kernels.driver.bind(kernels.check, parameters)

    def queue(self, stream: Stream, reads: int, writes: int, serial: int) -> None:
        """Check the arrays at these addresses. Each launch needs a new `serial`."""
        words = self._words
        words[0], words[3], words[9] = reads, writes, serial
        self._launch(self._blocks, stream)


class Launch:
    """The parameters of `scatter`, which can be queued again and again.

    The driver copies them as it queues the kernel, so they may be changed right after that.
    """

    def __init__(self, kernels: Kernels) -> None:
        self._kernel, self._warps, self._blocks = kernels.scatter, kernels.warps, 1
        parameters = ctypes.create_string_buffer(_PARAMETER_BYTES)
        self._bytes = memoryview(parameters).cast("B")
        bind, copy = kernels.driver.bind, (ctypes.c_char * _FEW_READS).from_buffer(parameters)
        self._launch = self._without_indices = bind(kernels.scatter, copy)
        self._with_indices = bind(kernels.scatter_few, parameters)

    def describe(
        self,
        source: Side,
        destination: Side,
        size: int,
        pieces: int,
        across_pcie: bool = False,
    ) -> None:
        """A copy of `size` bytes, in at most so many `pieces` on a side.

        `across_pcie` says that a side is in pinned host memory.
        """
        # A tile is long enough to repay its table look-ups, and short enough to feed every warp.
        tile = size // self._warps
        if tile > 1024:
            tile = min(tile, 4096 if across_pcie else 16384)
            tile = 1 << min(tile, 8 * (size // pieces)).bit_length() >> 1
        else:
            tile = 1024 if size >= 128 * pieces else 1 << (size // pieces).bit_length() << 2
        blocks = -(-size // (tile * _WARPS_PER_BLOCK)) or 1
        self._blocks = min(blocks, BLOCKS_ACROSS_PCIE) if across_pcie else blocks
        _COPY.pack_into(self._bytes, 0, *source, *destination, size, tile, 0, 0)
        self._launch = self._without_indices

    def unless(self, word: int, value: int) -> None:
        """After `describe`: do nothing at all if the word at this address on the GPU is `value`."""
        _UNLESS.pack_into(self._bytes, _UNLESS_AT, word, value)

    def set_indices(self, reads: bytes, writes: bytes) -> None:
        """After `describe`: each side's indices as int64, if no array on the GPU has them."""
        self._bytes[_FEW_READS : _FEW_READS + len(reads)] = reads
        self._bytes[_FEW_WRITES : _FEW_WRITES + len(writes)] = writes
        self._launch = self._with_indices

    def queue(self, stream: Stream, counter: int = 0, flag: int = 0, value: int = 0) -> None:
        """With a `flag`, the kernel stores `value` at that address once every byte is visible.

        It then needs a `counter`: the address of a zero on the GPU that only this stream uses.
        """
        _pack_flag(self._bytes, _FLAG_AT, counter, flag, value)
        self._launch(self._blocks, stream)

    def with_flag(self, counter: int, flag: int, value: int) -> Queue:
        """`queue` in two steps: this returns the second."""
        _pack_flag(self._bytes, _FLAG_AT, counter, flag, value)
        return partial(self._launch, self._blocks)

    def call(self) -> KernelCall:
        """What `queue` would launch with no flag. It is not for a copy that has `set_indices`."""
        parameter = self._bytes[:_FLAG_AT].tobytes() + bytes(_FLAG.size)
        return KernelCall(self._kernel, self._blocks, parameter)
