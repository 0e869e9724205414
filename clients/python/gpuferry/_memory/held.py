"""Keep a region's arrays alive, and notice when a framework frees or moves their memory anyway."""

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from gpuferry._memory.arrays import Array, Probe
from gpuferry._shared.pieces import Int64
from gpuferry._streams.signals import Signal
from gpuferry.errors import InvalidRequest

if TYPE_CHECKING:
    from gpuferry._memory.serving import ServingThread

# Probes as two lists, of functions and of their expected answers, which are quicker to check.
_Probes: TypeAlias = tuple[list[Callable[[], object]], list[object]]

#: The arrays of this process's regions that have tokens. All tokens of a region are the same up to
#: their last dot, and that prefix is the key.
_BY_TOKEN_PREFIX: "WeakValueDictionary[str, HeldArrays]" = WeakValueDictionary()


class HeldArrays:
    """Holds references to the arrays of one region, from its registration until `release`.

    A reference does not keep a PyTorch tensor's memory in place: `share_memory_()` moves it, and
    FSDP frees it with `resize_(0)`. So each part has probes, whose answers change when that
    happens.
    """

    def __init__(
        self, names: Sequence[str], arrays: list[Array], probes: Sequence[Sequence[Probe]]
    ) -> None:
        self._names, self._arrays = names, arrays
        self._by_part = [_split(some) for some in probes]
        # Many parts may lie in one allocation and share its probe, which is then run only once.
        self._all = _split(list({id(probe): probe for some in probes for probe in some}.values()))
        self._extents = np.array(
            [(it.address + it.spec.low, it.address + it.spec.high) for it in arrays], np.int64
        ).reshape(-1, 2)
        #: The thread that copies the arrays that have no handle. None if all have one.
        self.serving_thread: ServingThread | None = None
        #: Given once the work that was queued on the arrays before their DLPack export is done.
        self.export_signals: list[Signal] = []

    @property
    def affects_transfers(self) -> bool:
        """Whether a transfer has anything to check or wait for here. If not, it skips this."""
        return bool(self._all[0] or self.serving_thread or self.export_signals)

    def at_rest(self, position: int | None) -> bool:
        """Whether `check` would pass, and a transfer has nothing to wait for here."""
        if self.serving_thread or self.export_signals or not self._by_part:
            return False
        asks, answers = self._all if position is None else self._by_part[position]
        try:  # This is `_unchanged`, less some calls on the path of every small transfer.
            if len(asks) == 1:
                return asks[0]() == answers[0]
            return list(map(operator.call, asks)) == answers
        except RuntimeError:
            return False

    def check(self, position: int | None = None) -> None:
        """Raise if the part at `position`, or with None any part, has been freed or moved."""
        by_part = self._by_part
        if by_part and not _unchanged(self._all if position is None else by_part[position]):
            positions = range(len(by_part)) if position is None else [position]
            self._refuse(next((at for at in positions if not _unchanged(by_part[at])), 0))

    def check_pieces(self, addresses: Int64, sizes: Int64) -> None:
        """Raise if any part that these ranges of addresses touch has been freed or moved."""
        by_part, (lows, highs), ends = self._by_part, self._extents.T, addresses + sizes
        if not (self._all[0] and by_part):
            return
        for at in np.flatnonzero((lows < ends.max()) & (highs > addresses.min())).tolist():
            if not _unchanged(by_part[at]) and ((addresses < highs[at]) & (ends > lows[at])).any():
                self._refuse(at)

    def _refuse(self, position: int) -> None:
        raise InvalidRequest(
            f"part {self._names[position] or position!r}: its memory has been freed or moved since "
            "it was registered, as resize_() and share_memory_() do; "
            "close the region and register it again"
        )

    def note_token(self, token: str) -> None:
        """Let `held_arrays_for` find these arrays, should this process open its own token."""
        _BY_TOKEN_PREFIX[token.rpartition(".")[0]] = self

    def release(self) -> object:
        """Stop holding the arrays. They are returned, so the caller decides when they are freed."""
        held = self._arrays, self._by_part, self._all
        self._arrays, self._by_part, self._all, self.serving_thread = [], [], ([], []), None
        return held


def forget_token(token: str) -> None:
    """For a lease that has ended. No other token has its prefix."""
    _BY_TOKEN_PREFIX.pop(token.rpartition(".")[0], None)


def held_arrays_for(token: str) -> HeldArrays | None:
    """The arrays that a token reaches, if they are this process's own."""
    return _BY_TOKEN_PREFIX.get(token.rpartition(".")[0])


def _split(probes: Sequence[Probe]) -> _Probes:
    return [probe.ask for probe in probes], [probe.answer for probe in probes]


def _unchanged(probes: _Probes) -> bool:
    try:
        return list(map(operator.call, probes[0])) == probes[1]
    except RuntimeError:  # PyTorch may refuse to give the address of freed storage.
        return False
