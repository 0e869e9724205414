"""vLLM's own `LLM`, running a real model on the CPU. Its methods are the tests' commands."""

import functools
import gc
import traceback

from transformers import AutoModelForCausalLM
from vllm import LLM, EngineArgs, ModelRegistry, SamplingParams
from vllm.config import KVTransferConfig, replace, set_current_vllm_config
from vllm.distributed.weight_transfer.base import ModuleSource
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import get_model, get_model_loader

from tests.adapter import vllm_models, vllm_trainer

# "The capital of France is", and one that fills more than a block.
PROMPTS = [[504, 3575, 282, 4649, 314], list(range(3, 150))]
SMALL = {
    "max_model_len": 256,
    "max_num_batched_tokens": 512,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 32 << 20,
    "enforce_eager": True,
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
}


def reporting(command):
    """The process outlives an error, since a new one takes long to start."""

    @functools.wraps(command)
    def run(*arguments):
        try:
            return command(*arguments)
        except Exception as error:
            traceback.print_exc()
            return {"error": f"{type(error).__name__}: {error}"}

    return run


class Server:
    def __init__(self):
        self.llm = self.trainer = None
        for name in "Caches", "Derives", "Fails", "Hides", "Overwritten", "Repacks", "Rescales":
            ModelRegistry.register_model(name, getattr(vllm_models, name))

    @reporting
    def start(self, model, options):
        if self.llm:
            self.llm.llm_engine.engine_core.shutdown()
            self.llm = None
        gc.freeze()  # vLLM collects garbage many times in a start.
        self.llm = LLM(model, **SMALL | options)
        return self.generate()

    def generate(self):
        """Each token with its log probability, which shows even a small fault in the weights."""
        greedy = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
        prompts = [{"prompt_token_ids": it} for it in PROMPTS]
        outputs = self.llm.generate(prompts, greedy, use_tqdm=False)
        steps = (step for it in outputs for step in it.outputs[0].logprobs)
        return [[token, it.logprob] for step in steps for token, it in step.items()]

    def _config(self, model, options):
        return EngineArgs(model, **SMALL | options).create_engine_config()

    @reporting
    def kept_bytes(self, model, options):
        """What a GPU's worker with these options would count against its share of the memory."""
        config = self._config(model, options)
        return get_model_loader(config.load_config).get_external_weight_memory(config)

    @reporting
    def load_draft(self, model):
        """As vLLM's speculator does for the method `draft_model`."""
        config = self.llm.llm_engine.vllm_config
        config = replace(config, model_config=self._config(model, {}).model_config)
        with set_current_vllm_config(config):
            get_model(vllm_config=config, prefix="draft_model")

    def cache_access(self, config):
        try:
            return KVTransferConfig(**config).kv_cache_access().name
        except ValueError as error:
            return str(error)

    def copies(self):
        """How many copies of the model's first linear layer are alive."""
        (model,) = self.llm.apply_model(lambda it: it)
        layer = next(it for it in model.modules() if isinstance(it, LinearBase))
        gc.unfreeze()
        gc.collect()
        return sum(type(it) is type(layer) and it.prefix == layer.prefix for it in gc.get_objects())

    @reporting
    def worker(self, method, *arguments):
        self.llm.collective_rpc(method, args=arguments)

    @reporting
    def send(self, folder, left_out=()):
        """Send a checkpoint's tensors, from a new trainer in this process."""
        trainer = vllm_trainer.connect(self.llm, vllm_trainer.Checkpoint(folder, left_out))
        try:
            trainer.send_weights()
        finally:
            trainer.shutdown()
        return self.generate()

    @reporting
    def send_swapped(self, own, other):
        """Send a model, then other weights that are swapped in as an average is, then its own."""
        model, other = map(AutoModelForCausalLM.from_pretrained, (own, other))
        trainer, answers = vllm_trainer.connect(self.llm, ModuleSource(model)), []
        for _ in range(3):
            trainer.send_weights()
            answers.append(self.generate())
            for one, two in zip(model.parameters(), other.parameters(), strict=True):
                one.data, two.data = two.data, one.data
        trainer.shutdown()
        return answers
