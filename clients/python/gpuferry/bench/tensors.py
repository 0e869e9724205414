"""Memory to measure with, filled and checked without the engine under test."""

import copy as copying
import ctypes
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuferry._memory.allocations import ShareableBuffer, gpu_named
from gpuferry._shared.array_spec import checked_spec
from gpuferry._shared.gpu import driver as drivers
from gpuferry.bench.workloads import Workload

Rows: TypeAlias = NDArray[np.int64]

_CHUNK = 8 << 20
_NOISE_ROWS = 251


class Tensor:
    """Rows of bytes that any engine can take, by address or by DLPack. Freed when collected."""

    def __init__(self, rows: int, row_bytes: int, gpu: int | None) -> None:
        self.rows, self.row_bytes, self.gpu = rows, row_bytes, gpu
        self._buffer = ShareableBuffer(rows * row_bytes, gpu)
        self.address, self.nbytes = self._buffer.address, self._buffer.size

    def with_rows_of(self, row_bytes: int) -> Self:
        """A view of the same memory as rows of another size, which must divide it."""
        view = copying.copy(self)
        view.rows, view.row_bytes = self.nbytes // row_bytes, row_bytes
        return view

    def __dlpack__(self) -> Any:
        return self._buffer.capsule(checked_spec("uint8", (self.rows, self.row_bytes)), None)


def copy(destination: int, source: int, size: int, gpu: int | None) -> None:
    if gpu is None:
        ctypes.memmove(destination, source, size)
        return
    driver = drivers.load()
    with drivers.on_gpu(driver, gpu):
        driver.copy(destination, source, size, 0)
        driver.synchronize(0)


class Tensors:
    """The tensors on one side of a workload, which it owns until it is collected.

    A row's content is computed from its *origin*, the number of the source row that it came from.
    So the receiver can check every byte without being sent a second copy.
    """

    def __init__(self, workload: Workload, device: str) -> None:
        gpu = gpu_named(device)
        self.all = [Tensor(rows, workload.row_bytes, gpu) for rows in workload.rows]
        shape = _NOISE_ROWS, workload.row_bytes // 8
        self._noise = np.random.default_rng(0).integers(1 << 64, size=shape, dtype=np.uint64)

    def _content(self, number: int, origins: Rows) -> NDArray[np.uint64]:
        """Rows of tensor `number` with these origins: random, no two alike, and zeros for -1."""
        content = self._noise[origins % _NOISE_ROWS]
        salts = (origins + (number << 32)).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        content += salts[:, None]
        content[origins < 0] = 0
        return content

    def _chunks(self) -> Iterator[tuple[int, Tensor, int, int]]:
        for number, tensor in enumerate(self.all):
            step = _CHUNK // tensor.row_bytes
            for row in range(0, tensor.rows, step):
                yield number, tensor, row, min(row + step, tensor.rows)

    def _each_chunk(self, work: Callable[[int, Tensor, int, int], int]) -> int:
        with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as threads:
            return sum(threads.map(lambda chunk: work(*chunk), self._chunks()))

    def fill(self, zeros: bool = False) -> None:
        def write(number: int, tensor: Tensor, begin: int, end: int) -> int:
            origins = np.full(end - begin, -1) if zeros else np.arange(begin, end)
            content, at = self._content(number, origins), tensor.address + begin * tensor.row_bytes
            copy(at, content.ctypes.data, content.nbytes, tensor.gpu)
            return 0

        self._each_chunk(write)

    def wrong_bytes(self, origins: Rows) -> int:
        """Count wrong bytes. Row `i` of every tensor should hold source row `origins[i]`."""

        def compare(number: int, tensor: Tensor, begin: int, end: int) -> int:
            expected = self._content(number, origins[begin:end])
            found, at = np.empty_like(expected), tensor.address + begin * tensor.row_bytes
            copy(found.ctypes.data, at, found.nbytes, tensor.gpu)
            found ^= expected
            return int(np.count_nonzero(found.view(np.uint8))) if found.any() else 0

        return self._each_chunk(compare)


def bare_copy_seconds(size: int, devices: Sequence[str]) -> float:
    """Time one copy of one piece within one process, to show what the hardware itself can do."""
    source, destination = (ShareableBuffer(size, gpu_named(device)) for device in devices)
    gpu = destination.gpu if source.gpu is None else source.gpu
    noise = np.random.default_rng(0).integers(256, size=min(size, _CHUNK), dtype=np.uint8)
    for at in range(0, size, len(noise)):
        copy(source.address + at, noise.ctypes.data, min(len(noise), size - at), source.gpu)
    with ExitStack() as stack:
        if gpu is not None:
            driver = drivers.load()
            stack.enter_context(drivers.on_gpu(driver, gpu))
            for buffer in source, destination:
                if buffer.gpu is None:
                    driver.pin(buffer.address, size)
                    stack.callback(driver.unpin, buffer.address)
        times = []
        for _ in range(9 if size > _CHUNK else 999):
            began = time.perf_counter()
            if gpu is None:
                ctypes.memmove(destination.address, source.address, size)
            else:
                driver.copy(destination.address, source.address, size, 0)
                driver.synchronize(0)
            times.append(time.perf_counter() - began)
    return statistics.median(times)
