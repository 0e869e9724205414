"""Tell a local client of its transfers' ends: by a bypass, compactly, or as protobuf."""

import os

from gpuferry._shared import compact
from gpuferry._shared.compact import DESCRIBED
from gpuferry._shared.framing import close_all
from gpuferry.errors import Error
from gpuferryd.api.local.connection import Connection
from gpuferryd.api.news import News
from gpuferryd.core.transfers.transfer import KERNEL, Outcome, Route
from gpuferryd.runtime.poller import Poller

#: The number by which a compact frame names each route.
COMPACT_ROUTES = {Route(*route): number for number, route in enumerate(compact.ROUTES)}

_pack, _SUCCESS = compact.SUCCESS.pack, compact.SUCCESS_BODY.size


class LocalNews(News):
    """Answers a compact frame's success with a compact frame, if one can express its route."""

    def __init__(self, poller: Poller, pushes: bool, connection: Connection) -> None:
        super().__init__(poller, pushes, connection.send_protobuf)
        self.connection = connection
        #: The running transfers that came in compact frames, each with the kind of its frame.
        self.compact: dict[int, int] = {}
        self._frames: list[bytes] = []
        self._pipes: list[int] = []

    def new_pipe(self) -> int:
        """The end to read, for the caller to close. Ours closes at a drain, or at the farewell.

        A client can so sleep until the daemon goes, without being woken by each of its answers.
        """
        reading, writing = os.pipe()
        self._pipes.append(writing)
        return reading

    def tell_draining(self) -> None:
        close_all(self._pipes)

    def tell_outcome(self, number: int, outcome: Outcome, alone: bool) -> None:
        error, nbytes, seconds, route, waited = outcome
        kind, bypass = self.compact.pop(number, None), self.connection.bypass
        if error or kind is None:
            return super().tell_outcome(number, outcome, alone)
        if bypass and bypass.answer(route, number, nbytes, seconds, waited):
            return None
        # An older client lacks the kernel's number, and a frame has no room for a wait.
        path = COMPACT_ROUTES.get(route)
        if path is None or (waited if kind == DESCRIBED else route == KERNEL):
            return super().tell_outcome(number, outcome, alone)
        frame = _pack(_SUCCESS, path, number, nbytes, seconds)
        if alone and not self._frames:
            return self.connection.send(frame)
        if not self._frames:
            self._poller.defer(self.flush)
        return self._frames.append(frame)

    def tell_farewell(self, reason: Error, exiting: bool) -> None:
        super().tell_farewell(reason, exiting)
        close_all(self._pipes)
        self.connection.close_soon()

    def flush(self) -> None:
        if self._frames:
            frames, self._frames = self._frames, []
            self.connection.send(b"".join(frames))
        if self._message is not None:
            super().flush()
