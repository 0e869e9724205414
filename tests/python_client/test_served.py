"""Memory with no handle, which its owner serves."""

import array
import asyncio
import ctypes
import itertools
import mmap
import os
import signal
import threading
import time

import numpy as np
import psutil
import pytest

import gpuferry
import gpuferry.aio
from gpuferry._memory import serving
from gpuferry._shared.gpu import driver as drivers
from tests.conftest import checked_daemon
from tests.support.copies import caught_copying, end_by
from tests.support.hardware import Memory, memory, noise, on_gpu, standin_only
from tests.support.processes import child, eventually, metric

MIB = 1 << 20


KINDS = "plain", "private", "cpu", "cuda:0"
SERVED = [pair for pair in itertools.product(KINDS, KINDS) if {"plain", "private"} & set(pair)]


@standin_only
def test_memory_of_a_pool_is_served_whatever_handles_the_pool_allows(ferry, monkeypatch):
    """`cudaMallocAsync` gives such memory. The stand-in has no pools, so a chunk poses as one."""
    made, driver = Memory.chunked(1, seed=1), drivers.load()
    real = driver._attributes

    def in_a_pool(address, *names):
        found = zip(names, real(address, *names), strict=True)
        return [7 if name.name.endswith("MEMPOOL_HANDLE") else it for name, it in found]

    monkeypatch.setattr(driver, "_attributes", in_a_pool)
    receipt = ferry.put(ferry.register(made.view((64,))), sink := ferry.allocate(64)).wait()
    assert (receipt.path, sink.read()) == ("owner", made.read(0, 64).tobytes())


@pytest.mark.parametrize("kinds", SERVED, ids="-to-".join)
def test_either_end_of_a_put_or_get(ferry, owner, kinds):
    rows, width, random = 300, 32_771, np.random.default_rng(1)
    source, destination = (memory(kind, rows * width) for kind in kinds)
    source.write(noise(rows * width, 1))
    here, there = (it.read().reshape(rows, width) for it in (source, destination))
    mine = ferry.register(source.view((rows, width)))
    owned = owner.register(destination.view((rows, width)))
    theirs = ferry.open(owned.share(write=True))
    for reads, writes in (
        (np.s_[:], np.s_[:]),
        (random.permutation(rows)[:200], random.permutation(rows)[:200]),
        (np.s_[3, 5:99], np.s_[7, 1:95]),
        (np.s_[:4, :70:7], np.s_[9:13, 1:11]),
        # More pieces than fit in one order, which the stand-in's kernel is slow to copy.
        *[(np.s_[:5, :30_000:3], np.s_[20:25, 1:20_000:2])] * (set(kinds) <= {"plain", "cpu"}),
    ):
        receipt = ferry.put(mine[reads], theirs[writes], notify=b"put").wait()
        there[writes] = here[reads]
        assert owned.receive(timeout=5) == b"put"
        assert np.array_equal(destination.read(), there.ravel())
        assert receipt.staged
        assert "Client.allocate" in receipt.reason
        ferry.get(theirs[reads], mine[writes]).wait()
        here[writes] = there[reads]
        assert np.array_equal(source.read(), here.ravel())
    with pytest.raises(gpuferry.Unsupported, match=r"direct: .*(allocate|TCP|peer)"):
        ferry.put(mine, theirs, direct=True).wait()
    assert np.array_equal(destination.read(), there.ravel())


@pytest.mark.parametrize("size", [100, 5 * MIB])
def test_mixed_with_other_parts_in_one_region(ferry, owner, size):
    sources = [memory(kind, size) for kind in (*KINDS, "plain", "cpu")]
    targets = [memory(kind, size) for kind in ("cpu", "plain", "private", "cuda:0", *KINDS[:2])]
    for seed, source in enumerate(sources):
        source.write(noise(size, seed))
    mine = ferry.register([source.view((size,)) for source in sources])
    owned = owner.register([target.view((size,)) for target in targets])
    ferry.put(mine, ferry.open(owned.share(write=True))).wait()
    assert all(np.array_equal(a.read(), b.read()) for a, b in zip(sources, targets, strict=True))
    assert [part.device for part in owned.parts[:3]] == ["cpu", "cpu", "cuda:0"]


