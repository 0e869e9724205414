"""NICs that are reset, and ports that come up late."""

import subprocess

import numpy as np
import pytest

from tests.rdma.conftest import FAR, guest_only, rdma_daemon, shell
from tests.rdma.test_rails import MIB, both_rails_work, down, midway, netem, received
from tests.support.hardware import fault
from tests.support.processes import await_log, eventually, metric

pytestmark = guest_only


def registered(daemon, device):
    return metric(daemon, "gpuferry_rdma_registered_bytes", nic=f"{device}:1")


@pytest.mark.parametrize("device", ["rxe3", "rxe2"], ids=["receiver", "sender"])
def test_a_nic_that_is_removed_midway_costs_no_byte_and_is_opened_again(pair, ends, device):
    daemon, large = pair.there if device in FAR else pair.here, ends(48 * MIB)
    world = ends(8 * MIB)
    eventually(lambda: both_rails_work(pair, world), 60)
    with netem("rate 80mbit"):
        with midway(pair.proxy, large) as transfer:
            # This returns only once every process has closed the device.
            subprocess.run(["rdma", "link", "delete", device], check=True, timeout=60)
            assert not registered(daemon, device)
            shell(f"rdma link add {device} type rxe netdev net{device[-1]}")
            await_log(daemon, f"{device}:1 is open again")
        assert transfer.wait(120).transport == "rdma"
    assert np.array_equal(large.source.read(), large.destination.read())
    eventually(lambda: both_rails_work(pair, world), 60)
    assert registered(daemon, device) >= 8 * MIB


def test_a_fatal_event_reopens_the_nic(pair, ends):
    world, seen = ends(8 * MIB), len(pair.there.log())
    eventually(lambda: both_rails_work(pair, world), 60)
    with fault(pair.there, "fatal"), down("net3"):
        eventually(lambda: "rxe3:1 is open again" in pair.there.log()[seen:], 60)
    eventually(lambda: both_rails_work(pair, world), 60)


def test_a_port_that_goes_down_fails_its_rail_with_no_transfer(pair, ends):
    world = ends(8 * MIB)
    eventually(lambda: both_rails_work(pair, world), 60)
    with down("net3"):
        eventually(lambda: metric(pair.there, "gpuferry_rdma_rails_down") == 1, 60)
    await_log(pair.there, "rxe3:1 has gone down")


def test_a_port_that_was_never_up_is_no_rail_until_it_comes_up(pair, ends):
    with down("net1", "net3"), rdma_daemon(FAR) as there:
        world = ends(8 * MIB, there=there)
        assert "no port has ever been up" in world.put().reason
        shell("ip link set net1 up")
        eventually(lambda: world.put().transport == "rdma", 60)
        world.ferry.get(world.theirs, world.mine, transport="rdma").wait(60)
        assert not metric(there, "gpuferry_rdma_rails_down", nic="rxe3:1")
        assert not registered(there, "rxe3")
        rails = [it.peer_port for it in world.ferry.diagnose(there.address) if it.port]
        assert set(rails) == {"rxe1:1"}
        shell("ip link set net3 up")
        world = ends(8 * MIB, there=there)  # On the same link.
        eventually(lambda: world.put() and received(there, "rxe3"), 60)
        assert not metric(there, "gpuferry_rdma_rails_down")
