"""NIXL over UCX, with the fastest settings that we found for it, and our adapter in its place."""

import importlib
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from gpuferry.bench.engine import Ferry
from gpuferry.bench.tensors import Rows, Tensor
from gpuferry.errors import Unavailable

_TCP = {"UCX_TLS": "tcp,cuda_copy", "UCX_TCP_TX_SEG_SIZE": "1M", "UCX_TCP_RX_SEG_SIZE": "1M"}


class Nixl:
    name, _module, _path = "NIXL", "nixl", "UCX"

    def __init__(self, tcp: bool) -> None:
        self._settings = _TCP if tcp else {"NIXL_UCX_SGL_ENABLE": "true"}
        self._registered: Any = None
        self._sides: tuple[tuple[str, Any, str], ...] = ()
        self._lists: dict[int | None, list[Any]] = {}

    def start(self, sending: bool) -> None:
        os.environ.update(self._settings, UCX_NET_DEVICES="lo", NIXL_LOG_LEVEL="ERROR")
        os.dup2(2, 1)  # It logs to standard output, where the results go.
        nixl = importlib.import_module(self._module)
        self._agent = nixl.nixl_agent(f"bench-{sending}", nixl.nixl_agent_config(backends=["UCX"]))

    def register(self, tensors: Sequence[Tensor]) -> Any:
        self._tensors, self._kind = tensors, "DRAM" if tensors[0].gpu is None else "VRAM"
        if not self._registered:
            self._wholes = np.array([(t.address, t.nbytes, t.gpu or 0) for t in tensors], np.uint64)
            self._agent.register_memory(self._agent.get_reg_descs(self._wholes, self._kind))
            self._registered = self._agent.get_agent_metadata(), self._wholes, self._kind
        return self._registered

    def connect(self, receiver: Any) -> None:
        if not self._sides:
            metadata, wholes, kind = receiver
            peer = self._agent.add_remote_agent(metadata)
            self._sides = ("NIXL_INIT_AGENT", self._wholes, self._kind), (peer, wholes, kind)

    def _prepared(self, by_row: bool) -> list[Any]:
        """Descriptor lists are made once and outside the timing, as vLLM makes them."""
        row_bytes = self._tensors[0].row_bytes if by_row else None
        if row_bytes not in self._lists:
            self._lists[row_bytes] = [
                self._agent.prep_xfer_dlist(agent, self._rows(wholes) if by_row else wholes, kind)
                for agent, wholes, kind in self._sides
            ]
        return self._lists[row_bytes]

    def _rows(self, wholes: Any) -> Any:
        count, size = self._tensors[0].rows, self._tensors[0].row_bytes
        rows = wholes.repeat(count, axis=0)
        rows[:, 0] += np.tile(np.arange(count, dtype=np.uint64) * np.uint64(size), len(wholes))
        rows[:, 1] = size
        return rows

    def mover(self, sources: Rows | None, destinations: Rows | None) -> Callable[[], str]:
        agent, tensors = self._agent, np.arange(len(self._tensors))
        ours, theirs = self._prepared(by_row=sources is not None)
        read, write = (
            (tensors if rows is None else np.add.outer(tensors * self._tensors[0].rows, rows))
            .ravel()
            .astype(np.int32)
            for rows in (sources, destinations)
        )

        def move() -> str:
            handle = agent.make_prepped_xfer("WRITE", ours, read, theirs, write)
            self._finish(handle, agent.transfer(handle))
            return self._path

        return move

    def _finish(self, handle: Any, state: str) -> None:
        while state == "PROC":
            state = self._agent.check_xfer_state(handle)
        if state != "DONE":
            raise Unavailable(f"NIXL reports {state}")
        self._agent.release_xfer_handle(handle)

    def pipeline(self, pairs: Iterable[tuple[int, int]], depth: int) -> bool:
        agent, (ours, theirs) = self._agent, self._prepared(by_row=True)
        running: list[tuple[Any, str]] = []
        for number, (source, destination) in enumerate(pairs):
            if number >= depth:
                self._finish(*running[number - depth])
            handle = agent.make_prepped_xfer("WRITE", ours, [source], theirs, [destination])
            running.append((handle, agent.transfer(handle)))
        for last in running[-depth:]:
            self._finish(*last)
        return True


class Adapter(Nixl):
    """The same calls, with only the import changed."""

    name, _module, _path = "adapter", "gpuferry.nixl", "gpuferry"

    def __init__(self, ours: Ferry) -> None:
        super().__init__(tcp=False)
        self._targets = ours.targets

    def start(self, sending: bool) -> None:
        os.environ["GPUFERRY_RUN_DIR"] = self._targets[sending] or ""
        super().start(sending)
