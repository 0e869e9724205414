"""What the core needs from a transport."""

import socket
from collections.abc import Awaitable, Callable
from typing import Protocol

from gpuferry.v1 import ferry_pb2, peer_pb2
from gpuferryd.core.memory.device import Done, Mapping
from gpuferryd.core.planning.half import TransferSide
from gpuferryd.core.planning.plan import Plan
from gpuferryd.core.transfers.transfer import Transfer


class Transport(Protocol):
    """All calls record their routes on the transfer."""

    name: str

    def start_piece(
        self,
        transfer: Transfer,
        source: Mapping,
        read_at: int,
        destination: Mapping,
        write_at: int,
        done: Done,
    ) -> bool:
        """Move `transfer.nbytes` contiguous bytes if that takes no waiting, or return False."""

    def start_plan(self, transfer: Transfer, plan: Plan, done: Done) -> bool:
        """The same for a plan."""

    async def run(self, transfer: Transfer, plan: Plan) -> None:
        """Move a plan. On return the bytes are visible; however it ends, the memory is quiet."""


class Network(Protocol):
    """The transports between nodes, as the node that starts a transfer sees them."""

    async def describe(self, address: str, token: str) -> peer_pb2.DescribeResponse: ...
    async def notify(self, address: str, notification: ferry_pb2.NotifyRequest) -> None: ...
    def start(
        self,
        transfer: Transfer,
        address: str,
        offer: peer_pb2.PeerMessage,
        side: TransferSide,
        done: Done,
    ) -> bool:
        """Start a transfer that needs no task, or return False."""

    async def run(
        self,
        transfer: Transfer,
        address: str,
        offer: peer_pb2.PeerMessage,
        side: TransferSide,
        gate: Callable[[], Awaitable[None]] | None,
    ) -> None:
        """Returns once the receiver has committed. No byte moves before `gate` has returned."""


class Serving(Protocol):
    """The owner's end of one transfer that another node has offered."""

    def begin(self, transfer: Transfer) -> None: ...
    def start(self, side: TransferSide, done: Done) -> bool:
        """Serve it if that needs no task, or return False."""

    async def run(self, side: TransferSide) -> None: ...


class Acceptor(Protocol):
    """The transports between nodes, as the peer port sees them."""

    def connect(self, request: peer_pb2.ConnectRequest) -> peer_pb2.ConnectResponse: ...
    async def adopt(self, sock: socket.socket, first: bytes) -> None:
        """Take over a socket that does not speak gRPC. Raises unless it belongs to a link."""
