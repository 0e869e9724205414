"""Decode the transfers that other nodes offer, and hand them to the core."""

from functools import partial

from gpuferry.errors import LimitExceeded
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.api.transfers import SelectionDecoder, checked_priority
from gpuferryd.config.settings import Settings
from gpuferryd.core.clients.node import Node
from gpuferryd.core.planning.selection import Step
from gpuferryd.core.transfers.peer_submission import PeerTransfers
from gpuferryd.runtime.checks import CheckBudget
from gpuferryd.runtime.failures import as_error
from gpuferryd.transports.link.eager import EagerTarget
from gpuferryd.transports.link.link import Link
from gpuferryd.transports.link.target import Target, WindowedTarget
from gpuferryd.transports.staging.windows import Staging


class Offers:
    """The offers on one link. It owns that link's `PeerTransfers`, until the link ends."""

    def __init__(self, node: Node, staging: Staging, link: Link) -> None:
        self._settings, self._staging, self._link = node.settings, staging, link
        self._transfers = PeerTransfers(node)
        self.close = self._transfers.close

    def offered(self, message: pb.PeerMessage, payload: bytes) -> None:
        """Whatever happens the transfer ends, and its target then sends the verdict."""
        offer, transfers = message.offer, self._transfers
        transfer = transfers.accept(message.id, offer.client, offer.tenant)
        transfer.nbytes, payload_size = offer.nbytes, len(payload)
        target: Target
        if offer.eager:
            target = EagerTarget(self._link, self._staging, transfer, message)
            target.payload = payload
        else:
            target = WindowedTarget(self._link, self._staging, transfer, message)
        try:
            transfers.check_room(transfer)
            if priority := offer.priority:
                transfer.priority = checked_priority(priority)
            transfer.direct, transfer.transport = offer.direct, offer.transport
            if offer.HasField("notify"):
                transfer.notification = offer.notify
            if token := offer.token:
                where = token, offer.part, offer.offset
                transfers.start_piece(transfer, target, offer.put, where, payload_size)
            else:
                decode = partial(decode_steps, offer, self._settings)
                size = offer.ByteSize() + payload_size
                first_token = offer.steps[0].selection.token if offer.steps else None
                transfers.start_steps(transfer, target, offer.put, first_token, decode, size)
        except Exception as error:
            transfer.end(as_error(error))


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
