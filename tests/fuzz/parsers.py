"""Each parser alone, with what must hold of anything that it accepts."""

import asyncio
import json
import math
import socket
import struct
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
from google.protobuf.message import DecodeError

from gpuferry._checkpoints import finding, header
from gpuferry._shared.array_spec import checked_spec
from gpuferry._shared.framing import FrameSocket, framed
from gpuferry._shared.tokens import is_lease
from gpuferry.errors import Error
from gpuferry.v1 import ferry_pb2, peer_pb2
from gpuferry.v1.local_pb2 import Request
from gpuferryd.api.offers import decode_steps
from gpuferryd.api.transfers import decode_sides
from gpuferryd.config.settings import Settings
from gpuferryd.core.leases.tokens import is_for_one_transfer
from gpuferryd.core.memory import tokens
from gpuferryd.core.memory.device import Mapping
from gpuferryd.core.memory.regions import Part, RegionShape
from gpuferryd.core.planning.plan import ScatterList
from gpuferryd.core.planning.planner import plan_local, plan_target
from gpuferryd.core.restarts.identities import seconds_to_wait
from gpuferryd.runtime import scanning
from gpuferryd.runtime.checks import CheckBudget
from gpuferryd.transports.link import handshake
from gpuferryd.transports.rdma import work
from gpuferryd.transports.tcp.stream import Stream

LIMITS, SIZE, FIRST = Settings(max_pieces=2000, transports="tcp"), 960, 1 << 20


def region(number):
    """Two parts, far apart: one row-major, and one transposed."""
    parts, device = [], mock.NonCallableMock(["addressable"], addressable=True)
    for position, strides in enumerate([(), (2, 12, 96)]):
        mapping = Mapping(device, FIRST * (2 * number + position + 1), SIZE)
        spec = checked_spec("float16", (6, 8, 10), strides)
        parts.append(Part(position, "", spec, mapping, 0, mapping.address))
    return RegionShape(parts)


REGIONS = region(0), region(1)


def check(scatter_lists, written):
    """Every byte lies in a part, and none is written twice."""
    addresses, edges = zip(*(scatter_list.expand() for scatter_list in scatter_lists), strict=True)
    starts, sizes = np.concatenate(addresses), np.concatenate([np.diff(it) for it in edges])
    assert (sizes > 0).all()
    assert ((starts >= FIRST) & (starts % FIRST + sizes <= SIZE)).all()
    order = starts.argsort()
    assert not written or (starts[order][1:] >= (starts + sizes)[order][:-1]).all()


def selections(data):
    message = ferry_pb2.Transfer.FromString(data)
    budget = CheckBudget(limit=math.inf)
    sides = (
        [(REGIONS[it.region % 2], it) for it in side]
        for side in decode_sides(message, LIMITS, budget)
    )
    plan = plan_local(*sides, LIMITS, budget)
    assert plan.source.nbytes == plan.destination.nbytes
    for side in (plan.source, plan.destination) if plan.source.nbytes else ():
        check([side.layout.scatter_list(0, side.nbytes)], side is plan.destination)


def offers(data):
    offer, budget = peer_pb2.Offer.FromString(data), CheckBudget(limit=math.inf)
    steps = decode_steps(offer, LIMITS, budget)
    side = plan_target([REGIONS[0]] * len(steps), steps, offer.put, LIMITS, budget)
    if side.nbytes:
        check([pieces for _, pieces in side.scatter_lists(0, side.nbytes)], offer.put)


def token(data):
    """The quick looks at a token agree with its fields."""
    with suppress(UnicodeError):
        leased = is_lease(text := data.decode())
        region = tokens.parse(text)[2]
        assert leased == (len(region) == 20 and region[0] == "2")
        assert not leased or is_for_one_transfer(text) == (region[5] == "1")
        assert 0 <= seconds_to_wait(text) < 10_000


def frames_in(data):
    frames, at = [], 0
    while (end := at + 4 + int.from_bytes(data[at : at + 4], "little")) <= len(data):
        frames.append(data[at + 4 : (at := end)])
    return frames


