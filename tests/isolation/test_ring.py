"""The ring keeps requests in order, sleeps when idle, and lets its client harm only itself."""

import mmap
import os
import select
import signal
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import gpuferry
from gpuferry._shared import compact, ring
from gpuferry._shared.framing import framed
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Request, Response
from tests.conftest import checked_daemon
from tests.isolation.test_stalls import frozen
from tests.support.hardware import noise
from tests.support.nodes import nodes
from tests.support.processes import eventually
from tests.support.raw import Raw, memfd

pytestmark = pytest.mark.skipif(not ring.SUPPORTED, reason="the ring needs x86-64")


class RawRing(Raw):
    """A raw client that writes its ring by hand."""

    def __init__(self, daemon):
        self.frames_sent = self.written = 0
        super().__init__(daemon, push=True)
        with memfd(ring.SIZE) as file:
            self.memory = mmap.mmap(file.fileno(), ring.SIZE)
            self.call([file.fileno()], deposit={"bundle": 1, "count": 1})
        self.call(share_ring={"bundle": 1})
        self.words = memoryview(self.memory).cast("Q")

    def send(self, descriptors=(), **call):
        self.frames_sent += 1
        return super().send(descriptors, **call)

    def write(self, frame, follows=None):
        prefix = ring.PREFIX.pack(len(frame), self.frames_sent if follows is None else follows)
        at, record = ring.REQUESTS_AT + self.written, prefix + frame + bytes(-len(frame) % 8)
        self.memory[at : at + len(record)] = record
        self.words[ring.REQUESTS_WRITTEN] = self.written = self.written + len(record)

    def ring_doorbell(self):
        self.sock.sendall(framed(compact.DOORBELL))

    def read(self, region):
        return pb.ReadResponse.FromString(self.call(read={"region": region})).data


def described(number, fields, values=b"", token=""):
    description = compact.description(fields, token.encode())
    return compact.HEAD.pack(compact.DESCRIBED, number) + description + values


def put_piece(number, source, destination):
    fields = compact.PIECE_FIELDS.pack(compact.PIECE + 1, source, 0, destination, 0)
    return described(number, fields, 2 * compact.PIECE_VALUES.pack(0, 1))


def test_a_request_takes_effect_between_the_socket_frames_that_it_came_between(daemon):
    with RawRing(daemon) as raw:
        full, first, second, third = (raw.allocate(1) for _ in range(4))
        raw.call(write={"region": full, "data": b"x"})
        time.sleep(0.2)  # The daemon goes to sleep, so only the socket can wake it.
        raw.write(put_piece(1, full, first))
        raw.write(put_piece(3, second, third), follows=raw.frames_sent + 1)
        piece = {"length": 1, "region": first, "other_region": second}
        raw.call(put={"transfer": {"id": 2, "piece": piece}})
        assert raw.read(third) == b"x"


@pytest.mark.parametrize("known", [False, True], ids=["first", "from a template"])
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ((1, 8, 0, 8), "outside"),
        ((0, 8, 1, 8), "outside"),
        ((0, 8, 2**64 - 1, 8), "outside"),
        ((0, 8, 0, 4), "the other 4"),
        ((0, 0, 0, 0), "must not be 0"),
    ],
)
def test_a_piece_may_not_leave_its_part(daemon, values, cause, known):
    with RawRing(daemon) as raw:
        fields = compact.PIECE_FIELDS.pack(compact.PIECE, raw.allocate(8), 0, raw.allocate(8), 0)
        if known:
            raw.write(described(1, fields, struct.pack("<4Q", 0, 8, 0, 8)))
        raw.write(described(2, fields, struct.pack("<4Q", *values)))
        raw.ring_doorbell()
        raw.sock.settimeout(5)  # A success would be reported in the ring.
        (outcome,) = Response.FromString(raw.frame()).news.outcomes
        assert outcome.id == 2
        assert cause in outcome.error.message


