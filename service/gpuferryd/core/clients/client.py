"""What the daemon knows of one attached client."""

import asyncio
import secrets
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack

from gpuferry import errors
from gpuferry._shared import compact
from gpuferry._shared.framing import close_all
from gpuferry.errors import Error, InvalidRequest, NotFound
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1 import local_pb2
from gpuferryd.config.settings import Settings
from gpuferryd.core.clients.signals import Signals
from gpuferryd.core.clients.tenants import Tenant
from gpuferryd.core.memory.regions import Region, RegionShape
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.transfer import WEIGHTS, Flow, Outcome, Route, Transfer
from gpuferryd.devices.owner import Owner
from gpuferryd.runtime.budgets import Budgets
from gpuferryd.runtime.poller import Poller

_pack, _COMPACT = compact.SUCCESS.pack, compact.SUCCESS_BODY.size
_SHORT_ROUTES = {Route(*route): number for number, route in enumerate(compact.ROUTES)}


class Client:
    def __init__(
        self,
        number: int,
        request: pb.AttachRequest,
        tenant: Tenant,
        alias: int,
        send: Callable[[local_pb2.Response], None],
        settings: Settings,
        poller: Poller,
    ) -> None:
        self.number, self.name, self.push = number, request.name, request.push
        #: Added to its process's own addresses, this gives aliases that no mapping has.
        self.alias = alias
        self.secret = secrets.token_urlsafe(18)
        #: It may name handles only if it is known to be on this machine.
        self.on_this_machine = True
        self.tenant, self.counters, self.moved = tenant, tenant.counters, 0
        # A guest, numbered 0, holds nothing that its tenant's own clients should lack.
        self.budgets = Budgets(settings, tenant.budgets if number else {})
        self.flows = {priority: Flow(weight, tenant) for priority, weight in WEIGHTS.items()}
        self.regions: dict[int, Region] = {}
        #: Descriptions of regions on other nodes that it has opened, oldest first.
        self.far_regions: dict[str, RegionShape] = {}
        self.closing: dict[int, asyncio.Task[None]] = {}
        self.transfers: dict[int, Transfer] = {}
        self.outcomes: dict[int, Outcome] = {}
        #: For transfers that may be retried: a hash of the request, which a retry repeats.
        self.fingerprints: dict[int, int] = {}
        #: Callers waiting for fewer than `max_in_flight` transfers.
        self.crowd: deque[asyncio.Future[None]] = deque()
        #: Held during a long check, so that one client takes one planning thread.
        self.planning = Pool([None])
        self.signals: Signals | None = None
        self.owner: Owner | None = None
        self.held = ExitStack()
        #: Why it has ended or is ending.
        self.farewell: Error | None = None
        self.ending: asyncio.Task[None] | None = None
        self.released = False
        #: When a guest's latest transfer began.
        self.heard = 0.0
        self._send, self._poller = send, poller
        self._remembered: deque[int] = deque()
        # Nobody can ask a guest for an outcome: its verdict has gone to the dialer.
        self._memory = 2 * settings.max_in_flight if number else 0
        self._bundles: dict[int, list[int]] = {}
        self._news: local_pb2.Response | None = None
        self._shorts: list[bytes] = []
        #: Set by a carrier that takes short frames.
        self.send_compact: Callable[[bytes], None]
        self._add_outcome: Callable[..., pb.Outcome]

    def check_alive(self) -> None:
        if self.farewell:
            raise errors.again(self.farewell)

    def region(self, number: int) -> Region:
        if number not in self.regions:
            self.check_alive()
            raise NotFound(f"region: {number} is closed, or not this client's")
        return self.regions[number]

    def running(self, number: int) -> Transfer | None:
        """None if the transfer has ended."""
        if number not in self.transfers and number not in self.outcomes:
            raise NotFound(f"transfer {number}: never submitted, or ended too long ago")
        return self.transfers.get(number)

    def ended(self, number: int) -> "asyncio.Future[Outcome]":
        if transfer := self.running(number):
            return transfer.ended()
        future: asyncio.Future[Outcome] = self._poller.loop.create_future()
        future.set_result(self.outcomes[number])
        return future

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

    def withdraw(self, bundle: int, stack: ExitStack) -> list[int]:
        """A bundle's descriptors, which stay open until the stack closes."""
        descriptors = self._bundles.pop(bundle, [])
        stack.callback(self.budgets.descriptors.give, len(descriptors))
        stack.callback(close_all, descriptors)
        return descriptors

    def drop_bundles(self) -> None:
        while self._bundles:
            close_all(self._bundles.popitem()[1])

    def page(self) -> Signals:
        if self.signals is None:
            raise InvalidRequest("signal: this client has shared no signal page")
        return self.signals

    def tell_short(self, number: int, nbytes: int, seconds: float, route: Route) -> bool:
        """Report a success in a short frame, if one can express it."""
        path = _SHORT_ROUTES.get(route)
        if path is None or not self.push:
            return False
        frame = _pack(_COMPACT, path, number, nbytes, seconds)
        if len(self.transfers) == 1 and not self._shorts:
            self.send_compact(frame)  # Nothing else can join it, so it does not wait for a flush.
            return True
        if not self._shorts:
            self._poller.defer(self.flush)
        self._shorts.append(frame)
        return True

    def record(self, number: int, outcome: Outcome, told: bool) -> None:
        """Note a transfer's end."""
        del self.transfers[number]
        self.outcomes[number] = outcome
        self._remembered.append(number)
        if len(self._remembered) > self._memory:
            self.outcomes.pop(forgotten := self._remembered.popleft(), None)
            self.fingerprints.pop(forgotten, None)
        if self.push and not told:
            if self._news is None:
                self._open_news()
            write_outcome(self._add_outcome(), number, outcome)
        while self.crowd:
            if not (waiter := self.crowd.popleft()).done():
                waiter.set_result(None)
                break

    def notify(self, region: int, payload: bytes) -> None:
        self._open_news().notifications.add(region=region, payload=payload)
        self.flush()  # At once, so that it is there before its sender learns of success.

    def say_farewell(self, error: Error) -> None:
        self.released = True
        self._open_news().farewell.CopyFrom(errors.encode(error))
        self.flush()
        # Their carrier refers back to us.
        self._send, self.send_compact = lambda _: None, lambda _: None

    def _open_news(self) -> pb.AttachResponse:
        if self._news is None:
            self._news = local_pb2.Response()
            self._add_outcome = self._news.news.outcomes.add
            self._poller.defer(self.flush)
        return self._news.news

    def flush(self) -> None:
        if self._shorts:
            shorts, self._shorts = self._shorts, []
            self.send_compact(b"".join(shorts))
        if self._news is not None:
            news, self._news = self._news, None
            self._send(news)


def write_outcome(message: pb.Outcome, number: int, outcome: Outcome) -> None:
    error, nbytes, seconds, route = outcome
    message.id = number
    if error is not None:
        message.error.CopyFrom(error)
        return
    message.nbytes, message.seconds = nbytes, seconds
    message.transport, message.path = route.transport, route.path
    if route.reason:
        message.staged, message.reason = route.staged, route.reason
