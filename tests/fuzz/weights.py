"""What publishers and subscribers of weights read from one another."""

import math
import threading
import zlib
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import numpy as np
from google.protobuf.message import DecodeError

from gpuferry._shared.framing import framed
from gpuferry.errors import Error
from gpuferry.v1 import weights_pb2 as pb
from gpuferry.weights import _deltas, _manifests
from gpuferry.weights._buffers import Buffer, HostAccess
from gpuferry.weights._fetching import Fetcher
from gpuferry.weights._layout import Layout, packed
from gpuferry.weights._resharding import Catalog, pieces_of
from gpuferry.weights._subscription import Subscription, Surroundings
from gpuferry.weights._tracker import Tracker
from tests.fuzz.parsers import frames_in

_BOXES = [
    {"names": ["a"], "dtype": "int16", "offset": [at, 0], "shape": [64, 700], "whole_shape": whole}
    for at, whole in ((0, [128, 700]), (64, []))
]
MANIFEST = pb.Manifest(publisher="p", boxes=_BOXES, delta_bytes=1 << 20)
LAYOUT = Layout(MANIFEST.boxes)


def manifest(data):
    """The pieces of each tensor that is accepted make up all of it."""
    ferry = mock.MagicMock()
    ferry.open.return_value.parts = [SimpleNamespace(name=_manifests._PART)]
    ferry.allocate_like.return_value.__enter__.return_value.read.return_value = data
    try:
        (found,) = _manifests.read_manifests(ferry, "token", "node").values()
    except DecodeError as error:
        raise AssertionError("protobuf's own error got out") from error
    catalog = Catalog([found])
    for tensor in map(catalog.tensor, catalog.names):
        pieces = pieces_of(tensor, (0,) * len(tensor.shape), tensor.shape)
        sizes = [math.prod([it.stop - it.start for it in piece.array_index]) for piece in pieces]
        assert sum(sizes) == math.prod(tensor.shape)
    layout = Layout(found.boxes, found.delta_bytes)
    assert _deltas.buffer_bytes(layout, layout.all_boxes) >= 0


def reports(data):
    """No report ends the tracker's thread. A version is published after each."""
    tracker = Tracker("p", LAYOUT, ("trainer", "cpu"), sends_deltas=True)
    for now, frame in enumerate(frames_in(data)):
        with suppress(DecodeError, zlib.error):
            tracker.hear(pb.Report.FromString(frame), now)
        tracker.replies(now)
        number = next(tracker.numbers)
        if now % 3 == 0:
            tracker.publish(tracker.take_snapshot() or tracker.add_snapshot(number, "t"), now)
        tracker.tick(now)
        tracker.replies(now)


class Region(np.ndarray):
    """Host memory with as much of a region as a buffer needs."""

    parts = (SimpleNamespace(device="cpu"),)
    share = close = keep = lambda *_: "token"

    def spans(self, offsets, sizes):
        assert ((offsets >= 0) & (sizes >= 0)).all()
        return [self[at : at + size] for at, size in zip(offsets, sizes, strict=True)]


def region(nbytes):
    return np.zeros(nbytes, np.uint8).view(Region)


def get(sources, destinations, **_):
    for source, destination in zip(sources, destinations, strict=True):
        if len(source) != len(destination):
            raise Error("outside the region")
        destination[:] = source
    return mock.NonCallableMock(["wait"])


def replies(data):
    """No reply ends the subscriber's thread, which runs `hear`."""
    ferry = mock.NonCallableMock(get=get, open=lambda _: region(1 << 18))
    ferry.allocate_like, ferry.kept = lambda it, _: region(it.size), lambda _: region(1 << 18)
    work, mailbox = [], mock.NonCallableMock(token="inbox")
    pool = mock.NonCallableMock(submit=work.append)
    around = Surroundings(ferry, threading.Condition(), mailbox, pool, Fetcher(ferry), "node", "")
    subscription = Subscription(around, "title", MANIFEST, 3)
    for frame in frames_in(data):
        subscription.hear(pb.Reply.FromString(frame))
        while work:
            with mock.patch("time.sleep"):
                work.pop(0)()
        if subscription.is_ready:
            subscription.hold()


