"""What vLLM, SGLang and Ray rely on beyond NIXL's signatures."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest

from gpuferry import nixl
from gpuferry.nixl import peers
from tests.adapter import agents as pair
from tests.adapter.agents import BLOCK, deregister, descs, finish, read, register
from tests.conftest import checked_daemon
from tests.isolation.test_stalls import frozen
from tests.support.hardware import Memory, memory
from tests.support.processes import eventually

agents = pair.agents


@contextmanager
def on_own_nodes(monkeypatch, near_settings, far_settings):
    with checked_daemon(**near_settings) as first, checked_daemon(**far_settings) as second:
        made = []
        for name, node in ("near", first), ("far", second):
            monkeypatch.setenv("GPUFERRY_RUN_DIR", node.run_dir)
            made.append(nixl.nixl_agent(name, nixl.nixl_agent_config(capture_telemetry=True)))
        try:
            yield *made, second
        finally:
            for agent in made:
                agent._client.close()


def test_nothing_waits_for_a_peers_node_until_a_transfer_is_polled(monkeypatch):
    with on_own_nodes(monkeypatch, {}, {}) as (near, far, far_node):
        sink, source = Memory(BLOCK, "cpu"), Memory(BLOCK, "cpu", 1)
        here = near.prep_xfer_dlist("", *register(near, [sink])[1])
        blocks, metadata = register(far, [source])[1], far.get_agent_metadata()
        os.kill(far_node.pid, signal.SIGSTOP)
        try:
            there = near.prep_xfer_dlist(near.add_remote_agent(metadata), *blocks)
            near.make_connection("far")
            handle = near.make_prepped_xfer("READ", here, [0], there, [0], b"read")
            assert (near.transfer(handle), near.check_xfer_state(handle)) == ("PROC", "PROC")
            near.release_xfer_handle(
                dropped := near.make_prepped_xfer("READ", here, [0], there, [0])
            )
            assert dropped._released
        finally:
            os.kill(far_node.pid, signal.SIGCONT)
        assert eventually(far.get_new_notifs) == {"near": [b"read"]}
        assert np.array_equal(sink.read(), source.read())


def test_notifications_that_nobody_collects_stop_no_transfer(monkeypatch):
    with on_own_nodes(monkeypatch, {}, {"max_unread": 8}) as (near, far, _):
        sink, source, heard = Memory(BLOCK, "cpu"), Memory(BLOCK, "cpu", 1), []
        register(near, [sink]), register(far, [source])
        near.add_remote_agent(far.get_agent_metadata())
        notes = [b"%d" % number for number in range(200)]
        for note in notes[:100]:
            read(near, sink, source, note=note)
        for note in notes[100:]:
            near.send_notif("far", note)
        eventually(lambda: heard.extend(far.get_new_notifs().get("near", [])) or len(heard) >= 200)
        assert heard == notes


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
@pytest.mark.parametrize("limited", [0, 1], ids=["here", "there"])
def test_more_descriptors_than_max_pieces(monkeypatch, operation, limited):
    settings = [{}, {}]
    settings[limited] = {"max_pieces": 50}
    with on_own_nodes(monkeypatch, *settings) as (near, far, _):
        layers = Memory(BLOCK * 8, "cpu", 1), Memory(BLOCK * 8, "cpu", 2)
        register(near, layers[:1]), register(far, layers[1:])
        near.add_remote_agent(far.get_agent_metadata())
        rows = [np.random.default_rng(seed).permutation(2048)[:999] * 2 for seed in (1, 2)]
        sides = [
            near.get_xfer_descs([(it.address + 8 * int(row), 8, 0) for row in picked], "DRAM")
            for it, picked in zip(layers, rows, strict=True)
        ]
        expected = [it.read().reshape(-1, 8) for it in layers]
        source, target = (0, 1) if operation == "WRITE" else (1, 0)
        expected[target][rows[target]] = expected[source][rows[source]]
        handle = near.initialize_xfer(operation, *sides, "far", b"all")
        for _ in range(2):
            near.transfer(handle)  # Nobody polls it, as with NIXL's progress thread.
            assert eventually(far.get_new_notifs) == {"near": [b"all"]}
            assert np.array_equal([it.read().reshape(-1, 8) for it in layers], expected)
            eventually(lambda: near.check_xfer_state(handle) == "DONE")
            assert near.get_xfer_telemetry(handle)[3:] == (999 * 8, 999)
        assert far.get_new_notifs() == {}


def test_metadata_may_be_added_again_and_in_any_order(agents):
    (near, far), sink, metadata = agents, Memory(BLOCK, "cpu"), []
    layers = [Memory(BLOCK, "cpu", seed) for seed in range(3)]
    register(near, [sink])
    for layer in layers:
        register(far, [layer])
        metadata.append(far.get_agent_metadata())
    deregister(far, layers[0])
    register(far, layers[:1])  # Under a new token, which older metadata must not displace.
    near.add_remote_agent(far.get_agent_metadata())
    handle = near.initialize_xfer("READ", descs(near, sink), descs(near, layers[2]), "far")
    for older in metadata[::-1]:
        near.add_remote_agent(older)
        for layer in layers:
            read(near, sink, layer)
        assert finish(near, handle) == "DONE"


def test_metadata_of_release_0_1_is_understood(agents):
    (near, far), sink, source = agents, Memory(BLOCK, "cpu"), Memory(BLOCK, "cpu", 1)
    register(near, [sink]), register(far, [source])
    magic, text = far.get_agent_metadata().split(b"\n")
    name, mailbox, entries = json.loads(text)
    near.add_remote_agent(b"%s\n%s" % (magic, json.dumps([name, mailbox, entries[1:]]).encode()))
    read(near, sink, source)


class Fetch:
    """Like Ray's, it cleans up when it is collected."""

    def __init__(self, agent, layer):
        self.agent, self.layer, self.cycle = agent, layer, self

    def __del__(self):
        deregister(self.agent, self.layer)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("together", [False, True], ids=["one by one", "as one list"])
