"""The daemon's state as a whole: its clients, from attach to the release of all they held."""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from typing import Any, TypeAlias

from gpuferry._shared.array_spec import MAX_BYTES
from gpuferry.errors import (
    Cancelled,
    Error,
    InvalidRequest,
    LimitExceeded,
    NotFound,
    Unavailable,
    before_start,
)
from gpuferryd.config.settings import DEFAULT_TENANT, Settings
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.outbox import Outbox
from gpuferryd.core.clients.tenant import Tenant
from gpuferryd.core.memory.registry import Registry
from gpuferryd.core.transfers.about import ClientRecord
from gpuferryd.core.transfers.history import History
from gpuferryd.core.transfers.shortcuts import Shortcuts
from gpuferryd.core.transfers.submission import Transfers
from gpuferryd.core.transfers.transfer import Transfer, ended
from gpuferryd.runtime.budgets import Budget, Budgets
from gpuferryd.runtime.poller import Poller

log = logging.getLogger(__name__)

#: Takes a client that is attaching, and a stack that closes after its end. Raises to refuse it.
SetUp: TypeAlias = Callable[[Client, ExitStack], None]


class _Aliases:
    """A range of aliases for each client process, which all of its clients share.

    Two clients of one process can register the same memory, and their parts must then overlap.
    """

    def __init__(self) -> None:
        self._bases: dict[bytes | int, int] = {}
        self._clients: Counter[bytes | int] = Counter()
        self._free: list[int] = []

    def take(self, process: bytes | int) -> int:
        if process not in self._bases:
            unused = MAX_BYTES * (len(self._bases) + 1)
            self._bases[process] = self._free.pop() if self._free else unused
        self._clients[process] += 1
        return self._bases[process]

    def give(self, process: bytes | int) -> None:
        self._clients[process] -= 1
        if not self._clients[process]:
            del self._clients[process]
            self._free.append(self._bases.pop(process))


