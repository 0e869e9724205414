"""Put a few small pieces to another node while the loop waits, from their copy to their send."""

from collections.abc import Mapping

from gpuferryd.config.settings import MIB
from gpuferryd.core.planning.plan import RemotePlan, Runs
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.transports.link.compact import OfferLayout
from gpuferryd.transports.link.eager import EagerInitiator
from gpuferryd.transports.link.eager_socket import HEADER
from gpuferryd.transports.link.peer import Peer
from gpuferryd.transports.staging.windows import Staging

#: With this many unanswered bytes on a link, a small transfer goes by the message socket, so as not
#: to wait behind them.
SOON_SENT = MIB


class InlinePuts:
    """Starts one client's puts that differ only in their offsets or indices. It owns nothing."""

    def __init__(self, peers: Mapping[str, Peer], staging: Staging, like: RemotePlan) -> None:
        self._peers, self._staging, self._copies = peers, staging, staging.inline
        self._like, self._address, self._device = like, like.address, like.ours.device
        self._from_gpu = self._device is not staging.host
        self._layout: OfferLayout | None = None

    def start(self, transfer: Transfer, runs: Runs, where: int | bytes) -> bool:
        """An `InlinePut`. The offer is made during the copy, and the initiator after the send."""
        peer, size, copies = self._peers.get(self._address), transfer.nbytes, self._copies
        if not (peer and (link := peer.link) and (eager_socket := link.eager_socket)):
            return False
        if size > link.largest_inline or (unanswered := link.eager_bytes) >= SOON_SENT:
            return False
        buffer, wants_buffer = peer.send_buffer, self._from_gpu and eager_socket.takes_files
        at = buffer.address if wants_buffer and not unanswered else 0
        if not copies.begin(self._device, runs, size, None, at):
            return False
        if not (layout := self._layout):
            layout = self._layout = OfferLayout(self._like, transfer.client)
        start = layout.with_header(number := next(link.numbers), size, where)
        frame = at and buffer.frame(start, size)
        if not (sent := copies.finish()):
            buffer.keep_for(transfer)
        elif frame:
            eager_socket.send_file(buffer.descriptor, *frame)
        else:
            eager_socket.send(start[HEADER.size :], copies.payload, size)
        offer = start[HEADER.size :]
        EagerInitiator(link, self._staging, transfer, self._like, number, offer).follow_inline(sent)
        if wants_buffer and not buffer.address:
            buffer.make_for(self._device)
        return True
