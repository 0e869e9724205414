"""Store a processed model in one region, and build a model over such a region.

The region has a part for each storage, so that views and ties survive, and a manifest in JSON.
"""

import dataclasses
import json
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator
from vllm.model_executor.model_loader.utils import build_model_from_processed_weights
from vllm.model_executor.model_loader.weight_cache.utils import collect_tensors
from vllm.model_executor.model_loader.weight_cache.weight_seed.utils import (
    build_manifest,
    rebuild_tensors,
)

from gpuferry import Client, Region, Unsupported


class _ReloadGuard(nn.Module, WeightReloadValidator):
    """vLLM asks each such module of a model before it overwrites the weights."""

    def validate_weight_reload(self) -> None:
        raise Unsupported("kept weights are shared with other servers, and cannot be reloaded")


def store(ferry: Client, model: nn.Module, scalars: dict[str, Any]) -> Region:
    """`scalars` are the attributes that loading has set, by their paths in the model."""
    tensors, kinds, aliases = collect_tensors(model)
    layout, storages = build_manifest(tensors, kinds)
    manifest = json.dumps({"layout": layout, "aliases": aliases, "scalars": scalars})
    parts = {
        str(number): torch.empty(0, dtype=torch.uint8, device=it.device).set_(it)
        for number, it in enumerate(storages)
    }
    parts["manifest"] = torch.frombuffer(bytearray(manifest.encode()), dtype=torch.uint8)
    region = ferry.allocate_like(parts)
    for name, part in region.arrays(torch.from_dlpack).items():
        part.copy_(parts[name])
    return region


def build(region: Region, config: VllmConfig, prefix: str, device: str) -> nn.Module:
    """A model whose parameters are views of the region.

    Its buffers are copies, since some models use theirs as caches or scratch space as they run.
    """
    parts = region.arrays(torch.from_dlpack)
    manifest = json.loads(parts.pop("manifest").numpy().tobytes())
    shared = {it["storage"] for it in manifest["layout"]["tensors"].values() if it["is_param"]}
    storages = [it if int(number) in shared else it.clone() for number, it in parts.items()]
    model = build_model_from_processed_weights(
        config,
        config.model_config,
        prefix,
        rebuild_tensors(manifest["layout"], storages),
        manifest["layout"],
        manifest["aliases"],
        attrs={},
        # Given a device with no index, vLLM asks for the current GPU, even where there is none.
        load_config=dataclasses.replace(
            config.load_config, device="cpu:0" if device == "cpu" else device
        ),
    )
    for path, value in manifest["scalars"].items():
        module, _, name = path.rpartition(".")
        setattr(model.get_submodule(module), name, value)
    model.add_module("gpuferry_reload_guard", _ReloadGuard())
    return model
