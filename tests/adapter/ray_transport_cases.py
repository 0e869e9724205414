"""gpuferry's tensor transport between real actors. `test_ray.py` runs this file."""

import gc
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import ray
import torch
from ray._private import ray_constants
from ray.exceptions import GetTimeoutError, RayDirectTransportError, RayTaskError
from ray.experimental import set_target_device_for_ref, set_target_for_ref, wait_tensor_freed

import gpuferry
from gpuferry.integrations import ray as plugin
from tests.adapter.ray_cluster import Actor, made
from tests.adapter.ray_tensors import LARGE, assortment, described, noise
from tests.support.nodes import Restartable
from tests.support.processes import eventually

# Tasks are sent as code, so that no actor spends seconds on importing this file's test support.
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

on_each_device = pytest.mark.parametrize("where", ["cpu", "cuda"])


def clients_of(daemon):
    with daemon.connect() as client:
        return {it.name: it for it in client.status().clients if it.name.startswith("ray ")}


def held_in(*daemons):
    """Regions, tokens and transfers that Ray's processes have."""
    gc.collect()
    clients = [it for daemon in daemons for it in clients_of(daemon).values()]
    return sum(it.regions + it.tokens + it.transfers + it.serving for it in clients)


@pytest.fixture(scope="module")
def actors(cluster, shared_daemon, second_daemon):
    plugin.register()
    plugin.register()
    source, near, far = (Actor(it.run_dir) for it in (shared_daemon, shared_daemon, second_daemon))
    return SimpleNamespace(source=source, near=near, far=far)


@pytest.fixture(autouse=True)
def nothing_is_left(actors, daemon, second_daemon):
    yield
    eventually(lambda: not held_in(daemon, second_daemon))
    assert "Traceback" not in second_daemon.log()


@pytest.fixture
def source(actors):
    return actors.source


@pytest.fixture(params=["near", "far"])
def receiver(request, actors):
    return getattr(actors, request.param)


