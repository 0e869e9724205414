"""Make regions from what clients describe, trusting none of it, and close them again."""

import asyncio
import itertools
import os
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial

from gpuferry._shared import serving_area
from gpuferry._shared.array_spec import MAX_BYTES, ArraySpec, checked_spec
from gpuferry.errors import AccessDenied, Error, InvalidRequest, LimitExceeded, NotFound
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1 import memory_pb2
from gpuferryd.config.settings import Settings
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.signals import MAX_PAGE_BYTES, Signals
from gpuferryd.core.memory.device import Device, DmaBuf, Gpu, Host, Mapping
from gpuferryd.core.memory.mappings import Mappings
from gpuferryd.core.memory.notifications import Mailbox
from gpuferryd.core.memory.regions import Part, Region, quiet
from gpuferryd.core.memory.tokens import Tokens
from gpuferryd.devices.owner import Owner
from gpuferryd.runtime.poller import Poller

_MAX_NAME = 1024
# Parts that are placed, or regions that are released, in one step.
_AT_A_TIME = 256


class Registry:
    def __init__(
        self,
        settings: Settings,
        poller: Poller,
        tokens: Tokens,
        host: Host,
        gpus: Sequence[Gpu],
        no_gpu: str,
    ) -> None:
        self._settings, self._poller = settings, poller
        self.host, self.gpus, self.no_gpu = host, gpus, no_gpu
        self.mappings = Mappings(poller)
        self.tokens = tokens
        self._numbers = itertools.count(1)

    def _device(self, name: str) -> Device:
        if name in ("", "cpu"):
            return self.host
        for ordinal, gpu in enumerate(self.gpus):
            if name in (gpu.name, f"cuda:{ordinal}") or name == "cuda":
                return gpu
        seen = ", ".join(gpu.name for gpu in self.gpus) or f"none: {self.no_gpu}"
        raise NotFound(f"device: the daemon cannot see {name!r}; it sees {seen}")

    @asynccontextmanager
    async def _holding(self) -> AsyncIterator[ExitStack]:
        """A stack that is undone unless its contents are moved elsewhere."""
        try:
            with ExitStack() as held:
                yield held
        finally:
            await self.mappings.sweep()

    async def register(
        self, client: Client, request: pb.RegisterRequest, descriptors: list[int]
    ) -> Region:
        if not client.on_this_machine:
            raise AccessDenied("clients over TCP cannot register memory; use Allocate")
        if len(request.placements) > self._settings.max_parts:
            raise LimitExceeded(
                f"arrays: {len(request.placements)} exceed max_parts ({self._settings.max_parts})"
            )
        async with self._holding() as held:
            held.enter_context(client.budgets.parts.held(len(request.placements)))
            held.enter_context(client.budgets.mappings.held(len(request.memories)))
            places = [await self._map(client, m, descriptors, held) for m in request.memories]
            parts = []
            for position, placement in enumerate(request.placements):
                parts.append(_place(client, position, placement, places))
                if not len(parts) % _AT_A_TIME:
                    await asyncio.sleep(0)
            names = [part.name for part in parts]
            if any(names) and (not all(names) or len(set(names)) < len(names)):
                raise InvalidRequest("arrays: if one part has a name, each needs its own")
            return self._open(client, parts, held)

    async def _map(
        self, client: Client, memory: memory_pb2.Memory, descriptors: list[int], held: ExitStack
    ) -> tuple[Mapping, int]:
        """A memory's mapping, and the alias of its first byte."""
        client.check_alive()
        kind = memory.WhichOneof("handle")
        if kind is None or (kind == "memfd") != (memory.gpu in ("", "cpu")):
            raise InvalidRequest("memory: needs a memfd, or a GPU's UUID and a CUDA handle")
        wanted = (
            [memory.memfd] if kind == "memfd" else [c.descriptor for c in memory.cuda_vmm.chunks]
        )
        dma_buf = [memory.dma_buf.descriptor] if memory.dma_buf.HasField("descriptor") else []
        if any(position >= len(descriptors) for position in wanted + dma_buf):
            raise InvalidRequest("memory: names a descriptor that was not deposited")
        if memory.cuda_vmm.address >= MAX_BYTES // 2:
            raise InvalidRequest("memory: the chunks' address is outside any address space")
        device, own = self._device(memory.gpu), [descriptors[position] for position in wanted]
        key = device.cache_key(memory, own)
        if key and kind == "cuda_vmm":
            key = client.number, key  # Chunk ids are only the client's word.
        mapping = await self.mappings.acquire(key, partial(device.map, memory, own), held)
        held.enter_context(client.budgets.mapped_bytes.held(mapping.size))
        held.enter_context(client.budgets.allocated_bytes.held(mapping.absent))
        if kind != "memfd" and not isinstance(mapping.dma_buf, DmaBuf):
            mapping.dma_buf = _kept(mapping, memory.dma_buf, descriptors)
        if kind == "cuda_vmm":
            return mapping, client.alias + memory.cuda_vmm.address
        return mapping, mapping.address

    async def allocate(self, client: Client, request: pb.AllocateRequest) -> Region:
        spec = checked_spec(request.dtype or "uint8", request.shape)
        device = self._device(request.device)
        async with self._holding() as held:
            held.enter_context(client.budgets.parts.held())
            held.enter_context(client.budgets.mappings.held())
            held.enter_context(client.budgets.allocated_bytes.held(spec.nbytes))
            mapping = None
            if spec.nbytes:
                make = partial(device.allocate, spec.nbytes)
                mapping = await self.mappings.acquire(None, make, held)
            label = request.device if request.device.startswith("cuda") else ""
            part = Part(
                0,
                memory_pb2.Part(device=label),
                spec,
                mapping,
                0,
                mapping.address if mapping else 0,
            )
            return self._open(client, [part], held)

    async def share_signals(self, client: Client, descriptors: list[int]) -> None:
        async with self._holding() as held:
            page, _ = await self._map(client, memory_pb2.Memory(memfd=0), descriptors, held)
            if client.signals or page.size > MAX_PAGE_BYTES:
                raise InvalidRequest("signal page: a client has one, of at most 1 MiB")
            client.check_alive()
            client.signals = Signals(page, self._poller)
            client.held.push(held.pop_all())
            client.held.callback(client.signals.close)

    async def share_window(self, client: Client, descriptors: list[int]) -> None:
        async def slot(number: int) -> Mapping:
            """A mapping of its own, so that it is pinned only if a GPU or a NIC needs it."""
            address = whole.address + serving_area.slot_offset(number)
            return Mapping(self.host, address, serving_area.SLOT_BYTES)

        async with self._holding() as held:
            whole, _ = await self._map(client, memory_pb2.Memory(memfd=0), descriptors, held)
            acquire = self.mappings.acquire
            slots = [await acquire(None, partial(slot, n), held) for n in range(serving_area.SLOTS)]
            if client.owner or whole.size != serving_area.SIZE:
                raise InvalidRequest(f"window: a client has one, of {serving_area.SIZE} bytes")
            client.check_alive()
            client.owner = Owner(client.alias, whole, slots, self._settings.owner_timeout)
            client.held.push(held.pop_all())
            client.held.callback(client.owner.close)

    def _open(self, client: Client, parts: list[Part], held: ExitStack) -> Region:
        client.check_alive()
        held.enter_context(client.budgets.regions.held())
        number = next(self._numbers)
        push = partial(client.notify, number) if client.push else None
        mailbox = Mailbox(self._settings, client.budgets.unread_bytes, push)
        region = client.regions[number] = Region(number, parts, mailbox, held.pop_all())
        return region

    def close(self, client: Client, numbers: Iterable[int], error: Error) -> None:
        """Shut regions off now. Their task in `client.closing` ends when their memory is let go."""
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
            del region.own  # It refers back to the region.
        await self.mappings.sweep()
        for region in regions:
            del client.closing[region.number]


