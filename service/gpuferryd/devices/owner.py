"""Memory that has no handle. A thread of its owner copies it, on our orders, through slots.

The owner may stall, so nothing that others need is held while we wait for it, and an order whose
transfer has stopped is withdrawn, not awaited. The owner's library sees to the rest of quiet.
"""

import asyncio
import ctypes
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from gpuferry.errors import DeviceError, Error, InvalidRequest, NotFound, Unavailable
from gpuferry.v1 import local_pb2 as pb
from gpuferryd.core.memory.device import Buffer, Mapping
from gpuferryd.core.planning.layout import ScatterList
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.stalls import StallTracker
from gpuferryd.core.transfers.transfer import Route, Transfer

#: The most pieces in one order.
ORDER_PIECES = 16_384


def served_route(transport: str) -> Route:
    reason = (
        "some memory has no handle, so its owner copies it: Client.allocate makes faster memory"
    )
    return Route(transport, "owner", True, reason, frozenset({"owner_served"}))


class _Slots(Pool[Buffer]):
    def __init__(self, owner: "Owner", slots: Sequence[Mapping]) -> None:
        super().__init__(Buffer.around(slot) for slot in slots)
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
    def __init__(self, alias: int, window: Mapping, slots: list[Mapping], timeout: float) -> None:
        self.alias, self._slots, self._timeout = alias, slots, timeout
        self._withdrawn = (ctypes.c_uint8 * len(slots)).from_address(window.address)
        # Apart, or two owners that put to each other could each wait for the other's slots.
        self._pools = _Slots(self, slots[::2]), _Slots(self, slots[1::2])
        #: Each ends in the owner's answer.
        self.pending: dict[Mapping | None, asyncio.Future[pb.Served]] = {}
        #: Set once its thread has connected.
        self.send: Callable[[pb.Response], None] | None = None
        self._hang_up: Callable[[], None] = lambda: None
        self._devices: dict[int | None, Served] = {}
        self.party = StallTracker()
        self._waiting: Counter[Transfer] = Counter()
        self._absent = ""
        self._timer: asyncio.TimerHandle | None = None

    def slots(self, outward: bool) -> Pool[Buffer]:
        return self._pools[outward]

    def device(self, gpu: int | None) -> "Served":
        return self._devices.setdefault(gpu, Served(self, gpu))

    @contextmanager
    def awaited_by(self, transfer: Transfer) -> Iterator[None]:
        if self._absent:
            raise Unavailable(self._absent)
        self._waiting[transfer] += 1
        try:
            yield
        finally:
            self._waiting[transfer] -= 1
            if not self._waiting[transfer]:
                del self._waiting[transfer]

    async def obey(self, transfer: Transfer, slot: Mapping, response: pb.Response) -> None:
        transfer.check()
        with self.awaited_by(transfer):
            assert self.send is not None
            number = response.order.slot = self._slots.index(slot)
            self._withdrawn[number] = 0
            served = self.pending[slot] = asyncio.get_running_loop().create_future()
            if len(self.pending) == 1:
                self._watch()
            self.send(response)
            try:
                answer = await transfer.follow(served)
            except Error:
                self._withdrawn[number] = 1
                raise
        if answer.failure:
            kind = NotFound if answer.gone else DeviceError
            raise kind(f"the memory's owner could not copy it: {answer.failure[:300]!r}")

    def connect(self, send: Callable[[pb.Response], None], hang_up: Callable[[], None]) -> None:
        if self.send or self.pending:
            raise InvalidRequest("serve: this client has already served")
        self.send, self._hang_up, self._absent = send, hang_up, ""

    def disconnect(self) -> None:
        self.send = None
        self._miss("has gone")

    def hear(self, served: pb.Served) -> None:
        if served.slot >= len(self._slots) or self._slots[served.slot] not in self.pending:
            raise InvalidRequest("served: that slot has no order")
        self.pending.pop(self._slots[served.slot]).set_result(served)
        self._absent = ""
        self.party.answered()
        self._watch()

    def _watch(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self.pending:
            reason = f"has not answered for owner_timeout ({self._timeout:g} s)"
            self._timer = asyncio.get_running_loop().call_later(self._timeout, self._miss, reason)

    def _miss(self, reason: str) -> None:
        """Fail all that waits for it, and all that would until it is heard again."""
        self._absent = f"the memory's owner {reason}"
        for transfer in list(self._waiting):
            transfer.stop(Unavailable(self._absent))

    def close(self) -> None:
        self.pending.clear()
        self._watch()
        self._hang_up()
        del self._pools, self._devices, self._hang_up  # They refer back to us.


class Served:
    """An owner's memory on the host, or on one of its GPUs. Its addresses are only aliases."""

    name = "owner"

    def __init__(self, owner: Owner, gpu: int | None) -> None:
        self.owner, self._gpu = owner, gpu

    async def pack(
        self, transfer: Transfer, scatter_list: ScatterList, slot: Mapping, outward: bool
    ) -> None:
        """Have a cut copied to the start of a slot, or unless `outward` from there."""
        addresses, edges = scatter_list.merged()
        order = pb.Order(
            outward=outward,
            gpu=self._gpu,
            addresses=(addresses - self.owner.alias).astype("<i8").tobytes(),
            sizes=np.diff(edges).astype("<i8").tobytes(),
            regions=transfer.regions(),
        )
        await self.owner.obey(transfer, slot, pb.Response(order=order))
