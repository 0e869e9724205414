"""Prepared transfers, as the blocking and asyncio clients share them."""

from functools import partial
from typing import Any, TypeVar

from gpuferry._quick_send import quick_send
from gpuferry._session.connection import Reentered
from gpuferry._session.protocol import Pending
from gpuferry._session.session import Session
from gpuferry._shared import compact
from gpuferry._sides import Held, Side, Sides, Template, prepared_template, selections_in
from gpuferry.errors import NotFound
from gpuferry.transfers import Options, TransferBase, write_options
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Request

T = TypeVar("T", bound=TransferBase)

_new = object.__new__
#: Keywords that the daemon keeps with the plan, and so need not come with each start.
KEPT_KEYWORDS = frozenset({"timeout", "priority", "transport", "direct", "label"})


class PreparedBase(Sides):
    """A put or a get that has been checked and planned. Subclasses add `start` and `close`.

    It owns that plan in the daemon, until it or its client is closed. Dropping the last reference
    to it does not close it.
    """

    #: The daemon's name for it. 0 if the daemon is too old to prepare, and each start is a plain
    #: put or get.
    _number = 0
    _closed = False

    def __init__(
        self, session: Session, putting: bool, source: Side, destination: Side, options: Options
    ) -> None:
        """The caller then uses `_send_call`, and `_accept` or `_abandon`."""
        self._session, self._putting, self._options = session, putting, options
        # Copies, since the caller may go on to change its lists.
        source = selections_in(session, source, "source")
        destination = selections_in(session, destination, "destination")
        self._sides = [source, destination]
        request = Request(prepare=pb.PrepareRequest(put=putting))
        message = request.prepare.transfer
        self._write(source, message.sources, "source")
        self._write(destination, message.destinations, "destination")
        if after := write_options(options, message, session):
            options["after"] = after
        self._request = request if session.welcome.prepares else None
        #: The arrays that each start must check.
        named = zip(self._sides, ("source", "destination"), strict=True)
        held = (Held.of(selection, what) for side, what in named for selection in side)
        self._held = list(dict.fromkeys(filter(None, held)))
        #: Set while a compact frame can start it.
        self._template: Template | None = None
        self._description = b""
        self._stream = options.get("stream")
        #: Its transfers that wait in this process for their turn. The daemon must keep it for them.
        self._queued: set[TransferBase] = set()

    def _send_call(self) -> Pending | None:
        """Make the Prepare call, unless the daemon lacks it."""
        request, self._request = self._request, None
        return self._session.call(request) if request else None

    def _abandon(self, call: Pending) -> None:
        """Its caller has stopped waiting, so release it as soon as the daemon has made it."""

        def release() -> None:
            if not call.error:
                self._accept(call.value)
                self._release()

        self._closed = True
        self._session.connection.run(call.on_end, release)

    def _accept(self, answer: bytes) -> None:
        self._number = pb.PrepareResponse.FromString(answer).prepared
        needs_no_keywords = self._options.keys() <= KEPT_KEYWORDS | {"stream"}
        if self._session.sends_compact_frames and needs_no_keywords:
            self._description = compact.prepared_description(self._number)
            self._template = prepared_template(self._session, self._origins, self._held)

    def _start(self, kind: type[T], notify: bytes | None, stream: Any) -> T:
        transfer, connection, body = _new(kind), self._session.connection, self._description
        if stream is None:
            stream = self._stream
        if (template := self._template) and notify is None and (stream is None or stream is False):
            tests = template.idle_tests if stream is None else ()
            if quick_send(
                connection, transfer, body, (), template.held, tests, False, self._number
            ):
                transfer._session, transfer._origins = self._session, self._origins
                return transfer
        transfer._session = self._session
        if template and notify is None:
            transfer._origins = self._origins
            if stream is False:
                transfer._awaited = ()
            if transfer._is_free_to_start(template, stream) and transfer._submit_compact(body, ()):
                return transfer
        elif self._closed:
            raise NotFound("the prepared transfer has been closed")
        elif self._number:
            transfer._origins = self._origins
            for held in self._held:
                transfer._note_held(held)
        else:
            (source, destination), options = self._sides, self._with(notify, stream)
            return kind(self._session, self._putting, source, destination, options)
        request = Request()
        message = request.put.transfer if self._putting else request.get.transfer
        message.prepared = self._number
        transfer._send(request, message, 0, self._with(notify, stream))
        if transfer.number in connection.protocol.queued:
            connection.run(self._note_queued, transfer, wake=False)
        return transfer

    def _with(self, notify: bytes | None, stream: Any) -> Options:
        """Its keywords, where those of one start replace them."""
        options = self._options.copy()
        if notify is not None:
            options["notify"] = notify
        if stream is not None:
            options["stream"] = stream
        return options

    def _note_queued(self, transfer: TransferBase) -> None:
        self._queued.add(transfer)
        transfer.on_end(partial(self._release, transfer))

    def _release(self, ended: TransferBase | None = None) -> None:
        """Tell the daemon, once it is closed and no start is still to be sent. Runs in a step."""
        self._queued.discard(ended)
        if self._closed and self._number and not self._queued:
            release = pb.ReleaseRequest(prepared=self._number)
            self._session.connection.protocol.tell(Request(release=release))

    def _close(self) -> None:
        self._closed, self._sides, self._held, self._template = True, [], [], None
        connection = self._session.connection
        try:
            connection.run(self._release)
        except Reentered:
            connection.after_this_step(self._close)
