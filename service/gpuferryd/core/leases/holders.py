"""Follow this node's clients that hold leases, and tell each lease when its holder fails or goes.

The lease may be on this node or on another, and its owner may be on its way back from a restart.
"""

import enum
import logging
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gpuferry._shared.tokens import is_lease
from gpuferry.errors import Cancelled, Error, Unavailable, again
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.node import Node
from gpuferryd.core.clients.tenant import Tenant
from gpuferryd.core.leases.lease import Lease, dead_token, failure_of_transfer
from gpuferryd.core.leases.tokens import is_for_one_transfer
from gpuferryd.core.memory.guard import Guard
from gpuferryd.core.transfers.not_yet import NotYet, once_known
from gpuferryd.core.transfers.transfer import UNREPORTED, Outcome, Transfer

log = logging.getLogger(__name__)

# Past either bound a lease hears nothing of its holder, and so ends only at its timeout.
_MOST_HOLDS_PER_CLIENT, _MOST_UNDELIVERED_PER_TENANT = 65_536, 16_384


class Event(enum.IntEnum):
    """With the numbers that they have on the wire, where `peer.proto` explains them."""

    HELD = 1
    HELD_ACROSS_RESTARTS = 2
    RELEASED = 3
    FAILED = 4
    ENDED = 5


class LeaseNews(NamedTuple):
    """What one node tells another of a lease."""

    token: str
    event: Event
    client: int = 0
    error: Error | None = None


class LeaseNetwork(ABC):
    """Takes news to the daemons of other nodes' leases."""

    @abstractmethod
    def tell(self, address: str, news: LeaseNews) -> bool:
        """Returns False, having done nothing, if that has to wait for a link or for the owner."""

    @abstractmethod
    async def tell_once_linked(self, call: Transfer, address: str, news: LeaseNews) -> None:
        """`tell` after that wait."""


@dataclass(slots=True)
class Hold:
    """One client's use of one lease."""

    #: Of the lease's daemon, or "" for ours.
    address: str
    #: One of the client's transfers has succeeded.
    has_delivered: bool = False
    #: One has failed. A second try might then be counted twice, and so is refused.
    failure: Error | None = None


class _Holds(OrderedDict[str, Hold]):
    """By token, the leases that one client has opened or used, oldest first."""


