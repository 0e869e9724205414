"""Record a prepared copy as a graph, which a GPU starts some 3 us sooner than a plain kernel."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from gpuferry._shared.gpu import scatter
from gpuferry._shared.gpu.driver import DriverError, Graph, KernelCall
from gpuferryd.core.memory.device import Replay
from gpuferryd.core.transfers.transfer import Route
from gpuferryd.devices.gpu.early import GpuEarlyLaunch
from gpuferryd.devices.gpu.streams import Streams

log = logging.getLogger(__name__)

# For each GPU. With driver 580 a graph takes 115 KiB of its memory.
_MOST_GRAPHS = 256


class Recorder:
    """Makes one GPU's replays, and counts their graphs."""

    def __init__(self, streams: Streams, blocking: Callable[..., Awaitable[Any]]) -> None:
        """`blocking` makes a driver call on a thread."""
        self._streams, self._context, self._blocking = streams, streams.context, blocking
        self._graphs = 0

    async def record(
        self,
        kernels: scatter.Kernels,
        copy: KernelCall,
        size: int,
        route: Route,
        flag: int,
        value: int,
    ) -> Replay | None:
        # In a graph a second kernel sets the flag sooner than the copy's last block could.
        if not (graph := await self._make([copy, kernels.flag_call(flag, value)])):
            return None
        return _GraphReplay(self._streams, graph, size, route, partial(self._destroy_soon, graph))

    async def _make(self, calls: list[KernelCall]) -> Graph | None:
        if self._graphs >= _MOST_GRAPHS:
            return None
        self._graphs += 1
        graph: Graph | None = None
        try:
            graph = await self._blocking(self._context.driver.make_graph, calls)
        except DriverError as error:
            log.info("a prepared transfer runs without a graph: %s", error)
        finally:
            self._graphs -= graph is None
        return graph

    def _destroy_soon(self, graph: Graph) -> None:
        self._context.poller.spawn(self._destroy(graph))

    async def _destroy(self, graph: Graph) -> None:
        await self._blocking(graph.destroy)
        self._graphs -= 1


class _GraphReplay(GpuEarlyLaunch, Replay):
    """Owns a graph, until `close`.

    Once a call has failed, the general way runs the transfer from then on, and reports errors.
    """

    def __init__(
        self, streams: Streams, graph: Graph, size: int, route: Route, destroy: Callable[[], None]
    ) -> None:
        super().__init__(streams)
        self._queue, self.route, self._destroy = graph.launch, route, destroy
        self._size = size

    def check(self) -> bool:
        return not self._failure and self._choose_stream()

    def launch(self) -> bool:
        try:
            self._context.use()
            self._queue(self._stream)
        except Exception as error:
            log.info("a prepared transfer's graph is not used any more: %s", error)
            self._failure = error
            return False
        return True

    def close(self) -> None:
        self._destroy()
