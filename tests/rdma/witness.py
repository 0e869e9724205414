"""gpuferryd as if it had a NIC. It logs where in a dma-buf it would register each part."""

import json
import os
import sys

from gpuferryd.__main__ import main
from gpuferryd.core.memory.registry import Registry
from gpuferryd.transports.rdma.fabric import RdmaFabric
from tests.support import standin


def opened(self, client, parts, held, *rest, real=Registry.open):
    for part in parts:
        mapping = part.mapping
        if not isinstance(seen := mapping.dma_buf, str):
            link = os.readlink(f"/proc/self/fd/{seen.descriptor}")
            size = os.lseek(seen.descriptor, 0, os.SEEK_END)
            seen = link, seen.offset + part.address - mapping.address, size
        print("dma-buf:", json.dumps(seen), file=sys.stderr, flush=True)
    return real(self, client, parts, held, *rest)


standin.install()
Registry.open = opened
RdmaFabric.gpudirect = property(lambda _: True, lambda *_: None)
main()
