"""The dialer's end of a small transfer, whose bytes travel with the offer or with the verdict."""

import asyncio
import math

from gpuferry import errors
from gpuferry._shared import compact
from gpuferry.errors import Error, Unavailable
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.config.settings import MIB
from gpuferryd.core.memory.device import Done
from gpuferryd.core.planning.half import TransferSide
from gpuferryd.core.transfers.transfer import Route, Transfer
from gpuferryd.devices.owner import served_route
from gpuferryd.transports.link.link import GRACE_SECONDS, Link
from gpuferryd.transports.staging.buffers import Staging
from gpuferryd.transports.staging.small import SMALL

EAGER = Route(*compact.ROUTES[-1])
SERVED = served_route("tcp")
_EAGER_BYTES = 8 * MIB


class Eager:
    @staticmethod
    def fits(link: Link, offer: pb.Offer, transfer: Transfer) -> bool:
        if not 0 < transfer.nbytes <= SMALL or transfer.direct or link.eager_bytes > _EAGER_BYTES:
            return False
        if transfer.transport == "rdma" or not link.sockets.width:
            return False
        # A get's notification has to wait until the bytes have landed here.
        return not link.lost and (offer.put or not offer.HasField("notify"))

    def __init__(
        self,
        link: Link,
        staging: Staging,
        transfer: Transfer,
        message: pb.PeerMessage,
        side: TransferSide,
        done: Done,
    ) -> None:
        self._link, self._staging, self._transfer = link, staging, transfer
        self._message, self._side, self._done = message, side, done
        self._number, self._ended = 0, False
        self._timer: asyncio.TimerHandle | None = None
        offer = message.offer
        offer.eager, self._putting, transfer.route = True, offer.put, EAGER
        link.eager_bytes += side.nbytes
        if side.served:
            transfer.took(SERVED)
        if self._putting:
            staging.small.copy(transfer, side, None, self._offer)
        else:
            self._offer(b"", None)
        if transfer.timeout < math.inf and not self._ended:  # Last, to delay nothing.
            self._timer = link.poller.loop.call_later(transfer.timeout, transfer.expire)

    def _offer(self, payload: bytes, error: Error | None) -> None:
        link, transfer = self._link, self._transfer
        if error := error or transfer.failure or link.lost:
            return self._end(b"", error)
        self._number = self._message.id = next(link.numbers)
        link.send(self._message, payload, eager=True)
        link.exchanges[self._number], transfer.on_stop = self, self._stopped
        return None

    def _stopped(self, error: Error) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._link.poller.loop.call_later(GRACE_SECONDS, self.lose, error)

    def _settle(self) -> None:
        del self._link.exchanges[self._number]
        self._transfer.on_stop = None

    def hear(self, kind: str, message: pb.PeerMessage, payload: bytes) -> None:
        self._settle()
        verdict = message.verdict
        if verdict.staged:
            self._transfer.took(Route("", verdict.path[:99], True, verdict.staged[:2000]))
        if verdict.HasField("error"):
            self._end(b"", errors.decode(verdict.error))
        elif kind != "verdict" or len(payload) != (0 if self._putting else self._side.nbytes):
            self._end(
                b"",
                errors.in_doubt(Unavailable(f"peer {self._link.name}: its answer makes no sense")),
            )
        elif self._putting or self._transfer.failure:
            self._end(b"", None if self._putting else self._transfer.failure)
        else:
            self._staging.small.copy(self._transfer, self._side, payload, self._end)

    def lose(self, error: Error) -> None:
        self._settle()
        self._end(b"", errors.in_doubt(error) if self._putting else error)

    def _end(self, _: bytes, error: Error | None) -> None:
        self._done(error)
        self._ended = True
        self._link.eager_bytes -= self._side.nbytes
        if self._timer:
            self._timer.cancel()
