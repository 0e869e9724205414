"""How memory reaches a NIC, and what is said when it cannot."""

import time
import zlib

import numpy as np
import psutil
import pytest

import gpuferry
from gpuferry._shared.gpu import driver as drivers
from tests.conftest import checked_daemon
from tests.rdma.conftest import FAR, NEAR, guest_only, rdma_daemon
from tests.support.hardware import Memory, fault
from tests.support.processes import await_log, eventually, metric

pytestmark = guest_only
MIB, GPUS = 1 << 20, ("cuda:0", "cuda:0")


def registered(daemon):
    return metric(daemon, "gpuferry_rdma_registered_bytes")


def test_host_regions_are_written_directly_and_registered_once(pair, ends):
    before, world = registered(pair.there), ends(7 * MIB + 5)  # Past max_mr_size and max_msg_sz.
    assert world.put(direct=True)[2:] == ("rdma", False, "", "verbs")
    world.put()
    assert registered(pair.there) - before == 2 * (7 * MIB + 5)
    assert world.put(transport="tcp").path == "eager"
    assert world.put(transport="tcp", direct=True)[2:] == ("tcp", False, "", "sockets")
    small = world.mine[:9], world.theirs[:9]
    assert world.ferry.put(*small).wait().path == "eager"
    assert world.ferry.put(*small, transport="rdma").wait().transport == "rdma"
    world.owned.close()
    assert registered(pair.there) == before


def test_a_tensor_in_the_middle_of_a_dma_buf_has_its_true_offset(pair, ends):
    world, size = ends(4 * MIB + 1, GPUS), 2 * MIB + 77
    mine = world.ferry.register(world.source.view((size,), offset=12_345))
    owned = world.owner.register(world.destination.view((size,), offset=MIB - 3))
    with fault(pair.here, "gpudirect"), fault(pair.there, "gpudirect"):
        receipt = world.ferry.put(mine, world.ferry.open(owned.share(write=True))).wait()
    assert receipt[2:] == ("rdma", False, "", "dma-buf")
    expected = np.zeros(4 * MIB + 1, np.uint8)
    expected[MIB - 3 :][:size] = world.source.read(12_345, size)
    assert np.array_equal(world.destination.read(), expected)


def test_a_dma_buf_is_registered_once_while_others_are_served(ends):
    size, settings = 700 << 10, {"rdma_chunk_bytes": 1 << 16, "rdma_processing_hint": 2}
    with rdma_daemon("rxe1", **settings) as there, fault(there, "gpudirect") as calls:
        world, bystander = ends(size, ("cpu", "cuda:0"), there=there), ends(MIB, there=there)
        with fault(there, "stuck"):  # Within libibverbs, so this needs the GIL to be free too.
            transfer = world.ferry.put(world.mine, world.theirs)
            eventually(calls.read_text, 60)
            assert bystander.put().transport == "rdma"
            assert not transfer.done()
        assert transfer.wait(60).path == world.put().path == "dma-buf"
        # It is longer than a message may be, and than rdma_chunk_bytes.
        assert calls.read_text() == f"{size} 2\n"


def test_peer_memory_is_registered_within_each_vmm_chunk(ends):
    world, source, target = ends(1), Memory.chunked(3, seed=1), Memory.chunked(3)
    mine, owned = world.ferry.register(source.view()), world.owner.register(target.view())
    receipt = world.ferry.put(mine, world.ferry.open(owned.share(write=True))).wait()
    assert receipt.path == "peer-memory"
    assert np.array_equal(source.read(), target.read())


