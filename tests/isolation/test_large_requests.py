"""Whatever a client or a peer sends, the daemon stays small and serves the others."""

import os
import re
import signal
import socket
import struct
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
import numpy as np
import pytest

import gpuferry
from gpuferry._shared.framing import LARGE_FRAME, framed
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1 import peer_pb2
from gpuferry.v1.local_pb2 import Request, Response
from tests.api.test_grpc_api import Plain
from tests.conftest import checked_daemon, target
from tests.peers.test_peer_security import ask, connect, prove
from tests.support.faults import field
from tests.support.processes import eventually
from tests.support.raw import Raw, result_of

MIB = 1 << 20
SIZE = 96 * MIB


def repeated(item):
    return item * (SIZE // len(item))


#: The method, and a request that is small on the wire and huge in memory.
BOMBS = {
    "selections": lambda: ("put", field(1, b"\x08\x01" + repeated(field(2, b"")))),
    "nested terms": lambda: ("put", field(1, repeated(field(2, field(4, b"") * 60_000)))),
    "placements": lambda: ("register", repeated(field(2, b""))),
    "packed numbers": lambda: ("allocate", field(1, repeated(b"\x01"))),
    "loose numbers": lambda: ("allocate", repeated(b"\x08\x01")),
    "text": lambda: ("allocate", field(2, repeated(b"\x01"))),
}


def touch_free_memory():
    """Writes and frees as much memory as a test's senders and its daemon take together.

    A virtual machine may return free pages to its host within seconds. Writing to those is
    several times slower, and the bystander would then time the host and not the daemon.
    """
    np.ones(3072 * MIB, np.uint8)


@contextmanager
def beside_a_bystander(**settings):
    """On leaving, no small put has waited a second, and the daemon has stayed under 1 GiB."""

    def put_again_and_again():
        while not over.wait(0.005):
            try:
                ferry.put(region[0], region[1]).wait(1)
            except Exception as error:
                failures.append(error)

    with checked_daemon(**settings) as daemon, daemon.connect() as ferry:
        region, over, failures = ferry.allocate((2, 4096)), threading.Event(), []
        touch_free_memory()
        (bystander := threading.Thread(target=put_again_and_again)).start()
        try:
            yield daemon
        finally:
            over.set()
            bystander.join()
        assert not failures
        status = Path(f"/proc/{daemon.pid}/status").read_text()
        assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) < 1 << 20


