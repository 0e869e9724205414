"""Sharing a node."""

import asyncio
from collections import Counter
from contextlib import ExitStack

import pytest

import gpuferry
from gpuferry.v1 import ferry_pb2 as pb
from gpuferryd.core.transfers.pools import FairShare, Flow, Pool
from gpuferryd.core.transfers.request import WEIGHTS
from gpuferryd.core.transfers.transfer import Transfer
from tests.conftest import checked_daemon
from tests.support.hardware import fault, standin_only
from tests.support.processes import eventually, metric


@pytest.fixture
def folders(tmp_path_factory):
    return {name: tmp_path_factory.mktemp(name) for name in ("red", "blue")}


def tenants(folders, **red):
    return {"red": {"run_dir": folders["red"], **red}, "blue": {"run_dir": folders["blue"]}}


def test_the_directory_is_the_identity(folders):
    with ExitStack() as stack:
        daemon = stack.enter_context(checked_daemon(tenants=tenants(folders, socket_mode="666")))
        red, by_grpc, blue, operator = (
            stack.enter_context(gpuferry.connect(target))
            for target in (
                folders["red"],
                f"grpc+unix://{folders['red']}/grpc.sock",
                folders["blue"],
                daemon.run_dir,
            )
        )
        ours, theirs = red.allocate(8), blue.allocate(8)
        red.put(ours, red.open(theirs.share(write=True))).wait()  # A token works for anyone.
        for client, seen in (by_grpc, ["red", "red"]), (blue, ["blue"]):
            assert [it.tenant for it in client.status().clients] == seen
            assert [it.name for it in client.status().tenants] == seen[:1]
        assert {it.tenant for it in operator.status().clients} == {"red", "blue", "default"}
        moved = (metric(daemon, "gpuferry_transfer_bytes_total", tenant=name) for name in folders)
        assert list(moved) == [8, 0]
        modes = [(folder / "local.sock").stat().st_mode & 0o777 for folder in folders.values()]
        assert modes == [0o666, 0o660]
    assert not [path for folder in folders.values() for path in folder.glob("*.sock")]


def test_a_budget_covers_all_of_a_tenants_clients_and_comes_back(folders):
    with (
        checked_daemon(tenants=tenants(folders, clients=2, mapped_bytes=4 << 20)) as daemon,
        gpuferry.connect(folders["red"]) as second,
        gpuferry.connect(folders["blue"]) as blue,
    ):
        for _ in range(2):
            with gpuferry.connect(folders["red"]) as first:
                with pytest.raises(gpuferry.LimitExceeded, match=r"tenants\.red\.clients is 2"):
                    gpuferry.connect(folders["red"])
                first.allocate(2 << 20)
                with pytest.raises(gpuferry.LimitExceeded, match=r"tenants\.red\.mapped_bytes"):
                    second.allocate(2 << 20)
                blue.allocate(8 << 20).close()
            eventually(lambda: metric(daemon, "gpuferry_clients", tenant="red") == 1)
            second.allocate(2 << 20).close()


def test_a_tenant_is_known_on_the_other_node_too(folders, tmp_path_factory):
    far = {"red": {"run_dir": tmp_path_factory.mktemp("far")}}
    with (
        checked_daemon(tenants=tenants(folders)),
        checked_daemon(tenants=far) as there,
        there.connect() as owner,
    ):
        owned = owner.allocate(1 << 20)
        for name, size in ("red", 100), ("red", 1 << 20), ("blue", 7):
            with gpuferry.connect(folders[name]) as ferry:
                ferry.get(ferry.open(owned.share())[:size], ferry.allocate(size)).wait()
        served = {it.name: it.served_bytes for it in owner.status().tenants}
        assert served == {"red": 100 + (1 << 20), "default": 7}


