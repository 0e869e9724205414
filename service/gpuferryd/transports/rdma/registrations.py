"""Registrations: made in chunks, kept while their mapping lives, and evicted when room runs out."""

import asyncio
import errno
import logging
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import lru_cache, partial, reduce
from time import monotonic
from typing import Any

import numpy as np

from gpuferryd.core.memory.device import Gpu, Mapping
from gpuferryd.core.planning.plan import TransferSide
from gpuferryd.core.transfers.transfer import Route, Transfer
from gpuferryd.transports.channel import Addressing
from gpuferryd.transports.rdma import verbs
from gpuferryd.transports.rdma.nic import Nic
from gpuferryd.transports.rdma.registration_methods import Method, RegistrationMethods
from gpuferryd.transports.rdma.work import Keys

log = logging.getLogger(__name__)

_FULL = errno.ENOMEM, errno.ENOSPC, errno.EAGAIN
_LONGEST_HOLD = 0.002


def _staged(reason: str, *causes: str) -> Addressing:
    return Addressing(Route("rdma", "staging", True, reason, frozenset(causes)))


@lru_cache(maxsize=1024)
def _say_once(nic: str, device: str, route: Route) -> None:
    log.warning(
        "%s reaches memory of %s by %s, because of %s", nic, device, route.path, route.reason
    )


class Registration:
    """One mapping on one NIC. It owns its memory regions until it is evicted or unmapped."""

    making: "asyncio.Task[Addressing]"

    def __init__(self, nic: Nic, mapping: Mapping) -> None:
        self.nic, self.mapping = nic, mapping
        self.regions: list[tuple[Any, int]] = []
        self.path = ""
        self.users = 0
        self.abandoned = False
        #: If no method worked: when they may be tried again.
        self.retry_at = float("inf")
        #: How often in a row it has not fitted even with no other registration in its way. After
        #: that it evicts nothing, since that would only harm the others.
        self.misfits = 0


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
            found, misfits = Registration(nic, mapping), found.misfits if found else 0
            found.misfits = misfits
            found.making = asyncio.create_task(self._make(found, methods))
            mapping.releases[nic] = partial(self._forget, nic, mapping)
        self._all[nic, mapping] = found
        found.users += 1
        held.callback(lambda: setattr(found, "users", found.users - 1))
        return found

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """Registering blocks the loop, so it pauses now and then.

        A thread would not help, since pyverbs keeps the GIL.
        """
        async with self._lock:
            began = monotonic()
            try:
                yield
            finally:
                self._held_for += monotonic() - began
                if self._held_for > _LONGEST_HOLD:
                    pause, self._held_for = self._held_for / 2, 0.0
                    await asyncio.sleep(pause)

    async def _make(self, registration: Registration, methods: RegistrationMethods) -> Addressing:
        """Try each method in turn. If none works, the memory is staged."""
        nic, mapping = registration.nic, registration.mapping
        if isinstance(mapping.device, Gpu):
            await mapping.device.admit_nic(mapping)
        failures: dict[str, str] = {}
        keys, path, full = None, "staging", False
        for method in methods.in_order(mapping):
            try:
                keys, path = await self._register_chunks(registration, method), method.path
            except OSError as error:
                failures[method.path] = str(error.strerror)
                full |= bool(registration.regions) or error.errno in _FULL
                await self._deregister(registration)
            else:
                failures.pop(path, None)
                break
        else:
            rivals = (it for it in self._all.values() if it.mapping.device is mapping.device)
            if full and (registration.misfits or not any(it.regions for it in rivals)):
                registration.misfits += 1
            pause = nic.settings.rdma_retry_seconds * 2 ** min(registration.misfits, 8)
            registration.retry_at = monotonic() + pause
        reason = "; ".join(f"{failed}: {cause}" for failed, cause in failures.items())
        causes = frozenset(failed.replace("-", "_") for failed in failures)
        route = Route("rdma", path, keys is None, reason, causes)
        if failures and not registration.abandoned:
            _say_once(nic.name, mapping.device.name, route)
        return Addressing(route, keys)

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
        """If an error `code` means no room, drop one idle registration. Returns whether it did."""
        for key, idle in () if needy.misfits else self._all.items():
            if idle.mapping.device is not needy.mapping.device or idle.users or not idle.regions:
                continue
            # Peer-memory gives EFAULT both for a full BAR and when it is not installed. If another
            # registration has worked by that method, the BAR is full.
            full = code in _FULL or (code == errno.EFAULT and idle.path == needy.path != "verbs")
            if full and idle.making.done():
                del self._all[key]
                idle.nic.status.evictions += 1
                deregistering = asyncio.create_task(self._deregister(idle))
                idle.mapping.releases[idle] = partial(asyncio.shield, deregistering)
                await deregistering
                idle.mapping.releases.pop(idle, None)
                return True
        return False

    async def _deregister(self, registration: Registration) -> None:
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
            await self._deregister(registration)


class NicMemory:
    """Decides whether one NIC can reach a transfer's memory, and registers it if so."""

    def __init__(self, nic: Nic, registrations: Registrations) -> None:
        self.nic, self._registrations, self._methods = nic, registrations, RegistrationMethods(nic)

    async def addressing(
        self, transfer: Transfer, side: TransferSide, receiving: bool, held: ExitStack
    ) -> Addressing:
        """The result is good until `held` closes."""
        settings = self.nic.settings
        setting = "gpudirect_receive" if receiving else "gpudirect_send"
        if device := side.unaddressable:
            return Addressing(device.staged_route("rdma"))
        if side.gpus and not getattr(settings, setting):
            return _staged(f"{setting} is off", "gpudirect_off")
        if receiving and not all(gpu.takes_remote_writes for gpu in side.gpus):
            return _staged("this GPU can neither order nor flush a NIC's writes", "gpudirect_off")
        if side.finer_than(settings.rdma_min_piece) and not transfer.direct:
            return _staged("the pieces are smaller than rdma_min_piece", "small_pieces")
        found: list[Addressing] = []
        with ExitStack() as taken:
            for mapping in side.mappings:
                registration = self._registrations.acquire(self.nic, self._methods, mapping, taken)
                found.append(await transfer.follow(registration.making))
                if found[-1].route.staged:
                    return found[-1]
            held.push(taken.pop_all())
        route = reduce(Route.joined, {it.route for it in found})
        return Addressing(route, Keys.joined([it.keys for it in found]))
