"""Pick descriptors by index from a list that has been located once."""

from contextlib import suppress
from typing import Any

import numpy as np

from gpuferry.nixl.descriptors import Table, nixl_mem_t
from gpuferry.nixl.errors import both, nixlInvalidParamError, nixlNotFoundError
from gpuferry.nixl.memory import ADDRESS_BITS, Memory, Registration, Span, Spans, single

_largest = np.maximum.reduce


class Blocks:
    """A table of descriptors, whose blocks are numbered from 0.

    A strided descriptor (address, length, device, stride, count) stands for `count` blocks. It is
    not expanded, since there may be millions. Any other descriptor is one block.
    """

    def __init__(self, kind: nixl_mem_t, table: Table) -> None:
        self.kind, self.table, self.count = kind, table, len(table)
        #: If it is strided: the bytes from the start of each descriptor to the end of its blocks.
        self.extents: Table | None = None
        if not len(table):
            raise nixlNotFoundError("the descriptor list is empty")
        if table.shape[1] == 5:
            _, lengths, _, self.strides, counts = table.T.copy()
            unfit = (counts < 1) | (self.strides < lengths) | (lengths < 0)
            if (unfit | (counts * self.strides.astype(float) >= 1 << ADDRESS_BITS)).any():
                raise nixlNotFoundError("a strided descriptor has no blocks, or ones that overlap")
            self.extents = (counts - 1) * self.strides + lengths
            #: The number of each descriptor's first block.
            self.firsts, self.count = counts.cumsum() - counts, int(counts.sum())
            self._each = single(counts)

    def checked(self, indices: Any) -> Table:
        """A copy of the caller's indices, which are all numbers of blocks."""
        if type(indices) is not np.ndarray:
            indices = np.asarray(indices)
            if indices.ndim != 1 or (len(indices) and indices.dtype.kind not in "iub"):
                raise both(RuntimeError)("indices: need a list of integers")
        if indices.ndim != 1:
            raise both(ValueError)(f"indices: need one dimension, not {indices.ndim}")
        rows: Table = indices.astype(np.int64)
        if len(rows) == 1 and 0 <= rows.item() < self.count:
            return rows
        if not len(rows):
            raise nixlInvalidParamError("indices: there are none")
        # Seen as unsigned, a negative index is huge, so one pass checks both bounds.
        if int(_largest(rows.view(np.uint64))) >= self.count:
            raise nixlInvalidParamError(f"indices: some are not among the {self.count} descriptors")
        return rows

    def runs(self, rows: Table) -> Table:
        """The strided descriptor that each of these blocks belongs to."""
        if type(self._each) is int:
            return rows // self._each
        runs: Table = self.firsts.searchsorted(rows, "right") - 1
        return runs

    def descriptors(self, rows: Table) -> Table:
        """The address, length and device of these blocks."""
        if self.extents is None:
            return self.table[rows]
        table = self.table[runs := self.runs(rows), :3]
        table[:, 0] += (rows - self.firsts[runs]) * self.strides[runs]
        return table


class LocatedBlocks:
    """Blocks of one agent's memory. They are located again if their regions have been replaced."""

    def __init__(self, blocks: Blocks, memory: Memory) -> None:
        self.blocks, self._memory, self._tried_at = blocks, memory, -1
        self._locate()

    def _locate(self) -> None:
        blocks = self.blocks
        spans = self._memory.locate(blocks.kind, blocks.table, blocks.extents)
        strides: Table | int = 0
        if blocks.extents is not None:
            # Move each offset back to where block 0 of the whole list would be. A block's offset
            # is then just that plus its number times the stride.
            strides = single(blocks.strides)
            spans = spans._replace(offsets=spans.offsets - blocks.firsts * strides)
        self._located = spans.used(), spans, strides

    @property
    def used(self) -> list[Registration]:
        return self._located[0]

    def pick(self, rows: Table) -> Spans | Span:
        """Where the blocks with these numbers lie."""
        used, spans, strides = self._located
        for registration in used:
            if registration.closed:
                return self._pick_anew(rows)
        if self.blocks.extents is None:
            return spans.one(rows.item()) if len(rows) == 1 else spans.picked(rows)
        if len(rows) == 1:
            run = int(self.blocks.firsts.searchsorted(row := rows.item(), "right")) - 1
            return spans.one(run, row * self.blocks.strides.item(run))
        picked = spans.picked(runs := self.blocks.runs(rows))
        offsets = picked.offsets
        offsets += rows * (strides if isinstance(strides, int) else strides[runs])
        return picked

    def _pick_anew(self, rows: Table) -> Spans | Span:
        # Blocks that have been deregistered must not keep the others from being used.
        kind, table = self.blocks.kind, self.blocks.descriptors(rows)
        picked = (self._memory.locate_one if len(rows) == 1 else self._memory.locate)(kind, table)
        if self._tried_at != (changes := self._memory.changes):
            self._tried_at = changes
            with suppress(nixlNotFoundError):
                self._locate()
        return picked
