"""Deregistering some descriptors must leave all others as they were, for peers too."""

import itertools
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpuferry import nixl
from gpuferry.nixl import registry
from tests.adapter import agents as pair
from tests.adapter.agents import BLOCK, deregister, descs, finish, read, register
from tests.support.hardware import Memory, fault, standin_only
from tests.support.processes import eventually

agents = pair.agents


def test_lists_and_handles_over_the_rest_of_a_list_go_on_working(agents, device):
    near, far = agents
    ours, theirs = ([Memory(BLOCK, device, seed + n) for n in range(5)] for seed in (0, 9))
    here = near.prep_xfer_dlist("", *register(near, ours)[1])
    blocks = register(far, theirs)[1]
    there = near.prep_xfer_dlist(near.add_remote_agent(far.get_agent_metadata()), *blocks)
    old = near.make_prepped_xfer("WRITE", here, [3, 4], there, [4, 3], b"old")
    for gone, owner, layers in (
        (0, far, theirs),
        (0, near, ours),
        (1, far, theirs),
        (2, far, theirs),
    ):
        deregister(owner, layers[gone])
        new = near.make_prepped_xfer("WRITE", here, [3, 4], there, [4, 3], b"new")
        for handle, note in (old, b"old"), (old, b"old"), (new, b"new"):
            theirs[3].write(np.zeros(BLOCK, np.uint8))
            assert finish(near, handle) == "DONE"
            assert np.array_equal(theirs[3].read(), ours[4].read())
            assert eventually(far.get_new_notifs) == {"near": [note]}
    with pytest.raises(nixl.nixlNotFoundError):
        near.make_prepped_xfer("WRITE", here, [0, 4], there, [3, 4])


@pytest.mark.parametrize("dropped", [0, 1])
def test_a_descriptor_that_is_registered_twice_is_in_reach_until_both_have_ended(agents, dropped):
    (near, far), sink = agents, Memory(BLOCK, "cpu")
    *own, shared = (Memory(BLOCK, "cpu", seed) for seed in range(3))
    lists = [register(far, [shared, it])[0] for it in own]
    register(near, [sink])
    near.add_remote_agent(far.get_agent_metadata())
    far.deregister_memory(lists[dropped])
    read(near, sink, shared)
    far.deregister_memory(lists[1 - dropped])
    with pytest.raises(nixl.nixlRemoteDisconnectError):
        read(near, sink, shared)


@standin_only
@pytest.mark.parametrize("attempt", range(4))
def test_a_running_transfer_outlives_the_deregistering_of_other_memory(agents, far_daemon, attempt):
    near, far = agents
    sink, source, other = (Memory(1 << 20, "cuda:0", seed) for seed in range(3))
    register(near, [sink]), register(far, [source, other])
    read(near, sink, source, near.add_remote_agent(far.get_agent_metadata()))
    sink.write(np.zeros(1 << 20, np.uint8))
    handle = near.initialize_xfer("READ", descs(near, sink), descs(near, source), "far", b"once")
    with fault(far_daemon, "slow"):
        near.transfer(handle)
        deregister(far, other)
    eventually(lambda: near.check_xfer_state(handle) == "DONE")
    assert np.array_equal(sink.read(), source.read())
    assert eventually(far.get_new_notifs) == {"near": [b"once"]}


def test_a_long_list_can_be_deregistered_one_by_one_without_moving_all_each_time(
    agents, monkeypatch
):
    (near, far), sink, whole = agents, Memory(8, "cpu"), Memory(8 * 300, "cpu", 1)
    rows = [(whole.address + 8 * n, 8, 0, "") for n in range(300)]
    register(near, [sink]), far.register_memory(rows, "DRAM")
    near.add_remote_agent(far.get_agent_metadata())
    moved, arrays_at = [], registry.arrays_at
    monkeypatch.setattr(
        registry, "arrays_at", lambda *it: moved.append(len(it[1])) or arrays_at(*it)
    )
    for row in rows[:-1]:
        far.deregister_memory(far.get_reg_descs([row], "DRAM"))
    assert sum(moved) < 20 * len(rows)
    last = near.get_xfer_descs([rows[-1][:3]], "DRAM")
    assert finish(near, near.initialize_xfer("READ", descs(near, sink), last, "far")) == "DONE"
    assert np.array_equal(sink.read(), whole.read()[-8:])


def test_memory_that_was_freed_first_can_still_be_deregistered(agents):
    (near, far), sink, kept = agents, Memory(BLOCK, "cpu"), Memory(BLOCK, "cpu", 1)
    maps = [mmap.mmap(-1, 1 << 20) for _ in range(2)]
    rows = [(np.frombuffer(it, np.uint8).ctypes.data, len(it), 0, "") for it in maps]
    register(near, [sink]), far.register_memory([*rows, (kept.address, BLOCK, 0, "")], "DRAM")
    near.add_remote_agent(far.get_agent_metadata())
    for it in maps:
        it.close()
    for row in rows:
        far.deregister_memory(far.get_reg_descs([row], "DRAM"))
        read(near, sink, kept)


def test_threads_read_and_deregister_parts_of_one_list_at_once(agents):
    (near, far), heard = agents, []
    layers = [Memory(64, "cpu", seed) for seed in range(50)]
    sinks = [Memory(64, "cpu") for _ in range(42)]
    register(near, sinks), register(far, layers)
    near.add_remote_agent(far.get_agent_metadata())

    def drop(agent, some):
        for it in some:
            deregister(agent, it)

    def keep_reading(which):
        for count in itertools.count(1):
            read(near, sinks[which], layers[which], note=b"read")
            if all(it.done() for it in dropping):
                return count

    with ThreadPoolExecutor(5) as pool:
        shares = (far, layers[2::2]), (far, layers[3::2]), (near, sinks[2:])
        dropping = [pool.submit(drop, *it) for it in shares]
        reads = sum(pool.map(keep_reading, (0, 1)))
    assert [it.result() for it in dropping] == [None] * 3
    eventually(lambda: heard.extend(far.get_new_notifs().get("near", [])) or len(heard) >= reads)
    assert len(heard) == reads
    assert len(far.agent._network.registry.entries()) == 1


def test_memory_that_has_moved_twice_and_then_gone_is_a_disconnect(agents):
    (near, far), sink = agents, Memory(BLOCK, "cpu")
    layers = [Memory(BLOCK, "cpu", seed) for seed in range(3)]
    register(near, [sink]), register(far, layers)
    near.add_remote_agent(far.get_agent_metadata())
    for layer in layers:
        deregister(far, layer)
    handle = near.initialize_xfer("READ", descs(near, sink), descs(near, layers[2]), "far")
    near.transfer(handle)
    with pytest.raises(nixl.nixlRemoteDisconnectError):
        eventually(lambda: near.check_xfer_state(handle) != "PROC")


def test_a_notification_outlasts_the_memory_that_it_is_about(agents, device):
    (near, far), sink, source = agents, Memory(BLOCK, device), Memory(BLOCK, device, 1)
    register(near, [sink])
    for number in range(30):
        register(far, [source])
        read(near, sink, source, near.add_remote_agent(far.get_agent_metadata()), b"%d" % number)
        deregister(far, source)
    eventually(lambda: len(far.update_notifs().get("near", [])) >= 30)
    assert far.notifs == {"near": [b"%d" % number for number in range(30)]}
