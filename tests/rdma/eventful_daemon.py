"""`null_daemon`, whose NICs report the events that a test writes, and refuse keys of the past.

In the null NIC's folder, `PID-DEVICE.events` is a FIFO that takes a type and a port, a byte each.
While `PID-DEVICE.gone` exists, the device cannot be opened.
"""

import os
import runpy
from contextlib import suppress
from pathlib import Path

from gpuferryd.transports.rdma import libibverbs, nic, queue_pair, verbs

FOLDER = Path(os.environ["NULL_NIC"])
#: The domain and the key of each open region, by its pointer.
regions = {}
kept = []


class KeptDomain(verbs.load().pd.PD):
    """The null NIC cannot free one."""

    def close(self):
        kept.append(self)


class Domain(libibverbs.Domain):
    def __init__(self, context, domain):
        super().__init__(context, domain)
        path = FOLDER / f"{os.getpid()}-{context.name}.events"
        if path.with_suffix(".gone").exists():
            raise OSError(0, "it is gone")
        with suppress(FileExistsError):
            os.mkfifo(path)
        self.events = os.open(path, os.O_RDWR)

    def register(self, *arguments):
        region = super().register(*arguments)
        regions[region.pointer] = self, region.keys[0]
        return region

    def next_event(self):
        return tuple(os.read(self.events, 2))


def close(self, real=libibverbs.Region.close):
    del regions[self.pointer]
    real(self)


def write(self, columns, immediate, real=queue_pair.QueuePair.write):
    if not {(self._nic.c_domain, int(key)) for key in columns[2]} <= set(regions.values()):
        os.abort()
    return real(self, columns, immediate)


nic.Domain, libibverbs.Region.close, queue_pair.QueuePair.write = Domain, close, write
verbs.load().pd.PD = KeptDomain
runpy.run_module("tests.rdma.null_daemon")
