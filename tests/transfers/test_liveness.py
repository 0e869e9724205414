"""Processes die, fork, stall and hide in containers."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import gpuferry
from gpuferry import embedding
from tests.conftest import checked_daemon, target
from tests.support.hardware import Memory, busy_stream, fault, on_gpu, standin_only
from tests.support.processes import child, eventually


def victim(where, device, token, state):
    ferry = gpuferry.connect(where)
    mine, theirs = ferry.allocate((256, 1 << 16), device=device), ferry.open(token)
    own = mine.share(write=True)
    with busy_stream() as (stream, _):
        if state == "never ready":
            ferry.put(mine, theirs, stream=stream)
        elif state == "transferring":
            for _ in range(200):
                ferry.put(mine, theirs, stream=False)
        ferry.status()
        print(own)
        time.sleep(60)


@pytest.mark.parametrize("state", ["registered", "transferring", "never ready"])
def test_a_killed_client_leaves_nothing_and_its_waiters_get_an_error(
    daemon, ferry, carrier, device, state
):
    mine = ferry.allocate((256, 1 << 16), device=device)
    before = ferry.status().mappings
    with child(victim, target(daemon, carrier), device, mine.share(write=True), state) as process:
        theirs = ferry.open(process.hear())
        with busy_stream() as (stream, _):
            waiting = ferry.put(mine, theirs, stream=stream)
            ferry.status()
            process.kill()
            deadline = time.monotonic() + 2
            with pytest.raises(gpuferry.NotFound):
                waiting.wait(2)

    def released():
        return (len((now := ferry.status()).clients), now.mappings) == (1, before)

    eventually(released, deadline - time.monotonic())
    assert ferry.put(mine[0], mine[1]).wait().nbytes == 1 << 16


@standin_only
def test_a_copy_that_is_stuck_keeps_only_its_own_region_of_a_dead_client(daemon, ferry):
    before, doomed = ferry.status().mappings, daemon.connect()
    busy = doomed.allocate((2, 1 << 20), device="cuda:0")
    for _ in range(20):
        doomed.allocate(1)
    doomed.put(busy[0], busy[1]).wait()
    with fault(daemon, "stall"):
        doomed.put(busy[0], busy[1])
        doomed.status()
        doomed._session.disconnect()
        eventually(lambda: ferry.status().mappings == before + 1)
    eventually(lambda: ferry.status().mappings == before)


def forking_parent(where):
    import gc

    ferry = gpuferry.connect(where)
    region, on_a_gpu = ferry.allocate(4), ferry.allocate(4, device="cuda:0")
    source = on_a_gpu if "://" in where else ferry.register(bytearray(4))
    if not (pid := os.fork()):
        with pytest.raises(gpuferry.Unavailable, match="parent"):
            region.share()
        for closing in region, on_a_gpu, source, ferry:
            closing.close()
        del region, on_a_gpu, source, ferry, closing
        gc.collect()
        sys.exit(0)  # In good order, so that every finalizer and exit handler runs.
    assert os.waitpid(pid, 0)[1] == 0
    source.write(b"mine")
    ferry.put(source, copy := ferry.allocate(4, device="cuda:0")).wait()
    ferry.put(copy, on_a_gpu).wait()
    ferry.put(on_a_gpu, region).wait()
    ferry.register(on_a_gpu)  # Its memory can still be exported.
    if not (pid := os.fork()):
        time.sleep(60)
        os._exit(0)
    print(region.share(), pid)
    time.sleep(60)


def test_forked_children_neither_harm_nor_prolong_the_parents_regions(daemon, ferry, carrier):
    with child(forking_parent, target(daemon, carrier)) as parent:
        token, orphan = parent.hear().split()
        try:
            mine = ferry.allocate(4)
            ferry.get(ferry.open(token), mine).wait()
            assert mine.read() == b"mine"
            parent.kill()
            eventually(lambda: len(ferry.status().clients) == 1, 2)
            with pytest.raises(gpuferry.NotFound):
                ferry.open(token)
        finally:
            os.kill(int(orphan), signal.SIGKILL)


def test_a_dead_daemon_ends_every_wait_and_a_new_one_takes_over(tmp_path_factory, carrier):
    run_dir = tmp_path_factory.mktemp("run")
    with checked_daemon(run_dir=run_dir) as daemon:
        ferry = gpuferry.connect(target(daemon, carrier))
        memory, held = Memory(64, "cuda:0", seed=1), on_gpu("create_stream", False)
        region, kept = ferry.register(memory.view((2, 32))), memory.read()
        token = region.share()
        with busy_stream() as (stream, _):
            transfer = ferry.put(region[0], region[1], stream=stream)
            transfer.wait_on(int(held))
            ferry.status()
            os.kill(daemon.pid, signal.SIGKILL)
            on_gpu("synchronize", held)
        with pytest.raises(gpuferry.Unavailable) as caught:
            transfer.wait(2)
        assert caught.value.outcome_unknown
        for call in region.receive, region.share, lambda: ferry.put(region[0], region[1]):
            with pytest.raises(gpuferry.Unavailable):
                call()
        region.close()
        ferry.close()
        assert np.array_equal(memory.read(), kept)
    assert (run_dir / "local.sock").exists()
    with (
        checked_daemon(run_dir=run_dir, listen=daemon.address) as daemon,
        daemon.connect() as ferry,
    ):
        with pytest.raises(gpuferry.NotFound, match="restarted"):
            ferry.open(token)
        with pytest.raises(gpuferry.Unavailable, match="already serving"):
            checked_daemon(run_dir=run_dir).__enter__()
        daemon.connect().close()


def test_a_stopped_daemon_means_not_yet(carrier):
    with checked_daemon() as daemon, gpuferry.connect(target(daemon, carrier), 1) as ferry:
        region = ferry.allocate((2, 4))
        os.kill(daemon.pid, signal.SIGSTOP)
        try:
            transfer = ferry.put(region[0], region[1])
            for call in lambda: transfer.wait(0.05), region.close:
                with pytest.raises(TimeoutError):
                    call()
            with pytest.raises(gpuferry.Unavailable, match="no daemon answered"):
                gpuferry.connect(target(daemon, carrier), timeout=0.2)
        finally:
            os.kill(daemon.pid, signal.SIGCONT)
        region.close()
        assert transfer.done() or carrier == "grpc"


def test_closing_wakes_a_thread_that_waits(ferry):
    regions, caught = [ferry.allocate(1), ferry.allocate(1)], []

    def receive(region):
        with pytest.raises(gpuferry.Error) as error:
            region.receive()
        caught.append(error.type)

    for region, close in zip(regions, (regions[0].close, ferry.close), strict=True):
        thread = threading.Thread(target=receive, args=(region,))
        thread.start()
        time.sleep(0.05)
        close()
        thread.join()
    assert caught == [gpuferry.NotFound, gpuferry.Cancelled]


def test_sigterm_lets_running_transfers_finish_and_refuses_new_ones():
    with checked_daemon(drain_timeout=30) as daemon, daemon.connect() as ferry:
        region = ferry.allocate((2, 4))
        with busy_stream() as (stream, finish):
            transfer = ferry.put(region[0], region[1], stream=stream)
            ferry.status()
            daemon._process.terminate()
            with pytest.raises(gpuferry.Unavailable, match="shutting down"):  # noqa: PT012
                while True:
                    ferry.put(region[0], region[1]).wait()
            finish()
        assert transfer.wait().nbytes == 4
        assert daemon._process.wait(10) == 0


def embedder():
    with gpuferry.embedded() as daemon:
        print(daemon.pid)
        time.sleep(60)


def test_an_embedded_daemon_ends_with_its_killed_owner():
    with child(embedder) as owner:
        daemon = psutil.Process(int(owner.hear()))
    eventually(lambda: not daemon.is_running() or daemon.status() == psutil.STATUS_ZOMBIE)


ENDS = {
    "cancel": gpuferry.Cancelled,
    "timeout": gpuferry.DeadlineExceeded,
    "revoke": gpuferry.AccessDenied,
    "expire": gpuferry.AccessDenied,
    "close": gpuferry.NotFound,
    "leave": gpuferry.NotFound,
}


@standin_only
@pytest.mark.parametrize("ending", ENDS)
@pytest.mark.parametrize("way", ["put", "get"])
def test_a_transfer_that_is_stopped_in_mid_flight_leaves_its_memory_quiet(
    daemon, far_daemon, ferry, owner, way, ending
):
    """The source's GPU stalls with some windows queued, and more to come than can be in flight."""
    size, putting = 160 << 20, way == "put"
    source, destination = Memory(size, "cuda:0"), Memory(size, "cpu")
    source.write(np.ones(size, np.uint8))
    ours, others = (source, destination) if putting else (destination, source)
    mine, owned = ferry.register(ours.view()), owner.register(others.view())

    def start(token, part=slice(None), **options):
        sides = mine[part], ferry.open(token)[part]
        return ferry.put(*sides, **options) if putting else ferry.get(*sides[::-1], **options)

    start(owned.share(write=True), slice(1 << 20)).wait()  # It pins the memory, and connects.
    token = owned.share(write=True, ttl=0.5 if ending == "expire" else None)
    end = {"revoke": lambda: owned.revoke(token), "close": owned.close, "leave": owner.close}
    with ThreadPoolExecutor(1) as thread, fault(daemon if putting else far_daemon, "stall"):
        transfer = start(token, timeout=0.5 if ending == "timeout" else 60)
        time.sleep(0.2)
        assert not transfer.done()
        ended = thread.submit(end.get(ending, transfer.cancel if ending == "cancel" else int))
        time.sleep(0.5)
    ended.result()
    with pytest.raises(ENDS[ending]):
        transfer.wait(5)
    if putting and far_daemon is not daemon and ending in ("cancel", "timeout"):
        owned.revoke(token)  # Until then, bytes that are under way may land on the other node.
    assert not destination.read().all()
    source.write(np.full(size, 2, np.uint8))
    destination.write(np.zeros(size, np.uint8))
    time.sleep(0.1)
    assert not destination.read().any()


