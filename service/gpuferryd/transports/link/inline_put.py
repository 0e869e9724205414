"""Put a few small pieces to another node while the loop waits, from their copy to the verdict."""

from collections.abc import Callable, Mapping

from gpuferryd.config.settings import MIB
from gpuferryd.core.clients.client import Client
from gpuferryd.core.memory.device import Replay
from gpuferryd.core.planning.plan import RemotePlan, Runs
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.core.transfers.transport import InlinePut
from gpuferryd.transports.link.compact import OfferLayout, success_of_put
from gpuferryd.transports.link.eager import EagerInitiator, eager_route
from gpuferryd.transports.link.eager_socket import HEADER
from gpuferryd.transports.link.gate import Gate
from gpuferryd.transports.link.link import Link
from gpuferryd.transports.link.peer import Peer
from gpuferryd.transports.link.send_buffer import SendBuffer
from gpuferryd.transports.staging.windows import Staging

#: With this many unanswered bytes on a link, a small transfer goes by the message socket, so as not
#: to wait behind them.
SOON_SENT = MIB


class InlinePuts(InlinePut):
    """Copies a payload, and sends it unless that copy is late. It owns nothing."""

    def __init__(
        self,
        peers: Mapping[str, Peer],
        staging: Staging,
        gate: Gate,
        like: RemotePlan,
        client: Client,
    ) -> None:
        self._peers, self._staging, self._copies = peers, staging, staging.inline
        self._like, self._address, self._device = like, like.address, like.ours.device
        self._from_gpu = self._device is not staging.host
        self._layout = OfferLayout(like, client)
        self._keys = set(map(gate.key_of, (like.token, *like.other_tokens)))
        #: The arguments of `check`, for `launch`.
        self._checked: tuple[int, Runs, int | bytes] = 0, (), 0
        #: From `launch` to `follow`: the link, its buffer, the offer's number, the offer after its
        #: header, and whether it has left.
        self._begun: tuple[Link, SendBuffer, int, bytes, bool] | None = None

    def check(self, size: int, runs: Runs, where: int | bytes) -> bool:
        self._checked, peer = (size, runs, where), self._peers.get(self._address)
        if not (peer and (link := peer.link) and self._keys <= link.cleared):
            return False
        return size <= link.largest_inline and link.eager_bytes < SOON_SENT

    def launch(self) -> bool:
        (size, runs, where), peer, copies = self._checked, self._peers[self._address], self._copies
        if not ((link := peer.link) and (eager_socket := link.eager_socket)):
            return False
        buffer, wants_buffer = peer.send_buffer, self._from_gpu and eager_socket.takes_files
        at = buffer.address if wants_buffer and not link.eager_bytes else 0
        if not copies.begin(self._device, runs, size, None, at):
            return False
        start = self._layout.with_header(number := next(link.numbers), size, where)
        frame = at and buffer.frame(start, size)
        if (sent := copies.finish()) and frame:
            eager_socket.write_file(buffer.descriptor, *frame)
        elif sent:
            eager_socket.write(start[HEADER.size :], copies.payload, size)
        if wants_buffer and not buffer.address:
            buffer.make_for(self._device)
        self._begun = link, buffer, number, start[HEADER.size :], sent
        self.route, self.offer = eager_route(link, size), number
        return True

    def finish(self, is_awaited: Callable[[], bool]) -> bool:
        assert self._begun is not None
        link, _, number, _, sent = self._begun
        if link.exchanges or not (sent and link.eager_socket):
            return False
        link.used = link.poller.loop.time()
        if succeeded := link.eager_socket.next_frame_is(success_of_put(number), is_awaited):
            self._begun = None
        return succeeded

    def follow(self, transfer: Transfer) -> None:
        assert self._begun is not None
        (link, buffer, number, offer, sent), self._begun = self._begun, None
        if not sent:
            buffer.keep_for(transfer)
        EagerInitiator(link, self._staging, transfer, self._like, number, offer).follow_inline(sent)
        if sent and link.eager_socket:
            link.eager_socket.expect_answer()


class InlineReplay(Replay):
    """A prepared put that is copied inline. It owns nothing."""

    def __init__(self, peers: Mapping[str, Peer], plan: RemotePlan, puts: InlinePut) -> None:
        self._peers, self._plan, self._puts = peers, plan, puts
        self._arguments = plan.ours.nbytes, plan.ours.runs(), plan.where

    def check(self) -> bool:
        if self._plan.steps:  # A compact offer can name those only if the other node keeps them.
            peer = self._peers.get(self._plan.address)
            if not (peer and peer.link and peer.link.plans.get(self._plan.number)):
                return False
        return self._puts.check(*self._arguments)

    def launch(self) -> bool:
        if launched := self._puts.launch():
            self.route, self.offer = self._puts.route, self._puts.offer
        return launched

    def finish(self, is_awaited: Callable[[], bool]) -> bool:
        return self._puts.finish(is_awaited)

    def follow(self, transfer: Transfer) -> None:
        self._puts.follow(transfer)
