"""A batch of work requests, written by NumPy in verbs' own layout.

pyverbs takes most of a microsecond to fill in one request, and a fast NIC sends 32 KiB in less.
So it only posts the first, which links to the rest. Unlike `wr_*`, that works on every provider.
"""

import ctypes
from collections.abc import Sequence

import numpy as np

from gpuferryd.core.planning.plan import Int64
from gpuferryd.transports.rdma import verbs

LONGEST = 1024

# struct ibv_sge, and the head of struct ibv_send_wr: both are part of libibverbs' ABI.
_ENTRY = np.dtype([("addr", "i8"), ("length", "u4"), ("lkey", "u4")])
_REQUEST = np.dtype(
    {
        "names": [
            *("wr_id", "next", "sg_list", "num_sge", "opcode", "send_flags", "imm_data"),
            *("remote_addr", "rkey"),
        ],
        "formats": ["u8", "u8", "u8", "i4", "u4", "u4", "u4", "i8", "u4"],
        "itemsize": 128,
    }
)
_USED = 52


class Chain:
    """A reusable list of work requests. One does for a whole NIC, since posting copies them."""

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
        self._head_address = id(self._head) + at
        entries = self._entries = np.zeros(LONGEST, _ENTRY)
        requests = self._requests = np.zeros(LONGEST, _REQUEST)
        self._address, positions = requests.ctypes.data, np.arange(LONGEST)
        requests["next"][:-1] = self._address + _REQUEST.itemsize * positions[1:]
        requests["sg_list"] = entries.ctypes.data + _ENTRY.itemsize * positions
        requests["num_sge"], requests["opcode"] = 1, verbs.WRITE
        requests["send_flags"][-1] = verbs.SIGNALED
        self._columns = [entries[name] for name in ("addr", "length", "lkey")]
        self._columns += [requests[name] for name in ("remote_addr", "rkey")]
        self._last = [requests[name] for name in ("opcode", "imm_data", "num_sge")]

    def filled(self, columns: Sequence[Int64], immediate: int | None) -> object:
        """What to post for the rows of `work.requests`. Only the last is signalled."""
        first, (opcode, data, entries) = LONGEST - len(columns[0]), self._last
        for target, column in zip(self._columns, columns, strict=True):
            target[first:] = column
        opcode[-1] = verbs.WRITE if immediate is None else verbs.WRITE_WITH_IMM
        data[-1], entries[-1] = immediate or 0, columns[1][-1] > 0
        ctypes.memmove(self._head_address, self._address + first * _REQUEST.itemsize, _USED)
        return self._head
