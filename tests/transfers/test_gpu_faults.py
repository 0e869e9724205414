"""Streams, events, wake-ups, paths and driver faults."""

import os
import subprocess
import sys
import time
import urllib.error
import urllib.request

import grpc
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import gpuferry
from tests.conftest import checked_daemon, target
from tests.support.hardware import CHUNK, Memory, cuda, fault, on_gpu, standin_only
from tests.support.processes import eventually, metric

ROWS = np.random.default_rng(0).permutation(64)


def shuffle(ferry, source, destination, into=ROWS[::-1], **options):
    """Move 64 rows, and check them."""
    memories = Memory(64 * 512, source, seed=1), Memory(64 * 512, destination)
    mine, theirs = (ferry.register(memory.view((64, 512))) for memory in memories)
    receipt = ferry.put(mine[ROWS], theirs[into], **options).wait(20)
    sent, arrived = (memory.read().reshape(64, 512) for memory in memories)
    assert np.array_equal(arrived[into], sent[ROWS])
    return receipt


def test_contexts_are_made_on_first_use_unless_asked_for():
    with checked_daemon() as daemon, daemon.connect() as ferry:
        shuffle(ferry, "cpu", "cpu")
        assert not any(gpu.active or gpu.streams or gpu.events for gpu in ferry.status().gpus)
        shuffle(ferry, "cuda:0", "cuda:0")
        assert [gpu.active for gpu in ferry.status().gpus].count(True) == 1
    with checked_daemon(eager_contexts=True) as daemon, daemon.connect() as ferry:
        assert all(gpu.active for gpu in ferry.status().gpus)


@pytest.mark.parametrize("spin", [0, 0.002])
def test_the_smallest_pools_serve_many_transfers_asleep_or_spinning(spin):
    settings = {"max_streams": 3, "max_events": 1, "max_poll": 1, "spin_seconds": spin}
    with checked_daemon(**settings) as daemon, daemon.connect() as ferry:
        memories = Memory(300 * 64, "cuda:0", seed=1), Memory(300 * 64, "cuda:0")
        mine, theirs = (ferry.register(memory.view((100, 3, 64))) for memory in memories)
        transfers = [ferry.put(mine[n, 1], theirs[n, 1]) for n in range(100)]
        transfers += [ferry.put(mine[n, ::2], theirs[n, ::2]) for n in range(100)]
        for n in range(100):
            transfers.append(ferry.put(mine[n, 1], theirs[n, 1]))
            transfers[-1].wait(20)
        assert sum(transfer.wait(20).nbytes for transfer in transfers) == 400 * 64
        assert np.array_equal(memories[0].read(), memories[1].read())
        gpu = ferry.status().gpus[0]
        assert (gpu.streams, gpu.events) == (3, 1)


@standin_only
def test_a_sleeping_loop_is_woken_by_slow_work(daemon, ferry):
    with fault(daemon, "slow"):
        assert shuffle(ferry, "cuda:0", "cuda:0").seconds > 0.02


def test_receipts_name_the_path(ferry):
    assert shuffle(ferry, "cpu", "cpu").path == "memcpy"
    assert shuffle(ferry, "cuda:0", "cuda:0").path == "kernel"
    assert shuffle(ferry, "cuda:0", "cpu", into=np.arange(64)).path == "gather"
    for ends in ("cuda:0", "cpu"), ("cpu", "cuda:0"):
        assert shuffle(ferry, *ends, direct=True)[3:] == (False, "", "kernel")


def test_scattered_host_memory_can_be_kept_away_from_kernels():
    with checked_daemon(kernel_across_pcie=False) as daemon, daemon.connect() as ferry:
        for ends in ("cuda:0", "cpu"), ("cpu", "cuda:0"):
            receipt = shuffle(ferry, *ends)
            assert (receipt.path, receipt.staged) == ("staging", True)
            assert "kernel_across_pcie is off" in receipt.reason


@pytest.mark.parametrize("size", [1, 2, 3, 255, 4096, 4097, (32 << 10) - 1, 32 << 10])
def test_a_small_upload_writes_its_own_bytes_and_no_others(ferry, size):
    host, gpu = (ferry.allocate(1 << 16, device=device) for device in ("cpu", "cuda:0"))
    host.write(sent := np.random.default_rng(size).bytes(1 << 16))
    for at in 0, 7, (1 << 16) - size:  # The first one also pins the host's memory.
        gpu.write(bytes(1 << 16))
        ferry.put(host[-size:], gpu[at : at + size]).wait(20)
        assert gpu.read() == (bytes(at) + sent[-size:]).ljust(1 << 16, b"\0")


