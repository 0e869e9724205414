"""A worker's side of the weight-transfer back end `gpuferry`."""

from dataclasses import dataclass

import torch
from torch import nn
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.model_executor.layers.linear import StackedColumnParallelLinear
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.model_executor.model_loader.reload.direct import reloads_directly

import gpuferry
from gpuferry import InvalidRequest, Unavailable, Unsupported
from gpuferry.integrations.vllm._reading import Tensors
from gpuferry.weights import Subscriber


@dataclass
class InitInfo(WeightTransferInitInfo):
    #: Those of all the publishers.
    tokens: list[str]


@dataclass
class UpdateInfo(WeightTransferUpdateInfo):
    version: int
    #: Seconds to wait for it to be whole on this node.
    timeout: float = 240


class Receiver(WeightTransferEngine):
    """Owns a subscriber, from `init_transfer_engine` until `shutdown`."""

    init_info_cls, update_info_cls = InitInfo, UpdateInfo
    supports_draft_weight_update = False
    _subscriber: Subscriber | None = None
    _is_damaged = False

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        _refuse_cpu_experts(self.model)
        with gpuferry.connect() as ferry:
            subscriber = Subscriber(ferry, init_info.tokens)
        self.shutdown()
        self._subscriber = subscriber

    def start_weight_update(self) -> None:
        """A reload takes the model apart, so it begins only once a version has arrived."""

    def receive_weights(self, update_info: UpdateInfo) -> None:
        if not self._subscriber:
            raise InvalidRequest("there is no trainer; call init_weight_transfer_engine first")
        if self._is_damaged:
            raise Unavailable("a failed update has left the model in pieces; restart the server")
        version = self._subscriber.wait(update_info.timeout, update_info.version)
        tensors = self._subscriber.tensors(torch.from_dlpack, self.device)
        reload = self._reload_directly if reloads_directly(self.model) else self._reload_by_layer
        _take_missing_shards(self.model)
        # vLLM may hold a tensor until the rest of its layer comes, but ours share their memory.
        missing = reload((name, tensor.clone()) for name, tensor in tensors)
        if missing := missing | _take_missing_shards(self.model):
            raise InvalidRequest(
                f"version {version} has nothing for {', '.join(sorted(missing)[:5])}; "
                "the model is wrong until a whole version is sent"
            )

    def _reload_directly(self, tensors: Tensors) -> set[str]:
        """vLLM itself refuses a missing parameter, and a whole version repairs any failure."""
        start_reload(self.model)
        self.model.load_weights(tensors)
        finish_reload(self.model, self.model_config, self.device)
        return set()

    def _reload_by_layer(self, tensors: Tensors) -> set[str]:
        """Returns the parameters that have got nothing, which vLLM only logs."""
        model = self.model
        before = dict(model.named_parameters(remove_duplicate=False))
        tied = before.keys() - dict(model.named_parameters()).keys()
        self._is_damaged = True
        start_reload(model)
        try:
            loaded = model.load_weights(tensors)
            # LoRA wraps layers, and a model does not have to say what it has loaded.
            waiting = {name.replace(".base_layer.", ".") for name in _waiting(model) - tied}
        except Exception:
            finish_reload(model, self.model_config, self.device)
            # CUDA graphs would go on using a parameter that has not been put back.
            after = dict(model.named_parameters(remove_duplicate=False))
            self._is_damaged = any(after.get(name) is not it for name, it in before.items())
            raise
        finish_reload(model, self.model_config, self.device)
        self._is_damaged = False
        return set() if loaded is None else waiting - loaded

    def finish_weight_update(self) -> None:
        """`receive_weights` has left nothing to do."""

    def shutdown(self) -> None:
        if self._subscriber:
            self._subscriber.close()
            self._subscriber = None


def _refuse_cpu_experts(model: nn.Module) -> None:
    """vLLM packs these only at its first load, and would read an update as if it were packed."""
    for path, module in model.named_modules():
        backend = getattr(getattr(module, "quant_method", None), "unquantized_backend", None)
        if getattr(backend, "name", None) == "CPU":
            raise Unsupported(f"{path}: on a CPU, vLLM does not repack experts after an update")


def _waiting(model: nn.Module) -> set[str]:
    """The parameters of the layers that a reload has not yet had all of. They have no memory."""
    return {
        name
        for path, module in model.named_modules()
        # The scales of a quantised KV cache have defaults.
        if not isinstance(getattr(module, "quant_method", None), BaseKVCacheMethod)
        for name, parameter in module.named_parameters(path, recurse=False)
        if parameter.is_meta and parameter.numel()
    }


def _take_missing_shards(model: nn.Module) -> set[str]:
    """The parts of fused layers that were left out since the last call, such as QKV's K."""
    return {
        f"{path}.{shard}"
        for path, module in model.named_modules()
        if isinstance(module, StackedColumnParallelLinear)
        for shard in module.pop_missing_shards()
    }
