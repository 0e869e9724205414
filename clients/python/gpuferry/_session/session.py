"""Attach to a daemon, make calls to it, and detach: what the blocking and asyncio clients share."""

import itertools
import math
import numbers
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar
from weakref import WeakValueDictionary

from gpuferry._memory.allocations import ShareableBuffer
from gpuferry._memory.export import Export
from gpuferry._memory.held import HeldArrays
from gpuferry._session.carriers.absent import RESTARTING
from gpuferry._session.carriers.carrier import Carrier
from gpuferry._session.carriers.local import LocalCarrier
from gpuferry._session.carriers.ring import Ring
from gpuferry._session.connection import Connection, Reentered
from gpuferry._session.progress import ProgressThread
from gpuferry._session.protocol import Inbox, Pending, Protocol
from gpuferry._session.reconnect.protocol import ReconnectingProtocol
from gpuferry._session.reconnect.record import RecordedRegion
from gpuferry._shared import ring
from gpuferry._shared.compact import LONGEST_DESCRIPTION
from gpuferry._shared.pages import new_sealed_file
from gpuferry._shared.target import await_default_target
from gpuferry._streams import signals
from gpuferry.errors import Error, InvalidRequest, LimitExceeded, Unavailable, Unsupported
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import (
    DepositRequest,
    Request,
    ShareRingRequest,
    ShareSignalsRequest,
)

if TYPE_CHECKING:
    import grpc

    from gpuferry._repeats import Repeats

T = TypeVar("T")

#: The shortest wait for a new region, whatever the client's timeout. To map memory, the daemon may
#: have to create a GPU context and fault in many gigabytes.
MAPPING_SECONDS = 120
# A dying daemon's sockets do not all close at once, so one may fail this long before another.
_DYING_SECONDS = 0.2
# How long `disconnect` waits for the serving thread to exit. By then it has stopped copying.
_JOIN_SECONDS = 1
# With the pid, this tells the daemon which clients belong to one process, and so may have
# registered the same memory. A pid alone can repeat between containers, and a nonce alone after a
# fork.
_PROCESS_NONCE = secrets.token_bytes(16)


