"""The parts of RDMA that need no device."""

import ipaddress

import numpy as np
import pytest

import gpuferry
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.planning.plan import Layout, running_total
from gpuferryd.transports.link.ranges import Ranges
from gpuferryd.transports.rdma import topology, work
from tests.conftest import checked_daemon
from tests.rdma.conftest import IN_GUEST
from tests.support.processes import await_log


def ports(*addresses, ethernet=True):
    return [pb.Port(gid=ipaddress.IPv6Address(a).packed, ethernet=ethernet) for a in addresses]


def rails(ours, theirs):
    return topology.matched(topology.possible(ours, theirs))


def test_ports_are_matched_by_subnet_then_by_position():
    a, b, c = (f"::ffff:10.{rail}.0." for rail in (1, 2, 3))
    assert rails(ports(a + "1", b + "1"), ports(b + "2", a + "2")) == [(0, 1), (1, 0)]
    assert rails(ports(a + "1", b + "1", c + "1"), ports(b + "2")) == [(0, 0), (1, 0), (2, 0)]
    assert rails(ports(a + "1", a + "2"), ports(a + "3", a + "4")) == [(0, 0), (1, 1)]
    fabric = (
        ports("fe80::9", "fe80::1", ethernet=False),
        ports("fe80::1", "fe80::9", ethernet=False),
    )
    assert rails(*fabric) == [(0, 0), (1, 1)]
    assert rails(fabric[0], ports(a + "1")) == []
    never_up = pb.Port(ethernet=False)
    assert rails([never_up, *fabric[0]], [*fabric[1], never_up]) == [(1, 1), (2, 0)]


def test_a_gpu_prefers_the_nics_behind_its_own_switch(tmp_path):
    def place(path, node):
        (device := tmp_path / path).mkdir(parents=True)
        (device / "numa_node").write_text(f"{node}\n")
        return topology.Place.of(device)

    gpu = place("pci0/port/switch/a/gpu", 0)
    nics = "pci0/port/switch/b/nic", "pci0/port/switch/c/d/e/nic", "pci0/other/nic", "pci1/p/nic"
    distances = [gpu.distance(place(nic, 0)) for nic in nics] + [gpu.distance(place("pci2/nic", 1))]
    assert distances[0] == distances[1] < distances[2] < distances[3] < distances[4]
    assert gpu.distance(topology.Place.of(tmp_path / "software")) == distances[4]


def test_rails_are_ranked_by_both_ends():
    pairs = [(near, far) for near in range(3) for far in range(3)]

    def tiers(ours, theirs):
        return topology.tiers([(0, 0), (1, 1), (2, 2)], pairs, bytes(ours), bytes(theirs))

    assert tiers([0, 0, 0], []) == [[(0, 0), (1, 1), (2, 2)]]
    assert tiers([64, 2, 32], [0, 0, 0]) == [[(1, 1)], [(2, 2)], [(0, 0)]]
    assert tiers([2, 64, 64], [64, 64, 2]) == [[(0, 2)], [(0, 0), (2, 2)], [(1, 1)]]
    assert tiers([0, 255, 0], [255, 0, 0]) == [[(2, 2)]]
    assert tiers([255] * 3, [0] * 3) == []


def test_windows_are_taken_from_each_gpus_range_in_turn():
    ranges = Ranges(20, [0, 9, 9, 12])
    windows = [ranges.take(4, True) for _ in range(6)]
    assert windows == [(0, 4), (9, 12), (12, 16), (4, 8), (16, 20), (8, 9)]
    assert not ranges.left


@pytest.mark.parametrize("seed", range(30))
def test_work_requests_pair_the_right_bytes_within_one_registration_each(seed):
    random, total = np.random.default_rng(seed), 3000

    def side(remote):
        """Pieces in chunks whose addresses at the NIC are their key times a million."""
        edges = np.unique([0, *random.integers(total, size=random.integers(40)), total])
        lengths = np.diff(edges)
        order = random.permutation(len(lengths)) if seed % 3 else np.arange(len(lengths))
        addresses = np.empty_like(lengths)
        addresses[order] = 5000 + running_total(lengths[order])[:-1]
        ones, chunk = np.ones_like(lengths), int(random.integers(20, 900))
        layout = Layout(addresses, lengths, ones, ones * 0, ones[:1] * 0)
        starts = np.arange(5000, 5000 + total, chunk)
        keys = np.arange(len(starts)) + 1
        rows = np.stack([starts, starts + chunk, keys * 10**6, keys * (not remote), keys * remote])
        every = np.concatenate(
            [np.arange(a, a + n) for a, n in zip(addresses, lengths, strict=True)]
        )
        number, within = np.divmod(every - 5000, chunk)
        return layout, work.Keys(rows.T), (number + 1) * 10**6 + within

    (ours, our_keys, reads), (theirs, their_keys, writes) = side(False), side(True)
    begin, middle, end = sorted(random.choice(total + 1, 3, replace=False).tolist())
    grant = pb.Grant(begin=begin, end=end)
    work.write_grant(grant, their_keys, [theirs.scatter_list(begin, end)])
    located = our_keys.locate(ours.scatter_list(middle, end), remote=False)
    at = middle
    for source, size, key, target, far_key in zip(
        *work.requests(located, work.read_grant(grant), middle - begin), strict=True
    ):
        assert reads[at : at + size].tolist() == list(range(source, source + size))
        assert writes[at : at + size].tolist() == list(range(target, target + size))
        assert (key, far_key) == (source // 10**6, target // 10**6)
        at += size
    assert at == end
    grant.end += 1
    with pytest.raises(gpuferry.Unavailable, match="granted"):
        work.read_grant(grant)


@pytest.mark.skipif(IN_GUEST, reason="needs a machine with no RDMA")
def test_without_pyverbs_the_daemon_runs_on_tcp_and_says_why(tmp_path, monkeypatch, second_daemon):
    (tmp_path / "pyverbs.py").write_text("raise ImportError('it is not installed')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with checked_daemon() as here, here.connect() as ferry, second_daemon.connect() as owner:
        owned = owner.allocate(1 << 20)
        receipt = ferry.get(ferry.open(owned.share()), ferry.allocate(1 << 20)).wait()
        reason = "no RDMA: pyverbs cannot be loaded: it is not installed"
        assert reason in receipt.reason.split("; ")
        await_log(here, reason)
