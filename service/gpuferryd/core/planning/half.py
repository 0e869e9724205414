"""This node's side of a transfer between nodes."""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import cast

from gpuferry._shared.serving_area import SLOT_BYTES
from gpuferryd.core.memory.device import Gpu, Mapping, Place
from gpuferryd.core.planning.layout import TABLE_PIECES, Layout, ScatterList
from gpuferryd.devices.owner import ORDER_PIECES, Owner, Served

_FEW_PIECES = 8


class TransferSide:
    #: Set, in place of a layout, for one contiguous piece.
    piece: tuple[Mapping, int] | None = None
    _layout: Layout | None = None
    #: An owner serves some of it.
    served = False

    def __init__(
        self,
        nbytes: int = 0,
        devices: Sequence[tuple[int, Place]] = (),
        mappings: Collection[Mapping] = (),
    ) -> None:
        """`devices` has each position at which the device changes."""
        self.nbytes, self.devices, self.mappings = nbytes, devices, mappings

    @classmethod
    def of_piece(cls, mapping: Mapping, address: int, size: int) -> "TransferSide":
        side = cls(size, ((0, mapping.device),), (mapping,))
        side.piece, side.served = (mapping, address), mapping.served
        return side

    @classmethod
    def of_layout(
        cls, layout: Layout, devices: Sequence[tuple[int, Place]], mappings: Collection[Mapping]
    ) -> "TransferSide":
        side = cls(layout.nbytes, devices, mappings)
        side._layout, side.served = layout, any(mapping.served for mapping in mappings)
        return side

    @property
    def pieces(self) -> int:
        return self._layout.pieces if self._layout else 1

    @property
    def footprint(self) -> int:
        return 12 * self._layout.words + 100 * len(self.devices) if self._layout else 0

    @cached_property
    def gpus(self) -> set[Gpu]:
        return {
            cast(Gpu, device) for _, device in self.devices if device.name not in ("cpu", "owner")
        }

    def stretch(self, begin: int, end: int) -> tuple[int, Owner | None]:
        """How much of a window can share a buffer, and whose slot that must be, if anyone's.

        An owner can read its slots, so they hold nobody else's bytes.
        """
        if not self.served:
            return end, None
        device, end = self._device_at(begin, end)
        if not isinstance(device, Served):
            return end, None
        return min(end, begin + SLOT_BYTES, self.reach(begin, ORDER_PIECES)), device.owner

    def _device_at(self, begin: int, end: int) -> tuple[Place, int]:
        after = bisect_right(self.devices, begin, key=lambda change: change[0])
        change = self.devices[after][0] if after < len(self.devices) else end
        return self.devices[after - 1][1], min(end, change)

    def finer_than(self, size: int) -> bool:
        """Whether it has more than a few pieces, and they are on average smaller than this."""
        return self.pieces > max(_FEW_PIECES, self.nbytes // size)

    def reach(self, begin: int, pieces: int) -> int:
        """How far a window from `begin` may go if it is to have at most so many pieces."""
        return self._layout.reach(begin, pieces) if self._layout else self.nbytes

    def scatter_lists(self, begin: int, end: int) -> Iterator[tuple[Place, ScatterList]]:
        """A window, in as few cuts as its devices and the size of a table allow."""
        if self.piece:
            yield self.piece[0].device, ScatterList(self.piece[1] + begin, end - begin)
            return
        while self._layout and begin < end:
            device, stop = self._device_at(begin, min(end, self.reach(begin, TABLE_PIECES)))
            yield device, self._layout.scatter_list(begin, stop)
            begin = stop
