"""Make regions from what clients describe, trusting none of it, and close them again."""

import asyncio
import itertools
import os
from collections.abc import AsyncIterator, Hashable, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import NamedTuple

from gpuferry._shared.array_spec import MAX_BYTES, ArraySpec
from gpuferry._shared.packing import Wanted, pack
from gpuferry.errors import Error, InvalidRequest, NotFound, Unsupported
from gpuferryd.config.settings import Settings
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.signals import MAX_PAGE_BYTES, Signals
from gpuferryd.core.memory.device import DmaBuf, Gpu, Handle, Host, Mapping, MappingDevice, Storage
from gpuferryd.core.memory.mappings import Mappings
from gpuferryd.core.memory.notifications import Mailbox
from gpuferryd.core.memory.regions import Part, Region, quiet
from gpuferryd.core.memory.tokens import Tokens
from gpuferryd.runtime.poller import Poller

# Parts that are placed, or regions that are released, before the loop gets a turn.
_AT_A_TIME = 256


class Unmapped(NamedTuple):
    """Where a part that has no handle lies in its client's own address space."""

    address: int
    gpu: int | None
    read_only: bool
    #: For pinned host memory: a GPU whose kernels reach it.
    pinned_for: int | None = None


class Placement(NamedTuple):
    """One array of a new region, and where its client says that it lies."""

    name: str
    label: str
    spec: ArraySpec
    #: The position of its memory among the region's handles, unless it has none.
    memory: int | Unmapped | None
    offset: int


