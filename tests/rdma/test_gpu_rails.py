"""Each GPU has a NIC of its own, as `rdma_gpu_nics` says."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.rdma.conftest import FAR, NEAR, guest_only, rdma_daemon
from tests.rdma.test_nic_events import registered
from tests.rdma.test_rails import MIB, down, received
from tests.support.hardware import Memory, fault
from tests.support.processes import metric

pytestmark = guest_only
GPUS, SIZES = ["cuda:0", "cuda:1"], [3 * MIB + 5, 2 * MIB + 1]


@pytest.fixture(scope="module")
def pair():
    with (
        rdma_daemon(NEAR, rdma_gpu_nics="0=rxe0,1=rxe2") as here,
        rdma_daemon(FAR, rdma_gpu_nics="0=rxe1,1=rxe3") as there,
    ):
        yield SimpleNamespace(here=here, there=there)


@pytest.fixture
def move(pair):
    """Moves two parts from here to there. Gives the receipt, and each rail's bytes."""
    with pair.here.connect() as near, pair.there.connect() as far:

        def move(sources, destinations, putting=True, **options):
            full = [Memory(*it, seed=n) for n, it in enumerate(zip(SIZES, sources, strict=True))]
            empty = [Memory(*it) for it in zip(SIZES, destinations, strict=True)]
            mine, theirs = (
                client.register([memory.view() for memory in memories])
                for client, memories in ((near, full), (far, empty))
            )
            before = [received(pair.there, nic) for nic in ("rxe1", "rxe3")]
            if putting:
                receipt = near.put(mine, near.open(theirs.share(write=True)), **options).wait(120)
            else:
                receipt = far.get(far.open(mine.share()), theirs, **options).wait(120)
            assert all(np.array_equal(a.read(), b.read()) for a, b in zip(full, empty, strict=True))
            after = [received(pair.there, nic) for nic in ("rxe1", "rxe3")]
            return receipt, np.subtract(after, before).tolist()

        yield move


@pytest.mark.parametrize("putting", [True, False], ids=["put", "get"])
@pytest.mark.parametrize("gpus_at", ["both", "sender", "receiver"])
def test_each_window_takes_the_rail_of_its_own_gpu(pair, move, gpus_at, putting):
    sides = [GPUS if gpus_at in ("both", end) else ["cpu"] * 2 for end in ("sender", "receiver")]
    before = [registered(pair.there, nic) for nic in ("rxe1", "rxe3")]
    receipt, carried = move(*sides, putting)
    assert (receipt.path, carried) == ("peer-memory", SIZES)
    if gpus_at != "sender":
        after = [registered(pair.there, nic) for nic in ("rxe1", "rxe3")]
        assert np.subtract(after, before).tolist() == SIZES


def test_every_gpu_that_was_written_is_flushed(pair, move):
    with fault(pair.there, "flush_record") as flushed:
        move(GPUS, ["cpu", "cuda:1"])
        assert flushed.read_text()


def test_a_gpu_whose_nic_is_dead_is_staged_for_a_far_one_unless_direct(pair, move):
    with down("net3"):
        receipt, carried = move(GPUS, GPUS)
        assert set(receipt.path.split("+")) == {"peer-memory", "staging"}
        assert carried == [sum(SIZES), 0]
        assert "rxe1:1 is at sys from the GPU, and gpudirect_distance is pxb" in receipt.reason
        assert metric(pair.there, "gpuferry_fallbacks_total", reason="gpudirect_off")
        assert move(GPUS, GPUS, direct=True)[0].path == "peer-memory"
