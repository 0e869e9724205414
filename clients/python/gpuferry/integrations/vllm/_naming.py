"""Name a rank's kept weights after everything that decides their bytes."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.model_loader.weight_cache.utils import build_weight_cache_key

import gpuferry


def kept_name(config: VllmConfig, files: Sequence[str], device: str) -> str:
    """Call this before loading, which changes some configurations."""
    model = config.model_config
    factors = {
        "vllm": dataclasses.asdict(build_weight_cache_key(config, model)),
        # vLLM's key covers only the files' headers, which a model shares with its fine-tunes.
        "files": sorted(map(_identity, files)),
        "config": model.hf_config.to_dict(),
        "class": [model.model_impl, model.runner_type, model.convert_type],
        # Rotary tables depend on the length, and padding on LoRA.
        "length": model.max_model_len,
        "lora": config.lora_config and config.lora_config.compile_factors(),
        "attention": config.attention_config.backend,
        # Many of vLLM's variables choose kernels. Replicas on one machine must differ in ports.
        "variables": {k: v for k, v in envs.compile_factors().items() if not k.endswith("_PORT")},
        "device": device if device == "cpu" else torch.cuda.get_device_properties(device).uuid,
        "versions": [torch.__version__, gpuferry.__version__],
    }
    digest = hashlib.sha256(json.dumps(factors, sort_keys=True, default=str).encode())
    return f"vllm/{Path(model.model).name[:100]}/{digest.hexdigest()[:32]}"


def _identity(file: str) -> tuple[str, int, int]:
    status = os.stat(file)
    return os.path.realpath(file), status.st_size, status.st_mtime_ns
