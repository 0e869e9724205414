"""A trainer pushes its weights to two replicas on another daemon, after every step.

The replicas start from random weights, and after each push their logits must equal the trainer's.
The model's input and output embeddings are one tensor under two names, which moves once.

    python examples/weight_sync.py                                  # distilgpt2 on the CPU
    python examples/weight_sync.py --device cuda --random-weights   # needs no download

It needs `pip install torch transformers`, and no GPU. It downloads distilgpt2 (about 350 MB) from
Hugging Face, unless given --random-weights.
"""

import argparse
import multiprocessing
import sys
from multiprocessing.connection import Connection
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Config

import gpuferry

REPLICAS, STEPS = 2, 2
TOKENS = [list(b"The ferry left the harbour at dawn.")]


def random_model(options: argparse.Namespace) -> Any:
    config = (
        GPT2Config(n_layer=4)
        if options.random_weights
        else AutoConfig.from_pretrained(options.model)
    )
    return AutoModelForCausalLM.from_config(config)


def register(ferry: gpuferry.Client, model: Any, device: str) -> gpuferry.Region:
    model.to(device).eval()
    if device == "cpu":  # Host memory has to be shareable from the start.
        for weight in model.parameters():
            shared = torch.from_dlpack(ferry.allocate(weight.shape, weight.dtype))
            weight.data = shared.copy_(weight.data)
    return ferry.register(model.state_dict())


def logits(model: Any) -> bytes:
    with torch.no_grad():
        found: bytes = (
            model(torch.tensor(TOKENS, device=model.device)).logits.cpu().numpy().tobytes()
        )
    return found


def replica(options: argparse.Namespace, run_dir: str, pipe: Connection) -> None:
    model = random_model(options)
    with gpuferry.connect(run_dir) as ferry:
        weights = register(ferry, model, options.device)
        logits(model)  # Also waits for the GPU, which nothing else orders before the trainer.
        pipe.send(weights.share(read=False, write=True))
        for _ in range(STEPS):
            pipe.send((weights.receive(timeout=300), logits(model)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-weights", action="store_true")
    options = parser.parse_args()

    with gpuferry.embedded() as here, gpuferry.embedded() as there, here.connect() as ferry:
        context, pipes = multiprocessing.get_context("spawn"), []
        for _ in range(REPLICAS):
            ours, theirs = context.Pipe()
            context.Process(
                target=replica, args=(options, there.run_dir, theirs), daemon=True
            ).start()
            theirs.close()
            pipes.append(ours)

        load = AutoModelForCausalLM.from_pretrained
        model = random_model(options) if options.random_weights else load(options.model)
        weights = register(ferry, model, options.device)
        replicas = [ferry.open(pipe.recv()) for pipe in pipes]
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        batch = torch.tensor(TOKENS, device=model.device)
        named = sum(tensor.nbytes for tensor in model.state_dict().values())
        for step in range(STEPS):
            optimizer.zero_grad()
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            note = b"step %d" % step
            for push in [ferry.put(weights, remote, notify=note) for remote in replicas]:
                receipt = push.wait()
                print(
                    f"step {step}: {receipt.nbytes:,} of {named:,} named bytes "
                    f"over {receipt.transport} in {receipt.seconds * 1e3:.0f} ms"
                )
            if [pipe.recv() for pipe in pipes] != [(note, logits(model))] * REPLICAS:
                sys.exit("a replica's logits differ from the trainer's")
    print(f"after every step, the logits of all {REPLICAS} replicas equal the trainer's")


if __name__ == "__main__":
    main()
