"""Say what the benchmark needs from a transfer engine, and provide that for gpuferry.

The engines that gpuferry is compared with are in the repository's `benchmarks/`.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import gpuferry
from gpuferry._shared.gpu import driver as drivers
from gpuferry.bench.tensors import Rows, Tensor


class Engine(Protocol):
    """A library that moves rows of tensors from a sending process to a receiving one.

    It is pickled into both processes, so it must acquire nothing before `start`. It is never
    closed: the processes are killed.
    """

    name: str

    def start(self, sending: bool) -> None: ...
    def register(self, tensors: Sequence[Tensor]) -> Any:
        """Returns what the sender needs in order to reach these tensors.

        This and `connect` may be called again, with the same memory as rows of another size.
        """

    def connect(self, receiver: Any) -> None: ...
    def mover(self, sources: Rows | None, destinations: Rows | None) -> Callable[[], str]:
        """Return the call to time, which moves these rows (all if None) and waits for them.

        That call returns the name of the path that the bytes took.
        """

    def pipeline(self, pairs: Iterable[tuple[int, int]], depth: int) -> bool:
        """Move single rows, `depth` at a time. False if the engine has no such mode."""


class Ferry:
    """gpuferry as an `Engine`. In each process it owns a client and a region until that exits."""

    name = "gpuferry"

    def __init__(self, sender: str | None, receiver: str | None) -> None:
        self.targets = receiver, sender

    def start(self, sending: bool) -> None:
        self._client = gpuferry.connect(self.targets[sending])

    def register(self, tensors: Sequence[Tensor]) -> str:
        if (gpu := tensors[0].gpu) is not None:
            drivers.load().enter(gpu)  # As it is in any thread that uses a GPU framework.
        named = {f"tensor.{number}": tensor for number, tensor in enumerate(tensors)}
        self._ours = self._client.register(named if len(tensors) > 1 else tensors[0])
        return self._ours.share(write=True)

    def connect(self, receiver: str) -> None:
        self._theirs = self._client.open(receiver)

    def mover(self, sources: Rows | None, destinations: Rows | None) -> Callable[[], str]:
        put, ours, theirs = self._client.put, self._ours, self._theirs
        if sources is None or destinations is None:
            return lambda: _named(put(ours, theirs).wait())
        source, destination = (int(r[0]) if len(r) == 1 else r for r in (sources, destinations))
        return lambda: _named(put(ours[source], theirs[destination]).wait())

    def pipeline(self, pairs: Iterable[tuple[int, int]], depth: int) -> bool:
        running: deque[gpuferry.Transfer] = deque()
        for source, destination in pairs:
            if len(running) == depth:
                running.popleft().wait()
            running.append(self._client.put(self._ours[source], self._theirs[destination]))
        for transfer in running:
            transfer.wait()
        return True


def _named(receipt: gpuferry.Receipt) -> str:
    return receipt.path if receipt.transport == "local" else f"{receipt.transport} {receipt.path}"
