"""Models whose outputs depend on more than their parameters."""

from pathlib import Path

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.models.llama import LlamaForCausalLM


class Derives(LlamaForCausalLM):
    """It derives a tensor in vLLM's hook, and sets a number while it loads."""

    gain = 0.0

    def load_weights(self, weights):
        self.gain = 3.0
        return super().load_weights(weights)

    def process_weights_after_loading(self):
        self.bias = self.lm_head.weight.sum(1)

    def compute_logits(self, hidden_states):
        logits = super().compute_logits(hidden_states)
        return self.gain * logits + self.bias[: logits.shape[1]]


class Hides(Derives):
    """It derives that tensor where only a load of the checkpoint can."""

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.bias = torch.zeros(len(self.lm_head.weight), device="cpu")

    def load_weights(self, weights):
        loaded = super().load_weights(weights)
        self.bias.copy_(self.lm_head.weight.sum(1))
        return loaded

    def process_weights_after_loading(self):
        pass


class Repacking(UnquantizedLinearMethod):
    supports_pre_processed_weights = False


class Repacks(LlamaForCausalLM):
    """One layer's method of quantisation cannot start from its own result."""

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.model.layers[1].mlp.down_proj.quant_method = Repacking()


class Rescales(LlamaForCausalLM):
    """Its hook changes a weight each time that it runs."""

    def process_weights_after_loading(self):
        self.model.norm.weight.data *= 2


class FailingOnce(UnquantizedLinearMethod):
    calls = 0

    def process_weights_after_loading(self, layer):
        self.calls += 1
        if self.calls == 2:
            raise MemoryError
        super().process_weights_after_loading(layer)


class Fails(LlamaForCausalLM):
    """Its first update runs out of memory in the middle of a layer."""

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.model.layers[1].mlp.down_proj.quant_method = FailingOnce()


class Caches(LlamaForCausalLM):
    """It fills a buffer when it first runs, as vLLM's cache of position embeddings does."""

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.register_buffer("cache", torch.zeros(len(self.lm_head.weight)), persistent=False)
        self.is_cached = False

    def compute_logits(self, hidden_states):
        if not self.is_cached:
            self.cache += self.lm_head.weight.sum(1)
            self.is_cached = True
        logits = super().compute_logits(hidden_states)
        return logits + self.cache[: logits.shape[1]]


class Overwritten(LlamaForCausalLM):
    """Its checkpoint is written to after the server has looked at it."""

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        Path(vllm_config.model_config.model, "model.safetensors").touch()
