"""Carry out a tracker's orders: get one chunk from another node, whole or as deltas."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from gpuferry import Client, DeadlineExceeded, NotFound, RemoteRegion, Transfer
from gpuferry.v1.weights_pb2 import FetchOrder
from gpuferry.weights import _deltas
from gpuferry.weights._buffers import LABEL, Buffer, HostAccess
from gpuferry.weights._layout import Int64, unpacked

_MOST_OPENED = 4096


class Fetcher:
    """Any number of threads may call `fetch`. It owns their transfers."""

    def __init__(self, ferry: Client) -> None:
        self._ferry, self._access = ferry, HostAccess(ferry)
        self._open = lru_cache(_MOST_OPENED)(self._open_anew)
        self._running: set[Transfer] = set()
        self._stopped = False

    def _open_anew(self, token: str) -> RemoteRegion:
        try:
            return self._ferry.open(token)
        except TimeoutError:
            raise DeadlineExceeded("the node that has a chunk does not answer") from None

    def stop(self) -> None:
        self._stopped = True
        for transfer in list(self._running):
            transfer.cancel()

    def fetch(self, order: FetchOrder, buffers: Mapping[int, Buffer]) -> None:
        """However this ends, nothing writes the buffers afterwards."""
        if not all(it in buffers for it in (order.target, order.base, order.deltas) if it):
            raise NotFound("a buffer has been given up")
        target, theirs = buffers[order.target], unpacked(order.source_boxes)
        layout = target.layout
        spans = layout.spans_in(order.chunk, target.boxes)
        if order.source_deltas:
            spans = self._patch(order, theirs, spans, buffers)
        there, here = (layout.placement(it).span_offsets[spans] for it in (theirs, target.boxes))
        self._get(order, order.source, there, target, here, layout.span_lengths[spans])

    def _patch(
        self, order: FetchOrder, theirs: int, spans: Int64, buffers: Mapping[int, Buffer]
    ) -> Int64:
        """Returns the spans that have no delta."""
        target, base, deltas = buffers[order.target], buffers[order.base], buffers[order.deltas]
        layout, entries = target.layout, _deltas.SIZE_BYTES * spans
        entry_sizes = np.full(len(spans), _deltas.SIZE_BYTES)
        self._get(order, order.source_deltas, entries, deltas, entries, entry_sizes)
        sizes = _deltas.sizes_in(deltas)[spans].astype(np.int64)
        # A size that is being overwritten may be anything, and must not reach another span's room.
        fits = sizes <= _deltas.room_for(layout, layout.span_lengths[spans])
        there, here = (_deltas.offsets_of(layout, it, spans[fits]) for it in (theirs, deltas.boxes))
        self._get(order, order.source_deltas, there, deltas, here, sizes[fits])
        try:
            for span in spans[fits].tolist():
                _deltas.patch(self._access, base, target, deltas, span)
        except (IndexError, ValueError):
            raise NotFound("the deltas were overwritten while they were being fetched") from None
        return spans[~fits]

    def _get(
        self, order: FetchOrder, token: str, there: Int64, into: Buffer, here: Int64, sizes: Int64
    ) -> None:
        if not sizes.any():
            return
        timeout = order.timeout if order.HasField("timeout") else None
        sides = self._open(token).spans(there, sizes), into.region.spans(here, sizes)
        transfer = self._ferry.get(*sides, timeout=timeout, stream=False, label=LABEL)
        self._running.add(transfer)
        try:
            if self._stopped:
                transfer.cancel()
            transfer.wait()
        finally:
            self._running.discard(transfer)
