"""A link: its message socket, its heartbeat, and the transfers that run on it."""

import asyncio
import itertools
import logging
import secrets
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple, Protocol, cast
from weakref import WeakValueDictionary

from google.protobuf.message import DecodeError

from gpuferry import errors
from gpuferry._shared.compact import Bytes
from gpuferry._shared.framing import LARGE_FRAME
from gpuferry._shared.old_names import keep_old_names
from gpuferry.errors import Error, Unavailable, Unsupported
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.config.settings import MIB, Settings
from gpuferryd.config.tls import Credentials
from gpuferryd.core.memory.device import INLINE_BYTES, SMALL_COPY_BYTES
from gpuferryd.core.transfers.about import Wait
from gpuferryd.core.transfers.pools import StallTracker
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.failures import as_error
from gpuferryd.runtime.large_messages import LargeMessage, LargeMessages
from gpuferryd.runtime.poller import Poller, Spin
from gpuferryd.runtime.scanning import leading_number
from gpuferryd.transports.channel import Endpoint, Fabric, OneWindowChannels
from gpuferryd.transports.link import compact
from gpuferryd.transports.link.eager_socket import HEADER, HEARTBEAT, EagerSocket, Listener
from gpuferryd.transports.link.held_grants import HeldGrants
from gpuferryd.transports.records import Ciphers
from gpuferryd.transports.staging.eager import NO_PAYLOAD, Payload
from gpuferryd.transports.staging.inline import PinnedInbox

log = logging.getLogger(__name__)

VERSIONS = (1,)

#: A stopped transfer waits this long to hear that the target has stopped too, or had finished.
GRACE_SECONDS = 1.0
_IDLE_SECONDS = 600
# At most so many eager messages leave in one write.
_TOGETHER = 16
# How often a link whose peer is leaving looks whether it has become idle.
_LEAVING_PERIOD = 0.005


class LinkContext(NamedTuple):
    """What all of a daemon's links share."""

    settings: Settings
    poller: Poller
    large_messages: LargeMessages
    tls: Credentials | None
    #: Tells this run of the daemon from others.
    boot: str
    #: As its tokens say.
    address: str
    #: The fastest first.
    fabrics: Sequence[Fabric]
    #: Gives the memory to receive an eager payload of some size in.
    room_for: Callable[[int], Payload]
    #: Each is called with every new link, and may add to its `handlers` and to what it has `held`.
    on_link: list[Callable[["Link"], None]]

    def terms(self, asked: pb.Terms | None = None) -> pb.Terms:
        """Ours for a new link. An accepter passes those that the dialer has asked for."""
        settings = self.settings
        ours = pb.Terms(
            boot=self.boot,
            encrypt_payloads=settings.encrypt_payloads or bool(asked and asked.encrypt_payloads),
            timeout=settings.peer_timeout,
            max_message_bytes=settings.max_message_bytes,
            short_offers=True,
            compact_frames=True,
            hears_leaving=True,
            leases=True,
            address=self.address,
        )
        for fabric in self.fabrics:
            fabric.offer(ours, asked)
        ours.eager_socket = ours.sockets > 0 and (asked is None or asked.eager_socket)
        return ours


class Exchange(Protocol):
    """One end of one transfer, which hears that transfer's messages and the link's end."""

    def hear(self, kind: str, message: pb.PeerMessage, payload: Payload) -> None: ...
    def lose(self, error: Error) -> None: ...


class OfferHandler(Protocol):
    """Takes the transfers that the peer starts on one link, until that link ends."""

    #: Where `answer_inline` would like payloads to arrive.
    inbox: PinnedInbox

    def offered(self, message: pb.PeerMessage, payload: Payload) -> None: ...
    def answer_inline(self, frame: bytes, data: memoryview, pinned_at: int) -> bool:
        """As `Listener.hear_at_once`. It takes a small, plain compact offer."""

    def offered_compactly(self, frame: bytes, payload: Payload) -> None:
        """Raises `struct.error` or `UnicodeError`, having done nothing, if it is no offer."""

    def close(self) -> None: ...


