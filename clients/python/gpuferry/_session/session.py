"""What the blocking and the asyncio client share: every operation, apart from how it waits."""

import itertools
import math
import numbers
import os
import secrets
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gpuferry._memory.allocations import ShareableBuffer
from gpuferry._memory.serving import ServingThread
from gpuferry._session.carriers.carrier import Carrier
from gpuferry._session.carriers.local import LocalCarrier
from gpuferry._session.connection import Connection, Reentered
from gpuferry._session.protocol import Inbox, Pending
from gpuferry._shared import serving_area
from gpuferry._shared.target import default_target
from gpuferry._streams import signals
from gpuferry._streams.progress import ProgressThread
from gpuferry.errors import Error, InvalidRequest, Unavailable, Unsupported
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import DepositRequest, Request, ShareSignalsRequest, ShareWindowRequest

if TYPE_CHECKING:
    import grpc

_JOIN_SECONDS = 1
_PROCESS_NONCE = secrets.token_bytes(16)


class Session:
    def __init__(
        self,
        target: str | os.PathLike[str] | None,
        timeout: float,
        credentials: "grpc.ChannelCredentials | None",
    ) -> None:
        """Blocks until attached."""
        if not (timeout := seconds(timeout, "timeout")):
            raise InvalidRequest("timeout: must not be 0")
        target = os.fspath(target or default_target())
        self.timeout = timeout
        self.connection = Connection(_carrier(target, timeout, credentials))
        self.progress = ProgressThread(self.connection)
        self._bundles = itertools.count(1)
        self._serving_lock = threading.RLock()
        self._serving_area: ShareableBuffer | None = None
        try:
            self._attach()
        except BaseException as error:
            self.disconnect()
            if isinstance(error, TimeoutError):
                raise Unavailable(f"no daemon answered at {target} in {timeout:g} s") from None
            raise

    def _attach(self) -> None:
        program = Path(sys.argv[0]).name.encode(errors="replace").decode()[:200] if sys.argv else ""
        process = _PROCESS_NONCE + os.getpid().to_bytes(4)
        attach = pb.AttachRequest(name=f"{program}[{os.getpid()}]", push=True, process=process)
        welcome = pb.AttachResponse.FromString(self.ask(Request(attach=attach))).welcome
        self.connection.protocol.max_in_flight = welcome.max_in_flight
        self.connection.protocol.max_message_bytes = welcome.max_message_bytes
        self._secret = welcome.client
        self.exports_dma_bufs = welcome.gpudirect and self.connection.carrier.passes_descriptors
        if self.connection.carrier.shares_signal_page:
            bundle = self.new_bundle()
            self.deposit(bundle, [signals.page().buffer.descriptor])
            self.ask(Request(share_signals=ShareSignalsRequest(bundle=bundle)))

    def call(self, request: Request, descriptors: Sequence[int] = ()) -> Pending:
        (protocol := self.connection.protocol).check_size(request)
        return self.connection.run(protocol.call, request, descriptors)

    def wait_for_answer(self, pending: Pending, timeout: float | None = None) -> bytes:
        """Block for a call's answer."""
        if not (pending.ended or self.connection.wait_for(pending, timeout or self.timeout)):
            raise self.timeout_error(timeout)
        result: bytes = pending.unwrap()
        return result

    def timeout_error(self, timeout: float | None = None) -> TimeoutError:
        return TimeoutError(f"the daemon has not answered in {timeout or self.timeout:g} s")

    def ask(self, request: Request) -> bytes:
        try:
            return self.wait_for_answer(self.call(request))
        except Reentered:
            pass
        return self._ask_out_of_band(request)

    def _ask_out_of_band(self, request: Request) -> bytes:
        """For a signal handler or a finalizer that has interrupted a step of the connection."""
        protocol = self.connection.protocol
        protocol.check_alive()
        answer = self.connection.carrier.call_out_of_band(request, self._secret, self.timeout)
        if protocol.serving_thread:
            protocol.serving_thread.wait_for_withdrawn_copy()
        return answer

    def _close_out_of_band(self, request: Request) -> None:
        """A client that has ended holds nothing, so its closing has succeeded."""
        protocol = self.connection.protocol
        try:
            self._ask_out_of_band(request)
        except Error as error:
            gone = isinstance(error, Unavailable) and self.connection.carrier.confirm_ended()
            if not (protocol.lost or gone):
                raise
            if protocol.serving_thread:
                protocol.serving_thread.stop()

    def new_bundle(self) -> int:
        return next(self._bundles)

    def deposit(self, bundle: int, descriptors: list[int]) -> None:
        deposit = DepositRequest(bundle=bundle, count=len(descriptors))
        self.wait_for_answer(self.call(Request(deposit=deposit), descriptors))

    def ensure_serving(self, devices: set[int | None]) -> ServingThread:
        carrier = self.connection.carrier
        if not carrier.supports_serving:
            raise Unsupported(
                "memory with no handle cannot be served over gRPC; "
                "connect to the daemon's run directory, or use Client.allocate"
            )
        with self._serving_lock:
            try:
                serving = self.connection.protocol.serving_thread or self._start_serving()
            except Error:
                raise
            except BaseException:
                carrier.abort()  # The daemon may hold a window or a thread that we do not know.
                raise
            for gpu in devices:
                if gpu is not None:
                    serving.prepare(gpu)
        return serving

    def _start_serving(self) -> ServingThread:
        connection = self.connection
        if not (buffer := self._serving_area):
            buffer, bundle = ShareableBuffer(serving_area.SIZE, None), self.new_bundle()
            self.deposit(bundle, [buffer.descriptor])
            self.ask(Request(share_window=ShareWindowRequest(bundle=bundle)))
            self._serving_area = buffer
        sock = connection.carrier.dial(self.timeout)
        serving = ServingThread(sock, self._secret, buffer, connection.held_arrays, self.timeout)
        connection.protocol.serving_thread = serving
        return serving

    def notifications(self) -> list[bytes]:
        return self.connection.run(self._take_notifications)

    def _take_notifications(self) -> list[bytes]:
        self.connection.pump(everything=True)
        return self.connection.protocol.take_all_notifications()

    def close_region(self, inbox: Inbox) -> Pending:
        """Succeeds once the region's memory is quiet."""
        request, closed = Request(close=pb.CloseRequest(region=inbox.region)), Pending()
        release = partial(self._release_region, inbox, closed)
        try:
            self.connection.run(self._close, request, closed, release)
        except Reentered:
            self._close_out_of_band(request)
            self.connection.after_this_step(partial(self.connection.run, release))
            return _succeeded()
        return closed

    def _release_region(self, inbox: Inbox, closed: Pending) -> None:
        self.connection.protocol.close_inbox(inbox)
        held = self.connection.held_arrays.pop(inbox.region, None)
        # Freeing may wait for the GPU, so it is left to whoever has `closed`, outside the step.
        closed.end(held and held.release(), None)

    def detach(self) -> Pending:
        """Succeeds once all of the client's memory is quiet. Follow it with `disconnect`."""
        request, gone = Request(detach=pb.DetachRequest()), Pending()
        try:
            self.connection.run(self._close, request, gone, partial(gone.end, None, None))
        except Reentered:
            self._close_out_of_band(request)
            return _succeeded()
        return gone

    def _close(self, request: Request, closed: Pending, succeed: Callable[[], None]) -> None:
        """A step. The end of the client closes everything, and so counts as success."""
        protocol = self.connection.protocol
        if protocol.lost:
            succeed()
            return

        def answered() -> None:
            if call.error and not protocol.lost:
                closed.end(None, call.error)
            else:
                succeed()

        call = protocol.call(request)
        call.on_end(answered)

    def disconnect(self) -> None:
        serving = self.connection.protocol.serving_thread
        try:
            self.connection.close(Unavailable("the client has been closed"))
        except Reentered:
            if serving:
                serving.stop()
            self.connection.after_this_step(self.disconnect)
            return
        self.progress.stop()
        self._serving_area = None
        if serving:  # It lets go of the window as it ends.
            serving.thread.join(_JOIN_SECONDS)


def _succeeded() -> Pending:
    (pending := Pending()).end(None, None)
    return pending


def _carrier(target: str, timeout: float, credentials: "grpc.ChannelCredentials | None") -> Carrier:
    if target.startswith(("grpc://", "grpc+unix://")):
        from gpuferry._session.carriers.grpc import (
            GrpcCarrier,  # Slow to import, and rarely needed.
        )

        return GrpcCarrier(target, credentials)
    if "://" in target:
        raise InvalidRequest(f"target: {target!r} is no directory, grpc+unix:// or grpc:// address")
    return LocalCarrier(Path(target), timeout)


def seconds(value: float | None, what: str) -> float:
    """None means for ever."""
    if value is None:
        return math.inf
    if not isinstance(value, numbers.Real) or not value >= 0:
        raise InvalidRequest(f"{what}: {value!r} is not a number of seconds")
    return float(value) if value < 1e9 else math.inf
