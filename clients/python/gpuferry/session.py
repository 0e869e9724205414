"""What the blocking and the asyncio client share: every operation, apart from how it waits."""

import itertools
import math
import numbers
import operator
import os
import secrets
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gpuferry import dtypes, signals, streams, window
from gpuferry.arrays import Array, describe_all
from gpuferry.blocks import Block, gpu_named
from gpuferry.carriers.carrier import Carrier
from gpuferry.carriers.local import LocalCarrier
from gpuferry.connection import Connection
from gpuferry.errors import Error, InvalidRequest, Unavailable, Unsupported
from gpuferry.export import Export
from gpuferry.forms import checked_form
from gpuferry.framing import MAX_DESCRIPTORS, close_all
from gpuferry.protocol import Inbox, Pending
from gpuferry.selection import Part
from gpuferry.serving import Server
from gpuferry.steward import Steward
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import DepositRequest, Request, ShareSignalsRequest, ShareWindowRequest

if TYPE_CHECKING:
    import grpc

# Mapping may have to make a GPU context and fault in many gigabytes.
_MAPPING_SECONDS = 120
_SECRET = secrets.token_bytes(16)


class Registered(NamedTuple):
    inbox: Inbox
    parts: tuple[Part, ...]
    origins: tuple[streams.Origin, ...] = ()
    block: Block | None = None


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
        self.steward = Steward(self.connection)
        self._bundles = itertools.count(1)
        self._serving = threading.Lock()
        try:
            self._attach()
        except BaseException as error:
            self.hang_up()
            if isinstance(error, TimeoutError):
                raise Unavailable(f"no daemon answered at {target} in {timeout:g} s") from None
            raise

    def _attach(self) -> None:
        program = Path(sys.argv[0]).name.encode(errors="replace").decode()[:200] if sys.argv else ""
        process = _SECRET + os.getpid().to_bytes(4)
        attach = pb.AttachRequest(name=f"{program}[{os.getpid()}]", push=True, process=process)
        welcome = pb.AttachResponse.FromString(self.ask(Request(attach=attach))).welcome
        with self.connection as protocol:
            protocol.max_in_flight = welcome.max_in_flight
            protocol.max_message_bytes = welcome.max_message_bytes
        self._secret = welcome.client
        self._for_nics = welcome.gpudirect and self.connection.carrier.passes_descriptors
        if self.connection.carrier.passes_descriptors:
            bundle = next(self._bundles)
            self._deposit(bundle, [signals.page().block.descriptor])
            self.ask(Request(share_signals=ShareSignalsRequest(bundle=bundle)))

    def call(self, request: Request, descriptors: Sequence[int] = ()) -> Pending:
        with self.connection as protocol:
            return protocol.call(request, descriptors)

    def finish(self, pending: Pending, timeout: float | None = None) -> bytes:
        """Block for a call's answer."""
        if not self.connection.wait_for(pending, timeout or self.timeout):
            raise self.late(timeout)
        result: bytes = pending.unwrap()
        return result

    def late(self, timeout: float | None = None) -> TimeoutError:
        return TimeoutError(f"the daemon has not answered in {timeout or self.timeout:g} s")

    def ask(self, request: Request) -> bytes:
        return self.finish(self.call(request))

    def _deposit(self, bundle: int, descriptors: list[int]) -> None:
        deposit = DepositRequest(bundle=bundle, count=len(descriptors))
        self.finish(self.call(Request(deposit=deposit), descriptors))

    def register(self, arrays: Any) -> Registered:
        """Blocks."""
        return self._register(*describe_all(arrays))

    def _register(self, names: list[str], arrays: list[Array]) -> Registered:
        origins = tuple({origin for array in arrays if (origin := array.origin)})
        if origins:
            streams.after(streams.current(origins), wait=False)
        export = Export(names, arrays)
        if export.served:
            self._serve(export.served)
        if export.descriptors or self._for_nics:
            export.request.bundle = self._send_bundle(export)
        request = Request(register=export.request)
        for gpu, _ in origins:
            signals.page().address_on(gpu)  # Pinning is slow, so not during the first transfer.
        answer = self.finish(self.call(request), max(self.timeout, _MAPPING_SECONDS))
        number = pb.RegisterResponse.FromString(answer).region
        self.connection.kept[number] = arrays
        parts = tuple(Part.decode(placement.part) for placement in export.request.placements)
        return Registered(self._inbox(number), parts, origins)

    def _serve(self, places: set[int | None]) -> None:
        carrier = self.connection.carrier
        if not isinstance(carrier, LocalCarrier):
            raise Unsupported(
                "memory with no handle cannot be served over gRPC; "
                "connect to the daemon's run directory, or use Client.allocate"
            )
        with self._serving:
            if not (server := self.connection.protocol.server):
                block = self._window
                server = Server(carrier.dial(self.timeout), self._secret, block, self.timeout)
                with self.connection as protocol:
                    protocol.server = server
            for gpu in places:
                if gpu is not None:
                    server.prepare(gpu)

    @cached_property
    def _window(self) -> Block:
        block, bundle = Block(window.SIZE, None), next(self._bundles)
        self._deposit(bundle, [block.descriptor])
        self.ask(Request(share_window=ShareWindowRequest(bundle=bundle)))
        return block

    def _send_bundle(self, export: Export) -> int:
        if not self.connection.carrier.passes_descriptors:
            raise Unsupported(
                "this memory crosses as file descriptors, which gRPC cannot carry; "
                "connect to the daemon's run directory instead"
            )
        bundle = next(self._bundles)
        opened: list[int] = []
        try:
            for descriptor in export.open_descriptors(self._for_nics):
                opened.append(descriptor)
                if len(opened) == MAX_DESCRIPTORS // 2:
                    self._deposit(bundle, opened)
                    close_all(opened)
            if opened:
                self._deposit(bundle, opened)
                close_all(opened)
        except BaseException:
            close_all(opened)
            with suppress(Error):
                self.call(Request(deposit=DepositRequest(bundle=bundle, discard=True)))
            raise
        return bundle

    def allocate(self, shape: Any, dtype: Any, device: Any) -> Registered:
        """Blocks."""
        try:
            sizes = [operator.index(n) for n in (shape if hasattr(shape, "__len__") else [shape])]
        except TypeError:
            raise InvalidRequest(f"shape: {shape!r} is not made of integers") from None
        form, carrier = checked_form(dtypes.name_of(dtype), sizes), self.connection.carrier
        if carrier.passes_descriptors or (carrier.nearby and str(device) != "cpu"):
            gpu = gpu_named(device)
            if gpu is not None:
                streams.after(streams.current([(gpu, "")]), wait=False)
            block = Block(form.nbytes, gpu)
            registered = self._register([""], [Array(block.address, form, gpu, "", block)])
            return registered._replace(block=block)
        allocate = pb.AllocateRequest(shape=sizes, dtype=form.dtype, device=str(device))
        pending = self.call(Request(allocate=allocate))
        answer = pb.AllocateResponse.FromString(
            self.finish(pending, max(self.timeout, _MAPPING_SECONDS))
        )
        return Registered(self._inbox(answer.region), (Part.decode(answer.part),))

    def _inbox(self, region: int) -> Inbox:
        with self.connection as protocol:
            inbox = protocol.inboxes[region] = Inbox(region)
            inbox.closed = protocol.lost
        return inbox

    def notifications(self) -> list[bytes]:
        with self.connection as protocol:
            self.connection.pump(everything=True)
            return protocol.take_all()

    def close_region(self, inbox: Inbox) -> Pending:
        """Succeeds once the region's memory is quiet."""
        closed = Pending()

        def let_go(call: Pending) -> None:
            if call.error and not protocol.lost:
                closed.end(None, call.error)
                return
            protocol.close_inbox(inbox)
            # Freeing may wait for the GPU, so the caller does it, outside the lock.
            closed.end(self.connection.kept.pop(inbox.region, None), None)

        with self.connection as protocol:
            if protocol.lost:
                let_go(closed)
            else:
                call = protocol.call(Request(close=pb.CloseRequest(region=inbox.region)))
                call.on_end(lambda: let_go(call))
        return closed

    def detach(self) -> Pending:
        """Succeeds once all of the client's memory is quiet."""
        gone = Pending()
        with self.connection as protocol:
            if protocol.lost:
                gone.end(None, None)
            else:
                call = protocol.call(Request(detach=pb.DetachRequest()))
                call.on_end(lambda: gone.end(None, None if protocol.lost else call.error))
        return gone

    def hang_up(self) -> None:
        self.connection.close(Unavailable("the client has been closed"))
        self.steward.stop()


def default_target() -> str:
    return os.environ.get("GPUFERRY_RUN_DIR") or "/run/gpuferry"


def _carrier(target: str, timeout: float, credentials: "grpc.ChannelCredentials | None") -> Carrier:
    if target.startswith(("grpc://", "grpc+unix://")):
        from gpuferry.carriers.grpc import GrpcCarrier  # Slow to import, and rarely needed.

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
