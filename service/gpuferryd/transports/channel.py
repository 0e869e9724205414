"""All that the pipeline needs from TCP or RDMA: move one window."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.planning.half import TransferSide
from gpuferryd.core.planning.layout import ScatterList
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.transfer import Route, Transfer


class Reach(NamedTuple):
    """How a wire meets some memory. If its route is staged, it cannot."""

    route: Route
    #: What the wire needs to name that memory.
    keys: Any = None


class Domain(Protocol):
    """What decides which memory a channel can reach: one NIC, or the kernel's sockets."""

    async def reach(
        self, transfer: Transfer, side: TransferSide, receiving: bool, held: ExitStack
    ) -> Reach:
        """The result is good until `held` closes."""


class Channel(Protocol):
    """A socket or queue pair. It carries one window at a time, so closing it fences just that.

    Once `land` or `push` has ended, in any way, the wire no longer touches that memory. They
    return False if the channel broke; the receiver then grants the window again on another.
    """

    number: int

    @property
    def domain(self) -> Domain: ...

    @property
    def pool(self) -> Pool[Any]:
        """What lends it to its receiver."""

    def silence(self) -> float:
        """Seconds for which it has moved no byte, or infinity if it cannot tell."""

    async def land(
        self,
        transfer: Transfer,
        message: pb.PeerMessage,
        keys: Any,
        scatter_lists: Iterable[ScatterList],
    ) -> bool:
        """Complete a message's grant, send it, and receive that window."""

    async def push(
        self,
        transfer: Transfer,
        grant: pb.Grant,
        begin: int,
        keys: Any,
        scatter_lists: Iterable[ScatterList],
    ) -> bool:
        """Send the stretch of a window that starts at position `begin`."""

    def release(self) -> None:
        """Its receiver has finished with it."""

    def close(self) -> None: ...
