"""The sending and the receiving end of the sweep, each of which lives in a worker process.

Each holds one buffer for all cells, and shows it to its engine as rows of the cell's piece size.
"""

import copy
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from prepared_engine import PreparedFerry
from prototype_engine import Prototype
from sweep_cells import IDLE_SECONDS, KIB, Cell
from torch_engine import as_words

from gpuferry._memory.allocations import gpu_named
from gpuferry.bench.engine import Engine
from gpuferry.bench.tensors import Rows, Tensor, Tensors
from gpuferry.bench.workloads import Workload

_WARM_UPS, _WARM_UP_SECONDS = 3, 0.1
#: The daemon replays a prepared transfer only after a few starts, which matters if it is quick.
_PREPARED_WARM_UPS, _QUICK_SECONDS = 6, 0.005
#: A cell gets this many repeats even beyond its budget, unless they take longer than this.
_LEAST_REPEATS, _LEAST_REPEATS_SECONDS = 3, 0.5
#: The most transfers that are made ready together, so that they can run with nothing between them.
_BATCH = 16
_PREPARING = PreparedFerry, Prototype


class _Ready(NamedTuple):
    """A transfer whose rows have been drawn, and the call that makes it."""

    sources: Rows
    destinations: Rows
    move: Callable[[], str]


def _source_memory(nbytes: int, device: str) -> Tensor:
    """Random bytes, which are the same in every process."""
    tensors = Tensors(Workload("sweep", 4 * KIB, (nbytes // (4 * KIB),), 0, 0), device)
    tensors.fill()
    return tensors.all[0]


class Sender:
    """Times transfers. It owns the source and its engine until its process is killed."""

    def __init__(self, engine: Engine, nbytes: int, device: str) -> None:
        self._engine, self._source = engine, _source_memory(nbytes, device)
        self._random = np.random.default_rng(1)

    def ready(self) -> None:
        """Do nothing. A worker builds its object at the first call, so this waits for that."""

    def start(self) -> None:
        self._engine.start(True)

    def connect(self, piece_bytes: int, receiver: Any) -> None:
        self._source = self._source.with_rows_of(piece_bytes)
        self._engine.register([self._source])
        self._engine.connect(receiver)

    def _draw(self, cell: Cell) -> _Ready:
        sources, destinations = (
            self._random.choice(self._source.rows, cell.pieces, replace=False) for _ in range(2)
        )
        return _Ready(sources, destinations, self._engine.mover(sources, destinations))

    def warm_up(self, cell: Cell, budget: float) -> None:
        """Run a few transfers untimed, and make the first batch ready."""
        if isinstance(self._engine, _PREPARING):
            self._engine.release()
        times: list[float] = []
        while len(times) < _WARM_UPS and sum(times) < _WARM_UP_SECONDS:
            move, began = self._draw(cell).move, time.perf_counter()
            move()
            times.append(time.perf_counter() - began)
        each = min(times) + IDLE_SECONDS * cell.idle
        self._batch = [self._draw(cell) for _ in range(max(1, min(_BATCH, int(budget / 4 / each))))]
        if isinstance(self._engine, _PREPARING):
            starts = _PREPARED_WARM_UPS if min(times) < _QUICK_SECONDS else 1
            for transfer in starts * self._batch:
                transfer.move()

    def time(self, cell: Cell, budget: float) -> tuple[dict[str, Any], Rows]:
        """Time transfers for about `budget` seconds.

        Returns their figures, and the source row that each destination row should now hold, or -1.
        """
        times: list[float] = []
        paths, origins = [], np.full(self._source.rows, -1)
        first = time.perf_counter()
        while True:
            for transfer in self._batch:
                if cell.idle:
                    time.sleep(IDLE_SECONDS)
                began = time.perf_counter()
                path = transfer.move()
                times.append(time.perf_counter() - began)
                paths.append(path)
            for transfer in self._batch:
                origins[transfer.destinations] = transfer.sources
            spent = time.perf_counter() - first
            if spent > budget and (len(times) >= _LEAST_REPEATS or spent > _LEAST_REPEATS_SECONDS):
                break
            # Prepared transfers exist to be started again. Any other gets new indices each time.
            if not isinstance(self._engine, _PREPARING):
                self._batch = [self._draw(cell) for _ in self._batch]
        figures = {
            "median_seconds": statistics.median(times),
            "p90_seconds": float(np.quantile(times, 0.9)),
            "repeats": len(times),
            "path": statistics.mode(paths),
        }
        return figures, origins


class Receiver:
    """Checks what arrived. It owns the destination and its engine until its process is killed.

    It keeps its own copy of the source, and compares on the device with PyTorch: reading the whole
    destination back to the host after every cell would take longer than the timing does.
    """

    def __init__(self, engine: Engine, nbytes: int, device: str) -> None:
        import torch

        # Its idle threads would spin, and take cores from the transfers.
        torch.set_num_threads(1)
        self._torch, self._receiving_engine = torch, engine
        self._reference = _source_memory(nbytes, device)
        self._destination = Tensor(self._reference.rows, 4 * KIB, gpu_named(device))

    def ready(self) -> None:
        """Check once now, because PyTorch loads each kernel at its first use, which is slow."""
        self.clear()
        self.wrong_bytes(np.full(self._destination.rows, -1))

    def start(self) -> None:
        self._receiving_engine.start(False)

    def offer(self, piece_bytes: int) -> Any:
        """Register the destination as rows of this size, and return what the sender needs."""
        self._reference = self._reference.with_rows_of(piece_bytes)
        self._destination = self._destination.with_rows_of(piece_bytes)
        return self._receiving_engine.register([self._destination])

    def clear(self) -> None:
        words = as_words(self._destination).zero_()
        if words.is_cuda:
            self._torch.cuda.synchronize(words.device)

    def wrong_bytes(self, origins: Rows) -> int:
        """Count them in the whole destination. Row `i` should hold source row `origins[i]`."""
        torch, found = self._torch, as_words(self._destination)
        rows = torch.from_numpy(origins).to(found.device)
        expected = as_words(self._reference).index_select(0, rows.clamp(min=0))
        expected.masked_fill_((rows < 0)[:, None], 0)
        if torch.equal(found, expected):
            return 0
        # Counting needs several times the memory that it covers, so count a little at a time.
        differences = expected.bitwise_xor_(found).view(torch.uint8).flatten().split(1 << 26)
        return sum(int(part.count_nonzero()) for part in differences)


class BothEnds(Sender, Receiver):
    """A sender and a receiver in one process, for the bare copy."""

    def __init__(self, engine: Engine, nbytes: int, device: str) -> None:
        Sender.__init__(self, engine, nbytes, device)
        Receiver.__init__(self, copy.copy(engine), nbytes, device)
