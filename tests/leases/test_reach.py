"""A lease's token reaches its selection, and nothing else."""

import asyncio

import numpy as np
import pytest

import gpuferry
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Request
from tests.conftest import target
from tests.support.hardware import Memory, memory, noise

SHAPE = 2, 16, 40


class Cache:
    """Three layers, and a model of their bytes."""

    def __init__(self, client, kind, seed, named=False, shape=SHAPE):
        self.shape, size = shape, int(np.prod(shape))
        self._layers = [memory(kind, size) for _ in range(3)]
        for at, layer in enumerate(self._layers):
            layer.write(noise(size, 10 * seed + at))
        views = [layer.view(shape) for layer in self._layers]
        self.region = client.register(dict(zip("abc", views, strict=True)) if named else views)

    def read(self):
        return np.stack([layer.read().reshape(self.shape) for layer in self._layers])


INDICES = {
    "blocks": (np.s_[:, [9, 2, 5]], np.s_[:, [0, 7, 3]]),
    "rows": (np.s_[[1, 0]], np.s_[[0, 1]]),
    "heads": (np.s_[:, [4, 1], 8:24], np.s_[:, 3:5, :16]),
    "one piece": (np.s_[1, 3], np.s_[0, 4]),
    "all": (np.s_[...], np.s_[...]),
}


def in_every_layer(index):
    return (slice(None), *(index if isinstance(index, tuple) else (index,)))


@pytest.mark.parametrize("way", ["token", "opened", "by part", "prepared"])
@pytest.mark.parametrize("write", [True, False], ids=["put", "get"])
@pytest.mark.parametrize("kind", ["cpu", "cuda:0", "plain"])
def test_exactly_the_selection_moves(ferry, owner, kind, write, way):
    mine, owned = Cache(ferry, kind, 1, named=True), Cache(owner, kind, 2, named=True)
    for leased, ours in INDICES.values():
        expected = mine.read(), owned.read()
        sides = zip(expected, map(in_every_layer, (ours, leased)), strict=True)
        (source, read), (destination, written) = list(sides)[:: 1 if write else -1]
        destination[written] = source[read]

        lease = owned.region[leased].lease(write, transfers=3 if way == "by part" else 1)
        theirs = lease.token if way in ("token", "prepared") else ferry.open(lease.token)
        pairs = [(mine.region[ours], theirs)]
        if way == "by part":
            pairs = [(mine.region[name][ours], theirs[name]) for name in "cab"]
            assert {part.shape for part in theirs.parts} == {owned.region[leased].shape}
        for pair in pairs:
            assert not lease.done()
            if way == "prepared":
                prepare = ferry.prepare_put if write else ferry.prepare_get
                prepare(*pair[:: 1 if write else -1]).start().wait()
            else:
                (ferry.put if write else ferry.get)(*pair[:: 1 if write else -1]).wait()
        assert lease.wait(5) is None
        assert np.array_equal(mine.read(), expected[0])
        assert np.array_equal(owned.read(), expected[1])


@pytest.mark.parametrize("write", [True, False], ids=["put", "get"])
def test_one_that_moves_in_windows(ferry, owner, device, write, between):
    shape, ids = (2, 64, 32 << 10), np.random.default_rng(1).permutation(64)
    mine, owned = Cache(ferry, device, 1, shape=shape), Cache(owner, device, 2, shape=shape)
    lease, before = owned.region[:, ids[:40]].lease(write), (mine.read(), owned.read())
    sides = (mine.region[:, ids[24:]], lease.token)[:: 1 if write else -1]
    receipt = (ferry.put if write else ferry.get)(*sides).wait()
    lease.wait(5)
    if write:
        before[1][:, :, ids[:40]] = before[0][:, :, ids[24:]]
    else:
        before[0][:, :, ids[24:]] = before[1][:, :, ids[:40]]
    assert receipt.transport in ("local", between)
    assert np.array_equal(mine.read(), before[0])
    assert np.array_equal(owned.read(), before[1])


