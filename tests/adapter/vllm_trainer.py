"""Trainers for vLLM: one that sends a checkpoint, and a rank of one that shards a real model."""

import functools
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM
from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.base import ModuleSource, ParamMeta, WeightSource
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient

from gpuferry.integrations.vllm.trainer import TrainerInitInfo


class Checkpoint(WeightSource):
    """It puts every tensor in one buffer, as a source that converts them on the way may."""

    def __init__(self, folder, left_out):
        tensors = load_file(Path(folder, "model.safetensors"))
        self.tensors = {name: it for name, it in tensors.items() if name not in left_out}

    @functools.cached_property
    def metadata(self):
        return [ParamMeta(name, it.dtype, it.shape) for name, it in self.tensors.items()]

    def iter_full(self):
        buffer = torch.empty(max(it.nbytes for it in self.tensors.values()), dtype=torch.uint8)
        for name, it in self.tensors.items():
            yield name, buffer[: it.nbytes].view(it.dtype).view(it.shape).copy_(it)


class InProcess:
    """vLLM has clients only for HTTP and Ray."""

    def __init__(self, llm):
        self.llm = llm

    def __getattr__(self, method):
        return lambda *arguments: self.llm.collective_rpc(method, args=arguments)


def connect(llm, source):
    info = TrainerInitInfo(rank=0)
    return WeightTransferTrainerFactory.trainer_init(info, client=InProcess(llm), source=source)


class Rank:
    """One of two. Its methods are the test's commands."""

    def __init__(self, rank, store, folder, url):
        torch.distributed.init_process_group(
            "gloo", f"file://{store}", world_size=2, rank=int(rank)
        )
        self.model = fully_shard(AutoModelForCausalLM.from_pretrained(folder))
        self.trainer = WeightTransferTrainerFactory.trainer_init(
            TrainerInitInfo(rank=int(rank)),
            client=HTTPVLLMWeightSyncClient(url),
            source=ModuleSource(self.model),
        )

    def send(self, factor):
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter.mul_(factor)
        try:
            self.trainer.send_weights()
        except Exception as error:
            return str(error)

    def send_after_forward(self):
        """With no backward pass, FSDP leaves the root's parameters gathered."""
        with torch.no_grad():
            self.model(torch.tensor([[1, 2]]))
        failure = self.send(1)
        self.model.reshard()
        return failure

    def move(self):
        """To new memory, as offloading and coming back does."""
        self.model._apply(torch.clone)
