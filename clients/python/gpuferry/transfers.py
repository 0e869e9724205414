"""Start a transfer, cancel it and order streams after it: all but the waiting for its end."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict

from gpuferry._memory.serving import ServingThread
from gpuferry._session.connection import Reentered
from gpuferry._session.protocol import Pending, Piece
from gpuferry._session.session import Session, seconds
from gpuferry._shared import compact
from gpuferry._streams import ordering, signals
from gpuferry.errors import InvalidRequest
from gpuferry.regions import RegionBase, as_bytes
from gpuferry.selection import Selection
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Request

Side: TypeAlias = Selection | Sequence[Selection]

_PRIORITIES = {"high": pb.PRIORITY_HIGH, "normal": pb.PRIORITY_UNSPECIFIED, "low": pb.PRIORITY_LOW}


class Receipt(NamedTuple):
    """How a successful transfer went."""

    nbytes: int
    #: The time in the daemon, from the request's arrival to the transfer's end.
    seconds: float
    transport: str
    #: Whether bytes bounced through the daemon's host memory.
    staged: bool
    #: Why each faster path was not used; empty on the fastest.
    reason: str
    #: What moved the bytes: such as "copy", "kernel" or "staging", joined by "+".
    path: str


class Options(TypedDict, total=False):
    """The keywords of `put` and `get`."""

    notify: bytes | None
    timeout: float | None
    after: "Iterable[TransferBase] | None"
    stream: Any
    priority: Literal["high", "normal", "low"]
    transport: Literal["local", "rdma", "tcp"] | None
    direct: bool


class TransferBase(Pending):
    """A transfer, which creating this object starts. Subclasses add `wait`.

    The session's protocol holds it until it ends, so the caller need not keep a reference.
    """

    #: How to find the GPU streams on which the caller may have queued work on its arrays.
    _origins: tuple[ordering.Origin, ...]
    #: The serving threads of this process that must copy memory before the transfer can end.
    _serving_threads: frozenset[ServingThread] = frozenset()
    #: Signals for work that was already queued on its arrays when they were registered.
    _export_signals: tuple[signals.Signal, ...] = ()

    def __init__(
        self, session: Session, putting: bool, source: Side, destination: Side, options: Options
    ) -> None:
        """Start the transfer.

        One contiguous piece with no options and no stream to wait for goes as a compact frame. That
        is the path of a small put, on which every call and allocation shows in the latency.
        Anything else goes as a protobuf request.
        """
        self._session, connection = session, session.connection
        ours, theirs = (source, destination) if putting else (destination, source)
        piece, ready = self._as_piece(ours, theirs), None
        if piece and (ours.region.held or theirs.region.held):  # type: ignore[union-attr]
            self._note_held(source, "source")  # type: ignore[arg-type]
            self._note_held(destination, "destination")  # type: ignore[arg-type]
        if (
            piece
            and connection.carrier.takes_compact_frames
            and (not options or _unordered(options))
        ):
            ready = self._ready(options) if self._origins else ()
            token: bytes = theirs.region.token_bytes  # type: ignore[union-attr]
            if not ready and connection.run(
                connection.submit_compact, self, putting, piece, token, wake=False
            ):
                return

        request = Request()
        message = request.put.transfer if putting else request.get.transfer
        if piece:
            size = 0
            compact.write_piece(message.piece, piece, theirs.region.token)  # type: ignore[union-attr]
        else:
            self._origins = ()
            size = self._write(source, message.sources, "source")
            size += self._write(destination, message.destinations, "destination")
        after = self._write_options(options, message) if options else ()
        size += len(message.notify) + len(message.transport) + 16 * len(after)
        # Measuring a request exactly means serializing it, so do that only if the estimate is
        # large.
        if size > connection.protocol.max_message_bytes // 2:
            connection.protocol.check_size(request)
        if ready is None:
            ready = self._ready(options)
        # A daemon that cannot see the signal page holds the transfer back instead, until the
        # progress thread has seen the signals and sends Start.
        held = ready and not connection.carrier.shares_signal_page
        if held:
            message.held = True
            session.progress.start()
        else:
            for slot, value in ready:
                message.ready.add(slot=slot, value=value)
        connection.run(self._submit, request, message, after, list(ready) if held else [])

    def _submit(
        self,
        request: Request,
        message: pb.Transfer,
        after: "Sequence[TransferBase]",
        held_for: list[signals.Signal],
    ) -> None:
        """Submit the request, and have any signals in `held_for` watched. Runs inside a step."""
        self._session.connection.protocol.submit(self, request, message, after)
        if held_for:
            self._session.progress.start_after(self, held_for)

    def _note_held(self, selection: Selection, what: str) -> None:
        """Check that a side's arrays have not moved, and note what the transfer must wait for."""
        region: RegionBase = selection.region  # type: ignore[assignment]
        if held := region.held:
            try:
                held.check(selection.only_part())
            except InvalidRequest as error:
                raise InvalidRequest(f"{what} {error}") from None
            if held.serving_thread:
                self._serving_threads |= {held.serving_thread}
            if held.export_signals and not region.token:
                held.export_signals = [
                    it for it in held.export_signals if not signals.page().given(it)
                ]
                self._export_signals += tuple(held.export_signals)

    def _ready(self, options: Options) -> Sequence[signals.Signal]:
        """The signals that must be given before the transfer may begin.

        The caller's streams give them once the work that is queued on them now is done.
        """
        stream = options.get("stream")
        if self._session.connection.closed:
            return ()
        if stream is not None and stream is not False:
            busy = ordering.signals_after([ordering.resolve_stream(stream, self._origins)])
        elif self._origins:
            busy = ordering.signals_after(ordering.current_streams(self._origins), stream is None)
        else:
            return ()
        return (
            [*busy, *set(self._export_signals)]
            if self._export_signals and stream is not False
            else busy
        )

    def _as_piece(self, ours: Any, theirs: Any) -> Piece | None:
        """The transfer as one `Piece`, if each side is one contiguous piece and the two match.

        It then also sets `_origins`. Otherwise it returns None and raises nothing, leaving any
        error to the general path.
        """
        try:
            part, offset, length, kind = ours.piece
            other_part, other_offset, other_length, other_kind = theirs.piece
        except (AttributeError, TypeError):
            return None
        region, other, session = ours.region, theirs.region, self._session
        if length != other_length or (kind != other_kind and kind and other_kind):
            return None
        if region.token or region.session is not session:
            return None
        if other.token:
            self._origins = region.origins
        elif other.session is session:
            self._origins = (*{*region.origins, *other.origins},)
        else:
            return None
        return length, region.number, part, offset, other.number, other_part, other_offset

    def _write(self, side: Side, messages: Any, what: str) -> int:
        """Encode one side into `messages`, and return an upper bound on its serialized size."""
        size = 0
        for selection in side if isinstance(side, list | tuple) else [side]:
            if not isinstance(selection, Selection):
                raise InvalidRequest(
                    f"{what}: must be a region, a selection or a list of them, not a "
                    f"{type(selection).__name__}; register an array first"
                )
            region: RegionBase = selection.region  # type: ignore[assignment]
            if region.session is not self._session and not region.token:
                raise InvalidRequest(f"{what}: it is another client's region; open a token for it")
            size += selection.encode(messages.add())
            if region.held:
                self._note_held(selection, what)
            if region.origins:
                self._origins = (*{*self._origins, *region.origins},)
        return size

    def _write_options(self, options: Options, message: pb.Transfer) -> "Sequence[TransferBase]":
        """Check the keywords and encode them. Returns the transfers that this one must follow."""
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"put() and get() have no keyword {unknown.pop()!r}")
        if (notify := options.get("notify")) is not None:
            message.notify = as_bytes(notify, "notify")
        if "timeout" in options:
            message.timeout = seconds(options["timeout"], "timeout")
        if (priority := options.get("priority", "normal")) != "normal":
            if priority not in list(_PRIORITIES):
                raise InvalidRequest(f"priority: {priority!r} is not 'high', 'normal' or 'low'")
            message.priority = _PRIORITIES[priority]
        if transport := options.get("transport"):
            message.transport = str(transport)
        message.direct = bool(options.get("direct"))
        given = options.get("after") or ()
        after = list(given) if isinstance(given, Iterable) else [given]
        if not all(isinstance(t, TransferBase) and t._session is self._session for t in after):
            raise InvalidRequest("after: must be a list of this client's transfers")
        self._serving_threads = self._serving_threads.union(
            *(earlier._serving_threads for earlier in after)
        )
        return after

    def done(self) -> bool:
        """Whether the transfer has ended, in any way. Never waits for the daemon."""
        if not self.ended:
            connection = self._session.connection
            try:
                connection.run(connection.pump, wake=False)
            except Reentered:
                return False
        return self.ended

    def cancel(self) -> None:
        """Ask for the transfer to stop. It may still succeed, and only `wait` marks its end."""
        connection = self._session.connection
        try:
            connection.run(connection.protocol.cancel, self)
        except Reentered:
            connection.after_this_step(self.cancel)

    def wait_on(self, stream: Any) -> None:
        """Hold a GPU stream, not the CPU, until this ends. Only `wait` says if it succeeded.

        If this process has to serve GPU memory for it, this call waits for the end itself.
        """
        named, connection = ordering.resolve_stream(stream, self._origins), self._session.connection
        ordering.refuse_if_capturing([named])
        if any(serving.uses_a_gpu for serving in self._serving_threads):
            # Freeing GPU memory, or launching a kernel for the first time, waits for every stream
            # and blocks the serving thread's copies meanwhile. A stream that was held until those
            # copies finish would then deadlock, so hold the CPU instead.
            connection.wait_for(self, None)
            return
        # The daemon may end a transfer while a serving thread is still copying for it. In that case
        # only this process knows when the memory is quiet, so only it may give the signal.
        daemon_too = connection.carrier.shares_signal_page and not self._serving_threads
        progress, signal = self._session.progress, signals.page().issue()
        progress.start()
        # Arrange for the signal before holding the stream. In the other order, an interruption in
        # between would leave the stream held for ever.
        connection.run(progress.signal_end, self, signal, daemon_too)
        ordering.hold(named, signal)

    def _receipt(self) -> Receipt:
        # This skips the named tuple's own constructor, which is a Python call on a small put's
        # path.
        return tuple.__new__(Receipt, self.unwrap())


def _unordered(options: Options) -> bool:
    """Whether `stream=False` is the only keyword. It is the one that a compact frame allows."""
    return len(options) == 1 and options.get("stream") is False
