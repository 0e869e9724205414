"""Decode the transfers that other nodes offer, and hand them to the core."""

import struct
from functools import partial
from time import perf_counter
from typing import TypeAlias

from gpuferry._shared import compact
from gpuferry._shared.array_spec import MAX_DIMENSIONS, MOST_INDICES
from gpuferry.errors import InvalidRequest, LimitExceeded
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.api.selections import SelectionDecoder
from gpuferryd.api.transfers import checked_priority
from gpuferryd.config.settings import Settings
from gpuferryd.core.clients.node import Node
from gpuferryd.core.memory.device import INLINE_BYTES
from gpuferryd.core.planning.expected import Alike, Expected
from gpuferryd.core.planning.indexed import Indexed
from gpuferryd.core.planning.selection import Selection, Step
from gpuferryd.core.transfers.about import About, checked_label
from gpuferryd.core.transfers.peer_submission import OfferTemplate, PeerTransfers, Where
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.checks import CheckBudget
from gpuferryd.runtime.failures import as_error
from gpuferryd.transports.link.compact import OFFER, SUCCEEDED
from gpuferryd.transports.link.eager import EAGER, EagerTarget
from gpuferryd.transports.link.given_grants import GivenGrants
from gpuferryd.transports.link.link import Link
from gpuferryd.transports.link.one_window import OneWindowTarget
from gpuferryd.transports.link.target import Target, Verdicts, WindowedTarget
from gpuferryd.transports.staging.eager import EAGER_BYTES, NO_PAYLOAD, Payload
from gpuferryd.transports.staging.windows import Staging

# A dialer has at most half as much unanswered.
_MOST_HELD = 4 * EAGER_BYTES
# Where the fixed fields of a compact offer end.
_FIELDS_END = OFFER.size
# A link keeps so many templates, each for an offer of at most so many bytes.
_MOST_TEMPLATES, _LONGEST_OFFER = 256, 1024

#: A template, and the tenant of its offers.
_Known: TypeAlias = tuple[OfferTemplate, str, About]


