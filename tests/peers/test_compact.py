"""Compact frames between daemons, and the inline copies that go with them."""

import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import gpuferry
from gpuferry.v1 import peer_pb2 as pb
from tests.isolation.test_stalls import frozen
from tests.peers.test_peer_security import connect, hung_up, prove
from tests.python_client.test_served import plain_owner
from tests.support.hardware import fault, noise, standin_only
from tests.support.nodes import nodes
from tests.support.processes import child

GET, PUT, KEPT_GET, KEPT_PUT, INDEXED_PUT, UNOPENED_PUT, SUCCEEDED = 0, 1, 2, 3, 5, 7, 8


@contextmanager
def raw_link(daemon):
    """The message socket and the eager socket of a link that a test writes by hand."""
    agreed = connect(daemon, eager_socket=True, compact_frames=True)
    with (
        prove(daemon, agreed.link, agreed.secret, role=3) as eager,
        prove(daemon, agreed.link, agreed.secret) as messages,
    ):
        for sock in eager, messages:
            exactly(sock, 32)
        yield messages, eager


def exactly(sock, size):
    with sock.makefile("rb", buffering=0) as file:
        data = b""
        while len(data) < size:
            data += file.read(size - len(data)) or pytest.fail("the daemon has hung up")
    return data


def send(sock, frame, payload=b""):
    sock.sendall(struct.pack("<II", len(frame), len(payload)) + frame + payload)


def receive(sock):
    while not (sizes := struct.unpack("<II", exactly(sock, 8)))[0]:
        pass
    return exactly(sock, sizes[0]), exactly(sock, sizes[1])


def piece(token, size, part=0, offset=0, kind=PUT):
    return struct.pack("<xBQQQIQ", kind, 1, 1, size, part, offset) + token.encode() + b"\0"


def rows(token, size, *indices, width=8):
    array = np.array(indices, "<i8").tobytes()
    head = struct.pack("<xBQQQIQB", INDEXED_PUT, 1, 1, size, 4, len(array), width)
    return head + bytes(4) + array + token.encode() + b"\0"


def unopened(token, size, shape, named=None):
    parts = [{"count": 1, "dtype": "uint8", "shape": shape}]
    offer = pb.Offer(expected={"token": token, "parts": parts}).SerializeToString()
    head = struct.pack("<xBQQQIQ", UNOPENED_PUT, 1, 1, size, 0, len(offer))
    return head + offer + (named or token).encode() + b"\0"


def test_an_offer_to_a_lease_must_match_its_selection(daemon, ferry):
    region = ferry.allocate((4, 8))
    with raw_link(daemon) as (messages, eager):
        for size, shape, cause in (24, (3, 8), "shape"), (24, (2, 8), "24 bytes"):
            send(eager, unopened(region[[3, 1]].lease(write=True).token, size, shape), b"x" * size)
            assert cause in pb.PeerMessage.FromString(receive(messages)[0]).verdict.error.message
        send(eager, unopened(region[[3, 1]].lease(write=True).token, 16, (2, 8)), b"y" * 16)
        assert receive(eager)[0] == struct.pack("<xBQ", SUCCEEDED, 1)
    assert region.read() == 2 * (bytes(8) + b"y" * 8)


@pytest.mark.parametrize("compact", [True, False], ids=["compact", "protobuf"])
def test_an_offer_with_no_id_cannot_use_a_lease_uncounted(daemon, ferry, compact):
    region = ferry.allocate(16)
    token = region.lease(write=True).token
    with raw_link(daemon) as (messages, eager):
        if compact:
            frame = unopened(token, 16, (16,))
            send(eager, frame[:2] + bytes(8) + frame[10:], b"x" * 16)
        else:
            offer = {"put": True, "nbytes": 16, "token": token, "eager": True}
            send(messages, pb.PeerMessage(offer=offer).SerializeToString(), b"x" * 16)
        assert hung_up(messages)
    assert region.read() == bytes(16)


