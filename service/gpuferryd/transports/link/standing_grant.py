"""One standing grant, at its target: room to which a peer writes a put's first window unasked.

The room is a buffer or the destination itself. With a buffer, each put is still checked before it
touches its destination. Without, all that could refuse the put is checked in advance. The grant
then uses its tokens as a running transfer does, so revoking one fences it.
"""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, suppress

from gpuferry._shared.pieces import MEMORY
from gpuferry.errors import Error
from gpuferryd.core.memory.device import Gpu, Mapping
from gpuferryd.core.planning.plan import ScatterList, TransferSide
from gpuferryd.core.transfers.transfer import UNREPORTED, Route, Transfer
from gpuferryd.runtime.poller import Poller
from gpuferryd.transports.channel import StandingChannel
from gpuferryd.transports.link.window_buffers import borrow
from gpuferryd.transports.staging.eager import Payload
from gpuferryd.transports.staging.windows import Staging

#: A receipt's word for a buffer that only the grant has made necessary.
EAGER_PATH = "eager"


class StandingGrant:
    """Owns a channel, a buffer and its use of some tokens, until it is closed and not in use."""

    channel: StandingChannel
    #: How its window goes, and where that ends.
    route: Route
    end: int

    def __init__(
        self,
        poller: Poller,
        staging: Staging,
        like: Transfer,
        side: TransferSide | None,
        on_ended: Callable[["StandingGrant"], None],
    ) -> None:
        """It is for the prepared put that has this `side`, or with None for any small put."""
        self._poller, self._staging, self._on_ended = poller, staging, on_ended
        self.side, self.berth = side, 0
        #: What revoking and closing stop, and wait for.
        self.holder = holder = Transfer({like.priority: like.flow()})
        holder.priority, holder.direct = like.priority, like.direct
        self.buffer: Mapping | None = None
        #: Closed once the buffer has been freed.
        self.charges = ExitStack()
        #: By a transfer, or by whoever is making it.
        self.in_use, self.closed, self._ended = True, False, False
        #: Stands in the owner's mailbox for the next put's notification.
        self._reserved: bytes | None = None
        if side:
            holder.use(like.accesses)
            holder.notification = like.notification
        # Deferred, since whoever stops it may be going through the set that its end changes.
        holder.on_stop = lambda _: poller.defer(self.close)

    @property
    def is_destination(self) -> bool:
        return self.buffer is None

    def suits(self, transfer: Transfer, side: TransferSide) -> bool:
        """A peer may name it in any offer."""
        if not self.side:
            return 0 < side.nbytes <= self.end
        # Revoking waits for its user, so that must be a transfer which the same revoking stops.
        if side.nbytes != self.side.nbytes or set(transfer.accesses) != set(self.holder.accesses):
            return False
        gpu = self._written_gpu() if self.buffer else None
        return not gpu or side.device_at(0, self.end) == (gpu, self.end)

    def takes_all_at_once(self, side: TransferSide) -> bool:
        """Whether a put that it suits needs no other window, and no task to unpack this one."""
        return side.nbytes <= self.end and (self.is_destination or self.route.path == EAGER_PATH)

    def _written_gpu(self) -> Gpu | None:
        device = self.buffer.device if self.buffer else self.side and self.side.devices[0][1]
        return device if isinstance(device, Gpu) else None

    # Its window.

    def payload(self, size: int) -> Payload:
        assert self.buffer is not None
        payload = Payload(MEMORY[self.buffer.address : self.buffer.address + size])
        payload.lie_in(self.buffer, lambda: None)
        return payload

    async def receive(self, transfer: Transfer, side: TransferSide, end: int) -> bool:
        """Returns once the window is visible, or False if the channel broke. It is then quiet."""
        arrived: asyncio.Future[bool] = self._poller.loop.create_future()
        transfer.note_turn()
        self.channel.follow(transfer, end, arrived.set_result)
        try:
            has_moved = await transfer.follow(arrived)
        except BaseException:
            self.close()
            raise
        finally:
            if gpu := self._written_gpu():
                gpu.flush_remote_writes()
        if has_moved and self.buffer:
            transfer.raise_if_stopped()
            await self._unpack(transfer, side, self.buffer, end)
        return has_moved

    async def _unpack(
        self, transfer: Transfer, side: TransferSide, buffer: Mapping, end: int
    ) -> None:
        staging, (device, until) = self._staging, side.device_at(0, end)
        if not side.unaddressable or (device.addressable and until == end):
            await staging.pack(transfer, side, 0, end, buffer, outward=False)
            return
        begin = 0
        while begin < end:  # Such a device takes bytes only from its own buffers.
            stop, pool = side.next_buffer(begin, end, outward=False)
            size = stop - begin
            with ExitStack() as held:
                own, _ = await borrow(pool or staging.receiving, transfer, size, held)
                arrived = ScatterList(buffer.address + begin, size)
                await staging.host.copy(transfer, arrived, ScatterList(own.address, size))
                await staging.pack(transfer, side, begin, stop, own, outward=False)
            begin = stop

    # Its life.

    def claim(self) -> None:
        self.in_use = True
        self._unreserve()

    def _unreserve(self) -> None:
        if self._reserved is not None:
            access = self.holder.accesses[0]
            access.mailbox.release(access, self._reserved)
            self._reserved = None

    def _reserve(self) -> None:
        if self.is_destination and (notification := self.holder.notification) is not None:
            access = self.holder.accesses[0]
            access.mailbox.reserve(access, notification)
            self._reserved = notification
            # It must not take the last room from notifications that are really sent.
            access.mailbox.reserve(access, notification)
            access.mailbox.release(access, notification)

    def stand_again(self) -> bool:
        """Its user has succeeded. Call this before the peer hears so. False if it has closed."""
        self.in_use = False
        if not (self.closed or (self.side and self._is_unwanted())):
            with suppress(Error):
                self._reserve()
                self.channel.renew()
                return True
        self.close()
        return False

    def _is_unwanted(self) -> bool:
        return any(it.ended for it in self.holder.accesses) or self.channel.is_contended()

    def give_up(self) -> None:
        """Its user no longer touches it, and has not succeeded by it."""
        self.in_use = False
        self.close()

    def close(self) -> None:
        self.closed = True
        if hasattr(self, "channel"):
            self.channel.close()
        if self.in_use or self._ended:
            return
        self._ended, self.holder.on_stop = True, None
        self._on_ended(self)
        self._unreserve()
        if gpu := self._written_gpu():
            with suppress(Error):  # Or a write whose offer never came could surface later.
                gpu.flush_remote_writes()
        self.holder.release(UNREPORTED)
        self._poller.spawn(self._free())

    async def _free(self) -> None:
        with self.charges:
            await self.free_buffer()

    async def free_buffer(self) -> None:
        if buffer := self.buffer:
            while buffer.releases:
                await buffer.releases.popitem()[1]()
            await self._poller.in_thread(buffer.undo.close)
