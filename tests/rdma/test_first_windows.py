"""Prepared transfers of any size and memory begin with no round trip. On null NICs or Soft-RoCE."""

import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import gpuferry
from tests.rdma.conftest import IN_GUEST
from tests.rdma.null_nodes import null_nic_only, null_nodes
from tests.rdma.test_standing_grants import partition
from tests.support.faults import frozen_for
from tests.support.hardware import Memory, busy_stream, fault, noise, standin_only
from tests.support.processes import eventually, metric

pytestmark = [] if IN_GUEST else null_nic_only
not_in_guest = pytest.mark.skipif(IN_GUEST, reason="runs on null NICs")
MIB, SIZE, WIDTH = 1 << 20, 3 << 20, 2048
ROWS, SHORT = SIZE // WIDTH, MIB
#: How long a daemon gets to do what it would do unasked, and to do anything at all.
MOMENT, PATIENCE = (1.5, 120) if IN_GUEST else (0.05, 20)
SHUFFLED = np.random.default_rng(1).permutation(ROWS)

#: The source's memory and rows, and then the destination's.
CASES = {
    "large": ("cuda:0", np.s_[:], "cuda:0", np.s_[:]),
    "one window": ("cuda:0", np.s_[:300], "cuda:0", np.s_[9:309]),
    "gathered": ("cuda:0", SHUFFLED, "cuda:0", SHUFFLED[::-1]),
    "gathered in one window": ("cuda:0", SHUFFLED[:400], "cuda:0", SHUFFLED[400:800]),
    "gathered by the sender": ("cuda:0", SHUFFLED[:400], "cuda:0", np.s_[7:407]),
    "scattered by the receiver": ("cuda:0", np.s_[7:407], "cuda:0", SHUFFLED[:400]),
    "staged": ("cpu", SHUFFLED, "cpu", SHUFFLED[::-1]),
    "served": ("private", np.s_[:], "private", SHUFFLED),
}
# The guest is slow, so it takes only a few.
EACH = ["large", "gathered"] if IN_GUEST else list(CASES)
each_case = pytest.mark.parametrize("case", EACH)
main_cases = pytest.mark.parametrize("case", ["large", "gathered"])


@pytest.fixture(scope="module")
def pair(request):
    if IN_GUEST:
        yield request.getfixturevalue("pair")
    else:
        with null_nodes(rdma_window_bytes=8 * SHORT, rdma_retry_seconds=0.1) as made:
            yield made


class Private:
    """Memory with no handle, which its owner's thread serves."""

    def __init__(self):
        self.array = np.zeros(SIZE, np.uint8)
        self.read, self.view = self.array.copy, self.array.reshape

    def write(self, data):
        self.array[:] = data


