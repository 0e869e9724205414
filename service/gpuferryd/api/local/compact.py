"""Decode compact frames and start their transfers, and answer those in kind."""

import struct
from collections.abc import Callable
from typing import Any, TypeVar

from gpuferry._shared import compact
from gpuferry._shared.array_spec import MOST_INDICES
from gpuferry._shared.compact import INDEXED, PREPARED, unpack_form
from gpuferry._shared.framing import framed
from gpuferry.errors import Error, InvalidRequest, LimitExceeded, again
from gpuferry.v1 import local_pb2 as pb
from gpuferryd.api.local.connection import Connection
from gpuferryd.api.local.ring import COMPACT_ROUTES
from gpuferryd.api.news import News
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.node import Node
from gpuferryd.core.memory.device import INLINE_PIECES
from gpuferryd.core.planning.indexed import FEW_INDICES, Indexed
from gpuferryd.core.transfers.shortcuts import IndexedTemplate, PieceTemplate
from gpuferryd.core.transfers.transfer import KERNEL, Outcome, Transfer
from gpuferryd.runtime.failures import as_error
from gpuferryd.runtime.poller import Poller

T = TypeVar("T")

GARBAGE = "a frame is not a gpuferry.v1.Request"

_pack, _SUCCESS = compact.SUCCESS.pack, compact.SUCCESS_BODY.size
_head, _HEAD_BYTES = compact.HEAD.unpack_from, compact.HEAD.size
_piece, _PIECE_BYTES = compact.PIECE_FIELDS.unpack_from, _HEAD_BYTES + compact.PIECE_FIELDS.size
# The same with each side's region and part left as bytes, for a key.
_piece_by_side = struct.Struct("<Q12sQ12sQ").unpack_from
_prepared, _indexed = compact.PREPARED_FIELDS.unpack_from, compact.INDEXED_FIELDS.unpack_from
_INDEXED_BYTES = _HEAD_BYTES + compact.INDEXED_FIELDS.size
# A longer index array is viewed where it lies, which the client may still change. That is safe
# since only a GPU takes so many indices from a template, and it checks them in a copy.
_SHORT_ARRAY = max(512, FEW_INDICES, INLINE_PIECES)
# More than the fixed fields and two forms take.
_MOST_BEFORE_INDICES = 128
# One for each number of indices, in each of a few layers or directions.
_MOST_TEMPLATES = 512
_new = tuple.__new__  # A named tuple's own constructor is written in Python.


class LocalNews(News):
    """Answers a compact frame's success with a compact frame, if one can express its route."""

    def __init__(self, poller: Poller, pushes: bool, connection: Connection) -> None:
        super().__init__(poller, pushes, lambda it: connection.send(framed(it.SerializeToString())))
        self._connection = connection
        #: The running transfers that came in compact frames, each with the kind of its frame.
        self.compact: dict[int, int] = {}
        self._frames: list[bytes] = []

    def tell_outcome(self, number: int, outcome: Outcome, alone: bool) -> None:
        error, nbytes, seconds, route = outcome
        kind, ring = self.compact.pop(number, None), self._connection.ring
        if error or kind is None:
            return super().tell_outcome(number, outcome, alone)
        if ring and ring.answer(route, number, nbytes, seconds):
            return None
        # An older client, which has no ring and sends only pieces, lacks the kernel's number.
        if (path := COMPACT_ROUTES.get(route)) is None or (
            kind < PREPARED and route == KERNEL and not ring
        ):
            return super().tell_outcome(number, outcome, alone)
        frame = _pack(_SUCCESS, path, number, nbytes, seconds)
        if alone and not self._frames:
            return self._connection.send(frame)
        if not self._frames:
            self._poller.defer(self.flush)
        return self._frames.append(frame)

    def tell_farewell(self, reason: Error) -> None:
        super().tell_farewell(reason)
        self._connection.close_soon()

    def flush(self) -> None:
        if self._frames:
            frames, self._frames = self._frames, []
            self._connection.send(b"".join(frames))
        if self._message is not None:
            super().flush()


