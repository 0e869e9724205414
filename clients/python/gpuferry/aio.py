"""The client for asyncio. It mirrors the blocking one: calls that wait are coroutines."""

import asyncio
import math
import os
from collections.abc import Callable, Coroutine, Generator, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, Unpack

from gpuferry._checkpoints.opening import open_checkpoint
from gpuferry._checkpoints.saving import SaveBase
from gpuferry._repeats import Repeats
from gpuferry._session import allocation, kept, registration
from gpuferry._session.awaitable import Awaitable
from gpuferry._session.connecting import new_session
from gpuferry._session.loop import LoopSession
from gpuferry._session.session import Session, seconds
from gpuferry._shared.defaults import DEFAULT_TIMEOUT
from gpuferry._streams import ordering
from gpuferry._threads import in_thread
from gpuferry.errors import NotFound
from gpuferry.leases import LeaseBase
from gpuferry.prepared import PreparedBase
from gpuferry.regions import OtherRegion, OwnRegion, dropping, listing, listing_transfers, opening
from gpuferry.selection import Selection
from gpuferry.transfers import Options, Receipt, Side, TransferBase
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Request

if TYPE_CHECKING:
    import grpc

__all__ = ["Client", "Lease", "Prepared", "Region", "RemoteRegion", "Transfer", "connect"]


def connect(
    target: str | os.PathLike[str] | None = None,
    timeout: float = 10,
    *,
    credentials: "grpc.ChannelCredentials | None" = None,
    reconnect: float = 0,
    name: str | None = None,
) -> "_Connecting":
    """Like `gpuferry.connect`. Await it, or use it in `async with`."""

    async def attach() -> Client:
        make = partial(new_session, LoopSession, target, timeout, credentials, reconnect, name)
        session = await in_thread(make, Session.disconnect)
        session.join_loop()
        return Client(session)

    return _Connecting(attach())


class _Connecting(Coroutine[Any, Any, "Client"]):
    """What `connect` returns: a coroutine that also works in `async with`.

    Used that way, it closes the client at the end of the block.
    """

    def __init__(self, attaching: Coroutine[Any, Any, "Client"]) -> None:
        self._attaching = attaching

    def __await__(self) -> Generator[Any, Any, "Client"]:
        return self._attaching.__await__()

    def send(self, value: Any) -> Any:
        return self._attaching.send(value)

    def throw(self, *error: Any) -> Any:
        return self._attaching.throw(*error)

    def close(self) -> None:
        self._attaching.close()

    async def __aenter__(self) -> "Client":
        self._client = await self._attaching
        return self._client

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()


class Transfer(TransferBase, Awaitable[Receipt]):
    """A put or get that has been started. It runs to its end whether or not it is awaited.

    Awaiting it is the same as `wait()`. Cancelling the awaiting task does not cancel the transfer.
    It also works in `asyncio.wait`.
    """

    _session: LoopSession
    _noun = "transfer"

    def _success(self) -> Receipt:
        return self._receipt()


class _Save(SaveBase, Transfer):
    """What `save_checkpoint` returns."""

    _session: LoopSession


class Lease(LeaseBase, Awaitable[None]):
    """A token for one selection, and the wait for its transfers. See `gpuferry.Lease`.

    Awaiting it is the same as `wait()`. It also works in `asyncio.wait`.
    """

    _session: LoopSession
    _noun = "lease"

    def _success(self) -> None:
        self.unwrap()

    def _is_failure_expected(self) -> bool:
        if isinstance(self.error, NotFound):  # Closing its client ends it with its region.
            return self._session.connection.closed
        return super()._is_failure_expected()

    def cancel(self) -> "asyncio.Future[object]":
        """End it now, unless it has ended. Await the result to know that its memory is quiet."""
        self._ask_to_cancel()
        self._session.keep_sending()
        return self._session.loop.create_task(self._session.ended(self, math.inf))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if not self.ended:
            await self.cancel()


class Prepared(PreparedBase):
    """A put or a get that can be started many times. See `gpuferry.Prepared`."""

    _session: LoopSession

    def start(self, notify: bytes | None = None, stream: Any = None) -> Transfer:
        return _sent(self._start(Transfer, notify, stream), self._options)

    async def close(self) -> None:
        self._close()
        self._session.keep_sending()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Region(OwnRegion):
    """Memory of the caller's own that the daemon can reach. See `gpuferry.Region`.

    It keeps that memory alive until it or its client is closed.
    """

    session: LoopSession

    async def share(self, read: bool = True, write: bool = False, ttl: float | None = None) -> str:
        return self._token_in(await self.session.answer(self._share(read, write, ttl)))

    async def _lease(
        self, selection: Selection, write: bool, transfers: int, timeout: float | None
    ) -> Lease:
        call = (lease := Lease(self))._send_call(selection, write, transfers, timeout)
        try:
            lease._accept(await self.session.answer(call))
        except BaseException:
            lease._observed = True
            lease._ask_to_cancel()
            raise
        return lease

    async def revoke(self, token: str) -> None:
        await self.session.answer(self._revoke(token))

    async def receive(self, timeout: float | None = None) -> bytes:
        limit = seconds(timeout, "timeout")
        if (payload := self._take()) is not None:
            return payload
        try:
            # Receivers take turns, or each notification would wake them all.
            async with asyncio.timeout(limit if limit < math.inf else None), self._receiving:
                while True:
                    # Fetch this before looking, so that an arrival just after the look ends it.
                    change = self._inbox.change
                    if (payload := self._take()) is not None:
                        return payload
                    await self.session.ended(change, math.inf)
        except TimeoutError:
            raise TimeoutError(f"no notification in {timeout:g} s") from None

    @cached_property
    def _receiving(self) -> asyncio.Lock:
        return asyncio.Lock()

    def _take(self) -> bytes | None:
        connection = self.session.connection
        connection.run(connection.pump, wake=False)
        if (payload := connection.run(connection.protocol.take_notification, self._inbox)) is None:
            self._inbox.check_open()
        return payload

    async def read(self, part: str | int = 0, offset: int = 0, length: int | None = None) -> bytes:
        answers = [await self.session.answer(read) for read in self._reads(part, offset, length)]
        return b"".join(pb.ReadResponse.FromString(answer).data for answer in answers)

    async def write(self, data: Any, part: str | int = 0, offset: int = 0) -> None:
        for request in self._writes(data, part, offset):
            await self.session.answer(request)

    async def keep(self, name: str, ttl: float | None = None) -> None:
        streams = ordering.current_streams(self.origins)  # Those of the caller's thread.
        await in_thread(lambda: self._keep(name, ttl, streams), lambda _: None)

    async def close(self) -> None:
        await self.session.answer(self.session.close_region(self._inbox))
        self._views = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class RemoteRegion(OtherRegion):
    """Somebody's region, reached through a token. It holds nothing, so it needs no closing."""

    session: LoopSession

    async def notify(self, payload: bytes) -> None:
        await self.session.answer(self._notify(payload))