def test_each_failed_rung_is_in_the_receipt_a_metric_and_one_log_line(pair, ends):
    def fallbacks(rung):
        return metric(pair.there, "gpuferry_fallbacks_total", reason=rung)

    before = fallbacks("dma_buf"), fallbacks("peer_memory")
    receipt = ends(MIB, GPUS).put(direct=True)
    assert (receipt.path, receipt.staged) == ("peer-memory", False)
    assert receipt.reason == "dma-buf: cannot register: Operation not supported"
    with fault(pair.there, "no_peer_memory"):
        for _ in range(2):
            world = ends(MIB, GPUS)
            receipt = world.put()
        with pytest.raises(gpuferry.Unsupported, match=r"direct: .*peer-memory: .*Bad address"):
            world.put(direct=True)
        assert not world.destination.read().any()
    assert (receipt.transport, receipt.path, receipt.staged) == (
        "rdma",
        "peer-memory+staging",
        True,
    )
    assert "at the peer, peer-memory: cannot register: Bad address" in receipt.reason
    assert (fallbacks("dma_buf") - before[0], fallbacks("peer_memory") - before[1]) == (3, 2)
    gpu = drivers.load().gpus[0].uuid
    await_log(pair.there, line := f"rxe1:1 reaches memory of {gpu} by staging")
    assert pair.there.log().count(line) == 1
    eventually(lambda: not world.put().staged, 60)  # The failure is not held against it for ever.


def test_a_sender_that_cannot_register_stages_its_own_side(pair, ends):
    with fault(pair.here, "no_peer_memory"):
        world = ends(3 * MIB, GPUS)
        assert world.put().path == "staging+peer-memory"
        with pytest.raises(gpuferry.Unsupported, match="direct"):
            world.put(direct=True)


def test_a_failed_export_is_named(ends):
    with fault(psutil.Process(), "export"):
        world = ends(MIB, ("cuda:0", "cpu"))
    cause = "cuMemGetHandleForAddressRange: CUDA_ERROR_NOT_SUPPORTED"
    assert f"dma-buf: its owner could not export one: '{cause}" in world.put().reason