class Session:
    """One client's attachment to a daemon.

    It owns the connection, the progress thread and, once memory with no handle has been registered,
    the serving thread and the serving area. To end it, wait for `detach` and then call
    `disconnect`.
    """

    #: Its threads look for answers in the ring. Otherwise all answers must come on the socket.
    polls_ring = True
    #: Its client sets this.
    repeats: "Repeats"

    def __init__(
        self,
        target: str | os.PathLike[str] | None,
        timeout: float,
        credentials: "grpc.ChannelCredentials | None",
        identity: pb.Identity | None = None,
        appears_within: float = math.inf,
        name: str | None = None,
    ) -> None:
        """Block until attached. `timeout` bounds that wait, and later the wait for each answer.

        With an `identity`, a `Watcher` can carry it over to the daemon's successor.
        """
        if not (timeout := seconds(timeout, "timeout")):
            raise InvalidRequest("timeout: must not be 0")
        target = os.fspath(target or await_default_target(timeout))
        if "://" not in target:  # The working directory may have changed by the next restart.
            target = os.fspath(Path(target).absolute())
        self._name = _program() if name is None else checked_text(name, "name")
        self.timeout, self._identity, self._credentials = timeout, identity, credentials
        self.target = target
        carrier = _carrier(target, patience := min(timeout, appears_within), credentials)
        self.connection = Connection(carrier, ReconnectingProtocol if identity else Protocol)
        protocol = self.connection.protocol
        #: The protocol again, if it is one that can go on with another daemon.
        self.reconnecting = protocol if isinstance(protocol, ReconnectingProtocol) else None
        self.progress = ProgressThread(self.connection)
        self._bundles = itertools.count(1)
        #: Held while `serving` sets either up. The area is set once the daemon has mapped it.
        self.serving_lock = threading.RLock()
        self.serving_area: ShareableBuffer | None = None
        try:
            self._attach(patience)
        except BaseException as error:
            self.disconnect()
            if isinstance(error, TimeoutError):
                raise Unavailable(f"no daemon answered at {target} in {timeout:g} s") from None
            raise

    def _attach(self, patience: float) -> None:
        process = _PROCESS_NONCE + os.getpid().to_bytes(4)
        attach = pb.AttachRequest(name=self._name, push=True, process=process)
        attach.call_timeout = self.timeout
        if self._identity:
            attach.identity.CopyFrom(self._identity)
        answer = self.wait_for_answer(self.call(Request(attach=attach)), patience)
        welcome = pb.AttachResponse.FromString(answer).welcome
        if self._identity and not welcome.restores:
            raise Unsupported(f"reconnect: the daemon's release, {welcome.version}, lacks it")
        self.connection.protocol.max_in_flight = welcome.max_in_flight
        self.connection.protocol.max_message_bytes = welcome.max_message_bytes
        #: Names this client on its other connections.
        self.secret = welcome.client
        #: Says what this daemon can do that an older one cannot.
        self.welcome = welcome
        #: Whether to send a dma-buf with each GPU allocation, for the daemon's NICs to use.
        self.exports_dma_bufs = welcome.gpudirect and self.connection.carrier.passes_descriptors
        if self.connection.carrier.shares_signal_page:
            bundle = self.new_bundle()
            self.deposit(bundle, [signals.page().buffer.descriptor])
            self.ask(Request(share_signals=ShareSignalsRequest(bundle=bundle)))
        #: A daemon of release 0.1 takes only an older kind of compact frame, and so gets protobuf.
        self.sends_compact_frames = (
            welcome.takes_ring and self.connection.carrier.takes_compact_frames
        )
        #: A client that may reconnect learns which leases it holds from its protobuf requests.
        self.sends_lease_frames = (
            self.sends_compact_frames and welcome.leases and not self._identity
        )
        #: The most bytes of indices in one such frame.
        longest = min(ring.LONGEST_FRAME, welcome.max_message_bytes)
        self.most_compact_bytes = longest - 2 * LONGEST_DESCRIPTION
        #: The latest `Template` objects, by what their two sides have in common with others.
        self.templates: dict[object, Any] = {}
        #: Those that open prepared transfers share, by what they check.
        self.prepared_templates: WeakValueDictionary[object, Any] = WeakValueDictionary()
        if self.sends_compact_frames and ring.SUPPORTED:
            try:
                self._share_ring()
            except (OSError, LimitExceeded) as error:
                # Otherwise we go on without, since the socket does all that a ring does.
                if isinstance(error, TimeoutError):
                    raise

    def _share_ring(self) -> None:
        descriptor, bundle = new_sealed_file("gpuferry-ring", ring.SIZE), self.new_bundle()
        try:
            made = Ring(descriptor, self.connection.protocol.routes)
            self.deposit(bundle, [descriptor])
        finally:
            os.close(descriptor)
        if not self.polls_ring:
            made.never_poll()
        self.ask(Request(share_ring=ShareRingRequest(bundle=bundle)))
        self.connection.use_ring(made)

    def call(self, request: Request, descriptors: Sequence[int] = ()) -> Pending:
        """Send a request, and return without waiting for its answer."""
        (protocol := self.connection.protocol).check_size(request)
        return self.connection.run(protocol.call, request, descriptors)

    def wait_for_answer(self, pending: Pending, timeout: float | None = None) -> bytes:
        """Block for a call's serialized answer, or raise its error. A timeout stops nothing."""
        self.wait_for_end(pending, timeout)
        result: bytes = pending.unwrap()
        return result

    def wait_for_end(self, pending: Pending, timeout: float | None = None) -> None:
        left = timeout or self.timeout
        while not (pending.ended or self.connection.wait_for(pending, left)):
            left = self.extra_time(timeout)

    def extra_time(self, timeout: float | None = None) -> float:
        """For an answer that is overdue: how much longer to wait for it. Raises `TimeoutError`."""
        if (left := self.connection.protocol.patient_until - time.monotonic()) <= 0:
            raise TimeoutError(f"the daemon has not answered in {timeout or self.timeout:g} s")
        return min(left, self.timeout)

    def ask_to_map(self, request: Request) -> bytes:
        return self.wait_for_answer(self.call(request), max(self.timeout, MAPPING_SECONDS))

    def ask(self, request: Request) -> bytes:
        """Send a request and block for its answer. Safe in a signal handler or a finalizer."""
        try:
            return self.wait_for_answer(self.call(request))
        except Reentered:
            pass
        if self.reconnecting and request.HasField("revoke"):
            self.close_out_of_band(request)  # It will not be brought back, so a loss is no failure.
            return b""
        return self._ask_out_of_band(request)

    def _ask_out_of_band(self, request: Request) -> bytes:
        """Make a call on a separate connection, for a caller that has got `Reentered`.

        That caller has interrupted a step, or runs on the serving thread, so it can neither use the
        usual connection nor wait for it to become free.
        """
        protocol = self.connection.protocol
        protocol.check_alive()
        if self.reconnecting:
            self.reconnecting.record.sending(request)
        answer = self.connection.carrier.call_out_of_band(request, self.secret, self.timeout)
        if self.reconnecting:
            self.reconnecting.record.answered(request, answer)
        # This answer bypasses `Protocol.feed`, which would otherwise do this wait.
        if protocol.serving_thread:
            protocol.serving_thread.wait_for_withdrawn_copy()
        return answer

    def close_out_of_band(self, request: Request) -> None:
        """End a token, a region or the client, for a caller that has got `Reentered`.

        If the call fails because the client has already ended, that counts as success: the daemon
        has then let go of all its memory.
        """
        protocol = self.connection.protocol
        try:
            self._ask_out_of_band(request)
        except Error as error:
            gone = isinstance(error, Unavailable) and self.connection.carrier.confirm_ended()
            if not (protocol.lost or gone):
                raise
            if serving := protocol.serving_thread:
                (serving.hang_up if self.reconnecting else serving.stop)()

    def check_keeps(self) -> None:
        if not self.welcome.keeps:
            raise Unsupported(f"the daemon's release, {self.welcome.version}, has no kept regions")

    def check_takes_files(self, what: str) -> None:
        if not self.welcome.files:
            raise Unsupported(f"{what}: the daemon's release, {self.welcome.version}, lacks it")

    def new_bundle(self) -> int:
        """A new number under which the daemon collects descriptors until a request uses them."""
        return next(self._bundles)

    def deposit(self, bundle: int, descriptors: list[int]) -> None:
        """Add descriptors to a bundle in the daemon. The caller still owns its copies."""
        deposit = DepositRequest(bundle=bundle, count=len(descriptors))
        self.wait_for_answer(self.call(Request(deposit=deposit), descriptors))

    def open_region(
        self,
        number: int,
        generation: int,
        held: HeldArrays | None = None,
        export: Export | None = None,
    ) -> Inbox:
        """Take note of a region that the daemon has made, within `across_restarts`."""
        protocol = self.connection.protocol

        def note() -> Inbox | None:
            if protocol.generation != generation:
                return None
            if held:
                self.connection.held_arrays[number] = held
            if self.reconnecting and not protocol.lost:
                self.reconnecting.record.regions[number] = RecordedRegion(export)
            return protocol.open_inbox(number)

        if not (inbox := self.connection.run(note)):
            raise Unavailable(RESTARTING)
        return inbox

    # Restarts. `Watcher` uses all but the first of these.

    def across_restarts(self, work: Callable[[int], T]) -> T:
        """Do work of several calls, and do it all again if the daemon goes meanwhile.

        It is given the protocol's generation.
        """
        if not (protocol := self.reconnecting):
            return work(0)
        while True:
            if protocol.paused:
                self.wait_for_answer(protocol.resumed)
            generation = protocol.generation

            def disturbed(generation: int = generation) -> bool:
                return protocol.paused or protocol.generation != generation

            try:
                return work(generation)
            except Error as error:
                seconds = _DYING_SECONDS if isinstance(error, Unavailable) else 0
                if protocol.lost or not self.connection.wait_until(disturbed, seconds):
                    raise

    def successor(self, seconds: float) -> Self:
        """A new session with our identity, at a daemon that appears within so many seconds."""
        target, credentials, identity = self.target, self._credentials, self._identity
        assert identity is not None
        identity.returning, former = True, identity.former_addresses
        if self.welcome.address and self.welcome.address not in former:
            former[:] = [*former[-15:], self.welcome.address]
        return type(self)(target, self.timeout, credentials, identity, seconds, self._name)

    def retire(self, carrier: Carrier) -> None:
        """Close the carrier of a daemon that has gone. Runs inside a step."""
        carrier.close()

    def continue_as(self, successor: "Session") -> None:
        """That session's carrier has become ours. Runs inside a step."""
        self.welcome, self.secret = successor.welcome, successor.secret
        self.exports_dma_bufs = successor.exports_dma_bufs
        self.most_compact_bytes = successor.most_compact_bytes

    # Notifications, closing and the end.

    def notifications(self) -> list[bytes]:
        """Take the unread notifications of all regions, oldest first, without waiting."""
        return self.connection.run(self._take_notifications)

    def _take_notifications(self) -> list[bytes]:
        self.connection.pump(everything=True)
        return self.connection.protocol.take_all_notifications()

    def close_region(self, inbox: Inbox) -> Pending:
        """Start closing a region. What this returns succeeds once the region's memory is quiet."""
        request, closed = Request(close=pb.CloseRequest(region=inbox.region)), Pending()
        release = partial(self._release_region, inbox, closed)
        try:
            self.connection.run(self._close, request, closed, release)
        except Reentered:
            self.close_out_of_band(request)
            self.connection.after_this_step(partial(self.connection.run, release))
            return _succeeded()
        return closed

    def _release_region(self, inbox: Inbox, closed: Pending) -> None:
        """Let go of a region that the daemon has closed. Runs inside a step."""
        self.connection.protocol.close_inbox(inbox)
        held = self.connection.held_arrays.pop(inbox.region, None)
        # Dropping the last reference to an array frees it, which may wait for the GPU, and a step
        # must not wait that long. So the arrays become the result of `closed`, and are freed when
        # the caller drops that.
        closed.end(held and held.release(), None)

    def detach(self) -> Pending:
        """Ask the daemon to end this client. Call `disconnect` afterwards.

        What this returns succeeds once all of the client's memory is quiet.
        """
        request, gone = Request(detach=pb.DetachRequest()), Pending()
        try:
            self.connection.run(self._close, request, gone, partial(gone.end, None, None))
        except Reentered:
            self.close_out_of_band(request)
            return _succeeded()
        return gone

    def _close(self, request: Request, closed: Pending, succeed: Callable[[], None]) -> None:
        """Send a Close or Detach request, and call `succeed` once it is done. Runs inside a step.

        Losing the daemon closes everything, and so counts as success too. Any other error ends
        `closed` with that error.
        """
        protocol = self.connection.protocol
        if protocol.lost:
            succeed()
            return

        def answered() -> None:
            if protocol.lost or not call.error:
                succeed()
            elif isinstance(call.error, Unavailable):
                # The daemon is ending this client, and its farewell will say that all is quiet.
                protocol.farewell.on_end(succeed)
            else:
                closed.end(None, call.error)

        call = protocol.call(request)
        call.on_end(answered)

    def disconnect(self) -> None:
        """Close the connection, fail whatever is still pending, and stop the client's threads.

        This does not wait for the daemon to stop touching the client's memory; `detach` does.
        """
        serving = self.connection.protocol.serving_thread
        try:
            self.connection.close(Unavailable("the client has been closed"))
        except Reentered:
            # The rest must wait for the step to end, but memory must be quiet on return.
            if serving:
                serving.stop()
            self.connection.after_this_step(self.disconnect)
            return
        self.progress.stop()
        self.serving_area = None
        # The thread unpins and releases the serving area as it exits.
        if serving:
            serving.thread.join(_JOIN_SECONDS)