def deltas(data):
    """Whatever a relay's deltas hold, only the chunk that was ordered changes."""
    size, chunk = _deltas.buffer_bytes(LAYOUT, 3), len(data) % len(LAYOUT.chunk_boxes)
    theirs = {"deltas": region(size), "values": region(1 << 18)}
    theirs["deltas"][:] = np.resize(np.frombuffer(data or b"\0", np.uint8), size)
    buffers = {it: Buffer(None, LAYOUT, 3, region(1 << 18)) for it in (1, 2)}
    buffers[3], target = Buffer(None, LAYOUT, 3, region(size)), buffers[1].region
    target[:] = 1
    order = pb.FetchOrder(chunk=chunk, target=1, base=2, deltas=3, source_boxes=packed(3))
    order.source, order.source_deltas = "values", "deltas"
    with suppress(Error):
        Fetcher(mock.NonCallableMock(get=get, open=theirs.get)).fetch(order, buffers)
    spans = LAYOUT.spans_in(chunk, 3)
    for it in target.spans(LAYOUT.placement(3).span_offsets[spans], LAYOUT.span_lengths[spans]):
        it[:] = 1
    assert (target == 1).all()
    assert not buffers[2].region.any()


def round_trip(data):
    """Each three bytes change one word, and the delta of those changes makes them again."""
    old, new, patched = (Buffer(None, LAYOUT, 3, region(1 << 18)) for _ in range(3))
    found, access = Buffer(None, LAYOUT, 3, region(1 << 16)), HostAccess(None)
    for at in range(0, len(data) - 2, 3):
        new.region[int.from_bytes(data[at : at + 2], "little")] = data[at + 2]
    _deltas.begin_encoding(found, np.array([0]))
    _deltas.encode(access, old, new, found, 0)
    if _deltas.sizes_in(found)[0] != _deltas.TOO_LARGE:
        _deltas.patch(access, old, patched, found, 0)
        assert np.array_equal(patched.region, new.region)


def _frames(kind, *messages):
    numbered = (kind(serial=at, **it) for at, it in enumerate(messages, start=1))
    return b"".join(framed(it.SerializeToString()) for it in numbered)


_TOKENS, _DONE = dict.fromkeys(range(30), "t"), dict.fromkeys(range(60), True)
_REPORTS = [
    {"inbox": node, "node": node, "boxes": packed(3), **step}
    for step in (
        {},
        {"request": 1, "version": 0, "tokens": _TOKENS},
        {"request": 1, "version": 0, "results": _DONE},
        {"request": 2, "version": 6, "results": _DONE},
        {"leaving": True},
    )
    for node in ("a", "trainer")
]
_BUFFERS = [
    {"id": it, "boxes": packed(3), "make": it > 1, "holds_deltas": it > 2} for it in (1, 2, 3)
]
_ORDER = {"id": 1, "target": 1, "source": "t", "source_boxes": packed(3)}
_ORDERS = [_ORDER, {**_ORDER, "id": 2, "source_deltas": "t", "deltas": 3, "base": 2}]
_REPLIES = [
    {"buffers": _BUFFERS, **it} for it in ({}, {"orders": _ORDERS}, {"ready": True, "pinned": [1]})
]
_WRONG_MANIFESTS = [
    pb.Manifest(boxes=[{**_BOXES[1], "offset": [0, 0], **it}])
    for it in (
        {"offset": [0]},
        {"whole_shape": [1, 2, 3]},
        {"offset": [-64, 0]},
        {"shape": [-1, -1]},
    )
]
TARGETS = {
    "manifest": (
        manifest,
        pb.Manifest,
        [b"\xff", *(it.SerializeToString() for it in (MANIFEST, *_WRONG_MANIFESTS))],
    ),
    "deltas": (deltas, None, [b"\x08\0\0\0", b"\xff" * 4 + b"\x04\0\0\0"]),
    "round-trip": (round_trip, None, [b"\0\0\1\xff\xff\2"]),
}
CONVERSATIONS = {
    "reports": (reports, pb.Report, [_frames(pb.Report, *_REPORTS)]),
    "replies": (replies, pb.Reply, [_frames(pb.Reply, *_REPLIES)]),
}