@pytest.mark.parametrize(("before", "size"), [(100, 4096), (4000, 4097), (2048, 4096), (1, 3)])
def test_a_small_upload_may_straddle_two_chunks(ferry, before, size):
    memory, host = Memory.chunked(2), ferry.allocate(size)
    gpu, expected, at = ferry.register(memory.view((2 * CHUNK,))), memory.read(), CHUNK - before
    for seed in range(2):
        host.write(sent := np.random.default_rng(seed).bytes(size))
        ferry.put(host, gpu[at : at + size]).wait(20)
        expected[at : at + size] = np.frombuffer(sent, np.uint8)
        assert np.array_equal(memory.read(), expected)


@standin_only
def test_an_upload_that_fails_halfway_ends_only_once_it_is_quiet(daemon, ferry):
    host, gpu = (ferry.allocate(15, device=device) for device in ("cpu", "cuda:0"))
    ferry.put(host, gpu).wait(20)
    with fault(daemon, "half"):
        with fault(daemon, "stall"):
            transfer = ferry.put(host, gpu)
            with pytest.raises(TimeoutError):
                transfer.wait(0.2)
        with pytest.raises(gpuferry.DeviceError, match="INVALID_VALUE"):
            transfer.wait(20)


def small_copy(ferry, rows, **options):
    rows.write(sent := os.urandom(4097))
    receipt = ferry.put(rows[0], rows[1], **options).wait(20)
    assert rows.read() == 2 * sent
    return receipt


@standin_only
def test_a_small_copy_goes_round_by_the_host_only_while_the_gpu_is_busy():
    with checked_daemon() as daemon, daemon.connect() as ferry:
        rows = ferry.allocate((2, 4097), device="cuda:0")
        with fault(daemon, "busy"):
            eventually(lambda: small_copy(ferry, rows).staged)
            assert "time slice" in small_copy(ferry, rows).reason
            assert small_copy(ferry, rows, direct=True).path == "copy"
        eventually(lambda: small_copy(ferry, rows).path == "copy")
        assert metric(daemon, "gpuferry_fallbacks_total", reason="gpu_busy") >= 2
        assert not any(pool.used_bytes for pool in ferry.status().staging)


@standin_only
def test_a_small_copy_on_a_busy_gpu_needs_no_pinned_memory():
    with checked_daemon() as daemon, daemon.connect() as ferry:
        rows = ferry.allocate((2, 4097), device="cuda:0")
        small_copy(ferry, rows)
        with fault(daemon, "busy"), fault(daemon, "pin"):
            assert {small_copy(ferry, rows).path for _ in range(20)} == {"copy"}


@standin_only
def test_a_busy_gpu_keeps_its_multiprocessors(daemon, ferry):
    with fault(daemon, "busy"):
        assert "another process is using the GPU" in shuffle(ferry, "cuda:0", "cpu").reason


@standin_only
def test_peers_copy_directly_and_other_gpus_stage(ferry):
    assert shuffle(ferry, "cuda:0", "cuda:1", direct=True).path == "gather"
    receipt = shuffle(ferry, "cuda:0", "cuda:2")
    assert receipt.staged
    assert "no peer access" in receipt.reason
    with pytest.raises(gpuferry.Unsupported, match=r"direct: .*no peer access"):
        shuffle(ferry, "cuda:0", "cuda:2", direct=True)
    source, chunked = Memory(64, "cuda:1", seed=1), Memory.chunked(1)
    ferry.put(
        ferry.register(source.view()), ferry.register(chunked.view((64,))), direct=True
    ).wait()
    assert np.array_equal(chunked.read(0, 64), source.read())


@standin_only
def test_memory_that_cannot_be_pinned_is_staged_with_the_reason():
    with checked_daemon(kernel_across_pcie=False) as daemon, daemon.connect() as ferry:
        with fault(daemon, "pin"), pytest.raises(gpuferry.DeviceError, match="OPERATING_SYSTEM"):
            shuffle(ferry, "cuda:0", "cpu")
        shuffle(ferry, "cuda:0", "cpu")  # The daemon's own buffers get another try.
        with fault(daemon, "pin"):
            assert "cannot be opened" in shuffle(ferry, "cuda:0", "cpu", np.arange(64)).reason


