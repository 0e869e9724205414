"""Leases, as the blocking and asyncio clients share them: all but the waiting."""

import operator
from functools import partial
from typing import TYPE_CHECKING

from gpuferry._memory.held import forget_token
from gpuferry._session.connection import Reentered
from gpuferry._session.protocol import Pending
from gpuferry._session.session import Session, seconds
from gpuferry.errors import InvalidRequest, Unsupported
from gpuferry.selection import Selection
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Request

if TYPE_CHECKING:
    from gpuferry.regions import OwnRegion


class LeaseBase(Pending):
    """A token for one selection, and the wait for its transfers. Subclasses add `wait`.

    However it ends, its memory is then quiet and its token is dead. Dropping the last reference to
    it does not end it.
    """

    #: Send it to whoever is to put or get, on any node.
    token = ""

    def __init__(self, region: "OwnRegion") -> None:
        """The caller then uses `_send_call`, and `_accept` or `_ask_to_cancel`."""
        self._session: Session = region.session
        self._held = region.held

    def _send_call(
        self, selection: Selection, write: bool, transfers: int, timeout: float | None
    ) -> Pending:
        session, connection = self._session, self._session.connection
        if not session.welcome.leases:
            raise Unsupported(f"the daemon's release, {session.welcome.version}, has no leases")
        if self._held:
            self._held.check(selection.only_part())
        request = Request()
        message = request.lease
        message.write, message.transfers = bool(write), _count(transfers)
        message.timeout = seconds(timeout, "timeout")
        if selection.encode(message.selection) > connection.protocol.max_message_bytes // 2:
            connection.protocol.check_size(request)
        return connection.run(connection.protocol.lease, self, request)

    def _accept(self, answer: bytes) -> None:
        self.token = pb.LeaseResponse.FromString(answer).token
        if held := self._held:
            held.note_token(self.token)
            self._session.connection.run(self.on_end, partial(forget_token, self.token), wake=False)
        self._held = None

    def _ask_to_cancel(self) -> bool:
        """Returns False if it has had to wait for the end itself, as a finalizer must."""
        connection = self._session.connection
        try:
            connection.run(connection.protocol.cancel_lease, self)
        except Reentered:
            if not self.ended:
                self._session.close_out_of_band(Request(cancel=pb.CancelRequest(lease=self.number)))
            return False
        return True

    def done(self) -> bool:
        """Whether the lease has ended, in any way. Never waits for the daemon."""
        return self.ended or self._session.connection.has_ended(self)

    def __repr__(self) -> str:
        state = f"failed: {self.error}" if self.error else "done" if self.ended else "running"
        return f"<Lease {state}>"


def _count(transfers: int) -> int:
    try:
        if 0 < (count := operator.index(transfers)) < 1 << 32:
            return count
    except TypeError:
        pass
    raise InvalidRequest(f"transfers: must be a positive integer, not {transfers!r}")
