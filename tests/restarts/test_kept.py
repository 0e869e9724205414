"""Memory that has a name outlives its maker."""

import asyncio
import gc
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import gpuferry
from gpuferry._session import kept, registration
from tests.conftest import target
from tests.support.hardware import Memory, busy_stream, used_gpu_bytes
from tests.support.nodes import Restartable
from tests.support.processes import child, eventually, metric

SIZE = 4 << 20


def keep(ferry, name, content, device="cpu", ttl=None, size=SIZE):
    region = ferry.allocate_like({"w": np.empty(size, "uint8")}, device)
    region.write(content)
    region.keep(name, ttl)
    return region


def content_of(ferry, name):
    with ferry.kept(name) as region:
        return region.read(length=3)


def names(ferry):
    return [it.name for it in ferry.regions().regions if it.name]


def a_maker(run_dir, device, name, reconnect=0):
    embedding = np.empty((3, 1 << 20), "uint8")
    like = {"in": embedding, "empty": np.empty(0), "bias": np.empty(5, "int8"), "out": embedding}
    region = gpuferry.connect(run_dir, reconnect=reconnect).allocate_like(like, device)
    region.write(b"abc", "in")
    region.write(b"12345", "bias")
    if name:
        region.keep(name)
    print("filled")
    input()


def test_a_successor_and_a_replica_share_a_dead_makers_memory(node, device):
    with child(a_maker, node.run_dir, device, "model") as maker:
        assert maker.hear() == "filled"
    with node.connect() as successor, node.connect(carrier="grpc") as replica:
        eventually(lambda: len(successor.status().clients) == 2)
        first, second = successor.kept("model"), replica.kept("model")
        for region in first, second:
            assert [part.name for part in region.parts] == ["in", "empty", "bias", "out"]
            assert (region.read("out", length=3), region.read("bias")) == (b"abc", b"12345")
        # A view is the memory itself, and can be registered like any other array.
        view = first.arrays(lambda view: view)["bias"]
        made = Memory(0, device)
        made.address = view.described().address
        made.write(np.frombuffer(b"54", "uint8"))
        assert second.read("bias") == b"54345"
        theirs = successor.open(second.share(write=True))
        with pytest.raises(gpuferry.InvalidRequest, match="overlaps"):
            successor.put(first.part("bias")[:3], theirs.part("bias")[1:4]).wait()


def test_memory_goes_with_its_name_and_its_last_holder(node, device, carrier):
    def holdings():
        gc.collect()
        return ferry.status().mappings, psutil.Process(node.pid).num_fds(), used_gpu_bytes()

    with node.connect(carrier=carrier) as ferry:
        keep(ferry, "warm-up", b"abc", device).close()
        content_of(ferry, "warm-up")
        ferry.drop("warm-up")
        time.sleep(0.2)
        before = holdings()
        keep(ferry, "model", b"old", device).close()
        holder = ferry.kept("model")
        ferry.drop("model")
        for call in ferry.kept, ferry.drop:
            with pytest.raises(gpuferry.NotFound, match="nothing is kept as 'model'"):
                call("model")
        assert holder.read(length=3) == b"old"
        assert holdings()[0] == before[0] + 1
        holder.close()
        eventually(lambda: all(a <= b for a, b in zip(holdings(), before, strict=True)))


def test_a_maker_that_dies_before_keep_leaves_nothing(node, device):
    with node.connect() as ferry:
        before = ferry.status().mappings
        with child(a_maker, node.run_dir, device, "") as maker:
            assert maker.hear() == "filled"
            with pytest.raises(gpuferry.NotFound):
                ferry.kept("model")
        eventually(lambda: ferry.status().mappings == before)
        assert not ferry.regions().regions


def test_of_two_makers_at_once_one_has_the_name_and_both_their_memory(node):
    with node.connect() as one, node.connect() as two, ThreadPoolExecutor() as threads:
        for _ in range(10):
            made = list(threads.map(keep, (one, two), ["model"] * 2, (b"one", b"two")))
            assert content_of(one, "model") in (b"one", b"two")
            assert [region.read(length=3) for region in made] == [b"one", b"two"]
            for region in made:
                region.close()
        assert metric(node, "gpuferry_kept_regions") == 1
        assert metric(node, "gpuferry_kept_bytes") == SIZE


