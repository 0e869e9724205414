"""vLLM's own `LLM`, running a real model on the CPU. Its methods are the tests' commands."""

import functools
import gc
import traceback

from vllm import LLM, ModelRegistry, SamplingParams
from vllm.config import KVTransferConfig
from vllm.model_executor.layers.linear import LinearBase

from tests.adapter import vllm_models, vllm_trainer

# "The capital of France is", and one that fills more than a block.
PROMPTS = [[504, 3575, 282, 4649, 314], list(range(3, 150))]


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
        for name in "Derives", "Fails", "Hides", "Repacks", "Rescales":
            ModelRegistry.register_model(name, getattr(vllm_models, name))

    @reporting
    def start(self, model, options):
        if self.llm:
            self.llm.llm_engine.engine_core.shutdown()
            self.llm = None
        gc.freeze()  # vLLM collects garbage many times in a start.
        small = {"max_model_len": 256, "kv_cache_memory_bytes": 32 << 20, "enforce_eager": True}
        defaults = {"dtype": "float32", "skip_tokenizer_init": True, "enable_prefix_caching": False}
        self.llm = LLM(model, **small | defaults | options)
        return self.generate()

    def generate(self):
        """Each token with its log probability, which shows even a small fault in the weights."""
        greedy = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
        prompts = [{"prompt_token_ids": it} for it in PROMPTS]
        outputs = self.llm.generate(prompts, greedy, use_tqdm=False)
        steps = (step for it in outputs for step in it.outputs[0].logprobs)
        return [[token, it.logprob] for step in steps for token, it in step.items()]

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
