"""Work out which pieces of which published boxes make up the boxes that a subscriber wants."""

import logging
import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from gpuferry import InvalidRequest
from gpuferry.v1.weights_pb2 import Manifest
from gpuferry.weights.shards import LocalBox

log = logging.getLogger("gpuferry.weights")

_Ints: TypeAlias = tuple[int, ...]
_EXAMPLES = 3


class Source(NamedTuple):
    """A published box that is not empty."""

    #: The positions of its publisher among all, and of the box in that one's manifest.
    publisher: int
    box: int
    offset: _Ints
    shape: _Ints


class Tensor(NamedTuple):
    """A published tensor, whose sources cover it exactly once."""

    dtype: str
    shape: _Ints
    sources: list[Source]


class Piece(NamedTuple):
    """What one source gives to one array."""

    source: Source
    source_index: tuple[slice, ...]
    array_index: tuple[slice, ...]


class Catalog:
    """All that some publishers publish, by name."""

    def __init__(self, manifests: Sequence[Manifest]) -> None:
        self._manifests = manifests
        self._boxes: dict[str, list[tuple[int, int]]] = {}
        for publisher, manifest in enumerate(manifests):
            for position, box in enumerate(manifest.boxes):
                for name in box.names:
                    self._boxes.setdefault(name, []).append((publisher, position))
        self.names = list(self._boxes)

    def tensor(self, name: str) -> Tensor:
        """Raises unless the publishers agree on it, and together have all of it."""
        found = [(*it, self._manifests[it[0]].boxes[it[1]]) for it in self._boxes[name]]
        boxes = [box for *_, box in found]
        for what, values in (
            ("dtype", {it.dtype for it in boxes}),
            ("number of dimensions", {len(it.shape) for it in boxes}),
            ("shape", {tuple(it.whole_shape) for it in boxes if it.whole_shape}),
        ):
            if len(values) > 1:
                shown = " and ".join(sorted(map(str, values))[:2])
                raise InvalidRequest(f"tensor {name!r}: publishers disagree on its {what}: {shown}")
        replicas: dict[tuple[_Ints, _Ints], list[Source]] = {}
        for publisher, position, box in found:
            place = tuple(box.offset), tuple(box.shape)
            replicas.setdefault(place, []).append(Source(publisher, position, *place))
        # Every subscriber takes a replicated box from the same publisher, so that nodes can relay
        # it. Going by the name spreads that work over the publishers.
        choice = zlib.crc32(boxes[0].names[0].encode())
        sources = [it[choice % len(it)] for (_, shape), it in replicas.items() if all(shape)]
        ends = [tuple(map(sum, zip(*place, strict=True))) for place in replicas]
        declared = next((tuple(it.whole_shape) for it in boxes if it.whole_shape), None)
        shape = declared or tuple(map(max, zip(*ends, strict=True)))
        _check_tiling(name, shape, sources)
        return Tensor(boxes[0].dtype, shape, sources)

    def tensors_for(self, wanted: Sequence[LocalBox]) -> list[Tensor]:
        """The tensor that each box is of. One name is enough for boxes that are tied."""
        names = [next((it for it in box.names if it in self._boxes), None) for box in wanted]
        if missing := [box.names[0] for box, name in zip(wanted, names, strict=True) if not name]:
            taken = {name for box in wanted for name in box.names}
            unused = [repr(name) for name in self.names if name not in taken][:_EXAMPLES]
            raise InvalidRequest(
                f"tensors: no publisher has {' or '.join(map(repr, missing[:_EXAMPLES]))} "
                f"({len(missing)} of {len(wanted)} are missing)"
                + (f"; they do have {', '.join(unused)}" if unused else "")
            )
        tensors = [self.tensor(str(name)) for name in names]
        for name, box, tensor in zip(names, wanted, tensors, strict=True):
            _check_fits(str(name), box, tensor)
            for other in box.names:
                if self._boxes.get(other) not in (None, self._boxes[str(name)]):
                    log.warning("%r is tied to %r here, but not in the publishers", other, name)
        return tensors


def _check_tiling(name: str, shape: _Ints, sources: Sequence[Source]) -> None:
    if sources and shape:
        starts = np.array([it.offset for it in sources])
        ends = starts + [it.shape for it in sources]
        for at, source in enumerate(sources):
            if (ends[at] > shape).any():
                raise InvalidRequest(f"tensor {name!r}: {_shown(source)} is outside {shape}")
            meets = ((starts[:at] < ends[at]) & (starts[at] < ends[:at])).all(axis=1)
            if meets.any():
                raise InvalidRequest(
                    f"tensor {name!r}: the published boxes {_shown(sources[meets.argmax()])} and "
                    f"{_shown(source)} overlap, but are not the same"
                )
    if gap := math.prod(shape) - sum(math.prod(it.shape) for it in sources):
        raise InvalidRequest(
            f"tensor {name!r}: there is a gap; no publisher has {gap} elements of its {shape}. "
            "Is a publisher's token missing?"
        )


def _check_fits(name: str, box: LocalBox, tensor: Tensor) -> None:
    title, shape = f"tensor {name!r}: is published", box.part.shape
    if box.part.dtype != tensor.dtype:
        raise InvalidRequest(f"{title} as {tensor.dtype}, but is {box.part.dtype} here")
    if box.whole_shape not in (None, tensor.shape):
        raise InvalidRequest(f"{title} with shape {tensor.shape}, but has {box.whole_shape} here")
    ends = list(map(sum, zip(box.offset, shape, strict=True)))
    if len(shape) != len(tensor.shape) or (all(shape) and np.greater(ends, tensor.shape).any()):
        wanted = _shown(Source(0, 0, box.offset, shape))
        raise InvalidRequest(f"{title} with shape {tensor.shape}, so it has no {wanted}")


def _shown(box: Source) -> str:
    return f"[{', '.join(f'{at}:{at + n}' for at, n in zip(box.offset, box.shape, strict=True))}]"


def pieces_of(tensor: Tensor, offset: _Ints, shape: _Ints) -> list[Piece]:
    """Those that fill an array which is this box of the tensor."""
    pieces = []
    for source in tensor.sources:
        theirs, ours = [], []
        for at, size, start, length in zip(offset, shape, source.offset, source.shape, strict=True):
            low, high = max(at, start), min(at + size, start + length)
            theirs.append(slice(low - start, high - start))
            ours.append(slice(low - at, high - at))
        if all(it.start < it.stop for it in ours):
            pieces.append(Piece(source, tuple(theirs), tuple(ours)))
    return pieces
