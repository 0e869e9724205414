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
    # The buffers that a model makes for itself are kept too, and these flags size or shard them.
    settings = [model, model.multimodal_config, config.parallel_config, config.scheduler_config]
    settings += [config.attention_config, config.lora_config, config.speculative_config]
    factors = {
        "vllm": dataclasses.asdict(build_weight_cache_key(config, model)),
        # vLLM's key covers only the files' headers, which a model shares with its fine-tunes.
        "files": identities([*files, *_other_files(Path(model.model))]),
        "config": model.hf_config.to_dict(),
        "class": [model.runner_type, model.convert_type],
        "settings": [it and it.compile_factors() for it in settings],
        # Many of vLLM's variables choose kernels. Replicas on one machine must differ in ports.
        "variables": {k: v for k, v in envs.compile_factors().items() if not k.endswith("_PORT")},
        "device": device if device == "cpu" else torch.cuda.get_device_properties(device).uuid,
        "versions": [torch.__version__, gpuferry.__version__],
    }
    digest = hashlib.sha256(json.dumps(factors, sort_keys=True, default=str).encode())
    return f"vllm/{Path(model.model).name[:100]}/{digest.hexdigest()[:32]}"


def identities(files: Sequence[str]) -> list[tuple[str, int, int, int]]:
    """A copy or an archive can set the time of modification, but not that of the last change."""
    statuses = ((os.path.realpath(it), os.stat(it)) for it in files)
    return sorted((path, it.st_size, it.st_mtime_ns, it.st_ctime_ns) for path, it in statuses)


def _other_files(folder: Path) -> list[str]:
    """What vLLM may read without its loader, such as a quantiser's settings or the model's code."""
    patterns = ["*.json", "*.py"]
    if (folder / "modules.json").exists():  # Sentence Transformers has layers in subfolders.
        patterns += ["*/*.json", "*/*.safetensors", "*/*.bin"]
    return [str(it) for pattern in patterns for it in folder.glob(pattern) if it.is_file()]
