"""Lay out the parts of a new region in one allocation for each device."""

from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

from gpuferry._shared.array_spec import MAX_BYTES, ArraySpec
from gpuferry.errors import InvalidRequest, LimitExceeded

D = TypeVar("D", bound=Hashable)

# As PyTorch's allocator aligns its tensors. Some of its kernels are faster for that.
_ALIGNMENT = 512


class Wanted(NamedTuple, Generic[D]):
    """One part that is to be allocated."""

    name: str
    #: It is row-major.
    spec: ArraySpec
    device: D
    #: The position of an earlier part that is the very same array.
    tied_to: int | None = None


def pack(parts: Sequence[Wanted[D]]) -> tuple[list[int], dict[D, int]]:
    """Each part's offset within its device's allocation, and the size of each allocation."""
    offsets: list[int] = []
    sizes: dict[D, int] = {}
    for position, (_, spec, device, tied_to) in enumerate(parts):
        if tied_to is None:
            end = sizes.get(device, 0)
            offsets.append(start := end + -end % _ALIGNMENT if spec.nbytes else 0)
            sizes[device] = max(end, start + spec.nbytes)
        elif tied_to < position and parts[tied_to][1:3] == (spec, device):
            offsets.append(offsets[tied_to])
        else:
            raise InvalidRequest(f"part {position}: is tied to no earlier part that is like it")
    if (total := sum(sizes.values())) >= MAX_BYTES:
        raise LimitExceeded(f"parts: {total} bytes are more than any memory")
    return offsets, sizes


def ties(keys: Sequence[Hashable]) -> tuple[int | None, ...]:
    """For each key, the position of the first earlier one that is equal. None is equal to none."""
    firsts: dict[Hashable, int] = {}
    found = (at if key is None else firsts.setdefault(key, at) for at, key in enumerate(keys))
    return tuple(None if first == at else first for at, first in enumerate(found))
