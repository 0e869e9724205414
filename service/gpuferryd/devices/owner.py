"""Memory that has no handle, such as a NumPy array's, and that only its owner can copy.

The owner shares a serving area with the daemon, which holds a few slots. On each order from the
daemon, a thread of the owner copies pieces into a slot, or out of one. An owner may also share
slots on its GPUs, which work in the same way.

The owner may stall, so nothing that others need is held while we wait for it, and an order whose
transfer has stopped is withdrawn, not awaited. The owner's library keeps that safe: it finishes any
copy that it has begun before it tells its application that a transfer or a token has ended.
"""

import asyncio
import ctypes
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import cast

import numpy as np

from gpuferry._shared import serving_area
from gpuferry.errors import DeviceError, Error, InvalidRequest, NotFound, Unavailable
from gpuferry.v1 import local_pb2 as pb
from gpuferryd.config.settings import MIB, Settings
from gpuferryd.core.clients.client import Client
from gpuferryd.core.memory.device import (
    Buffer,
    Device,
    Gpu,
    GpuStaging,
    Handle,
    Host,
    Mapping,
    MappingDevice,
)
from gpuferryd.core.memory.registry import Registry
from gpuferryd.core.planning.plan import ScatterList
from gpuferryd.core.transfers.about import Wait
from gpuferryd.core.transfers.pools import Pool, StallTracker
from gpuferryd.core.transfers.transfer import Route, Transfer

_REASON = "some memory has no handle, so its owner copies it: Client.allocate makes faster memory"
_THROUGH_A_GPU = Route("local", "owner-gpu", False, _REASON, frozenset({"owner_served"}))
# Tiny slots would let an owner make others' transfers crawl, and huge ones would delay a cancel.
_GPU_SLOT_SIZES = range(MIB, 256 * MIB + 1, MIB)


class OwnerDevice(Device):
    """One owner's memory on the host, or on one of its GPUs. It ends with its `Owner`."""

    name = "owner"
    addressable, packs_on_gpus = False, True
    largest_window, most_pieces = serving_area.SLOT_BYTES, serving_area.MOST_PIECES

    def __init__(self, owner: "Owner", gpu: int | None, pinned_for: int | None) -> None:
        self._owner, self._gpu, self.stalls = owner, gpu, owner.stalls
        self.on_a_gpu, self.takes_grids = gpu is not None, owner.takes_grids()
        #: The owner's number for the GPU whose kernels can copy this memory, if there is one.
        self._reached_by = pinned_for if gpu is None else gpu

    def staging(self, outward: bool) -> Pool[Buffer]:
        return self._owner.slots(outward)

    def gpu_staging(self) -> GpuStaging | None:
        return None if self._reached_by is None else self._owner.gpu_slots.get(self._reached_by)

    def staged_route(self, transport: str) -> Route:
        return Route(transport, "owner", True, _REASON, frozenset({"owner_served"}))

    async def pack(
        self, transfer: Transfer, pieces: ScatterList, buffer: Mapping, at: int, outward: bool
    ) -> None:
        assert at == buffer.address, "an order always fills its slot from the start"
        grid = pieces.grid if self.takes_grids else None
        addresses, edges = (ScatterList(grid.address, grid.length) if grid else pieces).merged()
        order = pb.Order(
            outward=outward,
            gpu=self._gpu,
            addresses=(addresses - self._owner.alias).astype("<i8").tobytes(),
            sizes=np.diff(edges).astype("<i8").tobytes(),
            regions=transfer.regions(),
        )
        for size, stride, offsets in grid.axes if grid else ():
            order.axes.add(size=size, stride=stride, offsets=offsets)
        await self._owner.order(transfer, buffer, pb.Response(order=order))


