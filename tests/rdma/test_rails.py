"""Rails, queue pairs and peers that fail."""

import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

import gpuferry
from tests.rdma.conftest import FAR, behind_a_proxy, guest_only, rdma_daemon, shell
from tests.support.nodes import EVERYTHING
from tests.support.processes import await_log, eventually, metric

pytestmark = guest_only
MIB = 1 << 20


def received(daemon, device=None):
    labels = {"nic": f"{device}:1"} if device else {}
    return metric(daemon, "gpuferry_rdma_received_bytes_total", **labels)


def both_rails_work(pair, world):
    before = received(pair.there, "rxe1"), received(pair.there, "rxe3")
    by_rdma = world.put().transport == "rdma"
    return (
        by_rdma
        and received(pair.there, "rxe1") > before[0]
        and received(pair.there, "rxe3") > before[1]
    )


@contextmanager
def netem(rule):
    shell(*(f"tc qdisc add dev {link} root netem limit 100000 {rule}" for link in ("net0", "net2")))
    try:
        yield
    finally:
        shell("tc qdisc del dev net0 root", "tc qdisc del dev net2 root")


@contextmanager
def down(*links):
    shell(*(f"ip link set {link} down" for link in links))
    try:
        yield
    finally:
        shell(*(f"ip link set {link} up" for link in links))


@contextmanager
def midway(proxy, world):
    """A put that is granted no more windows from its first byte until the block ends.

    The guest has one CPU, so a test that only watches may not run again before the last byte.
    """
    begun = world.destination.view()[::MIB].any
    proxy.gates["messages"] = begun
    try:
        transfer = world.ferry.put(world.mine, world.theirs)
        eventually(begun, 60)
        yield transfer
    finally:
        proxy.gates.clear()


@pytest.fixture
def world(pair, ends):
    made = ends(8 * MIB)
    eventually(lambda: both_rails_work(pair, made), 60)
    return made


@pytest.mark.parametrize(("links", "used"), [(["net3"], "rdma"), (["net0", "net3"], "rdma+tcp")])
def test_windows_leave_a_dead_rail_and_return_to_it(pair, world, ends, links, used):
    large = ends(64 * MIB)
    with netem("rate 80mbit"), ExitStack() as outage:
        with midway(pair.proxy, large) as transfer:
            outage.enter_context(down(*links))
            assert not large.destination.view()[-1]
        receipt = transfer.wait(120)
        assert np.array_equal(large.source.read(), large.destination.read())
        assert set(receipt.transport.split("+")) == set(used.split("+"))
        assert ("no RDMA rail works" in receipt.reason) == ("tcp" in used)
        assert metric(pair.there, "gpuferry_rdma_rails_down") == len(links)
        if "tcp" in used:
            with pytest.raises(gpuferry.Unavailable, match="no RDMA rail works"):
                world.put(transport="rdma")
    eventually(lambda: both_rails_work(pair, world), 60)
    await_log(pair.there, "works again")


def test_a_peer_that_does_not_answer_arp_is_not_connected_to(pair, world):
    """Connecting would hold the GIL for a second, each time that the rail is tested."""
    with netem("loss 100%"):
        shell("ip neigh flush all")
        eventually(lambda: "cannot find the peer" in world.put().reason, 90)
    assert "cannot connect" not in pair.here.log() + pair.there.log()


def test_doctor_sees_the_nics_and_tests_the_rails(pair):
    with pair.here.connect() as ferry:
        with down("net2"):
            troubles = [it.detail for it in ferry.diagnose() if it.cost]
        assert {"rxe2:1 is down", "rxe0:1 cannot register one"} <= set(troubles)
        assert "rxe0:1: index 1, 10.77.0.1, MTU 4096" in [it.detail for it in ferry.diagnose()]

        def working():
            rails = (it for it in ferry.diagnose(pair.there.address) if it.subject == "rails")
            return [it.detail for it in rails if not it.cost]

        eventually(lambda: working() == ["rxe0:1 to 'rxe1:1'", "rxe2:1 to 'rxe3:1'"], 60)


def test_packet_loss_costs_no_byte(world):
    with netem("loss 2%"):
        assert "rdma" in world.put().transport


def test_a_queue_pair_that_fails_at_the_sender_alone_is_rebuilt(pair, world):
    before = [metric(d, "gpuferry_rdma_failures_total") for d in (pair.here, pair.there)]
    Path(os.environ["STANDIN_MEMORY"], f"{pair.here.pid}.bad_key").touch()
    assert world.put(notify=b"once").transport == "rdma"
    after = [metric(d, "gpuferry_rdma_failures_total") for d in (pair.here, pair.there)]
    assert np.subtract(after, before).tolist() == [1, 1]
    assert world.owned.receive(timeout=0) == b"once"
    assert both_rails_work(pair, world)


