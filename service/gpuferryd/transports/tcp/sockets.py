"""A link's payload sockets. Each carries one window at a time, so closing it fences just that."""

import asyncio
import queue
import socket
import ssl
import threading
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeAlias

from gpuferry.errors import Error, Unavailable
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.layout import Cut
from gpuferryd.core.polling import Poller
from gpuferryd.core.scheduling import Pool
from gpuferryd.core.transfer import Transfer
from gpuferryd.transports.tcp.stream import Stream

_Work: TypeAlias = "tuple[Callable[[], None], asyncio.Future[OSError | None]]"


class _Socket:
    """With a thread of its own, which stays on its core and is quicker to wake than a pool's."""

    def __init__(self, stream: Stream, inward: bool, poller: Poller) -> None:
        self.stream, self.inward, self._poller = stream, inward, poller
        self._work: queue.SimpleQueue[_Work | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="tcp", daemon=True).start()

    def do(self, work: Callable[[], None]) -> "asyncio.Future[OSError | None]":
        """Work is done in order, and gives its failure as a result."""
        done: asyncio.Future[OSError | None] = self._poller.loop.create_future()
        self._work.put((work, done))
        return self._poller.while_busy(done)

    def close(self) -> None:
        """What is queued fails at once. The thread frees the descriptor, being its last user."""
        self.stream.interrupt()
        self._work.put(None)

    def _run(self) -> None:
        report = self._poller.loop.call_soon_threadsafe
        while work := self._work.get():
            try:
                work[0]()
            except Exception as error:
                self.stream.interrupt()  # Its place in the stream of windows is lost.
                failure = error if isinstance(error, OSError) else OSError(repr(error))
                report(work[1].set_result, failure)
            else:
                report(work[1].set_result, None)
        self.stream.close()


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
        held = _Socket(Stream(sock, self._timeout), inward, self._poller)
        failure = await held.do(partial(held.stream.encrypt, tls, hostname)) if tls else None
        if inward and not failure:  # It is not granted before its sender knows it.
            failure = await held.do(held.stream.await_ready)
        if self._closed or number in self._sockets or len(self._sockets) >= 4 * self.width:
            failure = ConnectionError("the link has no use for this socket")
        if failure:
            held.close()
            raise failure
        self._sockets[number] = held
        if inward:
            self._idle.give(number)
        elif await held.do(held.stream.say_ready):
            self.drop(number)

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
        move = held.stream.receive if inward else held.stream.send
        moving = held.do(partial(move, grant.serial, cuts))
        try:
            failure = await transfer.follow(moving)
        except Error:
            self.drop(number)
            await moving
            raise
        if failure:
            self.drop(number)
        if isinstance(failure, TimeoutError | BlockingIOError):
            raise Unavailable("a data socket has been silent for peer_timeout")
        return not failure

    def drop(self, berth: int) -> None:
        if held := self._sockets.pop(berth, None):
            held.close()
            if not self._closed:
                self._broke(berth, held.inward)

    def close(self) -> None:
        self._closed = True
        for number in list(self._sockets):
            self.drop(number)