def test_a_ttl_counts_from_when_the_last_holder_leaves(node):
    with node.connect() as ferry:
        with keep(ferry, "model", b"abc", ttl=0.5):
            time.sleep(0.7)
            holder = ferry.kept("model")
        time.sleep(0.7)
        assert names(ferry) == ["model"]
        holder.close()
        eventually(lambda: not names(ferry))
        assert metric(node, "gpuferry_kept_bytes") == 0


def test_nobody_finds_it_before_the_callers_stream_has_filled_it(node):
    with node.connect() as ferry, ThreadPoolExecutor() as threads:
        region = ferry.allocate_like(np.empty(8), "cuda:0")
        with busy_stream() as (stream, finish):
            region.origins = ((0, stream),)
            keeping = threads.submit(region.keep, "model")
            time.sleep(0.3)
            assert not names(ferry)
            finish()
            keeping.result()
        assert names(ferry) == ["model"]


@pytest.mark.parametrize("name", ["", " a", "a\n", "\x1b[2J", "x" * 257, "\ud800", b"a", None])
def test_bad_names(ferry, name):
    region = ferry.allocate(1)
    for call in region.keep, ferry.kept, ferry.drop:
        with pytest.raises(gpuferry.InvalidRequest, match="name: "):
            call(name)


def allocates_and_keeps(run_dir, device):
    ferry = gpuferry.connect(run_dir)
    for name, size in ("a", 3), ("b", 4 << 20):
        region = ferry.allocate(size, device=device)
        region.write(name.encode() * 3)
        region.keep(name)
    print("kept")
    input()


def test_memory_from_allocate_can_be_kept(node, device):
    with child(allocates_and_keeps, node.run_dir, device) as maker:
        assert maker.hear() == "kept"
    with node.connect() as ferry:
        assert [content_of(ferry, name) for name in "ab"] == [b"aaa", b"bbb"]


def test_allocating_on_a_gpu_keeps_no_file_open(ferry):
    regions = [ferry.allocate(1 << 20, device="cuda:0")]
    before = psutil.Process().num_fds()
    regions += [ferry.allocate(1 << 20, device="cuda:0") for _ in range(20)]
    assert psutil.Process().num_fds() < before + 10


def test_what_cannot_be_kept(ferry):
    (closed := ferry.allocate(1)).close()
    small = [ferry.allocate(1, device="cuda:0") for _ in range(65)]
    for region, kind, message in (
        (ferry.register(np.zeros(1)), gpuferry.Unsupported, "only an allocated region"),
        (small[-1], gpuferry.Unsupported, "64 live regions.*use allocate_like"),
        (closed, gpuferry.NotFound, "closed"),
    ):
        with pytest.raises(kind, match=message):
            region.keep("model")
    with pytest.raises(gpuferry.InvalidRequest, match="ttl"):
        ferry.allocate(1).keep("model", ttl=-1)


def test_the_daemon_refuses_to_keep_memory_that_ends_with_its_owner(ferry):
    for array in np.zeros(1), Memory(8, "cuda:0").view(), Memory.chunked(1).view():
        made = registration.register(ferry._session, array)
        with pytest.raises(gpuferry.Unsupported, match="would end with its owner"):
            kept.keep(ferry._session, made.inbox.region, made.export, "model", None)


