"""Decode compact frames and start their transfers."""

import struct
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from gpuferry._shared import compact
from gpuferry._shared.array_spec import MOST_INDICES
from gpuferry._shared.compact import (
    BOTH_PIECES,
    DESCRIBED,
    INDEXED,
    NOTIFYING,
    PREPARED,
    Bytes,
)
from gpuferry.errors import InvalidRequest, LimitExceeded, again
from gpuferry.v1 import local_pb2 as pb
from gpuferryd.api.dispatch import Dispatch
from gpuferryd.api.frame_kinds import Unpack
from gpuferryd.api.local.connection import Connection
from gpuferryd.api.local.news import LocalNews
from gpuferryd.core.clients.client import Client
from gpuferryd.core.memory.device import INLINE_PIECES
from gpuferryd.core.planning.indexed import FEW_INDICES, Indexed
from gpuferryd.core.transfers.about import About
from gpuferryd.core.transfers.shortcuts import Template
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.failures import as_error

GARBAGE = "a frame is not a gpuferry.v1.Request"

#: A frame's description, and its length.
_Key: TypeAlias = tuple[bytes, int]

_head, _HEAD_BYTES = compact.DESCRIBED_HEAD.unpack_from, compact.DESCRIBED_HEAD.size
# A longer index array is viewed where it lies, which the client may still change. That is safe
# since only a GPU takes so many indices from a template, and it checks them as it copies them.
_SHORT_ARRAY = max(512, FEW_INDICES, INLINE_PIECES)
# Indexed transfers need a template for each number of indices, in each of a few layers. Pieces need
# one for each part and token, but theirs are small.
_MOST_INDEXED, _MOST_OTHERS = 512, 2048


