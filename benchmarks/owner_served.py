"""Memory that has no handle, against memory from `allocate`.

By default: a plain NumPy array to and from shared host memory, and the memory that this takes.
With --gpu: a shuffled KV cache between the GPU and a pinned tensor, or GPU memory with no handle.
"""

import ctypes
import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import numpy as np
import typer

import gpuferry
from gpuferry._shared import serving_area
from gpuferry._shared.gpu import driver as drivers
from gpuferry._shared.pages import HUGE_PAGE, map_pages
from gpuferry.bench.tensors import Tensors
from gpuferry.bench.workloads import WORKLOADS, Workload

REPEATS = 7


def seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(9):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def resident(pid: int | str, field: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) >> 10


def case(size: int) -> None:
    with gpuferry.embedded() as daemon, daemon.connect() as ferry:
        array = np.frombuffer(bytearray(np.random.default_rng(1).bytes(size)), np.uint8)
        shared = ferry.allocate(size)
        view = np.asarray(shared)
        bare = seconds(lambda: ctypes.memmove(view.ctypes.data, array.ctypes.data, size))
        view[:] = 0
        before = resident("self", "VmRSS"), resident(daemon.pid, "RssAnon")
        plain = ferry.register(array)
        out = seconds(lambda: ferry.put(plain, shared).wait())
        grown = resident("self", "VmRSS") - before[0], resident(daemon.pid, "RssAnon") - before[1]
        right = np.array_equal(array, view)
        array[:] = 0
        back = seconds(lambda: ferry.get(shared, plain).wait())
        print(
            f"{size >> 20} MiB: memcpy {size / bare / 1e9:.1f} GB/s; from the plain array "
            f"{bare / out:.0%} of that, to it {bare / back:.0%}; the client grew by {grown[0]} MiB "
            f"and the daemon by {grown[1]}; bytes right: {right and np.array_equal(array, view)}"
        )


def array_at(address: int, shape: tuple[int, int]) -> SimpleNamespace:
    interface = {"version": 3, "data": (address, False), "shape": shape, "typestr": "|u1"}
    return SimpleNamespace(__cuda_array_interface__=interface)


def pinned(shape: tuple[int, int]) -> tuple[str, Any]:
    """A name and an array: PyTorch's if that can pin memory, and otherwise one pinned here."""
    try:
        import torch

        if torch.cuda.is_available():
            torch.cuda.init()
            return "pinned tensor", torch.empty(shape, dtype=torch.uint8, pin_memory=True)
    except ImportError:
        pass
    driver, size = drivers.load(), shape[0] * shape[1]
    with drivers.on_gpu(driver, 0):
        driver.pin(address := map_pages(size), size)
    return "pinned, no PyTorch", array_at(address, shape)


def without_handle(shape: tuple[int, int]) -> SimpleNamespace:
    """GPU memory as vLLM's sleep mode makes it. It lasts until the process exits."""
    from cuda.bindings import driver as cu

    def call(function: Callable[..., Any], *arguments: object) -> Any:
        status, *results = function(*arguments)
        if status:
            raise RuntimeError(f"{function.__name__}: {status.name}")
        return results[0] if results else None

    driver, size = drivers.load(), -(-shape[0] * shape[1] // HUGE_PAGE) * HUGE_PAGE
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    with drivers.on_gpu(driver, 0):
        address = int(call(cu.cuMemAddressReserve, size, 0, 0, 0))
        call(cu.cuMemMap, address, size, 0, call(cu.cuMemCreate, size, properties, 0), 0)
        driver.share_chunks(address, size, 0)
    return array_at(address, shape)


def relay(
    ferry: gpuferry.Client,
    workload: Workload,
    stops: list[tuple[str, gpuferry.Region]],
    landed: Tensors,
) -> bool:
    """Time each step of passing rows along `stops`. Returns whether the last got the right bytes.

    Every stop keeps the rows in new places each time, and they leave it in another order than they
    came in. So a mistake on the way in is not undone on the way out.
    """
    random, rows = np.random.default_rng(1), workload.rows[0]
    steps = list(itertools.pairwise(stops))
    times: list[list[float]] = [[] for _ in steps]
    paths = [""] * len(steps)
    for repeat in range(1 + REPEATS):  # The first one pins memory and makes streams.
        if repeat == REPEATS:
            landed.fill(zeros=True)
        origins = reads = random.permutation(rows)[: workload.picks]
        for step, ((_, source), (_, destination)) in enumerate(steps):
            writes = random.permutation(rows)[: workload.picks]
            began = time.perf_counter()
            paths[step] = ferry.put(source[reads], destination[writes]).wait().path
            times[step].append(time.perf_counter() - began)
            order = random.permutation(workload.picks)
            origins, reads = origins[order], writes[order]
    expected = np.full(rows, -1)
    expected[reads] = origins
    right = not landed.wrong_bytes(expected)
    for ((source_name, _), (name, _)), taken, path in zip(steps, times, paths, strict=True):
        median = 1000 * statistics.median(taken[1:])
        print(f"{source_name + ' -> ' + name:34} {median:7.1f} ms  {path:10} bytes right: {right}")
    return right


def gpu_cases(workload: Workload) -> bool:
    shape = workload.rows[0], workload.row_bytes
    print(
        f"{workload.picks} shuffled pieces of {workload.row_bytes >> 10} KiB; "
        f"medians of {REPEATS}; "
        f"{serving_area.GPU_SLOTS} slots of {serving_area.GPU_SLOT_BYTES >> 20} MiB on the GPU"
    )
    source, landed = Tensors(workload, "cuda:0"), Tensors(workload, "cuda:0")
    source.fill()
    with gpuferry.embedded() as daemon, daemon.connect() as ferry:
        first, last = (("GPU", ferry.register(it.all[0])) for it in (source, landed))
        name, tensor = pinned(shape)
        routes = (
            [("allocate's host memory", ferry.allocate(shape))],
            [(name, ferry.register(tensor))],
            [("GPU, no handle", ferry.register(without_handle(shape))) for _ in range(2)],
        )
        right = [relay(ferry, workload, [first, *between, last], landed) for between in routes]
    return all(right)


def main(
    gpu: Annotated[bool, typer.Option("--gpu", help="Measure the KV cache.")] = False,
    shrink: Annotated[int, typer.Option(min=1, help="Move this many times less.")] = 1,
    slot_mib: Annotated[
        int, typer.Option(min=1, help="The size of a slot on the GPU.")
    ] = serving_area.GPU_SLOT_BYTES >> 20,
) -> None:
    serving_area.GPU_SLOT_BYTES = slot_mib << 20
    if gpu:
        raise typer.Exit(0 if gpu_cases(WORKLOADS["kv"].shrunk(shrink)) else 1)
    for gibibytes in 1, 3:
        case((gibibytes << 30) // shrink)


if __name__ == "__main__":
    typer.run(main)
