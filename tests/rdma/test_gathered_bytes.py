"""Small pieces, byte for byte, through a buffer on their GPU. These mean most on a real one."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from gpuferryd.transports.staging.windows import BUFFER_BYTES
from tests.rdma.null_nodes import null_nic_only, null_nodes
from tests.support.hardware import STANDIN, noise

pytestmark = null_nic_only
GPUS = "cuda:0", "cuda:0"


@pytest.fixture(scope="module")
def pair():
    with null_nodes() as made:
        yield made


def gpu_copies(pair, daemon):
    """The bytes that the null NIC has read from a real GPU or written to it since the last call."""
    record, sums = pair.folder / f"gpu-copies-{daemon.pid}", Counter()
    record.touch()
    for kind, size in map(str.split, record.read_text().splitlines()):
        sums[kind] += int(size)
    record.write_text("")
    return sums


def exported_sizes(daemon):
    """Of the dma-bufs that it holds. The stand-in's are its files."""
    sizes = []
    for link in Path(f"/proc/{daemon.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if ("standin-" if STANDIN else "dmabuf") in os.readlink(link):
                sizes.append(link.stat().st_size)
    return sizes


# The last has more windows than a GPU has buffers, and they begin within a row.
@pytest.mark.parametrize(("rows", "width"), [(30_000, 37), (4000, 1024), (100_000, 1001)])
@pytest.mark.parametrize("way", ["put", "get", "prepare_put", "prepare_get"])
def test_the_chosen_rows_arrive_and_no_other_byte_changes(pair, ends, way, rows, width):
    world, random = ends(rows * width, GPUS, shape=(rows, width)), np.random.default_rng(rows)
    reads, writes = (random.permutation(rows)[: rows * 3 // 4] for _ in range(2))
    sides = [(pair.here, world.source, world.mine), (pair.there, world.destination, world.theirs)]
    (sender, source, read), (receiver, destination, written) = sides[:: 1 if "put" in way else -1]
    arguments, method = (read[reads], written[writes]), getattr(world.ferry, way)
    start = method(*arguments).start if "prepare" in way else lambda: method(*arguments)
    sent, expected = (noise(rows * width, seed).reshape(rows, width) for seed in (2, 3))
    destination.write(expected)
    for _ in range(2):  # The second finds the bytes of the first in the buffers.
        source.write(sent := sent + 1)
        expected[writes], size = sent[reads], len(reads) * width
        pair.posted(), gpu_copies(pair, sender), gpu_copies(pair, receiver)
        receipt = start().wait(60)
        assert np.array_equal(destination.read(), expected.ravel())
        assert np.array_equal(source.read(), sent.ravel())
        assert (receipt.path, receipt.staged) == ("gather+peer-memory", False), receipt.reason
        requests = [it.size for it in pair.posted() if it.size]
        assert sum(requests) == size
        assert len(requests) < 40
        if not STANDIN:
            assert gpu_copies(pair, sender) == {"read": size}
            assert gpu_copies(pair, receiver) == {"wrote": size}


def test_the_buffers_are_exported_as_dma_bufs_and_offered_to_the_nic(pair, ends):
    world, order = ends(3_000_000, GPUS, shape=(3000, 1000)), np.arange(3000)[::-1]
    receipt = world.ferry.put(world.mine[order], world.theirs[order]).wait(60)
    # A null NIC that copies refuses them. A failed export would be named in its place.
    assert "dma-buf: cannot register: Operation not supported" in receipt.reason
    for daemon in pair.here, pair.there:
        assert BUFFER_BYTES in exported_sizes(daemon)
        assert "its owner sent none" not in daemon.log()