def test_the_owner_checks_a_compact_offer_for_itself(daemon, ferry, device):
    region = ferry.allocate((4, 8), device=device)
    token, read_only, revoked = region.share(write=True), region.share(), region.share(write=True)
    region.revoke(revoked)
    with raw_link(daemon) as (messages, eager):
        # A GPU's first copy pins the memory that the later ones use. Each offer leaves a template.
        for frame, size in (
            (piece(token, 32), 32),
            (piece(token, 32), 32),
            (rows(token, 16, 1, 2), 16),
        ):
            send(eager, frame, bytes(size))
            assert receive(eager) == (struct.pack("<xBQ", SUCCEEDED, 1), b"")
        for cause, frame, size in (
            ("without write=True", piece(read_only, 8), 8),
            ("without read=True", piece(region.share(False, True), 8, kind=GET), 0),
            ("revoked", piece(revoked, 8), 8),
            ("not a gpuferry token", piece("", 8), 8),
            ("outside", piece(token, 8, offset=25), 8),
            ("outside", piece(token, 2, offset=2**64 - 1), 2),
            ("no part 1", piece(token, 8, part=1), 8),
            ("must not be 0", piece(token, 0), 0),
            ("does not match its payload", piece(token, 8), 4),
            ("does not match its payload", piece(token, 8), 9),
            ("does not match its payload", piece(token, 8, kind=GET), 8),
            ("out of range", rows(token, 16, 0, 4), 16),
            ("repeats", rows(token, 16, 1, 1), 16),
            ("source selects 8 bytes, but destination selects 16", rows(token, 8, 2, 0), 8),
            ("without write=True", rows(read_only, 16, 2, 0), 16),
        ):
            send(eager, frame, b"x" * size)
            assert cause in pb.PeerMessage.FromString(receive(messages)[0]).verdict.error.message
        assert region.read() == bytes(32)
        send(eager, rows(token, 16, 2, 0), b"a" * 8 + b"b" * 8)
        assert receive(eager)[1] == b""
        send(eager, piece(token, 12, offset=6, kind=GET))
        assert receive(eager)[1] == b"bb" + bytes(8) + b"aa"


@pytest.mark.parametrize("ending", ["revoked", "expired", "closed"])
def test_an_offer_like_an_earlier_one_needs_its_token_still(daemon, ferry, ending):
    memory = ferry.allocate((4, 8))
    view, token = (
        np.asarray(memory),
        memory.share(write=True, ttl=1 if ending == "expired" else None),
    )
    offers = piece(token, 16), rows(token, 16, 3, 1)
    with raw_link(daemon) as (messages, eager):
        for frame in offers:
            send(eager, frame, bytes(16))
            assert receive(eager)[0][1] == SUCCEEDED
        {"revoked": lambda: memory.revoke(token), "expired": lambda: time.sleep(1.1)}.get(
            ending, memory.close
        )()
        for frame in offers:
            send(eager, frame, b"x" * 16)
            assert ending.encode() in receive(messages)[0]
    assert not view.any()


