"""What the adapter promises beyond NIXL's own behaviour, on GPUs and between nodes too."""

import os
import pickle
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

import gpuferry
from gpuferry import nixl
from tests.adapter import agents as pair
from tests.adapter.agents import BLOCK, BLOCKS, finish, register
from tests.support.hardware import Memory, fault, standin_only
from tests.support.nodes import Restartable
from tests.support.processes import child, eventually, run_child

agents = pair.agents


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
def test_blocks_of_every_layer_as_vllm_moves_them(agents, devices, operation):
    (near, far), random = agents, np.random.default_rng(1)
    ours, theirs = (
        [Memory(BLOCK * BLOCKS, device, seed + layer) for layer in range(3)]
        for seed, device in zip((0, 9), devices, strict=True)
    )
    here = near.prep_xfer_dlist("NIXL_INIT_AGENT", *register(near, ours)[1])
    blocks = register(far, theirs)[1]
    there = near.prep_xfer_dlist(near.add_remote_agent(far.get_agent_metadata()), *blocks)

    def contents():
        return [
            np.concatenate([it.read() for it in side]).reshape(-1, BLOCK) for side in (ours, theirs)
        ]

    ids = [
        np.add.outer(BLOCKS * np.arange(3), random.permutation(BLOCKS)[:20]).ravel() for _ in "ab"
    ]
    expected, (source, target) = contents(), (0, 1) if operation == "WRITE" else (1, 0)
    expected[target][ids[target]] = expected[source][ids[source]]
    handle = near.make_prepped_xfer(operation, here, ids[0], there, ids[1], notif_msg=b"req-17")
    assert finish(near, handle) == "DONE"
    assert eventually(far.get_new_notifs) == {"near": [b"req-17"]}
    assert np.array_equal(contents(), expected)
    assert near.get_xfer_telemetry(handle)[3:] == (60 * BLOCK, 60)


@pytest.mark.parametrize("strided", [False, True])
def test_a_lone_block_is_found_in_any_layer(agents, strided):
    near, far = agents
    ours, theirs = ([Memory(BLOCK * n, "cpu", seed) for n in (2, 3)] for seed in (1, None))
    lists = [register(agent, layers)[1][0] for agent, layers in ((near, ours), (far, theirs))]
    if not strided:
        lists = [
            [(int(it[0]) + n * BLOCK, BLOCK, 0) for it in rows for n in range(it[4])]
            for rows in lists
        ]
    here = near.prep_xfer_dlist("", lists[0], "DRAM")
    there = near.prep_xfer_dlist(near.add_remote_agent(far.get_agent_metadata()), lists[1], "DRAM")
    order = [3, 0, 4, 2, 1]
    for block, source in enumerate(order):
        handle = near.make_prepped_xfer("WRITE", here, [source], there, [block])
        assert finish(near, handle) == "DONE"
    sent, got = (
        np.concatenate([it.read() for it in side]).reshape(5, -1) for side in (ours, theirs)
    )
    assert np.array_equal(got, sent[order])
    assert near.get_xfer_telemetry(handle)[3:] == (BLOCK, 1)
    for wrong, cause in ([5], "not among"), ([-1], "not among"), ([0, 1], "differ"):
        with pytest.raises(nixl.nixlInvalidParamError, match=cause):
            near.make_prepped_xfer("WRITE", here, [0], there, wrong)


@standin_only
def test_a_live_handle_cannot_be_posted_and_is_quiet_once_released(agents, daemon):
    (near, far), source, target = agents, Memory(1 << 20, "cuda:0", 1), Memory(1 << 20, "cuda:0")
    ours, theirs = register(near, [target])[0].trim(), register(far, [source])[0].trim()
    handle = near.initialize_xfer(
        "READ", ours, theirs, near.add_remote_agent(far.get_agent_metadata())
    )
    with fault(daemon, "slow"):
        with fault(daemon, "stall"):
            assert near.transfer(handle) == "PROC"
            with pytest.raises(nixl.nixlRepostActiveError):
                near.transfer(handle)
            os.kill(daemon.pid, signal.SIGSTOP)  # A poll must not need it.
            try:
                assert (near.check_xfer_state(handle), near.get_new_notifs()) == ("PROC", {})
            finally:
                os.kill(daemon.pid, signal.SIGCONT)
        near.release_xfer_handle(handle)
        target.write(np.zeros(1 << 20, np.uint8))
    with pytest.raises(nixl.nixlInvalidParamError, match="released"):
        near.transfer(handle)
    eventually(lambda: not any(it.transfers for it in near._client.status().clients))
    assert not target.read().any()


