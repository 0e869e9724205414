"""This node's side of a transfer between nodes."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

from gpuferryd.core.device import Device, Mapping
from gpuferryd.core.layout import TABLE_PIECES, Cut, Layout


class Half:
    #: Set, in place of a layout, for one contiguous piece.
    piece: tuple[Mapping, int] | None = None
    _layout: Layout | None = None

    def __init__(self, nbytes: int = 0, devices: Sequence[tuple[int, Device]] = ()) -> None:
        """`devices` has each position at which the device changes."""
        self.nbytes, self.devices = nbytes, devices

    @classmethod
    def of_piece(cls, mapping: Mapping, address: int, size: int) -> "Half":
        half = cls(size, ((0, mapping.device),))
        half.piece = mapping, address
        return half

    @classmethod
    def of_layout(cls, layout: Layout, devices: Sequence[tuple[int, Device]]) -> "Half":
        half = cls(layout.nbytes, devices)
        half._layout = layout
        return half

    @property
    def pieces(self) -> int:
        return self._layout.pieces if self._layout else 1

    @property
    def footprint(self) -> int:
        return 12 * self._layout.words + 100 * len(self.devices) if self._layout else 0

    def cuts(self, begin: int, end: int) -> Iterator[tuple[Device, Cut]]:
        """A window, in as few cuts as its devices and the size of a table allow."""
        if self.piece:
            yield self.piece[0].device, Cut(self.piece[1] + begin, end - begin)
            return
        while self._layout and begin < end:
            after = bisect_right(self.devices, begin, key=lambda change: change[0])
            change = self.devices[after][0] if after < len(self.devices) else end
            stop = min(end, change, self._layout.reach(begin, TABLE_PIECES))
            yield self.devices[after - 1][1], self._layout.cut(begin, stop)
            begin = stop