def shares_of(pool, flows, turns=3000):
    """Bytes for each of (name, tenant, priority, window), which keep four windows waiting each."""
    moved = Counter()

    async def stream(name, transfer, size):
        while moved["turns"] < turns:
            async with pool.lend(transfer, size):
                moved.update({name: size * (moved["turns"] < turns), "turns": 1})
                await asyncio.sleep(0)
                await asyncio.sleep(0)

    async def run():
        async with asyncio.TaskGroup() as group:
            for name, share, priority, size in flows:
                transfer = Transfer({pb.PRIORITY_UNSPECIFIED: Flow(WEIGHTS[priority], share)})
                for _ in range(4):
                    group.create_task(stream(name, transfer, size))

    asyncio.run(run())
    return moved


@pytest.mark.parametrize(("items", "shared"), [(2, None), (64, 2)])
def test_weights_hold_whatever_a_tenants_clients_priorities_and_windows(items, shared, monkeypatch):
    monkeypatch.setattr("gpuferryd.core.transfers.pools.perf_counter", lambda: 1.0)
    heavy, light = FairShare(3), FairShare(1)
    crowd = [("light", light, pb.PRIORITY_HIGH, 4000)] * 5
    own = [
        (name, heavy, rank, 1000)
        for name, rank in (("high", pb.PRIORITY_HIGH), ("low", pb.PRIORITY_LOW))
    ]
    moved = shares_of(Pool(range(items), shared), own + crowd)
    assert (moved["high"] + moved["low"]) / moved["light"] == pytest.approx(3, rel=0.05)
    assert moved["high"] / moved["low"] == pytest.approx(16, rel=0.1)


def test_windows_that_were_stopped_while_waiting_are_not_held_against_their_client():
    async def run():
        pool, share, order = Pool([None]), FairShare(1), []
        ours, theirs = ({pb.PRIORITY_UNSPECIFIED: Flow(4, share)} for _ in range(2))

        async def window(name, transfer):
            async with pool.lend(transfer, 1000):
                order.append(name)

        async with pool.lend(Transfer(theirs), 1):
            doomed = Transfer(ours)
            backlog = asyncio.gather(
                *(window("", doomed) for _ in range(99)), return_exceptions=True
            )
            await asyncio.sleep(0)
            doomed.stop(gpuferry.Cancelled("enough"))
            await backlog
            rest = [window("theirs", Transfer(theirs)) for _ in range(50)]
            waiting = asyncio.gather(*rest, window("ours", Transfer(ours)))
            await asyncio.sleep(0)
        await waiting
        return order.index("ours")

    assert asyncio.run(run()) <= 1


def test_one_token_cannot_use_up_a_tenants_notifications(folders):
    with (
        checked_daemon(tenants=tenants(folders, unread_bytes=100_000)),
        gpuferry.connect(folders["red"]) as red,
    ):
        region = red.allocate(1)
        greedy, modest = (red.open(region.share()) for _ in range(2))
        with pytest.raises(gpuferry.LimitExceeded, match=r"a quarter of tenants\.red"):
            [greedy.notify(b"") for _ in range(1000)]
        modest.notify(b"heard")
        assert red.notifications()[-1] == b"heard"


@standin_only
def test_a_daemon_serves_its_tenants_by_weight(folders):
    with ExitStack() as stack:
        daemon = stack.enter_context(checked_daemon(tenants=tenants(folders, weight=3)))
        clients = [stack.enter_context(gpuferry.connect(folder)) for folder in folders.values()]
        regions = [client.allocate((2, 1 << 20), device="cuda:0") for client in clients]
        with fault(daemon, "slow"):
            with fault(daemon, "stall"):
                rounds = [
                    [client.put(it[0], it[1]) for client, it in zip(clients, regions, strict=True)]
                    for _ in range(90)
                ]
            rounds[-1][0].wait(60)
            assert 20 < sum(blue.done() for _, blue in rounds) < 50
        assert metric(daemon, "gpuferry_queue_seconds_sum", tenant="red") > 0