class Registry:
    """Makes and closes regions. Each belongs to its client, and the mappings to `mappings`."""

    def __init__(
        self,
        settings: Settings,
        poller: Poller,
        tokens: Tokens,
        host: Host,
        gpus: Sequence[Gpu],
        no_gpu: str,
        mappings: Mappings,
    ) -> None:
        self._settings, self._poller = settings, poller
        self.host, self.gpus, self.no_gpu = host, gpus, no_gpu
        self.mappings, self.tokens = mappings, tokens
        #: Opens regions of files, if a feature has set it.
        self.storage: Storage | None = None
        self._numbers = itertools.count(1)

    def _device(self, name: str) -> MappingDevice:
        if name in ("", "cpu"):
            return self.host
        for ordinal, gpu in enumerate(self.gpus):
            if name in (gpu.name, f"cuda:{ordinal}") or name == "cuda":
                return gpu
        seen = ", ".join(gpu.name for gpu in self.gpus) or f"none: {self.no_gpu}"
        raise NotFound(f"device: the daemon cannot see {name!r}; it sees {seen}")

    @asynccontextmanager
    async def _holding(self) -> AsyncIterator[ExitStack]:
        """A stack that is closed, and its mappings undone, unless the body has emptied it."""
        try:
            with ExitStack() as held:
                yield held
        finally:
            await self.mappings.sweep()

    async def register(
        self,
        client: Client,
        handles: Sequence[Handle],
        placements: Sequence[Placement],
        old_number: int = 0,
    ) -> Region:
        """A client that has returned after a restart gives the number that the region had."""
        async with self._holding() as held:
            held.enter_context(client.budgets.parts.held(len(placements)))
            held.enter_context(client.budgets.mappings.held(len(handles)))
            mapped = await self._map_all(client, handles, held)
            parts = []
            for position, placement in enumerate(placements):
                parts.append(_place(client, position, placement, mapped))
                if not len(parts) % _AT_A_TIME:
                    await asyncio.sleep(0)
            _check_names([part.name for part in parts])
            return self.open(client, parts, held, old_number)

    async def _map_all(
        self, client: Client, handles: Sequence[Handle], held: ExitStack
    ) -> list[tuple[Mapping, int]]:
        if not any(handle.file for handle in handles):
            return [await self._map(client, handle, held) for handle in handles]
        if not all(handle.file for handle in handles):
            raise InvalidRequest("memories: if one is a file, all must be")
        if not self.storage:
            raise Unsupported("memories: this daemon takes no files")
        return [(it, it.address) for it in await self.storage.open(handles, client.budgets, held)]

    async def _map(self, client: Client, handle: Handle, held: ExitStack) -> tuple[Mapping, int]:
        """A handle's mapping, and the alias of its first byte."""
        client.check_alive()
        device, key = self._device(handle.device), self.key_of(client, handle)
        mapping = await self.mappings.acquire(key, partial(device.map, handle), held)
        held.enter_context(client.budgets.mapped_bytes.held(mapping.size))
        held.enter_context(client.budgets.allocated_bytes.held(mapping.absent))
        if handle.kind != "memfd" and not isinstance(mapping.dma_buf, DmaBuf):
            mapping.dma_buf = _own_copy(mapping, handle.dma_buf)
        # One chunk can be in several mappings, so its address in the client identifies it.
        by_address = handle.kind == "cuda_vmm" and not handle.identity
        return mapping, client.alias + handle.address if by_address else mapping.address

    def key_of(self, client: Client, handle: Handle) -> Hashable | None:
        """Equal for handles that may share a mapping."""
        device = self._device(handle.device)
        if handle.identity:
            return client.tenant.name, device.name, handle.identity
        key = device.cache_key(handle)
        # Chunk ids are only the client's word.
        return (client.number, key) if key and handle.kind == "cuda_vmm" else key

    async def allocate(self, client: Client, wanted: Sequence[Wanted[str]]) -> Region:
        """A region of zeroed memory that the daemon holds."""
        _check_names([it.name for it in wanted])
        devices = {name: self._device(name) for name in {it.device for it in wanted}}
        offsets, sizes = pack(
            [Wanted(name, spec, devices[on], tie) for name, spec, on, tie in wanted]
        )
        async with self._holding() as held:
            held.enter_context(client.budgets.parts.held(len(wanted)))
            held.enter_context(client.budgets.mappings.held(len(sizes)))
            held.enter_context(client.budgets.allocated_bytes.held(sum(sizes.values())))
            mappings, parts = {}, list[Part]()
            for device, size in sizes.items():
                if size:
                    made = await self.mappings.acquire(None, partial(device.allocate, size), held)
                    mappings[device], made.allocated = made, True
            for (name, spec, on, _), offset in zip(wanted, offsets, strict=True):
                mapping = mappings[devices[on]] if spec.nbytes else None
                base, label = mapping.address if mapping else 0, on if on[:4] == "cuda" else ""
                parts.append(Part(len(parts), name, spec, mapping, offset, base, label))
            return self.open(client, parts, held)

    @asynccontextmanager
    async def client_mapping(
        self, client: Client, descriptors: Sequence[int]
    ) -> AsyncIterator[tuple[Mapping, ExitStack]]:
        """Map a memfd that is no region. If the body succeeds, it lasts as long as the client.

        So does all that the body adds to the stack. The body checks that the client is alive,
        after its own last `await`.
        """
        if not descriptors:
            raise InvalidRequest("memory: names a descriptor that was not deposited")
        async with self._mapped_for(client, Handle("memfd", "cpu", descriptors[:1])) as mapped:
            yield mapped

    @asynccontextmanager
    async def client_gpu_mapping(
        self, client: Client, handle: Handle
    ) -> AsyncIterator[tuple[Mapping, ExitStack]]:
        """`client_mapping` for GPU memory. A client may have many, so they are counted."""
        if self._device(handle.device) is self.host:
            raise InvalidRequest("memory: needs a GPU's UUID and a CUDA handle")
        async with self._mapped_for(client, handle) as (mapping, held):
            held.enter_context(client.budgets.mappings.held())
            yield mapping, held

    @asynccontextmanager
    async def _mapped_for(
        self, client: Client, handle: Handle
    ) -> AsyncIterator[tuple[Mapping, ExitStack]]:
        async with self._holding() as held:
            mapping, _ = await self._map(client, handle, held)
            yield mapping, held
            client.held.push(held.pop_all())

    @asynccontextmanager
    async def fixed_mapping(
        self, client: Client, descriptors: Sequence[int], size: int
    ) -> AsyncIterator[tuple[Mapping, ExitStack]]:
        """`client_mapping` for what every client has once, so that `max_clients` bounds it."""
        if not descriptors:
            raise InvalidRequest("memory: names a descriptor that was not deposited")
        async with self._holding() as held:
            make = partial(self.host.map_exactly, descriptors[0], size)
            yield await self.mappings.acquire_unlisted(make, held), held
            client.held.push(held.pop_all())

    async def share_signals(self, client: Client, descriptors: Sequence[int]) -> None:
        async with self.client_mapping(client, descriptors) as (page, held):
            if client.signals or page.size > MAX_PAGE_BYTES:
                raise InvalidRequest("signal page: a client has one, of at most 1 MiB")
            client.check_alive()
            client.signals = Signals(page, self._poller)
            held.callback(client.signals.close)

    def open(
        self, client: Client, parts: list[Part], held: ExitStack, old_number: int = 0
    ) -> Region:
        """The region takes over all that is `held`, which includes its parts' mappings."""
        client.check_alive()
        if old_number:
            client.naming.check_old_number(old_number, "region", client.regions, client.closing)
        held.enter_context(client.budgets.regions.held())
        number = old_number or client.naming.new_number(self._numbers)
        push = partial(client.outbox.tell_notification, number) if client.outbox.pushes else None
        mailbox = Mailbox(self._settings, client.budgets.unread_bytes, push)
        region = Region(number, client.record, parts, mailbox, held.pop_all())
        client.regions[number] = region
        return region

    def close(self, client: Client, numbers: Iterable[int], error: Error) -> None:
        """No transfer can use them from now on. `client.closing` has tasks that unmap them."""
        regions = [client.regions.pop(number) for number in numbers if number in client.regions]
        for region in regions:
            self.tokens.close(region, error)
            region.own.stop(error)
            region.mailbox.close(error)
        # Idle ones go together, which is far quicker. A busy one must not hold up the others.
        busy = {region for region in regions if region.own.transfers or region.draining}
        idle = [region for region in regions if region not in busy]
        batches = [idle[at : at + _AT_A_TIME] for at in range(0, len(idle), _AT_A_TIME)]
        for batch in *batches, *([region] for region in busy):
            releasing = asyncio.create_task(self._release(client, batch))
            client.closing.update((region.number, releasing) for region in batch)

    async def _release(self, client: Client, regions: list[Region]) -> None:
        for region in regions:
            await quiet([region.own, *region.draining.values()])
            region.held.close()
        await self.mappings.sweep()
        for region in regions:
            del client.closing[region.number]


