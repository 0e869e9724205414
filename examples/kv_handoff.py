"""Prefill in one process and decode in another, with the KV cache moved by gpuferry.

Each worker keeps a paged cache, as an inference server does, and the request's blocks lie at
different places in the two. The tokens must be exactly those that a single process produces.

    python examples/kv_handoff.py                                  # distilgpt2 on the CPU
    python examples/kv_handoff.py --device cuda --random-weights   # needs no download
"""

import argparse
import inspect
import multiprocessing
import sys
from multiprocessing.connection import Connection
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, GPT2Config

import gpuferry

BLOCK_TOKENS = 8
PROMPT = (
    "The ferry left the harbour at dawn, and by the time the fog had lifted the passengers "
    "could see the first of the islands. The captain said that"
)


def load_model(options: argparse.Namespace) -> Any:
    torch.set_grad_enabled(False)
    if options.random_weights:
        torch.manual_seed(0)
        config = GPT2Config(n_layer=4, initializer_range=0.2)
        return AutoModelForCausalLM.from_config(config).to(options.device).eval()
    return AutoModelForCausalLM.from_pretrained(options.model).to(options.device).eval()


def step(model: Any, cache: Any, tokens: list[int]) -> int:
    # Transformers has renamed this argument.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    output = model(torch.tensor([tokens], device=model.device), **{name: cache})
    return int(output.logits[0, -1].argmax())


def prefill(model: Any, prompt: list[int]) -> tuple[Any, int]:
    """The prompt's cache, and the first new token."""
    cache = DynamicCache()
    return cache, step(model, cache, prompt)


def decode(model: Any, cache: Any, token: int, count: int) -> list[int]:
    tokens = [token]
    while len(tokens) < count:
        tokens.append(step(model, cache, tokens[-1:]))
    return tokens


class PagedCache:
    """For each layer, a tensor of (keys and values, block, token, head, feature)."""

    def __init__(self, ferry: gpuferry.Client, model: Any, length: int, seed: int) -> None:
        config, needed = model.config, -(-length // BLOCK_TOKENS)
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        features = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        shape = config.num_hidden_layers, 2, 4 * needed, BLOCK_TOKENS, heads, features
        if model.device.type == "cpu":  # Host memory has to be shareable from the start.
            pool = torch.from_dlpack(ferry.allocate(shape, model.dtype))
        else:
            pool = torch.zeros(shape, dtype=model.dtype, device=model.device)
        self.layers, self.length = list(pool), length
        self.region = ferry.register(self.layers)
        shuffled = torch.randperm(4 * needed, generator=torch.Generator().manual_seed(seed))
        self.blocks: list[int] = shuffled[:needed].tolist()

    def store(self, cache: Any) -> None:
        for paged, layer in zip(self.layers, cache.layers, strict=True):
            tokens = paged[:, self.blocks].flatten(1, 2)
            tokens[:, : self.length] = torch.cat([layer.keys, layer.values]).transpose(1, 2)
            paged[:, self.blocks] = tokens.unflatten(1, (-1, BLOCK_TOKENS))

    def load(self) -> Any:
        cache = DynamicCache()
        for number, paged in enumerate(self.layers):
            both = paged[:, self.blocks].flatten(1, 2)[:, : self.length].transpose(1, 2)
            cache.update(both[:1].contiguous(), both[1:].contiguous(), number)
        return cache


def decode_worker(options: argparse.Namespace, run_dir: str, length: int, pipe: Connection) -> None:
    model = load_model(options)
    with gpuferry.connect(run_dir) as ferry:
        paged = PagedCache(ferry, model, length, seed=2)
        if model.device.type == "cuda":
            torch.cuda.synchronize()  # Nothing orders a sender after this process's streams.
        pipe.send((paged.region.share(write=True), paged.blocks))
        first = int(paged.region.receive(timeout=300))  # It arrives after the blocks do.
        pipe.send(decode(model, paged.load(), first, options.tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--tokens", type=int, default=24)
    options = parser.parse_args()
    tokenizer = None if options.random_weights else AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer.encode(PROMPT) if tokenizer else list(PROMPT.encode())

    with gpuferry.embedded() as daemon, daemon.connect() as ferry:
        context = multiprocessing.get_context("spawn")
        pipe, theirs = context.Pipe()
        arguments = options, daemon.run_dir, len(prompt), theirs
        worker = context.Process(target=decode_worker, args=arguments, daemon=True)
        worker.start()
        theirs.close()

        model = load_model(options)
        paged = PagedCache(ferry, model, len(prompt), seed=1)
        token, blocks = pipe.recv()
        decoder = ferry.open(token)
        cache, first = prefill(model, prompt)
        paged.store(cache)
        # No synchronize: the transfer starts after the work queued on our stream.
        sent = ferry.put(paged.region[:, paged.blocks], decoder[:, blocks], notify=b"%d" % first)
        receipt, handed_over = sent.wait(), pipe.recv()
        worker.join()

    print(f"moved {receipt.nbytes:,} bytes by {receipt.path} in {receipt.seconds * 1e3:.2f} ms")
    print("decoded:", repr(tokenizer.decode(handed_over)) if tokenizer else handed_over)
    alone = decode(model, cache, first, options.tokens)
    if handed_over != alone:
        sys.exit(f"a single process gets other tokens: {alone}")
    print(f"all {len(alone)} tokens equal those of a single process")


if __name__ == "__main__":
    main()
