"""gpuferryd on the stand-in GPU, with a NIC that has small limits and can be made to fail.

The faults are files, as for the stand-in: no_peer_memory, small_bar (4 MiB), bad_key (once),
slow_registration, fatal (a port that goes down says that its device has been reset).
"""

import errno
import os
import threading
import time
from types import SimpleNamespace

from gpuferry._shared.gpu import driver as drivers
from gpuferryd.__main__ import main
from gpuferryd.transports.rdma import libibverbs, nic, queue_pair, verbs
from tests.support import standin
from tests.support.standin.machine import FOLDER, fault
from tests.support.standin.memory import find

BAR = 4 << 20
DEVICE_FATAL, PORT_ERR = 8, 10
#: The largest region and message. Each is the tighter limit on one rail, and less than a window.
LIMITS = {
    **dict.fromkeys(("rxe0", "rxe1"), (3 << 20, 384 << 10)),
    **dict.fromkeys(("rxe2", "rxe3"), (768 << 10, 3 << 20)),
}

standin.install()
api, gpus = verbs.load(), drivers.load()
in_bar, bar_lock = {}, threading.Lock()


def refuse(code):
    raise verbs.failure("register", code, os.strerror(code), False)


def limited(attributes, **limits):
    return SimpleNamespace(
        **{n: getattr(attributes, n) for n in dir(attributes) if n[0] != "_"} | limits
    )


class Context(api.device.Context):
    def query_device(self):
        return limited(super().query_device(), max_mr_size=LIMITS[self.name][0])

    def query_port(self, port):
        return limited(super().query_port(port), max_msg_sz=LIMITS[self.name][1])


class Domain(libibverbs.Domain):
    def __init__(self, context, domain):
        super().__init__(context, domain)
        self.largest = LIMITS[context.name][0]

    def register(self, address, size, locks_memory):
        on_gpu = gpus.gpu_of(address) is not None
        if size > self.largest:
            refuse(errno.EINVAL)
        # NVIDIA's driver pins only within one allocation or chunk.
        if on_gpu and (fault("no_peer_memory") or find(address) is not find(address + size - 1)):
            refuse(errno.EFAULT)
        if fault("slow_registration"):
            time.sleep(0.2)
        with bar_lock:
            if on_gpu and fault("small_bar") and sum(in_bar.values()) + size > BAR:
                refuse(errno.ENOMEM)
            region = super().register(address, size, locks_memory)
            in_bar[region.pointer] = size * on_gpu
        return region

    def next_event(self):
        kind, port = super().next_event()
        return (DEVICE_FATAL, 0) if kind == PORT_ERR and fault("fatal") else (kind, port)


def close(self, real=libibverbs.Region.close):
    with bar_lock:
        in_bar.pop(self.pointer, None)
        real(self)


def write(self, columns, immediate, real=queue_pair.QueuePair.write):
    assert max(columns[1], default=0) <= LIMITS[self._nic.device][1]
    if len(columns[1]) and fault("bad_key"):
        (FOLDER / f"{os.getpid()}.bad_key").unlink()
        columns[2][-1] ^= 0x55
    return real(self, columns, immediate)


api.device.Context, nic.Domain, libibverbs.Region.close = Context, Domain, close
queue_pair.QueuePair.write = write
main()
