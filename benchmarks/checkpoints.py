"""Load a checkpoint into a model's own tensors, beside InstantTensor and `safetensors`.

The weights are Llama-3.1-8B's 291 tensors, in four files. A load is timed from the files' names
until the GPU has every byte. Registering the model, which a process does once, is timed apart.
 The exit status is 1 if a byte is wrong.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import safetensors
import torch
import typer
from llama_weights import Tensors, checksum, new_model, randomize, synchronize

import gpuferry

SHARDS, THREADS, BUFFER_BYTES = 4, 12, 8 << 20


def by_gpuferry(ferry: gpuferry.Client, files: list[Path], region: gpuferry.Region) -> None:
    with ferry.open_checkpoint(files[0].parent if len(files) > 1 else files[0]) as checkpoint:
        ferry.put(checkpoint, region, timeout=None, missing="skip").wait()


def by_bare_threads(files: list[Path], model: Tensors) -> None:
    """The ceiling: threads read into buffers that are pinned already, and nothing is checked."""
    work = []
    for file in files:
        with safetensors.safe_open(file, "pt") as opened:
            tensors = [model[name].view(torch.uint8).ravel() for name in opened.offset_keys()]
        offset = file.stat().st_size - sum(map(len, tensors))
        for piece in (piece for it in tensors for piece in it.split(BUFFER_BYTES)):
            work.append((file, offset, piece))
            offset += len(piece)
    todo = iter(work)

    def read(buffers: torch.Tensor) -> None:
        stream, copied = torch.cuda.Stream(), [torch.cuda.Event(blocking=True) for _ in buffers]
        views = buffers.numpy()
        with torch.cuda.stream(stream):
            for turn, (file, offset, piece) in enumerate(todo):
                copied[slot := turn % 2].synchronize()
                os.preadv(opened_files[file].fileno(), [views[slot, : len(piece)]], offset)
                piece.copy_(buffers[slot, : len(piece)], non_blocking=True)
                copied[slot].record()

    with ExitStack() as stack, ThreadPoolExecutor(THREADS) as pool:
        opened_files = {file: stack.enter_context(file.open("rb")) for file in files}
        list(pool.map(read, pinned_buffers()))


@cache
def pinned_buffers() -> torch.Tensor:
    return torch.empty(THREADS, 2, BUFFER_BYTES, dtype=torch.uint8, pin_memory=True)


def by_instanttensor(files: list[Path], model: Tensors) -> None:
    import instanttensor

    with instanttensor.safe_open(list(map(str, files)), framework="pt", device=0) as opened:
        for name, tensor in opened.tensors():
            model[name].copy_(tensor)


def by_safetensors(files: list[Path], model: Tensors) -> None:
    for file in files:
        with safetensors.safe_open(file, "pt") as opened:
            for name in opened.offset_keys():
                model[name].copy_(opened.get_tensor(name))


def evict(file: Path) -> None:
    with file.open("rb") as opened:
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare(
    loaders: dict[str, Callable[[list[Path], Tensors], None]],
    files: list[Path],
    model: Tensors,
    rounds: int,
    is_cold: bool,
) -> None:
    expected, nbytes = checksum(model), sum(it.nbytes for it in model.values())
    speeds: dict[str, list[float]] = {name: [] for name in loaders}
    for _ in range(rounds):
        for name, load in loaders.items():
            for tensor in model.values():
                tensor.zero_()
            for file in files if is_cold else ():
                evict(file)
            synchronize()
            began = time.perf_counter()
            load(files, model)
            synchronize()
            speeds[name].append(nbytes / (time.perf_counter() - began) / 1e9)
            if checksum(model) != expected:
                raise SystemExit(f"{name}: a byte is wrong")
    print(f"{nbytes / 1e9:.2f} GB from {'a cold disk' if is_cold else 'the page cache'}:")
    for name, found in speeds.items():
        each = ", ".join(f"{it:.1f}" for it in found)
        print(f"  {name}: {statistics.median(found):.2f} GB/s ({each})", flush=True)


def main(
    device: str = "cuda:0",
    shrink: Annotated[int, typer.Option(min=1, help="Use so many times fewer rows.")] = 1,
    folder: Annotated[Path | None, typer.Option(help="On the disk to measure.")] = None,
    rounds: int = 3,
) -> None:
    os.environ.setdefault("INSTANTTENSOR_BACKEND", "BUFFERED")  # Its fastest from the page cache.
    randomize(model := new_model(device, shrink))
    shards = [dict(list(model.items())[at::SHARDS]) for at in range(SHARDS)]
    with (
        tempfile.TemporaryDirectory(dir=folder) as where,
        gpuferry.embedded() as daemon,
        daemon.connect() as ferry,
    ):
        files = [Path(where, f"model-{n + 1}-of-{SHARDS}.safetensors") for n in range(SHARDS)]
        with ExitStack() as stack:
            regions, began = (
                [stack.enter_context(ferry.register(it)) for it in shards],
                time.perf_counter(),
            )
            saves = list(map(ferry.save_checkpoint, regions, files))
            nbytes = sum(it.wait().nbytes for it in saves)
            print(f"saved and synced at {nbytes / (time.perf_counter() - began) / 1e9:.2f} GB/s")
        began = time.perf_counter()
        region = ferry.register(model)
        print(f"registering the model took {1e3 * (time.perf_counter() - began):.0f} ms")
        loaders: dict[str, Callable[[list[Path], Tensors], None]] = {
            "gpuferry": lambda files, _: by_gpuferry(ferry, files, region),
            "safetensors": by_safetensors,
        }
        others = dict(loaders)
        if device != "cpu":
            pinned_buffers()
            others["bare threads"] = by_bare_threads
            others |= {"InstantTensor": by_instanttensor} if find_spec("instanttensor") else {}
        compare(others, files, model, rounds, is_cold=False)
        compare(loaders, files[:1], shards[0], rounds, is_cold=True)


if __name__ == "__main__":
    typer.run(main)
