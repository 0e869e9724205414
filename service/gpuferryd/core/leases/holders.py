"""Follow this node's clients that hold leases, and tell each lease when its holder fails or goes.

The lease may be on this node or on another, and its owner may be on its way back from a restart.
"""

import enum
import logging
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gpuferry.errors import Cancelled, Error, Unavailable, again
from gpuferryd.core.clients.client import Client, Tenant
from gpuferryd.core.leases.lease import Lease, dead_token, failure_of_transfer
from gpuferryd.core.memory.tokens import OwnerAway, Tokens, is_for_one_transfer, is_lease
from gpuferryd.core.transfers.owner_waits import OwnerWaits
from gpuferryd.core.transfers.transfer import UNREPORTED, Outcome, Transfer
from gpuferryd.core.transfers.transport import Network
from gpuferryd.runtime.poller import Poller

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


@dataclass(slots=True)
class Hold:
    """One client's use of one lease."""

    #: Of the lease's daemon, or "" for ours.
    address: str
    #: One of the client's transfers has succeeded.
    has_delivered: bool = False
    #: One has failed. A second try might then be counted twice, and so is refused.
    failure: Error | None = None


class Holders:
    """Fills and bounds each client's `holds`. One goes when its lease or its client ends."""

    def __init__(self, poller: Poller, tokens: Tokens, network: Network, waits: OwnerWaits) -> None:
        self._poller, self._tokens, self._network, self._waits = poller, tokens, network, waits
        self._by_token: dict[str, set[Client]] = {}
        self._undelivered: Counter[Tenant] = Counter()
        network.on_lease_ended = self.forget

    def hold(self, client: Client, token: str) -> Hold:
        """The client has opened the token."""
        self._tell_held(client, token, hold := self._hold(client, token))
        return hold

    def _hold(self, client: Client, token: str) -> Hold:
        client.check_alive()
        if not (hold := client.holds.get(token)):
            address = self._tokens.remote_address(token, client.former_addresses)
            hold = client.holds[token] = Hold(address)
            self._by_token.setdefault(token, set()).add(client)
            if len(client.holds) > _MOST_HOLDS_PER_CLIENT:
                self._drop(client, next(iter(client.holds)))
        return hold

    def _tell_held(self, client: Client, token: str, hold: Hold) -> None:
        if token in client.holds and not hold.failure:
            event = Event.HELD_ACROSS_RESTARTS if client.identity else Event.HELD
            self._tell(client, hold, LeaseNews(token, event, client.number))

    def use(self, transfer: Transfer, tokens: Iterable[str]) -> None:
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
        if not (error.not_started and client.identity):  # That client will start it again.
            self.fail(client, token, error)

    def refused(self, client: Client, tokens: Iterable[str], error: Error) -> None:
        """A transfer has been refused, perhaps too early for `use`. Any tokens may be given."""
        for token in set(filter(is_lease, tokens)):
            with suppress(Error):  # The token is malformed, or the client has ended.
                self._hold(client, token)
                self._transfer_failed(client, token, error)

    def fail(self, client: Client, token: str, error: Error) -> None:
        """One of the client's transfers has failed."""
        if (hold := client.holds.get(token)) and not hold.failure:
            hold.failure = failure_of_transfer(error)
            self._tell(client, hold, LeaseNews(token, Event.FAILED, client.number, hold.failure))

    def client_ended(self, client: Client, reason: Error) -> None:
        """One that closes in good order may have done its share, and leave the rest to others."""
        comes_back = client.identity and self._tokens.identities.exiting
        has_closed = isinstance(reason, Cancelled)
        how = "has closed" if has_closed else f"has died: {reason}"
        error = Unavailable(f"lease: its holder {client.name!r} {how}")
        while client.holds:
            token, hold = next(iter(client.holds.items()))
            self._drop(client, token)
            if hold.failure or comes_back:
                continue
            is_done = has_closed and hold.has_delivered and not client.transfers
            event = Event.RELEASED if is_done else Event.FAILED
            self._tell(client, hold, LeaseNews(token, event, client.number, error))

    def forget(self, token: str) -> None:
        """Its lease has ended."""
        for client in self._by_token.pop(token, ()):
            del client.holds[token]

    def _forget_lease(self, lease: Lease) -> None:
        self.forget(lease.token)

    def _drop(self, client: Client, token: str) -> None:
        del client.holds[token]
        (others := self._by_token[token]).discard(client)
        if not others:
            del self._by_token[token]

    def _tell(self, client: Client, hold: Hold, news: LeaseNews) -> None:
        told = self._network.tell_lease(hold.address, news) if hold.address else self._apply(news)
        if not told and self._undelivered[client.tenant] < _MOST_UNDELIVERED_PER_TENANT:
            self._undelivered[client.tenant] += 1
            self._poller.spawn(self._tell_later(client.tenant, hold.address, news))

    def _apply(self, news: LeaseNews) -> bool:
        """For a token of this node. Returns False if its owner is not back."""
        try:
            lease = self._tokens.find(news.token)
        except OwnerAway:
            return False
        except Error:
            self.forget(news.token)
            return True
        if isinstance(lease, Lease):
            lease.has_holder, lease.watchers[self._forget_lease] = True, None
            if news.event is Event.FAILED and news.error:
                lease.finish(again(news.error))
        return True

    async def _tell_later(self, tenant: Tenant, address: str, news: LeaseNews) -> None:
        call = Transfer({})
        try:
            if address:
                await self._network.tell_lease_once_linked(call, address, news)
            else:
                await self._waits.until_back(call, news.token)
                self._apply(news)
        except Error as error:
            log.debug("a lease cannot be told of its holder: %s", str(error))
        finally:
            self._undelivered[tenant] -= 1
            call.release(UNREPORTED)
