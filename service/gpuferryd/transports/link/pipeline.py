"""The windows of one transfer. Its receiver grants them and its sender pushes, put or get."""

import asyncio
from collections.abc import Iterable
from contextlib import AsyncExitStack

from gpuferry.errors import Unavailable, Unsupported
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.half import Half
from gpuferryd.core.job import as_error
from gpuferryd.core.layout import Cut
from gpuferryd.core.transfer import Transfer
from gpuferryd.settings import MIB
from gpuferryd.transports.link.link import Link
from gpuferryd.transports.staging import LARGE, Staging
from gpuferryd.transports.windows import run_windows
from gpuferryd.transports.wire import Wire

# From this size on, a piece is worth its own entry in a system call.
_LARGE_PIECE, _FEW_PIECES = 16 << 10, 8
#: Each window costs the loop about half a millisecond, so unstaged ones are larger still.
_LARGEST = 32 * MIB


def why_staged(half: Half, staging: Staging, transfer: Transfer) -> str:
    """Why a half cannot meet the wire directly, or "". Refuses if the transfer insists."""
    reason = ""
    if any(device is not staging.host for _, device in half.devices):
        reason = "TCP cannot reach GPU memory"
    elif half.pieces > max(_FEW_PIECES, half.nbytes // _LARGE_PIECE):
        reason = "host memory is in pieces too small for a socket"
    if reason and transfer.direct:
        raise Unsupported(f"direct: the bytes would bounce through host memory: {reason}")
    return reason


class _Ranges:
    def __init__(self, size: int) -> None:
        self._size = self.left = size

    def take(self, size: int, expanded: bool) -> tuple[int, int]:
        begin, self.left = self._size - self.left, max(0, self.left - size)
        return begin, self._size - self.left


class Pipeline:
    def __init__(
        self, link: Link, staging: Staging, number: int, transfer: Transfer, half: Half
    ) -> None:
        self._link, self._staging, self._number = link, staging, number
        self._transfer, self._half = transfer, half
        self._wire: Wire = link.wire
        self.staged = why_staged(half, staging, transfer)
        #: Grants are honoured only while this is set.
        self.sending = False
        #: Bytes handed to the wire.
        self.pushed = 0
        self._pushes: set[asyncio.Task[None]] = set()

    async def receive(self, sender_staged: bool) -> None:
        """Returns once every byte is visible."""
        largest = LARGE if self.staged or sender_staged else _LARGEST
        nbytes, width = self._half.nbytes, self._wire.width
        # As few windows as will do, shared evenly among the berths.
        rounds = -(-nbytes // (width * largest)) or 1
        size = max(MIB // 2, -(-nbytes // (width * rounds)))
        size = min(largest, size + -size % 4096)
        await run_windows(self._transfer, _Ranges(nbytes), self._receive, size, width + 1)

    async def _receive(self, begin: int, end: int) -> None:
        transfer, link, half, size = self._transfer, self._link, self._half, end - begin
        # Something on the way may have reset every idle berth.
        for _ in range(self._wire.width + 3):
            async with AsyncExitStack() as stack:
                # The berth first, so that one stuck peer holds no more buffers than it has berths.
                async with self._wire.berth(transfer, size) as berth:
                    cuts: Iterable[Cut] = (cut for _, cut in half.cuts(begin, end))
                    if self.staged:
                        lent = self._staging.receiving.lend(transfer, size)
                        buffer = await (await stack.enter_async_context(lent)).mapping()
                        cuts = [Cut(buffer.address, size)]
                    message = pb.PeerMessage(id=self._number)
                    grant = message.grant
                    grant.begin, grant.end, grant.berth = begin, end, berth
                    grant.serial = next(link.numbers)
                    link.send(message)
                    if not await self._wire.land(transfer, grant, cuts):
                        continue
                if self.staged:
                    await self._staging.pack(transfer, half, begin, end, buffer, outward=False)
                return
        raise Unavailable(f"peer {link.name}: its data sockets keep breaking")

    def granted(self, grant: pb.Grant) -> None:
        largest = LARGE if self.staged else _LARGEST
        inside = grant.begin < grant.end <= min(self._half.nbytes, grant.begin + largest)
        if not (self.sending and inside) or len(self._pushes) > 8 * self._wire.width:
            self._transfer.stop(Unavailable(f"peer {self._link.name}: it granted a wrong window"))
        elif not self._transfer.failure:
            self._pushes.add(push := asyncio.create_task(self._push(grant)))
            push.add_done_callback(self._pushes.discard)

    async def _push(self, grant: pb.Grant) -> None:
        transfer, half, begin, end = self._transfer, self._half, grant.begin, grant.end
        try:
            if not self.staged:
                self.pushed += end - begin
                await self._wire.push(transfer, grant, (cut for _, cut in half.cuts(begin, end)))
                return
            async with self._staging.sending.lend(transfer, end - begin) as lent:
                buffer = await lent.mapping()
                await self._staging.pack(transfer, half, begin, end, buffer, outward=True)
                self.pushed += end - begin
                await self._wire.push(transfer, grant, [Cut(buffer.address, end - begin)])
        except Exception as error:
            transfer.stop(as_error(error))

    async def quiet(self) -> None:
        self.sending = False
        for push in list(self._pushes):
            await push