@pytest.mark.parametrize("budget", ["kept_bytes", "mapped_bytes"])
def test_names_belong_to_a_tenant_and_count_against_its_budget(tmp_path, budget):
    # An open region and the signal page count as mapped too.
    limit = SIZE * 3 // 2 + (budget == "mapped_bytes") * SIZE
    with (
        Restartable(tenants={"red": {"run_dir": tmp_path, budget: limit}}) as node,
        gpuferry.connect(tmp_path) as red,
        node.connect() as operator,
    ):
        keep(red, "model", b"one").close()
        for name, size in (
            ("second", SIZE),
            ("model", SIZE * 5 // 4 + (budget == "kept_bytes") * SIZE),
        ):
            with red.allocate(size) as region, pytest.raises(gpuferry.LimitExceeded, match=budget):
                region.keep(name)
        assert content_of(red, "model") == b"one"
        keep(red, "model", b"two").close()
        with pytest.raises(gpuferry.NotFound):
            operator.kept("model")
        keep(operator, "model", b"own")
        assert (content_of(red, "model"), names(red)) == (b"two", ["model"])
        assert [it.tenant for it in operator.regions().regions] == ["default", "red"]
        red.drop("model")
        keep(red, "second", b"fit")


def test_a_holder_carries_a_name_over_a_restart(node, device, how):
    with child(a_maker, node.run_dir, device, "model") as maker:
        assert maker.hear() == "filled"
    with node.connect() as holder, node.connect() as other:
        keep(holder, "no holder", b"").close()
        held = holder.kept("model"), other.kept("model")
        for _ in range(2):
            node.restart(how)
            assert content_of(other, "model") == b"abc"
            assert [region.read("bias") for region in held] == [b"12345"] * 2
            (listed,) = holder.regions().regions
            assert (listed.name, len(listed.holders)) == ("model", 2)


def test_a_name_that_was_dropped_or_replaced_does_not_come_back(node, how):
    with node.connect() as holder, node.connect(reconnect=0) as other:
        held = keep(holder, "dropped", b"old"), keep(holder, "replaced", b"old")
        other.drop("dropped")
        keep(other, "replaced", b"new")
        node.restart(how)
        assert names(holder) == []
        assert [region.read(length=3) for region in held] == [b"old"] * 2


@pytest.mark.parametrize("meanwhile", ["replaced", "dropped", "expired", "asked for"])
def test_a_holder_that_is_late(node, meanwhile):
    with (
        child(a_maker, node.run_dir, "cpu", "model", 60) as holder,
        node.connect() as ferry,
        ThreadPoolExecutor() as threads,
    ):
        assert holder.hear() == "filled"
        holder.send_signal(signal.SIGSTOP)
        node.restart(signal.SIGKILL)
        if meanwhile == "asked for":
            asking = threads.submit(content_of, ferry, "model")
            eventually(lambda: metric(node, "gpuferry_awaiting_owners"))
        elif meanwhile == "expired":
            keep(ferry, "model", b"new", ttl=0).close()
            eventually(lambda: not names(ferry))
        else:
            keep(ferry, "model", b"new")
        if meanwhile == "dropped":
            ferry.drop("model")
        holder.send_signal(signal.SIGCONT)
        if meanwhile == "asked for":
            assert asking.result() == b"abc"
            return
        eventually(lambda: any(it.parts == 4 for it in ferry.regions().regions))
        time.sleep(0.2)
        listed = [it.parts for it in ferry.regions().regions if it.name]
        assert listed == [1] * (meanwhile == "replaced")


def test_a_name_that_nobody_brings_back_is_not_found_however_short_the_timeout(node):
    with node.connect(timeout=2) as ferry:
        node.restart()
        with pytest.raises(gpuferry.NotFound):
            ferry.kept("model")


def test_a_drop_that_may_have_happened_at_a_kill_is_not_repeated(node, carrier):
    with node.connect(carrier=carrier) as ferry, ThreadPoolExecutor() as threads:
        os.kill(node.pid, signal.SIGSTOP)
        dropping = threads.submit(ferry.drop, "model")
        eventually(lambda: ferry._session.reconnecting._requests)
        node.restart(signal.SIGKILL)
        assert dropping.exception().outcome_unknown


def test_the_asyncio_client(node, carrier):
    async def main():
        async with gpuferry.aio.connect(target(node, carrier)) as ferry:
            async with await ferry.allocate_like([np.empty(2, "uint8")], "cuda:0") as region:
                await region.write(b"ok")
                await region.keep("model")
            assert await (await ferry.kept("model")).read() == b"ok"
            await ferry.drop("model")
            assert [it.name for it in (await ferry.regions()).regions] == [""]

    asyncio.run(main())


def test_the_commands(node):
    def command(*arguments):
        program = sys.executable, "-m", "gpuferry", *arguments, f"--target={node.run_dir}"
        wide = {**os.environ, "COLUMNS": "200"}
        return subprocess.run(program, capture_output=True, text=True, env=wide)

    name = "[red]llama/8b é"
    assert "No region" in command("regions").stdout
    with node.connect() as ferry:
        keep(ferry, name, b"", "cuda:0", ttl=3600).close()
        ferry.register(np.zeros(10, "uint8"))
        named, live = json.loads(command("regions", "--json").stdout)["regions"]
        gpu = ferry.status().gpus[0].uuid
        assert (named["name"], int(named["nbytes"]), named["devices"]) == (name, SIZE, [gpu])
        assert 0 < named["age"] < 600 < named["expires_in"]
        assert (named["holders"], len(live["holders"]), live["devices"]) == ([], 1, ["owner"])
        table = command("regions").stdout
        assert all(text in table for text in (name, "4.2 MB", gpu, "ends in", f"[{os.getpid()}]"))
        assert command("drop", name).returncode == 0
        again = command("drop", name)
        assert (again.returncode, "nothing is kept" in again.stderr) == (1, True)
