"""Coverage-guided fuzzing of what we parse: `python -m tests.fuzz TARGET [libFuzzer's options]`."""

import asyncio
import socket
import struct
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np
from google.protobuf.message import DecodeError

with atheris.instrument_imports(include=["gpuferry", "gpuferryd"]):
    from gpuferry.errors import Error
    from gpuferry.forms import checked_form
    from gpuferry.framing import FrameSocket, framed
    from gpuferry.v1 import ferry_pb2, memory_pb2, peer_pb2
    from gpuferryd.core import tokens
    from gpuferryd.core.device import Mapping
    from gpuferryd.core.effort import Effort
    from gpuferryd.core.planner import make_plan, plan_answer
    from gpuferryd.core.polling import Poller
    from gpuferryd.core.regions import Part, Parts
    from gpuferryd.settings import Settings
    from gpuferryd.transports.link.link import Link
    from gpuferryd.transports.rdma import work
    from gpuferryd.transports.rdma.fabric import Fabric

LIMITS, SIZE, FIRST = Settings(max_pieces=2000, transports="tcp"), 960, 1 << 20


def region(number):
    """Two parts, far apart: one row-major, and one transposed."""
    parts, device = [], object()
    for position, strides in enumerate([(), (2, 12, 96)]):
        mapping = Mapping(device, FIRST * (2 * number + position + 1), SIZE)
        form = checked_form("float16", (6, 8, 10), strides)
        parts.append(Part(position, memory_pb2.Part(), form, mapping, 0, mapping.address))
    return Parts(number, parts)


REGIONS = region(0), region(1)


def check(cuts, written):
    """Every byte lies in a part, and none is written twice."""
    addresses, edges = zip(*(cut.expand() for cut in cuts), strict=True)
    starts, sizes = np.concatenate(addresses), np.concatenate([np.diff(it) for it in edges])
    assert (sizes > 0).all()
    assert ((starts >= FIRST) & (starts % FIRST + sizes <= SIZE)).all()
    order = starts.argsort()
    assert not written or (starts[order][1:] >= (starts + sizes)[order][:-1]).all()


def selections(data):
    message = ferry_pb2.Transfer.FromString(data)
    count = min(len(message.sources), len(message.destinations))
    sides = (
        [(REGIONS[it.region % 2], it) for it in side[:count]]
        for side in (message.sources, message.destinations)
    )
    if plan := make_plan(*sides, LIMITS, Effort(lambda: None)):
        assert plan.source.nbytes == plan.destination.nbytes
        for layout in plan.source, plan.destination:
            check([layout.cut(0, layout.nbytes)], layout is plan.destination)


def offers(data):
    offer = peer_pb2.Offer.FromString(data)
    half = plan_answer([REGIONS[0]] * len(offer.steps), offer, LIMITS, Effort(lambda: None))
    if half.nbytes:
        check([cut for _, cut in half.cuts(0, half.nbytes)], offer.put)


def token(data):
    with suppress(UnicodeError):
        tokens._parse(data.decode())


def envelope(data):
    """However the bytes are cut up, the frames are the same."""
    expected, at = [], 0
    while at + 4 <= len(data) and at + 4 + (size := struct.unpack_from("<I", data, at)[0]) <= len(
        data
    ):
        expected.append(data[at + 4 : (at := at + 4 + size)])
    ours, theirs = socket.socketpair()
    with ours, theirs:
        frames, found, step = FrameSocket(ours, 1 << 16), [], 1 + sum(data[-1:])
        for at in range(0, len(data), step):
            theirs.send(data[at : at + step])
            found += frames.read()
        assert found == expected


def link(data):
    async def feed():
        poller, terms = Poller(0), peer_pb2.Terms(sockets=1, timeout=1)
        made = Link("", terms, False, LIMITS, poller, Fabric(LIMITS, poller))
        made.on_offer = lambda *_: None
        for piece in data[: len(data) // 2], data[len(data) // 2 :]:
            made.data_received(piece)
        made.close("")

    LOOP.run_until_complete(feed())
    grant = peer_pb2.PeerMessage.FromString(data[8:]).grant
    assert work.read_grant(grant).edges[-1] == grant.end - grant.begin


def seeds():
    array = {"array": {"packed16": b"\1\0\3\0"}}
    spans = {
        "offsets": {"values": [0, 16, 32, 48]},
        "lengths": {"values": [8]},
        "parts": {"values": [0]},
    }
    sides = [
        {"index": [array, {"ellipsis": True}, {"slice": {"stop": 4, "step": 2}}]},
        {"spans": spans},
    ]
    for side in sides:
        yield ferry_pb2.Transfer(sources=[side], destinations=[{**side, "region": 1}])
        yield peer_pb2.Offer(
            put=True, steps=[{"selection": side, "parts": [1], "orders": [b"\2\0\1"]}]
        )
    grant = {"end": 4, "addresses": bytes(8), "sizes": b"\4\0\0\0", "keys": bytes(4)}
    message = peer_pb2.PeerMessage(id=1, grant=grant).SerializeToString()
    yield struct.pack("<II", len(message), 0) + message
    yield framed(b"one") + framed(bytes(5000))
    yield b"gf1.0123456789ab.6162.7." + b"x" * 24


LOOP = asyncio.new_event_loop()
TARGETS = {it.__name__: it for it in (envelope, token, selections, offers, link)}

if __name__ == "__main__":
    target = TARGETS[sys.argv[1]]

    def attempt(data):
        with suppress(Error, DecodeError):
            target(data)

    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(
                seed if isinstance(seed, bytes) else seed.SerializeToString()
            )
        atheris.Setup([sys.argv[0], corpus, *sys.argv[2:]], attempt)
        atheris.Fuzz()
