"""The client whose calls block."""

import os
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self, Unpack

from gpuferry._checkpoints.opening import open_checkpoint
from gpuferry._checkpoints.saving import SaveBase
from gpuferry._repeats import Repeats
from gpuferry._session import allocation, kept, registration
from gpuferry._session.connecting import new_session
from gpuferry._session.session import Session, seconds
from gpuferry._shared.defaults import DEFAULT_TIMEOUT
from gpuferry._streams import ordering
from gpuferry.leases import LeaseBase
from gpuferry.prepared import PreparedBase
from gpuferry.regions import OtherRegion, OwnRegion, dropping, listing, listing_transfers, opening
from gpuferry.selection import Selection
from gpuferry.transfers import Options, Receipt, Side, TransferBase
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Request

if TYPE_CHECKING:
    import grpc


def connect(
    target: str | os.PathLike[str] | None = None,
    timeout: float = 10,
    *,
    credentials: "grpc.ChannelCredentials | None" = None,
    reconnect: float = 0,
    name: str | None = None,
) -> "Client":
    """Attach to a daemon.

    `target` is its run directory (by default `$GPUFERRY_RUN_DIR`, `/run/gpuferry`, or the user's
    own), or `grpc+unix:///path` or `grpc://host:port`, for which `credentials` sets up TLS.
    `timeout` bounds the wait for the daemon to appear, and later for its answers to calls.

    If the daemon goes, the client waits `reconnect` seconds (60 if it is True) for its successor,
    and then carries on with the same regions, tokens and prepared transfers.

    `name` is what status, logs and listings call this client.
    """
    return Client(new_session(Session, target, timeout, credentials, reconnect, name))


class Transfer(TransferBase):
    """A put or get that has been started. It runs to its end whether or not it is waited for."""

    def wait(self, timeout: float | None = None) -> Receipt:
        """Return the receipt, or raise the transfer's error.

        `TimeoutError` means that the transfer has not ended yet, and does not stop it.
        """
        if not self.ended:
            limit = None if timeout is None else seconds(timeout, "timeout")
            if not self._session.connection.wait_for(self, limit):
                raise TimeoutError(f"the transfer has not ended in {timeout:g} s")
        return self._receipt()


class _Save(SaveBase, Transfer):
    """What `save_checkpoint` returns."""

    def wait(self, timeout: float | None = None) -> Receipt:
        self._thread.join(min(seconds(timeout, "timeout"), threading.TIMEOUT_MAX))
        if not self.ended:
            raise TimeoutError(f"the transfer has not ended in {timeout:g} s")
        return self._receipt()


