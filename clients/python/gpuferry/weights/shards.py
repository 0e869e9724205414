"""Find which box of its tensor each of a caller's arrays is."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpuferry import Client, InvalidRequest, Part, Region, Unsupported


@dataclass(frozen=True, eq=False)
class Shard:
    """An array that is a box of a larger tensor. `offset` is where its first element lies there.

    With the tensor's `shape`, a gap at its far end is noticed too, as when a token is forgotten.
    """

    array: Any
    offset: Sequence[int]
    shape: Sequence[int] | None = None


class LocalBox(NamedTuple):
    """One of the caller's arrays, under all the names that are tied to it."""

    names: list[str]
    array: Any
    #: Its position in the region of all the caller's arrays, and that part.
    position: int
    part: Part
    offset: tuple[int, ...]
    #: The tensor's shape, if the caller has told us.
    whole_shape: tuple[int, ...] | None


class _Placed(NamedTuple):
    array: Any
    offset: Any
    whole_shape: Any


def register_boxes(
    ferry: Client, tensors: Mapping[str, Any], skip_replicas: bool
) -> tuple[Region, list[LocalBox]]:
    """With `skip_replicas`, a DTensor's box counts on only one of the ranks that have it."""
    if not isinstance(tensors, Mapping):
        kind = type(tensors).__name__
        raise InvalidRequest(f"tensors: must be a dict of arrays, such as a state_dict, not {kind}")
    placed = {
        name: _place(name, value)
        for name, value in tensors.items()
        if not (_is_dtensor(value) and _is_elsewhere(value, skip_replicas))
    }
    region = ferry.register({name: it.array for name, it in placed.items()})
    boxes: dict[object, LocalBox] = {}
    for position, (name, (array, offset, whole_shape)) in enumerate(placed.items()):
        part, tied_to = region.parts[position], region.ties[position]
        if offset is None:
            offset, whole_shape = (0,) * len(part.shape), part.shape
        offset = _checked(name, "offset", offset, len(part.shape))
        if whole_shape is not None:
            whole_shape = _checked(name, "shape", whole_shape, len(part.shape))
        box = LocalBox([], array, position, part, offset, whole_shape)
        key = position if tied_to is None else tied_to, offset, whole_shape
        boxes.setdefault(key, box).names.append(name)
    return region, list(boxes.values())


def _checked(name: str, what: str, given: Any, dimensions: int) -> tuple[int, ...]:
    try:
        found = tuple(map(operator.index, given))
        if len(found) == dimensions and all(0 <= it < 1 << 50 for it in found):
            return found
    except TypeError:
        pass
    raise InvalidRequest(
        f"tensor {name!r}: {what} {given!r} must be {dimensions} integers, none of them negative"
    )


def _is_dtensor(value: Any) -> bool:
    return hasattr(value, "device_mesh") and hasattr(value, "placements")


def _is_elsewhere(dtensor: Any, skip_replicas: bool) -> bool:
    if (coordinate := dtensor.device_mesh.get_coordinate()) is None:
        return True
    ranks = zip(dtensor.placements, coordinate, strict=True)
    return skip_replicas and any(at and placement.is_replicate() for placement, at in ranks)


def _place(name: str, value: Any) -> _Placed:
    if isinstance(value, Shard):
        return _Placed(value.array, () if value.offset is None else value.offset, value.shape)
    if not _is_dtensor(value):
        return _Placed(value, None, None)
    placements, sizes = value.placements, value.device_mesh.shape
    for at, placement in enumerate(placements):
        # FSDP over tensor parallelism uses a strided shard. It is a box only if later dimensions
        # of the mesh split the same dimension of the tensor into as many pieces as it has.
        later = zip(placements[at + 1 :], sizes[at + 1 :], strict=True)
        dimension = getattr(placement, "dim", None)
        pieces = math.prod(size for it, size in later if getattr(it, "dim", -1) == dimension)
        if placement.is_partial() or getattr(placement, "split_factor", pieces) != pieces:
            raise Unsupported(
                f"tensor {name!r}: with {placement!r}, a rank holds no box of it; redistribute it"
            )
    # This is the method by which PyTorch's own checkpoints ask where a shard lies.
    (chunk,) = value.__create_chunk_list__()
    return _Placed(value.detach().to_local(), chunk.offsets, tuple(value.shape))