class Holders(Guard):
    """Fills and bounds each client's holds. One goes when its lease or its client ends."""

    noun = "lease"
    covers = staticmethod(is_lease)

    def __init__(self, node: Node, network: LeaseNetwork) -> None:
        self._poller, self._tokens, self._network = node.poller, node.registry.tokens, network
        self._node = node
        self._by_token: dict[str, set[Client]] = {}
        self._undelivered: Counter[Tenant] = Counter()

    def opened(self, client: Client, token: str) -> None:
        self._tell_held(client, token, self._hold(client, token))

    def resume(self, client: Client, token: str) -> None:
        """The client held the token under an earlier daemon."""
        self._tell_held(client, token, hold := self._hold(client, token))
        # What it had delivered then is not known, so closing must not fail the lease.
        hold.has_delivered = True

    def _hold(self, client: Client, token: str) -> Hold:
        client.check_alive()
        if not (hold := (holds := client.state(_Holds)).get(token)):
            address = self._tokens.remote_address(token, client)
            hold = holds[token] = Hold(address)
            self._by_token.setdefault(token, set()).add(client)
            if len(holds) > _MOST_HOLDS_PER_CLIENT:
                self._drop(client, next(iter(holds)))
        return hold

    def _tell_held(self, client: Client, token: str, hold: Hold) -> None:
        if token in client.state(_Holds) and not hold.failure:
            event = Event.HELD_ACROSS_RESTARTS if client.resubmits else Event.HELD
            self._tell(client, hold, LeaseNews(token, event, client.number))

    def used(self, transfer: Transfer, tokens: Iterable[str]) -> None:
        """Each lease will hear if this transfer fails, even before it has reached that lease."""
        client, failure = transfer.client, None
        for token in tokens:
            if (hold := self._hold(client, token)).failure:
                failure = hold.failure
                continue
            # An offer that leaves at once stands for its client, so it need not wait behind this.
            if transfer.preconditions or not (hold.address and transfer.number):
                self._tell_held(client, token, hold)
            if transfer.number:  # A call has no outcome.
                transfer.on_end(partial(self._transfer_ended, client, token, hold))
        if failure:
            raise dead_token(failure)

    def _transfer_ended(self, client: Client, token: str, hold: Hold, outcome: Outcome) -> None:
        if not (error := outcome.error):
            hold.has_delivered = True
            if is_for_one_transfer(token):
                self.forget(token)
            elif hold.address:
                self._tell_held(client, token, hold)
        else:
            self._transfer_failed(client, token, error)

    def _transfer_failed(self, client: Client, token: str, error: Error) -> None:
        if not (error.not_started and client.resubmits):  # That client will start it again.
            self.fail(client, token, error)

    def refused(self, client: Client, tokens: Iterable[str], error: Error) -> None:
        for token in set(filter(is_lease, tokens)):
            with suppress(Error):  # The token is malformed, or the client has ended.
                self._hold(client, token)
                self._transfer_failed(client, token, error)

    def fail(self, client: Client, token: str, error: Error) -> None:
        """One of the client's transfers has failed."""
        if (hold := client.state(_Holds).get(token)) and not hold.failure:
            hold.failure = failure_of_transfer(error)
            self._tell(client, hold, LeaseNews(token, Event.FAILED, client.number, hold.failure))

    def client_ended(self, client: Client, reason: Error) -> None:
        """One that closes in good order may have done its share, and leave the rest to others."""
        comes_back = client.resubmits and self._node.exiting
        has_closed = isinstance(reason, Cancelled)
        how = "has closed" if has_closed else f"has died: {reason}"
        error = Unavailable(f"lease: its holder {client.name!r} {how}")
        while holds := client.state(_Holds):
            token, hold = next(iter(holds.items()))
            self._drop(client, token)
            if hold.failure or comes_back:
                continue
            is_done = has_closed and hold.has_delivered and not client.transfers
            event = Event.RELEASED if is_done else Event.FAILED
            self._tell(client, hold, LeaseNews(token, event, client.number, error))

    def forget(self, token: str) -> None:
        """Its lease has ended."""
        for client in self._by_token.pop(token, ()):
            del client.state(_Holds)[token]

    def _forget_lease(self, lease: Lease) -> None:
        self.forget(lease.token)

    def _drop(self, client: Client, token: str) -> None:
        del client.state(_Holds)[token]
        (others := self._by_token[token]).discard(client)
        if not others:
            del self._by_token[token]

    def _tell(self, client: Client, hold: Hold, news: LeaseNews) -> None:
        if not hold.address:
            with suppress(NotYet):
                self._apply(news)
                return
        elif self._network.tell(hold.address, news):
            return
        if self._undelivered[client.tenant] < _MOST_UNDELIVERED_PER_TENANT:
            self._undelivered[client.tenant] += 1
            self._poller.spawn(self._tell_later(client.tenant, hold.address, news))

    def _apply(self, news: LeaseNews) -> None:
        """For a token of this node. Raises `NotYet` if its owner is not back."""
        try:
            lease = self._tokens.find(news.token)
        except NotYet:
            raise
        except Error:
            self.forget(news.token)
            return
        if isinstance(lease, Lease):
            lease.has_holder, lease.watchers[self._forget_lease] = True, None
            if news.event is Event.FAILED and news.error:
                lease.finish(again(news.error))

    async def _tell_later(self, tenant: Tenant, address: str, news: LeaseNews) -> None:
        call = Transfer({})
        try:
            if address:
                await self._network.tell_once_linked(call, address, news)
            else:
                await once_known(call, partial(self._apply, news))
        except Error as error:
            log.debug("a lease cannot be told of its holder: %s", str(error))
        finally:
            self._undelivered[tenant] -= 1
            call.release(UNREPORTED)
