"""Copy a trainer's arrays into a snapshot, and cast them on the way."""

import math
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from gpuferry import Client, Error, Prepared, Region, Transfer, Unsupported
from gpuferry._shared.dtypes import itemsize
from gpuferry.weights._buffers import LABEL, Buffer
from gpuferry.weights._layout import Layout, aligned
from gpuferry.weights.shards import LocalBox

# Values are cast into one half of the scratch memory while the other half is being copied.
_SCRATCH_BYTES = 128 << 20


def array_like(model: Any, view: Any, name: str) -> Any:
    """A view of our memory, as an array of the same framework as `model`."""
    package = "torch" if hasattr(model, "detach") else type(model).__module__.partition(".")[0]
    try:
        framework = sys.modules[package]
        # PyTorch lets a tensor that is made in inference mode be written only in that mode.
        with framework.inference_mode(False) if package == "torch" else nullcontext():
            return framework.from_dlpack(view)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Unsupported(f"tensor {name!r}: {package} cannot view its copy: {error}") from None


def detached(array: Any) -> Any:
    return array.detach() if hasattr(array, "detach") else array


class _Rows(NamedTuple):
    """Some rows of a box, on their way through scratch memory."""

    box: int
    index: Any
    shape: tuple[int, ...]
    #: Where they begin in their box, in bytes, and their size.
    start: int
    nbytes: int


class _Batch(NamedTuple):
    """What one half of the scratch memory takes at once."""

    scratch: Region
    rows: list[_Rows]
    offsets: list[int]
    #: The framework's view of each place in the scratch memory.
    views: list[Any]


