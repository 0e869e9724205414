"""Remember a client's leases, and those that it holds, so that they go on after a restart."""

import secrets
import time
from collections import OrderedDict
from collections.abc import Container, Iterator
from dataclasses import dataclass

from gpuferry import errors
from gpuferry._shared.tokens import is_lease
from gpuferry.errors import Cancelled, DeadlineExceeded, Error, NotFound
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Request

# A holder is not told when a lease ends, so it remembers the latest so many.
_MOST_HELD = 4096


@dataclass(slots=True)
class _Granted:
    """One of the client's own leases."""

    #: Its `transfers` are those that were left when the current daemon got it.
    request: pb.LeaseRequest
    #: By `time.monotonic`. It is counted from the sending, so it is never later than the daemon's.
    expires: float
    #: Empty until the daemon has answered.
    token: str = ""
    #: On the current daemon.
    succeeded: int = 0
    is_cancelled: bool = False


class LeaseRecord:
    """Follows a client's requests and its daemon's news, as `Record` does for the rest."""

    def __init__(self) -> None:
        self._granted: dict[int, _Granted] = {}
        self._by_token: dict[str, _Granted] = {}
        #: By token: the failure of a transfer, if the lease may not have heard of it.
        self._held: OrderedDict[str, Error | None] = OrderedDict()

    def sending(self, request: Request) -> None:
        kind, it = request.WhichOneof("call"), None
        if kind == "lease" and (lease := request.lease).id not in self._granted:
            lease.nonce = secrets.token_bytes(16)
            self._granted[lease.id] = _Granted(lease, time.monotonic() + lease.timeout)
        elif kind == "open":
            self._hold(request.open.token)
        elif kind == "cancel":
            it = self._granted.get(request.cancel.lease)
        elif kind == "revoke":
            it = self._by_token.get(request.revoke.token)
        if it:
            it.is_cancelled = True

    def answered(self, request: pb.LeaseRequest, answer: bytes | None) -> None:
        if answer is None:
            self.forget(request.id)
        elif it := self._granted.get(request.id):
            it.token = pb.LeaseResponse.FromString(answer).token
            self._by_token[it.token] = it

    def hear(self, status: pb.LeaseStatus) -> None:
        if status.ended:
            self.forget(status.id)
        elif it := self._granted.get(status.id):
            it.succeeded = status.succeeded

    def forget(self, number: int) -> None:
        if it := self._granted.pop(number, None):
            self._by_token.pop(it.token, None)

    def note_transfer(self, transfer: pb.Transfer, failure: Error | None = None) -> None:
        sides = *transfer.sources, *transfer.destinations
        for token in {transfer.piece.token, *(selection.token for selection in sides)}:
            self._hold(token, failure)

    def _hold(self, token: str, failure: Error | None = None) -> None:
        if is_lease(token):
            self._held[token] = self._held.pop(token, None) or failure
            if len(self._held) > _MOST_HELD:
                self._held.popitem(last=False)

    def over(self, regions: Container[int]) -> Iterator[tuple[int, Error]]:
        """The leases that must not come back, and why. For while no daemon has them."""
        now = time.monotonic()
        for number, it in list(self._granted.items()):
            if not it.token:  # Its call will be made again.
                continue
            if it.is_cancelled:
                yield number, Cancelled("lease: it was cancelled")
            elif it.request.selection.region not in regions:
                yield number, NotFound("lease: the region has been closed")
            elif it.expires <= now:
                yield (
                    number,
                    DeadlineExceeded("lease: timeout: it passed while the daemon was away"),
                )

    def restoring(self) -> Iterator[pb.RestoredToken]:
        for it in list(self._granted.values()):
            if it.token:
                it.request.transfers, it.succeeded = it.request.transfers - it.succeeded, 0
                it.request.timeout = max(1e-3, it.expires - time.monotonic())
                yield pb.RestoredToken(token=it.token, lease=it.request)

    def holding(self) -> Iterator[Request]:
        """What tells the successor of the leases that this client holds."""
        for token, failure in list(self._held.items()):
            error = errors.encode(failure) if failure else None
            yield Request(hold=pb.HoldRequest(token=token, error=error))

    def cancels_to_repeat(self) -> Iterator[Request]:
        """For leases whose own request is being made again."""
        for number, it in list(self._granted.items()):
            if it.is_cancelled:
                yield Request(cancel=pb.CancelRequest(lease=number))

    def clear(self) -> None:
        for table in self._granted, self._by_token, self._held:
            table.clear()
