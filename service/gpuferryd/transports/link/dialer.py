"""Start transfers whose other side is on another node, opening links as they are needed."""

import asyncio
import itertools
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from time import perf_counter

from gpuferry._shared.array_spec import checked_spec
from gpuferry._shared.compact import pack_form
from gpuferry.errors import Error, InvalidRequest, LimitExceeded, Unavailable, Unsupported, in_doubt
from gpuferry.v1 import ferry_pb2, memory_pb2
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.config.settings import MIB
from gpuferryd.core.clients.client import Client
from gpuferryd.core.memory.device import (
    INLINE_BYTES,
    INLINE_PAYLOAD_PIECES,
    SMALL_COPY_BYTES,
    Replay,
)
from gpuferryd.core.planning.expected import Expected
from gpuferryd.core.planning.plan import Integers, RemotePlan
from gpuferryd.core.planning.selection import Selection, Step
from gpuferryd.core.planning.views import Positions
from gpuferryd.core.transfers.about import Wait
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.core.transfers.transport import InlinePut, Network, RemotePart
from gpuferryd.runtime.checks import CheckBudget
from gpuferryd.transports.link.compact import OfferLayout
from gpuferryd.transports.link.eager import EAGER, EagerInitiator
from gpuferryd.transports.link.eager_socket import HEADER
from gpuferryd.transports.link.gate import Gate
from gpuferryd.transports.link.initiator import WindowedInitiator, other_side
from gpuferryd.transports.link.inline_put import SOON_SENT, InlinePuts, InlineReplay
from gpuferryd.transports.link.link import Link, LinkContext
from gpuferryd.transports.link.one_window import OneWindowInitiator
from gpuferryd.transports.link.peer import Peer
from gpuferryd.transports.link.send_buffer import SendBuffer
from gpuferryd.transports.staging.windows import Staging

# Past this many unanswered bytes on a link, small transfers wait for grants as large ones do.
_MOST_UNANSWERED = 8 * MIB
# The most that an offer on the eager socket may say about its selections and its notification.
_SHORT = 128 << 10
_MOMENT_SECONDS = 0.1