def test_a_kept_plan_serves_only_its_own_token_direction_and_size(daemon, ferry):
    region = ferry.allocate((4, 8))
    token, another = region.share(write=True), ferry.allocate(8).share(write=True)
    step = {"selection": {"token": token, "index": [{"at": 1}]}, "parts": [0], "orders": [b""]}
    offer = {"put": True, "eager": True, "nbytes": 8, "steps": [step], "plan": 7}
    with raw_link(daemon) as (messages, eager):
        send(messages, pb.PeerMessage(id=1, offer=offer).SerializeToString(), bytes(8))
        assert pb.PeerMessage.FromString(receive(messages)[0]).verdict.kept
        send(eager, piece(token, 8, offset=7, kind=KEPT_PUT), b"a" * 8)
        assert receive(eager)[0][1] == SUCCEEDED
        for cause, frame, size in (
            (b"does not keep", piece(token, 8, offset=6, kind=KEPT_PUT), 8),
            (b"does not keep", piece(token, 8, offset=7, kind=KEPT_GET), 0),
            (b"selects 4 bytes", piece(token, 4, offset=7, kind=KEPT_PUT), 4),
        ):
            send(eager, frame, b"x" * size)
            assert cause in receive(messages)[0]
        offer["plan"] = 8
        send(messages, pb.PeerMessage(id=1, offer=offer).SerializeToString(), b"a" * 8)
        receive(messages)
        send(eager, piece(token, 8, offset=8, kind=KEPT_PUT), b"a" * 8)
        assert receive(eager)[0][1] == SUCCEEDED
        send(eager, pb.PeerMessage(forget=8).SerializeToString())
        send(eager, piece(token, 8, offset=8, kind=KEPT_PUT), b"x" * 8)
        assert b"does not keep" in receive(messages)[0]
        region.revoke(token)
        for named in token, another:
            send(eager, piece(named, 8, offset=7, kind=KEPT_PUT), b"x" * 8)
            assert b"revoked" in receive(messages)[0]
    assert region.read() == bytes(8) + b"a" * 8 + bytes(16)


def test_a_malformed_compact_frame_ends_only_its_link(daemon, ferry):
    region = ferry.allocate((4, 8))
    token = region.share(write=True)
    for frame in (
        b"\0",
        piece(token, 8)[:20],
        piece(token, 8) + b"\xff",
        piece(token, 8, kind=6),
        piece(token, 8, kind=SUCCEEDED),
        rows(token, 8, 1, width=3),
        rows(token, 8, 1)[:45],
        unopened(token, 8, (4, 8))[:50],
        unopened(token, 8, (4, 8), named=region.share()),
    ):
        with raw_link(daemon) as (messages, eager):
            send(eager, frame, b"x" * 8)
            assert hung_up(messages)
    assert region.read() == bytes(32)


def warm_up(world):
    """Pin the buffer and the inbox for inline copies on both nodes."""
    for _ in range(4):
        world.ferry.put(world.mine[-1:], world.theirs[-1:]).wait()


@standin_only
@pytest.mark.parametrize("method", ["put", "get"])
@pytest.mark.parametrize("stalled", ["here", "there"])
def test_an_inline_copy_that_is_late_keeps_its_buffer_and_its_transfer(stalled, method):
    with nodes("cuda:0", 4096) as world:
        warm_up(world)
        world.destination.write(noise(4096, 2))
        ends = [(world.mine, world.source), (world.theirs, world.destination)]
        (source, read), (destination, written) = ends if method == "put" else ends[::-1]
        expected, parts = read.read(), [slice(at, at + 1024) for at in range(0, 4096, 1024)]
        with fault(getattr(world, stalled), "stall"):
            start = getattr(world.ferry, method)
            transfers = [start(source[part], destination[part]) for part in parts]
            time.sleep(0.3)
            assert not any(transfer.done() for transfer in transfers)
        assert {transfer.wait(5).path for transfer in transfers} == {"eager"}
        assert np.array_equal(written.read(), expected)


@standin_only
@pytest.mark.parametrize("stalled", [False, True], ids=["at once", "late"])
def test_links_that_share_the_pinned_inbox_keep_their_bytes_apart(daemon, ferry, stalled):
    region, data = ferry.allocate((4, 4096), device="cuda:0"), noise(4 * 4096, 3).tobytes()
    token, frames = region.share(write=True), []
    for number, at in enumerate(range(0, len(data), 4096), start=1):
        offer = bytearray(piece(token, 4096, offset=at))
        offer[2] = number
        frames.append(struct.pack("<II", len(offer), 4096) + offer + data[at : at + 4096])
    with raw_link(daemon) as (_, first), raw_link(daemon) as (_, second), ExitStack() as stall:
        for _ in range(4):
            send(first, piece(token, 8), bytes(8))
            receive(first)
        if stalled:
            stall.enter_context(fault(daemon, "stall"))
        for sock, sent in (
            (first, frames[0][:3000]),
            (second, frames[1]),
            (first, frames[0][3000:] + frames[2][:3000]),
            (second, frames[3]),
            (first, frames[2][3000:]),
        ):
            sock.sendall(sent)
            time.sleep(0.05)
        stall.close()
        assert [receive(sock)[0][1] for sock in (first, first, second, second)] == 4 * [SUCCEEDED]
    assert region.read() == data