class CompactFrames:
    """Serves one client's compact frames. It lasts as long as that client's session."""

    def __init__(
        self,
        dispatch: Dispatch,
        client: Client,
        news: LocalNews,
        connection: Connection,
        serve_request: Callable[[pb.Request], object],
    ) -> None:
        """`serve_request` takes a frame that needs the general way, as protobuf."""
        node, self._kinds = dispatch.node, dispatch.frame_kinds
        self._transfers = node.transfers
        self._shortcuts, self._serve_request = node.shortcuts, serve_request
        self._client, self._news, self._connection = client, news, connection
        #: For the latest kinds of frame.
        self._templates: dict[_Key, tuple[Unpack, Template, About]] = {}
        #: Their keys, the oldest first. Many pieces must not crowd the costlier templates out.
        self._indexed_keys, self._other_keys = deque[_Key](), deque[_Key]()
        #: Each transfer is made while the one before it runs, so that its launch need not wait.
        self._next = Transfer(client.flows)

    def serve(self, frame: Bytes) -> None:
        """Start a frame's transfer. Raises `InvalidRequest` if it is no compact frame.

        A view is of a long frame in a bypass. The client can still change that, so whatever reads
        from it checks and uses only its own copy.
        """
        client, transfer, news = self._client, self._next, self._news
        try:
            kind, number, size = _head(frame)
            if self._transfers.refusal or not (news.pushes and client.try_accept(transfer, number)):
                self._not_accepted(bytes(frame), kind, number)
                return
        except (struct.error, UnicodeError):
            raise InvalidRequest(GARBAGE) from None
        news.compact[number], at = kind, _HEAD_BYTES + size
        try:
            if kind == DESCRIBED:
                description = frame[_HEAD_BYTES:at]
                if type(description) is memoryview:
                    description = description.tobytes()
                    transfer.indices_are_pinned = bool(transfer.flag)  # A flag shows pinning.
                if known := self._templates.get(key := (description, len(frame))):
                    transfer.about = known[2]
                if not (known and known[1](transfer, known[0](frame, at))):
                    self._decode_and_start(transfer, key, frame, at)
            else:
                transfer.about = About(kind == 1)
                self._transfers.start_piece(transfer, *_older_piece(bytes(frame)))
        except (struct.error, UnicodeError):
            transfer.end(InvalidRequest("a compact frame is malformed"))
            raise InvalidRequest(GARBAGE) from None
        except Exception as error:
            transfer.end(as_error(error))
        if (bypass := self._connection.bypass) and number in client.transfers:
            bypass.launched(transfer)
            if transfer.reads_pinned_indices:
                bypass.keep_frame(transfer)
        self._next = Transfer(client.flows)
        # The flag costs a little, and only helps a client that waits for each transfer. Even then
        # the one before may still be here, reported by the flag and not yet retired.
        if bypass and len(client.transfers) <= 2:
            self._next.flag = bypass.flag

    def _decode_and_start(self, transfer: Transfer, key: _Key, frame: Bytes, at: int) -> None:
        """For a frame that has no template yet, or whose template has not started it."""
        description, length = key
        if not (0 < len(description) <= compact.LONGEST_DESCRIPTION and at <= length):
            raise struct.error("its description does not fit")
        what, shortcuts, transfers = description[0], self._shortcuts, self._transfers
        transfer.about = About(what & 1 == 1)
        unpack: Unpack
        values: Sequence[Any]
        make: Callable[[], Template | None]
        general: Callable[[], None]
        if what < PREPARED and length - at == BOTH_PIECES.size:
            unpack = BOTH_PIECES.unpack_from
            arguments = (
                transfer,
                what == 1,
                *compact.read_piece(description, values := unpack(frame, at)),
            )
            make = partial(shortcuts.piece, *arguments)
            general = partial(transfers.start_piece, *arguments)
        elif what & ~1 == INDEXED:
            unpack, values, sides = _decode_indexed(description, frame, at)
            make = partial(shortcuts.indexed, transfer, what != INDEXED, *sides)
            general = partial(transfers.start_indexed, transfer, what != INDEXED, *sides)
        elif what & ~1 == NOTIFYING:
            # Engines send ever new numbers of blocks, so a template would seldom be used again.
            arrays, transfer.notification = compact.split_note(bytes(frame[at:]))
            transfer.flag = 0  # The notification must arrive before the sender learns of success.
            _, _, sides = _decode_indexed(description, arrays, 0)
            transfers.start_indexed(transfer, what != NOTIFYING, *sides)
            return
        elif decode := self._kinds.get(what):
            unpack, start = decode(self._client, description, length - at)
            self._remember(key, unpack, start, About())
            start(transfer, unpack(frame, at))
            return
        else:
            raise struct.error("there is no such kind")
        if key not in self._templates and (template := make()):
            self._remember(key, unpack, template, transfer.about)
            if template(transfer, values):
                return
        transfer.route = None
        general()

    def _remember(self, key: _Key, unpack: Unpack, template: Template, about: About) -> None:
        indexed = key[0][0] >= INDEXED
        (keys := self._indexed_keys if indexed else self._other_keys).append(key)
        if len(keys) > (_MOST_INDEXED if indexed else _MOST_OTHERS):
            self._forget(keys.popleft())
        self._templates[key] = unpack, template, about
        if bypass := self._connection.bypass:
            bypass.add_template(*key, unpack, template, about)

    def _forget(self, key: _Key) -> None:
        _, template, _ = self._templates.pop(key)
        if bypass := self._connection.bypass:
            bypass.remove_template(*key, template)

    def _not_accepted(self, frame: bytes, kind: int, number: int) -> None:
        """For a frame whose id is in use, or that finds no room or a daemon that is draining.

        One of release 0.1 takes the general way, where it can be a retry or wait for room. A newer
        client never retries and keeps to `max_in_flight` itself, so its transfer is refused.
        """
        if kind != DESCRIBED:
            putting, piece, token = _older_piece(frame)
            request = pb.Request()
            message = request.put.transfer if putting else request.get.transfer
            message.id = number
            compact.write_piece(message.piece, piece, token)
            self._serve_request(request)
            return
        client = self._client
        if number and number not in client.transfers and number not in client.outcomes:
            transfer = Transfer(client.flows, client, number)
            if refusal := client.farewell or self._transfers.refusal:
                transfer.end(again(refusal))
            elif not self._news.pushes:
                transfer.end(InvalidRequest("this kind of compact frame needs a client with push"))
            else:
                transfer.end(LimitExceeded("this client has max_in_flight transfers running"))


def _older_piece(frame: bytes) -> tuple[bool, Sequence[int], str]:
    """Whether a frame of release 0.1 is a put, its piece and its token."""
    kind, _, *piece = compact.REQUEST_BODY.unpack_from(frame)
    if kind > 1:
        raise struct.error("there is no such kind")
    return kind == 1, piece, frame[compact.REQUEST_BODY.size :].decode()


def _decode_indexed(
    description: bytes, frame: Bytes, at: int
) -> tuple[Unpack, Sequence[Any], tuple[Indexed, Indexed]]:
    """What unpacks the arrays of such a frame, this one's arrays, and its two sides."""
    ours, theirs = compact.read_indexed(description)
    width, other_width = ours.width, theirs.width
    count, extra = divmod(len(frame) - at, width + other_width)
    if extra or count > MOST_INDICES:
        raise struct.error("its index arrays do not fit")
    unpack: Unpack = partial(_two_views, count * width)
    if count <= _SHORT_ARRAY:
        unpack = struct.Struct(f"{count * width}s{count * other_width}s").unpack_from
    values = near, far = unpack(frame, at)
    sides = (
        Indexed(ours.region, ours.token, ours.form, bytes(near), width),
        Indexed(theirs.region, theirs.token, theirs.form, bytes(far), other_width),
    )
    return unpack, values, sides


def _two_views(first_size: int, frame: Bytes, at: int) -> tuple[memoryview, memoryview]:
    view = memoryview(frame)
    return view[at : at + first_size], view[at + first_size :]