class CompactFrames:
    """Serves one client's compact frames. It lasts as long as that client's session."""

    def __init__(
        self,
        node: Node,
        client: Client,
        news: LocalNews,
        connection: Connection,
        serve_request: Callable[[pb.Request, int], object],
    ) -> None:
        """`serve_request` takes a frame that needs the general way, as protobuf, and a size."""
        self._transfers, self._prepared = node.transfers, node.prepared
        self._shortcuts, self._serve_request = node.shortcuts, serve_request
        self._client, self._news, self._connection = client, news, connection
        #: The latest templates, the oldest first. A key is all that a frame says but its id and
        #: what a template leaves open.
        self._pieces: dict[object, PieceTemplate] = {}
        self._indexed: dict[object, IndexedTemplate] = {}
        #: Each transfer is made while the one before it runs, so that its launch need not wait.
        self._next = Transfer(client.flows)

    def serve(self, whole: bytes | memoryview) -> None:
        """Start a frame's transfer. A view is of a long frame in the ring.

        Raises `InvalidRequest` if it is no compact frame.
        """
        # The client can still change a view, so all fields are read from a copy of its beginning.
        frame = whole if type(whole) is bytes else bytes(whole[:_MOST_BEFORE_INDICES])
        client, transfer, news = self._client, self._next, self._news
        try:
            kind, number = _head(frame)
            if self._transfers.refusal or not (news.pushes and client.try_accept(transfer, number)):
                self._not_accepted(frame, kind, number)
                return
        except (struct.error, UnicodeError):
            raise InvalidRequest(GARBAGE) from None
        news.compact[number] = kind
        try:
            if kind == PREPARED:
                (chosen,) = _prepared(frame, _HEAD_BYTES)
                prepared = client.prepared.get(chosen) or self._prepared.find(client, chosen)
                if prepared.has_options:
                    self._transfers.apply(transfer, prepared.options)
                self._prepared.start(transfer, prepared)
            elif kind < PREPARED:
                size, ours, offset, theirs, other_offset = _piece_by_side(frame, _HEAD_BYTES)
                template = self._pieces.get((kind, ours, theirs, frame[_PIECE_BYTES:]))
                if not (template and template.start(transfer, size, offset, other_offset)):
                    self._start_new_piece(transfer, frame, kind, template is None)
            else:
                self._start_indexed(transfer, frame, whole, kind)
        except (struct.error, UnicodeError):
            transfer.end(InvalidRequest("a compact frame is malformed"))
            raise InvalidRequest(GARBAGE) from None
        except Exception as error:
            transfer.end(as_error(error))
        self._next = Transfer(client.flows)
        if ring := self._connection.ring:
            ring.launched(transfer)
            # The flag costs a little, and only helps a client that waits for each transfer. Even
            # then the one before may still be here, reported by the flag and not yet retired.
            if len(client.transfers) <= 2:
                self._next.flag = ring.flag

    def _start_new_piece(self, transfer: Transfer, frame: bytes, kind: int, new: bool) -> None:
        """For a piece whose template has not started it, or that is `new` and has none yet."""
        piece, token = _piece(frame, _HEAD_BYTES), frame[_PIECE_BYTES:].decode()
        if new and (template := self._shortcuts.piece(transfer, kind == 1, piece, token)):
            size, ours, offset, theirs, other_offset = _piece_by_side(frame, _HEAD_BYTES)
            _remember(self._pieces, (kind, ours, theirs, frame[_PIECE_BYTES:]), template)
            if template.start(transfer, size, offset, other_offset):
                return
        transfer.route = None
        self._transfers.start_piece(transfer, kind == 1, piece, token)

    def _start_indexed(self, transfer: Transfer, frame: bytes, whole: Any, kind: int) -> None:
        region, other, count, size, width, other_size, other_width = _indexed(frame, _HEAD_BYTES)
        ours_at = _INDEXED_BYTES + size + other_size
        theirs_at = ours_at + count * width
        token_at = theirs_at + count * other_width
        if token_at > len(whole):
            raise struct.error("its index arrays do not fit")
        if count <= _SHORT_ARRAY:
            whole = bytes(whole)
        elif type(whole) is bytes:
            whole = memoryview(whole)
        elif transfer.flag and (ring := self._connection.ring):
            # The ring is pinned, and its client waits, so that it has no need for the room yet.
            at = ring.keep_frame(transfer)
            arrays = at + ours_at, at + theirs_at
            if not (arrays[0] % (width or 1) or arrays[1] % (other_width or 1)):
                transfer.indices_at = arrays if kind & 1 else arrays[::-1]
        near, far = whole[ours_at:theirs_at], whole[theirs_at:token_at]
        source, destination = (near, far) if kind & 1 else (far, near)
        key = kind, frame[_HEAD_BYTES:ours_at], bytes(whole[token_at:])
        template = self._indexed.get(key)
        if template and template.start(transfer, source, destination):
            return
        widths = width in compact.WIDTHS and other_width in compact.WIDTHS
        if kind & ~1 != INDEXED or count > MOST_INDICES or not widths:
            raise struct.error("it is malformed")
        middle, putting = _INDEXED_BYTES + size, kind & 1 == 1
        forms = unpack_form(frame[_INDEXED_BYTES:middle]), unpack_form(frame[middle:ours_at])
        ours = _new(Indexed, (region, "", forms[0], bytes(near), width))
        theirs = _new(Indexed, (other, key[2].decode(), forms[1], bytes(far), other_width))
        if not template and (template := self._shortcuts.indexed(transfer, putting, ours, theirs)):
            _remember(self._indexed, key, template)
            if template.start(transfer, source, destination):
                return
        self._transfers.start_indexed(transfer, putting, ours, theirs)

    def _not_accepted(self, frame: bytes, kind: int, number: int) -> None:
        """Only a piece may be retried, or wait for room. A client that counts needs neither."""
        if kind < PREPARED:
            request = pb.Request()
            message = request.put.transfer if kind else request.get.transfer
            message.id, token = number, frame[_PIECE_BYTES:].decode()
            compact.write_piece(message.piece, _piece(frame, _HEAD_BYTES), token)
            self._serve_request(request, 0)
            return
        if kind not in (PREPARED, INDEXED, INDEXED + 1):
            raise struct.error("there is no such kind")
        client = self._client
        if number and number not in client.transfers and number not in client.outcomes:
            transfer = Transfer(client.flows, client, number)
            if refusal := client.farewell or self._transfers.refusal:
                transfer.end(again(refusal))
            elif not self._news.pushes:
                transfer.end(InvalidRequest("this kind of compact frame needs a client with push"))
            else:
                transfer.end(LimitExceeded("this client has max_in_flight transfers running"))


def _remember(templates: dict[object, T], key: object, template: T) -> None:
    if len(templates) >= _MOST_TEMPLATES:
        del templates[next(iter(templates))]
    templates[key] = template
