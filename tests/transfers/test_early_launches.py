"""A transfer that the daemon launches before its bookkeeping keeps every promise."""

import os
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import gpuferry
from gpuferry._shared import compact, ring
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Response
from tests.conftest import checked_daemon
from tests.isolation.test_ring import RawRing, described
from tests.support.hardware import Memory, fault, noise, quick_gpu, standin_only
from tests.support.nodes import nodes
from tests.support.processes import eventually, metric

pytestmark = pytest.mark.skipif(not ring.SUPPORTED, reason="the ring needs x86-64")

#: The loop waits for the first two. The second and the third take a stream of the pool.
SIZES = {"brief": 40_001, "long": (4 << 20) + 16, "too long to wait for": (32 << 20) + 16}
#: Too large to go round a GPU that has seemed busy.
HALF = 40_000
SOURCE = noise(HALF, 3).tobytes()


@pytest.fixture(params=["a piece", "an index array"])
def row(request):
    """Each way to select a row that can be launched early."""
    return int if request.param == "a piece" else lambda number: np.array([number])


def warmed_up(ferry, other, size, row=int, ttl=None):
    """Two regions of two rows, between which puts now start early. The destination is zeros."""
    near, far = Memory(2 * size, "cuda:0", 1), Memory(2 * size, "cuda:0")
    mine, owned = ferry.register(near.view((2, size))), other.register(far.view((2, size)))
    theirs = ferry.open(token := owned.share(write=True, ttl=ttl))
    for _ in range(4):  # The ring is pinned, the template is made, and so is a stream.
        ferry.put(mine[row(0)], theirs[row(0)]).wait(10)
        time.sleep(0.05)
    far.write(np.zeros(2 * size, np.uint8))
    return SimpleNamespace(**locals())


@pytest.mark.parametrize("size", SIZES)
def test_puts_and_gets_one_after_another_arrive_in_order_and_are_counted(
    daemon, ferry, other, size, row
):
    it, rounds = warmed_up(ferry, other, size := SIZES[size], row), 12
    before = metric(daemon, "gpuferry_transfer_bytes_total")
    it.near.write(data := noise(2 * size, 2))
    path = "copy" if row is int else "kernel"
    with quick_gpu(daemon):
        for _ in range(rounds):  # Each round swaps the two rows of the source.
            receipts = [ferry.put(it.mine[row(n)], it.theirs[row(1 - n)]).wait(10) for n in (0, 1)]
            receipts += [ferry.get(it.theirs[row(n)], it.mine[row(n)]).wait(10) for n in (0, 1)]
            assert {(receipt.path, receipt.nbytes) for receipt in receipts} == {(path, size)}
    assert np.array_equal(it.near.read(), data)
    assert np.array_equal(it.far.read(), data)
    moved = 4 * rounds * size
    eventually(lambda: metric(daemon, "gpuferry_transfer_bytes_total") == before + moved)


def test_the_first_long_copy_makes_the_stream_for_the_next_too():
    with checked_daemon() as daemon, daemon.connect() as ferry:
        region = ferry.allocate((2, SIZES["long"]), device="cuda:0")
        ferry.put(region[0], region[1]).wait(10)
        assert ferry.status().gpus[0].streams == 3  # The third is the urgent one.


@pytest.mark.parametrize("ending", ["revoke", "expire", "close theirs", "close mine"])
def test_it_ends_with_its_rights(ferry, other, ending, row):
    it = warmed_up(ferry, other, SIZES["brief"], row, ttl=2 if ending == "expire" else None)
    {
        "revoke": lambda: it.owned.revoke(it.token),
        "expire": lambda: time.sleep(2),
        "close theirs": it.owned.close,
        "close mine": it.mine.close,
    }[ending]()
    with pytest.raises(gpuferry.NotFound if "close" in ending else gpuferry.AccessDenied):
        ferry.put(it.mine[row(1)], it.theirs[row(1)]).wait(10)
    assert not it.far.read().any()


@standin_only
@pytest.mark.parametrize("size", SIZES)
def test_a_late_one_holds_up_revoke(daemon, ferry, other, size, row):
    it = warmed_up(ferry, other, size := SIZES[size], row)
    with ThreadPoolExecutor(1) as thread:
        with fault(daemon, "stall"):
            transfer = ferry.put(it.mine[row(1)], it.theirs[row(1)])
            with pytest.raises(TimeoutError):
                transfer.wait(0.1)
            revoking = thread.submit(it.owned.revoke, it.token)
            time.sleep(0.2)
            assert not revoking.done()
        revoking.result(10)
    assert np.array_equal(it.far.read()[size:], it.near.read()[size:])


