"""gpuferryd on the stand-in GPU, with a NIC that has small limits and can be made to fail.

The faults are files, as for the stand-in: no_peer_memory, small_bar (4 MiB), bad_key (once),
slow_registration.
"""

import errno
import os
import time
from types import SimpleNamespace

from gpuferry._shared.gpu import driver as drivers
from gpuferryd.__main__ import main
from gpuferryd.transports.rdma import queue_pair, verbs
from tests.support import standin
from tests.support.standin.machine import FOLDER, fault

BAR = 4 << 20
#: The largest region and message. Each is the tighter limit on one rail, and less than a window.
LIMITS = {
    **dict.fromkeys(("rxe0", "rxe1"), (3 << 20, 384 << 10)),
    **dict.fromkeys(("rxe2", "rxe3"), (768 << 10, 3 << 20)),
}

standin.install()
api, gpus = verbs.load(), drivers.load()
in_bar = {}


def refuse(code):
    raise api.pyverbs_error.PyverbsRDMAError("refused", code)


def limited(attributes, **limits):
    return SimpleNamespace(
        **{n: getattr(attributes, n) for n in dir(attributes) if n[0] != "_"} | limits
    )


class Context(api.device.Context):
    def query_device(self):
        return limited(super().query_device(), max_mr_size=LIMITS[self.name][0])

    def query_port(self, port):
        return limited(super().query_port(port), max_msg_sz=LIMITS[self.name][1])


class Domain(api.pd.PD):
    def __init__(self, context):
        super().__init__(context)
        self.largest = LIMITS[context.name][0]


class Region(api.mr.MR):
    def __init__(self, domain, size, access, address):
        on_gpu = gpus.gpu_of(address) is not None
        if size > domain.largest:
            refuse(errno.EINVAL)
        if on_gpu and fault("no_peer_memory"):
            refuse(errno.EFAULT)
        if on_gpu and fault("small_bar") and sum(in_bar.values()) + size > BAR:
            refuse(errno.ENOMEM)
        if fault("slow_registration"):
            time.sleep(0.2)
        super().__init__(domain, size, access, address=address)
        in_bar[id(self)] = size * on_gpu

    def close(self):
        in_bar.pop(id(self), None)
        super().close()


def write(self, columns, immediate, real=queue_pair.QueuePair.write):
    assert max(columns[1]) <= LIMITS[self._nic.device][1]
    if columns[1][0] and fault("bad_key"):
        (FOLDER / f"{os.getpid()}.bad_key").unlink()
        columns[2][-1] ^= 0x55
    return real(self, columns, immediate)


api.device.Context, api.pd.PD, api.mr.MR = Context, Domain, Region
queue_pair.QueuePair.write = write
main()