def test_a_finalizer_may_deregister_in_the_middle_of_any_call(agents, together, caplog):
    (near, far), sink, source = agents, Memory(64, "cpu"), Memory(64, "cpu", 1)
    layers, threshold = [Memory(64, "cpu") for _ in range(60)], gc.get_threshold()
    for group in [[sink, *layers]] if together else [[it] for it in (sink, *layers)]:
        register(near, group)
    register(far, [source])
    try:
        for number, layer in enumerate(layers):
            gc.collect(1)
            # The collector now runs a little later each time, and so within another call.
            gc.set_threshold(3 + number)
            Fetch(near, layer)
            calls = [
                lambda: near.deregister_memory(register(near, [source])[0]),
                lambda: near.get_new_notifs() or near.get_agent_metadata(),
                lambda: read(near, sink, source, near.add_remote_agent(far.get_agent_metadata())),
            ]
            for call in calls[number % 3 :] + calls[: number % 3]:
                call()
    finally:
        gc.set_threshold(*threshold)
    # A collection does nothing while another thread is in the middle of one.
    eventually(lambda: (gc.collect(), len(near.agent._network.registry.memory.places))[1] == 1)
    eventually(lambda: len(near.agent._network.registry.entries()) == 1)
    for layer in layers:
        with pytest.raises(nixl.nixlNotFoundError):
            near.prep_xfer_dlist("", descs(near, layer))
    read(near, sink, source)
    assert not [it for it in caplog.records if it.name.startswith("gpuferry.nixl")]


def test_a_finalizer_that_interrupts_the_client_leaves_the_rest_of_a_list_in_reach(agents):
    (near, far), sink = agents, Memory(BLOCK, "cpu")
    gone, kept = (Memory(BLOCK, "cpu", seed) for seed in (1, 2))
    register(near, [sink]), register(far, [gone, kept])
    near.add_remote_agent(before := far.get_agent_metadata())
    far._client._session.connection.run(deregister, far, gone)

    def is_out_of_reach():
        try:
            read(near, sink, gone)
        except nixl.nixlRemoteDisconnectError:
            return True

    eventually(is_out_of_reach)
    read(near, sink, kept, near.add_remote_agent(before))


@pytest.mark.parametrize(
    ("ours", "theirs", "warns"),
    [
        ("cuda:0", "private", True),
        ("private", "cuda:0", True),
        ("plain", "private", True),
        ("private", "plain", True),
        ("plain", "cuda:0", False),
        ("cuda:0", "plain", False),
        ("cuda:0", "cuda:0", False),
    ],
)
def test_gpu_memory_that_its_owner_must_copy_is_warned_of_once(agents, caplog, ours, theirs, warns):
    (near, far), sides, held = agents, [], [memory(it, BLOCK) for it in (ours, theirs)]
    for agent, kind, it in zip(agents, (ours, theirs), held, strict=True):
        address, kind = (it.bytes.ctypes.data, "DRAM") if kind == "plain" else (it.address, "VRAM")
        sides.append(agent.register_memory([(address, BLOCK, 0, "")], kind).trim())
    handle = near.initialize_xfer("READ", *sides, near.add_remote_agent(far.get_agent_metadata()))
    for _ in range(3):
        assert finish(near, handle) == "DONE"
    near.agent._network.put_off((caught_up := threading.Event()).set)
    assert caught_up.wait(30)
    warnings = [it.message for it in caplog.records if it.name.startswith("gpuferry.nixl")]
    assert len(warnings) == warns
    assert all("To avoid that" in it for it in warnings)


