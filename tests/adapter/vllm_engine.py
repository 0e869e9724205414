"""One vLLM engine on the CPU platform. Only its model, and the worker around it, are stand-ins."""

import json
import os
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from vllm import EngineArgs, LLMEngine, ModelRegistry, SamplingParams, distributed
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.distributed import kv_transfer
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

LAYERS, HEADS, HEAD_SIZE, BLOCK_TOKENS, CACHE_BYTES = 4, 2, 64, 32, 16 << 20


class Model(torch.nn.Module):
    """Attention layers for vLLM to plan a cache for. It is never run."""

    def __init__(self, vllm_config, prefix=""):
        super().__init__()
        self.layers = [
            Attention(HEADS, HEAD_SIZE, 1.0, cache_config=vllm_config.cache_config, prefix=name)
            for name in (f"model.layers.{layer}.attn" for layer in range(LAYERS))
        ]

    def forward(self, input_ids, positions):
        raise NotImplementedError

    embed_input_ids = compute_logits = forward


class Worker(WorkerBase):
    """It computes nothing: it notes each request's blocks, and steps the connector."""

    def init_device(self):
        distributed.init_distributed_environment(1, 0, self.distributed_init_method, 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)

    def load_model(self):
        with set_current_vllm_config(self.vllm_config), set_default_torch_dtype(torch.bfloat16):
            self.model = Model(self.vllm_config)

    def get_kv_cache_layer_configs(self):
        return get_kv_cache_layer_configs(self.vllm_config)

    def determine_available_memory(self):
        return CACHE_BYTES

    def initialize_from_config(self, config):
        kv_transfer.ensure_kv_transfer_initialized(self.vllm_config, config)
        layout = self.cache_config.get_resolved_kv_cache_layout()
        self.caches = allocate_kv_cache(config, torch.device("cpu"), layout)
        self.steps = ActiveKVConnector(self.vllm_config, self.caches)
        self.blocks, self.stats = {}, {}

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_connector_handshake_metadata(self):
        return {(0, 0): self.steps.kv_connector.get_handshake_metadata()}

    def execute_model(self, scheduled):
        for request in scheduled.scheduled_new_reqs:
            self.blocks[request.req_id] = request.block_ids[0], request.num_computed_tokens
        told = self.steps.no_forward(scheduled).kv_connector_output
        if told and told.kv_connector_stats:
            for name, values in told.kv_connector_stats.data.items():
                self.stats.setdefault(name, []).extend(values)
        names = list(scheduled.num_scheduled_tokens)
        return ModelRunnerOutput(names, [[1] for _ in names], kv_connector_output=told)

    def shutdown(self):
        kv_transfer.ensure_kv_transfer_shutdown()


class Engine:
    """Its methods are the test's commands."""

    def __init__(self, connector, role):
        os.environ["VLLM_DISABLE_REQUEST_ID_RANDOMIZATION"] = "1"
        ModelRegistry.register_model("StandInForCausalLM", Model)
        shape = {
            "architectures": ["StandInForCausalLM"],
            "model_type": "llama",
            "num_hidden_layers": LAYERS,
            "num_attention_heads": HEADS,
            "hidden_size": HEADS * HEAD_SIZE,
        }
        module, _, connector = connector.rpartition(".")
        # Both ends must give the model the same name.
        Path("model").mkdir(exist_ok=True)
        Path("model/config.json").write_text(json.dumps(shape))
        arguments = EngineArgs(
            model="model",
            dtype="bfloat16",
            skip_tokenizer_init=True,
            enforce_eager=True,
            enable_prefix_caching=False,
            block_size=BLOCK_TOKENS,
            max_model_len=2048,
            worker_cls=f"{__name__}.Worker",
            kv_transfer_config=KVTransferConfig(
                kv_connector=connector,
                kv_connector_module_path=module or None,
                kv_role=role,
                kv_buffer_device="cpu",
            ),
        )
        # The CPU platform asks for Triton, for kernels that never run here.
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            config = arguments.create_engine_config()
        self.engine = LLMEngine.from_vllm_config(config, disable_log_stats=True)
        self.core = self.engine.engine_core.engine_core
        self.worker = self.core.model_executor.driver_worker.worker
        self.finished = {}

    def add(self, name, tokens, transfer):
        sampling = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": transfer})
        self.engine.add_request(name, {"prompt_token_ids": [2] * tokens}, sampling)

    def step(self):
        for output in self.engine.step():
            self.finished[output.request_id] = {
                "reason": output.outputs[0].finish_reason,
                "transfer": output.kv_transfer_params,
                "blocks": self.worker.blocks.get(output.request_id),
            }
        held = list(self.core.scheduler.requests)
        return {"finished": self.finished, "held": held, "stats": self.worker.stats}

    def scramble(self):
        torch.seed()
        for cache in self.worker.caches.values():
            cache.view(torch.int16).random_(-(1 << 15), 1 << 15)

    def dump(self, path):
        layers = [it.view(torch.int16).flatten(1) for it in self.worker.caches.values()]
        np.save(path, torch.stack(layers, dim=1).numpy())

    def shutdown(self):
        self.engine.engine_core.shutdown()
