"""A whole daemon in this process, fed by a client or a peer.

Whatever they say, it meets no internal error, releases all that they held, and leaves a
bystander's memory alone. It neither listens on the network nor dials, and has a GPU only behind a
ring.
"""

import asyncio
import ctypes
import itertools
import logging
import mmap
import socket
import struct
import tempfile
from contextlib import suppress
from functools import cache
from unittest import mock

import numpy as np

from gpuferry._shared import compact, ring
from gpuferry._shared.array_spec import checked_spec
from gpuferry._shared.framing import framed
from gpuferry._shared.packing import Wanted
from gpuferry.errors import Unavailable
from gpuferry.v1 import ferry_pb2, peer_pb2
from gpuferry.v1.local_pb2 import Request
from gpuferryd import main
from gpuferryd.config.settings import Settings
from gpuferryd.core.clients.outbox import Outbox
from gpuferryd.core.leases.lease import LeaseTerms
from gpuferryd.core.leases.owners import _Owned, checked
from gpuferryd.core.memory.tokens import Rights
from gpuferryd.core.planning.selection import Selection
from gpuferryd.core.planning.views import Positions
from gpuferryd.runtime.checks import CheckBudget
from gpuferryd.transports.link.compact import OFFER
from gpuferryd.transports.staging.eager import Payload
from tests.fuzz.parsers import SIDES, frames_in
from tests.support.raw import memfd

#: Stands for a live token of the region that may be written, which is the third.
TOKEN, SHAPE = "gf1.000000000000..3." + "t" * 24, (6, 8, 10)
#: The same for a lease of rows 4 and 1 of the fourth region. No other row may ever be written.
LEASE = f"gf1.000000000000..2{1:019}." + "t" * 24
BYSTANDER = 1000
LOOP = asyncio.new_event_loop()