@contextmanager
def sides(pair, case, putting=True):
    kind, reads, other_kind, writes = CASES[case]
    source, destination = (
        Private() if it == "private" else Memory(SIZE, it) for it in (kind, other_kind)
    )
    near, far = (source, destination) if putting else (destination, source)
    near_rows, far_rows = (reads, writes) if putting else (writes, reads)
    seeds = iter(range(10_000))
    with pair.here.connect() as ferry, pair.there.connect() as owner:
        mine = ferry.register(near.view((ROWS, WIDTH)))[near_rows]
        owned = owner.register(far.view((ROWS, WIDTH)))

        def prepare(token=None, lease=None, **options):
            theirs = ferry.open(lease.token if lease else token or owned.share(write=True))
            theirs = theirs if lease else theirs[far_rows]
            if putting:
                return ferry.prepare_put(mine, theirs, **options)
            return ferry.prepare_get(theirs, mine, **options)

        def refill():
            source.write(np.roll(noise(SIZE // 3 + 1, 1), next(seeds)).repeat(3)[:SIZE])
            destination.write(np.zeros(SIZE, np.uint8))

        def check():
            expected = np.zeros((ROWS, WIDTH), np.uint8)
            expected[writes] = source.read().reshape(ROWS, WIDTH)[reads]
            assert np.array_equal(destination.read(), expected.ravel())

        def lease(transfers):
            return owned[far_rows].lease(write=putting, transfers=transfers, timeout=600)

        refill()
        yield SimpleNamespace(**locals())


def sent(daemon):
    return metric(daemon, "gpuferry_rdma_sent_bytes_total")


def writes_unasked(pair, start):
    """Whether a put is written while nothing passes between the daemons. It then succeeds."""
    before = sent(pair.here)
    with partition(pair):
        transfer = start()
        time.sleep(MOMENT)
        written = sent(pair.here) > before
    transfer.wait(PATIENCE)
    return written


def gets_a_grant(pair, start):
    """Within a few starts, and so long before one that was declined would be asked for again."""
    for _ in range(2):
        start().wait(PATIENCE)
    time.sleep(MOMENT)
    return any(writes_unasked(pair, start) for _ in range(6))


@each_case
def test_a_prepared_put_writes_before_its_offer_arrives(pair, case):
    with sides(pair, case) as world:
        prepared = world.prepare()
        usual = prepared.start().wait(PATIENCE)
        assert gets_a_grant(pair, prepared.start)
        for _ in range(2):  # The grant stands.
            world.refill()
            before = sent(pair.here)
            with partition(pair):
                transfer = prepared.start()
                eventually(lambda before=before: sent(pair.here) > before, PATIENCE)
            receipt = transfer.wait(PATIENCE)
            world.check()
            assert sent(pair.here) - before == receipt.nbytes
            assert (receipt.transport, receipt.staged) == ("rdma", usual.staged)
            assert set(receipt.path.split("+")) == set(usual.path.split("+"))


@not_in_guest
@main_cases
def test_a_token_with_a_ttl_gets_a_grant(pair, case):
    with sides(pair, case) as world:
        prepared = world.prepare(world.owned.share(write=True, ttl=600))
        assert gets_a_grant(pair, prepared.start)
        assert not prepared.start().wait(PATIENCE).staged
        world.check()


@not_in_guest
@pytest.mark.parametrize("waits", [False, True], ids=["started late", "released late"])
def test_no_first_window_lands_after_expiry_even_if_the_target_stands_still(pair, waits):
    with sides(pair, "large") as world, busy_stream() as (stream, finish):
        token = world.owned.share(write=True, ttl=2)
        expired, prepared = time.monotonic() + 2, world.prepare(token)
        assert gets_a_grant(pair, prepared.start)
        world.refill()
        transfer = prepared.start(stream=stream) if waits else None
        time.sleep(MOMENT)
        with frozen_for((left := max(0, expired - time.monotonic())) + 0.3, pair.there):
            time.sleep(left + 0.05)
            finish()
            transfer = transfer or prepared.start()
        with pytest.raises(gpuferry.AccessDenied):
            transfer.wait(PATIENCE)
        assert not world.destination.read().any()


@not_in_guest
@pytest.mark.parametrize("case", ["one window", "gathered"])
def test_a_lease_counts_a_put_before_its_first_window_leaves_the_buffer(pair, case):
    with sides(pair, case) as world:
        lease, starts = world.lease(transfers=12), []
        prepared = world.prepare(lease=lease)
        assert gets_a_grant(pair, lambda: starts.append(prepared.start()) or starts[-1])
        for _ in range(12 - len(starts)):
            world.refill()
            before = sent(pair.here)
            with partition(pair):
                transfer = prepared.start()
                eventually(lambda before=before: sent(pair.here) > before, PATIENCE)
                assert not (world.destination.read().any())
                assert not (lease.done())
            receipt = transfer.wait(PATIENCE)
            world.check()
        lease.wait(PATIENCE)
        # Memory that the NIC reaches has had its first window bounced, and the receipt says so.
        assert receipt.staged == ("in a buffer" in receipt.reason) == (case != "gathered")


@not_in_guest
def test_a_direct_put_through_a_lease_takes_no_buffer(pair):
    with sides(pair, "one window") as world:
        prepared = world.prepare(lease=world.lease(transfers=100), direct=True)
        assert not gets_a_grant(pair, prepared.start)
        assert not prepared.start().wait().staged
        assert gets_a_grant(pair, world.prepare(direct=True).start)


@not_in_guest
def test_a_put_through_a_lease_that_fits_no_buffer_is_not_bounced(pair):
    with sides(pair, "large") as world:
        prepared = world.prepare(lease=world.lease(transfers=100))
        assert not gets_a_grant(pair, prepared.start)
        world.refill()
        assert not prepared.start().wait().staged
        world.check()


@not_in_guest
@pytest.mark.parametrize("case", ["large", "gathered"], ids=["it does not fit", "no budget"])
def test_asking_in_vain_costs_no_queue_pair(case):
    settings = {"rdma_standing_bytes": 0, "rdma_queue_pairs": 2}
    with null_nodes(nics=1, **settings) as pair, sides(pair, case) as world:
        prepared = world.prepare(lease=world.lease(transfers=100))
        seen = set()
        for _ in range(60):
            prepared.start().wait(PATIENCE)
            seen |= set(pair.folder.glob("queue-*"))
        assert len(seen) <= 2 * 2  # Both ends of as many as the rail has.
        world.check()


# The guest's windows are so short that "one window" is several there, and so gets no grant.
@pytest.mark.parametrize("case", [pytest.param("one window", marks=not_in_guest), "gathered"])
def test_a_first_window_that_is_one_too_many_for_its_lease_touches_nothing(pair, case):
    with sides(pair, case) as world, pair.there.connect() as rival:
        lease, starts = world.lease(transfers=9), []
        prepared = world.prepare(lease=lease)
        assert gets_a_grant(pair, lambda: starts.append(prepared.start()) or starts[-1])
        zeros, before = rival.allocate(world.mine.shape), sent(pair.here)
        world.refill()
        with partition(pair):
            transfer = prepared.start()
            eventually(lambda: sent(pair.here) > before, PATIENCE)
            for _ in range(9 - len(starts)):
                rival.put(zeros, lease.token).wait(PATIENCE)
            lease.wait(PATIENCE)
        with pytest.raises(gpuferry.AccessDenied):
            transfer.wait(PATIENCE)
        assert not world.destination.read().any()


@not_in_guest
def test_a_standing_grant_is_not_among_a_leases_transfers(pair):
    with sides(pair, "gathered") as world:
        lease = world.owned[world.far_rows].lease(write=True, transfers=100, timeout=2)
        assert gets_a_grant(pair, world.prepare(lease=lease).start)
        with pytest.raises(gpuferry.DeadlineExceeded, match="had started no other"):
            lease.wait(PATIENCE)


@main_cases
@pytest.mark.parametrize("ending", ["revoke", pytest.param("close", marks=not_in_guest)])
def test_no_first_window_lands_once_its_token_has_ended(pair, case, ending):
    with sides(pair, case) as world:
        prepared = world.prepare(token := world.owned.share(write=True))
        assert gets_a_grant(pair, prepared.start)
        world.refill()
        with partition(pair):
            world.owned.revoke(token) if ending == "revoke" else world.owned.close()
            transfer = prepared.start()
            time.sleep(2 * MOMENT)
        with pytest.raises((gpuferry.AccessDenied, gpuferry.NotFound)):
            transfer.wait(PATIENCE)
        assert not world.destination.read().any()


@not_in_guest
@main_cases
def test_a_put_that_has_waited_long_for_its_stream_then_writes_unasked(pair, case):
    with sides(pair, case) as world:
        prepared = world.prepare()
        assert gets_a_grant(pair, prepared.start)
        world.refill()
        with busy_stream() as (stream, finish), ExitStack() as outage:
            before, transfer = sent(pair.here), prepared.start(stream=stream)
            time.sleep(0.2)
            outage.enter_context(partition(pair))
            assert sent(pair.here) == before
            finish()
            eventually(lambda: sent(pair.here) > before)
        transfer.wait(PATIENCE)
        world.check()


@not_in_guest
@each_case
def test_a_first_window_whose_queue_pair_breaks_is_granted_anew(pair, case):
    with sides(pair, case) as world:
        prepared = world.prepare()
        assert gets_a_grant(pair, prepared.start)
        world.refill()
        pair.break_queue_pairs()
        prepared.start().wait(PATIENCE)
        world.check()
        eventually(lambda: prepared.start().wait().transport == "rdma")


@not_in_guest
@standin_only
def test_a_gpus_buffer_is_flushed_before_it_is_scattered(pair):
    with sides(pair, "gathered in one window") as world:
        prepared = world.prepare()
        assert gets_a_grant(pair, prepared.start)
        world.refill()
        with fault(pair.there, "flush"), pytest.raises(gpuferry.DeviceError, match="Flush"):
            prepared.start().wait()
        assert not world.destination.read().any()


@not_in_guest
def test_a_side_on_several_devices_gets_a_grant(pair):
    with pair.here.connect() as ferry, pair.there.connect() as owner:
        full = [Memory(SIZE, it, seed=seed) for seed, it in enumerate(["cpu", "cuda:0"])]
        empty = [Memory(SIZE, it) for it in ("cuda:0", "cpu")]
        token = owner.register([it.view() for it in empty]).share(write=True)
        prepared = ferry.prepare_put(ferry.register([it.view() for it in full]), ferry.open(token))
        assert gets_a_grant(pair, prepared.start)
        empty[0].write(np.zeros(SIZE, np.uint8))
        assert not prepared.start().wait().staged
        assert all(np.array_equal(a.read(), b.read()) for a, b in zip(full, empty, strict=True))


@not_in_guest
def test_memory_that_no_nic_may_reach_needs_no_round_trip_either():
    with (
        null_nodes(gpudirect_send=False, gpudirect_receive=False) as pair,
        sides(pair, "large") as world,
    ):
        prepared = world.prepare()
        assert gets_a_grant(pair, prepared.start)
        world.refill()
        assert prepared.start().wait().path == "staging"
        world.check()

        world.refill()
        theirs = world.ferry.open(world.owned.share(write=True))
        whole = world.ferry.register(world.source.view((ROWS, WIDTH)))
        assert gets_a_grant(pair, lambda: world.ferry.put(whole[:50], theirs[:50]))
        small = 50 * WIDTH
        assert np.array_equal(world.destination.read(0, small), world.source.read(0, small))
        assert not world.destination.read(small).any()


@not_in_guest
def test_a_link_leaves_as_much_room_for_buffers_as_it_takes():
    settings = {"rdma_window_bytes": 8 * SHORT, "rdma_standing_bytes": 4 * SHORT}
    with null_nodes(**settings) as pair, sides(pair, "staged") as world:
        several = [world.prepare() for _ in range(3)]
        assert [gets_a_grant(pair, it.start) for it in several] == [True, True, False]
        several[0].close()
        eventually(lambda: gets_a_grant(pair, world.prepare().start))


@not_in_guest
@pytest.mark.parametrize("devices", [("cpu", "cuda:0"), ("cuda:0", "cpu"), ("cuda:0", "cuda:0")])
def test_many_at_once_while_some_are_cancelled_and_queue_pairs_break(pair, ends, devices):
    """Each moves rows of its own lane. A lane whose transfer is cancelled may hold anything."""
    shape, random = (12, 800, WIDTH), np.random.default_rng(1)
    world = ends(int(np.prod(shape)), devices, shape=shape)
    ferry, memories, lanes = world.ferry, (world.source, world.destination), []
    for lane in range(shape[0]):
        count, putting = int(random.choice([100, 300, 800])), lane % 4 > 0
        near, far = (
            (lane, np.s_[:count] if random.random() < 0.5 else random.permutation(800)[:count])
            for _ in range(2)
        )
        theirs = world.theirs[far]
        if lane % 3 == 0:
            theirs = ferry.open(world.owned[far].lease(write=putting, transfers=99).token)
        two = world.mine[near], theirs
        prepared = ferry.prepare_put(*two) if putting else ferry.prepare_get(*two[::-1])
        lanes.append((near, far, putting, prepared))
    for round_ in range(12):
        for at, memory in enumerate(memories):
            memory.write(np.resize(noise(WIDTH + 1, 2 * round_ + at), memory.size))
        here, there = (memory.read().reshape(shape).copy() for memory in memories)
        running, stopped = [], []
        for lane, (near, far, putting, prepared) in enumerate(lanes):
            running.append(prepared.start())
            if putting:
                there[far] = here[near]
            else:
                here[near] = there[far]
            if lane % 3 and random.random() < 0.1:  # It would end a lease.
                running[-1].cancel()
                stopped.append(lane)
            if random.random() < 0.02:
                pair.break_queue_pairs()
        for lane, transfer in enumerate(running):
            try:
                transfer.wait(PATIENCE)
            except gpuferry.Cancelled:
                assert lane in stopped
                here[lane], there[lane] = (it.read().reshape(shape)[lane] for it in memories)
        assert np.array_equal(world.source.read(), here.ravel())
        assert np.array_equal(world.destination.read(), there.ravel())


@pytest.mark.parametrize(
    ("case", "access"),
    [
        *((it, "token") for it in EACH),
        *(pytest.param("gathered", it, marks=not_in_guest) for it in ("ttl", "lease")),
    ],
)
def test_a_prepared_get_is_written_as_soon_as_its_offer_arrives(pair, case, access):
    proxy, label = pair.proxy, "the only message that passes"
    with sides(pair, case, putting=False) as world:
        token = world.owned.share(ttl=600) if access == "ttl" else None
        lease = world.lease(transfers=10_000) if access == "lease" else None
        prepared = world.prepare(token, lease, label=label)

        def is_written_unanswered():
            world.refill()
            before, proxy.recording = sent(pair.there), []
            proxy.gates["messages"] = lambda: label.encode() in b"".join(proxy.recording)
            try:
                transfer = prepared.start()
                time.sleep(2 * MOMENT)
                written = sent(pair.there) > before
            finally:
                proxy.gates.clear()
            transfer.wait(PATIENCE)
            world.check()
            return written

        prepared.start().wait(PATIENCE)
        assert any(is_written_unanswered() for _ in range(4))
        proxy.recording = None


@not_in_guest
@main_cases
def test_a_refused_get_touches_nothing_that_it_has_granted(pair, case):
    with sides(pair, case, putting=False) as world:
        prepared = world.prepare(token := world.owned.share())
        for _ in range(3):
            prepared.start().wait(PATIENCE)
        world.refill()
        world.owned.revoke(token)
        with pytest.raises(gpuferry.AccessDenied):
            prepared.start().wait(PATIENCE)
        assert not world.destination.read().any()
