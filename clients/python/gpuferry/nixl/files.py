"""Offer NIXL's back ends for files. This process reads and writes them itself."""

import ctypes
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

import gpuferry
from gpuferry.nixl import errors
from gpuferry.nixl.constants import VRAM_SEG, nixl_mem_t
from gpuferry.nixl.descriptors import Table
from gpuferry.nixl.memory import Memory
from gpuferry.nixl.requests import Request

#: A descriptor's fourth field may be "WORD,...:PATH". These are the words, of which the first two
#: say how the file is accessed.
_FLAGS = {
    b"ro": os.O_RDONLY,
    b"rw": os.O_RDWR,
    b"create": os.O_CREAT,
    b"direct": os.O_DIRECT,
    b"sync": os.O_SYNC,
    b"noatime": os.O_NOATIME,
}
#: The most bytes to move at once. GPU memory passes through a host buffer of this size.
_STEP_BYTES = 16 << 20


class _File:
    """An open file. If it was opened from a path, it is closed with its last reference."""

    def __init__(self, descriptor: int, owned: bool) -> None:
        self.descriptor, self.owned = descriptor, owned
        if owned:
            weakref.finalize(self, os.close, descriptor)


class _Registered(NamedTuple):
    """A range of a file. A length of 0 reaches to any offset."""

    offset: int
    length: int
    file: _File


def _open(number: int, text: bytes) -> _File:
    """The file that a descriptor names: by a path in its text, or else by its device number."""
    words, colon, path = text.partition(b":")
    access, *options = words.split(b",")
    if not (colon and access in (b"ro", b"rw") and all(it in _FLAGS for it in options)):
        return _File(number, owned=False)
    try:
        return _File(os.open(path, sum(_FLAGS[it] for it in {access, *options}), 0o644), owned=True)
    except (OSError, ValueError) as error:
        raise errors.nixlBackendError(f"cannot open {os.fsdecode(path)!r}: {error}") from None


def query(path: bytes) -> dict[str, str] | None:
    """What NIXL says of a file, or None if there is none."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    facts = {"size": status.st_size, "mode": status.st_mode, "mtime": int(status.st_mtime)}
    return {name: str(value) for name, value in facts.items()}


class Files:
    """The files that are registered with one back end, by their descriptors' device number."""

    def __init__(self) -> None:
        self._by_number: dict[int, list[_Registered]] = {}
        self._lock = threading.RLock()

    def __bool__(self) -> bool:
        return bool(self._by_number)

    def register(self, table: Table, texts: Sequence[bytes]) -> None:
        rows = table.tolist()
        files = [_open(number, text) for (*_, number), text in zip(rows, texts, strict=True)]
        with self._lock:
            uses = Counter(number for *_, number in rows)
            for (*_, number), file in zip(rows, files, strict=True):
                if file.owned and (uses[number] > 1 or number in self._by_number):
                    raise errors.nixlBackendError(
                        f"device {number}: each path needs its own number"
                    )
            for (offset, length, number), file in zip(rows, files, strict=True):
                self._by_number.setdefault(number, []).append(_Registered(offset, length, file))

    def deregister(self, table: Table) -> None:
        with self._lock:
            remaining: dict[int, list[_Registered]] = {}
            for offset, length, number in table.tolist():
                ranges = remaining.setdefault(number, list(self._by_number.get(number, ())))
                if not (found := [it for it in ranges if it[:2] == (offset, length)]):
                    raise errors.nixlNotFoundError(
                        f"({offset}, {length}, {number}) is not registered"
                    )
                ranges.remove(found[0])
            for number, ranges in remaining.items():
                self._by_number[number] = ranges
                if not ranges:
                    del self._by_number[number]

    def locate(self, table: Table, extents: Table | None = None) -> list[_File]:
        """The file of each descriptor, which must lie within a registered range."""
        files, sizes = [], table[:, 1] if extents is None else extents
        for (offset, _, number, *_), size in zip(table.tolist(), sizes.tolist(), strict=True):
            for start, length, file in self._by_number.get(number, ()):
                if (
                    start <= offset
                    and size >= 0
                    and (not length or offset + size <= start + length)
                ):
                    files.append(file)
                    break
            else:
                raise errors.nixlNotFoundError(
                    f"({offset}, {size}, {number}) lies in no file that has been registered"
                )
        return files


