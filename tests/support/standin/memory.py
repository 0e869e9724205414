"""The stand-in's memory: each allocation is a file, which every process that opens it maps.

It is as strict as hardware: touching an address that the GPU cannot reach poisons the context.
"""

import itertools
import mmap
import os
import secrets
import threading
from bisect import bisect_right, insort
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gpuferry.pages import _libc  # By its released path, to run beneath the last release too.
from tests.support.standin.machine import FOLDER, VISIBLE, Failure, current, fail_if

TOTAL, GRANULE = 1 << 36, 2 << 20
_MAP_FIXED = 0x10


@dataclass
class Range:
    address: int
    size: int
    #: None for pinned host memory.
    gpu: int | None
    #: "ipc", "imported", "managed", "vmm" or "pinned".
    kind: str
    file: Path | None = None
    users: int = 1
    #: For "vmm": the GPUs that have been given access.
    readers: set = field(default_factory=set)
    #: For "vmm": it was made with a type of handle that can be exported.
    shareable: bool = True
    id: int = field(default_factory=itertools.count(1).__next__)


ranges, peers = {}, set()
_starts, _lock = [], threading.RLock()
_top = 1 << 45


def margin(size):
    """How far into its first page an allocation begins. The driver aligns only large ones."""
    return 512 if size % GRANULE else 0


def reserve(size):
    """Reservations lie end to end, as the real driver's do."""
    global _top
    with _lock:
        address, _top = _top, _top + size + -size % mmap.PAGESIZE
    return address


def add(added):
    with _lock:
        ranges[added.address] = added
        insort(_starts, added.address)
    return added


def remove(address):
    with _lock:
        if address not in ranges:
            raise Failure("INVALID_VALUE")
        _starts.remove(address)
        gone = ranges.pop(address)
    if gone.file:
        skip = address % mmap.PAGESIZE
        _libc.munmap(address - skip, skip + gone.size)
    return gone


def find(address):
    with _lock:
        at = bisect_right(_starts, address)
        found = ranges[_starts[at - 1]] if at else None
    return found if found and address < found.address + found.size else None


def new_file(size):
    """Its name holds its GPU and the allocation's size."""
    fail_if("full", "OUT_OF_MEMORY")
    if size > TOTAL:
        raise Failure("OUT_OF_MEMORY")
    path = FOLDER / f"{VISIBLE[current()]}-{size:x}-{secrets.token_hex(12)}"
    length = margin(size) + size
    path.touch()
    os.truncate(path, length + -length % mmap.PAGESIZE)
    return path


def described(path):
    """The ordinal and size of the allocation in a file."""
    try:
        gpu, size, _ = path.name.split("-")
        return VISIBLE.index(int(gpu)), int(size, 16)
    except ValueError:
        raise Failure("INVALID_VALUE") from None


def map_file(path, kind, page=None):
    gpu, size = described(path)
    page, length = page or reserve(margin(size) + size), margin(size) + size
    with path.open("r+b") as file:
        rights, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        if _libc.mmap(page, length, rights, flags, file.fileno(), 0) == -1:
            raise Failure("OUT_OF_MEMORY")
    return add(Range(page + margin(size), size, gpu, kind, path))


def used_bytes():
    """Of all allocations that any process still has mapped, freed by their maker or not."""
    names = set()
    for maps in Path("/proc").glob("[0-9]*/maps"):
        with suppress(OSError):
            lines = maps.read_text().splitlines()
            names |= {line.split()[5] for line in lines if f" {FOLDER}/" in line}
    return sum(int(name.rsplit("-", 2)[1], 16) for name in names)


def reach(gpu, address, size, by_copy_engine):
    """The daemon must only ever name memory that this GPU, or its copy engine, can reach."""
    while size > 0:
        if not (found := find(address)):
            raise Failure("ILLEGAL_ADDRESS")
        if found.kind == "vmm":
            allowed = gpu in found.readers
        else:
            allowed = found.gpu in (None, gpu) or (gpu, found.gpu) in peers
        if not allowed or (found.gpu not in (None, gpu) and not by_copy_engine):
            raise Failure("ILLEGAL_ADDRESS")
        step = found.address + found.size - address
        if step < size and found.kind != "vmm":  # Only chunks may be crossed.
            raise Failure("ILLEGAL_ADDRESS")
        address, size = address + step, size - step