class Client:
    """A connection to a daemon. See `gpuferry.Client`, and make one with `connect`.

    Use it only on the event loop that connected it. It owns its regions and transfers, and `close`
    ends them all.
    """

    def __init__(self, session: LoopSession) -> None:
        self._session, session.repeats = session, Repeats(session)

    @property
    def target(self) -> str:
        return self._session.target

    async def register(self, arrays: Any) -> Region:
        return await self._region(lambda: registration.register(self._session, arrays))

    async def allocate(self, shape: Any, dtype: Any = "uint8", device: Any = "cpu") -> Region:
        return await self._region(lambda: allocation.allocate(self._session, shape, dtype, device))

    async def allocate_like(self, source: Any, device: Any = None) -> Region:
        return await self._region(lambda: allocation.allocate_like(self._session, source, device))

    async def kept(self, name: str) -> Region:
        return await self._region(lambda: kept.take(self._session, name))

    async def drop(self, name: str) -> None:
        await self._session.answer(dropping(self._session, name))

    async def open_checkpoint(self, path: str | os.PathLike[str]) -> Region:
        return await self._region(lambda: open_checkpoint(self._session, path))

    def save_checkpoint(
        self,
        source: Region,
        path: str | os.PathLike[str],
        metadata: Mapping[str, str] | None = None,
    ) -> Transfer:
        return _Save(self._session, source, path, metadata)

    async def _region(self, make: Callable[[], registration.RegionState]) -> Region:
        session = self._session
        return Region(session, await in_thread(make, lambda it: session.close_region(it.inbox)))

    async def open(self, token: str) -> RemoteRegion:
        return RemoteRegion(self._session, token, await self._session.answer(opening(token)))

    def put(self, source: Side, destination: Side, **options: Unpack[Options]) -> Transfer:
        """Start copying from the caller's own memory.

        This never waits: past the limit on transfers in flight, the transfer queues in the client.
        """
        return _sent(Transfer(self._session, True, source, destination, options), options)

    def get(self, source: Side, destination: Side, **options: Unpack[Options]) -> Transfer:
        """Start copying into the caller's own memory. Like `put`, this never waits."""
        return _sent(Transfer(self._session, False, source, destination, options), options)

    async def prepare_put(
        self, source: Side, destination: Side, **options: Unpack[Options]
    ) -> Prepared:
        return await self._prepare(Prepared(self._session, True, source, destination, options))

    async def prepare_get(
        self, source: Side, destination: Side, **options: Unpack[Options]
    ) -> Prepared:
        return await self._prepare(Prepared(self._session, False, source, destination, options))

    async def _prepare(self, prepared: Prepared) -> Prepared:
        if call := prepared._send_call():
            try:
                prepared._accept(await self._session.answer(call))
            except BaseException:
                prepared._abandon(call)
                raise
        return prepared

    async def flush(self, timeout: float | None = None) -> None:
        session = self._session
        deadline = session.loop.time() + seconds(timeout, "timeout")
        for transfer in session.connection.run(session.connection.protocol.running):
            if not await session.ended(transfer, max(0, deadline - session.loop.time())):
                raise TimeoutError(f"some transfers have not ended in {timeout:g} s")

    def notifications(self) -> list[bytes]:
        """Take the unread notifications of all regions, oldest first, without waiting."""
        return self._session.notifications()

    async def status(self) -> pb.StatusResponse:
        answer = await self._session.answer(Request(status=pb.StatusRequest()))
        return pb.StatusResponse.FromString(answer)

    async def regions(self) -> pb.RegionsResponse:
        return pb.RegionsResponse.FromString(await self._session.answer(listing(self._session)))

    async def transfers(self, **filters: Any) -> pb.TransfersResponse:
        answer = await self._session.answer(listing_transfers(self._session, filters))
        return pb.TransfersResponse.FromString(answer)

    async def close(self) -> None:
        await self._session.answer(self._session.detach())
        self._session.leave_loop()
        self._session.disconnect()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _sent(transfer: Transfer, options: Options) -> Transfer:
    """Have the loop finish sending a new transfer, and time it out if it stays queued here."""
    session = transfer._session
    session.keep_sending()
    if transfer.number in session.connection.protocol.queued:
        limit = seconds(options.get("timeout", DEFAULT_TIMEOUT), "timeout")
        if limit < math.inf:
            connection = session.connection
            session.loop.call_later(limit, connection.run, connection.protocol.expire, transfer)
    return transfer
