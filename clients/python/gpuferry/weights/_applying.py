"""Copy a version out of a node's buffers: into a model's arrays, or one tensor at a time."""

import logging
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

from gpuferry import Client, Error, InvalidRequest, Prepared, Region, Selection, Unavailable
from gpuferry._shared.dtypes import itemsize
from gpuferry.weights._buffers import LABEL, Buffer
from gpuferry.weights._resharding import Piece, Source, Tensor, pieces_of
from gpuferry.weights._snapshots import array_like, detached
from gpuferry.weights.shards import LocalBox

log = logging.getLogger("gpuferry.weights")

#: For each publisher, the buffers that hold a version.
Held: TypeAlias = tuple[tuple[Buffer, ...], ...]
# Versions take turns in two sets of buffers, unless a slow subscriber keeps one.
_MOST_PREPARED = 4


def _buffer_with(held: Held, source: Source) -> Buffer:
    return next(it for it in held[source.publisher] if it.boxes >> source.box & 1)


def _selected(held: Held, piece: Piece) -> Selection:
    return _buffer_with(held, piece.source).select(piece.source.box, piece.source_index)


def _run(start: Callable[[], Any]) -> None:
    """Run a transfer, and once more if the daemon dies under it. On return it is quiet."""
    for is_last in False, True:
        transfer = start()
        try:
            transfer.wait()
            return
        except Unavailable:
            if is_last:
                raise
        except BaseException:
            # After Ctrl-C the copy goes on, since to cancel it would leave a mix of two versions.
            with suppress(Error):
                transfer.wait()
            raise


class Applier:
    """Owns a prepared transfer from each recent set of buffers into the model."""

    def __init__(
        self, ferry: Client, arrays: Region, boxes: Sequence[LocalBox], tensors: Sequence[Tensor]
    ) -> None:
        self._ferry, self._arrays = ferry, arrays
        self.devices = {box.part.device for box in boxes}
        self.pieces = [
            (box, piece)
            for box, tensor in zip(boxes, tensors, strict=True)
            for piece in pieces_of(tensor, box.offset, box.part.shape)
        ]
        self._prepared: OrderedDict[Held, Prepared] = OrderedDict()

    def prepare(self, held: Held) -> None:
        """It is one transfer, so a refusal leaves the whole model untouched."""
        if held not in self._prepared and self.pieces:
            for buffer in (it for buffers in held for it in buffers):
                buffer.warm_up(self.devices)
            sources = [_selected(held, piece) for _, piece in self.pieces]
            mine = [
                self._arrays.part(box.position)[piece.array_index] for box, piece in self.pieces
            ]
            options: Any = {"timeout": None, "label": LABEL}
            self._prepared[held] = self._ferry.prepare_put(sources, mine, **options)
            if len(self._prepared) > _MOST_PREPARED:
                self._prepared.popitem(last=False)[1].close()

    def apply(self, held: Held) -> None:
        try:
            if self.pieces:
                _run(self._prepared[held].start)
        except InvalidRequest:
            raise
        except Error as error:
            # The model may hold a mix by now. The buffers are mapped here, so we can still finish.
            log.warning("applying weights without the daemon, which is slower: %s", str(error))
            self._apply_here(held, error)

    def _apply_here(self, held: Held, cause: Error) -> None:
        try:
            for box, (source, source_index, index) in self.pieces:
                view = _buffer_with(held, source).view(source.box)
                detached(box.array)[index] = array_like(box.array, view, box.names[0])[source_index]
        except (Error, TypeError, ValueError, RuntimeError) as error:
            raise type(cause)(
                f"the arrays may hold parts of two versions, so do not use them: {cause}; "
                f"nor could this process finish the copy: {error}"
            ) from None


def one_by_one(
    ferry: Client, held: Held, tensors: Mapping[str, Tensor], device: Any
) -> Iterator[tuple[str, Any]]:
    """Yield a view of each whole tensor. They all share the memory of the largest."""
    sizes = (math.prod(it.shape) * itemsize(it.dtype) for it in tensors.values())
    with ferry.allocate(max(sizes, default=0), device=device) as scratch:
        views = {name: scratch.view(0, it.shape, it.dtype) for name, it in tensors.items()}
        with ferry.register(views) as typed:
            for name, tensor in tensors.items():
                if pieces := pieces_of(tensor, (0,) * len(tensor.shape), tensor.shape):
                    sides = (
                        [_selected(held, it) for it in pieces],
                        [typed.part(name)[it.array_index] for it in pieces],
                    )
                    _run(partial(ferry.put, *sides, timeout=None, label=LABEL))
                yield name, views[name]
