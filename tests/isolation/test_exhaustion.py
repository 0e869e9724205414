"""The daemon runs out of something. The transfer fails, is quiet, and the daemon serves on."""

import os
import resource
import signal
import subprocess
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
from google import protobuf

import gpuferry
from gpuferry import embedding
from gpuferry.v1.local_pb2 import Request
from tests.conftest import checked_daemon
from tests.support.faults import limited, short_of
from tests.support.hardware import Memory, noise, standin_only
from tests.support.nodes import nodes
from tests.support.processes import await_log, eventually, metric

MIB = 1 << 20


@pytest.mark.parametrize(
    "what",
    [
        "address space",
        "descriptors",
        *(pytest.param(name, marks=standin_only) for name in ("full", "pin", "handles")),
    ],
)
@pytest.mark.parametrize("short", ["near", "far"])
@pytest.mark.slow
def test_each_first_transfer_of_its_kind_succeeds_or_fails_quietly(what, short):
    """Threads, streams, buffers and sockets are made for the first transfer that needs them."""
    shape, rows = (512, 16_384), np.random.default_rng(0).permutation(512)
    size, failed = shape[0] * shape[1], []
    with (
        checked_daemon(peer_timeout=1) as near,
        checked_daemon(peer_timeout=1) as far,
        near.connect() as ferry,
        far.connect() as owner,
    ):
        cases = []
        for devices in ("cpu", "cpu"), ("cuda:0", "cuda:0"), ("cuda:0", "cpu"):
            for holder in ferry, owner:
                source, target = Memory(size, devices[0], seed=1), Memory(size, devices[1])
                mine, owned = (
                    ferry.register(source.view(shape)),
                    holder.register(target.view(shape)),
                )
                cases.append((source, target, mine, owned.share(write=True)))

        def put(source, target, mine, token):
            ferry.put(mine[rows], ferry.open(token)[rows], timeout=5).wait(10)
            assert np.array_equal(target.read(), source.read())

        with short_of(what, near if short == "near" else far):
            for case in cases:
                try:
                    put(*case)
                except (gpuferry.LimitExceeded, gpuferry.DeviceError, gpuferry.Unavailable):
                    failed.append(case)
        assert failed
        time.sleep(0.3)  # What a failed put had sent may still be landing on the far node.
        for source, target, *_ in cases:
            source.write(noise(size, seed=2))
            target.write(np.zeros(size, np.uint8))
        put(*cases[0])  # A thread that starts now would find any work that was left in a queue.
        time.sleep(0.3)
        assert not any(target.read().any() for _, target, *_ in cases[1:])
        for case in cases:
            put(*case)


def test_regions_that_are_closed_after_a_put_with_no_room_for_threads_stay_untouched():
    with checked_daemon() as daemon, daemon.connect() as ferry:
        regions = [ferry.allocate(8 * MIB) for _ in range(4)]
        source, destination = map(np.asarray, regions[:2])
        with short_of("address space", daemon):
            with suppress(gpuferry.LimitExceeded):
                ferry.put(*regions[:2]).wait(5)
            regions[0].close(), regions[1].close()
        source[:], destination[:] = 9, 0
        ferry.put(*regions[2:]).wait(5)
        time.sleep(0.3)
        assert not destination.any()


@pytest.mark.parametrize(
    ("what", "device"),
    [
        ("address space", "cpu"),
        ("descriptors", "cpu"),
        pytest.param("import", "cuda:0", marks=standin_only),
        pytest.param("handles", "cuda:0", marks=standin_only),
    ],
)
def test_a_registration_that_finds_no_room_is_refused_and_the_client_goes_on(what, device):
    with checked_daemon() as daemon, daemon.connect() as ferry:
        memory, mappings = Memory(32 * MIB, device, seed=1), ferry.status().mappings
        with short_of(what, daemon), pytest.raises(gpuferry.LimitExceeded):
            ferry.register(memory.view())
        assert ferry.status().mappings == mappings
        assert ferry.register(memory.view()).read(length=99) == memory.read(0, 99).tobytes()