def envelope(data):
    """However the bytes are cut up, the frames are the same."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        frames, found, step = FrameSocket(ours, 1 << 16), [], 1 + sum(data[-1:])
        for at in range(0, len(data), step):
            theirs.send(data[at : at + step])
            found += frames.read()
        assert found == frames_in(data)


def scan(data):
    """Whatever protobuf decodes is scanned too, and takes no less than its size."""
    message = Request.FromString(data)
    size = scanning.decoded_size(Request.DESCRIPTOR, data, LIMITS, CheckBudget(limit=math.inf))
    assert size >= message.ByteSize()


def garbled_scan(data):
    scanning.leading_number(data, (2, 1, 1))
    with suppress(DecodeError):
        scanning.decoded_size(Request.DESCRIPTOR, data, LIMITS, CheckBudget(limit=math.inf))
    scan(data)


def grant(data):
    message = peer_pb2.Grant.FromString(data)
    assert work.read_grant(message).edges[-1] == message.end - message.begin


def hello(data):
    """Nothing gets in without the secret."""
    ours, theirs = socket.socketpair()
    with ours, theirs, suppress(ConnectionError):
        ours.setblocking(False)
        theirs.sendall(data[8:])
        theirs.shutdown(socket.SHUT_WR)
        asyncio.run(handshake.answer(ours, data[:8], {bytes(16): b"secret"}.get))
        raise AssertionError("it was let in")


def window(data):
    """Only the granted window is taken, and no byte lands outside it."""
    memory, granted = np.zeros(64, np.uint8), np.r_[3:10, 20:21, 40:60]
    scatter_lists = [
        ScatterList(memory.ctypes.data + at, size) for at, size in ((3, 7), (20, 1), (40, 20))
    ]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        theirs = socket.create_connection(listener.getsockname())
        stream = Stream(listener.accept()[0], timeout=5)
    with theirs:
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        try:
            stream.receive(7, scatter_lists)
        except ConnectionError:
            assert len(data) < 36 or data[:8] != struct.pack("<Q", 7)
        else:
            assert struct.pack("<Q", 7) + memory[granted].tobytes() == data[:36]
        stream.close()
    assert not np.delete(memory, granted).any()


def checkpoint(data):
    """It takes a header's JSON and then the tensors' bytes, so that the length keeps step."""
    text, _, rest = data.partition(b"\0")
    for file in data, len(text).to_bytes(8, "little") + text + rest:
        with suppress(Error):
            found = header.read_header(lambda count, at: file[at : at + count], len(file))
            end = 8 + int.from_bytes(file[:8], "little")
            for tensor in found.tensors:
                assert tensor.offset == end
                end += tensor.spec.nbytes
            assert end == len(file)


def index(data):
    """It names only files within its own folder, and opens none of them."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.safetensors.index.json").write_bytes(data)
        for shard in finding.find_shards(Path(folder)):
            assert ".." not in shard.relative_to(folder).parts


_HEADER, _ = header.write_header(
    {"a": checked_spec("float16", (2, 3)), "b": checked_spec("float4_e2m1fn_x2", (4,))}, {"k": "v"}
)
SIDES = [
    {
        "index": [
            {"array": {"packed16": b"\1\0\3\0"}},
            {"ellipsis": True},
            {"slice": {"stop": 4, "step": 2}},
        ]
    },
    {
        "spans": {
            "offsets": {"values": [0, 16, 32, 48]},
            "lengths": {"values": [8]},
            "parts": {"values": [0]},
        }
    },
]
_TRANSFERS = [ferry_pb2.Transfer(sources=[it], destinations=[{**it, "region": 1}]) for it in SIDES]
_OFFERS = [
    peer_pb2.Offer(put=True, steps=[{"selection": it, "parts": [1], "orders": [b"\2\0\1"]}])
    for it in SIDES
]
_GRANT = peer_pb2.Grant(end=4, addresses=bytes(8), sizes=b"\4\0\0\0", keys=bytes(4))
_TOKENS = (
    b"gf1.0123456789ab.6162.7.",
    b"gf1.2123456789ab..123456.",
    b"gf1.0123456789ab..2%019d." % 1,
)

#: A function, the kind of message that it takes, which may be `json`, and examples.
TARGETS = {
    "envelope": (envelope, None, [framed(b"one") + framed(b"\xff" * 5000)]),
    "token": (token, None, [it + b"x" * 24 for it in _TOKENS]),
    "selections": (selections, ferry_pb2.Transfer, [it.SerializeToString() for it in _TRANSFERS]),
    "offers": (offers, peer_pb2.Offer, [it.SerializeToString() for it in _OFFERS]),
    "scan": (
        garbled_scan,
        Request,
        [Request(put={"transfer": it}).SerializeToString() for it in _TRANSFERS],
    ),
    "grant": (grant, peer_pb2.Grant, [_GRANT.SerializeToString()]),
    "checkpoint": (checkpoint, json, [_HEADER[8:] + bytes(17)]),
    "index": (index, json, [b'{"metadata": {}, "weight_map": {"a": "one", "b": "in/two"}}']),
    "hello": (hello, None, [b"gpuferry" + bytes(69)]),
    "window": (window, None, [struct.pack("<Q", 7) + b"x" * 30]),
}
