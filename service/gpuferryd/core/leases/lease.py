"""One lease: what its token reaches, and the count of its transfers."""

import asyncio
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from gpuferry.errors import (
    AccessDenied,
    Cancelled,
    DeadlineExceeded,
    Error,
    InvalidRequest,
    again,
)
from gpuferryd.core.memory.regions import Access, Part, Region, RegionShape
from gpuferryd.core.planning.expected import Alike, Expected, names_of
from gpuferryd.core.planning.indexed import Indexed, IndexedPlans, IndexedSide
from gpuferryd.core.planning.pairing import Selected, pair_parts, selected_parts
from gpuferryd.core.planning.plan import TransferSide
from gpuferryd.core.planning.selection import Selection, Spans, Step
from gpuferryd.core.planning.views import View, view_of
from gpuferryd.core.transfers.transfer import Transfer

_NO_PARTS = RegionShape([])
LONGEST_CAUSE = 1000


class LeaseTerms(NamedTuple):
    """What the owner has asked for."""

    selection: Selection
    write: bool
    transfers: int
    timeout: float
    #: Set once the selection has been checked.
    kinds: Sequence[Alike] = ()
    #: All of the selection, laid out already, if it has a few indices.
    side: IndexedSide | None = None


class Lease(Access):
    """The access behind a lease's token. It owns its timer.

    Its `shape` is empty, so code that knows nothing of leases reaches no memory through it. The
    only way in is `select`, which applies the lease's own index.

    It ends in two steps. `finish` kills the token and stops the transfers that still run. Once none
    is left its memory is quiet, and only then are its `watchers` called.
    """

    def __init__(
        self,
        region: Region,
        terms: LeaseTerms,
        end_token: Callable[[str, Error], None],
        on_success: Callable[["Lease"], None],
        is_draining: Callable[[], object],
    ) -> None:
        super().__init__(region.number, _NO_PARTS, region.mailbox, not terms.write, terms.write)
        self.owner, self._whole, self.terms = region.own.owner, region.own.shape, terms
        self._end_token, self._on_success, self._is_draining = end_token, on_success, is_draining
        self.token = ""
        self.succeeded = self._counted = 0
        #: What its owner is told, once `ended` is set. None for success.
        self.error: Error | None = None
        #: A dict serves as an ordered set.
        self.watchers: dict[Callable[[Lease], None], None] = {}
        #: Whether any client has opened or used its token.
        self.has_holder = False
        self._finished = False
        self._loop = asyncio.get_running_loop()
        self._deadline = self._loop.time() + terms.timeout

    def start(self, token: str) -> None:
        self.token = token
        if self._deadline < math.inf:
            self.expiry = self._loop.call_later(self.terms.timeout, self._time_out)

    # What holders see and reach.

    @cached_property
    def shown(self) -> RegionShape:
        selection, parts = self.terms.selection, list[Part]()
        chosen = selected_parts("", (self._whole, selection))
        views = {spec: view_of(spec, selection.terms) for spec in {it.spec for it in chosen}}
        firsts: dict[tuple[int, View], int] = {}
        for at, it in enumerate(chosen):
            view = views[it.spec]
            # Holders use an alias only to find tied parts. A first byte and a spec would not do for
            # that, since a negative index reaches other rows in a shorter part.
            alias = firsts.setdefault((it.alias, view), at)
            mapping = it.mapping if view.spec.nbytes else None
            parts.append(Part(at, it.name, view.spec, mapping, 0, alias, it.label))
        return RegionShape(parts)

    def select(self, selection: Selection) -> Selected:
        own, (_, token, part, terms, spans, _) = self.terms.selection, selection
        if own.terms:
            if spans:
                part = self._part_covered(part, spans)
            elif not all(term is ... or term == slice(0, None, 1) for term in terms):
                raise _only_whole()
            terms, spans = own.terms, None
        return self._whole, Selection(0, token, self._position(part), terms, spans)

    def check_pairing(self, other: Selected, selection: Selection, writing: bool) -> None:
        """Holders see a lease of one part as a region, which is paired by name.

        What `select` gives for it is a part, which the planner would pair with any other.
        """
        if self.terms.selection.part is not None and not (other[1].spans or selection.spans):
            leased = self.shown, selection
            source, destination = (other, leased) if writing else (leased, other)
            pair_parts(source, destination)  # Only for its refusal.

    def _part_covered(self, part: int | None, spans: Spans) -> int:
        """A client may send a whole part as one span."""
        parts = self.shown.parts
        position = 0 if part is None and len(parts) == 1 else part
        if position is None or position >= len(parts) or spans.parts is not None:
            raise _only_whole()
        is_one = len(spans.offsets) == 1 == len(spans.lengths)
        if not is_one or spans.offsets[0] or spans.lengths[0] != parts[position].spec.nbytes:
            raise _only_whole()
        return position

    def _position(self, part: int | None) -> int | None:
        """In the region, of a part as holders count."""
        if (only := self.terms.selection.part) is None:
            return part
        if part:
            raise InvalidRequest(f"part: no part {part} among 1")
        return only

    def select_step(self, step: Step) -> tuple[RegionShape, Step]:
        shape, selection = self.select(step.selection)
        if step.selection.spans and not selection.spans:
            return shape, Step(selection, [selection.part or 0], [b""])
        if self.terms.selection.part is None:
            return shape, Step(selection, step.parts, step.orders)
        return shape, Step(selection, [self._position(it) or 0 for it in step.parts], step.orders)

    def side_for(
        self, expected: Expected, writing: bool, plans: IndexedPlans
    ) -> TransferSide | None:
        """For the usual hand-off: some blocks of a cache, whose two sides match part for part."""
        shape, selection = selected = self.select(expected.theirs)
        is_of_one_part = self.terms.selection.part is not None
        names = names_of((self.shown, expected.theirs) if is_of_one_part else selected)
        kinds = self.terms.kinds
        if expected.theirs.part is not None and len(kinds) == 1:
            kinds = [kinds[0]._replace(parts=1)]
        elif expected.theirs.part is not None:
            return None
        if kinds != expected.kinds or (names and expected.names and names != expected.names):
            return None
        if self.terms.side and expected.theirs.part is None:
            return self.terms.side
        indexed = Indexed.of(selection)
        return indexed and plans.for_target(shape, indexed, writing)

    # Counting.

    def count(self, transfer: Transfer) -> None:
        if self._loop.time() >= self._deadline:  # The timer may be late.
            self._time_out()
        if self.ended:
            raise again(self.ended)
        if transfer.number and self not in transfer.observers:  # A call has no number.
            transfer.observers += (self,)
            self._counted, self.has_holder = self._counted + 1, True
            # One too many would still be writing when the others had ended the lease.
            if self._counted > self.terms.transfers:
                raise AccessDenied("token: all the transfers of its lease have been started")

    def settle(self, transfer: Transfer, error: Error | None) -> None:
        """One of those that it has counted has ended."""
        self.transfers.discard(transfer)
        if self.ended:
            return
        if not error:
            self.succeeded += 1
            if self.succeeded == self.terms.transfers:
                self.finish(None)
            else:
                self._on_success(self)
        elif (transfer.may_come_again or self._is_draining()) and not transfer.has_begun:
            # It may be started again after a restart. If not, its holder's daemon tells us.
            self._counted -= 1
        else:
            self.finish(failure_of_transfer(error))

    # Ending.

    def _time_out(self) -> None:
        if running := next(iter(self.transfers), None):
            awaited = f"a transfer was waiting for {running.waiting_for().text}"
        elif self.has_holder:
            awaited = "its holder had started no other"
        else:
            awaited = "nobody had opened or used its token"
        count = f"{self.succeeded} of {self.terms.transfers} transfers had succeeded"
        self.finish(DeadlineExceeded(f"lease: timeout: when it passed, {count}, and {awaited}"))

    def cancel(self) -> None:
        self.finish(Cancelled("lease: it was cancelled"))

    def finish(self, error: Error | None) -> None:
        if not self._finished:
            self._finished, self.error = True, error and again(error, LONGEST_CAUSE)
            self._end_token(self.token, dead_token(self.error))

    def stop(self, error: Error) -> None:
        """`Tokens` calls this: after `finish`, at a revoke, or when its region closes."""
        if not self._finished:
            self._finished = True
            kind = Cancelled if isinstance(error, AccessDenied) else type(error)
            self.error = kind(f"lease: {str(error).removeprefix('token: ')}")
        super().stop(error)
        for transfer in self.transfers:
            transfer.on_end(self._tell_if_quiet)
        self._tell_if_quiet()

    def _tell_if_quiet(self, _: object = None) -> None:
        if not self.transfers:
            watchers, self.watchers = self.watchers, {}
            for watcher in watchers:
                watcher(self)


def failure_of_transfer(error: Error) -> Error:
    """What a lease fails with if one of its transfers fails with this."""
    return type(error)(f"lease: a transfer failed: {str(error)[:LONGEST_CAUSE]}")


def dead_token(error: Error | None) -> AccessDenied:
    """What holders are told of a lease that has ended with this."""
    cause = str(error or "all its transfers have succeeded").removeprefix("lease: ")
    return AccessDenied(f"token: its lease has ended: {cause}")


def _only_whole() -> InvalidRequest:
    return InvalidRequest("index: a lease of a selection is used whole or by part")
