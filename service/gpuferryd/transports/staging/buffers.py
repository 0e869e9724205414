"""Pinned host buffers, in pools of a fixed size, and the packing of windows into them."""

from gpuferry.v1.ferry_pb2 import StagingStatus
from gpuferryd.config.settings import MIB, Settings
from gpuferryd.core.memory.device import Buffer, Host, Mapping
from gpuferryd.core.planning.plan import TransferSide
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.poller import Poller
from gpuferryd.transports.staging.small import SMALL_BYTES, SmallCopies

#: The size of a buffer. It must be at most `STAGING_WINDOW`, which a GPU gathers at once.
LARGE = 14 * MIB


class Staging:
    """Owns all of the memory that `staging_bytes` allows, until the daemon exits."""

    def __init__(self, settings: Settings, poller: Poller, host: Host) -> None:
        self.host = host
        #: The number of buffers for each direction.
        self.width = (settings.staging_bytes - SMALL_BYTES) // (2 * LARGE)
        # With one pool for both directions, two nodes that put to each other could each fill it
        # with bytes to send, and have no buffer left to receive in.
        self.sending = Pool(Buffer(host, LARGE) for _ in range(self.width))
        self.receiving = Pool(Buffer(host, LARGE) for _ in range(self.width))
        self.small = SmallCopies(poller, host, self.pack)

    def status(self) -> list[StagingStatus]:
        pools = (
            ("sending", self.sending.lent * LARGE, self.width * LARGE),
            ("receiving", self.receiving.lent * LARGE, self.width * LARGE),
            ("small", self.small.used_bytes, SMALL_BYTES),
        )
        return [
            StagingStatus(pool=name, used_bytes=used, limit_bytes=limit)
            for name, used, limit in pools
        ]

    async def pack(
        self,
        transfer: Transfer,
        side: TransferSide,
        begin: int,
        end: int,
        buffer: Mapping,
        outward: bool,
    ) -> None:
        """Copy a window into a buffer, or unless `outward` out of it."""
        at = buffer.address
        for device, pieces in side.scatter_lists(begin, end):
            await device.pack(transfer, pieces, buffer, at, outward)
            at += pieces.size