class Daemon(logging.Handler):
    def __init__(self):
        super().__init__(logging.ERROR)
        self.failures, self.folder = [], tempfile.TemporaryDirectory()
        logging.getLogger().addHandler(self)

    def emit(self, record):
        self.failures.append(self.format(record))

    async def start(self, with_gpu):
        limits = {"client_allocated_bytes": 1 << 20, "max_pieces": 2000, "spin_seconds": 0}
        settings = Settings(run_dir=self.folder.name, transports="local,tcp", **limits)
        if with_gpu:
            import tests.conftest  # noqa: F401  It installs the stand-in, if there is no real one.
        else:
            main._find_gpus = mock.Mock(return_value=([], "this daemon uses none"))
        main.Dialer.peer_at = mock.Mock(side_effect=Unavailable("this daemon does not dial"))
        main.Doctor.run = mock.AsyncMock(return_value=ferry_pb2.DiagnoseResponse())
        with (
            mock.patch.object(main, "Status", wraps=main.Status) as report,
            mock.patch.object(main, "LeaseCalls", wraps=main.LeaseCalls) as leases,
            mock.patch.object(main, "KeptCalls", wraps=main.KeptCalls) as kept,
        ):
            self.serving = asyncio.create_task(main._serve(settings, int))
            while not report.called:
                await asyncio.sleep(0.01)
        self.node, _, _, self.accepter, _ = report.call_args.args
        self.registry, self.leases = self.node.registry, leases.call_args.args[1]
        self.kept = kept.call_args.args[1]
        self.registry.tokens.boot = "000000000000"
        self.owner = self.node.attach("", b"", self.node.tenants["default"], Outbox())
        self.bystander = (await self.allocate(BYSTANDER)).own.shape.parts[0]

    async def allocate(self, number):
        self.registry._numbers = itertools.count(number)
        return await self.registry.allocate(
            self.owner, [Wanted("", checked_spec("uint8", SHAPE), "cpu")]
        )

    async def endure(self, conversation):
        region, leased = await self.allocate(3), await self.allocate(4)
        rows = Selection(4, "", None, [Positions(np.array([4, 1]))])
        terms = checked(leased.own.shape, LeaseTerms(rows, True, 2, 60), CheckBudget())
        self.leases._lease_tokens._serials = itertools.count(1)
        self.owner.state(_Owned).ends.clear()
        with mock.patch("secrets.token_urlsafe", return_value="t" * 24):
            self.registry.tokens.share(
                region, self.owner.budgets.tokens, Rights(True, True, 60), self.owner.naming
            )
            assert self.leases.grant(self.owner, 1, terms, b"") == LEASE
        self.registry._numbers = (number for number in itertools.count(1) if number not in (3, 4))
        async with asyncio.timeout(20):
            await conversation
            while len(self.node.clients) > 1:
                await asyncio.sleep(0)
            for tenant, name in list(self.kept.by_name):
                self.kept.drop(tenant, name)
            memory = ctypes.string_at(leased.own.shape.parts[0].address, 480)
            assert not any(memory[:80] + memory[160:320] + memory[400:])
            self.registry.close(self.owner, [3, 4], Unavailable("it is over"))
            await asyncio.gather(*self.owner.closing.values())
            while len(self.registry.mappings) > 1:
                await asyncio.sleep(0.0002)
        assert not self.failures, self.failures[0]
        assert self.owner.budgets.tokens.used == self.owner.budgets.unread_bytes.used == 0
        assert not any(ctypes.string_at(self.bystander.address, self.bystander.span))

    async def as_client(self, data):
        with socket.socket(socket.AF_UNIX) as sock:
            while sock.connect_ex(f"{self.folder.name}/local.sock"):
                await asyncio.sleep(0.01)
            sock.setblocking(False)
            for regions, opening in enumerate(OPENINGS, start=3):
                await LOOP.sock_sendall(sock, opening)
                while sum(len(it.regions) for it in self.node.clients.values()) <= regions:
                    await asyncio.sleep(0.0002)
            await LOOP.sock_sendall(sock, data)
            for _ in range(3):
                await asyncio.sleep(0.0002)

    async def through_a_ring(self, data):
        """Each frame goes into the ring, but one that begins with 255 scribbles on it."""
        with socket.socket(socket.AF_UNIX) as sock, memfd(ring.SIZE) as file:
            while sock.connect_ex(f"{self.folder.name}/local.sock"):
                await asyncio.sleep(0.01)
            sock.setblocking(False)
            memory, written = np.frombuffer(mmap.mmap(file.fileno(), ring.SIZE), np.uint8), 0
            words, answers = memory[: ring.HEADER_BYTES].view("<u8"), b""
            for sent, call in enumerate(RING_OPENING, start=1):
                socket.send_fds(
                    sock, [_frames({"id": sent, **call})], [file.fileno()] * (sent == 2)
                )
                while len(frames_in(answers)) < sent:
                    answers += await LOOP.sock_recv(sock, 1 << 16)
            for frame in frames_in(data):
                if frame[:1] == b"\xff":
                    at, record = int.from_bytes(frame[1:3], "little") * 8, frame[3:]
                else:
                    record = ring.PREFIX.pack(len(frame), sent) + frame + bytes(-len(frame) % 8)
                    at, written = ring.REQUESTS_AT + written, written + len(record)
                memory[at : at + len(record)] = np.frombuffer(record, np.uint8)
                if frame[:1] != b"\xff":
                    words[ring.REQUESTS_WRITTEN] = written
                with suppress(ConnectionError):
                    sock.send(framed(compact.DOORBELL))
                # Only a request that finds no copy running is launched early.
                for _ in range(20):
                    await asyncio.sleep(0.0002)
                    if not any(it.transfers for it in self.node.clients.values()):
                        break

    async def as_peer(self, data):
        asked = peer_pb2.ConnectRequest(versions=[1], terms={"sockets": 1, "timeout": 60})
        link = self.accepter.links[self.accepter.connect(asked).link]
        for frame in frames_in(data):
            if frame[:1] == b"\0" and not link.lost:  # Compact, as on the eager socket.
                link._hear_eager(frame, Payload(b"x" * 32 * (frame[1:2] in b"\1\5")))
                continue
            payload = b"x" * 32 * (b"\x08\x01\x10" in frame)  # If it looks like a put.
            payload = b"x" * 160 if b"\x08\x01\x10\xa0\x01" in frame else payload
            sent = struct.pack("<II", len(frame), len(payload)) + frame + payload
            link.data_received(sent[: (cut := sum(frame) % len(sent))])
            link.data_received(sent[cut:])
            for _ in range(5):
                await asyncio.sleep(0)
        link.close("it is over")
        while link.exchanges:
            await asyncio.sleep(0)


@cache
def running(with_gpu=False):
    LOOP.run_until_complete((daemon := Daemon()).start(with_gpu))
    return daemon


def client(data):
    LOOP.run_until_complete(running().endure(running().as_client(data)))


def ring_client(data):
    LOOP.run_until_complete(running(True).endure(running(True).through_a_ring(data)))


def peer(data):
    LOOP.run_until_complete(running().endure(running().as_peer(data)))


def _frames(*calls):
    return b"".join(framed(Request(**call).SerializeToString()) for call in calls)


def _messages(*messages):
    return b"".join(framed(peer_pb2.PeerMessage(id=1, **it).SerializeToString()) for it in messages)