def test_every_kind_of_host_array(ferry):
    import torch

    data, shared = noise(4096, 1), ferry.allocate(4096)
    words = array.array("I", bytes(4096))
    for value in bytearray(4096), memoryview(bytearray(4096)), mmap.mmap(-1, 4096), words:
        with ferry.register(value) as region:
            region.write(data)
            assert bytes(value) == region.read() == data.tobytes()
    tensor = torch.zeros(64, 32, dtype=torch.bfloat16)
    np.asarray(shared)[:] = data
    ferry.put(shared.spans(0, 4096), ferry.register(tensor.T)).wait()
    assert tensor.T.contiguous().view(torch.uint8).numpy().tobytes() == data.tobytes()
    ferry.put(ferry.register(data[::-1]), shared).wait()
    assert np.array_equal(np.asarray(shared), data[::-1])
    first, second = ferry.register(data), ferry.register(data[10:])
    for source, destination in (first[10:30], second[:20]), (first[8:48:2], second[:20]):
        with pytest.raises(gpuferry.InvalidRequest, match="overlaps the source"):
            ferry.put(source, destination).wait()


@pytest.mark.parametrize("size", [64, MIB])
def test_read_only_buffers_are_sources_only(ferry, owner, tmp_path, size):
    data, path = noise(size, 1).tobytes(), tmp_path / "weights"
    path.write_bytes(data)
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    mine = ferry.allocate(size)
    for value in data, mapped, np.frombuffer(data, np.uint8):
        before = bytearray(size)
        owned = owner.register({"before": before, "fixed": value})
        theirs = ferry.open(owned.share(write=True))
        ferry.get(theirs.part("fixed"), mine).wait()
        assert mine.read() == data
        for attempt in (
            lambda: ferry.put([mine, mine], [theirs.part(0), theirs.part(1)]).wait(),
            lambda: ferry.put(mine, theirs.part(1)).wait(),
            lambda: owner.get(owner.open(mine.share()), owned.part(1)).wait(),
            lambda: owned.write(b"x", "fixed"),
        ):
            with pytest.raises(gpuferry.InvalidRequest, match="'fixed' is read-only"):
                attempt()
        assert not any(before)


def test_the_asyncio_client_serves_while_its_loop_is_blocked(daemon, owner):
    async def program():
        data, landed = noise(9 * MIB, 1), np.zeros(9 * MIB, np.uint8)
        async with gpuferry.aio.connect(daemon.run_dir) as ferry:
            mine, owned = await ferry.register(data), owner.register(landed)
            await ferry.put(mine, await ferry.open(owned.share(write=True)))
            assert np.array_equal(landed, data)
            data += 1
            owner.get(owner.open(await mine.share()), owned).wait()
            assert np.array_equal(landed, data)

    asyncio.run(program())


def test_two_owners_put_to_each_other_with_every_slot_in_use(ferry, owner):
    ours, theirs = noise((2, 20 * MIB), 1), noise((2, 20 * MIB), 2)
    expected, regions = (
        np.stack([ours[0], theirs[1]]),
        (ferry.register(ours), owner.register(theirs)),
    )
    far, near = ferry.open(regions[1].share(write=True)), owner.open(regions[0].share(write=True))
    pairs = [
        (ferry.put(regions[0][0], far[0]), owner.put(regions[1][1], near[1])) for _ in range(3)
    ]
    for transfer in itertools.chain(*pairs):
        transfer.wait(60)
    assert np.array_equal(ours, expected)
    assert np.array_equal(theirs, expected)