class FileRequest(Request):
    """A transfer between memory and files, which a thread does one descriptor after another."""

    def __init__(
        self,
        client: gpuferry.Client,
        writing: bool,
        near: tuple[Memory, nixl_mem_t, Table],
        far: tuple[Files, Table],
    ) -> None:
        self._client, self.writing = client, writing
        (self._memory, self._kind, self._ours), (self._files, self._theirs) = near, far
        self._locate()

    def _locate(self) -> list[_File]:
        self._memory.locate(self._kind, self._ours)
        return self._files.locate(self._theirs)

    def set_note(self, note: bytes) -> None:
        raise errors.nixlBackendError("a transfer to or from files cannot notify")

    def _count_descriptors(self) -> int:
        follows: Any = self.merges
        for addresses, lengths, devices in self._ours.T, self._theirs.T:
            follows &= ((addresses + lengths)[:-1] == addresses[1:]) & (devices[:-1] == devices[1:])
        return len(self._ours) - int(np.count_nonzero(follows))

    def post(self) -> None:
        self._began, files = time.monotonic(), self._locate()
        self._posting, self._nbytes = time.monotonic() - self._began, int(self._ours[:, 1].sum())
        self._posted, self.ended = True, False
        self._in_thread(lambda: self._run(files))

    def _run(self, files: list[_File]) -> None:
        size = min(_STEP_BYTES, int(self._ours[:, 1].max()))
        rows = zip(self._ours.tolist(), self._theirs[:, 0].tolist(), files, strict=True)
        with self._client.allocate(size) if self._kind == VRAM_SEG else nullcontext() as buffer:
            for (address, length, device), offset, file in rows:
                for at in range(0, length, _STEP_BYTES):
                    if self._released:
                        raise errors.nixlCancelledError("this transfer handle has been released")
                    step = min(_STEP_BYTES, length - at)
                    piece = np.array([[address + at, step, device]])
                    if buffer:
                        self._through(buffer, piece, file, offset + at)
                    else:
                        self._directly(piece, file, offset + at)
        self._moving = time.monotonic() - self._began - self._posting

    def _directly(self, piece: Table, file: _File, at: int) -> None:
        """Host memory has no region, so only this notices that it has gone."""
        registration, part, _, size = self._memory.locate_one(self._kind, piece)
        tensors = registration.tensors
        if tensors and tensors[part].data_ptr() != registration.keys[part][2]:
            raise errors.nixlInvalidParamError("a tensor has been freed or moved")
        self._access(memoryview((ctypes.c_uint8 * size).from_address(piece.item(0))), file, at)

    def _through(self, buffer: gpuferry.Region, piece: Table, file: _File, at: int) -> None:
        if self.writing:
            self._copy(buffer, piece)
        self._access(np.asarray(buffer)[: piece.item(1)].data, file, at)
        if not self.writing:
            self._copy(buffer, piece)

    def _copy(self, buffer: gpuferry.Region, piece: Table) -> None:
        """Copy between the buffer and GPU memory, in whichever region that is by now."""
        while True:
            span = self._memory.locate_one(self._kind, piece)
            was_closed = span.registration.closed
            try:
                sides = span.selection(), buffer.spans(0, span.length)
                self._client.put(*(sides if self.writing else sides[::-1]), stream=False).wait()
                return
            except gpuferry.NotFound:
                if was_closed or not span.registration.closed:
                    raise

    def _access(self, memory: memoryview, file: _File, offset: int) -> None:
        move = os.pwritev if self.writing else os.preadv
        while len(memory):
            try:
                count = move(file.descriptor, [memory], offset)
            except OSError as error:
                raise errors.nixlBackendError(f"file {file.descriptor}: {error}") from None
            if not count:
                raise errors.nixlBackendError(f"file {file.descriptor} ends before byte {offset}")
            memory, offset = memory[count:], offset + count

    def release(self) -> None:
        self._released = True
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()
