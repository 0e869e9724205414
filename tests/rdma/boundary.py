"""gpuferryd on the stand-in GPU, with a NIC that has small limits and can be made to fail.

The faults are files, as for the stand-in: no_peer_memory, small_bar (4 MiB), bad_key (once),
slow_registration.
"""

import errno
import os
import time
from types import SimpleNamespace

from gpuferry.gpu import driver as drivers
from gpuferryd.__main__ import main
from gpuferryd.transports.rdma import queue_pair, verbs
from tests import standin

MAX_REGION, MAX_MESSAGE, BAR = 3 << 20, 1 << 20, 4 << 20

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
        return limited(super().query_device(), max_mr_size=MAX_REGION)

    def query_port(self, port):
        return limited(super().query_port(port), max_msg_sz=MAX_MESSAGE)


class Region(api.mr.MR):
    def __init__(self, domain, size, access, address):
        on_gpu = gpus.gpu_of(address) is not None
        if size > MAX_REGION:
            refuse(errno.EINVAL)
        if on_gpu and gpus.fault("no_peer_memory"):
            refuse(errno.EFAULT)
        if on_gpu and gpus.fault("small_bar") and sum(in_bar.values()) + size > BAR:
            refuse(errno.ENOMEM)
        if gpus.fault("slow_registration"):
            time.sleep(0.2)
        super().__init__(domain, size, access, address=address)
        in_bar[id(self)] = size * on_gpu

    def close(self):
        in_bar.pop(id(self), None)
        super().close()


def write(self, columns, immediate, real=queue_pair.QueuePair.write):
    assert max(columns[1]) <= MAX_MESSAGE
    if columns[1][0] and gpus.fault("bad_key"):
        (gpus.folder / f"{os.getpid()}.bad_key").unlink()
        columns[2][-1] ^= 0x55
    return real(self, columns, immediate)


api.device.Context, api.mr.MR, queue_pair.QueuePair.write = Context, Region, write
main()