@standin_only
def test_quiet_outranks_deadlines(daemon, ferry, other):
    source, destination = Memory(160 << 20, "cuda:0", seed=1), Memory(320 << 20, "cpu")
    mine, owned = ferry.register(source.view()), other.register(destination.view((160 << 20,)))
    token = owned.share(write=True)
    theirs = ferry.open(token)
    ferry.put(mine[:1], theirs[:1]).wait()
    revoking = threading.Thread(target=owned.revoke, args=(token,))
    with fault(daemon, "stall"):
        transfer = ferry.put(mine, theirs, timeout=0.3)
        with pytest.raises(TimeoutError):
            transfer.wait(0.5)
        revoking.start()
        revoking.join(0.1)
        assert revoking.is_alive()
    revoking.join()
    with pytest.raises(gpuferry.DeadlineExceeded):
        transfer.wait()
    assert not destination.read(128 << 20).any()  # Only the windows in flight landed.


CONTAINER = ["unshare", "--pid", "--ipc", "--net", "--mount-proc", "--fork", "--kill-child"]


def contained(run_dir, seed):
    import ctypes
    import subprocess

    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "shm", "/dev/shm"], check=True)
    os.umask(0)
    memories = [Memory(80 << 20, "cpu", seed), Memory(80 << 20, "cuda:0"), Memory.chunked(40)]
    gpuferry.connect(run_dir).close()  # So that nothing is left to import once we are nobody.
    if STANDIN:  # noqa: F821
        os.chmod(os.environ["STANDIN_MEMORY"], 0o777)
    os.setuid(65534)
    ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE: nobody may trace us.
    with gpuferry.connect(run_dir) as ferry:
        host, whole, chunked = (ferry.register(memory.view()) for memory in memories)
        print("registered")
        input()
        ferry.put(whole, chunked, after=[ferry.put(host, whole)]).wait()
        same = all(np.array_equal(memory.read(), memories[0].read()) for memory in memories)
        print(same, os.getpid(), ferry.status().pid)
        sys.stdin.read()


def test_twin_clients_in_containers_with_another_uid_and_the_daemons_pid():
    if subprocess.run([*CONTAINER, "true"], capture_output=True).returncode:
        stop = pytest.fail if "MUST_RUN" in os.environ else pytest.skip
        stop("making namespaces needs root: run `make test-containers` as root")
    run_dir = f"/tmp/gpuferry-container-{os.getpid()}"
    flags = [f"--run-dir={run_dir}", "--socket-mode=666"]
    with subprocess.Popen([*CONTAINER, *embedding.COMMAND, *flags]) as daemon:
        try:
            with (
                child(contained, run_dir, 1, prefix=[*CONTAINER, "setarch", "-R"]) as first,
                child(contained, run_dir, 2, prefix=[*CONTAINER, "setarch", "-R"]) as second,
            ):
                # With no address randomization, the two differ in as little as processes can.
                assert first.hear() == second.hear() == "registered"
                for twin in first, second:
                    twin.say()
                    assert twin.hear() == "True 1 1"
        finally:
            daemon.kill()
            subprocess.run(["rm", "-r", run_dir], check=True)
