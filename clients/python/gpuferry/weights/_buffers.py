"""The memory that holds one version of some boxes, or their deltas, for all of a node."""

import threading
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gpuferry import Client, Error, Region, Selection
from gpuferry.weights._layout import LONGEST_SPAN, Layout, bits_in

LABEL = "weights"
# A buffer's name ends, and its memory goes, this many seconds after its last holder has left.
_TTL = 0.01


def kept_name(publisher: str, number: int) -> str:
    return f"weights/{publisher}/{number}"


class Buffer:
    """Owns its regions and its token until `close`."""

    def __init__(self, ferry: Client, layout: Layout, boxes: int, region: Region) -> None:
        self._ferry, self.layout, self.boxes, self.region = ferry, layout, boxes, region
        self.placement, self.device = layout.placement(boxes), region.parts[0].device
        self.token = region.share()
        self._warm_for = {"cpu", self.device}

    @classmethod
    def make(
        cls, ferry: Client, layout: Layout, boxes: int, name: str, nbytes: int, device: Any
    ) -> Self:
        # Unlike `allocate`, this gives GPU memory that can be kept, however small it is.
        region = ferry.allocate_like(np.broadcast_to(np.uint8(), max(nbytes, 1)), device)
        region.keep(name, _TTL)
        return cls(ferry, layout, boxes, region)

    def view(self, box: int) -> Any:
        """What a framework's `from_dlpack` takes."""
        described = self.layout.boxes[box]
        offset = self.placement.box_offsets.item(box)
        return self.region.view(offset, tuple(described.shape), described.dtype)

    @cached_property
    def _typed(self) -> Region:
        return self._ferry.register({str(box): self.view(box) for box in bits_in(self.boxes)})

    def select(self, box: int, index: tuple[slice, ...] = ()) -> Selection:
        return self._typed.part(str(box))[index]

    def warm_up(self, devices: Collection[str]) -> None:
        """Have the daemon pin it for GPUs now, so that the first real copy does not wait."""
        size = min(self.placement.nbytes, LONGEST_SPAN)
        for device in set(devices) - self._warm_for:
            with self._ferry.allocate(size, device=device) as scratch:
                self._ferry.put(self.region[:size], scratch, timeout=None, label=LABEL).wait()
            self._warm_for.add(device)

    def close(self) -> None:
        with suppress(Error, TimeoutError):
            if typed := self.__dict__.pop("_typed", None):
                typed.close()
            self.region.close()


class HostAccess:
    """Lets NumPy work on the spans of any buffer. For GPUs, each thread has scratch memory."""

    def __init__(self, ferry: Client) -> None:
        self._ferry, self._threads = ferry, threading.local()

    def _scratch(self) -> Region:
        if not hasattr(self._threads, "scratch"):
            self._threads.scratch = self._ferry.allocate((2, LONGEST_SPAN))
        scratch: Region = self._threads.scratch
        return scratch

    def read(self, buffer: Buffer, span: int, slot: int = 0) -> NDArray[np.uint16]:
        """The span itself, or from a GPU a copy that lasts until this thread reuses the `slot`."""
        where = _where(buffer, span)
        if buffer.device == "cpu":
            return np.asarray(buffer.region)[where].view(np.uint16)
        scratch, index = self._scratch(), (slot, slice(where.stop - where.start))
        self._ferry.put(buffer.region[where], scratch[index], stream=False, label=LABEL).wait()
        return np.asarray(scratch)[index].view(np.uint16)

    def patch(self, base: Buffer, target: Buffer, span: int, at: Any, values: Any) -> None:
        """Make the target's span equal to the base's, but for `values` at the positions `at`."""
        words, where = self.read(base, span), _where(target, span)
        if target.device == "cpu":
            written = self.read(target, span)
            if base is not target:
                written[:] = words
            written[at] = values
        else:
            words[at] = values
            patched = self._scratch()[0, : words.nbytes]
            self._ferry.put(patched, target.region[where], stream=False, label=LABEL).wait()


def _where(buffer: Buffer, span: int) -> slice:
    start = buffer.placement.span_offsets.item(span)
    return slice(start, start + buffer.layout.span_lengths.item(span))