class Dialer(Network):
    """Owns the links that this daemon opens. Each ends when it fails, or has long been idle."""

    def __init__(self, context: LinkContext, staging: Staging) -> None:
        self._context, self._settings, self._staging = context, context.settings, staging
        self.names = [fabric.name for fabric in context.fabrics]
        #: By address: those that are open, and those being opened.
        self.peers: dict[str, Peer] = {}
        self.failures = 0
        self._plan_numbers = itertools.count(1)
        self.gate = Gate()

    def peer_at(self, address: str) -> Peer:
        """It begins to open a link, if there is none."""
        if address not in self.peers:
            if all(absent := [fabric.absent for fabric in self._context.fabrics]):
                reasons = ", and ".join(reversed(absent))
                raise Unsupported(f"the token is from another node, but {reasons}")
            if len(self.peers) >= self._settings.max_links:
                self._make_room()
            buffer = SendBuffer(self._context.poller, self._staging.host)
            self.peers[address] = Peer(self._context, address, buffer, self._forget)
        return self.peers[address]

    def _make_room(self) -> None:
        links = (peer.link for peer in self.peers.values() if peer.link)
        if not (idle := [link for link in links if link.is_idle]):
            raise LimitExceeded(f"this daemon is busy with max_links ({len(self.peers)}) peers")
        min(idle, key=lambda link: link.used).retire("it made room for another")

    def _forget(self, peer: Peer, failed: bool) -> None:
        """Its link has ended, is about to, or never came up. New work dials again."""
        if self.peers.get(peer.address) is peer:
            del self.peers[peer.address]
            self.failures += failed

    async def _peer_for(self, transfer: Transfer, address: str, *tokens: str) -> Peer:
        """A peer whose link is open, once these tokens have passed the gate."""
        while True:
            peer = self.peers.get(address)
            if not (token := self._held_back(peer.link if peer else None, tokens)):
                if not (peer := self.peer_at(address)).opening.done():
                    with transfer.waiting(Wait("peer", f"a link to peer {address}")):
                        await transfer.follow(peer.opening)
                peer.opening.result()  # It raises if there is no link.
                return peer
            await self.gate.wait(transfer, address, token)

    def _held_back(self, link: Link | None, tokens: Sequence[str]) -> str:
        """One of the tokens that must wait at the gate, or "" if none must."""
        cleared, key_of = link.cleared if link else ("",), self.gate.key_of
        for token in tokens:
            if key_of(token) not in cleared:
                return token
        return ""

    async def _link_for(self, transfer: Transfer, plan: RemotePlan) -> Link:
        peer = await self._peer_for(transfer, plan.address, plan.token, *plan.other_tokens)
        return peer.opening.result()

    # Calls. Stopping the transfer that stands for one ends the wait for its answer.

    async def describe(self, call: Transfer, address: str, token: str) -> pb.DescribeResponse:
        peer, request = await self._peer_for(call, address, token), pb.DescribeRequest(token=token)
        answer = await call.follow(peer.call("Describe", request))
        with ExitStack() as held:
            return await self._context.large_messages.decode(
                pb.DescribeResponse, answer, None, held
            )

    async def parts_of(self, transfer: Transfer, address: str, token: str) -> list[RemotePart]:
        return self.parts_in(await self.describe(transfer, address, token))

    async def allows(self, transfer: Transfer, address: str, token: str, writing: bool) -> bool:
        region = (await self.describe(transfer, address, token)).region
        return region.write if writing else region.read

    def parts_in(self, answer: pb.DescribeResponse) -> list[RemotePart]:
        if not len(answer.region.parts) == len(answer.aliases) <= self._settings.max_parts:
            raise LimitExceeded("the region has more parts than this node's max_parts")
        try:
            return [
                RemotePart(
                    part.name,
                    checked_spec(part.dtype, part.shape, part.strides),
                    alias,
                    "file" if part.device == "file" else "",
                )
                for part, alias in zip(answer.region.parts, answer.aliases, strict=True)
            ]
        except InvalidRequest as error:
            raise Unavailable(f"the peer describes a part that we cannot read: {error}") from None

    async def notify(self, call: Transfer, address: str, note: ferry_pb2.NotifyRequest) -> None:
        peer = await self._peer_for(call, address, note.token)
        call.raise_if_stopped()
        try:
            await call.follow(peer.call("Deliver", pb.DeliverRequest(notification=note)))
        except Error as error:
            if call.failure:  # The delivery goes on without us.
                raise in_doubt(error) from None
            raise

    async def probe(self, address: str) -> tuple[Link, float]:
        """A link, and the seconds that a call to its peer takes."""
        peer = self.peer_at(address)
        link, began = await asyncio.shield(peer.opening), perf_counter()
        with suppress(InvalidRequest):  # Its refusal is an answer too.
            await peer.call("Describe", pb.DescribeRequest())
        return link, perf_counter() - began

    # Transfers.

    def ready_link(self, address: str, token: str) -> Link | None:
        """The link that `link` would wait for, if there is no need to wait."""
        link = peer.link if (peer := self.peers.get(address)) else None
        return None if self._held_back(link, (token,)) else link

    async def link(self, transfer: Transfer, address: str, token: str) -> None:
        await self._peer_for(transfer, address, token)

    def takes_expected(self, address: str) -> bool:
        peer = self.peers.get(address)
        return bool(peer and peer.link and peer.link.takes_expected)

    def takes_indexed(self, address: str) -> bool:
        peer = self.peers.get(address)
        return bool(peer and peer.link and peer.link.short_offers)

    async def keep(self, plan: RemotePlan) -> RemotePlan:
        return plan._replace(ours=plan.ours.simplified(), number=next(self._plan_numbers))

    async def record(
        self, client: Client, plan: RemotePlan, flag: int, value: int
    ) -> Replay | None:
        if not _is_inline(plan):
            return None
        return InlineReplay(self.peers, plan, self.inline_put(plan, client))

    def drop(self, plan: RemotePlan) -> None:
        peer = self.peers.get(plan.address)
        if peer and peer.link and peer.link.standing:
            peer.link.standing.drop(plan.number)
        if peer and peer.link and peer.link.plans.pop(plan.number, None) is not None:
            peer.link.send(pb.PeerMessage(forget=plan.number))

    def start(self, transfer: Transfer, plan: RemotePlan) -> bool:
        peer = self.peers.get(plan.address)
        if not (peer and (link := peer.link)) or link.lost or link.eager_bytes > _MOST_UNANSWERED:
            return False
        if self.gate.key_of(plan.token) not in link.cleared:
            return False
        if plan.other_tokens and self._held_back(link, plan.other_tokens):
            return False
        if transfer.nbytes > link.largest_eager:
            return self._start_one_window(link, transfer, plan)
        if _suits_compact(link, transfer, plan):
            inline = _is_inline(plan) and self.inline_put(plan, transfer.client)
            if not (inline and inline.start(transfer, plan.ours.runs(), plan.where)):
                number, layout = next(link.numbers), OfferLayout(plan, transfer.client)
                frame = layout.with_header(number, transfer.nbytes, plan.where)[HEADER.size :]
                EagerInitiator(link, self._staging, transfer, plan, number, frame).start()
        elif _suits_eager(link, transfer, plan):
            offer = _offer(link, transfer, plan)
            offer.id, offer.offer.eager = next(link.numbers), True
            EagerInitiator(link, self._staging, transfer, plan, offer.id, offer).start()
        else:
            return self._start_one_window(link, transfer, plan)
        return True

    def _start_one_window(self, link: Link, transfer: Transfer, plan: RemotePlan) -> bool:
        channels, held, receiving = link.one_window_for(transfer), link.standing, not plan.putting
        if not (channels and held):
            return False
        if transfer.failure or not (ours := channels.introduce(transfer, plan.ours, receiving)):
            return False
        theirs = b""
        if receiving:
            plan.ours.check_writable()
            if not (theirs := held.distances.get(other_side(plan), b"")):
                return False
        offer = _offer(link, transfer, plan)
        initiator = OneWindowInitiator(link, self._staging, transfer, plan, ours, offer)
        return initiator.start(channels, held, theirs)

    def inline_put(self, like: RemotePlan, client: Client) -> InlinePut:
        return InlinePuts(self.peers, self._staging, self.gate, like, client)

    async def prepare(self, transfer: Transfer, plan: RemotePlan) -> None:
        link = await self._link_for(transfer, plan)
        # A large transfer is offered before its preconditions hold, so that the other node plans
        # meanwhile, and can end it if its token is revoked. A small one waits here instead, since
        # its bytes go with the offer. One in between waits here only for a moment.
        if (waits := transfer.preconditions) and (
            _suits_eager(link, transfer, plan) or _needs_no_grant(link, transfer, plan)
        ):
            small = transfer.nbytes <= SMALL_COPY_BYTES
            if small or await waits.settle_within(_MOMENT_SECONDS):
                await transfer.wait_for_preconditions()
                await self._link_for(transfer, plan)
        transfer.raise_if_stopped()

    async def run(self, transfer: Transfer, plan: RemotePlan) -> None:
        while not await self._run_on(await self._link_for(transfer, plan), transfer, plan):
            await transfer.wait_for_preconditions()

    async def _run_on(self, link: Link, transfer: Transfer, plan: RemotePlan) -> bool:
        offer = _offer(link, transfer, plan)
        link.users += 1
        try:
            number = next(link.numbers)
            initiator = WindowedInitiator(link, self._staging, transfer, plan, number)
            can_withdraw = all(map(self.gate.key_of, (plan.token, *plan.other_tokens)))
            return await initiator.run(offer, can_withdraw)
        finally:
            link.users -= 1

    def encode_expected(self, expected: Expected) -> bytes:
        offer, (theirs, kinds, names) = pb.Offer(), expected
        message = offer.expected
        message.token, message.spans = theirs.token, kinds is None
        if theirs.part is not None:
            message.part = theirs.part
        message.names.extend(names)
        for count, dtype, shape, order in kinds or ():
            message.parts.add(count=count, dtype=dtype, shape=shape, order=order)
        return offer.SerializeToString()

    def encode_steps(self, steps: Sequence[Step], budget: CheckBudget) -> bytes:
        offer = pb.Offer()
        for selection, parts, orders in steps:
            budget.spend(5000 + 100 * len(parts))
            _write_selection(offer.steps.add(parts=parts, orders=orders).selection, selection)
        return offer.SerializeToString()


