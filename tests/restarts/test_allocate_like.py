"""Regions with another's names, shapes and dtypes, and views of their parts."""

import gc

import numpy as np
import psutil
import pytest
import torch

import gpuferry
from tests.conftest import target
from tests.support.hardware import Memory, fault, noise, standin_only


def layout(region):
    return [(part.name, part.dtype, part.shape) for part in region.parts]


def tied_model(device):
    with torch.device(device):
        model = torch.nn.Sequential(torch.nn.Embedding(7, 3), torch.nn.Linear(3, 7))
        model.register_buffer("steps", torch.tensor(5))
        model.register_buffer("nothing", torch.zeros(0, 2))
    model[1].weight = model[0].weight
    return model.to(torch.bfloat16)


@pytest.mark.parametrize("where", ["meta", "cpu"])
def test_a_state_dict_with_or_without_memory(ferry, where):
    source = tied_model(where).state_dict()
    tensors = ferry.allocate_like(source).arrays(torch.from_dlpack)
    assert [(k, v.dtype, v.shape) for k, v in tensors.items()] == [
        (k, v.dtype, v.shape) for k, v in source.items()
    ]
    assert not any(tensor.any() for tensor in tensors.values())
    tensors["0.weight"].fill_(1)
    assert [name for name, it in tensors.items() if it.any()] == ["0.weight", "1.weight"]


def test_the_shapes_that_jax_infers(ferry):
    jax = pytest.importorskip("jax")
    region = ferry.allocate_like({"w": jax.ShapeDtypeStruct((2, 3), jax.numpy.bfloat16)})
    assert (layout(region), region.read()) == ([("w", "bfloat16", (2, 3))], bytes(12))


def test_a_region_or_a_token_gives_a_place_to_get_it(daemon, owner, carrier, device):
    model = tied_model("cpu").state_dict()
    owned = owner.register(model)
    with gpuferry.connect(target(daemon, carrier)) as ferry:
        theirs = ferry.open(owned.share())
        for source in owned, theirs:
            mine = ferry.allocate_like(source, device)
            assert (layout(mine), mine.ties) == (layout(owned), owned.ties)
            assert {part.device for part in mine.parts} == {device}
            ferry.get(theirs, mine).wait()
            assert mine.read("1.weight") == model["0.weight"].view(torch.uint8).numpy().tobytes()


def test_each_part_stays_on_its_device_unless_told_otherwise(ferry):
    made, plain = Memory(600, "cuda:0", seed=1), np.arange(6).reshape(2, 3).T
    source = ferry.register([made.view(), plain])
    mine = ferry.allocate_like([made.view(), plain])
    assert [part.device for part in mine.parts] == ["cuda:0", "cpu"]
    ferry.put(source, mine).wait()
    assert mine.read(0) == noise(600, 1).tobytes()
    assert np.array_equal(np.asarray(mine.arrays(lambda view: view)[1]), plain)


def test_views_outlive_their_region(ferry):
    with ferry.allocate_like([np.empty(3), np.empty((2, 2), "int8")]) as region:
        first, second = region.arrays()
        region.write(b"\1\2\3\4", part=1)
    del region
    gc.collect()
    assert (first.tolist(), second.tolist()) == ([0, 0, 0], [[1, 2], [3, 4]])
    assert [it.shape for it in ferry.allocate((2, 5)).arrays()] == [(2, 5)]


def test_what_cannot_be_done_is_named(ferry):
    region = ferry.allocate_like({"a": np.empty(1), "b": np.empty(1)})
    for kind, message, call in (
        (gpuferry.Unsupported, "2 parts.*arrays", lambda: np.asarray(region)),
        (gpuferry.Unsupported, "allocated", ferry.register(np.zeros(1)).arrays),
        (gpuferry.InvalidRequest, "not a selection", lambda: ferry.allocate_like(region[0])),
        (gpuferry.InvalidRequest, "part 'a'.*not an array", lambda: ferry.allocate_like({"a": 1})),
        (gpuferry.InvalidRequest, "device", lambda: ferry.allocate_like(region, "tpu")),
        (gpuferry.LimitExceeded, "no room", lambda: ferry.allocate_like(huge, "cuda:0")),
    ):
        huge = torch.empty(1 << 45, device="meta")
        with pytest.raises(kind, match=message):
            call()


@standin_only
def test_a_driver_that_cannot_keep_memory_still_allocates_it(ferry):
    with fault(psutil.Process(), "no-vmm"):
        region = ferry.allocate_like(np.empty(4), "cuda:0")
        assert region.read() == bytes(32)
        with pytest.raises(gpuferry.Unsupported, match="driver cannot hold memory"):
            region.keep("weights")
