"""What the `safetensors` library and Hugging Face write is read exactly."""

import asyncio
import json

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file as save_arrays
from safetensors.torch import load_file, save_file

import gpuferry
from tests.conftest import target
from tests.support.checkpoints import contents, every_kind, raw, write_file
from tests.support.hardware import memory, noise, real_gpu_only
from tests.support.nodes import Restartable


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_every_kind_of_tensor(ferry, owner, device, path):
    save_file(tensors := every_kind(), path, {"step": "7", "ключ": "значение"})
    checkpoint = ferry.open_checkpoint(path)
    assert checkpoint.metadata == {"step": "7", "ключ": "значение"}
    assert {it.name: (it.dtype, it.shape) for it in checkpoint.parts} == {
        name: (str(it.dtype).removeprefix("torch."), it.shape) for name, it in tensors.items()
    }
    pushed, pulled = (owner.allocate_like(tensors, device) for _ in range(2))
    receipt = ferry.put(checkpoint, pushed.share(write=True)).wait()
    assert receipt.nbytes == sum(it.nbytes for it in tensors.values())
    owner.get(checkpoint.share(), pulled).wait()
    assert contents(pushed) == contents(pulled) == contents(checkpoint) == raw(tensors)


@pytest.mark.parametrize("kind", ["cpu", "cuda:0", "plain", "private"])
@pytest.mark.parametrize(
    "index",
    [np.s_[:], np.s_[700:1400], np.s_[:, 3000:9000], np.s_[:, 5:6], np.s_[[9, 3, 2000], ::3]],
    ids=["all", "rows", "columns", "column", "picked"],
)
def test_slices_that_span_several_buffers(ferry, owner, kind, index, path):
    weight = noise(2100 * 17000, 1).reshape(2100, 17000)
    save_arrays({"before": np.ones(3, "uint8"), "w": weight}, path)
    into = memory(kind, weight[index].size)
    theirs = owner.open(ferry.open_checkpoint(path).share())
    owner.get(theirs["w"][index], owner.register(into.view(weight[index].shape))).wait()
    assert np.array_equal(into.read(), weight[index].ravel())


def test_into_a_transposed_weight(ferry, owner, path):
    weight = noise(600 * 1400, 2).view("float16").reshape(600, 700)
    save_arrays({"w": weight}, path)
    into = np.zeros((700, 600), "float16")
    owner.get(ferry.open_checkpoint(path).share(), owner.register({"w": into.T})).wait()
    assert into.T.tobytes() == weight.tobytes()


def test_offsets_that_are_not_aligned(ferry, device, path):
    entries = {"a": ("U8", [3], 0, 3), "b": ("F32", [5], 3, 23), "c": ("F6_E2M3", [4], 23, 26)}
    write_file(path, entries, data := noise(26, 3).tobytes(), padding=3)
    loaded = ferry.allocate_like(checkpoint := ferry.open_checkpoint(path), device)
    ferry.put(checkpoint, loaded).wait()
    assert contents(loaded) == {"a": data[:3], "b": data[3:23], "c": data[23:]}


def test_a_file_with_no_tensors(ferry, path):
    save_file({}, path, {"k": "v"})
    checkpoint = ferry.open_checkpoint(path)
    assert (checkpoint.parts, checkpoint.metadata) == ((), {"k": "v"})


def test_it_cannot_be_written(ferry, owner, path):
    save_arrays({"w": np.zeros(4, "uint8")}, path)
    checkpoint, before = ferry.open_checkpoint(path), path.read_bytes()
    ones = {"w": np.ones(4, "uint8")}
    for attempt in (
        lambda: ferry.put(ferry.register(ones), checkpoint).wait(),
        lambda: owner.put(owner.register(ones), checkpoint.share(write=True)).wait(),
        lambda: checkpoint.write(b"x"),
    ):
        with pytest.raises(gpuferry.Error, match="read-only"):
            attempt()
    assert path.read_bytes() == before


def test_names_that_only_one_side_has(ferry, owner, path):
    save_arrays({"both": np.full(4, 7, "uint8"), "saved": np.ones(2, "uint8")}, path)
    model = {"both": np.zeros(4, "uint8"), "buffer": np.zeros(2, "uint8")}
    token, mine = ferry.open_checkpoint(path).share(), owner.register(model)
    with pytest.raises(gpuferry.InvalidRequest, match=r"named 'buffer'.*named 'saved'"):
        owner.get(token, mine).wait()
    assert not model["both"].any()
    assert owner.get(token, mine, missing="skip").wait().skipped == ("saved", "buffer")
    assert (model["both"].tolist(), model["buffer"].tolist()) == ([7] * 4, [0, 0])
    with pytest.raises(gpuferry.InvalidRequest, match="missing: 'ignore' is not"):
        owner.get(token, mine, missing="ignore")


def test_skipping_over_each_carrier_and_when_prepared(daemon, carrier):
    with gpuferry.connect(target(daemon, carrier)) as ferry:
        some, more = (ferry.allocate_like(dict.fromkeys(it, np.zeros(0))) for it in ("a", "ab"))
        prepared = ferry.prepare_put(some, more, missing="skip")
        assert [prepared.start().wait().skipped for _ in range(2)] == [("b",)] * 2