class Offers:
    """The offers on one link. It owns that link's `PeerTransfers`, until the link ends."""

    def __init__(self, node: Node, staging: Staging, link: Link) -> None:
        self._settings, self._staging, self._link = node.settings, staging, link
        self._transfers = PeerTransfers(node, Verdicts(link), link.hears_leaving)
        self._inline, self.inbox = staging.inline, staging.inline.inbox
        self._all_transfers, self._given = node.transfers, GivenGrants(link, staging)
        #: By all that a compact offer says but its number, its client and its values.
        self._templates: dict[object, _Known] = {}
        link.handlers["forget"] = self._forget

    def close(self) -> None:
        self._transfers.close()

    def _about(self, putting: bool) -> About:
        return About(putting, peer=self._link.name, served=True)

    def _forget(self, message: pb.PeerMessage) -> None:
        self._templates.clear()
        self._transfers.forget(message.forget)

    def offered(self, message: pb.PeerMessage, payload: Payload) -> None:
        """Whatever happens the transfer ends, and its target then sends the verdict."""
        offer, transfers = message.offer, self._transfers
        transfer = transfers.accept(message.id, offer.client, offer.tenant, self._about(offer.put))
        transfer.nbytes, payload_size = offer.nbytes, len(payload.data)
        target: Target
        if offer.eager:
            target = EagerTarget(self._link, self._staging, transfer, offer.put, payload, False)
        elif self._link.one_window:
            target = OneWindowTarget(self._link, self._staging, self._given, transfer, message)
        else:
            target = WindowedTarget(self._link, self._staging, transfer, message)
        try:
            transfer.about.label = checked_label(offer.label)
            if not target.was_checked_in_advance:
                self._check_room(transfer)
            if priority := offer.priority:
                transfer.priority = checked_priority(priority)
            transfer.direct, transfer.transport = offer.direct, offer.transport
            if offer.HasField("notify"):
                transfer.notification = offer.notify
            if offer.HasField("indexed"):
                selection = _decode_indexed(offer)
                size = len(selection.indices) + payload_size
                transfers.start_indexed(transfer, target, offer.put, selection, size)
            elif token := offer.expected.token:
                decode_theirs = partial(_decode_expected, offer.expected, self._settings)
                size = offer.ByteSize() + payload_size
                transfers.start_expected(transfer, target, offer.put, token, decode_theirs, size)
            elif token := offer.token:
                where = token, offer.part, offer.offset
                transfers.start_piece(transfer, target, offer.put, where, payload_size)
            elif offer.plan and not offer.steps:
                transfers.start_kept(transfer, target, offer.put, offer.plan, payload_size)
            else:
                decode = partial(decode_steps, offer, self._settings)
                size = offer.ByteSize() + payload_size
                first_token = offer.steps[0].selection.token if offer.steps else None
                keep = (offer.plan, target.note_kept) if offer.plan else None
                transfers.start_steps(transfer, target, offer.put, first_token, decode, size, keep)
        except Exception as error:
            transfer.end(as_error(error))

    def answer_inline(self, frame: bytes, data: memoryview, pinned_at: int) -> bool:
        """Check, copy and answer first. It gets a transfer only if the copy is late."""
        link, transfers, copies, began = self._link, self._transfers, self._inline, perf_counter()
        try:
            kind, number, client, nbytes, first, second = OFFER.unpack_from(frame)
            putting, values = kind & 1 == 1, second
            if nbytes > INLINE_BYTES or len(data) != nbytes * putting or number in link.exchanges:
                return False
            if kind >= compact.UNOPENED:
                return False
            key: object
            if kind < compact.PREPARED:
                key = kind, first, frame[_FIELDS_END:]
            elif kind < compact.INDEXED:
                key = kind, nbytes, second, frame[_FIELDS_END:]
            else:
                end = (at := _FIELDS_END + 1 + first) + second
                key, values = (
                    (kind, nbytes, second, frame[_FIELDS_END:at], frame[end:]),
                    frame[at:end],
                )
            if not (known := self._templates.get(key) or self._new_template(key, frame)):
                return False
        except (struct.error, UnicodeError):
            return False
        (access, device, find_runs, _), tenant, about = known
        if access.ended or (access.expires and access.has_expired()) or self._all_transfers.refusal:
            return False
        runs = find_runs(values, nbytes)
        payload, at = (data, pinned_at) if putting else (None, 0)
        if not (runs and copies.begin(device, runs, nbytes, payload, at)):
            return False
        success, eager_socket = compact.HEAD.pack(SUCCEEDED, number), link.eager_socket
        if not copies.finish():
            transfer = transfers.accept(number, client, tenant, about)
            transfer.began, transfer.nbytes = began, nbytes
            transfer.use((access,))
            EagerTarget(link, self._staging, transfer, putting, NO_PAYLOAD, True).follow_inline()
        elif eager_socket:
            eager_socket.send(success, copies.payload, 0 if putting else nbytes)
            transfers.count(number, client, tenant, about, EAGER, nbytes, began)
        return True

    def _new_template(self, key: object, frame: bytes) -> _Known | None:
        if len(frame) > _LONGEST_OFFER:
            return None
        putting, _, _, nbytes, where, token, tenant = _decode_compact(frame)
        assert not isinstance(where, pb.Expected)
        if not (template := self._transfers.template(token, putting, where, nbytes)):
            return None
        # Those of dead tokens go now, since each keeps the shape of its region in memory.
        live = [item for item in self._templates.items() if not item[1][0].access.ended]
        self._templates = dict(live[1 - _MOST_TEMPLATES :])
        about = self._about(putting)
        about.pieces, about.owner = template.pieces, template.access.owner
        self._templates[key] = template, tenant, about
        return template, tenant, about

    def offered_compactly(self, frame: bytes, payload: Payload) -> None:
        """`offered` for a compact frame."""
        link, transfers, data = self._link, self._transfers, payload.data
        putting, number, client, nbytes, where, token, tenant = _decode_compact(frame)
        if not number or number in link.exchanges:
            link.close("it made an offer out of turn")
            return
        transfer = transfers.accept(number, client, tenant, self._about(putting))
        transfer.nbytes = nbytes
        target = EagerTarget(link, self._staging, transfer, putting, payload, True)
        try:
            self._check_room(transfer)
            if isinstance(where, pb.Expected):
                decode, size = partial(_decode_expected, where, self._settings), len(frame)
                transfers.start_expected(transfer, target, putting, token, decode, size + len(data))
            elif isinstance(where, Indexed):
                size = len(where.indices) + len(data)
                transfers.start_indexed(transfer, target, putting, where, size)
            elif isinstance(where, int):
                transfers.start_kept(transfer, target, putting, where, len(data))
            else:
                transfers.start_piece(transfer, target, putting, (token, *where), len(data))
        except Exception as error:
            transfer.end(as_error(error))

    def _check_room(self, transfer: Transfer) -> None:
        self._transfers.check_room(transfer)
        if self._link.eager_bytes > _MOST_HELD:
            raise LimitExceeded("too many eager payloads of this link are waiting")