class SnapshotWriter:
    """Owns the scratch memory for casts, and the prepared transfers into each snapshot.

    An array's own framework copies it into a snapshot on the same device, which is quickest. The
    daemon copies it to another device, after the framework has done any cast into scratch memory.
    """

    def __init__(
        self, ferry: Client, arrays: Region, boxes: Sequence[LocalBox], layout: Layout, device: str
    ) -> None:
        self._ferry, self._arrays, self._boxes, self._layout = ferry, arrays, boxes, layout
        self._by_daemon: list[int] = []
        self._by_framework: list[int] = []
        through_scratch: dict[str, list[int]] = {}
        for at, box in enumerate(boxes):
            is_cast, is_beside = box.part.dtype != layout.boxes[at].dtype, box.part.device == device
            if not all(box.part.shape):
                continue
            if is_beside and (is_cast or _can_view(box)):
                self._by_framework.append(at)
            elif is_cast:
                through_scratch.setdefault(box.part.device, []).append(at)
            else:
                self._by_daemon.append(at)
        self._batches = [
            batch for on, some in through_scratch.items() for batch in self._batches_for(on, some)
        ]
        byte = ferry.allocate((), device=device)
        # A transfer of nothing raises if an array's memory has been freed, which its framework
        # would read all the same. The largest is checked alone, and the rest while it is copied.
        self._by_framework.sort(key=lambda at: -math.prod(boxes[at].part.shape))
        largest = [boxes[at].position for at in self._by_framework[:1]]
        checked = *(arrays.spans([], [], it) for it in largest), arrays.spans([], [], [])
        self._checks = [ferry.prepare_put(it, byte.spans([], []), label=LABEL) for it in checked]
        #: Reading one of these makes its framework wait for the work on its current stream.
        self._sync_bytes = [
            array_like(box.array, byte, box.names[0])
            for box in {type(boxes[at].array): boxes[at] for at in self._by_framework}.values()
        ]
        self._prepared: dict[Buffer, tuple[Prepared | None, list[Any], list[Prepared]]] = {}

    def _batches_for(self, device: str, positions: list[int]) -> Iterator[_Batch]:
        pieces = [rows for at in positions for rows in self._cut(at)]
        sizes = [aligned(it.nbytes) for it in pieces]
        room = max(*sizes, min(sum(sizes), _SCRATCH_BYTES // 2))
        halves = deque(self._ferry.allocate(room, device=device) for _ in range(2))
        batch, used = _Batch(halves[0], [], [], []), 0
        for rows, size in zip(pieces, sizes, strict=True):
            if used + size > room:
                yield batch
                halves.rotate()
                batch, used = _Batch(halves[0], [], [], []), 0
            box = self._boxes[rows.box]
            view = batch.scratch.view(used, rows.shape, self._layout.boxes[rows.box].dtype)
            batch.rows.append(rows)
            batch.offsets.append(used)
            batch.views.append(array_like(box.array, view, box.names[0]))
            used += size
        yield batch

    def _cut(self, at: int) -> Iterator[_Rows]:
        shape, size = self._boxes[at].part.shape, itemsize(self._layout.boxes[at].dtype)
        if not shape:
            yield _Rows(at, ..., (), 0, size)
            return
        row = math.prod(shape[1:]) * size
        step = max(1, _SCRATCH_BYTES // 8 // row)
        for first in range(0, shape[0], step):
            count = min(step, shape[0] - first)
            index = slice(first, first + count)
            yield _Rows(at, index, (count, *shape[1:]), first * row, count * row)

    def prepare(self, snapshot: Buffer) -> None:
        ferry, boxes = self._ferry, self._boxes
        options: Any = {"timeout": None, "label": LABEL}
        snapshot.warm_up({box.part.device for box in boxes})
        direct = None
        if self._by_daemon:
            sources = [self._arrays.part(boxes[at].position) for at in self._by_daemon]
            direct = ferry.prepare_put(sources, [*map(snapshot.select, self._by_daemon)], **options)
        views = [
            array_like(boxes[at].array, snapshot.view(at), boxes[at].names[0])
            for at in self._by_framework
        ]
        puts = []
        for scratch, rows, offsets, _ in self._batches:
            places = [snapshot.placement.box_offsets.item(it.box) + it.start for it in rows]
            sizes = [it.nbytes for it in rows]
            sides = scratch.spans(offsets, sizes), snapshot.region.spans(places, sizes)
            puts.append(ferry.prepare_put(*sides, **options))
        self._prepared[snapshot] = direct, views, puts

    def forget(self, snapshot: Buffer) -> None:
        direct, _, puts = self._prepared.pop(snapshot)
        for prepared in filter(None, (direct, *puts)):
            prepared.close()

    def write(self, snapshot: Buffer) -> None:
        """However this ends, nothing reads the arrays or writes the snapshot afterwards."""
        (direct, views, puts), started = self._prepared[snapshot], list[Transfer]()
        try:
            self._checks[0].start(stream=False)
            for at, view in zip(self._by_framework, views, strict=True):
                view[...] = detached(self._boxes[at].array)
                if at == self._by_framework[0]:
                    self._checks[1].start(stream=False)
            if direct:
                started.append(direct.start())
            using: dict[Region, Transfer] = {}
            for batch, put in zip(self._batches, puts, strict=True):
                if earlier := using.get(batch.scratch):
                    earlier.wait()
                for rows, view in zip(batch.rows, batch.views, strict=True):
                    view[...] = detached(self._boxes[rows.box].array)[rows.index]
                started.append(put.start())
                using[batch.scratch] = started[-1]
            for byte in self._sync_bytes:
                byte.item()
            for transfer in started:
                transfer.wait()
        except BaseException:
            _stop(started)
            raise


def _can_view(box: LocalBox) -> bool:
    """NumPy's DLPack knows only NumPy's own dtypes."""
    is_numpy = type(box.array).__module__ == "numpy" and box.array.dtype.isbuiltin == 1
    return is_numpy or hasattr(box.array, "detach")


def _stop(transfers: Sequence[Transfer]) -> None:
    """Return once they are all quiet."""
    for transfer in transfers:
        transfer.cancel()
    for transfer in transfers:
        with suppress(Error):
            transfer.wait()