@contextmanager
def stopped(actor):
    """Its host tensors are owner-served, so a fetch of them stands still meanwhile."""
    os.kill(pid := actor(os.getpid), signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def fetching(*daemons):
    return sum(it.transfers for daemon in daemons for it in clients_of(daemon).values())


@on_each_device
def test_actors_pass_every_kind_of_tensor(source, receiver, where, daemon, second_daemon):
    def moved():
        return sum(it.moved_bytes for d in (daemon, second_daemon) for it in clients_of(d).values())

    before, reference = moved(), source.offer(assortment, where)
    for _ in range(2):
        assert receiver(described, reference) == described(assortment(where))
    assert moved() - before > 2 * LARGE
    assert held_in(daemon)


@pytest.mark.parametrize("value", [{"step": 3}, {"only": torch.empty(0, 4)}], ids=["none", "empty"])
def test_an_object_with_no_bytes(source, receiver, value):
    assert receiver(described, source.offer(lambda: value)) == described(value)


@on_each_device
def test_the_driver_gets_and_puts(source, receiver, where):
    references = [source.offer(noise, LARGE, where, seed) for seed in range(4)]
    for seed, tensor in enumerate(ray.get(references)):
        assert torch.equal(tensor, noise(LARGE, where, seed))
    ours = ray.put(assortment(where), _tensor_transport="gpuferry")
    assert receiver(described, ours) == described(assortment(where))
    assert receiver(lambda inside: described(ray.get(inside[0])), [ours]) == receiver(
        described, ours
    )


@pytest.mark.parametrize(
    ("there", "here"), [("cpu", "cpu"), ("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")]
)
def test_targets(source, there, here):
    reference, buffer = source.offer(noise, 1000, there), torch.zeros(1002, device=here).byte()
    set_target_for_ref(reference, [target := buffer[1:-1]])
    assert ray.get(reference) is target
    assert buffer.tolist() == [0, *noise(1000).tolist(), 0]
    set_target_device_for_ref(reference, here)
    assert described(ray.get(reference)) == described(noise(1000, here))


def test_a_fetch_follows_cuda_work_on_a_side_stream(source, receiver):
    def late():
        tensor = torch.zeros(LARGE, device="cuda").add_(0)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(1 << 30)
            return tensor.add_(7)

    assert receiver(lambda it: bool((it == 7).all()), source.offer(late))


@on_each_device
def test_a_freed_object_lets_go_of_its_tensor_at_once(actors, where):
    def rounds(receiver):
        from weakref import ref

        for _ in range(20):
            tensor = torch.ones(1000, device=where)
            reference = ray.put(tensor, _tensor_transport="gpuferry")
            assert ray.get(receiver.call.remote(lambda it: float(it.sum()), reference)) == 1000
            del reference
            wait_tensor_freed(tensor, timeout=10)
            alive = ref(tensor)
            del tensor
            eventually(lambda: alive() is None)

    gc.disable()
    try:
        rounds(actors.near.handle)
    finally:
        gc.enable()


@on_each_device
def test_a_dead_source_gives_an_error_and_leaves_nothing(actors, daemon, where):
    doomed = Actor(daemon.run_dir)
    reference, name = made(doomed.offer(noise, LARGE, where)), f"ray (pid {doomed(os.getpid)})"
    assert clients_of(daemon)[name].regions == 1
    ray.kill(doomed.handle)
    eventually(lambda: name not in clients_of(daemon))
    with pytest.raises(RayDirectTransportError, match="NotFound"):
        ray.get(reference)
    for receiver in actors.near, actors.far:
        with pytest.raises(RayDirectTransportError, match="NotFound"):
            receiver(described, reference)
        assert receiver(len, actors.source.offer(noise, 5, where)) == 5


def test_a_source_that_dies_during_its_fetches(actors, daemon, second_daemon):
    doomed = Actor(daemon.run_dir)
    reference, pid = made(doomed.offer(noise, LARGE)), doomed(os.getpid)
    os.kill(pid, signal.SIGSTOP)
    tasks = [it.handle.call.remote(len, reference) for it in (actors.near, actors.far)]
    eventually(lambda: fetching(daemon, second_daemon) == 2)
    os.kill(pid, signal.SIGKILL)
    for task in tasks:
        with pytest.raises(RayDirectTransportError, match=r"NotFound|Unavailable"):
            ray.get(task, timeout=30)
    eventually(lambda: f"ray (pid {pid})" not in clients_of(daemon))


def test_a_receiver_that_dies_during_its_fetch(actors, source, daemon):
    doomed = Actor(daemon.run_dir)
    reference, pid = made(source.offer(noise, LARGE)), doomed(os.getpid)
    with stopped(source):
        task = doomed.handle.call.remote(len, reference)
        eventually(lambda: fetching(daemon))
        ray.kill(doomed.handle)
        with pytest.raises(ray.exceptions.RayActorError):
            ray.get(task, timeout=30)
    eventually(lambda: f"ray (pid {pid})" not in clients_of(daemon))
    assert actors.near(described, reference) == described(noise(LARGE))


def test_ray_aborts_a_fetch_that_takes_too_long(source, receiver):
    reference = made(source.offer(noise, LARGE))
    with (
        stopped(source),
        mock.patch.object(ray_constants, "RDT_FETCH_FAIL_TIMEOUT_SECONDS", 0.5),
        pytest.raises(RayDirectTransportError, match="Cancelled"),
    ):
        receiver(len, reference)
    assert receiver(described, reference) == described(noise(LARGE))


def test_a_get_that_times_out_leaves_its_target_quiet(source):
    reference, target = made(source.offer(noise, LARGE)), torch.zeros(LARGE, dtype=torch.uint8)
    set_target_for_ref(reference, [target])
    # Its traceback keeps the fetch alive, so only the wait itself can have stopped that.
    with stopped(source), pytest.raises(GetTimeoutError) as _kept:
        ray.get(reference, timeout=0.5)
    set_target_device_for_ref(reference, "cpu")
    assert torch.equal(ray.get(reference), noise(LARGE))
    assert not target.any()


def metadata_of(reference):
    rdt = ray._private.worker.global_worker.rdt_manager
    return rdt.wait_for_tensor_transport_metadata(reference.hex(), 50)


@pytest.fixture
def transport():
    """One of our own, for calls that a test cannot make Ray time exactly."""
    yield (transport := plugin.GpuferryTransport())
    if transport._client:
        transport._client.close()


@pytest.mark.parametrize("how", ["abort", "drop"])
def test_one_fetch_is_stopped_and_another_goes_on(source, transport, far_daemon, how, monkeypatch):
    monkeypatch.setenv("GPUFERRY_RUN_DIR", far_daemon.run_dir)
    metadata = metadata_of(reference := source.offer(noise, LARGE))
    target, name = torch.zeros(LARGE, dtype=torch.uint8), reference.hex()
    first, second = (transport.get_communicator_metadata(None, None) for _ in "ab")
    with stopped(source), ThreadPoolExecutor() as threads:
        doomed = transport.fetch_multiple_tensors(name, metadata, first, [target])
        other = transport.fetch_multiple_tensors(name, metadata, second)
        if how == "abort":
            waiting = threads.submit(transport.wait_fetch_complete, doomed)
            transport.abort_transport(name, first)
            assert "Cancelled" in str(waiting.exception())
        del doomed
    assert torch.equal(transport.wait_fetch_complete(other)[0], noise(LARGE))
    assert not target.any()


def test_an_abort_that_overtakes_its_fetch(source, transport):
    metadata = metadata_of(reference := source.offer(noise, 10))
    fetch, target = transport.get_communicator_metadata(None, None), torch.zeros(10).byte()
    transport.abort_transport(reference.hex(), fetch)
    with pytest.raises(RayDirectTransportError, match="aborted"):
        transport.recv_multiple_tensors(reference.hex(), metadata, fetch, [target])
    assert not target.any()


def test_a_retried_task_has_one_token_and_it_only_reads(transport, ferry):
    tensors = [noise(10)]
    first, again = (transport.extract_tensor_transport_metadata("a", tensors) for _ in "ab")
    assert first.token == again.token not in repr(first)
    mine = ferry.register(torch.zeros(10).byte())
    with pytest.raises(gpuferry.AccessDenied):
        ferry.put(mine, first.token).wait()
    transport.garbage_collect("a", first, tensors)
    with pytest.raises(gpuferry.NotFound):
        ferry.get(first.token, mine).wait()


def test_a_tensor_that_cannot_be_served_is_named(source, actors):
    reference = source.offer(lambda: [torch.ones(2), torch.ones(2).to_sparse()])
    with pytest.raises(RayTaskError, match="part 1: it is not dense"):
        ray.get(reference, timeout=30)
    assert actors.near(len, source.offer(noise, 5)) == 5


def test_restarts_of_the_daemon(transport, monkeypatch):
    def fetched(metadata):
        fetch = transport.get_communicator_metadata(None, None)
        return transport.recv_multiple_tensors("a", metadata, fetch)[0]

    with Restartable() as daemon:
        monkeypatch.setenv("GPUFERRY_RUN_DIR", daemon.run_dir)
        metadata = transport.extract_tensor_transport_metadata("a", [noise(10)])
        daemon.restart()
        assert torch.equal(fetched(metadata), noise(10))
        transport._client.close()

        monkeypatch.setattr(plugin, "_RECONNECT_SECONDS", 0.1)
        transport = plugin.GpuferryTransport()
        lost = transport.extract_tensor_transport_metadata("a", [noise(10)])
        daemon.stop()
        with (
            mock.patch.object(gpuferry, "connect", partial(gpuferry.connect, timeout=0.1)),
            pytest.raises(RayDirectTransportError, match=daemon.run_dir),
        ):
            transport.extract_tensor_transport_metadata("b", [noise(10)])
        daemon.start()
        metadata = transport.extract_tensor_transport_metadata("c", [noise(20)])
        assert torch.equal(fetched(metadata), noise(20))
        transport.garbage_collect("a", lost, [])
        transport._client.close()


def test_a_restarted_actor_registers_for_itself(actors, daemon):
    actor = Actor(daemon.run_dir, max_restarts=1, max_task_retries=-1)
    # Ray would repeat its own registration on the successor, if that call were still under way.
    assert actors.near(described, actor.offer(noise, 5)) == described(noise(5))
    pid = actor(os.getpid)
    ray.kill(actor.handle, no_restart=False)
    eventually(lambda: actor(os.getpid) != pid, 50)
    with pytest.raises(RayTaskError, match="Unsupported tensor transport"):
        ray.get(actor.offer(noise, 5), timeout=50)
    actor(plugin.register)
    assert actors.near(described, actor.offer(noise, 5)) == described(noise(5))


def test_a_plain_task_registers_for_itself(source):
    @ray.remote
    def task(inside):
        plugin.register()
        return described(ray.get(inside[0]))

    metadata_of(reference := source.offer(noise, 5))
    assert ray.get(task.remote([reference]), timeout=50) == described(noise(5))


def test_the_example_in_the_manual():
    page = (Path(__file__).parents[2] / "docs/ray.md").read_text()
    exec(page.split("```python")[1].split("```")[0], names := {"__name__": "__main__"})
    assert names["total"] == 1 << 20
    names.clear()


def test_a_ray_that_needs_more_is_named():
    with (
        mock.patch.object(plugin.GpuferryTransport, "__abstractmethods__", {"fly"}),
        pytest.raises(gpuferry.Unsupported, match=f"fit {ray.__version__}, which also needs fly"),
    ):
        plugin.register()