def _decode_compact(frame: bytes) -> tuple[bool, int, int, int, Where | pb.Expected, str, str]:
    """Whether an offer is a put, then its number, client, size, side, token and tenant."""
    kind, number, client, nbytes, first, second = OFFER.unpack_from(frame)
    where: Where | pb.Expected
    if kind < compact.INDEXED:
        token, tenant = _decode_names(frame[_FIELDS_END:])
        where = (first, second) if kind < compact.PREPARED else second
    elif kind & ~1 == compact.UNOPENED:
        token, tenant = _decode_names(frame[(names_at := _FIELDS_END + second) :])
        where = pb.Offer.FromString(frame[_FIELDS_END:names_at]).expected
        if not token or where.token != token:
            raise struct.error("it names two tokens")
    else:
        indices_at = _FIELDS_END + 1 + first
        if kind & ~1 != compact.INDEXED or (names_at := indices_at + second) > len(frame):
            raise struct.error("it is no offer")
        token, tenant = _decode_names(frame[names_at:])
        form, width = frame[_FIELDS_END + 1 : indices_at], frame[_FIELDS_END]
        where = _indexed(token, form, frame[indices_at:names_at], width)
    return kind & 1 == 1, number, client, nbytes, where, token, tenant


def _decode_names(padded: bytes) -> tuple[str, str]:
    token, _, tenant = padded.rstrip(b"\0").decode().partition("\0")
    return token, tenant


def _decode_indexed(offer: pb.Offer) -> Indexed:
    try:
        return _indexed(offer.token, offer.indexed.form, offer.indexed.indices, offer.indexed.width)
    except struct.error:
        raise InvalidRequest("the offer's index is malformed") from None


def _indexed(token: str, form: bytes, indices: bytes, width: int) -> Indexed:
    """Raises `struct.error` if they do not make one."""
    if width not in compact.WIDTHS or len(indices) % width or len(indices) > MOST_INDICES * width:
        raise struct.error("its array does not fit its width")
    return Indexed(0, token, compact.unpack_form(form), indices, width)


def _decode_expected(message: pb.Expected, limits: Settings, budget: CheckBudget) -> Expected:
    if max(len(message.parts), len(message.names)) > limits.max_parts:
        raise LimitExceeded("more parts than the owner's max_parts")
    budget.spend(3000 * len(message.parts) + message.ByteSize() + 100 * len(message.names))
    most = MAX_DIMENSIONS + 1  # A shape that is cut here is still refused.
    kinds = [Alike(it.count, it.dtype, tuple(it.shape[:most]), it.order) for it in message.parts]
    if sum(kind.parts for kind in kinds) > limits.max_parts:
        raise LimitExceeded("more parts than the owner's max_parts")
    theirs = Selection(0, message.token, message.part if message.HasField("part") else None)
    return Expected(theirs, None if message.spans else kinds, message.names[:])


def decode_steps(offer: pb.Offer, limits: Settings, budget: CheckBudget) -> list[Step]:
    if len(offer.steps) > limits.max_parts:
        raise LimitExceeded("more selections than the owner's max_parts")
    decoder, steps = SelectionDecoder(limits, budget, len(offer.steps) > 1), []
    for step in offer.steps:
        # No region has more parts than this, so the planner refuses a list that is cut here.
        most = limits.max_parts + 1
        budget.spend(50 * min(most, len(step.parts) + len(step.orders)))
        selection = decoder.decode(step.selection, "destination" if offer.put else "source")
        steps.append(Step(selection, step.parts[:most], step.orders[:most]))
    return steps
