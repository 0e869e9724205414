"""One transfer, from its acceptance to its outcome."""

import asyncio
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar, cast

from gpuferry._shared.defaults import DEFAULT_TIMEOUT
from gpuferry._shared.pieces import MEMORY
from gpuferry.errors import DeadlineExceeded, Error, InvalidRequest, again
from gpuferryd.core.transfers.about import WAIT_KINDS, About, Wait
from gpuferryd.core.transfers.request import NORMAL

if TYPE_CHECKING:
    from gpuferryd.core.clients.client import Client
    from gpuferryd.core.memory.regions import Access
    from gpuferryd.core.transfers.pools import Flow, StallTracker
    from gpuferryd.core.transfers.preconditions import Preconditions

T = TypeVar("T")
Child = TypeVar("Child", bound="Transfer")

#: Every cause for which a faster path is left. They label a metric, so the list is fixed.
FALLBACKS = (
    *("no_rdma", "no_rail", "dma_buf", "peer_memory", "verbs", "gpudirect_off"),
    *("small_pieces", "owner_served", "gpu_busy", "out_of_reach"),
)
_LONGEST_MESSAGE = 2000
_WORDS = MEMORY.cast("Q")


class Route(NamedTuple):
    """How bytes went, and why not faster. It becomes the client's receipt."""

    transport: str
    path: str
    #: The bytes bounced through the daemon's host memory.
    staged: bool = False
    reason: str = ""
    #: Some of `FALLBACKS`.
    causes: frozenset[str] = frozenset()

    def joined(self, other: "Route") -> "Route":
        """The route of a transfer whose windows went both ways."""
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
    """What is remembered of a transfer after its end."""

    error: Error | None
    nbytes: int
    seconds: float
    route: Route
    #: The part of `seconds` before its first byte moved.
    waited: float = 0.0


COPY, KERNEL, MEMCPY = Route("local", "copy"), Route("local", "kernel"), Route("local", "memcpy")
_NOTHING_MOVED = Route("local", "none")


#: For `Transfer.release`, if nobody learns the outcome.
UNREPORTED = Outcome(None, 0, 0.0, _NOTHING_MOVED)

_NO_CLIENT, _NOT_DESCRIBED = cast("Client", None), About()


class Observer(Protocol):
    """One of `Transfer.observers`."""

    def settle(self, transfer: "Transfer", error: Error | None) -> None:
        """The transfer's memory is quiet, and its outcome is about to be reported."""


class PlanOwner(Protocol):
    """Keeps a plan for many transfers, and pays for its memory."""

    def transfer_ended(self) -> None:
        """One of them needs it no more."""