def test_a_lease_of_one_part_shows_only_that(ferry, owner):
    mine, owned = Cache(ferry, "cpu", 1), Cache(owner, "cpu", 2, named=True)
    expected = owned.read()
    lease = owned.region["b"].lease(write=True, transfers=2)
    theirs = ferry.open(lease.token)
    assert [part.name for part in theirs.parts] == ["b"]
    ferry.put(mine.region.part(2)[0, [3, 1]], theirs[1, [0, 9]]).wait()
    ferry.put(mine.region.part(0).spans(5, 7), theirs.part(0).spans(1, 7)).wait()
    lease.wait(5)
    expected[1, 1, [0, 9]] = mine.read()[2, 0, [3, 1]]
    expected[1, 0, 0, 1:8] = mine.read()[0, 0, 0, 5:12]
    assert np.array_equal(owned.read(), expected)


def forged(ferry, token, parts):
    """As a holder would see the region if it knew, or guessed, more than the lease shows."""
    return gpuferry.RemoteRegion(
        ferry._session, token, pb.OpenResponse(parts=parts).SerializeToString()
    )


ESCAPES = {
    "an index": lambda mine, theirs: (mine[:, [0]], theirs[:, [15]]),
    "a slice": lambda mine, theirs: (mine[:, 3:6], theirs[:, 3:6]),
    "a row": lambda mine, theirs: (mine.part(0)[1], theirs.part(0)[1]),
    "a whole part": lambda mine, theirs: (mine.part(0), theirs.part(0)),
    "another part": lambda mine, theirs: (mine.part(2)[:, :3], theirs.part(2)),
    "spans": lambda mine, theirs: (mine.spans([0, 9], 4, 0), theirs.spans([0, 600], 4, 0)),
    "a span": lambda mine, theirs: (mine.part(0).spans(0, 4), theirs.part(0).spans(600, 4)),
}


@pytest.mark.parametrize("escape", ESCAPES.values(), ids=ESCAPES)
def test_the_owners_daemon_refuses_all_else(ferry, owner, escape):
    mine, owned = Cache(ferry, "cpu", 1), Cache(owner, "cpu", 2)
    before, whole = owned.read(), owned.region.share(write=True)
    parts = pb.OpenResponse.FromString(ferry._session.ask(Request(open={"token": whole}))).parts
    # The same transfer through a full token comes first, so that any cache has seen its like.
    ferry.prepare_put(mine.region[:, [0]], ferry.open(whole)[:, [15]]).close()
    lease = owned.region.part(0)[:, [9, 2, 5]].lease(write=True)
    with pytest.raises(gpuferry.InvalidRequest):
        ferry.put(*escape(mine.region, forged(ferry, lease.token, parts))).wait()
    with pytest.raises(gpuferry.InvalidRequest, match="lease: a transfer failed"):
        lease.wait(5)
    assert np.array_equal(owned.read(), before)


@pytest.mark.parametrize("write", [True, False])
def test_it_goes_one_way(ferry, owner, write):
    mine, lease = ferry.allocate(8), owner.allocate(8).lease(write)
    with pytest.raises(gpuferry.AccessDenied, match=f"lease was made with write={write}"):
        (ferry.get(lease.token, mine) if write else ferry.put(mine, lease.token)).wait()
    with pytest.raises(gpuferry.AccessDenied):
        lease.wait(5)


def test_two_leases_of_one_region_keep_their_own_shapes(ferry, owner):
    mine, owned = Cache(ferry, "cpu", 1), Cache(owner, "cpu", 2)
    ferry.open(owned.region.share())
    leases = {count: owned.region[:, 4 : 4 + count].lease() for count in (1, 3)}
    opened = {count: ferry.open(lease.token) for count, lease in leases.items()}
    for count, theirs in opened.items():
        ferry.prepare_get(theirs, mine.region[:, :count]).start().wait()
        assert np.array_equal(mine.read()[:, :, :count], owned.read()[:, :, 4 : 4 + count])


def test_what_cannot_be_leased_is_named(ferry):
    region = ferry.allocate((4, 8))
    for message, make in (
        ("index 2 repeats", lambda: region[[2, 0, 2]].lease(write=True)),
        ("4 is out of range", lambda: region[[4]].lease()),
        ("too many terms", lambda: region[0, 0, 0].lease()),
        ("not spans", lambda: region.spans(0, 4).lease()),
        ("only a region's owner", lambda: ferry.open(region.share()).lease()),
        ("transfers: ", lambda: region.lease(transfers=0)),
        ("transfers: ", lambda: region.lease(transfers=1.5)),
        ("timeout: ", lambda: region.lease(timeout=0)),
        ("timeout: ", lambda: region.lease(timeout="1")),
        ("pass its token", lambda: ferry.put(region, region.lease(timeout=0.1))),
    ):
        with pytest.raises(gpuferry.InvalidRequest, match=message):
            make()
    region[[2, 0, 2]].lease().cancel()
    assert len(ferry._session.connection.protocol.leases) <= 1