@standin_only
def test_faults_that_are_not_sticky_fail_one_transfer():
    with checked_daemon() as daemon, daemon.connect() as ferry:
        region = ferry.allocate((4, 8), device="cuda:0")
        with fault(daemon, "full"), pytest.raises(gpuferry.LimitExceeded, match="no room"):
            ferry.put(region[::2], region[1::2]).wait()  # The kernel's tables need GPU memory.
        for _ in range(2):
            for sides in (region[0], region[1]), (region[::2], region[1::2]):
                with fault(daemon, "reject"), pytest.raises(gpuferry.DeviceError):
                    ferry.put(*sides).wait(20)
            shuffle(ferry, "cuda:0", "cuda:0")


@standin_only
def test_a_sticky_error_fails_every_waiter_and_health_and_ends_the_daemon():
    with checked_daemon() as daemon, daemon.connect() as ferry, daemon.connect() as other:
        region, bystander = ferry.allocate((4, 8), device="cuda:0"), other.allocate(1)
        with fault(daemon, "sticky"):
            with fault(daemon, "stall"):
                transfers = [ferry.put(region[0], region[1]), ferry.put(region[::2], region[1::2])]
                transfers.append(ferry.put(region[0], region[1], after=transfers))
                time.sleep(0.05)  # The loop is asleep when the context fails.
            for wait in *(transfer.wait for transfer in transfers), bystander.receive:
                with pytest.raises(gpuferry.DeviceError, match="ILLEGAL_ADDRESS"):
                    wait(10)
        with pytest.raises(urllib.error.HTTPError, match="503"):
            urllib.request.urlopen(daemon.metrics_url.replace("metrics", "healthz"))
        with grpc.insecure_channel(f"unix:{daemon.run_dir}/grpc.sock") as channel:
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.NOT_SERVING
        assert daemon._process.wait(10) == 70


@standin_only
def test_calls_during_capture_are_refused(ferry):
    region, stream = ferry.allocate((2, 4), device="cuda:0"), on_gpu("create_stream", False)
    transfer = ferry.put(region[0], region[1])
    cuda("cuStreamBeginCapture", stream, 0)
    for call in (
        lambda: ferry.put(region[0], region[1], stream=stream),
        lambda: transfer.wait_on(stream),
    ):
        with pytest.raises(gpuferry.InvalidRequest, match="capturing"):
            call()
    cuda("cuStreamEndCapture", stream)


@standin_only
def test_put_straight_after_a_slow_kernel_on_the_current_stream(daemon, carrier):
    with gpuferry.connect(target(daemon, carrier)) as ferry:
        source, destination = Memory(8, "cuda:0"), Memory(8, "cuda:0")
        mine, theirs = ferry.register(source.view()), ferry.register(destination.view())
        output = np.arange(8, dtype=np.uint8)
        with fault(psutil.Process(), "stall"):
            on_gpu("copy", source.address, output.ctypes.data, 8, 0)
            transfer = ferry.put(mine, theirs)
            time.sleep(0.1)
        transfer.wait()
        assert np.array_equal(destination.read(), output)


@standin_only
@pytest.mark.parametrize("where", ["in a call", "on a stream's thread"])
def test_the_stand_in_survives_a_collection_that_frees_gpu_memory(where):
    script = f"""
from tests.support import standin
standin.install()
from tests.support.hardware import Memory
from tests.support.standin import machine
garbage, memory = [Memory(8, "cuda:0")], Memory(8, "cuda:0", seed=1)
stream = machine.streams["default", 0]
def put(operation, real=stream.work.put):
    real(garbage.clear) if {where != "in a call"} else garbage.clear()
    real(operation)
stream.work.put = put
print(memory.read().any(), garbage)
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=20) == b"True []\n"


@standin_only
def test_the_script_for_the_sanitizer_runs():
    said = subprocess.check_output([sys.executable, "-m", "tests.support.kernel"], text=True)
    assert said.startswith("441 launches")


@standin_only
def test_a_repeated_strided_put_is_still_refused_during_a_capture(ferry):
    stream, memories = on_gpu("create_stream", False), [Memory(6000, "cuda:0") for _ in range(2)]
    views = memories[0].view((60, 100)), memories[1].view((60, 100), strides=(1, 60))
    for view in views:
        view.__cuda_array_interface__["stream"] = int(stream)
    sides = [*map(ferry.register, views)]
    for _ in range(4):
        (transfer := ferry.put(*sides, stream=False)).wait()
        ferry.status()
    assert transfer.frame
    cuda("cuStreamBeginCapture", stream, 0)
    try:
        with pytest.raises(gpuferry.InvalidRequest, match="capturing"):
            ferry.put(*sides, stream=False)
    finally:
        cuda("cuStreamEndCapture", stream)
