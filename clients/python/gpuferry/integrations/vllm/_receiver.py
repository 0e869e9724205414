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

import gpuferry
from gpuferry import InvalidRequest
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
    _subscriber: Subscriber | None = None

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        with gpuferry.connect() as ferry:
            subscriber = Subscriber(ferry, init_info.tokens)
        self.shutdown()
        self._subscriber = subscriber

    def start_weight_update(self) -> None:
        """A reload takes the model apart, so it begins only once a version has arrived."""

    def receive_weights(self, update_info: UpdateInfo) -> None:
        if not self._subscriber:
            raise InvalidRequest("there is no trainer; call init_weight_transfer_engine first")
        version = self._subscriber.wait(update_info.timeout, update_info.version)
        model, tensors = self.model, self._subscriber.tensors(torch.from_dlpack, self.device)
        tied = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        tied -= {name for name, _ in model.named_parameters()}
        _take_missing_shards(model)
        start_reload(model)
        try:
            expected = _checkpoint_parameters(model) - tied
            # vLLM holds a tensor until the rest of its layer comes, but ours share their memory.
            loaded = model.load_weights((name, tensor.clone()) for name, tensor in tensors)
        finally:
            finish_reload(model, self.model_config, self.device)
        missing = _take_missing_shards(model) | (expected - loaded if loaded is not None else set())
        if missing:
            raise InvalidRequest(
                f"version {version} has nothing for {', '.join(sorted(missing)[:5])}; "
                "the model is wrong until a whole version is sent"
            )

    def finish_weight_update(self) -> None:
        """`receive_weights` has left nothing to do."""

    def shutdown(self) -> None:
        if self._subscriber:
            self._subscriber.close()
            self._subscriber = None


def _checkpoint_parameters(model: nn.Module) -> set[str]:
    """Those that a checkpoint must fill, in a model whose reload has begun."""
    return {
        name
        for path, module in model.named_modules()
        # The scales of a quantised KV cache have defaults.
        if not isinstance(getattr(module, "quant_method", None), BaseKVCacheMethod)
        for name, parameter in module.named_parameters(path, recurse=False)
        if parameter.numel()
    }


def _take_missing_shards(model: nn.Module) -> set[str]:
    """The parts of fused layers that were left out since the last call, such as QKV's K."""
    return {
        f"{path}.{shard}"
        for path, module in model.named_modules()
        if isinstance(module, StackedColumnParallelLinear)
        for shard in module.pop_missing_shards()
    }
