"""Registrations: made on threads, kept while their mapping lives, and evicted if room runs out."""

import asyncio
import errno
import logging
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import cache, lru_cache, partial, reduce
from time import monotonic

import numpy as np

from gpuferryd.core.memory.device import Gpu, Mapping
from gpuferryd.core.planning.plan import TransferSide
from gpuferryd.core.transfers.transfer import Route, Transfer
from gpuferryd.runtime.workers import Workers
from gpuferryd.transports.channel import Addressing
from gpuferryd.transports.rdma.affinity import Affinity
from gpuferryd.transports.rdma.libibverbs import Region
from gpuferryd.transports.rdma.nic import Nic
from gpuferryd.transports.rdma.registration_methods import Method, RegistrationMethods, spans
from gpuferryd.transports.rdma.topology import OUT_OF_REACH
from gpuferryd.transports.rdma.work import Keys

log = logging.getLogger(__name__)

_FULL = errno.ENOMEM, errno.ENOSPC, errno.EAGAIN


@cache
def _workers() -> Workers:
    """Enough that a large allocation on each of eight NICs leaves threads for the others."""
    return Workers("registration", 16)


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
        self.regions: list[Region] = []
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
        self._dropping: dict[Registration, asyncio.Task[None]] = {}
        self._evicting, self._evictions = asyncio.Lock(), 0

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

    async def drop_all_of(self, nic: Nic) -> None:
        """Call once the NIC is lost. On return nothing is registered with it."""
        for key in [key for key in self._all if key[0] is nic]:
            self._drop(self._all[key])
        if dropping := [task for it, task in self._dropping.items() if it.nic is nic]:
            await asyncio.wait(dropping)

    async def _make(self, registration: Registration, methods: RegistrationMethods) -> Addressing:
        """Try each method in turn. If none works, the memory is staged."""
        nic, mapping = registration.nic, registration.mapping
        if isinstance(mapping.device, Gpu):
            await mapping.device.admit_nic(mapping)
        failures: dict[str, str] = {}
        keys, path, full = None, "staging", False
        for method in methods.in_order(mapping):
            try:
                keys, path = await self._register(registration, method), method.path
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

    async def _register(self, registration: Registration, method: Method) -> Keys:
        nic, rows = registration.nic, []
        registration.path = method.path
        for at, size in method.spans:
            region = await self._make_region(registration, partial(method.register, at, size))
            registration.regions.append(region)
            nic.status.registered_bytes += size
            start, keys = registration.mapping.address + at, region.keys
            # No work request crosses from one row of `Keys` to the next, which bounds a message.
            for skip, length in spans([size], nic.largest_message):
                rows.append((start + skip, start + skip + length, region.iova + skip, *keys))
        return Keys(np.array(rows, np.int64))

    async def _make_region(self, needy: Registration, register: Callable[[], Region]) -> Region:
        while not needy.abandoned:
            evictions = self._evictions
            try:
                return await needy.nic.off_loop(_workers(), register)
            except OSError as error:
                async with self._evicting:
                    # Another registration's eviction may have made room since this attempt began.
                    if evictions == self._evictions and not await self._evict(needy, error.errno):
                        raise
        raise OSError(0, needy.nic.lost or "its memory is being unmapped")

    async def _evict(self, needy: Registration, code: int | None) -> bool:
        """If an error `code` means no room, drop one idle registration. Returns whether it did."""
        for idle in () if needy.misfits else self._all.values():
            if idle.mapping.device is not needy.mapping.device or idle.users or not idle.regions:
                continue
            # Peer-memory gives EFAULT both for a full BAR and when it is not installed. If another
            # registration has worked by that method, the BAR is full.
            full = code in _FULL or (code == errno.EFAULT and idle.path == needy.path != "verbs")
            if full and idle.making.done():
                idle.nic.status.evictions += 1
                await self._drop(idle)
                self._evictions += 1
                return True
        return False

    async def _deregister(self, registration: Registration) -> None:
        while registration.regions:
            region = registration.regions.pop()
            await registration.nic.off_loop(_workers(), region.close)
            registration.nic.status.registered_bytes -= region.size

    def _drop(self, registration: Registration) -> "asyncio.Task[None]":
        """Begin to deregister it. Its memory is not unmapped before that has ended."""
        mapping = registration.mapping

        async def finish() -> None:
            await asyncio.wait([registration.making])
            await self._deregister(registration)
            del self._dropping[registration]
            mapping.releases.pop(registration, None)

        del self._all[registration.nic, mapping]
        mapping.releases.pop(registration.nic, None)
        registration.abandoned = True
        task = self._dropping[registration] = asyncio.create_task(finish())
        mapping.releases[registration] = partial(asyncio.shield, task)
        return task

    async def _forget(self, nic: Nic, mapping: Mapping) -> None:
        if registration := self._all.get((nic, mapping)):
            await asyncio.shield(self._drop(registration))


class NicMemory:
    """Decides whether one NIC can reach a transfer's memory, and registers it if so."""

    def __init__(self, nic: Nic, registrations: Registrations, affinity: Affinity) -> None:
        self.nic, self._registrations, self._methods = nic, registrations, RegistrationMethods(nic)
        self._affinity = affinity

    def distance(self, gpus: Collection[Gpu]) -> int:
        """From the nearest of these GPUs. Host memory is near every NIC."""
        if self.nic.lost or not self.nic.last_address:
            return OUT_OF_REACH
        return min((self._affinity.distance(gpu, self.nic) for gpu in gpus), default=0)

    async def addressing(
        self, transfer: Transfer, side: TransferSide, receiving: bool, held: ExitStack
    ) -> Addressing:
        """The result is good until `held` closes."""
        settings = self.nic.settings
        setting = "gpudirect_receive" if receiving else "gpudirect_send"
        if device := side.unaddressable:
            return Addressing(device.staged_route("rdma"))
        if not self.nic.last_address:
            return _staged(f"{self.nic.name} has never been up")
        if side.gpus and not getattr(settings, setting):
            return _staged(f"{setting} is off", "gpudirect_off")
        if receiving and not all(gpu.takes_remote_writes for gpu in side.gpus):
            return _staged("this GPU can neither order nor flush a NIC's writes", "gpudirect_off")
        if side.finer_than(settings.rdma_min_piece) and not transfer.direct:
            return _staged("the pieces are smaller than rdma_min_piece", "small_pieces")
        for gpu in () if transfer.direct else side.gpus:
            if reason := self._affinity.why_too_far(gpu, self.nic):
                return _staged(reason, "gpudirect_off")
        found: list[Addressing] = []
        with ExitStack() as taken:
            for mapping in side.mappings:
                if self.nic.lost:
                    return _staged(self.nic.lost)
                registration = self._registrations.acquire(self.nic, self._methods, mapping, taken)
                found.append(await transfer.follow(registration.making))
                if found[-1].route.staged:
                    return found[-1]
            held.push(taken.pop_all())
        route = reduce(Route.joined, {it.route for it in found})
        return Addressing(route, Keys.joined([it.keys for it in found]))
