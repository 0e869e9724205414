"""All that a link needs from TCP, RDMA or another fabric: a way to move one window.

There is a class for each lifetime:

Fabric            one for each daemon: its NICs, or the kernel's sockets
Endpoint          one for each link: that fabric's connections with one peer
TransferChannels  one for each transfer: which of those connections suit its memory, and how
Channel           one socket or queue pair, lent to one window at a time

A fabric may also have `OneWindowChannels`, for transfers that are a single window.
"""

import socket
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol, TypeAlias

from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.memory.device import Device
from gpuferryd.core.planning.plan import Piece, ScatterList, TransferSide
from gpuferryd.core.transfers.pools import Pool, StallTracker
from gpuferryd.core.transfers.transfer import Route, Transfer
from gpuferryd.runtime.budgets import Budget
from gpuferryd.transports.records import Ciphers
from gpuferryd.transports.staging.windows import BUFFER_BYTES

#: How long dialling and handshakes may take, unless peer_timeout is shorter.
SETUP_SECONDS = 5.0
#: The most standing grants on one link.
MOST_STANDING = 80

#: Opens a further socket of a link. It takes whether bytes will come in on it, and its number.
Dial: TypeAlias = Callable[[bool, int], Awaitable[tuple[socket.socket, Ciphers]]]


class Addressing(NamedTuple):
    """How a channel gets at some memory. If the route is staged, it cannot, and needs a buffer."""

    route: Route
    #: Whatever the fabric needs to name that memory.
    keys: Any = None


def on_device(side: TransferSide, device: Device) -> TransferSide:
    """A side with one device's mappings only, for the windows that lie on that device."""
    mappings = [it for it in side.mappings if it.device is device]
    return TransferSide(side.layout, [(0, device)], mappings)


class Channel(Protocol):
    """A socket or a queue pair. It carries one window at a time, so closing it fences just that.

    Once `receive` or `send` has ended, in any way, the channel no longer touches that memory. They
    return False if the channel broke, and the receiver then grants the window again on another.
    """

    number: int

    @property
    def numa_node(self) -> int | None:
        """Where its staging had best lie, if that is known."""

    @property
    def pool(self) -> Pool[Any]:
        """What lends it to its receiver."""

    def silence(self) -> float:
        """Seconds for which it has moved no byte, or infinity if it cannot tell."""

    async def receive(
        self, transfer: Transfer, message: pb.PeerMessage, keys: Any, where: Iterable[ScatterList]
    ) -> bool:
        """Complete the grant in a message, send it, and receive that window."""

    async def send(
        self,
        transfer: Transfer,
        grant: pb.Grant,
        begin: int,
        keys: Any,
        where: Iterable[ScatterList],
    ) -> bool:
        """Send the part of a granted window that starts at position `begin`."""

    def release(self) -> None:
        """Its receiver has finished with it."""

    def close(self) -> None: ...


class TransferChannels(ABC):
    """One fabric, as one end of one transfer uses it. It owns what it registers until `close`."""

    #: Its fabric's.
    name: str
    #: False if this transfer may not use it after all.
    usable = True
    #: After so many windows in a row have failed on it, the next fabric is tried.
    retries: int
    #: What the metrics call a fall back from it; one of `FALLBACKS`.
    fallback = ""
    #: The most that its sender stages at once.
    largest_staged = BUFFER_BYTES

    @abstractmethod
    def introduce(self, message: pb.PeerMessage) -> None:
        """Write what the other end must know about our memory into an offer, or its acceptance."""

    @abstractmethod
    def learn(self, message: pb.PeerMessage) -> None:
        """Read what the sender's `introduce` has written."""

    @abstractmethod
    async def find_routes(self) -> list[Route]:
        """Do slow set-up now, so that no channel waits for it. Returns the routes that it has."""

    @abstractmethod
    async def addressing(self, channel: Any) -> Addressing:
        """For the transfer's own memory."""

    @abstractmethod
    async def buffer_addressing(self, channel: Any, buffer: Piece, held: ExitStack) -> Addressing:
        """For a staging buffer. The result is good until `held` closes."""

    def edges(self) -> Iterable[int]:
        """Positions that no window should cross, since other channels suit what follows."""
        return ()

    def for_window(self, begin: int, end: int) -> "TransferChannels":
        """Those that suit one window. They are closed with these."""
        return self

    def rule_out(self, channel: Any, reason: str) -> None:
        """Offer this transfer no more channels like that one, which cannot reach its memory."""

    def peer_ruled_out(self, message: pb.PeerMessage) -> None:
        """The sender has used `rule_out`, and introduces itself anew."""

    @abstractmethod
    def close(self) -> None: ...

    # At the receiver.

    @abstractmethod
    def windows(self) -> tuple[int, int]:
        """A good size for this transfer's windows, and how many can be on their way at once."""

    @abstractmethod
    async def take(self, transfer: Transfer, size: int, last_resort: bool) -> Channel | None:
        """Wait for a channel, or give None if none works. A `last_resort` tries for longer."""

    @abstractmethod
    def why_none(self) -> str:
        """Why `take` has given nothing, or its channels have failed."""

    @abstractmethod
    def window_end(self, channel: Any, begin: int, end: int, staged: bool) -> int:
        """How much of a window one grant can cover. It is about to be granted."""

    @abstractmethod
    def make_visible(self) -> None:
        """Called after the last window. On return, kernels see all that has been received."""

    # At the sender.

    @abstractmethod
    def owns(self, number: int) -> bool:
        """Whether a channel's number is among those that this fabric gives out."""

    @abstractmethod
    def largest_grant(self) -> int: ...

    @abstractmethod
    def sending_channel(self, number: int) -> Channel | None:
        """None if it has been closed."""