class Prepared(PreparedBase):
    """A put or a get that has been checked and planned once, and can be started many times.

    Revoking, expiry and closing a region stop it as they do any transfer.
    """

    def start(self, notify: bytes | None = None, stream: Any = None) -> Transfer:
        """Start it once more. Each argument, if given, replaces the keyword it was made with."""
        return _sent(self._start(Transfer, notify, stream), self._options)

    def close(self) -> None:
        """Free the plan. This does not wait, and transfers that have been started go on."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Lease(LeaseBase):
    """A token for one selection, and the wait for its transfers. Make one with `lease`.

    However it ends, its memory is then quiet and its token is dead. Leaving a `with` block ends it.
    """

    def wait(self, timeout: float | None = None) -> None:
        """Return once all its transfers have succeeded, or raise why it has ended without that.

        `TimeoutError` means that the lease has not ended yet, and does not stop it.
        """
        limit = None if timeout is None else seconds(timeout, "timeout")
        if not (self.ended or self._session.connection.wait_for(self, limit)):
            raise TimeoutError(f"the lease has not ended in {timeout:g} s")
        self.unwrap()

    def cancel(self) -> None:
        """End it now, unless it has ended. On return, its memory is quiet."""
        if not self.ended and self._ask_to_cancel():
            self._session.wait_for_end(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class Region(OwnRegion):
    """Memory of the caller's own that the daemon can reach.

    It keeps that memory alive, and its tokens valid, until it or its client is closed. Dropping the
    last reference to it does not close it.
    """

    def share(self, read: bool = True, write: bool = False, ttl: float | None = None) -> str:
        """A new token, which lets any holder get from the region, put to it, or both."""
        return self._token_in(self.session.ask(self._share(read, write, ttl)))

    def _lease(
        self, selection: Selection, write: bool, transfers: int, timeout: float | None
    ) -> Lease:
        call = (lease := Lease(self))._send_call(selection, write, transfers, timeout)
        try:
            lease._accept(self.session.wait_for_answer(call))
        except BaseException:
            lease._ask_to_cancel()
            raise
        return lease

    def revoke(self, token: str) -> None:
        """End a token. On return, nobody reaches the region through it."""
        self.session.ask(self._revoke(token))

    def receive(self, timeout: float | None = None) -> bytes:
        """Wait for the region's next notification, and return its bytes."""
        connection, payload = self.session.connection, None

        def take() -> bool:
            nonlocal payload
            payload = connection.protocol.take_notification(self._inbox)
            return payload is not None or self._inbox.closed is not None

        connection.wait_until(take, seconds(timeout, "timeout"))
        if payload is None:
            self._inbox.check_open()
            raise TimeoutError(f"no notification in {timeout:g} s")
        return payload

    def read(self, part: str | int = 0, offset: int = 0, length: int | None = None) -> bytes:
        """Bytes of a contiguous part, through the daemon. Does not wait for any stream."""
        answers = map(self.session.ask, self._reads(part, offset, length))
        return b"".join(pb.ReadResponse.FromString(answer).data for answer in answers)

    def write(self, data: Any, part: str | int = 0, offset: int = 0) -> None:
        """Write bytes into a contiguous part, through the daemon. Does not wait for any stream."""
        for request in self._writes(data, part, offset):
            self.session.ask(request)

    def keep(self, name: str, ttl: float | None = None) -> None:
        """Give this memory a name in the client's tenant, under which it outlives the client.

        Fill it first. It replaces an earlier region of that name, whose holders keep theirs. `ttl`
        counts from when the last holder leaves.
        """
        self._keep(name, ttl, ordering.current_streams(self.origins))

    def close(self) -> None:
        """End the region, its tokens and their transfers. On return, its memory is quiet."""
        self.session.wait_for_answer(self.session.close_region(self._inbox))
        self._views = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class RemoteRegion(OtherRegion):
    """Somebody's region, reached through a token. It holds nothing, so it needs no closing."""

    def notify(self, payload: bytes) -> None:
        """Send the owner a notification on its own, with no transfer."""
        self.session.ask(self._notify(payload))


