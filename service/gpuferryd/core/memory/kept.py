"""Give memory a name, under which it outlives the client that made it."""

import asyncio
import math
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from gpuferry.errors import InvalidRequest, NotFound, Unsupported
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.tenant import Tenant
from gpuferryd.core.memory.device import Handle, Mapping
from gpuferryd.core.memory.regions import Region, RegionShape
from gpuferryd.core.memory.registry import Registry
from gpuferryd.runtime.budgets import Budget
from gpuferryd.runtime.poller import Poller

_LONGEST_NAME = 256
#: All their descriptors must fit in one message.
MOST_MEMORIES = 64
# An ended name is remembered so that a holder who is late for a restart cannot bring it back.
_MOST_ENDED = 4096


class SharedMemory(NamedTuple):
    """Kept memory that a holder can map for itself."""

    mapping: Mapping
    descriptor: int
    identity: bytes


class Kept:
    """Memory with a name. It holds that memory until the name has ended and no holder is left."""

    def __init__(
        self, tenant: Tenant, name: str, serial: int, ttl: float, shape: RegionShape
    ) -> None:
        self.tenant, self.name, self.ttl, self.shape = tenant, name, ttl, shape
        #: The time of its naming, in nanoseconds since 1970. Later daemons rank names by it.
        self.serial = serial
        self.mappings = list(dict.fromkeys(part.mapping for part in shape.parts if part.mapping))
        #: Empty if the daemon has allocated the memory.
        self.shared: list[SharedMemory] = []
        #: The open regions over it.
        self.holders: dict[Region, Client] = {}
        #: Set while it has a ttl and no holder.
        self.expiry: asyncio.TimerHandle | None = None
        self.expires = math.inf
        #: Closes its mappings and descriptors.
        self.held = ExitStack()

    @property
    def nbytes(self) -> int:
        return sum(mapping.size for mapping in self.mappings)

    def charges(self) -> list[tuple[Budget, int]]:
        """What its name costs its tenant."""
        budgets = self.tenant.kept_budgets
        allocated = sum(mapping.size for mapping in self.mappings if mapping.allocated)
        limit = self.tenant.budgets.get("kept_bytes")
        return [
            *([(limit, self.nbytes)] if limit else []),
            (budgets.regions, 1),
            (budgets.parts, len(self.shape.parts)),
            (budgets.mappings, len(self.mappings)),
            (budgets.mapped_bytes, self.nbytes - allocated),
            (budgets.allocated_bytes, allocated),
        ]