def test_each_side_picks_its_own_gid_and_both_the_smaller_mtu(pair, world):
    shell(
        "ip addr del 10.77.1.2/24 dev net3",
        *(f"ip addr add fd00::{n}/64 dev net3 nodad" for n in (1, 2, 3)),
        "sleep 1",  # The kernel fills the table in the background.
        "ip addr add 10.77.1.2/24 dev net3",
        "sleep 1",
        "ip addr del fd00::1/64 dev net3",
        "ip addr del fd00::2/64 dev net3",
        "ip link set net3 mtu 1500",
    )
    try:
        with rdma_daemon("rxe3") as there, there.connect() as owner:
            table = Path("/sys/class/infiniband/rxe3/ports/1/gids")
            gids = [(table / str(index)).read_text().strip() for index in range(8)]
            ours = gids.index("0000:0000:0000:0000:0000:ffff:0a4d:0102")
            assert ":".join(["0000"] * 8) in gids[:ours]
            # On one link a link-local GID would work too, but no router passes it on.
            chosen = f"rxe3:1: index {ours}, 10.77.1.2, MTU 1024"
            assert chosen in [it.detail for it in owner.diagnose()]
            owned = owner.allocate(8 * MIB)
            theirs = world.ferry.open(owned.share(write=True))
            world.ferry.put(world.mine, theirs, transport="rdma").wait(60)
            world.ferry.get(theirs[: 4 * MIB], world.mine[4 * MIB :], transport="rdma").wait(60)
            assert owned.read()[: 4 * MIB] * 2 == world.source.read().tobytes()
    finally:
        shell("ip link set net3 mtu 9000", "ip addr del fd00::3/64 dev net3")


@pytest.mark.parametrize("ending", ["revoke", "close", "cancel a get"])
def test_stopping_during_a_partition_lets_no_byte_land_late(pair, world, ends, ending):
    """The sender hears nothing, and goes on writing into windows that it was granted."""
    ferry, getting = world.ferry, ending == "cancel a get"
    bystander = ends(MIB)
    world.destination.write(world.source.read())
    sender = pair.there if getting else pair.here
    target = world.source if getting else world.destination
    links = ("net1", "net3") if getting else ("net0", "net2")
    target.write(np.zeros(8 * MIB, np.uint8))
    failures = metric(sender, "gpuferry_rdma_failures_total")
    shell(*(f"tc qdisc add dev {link} root netem limit 100000 rate 8mbit" for link in links))
    try:
        start = ferry.get if getting else ferry.put
        sides = (world.theirs, world.mine) if getting else (world.mine, world.theirs)
        transfer = start(*sides, notify=b"never")
        other = bystander.ferry.put(bystander.mine, bystander.theirs)
        eventually(lambda: target.read().any(), 60)
        pair.proxy.stalled = EVERYTHING
        if getting:
            transfer.cancel()
            with pytest.raises(gpuferry.Cancelled):
                transfer.wait(60)
        else:
            world.owned.revoke(world.token) if ending == "revoke" else world.owned.close()
        assert not target.read().all()
        target.write(np.zeros(8 * MIB, np.uint8))
        # Until the sender has given up, and so has sent all that it ever will.
        eventually(lambda: metric(sender, "gpuferry_rdma_failures_total") > failures, 60)
    finally:
        pair.proxy.stalled = set()
        shell(*(f"tc qdisc del dev {link} root" for link in links))
    with pytest.raises(gpuferry.Error):
        transfer.wait(60)
    other.wait(60)
    assert np.array_equal(bystander.source.read(), bystander.destination.read())
    assert not target.read().any()


def test_a_killed_peer_fails_its_transfers_and_leaves_no_queue_pair_alive(pair, world, ends):
    def queue_pairs():
        listing = subprocess.check_output(["rdma", "resource", "show", "qp"], text=True)
        return sum(
            f"pid {pair.here.pid} " in line and "RTS" in line for line in listing.split("\n")
        )

    before = queue_pairs()
    with behind_a_proxy(FAR) as (proxy, there), netem("rate 80mbit"):
        with midway(proxy, ends(64 * MIB, there=there)) as transfer:
            assert queue_pairs() > before
            os.kill(there.pid, signal.SIGKILL)
        with pytest.raises(gpuferry.Unavailable):
            transfer.wait(60)
    assert queue_pairs() == before
    assert world.put().transport == "rdma"