def _program() -> str:
    program = Path(sys.argv[0]).name.encode(errors="replace").decode()[:200] if sys.argv else ""
    return f"{program}[{os.getpid()}]"


def checked_text(text: str, what: str) -> str:
    """For a name or a label. Whoever shows it spells out its control characters."""
    if not isinstance(text, str) or len(text) > 256:
        raise InvalidRequest(f"{what}: must be a str of at most 256 characters")
    return text.encode(errors="replace").decode()


def _succeeded() -> Pending:
    (pending := Pending()).end(None, None)
    return pending


def _carrier(target: str, timeout: float, credentials: "grpc.ChannelCredentials | None") -> Carrier:
    if target.startswith(("grpc://", "grpc+unix://")):
        # gRPC is slow to import, and most clients never need it.
        from gpuferry._session.carriers.grpc import GrpcCarrier

        return GrpcCarrier(target, credentials)
    if "://" in target:
        raise InvalidRequest(f"target: {target!r} is no directory, grpc+unix:// or grpc:// address")
    return LocalCarrier(Path(target), timeout)


def seconds(value: float | None, what: str) -> float:
    """Check the duration in the argument named `what`. None or a huge value becomes infinity."""
    if value is None:
        return math.inf
    if not isinstance(value, numbers.Real) or not value >= 0:
        raise InvalidRequest(f"{what}: {value!r} is not a number of seconds")
    return float(value) if value < 1e9 else math.inf
