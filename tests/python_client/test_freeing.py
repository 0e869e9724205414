"""Memory is free once its holder has let go, with no help from the garbage collector."""

import asyncio
import gc
import os
import signal
import socket
import tracemalloc
import weakref
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import gpuferry
from gpuferry import nixl
from gpuferryd.transports.tcp.fabric import TcpEndpoint
from tests.conftest import checked_daemon, target
from tests.support.census import countable, garbage, own_garbage
from tests.support.hardware import CHUNK, Memory, memory, used_gpu_bytes
from tests.support.model import Model, failure_of
from tests.support.processes import await_probe_gone, eventually


@pytest.fixture(autouse=True)
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="module")
def daemons():
    with countable(collector=False), checked_daemon() as here, checked_daemon() as there:
        yield here, there


def mapped_blocks():
    return Path("/proc/self/maps").read_text().count("memfd:gpuferry")


def every_kind_of_call(ferry, owner, kind):
    """Yields each transfer, of every size and end, for the caller to wait for."""
    rows, width = np.random.default_rng(0).permutation(40_000), 64
    made = memory(kind, len(rows) * width)
    with ferry.register(made.view((len(rows), width))) as mine:
        with owner.allocate((len(rows), width)) as owned:
            theirs = ferry.open(token := owned.share(write=True))
            for chosen in 0, rows[:8], rows[:2000], rows:
                yield ferry.put(mine[chosen], theirs[chosen], notify=b"sent")
                yield ferry.get(theirs[chosen], mine[chosen])
                yield ferry.put(mine[chosen], theirs[chosen], timeout=1e-6)
                yield ferry.put(mine[chosen], theirs[np.append(chosen, 50_000)])
                (cancelled := ferry.get(theirs[chosen], mine[chosen])).cancel()
                yield ferry.put(mine[chosen], theirs[chosen], after=[cancelled])
            offsets = np.append(rows * 2, 1 << 40).astype(np.int64)
            yield ferry.put(mine.spans(offsets, 1), theirs.spans(offsets, 1))
            yield ferry.put(mine.spans(2 * rows, 1), theirs.spans(rows // 2, 1))
            mine.write(mine.read(length=99))
            revoked = ferry.put(mine[rows], theirs[rows])
            owned.revoke(token)
            yield revoked
            with pytest.raises(gpuferry.AccessDenied):
                ferry.open(token)
            closed = ferry.put(mine[rows], ferry.open(owned.share(write=True))[rows])
        yield closed
        with pytest.raises(TimeoutError):
            mine.receive(0.001)
        last = ferry.put(mine[rows[:999]], mine[rows[-999:]])
    yield last


@pytest.mark.parametrize("far", [False, True], ids=["one node", "two nodes"])
@pytest.mark.parametrize(
    ("carrier", "kind"),
    [("local", "plain"), ("local", "cpu"), ("local", "cuda:0"), ("grpc", "cuda:0")],
)
@pytest.mark.slow
def test_no_success_or_failure_leaves_a_cycle(daemons, far, carrier, kind):
    own_garbage()
    for daemon in daemons:
        garbage(daemon)
    with gpuferry.connect(target(daemons[0], carrier)) as ferry, daemons[far].connect() as owner:
        ends = {type(failure_of(it)) for it in every_kind_of_call(ferry, owner, kind)}
        with pytest.raises(gpuferry.LimitExceeded):
            ferry.register([np.ones(0)] * 65_537)
    del ferry, owner
    assert {type(None), gpuferry.InvalidRequest, gpuferry.DeadlineExceeded} <= ends
    assert [own_garbage(), *map(garbage, daemons)] == [{}] * 3


def test_random_steps_and_killed_clients_leave_no_cycle(daemons):
    for daemon in daemons:
        garbage(daemon)
    with closing(Model(daemons, 7)) as model:
        for number in range(20):
            model.kill_a_process() if number == 10 else model.round()
    assert list(map(garbage, daemons)) == [{}] * 2


def test_a_lost_peer_leaves_no_cycle(daemons):
    garbage(daemons[0])
    with checked_daemon() as far, daemons[0].connect() as ferry, far.connect() as owner:
        mine = ferry.allocate((2, 8 << 20), device="cuda:0")
        theirs = ferry.open(owner.allocate(8 << 20).share(write=True))
        ferry.put(mine[0], theirs).wait()
        os.kill(far.pid, signal.SIGSTOP)
        transfers = ferry.put(mine[0], theirs), ferry.get(theirs, mine[1])
        os.kill(far.pid, signal.SIGKILL)
        for transfer in *transfers, ferry.put(mine[0], theirs):
            assert isinstance(failure_of(transfer), gpuferry.Unavailable)
    assert garbage(daemons[0]) == {}


@pytest.mark.parametrize("ending", ["region", "client", "dead daemon", "failed transfer"])
@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
def test_closing_lets_go_of_the_arrays_though_the_region_is_still_referenced(make, ending):
    with checked_daemon() as daemon:
        blocks, ferry, array = mapped_blocks(), daemon.connect(), make(1000)
        region, alive = ferry.register(array), weakref.ref(array)
        transfer = ferry.put(region[:500], region[ending != "failed transfer" and 500 :])
        del array
        assert bool(failure_of(transfer)) == (ending == "failed transfer")
        if ending == "dead daemon":
            os.kill(daemon.pid, signal.SIGKILL)
        assert alive() is not None
        ferry.close() if ending == "client" else region.close()
        assert alive() is None
        ferry.close()
        assert mapped_blocks() == blocks  # The window through which it served has gone too.


def test_the_asyncio_client_lets_go_likewise(daemon):
    async def main():
        async with gpuferry.aio.connect(daemon.run_dir) as ferry:
            for refused in False, True:
                alive = weakref.ref(array := np.zeros((2, 1000)))
                with suppress(gpuferry.InvalidRequest):
                    async with await ferry.register([array, "text"] if refused else array) as mine:
                        await ferry.put(mine[0], mine[1])
                        await ferry.put(mine[0], mine[2])
                del array
                assert alive() is None

    asyncio.run(main())
    assert own_garbage() == {}


def test_a_failed_transfer_of_the_nixl_adapter_leaves_no_cycle(daemon, monkeypatch):
    monkeypatch.setenv("GPUFERRY_RUN_DIR", daemon.run_dir)
    near, far = nixl.nixl_agent("near"), nixl.nixl_agent("far")
    ours, theirs = torch.zeros(8), torch.zeros(8)
    near.register_memory(ours)
    registered = far.register_memory(theirs)
    name = near.add_remote_agent(far.get_agent_metadata())
    sides = near.get_xfer_descs(ours), near.get_xfer_descs(theirs)
    handle = near.initialize_xfer("WRITE", *sides, name)
    far.deregister_memory(registered)

    def run_to_the_end():
        near.transfer(handle)
        eventually(lambda: near.check_xfer_state(handle) != "PROC")

    own_garbage()
    with closing(near._client), closing(far._client):
        with pytest.raises(nixl.nixlRemoteDisconnectError):
            run_to_the_end()
        assert own_garbage() == {}


def test_allocated_memory_goes_with_its_region_or_its_last_view(ferry, daemon):
    blocks = mapped_blocks()
    with ferry.allocate(3, "float32") as region:
        view = np.asarray(region)
    view += 1
    assert (view.tolist(), mapped_blocks()) == ([1, 1, 1], blocks + 1)
    del view
    assert mapped_blocks() == blocks
    with daemon.connect() as other:
        region = other.allocate(3)
    del region
    assert mapped_blocks() == blocks


def test_a_region_whose_caller_has_given_up_is_closed(monkeypatch):
    monkeypatch.setattr("gpuferry._session.registration.MAPPING_SECONDS", 0.1)
    with checked_daemon() as daemon, daemon.connect(timeout=0.5) as ferry:
        os.kill(daemon.pid, signal.SIGSTOP)
        try:
            with pytest.raises(TimeoutError):
                ferry.register([])
        finally:
            os.kill(daemon.pid, signal.SIGCONT)
        kept = ferry.register([])  # By its answer, the first one's has come too.
        eventually(lambda: ferry.status().clients[0].regions == 1)
        assert kept.share()


@pytest.mark.slow
def test_a_bucket_each_step_leaves_nothing_behind():
    def usage():
        with open(f"/proc/{daemon.pid}/maps") as maps:
            shared = sum(line.split()[1].endswith("s") for line in maps)
        descriptors = psutil.Process(daemon.pid).num_fds(), psutil.Process().num_fds()
        return shared, descriptors, mapped_blocks(), ferry.status().mappings, used_gpu_bytes()

    def steps(count):
        for _ in range(count):
            for bucket in Memory(4096, "cpu"), Memory(CHUNK, "cuda:0"), Memory.chunked(1):
                with ferry.register(bucket.view((16,))) as region:
                    ferry.put(region, ferry.open(sink.share(write=True, ttl=1))).wait()

    with countable(collector=False), checked_daemon() as daemon, daemon.connect() as ferry:
        sink = ferry.allocate(16, device="cuda:0")
        await_probe_gone(daemon)
        steps(20)
        before, size = usage(), psutil.Process(daemon.pid).memory_info().vms
        with ferry.allocate(8 * CHUNK, device="cuda:0"):
            assert used_gpu_bytes() >= before[-1] + 8 * CHUNK  # So this figure can show a leak.
        steps(700)
        assert usage() == before
        # A leak would be 1,400 chunks; a new thread's stack and arena are far less.
        assert psutil.Process(daemon.pid).memory_info().vms - size < 300 * CHUNK


def test_a_payload_socket_that_comes_too_late_leaves_no_cycle():
    async def offer():
        endpoint = TcpEndpoint(None, None, 1, 1.0, None, False)
        endpoint.close()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            sock = socket.create_connection(listener.getsockname())
            with suppress(ConnectionError):
                await endpoint._add(sock, None, False, 1, None, None)
        assert not endpoint.sockets
        return weakref.ref(endpoint)

    gc.disable()
    try:
        endpoint = asyncio.run(offer())
        eventually(lambda: endpoint() is None, 2)
    finally:
        gc.enable()


def test_closed_prepared_transfers_leave_nothing_in_the_client(ferry):
    source, destination = (ferry.register([np.zeros(8) for _ in range(200)]) for _ in range(2))
    sides = [[region.part(at) for at in range(200)] for region in (source, destination)]
    ferry.prepare_put(*sides).close()
    tracemalloc.start()
    try:
        for count in range(180, 200):
            ferry.prepare_put(sides[0][:count], sides[1][:count]).close()
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 100_000
    finally:
        tracemalloc.stop()
