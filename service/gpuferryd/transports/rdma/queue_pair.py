"""One RC queue pair, whose completions wake the loop."""

import asyncio
import ipaddress
import secrets
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress

from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.transports.rdma import chain, neighbours, verbs
from gpuferryd.transports.rdma.nic import Nic
from gpuferryd.transports.rdma.work import Columns

#: A send queue is filled in this many batches, so that it is never empty while one is replaced.
BATCHES = 2
_RETRIES = 6  # Soft-RoCE takes 7 to mean for ever.


class QueuePair:
    """Carries writes one way. It owns its completion queue and channel, until `destroy`.

    Calls raise OSError.
    """

    def __init__(self, nic: Nic, inward: bool, on_failure: Callable[[str], None]) -> None:
        self._nic, self._on_failure = nic, on_failure
        self._address, self._sequence = nic.address(), secrets.randbits(24)
        self._loop, api = asyncio.get_running_loop(), verbs.load()
        depth = 1 if inward else nic.depth
        self.batch = min(chain.LONGEST, depth // BATCHES - 1)  # An empty write may follow each.
        #: One for each signalled request, oldest first. None means that it will never complete.
        self.pending: deque[asyncio.Future[int | None]] = deque()
        #: Completions need not wake the loop, since somebody will call `take_completions`.
        self.quiet, self._armed = False, True
        self._attributes = api.qp.QPAttr(port_num=nic.port)
        self._attributes.pkey_index = self._address.pkey_index
        self._attributes.qp_access_flags = verbs.REMOTE_WRITE if inward else 0
        with verbs.doing(f"make a queue pair on {nic.name}", True), ExitStack() as undo:
            self._channel, self._descriptor, vector = nic.new_channel()
            undo.callback(self._channel.close)
            # A failure completes every request, signalled or not.
            self._queue = api.cq.CQ(nic.context, depth + 2, None, self._channel, vector)
            undo.callback(self._queue.close)
            sizes = api.qp.QPCap(max_send_wr=depth, max_recv_wr=1)
            wanted = api.qp.QPInitAttr(verbs.RC, None, self._queue, self._queue, None, sizes, 0)
            self._pair = api.qp.QP(nic.domain, wanted)
            undo.callback(self._pair.close)
            self._pair.to_init(self._attributes)
            self._queue.req_notify()
            self._undo = undo.pop_all()
        self._loop.add_reader(self._descriptor, self._wake)

    def describe(self) -> pb.Pairing:
        _, gid, lid, mtu, *_ = self._address
        number = self._pair.qp_num
        return pb.Pairing(number=number, sequence=self._sequence, gid=gid, lid=lid, mtu=mtu)

    async def find(self, peer: pb.Pairing) -> None:
        """Call before `connect`, which could otherwise block."""
        if len(peer.gid) != 16 or (peer.number | peer.sequence) >> 24 or peer.lid >> 16:
            raise OSError(0, "the peer's address makes no sense")
        if (nic := self._nic).ethernet:
            await neighbours.find(nic, self._address.gid_index, peer.gid)

    def connect(self, peer: pb.Pairing) -> None:
        addr, ours, nic = verbs.load().addr, self._address, self._nic
        settings, attributes = nic.settings, self._attributes
        route = addr.GlobalRoute(
            dgid=addr.GID(":".join(peer.gid[at : at + 2].hex() for at in range(0, 16, 2))),
            sgid_index=ours.gid_index,
            hop_limit=255,
            traffic_class=ours.traffic_class,
        )
        attributes.ah_attr = addr.AHAttr(
            dlid=peer.lid,
            sl=settings.rdma_service_level,
            is_global=int(ours.routed or peer.gid[:8] != ours.gid[:8]),
            port_num=nic.port,
            gr=route,
        )
        attributes.dest_qp_num, attributes.path_mtu = peer.number, min(ours.mtu, peer.mtu)
        attributes.sq_psn, attributes.rq_psn = self._sequence, peer.sequence
        attributes.max_rd_atomic = attributes.max_dest_rd_atomic = 1
        attributes.timeout, attributes.min_rnr_timer = settings.rdma_ack_timeout, 12
        attributes.retry_cnt = attributes.rnr_retry = _RETRIES
        with verbs.doing(f"connect {nic.name} to {ipaddress.IPv6Address(peer.gid)}"):
            self._pair.to_rts(attributes)

    def expect(self) -> "asyncio.Future[int | None]":
        """The next immediate data. The writes before it have been placed by then."""
        if self.pending:  # For a grant that its sender has declined.
            return self.pending[0]
        return self._post("a receive", self._pair.post_recv, self._nic.chain.receive)

    def write(self, columns: Columns, immediate: int | None) -> "asyncio.Future[int | None]":
        """Post at most `batch` rows, of which at most `BATCHES` may be pending."""
        request = self._nic.chain.filled(columns, immediate)
        return self._post("a write", self._pair.post_send, request)

    def _post(
        self, what: str, post: Callable[[object], None], request: object
    ) -> "asyncio.Future[int | None]":
        try:
            post(request)
        except Exception:
            with verbs.doing(f"post {what}"):  # Only now, since it takes as long as posting does.
                raise
        self.pending.append(done := self._loop.create_future())
        return done

    def _wake(self) -> None:
        self.take_completions(woken=True)

    def resume_wake_ups(self) -> None:
        """Undo `quiet`."""
        if self.quiet:
            self.quiet = False
            self.take_completions()

    def take_completions(self, woken: bool = False) -> None:
        queue = self._queue
        try:
            if woken:
                self._channel.get_cq_event(queue)
                queue.ack_events(1)
                self._armed = False
            if not (self._armed or self.quiet):
                queue.req_notify()  # Before the drain, so that nothing falls between the two.
                self._armed = True
            completions = queue.poll(BATCHES + 1)[1]
        except verbs.load().pyverbs_error.PyverbsError as error:
            return self._on_failure(f"{self._nic.name} gives no completions: {error}")
        for completion in completions:
            if completion.status:
                cause = verbs.load().cq.cqe_status_to_str(completion.status)
                return self._on_failure(f"{self._nic.name} reports {cause!r}")
            self._settle(completion.imm_data)
        return None

    def fence(self) -> None:
        """From now on it touches no memory. Its number stays taken until `destroy`."""
        self._loop.remove_reader(self._descriptor)
        self.quiet = False
        try:
            with verbs.doing("reset a queue pair"):
                self._pair.modify(verbs.load().qp.QPAttr(qp_state=verbs.RESET), verbs.STATE_MASK)
        except OSError:
            self.destroy()
        while self.pending:
            self._settle(None)

    def _settle(self, result: int | None) -> None:
        if not (oldest := self.pending.popleft()).cancelled():  # Its transfer has been stopped.
            oldest.set_result(result)

    def destroy(self) -> None:
        with suppress(OSError), verbs.doing("destroy a queue pair"):  # Its device has gone.
            self._undo.close()
