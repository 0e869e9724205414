"""An application that keeps the GPU busy from a process of its own. Needs PyTorch."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from gpuferry.bench.process import Process

_SIZE, _BATCH = 8192, 20


class _Products:
    def __init__(self) -> None:
        import torch

        self._torch = torch
        self._matrix = torch.randn(_SIZE, _SIZE, dtype=torch.bfloat16, device="cuda")
        self._thread, self._stopping = ThreadPoolExecutor(1), threading.Event()

    def _batch(self) -> None:
        for _ in range(_BATCH):
            self._torch.matmul(self._matrix, self._matrix)
        self._torch.cuda.synchronize()

    def _run(self) -> float:
        began, products = time.perf_counter(), 0
        while not (products and self._stopping.is_set()):
            self._batch()
            products += _BATCH
        return 2 * _SIZE**3 * products / (time.perf_counter() - began) / 1e12

    def start(self) -> None:
        self._stopping.clear()
        self._thread.submit(self._batch).result()
        self._running = self._thread.submit(self._run)

    def stop(self) -> float:
        self._stopping.set()
        return self._running.result()


class Gemm(Process):
    #: During the last `running`.
    teraflops = 0.0

    def __init__(self) -> None:
        super().__init__(_Products)

    @contextmanager
    def running(self) -> Iterator[None]:
        self.call("start")
        try:
            yield
        finally:
            self.teraflops = self.call("stop")