class Link(asyncio.Protocol):
    """A connection between two daemons. Only the one that dialled starts transfers on it.

    It owns the socket that carries their messages, the eager socket, and an endpoint of each fabric
    that both can use. It ends with `close`, which a failure or a long silence of either of those
    two sockets brings about.
    """

    def __init__(self, context: LinkContext, name: str, theirs: pb.Terms, dialled: bool) -> None:
        """With no `name`, the peer is called by its IP address.

        Raises `Unsupported` if the two daemons have no fabric in common.
        """
        settings, poller = context.settings, context.poller
        self._large_messages, self.max_message_bytes = (
            context.large_messages,
            theirs.max_message_bytes,
        )
        self.name, self.dialled, self.poller = name or "with no address", dialled, poller
        self._is_nameless = not name
        self.fabric_names = [fabric.name for fabric in context.fabrics]
        #: By fabric, the fastest first: an endpoint, or why there is none.
        self.endpoints: dict[str, Endpoint] = {}
        self.unavailable: dict[str, str] = {}
        #: Those of `unavailable` that would have been faster than any endpoint.
        self.skipped: dict[str, str] = {}
        for fabric in context.fabrics:
            try:
                self.endpoints[fabric.name] = fabric.connect(self, theirs)
            except Unsupported as error:
                self.unavailable[fabric.name] = str(error)
                if not self.endpoints:
                    self.skipped[fabric.name] = str(error)
        if not self.endpoints:
            raise Unsupported(", and ".join(reversed(self.unavailable.values())))
        #: The fast path of the fastest fabric, if it has one.
        self.one_window = next(iter(self.endpoints.values())).one_window
        #: What the peer has granted in advance, if we have dialled.
        self.standing = HeldGrants(poller, self.one_window) if self.one_window else None
        self._stalls: WeakValueDictionary[object, StallTracker] = WeakValueDictionary()
        #: The running transfers, by their numbers on this link.
        self.exchanges: dict[int, Exchange] = {}
        #: Their upper half is random, so that a number names one transfer among all nodes' links.
        self.numbers = itertools.count(secrets.randbits(31) << 32 | 1)
        self.theirs = theirs
        #: The peer takes offers with `expected`, and says if a transfer that it took back failed.
        self.takes_expected = self.reports_failures = theirs.leases
        #: By their kind, what takes messages that belong to no transfer.
        self.handlers: dict[str, Callable[[pb.PeerMessage], None]] = {}
        #: While this has anything, the link is not closed for being idle.
        self.needed_for: set[object] = set()
        #: Closed when the link ends, after its transfers have been told.
        self.held = ExitStack()
        #: Eager bytes that have been offered and not answered, and the most for one transfer.
        self.eager_bytes, self.largest_eager = 0, settings.eager_bytes
        #: The peer takes short offers; see `Terms`.
        self.short_offers = theirs.short_offers
        #: The plans that the peer has been asked to keep, each with whether it does.
        self.plans: dict[int, bool] = {}
        self.eager_socket: EagerSocket | None = None
        #: That socket is not read before the message socket is there, which verdicts may need.
        self._early_socket: tuple[socket.socket, Ciphers] | None = None
        #: The largest transfer that may be offered in a compact frame. Those need the eager socket.
        self.largest_compact, self._takes_compact_frames = 0, theirs.compact_frames
        #: The same for one that is copied inline. It is 0 once the link has ended.
        self.largest_inline = 0
        self._context, self._encrypts_payloads = context, theirs.encrypt_payloads
        self.lost: Error | None = None
        #: Its end was no failure.
        self.retired = False
        #: Only at the end that accepted the link.
        self.offers: OfferHandler | None = None
        self.on_lost: Callable[[Error], None] = lambda error: None
        #: The peer closes the link in good order when told that we are leaving.
        self.hears_leaving = theirs.hears_leaving
        #: We have accepted it, and are about to exit.
        self._leaving = False
        self.on_leaving: Callable[[], None] = lambda: None
        #: Ends once the peer is leaving, or the link has ended.
        self.ending: asyncio.Future[None] = poller.loop.create_future()
        #: Calls and transfers that count on the link, and may not be among its exchanges.
        self.users = 0
        #: The keys of the tokens that need not wait at the dialer's `Gate`.
        self.cleared = {""}
        self._timeout = settings.peer_timeout
        self._max_frame = settings.max_message_bytes + 4 * MIB
        self._transport: asyncio.Transport | None = None
        self._inbox, self._outbox = bytearray(), list[bytes]()
        #: A large message that is still arriving, and the size of the payload that follows it.
        self._large: tuple[LargeMessage, int] | None = None
        #: The socket is not read while a large message's items are being counted.
        self._decoding = False
        # A dialer's offers are charged to its clients. An accepter sends little but eager payloads.
        self._most_unsent = settings.client_queued_bytes + self._max_frame if dialled else 64 * MIB
        self._heard = self.used = poller.loop.time()
        self._period = max(0.005, min(self._timeout, theirs.timeout) / 10)
        self._timer = poller.loop.call_later(self._period, self._beat)
        for observer in context.on_link:
            observer(self)

    def one_window_for(self, transfer: Transfer) -> OneWindowChannels | None:
        """`one_window`, unless the transfer names another fabric."""
        channels = self.one_window
        return channels if channels and transfer.transport in ("", channels.name) else None

    def stalls(self, key: object) -> StallTracker:
        """One for each of the peer's clients or regions, for as long as a transfer uses it."""
        if not (found := self._stalls.get(key)):
            found = self._stalls[key] = StallTracker(Wait("peer", f"peer {self.name}"))
        return found

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        if self.lost or self._transport:
            transport.close()
            return
        self._transport = cast(asyncio.Transport, transport)
        if self._is_nameless and (source := transport.get_extra_info("peername")):
            self.name = source[0]
        if early := self._early_socket:
            self._early_socket = None
            self.add_eager_socket(*early)
        if self._leaving:
            self.announce_leaving()

    def add_eager_socket(self, sock: socket.socket, ciphers: Ciphers) -> None:
        if self.lost or self.eager_socket or self._early_socket:
            sock.close()
            return
        if not self._transport:
            self._early_socket = sock, ciphers
            return
        listener = Listener(self._context.room_for, self._hear_eager, self._socket_ended)
        if offers := self.offers:
            listener = listener._replace(
                hear_at_once=offers.answer_inline, pinned_inbox=offers.inbox
            )
        else:
            listener = listener._replace(
                hear_at_once=self._hear_success_of_put, awaited=self.exchanges
            )
        sealing = ciphers if self._context.tls else None
        spin = Spin(self._context.settings.spin_seconds, self._context.settings.max_spin_seconds)
        self.eager_socket = EagerSocket(
            sock, self.poller, spin, listener, sealing, self._encrypts_payloads
        )
        if self._takes_compact_frames and compact.FABRIC in self.endpoints:
            fastest = next(iter(self.endpoints)) == compact.FABRIC
            self.largest_compact = self.largest_eager if fastest else SMALL_COPY_BYTES
            self.largest_inline = min(self.largest_compact, INLINE_BYTES)

    def connection_lost(self, error: Exception | None) -> None:
        self._socket_ended("the connection has closed" + (f" ({error})" if error else ""))

    def _socket_ended(self, reason: str) -> None:
        self.retired |= not (self.lost or self.exchanges)  # The peer had no more use for the link.
        self.close(reason)

    @property
    def is_idle(self) -> bool:
        return not (self.exchanges or self.needed_for)

    def _beat(self) -> None:
        loop, transport = self.poller.loop, self._transport
        heard = loop.time() if self._decoding else self._heard
        if self.eager_socket:
            heard = min(heard, self.eager_socket.heard)
            self.eager_socket.beat()
        if loop.time() - heard > self._timeout:
            self.close(f"silent for {self._timeout:g} s")
        elif self.dialled and self.is_idle and loop.time() - self.used > _IDLE_SECONDS:
            self.retire("it was idle")
        else:
            if transport:
                transport.write(HEARTBEAT)
            self._timer = loop.call_later(self._period, self._beat)

    def send(
        self, message: pb.PeerMessage, payload: Sequence[Bytes] = (), eager: bool = False
    ) -> None:
        """The payload's pieces are not used after this returns.

        The write is most of a small `eager` message's cost, so several share one if they can.
        """
        data, outbox, size = message.SerializeToString(), self._outbox, sum(map(len, payload))
        self.poller.expect_events()
        if size > SMALL_COPY_BYTES:
            self.send_on_eager_socket(data, payload, size)
            return
        outbox += HEADER.pack(len(data), size), data, b"".join(payload)
        if not (eager and len(self.exchanges) > 1) or len(outbox) >= 3 * _TOGETHER:
            self._flush()
        elif len(outbox) == 3:
            self.poller.defer(self._flush)

    def send_with_others(self, message: pb.PeerMessage) -> None:
        """As `send` does an eager message with no payload, in fewer steps."""
        data, outbox = message.SerializeToString(), self._outbox
        outbox += HEADER.pack(len(data), 0), data, b""
        if len(self.exchanges) < 2 or len(outbox) >= 3 * _TOGETHER:
            self._flush()
        elif len(outbox) == 3:
            self.poller.defer(self._flush)
        else:
            return
        self.poller.expect_events()

    def send_soon(self, message: pb.PeerMessage) -> None:
        """With the next message, or after this pass of the loop. Nobody is waiting for it."""
        data = message.SerializeToString()
        self._outbox += HEADER.pack(len(data), 0), data, b""
        if len(self._outbox) == 3:
            self.poller.defer(self._flush)

    def send_on_eager_socket(self, message: bytes, payload: Sequence[Bytes], size: int) -> None:
        """For a link that has that socket, or had it until its end."""
        if self.eager_socket:
            self.eager_socket.send(message, payload, size)

    def _flush(self) -> None:
        if self._outbox and self._transport and not self._transport.is_closing():
            self._transport.write(b"".join(self._outbox))
            if self._transport.get_write_buffer_size() > self._most_unsent:
                self._transport.pause_reading()
                # Not now: our caller may be in the middle of ending one of the link's transfers.
                self.poller.loop.call_soon(self.close, "it does not read its messages")
        self._outbox.clear()

    def note_kept(self, plan: int) -> None:
        if plan in self.plans:
            self.plans[plan] = True

    def cue(self, number: int, cue: "pb.Cue.ValueType") -> None:
        self.send(pb.PeerMessage(id=number, cue=cue))

    def data_received(self, data: bytes) -> None:
        self._heard = self.poller.loop.time()
        if self._inbox:
            self._inbox += data
        received, at, busy = self._inbox or data, 0, False
        try:
            while not (self.lost or self._decoding):
                if self._large:
                    at = self._collect(received, at)
                    if self._large:
                        break
                    continue
                if len(received) - at < HEADER.size:
                    break
                size, extra = HEADER.unpack_from(received, at)
                if size > self._max_frame or extra > SMALL_COPY_BYTES:
                    return self.close("it sent a message past max_message_bytes")
                if size > LARGE_FRAME:
                    self._large, at = (
                        (LargeMessage(self._large_messages, None, size), extra),
                        at + HEADER.size,
                    )
                    continue
                middle = at + HEADER.size + size
                if middle + extra > len(received):
                    break
                at = middle + extra
                if size:
                    # A slice of the inbox would be one more copy, and a grant can be long.
                    busy, message = (
                        True,
                        (
                            data[middle - size : middle]
                            if received is data
                            else bytes(memoryview(received)[middle - size : middle])
                        ),
                    )
                    payload = Payload(bytes(received[middle:at]) if extra else b"")
                    self._hear(pb.PeerMessage.FromString(message), payload)
        except DecodeError:
            return self.close("it sent garbage")
        if self._inbox:
            del self._inbox[:at]
        elif at < len(data):
            self._inbox += data[at:]
        if busy:
            self.used = self._heard
            self.poller.hurry()
        return None

    def _collect(self, received: bytes | bytearray, at: int) -> int:
        """Add to the large message, and hear it once it is whole. Returns how far that went."""
        assert self._large is not None
        large, extra = self._large
        end = min(len(received), at + large.missing)
        large.add(memoryview(received[at:end]))
        if large.missing or len(received) - end < extra:
            return end
        self._large, self._decoding = None, True
        if self._transport:
            self._transport.pause_reading()  # Later messages must not overtake it.
        self.poller.spawn(self._hear_large(large, bytes(received[end : end + extra])))
        return end + extra

    async def _hear_large(self, large: LargeMessage, payload: bytes) -> None:
        try:
            message = await large.decoded(pb.PeerMessage)
            if not self.lost:
                self._hear(message, Payload(payload))
        except Exception as problem:
            self._refuse(large, problem)
        finally:
            large.close()
        self._decoding = False
        if not self.lost:
            if self._transport:
                self._transport.resume_reading()
            self.data_received(b"")

    def _refuse(self, large: LargeMessage, problem: Exception) -> None:
        """Only an offer can be refused alone, with a verdict."""
        number = leading_number(large.head, (1,))
        if isinstance(problem, DecodeError) or not self.offers or number in self.exchanges:
            self.close("it sent garbage")
        else:
            verdict = pb.Verdict(error=errors.encode(as_error(problem)))
            self.send(pb.PeerMessage(id=number, verdict=verdict))

    def _hear_success_of_put(self, frame: bytes, data: memoryview, _: int) -> bool:
        """The commonest answer, which has no payload to look after. False for any other frame."""
        if data or not (exchange := self.exchanges.get(compact.succeeded(frame))):
            return False
        exchange.hear("verdict", compact.SUCCESS, NO_PAYLOAD)
        self.used = self.poller.loop.time()
        return True

    def _hear_eager(self, frame: bytes, payload: Payload) -> None:
        try:
            if frame[0]:  # No protobuf message begins with a zero, as a compact frame does.
                self._hear(pb.PeerMessage.FromString(frame), payload)
            elif self.offers:
                self.offers.offered_compactly(frame, payload)
            elif not (number := compact.succeeded(frame)):
                self.close("it sent garbage")
            elif exchange := self.exchanges.get(number):
                exchange.hear("verdict", compact.SUCCESS, payload)
        except (DecodeError, struct.error, UnicodeError):
            self.close("it sent garbage")
        self.used = self.poller.loop.time()

    def _hear(self, message: pb.PeerMessage, payload: Payload) -> None:
        kind, number = message.WhichOneof("content"), message.id
        if kind == "offer":
            if self.offers is None or not number or number in self.exchanges:
                return self.close("it made an offer out of turn")
            self.offers.offered(message, payload)
        elif kind in self.handlers:
            self.handlers[kind](message)
        elif kind == "leaving" and self.dialled and not self.ending.done():
            self.ending.set_result(None)
            self.on_leaving()
            self.poller.loop.call_later(_LEAVING_PERIOD, self._retire_once_idle)
        elif kind == "standing" and self.standing and self.dialled:
            self.standing.add(message.standing)
        elif kind in ("broken", "pairing"):
            for endpoint in self.endpoints.values():
                endpoint.hear(kind, message)
        elif kind and (exchange := self.exchanges.get(number)):
            exchange.hear(kind, message, payload)
        return None

    def announce_leaving(self) -> None:
        """At the end that accepted the link."""
        self._leaving = True
        if self._transport:
            self.send(pb.PeerMessage(leaving=True))

    def _retire_once_idle(self) -> None:
        if not (self.exchanges or self.eager_bytes or self.users):
            self.retire("it is shutting down")
        elif not self.lost:
            self.poller.loop.call_later(_LEAVING_PERIOD, self._retire_once_idle)

    def retire(self, reason: str) -> None:
        """Close a link that has not failed."""
        self.retired = True
        self.close(reason)

    def close(self, reason: str) -> None:
        if self.lost:
            return
        self.lost = error = Unavailable(f"peer {self.name}: {reason}")
        log.info("link ended: %s", error)
        if not self.ending.done():
            self.ending.set_result(None)
        self._timer.cancel()
        if self._transport:
            self._transport.abort()
        if self.eager_socket:
            self.eager_socket.close()
            self.eager_socket, self.largest_inline = None, 0
        if self._early_socket:
            self._early_socket[0].close()
        if self._large:
            self._large[0].close()
        for exchange in list(self.exchanges.values()):
            exchange.lose(error)
        for endpoint in self.endpoints.values():
            endpoint.close()
        if self.offers:
            self.offers.close()
        self.handlers.clear()
        self.held.close()
        self.on_lost(error)
        # These refer to us.
        self.on_lost, self.on_leaving = lambda error: None, lambda: None
        self.offers, self.endpoints, self.one_window, self.standing = None, {}, None, None


keep_old_names(__name__)