class KeptRegions:
    """Owns every tenant's names, until each is dropped, is replaced or expires."""

    def __init__(
        self, poller: Poller, registry: Registry, tell_ended: Callable[[Client, int], None]
    ) -> None:
        """`tell_ended` takes a holder, and the serial of a name that is dropped or replaced."""
        self._poller, self._registry, self._tell_ended = poller, registry, tell_ended
        #: The names that each region's memory has or had, the one that it was taken by first.
        self.names_of: dict[Region, tuple[Kept, ...]] = {}
        self.by_name: dict[tuple[Tenant, str], Kept] = {}
        #: For the latest names to end, a serial above that of any that they had.
        self._ended_names: OrderedDict[tuple[Tenant, str], int] = OrderedDict()
        self._last_serial = 0

    def _new_serial(self, above: int = 0) -> int:
        """Higher than any earlier one, even if the clock has been set back."""
        self._last_serial = max(time.time_ns(), self._last_serial + 1)
        return max(self._last_serial, above + 1)

    def _latest_serial(self, key: tuple[Tenant, str]) -> int:
        return self.by_name[key].serial if key in self.by_name else self._ended_names.get(key, 0)

    def keep(
        self,
        client: Client,
        region: Region,
        name: str,
        ttl: float,
        handles: Sequence[Handle],
        old_serial: int = 0,
    ) -> int:
        """Returns the name's serial. A refusal leaves any earlier region of that name as it was.

        With an `old_serial`, a holder brings a name back after a restart. If that name has been
        dropped or replaced since, this does nothing and returns 0.
        """
        key = client.tenant, checked_name(name)
        earlier, latest = self.by_name.get(key), self._latest_serial(key)
        if old_serial and not (client.naming.restoring and old_serial < 1 << 63):
            raise InvalidRequest("serial: only a client that is returning may give its old one")
        if earlier and old_serial == latest:  # Another holder has been quicker.
            self._hold(earlier, client, region)
            return latest
        if old_serial and old_serial <= latest:
            return 0
        serial = old_serial or self._new_serial(latest)
        kept = Kept(client.tenant, name, serial, ttl, region.own.shape)
        with ExitStack() as held:
            self._take_memory(kept, client, handles, held)
            _charge_instead(kept, earlier)
            kept.held = held.pop_all()
        self.by_name[key] = kept
        if earlier:
            self._unname(earlier)
        self._hold(kept, client, region)
        return serial

    def _take_memory(
        self, kept: Kept, client: Client, handles: Sequence[Handle], held: ExitStack
    ) -> None:
        if max(len(kept.mappings), len(handles)) > MOST_MEMORIES:
            raise Unsupported(f"region: one that is kept lies in at most {MOST_MEMORIES} memories")
        lasting = (it for it in handles if it.kind == "memfd" or it.identity)
        by_key = {self._registry.key_of(client, handle): handle for handle in lasting}
        for mapping in kept.mappings:
            if not mapping.allocated:
                if not (handle := by_key.get(mapping.key)):
                    raise Unsupported(
                        "region: its memory would end with its owner; make it with allocate_like"
                    )
                descriptor = os.dup(handle.descriptors[0])
                held.callback(os.close, descriptor)
                kept.shared.append(SharedMemory(mapping, descriptor, handle.identity))
            self._registry.mappings.share(mapping, held)

    def find(self, tenant: Tenant, name: str) -> Kept:
        if not (kept := self.by_name.get((tenant, checked_name(name)))):
            raise NotFound(f"name: nothing is kept as {name!r}")
        return kept

    def take(self, client: Client, kept: Kept) -> Region:
        """A new region of the client's over that memory."""
        budgets = client.budgets
        with ExitStack() as held:
            held.enter_context(budgets.parts.held(len(kept.shape.parts)))
            held.enter_context(budgets.mappings.held(len(kept.mappings)))
            held.enter_context(budgets.mapped_bytes.held(kept.nbytes))
            for mapping in kept.mappings:
                self._registry.mappings.share(mapping, held)
            region = self._registry.open(client, kept.shape.parts, held)
        self._hold(kept, client, region)
        return region

    def drop(self, tenant: Tenant, name: str) -> None:
        """Raises `NotFound` if there is no such name. A late holder cannot bring it back either."""
        key = tenant, checked_name(name)
        self._note_ended(key)
        self._end(self.find(tenant, name))

    def _note_ended(self, key: tuple[Tenant, str]) -> None:
        self._ended_names[key] = self._new_serial(self._latest_serial(key))
        self._ended_names.move_to_end(key)
        if len(self._ended_names) > _MOST_ENDED:
            self._ended_names.popitem(last=False)

    def _expire(self, kept: Kept) -> None:
        self._note_ended((kept.tenant, kept.name))
        self._end(kept)

    def _end(self, kept: Kept) -> None:
        del self.by_name[kept.tenant, kept.name]
        for budget, amount in kept.charges():
            budget.give(amount)
        self._unname(kept)

    def _unname(self, kept: Kept) -> None:
        """Its name has ended, and is no longer charged for."""
        for client in set(kept.holders.values()):
            if client.resubmits:
                self._tell_ended(client, kept.serial)
        for region in [it for it in kept.holders if self.names_of[it][0] is not kept]:
            # Only the name that a region was taken by is of any more use to it.
            self.names_of[region] = tuple(it for it in self.names_of[region] if it is not kept)
            del kept.holders[region]
        self._review(kept)

    def _hold(self, kept: Kept, client: Client, region: Region) -> None:
        if not (names := self.names_of.get(region, ())):
            region.held.callback(self._let_go, region)
        if region not in kept.holders:
            kept.holders[region], self.names_of[region] = client, (*names, kept)
        self._review(kept)

    def _let_go(self, region: Region) -> None:
        for kept in self.names_of.pop(region):
            del kept.holders[region]
            self._review(kept)

    def _review(self, kept: Kept) -> None:
        """Free it, or begin or end the count of its ttl, after a change of its name or holders."""
        if kept.expiry:
            kept.expiry.cancel()
        kept.expiry, kept.expires = None, math.inf
        if kept.holders:
            return
        if self.by_name.get((kept.tenant, kept.name)) is not kept:
            kept.held.close()
            self._poller.spawn(self._registry.mappings.sweep())
        elif kept.ttl < math.inf:
            kept.expires = time.monotonic() + kept.ttl
            kept.expiry = self._poller.loop.call_later(kept.ttl, self._expire, kept)


def checked_name(name: str) -> str:
    if not 0 < len(name) <= _LONGEST_NAME:
        raise InvalidRequest(f"name: must have 1 to {_LONGEST_NAME} characters, not {len(name)}")
    if not name.isprintable() or name != name.strip():
        raise InvalidRequest(f"name: {name!r} has an unprintable character, or a space at an end")
    return name


def _charge_instead(kept: Kept, earlier: Kept | None) -> None:
    """Move the charges from one to the other, so that a name can be replaced on a full budget."""
    with ExitStack() as undo:
        for budget, amount in earlier.charges() if earlier else ():
            budget.give(amount)
            undo.callback(budget.take, amount)
        for budget, amount in kept.charges():
            budget.take(amount)
            undo.callback(budget.give, amount)
        undo.pop_all()