def _kept(mapping: Mapping, offered: memory_pb2.DmaBuf, descriptors: list[int]) -> DmaBuf | str:
    if not offered.HasField("descriptor"):
        return offered.failure and f"its owner could not export one: {offered.failure[:200]!r}"
    try:
        size = os.lseek(descriptors[offered.descriptor], 0, os.SEEK_END)
        if offered.offset + mapping.size > size:
            return "its owner exported one that does not cover the memory"
        kept = os.dup(descriptors[offered.descriptor])
    except OSError as error:
        return f"its owner's descriptor is of no use: {error.strerror}"
    mapping.undo.callback(os.close, kept)
    return DmaBuf(kept, offered.offset)


def _served(client: Client, label: str, spec: ArraySpec, where: memory_pb2.Unmapped) -> Mapping:
    if client.owner is None or client.owner.send is None:
        raise InvalidRequest(f"{label}: is unmapped, but this client does not serve")
    low, high = where.address + spec.low, where.address + spec.high
    if low < 0 or high > MAX_BYTES or where.gpu > 255:
        raise InvalidRequest(f"{label}: lies outside any address space")
    device = client.owner.device(where.gpu if where.HasField("gpu") else None)
    mapping = Mapping(device, client.alias + low, high - low)
    mapping.served, mapping.read_only = True, label if where.read_only else ""
    return mapping


def _place(
    client: Client,
    position: int,
    placement: memory_pb2.Placement,
    places: list[tuple[Mapping, int]],
) -> Part:
    described, offset = placement.part, placement.offset
    label = f"part {described.name[:100]!r}" if described.name else f"part {position}"
    try:
        spec = checked_spec(described.dtype, described.shape, described.strides)
    except InvalidRequest as error:
        raise InvalidRequest(f"{label}, {error}") from None
    if max(len(described.name), len(described.device)) > _MAX_NAME:
        raise LimitExceeded(f"{label}: a name has at most {_MAX_NAME} characters")
    if not spec.nbytes:
        return Part(position, described, spec)
    if placement.HasField("unmapped"):
        mapping = _served(client, label, spec, placement.unmapped)
        return Part(position, described, spec, mapping, -spec.low, mapping.address)
    if not placement.HasField("memory") or placement.memory >= len(places):
        raise InvalidRequest(f"{label}: lies in none of the {len(places)} memories")
    mapping, alias = places[placement.memory]
    if offset + spec.low < 0 or offset + spec.high > mapping.size:
        raise InvalidRequest(
            f"{label}: claims bytes {offset + spec.low} to {offset + spec.high} "
            f"of memory that has {mapping.size}"
        )
    return Part(position, described, spec, mapping, offset, alias)
