"""Find a RoCE peer's Ethernet address, off the loop.

Connecting a queue pair waits a second for a peer that does not answer ARP, and pyverbs would keep
the GIL meanwhile. Making an address handle does the same look-up and leaves it in the kernel's
cache, so that is done first.
"""

from functools import cache, partial

from gpuferryd.runtime.workers import Workers
from gpuferryd.transports.rdma.nic import Nic


@cache
def _workers() -> Workers:
    return Workers("neighbour", 16)


async def find(nic: Nic, gid_index: int, peer: bytes) -> None:
    """Raises OSError."""
    if nic.lost:
        raise OSError(0, nic.lost)
    await nic.off_loop(_workers(), partial(nic.c_domain.resolve, nic.port, gid_index, peer))
