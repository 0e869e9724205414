"""A running transfer, as the code that moves its bytes sees it."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import NamedTuple, TypeVar

from gpuferry.errors import DeadlineExceeded, Error, again
from gpuferry.v1 import ferry_pb2 as pb

T = TypeVar("T")
A = TypeVar("A", bound="Transfer")

#: Shares of a device, indexed by `Priority`.
WEIGHTS = {pb.PRIORITY_UNSPECIFIED: 4, pb.PRIORITY_HIGH: 16, pb.PRIORITY_LOW: 1}

#: Every cause for which a faster path is left.
FALLBACKS = (
    *("no_rdma", "no_rail", "dma_buf", "peer_memory", "verbs", "gpudirect_off"),
    *("small_pieces", "owner_served", "gpu_busy", "out_of_reach"),
)


class Route(NamedTuple):
    """How bytes went, and why not faster."""

    transport: str
    path: str
    staged: bool = False
    reason: str = ""
    #: Some of `FALLBACKS`.
    causes: frozenset[str] = frozenset()

    def joined(self, other: "Route") -> "Route":
        return Route(
            _union("+", self.transport, other.transport),
            _union("+", self.path, other.path),
            self.staged or other.staged,
            _union("; ", self.reason, other.reason),
            self.causes | other.causes,
        )


def _union(separator: str, *lists: str) -> str:
    items = (item for text in lists for item in text.split(separator) if item)
    return separator.join(dict.fromkeys(items))


class Outcome(NamedTuple):
    error: pb.Error | None
    nbytes: int
    seconds: float
    route: Route


class FairShare:
    """A tenant, as the scheduler sees it."""

    def __init__(self, weight: float) -> None:
        self.weight = weight


class Flow:
    """The transfers of one client at one priority, which share one turn."""

    def __init__(self, weight: int, share: FairShare) -> None:
        self.weight, self.share = weight, share


class Transfer:
    """Its task is never cancelled, since hardware cannot be: it is stopped between windows."""

    # Class-level defaults keep a small transfer cheap to make.
    priority: "pb.Priority.ValueType" = pb.PRIORITY_UNSPECIFIED
    direct = False
    #: The only one that it may use, if any.
    transport = ""
    timeout = 60.0
    nbytes = 0
    began = 0.0
    #: Seconds from its arrival to its first turn, if it had to ask for one.
    queued = 0.0
    route: Route | None = None
    failure: Error | None = None
    #: Resolved by Start, for a held transfer.
    started: "asyncio.Future[None] | None" = None
    #: For a transfer that runs on callbacks, with no wait to be woken from.
    on_stop: Callable[[Error], None] | None = None
    #: The process that it waits for, if it is one attempt at a window.
    party: object = None
    _attempts: "set[Transfer] | None" = None
    _endings: dict[Callable[[Outcome], None], None] | None = None
    _waits: "set[asyncio.Future[object]] | None" = None

    def __init__(self, flows: dict["pb.Priority.ValueType", Flow]) -> None:
        self._flows = flows

    def flow(self) -> Flow:
        return self._flows[self.priority]

    def regions(self) -> Iterable[int]:
        """The numbers of the regions that it touches on this node."""
        return ()

    def note_turn(self) -> None:
        self.queued = self.queued or perf_counter() - self.began

    def stop(self, error: Error) -> None:
        if self.failure is None:
            self.failure = error
            for wait in self._waits or ():
                wait.cancel()
            for attempt in tuple(self._attempts or ()):
                attempt.stop(error)
            if self.on_stop:
                self.on_stop(error)

    @contextmanager
    def containing(self, attempt: A) -> Iterator[A]:
        """Within the block, stopping this transfer stops `attempt` too."""
        self.check()
        if self._attempts is None:
            self._attempts = set()
        self._attempts.add(attempt)
        try:
            yield attempt
        finally:
            self._attempts.discard(attempt)

    def expire(self) -> None:
        self.stop(DeadlineExceeded(f"timeout: not finished after {self.timeout:g} s"))

    def check(self) -> None:
        if self.failure is not None:
            raise again(self.failure)

    async def unless_stopped(self, wait: "asyncio.Future[T]") -> T:
        """Await a future that belongs to this transfer alone, and that no hardware depends on."""
        # The future is cancelled, not failed: holding the error, it would be in a cycle with it.
        if self.failure is not None:
            wait.cancel()
        if self._waits is None:
            self._waits = set()
        self._waits.add(wait)  # type: ignore[arg-type]
        try:
            return await wait
        except asyncio.CancelledError:
            if self.failure is None:
                raise
        finally:
            self._waits.discard(wait)
        raise again(self.failure)

    async def follow(self, shared: "asyncio.Future[T]") -> T:
        """`unless_stopped` for a future that must go on if this transfer does not."""
        ours: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def relay(_: object) -> None:
            if not ours.done():
                ours.set_result(None)

        if not shared.done():
            shared.add_done_callback(relay)
            try:
                await self.unless_stopped(ours)
            finally:
                shared.remove_done_callback(relay)
        return shared.result()

    def took(self, route: Route) -> None:
        if route is not self.route:
            self.route = self.route.joined(route) if self.route else route

    def ended(self) -> "asyncio.Future[Outcome]":
        """A new future for the outcome."""
        future: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

        def resolve(outcome: Outcome) -> None:
            if not future.done():
                future.set_result(outcome)

        endings = self.on_end(resolve)
        future.add_done_callback(lambda _: endings.pop(resolve, None))
        return future

    def on_end(self, ending: Callable[[Outcome], None]) -> dict[Callable[[Outcome], None], None]:
        if self._endings is None:
            self._endings = {}
        self._endings[ending] = None
        return self._endings

    def announce(self, outcome: Outcome) -> None:
        endings, self._endings = tuple(self._endings or ()), None
        for ending in endings:
            ending(outcome)


async def ended(running: Collection[Transfer]) -> None:
    """Wait until a collection, from which transfers are removed as they end, is empty."""
    while running:
        await asyncio.wait([transfer.ended() for transfer in running])
