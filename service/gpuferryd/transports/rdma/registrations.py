"""Registrations: made in chunks, kept while their mapping lives, and evicted when room runs out."""

import asyncio
import errno
import logging
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import lru_cache, partial, reduce
from time import monotonic
from typing import Any, cast

import numpy as np

from gpuferryd.core.memory.device import Gpu, Mapping
from gpuferryd.core.planning.half import TransferSide
from gpuferryd.core.transfers.transfer import Route, Transfer
from gpuferryd.devices.owner import served_route
from gpuferryd.transports.channel import Reach
from gpuferryd.transports.rdma import verbs
from gpuferryd.transports.rdma.nic import Nic
from gpuferryd.transports.rdma.registration_methods import Method, RegistrationMethods
from gpuferryd.transports.rdma.work import Keys

log = logging.getLogger(__name__)

_FULL = errno.ENOMEM, errno.ENOSPC, errno.EAGAIN
_LONGEST_HOLD = 0.002


def _staged(reason: str, *causes: str) -> Reach:
    return Reach(Route("rdma", "staging", True, reason, frozenset(causes)))


@lru_cache(maxsize=1024)
def _say_once(nic: str, device: str, route: Route) -> None:
    log.warning(
        "%s reaches memory of %s by %s, because of %s", nic, device, route.path, route.reason
    )


class Registration:
    """One mapping on one NIC."""

    making: "asyncio.Task[Reach]"

    def __init__(self, nic: Nic, mapping: Mapping) -> None:
        self.nic, self.mapping = nic, mapping
        self.regions: list[tuple[Any, int]] = []
        self.path = ""
        self.users = 0
        self.abandoned = False
        #: If no method held: when they may be tried again.
        self.retry_at = float("inf")
        #: Attempts in a row that found no room although it had all of it. Those evict no more.
        self.hopeless = 0


