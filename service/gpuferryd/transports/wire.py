"""All that the pipeline needs from TCP or RDMA: move one window."""

from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.layout import Cut
from gpuferryd.core.transfer import Transfer


class Wire(Protocol):
    """Once `land` or `push` has ended, in any way, the wire no longer touches that memory."""

    name: str
    #: Windows that can be on their way at once, in each direction.
    width: int

    def berth(self, transfer: Transfer, size: int) -> AbstractAsyncContextManager[int]:
        """Reserve a place for the peer to push a window to."""

    async def land(self, transfer: Transfer, grant: pb.Grant, cuts: Iterable[Cut]) -> bool:
        """Receive a window into host memory. False if the berth broke and another may work."""

    async def push(self, transfer: Transfer, grant: pb.Grant, cuts: Iterable[Cut]) -> None:
        """Send a window. If the berth breaks, its receiver will notice and grant it again."""

    def drop(self, berth: int) -> None:
        """The peer has closed a berth."""

    def close(self) -> None: ...
