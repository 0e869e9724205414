"""Pinned memory from which `sendfile` sends a GPU's small payloads, with no copy by the CPU."""

import asyncio
import logging
import os
from contextlib import ExitStack

from gpuferry._shared.pages import new_sealed_file
from gpuferry._shared.pieces import MEMORY
from gpuferry.errors import Error
from gpuferryd.core.memory.device import INLINE_BYTES, Device, Gpu, Host, Mapping
from gpuferryd.core.transfers.transfer import Transfer, ended
from gpuferryd.runtime.poller import Poller

log = logging.getLogger(__name__)

# A payload begins at this offset, and the start of its frame is written just before it.
_PAYLOAD_AT = 4096
_SIZE = _PAYLOAD_AT + INLINE_BYTES


class SendBuffer:
    """One link's buffer. It is made when a GPU first needs it, and is owned until `close`.

    After `sendfile` the socket still reads from it, for as long as the peer has not acknowledged
    the bytes. So it is filled only when every earlier offer has been answered. A peer could answer
    too early, and then be sent whatever came next; that is why no two links share one.
    """

    def __init__(self, poller: Poller, host: Host) -> None:
        self._poller, self._host = poller, host
        #: Where a GPU is to put the payload. 0 until the buffer has been made, and after `close`.
        self.address = 0
        self.descriptor = -1
        self._making: asyncio.Task[None] | None = None
        self._held = ExitStack()
        #: Transfers whose GPU was still writing here when the loop went on.
        self._late: set[Transfer] = set()
        self._closed = False

    def make_for(self, device: Device | None) -> None:
        """Begin to make it, if this is a GPU. There is only one attempt: sending works without."""
        if not (self._making or self._closed) and isinstance(device, Gpu):
            self._making = self._poller.spawn(self._make(device))

    async def _make(self, gpu: Gpu) -> None:
        try:
            mapping = await self._new_mapping()
            await gpu.admit_buffer(mapping)
        except (Error, OSError) as error:
            log.info("a link has no send buffer: %s", error)
        else:
            self.address = 0 if self._closed else mapping.address + _PAYLOAD_AT

    async def _new_mapping(self) -> Mapping:
        self.descriptor = new_sealed_file("gpuferry-send", _SIZE)
        self._held.callback(os.close, self.descriptor)
        mapping = await self._host.map_exactly(self.descriptor, _SIZE)
        self._held.enter_context(mapping.undo)
        return mapping

    def frame(self, start: bytes, size: int) -> tuple[int, memoryview] | None:
        """Write what comes before a payload, if it fits. Returns the frame's offset and bytes."""
        if len(start) > _PAYLOAD_AT:
            return None
        frame = MEMORY[self.address - len(start) : self.address + size]
        frame[: len(start)] = start
        return _PAYLOAD_AT - len(start), frame

    def keep_for(self, transfer: Transfer) -> None:
        """Its copy is late, so the memory must stay until it has ended."""
        self._late.add(transfer)
        transfer.on_end(lambda _: self._late.discard(transfer))

    def close(self) -> None:
        self._closed, self.address = True, 0
        if making := self._making:
            self._making = None
            self._poller.spawn(self._release(making))

    async def _release(self, making: "asyncio.Task[None]") -> None:
        await asyncio.wait([making])
        await ended(self._late)
        await self._poller.in_thread(self._held.close)