@standin_only
@pytest.mark.parametrize("size", SIZES)
def test_a_launch_that_the_driver_refuses_fails_only_its_transfer(daemon, ferry, other, size, row):
    it = warmed_up(ferry, other, size := SIZES[size], row)
    with fault(daemon, "reject"), pytest.raises(gpuferry.DeviceError):
        ferry.put(it.mine[row(1)], it.theirs[row(1)]).wait(10)
    assert not it.far.read().any()
    ferry.put(it.mine[row(1)], it.theirs[row(1)]).wait(10)
    assert np.array_equal(it.far.read()[size:], it.near.read()[size:])


class RawPieces(RawRing):
    """Puts pieces within one region of two halves on a GPU. Its ids up to 4 have been used."""

    def __init__(self, daemon):
        super().__init__(daemon)
        answer = self.call(allocate={"shape": [2 * HALF], "device": "cuda:0"})
        self.region = pb.AllocateResponse.FromString(answer).region
        for number in range(1, 5):
            self.put(number, 0, HALF, HALF, HALF)
            eventually(lambda: self.words[ring.ANSWERS_WRITTEN] == number)
            time.sleep(0.05)
        self.call(write={"region": self.region, "data": SOURCE})

    def piece(self, number, *values):
        fields = compact.PIECE_FIELDS.pack(compact.PIECE + 1, self.region, 0, self.region, 0)
        return described(number, fields, struct.pack("<4Q", *values))

    def put(self, number, *values):
        self.write(self.piece(number, *values))
        self.ring_doorbell()

    def preview(self, number, *values):
        frame = self.piece(number, *values)
        request = ring.PREFIX.pack(len(frame), self.frames_sent) + frame
        self.memory[ring.PREVIEW_AT : ring.PREVIEW_AT + len(request)] = request
        self.words[ring.PREVIEWED] = number


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ((0, HALF, HALF + 1, HALF), "outside"),
        ((0, HALF, HALF - 1, HALF), "overlap"),
        ((0, HALF, HALF, 4), "the other 4"),
    ],
)
def test_a_bad_piece_is_refused_and_nothing_moves(daemon, values, cause):
    with RawPieces(daemon) as raw:
        raw.put(5, *values)
        raw.sock.settimeout(5)
        assert cause in Response.FromString(raw.frame()).news.outcomes[0].error.message
        assert raw.read(raw.region) == SOURCE + bytes(HALF)


def test_an_old_id_starts_nothing(daemon):
    with RawPieces(daemon) as raw:
        raw.put(4, 0, HALF, HALF, HALF)
        assert raw.read(raw.region) == SOURCE + bytes(HALF)


@pytest.mark.parametrize("waits_for", ["the answer", "the flag"])
def test_a_client_that_awaits_the_flag_still_gets_each_answer(daemon, waits_for):
    awaited = [ring.ANSWERS_WRITTEN, *[ring.FINISHED] * (waits_for == "the flag")]
    with RawPieces(daemon) as raw, quick_gpu(daemon):
        for number in range(5, 45):
            raw.words[ring.AWAITED] = number
            raw.put(number, 0, HALF, HALF, HALF)
            until = time.monotonic() + 5
            while all(raw.words[word] != number for word in awaited):
                assert time.monotonic() < until
        eventually(lambda: raw.words[ring.ANSWERS_WRITTEN] == 44)


def test_an_id_whose_answer_has_been_put_off_starts_nothing(daemon):
    with RawPieces(daemon) as raw, quick_gpu(daemon):
        for number in range(5, 105):
            raw.words[ring.AWAITED] = number
            raw.put(number, 0, HALF, HALF, HALF)
            until = time.monotonic() + 5
            while number not in (raw.words[ring.LAUNCHED], raw.words[ring.ANSWERS_WRITTEN]):
                assert time.monotonic() < until
            raw.put(number, 0, HALF, HALF, HALF)
            eventually(lambda: raw.words[ring.ANSWERS_WRITTEN] >= number)
            raw.read(raw.region)
            assert raw.words[ring.ANSWERS_WRITTEN] == number


