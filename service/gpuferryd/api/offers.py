"""Decode the transfers that other nodes offer, and hand them to the core."""

import struct
from functools import partial

from gpuferry._shared import compact
from gpuferry._shared.array_spec import MOST_INDICES
from gpuferry.errors import InvalidRequest, LimitExceeded
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.api.transfers import SelectionDecoder, checked_priority
from gpuferryd.config.settings import Settings
from gpuferryd.core.clients.node import Node
from gpuferryd.core.planning.indexed import Indexed
from gpuferryd.core.planning.selection import Step
from gpuferryd.core.transfers.peer_submission import PeerTransfers
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.checks import CheckBudget
from gpuferryd.runtime.failures import as_error
from gpuferryd.transports.link.compact import OFFER
from gpuferryd.transports.link.eager import EagerTarget
from gpuferryd.transports.link.link import Link
from gpuferryd.transports.link.target import Target, Verdicts, WindowedTarget
from gpuferryd.transports.staging.eager import EAGER_BYTES, Payload
from gpuferryd.transports.staging.windows import Staging

# A dialer has at most half as much unanswered.
_MOST_HELD = 4 * EAGER_BYTES
_KINDS = frozenset(kind + put for kind in (compact.PIECE, compact.INDEXED) for put in (0, 1))
# In a compact frame, an index's form follows its width.
_INDEX_AT = OFFER.size + 1


class Offers:
    """The offers on one link. It owns that link's `PeerTransfers`, until the link ends."""

    def __init__(self, node: Node, staging: Staging, link: Link) -> None:
        self._settings, self._staging, self._link = node.settings, staging, link
        self._transfers = PeerTransfers(node, Verdicts(link))
        self.close, self.forget = self._transfers.close, self._transfers.forget

    def offered(self, message: pb.PeerMessage, payload: Payload) -> None:
        """Whatever happens the transfer ends, and its target then sends the verdict."""
        offer, transfers = message.offer, self._transfers
        transfer = transfers.accept(message.id, offer.client, offer.tenant)
        transfer.nbytes, payload_size = offer.nbytes, len(payload.data)
        target: Target
        if offer.eager:
            target = EagerTarget(self._link, self._staging, transfer, offer.put, payload, False)
        else:
            target = WindowedTarget(self._link, self._staging, transfer, message)
        try:
            self._check_room(transfer)
            if priority := offer.priority:
                transfer.priority = checked_priority(priority)
            transfer.direct, transfer.transport = offer.direct, offer.transport
            if offer.HasField("notify"):
                transfer.notification = offer.notify
            if offer.HasField("indexed"):
                index = offer.indexed
                selection = _decode_indexed(offer.token, index.form, index.indices, index.width)
                size = len(selection.indices) + payload_size
                transfers.start_indexed(transfer, target, offer.put, selection, size)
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

    def offered_compactly(self, frame: bytes, payload: Payload) -> None:
        """The same for a compact frame; see `OfferHandler`."""
        link, transfers = self._link, self._transfers
        kind, number, client, nbytes, part, offset = OFFER.unpack_from(frame)
        # An index has its form's size and its array's where a piece has a part and an offset.
        indexed, putting = kind >= compact.INDEXED, kind & 1 == 1
        names_at = _INDEX_AT + part + offset if indexed else OFFER.size
        token, tenant = frame[names_at:].decode().partition("\0")[::2]
        if kind not in _KINDS or not token or number in link.exchanges:
            raise struct.error("it is no offer, or is out of turn")
        transfer = transfers.accept(number, client, tenant)
        transfer.nbytes, size = nbytes, len(payload.data)
        target = EagerTarget(link, self._staging, transfer, putting, payload, True)
        try:
            self._check_room(transfer)
            if indexed:
                form, indices = (
                    frame[_INDEX_AT : _INDEX_AT + part],
                    frame[_INDEX_AT + part : names_at],
                )
                selection = _decode_indexed(token, form, indices, frame[OFFER.size])
                transfers.start_indexed(transfer, target, putting, selection, offset + size)
            else:
                transfers.start_piece(transfer, target, putting, (token, part, offset), size)
        except Exception as error:
            transfer.end(as_error(error))

    def _check_room(self, transfer: Transfer) -> None:
        self._transfers.check_room(transfer)
        if self._link.eager_bytes > _MOST_HELD:
            raise LimitExceeded("too many eager payloads of this link are waiting")


def _decode_indexed(token: str, form: bytes, indices: bytes, width: int) -> Indexed:
    try:
        if (
            width in compact.WIDTHS
            and not len(indices) % width
            and len(indices) <= MOST_INDICES * width
        ):
            return Indexed(0, token, compact.unpack_form(form), indices, width)
    except struct.error:
        pass
    raise InvalidRequest("the offer's index is malformed")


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
