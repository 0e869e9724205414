"""Read and write pieces of files. All of it blocks, and so runs on threads.

Files are never mapped: touching a page that has been cut off a file would kill the daemon.
"""

import errno
import fcntl
import os
import stat
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpuferry._shared.pieces import MEMORY, Int64, copy_pieces
from gpuferry.errors import DeviceError, InvalidRequest, LimitExceeded, NotFound
from gpuferryd.core.memory.device import FileFacts
from gpuferryd.core.planning.plan import ScatterList

#: The most pieces that are listed at once.
MOST_PIECES = 1 << 16
#: Reading so many unwanted bytes between two pieces takes less time than a second call.
LONGEST_GAP = 16 << 10
# A piece of this size is worth a call of its own, straight into the buffer.
_LARGE_PIECE = 64 << 10
# Smaller ones are picked out of a read of about this size, which stays in the CPU's cache.
_BLOCK = 2 << 20
_FEW_PIECES = 8
_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class OpenFile(NamedTuple):
    """One file of a region. Its first byte has the `address`, which is not a real one."""

    address: int
    descriptor: int
    facts: FileFacts

    def __str__(self) -> str:
        return f"file {self.facts.name!r}"


def check(file: OpenFile) -> None:
    """Raise unless the descriptor is what its client says."""
    with _naming(file):
        status, writable = os.fstat(file.descriptor), file.facts.writable
        if not stat.S_ISREG(status.st_mode):
            raise InvalidRequest(f"{file}: is not a regular file")
        mode = fcntl.fcntl(file.descriptor, fcntl.F_GETFL)
        if mode & os.O_ACCMODE != (os.O_RDWR if writable else os.O_RDONLY) or mode & os.O_PATH:
            raise InvalidRequest(f"{file}: must be open for reading{' and writing' * writable}")
        if writable:
            # With these, the kernel goes by the writer's privileges, and ours may be the greater.
            is_a_kernel_setting = not (status.st_blocks or os.fstatvfs(file.descriptor).f_blocks)
            if is_a_kernel_setting or status.st_mode & (stat.S_ISUID | stat.S_ISGID):
                raise InvalidRequest(f"{file}: is set-user-ID or set-group-ID, or is on no disk")
        _check_unchanged(file)


def _check_unchanged(file: OpenFile) -> None:
    status, facts = os.fstat(file.descriptor), file.facts
    if status.st_size != facts.size:
        sizes = f"from {facts.size} to {status.st_size} bytes"
        verb = "shrunk" if status.st_size < facts.size else "grown"
        raise NotFound(f"{file}: has {verb} {sizes} since it was opened")
    if not facts.writable and status.st_mtime_ns != facts.modified:
        raise NotFound(f"{file}: has been modified since it was opened; open it again")


@contextmanager
def _naming(file: OpenFile) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = LimitExceeded if error.errno in _FULL else DeviceError
        raise kind(f"{file}: {error.strerror}") from None


def _file_at(files: Sequence[OpenFile], address: int) -> OpenFile:
    return files[bisect_right(files, address, key=lambda it: it.address) - 1]


def _listed(pieces: ScatterList, at: int) -> Iterator[tuple[Int64, Int64, Int64]]:
    """Batches of pieces: their addresses, their lengths, and their addresses in the buffer."""
    if not (grid := pieces.grid):
        addresses, edges = pieces.merged()
        yield addresses, np.diff(edges), at + edges[:-1]
        return
    for box in grid.boxes(0, grid.nbytes, MOST_PIECES * grid.length):
        lengths = np.full(box.pieces, box.length)
        yield box.addresses(), lengths, at + box.length * np.arange(box.pieces)
        at += box.nbytes


def write(files: Sequence[OpenFile], pieces: ScatterList, at: int) -> None:
    """Write the bytes at address `at` over pieces of the files."""
    for batch in _listed(pieces, at):
        for address, length, source in zip(*(it.tolist() for it in batch), strict=True):
            file, left = _file_at(files, address), MEMORY[source : source + length]
            with _naming(file):
                while left:
                    offset = address - file.address + length - len(left)
                    left = left[os.pwrite(file.descriptor, left, offset) :]


def read(files: Sequence[OpenFile], pieces: ScatterList, at: int) -> None:
    """Read pieces of the files, end to end, to address `at`."""
    reader = _Reader(files)
    if pieces.pieces <= _FEW_PIECES:
        # The usual window skips NumPy, since the loop needs the GIL for most of a fast load.
        for address, length in pieces.runs():
            reader.read(address, length, at)
            at += length
    else:
        for batch in _listed(pieces, at):
            reader.read_many(*batch)
    # A write sets the file's time before it changes a byte, so looking afterwards misses none.
    for file in reader.used:
        with _naming(file):
            _check_unchanged(file)


class _Reader:
    """Reads for one window, and remembers from which files."""

    def __init__(self, files: Sequence[OpenFile]) -> None:
        self._files = files
        self.used: set[OpenFile] = set()

    def read(self, address: int, length: int, target: int) -> None:
        self.used.add(file := _file_at(self._files, address))
        offset, end = address - file.address, target + length
        with _naming(file):
            while target < end:
                if not (count := os.preadv(file.descriptor, [MEMORY[target:end]], offset)):
                    _check_unchanged(file)
                    raise NotFound(f"{file}: was cut short while it was being read")
                offset, target = offset + count, target + count

    def read_many(self, addresses: Int64, lengths: Int64, targets: Int64) -> None:
        large = lengths >= _LARGE_PIECE
        for piece in np.flatnonzero(large).tolist():
            self.read(addresses.item(piece), lengths.item(piece), targets.item(piece))
        if len(small := np.flatnonzero(~large)):
            small = small[addresses[small].argsort(kind="stable")]
            self._read_small(addresses[small], lengths[small], targets[small])

    def _read_small(self, addresses: Int64, lengths: Int64, targets: Int64) -> None:
        """For pieces in the order of their addresses. Those that lie close share a call."""
        reached = np.maximum.accumulate(addresses + lengths)
        apart = (addresses[1:] - reached[:-1] > LONGEST_GAP) | (np.diff(addresses // _BLOCK) > 0)
        block = np.empty(_BLOCK + _LARGE_PIECE, np.uint8)
        for first, end in pairwise([0, *(np.flatnonzero(apart) + 1).tolist(), len(addresses)]):
            start = addresses.item(first)
            if end - first == 1:
                self.read(start, lengths.item(first), targets.item(first))
                continue
            self.read(start, reached.item(end - 1) - start, block.ctypes.data)
            in_block = addresses[first:end] - start + block.ctypes.data
            copy_pieces(in_block, targets[first:end], lengths[first:end], False, False)