def channel_to(daemon):
    options = [("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(f"unix:{daemon.run_dir}/grpc.sock", options)


@pytest.mark.parametrize("bomb", BOMBS)
@pytest.mark.slow
def test_a_request_with_too_many_items_is_refused_undecoded_and_its_client_goes_on(bomb):
    name, body = BOMBS[bomb]()
    with beside_a_bystander() as daemon, Raw(daemon) as raw, channel_to(daemon) as channel:
        raw.sock.sendall(
            framed(b"\x08\x63" + field(Request.DESCRIPTOR.fields_by_name[name].number, body))
        )
        with pytest.raises(gpuferry.LimitExceeded, match="a request has"):
            result_of(Response.FromString(raw.frame()))
        assert raw.allocate(1)
        client = Plain(channel)
        call = channel.unary_unary(f"/gpuferry.v1.FerryService/{name.title()}")
        for header, code in ((), "INVALID_ARGUMENT"), (client.header, "RESOURCE_EXHAUSTED"):
            with pytest.raises(grpc.RpcError, match=code):
                call(body, metadata=header)
        assert client("Allocate", shape=[1]).region


def test_a_put_that_is_refused_undecoded_still_gets_its_outcome(carrier):
    limits = {"max_parts": 4, "client_mappings": 4, "client_descriptors": 4}
    with checked_daemon(**limits) as daemon, gpuferry.connect(target(daemon, carrier)) as ferry:
        region = ferry.allocate((2, 4))
        refused = ferry.put([region[0]] * 40_000, [region[1]] * 40_000)
        follower = ferry.put(region[0], region[1], after=[refused])
        with pytest.raises(gpuferry.LimitExceeded, match="a request has more selections"):
            refused.wait(5)
        with pytest.raises((gpuferry.Cancelled, gpuferry.NotFound)):
            follower.wait(5)


def test_a_peers_offer_with_too_many_items_is_refused_and_its_link_goes_on():
    with beside_a_bystander() as daemon, daemon.connect() as owner:
        agreed, token = connect(daemon), owner.allocate(8).share()
        with prove(daemon, agreed.link, agreed.secret) as sock:
            sock.settimeout(None)
            sock.recv(32, socket.MSG_WAITALL)
            bomb = b"\x08\x07" + field(2, repeated(field(3, b"")))
            sock.sendall(struct.pack("<II", len(bomb), 0) + bomb)
            refusal = ask(sock, id=8, offer={"token": token, "nbytes": 8})
            assert (refusal.id, refusal.verdict.error.code) == (7, gpuferry.LimitExceeded.code)
            assert ask(sock, id=8, cue=peer_pb2.CUE_GO).cue == peer_pb2.CUE_ACCEPT


@pytest.mark.slow
def test_senders_that_stall_lose_their_own_messages_and_a_large_put_gets_through():
    begun = struct.pack("<I", 128 * MIB) + b"\x08\x63" + bytes(120 * MIB)
    with beside_a_bystander() as daemon, ExitStack() as stack:
        stalled = [stack.enter_context(Raw(daemon)) for _ in range(12)]
        stalled[0].sock.sendall(begun + bytes(6 * MIB))  # The largest is refused first.
        for raw in stalled[1:]:
            raw.sock.sendall(begun)
        with daemon.connect() as ferry:
            region, rows = (
                ferry.allocate((2, 2 * MIB)),
                np.random.default_rng(0).permutation(2 * MIB),
            )
            assert ferry.put(region[0, rows], region[1, rows]).wait().nbytes == 2 * MIB
        stalled[0].sock.sendall(bytes(2 * MIB - 2))
        with pytest.raises(gpuferry.LimitExceeded, match="inbound_bytes"):
            result_of(Response.FromString(stalled[0].frame()))
        assert stalled[0].allocate(1)


def test_large_grpc_requests_at_once_are_bounded_attached_or_not():
    body = field(15, bytes(SIZE))
    with beside_a_bystander() as daemon, channel_to(daemon) as channel:
        methods = "/gpuferry.v1.FerryService/Put", "/grpc.health.v1.Health/Check"
        calls = [channel.unary_unary(method).future(body) for method in methods * 8]
        ends = [(call.code().name, call.details()) for call in calls]
        assert any(code == "RESOURCE_EXHAUSTED" and "inbound_bytes" in why for code, why in ends)


@pytest.mark.parametrize(
    "method",
    [
        "/grpc.health.v1.Health/Check",
        "/grpc.health.v1.Health/Watch",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ],
)
def test_a_large_health_or_reflection_request_is_refused_undecoded(daemon, method):
    largest = field(15, bytes(LARGE_FRAME - 4))
    assert len(largest) == LARGE_FRAME
    with channel_to(daemon) as channel:
        call = channel.unary_stream(method)
        assert next(call(largest, timeout=10))
        with pytest.raises(grpc.RpcError, match=r"(?s)RESOURCE_EXHAUSTED.*262145 bytes"):
            next(call(field(15, bytes(LARGE_FRAME - 3)), timeout=10))


@pytest.mark.slow
def test_the_largest_legal_puts_of_several_clients_at_once():
    count = 2 * MIB
    offsets, lengths = 2 * np.random.default_rng(0).permutation(count), 1 + np.arange(count) % 2
    with beside_a_bystander() as daemon, ExitStack() as stack:
        transfers = []
        for ferry in [stack.enter_context(daemon.connect()) for _ in range(4)]:
            sides = (ferry.allocate(2 * count).spans(offsets, lengths) for _ in range(2))
            transfers.append(ferry.put(*sides))
        assert [transfer.wait().nbytes for transfer in transfers] == [3 * MIB] * 4


def test_a_message_that_never_ends_has_a_deadline():
    def chunks():
        yield pb.WriteRequest(region=region).SerializeToString()
        time.sleep(3)

    with checked_daemon(message_timeout=0.3) as daemon, Raw(daemon) as raw:
        raw.sock.sendall(struct.pack("<I", MIB) + b"\x08\x63")
        time.sleep(0.6)
        raw.sock.sendall(bytes(MIB - 2))
        with pytest.raises(gpuferry.DeadlineExceeded, match="message_timeout"):
            result_of(Response.FromString(raw.frame()))
        with channel_to(daemon) as channel:
            region = (client := Plain(channel))("Allocate", shape=[1]).region
            write = channel.stream_unary("/gpuferry.v1.FerryService/Write")
            with pytest.raises(grpc.RpcError, match="message_timeout"):
                write(chunks(), metadata=client.header)


def test_a_client_that_leaves_its_answers_unread_is_ended_in_time():
    with (
        checked_daemon(message_timeout=0.3) as daemon,
        daemon.connect() as ferry,
        Raw(daemon) as raw,
    ):
        region = raw.allocate(2 * MIB)
        for _ in range(20):
            raw.send(read={"region": region})
        eventually(lambda: len(ferry.status().clients) == 1, 2)


def test_a_burst_of_calls_at_a_busy_daemon_is_answered(daemon):
    with channel_to(daemon) as channel:
        (status := channel.unary_unary("/gpuferry.v1.FerryService/Status"))(b"")
        os.kill(daemon.pid, signal.SIGSTOP)
        try:
            calls = [status.future(b"", timeout=60) for _ in range(4000)]
        finally:
            os.kill(daemon.pid, signal.SIGCONT)
        assert Counter(call.code().name for call in calls) == {"OK": 4000}
