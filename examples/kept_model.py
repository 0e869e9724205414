"""A worker loads a model once. It is killed, and its successor takes the weights with no load.

    python examples/kept_model.py                                  # distilgpt2 on the CPU
    python examples/kept_model.py --device cuda --random-weights   # needs no download

Both workers run the same code. The checkpoint is deleted before the second starts, and both must
generate the same tokens.

It needs `pip install torch transformers`, and no GPU. It downloads distilgpt2 (about 350 MB) from
Hugging Face, unless given --random-weights.
"""

import argparse
import multiprocessing
import signal
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GPT2Config

import gpuferry

PROMPT = "The ferry left the harbour at dawn, and"


def all_tensors(model: Any) -> dict[str, torch.Tensor]:
    """Unlike `state_dict`, this includes buffers that are derived, such as rotary frequencies."""
    parameters = model.named_parameters(remove_duplicate=False)
    return {**dict(parameters), **dict(model.named_buffers(remove_duplicate=False))}


def load_and_keep(ferry: gpuferry.Client, folder: str, device: str) -> gpuferry.Region:
    loaded = all_tensors(AutoModelForCausalLM.from_pretrained(folder))
    region = ferry.allocate_like(loaded, device)
    for name, tensor in region.arrays(torch.from_dlpack).items():
        tensor.copy_(loaded[name].detach())
    region.keep("model", ttl=600)
    return region


def model_over(region: gpuferry.Region, folder: str) -> Any:
    """A model that has no memory of its own."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    for path, tensor in region.arrays(torch.from_dlpack).items():
        module_path, _, name = path.rpartition(".")
        module = model.get_submodule(module_path)
        is_parameter = isinstance(getattr(module, name), torch.nn.Parameter)
        setattr(module, name, torch.nn.Parameter(tensor, False) if is_parameter else tensor)
    return model.eval()


def worker(run_dir: str, folder: str, device: str, prompt: list[int], parent: Connection) -> None:
    ferry = gpuferry.connect(run_dir, reconnect=60)
    began = time.perf_counter()
    try:
        region, how = ferry.kept("model"), "took the kept weights"
    except gpuferry.NotFound:
        region, how = load_and_keep(ferry, folder, device), "loaded the checkpoint"
    seconds = time.perf_counter() - began
    model, inputs = model_over(region, folder), torch.tensor([prompt], device=device)
    tokens = model.generate(inputs, max_new_tokens=16, do_sample=False, pad_token_id=0)
    parent.send((f"{how} in {1000 * seconds:.0f} ms", tokens[0].tolist()))
    signal.pause()


def run_and_kill_worker(*arguments: object) -> list[int]:
    spawning = multiprocessing.get_context("spawn")
    ours, theirs = spawning.Pipe()
    process = spawning.Process(target=worker, args=(*arguments, theirs))
    process.start()
    theirs.close()
    try:
        how, tokens = ours.recv()
    finally:
        process.kill()
        process.join()
    print(f"worker {process.pid} {how}, and was killed")
    return list(tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-weights", action="store_true")
    options = parser.parse_args()
    tokenizer = None if options.random_weights else AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer.encode(PROMPT) if tokenizer else list(PROMPT.encode())

    with tempfile.TemporaryDirectory() as folder, gpuferry.embedded() as daemon:
        if options.random_weights:
            AutoModelForCausalLM.from_config(GPT2Config(n_layer=4)).save_pretrained(folder)
        else:
            AutoModelForCausalLM.from_pretrained(options.model).save_pretrained(folder)
        first = run_and_kill_worker(daemon.run_dir, folder, options.device, prompt)
        for checkpoint in Path(folder).glob("*.safetensors"):
            checkpoint.unlink()
        second = run_and_kill_worker(daemon.run_dir, folder, options.device, prompt)

    print(repr(tokenizer.decode(second)) if tokenizer else second)
    if first != second:
        sys.exit("the two workers' tokens differ")
    print("both workers generated the same tokens")


if __name__ == "__main__":
    main()
