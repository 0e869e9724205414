"""The daemon's state as a whole: its clients, from attach to the release of all they held."""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Iterable

from gpuferry._shared.array_spec import MAX_BYTES
from gpuferry.errors import Error, InvalidRequest, LimitExceeded, NotFound, Unavailable
from gpuferryd.config.settings import DEFAULT_TENANT, Settings
from gpuferryd.core.clients.client import Client, Outbox, Tenant
from gpuferryd.core.memory.registry import Registry
from gpuferryd.core.transfers.prepared import PreparedTransfers
from gpuferryd.core.transfers.shortcuts import Shortcuts
from gpuferryd.core.transfers.submission import Transfers
from gpuferryd.core.transfers.transfer import Transfer, ended
from gpuferryd.runtime.budgets import Budget, Budgets
from gpuferryd.runtime.poller import Poller

log = logging.getLogger(__name__)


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
        self.prepared = PreparedTransfers(poller, registry.tokens, transfers)
        self.shortcuts = Shortcuts(settings, registry.tokens, transfers)
        #: By secret.
        self.clients: dict[str, Client] = {}
        #: Each holds the transfers and budgets of a client on another node.
        self._remote_clients: set[Client] = set()
        self._numbers = itertools.count(1)
        self._aliases = _Aliases()

    def attach(self, name: str, process: bytes, tenant: Tenant, outbox: Outbox) -> Client:
        """`process` is equal for the clients of one process, or empty."""
        if self.transfers.refusal:
            raise Unavailable(str(self.transfers.refusal))
        if len(self.clients) >= self.settings.max_clients:
            raise LimitExceeded(f"the daemon has max_clients ({self.settings.max_clients}) clients")
        if len(name) > 256 or len(process) > 32:
            raise InvalidRequest(
                "attach: name has at most 256 characters, process at most 32 bytes"
            )
        if seats := tenant.budgets.get("clients"):
            seats.take()
        number = next(self._numbers)
        alias = self._aliases.take(process or number)
        client = Client(number, name, tenant, alias, outbox, self.settings)
        client.held.callback(self._aliases.give, process or number)
        client.held.callback(client.budgets.close)
        if seats:
            client.held.callback(seats.give)
        self.clients[client.secret] = client
        log.info("client %d of tenant %s attached: %r", number, tenant.name, name)
        return client

    def new_remote_client(
        self, tenant_name: str, shared: dict[str, Budget], outbox: Outbox
    ) -> Client:
        """It gets the weight of our tenant with that name, and draws on the `shared` budgets."""
        tenant = self.tenants.get(tenant_name, self.tenants[DEFAULT_TENANT])
        client = Client(0, "", tenant, 0, outbox, self.settings)
        client.budgets = Budgets(self.settings, shared)
        self._remote_clients.add(client)
        return client

    def forget_remote_clients(self, clients: Iterable[Client]) -> None:
        self._remote_clients.difference_update(clients)

    def _running(self) -> list[Transfer]:
        everyone = *self.clients.values(), *self._remote_clients
        return [transfer for client in everyone for transfer in client.transfers.values()]

    def detach(self, client: Client, reason: Error) -> "asyncio.Task[None]":
        """Stop everything of a client's now. The task ends when all of it is released."""
        if client.ending is None:
            client.farewell = reason
            for transfer in client.transfers.values():
                transfer.stop(reason)
            # Others learn only that the region has gone, unless the whole daemon is going.
            gone = self.transfers.refusal or NotFound("token: its region's owner has gone")
            self.registry.close(client, list(client.regions), gone)
            client.drop_bundles()
            client.ending = asyncio.create_task(self._release(client, reason))
        return client.ending

    async def _release(self, client: Client, reason: Error) -> None:
        await ended(client.transfers.values())
        await asyncio.gather(*set(client.closing.values()))
        while client.prepared:
            client.prepared.popitem()[1].release()
        client.held.close()
        await self.registry.mappings.sweep()
        del self.clients[client.secret]
        client.outbox.tell_farewell(reason)
        log.info("client %d ended: %s", client.number, reason)

    async def drain(self, seconds: float) -> None:
        """Refuse new work and give running transfers some time."""
        self.transfers.refusal = Unavailable("the daemon is shutting down")
        running = [transfer.ended() for transfer in self._running()]
        if running:
            await asyncio.wait(running, timeout=seconds)

    def stop_transfers(self, reason: Error) -> None:
        self.transfers.refusal = reason
        for transfer in self._running():
            transfer.stop(reason)

    async def close(self, reason: Error) -> None:
        self.stop_transfers(reason)
        await asyncio.gather(*[self.detach(client, reason) for client in self.clients.values()])
