"""Offer the functions of `nixl._utils`, with which NIXL's examples make and compare buffers."""

import ctypes

_libc = ctypes.CDLL(None)
_libc.malloc.restype, _libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
_libc.free.restype, _libc.free.argtypes = None, [ctypes.c_void_p]


def malloc_passthru(size: int) -> int:
    return _libc.malloc(size) or 0


def free_passthru(address: int) -> None:
    _libc.free(address)


def ba_buf(address: int, size: int) -> None:
    """Fill a buffer with the byte 0xBA."""
    ctypes.memset(address, 0xBA, size)


def verify_transfer(address: int, other: int, size: int) -> None:
    """Fail unless two buffers are equal. NIXL's released builds leave this check out."""
    if ctypes.string_at(address, size) != ctypes.string_at(other, size):
        raise AssertionError(f"the {size} bytes at {address:#x} and {other:#x} differ")
