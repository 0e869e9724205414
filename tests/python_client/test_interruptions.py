"""An exception, a signal handler or a finalizer arrives at each point of a blocking call."""

import itertools
import signal
import sys
import threading
import time
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

import gpuferry
from gpuferry._memory import serving
from gpuferry._session.carriers.grpc import GrpcCarrier
from gpuferry.v1 import ferry_pb2 as pb
from tests.conftest import target
from tests.support.faults import at_point, ctrl_c
from tests.support.hardware import busy_stream, on_gpu
from tests.support.processes import child, eventually

pytestmark = pytest.mark.timeout(170, method="thread")  # A signal could not end a hang on a lock.


CALLS = {
    "short put": lambda w: w.ferry.put(w.mine[0], w.mine[1]).wait(),
    "put and receive": lambda w: (w.ferry.put(w.mine[0], w.mine[1], notify=b""), w.mine.receive()),
    "close a region": lambda w: w.mine.close(),
    "close": lambda w: w.ferry.close(),
    "register": lambda w: w.ferry.register(bytearray(4)),
}


def worlds(daemon, carrier, monkeypatch):
    """A new client for each point in turn."""
    monkeypatch.setattr(
        "gpuferry._session.connection._SPIN_SECONDS", 0
    )  # Or there is no last point.
    for point in itertools.count():
        with gpuferry.connect(target(daemon, carrier)) as ferry:
            (mine := ferry.allocate((2, 4))).write(b"1234")
            yield SimpleNamespace(point=point, ferry=ferry, mine=mine, token=mine.share())


def assert_unreachable(other, token):
    with pytest.raises(gpuferry.NotFound):
        other.open(token)


@pytest.mark.parametrize("what", ["region", "client"])
def test_closing_succeeds_if_its_refusal_overtakes_the_farewell(daemon, other, what, monkeypatch):
    def listen(self, number, stream, real=GrpcCarrier._listen):
        def with_a_late_farewell():
            for data in stream:
                time.sleep(pb.AttachResponse.FromString(data).HasField("farewell"))
                yield data

        real(self, number, with_a_late_farewell())

    monkeypatch.setattr(GrpcCarrier, "_listen", listen)
    with gpuferry.connect(target(daemon, "grpc")) as ferry:
        region, clients = ferry.allocate(2), len(other.status().clients)
        ferry._session.connection.carrier.abort()
        eventually(lambda: len(other.status().clients) < clients)
        (region if what == "region" else ferry).close()
        assert ferry._session.connection.protocol.lost  # So it has waited for the farewell.


@pytest.mark.parametrize(
    ("carrier", "call"), [*(("local", it) for it in CALLS), ("grpc", "put and receive")]
)
@pytest.mark.slow
def test_ctrl_c_leaves_the_client_usable_or_ended(daemon, other, carrier, call, monkeypatch):
    states = set()
    for world in worlds(daemon, carrier, monkeypatch):
        with suppress(KeyboardInterrupt), at_point(world.point, ctrl_c) as reached:
            CALLS[call](world)
        try:
            fresh = world.ferry.register(bytearray(b"ab")) if call == "register" else None
            (fresh := fresh or world.ferry.allocate(2)).write(b"a")
            world.ferry.put(fresh[0], fresh[1]).wait(5)
            assert fresh.read() == b"aa"
            world.ferry.flush(5)
            states.add("usable")
        except (gpuferry.Unavailable, gpuferry.Cancelled):
            states.add("ended")
        world.ferry.close()
        assert_unreachable(other, world.token)
        if not reached:
            break
    assert world.point > 15
    assert "usable" in states


@pytest.mark.parametrize("carrier", ["local", "grpc"])
@pytest.mark.parametrize("closing", ["client", "region"])
@pytest.mark.slow
def test_a_handler_can_close_at_any_point(daemon, other, carrier, closing, monkeypatch):
    def close():
        world.ferry.close() if closing == "client" else spare.close()
        assert_unreachable(other, token)

    for world in worlds(daemon, carrier, monkeypatch):
        token = (spare := world.ferry.allocate(1)).share()
        with (
            suppress(*[gpuferry.Error] * (closing == "client")),
            at_point(world.point, close) as reached,
        ):
            CALLS["put and receive"](world)
        if not reached:
            break
        if closing == "region":
            assert world.mine.read() == b"12341234"
        with pytest.raises(gpuferry.Error):
            spare.receive(5)
    assert world.point > 15


def test_a_handler_that_starts_a_transfer_succeeds_or_is_told_why_not(daemon, monkeypatch):
    def put():
        try:
            results.add(world.ferry.put(world.mine[0, 0], world.mine[1, 0]).wait(5).nbytes)
        except gpuferry.Unsupported as error:
            results.add("signal handler" in str(error) and "refused")

    results = set()
    for world in worlds(daemon, "local", monkeypatch):
        with at_point(world.point, put) as reached:
            CALLS["put and receive"](world)
        assert world.mine.read() == b"12341234"
        if not reached:
            break
    assert results == {1, "refused"}


def test_ctrl_c_never_leaves_a_stream_held(daemon, monkeypatch):
    held = on_gpu("create_stream", False)
    for world in worlds(daemon, "local", monkeypatch):
        with busy_stream() as (stream, _):
            transfer = world.ferry.put(world.mine[0], world.mine[1], stream=stream)
            with suppress(KeyboardInterrupt), at_point(world.point, ctrl_c) as reached:
                transfer.wait_on(int(held))
        eventually(lambda: on_gpu("stream_state", 0, held) == "idle", 2)
        if not reached:
            break
    assert world.point > 15


def test_a_finalizer_on_the_serving_thread_can_close(daemon, other, monkeypatch):
    def copy(*arguments, real=serving.copy_pieces):
        spare.close(), ferry.close()
        closed.set()
        real(*arguments)

    ferry, closed = daemon.connect(), threading.Event()
    token, spare = ferry.register(np.ones(4, np.uint8)).share(), ferry.allocate(1)
    monkeypatch.setattr(serving, "copy_pieces", copy)
    with pytest.raises(gpuferry.NotFound):
        other.get(other.open(token), other.allocate(4)).wait(5)
    assert closed.wait(5)


def closes_on_sigterm(run_dir):
    import signal

    ferry = gpuferry.connect(run_dir)
    region = ferry.allocate(8)
    signal.signal(signal.SIGTERM, lambda *_: (ferry.close(), sys.exit(3)))
    print("waiting")
    region.receive()


def test_a_worker_closes_its_client_on_sigterm_while_it_sleeps(daemon):
    with child(closes_on_sigterm, daemon.run_dir) as worker:
        worker.hear()
        time.sleep(0.2)
        worker.send_signal(signal.SIGTERM)
        assert worker.wait(2) == 3
