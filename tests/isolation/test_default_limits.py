"""Each limit as it ships, reached and then passed by one, while the daemon's memory is capped."""

import os
import resource
import struct
from contextlib import ExitStack

import grpc
import numpy as np
import psutil
import pytest

import gpuferry
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1 import peer_pb2
from gpuferryd.config.settings import Settings
from tests.conftest import checked_daemon
from tests.support.hardware import Memory
from tests.support.processes import eventually
from tests.support.raw import Raw, memfd

MOST = Settings()
# The cap counts threads' stacks too, and asyncio makes more threads where there are more cores.
HEADROOM = (512 << 20) + min(32, os.cpu_count() + 4) * (8 << 20)
EMPTY = {"part": {"dtype": "uint8", "shape": [0]}}


@pytest.fixture
def daemon():
    """Past the cap it would meet a MemoryError, and log a traceback."""
    with checked_daemon() as running:
        cap = psutil.Process(running.pid).memory_info().data + HEADROOM
        resource.prlimit(running.pid, resource.RLIMIT_DATA, (cap, cap))
        yield running
        with running.connect() as ferry:
            eventually(lambda: len(ferry.status().clients) == 1, 60)
            assert ferry.allocate(1).read() == b"\0"


@pytest.fixture
def raw(daemon):
    with Raw(daemon) as client:
        yield client


def exceeding(setting):
    return pytest.raises(gpuferry.LimitExceeded, match=setting)


@pytest.mark.parametrize("form", ["index", "spans", "ragged spans"])
def test_pieces(ferry, form):
    count = MOST.max_pieces
    source, destination = Memory(count + 2, "cpu", seed=1), Memory(4 * count + 4, "cpu")
    mine, theirs = ferry.register(source.view()), ferry.register(destination.view((count + 1, 4)))

    def put(pieces):
        rows = np.arange(pieces)[::-1]
        lengths = 1 + (rows == 0) * (form == "ragged spans")
        selection = theirs[rows, 0] if form == "index" else None
        selection = selection or theirs.spans(4 * rows, 1 if form == "spans" else lengths)
        return ferry.put(mine[: lengths.sum()], selection).wait()

    with exceeding("max_pieces"):
        put(count + 1)
    assert not destination.read().any()
    assert put(count).nbytes == np.count_nonzero(destination.read()) >= count


@pytest.mark.slow
def test_parts_in_a_region_and_selections_in_a_transfer(ferry):
    count, empty = MOST.max_parts, np.zeros(0)
    with exceeding("max_parts"):
        ferry.register([empty] * (count + 1))
    assert len(ferry.register([empty] * count).parts) == count
    region = ferry.allocate((2, count + 1))
    sides = [[region[row, column] for column in range(count + 1)] for row in (0, 1)]
    with exceeding("max_parts"):
        ferry.put(*sides).wait()
    assert ferry.put(sides[0][1:], sides[1][1:]).wait().nbytes == count


def test_the_size_of_a_message(daemon, raw):
    raw.sock.sendall(struct.pack("<I", MOST.max_message_bytes + 1))
    assert "max_message_bytes" in str(raw.farewell())
    with grpc.insecure_channel(f"unix:{daemon.run_dir}/grpc.sock") as channel:
        call = channel.unary_unary("/gpuferry.v1.FerryService/Put")
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            call(bytes(MOST.max_message_bytes + 1))


def test_notifications(raw):
    def share():
        return pb.ShareResponse.FromString(raw.call(share={"region": region})).token

    region, longest = raw.allocate(1), bytes(MOST.max_notification_bytes)
    with exceeding("max_notification_bytes"):
        raw.call(notify={"token": share(), "payload": longest + b"."})
    raw.repeat(MOST.max_unread, notify={"token": (token := share())})
    with exceeding("max_unread"):
        raw.call(notify={"token": token})
    raw.call(acknowledge={"region": region, "count": MOST.max_unread})
    for _ in range(4):
        raw.repeat(1022, notify={"token": (token := share()), "payload": longest})
        with exceeding("client_unread_bytes"):
            raw.call(notify={"token": token, "payload": longest})
    with exceeding("client_unread_bytes is"):
        raw.call(notify={"token": share(), "payload": longest})


@pytest.mark.parametrize(
    ("setting", "each", "call"),
    [
        ("client_regions", 1, {"register": {}}),
        ("client_parts", MOST.max_parts, {"register": {"placements": [EMPTY] * MOST.max_parts}}),
        ("client_mappings", 1, {"allocate": {"shape": [1]}}),
        ("client_tokens", 1, {"share": {"region": 1}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.slow
def test_what_a_client_holds(raw, setting, each, call):
    if setting == "client_tokens":
        raw.allocate(1)
    raw.repeat(getattr(MOST, setting) // each, **call)
    with exceeding(setting):
        raw.call(**call)


def test_memory_and_descriptors(raw):
    with exceeding("client_allocated_bytes"):
        raw.allocate(MOST.client_allocated_bytes + 1)
    with memfd(MOST.client_mapped_bytes + 1) as file:
        with exceeding("client_mapped_bytes"):
            raw.register({"memfd": 0}, {"shape": [1]}, 0, [file.fileno()])
        if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < MOST.client_descriptors + 100:
            pytest.skip("the limit on open files is below client_descriptors")
        for _ in range(MOST.client_descriptors // 128):
            raw.call([file.fileno()] * 128, deposit={"count": 128})
        with exceeding("client_descriptors"):
            raw.call([file.fileno()], deposit={"count": 1})


def test_waits(raw):
    region = raw.allocate(2)
    piece = {"length": 1, "region": region, "other_region": region, "other_offset": 1}
    raw.call(put={"transfer": {"id": 1, "piece": piece, "held": True}})
    waits = [1] * (MOST.client_queued_bytes >> 14)
    with exceeding("client_queued_bytes"):
        raw.call(put={"transfer": {"id": 2, "piece": piece, "after": [*waits, 1]}})
    for _ in range(MOST.client_calls):
        raw.send(wait={"id": 1})
    raw.call(status={})
    raw.send(wait={"id": 1})
    assert "client_calls" in str(raw.farewell())


def test_clients(daemon):
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    with ExitStack() as stack:
        for _ in range(MOST.max_clients):
            stack.enter_context(Raw(daemon))
        with exceeding("max_clients"):
            daemon.connect()


def test_links():
    request = peer_pb2.ConnectRequest(versions=[1], terms={"sockets": 1, "timeout": 600})
    with checked_daemon(peer_timeout=600) as daemon, grpc.insecure_channel(daemon.address) as peer:
        connect = peer.unary_unary("/gpuferry.v1.PeerService/Connect")
        for _ in range(MOST.max_links):
            connect(request.SerializeToString())
        with pytest.raises(grpc.RpcError, match=r"RESOURCE_EXHAUSTED[\s\S]*max_links"):
            connect(request.SerializeToString())
