"""Ray's own NIXL transport between real actors. `test_ray.py` runs this under the adapter."""

import pytest
import ray
from ray.exceptions import RayDirectTransportError

from tests.adapter.ray_cluster import Actor, made
from tests.adapter.ray_tensors import LARGE, described, noise
from tests.conftest import checked_daemon
from tests.support.processes import eventually

MAX_UNREAD = 8


@pytest.fixture(scope="module")
def daemons():
    with (
        checked_daemon(max_unread=MAX_UNREAD) as here,
        checked_daemon(max_unread=MAX_UNREAD) as there,
    ):
        yield here, there


@pytest.fixture(scope="module")
def source(cluster, daemons):
    return Actor(daemons[0].run_dir)


@pytest.fixture(scope="module")
def receivers(cluster, daemons):
    return [Actor(it.run_dir) for it in daemons]


def regions_in(daemons):
    total = 0
    for daemon in daemons:
        with daemon.connect() as client:
            total += sum(it.regions for it in client.status().clients)
    return total


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_objects_come_and_go_while_one_stays(source, receivers, where):
    def several(seed):
        return {"large": noise(LARGE, where, seed), "bf16": noise(99, where, seed).bfloat16()}

    staying = source.offer(several, 0, transport="nixl")
    for seed in range(1, 4):
        passing = source.offer(several, seed, transport="nixl")
        for receiver in receivers:
            assert receiver(described, passing) == described(several(seed))
            assert receiver(described, staying) == described(several(0))


def test_more_reads_than_max_unread_and_no_region_is_left(source, receivers, daemons):
    """Ray sends a notification with each read, and never collects one."""

    def read(times):
        for seed, receiver in enumerate(receivers * times):
            reference = source.offer(noise, 100, "cpu", seed, transport="nixl")
            assert receiver(described, reference) == described(noise(100, seed=seed))

    read(1)  # Each agent has a few regions of its own.
    before = regions_in(daemons)
    read(3 * MAX_UNREAD)
    eventually(lambda: regions_in(daemons) <= before)


def test_a_dead_source_gives_an_error(source, receivers, daemons):
    doomed = Actor(daemons[0].run_dir)
    reference = made(doomed.offer(noise, 100, transport="nixl"))
    assert receivers[0](len, reference) == 100
    with daemons[0].connect() as client:
        attached = len(client.status().clients)
        ray.kill(doomed.handle)
        eventually(lambda: len(client.status().clients) < attached)
    for receiver in receivers:
        with pytest.raises(RayDirectTransportError, match="nixlRemoteDisconnectError"):
            receiver(len, reference)
        assert receiver(len, source.offer(noise, 5, transport="nixl")) == 5
