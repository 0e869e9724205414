"""Any boxes that cover a tensor become any others, and anything else is refused by name."""

import asyncio
import os
from itertools import pairwise, product
from random import Random

import numpy as np
import pytest
import torch

import gpuferry
from gpuferry.weights import Publisher, Shard, Subscriber, _snapshots, aio
from tests.conftest import target
from tests.support.checkpoints import every_kind, raw
from tests.support.hardware import Memory, noise, real_gpu_only
from tests.support.processes import child


def update(publishers, subscribers, version=1):
    for it in publishers:
        it.publish(version)
    assert [(it.wait(30), it.apply()) for it in subscribers] == [(version,) * 2] * len(subscribers)


def test_uneven_rows_become_columns_and_a_fused_qkv(publish_from, subscribe):
    full = {name: torch.randn(rows, 64) for name, rows in (("q", 50), ("k", 10), ("o", 2))}
    publishers = []
    for rank in range(3):
        steps = {name: -(-len(it) // 3) for name, it in full.items()}
        rows = {n: Shard(full[n][rank * s : rank * s + s], (rank * s, 0)) for n, s in steps.items()}
        publishers.append(publish_from({**rows, "norm": full["o"][0]}, dtype="bfloat16"))
    tokens, ranks, subscribers = [it.token for it in publishers], [], []
    for rank in range(2):
        qkv, o, norm = (torch.zeros(it, dtype=torch.bfloat16) for it in ((30, 64), (2, 32), 64))
        q, k = Shard(qkv[:25], (25 * rank, 0)), Shard(qkv[25:], (5 * rank, 0))
        tensors = {"q": q, "k": k, "o": Shard(o, (0, 32 * rank)), "norm": norm}
        subscribers.append(subscribe(tokens[:: 1 if rank else -1], tensors))
        ranks.append((qkv, o, norm))
    update(publishers, subscribers)
    q, k, o = (it.bfloat16() for it in full.values())
    for rank, found in enumerate(ranks):
        expected = torch.cat([q.chunk(2)[rank], k.chunk(2)[rank]]), o.chunk(2, 1)[rank], o[0]
        assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("seed", range(3))
def test_random_boxes(publish_from, subscribe, seed):
    random, shares, wanted, expected = Random(seed), [{} for _ in range(8)], {}, {}
    for name in map(str, range(25)):
        shape = [random.randint(1, 12) for _ in range(random.randint(0, 3))]
        full = noise(4 * int(np.prod(shape)), int(name)).view("int32").reshape(shape)
        cuts = [pairwise([0, random.randint(0, n), n]) for n in shape]
        for share, box in zip(random.sample(shares, 8), product(*cuts), strict=False):
            index = (*(slice(*it) for it in box), ...)
            share[name] = Shard(full[index], [start for start, _ in box])
        box = [sorted(random.choices(range(n + 1), k=2)) for n in shape]
        expected[name] = full[*(slice(*it) for it in box), ...]
        array = np.zeros(expected[name].shape, "int32", order=random.choice("CF"))
        wanted[name] = Shard(array, [start for start, _ in box])
    publishers = [publish_from(share) for share in shares]
    update(publishers, [subscribe([it.token for it in publishers], wanted)])
    assert all(np.array_equal(wanted[name].array, it) for name, it in expected.items())


@pytest.mark.parametrize("snapshot", ["cpu", "cuda:0"])
def test_every_kind_of_tensor_whole_and_one_by_one(publish_from, subscribe, snapshot, device):
    tensors = every_kind()
    model = {name: torch.empty_like(it) for name, it in tensors.items()}
    publisher = publish_from(tensors, device=snapshot)
    loader = subscribe(publisher.token, device=device)
    update([publisher], [subscribe(publisher.token, model, device)])
    assert raw(model) == raw(tensors)
    assert loader.wait(30) == 1
    found, addresses = {}, set()
    for name, tensor in loader.tensors(torch.from_dlpack, "cpu"):
        assert (tensor.dtype, tensor.shape) == (tensors[name].dtype, tensors[name].shape)
        found |= raw({name: tensor})
        addresses.add(tensor.data_ptr() if tensor.numel() else None)
    assert found == raw(tensors)
    assert len(addresses - {None}) == 1


def test_one_by_one_on_a_gpu_takes_the_memory_of_the_largest(owner, publish_from, subscribe):
    tensors = {str(n): noise(n << 18, n) for n in (1, 3, 2)}
    loader = subscribe((publisher := publish_from(tensors)).token)
    publisher.publish(1)
    loader.wait(30)
    found, buffers = {}, set()
    for name, view in loader.tensors(lambda view: view, "cuda:0"):
        with owner.register(view) as region:
            assert region.parts[0].device == "cuda:0"
            found[name] = region.read()
        buffers.add(view.buffer)
    assert found == {name: it.tobytes() for name, it in tensors.items()}
    assert [it.size <= 2 << 20 for it in buffers] == [True]  # A GPU rounds it up to that.


def test_arrays_on_a_gpu(publish_from, subscribe, device):
    trained, served = Memory(3 << 20, "cuda:0", seed=1), Memory(3 << 20, "cuda:0")
    publisher = publish_from({"w": trained.view((1024, 3072))}, device=device)
    update([publisher], [subscribe(publisher.token, {"w": served.view((1024, 3072))})])
    assert np.array_equal(served.read(), trained.read())


def test_only_wide_floats_are_cast(publish_from, subscribe, device, monkeypatch):
    monkeypatch.setattr(_snapshots, "_SCRATCH_BYTES", 1 << 16)
    tensors = {"w": torch.randn(900, 300).T, "s": torch.tensor(0.1), "steps": torch.arange(3)}
    tensors["scale"] = torch.ones(2).to(torch.float8_e4m3fn)
    expected = tensors | {name: tensors[name].half() for name in "ws"}
    model = {name: torch.empty_like(it) for name, it in expected.items()}
    publisher = publish_from(tensors, dtype=torch.float16, device=device)
    update([publisher], [subscribe(publisher.token, model)])
    assert raw(model) == raw(expected)


def test_a_cast_by_name(publish_from, subscribe):
    model = {"w": np.zeros(2, "float16"), "bias": np.zeros(2)}
    publisher = publish_from(
        dict.fromkeys(["w"], np.ones(2)) | {"bias": np.full(2, 0.1)}, {"w": "float16"}
    )
    update([publisher], [subscribe(publisher.token, model)])
    assert (model["w"].tolist(), model["bias"].tolist()) == ([1, 1], [0.1, 0.1])


@real_gpu_only
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_it_follows_the_current_streams(publish_from, subscribe, device, dtype):
    trained = torch.zeros(9000, 8192, device="cuda")
    served = torch.zeros_like(trained, dtype=dtype)
    publisher = publish_from({"w": trained}, dtype, device)
    subscriber = subscribe(publisher.token, {"w": served}, device)
    torch.cuda.synchronize()
    for version in 1, 2, 3:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            trained.fill_(version)
            publisher.publish(version)
        trained.fill_(-1)
        subscriber.wait(30)
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            served.fill_(-2)
            subscriber.apply()
        torch.cuda.synchronize()
        assert (served == version).all()


@real_gpu_only
def test_asyncio_follows_the_current_streams(daemon, far_daemon, device):
    trained, served = (torch.zeros(1000, 1024, device="cuda") for _ in range(2))

    async def main():
        async with (
            gpuferry.aio.connect(daemon.run_dir) as ferry,
            gpuferry.aio.connect(far_daemon.run_dir) as far,
            aio.Publisher(ferry, {"w": trained}, device=device) as publisher,
            aio.Subscriber(far, publisher.token, {"w": served}, device) as subscriber,
        ):
            for version in 1, 2, 3:
                with torch.cuda.stream(torch.cuda.Stream()):
                    torch.cuda._sleep(100_000_000)
                    trained.fill_(version)
                    await publisher.publish(version)
                await subscriber.wait(30)
                with torch.cuda.stream(torch.cuda.Stream()):
                    torch.cuda._sleep(100_000_000)
                    served.fill_(-2)
                    await subscriber.apply()
                torch.cuda.synchronize()
                assert (served == version).all()

    asyncio.run(main())


@real_gpu_only
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_cupy_arrays(publish_from, subscribe, device, dtype):
    cupy = pytest.importorskip("cupy")
    values = noise((300, 512), 1).astype("float32")
    trained, served = cupy.asarray(values), cupy.zeros((300, 256), dtype)
    publisher = publish_from({"w": trained}, dtype, device)
    subscriber = subscribe(publisher.token, {"w": Shard(served, (0, 256))}, device)
    cupy.cuda.Device().synchronize()
    for version in 1, 2, 3:
        with cupy.cuda.Stream(non_blocking=True):
            trained += 1
            update([publisher], [subscriber], version)
            assert np.array_equal(served.get(), values[:, 256:] + version)


def test_tied_tensors_are_held_once_and_one_name_is_enough(ferry, publish_from, subscribe):
    weight, tied, untied = (
        np.ones(1 << 20, "uint8"),
        np.zeros(1 << 20, "uint8"),
        np.zeros((2, 1 << 20), "uint8"),
    )
    publisher = publish_from({"embed": weight, "head": weight})
    assert (
        max(it.nbytes for it in ferry.regions().regions if it.name.startswith("weights/"))
        == 1 << 20
    )
    models = {"output": tied, "embed": tied}, {"embed": untied[0], "head": untied[1]}
    update([publisher], [subscribe(publisher.token, it) for it in models])
    assert tied.all()
    assert untied.all()


def test_a_tie_that_the_publisher_lacks_is_logged(publish_from, subscribe, caplog):
    publisher, tied = publish_from({"embed": np.ones(2), "head": np.zeros(2)}), np.zeros(2)
    update([publisher], [subscribe(publisher.token, {"embed": tied, "head": tied})])
    assert tied.all()
    assert "'head' is tied to 'embed' here, but not in the publishers" in caplog.text


def rows(first, end, dtype="float32"):
    return Shard(np.zeros((end - first, 4), dtype), (first, 0))


@pytest.mark.parametrize(
    ("published", "wanted", "cause"),
    [
        ([rows(0, 2), rows(3, 6)], rows(0, 2), r"there is a gap; no publisher has 4 elements"),
        ([rows(0, 4), rows(3, 6)], rows(0, 2), r"\[[03]:[46], 0:4\] overlap, but are not the same"),
        ([rows(0, 2), rows(2, 4, "int8")], rows(0, 2), "disagree on its dtype: float32 and int8"),
        ([np.zeros((2, 4)), np.zeros((3, 4))], rows(0, 2), "disagree on its shape"),
        ([rows(0, 2).array, rows(2, 4)], rows(0, 2), r"\[2:4, 0:4\] is outside \(2, 4\)"),
        ([rows(0, 2)], rows(0, 2, "float16"), "published as float32, but is float16 here"),
        ([Shard(rows(0, 2).array, (0, 0), (3, 4))], rows(0, 2), "there is a gap"),
        ([rows(0, 2)], rows(1, 3), r"so it has no \[1:3, 0:4\]"),
        ([rows(0, 4)], rows(0, 2).array, r"shape \(4, 4\), but has \(2, 4\) here"),
        ([rows(0, 2)], Shard(np.zeros(2), (0, 0)), "must be 1 integers"),
        ([rows(0, 2)], Shard(np.zeros(2), (-1,)), "none of them negative"),
    ],
)
def test_boxes_that_do_not_fit(ferry, publish_from, published, wanted, cause):
    tokens = [publish_from({"w": it}).token for it in published]
    with pytest.raises(gpuferry.InvalidRequest, match=f"tensor 'w': .*{cause}"):
        Subscriber(ferry, tokens, {"w": wanted})


def test_other_mistakes(daemon, ferry, publish_from):
    one = np.ones(2)
    token = publish_from({"model.w": one}).token
    for make, cause in (
        (lambda: Subscriber(ferry, token, {"w": one}), "has 'w' .1 of 1 .*do have 'model.w'"),
        (lambda: Subscriber(ferry, []), "tokens: needs those of all"),
        (lambda: Subscriber(ferry, [token, ferry.allocate(1).share()]), r"\[1\]: is not the token"),
        (lambda: Subscriber(ferry, token, device="tpu"), "device: 'tpu'"),
        (lambda: Publisher(ferry, [one]), "must be a dict"),
        (lambda: Publisher(ferry, {"w": "text"}), "'w': a str is not an array"),
        (lambda: Publisher(ferry, {"w": one}, "int8"), "dtype: int8 is not one of"),
        (lambda: Publisher(ferry, {"w": one}, {"v": "float16"}), "there is no tensor 'v'"),
        (lambda: Publisher(ferry, {"w": one}, "bfloat16"), "'w': numpy cannot view"),
    ):
        with pytest.raises(gpuferry.Error, match=cause):
            make()
    refused = pytest.raises(gpuferry.Unsupported, match="gRPC cannot carry")
    with gpuferry.connect(target(daemon, "grpc")) as far, refused:
        Subscriber(far, token)


def fsdp_rank(run_dir, rank, store):
    import torch
    from torch import distributed
    from torch.distributed import fsdp, tensor
    from torch.distributed.tensor import parallel

    from gpuferry.weights import Publisher, Subscriber

    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=4)
    mesh = distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(*it) for it in ((5, 12), (12, 7), (7, 1))))
    full = {name: it.clone() for name, it in model.state_dict().items()}
    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    fsdp.fully_shard(parallel.parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])
    placements = tensor.Replicate(), tensor.Shard(-1)
    mine = {n: tensor.distribute_tensor(it * 0, mesh, placements) for n, it in full.items()}
    with gpuferry.connect(run_dir) as ferry, Publisher(ferry, model.state_dict()) as publisher:
        distributed.all_gather_object(tokens := [None] * 4, publisher.token)
        with Subscriber(ferry, tokens, mine) as subscriber:
            publisher.publish(1)
            subscriber.wait(60)
            subscriber.apply()
        print(all([torch.equal(mine[n].full_tensor(), it) for n, it in full.items()]))  # noqa: C419
        partial = tensor.DTensor.from_local(torch.ones(2), mesh["tp"], [tensor.Partial()])
        with pytest.raises(gpuferry.Unsupported, match=r"'sum': with Partial.*redistribute"):
            Publisher(ferry, {"sum": partial})
        print("refused")
        distributed.barrier()
    os._exit(0)


@pytest.mark.slow
def test_fsdp_over_tensor_parallelism_to_other_dtensors(daemon, stack, tmp_path):
    env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    arguments = [(daemon.run_dir, rank, str(tmp_path / "store")) for rank in range(4)]
    ranks = [stack.enter_context(child(fsdp_rank, *it, env=env)) for it in arguments]
    assert [(it.hear(), it.hear()) for it in ranks] == [("True", "refused")] * 4
