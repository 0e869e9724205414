"""What a user can write with no engine: PyTorch's own operations on a tensor shared by CUDA IPC."""

from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

from gpuferry._shared.gpu import driver
from gpuferry.bench.tensors import Rows, Tensor
from gpuferry.errors import Unsupported


def as_words(tensor: Tensor) -> Any:
    """View the rows in PyTorch as 8-byte words, on which its kernels are faster than on bytes."""
    import torch

    return torch.from_dlpack(tensor.__dlpack__()).view(torch.int64)


class PyTorch:
    """Moves rows of a single tensor. It keeps the receiver's memory open until its process ends."""

    name = "PyTorch"

    def start(self, sending: bool) -> None:
        import torch

        self._torch, self._their_address = torch, 0

    def register(self, tensors: Sequence[Tensor]) -> bytes:
        (tensor,) = tensors
        if tensor.gpu is None:
            raise Unsupported("CUDA IPC needs GPU memory")
        self._ours = as_words(tensor)
        # PyTorch shares only memory from its own allocator, so the driver makes the handle.
        driver.load().enter(tensor.gpu)
        return driver.load().export_ipc(tensor.address)

    def connect(self, receiver: bytes) -> None:
        self._their_address = self._their_address or driver.load().open_ipc(receiver)[0]
        interface = {
            "version": 2,
            "typestr": "<i8",
            "shape": tuple(self._ours.shape),
            "strides": None,
            "data": (self._their_address, False),
        }
        self._theirs = self._torch.as_tensor(
            SimpleNamespace(__cuda_array_interface__=interface), device=self._ours.device
        )

    def mover(self, sources: Rows | None, destinations: Rows | None) -> Callable[[], str]:
        if sources is None or destinations is None:
            raise Unsupported("the PyTorch engine moves only chosen rows")
        torch, ours, theirs, device = self._torch, self._ours, self._theirs, self._ours.device
        synchronize = torch.cuda.current_stream(device).synchronize
        source, destination = int(sources[0]), int(destinations[0])
        reads, writes = torch.from_numpy(sources), torch.from_numpy(destinations)

        def move_one() -> str:
            theirs[destination].copy_(ours[source])
            synchronize()
            return "copy_"

        def move_many() -> str:
            rows = ours.index_select(0, reads.to(device, non_blocking=True))
            theirs.index_copy_(0, writes.to(device, non_blocking=True), rows)
            synchronize()
            return "index_copy_"

        return move_one if len(sources) == 1 else move_many

    def pipeline(self, pairs: Iterable[tuple[int, int]], depth: int) -> bool:
        return False