def _own_copy(mapping: Mapping, offered: DmaBuf | str) -> DmaBuf | str:
    """Our own copy of a client's dma-buf, which closes with the mapping, or why there is none."""
    if isinstance(offered, str):
        return offered and f"its owner could not export one: {offered!r}"
    try:
        size = os.lseek(offered.descriptor, 0, os.SEEK_END)
        if offered.offset + mapping.size > size:
            return "its owner exported one that does not cover the memory"
        kept = os.dup(offered.descriptor)
    except OSError as error:
        return f"its owner's descriptor is of no use: {error.strerror}"
    mapping.undo.callback(os.close, kept)
    return DmaBuf(kept, offered.offset)


def _check_names(names: Sequence[str]) -> None:
    if any(names) and (not all(names) or len(set(names)) < len(names)):
        raise InvalidRequest("arrays: if one part has a name, each needs its own")


def part_title(position: int, name: str) -> str:
    """What an error calls a part that has not been made yet."""
    return f"part {name[:100]!r}" if name else f"part {position}"


def _place(
    client: Client, position: int, placement: Placement, mapped: list[tuple[Mapping, int]]
) -> Part:
    """Raises unless all of the part lies inside its memory."""
    name, label, spec, memory, offset = placement
    title = part_title(position, name)
    if not spec.nbytes:
        return Part(position, name, spec, label=label)
    if isinstance(memory, Unmapped):
        mapping = _unmapped(client, title, spec, memory)
        return Part(position, name, spec, mapping, -spec.low, mapping.address, label)
    if memory is None or memory >= len(mapped):
        raise InvalidRequest(f"{title}: lies in none of the {len(mapped)} memories")
    mapping, alias = mapped[memory]
    if offset + spec.low < 0 or offset + spec.high > mapping.size:
        raise InvalidRequest(
            f"{title}: claims bytes {offset + spec.low} to {offset + spec.high} "
            f"of memory that has {mapping.size}"
        )
    return Part(position, name, spec, mapping, offset, alias, label)


def _unmapped(client: Client, title: str, spec: ArraySpec, where: Unmapped) -> Mapping:
    """Addresses from the client's range of aliases, which only name the part's bytes."""
    if client.served_device is None:
        raise InvalidRequest(f"{title}: is unmapped, but this client does not serve")
    low, high = where.address + spec.low, where.address + spec.high
    if low < 0 or high > MAX_BYTES or max(where.gpu or 0, where.pinned_for or 0) > 255:
        raise InvalidRequest(f"{title}: lies outside any address space")
    if where.gpu is not None and where.pinned_for is not None:
        raise InvalidRequest(f"{title}: is on a GPU, and so cannot be pinned")
    device = client.served_device(where.gpu, where.pinned_for)
    mapping = Mapping(device, client.alias + low, high - low)
    mapping.read_only = title if where.read_only else ""
    return mapping
