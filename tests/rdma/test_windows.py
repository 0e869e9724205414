"""How transfers are cut into windows and work requests, and that no cut costs a byte."""

import asyncio

import numpy as np
import pytest

import gpuferry
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.planning.plan import Layout
from gpuferryd.core.transfers.pools import FairShare, Flow
from gpuferryd.core.transfers.request import NORMAL
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.transports.rdma import work
from gpuferryd.transports.rdma.turns import Turns
from tests.rdma.null_nodes import WRITE, WRITE_WITH_IMM, null_nic_only, null_nodes
from tests.support.hardware import noise
from tests.support.nodes import EVERYTHING
from tests.support.processes import eventually

KIB, MIB = 1 << 10, 1 << 20
LONG, SHORT = 8 * MIB, MIB


@pytest.fixture(scope="module")
def pair():
    settings = {"rdma_window_bytes": LONG, "rdma_queue_depth": 32, "rdma_chunk_bytes": 3 * MIB}
    with null_nodes(rdma_retry_seconds=0.1, **settings) as made:
        yield made


def windows(requests):
    """The size of each. A window is posted whole before the next, if it fits the send queue."""
    sizes = np.cumsum([0] + [it.size for it in requests])
    ends = [sizes[at] for at, it in enumerate(requests) if it.opcode == WRITE_WITH_IMM]
    return [size for size in np.diff([0, *ends]).tolist() if size]


@null_nic_only
@pytest.mark.parametrize(("size", "expected"), [(SHORT, [SHORT]), (4 * LONG, [LONG] * 4)])
def test_bytes_go_in_few_windows_and_never_with_immediate_data(pair, ends, size, expected):
    world = ends(size)
    for _ in range(3):  # By the pipeline at first, and then by whatever is quicker.
        world.put()
    for _ in range(3):
        pair.posted()
        world.put()
        requests = pair.posted()
        assert windows(requests) == expected
        assert all((it.opcode == WRITE) == (it.size > 0) for it in requests)


@null_nic_only
@pytest.mark.parametrize("ending", ["revoke", "cancel"])
def test_a_transfer_of_one_window_is_fenced_while_its_grant_is_on_the_way(pair, ends, ending):
    world, label = ends(SHORT), f"the last message before {ending}"
    for _ in range(3):
        world.put()

    def listed():
        return [it for it in world.owner.transfers().transfers if it.label == label]

    proxy = pair.proxy
    proxy.recording = []
    proxy.gates["messages"] = lambda: label.encode() in b"".join(proxy.recording)
    try:
        transfer = world.ferry.put(world.mine, world.theirs, label=label)
        (offered,) = eventually(listed)
        world.owned.revoke(world.token) if ending == "revoke" else transfer.cancel()
        if ending == "cancel":
            with pytest.raises(gpuferry.Cancelled):
                transfer.wait(5)
    finally:
        proxy.gates.clear()
    with pytest.raises(gpuferry.Error):
        transfer.wait(5)
    proxy.recording = None
    eventually(lambda: listed()[0].state != offered.state)
    assert not world.destination.read().any()


@null_nic_only
def test_a_lost_link_leaves_a_written_put_in_doubt(pair, ends):
    world = ends(SHORT)
    prepared = world.ferry.prepare_put(world.mine, world.theirs)
    for _ in range(20):
        prepared.start().wait()
    pair.proxy.stalled = EVERYTHING
    pair.posted()
    transfer = prepared.start()
    eventually(pair.posted)
    pair.proxy.cut("messages")
    pair.proxy.stalled = set()
    with pytest.raises(gpuferry.Unavailable) as raised:
        transfer.wait(10)
    assert raised.value.outcome_unknown