def test_deregistered_memory_is_out_of_a_peers_reach(agents):
    (near, far), layers = agents, [Memory(BLOCK, "cpu") for _ in range(2)]
    ours = register(near, [source := Memory(BLOCK, "cpu", 1)])[0].trim()
    register(far, layers)
    near.add_remote_agent(far.get_agent_metadata())

    def write(layer):
        theirs = near.get_xfer_descs([(layer.address, BLOCK, 0)], "DRAM")
        return finish(near, near.initialize_xfer("WRITE", ours, theirs, "far"))

    far.deregister_memory(far.get_reg_descs([(layers[0].address, BLOCK, 0, "")], "DRAM"))
    with pytest.raises(nixl.nixlRemoteDisconnectError):
        write(layers[0])
    near.add_remote_agent(far.get_agent_metadata())
    assert write(layers[1]) == "DONE"
    assert not layers[0].read().any()
    assert np.array_equal(layers[1].read(), source.read())


def test_notifications_of_any_length_arrive_whole_and_in_order(agents):
    (near, far), random, heard = agents, np.random.default_rng(1), []
    near.add_remote_agent(far.get_agent_metadata())
    notes = [random.bytes(size) for size in (300_000, 0, 65_531, 65_532, 131_045, 9)]
    for note in notes:
        near.send_notif("far", note)
    eventually(lambda: heard.extend(far.get_new_notifs().get("near", [])) or len(heard) >= 6)
    assert heard == notes


def test_a_refused_notification_does_not_lose_the_next(monkeypatch):
    with gpuferry.embedded(max_notification_bytes=100) as daemon:
        monkeypatch.setenv("GPUFERRY_RUN_DIR", daemon.run_dir)
        agent = nixl.nixl_agent("a")
        agent.send_notif("a", bytes(200))
        eventually(lambda: agent.agent._network.outbox.failures)
        with pytest.raises(nixl.nixlBackendError, match="max_notification_bytes"):
            agent.send_notif("a", b"next")
        assert eventually(agent.get_new_notifs) == {"a": [b"next"]}


def test_a_peer_removed_during_a_handshake_is_added_all_the_same(agents, monkeypatch):
    near, far = agents
    near.add_remote_agent(metadata := far.get_agent_metadata())
    peer = near.agent._network.peers.named("far")
    monkeypatch.setattr(peer, "load", lambda _: near.remove_remote_agent("far"))
    near.send_notif(near.add_remote_agent(metadata), b"again")
    assert eventually(far.get_new_notifs) == {"near": [b"again"]}


def doomed():
    from gpuferry.nixl import nixl_agent

    agent, data = nixl_agent("doomed"), np.ones(9, np.uint8)
    agent.register_memory([(data.ctypes.data, 9, 0, "")], "DRAM")
    print(data.ctypes.data, agent.get_agent_metadata().hex())
    input()


def test_a_dead_peer_is_a_disconnect_and_is_forgotten(agents, far_daemon):
    near, target = agents[0], Memory(9, "cpu")
    ours = register(near, [target])[0].trim()
    with child(doomed, env={"GPUFERRY_RUN_DIR": far_daemon.run_dir}) as process:
        address, metadata = process.hear().split()
        near.add_remote_agent(bytes.fromhex(metadata))
        theirs = near.get_xfer_descs([(int(address), 9, 0)], "DRAM")
        handle = near.initialize_xfer("READ", ours, theirs, "doomed")
        assert finish(near, handle) == "DONE"
        assert target.read().all()
    eventually(lambda: not psutil.pid_exists(process.pid))
    with pytest.raises(nixl.nixlRemoteDisconnectError):
        finish(near, handle)
    near.release_xfer_handle(handle)
    assert not near.check_remote_metadata("doomed")
    near.add_remote_agent(bytes.fromhex(metadata))
    with pytest.raises(nixl.nixlRemoteDisconnectError):
        finish(near, near.initialize_xfer("READ", ours, theirs, "doomed"))
    assert not near.check_remote_metadata("doomed")


@pytest.mark.parametrize("pieces", [1, 2], ids=["plain", "prepared"])
def test_agents_ride_through_a_restart(monkeypatch, pieces):
    with Restartable() as node:
        monkeypatch.setenv("GPUFERRY_RUN_DIR", node.run_dir)
        near, far = nixl.nixl_agent("near"), nixl.nixl_agent("far")
        ours, theirs = Memory(BLOCK, "cuda:0"), Memory(BLOCK, "cuda:0")
        register(near, [ours]), register(far, [theirs])
        each = BLOCK // pieces
        sides = [
            near.get_xfer_descs([(it.address + each * n, each, 0) for n in range(pieces)], "VRAM")
            for it in (ours, theirs)
        ]
        peer = near.add_remote_agent(far.get_agent_metadata())
        handle = near.initialize_xfer("WRITE", *sides, peer, b"sent")
        for how in [signal.SIGTERM, signal.SIGKILL] * pieces:
            node.restart(how)
            ours.write(np.full(BLOCK, how, np.uint8))
            assert finish(near, handle) == "DONE"
            assert (theirs.read() == how).all()
            assert eventually(far.get_new_notifs) == {"near": [b"sent"]}
        for agent in near, far:
            agent._client.close()


