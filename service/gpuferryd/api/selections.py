"""Decode selections, whether they come in a client's call or in an offer."""

from collections.abc import Iterable, Sequence

import numpy as np

from gpuferry._shared.compact import PACKED_DTYPES
from gpuferry.errors import InvalidRequest, LimitExceeded
from gpuferry.v1 import memory_pb2
from gpuferryd.config.settings import Settings
from gpuferryd.core.planning.plan import Integers
from gpuferryd.core.planning.selection import Selection, Spans
from gpuferryd.core.planning.views import Positions, Term
from gpuferryd.runtime.checks import CheckBudget

_LONGEST_INDEX = 64


class SelectionDecoder:
    """Decodes the selections of one request. If it has `many`, equal ones become one object."""

    def __init__(
        self, limits: Settings, budget: CheckBudget, many: bool, skips_missing: bool = False
    ) -> None:
        self._skips_missing = skips_missing
        self._max_pieces, self._budget, self._many = limits.max_pieces, budget, many
        self._selections: dict[bytes, Selection] = {}
        self._indices: dict[tuple[bytes, ...], Sequence[Term]] = {}

    def decode(self, message: memory_pb2.Selection, side: str) -> Selection:
        """`side` is what errors call it."""
        if len(message.index) > _LONGEST_INDEX:
            raise InvalidRequest(f"{side} index: more terms than any part has dimensions")
        terms = message.index[:]
        if not self._many:
            return self._selection(message, side, self._index(terms, side))
        whole = message.SerializeToString()
        self._budget.spend(3000 + 1000 * len(terms) + len(whole))
        if whole not in self._selections:
            key = tuple(term.SerializeToString() for term in terms)
            if key not in self._indices:
                self._indices[key] = self._index(terms, side)
            self._selections[whole] = self._selection(message, side, self._indices[key])
        return self._selections[whole]

    def _selection(
        self, message: memory_pb2.Selection, side: str, index: Sequence[Term]
    ) -> Selection:
        spans = None
        if message.HasField("spans"):
            if index:
                raise InvalidRequest(f"{side}: has both an index and spans")
            given = message.spans
            spans = Spans(
                self._integers(given.offsets, f"{side} offsets"),
                self._integers(given.lengths, f"{side} lengths"),
                self._integers(given.parts, f"{side} parts") if given.HasField("parts") else None,
            )
        part = message.part if message.HasField("part") else None
        return Selection(message.region, message.token, part, index, spans, self._skips_missing)

    def _index(self, messages: Iterable[memory_pb2.Index], side: str) -> list[Term]:
        terms: list[Term] = []
        for term in messages:
            kind = term.WhichOneof("kind")
            if kind == "at":
                terms.append(term.at)
            elif kind == "slice":
                terms.append(_slice(term.slice, side))
            elif kind == "ellipsis" and ... not in terms:
                terms.append(...)
            elif kind == "array" and not any(isinstance(it, Positions) for it in terms):
                terms.append(Positions(self._integers(term.array, f"{side} index")))
            else:
                problem = f"only one {kind} is allowed" if kind else "empty term"
                raise InvalidRequest(f"{side} index: {problem}")
        return terms

    def _integers(self, message: memory_pb2.Integers, what: str) -> Integers:
        if not (fields := message.ListFields()):
            return np.zeros(0, np.int64)
        packing, content = PACKED_DTYPES.get(fields[0][0].name), fields[0][1]
        count, rest = divmod(len(content), packing.itemsize if packing is not None else 1)
        if rest or len(fields) > 1:
            raise InvalidRequest(f"{what}: needs exactly one field, holding whole integers")
        if count > self._max_pieces:
            raise LimitExceeded(f"{what}: {count} entries exceed max_pieces ({self._max_pieces})")
        if packing is not None:
            self._budget.spend(count)
            return np.frombuffer(content, packing)
        self._budget.spend(100 * count)
        return _narrowest(np.fromiter(content, np.int64, count))


def _narrowest(values: Integers) -> Integers:
    """Small numbers stay small, in the kernel's tables and in an offer to another node."""
    least, most = values.min(), values.max()
    fitting = (
        it for it in PACKED_DTYPES.values() if np.iinfo(it).min <= least <= most <= np.iinfo(it).max
    )
    return values.astype(next(fitting), copy=False)


def _slice(bounds: memory_pb2.Slice, side: str) -> slice:
    step = bounds.step if bounds.HasField("step") else 1
    if step < 1:
        raise InvalidRequest(f"{side} index: a slice's step must be positive, not {step}")
    return slice(bounds.start, bounds.stop if bounds.HasField("stop") else None, step)