# Without slots, Python would give each instance a dict, which makes a small transfer 10% slower.
@dataclass(slots=True, eq=False, repr=False)
class Transfer:
    """The state that everything working on one transfer shares.

    It owns its deadline, its charges to budgets and its place in its client's table, until `end`.
    Some are in no client's table and have no outcome, and use the class only to take fair turns and
    to be stopped: calls such as Read and Prepare, which end with `release`, and `pools.Attempt`.

    Stopping and ending are different things. A copy that a GPU or a NIC has begun cannot be
    cancelled, so `stop` only records why no more work should start, and wakes whatever waits.
    The code that moves the bytes calls `end` once the memory is quiet. For the same reason a
    transfer's task is never cancelled.
    """

    #: Its client's, by priority.
    _flows: "dict[int, Flow]"
    #: With one, it becomes one of that client's running transfers, and must be ended. Without,
    #: nobody learns its outcome, and it only needs `release`.
    client: "Client" = _NO_CLIENT
    number: int = 0
    nbytes: int = 0
    began: float = 0.0
    route: Route | None = None
    #: The address of a word of pinned memory that its client polls, or 0. Its number is stored
    #: there once it has succeeded: by the GPU if one launch is all that it takes, or by `set_flag`.
    flag: int = 0
    priority: int = NORMAL
    #: Refuse rather than bounce through the daemon's host memory.
    direct: bool = False
    #: The only transport that it may use, or "" for any.
    transport: str = ""
    timeout: float = DEFAULT_TIMEOUT
    #: The most seconds that `NotYet` or a gate may put it off, if that is less than its timeout.
    patience: float = math.inf
    #: For the owner of its other side, once the bytes have arrived.
    notification: bytes | None = None
    #: What must happen before it may move a byte. None once nothing is left to wait for.
    preconditions: "Preconditions | None" = None
    #: Its index arrays lie in pinned memory, where its client may still change them.
    indices_are_pinned: bool = False
    #: Set by a GPU that reads them there. They must then stay until its end.
    reads_pinned_indices: bool = False
    #: Set if its plan outlasts it.
    plan_owner: PlanOwner | None = None
    #: The forms whose rows its kernel reads. Those stay on the GPU only while the forms live.
    forms: object = None
    #: Seconds from arrival until its first byte could move. 0 until then, or if it never waited.
    queued: float = 0.0
    #: The bytes of the windows that have ended, or at a sender that have been sent.
    moved: int = 0
    #: The names of the parts that only one side has, and that it leaves out.
    skipped: Sequence[str] = ()
    #: Why it has been stopped.
    failure: Error | None = None
    #: Called by `stop`. Code on the fast path sets it while it waits for something that it can give
    #: up, such as a peer's answer, since there is no task to wake.
    on_stop: Callable[[Error], None] | None = None
    #: Set on an attempt at one window; see `pools.Attempt`.
    waits_for: "StallTracker | None" = None
    #: Whoever accepts it gives it one of its own, or its template's.
    about: About = _NOT_DESCRIBED
    #: The number of its offer, if it is between nodes and has been offered.
    offer: int = 0
    #: What the other node's end was waiting for when it was told to stop, if that has answered.
    peer_waited_for: str | None = None
    #: Those of its accesses that must learn of its end before its client does.
    observers: tuple[Observer, ...] = ()
    #: Another node has taken its offer back, and will say so itself if that was a failure.
    may_come_again: bool = False
    _accesses: "Sequence[Access]" = ()
    _expired: bool = False
    #: What it is waiting for, the oldest first.
    _reasons: list[Wait] | None = None
    _notifies: "Access | None" = None
    _resources: ExitStack | None = None
    _timer: asyncio.TimerHandle | None = None
    _children: "set[Transfer] | None" = None
    _callbacks: dict[Callable[[Outcome], None], None] | None = None
    _waits: "set[asyncio.Future[object]] | None" = None

    def __post_init__(self) -> None:
        if self.client:
            self.began, self.client.transfers[self.number] = perf_counter(), self

    def use(self, accesses: "Sequence[Access]") -> None:
        """Revoking or closing any of these now stops the transfer, and waits for its end."""
        self._accesses = accesses
        for access in accesses:
            access.transfers.add(self)

    def try_use(self, accesses: "tuple[Access, Access]") -> bool:
        """`use` the caller's own access and another that were found earlier, if both still hold."""
        own, other = accesses
        if own.ended or other.ended or (other.expires and other.has_expired()):
            return False
        self._accesses = accesses
        own.transfers.add(self)
        other.transfers.add(self)
        return True

    @property
    def accesses(self) -> "Sequence[Access]":
        return self._accesses

    def set_flag(self) -> None:
        """Do what a GPU does with `flag`, for a success that `end` is about to report."""
        if self.flag:
            _WORDS[self.flag >> 3] = self.number

    def regions(self) -> Iterable[int]:
        """The numbers of the regions that it touches on this node."""
        return {access.region_number for access in self._accesses}

    def reserve_notification(self, others: "Sequence[Access]") -> None:
        """Make room for its notification now, so that it cannot fail after the bytes have moved."""
        if self.notification is not None:
            if len({access.mailbox for access in others}) != 1:
                raise InvalidRequest("notify: the other side must be exactly one region")
            others[0].mailbox.reserve(others[0], self.notification)
            self._notifies = others[0]

    @property
    def resources(self) -> ExitStack:
        """Closed when the transfer ends."""
        if self._resources is None:
            self._resources = ExitStack()
        return self._resources

    def charge(self, nbytes: int) -> None:
        """Count memory that the daemon holds for it against its client's budget, until its end."""
        if nbytes:
            self.resources.enter_context(self.client.budgets.queued_bytes.held(nbytes))

    def start_timer(self) -> None:
        """Enforce its timeout from now on.

        Whatever makes a transfer wait calls this. One that is a single copy within this node never
        does: a timer would cost more than the copy, which could not be stopped anyway.
        """
        if self._timer is None and self.timeout < math.inf:
            self._timer = asyncio.get_running_loop().call_later(self.timeout, self._expire)

    def _expire(self) -> None:
        self._expired = self.failure is None
        late = f"timeout: not finished after {self.timeout:g} s"
        self.stop(DeadlineExceeded(f"{late}; it was waiting for {self.waiting_for().text}"))

    @contextmanager
    def waiting(self, reason: Wait) -> Iterator[None]:
        """Within the block, listings and its timeout give this reason."""
        if self._reasons is None:
            self._reasons = []
        self._reasons.append(reason)
        try:
            yield
        finally:
            self._reasons.remove(reason)

    def waiting_for(self) -> Wait:
        if reasons := self._reasons:
            return min(reasons, key=lambda it: WAIT_KINDS.index(it.kind))
        if self.preconditions and (unmet := self.preconditions.unmet):
            return unmet
        if peer := self.about.peer:
            return Wait("peer", f"peer {peer}")
        return Wait("copy", "its bytes to be copied on this node")

    def outcome(self, error: Error | None) -> Outcome:
        """If it were to end now."""
        seconds = perf_counter() - self.began
        # Thousands are kept for each client, so this is a short copy, with no traceback.
        kept = again(error, _LONGEST_MESSAGE) if error else None
        waited = self.queued if self.has_begun else seconds
        return Outcome(kept, self.nbytes, seconds, self.route or _NOTHING_MOVED, waited)

    @property
    def has_begun(self) -> bool:
        """Whether it may have moved a byte."""
        return bool(self.queued or (self.route and self.route.path != "none"))

    # Scheduling and routes.

    def flow(self) -> "Flow":
        return self._flows[self.priority]

    def note_turn(self) -> None:
        """It has been given something to move bytes with, so its time in the queue is over."""
        self.queued = self.queued or perf_counter() - self.began

    def took(self, route: Route) -> None:
        """Add the way that one window went to the receipt."""
        if route is not self.route:
            self.route = self.route.joined(route) if self.route else route

    # Stopping.

    def stop(self, error: Error) -> None:
        if self.failure is None:
            self.failure = error
            for wait in self._waits or ():
                wait.cancel()
            for child in tuple(self._children or ()):
                child.stop(error)
            if self.on_stop:
                self.on_stop(error)

    def raise_if_stopped(self) -> None:
        if self.failure is not None:
            raise again(self.failure)

    @contextmanager
    def containing(self, child: Child) -> Iterator[Child]:
        """Within the block, stopping this transfer stops `child` too."""
        self.raise_if_stopped()
        if self._children is None:
            self._children = set()
        self._children.add(child)
        try:
            yield child
        finally:
            self._children.discard(child)

    # Waiting. Each of these raises the transfer's failure as soon as it is stopped.

    async def wait_for_preconditions(self) -> None:
        if self.preconditions:
            await self.preconditions.wait()
            self.preconditions = None
        self.raise_if_stopped()

    async def unless_stopped(self, wait: "asyncio.Future[T]") -> T:
        """Await a future that belongs to this transfer alone, and that no hardware depends on."""
        # A stop cancels the future instead of failing it. A failed future holds its error, whose
        # traceback holds the future, and only a garbage collection would free the two.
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
        """Await a future that others need too, and that a stop must therefore leave alone."""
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

    # Ending.

    def end(self, error: Error | None) -> None:
        """Call exactly once, when the transfer's memory is quiet."""
        # Owners are told before the outcome, so that they know by the time that the sender does.
        if (access := self._notifies) and self.notification is not None:
            settle = access.mailbox.release if error else access.mailbox.deliver
            settle(access, self.notification)
        for observer in self.observers:
            observer.settle(self, error)
        if error is None:
            if self.skipped:
                self.client.outbox.note_skipped(self.number, self.skipped)
            seconds, route = perf_counter() - self.began, self.route or _NOTHING_MOVED
            outcome = self.client.succeeded(
                self.number, self.nbytes, seconds, route, self.queued, self.about, self.offer
            )
        else:
            outcome = self._report_failure(error)
        self.release(outcome)

    def _report_failure(self, error: Error) -> Outcome:
        client = self.client
        if self._expired and self.offer and isinstance(error, DeadlineExceeded):
            there = "does not answer"
            if self.peer_waited_for is not None:
                there = (
                    f"was waiting for {self.peer_waited_for or 'something that it does not name'}"
                )
            error = DeadlineExceeded(f"{error}. The peer {there}", error.outcome_unknown)
        outcome = self.outcome(error)
        if not (error.not_started and client.resubmits):  # That client will start it again.
            transport = "unknown" if self.about.peer and not self.route else outcome.route.transport
            client.counters.errors[transport, error.code] += 1
            client.add_to_history(self.number, self.offer, self.about, outcome)
        client.failed(self.number, outcome)
        return outcome

    def release(self, outcome: Outcome) -> None:
        """Let go of all that it holds, and wake whoever waits for its end."""
        for access in self._accesses:
            access.transfers.discard(self)
        if self.plan_owner:
            self.plan_owner.transfer_ended()
        if self._timer:
            self._timer.cancel()
        if self._resources:
            self._resources.close()
            self.preconditions = None  # They refer back to us.
        if self._callbacks:
            callbacks, self._callbacks = tuple(self._callbacks), None
            for callback in callbacks:
                callback(outcome)

    def on_end(self, callback: Callable[[Outcome], None]) -> None:
        if self._callbacks is None:
            self._callbacks = {}
        self._callbacks[callback] = None

    def ended(self) -> "asyncio.Future[Outcome]":
        """A new future for the outcome. Cancelling it does nothing to the transfer."""
        future: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

        def resolve(outcome: Outcome) -> None:
            if not future.done():
                future.set_result(outcome)

        self.on_end(resolve)
        future.add_done_callback(lambda _: (self._callbacks or {}).pop(resolve, None))
        return future


async def ended(running: Collection[Transfer]) -> None:
    """Wait until a collection, from which transfers are removed as they end, is empty."""
    while running:
        await asyncio.wait([transfer.ended() for transfer in running])
