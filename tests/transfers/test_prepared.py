"""Prepared transfers: checked once, started many times, and stopped as any other is."""

import asyncio
import time
from types import SimpleNamespace

import numpy as np
import pytest

import gpuferry
from gpuferry.v1 import ferry_pb2 as pb
from tests.conftest import checked_daemon, target
from tests.support.hardware import busy_stream, memory, noise
from tests.support.nodes import nodes
from tests.support.processes import await_log
from tests.support.raw import Raw

SHAPE = 2, 300, 1000
SIZE = int(np.prod(SHAPE))
_RANDOM = np.random.default_rng(0)
#: A source's index and a destination's.
INDICES = {
    "one piece": ((0, 3), (1, 5)),
    "a few blocks": (np.s_[:, [7, 1, 200]], np.s_[:, [0, 299, 4]]),
    "many blocks": tuple(np.s_[:, _RANDOM.permutation(300)] for _ in range(2)),
    "strided": (np.s_[:, ::3, 5:50], np.s_[:, :100, 100:145]),
    "nothing": (np.s_[:, :0], np.s_[:, :0]),
}


def pair(ferry, owner, kinds=("cpu", "cpu"), **rights):
    near, far = (memory(kind, SIZE) for kind in kinds)
    mine, owned = ferry.register(near.view(SHAPE)), owner.register(far.view(SHAPE))
    token = owned.share(**(rights or {"write": True}))
    return SimpleNamespace(**locals(), theirs=ferry.open(token))


@pytest.mark.parametrize("kinds", ["cpu cpu", "cuda:0 cuda:0", "cuda:0 cpu", "plain cuda:0"])
def test_each_start_moves_the_bytes_that_are_there_then(ferry, owner, kinds):
    it = pair(ferry, owner, kinds.split())
    for reads, writes in INDICES.values():
        with (
            ferry.prepare_put(it.mine[reads], it.theirs[writes]) as put,
            ferry.prepare_get(it.theirs[writes], it.mine[reads]) as get,
        ):
            for seed in range(3):
                data, expected = noise(SHAPE, seed), np.zeros(SHAPE, np.uint8)
                it.near.write(data.ravel()), it.far.write(expected.ravel())
                expected[writes] = data[reads]
                assert put.start().wait().nbytes == data[reads].nbytes
                assert np.array_equal(it.far.read(), expected.ravel())
                it.near.write(np.zeros(SIZE, np.uint8))
                get.start(notify=b"%d" % seed).wait()
                assert it.owned.receive(5) == b"%d" % seed
                assert np.array_equal(it.near.read().reshape(SHAPE)[reads], data[reads])
                assert np.count_nonzero(it.near.read()) == data[reads].size


def test_over_grpc_and_in_asyncio(daemon, far_daemon, carrier):
    async def main():
        async with (
            gpuferry.aio.connect(target(daemon, carrier)) as ferry,
            gpuferry.aio.connect(far_daemon.run_dir) as owner,
        ):
            mine, owned = (
                await ferry.allocate((4, 2), device="cuda:0"),
                await owner.allocate((4, 2)),
            )
            theirs = await ferry.open(await owned.share(write=True))
            async with await ferry.prepare_put(mine[[0, 3]], theirs[[2, 1]], notify=b"a") as put:
                for data, notify in (b"abcdefgh", None), (b"ABCDEFGH", b"b"):
                    await mine.write(data)
                    await put.start(notify)
                    assert await owned.receive(5) == (notify or b"a")
                    assert await owned.read() == b"\0\0" + data[6:] + data[:2] + b"\0\0"
            with pytest.raises(gpuferry.NotFound, match="closed"):
                put.start()
            await (await ferry.prepare_get(theirs[1], mine[0])).start()
            assert await mine.read(length=2) == b"GH"

    asyncio.run(main())


def test_preparing_raises_what_a_transfer_would_be_refused_with(ferry, owner):
    it = pair(ferry, owner)
    read_only = ferry.open(it.owned.share())
    for error, cause, destination, options in (
        (gpuferry.InvalidRequest, "out of range", it.theirs[:, [0, 300]], {}),
        (gpuferry.InvalidRequest, "repeats", it.theirs[:, [4, 4]], {}),
        (gpuferry.InvalidRequest, "shape", it.theirs[:, [1]], {}),
        (gpuferry.AccessDenied, "write=True", read_only[:, [0, 1]], {}),
        (gpuferry.InvalidRequest, "priority", it.theirs[:, [0, 1]], {"priority": "now"}),
    ):
        with pytest.raises(error, match=cause):
            ferry.prepare_put(it.mine[:, [0, 1]], destination, **options)