@pytest.mark.slow
def test_a_log_that_nobody_reads_costs_only_lines(tmp_path_factory):
    run_dir, name = tmp_path_factory.mktemp("run"), "\N{SNOWMAN}" * 200
    command = [*embedding.COMMAND, f"--run-dir={run_dir}", "--metrics=127.0.0.1:0"]

    def fill_the_log():
        before = metric(status, "gpuferry_log_lines_dropped_total")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("sys.argv", [name])
            while metric(status, "gpuferry_log_lines_dropped_total") == before:
                for _ in range(100):
                    gpuferry.connect(run_dir, 3).close()

    with subprocess.Popen(command, stderr=subprocess.PIPE) as daemon:
        try:
            with gpuferry.connect(run_dir, 60) as ferry:
                status, region = ferry.status(), ferry.allocate((2, 4))
                fill_the_log()
                assert ferry.put(region[0], region[1]).wait(1).nbytes == 4
            eventually(lambda: any(b"lines were dropped" in line for line in daemon.stderr))
            fill_the_log()
            os.kill(daemon.pid, signal.SIGTERM)
            assert daemon.wait(5) == 0
        finally:
            daemon.kill()


@pytest.mark.parametrize("method", ["put", "get"])
@pytest.mark.parametrize("short", ["here", "there"])
def test_an_eager_payload_that_finds_no_memory_fails_its_transfer(monkeypatch, short, method):
    # Otherwise malloc could serve the payload from what it has reserved for other threads.
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    with nodes(size=8 * MIB, eager_bytes=8 * MIB, tcp_sockets=1) as world:
        start = getattr(world.ferry, method)
        sides = (world.mine, world.theirs) if method == "put" else (world.theirs, world.mine)
        # These need the payload sockets, whose threads have thus been started.
        world.ferry.put(world.mine, world.theirs, direct=True).wait(5)
        world.ferry.get(world.theirs, world.mine, direct=True).wait(5)
        # The sender must then keep a copy of what its socket has not taken yet.
        world.proxy.alter = lambda data: time.sleep(0.002) or data
        with short_of("address space", getattr(world, short)):
            transfers = [start(*sides) for _ in range(2)]
            world.ferry.flush(5)
        with pytest.raises(gpuferry.Unavailable):
            transfers[-1].wait()
        await_log(getattr(world, short), "out of memory")
        world.proxy.alter = bytes
        assert start(*sides).wait(5).nbytes == 8 * MIB


def test_a_call_whose_answer_finds_no_memory_is_still_answered(monkeypatch):
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    with checked_daemon() as daemon, daemon.connect(timeout=5) as ferry:
        region, outcomes = ferry.allocate(3 * MIB), []
        region.write(data := noise(3 * MIB, 1).tobytes())
        used = psutil.Process(daemon.pid).memory_info().vms
        # An answer is copied several times, and each of those in turn is the one to fail.
        for spare in range(0, 40 * MIB, MIB):
            with limited(daemon, resource.RLIMIT_AS, used + spare):
                try:
                    outcomes.append(region.read() == data)
                except gpuferry.LimitExceeded as error:
                    outcomes.append(str(error))
        assert set(outcomes) == {True, "the daemon is out of memory"}


def test_a_request_that_finds_no_memory_to_be_decoded_is_not_called_garbage(monkeypatch):
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(MIB // 8))
    with checked_daemon() as daemon, daemon.connect() as ferry:
        region, used = ferry.allocate(8), psutil.Process(daemon.pid).memory_info().vms
        request = Request(notify={"token": region.share(), "payload": bytes(16 * MIB)})
        # There is room for its bytes, but not for their decoded copy too.
        with (
            limited(daemon, resource.RLIMIT_AS, used + 28 * MIB),
            pytest.raises(gpuferry.LimitExceeded, match="out of memory"),
        ):
            region.session.ask(request)


@pytest.mark.skipif(
    tuple(map(int, protobuf.__version__.split(".")[:2])) < (7, 37),
    reason="this protobuf crashes if it has no memory to set a field",
)
def test_a_client_whose_news_finds_no_memory_is_ended_and_not_left_waiting(monkeypatch):
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    # Otherwise malloc would keep what the earlier rounds have freed, and never run short again.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(MIB // 8))
    payload, outcomes = noise(MIB, 1).tobytes(), set()
    with checked_daemon(max_notification_bytes=MIB) as daemon:
        # A notification is copied several times, and each of those in turn is the one to fail.
        for spare in range(0, 16 * MIB, MIB // 2):
            with daemon.connect() as ferry, daemon.connect() as owner:
                region = owner.allocate(8)
                theirs = ferry.open(region.share(write=True))
                used = psutil.Process(daemon.pid).memory_info().vms
                try:
                    with limited(daemon, resource.RLIMIT_AS, used + spare):
                        theirs.notify(payload)
                except gpuferry.LimitExceeded:
                    continue  # Its sender knows, so nobody waits.
                try:
                    outcomes.add(region.receive(timeout=5) == payload)
                except gpuferry.LimitExceeded as error:
                    outcomes.add(str(error))
    assert outcomes == {True, "the daemon is out of memory"}