class Owners:
    """The owner for each client that has shared a serving area, until that client ends."""

    def __init__(self, registry: Registry, settings: Settings) -> None:
        self._registry, self._settings = registry, settings
        self._by_client: dict[Client, Owner] = {}

    async def share_area(self, client: Client, descriptors: Sequence[int]) -> None:
        host, acquire = self._registry.host, self._registry.mappings.acquire

        async def slot(number: int) -> Mapping:
            """A mapping of its own, so that it is pinned only if a GPU or a NIC needs it."""
            address = area.address + serving_area.slot_offset(number)
            return Mapping(host, address, serving_area.SLOT_BYTES)

        async with self._registry.client_mapping(client, descriptors) as (area, held):
            slots = [await acquire(None, partial(slot, n), held) for n in range(serving_area.SLOTS)]
            if client in self._by_client or area.size != serving_area.SIZE:
                raise InvalidRequest(f"window: a client has one, of {serving_area.SIZE} bytes")
            client.check_alive()
            self._by_client[client] = Owner(client, host, area, slots, self._settings)
            held.callback(lambda: self._by_client.pop(client).close())

    async def share_slots(self, client: Client, gpu: int, handle: Handle, slot_bytes: int) -> None:
        """Map slots on the GPU that the client calls `gpu`, until that client ends."""
        if client not in self._by_client:
            raise InvalidRequest("slots: need a client that has shared its window")
        if gpu >= serving_area.MOST_GPUS:
            raise InvalidRequest(f"gpu: {gpu} is not below {serving_area.MOST_GPUS}")
        if slot_bytes not in _GPU_SLOT_SIZES:
            most = _GPU_SLOT_SIZES[-1] // MIB
            raise InvalidRequest(f"slot_bytes: {slot_bytes} is not 1 to {most} whole MiB")
        async with self._registry.client_gpu_mapping(client, handle) as (memory, _):
            client.check_alive()
            self._by_client[client].add_gpu_slots(gpu, memory, slot_bytes)

    def of(self, client: Client) -> "Owner":
        if client not in self._by_client:
            raise InvalidRequest("serve: needs a client that has shared its window")
        return self._by_client[client]


class _Slots(Pool[Buffer]):
    """An owner's slots for one direction."""

    def __init__(self, owner: "Owner", device: MappingDevice, slots: Sequence[Mapping]) -> None:
        super().__init__(Buffer(device, slot.size, slot) for slot in slots)
        self._owner = owner

    async def take(self, transfer: Transfer, nbytes: int) -> Buffer:
        with self._owner.awaited_by(transfer):
            return await super().take(transfer, nbytes)

    def give(self, item: Buffer) -> None:
        order = self._owner.pending.get(item.made)
        if order:  # Withdrawn, but the owner may be in the middle of it.
            order.add_done_callback(lambda _: self.give(item))
        else:
            super().give(item)