def test_what_it_lacks_and_bad_memory_are_named(agents):
    agent, host = agents[0], np.zeros(9)
    for error, cause, attempt in (
        (nixl.nixlNotSupportedError, "GPU device API", lambda: agent.prep_mem_view(None)),
        (nixl.nixlInvalidParamError, "etcd", agent.send_local_metadata),
        (nixl.nixlNotFoundError, "OBJ", lambda: agent.create_backend("OBJ")),
        (
            nixl.nixlNotSupportedError,
            "FILE",
            lambda: agent.register_memory([(0, 1, 3, "")], "FILE"),
        ),
        (
            nixl.nixlInvalidParamError,
            "mapped",
            lambda: agent.register_memory([(4096, 9, 0, "")], "DRAM"),
        ),
        (
            nixl.nixlInvalidParamError,
            "not a GPU's",
            lambda: agent.register_memory([(host.ctypes.data, 9, 0, "")], "VRAM"),
        ),
        (
            nixl.nixlMismatchError,
            "getpid",
            lambda: agent.deserialize_descs(pickle.dumps(os.getpid)),
        ),
    ):
        with pytest.raises(error, match=cause):
            attempt()


def test_run_reaches_children_and_passes_arguments_and_status_on():
    inner = "import nixl._bindings as b, nixl_rocm._api as r; print(b.__name__, r.__name__)"
    outer = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {inner!r}])"
    outer += "; print(sys.argv[1:]); sys.exit(7)"
    run = [sys.executable, "-m", "gpuferry", "run", "--nixl", "--"]
    done = subprocess.run(
        [*run, sys.executable, "-c", outer, "--help", "$a b"], capture_output=True, text=True
    )
    assert done.stdout == "gpuferry.nixl gpuferry.nixl\n['--help', '$a b']\n"
    assert done.returncode == 7
    assert (
        "cannot run 'nope'" in subprocess.run([*run, "nope"], capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize("dropped", [0, 1])
def test_dropping_one_list_leaves_another_that_shares_a_tensor(agents, dropped):
    (near, far), sink = agents, Memory(BLOCK, "cpu")
    *own, shared = (Memory(BLOCK, "cpu", seed) for seed in range(3))
    lists = [register(far, [shared, it])[0] for it in own]
    register(near, [sink])
    near.add_remote_agent(far.get_agent_metadata())
    far.deregister_memory(lists[dropped])
    sides = (
        near.get_xfer_descs([(it.address, BLOCK, 0)], "DRAM") for it in (sink, own[1 - dropped])
    )
    assert finish(near, near.initialize_xfer("READ", *sides, "far")) == "DONE"
    assert np.array_equal(sink.read(), own[1 - dropped].read())
    far.deregister_memory(lists[1 - dropped])
    with pytest.raises(nixl.nixlNotFoundError, match="is not registered"):
        far.deregister_memory(lists[dropped])


def notify_and_exit(metadata, removes):
    from gpuferry import nixl

    agent = nixl.nixl_agent("leaving")
    peer = agent.add_remote_agent(metadata)
    for number in range(50):
        agent.send_notif(peer, b"%d" % number)
    if removes:
        agent.remove_remote_agent(peer)


@pytest.mark.parametrize("removes", [False, True])
def test_the_last_notifications_arrive_although_their_sender_exits(daemon, agents, removes):
    far, heard, env = agents[1], [], {"GPUFERRY_RUN_DIR": daemon.run_dir}
    run_child(notify_and_exit, far.get_agent_metadata(), removes, env=env)
    eventually(lambda: heard.extend(far.get_new_notifs().get("leaving", [])) or len(heard) >= 50, 3)
    assert heard == [b"%d" % number for number in range(50)]


def write_and_exit(metadata, address):
    from gpuferry import nixl

    global agent, data
    agent, data = nixl.nixl_agent("leaving"), np.ones(8, np.uint8)
    ours = agent.register_memory([(data.ctypes.data, 8, 0, "")], "DRAM").trim()
    theirs, peer = agent.get_xfer_descs([(address, 8, 0)], "DRAM"), agent.add_remote_agent(metadata)
    for _ in range(50):
        agent.send_notif(peer, b"early")
    agent.transfer(agent.initialize_xfer("WRITE", ours, theirs, peer, b"written"))


def test_a_last_transfer_from_plain_memory_notifies_although_its_sender_exits(daemon, agents):
    far, sink, env = agents[1], Memory(8, "cpu"), {"GPUFERRY_RUN_DIR": daemon.run_dir}
    register(far, [sink])
    run_child(write_and_exit, far.get_agent_metadata(), sink.address, env=env)
    eventually(lambda: far.check_remote_xfer_done("leaving", b"written"), 3)
    assert sink.read().all()
