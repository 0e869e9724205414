"""Prepared transfers that the daemon replays keep every promise."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import gpuferry
from gpuferry._shared import compact, ring
from gpuferry.v1 import ferry_pb2 as pb
from tests.conftest import checked_daemon
from tests.isolation.test_ring import RawRing
from tests.support.hardware import Memory, fault, noise, quick_gpu, standin_only
from tests.support.nodes import nodes
from tests.support.processes import await_log, eventually, metric

pytestmark = pytest.mark.skipif(not ring.SUPPORTED, reason="the ring needs x86-64")

SHAPE = 6, (4 << 20) + 32
SIZE = int(np.prod(SHAPE))
#: A source's index and a destination's. Past 4 MiB a copy is long, and takes a stream of the pool.
INDICES = {
    "one piece": (np.s_[0, 3:40_000], np.s_[1, 5:40_002]),
    "a few pieces": (np.s_[[4, 1], :9000], np.s_[[0, 5], :9000]),
    "long": (2, 3),
    "long and misaligned": (np.s_[2, 1:], np.s_[3, :-1]),
    "long pieces": ([4, 1], [0, 5]),
}
SMALL_PIECE = np.s_[0, :100], np.s_[1, :100]


@pytest.fixture(scope="module")
def logging_daemon():
    with checked_daemon(log_level="debug") as running:
        yield running


@pytest.fixture
def daemon(logging_daemon):
    return logging_daemon


def calls(daemon, name):
    return daemon.log().count(name + "(")


def recorded(daemon, ferry, other, index, ttl=None):
    """A put that has been replayed, from a source that has changed since, to zeros."""
    near, far, (reads, writes) = Memory(SIZE, "cuda:0"), Memory(SIZE, "cuda:0"), index
    mine, owned = ferry.register(near.view(SHAPE)), other.register(far.view(SHAPE))
    token = owned.share(write=True, ttl=ttl)
    put = ferry.prepare_put(mine[reads], ferry.open(token)[writes])
    before = calls(daemon, "cuGraphLaunch")
    eventually(lambda: put.start().wait(10) and calls(daemon, "cuGraphLaunch") > before)
    near.write(noise(SIZE, 9))

    def arrived():
        expected = np.zeros(SHAPE, np.uint8)
        expected[writes] = near.read().reshape(SHAPE)[reads]
        return np.array_equal(far.read(), expected.ravel())

    return SimpleNamespace(**locals())


@pytest.mark.parametrize("index", INDICES)
def test_each_moves_the_bytes_that_are_there_then_and_is_counted(daemon, ferry, other, index):
    it, moved = recorded(daemon, ferry, other, INDICES[index]), 0
    ferry.status()  # By its answer, the transfers before it have been retired.
    time.sleep(0.05)
    before = metric(daemon, "gpuferry_transfer_bytes_total")
    with quick_gpu(daemon):
        for seed in range(6):
            it.near.write(data := noise(SIZE, seed))
            receipt = it.put.start().wait(10)
            assert it.arrived()
            assert receipt.nbytes == data.reshape(SHAPE)[it.reads].nbytes
            assert receipt.path == ("kernel" if "pieces" in index else "copy")
            moved += receipt.nbytes
    eventually(lambda: metric(daemon, "gpuferry_transfer_bytes_total") == before + moved)
    it.put.close()
    eventually(lambda: calls(daemon, "cuGraphExecDestroy") == calls(daemon, "cuGraphInstantiate"))


@pytest.mark.parametrize("ending", ["revoke", "expire", "close theirs", "close mine"])
def test_it_ends_with_its_rights(daemon, ferry, other, ending):
    it = recorded(daemon, ferry, other, INDICES["one piece"], ttl=3 if ending == "expire" else None)
    {
        "revoke": lambda: it.owned.revoke(it.token),
        "expire": lambda: time.sleep(3),
        "close theirs": it.owned.close,
        "close mine": it.mine.close,
    }[ending]()
    with pytest.raises(gpuferry.NotFound if "close" in ending else gpuferry.AccessDenied):
        it.put.start().wait(10)
    assert not it.far.read().any()


@standin_only
@pytest.mark.parametrize("index", ["a few pieces", "long"])
def test_a_late_one_is_not_taken_for_the_one_before_and_holds_up_revoke(
    daemon, ferry, other, index
):
    it = recorded(daemon, ferry, other, INDICES[index])
    it.far.write(np.zeros(SIZE, np.uint8))
    time.sleep(0.05)
    with ThreadPoolExecutor(1) as thread:
        with fault(daemon, "stall"):
            launches, transfer = calls(daemon, "cuGraphLaunch"), it.put.start()
            eventually(lambda: calls(daemon, "cuGraphLaunch") > launches)
            with pytest.raises(TimeoutError):
                transfer.wait(0.1)
            it.put.close()
            revoking = thread.submit(it.owned.revoke, it.token)
            time.sleep(0.2)
            assert not revoking.done()
        revoking.result(10)
    assert it.arrived()
    transfer.wait(10)


@standin_only
@pytest.mark.parametrize("index", ["one piece", "long"])
def test_a_launch_that_the_driver_refuses_fails_only_its_transfer(daemon, ferry, other, index):
    it = recorded(daemon, ferry, other, INDICES[index])
    time.sleep(0.05)
    with fault(daemon, "reject"), pytest.raises(gpuferry.DeviceError):
        it.put.start().wait(10)
    assert not it.far.read().any()
    it.put.start().wait(10)
    assert it.arrived()


@standin_only
def test_a_small_piece_still_goes_round_a_busy_gpu(daemon, ferry, other):
    it = recorded(daemon, ferry, other, SMALL_PIECE)
    with fault(daemon, "busy"):
        eventually(lambda: it.put.start().wait(10).path == "staging")
    assert it.arrived()


@standin_only
def test_it_works_on_if_no_graph_can_be_made_and_gets_one_later(daemon, ferry):
    region = ferry.allocate((2, 1 << 16), device="cuda:0")
    put, before = ferry.prepare_put(region[0], region[1]), calls(daemon, "cuGraphInstantiate")
    with fault(daemon, "handles"):
        eventually(lambda: put.start().wait(10) and calls(daemon, "cuGraphInstantiate") > before)
    region.write(b"new")
    put.start().wait(10)
    assert region.read(offset=1 << 16, length=3) == b"new"
    launches = calls(daemon, "cuGraphLaunch")
    eventually(lambda: put.start().wait(10) and calls(daemon, "cuGraphLaunch") > launches)


def test_a_client_has_at_most_64_graphs_and_one_started_seldom_has_none(daemon, ferry):
    region, before = ferry.allocate((2, 1 << 16), device="cuda:0"), calls(daemon, "cuGraphCreate")
    puts = [ferry.prepare_put(region[0], region[1]) for _ in range(70)]

    def made_after_a_round():
        for put in puts:
            put.start().wait(10)
            ferry.status()  # By its answer, that transfer has most likely been retired.
        return calls(daemon, "cuGraphCreate") - before

    assert [made_after_a_round() for _ in range(3)] == [0, 0, 0]
    eventually(lambda: made_after_a_round() >= 64, 30)
    assert max(made_after_a_round() for _ in range(5)) == 64


@pytest.mark.parametrize(
    "index",
    [np.s_[5:40_000], np.array([9, 2, 7]), np.s_[:20:5]],
    ids=["piece", "indices", "kept plan"],
)
def test_a_put_to_another_node_outlives_its_link_but_not_its_rights(index):
    with nodes("cuda:0", 50_000, eager_bytes=1 << 20) as world:
        put = world.ferry.prepare_put(world.mine[index], world.theirs[index])
        for seed in range(30):
            if seed == 20:
                world.proxy.cut("messages")
                await_log(world.here, "link ended")
            world.source.write(data := noise(50_000, seed))
            receipt = put.start().wait(10)
            assert (receipt.path, receipt.nbytes) == ("eager", len(data[index]))
            assert np.array_equal(world.destination.read()[index], data[index])
        assert np.count_nonzero(world.destination.read()) == len(data[index])
        world.owned.revoke(world.token)
        with pytest.raises(gpuferry.AccessDenied):
            put.start().wait(10)
        world.mine.close()
        with pytest.raises(gpuferry.NotFound):
            put.start().wait(10)


@pytest.mark.parametrize("wrong", ["an old id", "ahead of a frame on the socket", "released"])
def test_a_request_that_may_not_run_is_not_replayed(daemon, wrong):
    with RawRing(daemon) as raw:
        answers = (raw.call(allocate={"shape": [1 << 16], "device": "cuda:0"}) for _ in range(2))
        source, destination = (pb.AllocateResponse.FromString(it).region for it in answers)
        sides = {"sources": [{"region": source}], "destinations": [{"region": destination}]}
        number = pb.PrepareResponse.FromString(raw.call(prepare={"transfer": sides})).prepared
        ids, before = iter(range(1, 9999)), calls(daemon, "cuGraphLaunch")

        def start(id_, follows=None):
            head = compact.HEAD.pack(compact.DESCRIBED, id_)
            raw.write(head + compact.prepared_description(number), follows)
            raw.ring_doorbell()
            time.sleep(0.05)

        eventually(lambda: start(next(ids)) or calls(daemon, "cuGraphLaunch") > before)
        raw.call(write={"region": source, "data": b"x"})
        if wrong == "released":
            raw.call(release={"prepared": number})
        start(1 if wrong == "an old id" else next(ids), 9999 if "ahead" in wrong else None)
        assert raw.read(destination)[:1] == b"\0"


@pytest.mark.parametrize("followed_by", ["nothing", "another's start"])
def test_a_preview_replays_nothing_unless_the_same_start_follows(followed_by):
    with checked_daemon(spin_seconds=1) as daemon, RawRing(daemon) as raw:
        answers = (raw.call(allocate={"shape": [1 << 16], "device": "cuda:0"}) for _ in range(3))
        source, *destinations = (pb.AllocateResponse.FromString(it).region for it in answers)
        sides = (
            {"sources": [{"region": source}], "destinations": [{"region": it}]}
            for it in destinations
        )
        answers = (raw.call(prepare={"transfer": it}) for it in sides)
        previewed, another = (pb.PrepareResponse.FromString(it).prepared for it in answers)

        def start(prepared, id_):
            answered = raw.words[ring.ANSWERS_WRITTEN]
            raw.write(
                compact.HEAD.pack(compact.DESCRIBED, id_) + compact.prepared_description(prepared)
            )
            raw.ring_doorbell()
            eventually(lambda: raw.words[ring.ANSWERS_WRITTEN] > answered)

        for id_ in range(1, 11):  # It is recorded meanwhile.
            start(previewed, id_)
            time.sleep(0.05)
        raw.call(write={"region": source, "data": b"x"})
        for id_ in range(11, 211):
            raw.words[ring.PREVIEWED_PREPARED], raw.words[ring.PREVIEWED] = previewed, id_
            until = time.perf_counter() + id_ % 20 * 5e-6  # Some come while the daemon waits.
            while time.perf_counter() < until:
                pass
            if followed_by != "nothing":
                start(another, id_)
            time.sleep(0.001)
        assert raw.read(destinations[0])[:1] == b"\0"