@pytest.mark.parametrize("ending", ["cancel", "stream", "revoke", "close", "leave", "daemon dies"])
def test_an_end_waits_for_the_copy_under_way_and_skips_the_rest(ending, monkeypatch):
    with checked_daemon() as daemon, daemon.connect() as ferry, daemon.connect() as owner:
        landed, source = np.zeros(40 * MIB, np.uint8), ferry.allocate(40 * MIB)
        np.asarray(source)[:] = 1
        owned, stream = owner.register(landed), on_gpu("create_stream", False)
        token = owned.share(write=True)
        with caught_copying(monkeypatch, serving, "copy_pieces", 1.5) as await_copy:
            if ending in ("cancel", "stream", "daemon dies"):
                transfer = owner.get(owner.open(source.share()), owned)
            else:
                transfer = ferry.put(source, ferry.open(token))
            assert await_copy()
            time.sleep(0.2)  # More orders queue up behind it.
            if ending == "stream":
                transfer.wait_on(int(stream))
                transfer.cancel()
                on_gpu("synchronize", stream)
            else:
                end_by(ending, transfer, owned, token, owner, daemon)
            if ending != "stream":
                with pytest.raises(gpuferry.Error):
                    transfer.wait(20)
            assert np.count_nonzero(landed) == 4 * MIB
            landed[:] = 0
            time.sleep(0.3)
            assert not landed.any()


def plain_owner(run_dir):
    data = np.ones(48 << 20, np.uint8)
    with gpuferry.connect(run_dir) as ferry:
        region = ferry.register(data)
        print(region.share(write=True))
        while (line := input()) != "end":
            if line == "spin":
                while data[-1] == 1:
                    sum(range(1000))
            elif line:
                ferry.get(ferry.open(line), region)
            print(int(data.sum()))


def test_an_owner_that_is_busy_in_python_still_serves(ferry, far_daemon):
    with child(plain_owner, far_daemon.run_dir) as owner:
        theirs, mine = ferry.open(owner.hear()), ferry.allocate(48 * MIB)
        owner.say("spin")
        ferry.get(theirs, mine).wait(60)
        assert np.asarray(mine).all()
        np.asarray(mine)[:] = 2
        ferry.put(mine, theirs).wait(60)
        owner.hear()
        owner.say()
        assert owner.hear() == str(96 * MIB)


@pytest.mark.parametrize("putting", [True, False], ids=["put", "get"])
def test_a_stopped_or_killed_owner_holds_up_nobody(ferry, far_daemon, owner, putting):
    def start(**options):
        return ferry.put(mine, theirs, **options) if putting else ferry.get(theirs, mine, **options)

    with child(plain_owner, far_daemon.run_dir) as process:
        theirs, mine = ferry.open(process.hear()), ferry.allocate(48 * MIB)
        process.send_signal(signal.SIGSTOP)
        eventually(lambda: psutil.Process(process.pid).status() == "stopped")
        with pytest.raises(gpuferry.DeadlineExceeded):
            start(timeout=0.3).wait(2)
        stuck = [start() for _ in range(12)]
        here, there = (
            ferry.allocate(30 * MIB, device="cuda:0"),
            owner.allocate(30 * MIB, "uint8", "cuda:0"),
        )
        bystander = ferry.open(there.share(write=True))
        ferry.put(here, bystander).wait(5)
        ferry.get(bystander, here).wait(5)
        for transfer in stuck:
            transfer.cancel()
        for transfer in stuck:
            with pytest.raises(gpuferry.Cancelled):
                transfer.wait(2)
        process.send_signal(signal.SIGCONT)
        ferry.get(theirs, mine).wait(20)  # It follows the withdrawn orders.
        assert np.asarray(mine).all()
        process.send_signal(signal.SIGSTOP)
        eventually(lambda: psutil.Process(process.pid).status() == "stopped")
        doomed = start()
        process.kill()
        with pytest.raises((gpuferry.NotFound, gpuferry.Unavailable)):
            doomed.wait(2)


