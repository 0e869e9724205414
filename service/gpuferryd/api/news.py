"""Encode what a client is told unasked: outcomes, notifications and the farewell."""

from collections.abc import Callable

from gpuferry import errors
from gpuferry.errors import Error
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Response
from gpuferryd.core.clients.outbox import Outbox
from gpuferryd.core.transfers.transfer import Outcome
from gpuferryd.runtime.poller import Poller


class News(Outbox):
    """Collects one client's news, so that all from one pass of the loop leave in one message.

    It lets go of its carrier with the farewell.
    """

    def __init__(self, poller: Poller, pushes: bool, send: Callable[[Response], None]) -> None:
        self._poller, self.pushes, self._send = poller, pushes, send
        self._message: Response | None = None

    def tell_outcome(self, number: int, outcome: Outcome, alone: bool) -> None:
        if self.pushes:
            write_outcome(self.next_message().outcomes.add(), number, outcome, self)

    def tell_notification(self, region: int, payload: bytes) -> None:
        self.next_message().notifications.add(region=region, payload=payload)
        self.flush()  # At once, so that it is there before its sender learns of success.

    def tell_answer(self, number: int, error: Error | None) -> None:
        self.next_message().answers.add(id=number, error=errors.encode(error) if error else None)

    def tell_farewell(self, reason: Error, exiting: bool) -> None:
        self.next_message().farewell.CopyFrom(errors.encode(reason))
        self.next_message().exiting = exiting and reason.not_started
        self.flush()
        self._send = lambda _: None  # The carrier refers to the client, and the client to us.

    def next_message(self) -> pb.AttachResponse:
        """To add to. It leaves at `flush`, or after this pass of the loop."""
        if self._message is None:
            self._message = Response()
            self._poller.defer(self.flush)
        return self._message.news

    def flush(self) -> None:
        if self._message is not None:
            message, self._message = self._message, None
            self._send(message)


def write_outcome(message: pb.Outcome, number: int, outcome: Outcome, outbox: Outbox) -> None:
    error, nbytes, seconds, route, waited = outcome
    message.id = number
    if error is not None:
        message.error.CopyFrom(errors.encode(error))
        return
    message.nbytes, message.seconds, message.waited = nbytes, seconds, waited
    message.transport, message.path = route.transport, route.path
    if outbox.skipped:
        message.skipped.extend(outbox.skipped.get(number, ()))
    if route.reason:
        message.staged, message.reason = route.staged, route.reason
