"""Two FSDP ranks train a model, and replicas on two other nodes take each step's weights.

Each rank publishes its own rows of every weight. The replicas start from random weights, and after
each version their logits must equal the trainer's. The three nodes are daemons on this machine.

    python examples/weight_sync.py                                  # distilgpt2 on the CPU
    python examples/weight_sync.py --device cuda --random-weights   # needs no download

It needs `pip install torch transformers`, and no GPU. It downloads distilgpt2 (about 350 MB) from
Hugging Face, unless given --random-weights.
"""

import argparse
import os
import tempfile
from contextlib import ExitStack
from typing import Any

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Config

import gpuferry
from gpuferry.weights import Publisher, Subscriber

TRAINERS, REPLICAS, STEPS = 2, 2, 2
TOKENS = [list(b"The ferry left the harbour at dawn.")]


def new_model(options: argparse.Namespace, pretrained: bool) -> Any:
    if options.random_weights:
        model = AutoModelForCausalLM.from_config(GPT2Config(n_layer=2))
    elif pretrained:
        model = AutoModelForCausalLM.from_pretrained(options.model)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model))
    return model.to(options.device).eval()


def from_every_rank(value: Any) -> list[Any]:
    values = [None] * (TRAINERS + REPLICAS)
    distributed.all_gather_object(values, value)
    return values


def compare_logits(model: Any) -> None:
    with torch.no_grad():
        logits = model(torch.tensor(TOKENS, device=model.device)).logits.cpu()
    if not all(torch.equal(logits, theirs) for theirs in from_every_rank(logits)):
        raise SystemExit("a replica's logits differ from the trainer's")


def train(options: argparse.Namespace, ferry: gpuferry.Client, group: Any) -> None:
    mesh = distributed.DeviceMesh.from_group(group, options.device)
    model = fully_shard(new_model(options, pretrained=True), mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batch = torch.tensor(TOKENS, device=options.device)
    with Publisher(ferry, model.state_dict()) as publisher:
        from_every_rank(publisher.token)
        for step in range(STEPS):
            optimizer.zero_grad()
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            publisher.publish(step)
            compare_logits(model)


def serve(options: argparse.Namespace, ferry: gpuferry.Client) -> None:
    model, tokens = new_model(options, pretrained=False), from_every_rank(None)[:TRAINERS]
    with Subscriber(ferry, tokens, model.state_dict()) as subscriber:
        for _ in range(STEPS):
            subscriber.wait(timeout=300)  # A real replica would go on serving meanwhile.
            print(f"rank {distributed.get_rank()} has version {subscriber.apply()}", flush=True)
            compare_logits(model)


def run_rank(rank: int, options: argparse.Namespace, run_dirs: list[str], store: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # Unlike NCCL, Gloo lets ranks share a GPU.
    distributed.init_process_group("gloo", store, rank=rank, world_size=TRAINERS + REPLICAS)
    trainers = distributed.new_group(list(range(TRAINERS)))
    with gpuferry.connect(run_dirs[rank]) as ferry:
        if rank < TRAINERS:
            train(options, ferry, trainers)
        else:
            serve(options, ferry)
    distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--random-weights", action="store_true")
    options = parser.parse_args()

    with ExitStack() as stack:
        store = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/store"
        here, *others = (stack.enter_context(gpuferry.embedded()) for _ in range(1 + REPLICAS))
        run_dirs = [node.run_dir for node in [here] * TRAINERS + others]
        torch.multiprocessing.spawn(run_rank, (options, run_dirs, store), TRAINERS + REPLICAS)
    print(f"after every step, the logits of all {REPLICAS} replicas equal the trainer's")


if __name__ == "__main__":
    main()
