"""Start a transfer, cancel it and order streams after it: all but the waiting for its end."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

from gpuferry._checkpoints import progress_bar
from gpuferry._other_frames import other_frame
from gpuferry._quick_send import quick_send
from gpuferry._session.connection import Reentered
from gpuferry._session.protocol import Pending
from gpuferry._session.session import Session, checked_text, seconds
from gpuferry._shared import compact
from gpuferry._shared.compact import Bytes
from gpuferry._sides import Side as Side
from gpuferry._sides import Sides, Template, is_plain, new_template, pieces_match
from gpuferry._streams import ordering, signals
from gpuferry.errors import InvalidRequest
from gpuferry.regions import as_bytes
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Request

# Up to this many bytes of values, one more copy takes less time than writing a frame in parts.
_JOINED_BYTES = 4096
_new_tuple = tuple.__new__
_NO_PARTS: Sequence[Bytes] = ()
_PRIORITIES = {"high": pb.PRIORITY_HIGH, "normal": pb.PRIORITY_UNSPECIFIED, "low": pb.PRIORITY_LOW}


class _ReceiptFields(NamedTuple):
    """Programs unpack these six, so any other field must be an attribute of `Receipt`."""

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


class Receipt(_ReceiptFields):
    """How a successful transfer went."""

    #: The part of `seconds` before its first byte moved.
    waited: float = 0.0
    #: The names that `missing="skip"` has left out: the source's, and then the destination's.
    skipped: tuple[str, ...] = ()


class Options(TypedDict, total=False):
    """The keywords of `put` and `get`."""

    notify: bytes | None
    timeout: float | None
    after: "Iterable[TransferBase] | None"
    stream: Any
    priority: Literal["high", "normal", "low"]
    transport: Literal["local", "rdma", "tcp"] | None
    direct: bool
    label: str | None
    missing: Literal["refuse", "skip"]


class TransferBase(Sides, Pending):
    """A transfer, which creating this object starts. Subclasses add `wait`.

    The session's protocol holds it until it ends, so the caller need not keep a reference.
    """

    #: The signals that it must wait for, once the caller's streams have been looked at.
    _awaited: Sequence[signals.Signal] | None = None
    #: It is more than one request, and so has no number that the daemon knows.
    is_a_save = False

    def __init__(
        self, session: Session, putting: bool, source: Side, destination: Side, options: Options
    ) -> None:
        """Start the transfer.

        One piece, or one index array on each side, goes as a compact frame if it has no options and
        no stream to wait for. That is the path of a small put, on which every call and allocation
        shows in the latency. So do a few other kinds. Anything else goes as a protobuf request.
        """
        self._session, noted = session, False
        ours: Any = source if putting else destination
        theirs: Any = destination if putting else source
        try:
            common, extent, values = ours.compact
            other_common, other_extent, others = theirs.compact
        except (AttributeError, TypeError):  # Any other selection, a list, or a mistake.
            extent = other_extent = None
        else:
            simple = not options or (len(options) == 1 and options.get("stream") is False)
            if simple and (extent == other_extent or pieces_match(extent, other_extent)):
                known = session.templates.get((common, other_common, putting))
                if template := known or new_template(session, putting, ours, theirs):
                    if self._start_compactly(template, values, others, False if options else None):
                        return
                    noted = True

        if not noted and (frame := other_frame(session, putting, ours, theirs, options)):
            if self._start_compactly(*frame, options.get("stream")):
                return
            noted = True
        request, size = Request(), 0
        message = request.put.transfer if putting else request.get.transfer
        if pieces_match(extent, other_extent) and is_plain(session, ours, theirs):
            if not noted:
                self._note(source, "source")  # type: ignore[arg-type]
                self._note(destination, "destination")  # type: ignore[arg-type]
            (offset, length), (other_offset, _) = map(compact.PIECE_VALUES.unpack, (values, others))
            near = ours.region.number, common[1], offset
            far = theirs.region.number, other_common[1], other_offset
            compact.write_piece(message.piece, (length, *near, *far), theirs.region.token)
        else:
            size = self._write(source, message.sources, "source", noted)
            size += self._write(destination, message.destinations, "destination", noted)
        self._send(request, message, size, options)

    def _start_compactly(
        self, template: Template, values: Bytes, others: Bytes, stream: Any
    ) -> bool:
        """Check its arrays and its streams, and send a compact frame if nothing is in the way."""
        body, rest, self._origins = template.description, _NO_PARTS, template.origins
        connection, held, fits = self._session.connection, template.held, True
        if len(values) <= _JOINED_BYTES:
            body = body + values + others
        else:
            rest = values, others
            fits = len(values) + len(others) <= self._session.most_compact_bytes
        tests, unordered = template.idle_tests, stream is False
        if fits and quick_send(connection, self, body, rest, held, tests, unordered, 0):
            return True
        is_free = self._is_free_to_start(template, stream)
        return is_free and fits and self._submit_compact(body, rest)

    def _is_free_to_start(self, template: Template, stream: Any) -> bool:
        """The thorough check: note all that it must wait for, and say whether no stream is busy."""
        for it in template.held:
            self._note_held(it)
        if self._awaited is None:
            self._awaited = self._ready(stream)
        return not self._awaited

    def _submit_compact(self, body: bytes, rest: Sequence[Bytes]) -> bool:
        connection = self._session.connection
        return connection.run(connection.protocol.submit_compact, self, body, rest, wake=False)

    def _send(self, request: Request, message: pb.Transfer, size: int, options: Options) -> None:
        """Add the keywords to a request of at most `size` bytes, and submit it."""
        session, connection = self._session, self._session.connection
        after = write_options(options, message, session) if options else ()
        if after:
            waited_for = (earlier._serving_threads for earlier in after)
            self._serving_threads = self._serving_threads.union(*waited_for)
        size += len(message.notify) + 1024 + len(message.transport) + 16 * len(after)
        # Measuring a request exactly means serializing it, so do that only if the estimate is
        # large.
        if size > connection.protocol.max_message_bytes // 2:
            connection.protocol.check_size(request)
        ready = self._ready(options.get("stream")) if self._awaited is None else self._awaited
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
        if self._uses_files:
            progress_bar.show_if_watched(session, self)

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

    def done(self) -> bool:
        """Whether the transfer has ended, in any way. Never waits for the daemon."""
        return self.ended or self._session.connection.has_ended(self)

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
        only_we_know = self._serving_threads or self.is_a_save
        daemon_too = connection.carrier.shares_signal_page and not only_we_know
        progress, signal = self._session.progress, signals.page().issue()
        progress.start()
        # Arrange for the signal before holding the stream. In the other order, an interruption in
        # between would leave the stream held for ever.
        connection.run(progress.signal_end, self, signal, daemon_too)
        ordering.hold(named, signal)

    def _receipt(self) -> Receipt:
        # This skips the named tuple's own constructor, which is a Python call on a small put's
        # path.
        receipt = _new_tuple(Receipt, self.unwrap() if self.error else self.value)
        if self.waited:
            receipt.waited = self.waited
        if self.skipped:
            receipt.skipped = self.skipped
        return receipt


def write_options(
    options: Options, message: pb.Transfer, session: Session
) -> Sequence[TransferBase]:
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
    if (label := options.get("label")) is not None:
        message.label = checked_text(label, "label")
    if (missing := options.get("missing", "refuse")) != "refuse":
        if missing != "skip":
            raise InvalidRequest(f"missing: {missing!r} is not 'refuse' or 'skip'")
        session.check_takes_files('missing="skip"')
        message.skip_missing = True
    message.direct = bool(options.get("direct"))
    given = options.get("after") or ()
    after = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(t, TransferBase) and t._session is session for t in after):
        raise InvalidRequest("after: must be a list of this client's transfers")
    if any(earlier.is_a_save for earlier in after):
        raise InvalidRequest("after: cannot name a save_checkpoint; wait for that instead")
    return after
