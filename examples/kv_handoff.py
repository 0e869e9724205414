"""Prefill in one process and decode in another, with the KV cache moved by gpuferry.

Each worker keeps a paged cache, as an inference server does, and the request's blocks lie at
different places in the two. The tokens must be exactly those that a single process produces.

    python examples/kv_handoff.py                                  # distilgpt2 on the CPU
    python examples/kv_handoff.py --device cuda --random-weights   # needs no download
    python examples/kv_handoff.py --two-daemons --prefill-ranks 2 --decode-ranks 3

With ranks, each side's cache is split by heads as tensor parallelism splits it, one region to a
rank. The ranks of a side share a process and one whole model here; the transfers are the real ones.
"""

import argparse
import inspect
import multiprocessing
import sys
from contextlib import ExitStack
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
    """For each rank and layer, a tensor of (keys and values, block, token, head, feature)."""

    def __init__(
        self, ferry: gpuferry.Client, model: Any, length: int, ranks: int, seed: int
    ) -> None:
        config, needed = model.config, -(-length // BLOCK_TOKENS)
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        features = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        if ranks < 1 or heads % ranks:
            sys.exit(f"{heads} heads cannot be split among {ranks} ranks")
        self.length, self.heads = length, heads // ranks
        shape = ranks, config.num_hidden_layers, 2, 4 * needed, BLOCK_TOKENS, self.heads, features
        if model.device.type == "cpu":  # Any host array would work, but this is the fast kind.
            self.pool = torch.from_dlpack(ferry.allocate(shape, model.dtype))
        else:
            self.pool = torch.zeros(shape, dtype=model.dtype, device=model.device)
        self.regions = [ferry.register(list(layers)) for layers in self.pool]
        shuffled = torch.randperm(4 * needed, generator=torch.Generator().manual_seed(seed))
        self.blocks: list[int] = shuffled[:needed].tolist()

    def store(self, cache: Any) -> None:
        for number, layer in enumerate(cache.layers):
            both = torch.cat([layer.keys, layer.values]).transpose(1, 2)
            for paged, share in zip(self.pool[:, number], both.split(self.heads, 2), strict=True):
                tokens = paged[:, self.blocks].flatten(1, 2)
                tokens[:, : self.length] = share
                paged[:, self.blocks] = tokens.unflatten(1, (-1, BLOCK_TOKENS))

    def load(self) -> Any:
        cache = DynamicCache()
        for number, paged in enumerate(torch.cat(list(self.pool), dim=-2)):
            both = paged[:, self.blocks].flatten(1, 2)[:, : self.length].transpose(1, 2)
            cache.update(both[:1].contiguous(), both[1:].contiguous(), number)
        return cache

    def send(
        self, ferry: gpuferry.Client, rank: int, token: str, blocks: list[int], note: bytes
    ) -> gpuferry.Transfer:
        """Give one decode rank its heads, from whichever of our ranks hold them."""
        theirs = ferry.open(token)
        count = theirs.parts[0].shape[3]
        sources, destinations = [], []
        for number, ours in enumerate(self.regions):
            our_first, their_first = number * self.heads, rank * count
            first, end = (
                max(our_first, their_first),
                min(our_first + self.heads, their_first + count),
            )
            if first < end:
                sources.append(ours[:, self.blocks, :, first - our_first : end - our_first])
                destinations.append(theirs[:, blocks, :, first - their_first : end - their_first])
        # No synchronize: the transfer starts after the work queued on our stream.
        return ferry.put(sources, destinations, notify=note)


def decode_worker(options: argparse.Namespace, run_dir: str, length: int, pipe: Connection) -> None:
    model = load_model(options)
    with gpuferry.connect(run_dir) as ferry:
        paged = PagedCache(ferry, model, length, options.decode_ranks, seed=2)
        if model.device.type == "cuda":
            torch.cuda.synchronize()  # Nothing orders a sender after this process's streams.
        pipe.send(([region.share(write=True) for region in paged.regions], paged.blocks))
        # Each notification arrives after that rank's blocks do.
        (first,) = {int(region.receive(timeout=300)) for region in paged.regions}
        pipe.send(decode(model, paged.load(), first, options.tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--two-daemons", action="store_true", help="as if on two machines")
    parser.add_argument("--prefill-ranks", type=int, default=1)
    parser.add_argument("--decode-ranks", type=int, default=1)
    options = parser.parse_args()
    tokenizer = None if options.random_weights else AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer.encode(PROMPT) if tokenizer else list(PROMPT.encode())

    with ExitStack() as stack:
        daemons = [stack.enter_context(gpuferry.embedded()) for _ in range(1 + options.two_daemons)]
        ferry = stack.enter_context(daemons[0].connect())
        context = multiprocessing.get_context("spawn")
        pipe, theirs = context.Pipe()
        arguments = options, daemons[-1].run_dir, len(prompt), theirs
        worker = context.Process(target=decode_worker, args=arguments, daemon=True)
        worker.start()
        theirs.close()

        model = load_model(options)
        paged = PagedCache(ferry, model, len(prompt), options.prefill_ranks, seed=1)
        tokens, blocks = pipe.recv()
        cache, first = prefill(model, prompt)
        paged.store(cache)
        sent = [paged.send(ferry, *rank, blocks, b"%d" % first) for rank in enumerate(tokens)]
        for receipt in map(gpuferry.Transfer.wait, sent):
            print(f"moved {receipt.nbytes:,} bytes by {receipt.path} ({receipt.transport})")
        handed_over = pipe.recv()
        worker.join()

    print("decoded:", repr(tokenizer.decode(handed_over)) if tokenizer else handed_over)
    alone = decode(model, cache, first, options.tokens)
    if handed_over != alone:
        sys.exit(f"a single process gets other tokens: {alone}")
    print(f"all {len(alone)} tokens equal those of a single process")


if __name__ == "__main__":
    main()