class Client:
    """A connection to a daemon, safe to use from many threads. Make one with `connect`.

    It owns its regions and transfers, and `close` ends them all. Dropping the last reference to it
    does not close it.
    """

    def __init__(self, session: Session) -> None:
        self._session, session.repeats = session, Repeats(session)

    @property
    def target(self) -> str:
        """What `connect` takes to reach the same daemon."""
        return self._session.target

    def register(self, arrays: Any) -> Region:
        """A region over an array, a list of arrays or a dict of them, with no copy."""
        return Region(self._session, registration.register(self._session, arrays))

    def allocate(self, shape: Any, dtype: Any = "uint8", device: Any = "cpu") -> Region:
        """A region of new, zeroed memory. View it with `numpy.asarray` or `torch.from_dlpack`."""
        return Region(self._session, allocation.allocate(self._session, shape, dtype, device))

    def allocate_like(self, source: Any, device: Any = None) -> Region:
        """A region of new, zeroed memory with the names, shapes and dtypes of arrays or a region.

        Each part goes on `device`, or else where it is in `source`. Tied parts stay tied.
        """
        return Region(self._session, allocation.allocate_like(self._session, source, device))

    def kept(self, name: str) -> Region:
        """The memory that is kept under a name, as the caller's own region, with no copy."""
        return Region(self._session, kept.take(self._session, name))

    def drop(self, name: str) -> None:
        """End a name. Its memory goes with its last holder."""
        self._session.ask(dropping(self._session, name))

    def open_checkpoint(self, path: str | os.PathLike[str]) -> Region:
        """A read-only region over a safetensors file, or a folder of them."""
        return Region(self._session, open_checkpoint(self._session, path))

    def save_checkpoint(
        self,
        source: Region,
        path: str | os.PathLike[str],
        metadata: Mapping[str, str] | None = None,
    ) -> Transfer:
        """Start writing a region as a safetensors file, which appears whole or not at all."""
        return _Save(self._session, source, path, metadata)

    def open(self, token: str) -> RemoteRegion:
        """The region behind a token."""
        return RemoteRegion(self._session, token, self._session.ask(opening(token)))

    def put(self, source: Side, destination: Side, **options: Unpack[Options]) -> Transfer:
        """Start copying from the caller's own memory."""
        return _sent(Transfer(self._session, True, source, destination, options), options)

    def get(self, source: Side, destination: Side, **options: Unpack[Options]) -> Transfer:
        """Start copying into the caller's own memory."""
        return _sent(Transfer(self._session, False, source, destination, options), options)

    def prepare_put(self, source: Side, destination: Side, **options: Unpack[Options]) -> Prepared:
        """Check and plan a put, or raise its refusal. Nothing moves until `start`."""
        return self._prepare(Prepared(self._session, True, source, destination, options))

    def prepare_get(self, source: Side, destination: Side, **options: Unpack[Options]) -> Prepared:
        """The same for a get."""
        return self._prepare(Prepared(self._session, False, source, destination, options))

    def _prepare(self, prepared: Prepared) -> Prepared:
        if call := prepared._send_call():
            try:
                prepared._accept(self._session.wait_for_answer(call))
            except BaseException:
                prepared._abandon(call)
                raise
        return prepared

    def flush(self, timeout: float | None = None) -> None:
        """Wait until every transfer started so far has ended. Each one's `wait` says how."""
        connection = self._session.connection
        running = connection.run(connection.protocol.running)[::-1]

        def ended() -> bool:
            while running and running[-1].ended:
                running.pop()
            return not running

        # A save outlasts its client for a moment, while its thread removes or names the file.
        if not (
            connection.wait_until(ended, seconds(timeout, "timeout")) or connection.protocol.lost
        ):
            raise TimeoutError(f"some transfers have not ended in {timeout:g} s")

    def notifications(self) -> list[bytes]:
        """Take the unread notifications of all regions, oldest first, without waiting."""
        return self._session.notifications()

    def status(self) -> pb.StatusResponse:
        """The daemon's GPUs, clients and addresses."""
        return pb.StatusResponse.FromString(self._session.ask(Request(status=pb.StatusRequest())))

    def regions(self) -> pb.RegionsResponse:
        """The kept and the open regions of this client's tenant."""
        return pb.RegionsResponse.FromString(self._session.ask(listing(self._session)))

    def transfers(self, **filters: Any) -> pb.TransfersResponse:
        """The running and recent transfers of this client's tenant. See `TransfersRequest`."""
        answer = self._session.ask(listing_transfers(self._session, filters))
        return pb.TransfersResponse.FromString(answer)

    def diagnose(self, peer: str = "") -> list[pb.Finding]:
        """The daemon's checks of its machine, and of its link to the daemon at HOST:PORT."""
        call = self._session.call(Request(diagnose=pb.DiagnoseRequest(peer=peer)))
        answer = self._session.wait_for_answer(call, max(self._session.timeout, 60))
        return list(pb.DiagnoseResponse.FromString(answer).findings)

    def close(self) -> None:
        """Cancel this client's transfers and close its regions. On return, its memory is quiet."""
        self._session.wait_for_answer(self._session.detach())
        self._session.disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _sent(transfer: Transfer, options: Options) -> Transfer:
    """Wait until a new transfer's request has been sent whole, and return the transfer.

    The request may be queued behind the limit on transfers in flight, or may not have fitted in
    the socket. No background thread would send it, and the caller may not call the client again
    for a long time. A transfer whose timeout passes while it is queued fails.
    """
    connection = transfer._session.connection
    if transfer.sent and connection.carrier.ring:  # A ring takes a frame whole or not at all.
        return transfer
    queued, has_unsent = connection.protocol.queued, connection.carrier.has_unsent
    if queued or has_unsent():
        limit = options.get("timeout", DEFAULT_TIMEOUT)
        if not connection.wait_until(lambda: transfer.number not in queued, limit):
            connection.run(connection.protocol.expire, transfer)
        connection.wait_until(lambda: not has_unsent(), transfer._session.timeout)
    return transfer
