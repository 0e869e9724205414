"""Decode compact frames and start their transfers, and answer those in kind."""

import struct

from gpuferry._shared import compact
from gpuferry._shared.compact import INDEXED, PIECE, PREPARED, unpack_form
from gpuferry._shared.framing import framed
from gpuferry.errors import Error, InvalidRequest, LimitExceeded, again
from gpuferry.v1 import local_pb2 as pb
from gpuferryd.api.local.connection import Connection
from gpuferryd.api.local.ring import COMPACT_ROUTES
from gpuferryd.api.news import News
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.node import Node
from gpuferryd.core.planning.indexed import Indexed
from gpuferryd.core.transfers.indexed_plans import Template
from gpuferryd.core.transfers.transfer import KERNEL, Outcome, Transfer
from gpuferryd.runtime.failures import as_error
from gpuferryd.runtime.poller import Poller

_pack, _SUCCESS = compact.SUCCESS.pack, compact.SUCCESS_BODY.size
_piece, _PIECE_BYTES = compact.REQUEST_BODY.unpack_from, compact.REQUEST_BODY.size
_prepared = compact.PREPARED_BODY.unpack
_indexed, _INDEXED_BYTES = compact.INDEXED_BODY.unpack_from, compact.INDEXED_BODY.size
_HEAD_BYTES = compact.HEAD.size
# One for each number of indices, in each of a few layers or directions.
_MOST_TEMPLATES = 512
_Key = tuple[bool, bytes, bytes]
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
        kind, path = self.compact.pop(number, None), COMPACT_ROUTES.get(route)
        if error or kind is None or path is None:
            return super().tell_outcome(number, outcome, alone)
        if (ring := self._connection.ring) and ring.answer(path, number, nbytes, seconds):
            return None
        if kind == PIECE and route == KERNEL and not ring:  # An older client lacks that number.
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

    def __init__(self, node: Node, client: Client, news: LocalNews, connection: Connection) -> None:
        self._transfers, self._prepared = node.transfers, node.prepared
        self._client, self._news, self._connection = client, news, connection
        #: For the latest kinds of indexed transfer, the oldest first.
        self._templates: dict[_Key, Template] = {}

    def serve(self, frame: bytes) -> pb.Request | None:
        """Start a frame's transfer, or return the same as a request for the general way.

        Raises `struct.error` or `UnicodeError` if it is no compact frame.
        """
        kind = frame[1] if len(frame) > 1 else -1
        kind, putting = kind & ~1, kind & 1 == 1
        if kind == PREPARED:
            number, chosen = _prepared(frame)
        elif kind == PIECE:
            _, number, *piece = _piece(frame)
            token = frame[_PIECE_BYTES:].decode()
        elif kind == INDEXED:
            number, _, _, count, form_size, width, other_size, other_width = _indexed(frame)
            ours_at = _INDEXED_BYTES + form_size + other_size
            theirs_at = ours_at + count * width
            token_at = theirs_at + count * other_width
            if token_at > len(frame):
                raise struct.error("its index arrays do not fit")
            ours, theirs = frame[ours_at:theirs_at], frame[theirs_at:token_at]
            # All that it says but for its id and its indices.
            key = putting, frame[_HEAD_BYTES:ours_at], frame[token_at:]
            if not (template := self._templates.get(key)):
                selections = _decode_indexed(frame, ours, theirs, key[2])
        else:
            raise struct.error("no such kind")
        client, transfers = self._client, self._transfers
        if not (self._news.pushes and (transfer := transfers.try_accept(client, number))):
            if kind == PIECE:  # A retry, a refusal or a wait for room.
                return _long_form(putting, number, piece, token)
            self._refuse(number)
            return None
        self._news.compact[number] = kind
        # The GPU's own word to the client costs a little, and only helps one that waits at once.
        # The transfer before this one may have been reported that way, and not yet been retired.
        if (ring := self._connection.ring) and len(client.transfers) <= 2:
            transfer.flag = ring.flag
        try:
            if kind == PREPARED:
                prepared = client.prepared.get(chosen) or self._prepared.find(client, chosen)
                if prepared.has_options:
                    transfers.apply(transfer, prepared.options)
                self._prepared.start(transfer, prepared)
            elif kind == PIECE:
                transfers.start_piece(transfer, putting, piece, token)
            elif not template:
                self._keep(key, transfers.start_indexed(transfer, putting, *selections))
            elif not (
                template.start(transfer, ours, theirs)
                if putting
                else template.start(transfer, theirs, ours)
            ):
                selections = _decode_indexed(frame, ours, theirs, key[2])
                self._keep(key, transfers.start_indexed(transfer, putting, *selections))
        except Exception as error:
            transfer.end(as_error(error))
        return None

    def _keep(self, key: _Key, template: Template | None) -> None:
        templates = self._templates
        templates.pop(key, None)
        if template:
            templates[key] = template
            if len(templates) > _MOST_TEMPLATES:
                del templates[next(iter(templates))]

    def _refuse(self, number: int) -> None:
        """Only a piece may be retried, or wait for room. A client that counts needs neither."""
        client = self._client
        if number and number not in client.transfers and number not in client.outcomes:
            transfer = Transfer(client.flows, client, number)
            if refusal := client.farewell or self._transfers.refusal:
                transfer.end(again(refusal))
            elif not self._news.pushes:
                transfer.end(InvalidRequest("this kind of compact frame needs a client with push"))
            else:
                transfer.end(LimitExceeded("this client has max_in_flight transfers running"))


def _decode_indexed(
    frame: bytes, ours: bytes, theirs: bytes, token: bytes
) -> tuple[Indexed, Indexed]:
    """The two index arrays and the token have been cut out of the frame."""
    _, region, other, count, form_size, width, other_size, other_width = _indexed(frame)
    if count > compact.MOST_INDICES or not {width, other_width} <= compact.WIDTHS:
        raise struct.error("its index arrays are malformed")
    middle = _INDEXED_BYTES + form_size
    form = unpack_form(frame[_INDEXED_BYTES:middle])
    other_form = unpack_form(frame[middle : middle + other_size])
    return (
        _new(Indexed, (region, "", form, ours, width)),
        _new(Indexed, (other, token.decode(), other_form, theirs, other_width)),
    )


def _long_form(putting: bool, number: int, piece: list[int], token: str) -> pb.Request:
    """The protobuf request that a compact frame of one piece stands for."""
    request = pb.Request()
    transfer = request.put.transfer if putting else request.get.transfer
    transfer.id = number
    compact.write_piece(transfer.piece, piece, token)
    return request