@pytest.mark.parametrize("index", ["one piece", "a few blocks", "strided"])
@pytest.mark.parametrize("ending", ["revoke", "expire", "close theirs", "close mine"])
def test_it_ends_with_the_rights_that_it_was_checked_against(ferry, owner, device, index, ending):
    it = pair(ferry, owner, (device, device), write=True, ttl=2 if ending == "expire" else None)
    expires, (reads, writes) = time.monotonic() + 2, INDICES[index]
    prepared = ferry.prepare_put(it.mine[reads], it.theirs[writes])
    for _ in range(2):
        prepared.start().wait()
    {
        "revoke": lambda: it.owned.revoke(it.token),
        "expire": lambda: time.sleep(max(0, expires - time.monotonic())),
        "close theirs": it.owned.close,
        "close mine": it.mine.close,
    }[ending]()
    it.near.write(noise(SIZE, 1))
    with pytest.raises(gpuferry.NotFound if "close" in ending else gpuferry.AccessDenied):
        prepared.start().wait()
    assert not it.far.read().any()


def test_keywords_hold_for_each_start_and_started_transfers_outlive_close(ferry, owner):
    it = pair(ferry, owner, ("cuda:0", "cuda:0"))
    it.near.write(data := noise(SIZE, 1))
    reads, writes = INDICES["many blocks"]
    hasty = ferry.prepare_put(it.mine[reads], it.theirs[writes], timeout=0.2)
    patient = ferry.prepare_put(it.mine[reads], it.theirs[writes])
    with busy_stream() as (stream, finish):
        late, waiting = hasty.start(stream=stream), patient.start(stream=stream)
        patient.close()
        with pytest.raises(gpuferry.DeadlineExceeded):
            late.wait(5)
        # This would take over the tables of the closed one, had those been freed.
        ferry.prepare_put(it.mine[writes], it.theirs[reads])
        assert not it.far.read().any()
        finish()
    waiting.wait(5)
    assert np.array_equal(it.far.read().reshape(SHAPE)[writes], data.reshape(SHAPE)[reads])


def test_the_timeout_is_for_each_start_and_not_for_preparing(ferry, owner):
    it, (reads, writes) = pair(ferry, owner, ("cuda:0", "cuda:0")), INDICES["many blocks"]
    ferry.prepare_put(it.mine[reads], it.theirs[writes], timeout=1e-6).close()
    assert not it.far.read().any()


def test_starts_that_queue_in_the_client_outlive_close():
    async def main(daemon):
        async with gpuferry.aio.connect(daemon.run_dir) as ferry:
            region = await ferry.allocate((2, 1 << 20))
            async with await ferry.prepare_put(region[0], region[1]) as prepared:
                started = [prepared.start() for _ in range(20)]
            assert [(await it).nbytes for it in started] == [1 << 20] * 20

    with checked_daemon(max_in_flight=2) as daemon:
        asyncio.run(main(daemon))


def test_each_is_charged_to_its_client_until_it_is_closed():
    with checked_daemon(client_queued_bytes=1 << 20) as daemon, daemon.connect() as ferry:
        region, made = ferry.allocate((2, 8), device="cuda:0"), []

        def prepare_many():
            while len(made) < 1000:
                made.append(ferry.prepare_put(region[0], region[1]))

        with pytest.raises(gpuferry.LimitExceeded, match="client_queued_bytes"):
            prepare_many()
        made.pop().close()
        assert ferry.prepare_put(region[0], region[1]).start().wait().nbytes == 8


def test_the_far_node_is_sent_a_long_index_only_once():
    with nodes(size=200_000) as world:
        rows, proxy = np.random.default_rng(0).permutation(200_000)[:30_000], world.proxy
        prepared = world.ferry.prepare_put(world.mine[:30_000], world.theirs[rows])
        sent = []
        for _ in range(3):
            proxy.recording = []
            prepared.start().wait()
            sent.append(sum(map(len, proxy.recording)))
        assert sent[0] > 150_000 > 32_000 > max(sent[1:])
        proxy.cut("messages")
        await_log(world.here, "link ended")
        world.destination.write(np.zeros(200_000, np.uint8))
        prepared.start().wait()  # A new link has to be told again.
        assert np.array_equal(world.destination.read()[rows], world.source.read()[:30_000])


def test_its_number_is_of_no_use_to_another_client_or_the_other_way(daemon):
    with Raw(daemon) as raw, Raw(daemon) as stranger:
        sides = {
            "sources": [{"region": raw.allocate(8)}],
            "destinations": [{"region": raw.allocate(8)}],
        }
        answer = raw.call(prepare={"transfer": sides, "put": True})
        number = pb.PrepareResponse.FromString(answer).prepared
        with pytest.raises(gpuferry.NotFound):
            stranger.call(put={"transfer": {"id": 1, "prepared": number}})
        stranger.call(release={"prepared": number})
        with pytest.raises(gpuferry.InvalidRequest, match="made for Put"):
            raw.call(get={"transfer": {"id": 1, "prepared": number}})
        raw.call(put={"transfer": {"id": 2, "prepared": number}})
        raw.call(release={"prepared": number})
        with pytest.raises(gpuferry.NotFound, match="released"):
            raw.call(put={"transfer": {"id": 3, "prepared": number}})