@pytest.mark.parametrize("putting", [True, False], ids=["put", "get"])
def test_a_piece_for_another_node_may_not_leave_its_own_part(putting):
    with nodes(size=64) as world, RawRing(world.here) as raw:
        world.ferry.put(world.mine, world.theirs).wait()  # This opens the link.
        fields = compact.PIECE_FIELDS.pack(compact.PIECE + putting, raw.allocate(8), 0, 0, 0)
        raw.write(described(1, fields, struct.pack("<4Q", 4, 8, 0, 8), world.token))
        raw.ring_doorbell()
        raw.sock.settimeout(5)
        assert "outside" in Response.FromString(raw.frame()).news.outcomes[0].error.message


def test_cancel_close_and_after_follow_the_transfers_that_they_name(ferry):
    region = ferry.allocate((3, 200_000))
    view, rows = np.asarray(region), np.arange(200_000)[::-1]
    for value in range(1, 30):
        view[0] = value
        # Too long for the ring, so the requests after it could overtake it.
        first = ferry.put(region[0, rows], region[1, rows])
        ferry.put(region[1, :1], region[2, :1], after=[first]).wait()
        assert view[2, 0] == value
        source = ferry.allocate(1)
        last = ferry.put(source, region[2, :1])
        source.close()
        assert last.ended
        assert last.wait().nbytes == 1


def test_requests_and_answers_that_do_not_fit_go_by_the_socket(daemon, ferry):
    source, destination = ferry.allocate((3000, 64)), ferry.allocate((3000, 64))
    np.asarray(source)[:] = noise((3000, 64), 1)
    os.kill(daemon.pid, signal.SIGSTOP)
    threading.Timer(0.5, os.kill, [daemon.pid, signal.SIGCONT]).start()
    columns = np.arange(64)[::-1].copy()  # A request of over 1 KiB.
    transfers = [ferry.put(source[at, columns], destination[at, columns]) for at in range(3000)]
    time.sleep(0.7)
    assert {transfer.wait(20).nbytes for transfer in transfers} == {64}
    assert np.array_equal(source, destination)


def test_the_ring_takes_nothing_behind_bytes_that_the_socket_has_not_taken(daemon):
    with daemon.connect() as ferry, ThreadPoolExecutor(1) as thread:
        region, connection = ferry.allocate((2, 8)), ferry._session.connection
        region.write(b"x" * 8)
        with frozen(daemon.pid):
            # A request that nobody waits for, and that the socket cannot take whole.
            ferry._session.call(Request(write={"region": 0, "data": bytes(16 << 20)}))
            assert connection.carrier.has_unsent()
            putting = thread.submit(ferry.put, region[0], region[1])
            time.sleep(0.2)
        putting.result(10)
        # The client is not called again, so `put` itself must have sent everything.
        eventually(lambda: bytes(np.asarray(region)[1]) == b"x" * 8)


def test_no_wake_up_is_lost_when_both_sides_keep_falling_asleep(monkeypatch):
    monkeypatch.setattr("gpuferry._session.connection._SPIN_SECONDS", 0)
    with checked_daemon(spin_seconds=0) as daemon, daemon.connect() as ferry:
        region = ferry.allocate((2, 8))

        def work(_):
            for burst in range(400):
                for _ in range(burst % 4):
                    ferry.put(region[0], region[1])
                ferry.flush(10)
                assert ferry.put(region[0], region[1]).wait(10).nbytes == 8

        work(0)
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(work, range(3)))


def test_an_idle_ring_costs_no_cpu_even_if_its_head_can_never_be_served():
    with checked_daemon() as daemon, daemon.connect() as ferry, RawRing(daemon) as raw:
        region, process = ferry.allocate((2, 8)), psutil.Process(daemon.pid)
        for _ in range(10):
            ferry.put(region[0], region[1]).wait()
            time.sleep(0.01)
        raw.write(put_piece(1, 1, 2), follows=999)
        raw.ring_doorbell()
        time.sleep(0.3)
        before = sum(process.cpu_times()[:2])
        time.sleep(1)
        assert sum(process.cpu_times()[:2]) - before < 0.2


