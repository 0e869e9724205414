"""Short ways to say things, and errors that say where to look."""

import asyncio
import gc
import signal
import time
import warnings

import numpy as np
import pytest
import torch

import gpuferry
from tests.conftest import checked_daemon
from tests.support.hardware import busy_stream
from tests.support.nodes import Restartable, free_address, nodes
from tests.support.processes import child


def model(seed, tied=False):
    random = np.random.default_rng(seed)
    weights = {"a": random.random((3, 4)), "b": random.random((4, 3)).T, "c": np.empty((0, 2))}
    return {**weights, "d": weights["a"] if tied else random.random((3, 4))}


@pytest.mark.parametrize("putting", [True, False], ids=["put", "get"])
@pytest.mark.parametrize("ties", [(False, False), (True, False), (True, True)], ids=str)
def test_a_token_stands_for_all_that_it_reaches(ferry, owner, putting, ties):
    source, destination = model(1, ties[0]), dict(reversed(model(2, ties[1]).items()))
    destination["b"] = np.zeros((3, 4))
    ours, theirs = (source, destination) if putting else (destination, source)
    sides = ferry.register(ours), owner.register(theirs).share(write=True)
    (ferry.put(*sides) if putting else ferry.get(*sides[::-1])).wait()
    assert all(np.array_equal(destination[name], it) for name, it in model(1, ties[0]).items())


def test_tokens_in_lists_and_beside_spans(ferry, owner):
    mine, owned = ferry.register(np.arange(8, dtype="uint8")), [owner.allocate(4) for _ in range(2)]
    tokens = [region.share(write=True) for region in owned]
    ferry.put([mine[:4], mine[4:]], tokens).wait()
    ferry.put(mine.spans([6, 0], 2), f"{tokens[0]}\n").wait()
    assert [region.read() for region in owned] == [b"\6\7\0\1", b"\4\5\6\7"]


def test_a_token_of_another_node_takes_no_call_of_its_own():
    with nodes(size=8) as world:
        world.ferry.put(world.mine, world.theirs).wait()
        world.proxy.gates["grpc"] = lambda: True
        for token in world.owner.allocate(8).share(write=True), world.owned[:].lease(True).token:
            world.ferry.put(world.mine, token).wait(5)
        world.proxy.gates.clear()


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        (
            {"a": np.zeros((4, 3))},
            r"part 'a' has shape \(3, 4\), but destination part 'a' has \(4, 3",
        ),
        ({"a": np.zeros((3, 4), "int64")}, "has dtype float64, but"),
        ({"z": np.zeros((3, 4))}, "'a'"),
        ([np.zeros((3, 4)), np.zeros(1)], "source has 1 parts, but destination has 2"),
    ],
)
def test_a_token_of_another_shape_is_refused(ferry, owner, theirs, message):
    token = owner.register(theirs).share(write=True)
    with pytest.raises(gpuferry.InvalidRequest, match=message):
        ferry.put(ferry.register({"a": np.ones((3, 4))}), token).wait()
    assert not any(it.any() for it in (theirs.values() if isinstance(theirs, dict) else theirs))


def test_a_selection_has_pytorchs_shape_and_shows_itself(ferry):
    like = torch.zeros(2, 9, 4, dtype=torch.int8)
    region = ferry.register({"k": like, "v": like.clone()})
    for index in (
        np.s_[:],
        np.s_[1],
        np.s_[:, [3, 1]],
        np.s_[..., 1:],
        np.s_[0, ::4, -1],
        np.s_[1, :, [0]],
    ):
        assert region[index].shape == region["v"][index].shape == like[index].shape
    assert (region.shape, region.spans([0, 8], 3, 0).shape) == ((2, 9, 4), (6,))
    assert ferry.register([np.zeros(1), np.zeros(2)]).shape is None
    assert repr(region[:, [3, 1]]) == "<Selection [:, [3, 1]] of 2 parts: int8, shape (2, 2, 4)>"
    assert repr(region["k"]) == "<Selection part 'k': int8, shape (2, 9, 4)>"
    assert "[0, 1, 2, 3, 4, 5, ... 9 in all], 0, 0" in repr(region[0, np.arange(9), 0, 0])
    with pytest.raises(gpuferry.InvalidRequest, match="no part 'q'"):
        region["q"]


