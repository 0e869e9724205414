"""A client's transfer: its options, and its end."""

from collections.abc import Iterable, Sequence
from time import perf_counter

from gpuferry import errors
from gpuferry.errors import Error, InvalidRequest, Unsupported
from gpuferry.v1 import ferry_pb2 as pb
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.counters import Counters
from gpuferryd.core.memory.regions import Access
from gpuferryd.core.transfers.transfer import WEIGHTS, Outcome, Route, Transfer

_TRANSPORTS = ("local", "rdma", "tcp")
_NOTHING = Route("local", "none")
#: Stands for the options of a transfer that came in a short frame.
NO_OPTIONS = pb.Transfer()


class Job(Transfer):
    accesses: Sequence[Access] = ()
    #: It came in a short frame, and may be answered in one.
    short = False
    #: Its other side is on another node.
    far = False
    _notice: tuple[Access, bytes] | None = None

    def __init__(self, client: Client, number: int, counters: Counters) -> None:
        self._flows = client.flows
        self.client, self.number, self._counters = client, number, counters
        self.began = perf_counter()
        client.transfers[number] = self

    def use(self, accesses: Sequence[Access]) -> None:
        """From now on it ends with any of these, and they wait for it."""
        self.accesses = accesses
        for access in accesses:
            access.transfers.add(self)

    def regions(self) -> Iterable[int]:
        return {access.region.number for access in self.accesses}

    def read_options(self, message: pb.Transfer, transports: Sequence[str]) -> bool:
        """Returns whether it has to wait for something."""
        if message.HasField("timeout"):
            self.timeout = message.timeout
            if not self.timeout > 0:
                raise InvalidRequest(f"timeout: must be positive seconds, not {self.timeout}")
        self.rank(message.priority, message.direct)
        wanted = self.transport = message.transport
        if wanted and wanted not in transports:
            if wanted not in _TRANSPORTS:
                raise InvalidRequest(f"transport: {wanted!r} is not local, rdma or tcp")
            usable = " or ".join(transports)
            raise Unsupported(f"transport: {wanted} cannot be used here; only {usable} can")
        return bool(message.after or message.ready or message.held)

    def rank(self, priority: "pb.Priority.ValueType", direct: bool) -> None:
        if priority not in WEIGHTS:
            raise InvalidRequest(f"priority: {priority} is unknown")
        self.priority, self.direct = priority, direct

    def will_notify(self, others: Sequence[Access], payload: bytes) -> None:
        if len({access.region for access in others}) != 1:
            raise InvalidRequest("notify: the other side must be exactly one region")
        others[0].region.mailbox.reserve(others[0], payload)
        self._notice = others[0], payload

    def end(self, error: Error | None) -> None:
        """Call once, when the memory is quiet."""
        seconds, client, route = perf_counter() - self.began, self.client, self.route or _NOTHING
        told = (
            self.short and not error and client.tell_short(self.number, self.nbytes, seconds, route)
        )
        for access in self.accesses:
            access.transfers.discard(self)
        if error is None:
            outcome = tuple.__new__(Outcome, (None, self.nbytes, seconds, route))
            self._counters.count(route, self.nbytes, seconds, self.queued)
            client.moved += self.nbytes
        else:
            outcome = Outcome(errors.encode(error), 0, seconds, route)
            transport = "unknown" if self.far and not self.route else route.transport
            self._counters.errors[transport, error.code] += 1
        if self._notice:
            mailbox = self._notice[0].region.mailbox
            (mailbox.release if error else mailbox.deliver)(*self._notice)
        client.record(self.number, outcome, told)
        if self._endings:
            self.announce(outcome)
