"""What a hand-off by lease costs beside a plain put, with ten and with ten thousand live leases.

Each hand-off moves eight shuffled blocks of 16 KiB in each of two layers, and is timed until both
its sender and its owner know that it is done. The exit status is 1 if a byte is wrong.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import torch

import gpuferry

SHAPE, BLOCKS, ROUNDS, REPEATS = (4096, 16 << 10), 8, 10, 20


def medians(steps: dict[str, Callable[[], object]]) -> dict[str, float]:
    """In microseconds. The steps take turns, since a shared machine's speed drifts."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            for _ in range(REPEATS):
                began = time.perf_counter()
                step()
                times[name].append(time.perf_counter() - began)
    return {name: 1e6 * statistics.median(it) for name, it in times.items()}


def measure(ferry: gpuferry.Client, owner: gpuferry.Client, device: str) -> bool:
    source = torch.randint(1, 255, (2, *SHAPE), dtype=torch.uint8).to(device)
    mine, owned = (it.allocate_like(list(source)) for it in (ferry, owner))
    for view, layer in zip(mine.arrays(torch.from_dlpack), source, strict=True):
        view.copy_(layer)
    token, random = owned.share(write=True), np.random.default_rng(1)
    theirs, ids = ferry.open(token), [random.permutation(SHAPE[0])[:BLOCKS] for _ in range(64)]
    turns = (ids[at % len(ids)] for at in range(sys.maxsize))

    def plain() -> None:
        ferry.put(mine[blocks := next(turns)], theirs[blocks], notify=b"17").wait()
        owned.receive(5)

    def unannounced() -> None:
        """The owner learns nothing of it."""
        ferry.put(mine[blocks := next(turns)], theirs[blocks]).wait()

    def by_token() -> None:
        """The same safety without a lease, but for the reach of the token."""
        opened = ferry.open(own := owned.share(write=True, ttl=60))
        ferry.put(mine[blocks := next(turns)], opened[blocks], notify=b"17").wait()
        owned.receive(5)
        owned.revoke(own)

    calls: list[float] = []

    def by_lease() -> None:
        began = time.perf_counter()
        lease = owned[blocks := next(turns)].lease(write=True)
        calls.append(time.perf_counter() - began)
        ferry.put(mine[blocks], lease.token).wait()
        lease.wait(5)

    live: list[gpuferry.Lease] = []
    for count in 10, 10_000:
        live += [owned[next(turns)].lease(timeout=None) for _ in range(count - len(live))]
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(ferry.open, [lease.token for lease in live]))
        steps: dict[str, Callable[[], object]] = {"plain put": plain, "by lease": by_lease}
        steps |= {"by a token of its own": by_token, "one local call": owned.share}
        steps["a put with no notify"] = unannounced
        found = medians(steps) | {"the call that leases": 1e6 * statistics.median(calls)}
        figures = ", ".join(f"{name} {us:.0f} us" for name, us in found.items())
        calls.clear()
        print(f"  {count} live leases: {figures}")
    moved = np.unique(ids)
    arrived = owned.arrays(torch.from_dlpack)
    for layer in arrived:
        layer.zero_()
    if source.is_cuda:
        torch.cuda.synchronize()
    for _ in ids:
        by_lease()
    expected = torch.zeros_like(source)
    expected[:, moved] = source[:, moved]
    return bool(torch.equal(torch.stack(arrived), expected))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    device, right = parser.parse_args().device, True
    for nodes, title in (1, "One node"), (2, "Two daemons on loopback"):
        print(f"{title}, {device}:")
        with ExitStack() as stack:
            daemons = [stack.enter_context(gpuferry.embedded()) for _ in range(nodes)]
            ferry, owner = (stack.enter_context(daemons[at].connect()) for at in (0, -1))
            right &= measure(ferry, owner, device)
    sys.exit(0 if right else "a byte is wrong")


if __name__ == "__main__":
    main()