def test_a_long_index_is_checked_off_the_loop(ferry, owner):
    count = 1 << 19
    ids, source = np.random.default_rng(1).permutation(count), Memory(count, "cpu", seed=1)
    owned = owner.allocate(count)
    lease = owned[ids].lease(write=True)
    ferry.put(ferry.register(source.view()), lease.token).wait()
    lease.wait(5)
    assert np.array_equal(np.asarray(owned)[ids], source.read())


def test_the_asyncio_client(daemon, far_daemon, carrier):
    async def main():
        async with (
            gpuferry.aio.connect(target(daemon, carrier)) as ferry,
            gpuferry.aio.connect(target(far_daemon, carrier)) as owner,
        ):
            mine, owned = await ferry.allocate(2), await owner.allocate((3, 2))
            await mine.write(b"ok")
            leases = [await owned[row].lease(write=True) for row in range(3)]
            await ferry.put(mine, leases[1].token)
            done, _ = await asyncio.wait(leases, return_when=asyncio.FIRST_COMPLETED)
            assert (done, await leases[1]) == ({leases[1]}, None)
            with pytest.raises(TimeoutError):
                await leases[0].wait(0.01)
            await leases[0].cancel()
            async with leases[2]:
                pass
            assert [type(it.exception()) for it in leases[::2]] == [gpuferry.Cancelled] * 2
            assert await owned.read() == b"\0\0ok\0\0"

    asyncio.run(main())


def test_parts_that_begin_alike_are_not_tied_if_the_index_reaches_other_rows(ferry, owner):
    rows, ones = np.zeros((10, 4), "uint8"), np.ones((2, 4), "uint8")
    lease = owner.register([rows, rows[:8]])[[-1, -5]].lease(write=True)
    ferry.put(ferry.register([ones, ones]), lease.token).wait()
    assert np.flatnonzero(rows.all(axis=1)).tolist() == [3, 5, 7, 9]


def test_tied_parts_of_a_lease_move_once(ferry, owner):
    rows, ones = np.zeros((10, 4), "uint8"), np.ones((2, 4), "uint8")
    lease = owner.register([rows, rows])[[7, 2]].lease(write=True)
    assert ferry.put(ferry.register([ones, ones]), lease.token).wait().nbytes == ones.nbytes
    assert np.flatnonzero(rows.all(axis=1)).tolist() == [2, 7]


@pytest.mark.parametrize("ours", [np.s_[:, [0, 3]], np.s_[:, :2]], ids=["array", "slice"])
def test_a_lease_of_one_part_is_paired_by_its_name(ferry, owner, ours):
    owned, layer = Cache(owner, "cpu", 2, named=True), memory("cpu", int(np.prod(SHAPE)))
    before = owned.read()
    wrong, right = (owned.region["b"][:, [4, 1]].lease(write=True) for _ in range(2))
    with pytest.raises(gpuferry.InvalidRequest, match="source: has no part named 'b'"):
        ferry.put(ferry.register({"a": layer.view(SHAPE)})[ours], wrong.token).wait()
    assert np.array_equal(owned.read(), before)
    ferry.put(ferry.register({"b": layer.view(SHAPE)})[ours], right.token).wait()


def test_spans_of_another_size_are_refused_with_the_size_of_each_side(ferry, owner):
    mine, owned = ferry.allocate(8), owner.allocate(8)
    with pytest.raises(gpuferry.InvalidRequest, match=r"source selects 7 .* destination selects 8"):
        ferry.put(mine.spans(0, 7), owned.lease(write=True).token).wait()
    with pytest.raises(gpuferry.InvalidRequest, match=r"source selects 8 .* destination selects 7"):
        ferry.get(owned.lease().token, mine.spans(0, 7)).wait()
