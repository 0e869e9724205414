"""Work out what shape an index selects, and show it as it was typed. The daemon checks it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuferry._shared.compact import PACKED_DTYPES
from gpuferry.errors import InvalidRequest

_SHOWN_INDICES = 6


def unpacked(numbers: Any) -> Any:
    """An int as it is, or a packed array as a NumPy array."""
    return (
        np.frombuffer(numbers[1], PACKED_DTYPES[numbers[0]]) if type(numbers) is tuple else numbers
    )


def indexed_shape(shape: tuple[int, ...], terms: Sequence[Any]) -> tuple[int, ...]:
    """As in PyTorch. A term of None is the ellipsis."""
    given = [term for term in terms if term is not None]
    if len(given) > len(shape):
        raise InvalidRequest(f"index: too many terms for a part of shape {shape}")
    at = terms.index(None) if None in terms else len(given)
    full = [*given[:at], *[slice(None)] * (len(shape) - len(given)), *given[at:]]
    return tuple(
        len(range(*term.indices(size)) if isinstance(term, slice) else unpacked(term))
        for term, size in zip(full, shape, strict=True)
        if not isinstance(term, int)
    )


def shown_term(term: Any) -> str:
    if term is None:
        return "..."
    if isinstance(term, slice):
        bounds = f"{term.start or ''}:{'' if term.stop is None else term.stop}"
        return bounds if term.step == 1 else f"{bounds}:{term.step}"
    if isinstance(term, int):
        return str(term)
    values = unpacked(term)
    first = ", ".join(map(str, values[:_SHOWN_INDICES]))
    return f"[{first}]" if len(values) <= _SHOWN_INDICES else f"[{first}, ... {len(values)} in all]"
