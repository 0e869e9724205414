"""A batch of work requests, written by NumPy in verbs' own layout.

pyverbs takes most of a microsecond to fill in one request, and a fast NIC sends 32 KiB in less.
So it only posts the first, which links to the rest. Unlike `wr_*`, that works on every provider.
"""

import ctypes
import struct
from functools import cache

import numpy as np

from gpuferry._shared.pieces import MEMORY
from gpuferryd.transports.rdma import verbs
from gpuferryd.transports.rdma.work import Columns

LONGEST = 2048

# struct ibv_sge, and the head of struct ibv_send_wr: both are part of libibverbs' ABI.
_ENTRY = np.dtype([("addr", "i8"), ("length", "u4"), ("lkey", "u4")])
_REQUEST = np.dtype(
    {
        "names": [
            *("wr_id", "next", "sg_list", "num_sge", "opcode", "send_flags", "imm_data"),
            *("remote_addr", "rkey"),
        ],
        "formats": ["u8", "u8", "u8", "i4", "u4", "u4", "u4", "i8", "u4"],
        # The rest of its 128 bytes is for other opcodes and kinds of queue pair, and is not read.
        "itemsize": 64,
    }
)
_USED, _REMOTE_AT = 52, 40
_pack_entry, _pack_remote = struct.Struct("=QII").pack_into, struct.Struct("=QI").pack_into


class _Requests:
    """`LONGEST` plain writes, each linked to the next, and then an empty one with immediate data.

    InfiniBand does not route a write adaptively if it has immediate data, so that one has no bytes.
    """

    def __init__(self) -> None:
        entries, requests = np.zeros(LONGEST + 1, _ENTRY), np.zeros(LONGEST + 2, _REQUEST)[:-1]
        address, positions = requests.ctypes.data, np.arange(LONGEST + 1)
        requests["next"][:-1] = address + _REQUEST.itemsize * positions[1:]
        requests["sg_list"] = entries.ctypes.data + _ENTRY.itemsize * positions
        requests["num_sge"][:-1], requests["opcode"] = 1, verbs.WRITE
        requests["opcode"][-1], requests["send_flags"][-1] = verbs.WRITE_WITH_IMM, verbs.SIGNALED
        self._columns = [entries[name][:-1] for name in ("addr", "length", "lkey")]
        self._columns += [requests[name][:-1] for name in ("remote_addr", "rkey")]
        self._entries, self._bytes = entries.view(np.uint8).data, requests.view(np.uint8).data
        self._next, self._flags = requests["next"], requests["send_flags"]
        self._immediate, self._empty_write = requests["imm_data"], int(self._next[-2])
        self._ends_empty = True

    def fill(self, columns: Columns, immediate: int | None) -> memoryview:
        """Returns the first request."""
        first = LONGEST - len(columns[0])
        if isinstance(columns[0], list):
            for at, (read, size, lkey, write, rkey) in enumerate(zip(*columns, strict=True), first):
                _pack_entry(self._entries, at * _ENTRY.itemsize, read, size, lkey)
                _pack_remote(self._bytes, at * _REQUEST.itemsize + _REMOTE_AT, write, rkey)
        else:
            for target, column in zip(self._columns, columns, strict=True):
                target[first:] = column
        if self._ends_empty != (ends_empty := immediate is not None):
            self._next[-2] = self._empty_write if ends_empty else 0
            self._flags[-2], self._ends_empty = 0 if ends_empty else verbs.SIGNALED, ends_empty
        self._immediate[-1] = immediate or 0
        return self._bytes[first * _REQUEST.itemsize :][:_USED]


# Posting copies them, so one set does for all NICs, and stays in the processor's cache.
_requests = cache(_Requests)


class Chain:
    """The request that pyverbs posts. One does for a whole NIC, since posting copies it."""

    def __init__(self) -> None:
        """Raises OSError if pyverbs does not keep a request where we expect it."""
        wr, entry = verbs.load().wr, verbs.load().wr.SGE(0, 0, 0)
        self.receive = wr.RecvWR(num_sge=1, sg=[entry])
        self.receive.num_sge = 0  # Immediate data needs no buffer.
        # This object is leaked on purpose. Freeing it would make pyverbs free the scatter list that
        # it points to, which will be in one of our arrays. Its odd values let us find its struct.
        self._head = wr.SendWR(0x67707566_65727279, num_sge=1, imm_data=7, sg=[entry])
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._head))
        self._head.set_wr_rdma(11, 13)
        image = ctypes.string_at(id(self._head), type(self._head).__basicsize__)
        at = image.find(np.uint64(self._head.wr_id).tobytes())
        found = np.frombuffer(image[at:].ljust(_REQUEST.itemsize), _REQUEST, 1)[0]
        if found[["num_sge", "imm_data", "rkey", "remote_addr"]].item() != (1, 7, 11, 13):
            raise OSError(0, "this release of pyverbs lays out work requests in an unknown way")
        self._head_bytes = MEMORY[id(self._head) + at :][:_USED]
        self._requests = _requests()

    def filled(self, columns: Columns, immediate: int | None) -> object:
        """What to post for some rows, which may be none. Only the last request is signalled."""
        self._head_bytes[:] = self._requests.fill(columns, immediate)
        return self._head
