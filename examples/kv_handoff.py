"""Prefill in one process and decode in another, with the KV cache moved by gpuferry.

Each worker keeps a paged cache, as an inference server does, and the request's blocks lie at
different places in the two. Decode leases its blocks, and prefill puts to the leases' tokens. The
result must be exactly that of a single process.

    python examples/kv_handoff.py                                  # distilgpt2 on the CPU
    python examples/kv_handoff.py --device cuda --random-weights   # needs no download
    python examples/kv_handoff.py --two-daemons --prefill-ranks 2 --decode-ranks 3

With ranks, each side's cache is split by heads as tensor parallelism splits it, one region to a
rank. The ranks of a side share a process and one whole model here; the transfers are the real ones.

It needs `pip install torch transformers`, and no GPU. It downloads distilgpt2 (about 350 MB) from
Hugging Face, unless given --random-weights.
"""

import argparse
import inspect
import multiprocessing
import sys
from contextlib import ExitStack
from itertools import pairwise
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

    def shares(self, others: int) -> list[gpuferry.Selection]:
        """The request's blocks, cut wherever a rank of either side ends. Both sides cut alike."""
        total = self.heads * len(self.regions)
        edges = sorted({*range(0, total, self.heads), *range(0, total, total // others), total})
        shares = []
        for first, end in pairwise(edges):
            rank, head = divmod(first, self.heads)
            shares.append(self.regions[rank][:, self.blocks, :, head : head + end - first])
        return shares


def decode_worker(options: argparse.Namespace, run_dir: str, length: int, pipe: Connection) -> None:
    model = load_model(options)
    with gpuferry.connect(run_dir, name="decode") as ferry:
        paged = PagedCache(ferry, model, length, options.decode_ranks, seed=2)
        if model.device.type == "cuda":
            torch.cuda.synchronize()  # Nothing orders a sender after this process's streams.
        with ExitStack() as leased:  # Whatever happens, the blocks are quiet after this block.
            shares = paged.shares(options.prefill_ranks)
            leases = [leased.enter_context(it.lease(write=True, timeout=300)) for it in shares]
            pipe.send([lease.token for lease in leases])
            try:
                for lease in leases:
                    lease.wait()
            except gpuferry.Error as error:  # The sender has failed, died or taken too long.
                sys.exit(f"no cache for this request: {error}")
        pipe.send(decode(model, paged.load(), pipe.recv(), options.tokens))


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
        ferry = stack.enter_context(gpuferry.connect(daemons[0].run_dir, name="prefill"))
        context = multiprocessing.get_context("spawn")
        pipe, theirs = context.Pipe()
        arguments = options, daemons[-1].run_dir, len(prompt), theirs
        worker = context.Process(target=decode_worker, args=arguments, daemon=True)
        worker.start()
        theirs.close()

        model = load_model(options)
        paged = PagedCache(ferry, model, len(prompt), options.prefill_ranks, seed=1)
        tokens = pipe.recv()
        cache, first = prefill(model, prompt)
        paged.store(cache)
        pipe.send(first)
        # No synchronize: each transfer starts after the work queued on our stream.
        shares = zip(paged.shares(options.decode_ranks), tokens, strict=True)
        sent = [ferry.put(share, token, label="request 1") for share, token in shares]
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
