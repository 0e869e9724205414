"""Importing this enters the plug-ins in vLLM's registries."""

from gpuferry.integrations.vllm import _version_check  # noqa: F401

# isort: split
from vllm.distributed.weight_transfer.factory import (
    WeightTransferEngineFactory,
    WeightTransferTrainerFactory,
)
from vllm.model_executor.model_loader import register_model_loader

from gpuferry.integrations.vllm._loader import Loader

register_model_loader("gpuferry")(Loader)
WeightTransferEngineFactory.register_engine("gpuferry", f"{__package__}._receiver", "Receiver")
WeightTransferTrainerFactory.register_engine("gpuferry", f"{__package__}.trainer", "Trainer")
