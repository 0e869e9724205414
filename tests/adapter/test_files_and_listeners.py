"""What cannot be compared with NIXL here: files to and from a GPU, and a listener's address."""

import errno
import gc
import os
import pickle
import socket
import threading
import tracemalloc

import numpy as np
import psutil
import pytest

from gpuferry import nixl
from gpuferry.nixl import files
from tests.adapter.agents import deregister, descs, finish, register
from tests.support.hardware import Memory
from tests.support.processes import eventually


@pytest.fixture(autouse=True)
def _on_the_daemon(daemon, monkeypatch):
    monkeypatch.setenv("GPUFERRY_RUN_DIR", daemon.run_dir)
    monkeypatch.setenv("GPUFERRY_NIXL_HOST", "127.0.0.1")


@pytest.mark.parametrize("backend", ["GDS", "GDS_MT"])
def test_memory_goes_to_a_file_and_back(tmp_path, monkeypatch, device, backend):
    monkeypatch.setattr(files, "_STEP_BYTES", 4096)
    agent, path = nixl.nixl_agent("a", nixl.nixl_agent_config(backends=[backend])), tmp_path / "kv"
    sources, sinks = ([Memory(n, device, seed) for n in (10_000, 77)] for seed in (1, None))
    register(agent, sources + sinks)
    registered = agent.register_memory([(0, 0, 5, f"rw,create:{path}")], "FILE")
    in_file = agent.get_xfer_descs([(100, 10_000, 5), (0, 77, 5)], "FILE")
    for operation, layers in ("WRITE", sources), ("READ", sinks):
        handle = agent.initialize_xfer(operation, descs(agent, *layers), in_file, "a")
        assert (finish(agent, handle), agent.query_xfer_backend(handle)) == ("DONE", backend)
    long, short = (it.read().tobytes() for it in sources)
    assert path.read_bytes() == short + bytes(23) + long
    assert [it.read().tobytes() for it in sinks] == [long, short]
    agent.deregister_memory(registered)
    eventually(lambda: str(path) not in [it.path for it in psutil.Process().open_files()])


def listening_sockets():
    return {it.laddr for it in psutil.Process().net_connections() if it.status == "LISTEN"}


def test_a_listener_binds_the_given_address_outlasts_junk_and_ends_with_its_agent(caplog):
    before = listening_sockets()
    listening = nixl.nixl_agent("listening", nixl.nixl_agent_config(True, True, 0))
    ((host, port),) = listening_sockets() - before
    assert host == "127.0.0.1"
    with socket.create_connection((host, port)), socket.create_connection((host, port)) as junk:
        junk.sendall(b"NIXLCOMM:SEND")
        eventually(lambda: "both must use the adapter" in caplog.text)
        caller = nixl.nixl_agent("caller")
        caller.fetch_remote_metadata("listening", host, port)
        eventually(lambda: caller.check_remote_metadata("listening"))
    del listening
    gc.collect()
    eventually(lambda: listening_sockets() == before)


@pytest.mark.parametrize(
    ("owner", "call", "error"),
    [
        (socket.socket, "accept", OSError(errno.EMFILE, "Too many open files")),
        (threading.Thread, "start", RuntimeError("can't start new thread")),
    ],
    ids=["descriptors", "threads"],
)
def test_a_listener_outlasts_a_shortage(monkeypatch, caplog, owner, call, error):
    before, caller = listening_sockets(), nixl.nixl_agent("caller")
    listening = nixl.nixl_agent("listening", nixl.nixl_agent_config(True, True, 0))
    (address,) = listening_sockets() - before
    real, errors = getattr(owner, call), [error]

    def fail_once(*arguments):
        if errors and threading.current_thread().name == "gpuferry-nixl-listen":
            raise errors.pop()
        return real(*arguments)

    monkeypatch.setattr(owner, call, fail_once)
    socket.create_connection(address).close()
    eventually(lambda: not errors)
    caller.fetch_remote_metadata(listening.name, *address)
    eventually(lambda: caller.check_remote_metadata("listening"))
    assert str(error) in caplog.text


def test_a_few_bytes_of_descriptors_cannot_take_much_memory():
    agent, memo_entry = nixl.nixl_agent("a"), pickle.LONG_BINPUT + (1 << 24).to_bytes(4, "little")
    tracemalloc.start()
    try:
        with pytest.raises(nixl.nixlMismatchError):
            agent.deserialize_descs(pickle.NONE + memo_entry + pickle.STOP)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_an_agent_that_is_dropped_leaves_no_thread_or_descriptor():
    def held():
        return psutil.Process().num_threads(), len(os.listdir("/proc/self/fd"))

    def use_one():
        agent, data = nixl.nixl_agent("a"), np.ones(2, np.uint8)
        agent.register_memory([(data.ctypes.data, 2, 0, "")], "DRAM")
        sides = (agent.get_xfer_descs([(data.ctypes.data + it, 1, 0)], "DRAM") for it in (0, 1))
        assert finish(agent, agent.initialize_xfer("READ", *sides, "a", b"note")) == "DONE"

    use_one()
    threads, descriptors = held()
    for _ in range(5):
        use_one()
    eventually(lambda: held()[0] <= threads and held()[1] <= descriptors)


@pytest.mark.parametrize("dropped", ["its own", "a neighbour"])
def test_a_file_transfer_sees_memory_deregistered_under_it(tmp_path, monkeypatch, device, dropped):
    agent, path = nixl.nixl_agent("a", nixl.nixl_agent_config(backends=["GDS"])), tmp_path / "kv"
    sink, neighbour = Memory(8192, device), Memory(8, device)
    sink.write(np.zeros(8192, np.uint8))
    path.write_bytes(b"\1" * 8192)
    register(agent, [sink, neighbour])
    in_file = agent.register_memory([(0, 8192, 5, f"ro:{path}")], "FILE").trim()
    to_drop, preadv = [sink if dropped == "its own" else neighbour], os.preadv

    def read_and_deregister(*arguments):
        count = preadv(*arguments)
        if to_drop:
            deregister(agent, to_drop.pop())
        return count

    monkeypatch.setattr(files, "_STEP_BYTES", 4096)
    monkeypatch.setattr(os, "preadv", read_and_deregister)
    handle = agent.initialize_xfer("READ", descs(agent, sink), in_file, "a")
    if dropped == "its own":
        with pytest.raises(nixl.nixlNotFoundError):
            finish(agent, handle)
        assert not sink.read(4096).any()
    else:
        assert finish(agent, handle) == "DONE"
        assert sink.read().all()
