"""Find a RoCE peer's Ethernet address, off the loop.

Connecting a queue pair waits a second for a peer that does not answer ARP, and pyverbs would keep
the GIL meanwhile. Making an address handle does the same look-up and leaves it in the kernel's
cache, so that is done first, through ctypes and a context of its own.
"""

import ctypes
import os
import struct
import threading
from functools import cache

from gpuferryd.runtime.poller import Workers

# struct ibv_ah_attr: a GID, our own GID's index, a hop limit, is_global and the port.
_ADDRESS = struct.Struct("<16s4xBB2x5xBBx")
_OPENING = threading.Lock()
_Pointer = ctypes.c_void_p


@cache
def _workers() -> Workers:
    return Workers("neighbour", 16)


@cache
def _library() -> ctypes.CDLL:
    verbs = ctypes.CDLL("libibverbs.so.1", use_errno=True)
    verbs.ibv_get_device_list.restype = ctypes.POINTER(_Pointer)
    verbs.ibv_get_device_name.restype = ctypes.c_char_p
    for function in verbs.ibv_open_device, verbs.ibv_alloc_pd, verbs.ibv_create_ah:
        function.restype = _Pointer
    return verbs


def _checked(pointer: int | None) -> _Pointer:
    if not pointer:
        raise OSError(code := ctypes.get_errno(), f"cannot find the peer: {os.strerror(code)}")
    return _Pointer(pointer)


@cache
def _domain(name: str) -> _Pointer:
    verbs, count = _library(), ctypes.c_int()
    listed = verbs.ibv_get_device_list(ctypes.byref(count))
    try:
        devices = map(_Pointer, listed[: count.value])
        found = (it for it in devices if verbs.ibv_get_device_name(it) == name.encode())
        context = _checked(next(map(verbs.ibv_open_device, found), None))
        return _checked(verbs.ibv_alloc_pd(context))
    finally:
        verbs.ibv_free_device_list(listed)


async def find(device: str, port: int, gid_index: int, peer: bytes) -> None:
    """Raises OSError."""

    def look_up() -> None:
        with _OPENING:
            domain = _domain(device)
        address = _ADDRESS.pack(peer, gid_index, 255, 1, port)
        _library().ibv_destroy_ah(_checked(_library().ibv_create_ah(domain, address)))

    await _workers().run(look_up)