_ALLOCATE, _FILL = {"allocate": {"shape": SHAPE}}, {"write": {"region": 1, "data": b"x" * 480}}
OPENINGS = _frames({"attach": {"push": True}}, _ALLOCATE), _frames(_FILL, _ALLOCATE)
_PIECE = {"length": 8, "region": 1, "token": TOKEN}
_PART = {"name": "a", "dtype": "int8", "shape": [2]}
_HELD = {"id": 1, "piece": _PIECE, "held": True, "timeout": 1.5, "notify": b"n", "priority": 1}
_TWO_ROWS, _LEASED = {"region": 1, "index": [{"array": {"values": [0, 2]}}]}, {"token": LEASE}
_CALLS = [
    compact.REQUEST.pack(compact.REQUEST_BODY.size, 1, 1, 8, 1, 0, 0, 2, 0, 8),
    compact.REQUEST.pack(compact.REQUEST_BODY.size + len(TOKEN), 0, 1, 8, 1, 0, 0, 0, 0, 8)
    + TOKEN.encode(),
    *(
        framed(compact.HEAD.pack(compact.DESCRIBED, 1) + compact.description(fields) + values)
        for fields, values in (
            (compact.PIECE_FIELDS.pack(1, 1, 0, 2, 0), 2 * compact.PIECE_VALUES.pack(0, 8)),
            (
                compact.INDEXED_FIELDS.pack(5, 1, 2, 4, 8, 4, 8) + 2 * compact.pack_form([-1]),
                bytes(16),
            ),
        )
    ),
    _frames(
        {
            "id": 1,
            "prepare": {"transfer": {"sources": [{"region": 1}], "destinations": [{"region": 2}]}},
        },
        {"get": {"transfer": {"id": 1, "prepared": 1}}},
        {"release": {"prepared": 1}},
    ),
    _frames(
        {"put": {"transfer": _HELD}},
        {"get": {"transfer": {"id": 2, "piece": _PIECE, "after": [1], "ready": [{"slot": 1}]}}},
        {"id": 1, "wait": {"id": 2, "timeout": 0.5}},
        {"start": {"id": 1}},
        {"cancel": {"id": 2}},
        {"signal_end": {"id": 1, "signal": {"value": 1}}},
    ),
    _frames(
        {"id": 1, "share": {"region": 1, "read": True, "ttl": 2.5}},
        {"id": 2, "open": {"token": TOKEN}},
        {"id": 3, "notify": {"token": TOKEN, "payload": b"n"}},
        {"id": 4, "revoke": {"region": 1, "token": TOKEN}},
        {"id": 5, "receive": {"region": 1, "timeout": 0.5}},
        {"acknowledge": {"region": 1, "count": 1}},
    ),
    _frames(
        {"id": 1, "read": {"region": 1, "offset": 3, "length": 5}},
        {"id": 2, "close": {"region": 1}},
        {"id": 3, "deposit": {"bundle": 1, "discard": True}},
        {"id": 4, "share_window": {"bundle": 1}},
        {"id": 5, "detach": {}},
    ),
    _frames(
        {
            "id": 1,
            "register": {
                "placements": [{"part": {"name": "a", "dtype": "int8", "shape": [0, 2]}}],
            },
        },
        {"id": 2, "register": {"memories": [{"gpu": "g", "cuda_vmm": {"chunks": [{"size": 1}]}}]}},
    ),
    _frames(
        {"id": 1, "keep": {"region": 1, "name": "a", "ttl": 2.5}},
        {"id": 2, "kept": {"name": "a"}},
        {"id": 3, "keep": {"region": 2, "name": "a", "memories": [{"memfd": 0}], "serial": 1}},
        {"id": 4, "regions": {}},
        {"id": 5, "drop": {"name": "a"}},
        {"id": 6, "allocate": {"parts": [_PART, {**_PART, "name": "b", "tied_to": 0}]}},
        {"id": 7, "restore": {"tokens": [{"token": TOKEN, "share": {"region": 1}}]}},
    ),
    _frames(
        {"id": 1, "lease": {"id": 1, "selection": _TWO_ROWS, "write": True, "timeout": 0.5}},
        {"id": 2, "wait": {"lease": 1, "timeout": 0.5}},
        {"id": 3, "cancel": {"lease": 1}},
        {"id": 4, "open": {"token": LEASE}},
        {"put": {"transfer": {"id": 1, "sources": [_TWO_ROWS], "destinations": [_LEASED]}}},
        {"put": {"transfer": {"id": 2, "piece": {**_PIECE, "token": LEASE}, "label": "a"}}},
        {"id": 5, "hold": {"token": LEASE, "error": {"code": 14}}},
        {"id": 6, "transfers": {"states": ["refused"], "limit": 2}},
    ),
    *(
        _frames({"put": {"transfer": {"id": 1, "sources": [near], "destinations": [far]}}})
        for near, far in (({**it, "region": 1}, {**it, "token": TOKEN}) for it in SIDES)
    ),
]
RING_OPENING = [
    {"attach": {"push": True}},
    {"deposit": {"bundle": 1, "count": 1}},
    {"share_ring": {"bundle": 1}},
    *[{"allocate": {"shape": SHAPE, "device": "cuda:0"}}] * 2,
    {"prepare": {"transfer": {"sources": [{"region": 1}], "destinations": [{"region": 2}]}}},
]
_FORM, _ROWS = compact.pack_form([-1]), struct.pack("<2q", 0, 2)
#: Each kind of description, with its token and its values.
_DESCRIBED = [
    (compact.PIECE_FIELDS.pack(1, 1, 0, 2, 0), "", 2 * compact.PIECE_VALUES.pack(0, 8)),
    (compact.PIECE_FIELDS.pack(1, 1, 0, 0, 0), TOKEN, 2 * compact.PIECE_VALUES.pack(0, 8)),
    (compact.PREPARED_FIELDS.pack(compact.PREPARED, 1), "", b""),
    (compact.INDEXED_FIELDS.pack(5, 1, 2, 4, 8, 4, 8) + 2 * _FORM, "", 2 * _ROWS),
    (compact.INDEXED_FIELDS.pack(9, 1, 0, 4, 8, 4, 8) + 2 * _FORM, TOKEN, 2 * _ROWS + b"n\1\0"),
    (compact.UNOPENED_FIELDS.pack(7, 1, 4, 8, len(LEASE)) + _FORM, "", _ROWS + LEASE.encode()),
]
# A description gets its template at once, but a prepared transfer its replay only later.
_REPEATS = [
    b"".join(
        framed(head + compact.description(fields, token.encode()) + values)
        for head in (
            compact.HEAD.pack(compact.DESCRIBED, it) for it in range(1, 4 if values else 8)
        )
    )
    for fields, token, values in _DESCRIBED
]
_SCRIBBLES = [
    framed(b"\xff" + struct.pack("<HQ", word, 1))
    for word in (ring.REQUESTS_WRITTEN, ring.CLIENT_SLEEPS, ring.AWAITED, ring.PREVIEWED)
]
_IN_RING = [*_REPEATS, *(a + b for a, b in zip(_REPEATS, _SCRIBBLES, strict=False)), *_CALLS[5:7]]
_OFFER = {"nbytes": 32, "token": TOKEN, "client": 1}
_STEPS = [{"selection": {**it, "token": TOKEN}, "parts": [0], "orders": [b""]} for it in SIDES]
_INDEXED = {"form": compact.pack_form([-1]), "indices": bytes(8), "width": 8}
_NAMES = f"{TOKEN}\0".encode()
_EXPECTED = {"token": LEASE, "parts": [{"count": 1, "dtype": "uint8", "shape": [2, 8, 10]}]}
_OFFERS = [
    *(
        _messages(
            {"lease": {"token": LEASE, "event": 1, "client": 1}},
            {"offer": {"put": True, "eager": True, "nbytes": 160, "label": "a", **side}},
            {"lease": {"token": LEASE, "event": 4, "error": {"code": 14}}},
        )
        for side in (
            {"expected": _EXPECTED},
            {"token": LEASE},
            {"steps": [{"selection": _LEASED, "parts": [0], "orders": [b"\1\0\2"]}]},
        )
    ),
    *(framed(OFFER.pack(put, 1, 1, 32, 0, 8) + _NAMES) for put in (0, 1)),
    framed(OFFER.pack(5, 1, 1, 32, 12, 8) + b"\2" + bytes(12) + b"\0\0\1\0\2\0\3\0" + _NAMES),
    _messages(
        {"offer": {**_OFFER, "eager": True, "indexed": _INDEXED, "notify": b"n"}}, {"cue": 3}
    ),
    _messages(
        {"offer": {"nbytes": 32, "eager": True, "steps": _STEPS[:1], "plan": 1}}, {"forget": 1}
    ),
    _messages({"offer": {**_OFFER, "put": True, "eager": True, "notify": b"n"}}),
    _messages({"offer": _OFFER}, {"grant": {"end": 8, "berth": 1}}, {"cue": peer_pb2.CUE_COMMIT}),
    _messages({"offer": {**_OFFER, "put": True, "held": True}}, {"cue": 1}, {"broken": 1}),
    *(_messages({"offer": {"nbytes": 32, "eager": True, "steps": [it]}}) for it in _STEPS),
]
TARGETS = {
    "client": (client, Request, _CALLS + _REPEATS),
    "ring": (ring_client, Request, _IN_RING),
    "peer": (peer, peer_pb2.PeerMessage, _OFFERS),
}