def test_asyncio_transfers_work_in_wait_and_warn_if_a_failure_goes_unseen(daemon):
    async def main():
        async with gpuferry.aio.connect(daemon.run_dir) as ferry:
            mine = await ferry.allocate((3, 8), device="cuda:0")
            with busy_stream() as (stream, finish):
                late = ferry.put(mine[0], mine[1], stream=stream)
                good, bad = (
                    ferry.put(mine[0], mine[2], stream=False),
                    ferry.put(mine, mine, stream=False),
                )
                done, pending = await asyncio.wait([late, bad], return_when=asyncio.FIRST_EXCEPTION)
                assert (done, pending) == ({bad}, {late})
                assert await asyncio.wait([late], timeout=0.05) == (set(), {late})
                finish()
            done, _ = await asyncio.wait([late, good])
            assert [it.result().nbytes for it in done] == [8, 8]
            with pytest.raises(gpuferry.InvalidRequest):
                bad.result()
            del late, good, bad, done, pending
            ferry.put(mine[[3]], mine[[0]])
            await ferry.flush()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        asyncio.run(main())
        gc.collect()
    (message,) = (str(it.message) for it in caught if "never awaited" in str(it.message))
    assert "out of range" in message


def shares(run_dir):
    print(gpuferry.connect(run_dir).allocate(8).share())
    input()


def test_each_end_of_a_token_has_its_own_words(ferry, far_daemon, owner):
    region, closed = owner.allocate(8), owner.allocate(8)
    tokens = {
        "it has expired": region.share(ttl=0.01),
        "it has been revoked": (revoked := region.share()),
        "the region has been closed": closed.share(),
    }
    region.revoke(revoked)
    closed.close()
    with far_daemon.connect() as leaving:
        tokens["it closed its client"] = leaving.allocate(8).share()
    with child(shares, far_daemon.run_dir) as dying:
        tokens["it died"] = dying.hear()
    time.sleep(0.3)
    for cause, token in tokens.items():
        for use in ferry.open, lambda it: ferry.get(it, ferry.allocate(8)).wait():
            with pytest.raises(gpuferry.Error, match=f"{cause}$"):
                use(token)


def test_an_overlap_of_two_pieces_names_both(ferry):
    memory = np.asarray(ferry.allocate(12))
    region = ferry.register({"q": memory[:8], "k": memory[4:]})
    with pytest.raises(gpuferry.InvalidRequest, match=r"'k'.*'q'"):
        ferry.put(region["q"], region["k"]).wait()


def test_a_timeout_says_what_it_was_waiting_for():
    with nodes(size=8 << 20) as world, busy_stream() as (stream, _):
        ferry, mine, theirs = world.ferry, world.mine, world.theirs
        held = ferry.put(mine[:8], mine[8:16], stream=stream, timeout=0.4)
        following = ferry.put(mine, theirs, after=[held], timeout=0.1)
        for transfer, cause in (following, "it comes after"), (held, "its client's GPU stream"):
            with pytest.raises(gpuferry.DeadlineExceeded, match=f"waiting for .*{cause}"):
                transfer.wait()
        world.there._process.send_signal(signal.SIGSTOP)
        try:
            for where in np.s_[:8], np.s_[:]:
                with pytest.raises(gpuferry.DeadlineExceeded, match=r"for peer .*does not answer"):
                    ferry.put(mine[where], theirs[where], timeout=0.2).wait()
        finally:
            world.there._process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("listen", ["", "127.0.0.1:0"])
def test_a_missing_listen_is_named_with_the_node_that_lacks_it(listen):
    with (
        Restartable(listen="") as closed,
        checked_daemon(listen=listen) as other,
        other.connect() as ferry,
    ):
        with closed.connect(reconnect=0) as owner:
            token = owner.allocate(8).share()
            with pytest.raises(gpuferry.NotFound, match="that one has no --listen"):
                ferry.open(token)
            if listen:
                with pytest.raises(gpuferry.AccessDenied, match="this daemon has no --listen"):
                    owner.open(ferry.allocate(8).share())
        closed.restart()
        with closed.connect() as later, pytest.raises(gpuferry.NotFound, match=r"has restarted$"):
            later.open(token)


def test_no_message_shows_grpcs_own_words(tmp_path):
    from gpuferry.cli.status import fetch

    for where, cause in (
        (tmp_path, "there is no socket there"),
        (f"grpc://{free_address()}", "nothing listens there"),
    ):
        with pytest.raises(gpuferry.Unavailable, match=f": {cause}$"):
            fetch(str(where))
    with Restartable() as there, checked_daemon() as here, here.connect() as ferry:
        owner = there.connect(reconnect=0, carrier="grpc")
        region = owner.allocate(8)
        token = region.share()
        there.stop(signal.SIGKILL)
        with pytest.raises(
            gpuferry.Unavailable, match=r"^lost the daemon: the connection has closed$"
        ):
            region.receive(5)
        owner.close()
        with pytest.raises(gpuferry.Unavailable, match=r"^peer [\d.:]+: nothing listens there$"):
            ferry.open(token)


def test_an_asyncio_lease_that_ends_with_its_own_client_does_not_warn(daemon, recwarn):
    async def main():
        async with gpuferry.aio.connect(daemon.run_dir) as ferry:
            lease = await (await ferry.allocate(8)).lease()
        assert lease.done()

    asyncio.run(main())
    gc.collect()
    assert not [it for it in recwarn if "never awaited" in str(it.message)]