@null_nic_only
@pytest.mark.parametrize(("seed", "devices"), [(0, ("cpu", "cuda:0")), (1, ("cuda:0", "cpu"))])
def test_many_transfers_at_once_while_queue_pairs_break(pair, ends, devices, seed):
    """Each moves rows of its own lane. A lane whose transfer is cancelled may hold anything."""
    lanes, rows, width, random = 12, 48, 32 * KIB, np.random.default_rng(seed)
    shape = lanes, rows, width
    world = ends(lanes * rows * width, devices, shape=shape)
    ferry, mine, theirs = world.ferry, world.mine, world.theirs

    def choose(lane):
        count = int(random.choice([2, 7, 30, rows]))
        first = int(random.integers(rows - count + 1))
        shuffled = [random.permutation(rows)[:count] for _ in range(2)]
        near, far = [np.s_[first : first + count]] * 2 if random.random() < 0.5 else shuffled
        return (lane, near), (lane, far), bool(random.integers(2))

    def sides(near, far, putting):
        return (mine[near], theirs[far]) if putting else (theirs[far], mine[near])

    kept = [choose(lane) for lane in range(lanes)]
    prepared = [(ferry.prepare_put if it[2] else ferry.prepare_get)(*sides(*it)) for it in kept]
    memories = world.source, world.destination
    for round_ in range(12):
        for at, memory in enumerate(memories):
            memory.write(np.roll(noise(width + 1, round_), at).repeat(lanes * rows)[: memory.size])
        here, there = (memory.read().reshape(shape).copy() for memory in memories)
        running, stopped = [], []
        for lane in range(lanes):
            near, far, putting = chosen = kept[lane] if lane % 2 else choose(lane)
            start = ferry.put if putting else ferry.get
            running.append(prepared[lane].start() if lane % 2 else start(*sides(*chosen)))
            if putting:
                there[far] = here[near]
            else:
                here[near] = there[far]
            if random.random() < 0.1:
                running[-1].cancel()
                stopped.append(lane)
            if random.random() < 0.03:
                pair.break_queue_pairs()
        for lane, transfer in enumerate(running):
            try:
                transfer.wait(30)
            except gpuferry.Cancelled:
                assert lane in stopped
                here[lane], there[lane] = (it.read().reshape(shape)[lane] for it in memories)
        assert np.array_equal(world.source.read(), here.ravel())
        assert np.array_equal(world.destination.read(), there.ravel())


@null_nic_only
@pytest.mark.parametrize("width", [16 * KIB, 20_000])
def test_the_layers_of_a_cache_go_piece_by_piece(ends, width):
    """Windows begin within a layer, and at one width pieces cross from chunk to chunk."""
    shape, random = (7, 200, width), np.random.default_rng(1)
    world = ends(int(np.prod(shape)), shape=shape)
    reads, writes = (random.permutation(200)[:150] for _ in range(2))
    assert not world.ferry.put(world.mine[:, reads], world.theirs[:, writes]).wait().staged
    expected = np.zeros(shape, np.uint8)
    expected[:, writes] = world.source.read().reshape(shape)[:, reads]
    assert np.array_equal(world.destination.read(), expected.ravel())


def transfer_of(flow):
    return Transfer({NORMAL: flow})


def test_long_windows_leave_half_of_a_rail_to_short_ones():
    async def take():
        turns, tenant = Turns(4, LONG), FairShare(1)
        large, small = (transfer_of(Flow(1, tenant)) for _ in range(2))
        waits = [asyncio.create_task(turns.take_window(large, LONG)) for _ in range(4)]
        await asyncio.sleep(0)
        assert [wait.done() for wait in waits] == [True, True, False, False]
        assert [await turns.take_window(small, SHORT) for _ in range(2)] == [SHORT] * 2
        for size in SHORT, SHORT, LONG:
            turns.give_window(size)
        assert await waits[2] == LONG
        assert await waits[3] == SHORT  # The two long ones have stalled.

    asyncio.run(take())


@pytest.mark.parametrize("other", ["tenant", "priority"])
def test_no_window_is_long_while_weights_must_take_effect(other):
    async def take():
        turns, tenant = Turns(4, LONG), FairShare(1)
        rival = Flow(1, FairShare(3)) if other == "tenant" else Flow(4, tenant)
        assert await turns.take_window(transfer_of(rival), LONG) == LONG
        assert await turns.take_window(transfer_of(Flow(1, tenant)), LONG) == SHORT

    asyncio.run(take())


@pytest.mark.parametrize("chunk", [1 << 16, 3 << 14])
@pytest.mark.parametrize(("length", "skew"), [(4096, 0), (4096, 512), (3000, 0)])
def test_each_request_lies_within_the_registration_whose_keys_it_has(chunk, length, skew):
    base, random = 1 << 40, np.random.default_rng(1)
    starts = base + chunk * np.arange(40)
    numbers = np.arange(40)
    keys = work.Keys(np.stack([starts, starts + chunk, starts + 77, numbers, 100 + numbers], 1))
    rows = np.array([[base + skew], [length], [300], [0]])
    layouts = [Layout(*rows, random.permutation(400)[:300], length) for _ in range(2)]
    ours, theirs = (layout.scatter_list(0, layout.nbytes) for layout in layouts)
    work.write_grant(grant := pb.Grant(end=ours.size), keys, [theirs])
    reads, sizes, local, writes, remote = work.requests_for(keys, ours, grant, 0)
    for side, addresses, number in (ours, reads, local), (theirs, writes, remote - 100):
        for byte in addresses, addresses + sizes - 1:
            assert np.array_equal((byte - 77 - base) // chunk, number)
        expected = np.add.outer(side.expand()[0], np.arange(length)).ravel()
        found = [np.arange(at, at + size) for at, size in zip(addresses - 77, sizes, strict=True)]
        assert np.array_equal(np.concatenate(found), expected)