def test_a_ring_must_be_sealed_and_of_its_size_and_there_is_only_one(daemon):
    with RawRing(daemon) as raw:
        for file, cause in (
            (memfd(ring.SIZE, seals=0), "sealed"),
            (memfd(4096), "must have"),
            (memfd(1 << 40), "must have"),
            (memfd(ring.SIZE), "only one"),
        ):
            with file:
                raw.call([file.fileno()], deposit={"bundle": 2, "count": 1})
            with pytest.raises(gpuferry.InvalidRequest, match=cause):
                raw.call(share_ring={"bundle": 2})


def seeds(regions, prepared, token):
    form, indices = compact.pack_form([-1]), np.array([3, 1], "<i8").tobytes()
    put, get = (
        compact.INDEXED_FIELDS.pack(compact.INDEXED + putting, *regions, 4, 8, 4, 8) + 2 * form
        for putting in (True, False)
    )
    to_lease = compact.UNOPENED_FIELDS.pack(compact.UNOPENED + 1, regions[0], 4, 8, len(token))
    return [
        put_piece(1, *regions),
        described(2, compact.PREPARED_FIELDS.pack(compact.PREPARED, prepared)),
        described(3, put, 2 * indices),
        described(4, get, 2 * indices),
        described(6, bytes([compact.NOTIFYING + 1]) + put[1:], 2 * indices + b"note\4\0"),
        described(5, to_lease + form, indices + token.encode()),
        Request(cancel={"id": 3}).SerializeToString(),
    ]


def test_scribbling_and_dying_harm_nobody_else(daemon, ferry, device):
    random, bystander = np.random.default_rng(0), ferry.allocate((2, 64), device=device)
    bystander.write(data := noise(64, 1).tobytes())
    clients = len(ferry.status().clients)
    for _ in range(150):
        with RawRing(daemon) as raw:
            answers = (raw.call(allocate={"shape": [8, 8], "device": device}) for _ in range(2))
            regions = [pb.AllocateResponse.FromString(it).region for it in answers]
            sides = {"sources": [{"region": regions[0]}], "destinations": [{"region": regions[1]}]}
            prepared = pb.PrepareResponse.FromString(raw.call(prepare={"transfer": sides})).prepared
            rows = {"region": regions[1], "index": [{"array": {"values": [5, 2]}}]}
            lease = raw.call(lease={"id": 1, "selection": rows, "write": True, "transfers": 3})
            token = pb.LeaseResponse.FromString(lease).token
            for number, frame in enumerate(seeds(regions, prepared, token) * 3):
                changed = bytearray(frame)
                if not frame[0]:
                    changed[2] = number + 1
                if random.random() < 0.2:
                    changed[random.integers(len(frame))] = random.choice([0, 1, 2, 7, 128, 255])
                raw.write(
                    bytes(changed[: None if random.random() < 0.97 else random.integers(1, 30)])
                )
            for scribbling in False, True:
                if scribbling:
                    raw.memory[ring.REQUESTS_AT : ring.REQUESTS_AT + 999] = random.bytes(999)
                    raw.memory[ring.PREVIEW_AT : ring.PREVIEW_AT + 99] = random.bytes(99)
                    for word in random.choice([0, 1, 2, 3, 4, 16, 32, 48, 49, 64, 80], 3):
                        raw.words[word] = int(random.integers(1 << random.integers(1, 63)))
                try:
                    raw.ring_doorbell()
                except ConnectionError:
                    break
                ferry.put(bystander[0], bystander[1]).wait(5)
            raw.words.release()
    assert bystander.read() == 2 * data
    eventually(lambda: len(ferry.status().clients) == clients, 2)


def test_a_client_that_dies_with_bytes_unread_on_both_sides_is_released():
    with checked_daemon() as daemon, daemon.connect() as ferry:
        with RawRing(daemon) as raw:
            raw.send(allocate={"shape": [8]})
            assert select.select([raw.sock], [], [], 5)[0]
            os.kill(daemon.pid, signal.SIGSTOP)
            eventually(lambda: psutil.Process(daemon.pid).status() == psutil.STATUS_STOPPED)
            raw.ring_doorbell()
            raw.words.release()
        os.kill(daemon.pid, signal.SIGCONT)
        eventually(lambda: len(ferry.status().clients) == 1, 2)
