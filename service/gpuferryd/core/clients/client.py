"""A client, with all that the daemon holds for it."""

import asyncio
import secrets
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeVar

from gpuferry._shared.framing import close_all
from gpuferry.errors import Error, InvalidRequest, NotFound, again
from gpuferryd.config.settings import Settings
from gpuferryd.core.clients.outbox import Outbox
from gpuferryd.core.clients.signals import Signals
from gpuferryd.core.clients.tenant import Tenant
from gpuferryd.core.memory.device import Device
from gpuferryd.core.memory.naming import Naming
from gpuferryd.core.memory.regions import Region
from gpuferryd.core.transfers.about import About, ClientRecord
from gpuferryd.core.transfers.history import Entry, History
from gpuferryd.core.transfers.pools import Flow, Pool
from gpuferryd.core.transfers.request import WEIGHTS
from gpuferryd.core.transfers.transfer import UNREPORTED, Outcome, Route, Transfer
from gpuferryd.runtime.budgets import Budgets

if TYPE_CHECKING:
    from gpuferryd.core.memory.regions import RegionShape

T = TypeVar("T")


class Client:
    """Owns a process's regions, transfers, descriptors and budgets, until `Node.detach`.

    A client of another node that uses our tokens has one too, numbered 0, with transfers only.
    """

    # Without slots, Python is slower to reach the fields of an object that has over thirty.
    __slots__ = (
        "__weakref__", "_bundles", "_history", "_list_ordinary", "_max_in_flight",
        "_most_remembered", "_remembered", "_slow_seconds", "_states", "_waiting_for_room", "alias",
        "budgets", "call_timeout", "calls", "check_turn", "closing", "counters", "ending",
        "farewell", "fingerprints", "flows", "heard", "held", "moved", "name", "naming", "number",
        "on_this_machine", "outbox", "outcomes", "record", "regions", "remote_parts",
        "remote_shapes", "resubmits", "secret", "served_device", "signals", "tenant", "transfers",
    )  # fmt: skip

    def __init__(
        self,
        record: ClientRecord,
        tenant: Tenant,
        alias: int,
        outbox: Outbox,
        settings: Settings,
        history: History,
    ) -> None:
        self.record, self.outbox = record, outbox
        self.name = record.name
        self.number = number = record.number
        self._history, self._slow_seconds = history, history.slow_seconds
        self._list_ordinary = history.tenants[tenant.name].ordinary.append
        #: Added to its process's own addresses, this gives aliases that no mapping has.
        self.alias = alias
        #: Names it in gRPC calls, and on its other connections.
        self.secret = secrets.token_urlsafe(18)
        #: It may name handles only if it is known to be on this machine.
        self.on_this_machine = True
        self.naming = Naming()
        #: It asks again for whatever is refused before it has begun, so that is no failure.
        self.resubmits = False
        #: How long it waits for the answer to a call.
        self.call_timeout = 10.0
        self.tenant, self.moved = tenant, 0
        self.counters = tenant.counters if number else tenant.served
        # A remote client must not use up the budgets of the tenant's clients on this node.
        self.budgets = Budgets(settings, tenant.budgets if number else {})
        self.flows = {priority: Flow(weight, tenant) for priority, weight in WEIGHTS.items()}
        self.regions: dict[int, Region] = {}
        #: Regions that are closed, each with the task that waits for quiet and then unmaps it.
        self.closing: dict[int, asyncio.Task[None]] = {}
        #: Of regions on other nodes that it has opened, oldest first.
        self.remote_shapes: OrderedDict[str, RegionShape] = OrderedDict()
        self.remote_parts = 0
        #: Those that are running, and the outcomes of the latest that have ended.
        self.transfers: dict[int, Transfer] = {}
        self.outcomes: dict[int, Outcome] = {}
        #: Its calls that may wait for another process; see `stoppable_call`.
        self.calls: set[Transfer] = set()
        #: For transfers that may be retried: a hash of the request, which a retry repeats.
        self.fingerprints: dict[int, int] = {}
        #: Held during a long check, so that one client keeps at most one thread busy.
        self.check_turn = Pool([None])
        self.signals: Signals | None = None
        #: While it serves: the device for its memory, by its GPU and the GPU that it is pinned for.
        self.served_device: Callable[[int | None, int | None], Device] | None = None
        #: Closed once it has ended and its memory is quiet.
        self.held = ExitStack()
        #: Why it has ended or is ending, and the task that releases what it held.
        self.farewell: Error | None = None
        self.ending: asyncio.Task[None] | None = None
        #: When a remote client's latest transfer began.
        self.heard = 0.0
        self._max_in_flight = settings.max_in_flight
        self._waiting_for_room: deque[asyncio.Future[None]] = deque()
        self._remembered: deque[int] = deque()
        # A remote client's outcomes go to its own daemon, so nobody can ask for them here.
        self._most_remembered = 2 * settings.max_in_flight if number else 0
        self._bundles: dict[int, list[int]] = {}
        self._states: dict[object, Any] = {}

    def state(self, kind: Callable[[], T]) -> T:
        """What a feature keeps for this client. It is made at its first use."""
        found: T | None = self._states.get(kind)
        if found is None:
            found = self._states[kind] = kind()
        return found

    def check_alive(self) -> None:
        if self.farewell:
            raise again(self.farewell)

    def region(self, number: int) -> Region:
        if number not in self.regions:
            self.check_alive()
            raise NotFound(f"region: {number} is closed, or not this client's")
        return self.regions[number]

    @contextmanager
    def stoppable_call(self) -> Iterator[Transfer]:
        """Stands for a call within the block. The client's end stops it, and waits for it."""
        self.check_alive()
        call = Transfer(self.flows)
        # A little less than the client waits, so that it learns the cause.
        call.client, call.patience = self, 0.9 * self.call_timeout
        self.calls.add(call)
        try:
            yield call
        finally:
            self.calls.discard(call)
            call.release(UNREPORTED)

    def signal_page(self) -> Signals:
        if self.signals is None:
            raise InvalidRequest("signal: this client has shared no signal page")
        return self.signals

    # Transfers.

    def try_accept(self, transfer: Transfer, number: int) -> bool:
        """Make a transfer that has no client yet one of those that are running.

        False unless the number is new, there is room, and the client has not ended.
        """
        running = self.transfers
        if number in running or number in self.outcomes or len(running) >= self._max_in_flight:
            return False
        if self.farewell or not number:
            return False
        transfer.client, transfer.number, transfer.began = self, number, perf_counter()
        running[number] = transfer
        return True

    def running(self, number: int) -> Transfer | None:
        """None if the transfer has ended."""
        if number not in self.transfers and number not in self.outcomes:
            raise NotFound(f"transfer {number}: never submitted, or ended too long ago")
        return self.transfers.get(number)

    def ended(self, number: int) -> "asyncio.Future[Outcome]":
        if transfer := self.running(number):
            return transfer.ended()
        future: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        future.set_result(self.outcomes[number])
        return future

    async def wait_for_room(self) -> None:
        """Until fewer than `max_in_flight` of its transfers are running."""
        while len(self.transfers) >= self._max_in_flight:
            self._waiting_for_room.append(room := asyncio.get_running_loop().create_future())
            await room

    def succeeded(
        self,
        number: int,
        nbytes: int,
        seconds: float,
        route: Route,
        waited: float,
        about: About,
        offer: int,
    ) -> Outcome:
        """Report and count a success. One that was over at once need not have had a `Transfer`."""
        # This skips the named tuple's constructor, which is written in Python.
        outcome = tuple.__new__(Outcome, (None, nbytes, seconds, route, waited))
        # The client is waiting, so it is told before the bookkeeping.
        self.outbox.tell_outcome(number, outcome, len(self.transfers) <= 1)
        self.counters.count(route, nbytes, seconds, waited)
        self.moved += nbytes
        self._record(number, outcome)
        if offer or seconds > self._slow_seconds:
            self.add_to_history(number, offer, about, outcome)
        else:
            self._list_ordinary((self.record, number, 0, about, outcome, perf_counter()))
        return outcome

    def failed(self, number: int, outcome: Outcome) -> None:
        self.outbox.tell_outcome(number, outcome, len(self.transfers) == 1)
        self._record(number, outcome)

    def add_to_history(self, number: int, offer: int, about: About, outcome: Outcome) -> None:
        fields = about.owner or self.record, number, offer, about, outcome, perf_counter()
        self._history.add(tuple.__new__(Entry, fields))

    def _record(self, number: int, outcome: Outcome) -> None:
        self.transfers.pop(number, None)
        self.outcomes[number] = outcome
        self._remembered.append(number)
        if len(self._remembered) > self._most_remembered:
            self.outcomes.pop(forgotten := self._remembered.popleft(), None)
            self.fingerprints.pop(forgotten, None)
        while self._waiting_for_room:
            if not (room := self._waiting_for_room.popleft()).done():
                room.set_result(None)
                break

    # Descriptors. A client deposits them in numbered bundles, ahead of the call that uses them.

    def deposit(self, bundle: int, descriptors: list[int]) -> None:
        """Takes the descriptors over, whatever happens."""
        try:
            self.check_alive()
            self.budgets.descriptors.take(len(descriptors))
        except Error:
            close_all(descriptors)
            raise
        if descriptors:
            self._bundles.setdefault(bundle, []).extend(descriptors)

    def take_bundle(self, bundle: int, stack: ExitStack) -> list[int]:
        """A bundle's descriptors, which stay open until the stack closes."""
        descriptors = self._bundles.pop(bundle, [])
        stack.callback(self.budgets.descriptors.give, len(descriptors))
        stack.callback(close_all, descriptors)
        return descriptors

    def drop_bundles(self) -> None:
        while self._bundles:
            close_all(self._bundles.popitem()[1])