def _is_inline(plan: RemotePlan) -> bool:
    side = plan.ours
    return plan.putting and 0 < side.nbytes <= INLINE_BYTES and side.pieces <= INLINE_PAYLOAD_PIECES


def _suits_compact(link: Link, transfer: Transfer, plan: RemotePlan) -> bool:
    """Whether it can go eagerly, and a compact frame can say all that its offer must."""
    if transfer.priority or transfer.direct or transfer.transport or transfer.about.label:
        return False
    if transfer.notification is not None:
        return False
    if plan.is_unopened:
        if not link.takes_expected or len(plan.steps) > _SHORT:
            return False
    elif plan.steps and not link.plans.get(plan.number):
        return False
    if plan.indexed and len(plan.indexed.indices) > _SHORT:
        return False
    size = transfer.nbytes
    return 0 < size <= link.largest_compact and (
        size > SMALL_COPY_BYTES or link.eager_bytes < SOON_SENT
    )


def _suits_eager(link: Link, transfer: Transfer, plan: RemotePlan) -> bool:
    size, wanted, name = transfer.nbytes, transfer.transport, EAGER.transport
    if not size or transfer.direct or name not in link.endpoints or wanted not in ("", name):
        return False
    if transfer.notification is not None and not (plan.putting or link.short_offers):
        return False
    if size <= SMALL_COPY_BYTES:
        return True
    fastest = wanted or next(iter(link.endpoints))
    said = len(plan.indexed.indices if plan.indexed else plan.steps)
    fits = size <= link.largest_eager and said + len(transfer.notification or b"") <= _SHORT
    return fits and fastest == name and link.eager_socket is not None


