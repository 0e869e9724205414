"""The verbs that go through ctypes, because pyverbs lacks them or keeps the GIL while they block.

They act on the context and the protection domain that pyverbs has opened. All raise OSError.
"""

import ctypes
import os
import socket
import struct
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint8, c_uint16, c_uint64, c_void_p
from functools import cache
from typing import Any, NamedTuple

from gpuferryd.transports.rdma import verbs

# No peer ever reads by RDMA. Relaxed ordering is safe, since a receiver learns of a window's end
# from a completion, and that never overtakes the writes before it.
_ACCESS = verbs.LOCAL_WRITE | verbs.REMOTE_WRITE | verbs.RELAXED_ORDERING

# The structures of verbs.h, or their beginnings. They are part of the library's ABI.
_PD = struct.Struct("PI")  # The context and the handle.
_CONTEXT = struct.Struct("264xii")  # cmd_fd and async_fd.
_MR = struct.Struct("36xII")  # lkey and rkey.
_MR_INIT_ATTR = struct.Struct("NiQQPiQP")  # Length, access, mask, iova, address, fd, offset, dmah.
_DMAH_INIT_ATTR = struct.Struct("IIBB2x")  # The mask, a CPU, the hint and a kind of memory.
_AH_ATTR = struct.Struct("16s4xBB2x5xBBx")  # A GID, our own's index, a hop limit, is_global, port.
_ASYNC_EVENT = struct.Struct("i4xi4x")  # The port, if it is a port's event, and the type.
_WITH_IOVA_FD_OFFSET_AND_DMAH = 0b11101

#: Each function's result and arguments.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "ibv_reg_mr_iova2": (c_void_p, c_void_p, c_void_p, c_size_t, c_uint64, c_uint),
    "ibv_reg_dmabuf_mr": (c_void_p, c_void_p, c_uint64, c_size_t, c_uint64, c_int, c_int),
    "ibv_reg_mr_ex": (c_void_p, c_void_p, c_char_p),
    "ibv_alloc_dmah": (c_void_p, c_void_p, c_char_p),
    "ibv_dereg_mr": (c_int, c_void_p),
    "ibv_create_ah": (c_void_p, c_void_p, c_char_p),
    "ibv_destroy_ah": (c_int, c_void_p),
    "ibv_get_pkey_index": (c_int, c_void_p, c_uint8, c_uint16),
    "ibv_get_async_event": (c_int, c_void_p, c_char_p),
    "ibv_ack_async_event": (None, c_char_p),
}


@cache
def _function(name: str) -> Any:
    # Names are looked up in the whole process, so that a preloaded library is heeded.
    ctypes.CDLL("libibverbs.so.1", ctypes.RTLD_GLOBAL)
    function = getattr(ctypes.CDLL(None, use_errno=True), name, None)
    if function is None:
        raise OSError(0, f"this release of rdma-core has no {name}")
    function.restype, *function.argtypes = _FUNCTIONS[name]
    return function


def _made(action: str, name: str, *arguments: object, locks_memory: bool = False) -> int:
    if pointer := _function(name)(*arguments):
        return int(pointer)
    code = ctypes.get_errno()
    raise verbs.failure(action, code, os.strerror(code), locks_memory)


def _read(layout: struct.Struct, pointer: int) -> tuple[Any, ...]:
    return layout.unpack(ctypes.string_at(pointer, layout.size))


class Region(NamedTuple):
    """A memory region. Whoever has registered it must `close` it, once."""

    pointer: int
    #: The NIC's address for its first byte.
    iova: int
    size: int

    @property
    def keys(self) -> tuple[Any, ...]:
        """The local one and the remote one."""
        return _read(_MR, self.pointer)

    def close(self) -> None:
        _function("ibv_dereg_mr")(self.pointer)  # It fails only if its device has gone.


class Domain:
    """pyverbs' protection domain and its context, as C sees them. Valid until those are closed."""

    def __init__(self, context: Any, domain: Any) -> None:
        # pyverbs does not give the pointer out. It keeps it just before its reference to the
        # context.
        count = type(domain).__basicsize__ // 8
        words = list((c_uint64 * count).from_address(id(domain)))
        self._domain = words[words.index(id(context)) - 1] if id(context) in words else 0
        self._context, handle = _read(_PD, self._domain) if self._domain else (0, None)
        if handle != domain.handle or _read(_CONTEXT, self._context)[0] != context.cmd_fd:
            raise OSError(0, "this release of pyverbs keeps a protection domain in an unknown way")
        #: Readable while `next_event` has something to give.
        self.events: int = _read(_CONTEXT, self._context)[1]

    def register(self, address: int, size: int, locks_memory: bool) -> Region:
        arguments = self._domain, address, size, address, _ACCESS
        made = _made("register", "ibv_reg_mr_iova2", *arguments, locks_memory=locks_memory)
        return Region(made, address, size)

    def register_dma_buf(self, descriptor: int, offset: int, size: int, hint: int = 0) -> Region:
        """`hint` is from `processing_hint`."""
        iova = offset  # The two must lie at the same place within a page.
        if hint:
            mask = _WITH_IOVA_FD_OFFSET_AND_DMAH
            wanted = _MR_INIT_ATTR.pack(size, _ACCESS, mask, iova, 0, descriptor, offset, hint)
            return Region(_made("register", "ibv_reg_mr_ex", self._domain, wanted), iova, size)
        arguments = self._domain, offset, size, iova, descriptor, _ACCESS
        return Region(_made("register", "ibv_reg_dmabuf_mr", *arguments), iova, size)

    def processing_hint(self, hint: int) -> int:
        """A DMA handle with this hint. It lasts as long as the context."""
        wanted = _DMAH_INIT_ATTR.pack(verbs.HINT_MASK, 0, hint, 0)
        return _made("make a DMA handle", "ibv_alloc_dmah", self._context, wanted)

    def resolve(self, port: int, gid_index: int, peer: bytes) -> None:
        """Make an address handle for a GID, and destroy it."""
        address = _AH_ATTR.pack(peer, gid_index, 255, 1, port)
        _function("ibv_destroy_ah")(_made("find the peer", "ibv_create_ah", self._domain, address))

    def pkey_index(self, port: int, key: int) -> int | None:
        index = _function("ibv_get_pkey_index")(self._context, port, socket.htons(key))
        return None if index < 0 else int(index)

    def next_event(self) -> tuple[int, int]:
        """The type of an asynchronous event, and its port if it has one. It is acknowledged."""
        event = ctypes.create_string_buffer(_ASYNC_EVENT.size)
        if _function("ibv_get_async_event")(self._context, event):
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        _function("ibv_ack_async_event")(event)
        port, kind = _ASYNC_EVENT.unpack(event.raw)
        return kind, port
