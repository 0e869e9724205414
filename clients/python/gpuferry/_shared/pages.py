"""Map host memory by address, in huge pages where the kernel allows it.

Shuffled copies in 4 KiB pages spend most of their time on address translation, in the CPU and in
the GPU alike. Unlike with `mmap.mmap`, a mapping made here keeps no descriptor open.
"""

import ctypes
import mmap
import os

from gpuferry._shared import linux

HUGE_PAGE = 2 << 20
_MAP_FIXED, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 0x10, 23, 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def _mmap(address: int, size: int, rights: int, flags: int, descriptor: int) -> int:
    mapped: int = _libc.mmap(address, size, rights, flags, descriptor, 0)
    if mapped == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapped


def map_pages(size: int, descriptor: int = -1, populate: bool = True) -> int:
    """Map a file shared, or with no descriptor new private memory. Raises OSError."""
    private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    size += -size % mmap.PAGESIZE
    # A huge page can only be mapped at a multiple of its size, so reserve more and trim.
    room = _mmap(0, size + HUGE_PAGE, 0, private, -1)
    address = room + -room % HUGE_PAGE
    _libc.munmap(room, address - room)
    _libc.munmap(address + size, room + HUGE_PAGE - address)
    flags = _MAP_FIXED | (mmap.MAP_SHARED if descriptor >= 0 else private)
    if populate and descriptor >= 0:
        flags |= mmap.MAP_POPULATE
    try:
        _mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor)
    except OSError:
        _libc.munmap(address, size)
        raise
    # All advice here is for speed alone, so a kernel that refuses it is no error.
    if descriptor < 0:
        _libc.madvise(address, size, mmap.MADV_HUGEPAGE)
    if populate and descriptor >= 0:
        _libc.madvise(address, size - size % HUGE_PAGE, _MADV_COLLAPSE)
    elif populate:
        _libc.madvise(address, size, _MADV_POPULATE_WRITE)
    return address


def new_sealed_file(name: str, size: int) -> int:
    """A memfd whose size cannot change, for the caller to close. Raises OSError."""
    descriptor = linux.memfd_create(name)
    try:
        # Its pages are made now, so that they are charged to this process and to no other.
        os.posix_fallocate(descriptor, 0, size)
        linux.add_seals(descriptor, linux.SEAL_SHRINK | linux.SEAL_GROW)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def fill_file(descriptor: int, size: int) -> None:
    """Give a new memfd all of its pages. Raises OSError."""
    os.ftruncate(descriptor, size)
    address = map_pages(size, descriptor, populate=False)
    # MADV_COLLAPSE makes huge pages under any `shmem_enabled` setting but "deny". It needs one
    # small page to exist in each range first, which writing a byte provides.
    for offset in range(0, size - HUGE_PAGE + 1, HUGE_PAGE):
        os.pwrite(descriptor, b"\0", offset)
        if _libc.madvise(address + offset, HUGE_PAGE, _MADV_COLLAPSE):
            break
    unmap_pages(address, size)
    os.posix_fallocate(descriptor, 0, size)


def unmap_pages(address: int, size: int) -> None:
    _libc.munmap(address, size)