def _needs_no_grant(link: Link, transfer: Transfer, plan: RemotePlan) -> bool:
    """Whether it may, once it has nothing else to wait for; see `held_grants.py`."""
    if not (channels := link.one_window_for(transfer)):
        return False
    return 0 < transfer.nbytes <= (channels.largest if plan.number else INLINE_BYTES)


def _offer(link: Link, transfer: Transfer, plan: RemotePlan) -> pb.PeerMessage:
    message, client = pb.PeerMessage(), transfer.client
    offer = message.offer
    offer.put, offer.nbytes, offer.client = plan.putting, transfer.nbytes, client.number
    if tenant := client.tenant.remote_name:
        offer.tenant = tenant
    if transfer.priority or transfer.direct or transfer.transport:
        offer.priority = transfer.priority  # type: ignore[assignment]
        offer.direct, offer.transport = transfer.direct, transfer.transport
    if label := transfer.about.label:
        offer.label = label
    if transfer.notification is not None:
        offer.notify = transfer.notification
    if indexed := plan.indexed:
        if not link.short_offers:  # It was prepared for an earlier link.
            raise Unavailable(f"peer {link.name}: it has been replaced by an older release")
        offer.token, short = plan.token, offer.indexed
        short.form = pack_form(indexed.form)
        short.indices, short.width = indexed.indices, indexed.width
    elif not plan.steps:
        offer.token, offer.part, offer.offset = plan.token, plan.part, plan.offset
        return message
    elif plan.number and link.short_offers:
        offer.plan = plan.number
        if link.plans.setdefault(plan.number, False):
            return message
    if (size := len(plan.steps) + offer.ByteSize()) > link.max_message_bytes:
        raise LimitExceeded(f"a request of {size} bytes exceeds the peer's max_message_bytes")
    offer.MergeFromString(plan.steps)
    return message


def _write_selection(message: memory_pb2.Selection, selection: Selection) -> None:
    message.token = selection.token
    if selection.part is not None:
        message.part = selection.part
    for term in selection.terms:
        written = message.index.add()
        if isinstance(term, Positions):
            _write_integers(written.array, term.values)
        elif isinstance(term, slice):
            written.slice.CopyFrom(
                memory_pb2.Slice(start=term.start, stop=term.stop, step=term.step)
            )
        elif isinstance(term, int):
            written.at = term
        else:
            written.ellipsis = True
    if spans := selection.spans:
        for field, values in zip(spans._fields, spans, strict=True):
            if values is not None:
                _write_integers(getattr(message.spans, field), values)


def _write_integers(message: memory_pb2.Integers, values: Integers) -> None:
    setattr(message, f"packed{8 * values.itemsize}", values.tobytes())
