"""The files of one region, with threads and buffers that nothing else uses.

A disk can stall for any length of time, so no other region ever waits for these. Nor does a
transfer that has been stopped: a call that it leaves behind touches only the region's own buffer.
"""

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from gpuferry._shared.array_spec import MAX_BYTES
from gpuferry._shared.framing import close_all
from gpuferry.errors import LimitExceeded
from gpuferryd.core.memory.device import Buffer, Device, Handle, Host, Mapping, Storage
from gpuferryd.core.memory.mappings import Mappings
from gpuferryd.core.planning.plan import ScatterList
from gpuferryd.core.transfers.about import Wait
from gpuferryd.core.transfers.pools import Pool, StallTracker
from gpuferryd.core.transfers.transfer import Route, Transfer
from gpuferryd.devices.file import access
from gpuferryd.devices.file.access import OpenFile
from gpuferryd.devices.file.spares import BUFFER_BYTES, SpareBuffers
from gpuferryd.runtime.budgets import Budget, Budgets
from gpuferryd.runtime.poller import Poller
from gpuferryd.runtime.workers import Workers

# A disk needs several requests at once, even on a machine with few cores.
_FEWEST_THREADS, _MOST_THREADS = 4, 16
# These are on their way to a GPU or a peer while every thread fills another.
_EXTRA_BUFFERS = 4
# After this long without a transfer, the threads and the buffers go.
_IDLE_SECONDS = 1
# Files get aliases above those of every client's process.
_ALIASES = range(5 << 60, 7 << 60)
_REASON = "a file's bytes pass through the daemon's buffers"


class Files(Storage):
    """Makes a `FileDevice` for each region of files. It owns the spare buffers."""

    def __init__(self, poller: Poller, host: Host, mappings: Mappings, threads: int) -> None:
        """Each region gets so many `threads`. With 0, one for each core that the loop leaves."""
        cores = len(os.sched_getaffinity(0))
        self._threads = threads or min(max(cores - 1, _FEWEST_THREADS), _MOST_THREADS)
        self._poller, self._host = poller, host
        self._spares = SpareBuffers(poller, host, mappings, self._threads + _EXTRA_BUFFERS)
        self._next_alias = _ALIASES.start

    async def open(
        self, handles: Sequence[Handle], budgets: Budgets, held: ExitStack
    ) -> list[Mapping]:
        described = [(it.descriptors[0], it.file) for it in handles if it.file]
        # With a gap after each file, no read takes the pieces of two files for neighbours.
        sizes = [facts.size + 2 * access.LONGEST_GAP for _, facts in described]
        if sum(sizes) >= MAX_BYTES:
            raise LimitExceeded("memories: the files are larger than any disk")
        if self._next_alias + sum(sizes) not in _ALIASES:
            self._next_alias = _ALIASES.start
        held.enter_context(budgets.descriptors.held(len(described)))
        device = FileDevice(
            self._poller, self._host, self._spares, self._threads, budgets.allocated_bytes
        )
        held.callback(device.close)
        mappings = []
        for (descriptor, facts), size in zip(described, sizes, strict=True):
            device.files.append(file := OpenFile(self._next_alias, os.dup(descriptor), facts))
            mappings.append(mapping := Mapping(device, file.address, facts.size))
            mapping.read_only = "" if facts.writable else str(file)
            self._next_alias += size
        await _on_a_new_thread(lambda: list(map(access.check, device.files)))
        return mappings


def _on_a_new_thread(work: Callable[[], object]) -> "asyncio.Future[object]":
    """Even looking at a file, or closing it, can wait for a network."""
    thread = Workers("file", 1)
    try:
        return thread.run(work)
    finally:
        thread.stop()


class FileDevice(Device):
    """Owns its files' descriptors until `close`, and threads and buffers while it is in use."""

    name = "file"
    addressable, takes_grids = False, True
    largest_window, most_pieces = BUFFER_BYTES, access.MOST_PIECES
    stalls: StallTracker

    def __init__(
        self, poller: Poller, host: Host, spares: SpareBuffers, threads: int, budget: Budget
    ) -> None:
        """Its buffers are charged to the `budget`."""
        self._poller, self._host, self._spares, self._budget = poller, host, spares, budget
        #: In the order of their addresses.
        self.files: list[OpenFile] = []
        self.stalls = StallTracker(Wait("disk", "a disk on this node"))
        self._thread_count = threads
        self._threads: Workers | None = None
        #: For writing and for reading. A copy within one file holds a buffer of each.
        self._pools: list[_Buffers] = []
        #: By buffer: the call that a thread is making on it.
        self.calls: dict[Mapping | None, asyncio.Future[None]] = {}
        #: Gives the buffers back.
        self._held = ExitStack()
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    def staging(self, outward: bool) -> Pool[Buffer]:
        if not self._pools:
            count = self._thread_count + _EXTRA_BUFFERS
            self._pools = [_Buffers(self, self._host, count) for _ in range(2)]
        return self._pools[outward]

    def staged_route(self, transport: str) -> Route:
        return Route(transport, "file", True, _REASON)

    async def pack(
        self, transfer: Transfer, pieces: ScatterList, buffer: Mapping, at: int, outward: bool
    ) -> None:
        transfer.raise_if_stopped()
        self._threads = self._threads or Workers("file", self._thread_count)
        # Not `Poller.in_thread`, or a stalled disk would keep the loop from polling for others.
        work = partial(access.read if outward else access.write, self.files, pieces, at)
        call = self.calls[buffer] = self._threads.run(work)
        call.add_done_callback(lambda _: self.calls.pop(buffer).exception())
        with transfer.waiting(self.stalls.process):
            await transfer.follow(call)
        self.stalls.answered()

    async def new_buffer(self) -> Mapping:
        with ExitStack() as held:
            held.enter_context(self._budget.held(BUFFER_BYTES))
            mapping = await self._spares.lend(held)
            self._held.push(held.pop_all())
        return mapping

    def buffer_returned(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._closed:
            self._free_if_idle()
        elif not any(pool.lent for pool in self._pools):
            self._timer = self._poller.loop.call_later(_IDLE_SECONDS, self._free_if_idle)

    def close(self) -> None:
        """No transfer uses it any more. If a call is still under way, the rest follows its end."""
        self._closed = True
        self.buffer_returned()

    def _free_if_idle(self) -> None:
        if any(pool.lent for pool in self._pools):
            return
        if self._threads:
            self._threads.stop()
        self._threads = self._timer = None
        for pool in self._pools:
            for buffer in pool.buffers:
                buffer.made = None
        self._held.close()
        if self._closed:
            descriptors, self.files, self._pools = [it.descriptor for it in self.files], [], []
            try:
                _on_a_new_thread(partial(close_all, descriptors))
            except OSError:
                close_all(descriptors)


class _Buffer(Buffer):
    """One that its device allocates, and frees again when it is idle."""

    def __init__(self, device: FileDevice, host: Host) -> None:
        super().__init__(host, BUFFER_BYTES)
        self._owner = device

    async def mapping(self) -> Mapping:
        self.made = self.made or await self._owner.new_buffer()
        return self.made


class _Buffers(Pool[Buffer]):
    """A device's buffers for one direction."""

    def __init__(self, device: FileDevice, host: Host, count: int) -> None:
        self._device, self.buffers = device, [_Buffer(device, host) for _ in range(count)]
        super().__init__(self.buffers)

    def give(self, item: Buffer) -> None:
        if call := self._device.calls.get(item.made):  # Its transfer has stopped waiting for it.
            call.add_done_callback(lambda _: self.give(item))
        else:
            super().give(item)
            self._device.buffer_returned()