def test_a_stopped_caller_does_not_hold_up_a_revoke_and_times_out():
    with (
        checked_daemon(owner_timeout=1) as daemon,
        daemon.connect() as ferry,
        child(plain_owner, daemon.run_dir) as process,
    ):
        theirs, mine = ferry.open(process.hear()), ferry.allocate(48 * MIB)
        process.say(token := mine.share())
        process.hear()
        process.send_signal(signal.SIGSTOP)
        eventually(lambda: psutil.Process(process.pid).status() == "stopped")
        mine.revoke(token)
        for _ in range(2):
            with pytest.raises(gpuferry.Unavailable, match="owner_timeout"):
                ferry.get(theirs, mine).wait(1.7)
        process.send_signal(signal.SIGCONT)

        def served():
            try:
                return ferry.get(theirs, mine).wait(10)
            except gpuferry.Unavailable:
                return None

        assert eventually(served).nbytes == 48 * MIB


def test_a_stalled_owner_holds_no_buffer_of_others_reads(ferry, other, monkeypatch):
    plain, release = ferry.register(bytearray(b"abcd")), threading.Event()
    monkeypatch.setattr(serving, "copy_pieces", lambda *_: release.wait(30))
    readers = [threading.Thread(target=plain.read) for _ in range(3)]
    for reader in readers:
        reader.start()
    time.sleep(0.2)
    assert other.allocate(4).read() == bytes(4)
    assert all(reader.is_alive() for reader in readers)
    release.set()
    for reader in readers:
        reader.join()


def test_a_stopped_owner_on_another_node_leaves_staging_for_others(second_daemon):
    with (
        checked_daemon(staging_bytes=64 * MIB) as here,
        here.connect() as ferry,
        second_daemon.connect() as healthy,
        child(plain_owner, second_daemon.run_dir) as process,
    ):
        theirs, mine = ferry.open(process.hear()), ferry.allocate(48 * MIB, device="cuda:0")
        process.send_signal(signal.SIGSTOP)
        eventually(lambda: psutil.Process(process.pid).status() == "stopped")
        stuck = ferry.get(theirs, mine)
        eventually(lambda: metric(here, "gpuferry_staging_used_bytes", pool="receiving"))
        source = ferry.open(healthy.allocate(MIB).share())
        ferry.get(source, ferry.allocate(MIB, device="cuda:0")).wait(30)
        assert not stuck.done()


def test_serving_can_start_after_a_failed_attempt(ferry, monkeypatch):
    def refuse(_):
        raise gpuferry.Unavailable("not now")

    with monkeypatch.context() as patch:
        patch.setattr(ferry._session.connection.carrier, "dial", refuse)
        with pytest.raises(gpuferry.Unavailable, match="not now"):
            ferry.register(bytearray(4))
    assert ferry.register(b"abcd").read() == b"abcd"


def test_a_failed_copy_reaches_the_caller(ferry, monkeypatch):
    def fail(*_):
        raise drivers.DriverError("the GPU fell off the bus")

    plain, shared = ferry.register(bytearray(b"abcd")), ferry.allocate(4)
    with monkeypatch.context() as patch:
        patch.setattr(serving, "copy_pieces", fail)
        with pytest.raises(gpuferry.DeviceError, match="fell off"):
            ferry.put(plain, shared).wait()
    ferry.put(plain, shared).wait()
    assert shared.read() == b"abcd"


def test_a_client_leaves_nothing_behind_and_a_fork_does_no_harm(daemon):
    def held():
        return psutil.Process(daemon.pid).num_fds(), threading.active_count()

    with daemon.connect() as observer:
        before, mappings = held(), observer.status().mappings
        with daemon.connect() as ferry:
            plain, shared = ferry.register(bytearray(b"abcd")), ferry.allocate(4)
            if not (pid := os.fork()):
                ctypes.CDLL(None)._exit(0)
            os.waitpid(pid, 0)
            ferry.put(plain, shared).wait()
            assert shared.read() == b"abcd"
        eventually(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
        assert observer.status().mappings == mappings