class Registrations:
    """Those of all NICs, which share the locked memory and each GPU's BAR."""

    def __init__(self) -> None:
        #: The least recently used first.
        self._all: dict[tuple[Nic, Mapping], Registration] = {}
        self._lock, self._held_for = asyncio.Lock(), 0.0

    def acquire(
        self, nic: Nic, methods: RegistrationMethods, mapping: Mapping, held: ExitStack
    ) -> Registration:
        found = self._all.pop((nic, mapping), None)
        if found is None or found.retry_at < monotonic():
            found, hopeless = Registration(nic, mapping), found.hopeless if found else 0
            found.hopeless = hopeless
            found.making = asyncio.create_task(self._make(found, methods))
            mapping.releases[nic] = partial(self._forget, nic, mapping)
        self._all[nic, mapping] = found
        found.users += 1
        held.callback(lambda: setattr(found, "users", found.users - 1))
        return found

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """pyverbs keeps the GIL, so a thread would not help. Others get the time between turns."""
        async with self._lock:
            began = monotonic()
            try:
                yield
            finally:
                self._held_for += monotonic() - began
                if self._held_for > _LONGEST_HOLD:
                    pause, self._held_for = self._held_for / 2, 0.0
                    await asyncio.sleep(pause)

    async def _make(self, registration: Registration, methods: RegistrationMethods) -> Reach:
        nic, mapping = registration.nic, registration.mapping
        if mapping.device.name != "cpu":
            await cast(Gpu, mapping.device).admit_nic(mapping)
        failures: dict[str, str] = {}
        keys, path, full = None, "staging", False
        for method in methods.in_order(mapping):
            try:
                keys, path = await self._register_chunks(registration, method), method.path
            except OSError as error:
                failures[method.path] = str(error.strerror)
                full |= bool(registration.regions) or error.errno in _FULL
                await self._empty(registration)
            else:
                failures.pop(path, None)
                break
        else:
            rivals = (it for it in self._all.values() if it.mapping.device is mapping.device)
            if full and (registration.hopeless or not any(it.regions for it in rivals)):
                registration.hopeless += 1
            pause = nic.settings.rdma_retry_seconds * 2 ** min(registration.hopeless, 8)
            registration.retry_at = monotonic() + pause
        reason = "; ".join(f"{failed}: {cause}" for failed, cause in failures.items())
        causes = frozenset(failed.replace("-", "_") for failed in failures)
        route = Route("rdma", path, keys is None, reason, causes)
        if failures and not registration.abandoned:
            _say_once(nic.name, mapping.device.name, route)
        return Reach(route, keys)

    async def _register_chunks(self, registration: Registration, method: Method) -> Keys:
        nic, mapping, chunks = registration.nic, registration.mapping, []
        registration.path, at = method.path, 0
        while at < mapping.size:
            size, start = min(nic.chunk, mapping.size - at), mapping.address + at
            try:
                async with self._turn():
                    if registration.abandoned:
                        raise OSError(0, "its memory is being unmapped")
                    with verbs.doing("register", locks_memory=method.path == "verbs"):
                        region, iova = method.register(at, size)
            except OSError as error:
                if not await self._evict(registration, error.errno):
                    raise
                continue
            registration.regions.append((region, size))
            nic.status.registered_bytes += size
            chunks.append((start, start + size, iova, region.lkey, region.rkey))
            at += size
        return Keys(np.array(chunks, np.int64))

    async def _evict(self, needy: Registration, code: int | None) -> bool:
        for key, idle in () if needy.hopeless else self._all.items():
            if idle.mapping.device is not needy.mapping.device or idle.users or not idle.regions:
                continue
            # Peer-memory reports a full BAR as it does its own absence.
            full = code in _FULL or (code == errno.EFAULT and idle.path == needy.path != "verbs")
            if full and idle.making.done():
                del self._all[key]
                idle.nic.status.evictions += 1
                emptying = asyncio.create_task(self._empty(idle))
                idle.mapping.releases[idle] = partial(asyncio.shield, emptying)
                await emptying
                idle.mapping.releases.pop(idle, None)
                return True
        return False

    async def _empty(self, registration: Registration) -> None:
        while registration.regions:
            region, size = registration.regions.pop()
            registration.nic.status.registered_bytes -= size
            async with self._turn():
                with suppress(OSError), verbs.doing("deregister"):  # Its device has gone.
                    region.close()

    async def _forget(self, nic: Nic, mapping: Mapping) -> None:
        if registration := self._all.pop((nic, mapping), None):
            registration.abandoned = True
            await asyncio.wait([registration.making])
            await self._empty(registration)


class Memory:
    """What one NIC can reach."""

    def __init__(self, nic: Nic, registrations: Registrations) -> None:
        self.nic, self._registrations, self._methods = nic, registrations, RegistrationMethods(nic)

    async def reach(
        self, transfer: Transfer, side: TransferSide, receiving: bool, held: ExitStack
    ) -> Reach:
        settings = self.nic.settings
        setting = "gpudirect_receive" if receiving else "gpudirect_send"
        if side.served:
            return Reach(served_route("rdma"))
        if side.gpus and not getattr(settings, setting):
            return _staged(f"{setting} is off", "gpudirect_off")
        if receiving and not all(gpu.takes_remote_writes for gpu in side.gpus):
            return _staged("this GPU can neither order nor flush a NIC's writes", "gpudirect_off")
        if side.finer_than(settings.rdma_min_piece) and not transfer.direct:
            return _staged("the pieces are smaller than rdma_min_piece", "small_pieces")
        reaches: list[Reach] = []
        with ExitStack() as taken:
            for mapping in side.mappings:
                registration = self._registrations.acquire(self.nic, self._methods, mapping, taken)
                reaches.append(await transfer.follow(registration.making))
                if reaches[-1].route.staged:
                    return reaches[-1]
            held.push(taken.pop_all())
        route = reduce(Route.joined, {reach.route for reach in reaches})
        return Reach(route, Keys.joined([reach.keys for reach in reaches]))
