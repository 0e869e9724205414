"""Record a prepared copy as a graph, which a GPU starts some 3 us sooner than a plain kernel."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from gpuferry._shared.gpu import scatter
from gpuferry._shared.gpu.driver import DriverError, Graph, KernelCall
from gpuferryd.core.memory.device import SMALL_COPY_BYTES, Replay
from gpuferryd.core.transfers.transfer import COPY, Route, Transfer
from gpuferryd.devices.gpu.completion import INLINE_SECONDS
from gpuferryd.devices.gpu.streams import BRIEF, Streams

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
        describe: Callable[[int, int, int], KernelCall],
        size: int,
        route: Route,
        flag: int,
        value: int,
    ) -> Replay | None:
        """`describe` takes the counter, the flag and the value, as `Launch.queue` does."""
        if size <= BRIEF:
            calls = [describe(self._streams.urgent.words, flag, value)]
        else:  # With so many blocks, counting those that have finished would slow the copy down.
            calls = [describe(0, 0, 0), kernels.flag_call(flag, value)]
        if not (graph := await self._make(calls)):
            return None
        kind = _BriefReplay if size <= BRIEF else _LongReplay
        return kind(self._streams, graph, size, route, partial(self._destroy_soon, graph))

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


class _GraphReplay(Replay):
    """Owns a graph, until `close`."""

    #: Once a call has failed, the general way runs the transfer from then on, and reports errors.
    _failure: Exception | None = None

    def __init__(
        self, streams: Streams, graph: Graph, size: int, route: Route, destroy: Callable[[], None]
    ) -> None:
        self._streams, self._context, self._urgent = streams, streams.context, streams.urgent
        self._queue, self.route, self._destroy = graph.launch, route, destroy
        #: On a busy GPU, the transport takes a small piece round through the host.
        self._may_go_round = route is COPY and size <= SMALL_COPY_BYTES

    def _give_up(self, error: Exception) -> None:
        log.info("a prepared transfer's graph is not used any more: %s", error)
        self._failure = error

    def close(self) -> None:
        self._destroy()


class _BriefReplay(_GraphReplay):
    """Runs on the urgent stream, while the loop waits."""

    def launch(self) -> bool:
        completions = self._urgent.completions
        if self._failure or completions.pending or (self._may_go_round and completions.was_slow):
            return False
        try:
            self._context.use()
            self._queue(completions.stream)
        except Exception as error:
            self._give_up(error)
        return not self._failure

    def finish(self) -> bool:
        try:
            self._urgent.completions.begin_inline_wait()
            return self._urgent.completions.finishes_within(INLINE_SECONDS)
        except Exception as error:
            self._give_up(error)
            return False

    def follow(self, transfer: Transfer) -> None:
        self._streams.queued(self._urgent, transfer.nbytes, transfer.end, self._failure)


class _LongReplay(_GraphReplay):
    """Runs on a stream of the pool, which it borrows only after the launch."""

    def launch(self) -> bool:
        if self._failure or not (lent := self._streams.next_if_unused()):
            return False
        try:
            self._context.use()
            self._queue(lent.completions.stream)
        except Exception as error:
            self._give_up(error)
        return not self._failure

    def follow(self, transfer: Transfer) -> None:
        lent = self._streams.take(transfer, transfer.nbytes)
        assert lent is not None, "the loop has done nothing else since the launch"
        self._streams.queued(lent, transfer.nbytes, transfer.end, None)