#: Told whether a window has moved. If it has not, its memory is quiet, and its channel closed.
Moved: TypeAlias = Callable[[bool], None]


class Window(ABC):
    """All of a transfer on one channel. It owns its registrations until `close`."""

    route: Route

    def has_left(self) -> bool:
        """At a sender that has heard of its arrival: whether it has ended. If not, await that."""
        return True

    @abstractmethod
    def close(self, declined: bool = False) -> None:
        """Fence it if it is still moving, unless the sender has `declined` its grant.

        Its `Moved` is not called after this.
        """


class StandingChannel(ABC):
    """A channel that belongs to one standing grant, at its receiver, until `close`."""

    numa_node: int | None
    #: Called soon after it has closed, for whatever reason.
    on_closed: Callable[[], None]

    @abstractmethod
    async def route_to(self, holder: Transfer, side: TransferSide) -> Route:
        """It is staged if the channel cannot reach that side."""

    @abstractmethod
    async def grant(self, holder: Transfer, side: TransferSide, grant: pb.Grant) -> bool:
        """Complete a grant of the start of a side, unless it cannot reach that, and await a write.

        It may lower the grant's `end`.
        """

    @abstractmethod
    def follow(self, transfer: Transfer, nbytes: int, moved: Moved) -> None:
        """The sender says that it writes so many bytes, with the transfer's number as serial."""

    @abstractmethod
    def renew(self) -> None:
        """Await another write."""

    @abstractmethod
    def is_contended(self) -> bool:
        """Whether writes that take no turn would now be unfair to others."""

    @abstractmethod
    def close(self) -> None: ...


class OneWindowChannels(ABC):
    """The fast path of a fabric, on callbacks, for memory that it reaches with no staging.

    Whatever would take slow set-up gives None, and nothing has then begun.
    """

    #: Its fabric's, and the size of the largest such transfer.
    name: str
    largest: int
    #: For the buffers of standing grants to prepared puts. All links share it.
    standing_bytes: Budget

    @abstractmethod
    def distances(self, side: TransferSide) -> bytes:
        """As in `PeerMessage`."""

    @abstractmethod
    def connects(self, ours: bytes, theirs: bytes) -> bool:
        """Whether the best way between memory at these distances is known to work."""

    @abstractmethod
    def introduce(self, transfer: Transfer, side: TransferSide, receiving: bool) -> bytes | None:
        """A side's `PeerMessage.distances`, if it suits this path."""

    @abstractmethod
    def send(
        self, transfer: Transfer, side: TransferSide, ours: bytes, grant: pb.Grant, moved: Moved
    ) -> Window | None:
        """Write a side into the start of a grant. `ours` is what `introduce` has given."""

    @abstractmethod
    def receive(
        self,
        transfer: Transfer,
        side: TransferSide,
        distances: tuple[bytes, bytes],
        stalls: StallTracker,
        grant: pb.Grant,
        granted: Callable[[], None],
        moved: Moved,
    ) -> Window | None:
        """Take a turn and a channel, complete the grant, and call `granted` to have it sent.

        That may be before this returns. `distances` are ours and the sender's.
        """

    @abstractmethod
    async def stand(self, holder: Transfer, ours: bytes, theirs: bytes) -> StandingChannel | None:
        """With no distances of `ours`, any NIC will do on this node."""

    @abstractmethod
    def sending_channel(self, number: int) -> Channel | None:
        """None if it has been closed."""


class Endpoint(ABC):
    """One fabric's side of one link. It owns that link's channels until `close`."""

    one_window: OneWindowChannels | None = None

    @abstractmethod
    def for_transfer(
        self, transfer: Transfer, side: TransferSide, receiving: bool
    ) -> TransferChannels: ...

    @abstractmethod
    def hear(self, kind: str, message: pb.PeerMessage) -> None:
        """A message of the link that belongs to no transfer. Each endpoint sees all of them."""

    def open(self, dial: Dial, host: str) -> None:
        """Called at the dialer once the link is up. `host` is named in the peer's certificate."""

    async def adopt(self, sock: socket.socket, ciphers: Ciphers, inward: bool, number: int) -> bool:
        """Take over a socket that the peer's endpoint has dialled, or return False."""
        return False

    @abstractmethod
    def close(self) -> None: ...


class LinkControl(Protocol):
    """A link, as its endpoints see it."""

    name: str
    #: We opened it.
    dialled: bool

    def send(self, message: pb.PeerMessage) -> None: ...
    def close(self, reason: str) -> None: ...


class Fabric(ABC):
    """One way to move bytes between nodes. `main.py` lists them, the fastest first."""

    #: As in `--transports`, `transport=` and receipts.
    name: str
    #: Why this daemon cannot use it at all, or "".
    absent: str

    @abstractmethod
    def offer(self, ours: pb.Terms, asked: pb.Terms | None) -> None:
        """Write our share of a link's terms. The accepter also has those that were `asked` for."""

    @abstractmethod
    def connect(self, link: LinkControl, theirs: pb.Terms) -> Endpoint:
        """Raises `Unsupported`, saying why, if these two daemons cannot use this fabric."""
