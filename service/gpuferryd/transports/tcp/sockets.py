"""A link's payload sockets. Each carries one window at a time, so closing it fences just that."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial

from gpuferry.errors import Error, Unavailable
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.layout import Cut
from gpuferryd.core.polling import Poller
from gpuferryd.core.scheduling import Pool
from gpuferryd.core.transfer import Transfer
from gpuferryd.transports.tcp.stream import Stream

# Threads are made only when all others are busy, so this is no more than a backstop.
_THREADS = ThreadPoolExecutor(4096, thread_name_prefix="tcp")


class _Socket:
    def __init__(self, stream: Stream, inward: bool) -> None:
        self.stream, self.inward = stream, inward
        #: Held while a thread uses it, since closing would free its descriptor for reuse.
        self.busy = asyncio.Lock()


class Sockets:
    name = "tcp"

    def __init__(
        self, poller: Poller, width: int, timeout: float, broke: Callable[[int, bool], None]
    ) -> None:
        """`broke` learns the number and direction of each socket that is lost."""
        self._poller, self.width, self._timeout, self._broke = poller, width, timeout, broke
        self._sockets: dict[int, _Socket] = {}
        self._idle: Pool[int] = Pool(())
        self._closed = False

    async def adopt(
        self,
        sock: socket.socket,
        number: int,
        inward: bool,
        tls: ssl.SSLContext | None,
        hostname: str | None,
    ) -> None:
        """Raises OSError."""
        stream = Stream(sock, self._timeout)
        try:
            if tls:
                await self._poller.in_thread(partial(stream.encrypt, tls, hostname), _THREADS)
            if inward:  # It is not granted before its sender knows it.
                await self._poller.in_thread(stream.await_ready, _THREADS)
            if self._closed or number in self._sockets or len(self._sockets) >= 4 * self.width:
                raise ConnectionError("the link has no use for this socket")
            if not inward:
                stream.say_ready()
        except OSError:
            stream.close()
            raise
        self._sockets[number] = _Socket(stream, inward)
        if inward:
            self._idle.give(number)

    @asynccontextmanager
    async def berth(self, transfer: Transfer, size: int) -> AsyncIterator[int]:
        while (number := await self._idle.take(transfer, size)) not in self._sockets:
            pass
        try:
            yield number
        finally:
            if number in self._sockets:
                self._idle.give(number)

    async def land(self, transfer: Transfer, grant: pb.Grant, cuts: Iterable[Cut]) -> bool:
        return await self._move(transfer, grant, cuts, inward=True)

    async def push(self, transfer: Transfer, grant: pb.Grant, cuts: Iterable[Cut]) -> None:
        await self._move(transfer, grant, cuts, inward=False)

    async def _move(
        self, transfer: Transfer, grant: pb.Grant, cuts: Iterable[Cut], inward: bool
    ) -> bool:
        number = grant.berth
        held = self._sockets.get(number)
        if held is None or held.inward != inward:
            return False
        # The peer may grant a socket again before our thread has reported its last window.
        async with held.busy:
            if number not in self._sockets:
                return False
            work = partial(held.stream.receive if inward else held.stream.send, grant.serial, cuts)
            moving = self._poller.in_thread(work, _THREADS)
            try:
                await transfer.follow(moving)
            except (OSError, Error) as error:
                self.drop(number)
                with suppress(OSError):
                    await moving
                if isinstance(error, TimeoutError | BlockingIOError):
                    raise Unavailable("a data socket has been silent for peer_timeout") from None
                transfer.check()
                return False
        return True

    def drop(self, berth: int) -> None:
        if held := self._sockets.pop(berth, None):
            held.stream.interrupt()
            self._poller.spawn(self._close(held))
            if not self._closed:
                self._broke(berth, held.inward)

    @staticmethod
    async def _close(held: _Socket) -> None:
        async with held.busy:
            held.stream.close()

    def close(self) -> None:
        self._closed = True
        for number in list(self._sockets):
            self.drop(number)
