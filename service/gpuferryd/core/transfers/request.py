"""What a caller asks of a transfer, as plain values. `api/transfers.py` decodes them."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from gpuferry._shared.defaults import DEFAULT_TIMEOUT

#: Priorities, with the numbers that they have on the wire.
NORMAL, HIGH, LOW = 0, 1, 2
#: Each priority's share of a busy resource.
WEIGHTS = {NORMAL: 4, HIGH: 16, LOW: 1}

#: One contiguous piece: its length, then a region, a part and an offset for the caller's own side,
#: and the same three for the other side. A plain sequence, since it is on the hottest path.
PieceRequest: TypeAlias = Sequence[int]


class Options(NamedTuple):
    """The keywords of a put or a get. `Transfer` says what the first five mean."""

    timeout: float = DEFAULT_TIMEOUT
    priority: int = NORMAL
    direct: bool = False
    transport: str = ""
    notification: bytes | None = None
    #: The numbers of transfers that must succeed first.
    after: Sequence[int] = ()
    #: The slot and the value of each signal that the caller's streams must give first.
    ready: Sequence[tuple[int, int]] = ()
    #: It waits for a Start call.
    held: bool = False
    #: Of a prepared transfer.
    label: str = ""
