"""One plain copy within one process, to show what the hardware itself can do."""

import ctypes
from collections.abc import Callable, Iterable, Sequence

from gpuferry._shared.gpu import driver as drivers
from gpuferry.bench.tensors import Rows, Tensor
from gpuferry.errors import Unsupported


class Bare:
    """Moves one row of a single tensor. The sender and the receiver must share a process."""

    name = "bare"

    def start(self, sending: bool) -> None:
        pass

    def register(self, tensors: Sequence[Tensor]) -> int:
        (self._ours,) = tensors
        if self._ours.gpu is not None:
            drivers.load().enter(self._ours.gpu)
        return self._ours.address

    def connect(self, receiver: int) -> None:
        self._theirs = receiver

    def mover(self, sources: Rows | None, destinations: Rows | None) -> Callable[[], str]:
        if sources is None or destinations is None or len(sources) != 1:
            raise Unsupported("a bare copy moves one row")
        size = self._ours.row_bytes
        source = self._ours.address + int(sources[0]) * size
        destination = self._theirs + int(destinations[0]) * size

        def on_host() -> str:
            ctypes.memmove(destination, source, size)
            return "memmove"

        if self._ours.gpu is None:
            return on_host
        driver = drivers.load()

        def on_gpu() -> str:
            driver.copy(destination, source, size, 0)
            driver.synchronize(0)
            return "copy"

        return on_gpu

    def pipeline(self, pairs: Iterable[tuple[int, int]], depth: int) -> bool:
        return False
