"""Encode what a client is told unasked: outcomes, notifications and the farewell."""

from collections.abc import Callable

from gpuferry import errors
from gpuferry._shared import compact
from gpuferry.errors import Error
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Response
from gpuferryd.core.clients.client import Outbox
from gpuferryd.core.transfers.outcome import Outcome, Route
from gpuferryd.runtime.poller import Poller

_pack, _SIZE = compact.SUCCESS.pack, compact.SUCCESS_BODY.size
_COMPACT_ROUTES = {Route(*route): number for number, route in enumerate(compact.ROUTES)}


class News(Outbox):
    """Collects one client's news, so that all from one pass of the loop leave in one message.

    It lets go of its carrier with the farewell.
    """

    def __init__(
        self,
        poller: Poller,
        pushes: bool,
        send: Callable[[Response], None],
        send_frames: Callable[[bytes], None] = lambda _: None,
    ) -> None:
        self._poller, self.pushes, self._send, self._send_frames = poller, pushes, send, send_frames
        #: Running transfers that came in compact frames, and so may be answered in them.
        self.compact: set[int] = set()
        self._frames: list[bytes] = []
        self._message: Response | None = None

    def tell_outcome(self, number: int, outcome: Outcome, alone: bool) -> None:
        if number in self.compact:
            self.compact.remove(number)
            error, nbytes, seconds, route = outcome
            if not error and (path := _COMPACT_ROUTES.get(route)) is not None:
                frame = _pack(_SIZE, path, number, nbytes, seconds)
                if alone and not self._frames:
                    self._send_frames(frame)
                    return
                if not self._frames:
                    self._poller.defer(self.flush)
                self._frames.append(frame)
                return
        if self.pushes:
            write_outcome(self._news().outcomes.add(), number, outcome)

    def tell_notification(self, region: int, payload: bytes) -> None:
        self._news().notifications.add(region=region, payload=payload)
        self.flush()  # At once, so that it is there before its sender learns of success.

    def tell_farewell(self, reason: Error) -> None:
        self._news().farewell.CopyFrom(errors.encode(reason))
        self.flush()
        # The carrier refers to the client, and the client to us.
        self._send, self._send_frames = lambda _: None, lambda _: None

    def _news(self) -> pb.AttachResponse:
        if self._message is None:
            self._message = Response()
            self._poller.defer(self.flush)
        return self._message.news

    def flush(self) -> None:
        if self._frames:
            frames, self._frames = self._frames, []
            self._send_frames(b"".join(frames))
        if self._message is not None:
            message, self._message = self._message, None
            self._send(message)


def write_outcome(message: pb.Outcome, number: int, outcome: Outcome) -> None:
    error, nbytes, seconds, route = outcome
    message.id = number
    if error is not None:
        message.error.CopyFrom(errors.encode(error))
        return
    message.nbytes, message.seconds = nbytes, seconds
    message.transport, message.path = route.transport, route.path
    if route.reason:
        message.staged, message.reason = route.staged, route.reason