def test_shards_with_an_index_and_tied_weights_saved_once(ferry, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=48, vocab_size=300)
    saved, loaded = (transformers.GPT2LMHeadModel(config) for _ in range(2))
    saved.save_pretrained(tmp_path, max_shard_size="100KB")
    checkpoint = ferry.open_checkpoint(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert len(checkpoint.parts) == len(saved.state_dict()) - 1
    assert ferry.put(checkpoint, ferry.register(loaded.state_dict())).wait().skipped == ()
    assert raw(loaded.state_dict()) == raw(saved.state_dict())
    (tmp_path / "model.safetensors.index.json").unlink()
    assert contents(ferry.open_checkpoint(tmp_path)) == contents(checkpoint)


@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"]
)
def test_a_model_in_the_hubs_cache(ferry, name):
    folder = pytest.importorskip("huggingface_hub").snapshot_download(
        name, allow_patterns="model.safetensors"
    )
    loaded = ferry.allocate_like(checkpoint := ferry.open_checkpoint(folder))
    ferry.put(checkpoint, loaded).wait()
    expected, found = load_file(f"{folder}/model.safetensors"), loaded.arrays(torch.from_dlpack)
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name], tensor) for name, tensor in expected.items())


def test_an_index_as_an_editor_saves_it(ferry, tmp_path):
    save_arrays({"w": np.ones(2, "uint8")}, tmp_path / "a.safetensors")
    save_arrays({"w": np.zeros(2, "uint8"), "v": np.ones(1, "uint8")}, tmp_path / "b.safetensors")
    text = json.dumps({"weight_map": {"w": "a.safetensors", "v": "b.safetensors"}}, indent=2)
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        (tmp_path / "unet.safetensors.index.json").write_text(text, encoding, newline="\r\n")
        assert contents(ferry.open_checkpoint(tmp_path)) == {"w": b"\1\1", "v": b"\1"}


@real_gpu_only
def test_a_ranks_slices_into_a_models_own_tensors(ferry, path):
    weight = torch.randn(4096, 8192).bfloat16()
    save_file({"w": weight}, path)
    rows, columns = (torch.zeros_like(it, device="cuda") for it in (weight[:512], weight[:, :512]))
    saved, mine = ferry.open_checkpoint(path)["w"], ferry.register([rows, columns])
    ferry.put([saved[512:1024], saved[:, 512:1024]], [mine.part(0), mine.part(1)]).wait()
    assert torch.equal(rows.cpu(), weight[512:1024])
    assert torch.equal(columns.cpu(), weight[:, 512:1024])


def test_it_outlives_the_daemon_and_its_own_name(path):
    save_arrays({"w": np.arange(4, dtype="uint8")}, path)
    with Restartable() as node, node.connect() as ferry:
        checkpoint = ferry.open_checkpoint(path)
        path.unlink()
        node.restart()
        assert checkpoint.read("w") == bytes(range(4))


def test_the_asyncio_client(daemon, path, tmp_path):
    save_file(tensors := every_kind(), path)

    async def main():
        async with gpuferry.aio.connect(daemon.run_dir) as ferry:
            loaded = await ferry.allocate_like(checkpoint := await ferry.open_checkpoint(path))
            await ferry.put(checkpoint, loaded)
            await ferry.save_checkpoint(loaded, tmp_path / "again.safetensors")

    asyncio.run(main())
    assert raw(load_file(tmp_path / "again.safetensors")) == raw(tensors)


def test_grpc_cannot_open_a_file_but_can_read_one_by_token(daemon, ferry, path):
    save_arrays({"w": np.arange(4, dtype="uint8")}, path)
    with gpuferry.connect(target(daemon, "grpc")) as far:
        with pytest.raises(gpuferry.Unsupported, match="gRPC cannot carry"):
            far.open_checkpoint(path)
        mine = far.allocate_like(theirs := far.open(ferry.open_checkpoint(path).share()))
        far.get(theirs, mine).wait()
        assert mine.read("w") == bytes(range(4))


def test_both_names_of_a_tie_are_refused_unless_one_is_skipped(ferry, path):
    save_arrays({"embed": np.ones(4, "uint8"), "head": np.ones(4, "uint8")}, path)
    checkpoint, tied = ferry.open_checkpoint(path), np.zeros(4, "uint8")
    with pytest.raises(gpuferry.InvalidRequest, match=r"'embed' and .*'head' share memory"):
        ferry.put(checkpoint, ferry.register({"embed": tied, "head": tied})).wait()
    receipt = ferry.put(checkpoint, ferry.register({"embed": tied}), missing="skip").wait()
    assert (receipt.skipped, tied.all()) == (("head",), True)


def test_a_load_cannot_be_direct_and_nothing_can_follow_a_save(ferry, path):
    (saving := ferry.save_checkpoint(mine := ferry.allocate_like({"w": np.ones(4)}), path)).wait()
    with pytest.raises(gpuferry.Unsupported, match="direct: "):
        ferry.put(ferry.open_checkpoint(path), mine, direct=True).wait()
    with pytest.raises(gpuferry.InvalidRequest, match="after: cannot name a save_checkpoint"):
        ferry.put(mine, ferry.allocate_like(mine), after=[saving])
