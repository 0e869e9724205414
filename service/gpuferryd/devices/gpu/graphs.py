"""Record a prepared copy as a graph, which a GPU starts some 3 us sooner than a plain kernel."""

from collections.abc import Awaitable, Callable
from typing import Any

from gpuferry._shared.gpu.driver import DriverError, Graph, KernelCall
from gpuferryd.core.memory.device import SMALL_COPY_BYTES, Replay
from gpuferryd.core.transfers.transfer import COPY, Route, Transfer
from gpuferryd.devices.gpu.completion import INLINE_SECONDS
from gpuferryd.devices.gpu.streams import BRIEF, Streams


class Recorder:
    """Makes one GPU's replays. It owns nothing."""

    def __init__(self, streams: Streams, blocking: Callable[..., Awaitable[Any]]) -> None:
        """`blocking` makes a driver call on a thread."""
        self._streams, self._blocking = streams, blocking

    async def record(
        self,
        describe: Callable[[int, int, int], KernelCall],
        size: int,
        route: Route,
        flag: int,
        value: int,
    ) -> Replay | None:
        """`describe` takes the counter, the flag and the value, as `Launch.queue` does."""
        streams, context, brief = self._streams, self._streams.context, size <= BRIEF
        # A kernel that sets the flag needs its stream's counter, and a long copy has no one stream.
        call = describe(streams.urgent.words, flag, value) if brief else describe(0, 0, 0)
        try:
            graph: Graph | None = await self._blocking(context.driver.make_graph, call)
        except DriverError:  # The transfer works without.
            return None
        if not graph:
            return None

        async def destroy() -> None:
            await self._blocking(graph.destroy)

        def close() -> None:
            context.poller.spawn(destroy())

        if brief:
            return _BriefReplay(streams, graph, size, route, close)
        return _LongReplay(streams, graph, route, close, (flag, value))


class _GraphReplay(Replay):
    """Owns a graph, until `close`."""

    #: Once a call has failed, the general way runs the transfer from then on, and reports errors.
    _failure: Exception | None = None

    def __init__(
        self, streams: Streams, graph: Graph, route: Route, close: Callable[[], None]
    ) -> None:
        self._streams, self._context, self._queue = streams, streams.context, graph.launch
        self.route, self._close = route, close

    def close(self) -> None:
        self._close()


class _BriefReplay(_GraphReplay):
    """Runs on the urgent stream, while the loop waits."""

    def __init__(
        self, streams: Streams, graph: Graph, size: int, route: Route, close: Callable[[], None]
    ) -> None:
        super().__init__(streams, graph, route, close)
        self._completions = streams.urgent.completions
        #: On a busy GPU, the transport takes a small piece round through the host.
        self._may_go_round = route is COPY and size <= SMALL_COPY_BYTES

    def launch(self) -> bool:
        completions = self._completions
        if self._failure or completions.pending or (self._may_go_round and completions.was_slow):
            return False
        try:
            self._context.use()
            self._queue(completions.stream)
        except Exception as error:
            self._failure = error
        return not self._failure

    def finish(self) -> bool:
        try:
            self._completions.begin_inline_wait()
            return self._completions.finishes_within(INLINE_SECONDS)
        except Exception as error:
            self._failure = error
            return False

    def follow(self, transfer: Transfer) -> None:
        self._streams.queued(self._streams.urgent, transfer.nbytes, transfer.end, self._failure)


class _LongReplay(_GraphReplay):
    """Runs on a stream of the pool, which it borrows only after the launch."""

    def __init__(
        self,
        streams: Streams,
        graph: Graph,
        route: Route,
        close: Callable[[], None],
        flag: tuple[int, int],
    ) -> None:
        """`flag` is an address and its value."""
        super().__init__(streams, graph, route, close)
        self._flag = flag

    def launch(self) -> bool:
        if self._failure or not (lent := self._streams.next_if_unused()):
            return False
        try:
            self._context.use()
            self._queue(stream := lent.completions.stream)
        except Exception as error:
            self._failure = error
            return False
        try:
            self._context.driver.write_word(stream, *self._flag)
        except Exception as error:  # The copy is running all the same.
            self._failure = error
        return True

    def finish(self) -> bool:
        return False

    def follow(self, transfer: Transfer) -> None:
        lent = self._streams.take(transfer, transfer.nbytes)
        assert lent is not None, "the loop has done nothing else since the launch"
        self._streams.queued(lent, transfer.nbytes, transfer.end, self._failure)
