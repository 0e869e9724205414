"""Make leases for their owners, and tell those how each has ended."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from gpuferry.errors import Error, InvalidRequest, NotFound
from gpuferryd.core.clients.client import Client
from gpuferryd.core.leases.lease import Lease, LeaseTerms
from gpuferryd.core.leases.tokens import LeaseTokens
from gpuferryd.core.memory.regions import RegionShape
from gpuferryd.core.memory.tokens import Tokens
from gpuferryd.core.planning.expected import kinds_of, kinds_of_indexed
from gpuferryd.core.planning.indexed import Indexed
from gpuferryd.core.planning.pairing import selected_parts
from gpuferryd.core.planning.planner import footprint
from gpuferryd.core.planning.views import Positions, view_of
from gpuferryd.core.transfers.submission import Transfers
from gpuferryd.runtime.checks import CheckBudget

# What a lease costs its client's budget beside its index.
_OVERHEAD = 2 << 10
_MOST_REMEMBERED = 16_384


def checked(shape: RegionShape, terms: LeaseTerms, budget: CheckBudget) -> LeaseTerms:
    """Raises if a transfer of all of it would be refused for its index. May run on any thread."""
    if (selection := terms.selection).spans:
        raise InvalidRequest("selection: a lease takes a region or an index, not spans")
    kinds = kinds_of("selection", (shape, selection), budget, ordered=False)
    arrays = [term for term in selection.terms if isinstance(term, Positions)]
    if terms.write and arrays:
        parts = selected_parts("", (shape, selection))
        for spec in {part.spec for part in parts}:
            budget.spend(5000 + 8 * len(arrays[0].values))
            positions = view_of(spec, selection.terms).positions
            if positions and (twice := positions.repeated) is not None:
                raise InvalidRequest(f"selection: overlaps itself, since index {twice} repeats")
    return terms._replace(kinds=kinds)


#: Takes a client, the id of its lease, how many transfers have succeeded, and whether it has ended.
_Tell: TypeAlias = Callable[[Client, int, int, bool, Error | None], None]


class _Owned:
    """One client's leases that have not ended, and how the latest others have, by their ids."""

    def __init__(self) -> None:
        self.leases: dict[int, Lease] = {}
        self.ends: OrderedDict[int, Error | None] = OrderedDict()


class LeaseOwners:
    """Each lease is in its client's table from `grant` until it has ended and is quiet."""

    def __init__(self, tokens: Tokens, transfers: Transfers, tell: _Tell) -> None:
        self._tokens, self._transfers, self._tell = tokens, transfers, tell
        self._lease_tokens = LeaseTokens(tokens)

    @staticmethod
    def count(client: Client) -> int:
        """Of its leases that have not ended."""
        return len(client.state(_Owned).leases)

    def checked_quickly(
        self, shape: RegionShape, blocks: Indexed, write: bool, transfers: int, timeout: float
    ) -> LeaseTerms | None:
        """`checked` for a few blocks of a cache. It gives None for anything unusual or wrong."""
        if not (side := self._transfers.indexed.for_target(shape, blocks, write)):
            return None
        return LeaseTerms(
            blocks.selection(), write, transfers, timeout, kinds_of_indexed(side), side
        )

    def grant(
        self, client: Client, number: int, terms: LeaseTerms, nonce: bytes, old_token: str = ""
    ) -> str:
        """Returns its token. A client that has returned gives the one that it had."""
        region, owned = client.region(terms.selection.region), client.state(_Owned)
        if (known := owned.leases.get(number)) or number in owned.ends:
            if known and _same(known.terms, terms):
                return known.token
            raise InvalidRequest(f"id: {number} already names another lease; use a new one")
        index_bytes = len(terms.side.indices) if terms.side else footprint([terms.selection])
        cost, budget = index_bytes + _OVERHEAD, client.budgets.queued_bytes
        progress = partial(self._tell_progress, client, number)
        lease = Lease(region, terms, self._tokens.end, progress, self._is_draining)
        budget.take(cost)
        try:
            token = self._lease_tokens.add(lease, client, region, nonce, old_token)
        except Error:
            budget.give(cost)
            raise
        owned.leases[number] = lease
        lease.watchers[partial(self._ended, client, number, cost)] = None
        lease.start(token)
        return token

    def _is_draining(self) -> bool:
        return self._transfers.refusal is not None

    def _tell_progress(self, client: Client, number: int, lease: Lease) -> None:
        if client.resubmits:  # It has to tell our successor how many transfers are left.
            self._tell(client, number, lease.succeeded, False, None)

    def _ended(self, client: Client, number: int, cost: int, lease: Lease) -> None:
        owned = client.state(_Owned)
        del owned.leases[number]
        client.budgets.queued_bytes.give(cost)
        owned.ends[number] = lease.error
        if len(owned.ends) > _MOST_REMEMBERED:
            owned.ends.popitem(last=False)
        # One that only the daemon's exit has ended comes back with its client.
        if not (client.resubmits and lease.ended is self._transfers.stopped):
            self._tell(client, number, lease.succeeded, True, lease.error)

    @staticmethod
    def ended(client: Client, number: int) -> "asyncio.Future[Error | None]":
        """A new future for how a lease ends. Cancelling it does nothing to the lease."""
        future: asyncio.Future[Error | None] = asyncio.get_running_loop().create_future()
        owned = client.state(_Owned)

        def resolve(lease: Lease) -> None:
            if not future.done():
                future.set_result(lease.error)

        if lease := owned.leases.get(number):
            lease.watchers[resolve] = None
            future.add_done_callback(lambda _: lease.watchers.pop(resolve, None))
        elif number in owned.ends:
            future.set_result(owned.ends[number])
        else:
            client.check_alive()
            raise NotFound(f"lease {number}: never made, or ended too long ago")
        return future

    def cancel(self, client: Client, number: int) -> "asyncio.Future[Error | None] | None":
        """Takes effect at once. The result, if any, ends when its memory is quiet."""
        owned = client.state(_Owned)
        if lease := owned.leases.get(number):
            lease.cancel()
        return self.ended(client, number) if number in owned.leases else None


def _same(one: LeaseTerms, other: LeaseTerms) -> bool:
    """Whether the second is a retry of the first, which may well have less time left."""

    def essence(terms: LeaseTerms) -> object:
        region, _, part, index, _, _ = terms.selection
        plain = [it.values.tolist() if isinstance(it, Positions) else it for it in index]
        return region, part, plain, terms.write, terms.transfers

    return essence(one) == essence(other)
