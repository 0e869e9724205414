"""How soon a second process has kept weights, and how soon a client works after a restart.

The weights are Llama-3.1-8B's 291 tensors. The exit status is 1 if a byte is wrong.
"""

import argparse
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from typing import Any

import torch

import gpuferry
from gpuferry.bench.workloads import WORKLOADS

ROUNDS = 5


def shapes(shrink: int) -> dict[str, torch.Tensor]:
    rows = WORKLOADS["weights"].shrunk(shrink).rows
    return {
        f"tensor.{at}": torch.empty(count, 4096, dtype=torch.int16, device="meta")
        for at, count in enumerate(rows)
    }


def fill(tensors: dict[str, torch.Tensor]) -> None:
    for at, tensor in enumerate(tensors.values()):
        tensor.fill_(at + 1)


def is_filled(tensors: dict[str, torch.Tensor]) -> bool:
    return all(it.min() == at + 1 == it.max() for at, it in enumerate(tensors.values()))


def used_bytes(device: str) -> int:
    if device == "cpu":
        return 0
    free, total = torch.cuda.mem_get_info(device)
    return int(total - free)


def make(run_dir: str, device: str, shrink: int) -> None:
    region = gpuferry.connect(run_dir).allocate_like(shapes(shrink), device)
    fill(region.arrays(torch.from_dlpack))
    region.keep("weights")
    os.kill(os.getpid(), signal.SIGKILL)


def take(run_dir: str, device: str) -> tuple[float, int, bool]:
    """Seconds, and the rise in the GPU's used memory. The process has its context beforehand."""
    torch.zeros(1, device=device)
    with gpuferry.connect(run_dir) as ferry:
        before, began = used_bytes(device), time.perf_counter()
        tensors = ferry.kept("weights").arrays(torch.from_dlpack)
        return time.perf_counter() - began, used_bytes(device) - before, is_filled(tensors)


def measure_taking(device: str, shrink: int) -> bool:
    spawning = multiprocessing.get_context("spawn")
    with gpuferry.embedded() as daemon:
        maker = spawning.Process(target=make, args=(daemon.run_dir, device, shrink))
        maker.start()
        maker.join()
        with spawning.Pool(1, maxtasksperchild=1) as pool:
            results = [pool.apply(take, (daemon.run_dir, device)) for _ in range(ROUNDS)]
    times, growths, right = zip(*results, strict=True)
    growth = "" if device == "cpu" else f"; GPU memory grew by at most {max(growths) / 1e6:.1f} MB"
    print(f"taking kept weights: {summary(times)}{growth}")
    return all(right)


def measure_return(device: str, shrink: int, kind: str, **settings: Any) -> bool:
    """From the new daemon's first answer to a status call, until a transfer has succeeded."""
    with tempfile.TemporaryDirectory() as run_dir, ExitStack() as running:
        daemon = running.enter_context(gpuferry.embedded(run_dir=run_dir, **settings))
        with gpuferry.connect(run_dir, reconnect=120) as ferry:
            if kind == "registered":
                like = shapes(shrink).items()
                tensors = {name: torch.empty_like(it, device=device) for name, it in like}
                region = ferry.register(tensors)
            else:
                region = ferry.allocate_like(shapes(shrink), device)
                tensors = region.arrays(torch.from_dlpack)
                region.keep("weights")
            fill(tensors)
            theirs, row = ferry.open(region.share()), ferry.allocate(4096, "int16", device)
            times, right = [], True
            for part in range(ROUNDS):
                os.kill(daemon.pid, signal.SIGKILL)
                running.close()
                daemon = running.enter_context(gpuferry.embedded(run_dir=run_dir, **settings))
                began = time.perf_counter()
                ferry.get(theirs.part(part)[0], row).wait()
                times.append(time.perf_counter() - began)
                right &= bool((torch.from_dlpack(row) == part + 1).all())
    print(f"working again, {kind}, {settings or 'default settings'}: {summary(times)}")
    return right and is_filled(tensors)


def summary(times: Any) -> str:
    return f"median {1000 * statistics.median(times):.1f} ms, longest {1000 * max(times):.1f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--shrink", type=int, default=1, help="use so many times fewer rows")
    options = parser.parse_args()
    size = WORKLOADS["weights"].shrunk(options.shrink).footprint
    print(f"{size / 1e9:.2f} GB in {len(shapes(options.shrink))} tensors on {options.device}")
    right = measure_taking(options.device, options.shrink)
    for kind in "registered", "kept":
        for settings in [{}] if options.device == "cpu" else [{}, {"eager_contexts": True}]:
            right &= measure_return(options.device, options.shrink, kind, **settings)
    sys.exit(0 if right else "a byte is wrong")


if __name__ == "__main__":
    main()