class Node:
    """Owns the clients, and through them all regions and transfers, until `close`."""

    def __init__(
        self,
        settings: Settings,
        poller: Poller,
        tenants: dict[str, Tenant],
        registry: Registry,
        transfers: Transfers,
    ) -> None:
        self.settings, self.poller = settings, poller
        self.tenants, self.registry, self.transfers = tenants, registry, transfers
        self.history = History(settings, registry.tokens.boot, tenants)
        self.shortcuts = Shortcuts(registry.tokens, transfers)
        #: Each is called as a client ends, with the reason, before its transfers are stopped.
        self.on_detach: list[Callable[[Client, Error], None]] = []
        #: Each is called once its transfers and calls have ended, before its `held` is closed.
        self.on_quiet: list[Callable[[Client], None]] = []
        #: Each is called for every client as the daemon begins to drain, with the refusal.
        self.on_drain: list[Callable[[Client, Error], None]] = []
        #: Each is called with the refusal once the daemon takes no new work, drain or no drain.
        self.on_refusal: list[Callable[[Error], None]] = []
        #: The loop's time at which clients could first attach.
        self.serving_since = poller.loop.time()
        #: Set once the daemon ends its clients in order to exit.
        self.exiting = False
        #: By secret.
        self.clients: dict[str, Client] = {}
        #: Each holds the transfers and budgets of a client on another node.
        self._remote_clients: set[Client] = set()
        self._numbers = itertools.count(1)
        self._aliases = _Aliases()

    def attach(
        self,
        name: str,
        process: bytes,
        tenant: Tenant,
        outbox: Outbox,
        set_up: SetUp | None = None,
    ) -> Client:
        """`process` is equal for the clients of one process, or empty."""
        if self.transfers.refusal:
            raise Unavailable(str(self.transfers.refusal))
        if len(self.clients) >= self.settings.max_clients:
            raise LimitExceeded(f"the daemon has max_clients ({self.settings.max_clients}) clients")
        if len(name) > 256 or len(process) > 32:
            raise InvalidRequest(
                "attach: name has at most 256 characters, process at most 32 bytes"
            )
        with ExitStack() as held:
            if seats := tenant.budgets.get("clients"):
                held.enter_context(seats.held())
            number = next(self._numbers)
            alias = self._aliases.take(process or number)
            held.callback(self._aliases.give, process or number)
            record = ClientRecord(number, name, tenant.name)
            client = Client(record, tenant, alias, outbox, self.settings, self.history)
            held.callback(client.budgets.close)
            if set_up:
                set_up(client, held)
            client.held = held.pop_all()
        self.clients[client.secret] = client
        log.info("client %d of tenant %s attached: %r", number, tenant.name, name)
        return client

    def new_remote_client(
        self, tenant_name: str, shared: dict[str, Budget], outbox: Outbox
    ) -> Client:
        """It gets the weight of our tenant with that name, and draws on the `shared` budgets."""
        tenant = self.tenants.get(tenant_name, self.tenants[DEFAULT_TENANT])
        record = ClientRecord(0, "", tenant.name)
        client = Client(record, tenant, 0, outbox, self.settings, self.history)
        client.budgets = Budgets(self.settings, shared)
        self._remote_clients.add(client)
        return client

    def forget_remote_clients(self, clients: Iterable[Client]) -> None:
        self._remote_clients.difference_update(clients)

    def running_transfers(self) -> list[Transfer]:
        """Those of its own clients, and those that other nodes have started."""
        everyone = *self.clients.values(), *self._remote_clients
        return [it for client in everyone for it in client.transfers.values()]

    def _running(self) -> list[Transfer]:
        calls = (call for client in self.clients.values() for call in client.calls)
        return [*self.running_transfers(), *calls]

    def detach(self, client: Client, reason: Error) -> "asyncio.Task[None]":
        """Stop everything of a client's now. The task ends when all of it is released."""
        if client.ending is None:
            client.farewell = reason
            for observer in self.on_detach:
                observer(client, reason)
            for transfer in *client.transfers.values(), *client.calls:
                transfer.stop(reason)
            # Others are not told the client's own reason, unless the whole daemon is going.
            how = "closed its client" if isinstance(reason, Cancelled) else "died"
            gone = self.transfers.stopped or NotFound(f"token: its owner has gone: it {how}")
            self.registry.close(client, list(client.regions), gone)
            client.drop_bundles()
            client.ending = asyncio.create_task(self._release(client, reason))
        return client.ending

    async def _release(self, client: Client, reason: Error) -> None:
        await ended(client.transfers.values())
        await ended(client.calls)
        await asyncio.gather(*set(client.closing.values()))
        for observer in self.on_quiet:
            observer(client)
        client.held.close()
        await self.registry.mappings.sweep()
        del self.clients[client.secret]
        client.outbox.tell_farewell(reason, self.exiting)
        log.info("client %d ended: %s", client.number, reason)

    async def drain(self, seconds: float, links_closed: Awaitable[None]) -> None:
        """Refuse new work, and give running transfers and other nodes' links some time to end."""
        self._refuse(refusal := before_start(Unavailable("the daemon is shutting down")))
        for client in self.clients.values():
            client.outbox.tell_draining()
            for observer in self.on_drain:
                observer(client, refusal)
        awaited: list[asyncio.Future[Any]] = [transfer.ended() for transfer in self._running()]
        await asyncio.wait([*awaited, asyncio.ensure_future(links_closed)], timeout=seconds)

    def _refuse(self, refusal: Error) -> None:
        self.transfers.refusal = refusal
        for observer in self.on_refusal:
            observer(refusal)

    def stop_transfers(self, reason: Error) -> None:
        self._refuse(before_start(reason))
        self.transfers.stopped = reason
        for transfer in self._running():
            transfer.stop(reason)

    async def close(self, reason: Error) -> None:
        self.stop_transfers(reason)
        self.exiting = True
        # All that had begun has been stopped with `reason`, and is answered before the farewell.
        farewell = before_start(reason)
        # Those that will not be back go first, so that the others still hear of their end.
        clients = sorted(self.clients.values(), key=lambda client: client.resubmits)
        await asyncio.gather(*[self.detach(client, farewell) for client in clients])