class Owner:
    """The daemon's end of one client's serving thread: its slots, and the orders that it has.

    `close` is called when the client has ended.
    """

    def __init__(
        self, client: Client, host: Host, area: Mapping, slots: list[Mapping], settings: Settings
    ) -> None:
        self._client, self.alias, self._settings = client, client.alias, settings
        #: Every slot by its number, and the reverse.
        self._slots = dict(enumerate(slots))
        self._numbers = {slot: number for number, slot in self._slots.items()}
        #: A byte for each slot, at the start of the area. The owner reads it before it copies.
        self._withdrawn = (ctypes.c_uint8 * serving_area.ALL_SLOTS).from_address(area.address)
        self._grids_byte = ctypes.c_uint8.from_address(
            area.address + serving_area.TAKES_GRIDS_OFFSET
        )
        # With one pool for both directions, two owners that put to each other could each fill
        # their own slots, and then wait for the other's for ever.
        self._pools = _Slots(self, host, slots[::2]), _Slots(self, host, slots[1::2])
        #: By the owner's number for their GPU.
        self.gpu_slots: dict[int, GpuStaging] = {}
        #: For each slot that has an order: the owner's answer to come.
        self.pending: dict[Mapping | None, asyncio.Future[pb.Served]] = {}
        #: Set while its thread is connected.
        self._send: Callable[[pb.Response], None] | None = None
        self._hang_up: Callable[[], None] = lambda: None
        self._devices: dict[tuple[int | None, int | None], OwnerDevice] = {}
        owner = Wait("owner", f"{client.record} on this node, which has to copy its own memory")
        self.stalls = StallTracker(owner)
        self._waiting: Counter[Transfer] = Counter()
        #: Why it cannot be waited for, or "" if it can.
        self._absent = ""
        self._timer: asyncio.TimerHandle | None = None

    def slots(self, outward: bool) -> Pool[Buffer]:
        return self._pools[1 if outward else 0]

    def takes_grids(self) -> bool:
        """Whether it knows `Order.axes`. An older client needs every piece listed."""
        return self._grids_byte.value == 1

    def add_gpu_slots(self, gpu: int, memory: Mapping, slot_bytes: int) -> None:
        count, device = serving_area.GPU_SLOTS, cast(Gpu, memory.device)
        if gpu in self.gpu_slots:
            raise InvalidRequest(f"gpu: this client has already shared slots on its GPU {gpu}")
        if count * slot_bytes > memory.size:
            raise InvalidRequest(
                f"slot_bytes: {count} slots of {slot_bytes} do not fit in {memory.size} bytes"
            )
        slots = [Mapping(device, memory.address + n * slot_bytes, slot_bytes) for n in range(count)]
        for number, slot in enumerate(slots, serving_area.first_gpu_slot(gpu)):
            self._slots[number], self._numbers[slot] = slot, number
        pools = _Slots(self, device, slots[::2]), _Slots(self, device, slots[1::2])
        self.gpu_slots[gpu] = GpuStaging(device, memory, slot_bytes, *pools, _THROUGH_A_GPU)

    def _device(self, gpu: int | None, pinned_for: int | None) -> OwnerDevice:
        # The owner's kernel would hold the GPU while it waits for PCIe, just as ours would.
        key = gpu, pinned_for if self._settings.kernel_across_pcie else None
        return self._devices.setdefault(key, OwnerDevice(self, *key))

    @contextmanager
    def awaited_by(self, transfer: Transfer) -> Iterator[None]:
        """Within the block, the transfer fails if the owner goes or stops answering."""
        if self._absent:
            raise Unavailable(self._absent)
        self._waiting[transfer] += 1
        try:
            with transfer.waiting(self.stalls.process):
                yield
        finally:
            self._waiting[transfer] -= 1
            if not self._waiting[transfer]:
                del self._waiting[transfer]

    async def order(self, transfer: Transfer, slot: Mapping, response: pb.Response) -> None:
        transfer.raise_if_stopped()
        with self.awaited_by(transfer):
            assert self._send is not None
            number = response.order.slot = self._numbers[slot]
            self._withdrawn[number] = 0
            served = self.pending[slot] = asyncio.get_running_loop().create_future()
            if len(self.pending) == 1:
                self._watch()
            self._send(response)
            try:
                answer = await transfer.follow(served)
            except Error:
                self._withdrawn[number] = 1
                raise
        if answer.failure:
            kind = NotFound if answer.gone else DeviceError
            raise kind(f"the memory's owner could not copy it: {answer.failure[:300]!r}")

    def connect(self, send: Callable[[pb.Response], None], hang_up: Callable[[], None]) -> None:
        if self._send or self.pending:
            raise InvalidRequest("serve: this client has already served")
        self._send, self._hang_up, self._absent = send, hang_up, ""
        self._client.served_device = self._device

    def disconnect(self) -> None:
        self._send = self._client.served_device = None
        self._miss("has gone")

    def hear(self, served: pb.Served) -> None:
        if self._slots.get(served.slot) not in self.pending:
            raise InvalidRequest("served: that slot has no order")
        self.pending.pop(self._slots[served.slot]).set_result(served)
        self._absent = ""
        self.stalls.answered()
        self._watch()

    def _watch(self) -> None:
        """Give the owner its whole timeout, from now, for its next answer."""
        if self._timer:
            self._timer.cancel()
        if self.pending:
            timeout = self._settings.owner_timeout
            reason = f"has not answered for owner_timeout ({timeout:g} s)"
            self._timer = asyncio.get_running_loop().call_later(timeout, self._miss, reason)

    def _miss(self, reason: str) -> None:
        """Fail every transfer that waits for it, and new ones too until it answers again."""
        self._absent = f"the memory's owner {reason}"
        for transfer in list(self._waiting):
            transfer.stop(Unavailable(self._absent))

    def close(self) -> None:
        self.pending.clear()
        self._watch()
        self._hang_up()
        self._client.served_device = None
        del self._pools, self.gpu_slots, self._devices, self._hang_up  # They refer back to us.