def test_a_full_bar_evicts_idle_registrations_and_then_stages(pair, ends):
    with fault(pair.there, "small_bar"):
        worlds = [ends(MIB * 3 // 2, ("cpu", "cuda:0")) for _ in range(3)]
        assert not any(world.put().staged for world in worlds * 2)
        assert metric(pair.there, "gpuferry_rdma_evictions_total") > 0
        too_large = ends(5 * MIB, ("cpu", "cuda:0"))
        too_large.put()
        worlds[0].put()
        evictions = metric(pair.there, "gpuferry_rdma_evictions_total")
        time.sleep(2.5)
        receipt = too_large.put()  # It tries again, but not at others' cost.
        assert metric(pair.there, "gpuferry_rdma_evictions_total") == evictions
    assert receipt.staged
    assert "peer-memory: cannot register: Cannot allocate memory" in receipt.reason


def test_the_receiver_flushes_after_the_last_write(pair, ends):
    world = ends(3 * MIB, GPUS)
    with fault(pair.there, "flush_record") as flushed:
        world.put()
        assert str(zlib.crc32(world.source.read())) in flushed.read_text().split()


def test_the_receiver_flushes_before_success_and_before_the_notification(pair, ends):
    world = ends(MIB, GPUS)
    with fault(pair.there, "flush"), pytest.raises(gpuferry.DeviceError, match="Flush"):
        world.put(notify=b"early")
    with fault(pair.here, "flush"), pytest.raises(gpuferry.DeviceError, match="Flush"):
        world.ferry.get(world.theirs, world.mine, notify=b"early").wait()
    world.put(notify=b"flushed")
    assert world.owned.receive(timeout=5) == b"flushed"


@pytest.mark.parametrize(("width", "direct"), [(16_384, False), (1000, False), (1000, True)])
def test_more_pieces_than_the_send_queue_holds(pair, ends, width, direct):
    rows, random = 300, np.random.default_rng(1)
    world = ends(rows * width, GPUS, shape=(rows, width))
    reads, writes = random.permutation(rows), random.permutation(rows)
    failures = metric(pair.here, "gpuferry_rdma_failures_total")
    receipt = world.ferry.put(world.mine[reads], world.theirs[writes], direct=direct).wait()
    # A send queue that overflowed would fail its queue pair, and the window would go another way.
    assert receipt.transport == "rdma"
    assert metric(pair.here, "gpuferry_rdma_failures_total") == failures
    gathered = receipt.path.startswith("gather")
    assert gathered == ("rdma_min_piece" in receipt.reason) == (width < 16_384 and not direct)
    assert not receipt.staged
    sent, got = (it.read().reshape(rows, width) for it in (world.source, world.destination))
    assert np.array_equal(got[writes], sent[reads])


def test_many_allocations_in_one_transfer(ends):
    world = ends(1)
    sources = [Memory(70_000, device, seed) for seed, device in enumerate(["cpu", "cuda:0"] * 3)]
    targets = [Memory(70_000, device) for device in ["cuda:0", "cuda:1", "cpu"] * 2]
    mine = world.ferry.register([memory.view() for memory in sources])
    owned = world.owner.register([memory.view() for memory in targets])
    assert not world.ferry.put(mine, world.ferry.open(owned.share(write=True))).wait().staged
    assert all(np.array_equal(a.read(), b.read()) for a, b in zip(sources, targets, strict=True))


@pytest.mark.parametrize("putting", [True, False], ids=["receiver", "sender"])
def test_others_are_served_while_much_memory_is_being_registered(pair, ends, putting):
    world, bystander = ends(16 * MIB), ends(MIB // 8)
    for warm in world, bystander:
        warm.put()
    before, large = registered(pair.there), world.owner.allocate(1000 * MIB)
    theirs = world.ferry.open(large.share(write=True))[: 16 * MIB]
    with fault(pair.there, "slow_registration"):
        near = world.ferry
        slow = near.put(world.mine, theirs) if putting else near.get(theirs, world.mine)
        eventually(lambda: registered(pair.there) > before, 60)
        ferry, sides = bystander.ferry, (bystander.mine, bystander.theirs)
        receipt = (ferry.put(*sides) if putting else ferry.get(*sides[::-1])).wait(60)
        assert receipt.transport == "rdma"
        assert registered(pair.there) - before < 1000 * MIB
        large.close()  # In the midst of it.
    with pytest.raises(gpuferry.NotFound):
        slow.wait()
    assert registered(pair.there) - before < MIB


def test_settings_turn_gpudirect_off(pair, ends):
    with rdma_daemon(FAR, gpudirect_send=False, dma_buf=False, rdma_processing_hint=1) as there:
        world = ends(MIB, ("cpu", "cuda:0"), there=there)
        with fault(there, "gpudirect"):
            assert world.put()[3:] == (
                False,
                "at the peer, dma-buf: the dma_buf setting is off",
                "peer-memory",
            )
        assert "gpudirect_send is off" in world.ferry.get(world.theirs, world.mine).wait().reason
        await_log(there, "rdma_processing_hint is unused")
    with rdma_daemon(NEAR, gpudirect_receive=False, rdma_gid_index=1) as here:
        world = ends(MIB, ("cuda:0", "cpu"), here=here)
        assert not world.put().staged
        assert world.ferry.get(world.theirs, world.mine).wait().reason == "gpudirect_receive is off"


def test_a_low_memlock_limit_is_named_with_its_remedy(pair, ends):
    prefix = ["prlimit", "--memlock=2097152", "setpriv", "--bounding-set=-ipc_lock"]
    with rdma_daemon(FAR, prefix) as there:
        small, world = ends(MIB // 4, there=there), ends(3 * MIB, there=there)
        for receipt in world.put(), world.ferry.get(world.theirs, world.mine).wait():
            assert receipt.transport == "tcp"
            assert "memlock limit is 2097152 bytes" in receipt.reason
            assert "ulimit -l unlimited" in receipt.reason
            assert small.put(transport="rdma").transport == "rdma"
        assert not metric(there, "gpuferry_rdma_failures_total")


def test_a_peer_without_a_nic_is_reached_by_tcp_and_the_receipt_says_why(ends):
    with checked_daemon(rdma_devices="mlx5_9") as there:
        world = ends(MIB, there=there)
        reason = "no RDMA at the peer: \"rdma_devices: 'mlx5_9' is not here\""
        assert world.put(direct=True).reason == reason
        assert world.put().reason.endswith(f"; {reason}")
        with pytest.raises(gpuferry.Unsupported, match="mlx5_9"):
            world.put(transport="rdma")
