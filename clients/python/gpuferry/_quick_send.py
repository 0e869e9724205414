"""Send a compact frame in the usual case: its arrays are in place and its streams are idle.

A small copy takes a GPU six microseconds, and each Python call before it shows in its
latency. So this one function spells out what `Connection.run`, `Protocol.submit_compact` and
`Ring.send` would do between them, and must change whenever those do.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from time import perf_counter

from gpuferry._session.connection import Connection
from gpuferry._session.protocol import Pending
from gpuferry._shared.compact import DESCRIBED, Bytes
from gpuferry._shared.ring import (
    PREFIX,
    PREVIEW_BYTES,
    PREVIEWED,
    PREVIEWED_PREPARED,
    REQUEST_BYTES,
    REQUESTS_WRITTEN,
    request_layout,
)
from gpuferry._sides import Held
from gpuferry._streams.ordering import IdleTest


@lru_cache(maxsize=256)
def _layout(body_bytes: int) -> tuple[Callable[..., None], int, int]:
    """What packs a request of the ring's with such a body, its frame's size, and its own."""
    request = request_layout(body_bytes)
    return request.pack_into, request.size - PREFIX.size, request.size + 7 & -8


def quick_send(
    connection: Connection,
    transfer: Pending,
    body: bytes,
    rest: Sequence[Bytes],
    held: Sequence[Held],
    idle_tests: Sequence[IdleTest],
    or_busy: bool,
    prepared: int,
) -> bool:
    """The frame has `body` after its head, and then the parts in `rest`.

    `prepared` is the number of the prepared transfer that it starts, or 0.
    With `or_busy`, a stream passes its test unless it is capturing a graph.
    Returns False, having sent nothing, if a test fails or the frame cannot go at once.
    """
    protocol = connection.protocol
    if ring := None if rest or protocol.serving_thread else connection.carrier.ring:
        (pack_into, size, length), number = _layout(len(body)), next(protocol.numbers)
        if idle_tests and length <= PREVIEW_BYTES:
            # The daemon can now make its checks while we make ours. This needs no step, since it
            # launches nothing until the same bytes come as a request.
            if not prepared:
                pack_into(ring.preview, 0, size, ring.socket_frames or 0, DESCRIBED, number, body)
            ring.words[PREVIEWED_PREPARED], ring.words[PREVIEWED] = prepared, number
    for it in held:
        if not it.arrays.at_rest(it.part):
            return False
    for current_stream, is_idle in idle_tests:
        if (stream := current_stream()) is None or not is_idle(stream, or_busy):
            return False
    if not ring:
        return connection.run(protocol.submit_compact, transfer, body, rest, wake=False)
    try:
        with connection.lock:
            if connection.in_step or connection.interrupted:
                return False
            try:
                connection.in_step = True
                transfers, follows = protocol.transfers, ring.socket_frames
                full = protocol.queued or len(transfers) >= protocol.max_in_flight
                if full or protocol.lost or follows is None:
                    return False
                if ring.written + length > ring.limit and not ring.make_room(length):
                    return False
                at = ring.written % REQUEST_BYTES
                pack_into(ring.requests, at, size, follows, DESCRIBED, number, body)
                ring.words[REQUESTS_WRITTEN] = ring.written = ring.written + length
                ring.wake_daemon()
                transfer.number, transfer.sent, transfers[number] = number, perf_counter(), transfer
                transfer.frame = body
                return True
            except BaseException:
                # A method shared with `run` would not do, since Python can be interrupted again as
                # it enters one, before this has been noted.
                connection.interrupted = True
                connection.carrier.abort()
                raise
            finally:
                connection.in_step = False
    finally:
        if connection.put_off:
            connection.do_what_was_put_off()
