"""The usual hand-off, an index array and a lease's token, goes as compact frames."""

import numpy as np
import pytest

import gpuferry
from tests.isolation.test_stalls import frozen
from tests.support.hardware import noise


class Cache:
    """Two allocated layers. A transfer would have to check registered ones of this process."""

    def __init__(self, client, device, shape, seed, names="ab", dtype="uint8"):
        self.shape = shape
        self.region = client.allocate_like({it: np.empty(shape, dtype) for it in names}, device)
        for at in range(2):
            self.region.write(noise(shape, 10 * seed + at).tobytes(), at)

    def read(self):
        parts = (np.frombuffer(self.region.read(at), "uint8") for at in range(2))
        return np.stack([part.reshape(self.shape) for part in parts])


def hand_off(ferry, ours, lease, write, **keywords):
    sides = (ours, lease.token)[:: 1 if write else -1]
    return (ferry.put if write else ferry.get)(*sides, **keywords)


@pytest.mark.parametrize("write", [True, False], ids=["put", "get"])
@pytest.mark.parametrize(
    ("count", "size"), [(1, 8), (3, 100), (8, 16 << 10), (64, 48), (700, 16), (3000, 1024)]
)
def test_exactly_the_leased_blocks_move(ferry, owner, device, write, count, size):
    shape, random = (2, count + 5, size), np.random.default_rng(count)
    mine, owned = Cache(ferry, device, shape, 1), Cache(owner, device, shape, 2)
    models = mine.read(), owned.read()
    for turn in range(5):  # The first opens the link, and the next makes the template.
        ids = [random.permutation(shape[1])[:count] for _ in models]
        (source, read), (destination, written) = [*zip(models, ids, strict=True)][
            :: 1 if write else -1
        ]
        destination[:, :, written] = source[:, :, read]
        lease = owned.region[:, ids[1]].lease(write)
        keywords = {"stream": False} if turn % 2 else {}
        transfer = hand_off(ferry, mine.region[:, ids[0]], lease, write, **keywords)
        assert transfer.wait().nbytes == 4 * count * size
        assert transfer.frame
        assert lease.done()
        assert lease.wait() is None
    assert np.array_equal(mine.read(), models[0])
    assert np.array_equal(owned.read(), models[1])


@pytest.mark.parametrize("write", [True, False], ids=["put", "get"])
def test_a_refusal_touches_nothing_and_ends_the_lease(ferry, owner, device, write):
    shape, ids = (6, 16), np.array([4, 1])
    mine, owned = Cache(ferry, device, shape, 1), Cache(owner, device, shape, 2)
    hand_off(ferry, mine.region[ids], owned.region[ids].lease(write), write).wait()
    before = mine.read(), owned.read()
    refusals = [
        ("out of range", mine.region[np.array([2, 6])], write),
        ("shape", mine.region[np.array([2, 3, 0])], write),
        ("shape", Cache(ferry, device, (6, 8), 3).region[ids], write),
        ("dtype", Cache(ferry, device, shape, 3, dtype="int8").region[ids], write),
        ("no part named", Cache(ferry, device, shape, 3, "ac").region[ids], write),
        ("parts", mine.region["a"][ids], write),
        ("lease was made with", mine.region[ids], not write),
    ]
    if not write:
        refusals.append(("repeats", mine.region[np.array([2, 2])], write))
    for cause, ours, putting in refusals:
        lease = owned.region[np.array([0, 5])].lease(write)
        with pytest.raises(gpuferry.Error, match=cause):
            hand_off(ferry, ours, lease, putting).wait()
        with pytest.raises(gpuferry.Error, match=cause):
            lease.wait(5)
        with pytest.raises(gpuferry.AccessDenied, match="has ended"):
            hand_off(ferry, mine.region[ids], lease, write).wait()
    assert np.array_equal(mine.read(), before[0])
    assert np.array_equal(owned.read(), before[1])


def test_parts_are_paired_by_their_names(ferry, owner):
    mine, owned = Cache(ferry, "cpu", (6, 16), 1, "ba"), Cache(owner, "cpu", (6, 16), 2)
    for ids in np.array([[4, 1], [0, 5], [3, 2]]):
        hand_off(ferry, mine.region[ids], owned.region[ids].lease(True), True).wait()
    assert np.array_equal(mine.read()[::-1], owned.read())


def test_a_lease_of_the_senders_own_region_may_not_overlap_it(ferry):
    cache = Cache(ferry, "cpu", (6, 16), 1)
    lease = cache.region[np.array([4, 1])].lease(write=True)
    with pytest.raises(gpuferry.InvalidRequest, match="overlaps"):
        ferry.put(cache.region[np.array([1, 3])], lease.token).wait()


def test_each_is_listed_with_its_own_peer(ferry, other, second_daemon):
    mine, ids = ferry.allocate((6, 16)), np.array([4, 1])
    with second_daemon.connect() as far:
        for owner in far, other, far, other:
            ferry.put(mine[ids], owner.allocate((6, 16))[ids].lease(write=True).token).wait()
    assert [bool(it.peer) for it in ferry.transfers(limit=4).transfers] == [False, True] * 2


@pytest.mark.parametrize("keywords", [{}, {"label": "req-17"}], ids=["compact", "protobuf"])
def test_its_offer_leaves_with_no_word_from_the_owners_node(ferry, second_daemon, keywords):
    mine, ids = ferry.allocate((6, 16)), np.array([4, 1])
    with second_daemon.connect() as owner:
        first, lease = (owner.allocate((6, 16))[ids].lease(write=True) for _ in range(2))
        ferry.put(mine[ids], first.token).wait()  # This opens the link.
        with frozen(second_daemon.pid):
            transfer = ferry.put(mine[ids], lease.token, **keywords)
            (running,) = ferry.transfers(states="running").transfers
        transfer.wait()
        # A transfer's id is known to both nodes only once it has been offered.
        assert [it.state for it in owner.transfers(id=running.id).transfers] == ["done"]