@standin_only
def test_revoke_waits_for_an_inline_copy_that_is_late():
    with nodes("cuda:0", 4096) as world, ThreadPoolExecutor(1) as thread:
        warm_up(world)
        with fault(world.there, "stall"):
            transfer = world.ferry.put(world.mine, world.theirs)
            time.sleep(0.3)
            revoking = thread.submit(world.owned.revoke, world.token)
            time.sleep(0.3)
            assert not revoking.done()
        revoking.result(5)
        assert np.array_equal(world.destination.read(), world.source.read())
        transfer.wait(5)


@standin_only
@pytest.mark.parametrize("failing", ["here", "there"])
def test_an_inline_copy_that_the_driver_refuses_fails_only_its_transfer(failing):
    with nodes("cuda:0", 4096) as world:
        warm_up(world)
        with fault(getattr(world, failing), "reject"), pytest.raises(gpuferry.DeviceError):
            world.ferry.put(world.mine[:-1], world.theirs[:-1]).wait(5)
        assert not world.destination.read()[:-1].any()
        world.ferry.put(world.mine, world.theirs).wait(5)
        assert np.array_equal(world.destination.read(), world.source.read())


def test_an_offer_that_comes_before_the_message_socket_is_answered(daemon, ferry):
    token = ferry.allocate(8).share()
    agreed = connect(daemon, eager_socket=True, compact_frames=True)
    with prove(daemon, agreed.link, agreed.secret, role=3) as eager:
        exactly(eager, 32)
        send(eager, piece(token, 8), bytes(8))
        time.sleep(0.2)
        with prove(daemon, agreed.link, agreed.secret) as messages:
            exactly(messages, 32)
            assert b"without write=True" in receive(messages)[0]


def test_a_peer_that_reads_no_successes_holds_up_nobody(daemon, ferry):
    region = ferry.allocate((2, 128 << 10))
    token = region.share(write=True)
    put = struct.pack("<II", len(piece(token, 1)), 1) + piece(token, 1) + b"x"
    with raw_link(daemon) as (_, eager), ThreadPoolExecutor(1) as thread:
        for _ in range(100):  # Their payloads fill the socket.
            send(eager, piece(token, 128 << 10, kind=GET))
        flood = thread.submit(eager.sendall, 60_000 * put)
        while not flood.done():
            ferry.put(region[1, :8], region[1, 8:16]).wait(1)
        flood.result()


def test_a_cancel_does_not_overtake_its_offer():
    with nodes(size=8) as world, child(plain_owner, world.there.run_dir) as owner:
        theirs = world.ferry.open(token := owner.hear())
        world.ferry.put(world.mine, theirs[:8]).wait()
        world.proxy.alter = lambda data: time.sleep(0.3 * (token.encode() in data)) or data
        with frozen(owner.pid):
            transfer = world.ferry.put(world.mine, theirs[:8])
            transfer.cancel()
            with pytest.raises(gpuferry.Cancelled) as raised:
                transfer.wait(5)
        assert not raised.value.outcome_unknown


@standin_only
@pytest.mark.parametrize("notify", [None, b"sent"], ids=["inline", "slot"])
def test_a_put_whose_timeout_passes_while_its_gpu_stalls_is_never_sent(notify):
    with nodes("cuda:0", 4096) as world:
        warm_up(world)
        with fault(world.here, "stall"):
            transfer = world.ferry.put(world.mine, world.theirs, timeout=0.1, notify=notify)
            time.sleep(0.4)
        with pytest.raises(gpuferry.DeadlineExceeded):
            transfer.wait(5)
        assert not world.destination.read()[:-1].any()