def test_an_older_nixl_that_is_installed_is_neither_imported_nor_reported(tmp_path):
    for name in "nixl", "nixl_cu12":
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise SystemExit('the old one')")
        (info := tmp_path / f"{name}-0.7.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0.7.0\n")
        (info / "top_level.txt").write_text(name)
    # This is how vLLM finds the version.
    program = """
from importlib.metadata import packages_distributions, version
import nixl_cu12._api, nixl
for package in "nixl", "nixl_cu12", "nixl_rocm":
    print(version(packages_distributions()[package][0]))
"""
    run = [sys.executable, "-m", "gpuferry", "run", "--nixl", "--", sys.executable, "-c", program]
    env = {**os.environ, "PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    done = subprocess.run(run, env=env, capture_output=True, text=True)
    assert done.stdout.split() == ["1.5.2"] * 3, done.stderr


@pytest.mark.parametrize(
    ("operation", "served"), [("READ", False), ("WRITE", False), ("READ", True)]
)
def test_blocks_of_a_large_cache_travel_as_an_index_if_they_are_whole_rows(
    agents, monkeypatch, operation, served
):
    (near, far), random, sent = agents, np.random.default_rng(1), []
    caches, size = (
        [memory(it, 64 << 20) for it in ("cuda:0", "private" if served else "cuda:0")],
        3 << 20,
    )
    register(near, caches[:1]), register(far, caches[1:])
    near.add_remote_agent(far.get_agent_metadata())
    opening = (descs(near, it, size=8) for it in caches)
    assert finish(near, near.initialize_xfer("READ", *opening, "far")) == "DONE"
    name = "put" if operation == "WRITE" else "get"
    start = getattr(near._client, name)
    monkeypatch.setattr(
        near._client, name, lambda *it, **more: sent.append(it[0]) or start(*it, **more)
    )
    source, target = (0, 1) if operation == "WRITE" else (1, 0)
    for length, stride, skip, shape in (
        (32768, 32768, 0, (5, 32768)),
        (9 << 13, 9 << 13, 0, (45, 8192)),
        (16384, 32768, 16384, (5, 16384)),
        (32768, 32768, 512, (5 * 32768,)),
    ):
        count, expected = size // stride - 1, []
        for cache in caches:
            cache.write(data := random.integers(256, size=size, dtype=np.uint8), cache.size - size)
            expected.append(data)
        lists = [
            near.prep_xfer_dlist(
                owner,
                np.array([[it.address + it.size - size + skip, length, 0, stride, count]]),
                "VRAM",
            )
            for owner, it in zip(("", "far"), caches, strict=True)
        ]
        ids = [np.array([1, *(2 + random.permutation(count - 2)[:4])]) for _ in caches]
        for here, there in zip(
            skip + stride * ids[target], skip + stride * ids[source], strict=True
        ):
            expected[target][here : here + length] = expected[source][there : there + length]
        handle = near.make_prepped_xfer(operation, lists[0], ids[0], lists[1], ids[1], b"note")
        assert finish(near, handle) == "DONE"
        assert eventually(far.get_new_notifs) == {"near": [b"note"]}
        assert sent.pop().shape == shape
        assert np.array_equal([it.read(it.size - size) for it in caches], expected)
    # The daemon refuses an index that repeats, which NIXL allows.
    rows = [near.get_xfer_descs([(it.address, 4096, 0)] * 2, "VRAM") for it in caches]
    assert finish(near, near.initialize_xfer(operation, *rows, "far")) == "DONE"


def test_rows_of_different_buffers_pair_up_and_are_prepared(agents):
    (near, far), random = agents, np.random.default_rng(1)
    small, ours, theirs = (Memory(size, "cuda:0") for size in (BLOCK, 64 << 20, 64 << 20))
    register(near, [ours]), register(far, [small, theirs])
    near.add_remote_agent(far.get_agent_metadata())
    sides = [
        near.get_xfer_descs([(it.address + BLOCK * n, BLOCK, 0) for n in blocks], "VRAM")
        for it, blocks in ((ours, [0, 1, 2]), (theirs, [2, 0, 1]))
    ]
    handle = near.initialize_xfer("READ", *sides, "far")
    for turn in range(6):
        if turn == 4:
            deregister(far, small)
        theirs.write(data := random.integers(256, size=(3, BLOCK), dtype=np.uint8))
        assert finish(near, handle) == "DONE"
        assert np.array_equal(ours.read(0, 3 * BLOCK), data[[2, 0, 1]].ravel())


@pytest.mark.parametrize("room", [8, 1000])
def test_a_transfers_notification_follows_those_that_were_sent_before(monkeypatch, room):
    with on_own_nodes(monkeypatch, {}, {"max_unread": room}) as (near, far, _):
        sink, source = Memory(BLOCK, "cpu"), Memory(BLOCK, "cpu", 1)
        register(near, [sink]), register(far, [source])
        read(near, sink, source, near.add_remote_agent(far.get_agent_metadata()))
        notes = [b"%d" % number for number in range(50)]
        for note in notes:
            near.send_notif("far", note)
        read(near, sink, source, note=b"last")
        eventually(lambda: len(far.update_notifs().get("near", [])) > 50)
        assert far.notifs == {"near": [*notes, b"last"]}


def test_a_transfer_does_not_wait_behind_a_heartbeat(monkeypatch):
    with on_own_nodes(monkeypatch, {}, {}) as (near, far, far_node):
        sink, source = Memory(BLOCK, "cpu"), Memory(BLOCK, "cpu", 1)
        register(near, [sink]), register(far, [source])
        read(near, sink, source, near.add_remote_agent(far.get_agent_metadata()))
        handle = near.initialize_xfer(
            "READ", descs(near, sink), descs(near, source), "far", b"read"
        )
        with frozen(far_node.pid):
            near.send_notif("far", b"heartbeat")
            near.transfer(handle)
            running = near._client.transfers(states="running").transfers
        assert sorted(it.direction for it in running) == ["get", "put"]
        eventually(lambda: near.check_xfer_state(handle) == "DONE")
        eventually(lambda: len(far.update_notifs().get("near", [])) == 2)
        assert far.notifs == {"near": [b"heartbeat", b"read"]}


def test_a_list_is_located_after_a_change_without_indexing_every_registration(agents, monkeypatch):
    agent, whole = agents[0], Memory(64 * 301, "cpu")
    for at in range(whole.address, whole.address + whole.size, 64):
        agent.register_memory([(at, 64, 0, "")], "DRAM")
    blocks = [(whole.address + 2 * n, 2, 0) for n in range(64)]
    memory, indexed = agent.agent._network.registry.memory, []
    monkeypatch.setattr(
        memory, "_index", lambda *it, index=memory._index: indexed.append(1) or index(*it)
    )
    agent.prep_xfer_dlist("", blocks, "DRAM")
    agent.prep_xfer_dlist("", np.array([[whole.address, 2, 0, 4, 16]]), "DRAM")
    assert not indexed
    with pytest.raises(nixl.nixlNotFoundError):
        agent.prep_xfer_dlist("", np.array([[whole.address, 2, 0, 4, 17]]), "DRAM")


def test_memory_that_is_registered_in_new_sizes_is_not_sought_in_the_old(agents, monkeypatch):
    (near, far), sink, source = agents, Memory(BLOCK, "cpu"), Memory(BLOCK, "cpu", 1)
    register(near, [sink])
    monkeypatch.delattr(peers, "read_directory")  # It is read only after a transfer has failed.
    for size in 4096, 2048, 1024:
        registered = far.register_memory([(source.address, size, 0, "")], "DRAM")
        near.add_remote_agent(far.get_agent_metadata())
        handle = near.initialize_xfer(
            "READ", descs(near, sink, size=size), registered.trim(), "far"
        )
        assert finish(near, handle) == "DONE"
        far.deregister_memory(registered)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("with_its_agent", [False, True])
def test_a_finalizer_may_release_a_handle_that_is_collected_with_it(
    daemon, monkeypatch, with_its_agent
):
    class Owner:
        def __del__(self):
            self.agent.release_xfer_handle(self.handle)
            deregister(self.agent, sink)
            deregister(self.agent, source)
            cleaned.append(True)

    monkeypatch.setenv("GPUFERRY_RUN_DIR", daemon.run_dir)
    agent, sink, source, cleaned = nixl.nixl_agent("a"), Memory(8, "cpu"), Memory(8, "cpu"), []
    register(agent, [sink, source])
    gc.collect()
    handle = agent.initialize_xfer("READ", descs(agent, sink), descs(agent, source), "a")
    owner = Owner()  # It is the younger, and so is finalized after the handle.
    owner.agent, owner.handle, owner.cycle = agent, handle, owner
    assert finish(agent, handle) == "DONE"
    del handle, owner
    if with_its_agent:
        del agent
    eventually(lambda: (gc.collect(), cleaned)[1], 3)
