"""Park one request's KV blocks in host memory and bring them back, while another request decodes.

    python examples/kv_offload.py --device cuda --random-weights
    python examples/kv_offload.py --device cuda --allocate   # the faster kind of host memory

Both requests must get the tokens that they would have got undisturbed.

It needs `pip install torch transformers`, and no GPU. It downloads distilgpt2 (about 350 MB) from
Hugging Face, unless given --random-weights. It imports kv_handoff.py, which must lie beside it.
"""

import argparse
import sys

import torch
from kv_handoff import PROMPT, PagedCache, decode, load_model, prefill, step
from transformers import AutoTokenizer

import gpuferry


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--allocate", action="store_true", help="park in memory from allocate")
    parser.add_argument("--tokens", type=int, default=24)
    options = parser.parse_args()
    tokenizer = None if options.random_weights else AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer.encode(PROMPT) if tokenizer else list(PROMPT.encode())
    model = load_model(options)

    with gpuferry.embedded() as daemon, daemon.connect() as ferry:
        paged = PagedCache(ferry, model, len(prompt), ranks=1, seed=1)
        cache, first = prefill(model, prompt)
        paged.store(cache)
        (pool,), (layers,) = paged.regions, paged.pool
        shape, dtype = layers[:, :, paged.blocks].shape, model.dtype
        host = torch.empty(shape, dtype=dtype)
        if options.allocate:
            host = torch.from_dlpack(ferry.allocate(shape, dtype))
        parked = ferry.register(list(host))

        other_cache, other_first = prefill(model, prompt[:9])
        others = [other_first]

        def keep_decoding(what: str, transfer: gpuferry.Transfer) -> None:
            while True:
                if len(others) < options.tokens:
                    others.append(step(model, other_cache, others[-1:]))
                if transfer.done():
                    break
            receipt = transfer.wait()
            print(f"{what} {receipt.nbytes:,} bytes by {receipt.path}", receipt.reason, sep="\n  ")

        keep_decoding("parked", ferry.put(pool[:, paged.blocks], parked, priority="low"))
        # The blocks go to other requests, and this one later gets different ones.
        layers.fill_(torch.nan)
        paged.blocks = [(block + 1) % layers.shape[2] for block in reversed(paged.blocks)]
        keep_decoding("restored", ferry.get(parked, pool[:, paged.blocks], priority="high"))
        resumed = decode(model, paged.load(), first, options.tokens)

    print("resumed:", repr(tokenizer.decode(resumed)) if tokenizer else resumed)
    alone = decode(model, *prefill(model, prompt[:9]), len(others))
    if (resumed, others) != (decode(model, cache, first, options.tokens), alone):
        sys.exit("the tokens differ from those of an undisturbed run")
    print("both requests got the tokens of an undisturbed run")


if __name__ == "__main__":
    main()
