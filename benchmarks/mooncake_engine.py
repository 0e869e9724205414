"""Mooncake's transfer engine, with the fastest settings that we found for it."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from gpuferry._shared.gpu import driver
from gpuferry.bench.tensors import Rows, Tensor
from gpuferry.errors import Unavailable

_TCP = {
    "MC_FORCE_TCP": "1",
    "MC_NUM_TCP_IO_THREADS": "8",
    "MC_TCP_LANES_PER_PEER": "8",
    "MC_TCP_SLICE_SIZE": "4194304",
}
_TCP_PIECES_PER_CALL = 512


class Mooncake:
    name = "Mooncake"

    def __init__(self, tcp: bool) -> None:
        self._tcp = tcp
        self._ours: list[int] = []

    def start(self, sending: bool) -> None:
        os.environ.update(_TCP if self._tcp else {"MC_INTRANODE_NVLINK": "1"})
        os.environ.update(
            MC_TCP_BIND_ADDRESS="127.0.0.1", MC_LOG_LEVEL="ERROR", GLOG_minloglevel="2"
        )
        os.dup2(2, 1)
        from mooncake.engine import TransferEngine

        self._engine = TransferEngine()
        protocol = "tcp" if self._tcp else "nvlink_intra"
        _check(self._engine.initialize("127.0.0.1", "P2PHANDSHAKE", protocol, ""))

    def register(self, tensors: Sequence[Tensor]) -> Any:
        if tensors[0].gpu is not None:
            driver.load().enter(tensors[0].gpu)  # It expects a current context.
        self._tensors = tensors
        if not self._ours:
            self._ours = [tensor.address for tensor in tensors]
            _check(self._engine.batch_register_memory(self._ours, [t.nbytes for t in tensors]))
        return f"127.0.0.1:{self._engine.get_rpc_port()}", self._ours

    def connect(self, receiver: Any) -> None:
        self._peer, self._theirs = receiver

    def mover(self, sources: Rows | None, destinations: Rows | None) -> Callable[[], str]:
        reads, writes, sizes = self._ours, self._theirs, [t.nbytes for t in self._tensors]
        if sources is not None and destinations is not None:
            size = self._tensors[0].row_bytes
            reads = np.add.outer(reads, sources * size).ravel().tolist()
            writes = np.add.outer(writes, destinations * size).ravel().tolist()
            sizes = [size] * len(reads)
        step = _TCP_PIECES_PER_CALL if self._tcp else len(reads)
        calls = [
            (self._peer, reads[at : at + step], writes[at : at + step], sizes[at : at + step])
            for at in range(0, len(reads), step)
        ]

        def move() -> str:
            for call in calls:
                _check(self._engine.batch_transfer_sync_write(*call))
            return "TCP" if self._tcp else "IPC"

        return move

    def pipeline(self, pairs: Iterable[tuple[int, int]], depth: int) -> bool:
        return False


def _check(status: int) -> None:
    if status:
        raise Unavailable(f"Mooncake reports {status}")