def test_a_frame_on_the_socket_can_name_a_transfer_whose_answer_has_been_put_off(daemon):
    with RawPieces(daemon) as raw, quick_gpu(daemon):
        raw.sock.settimeout(5)
        piece = {"length": 8, "region": raw.region, "other_region": raw.region, "other_offset": 8}
        for number in range(5, 45, 2):
            eventually(lambda: raw.words[ring.DAEMON_SLEEPS] & 1)  # It then finds both at once.
            raw.words[ring.AWAITED] = number
            raw.write(raw.piece(number, 0, HALF, HALF, HALF))
            raw.send(put={"transfer": {"id": number + 1, "piece": piece, "after": [number]}})
            while not (response := Response.FromString(raw.frame())).news.outcomes:
                assert not response.error.message
            assert [(it.id, it.error.message) for it in response.news.outcomes] == [
                (number + 1, "")
            ]


@pytest.mark.parametrize(
    ("sources", "destinations", "cause"),
    [
        ([0, 2], [0, 1], "out of range"),
        ([0, 1], [2, 1], "out of range"),
        ([0, 1], [1, 1], "repeats"),
    ],
)
def test_a_bad_index_is_refused_and_nothing_moves(ferry, other, sources, destinations, cause):
    it = warmed_up(ferry, other, HALF, lambda _: np.arange(2))
    with pytest.raises(gpuferry.InvalidRequest, match=cause):
        ferry.put(it.mine[np.array(sources)], it.theirs[np.array(destinations)]).wait(10)
    assert not it.far.read().any()


def test_a_piece_for_another_node_may_not_leave_its_own_part():
    with nodes(size=64) as world, RawRing(world.here) as raw:
        world.ferry.put(world.mine, world.theirs).wait()  # This opens the link.
        fields = compact.PIECE_FIELDS.pack(compact.PIECE + 1, raw.allocate(8), 0, 0, 0)
        for number, offset in (1, 0), (2, 4):  # The first leaves a starter for the second.
            raw.write(described(number, fields, struct.pack("<4Q", offset, 8, 0, 8), world.token))
            raw.ring_doorbell()
            eventually(lambda: raw.words[ring.ANSWERS_WRITTEN] == 1)
        raw.sock.settimeout(5)
        assert "outside" in Response.FromString(raw.frame()).news.outcomes[0].error.message


@pytest.mark.parametrize("followed_by", ["nothing", "another request"])
def test_a_preview_moves_nothing_unless_the_same_request_follows(followed_by):
    with checked_daemon(spin_seconds=1) as daemon, RawPieces(daemon) as raw:
        raw.ring_doorbell()  # A preview wakes nobody.
        for number in range(5, 205):
            raw.preview(number, 0, HALF, HALF, HALF)
            until = time.perf_counter() + number % 20 * 5e-6  # Some come while the daemon waits.
            while time.perf_counter() < until:
                pass
            if followed_by == "another request":
                raw.put(number, HALF, 8, HALF + 8, 8)
                eventually(lambda: raw.words[ring.ANSWERS_WRITTEN] == number)
            time.sleep(0.001)
        assert raw.read(raw.region) == SOURCE + bytes(HALF)


@pytest.mark.parametrize("prepared", [False, True], ids=["fresh", "prepared"])
@pytest.mark.parametrize("ending", ["revoke", "kill"])
@pytest.mark.slow
def test_puts_to_another_node_succeed_only_while_their_bytes_arrive(prepared, ending):
    with (
        checked_daemon() as here,
        gpuferry.embedded() as there,
        here.connect() as ferry,
        there.connect() as other,
    ):
        ferry.allocate(1, device="cuda:0")  # Only a ring that a GPU has pinned gets replays.
        mine, owned = ferry.allocate(1, "int64"), other.allocate(1, "int64")
        sent, arrived = np.asarray(mine), np.asarray(owned)
        theirs = ferry.open(token := owned.share(write=True))
        start = (
            ferry.prepare_put(mine, theirs).start if prepared else partial(ferry.put, mine, theirs)
        )
        end = partial(owned.revoke, token) if ending == "revoke" else partial(os.kill, there.pid, 9)
        before = metric(here, "gpuferry_transfer_bytes_total")

        def put_until_it_fails():
            for sent[0] in range(1, 1 << 20):
                receipt = start().wait(10)
                assert (arrived[0], receipt.transport, receipt.nbytes) == (sent[0], "tcp", 8)
                if sent[0] == 2000:
                    threading.Thread(target=end).start()

        with pytest.raises(gpuferry.AccessDenied if ending == "revoke" else gpuferry.Unavailable):
            put_until_it_fails()
        assert sent[0] > 2000
        assert metric(here, "gpuferry_transfer_bytes_total") == before + 8 * (sent[0] - 1)
