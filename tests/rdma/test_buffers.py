"""Where small pieces are gathered, and where staging lies."""

import re
from pathlib import Path

import numpy as np
import pytest

import gpuferry
from tests.rdma.null_nodes import null_nic_only, null_nodes
from tests.support.hardware import fault, standin_only
from tests.support.processes import metric

pytestmark = null_nic_only
ROWS, WIDTH, GPUS = 3000, 1000, ("cuda:0", "cuda:0")
READS, WRITES = (np.random.default_rng(seed).permutation(ROWS) for seed in (1, 2))


@pytest.fixture(scope="module")
def pair():
    with null_nodes(rdma_window_bytes=4 << 20) as made:
        yield made


def shuffle(world):
    receipt = world.ferry.put(world.mine[READS], world.theirs[WRITES]).wait()
    sent, got = (it.read().reshape(ROWS, WIDTH) for it in (world.source, world.destination))
    assert np.array_equal(got[WRITES], sent[READS])
    return receipt


def line_for(address, lines):
    """Of those of a process's maps, which begin with their addresses in order."""
    return [it for it in lines if int(re.match(r"\w+", it)[0], 16) <= address][-1]


@standin_only
def test_small_pieces_of_a_gpu_go_through_a_buffer_on_that_gpu(pair, ends):
    pair.posted()
    receipt = shuffle(ends(ROWS * WIDTH, GPUS, shape=(ROWS, WIDTH)))
    assert (receipt.path, receipt.staged) == ("gather+peer-memory", False)
    assert "rdma_min_piece" in receipt.reason
    requests = [it for it in pair.posted() if it.size]
    assert len(requests) < 20
    for daemon, field in (pair.here, "source"), (pair.there, "destination"):
        maps = Path(f"/proc/{daemon.pid}/maps").read_text().splitlines()
        # The stand-in keeps a GPU's memory in files.
        assert all("standin-" in line_for(getattr(it, field), maps) for it in requests)
    assert metric(pair.there, "gpuferry_fallbacks_total", reason="small_pieces")


@standin_only
def test_the_receiver_flushes_before_it_scatters(pair, ends):
    world = ends(ROWS * WIDTH, GPUS, shape=(ROWS, WIDTH))
    with fault(pair.there, "flush"), pytest.raises(gpuferry.DeviceError, match="Flush"):
        shuffle(world)
    assert not world.destination.read().any()


def test_a_nic_that_may_not_reach_the_gpu_gets_them_through_the_host(ends):
    with null_nodes(gpudirect_send=False) as pair:
        receipt = shuffle(ends(ROWS * WIDTH, GPUS, pair.here, pair.there, (ROWS, WIDTH)))
    assert (receipt.path, receipt.staged) == ("staging+gather+peer-memory", True)


def test_staging_lies_on_its_nics_numa_node(pair, ends):
    world = ends(ROWS * WIDTH, shape=(ROWS, WIDTH))
    pair.posted()
    assert all(shuffle(world).staged for _ in range(4))
    requests = [it for it in pair.posted() if it.size]
    assert {it.nic for it in requests} == {"null0", "null1"}
    for daemon, field in (pair.here, "source"), (pair.there, "destination"):
        maps = Path(f"/proc/{daemon.pid}/numa_maps").read_text().splitlines()
        for request in requests:  # This machine need not have a node 1.
            policy = line_for(getattr(request, field), maps).split()[1]
            assert (policy == "prefer:0") == (request.nic == "null0")
