"""The load format `gpuferry`."""

import dataclasses
import gc
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pydantic
import torch
from torch import nn
from vllm.compilation.wrapper import remove_bytecode_hooks
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader import DefaultModelLoader, bind_model_loader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight
from vllm.model_executor.model_loader.weight_cache.protocol import check_ipc_quant_support
from vllm.platforms import current_platform

import gpuferry
from gpuferry import Client, NotFound, Unsupported
from gpuferry.integrations.vllm import _kept
from gpuferry.integrations.vllm._comparing import BeforeLoading
from gpuferry.integrations.vllm._naming import identities, kept_name
from gpuferry.integrations.vllm._reading import Tensors, read_tensors

# vLLM shows only the loggers below its own.
log = init_logger("vllm.gpuferry")


class Options(pydantic.BaseModel, extra="forbid", strict=True, title="gpuferry's loader"):
    """What `--model-loader-extra-config` takes."""

    keep: bool = False
    ttl: pydantic.PositiveFloat | None = 600


class Loader(DefaultModelLoader):
    """Finds a checkpoint as vLLM's own loader does, and has the daemon read it.

    The client that holds kept weights lasts as long as the model.
    """

    def __init__(self, load_config: LoadConfig) -> None:
        self._options = Options.model_validate(load_config.model_loader_extra_config)
        super().__init__(
            dataclasses.replace(load_config, load_format="auto", model_loader_extra_config={})
        )
        self._files_read: set[str] = set()
        self._is_keeping = False

    @property
    def _device(self) -> str:
        if self.load_config.device == "cpu" or not current_platform.is_cuda_alike():
            return "cpu"
        return f"cuda:{torch.accelerator.current_device_index()}"

    def _files(self, source: DefaultModelLoader.Source) -> list[str]:
        path, patterns = source.model_or_path, source.allow_patterns_overrides
        _, files, are_safetensors, _ = self._prepare_weights(
            path, source.subfolder, source.revision, source.fall_back_to_pt, patterns
        )
        if not are_safetensors:
            raise Unsupported(f"{path}: the load format gpuferry reads only safetensors")
        return sorted(files)

    def _get_weights_iterator(self, source: DefaultModelLoader.Source) -> Tensors:
        if self.load_config.safetensors_load_strategy == "torchao":
            raise Unsupported(f"{source.model_or_path}: gpuferry cannot load torchao's tensors")
        files = self._files(source)
        if not self._files_read:  # vLLM logs how long the load has taken since then.
            self.counter_before_loading_weights = time.perf_counter()
        self._files_read.update(files)

        def is_wanted(name: str) -> bool:
            return not should_skip_weight(name, self.local_expert_ids)

        with gpuferry.connect(name="vllm loader") as ferry:
            for name, tensor in read_tensors(ferry, files, self._device, is_wanted):
                yield source.prefix + name, tensor

    def _name_and_files(self, config: VllmConfig) -> tuple[str, list[str]]:
        _refuse_writers(config)
        files = self._files(self.Source(config.model_config.model, config.model_config.revision))
        return kept_name(config, files, self._device), files

    def get_external_weight_memory(self, vllm_config: VllmConfig) -> int:
        """Weights that are kept already count against `--gpu-memory-utilization`."""
        if not self._options.keep:
            return 0
        name, _ = self._name_and_files(vllm_config)
        with gpuferry.connect(name="vllm loader") as ferry:
            return next((it.nbytes for it in ferry.regions().regions if it.name == name), 0)

    def create_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> nn.Module:
        model = super().create_model(vllm_config, model_config, prefix)
        if self._is_keeping:
            check_ipc_quant_support(model)
            self._before = BeforeLoading(model)
        return model

    def load_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> nn.Module:
        # A draft model has a prefix or a configuration of its own, and is not kept.
        is_draft = prefix or model_config is not vllm_config.model_config
        self._is_keeping = self._options.keep and not is_draft
        if not self._is_keeping:
            return super().load_model(vllm_config, model_config, prefix)
        name, files = self._name_and_files(vllm_config)
        with ExitStack() as on_failure:
            ferry = gpuferry.connect(reconnect=True, name="vllm weights")
            on_failure.enter_context(ferry)
            try:
                region = ferry.kept(name)
            except NotFound:
                model = self._load_and_keep(ferry, name, files, vllm_config, prefix)
                log.info("Loaded the checkpoint, and kept the weights as %s", name)
            else:
                model = _kept.build(region, vllm_config, prefix, self._device)
                log.info("Took the kept weights %s", name)
            on_failure.pop_all()
        weakref.finalize(model, ferry.close).atexit = False
        gc.collect()
        torch.accelerator.empty_cache()
        bind_model_loader(model, self)
        return model

    def _load_and_keep(
        self, ferry: Client, name: str, files: list[str], config: VllmConfig, prefix: str
    ) -> nn.Module:
        """Return the model that a successor would build, once it proves equal to a plain one."""
        named = identities(files)
        with _leaving_no_layers(config):
            plain = super().load_model(config, config.model_config, prefix)
        remove_bytecode_hooks(plain)
        before = self._before
        del self._before  # It refers to the plain model.
        refusal = f"the weights of {config.model_config.model} cannot be kept"
        if others := self._files_read.difference(files):
            raise Unsupported(f"{refusal}: it also loads {min(others)}")
        if identities(files) != named:
            raise Unsupported(f"{refusal}: its files changed while they were being loaded")
        region = _kept.store(ferry, plain, before.changed_scalars())
        model = _kept.build(region, config, prefix, self._device)
        if wrong := list(before.wrong_in(model)):
            raise Unsupported(f"{refusal}: vLLM does not rebuild {', '.join(wrong[:5])}")
        region.keep(name, self._options.ttl)
        return model


@contextmanager
def _leaving_no_layers(config: VllmConfig) -> Iterator[None]:
    """Undo a model's entries in vLLM's tables, which would keep it alive and refuse a second."""
    compilation = config.compilation_config
    tables: list[Any] = [compilation.static_forward_context, rotary_embedding._ROPE_DICT]
    saved, experts = [dict(it) for it in tables], len(compilation.static_all_moe_layers)
    yield
    for table, entries in zip(tables, saved, strict=True):
        table.clear()
        table.update(entries)
    del compilation.static_all_moe_layers[experts:]


def _refuse_writers(config: VllmConfig) -> None:
    offload = config.offload_config
    for flag, is_given in {
        "--weight-transfer-config": config.weight_transfer_config,
        "--enable-sleep-mode": config.model_config.enable_sleep_mode,
        "--enable-eplb": config.parallel_config.enable_eplb,
        "--cpu-offload-gb": offload.uva.cpu_offload_gb,
        "--offload-group-size": offload.prefetch.offload_group_size,
    }.items():
        if is_given:
            raise Unsupported(f"kept weights are shared, and {flag} would change or move them")
