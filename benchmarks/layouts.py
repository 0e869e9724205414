"""Strided views, beside PyTorch's own `copy_` between the same two tensors.

A put is timed until `wait` returns, and `copy_` until `synchronize` does. After each way the
destination is compared with the source, having been wiped before it.

"First" is the first put between two regions that have just been registered. "Least" is what any
put of a layout that is new must do: work out its launch, with no check and no daemon, and run it.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from typing import Annotated, Any

import torch
import typer

import gpuferry
from gpuferry._shared.gpu import driver as drivers
from gpuferry._shared.gpu import grid_launch, scatter
from gpuferry._shared.grids import Axis, Grid

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
SHAPES = (256, 256), (1024, 1024), (7168, 2048), (16384, 8192)


def cases(
    ends: tuple[str, str], shapes: tuple[tuple[int, int], ...]
) -> Iterator[tuple[str, Any, Any]]:
    """Each one's name, source and destination."""

    def made(end: int, size: int, *shape: int) -> Any:
        tensor = torch.randint(1, 120, shape, dtype=INTEGERS[size], device=ends[end])
        return tensor.pin_memory() if ends[end] == "cpu" != ends[1 - end] else tensor

    for rows, columns in shapes:
        for size in INTEGERS:
            name = f"{rows} x {columns} transposed, {size} B"
            yield name, made(0, size, rows, columns), made(1, size, columns, rows).T
    for size in 1, 4:
        others = {
            "7167 x 2049 transposed": made(0, size, 2049, 7167).T,
            "7168 x 2048, every other column": made(0, size, 7168, 4096)[:, ::2],
            "7168 x 2048, one column expanded": made(0, size, 7168, 1).expand(-1, 2048),
            "512 x 256 x 128 permuted": made(0, size, 128, 512, 256).permute(1, 2, 0),
            "262144 x 64 of 128 columns": made(0, size, 262144, 128)[:, :64],
            "2048 x 2048 x 3, channels to last": made(0, size, 3, 2048, 2048).permute(1, 2, 0),
            "3 x 2048 x 2048, channels to first": made(0, size, 2048, 2048, 3).permute(2, 0, 1),
        }
        for name, source in others.items():
            yield f"{name}, {size} B", source, made(1, size, *source.shape)


def microseconds(copy: Callable[[], object], source: Any, destination: Any) -> float:
    """The median of as many copies as fit in a moment, after a warm-up."""
    for _ in range(6):
        copy()
    destination.zero_()
    synchronize()
    times: list[float] = []
    while len(times) < 5 or (sum(times) < 0.03 and len(times) < 200):
        began = time.perf_counter()
        copy()
        times.append(time.perf_counter() - began)
    if not torch.equal(source.to(destination.device), destination):
        raise SystemExit("wrong bytes")
    return statistics.median(times) * 1e6


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@cache
def launch_on_first_gpu() -> grid_launch.GridLaunch:
    return grid_launch.GridLaunch(scatter.Kernels(driver := drivers.load(), driver.gpus[0]))


def least(source: Any, destination: Any) -> float:
    def grid_of(tensor: Any) -> Grid:
        sizes = zip(tensor.shape, tensor.stride(), strict=True)
        axes = tuple(Axis(size, stride * tensor.itemsize) for size, stride in sizes)
        return Grid(tensor.data_ptr(), axes, tensor.itemsize)

    def copy() -> None:
        launch.describe(grid_launch._work(*grids), 0)
        launch.queue(0)
        synchronize()

    launch, grids = launch_on_first_gpu(), (grid_of(source), grid_of(destination))
    return microseconds(copy, source, destination)


def first_put(
    ferry: gpuferry.Client, owner: gpuferry.Client, source: Any, destination: Any
) -> float:
    with ExitStack() as stack:
        pairs, times = [], []
        for _ in range(9):
            mine = stack.enter_context(ferry.register(source))
            owned = stack.enter_context(owner.register(destination))
            pairs.append((mine, ferry.open(owned.share(write=True))))
        for pair in pairs:
            began = time.perf_counter()
            ferry.put(*pair).wait()
            times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e6


def row(ferry: gpuferry.Client, owner: gpuferry.Client, source: Any, destination: Any) -> str:
    def by_torch() -> None:
        destination.copy_(source)
        synchronize()

    bare = microseconds(by_torch, source, destination)
    with ferry.register(source) as mine, owner.register(destination) as owned:
        theirs = ferry.open(owned.share(write=True))
        put = microseconds(lambda: ferry.put(mine, theirs).wait(), source, destination)
        labelled = microseconds(
            lambda: ferry.put(mine, theirs, label="w", timeout=9).wait(), source, destination
        )
    times = [put, labelled, first_put(ferry, owner, source, destination)]
    if source.is_cuda and destination.is_cuda:
        times.append(least(source, destination))
    return " | ".join([f"{bare:,.0f}", *(f"{it:,.0f} ({it / bare:.2f})" for it in times)])


def main(
    source: Annotated[str, typer.Option(help="The source's device.")] = "cuda",
    destination: Annotated[str, typer.Option(help="The destination's device.")] = "cuda",
    only: Annotated[str, typer.Option(help="Text that a case's name must have.")] = "",
) -> None:
    shapes = SHAPES[:-1] if "cpu" in (source, destination) else SHAPES
    print("| Layout, element | `copy_`, us | Put, us (ratio) | With keywords | First | Least |")
    print("|---|--:|--:|--:|--:|--:|")
    with gpuferry.embedded() as daemon, daemon.connect() as ferry, daemon.connect() as owner:
        for name, *tensors in cases((source, destination), shapes):
            if only in name:
                print(f"| {name} | {row(ferry, owner, *tensors)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
