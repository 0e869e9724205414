"""Which bytes of a region a request names, as plain values. Nothing here has been checked."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuferry._shared.array_spec import MAX_BYTES
from gpuferryd.core.planning.plan import Integers
from gpuferryd.core.planning.views import Term


class Spans(NamedTuple):
    """Byte ranges. Each array has an entry for every span, or one entry for them all."""

    offsets: Integers
    lengths: Integers
    #: Positions among the selected parts. None if only one part is selected.
    parts: Integers | None


class Selection(NamedTuple):
    """One side of one pair in a transfer.

    Within a request, equal selections are the same object, and so are equal indices. The planner
    uses that to move a repeated pair once, and to share one table among many parts.
    """

    #: A region of the caller's own, unless there is a token.
    region: int
    token: str
    #: None for all parts.
    part: int | None = None
    #: Of its index.
    terms: Sequence[Term] = ()
    spans: Spans | None = None
    #: Named parts that only one side of its pair has are left out.
    skips_missing: bool = False


def one_span(region: int, token: str, part: int, offset: int, length: int) -> Selection:
    """A piece as a selection. A number that is past any memory stays so, but now fits int64."""
    offsets, lengths = (np.array([min(it, MAX_BYTES)]) for it in (offset, length))
    return Selection(region, token, part, (), Spans(offsets, lengths, None))


class Step(NamedTuple):
    """What a transfer's initiator tells the other node about one of the selections over there.

    Only the initiator sees both sides, so it decides in which order their bytes travel.
    """

    selection: Selection
    #: The positions of the parts that move, in order.
    parts: Sequence[int] = ()
    #: For each of those, its dimensions from the slowest-moving to the fastest.
    orders: Sequence[bytes] = ()
