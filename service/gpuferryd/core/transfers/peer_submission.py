"""Accept, check and plan the transfers that other nodes start. No peer is taken at its word."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

from gpuferry.errors import InvalidRequest, LimitExceeded, NotFound, Unavailable
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.node import Node
from gpuferryd.core.clients.outbox import Outbox
from gpuferryd.core.memory.device import INLINE_PAYLOAD_PIECES, Device
from gpuferryd.core.memory.regions import Access
from gpuferryd.core.planning.expected import Expected, paired_step
from gpuferryd.core.planning.indexed import LARGEST_INDEXED, Indexed
from gpuferryd.core.planning.plan import Runs, TransferSide, checked_piece
from gpuferryd.core.planning.planner import plan_target
from gpuferryd.core.planning.selection import Step, one_span
from gpuferryd.core.transfers.about import About
from gpuferryd.core.transfers.plan_store import KeptPlan
from gpuferryd.core.transfers.submission import Ran
from gpuferryd.core.transfers.transfer import Outcome, Route, Transfer
from gpuferryd.core.transfers.transport import Transport
from gpuferryd.runtime.budgets import Budget
from gpuferryd.runtime.checks import CheckBudget, TooLong

# How many busy clients a newcomer steps over while it looks for idle ones to forget.
_MOST_SKIPPED = 4

#: The number under which to keep a plan, and what is called if that is done.
Keep: TypeAlias = tuple[int, Callable[[], None]]
#: A compact offer's side: an index, a piece's part and offset, or the number of a kept plan.
Where: TypeAlias = Indexed | tuple[int, int] | int


class OfferTemplate(NamedTuple):
    """Our side of small offers that differ only in their values. It keeps no rights alive."""

    access: Access
    device: Device | None
    #: Takes an offset, an index array or a kept plan's number, and the offer's size. It checks
    #: them, and gives None if anything is unusual or wrong.
    runs: Callable[[Any, int], Runs | None]
    pieces: int = 1


class PeerTransfers:
    """The transfers that come in on one link. The steps are those of `Transfers`.

    It owns a `Client` for each remote client that has used the link lately, so that those get fair
    turns and budgets as local ones do. `close` ends them, and the plans that it keeps for the peer,
    when the link ends.
    """

    def __init__(self, node: Node, outbox: Outbox, hears_leaving: bool) -> None:
        """The `outbox` is told every transfer's outcome.

        A peer that `hears_leaving` soon stops by itself, so its offers are taken during a drain.
        """
        self._hears_leaving = hears_leaving
        self._node, self._transfers, self._outbox = node, node.transfers, outbox
        self._settings, self._tokens = node.settings, node.registry.tokens
        #: By the number that the peer gives each, the least recently heard first.
        self._clients: OrderedDict[int, Client] = OrderedDict()
        # All of a link's clients together may queue as much as one local client.
        queued = Budget("client_queued_bytes", self._settings.client_queued_bytes)
        self._shared_budgets = {"queued_bytes": queued}
        self._store = node.transfers.new_plan_store()
        self._kept = self._store.plans

    def accept(self, number: int, client_number: int, tenant: str, about: About) -> Transfer:
        client = self._heard_from(client_number, tenant)
        transfer = Transfer(client.flows, client, number)
        transfer.about, transfer.offer = about, number
        transfer.timeout = inf  # The initiator keeps the time, and a silent one loses its link.
        return transfer

    def count(
        self,
        number: int,
        client_number: int,
        tenant: str,
        about: About,
        route: Route,
        size: int,
        began: float,
    ) -> None:
        """Count a success that was over before it needed a `Transfer`."""
        client = self._heard_from(client_number, tenant)
        client.counters.count(route, size, seconds := client.heard - began, 0.0)
        outcome = tuple.__new__(Outcome, (None, size, seconds, route, 0.0))
        client.add_to_history(number, number, about, outcome)

    def _heard_from(self, number: int, tenant: str) -> Client:
        if client := self._clients.get(number):
            self._clients.move_to_end(number)
        else:
            client = self._new_client(number, tenant)
        client.heard = perf_counter()
        return client

    def _new_client(self, number: int, tenant: str) -> Client:
        # A peer does not say when one of its clients ends. An idle remote client holds nothing,
        # so it is forgotten after a while, and simply made again if it comes back.
        known, most = self._clients, self._settings.max_clients
        stale = perf_counter() - (0 if len(known) >= most else self._settings.peer_timeout)
        skipped = 0
        while known and skipped < _MOST_SKIPPED:
            oldest, client = next(iter(known.items()))
            if client.heard > stale:
                break
            if client.transfers:
                known.move_to_end(oldest)
                skipped += 1
            else:
                self._node.forget_remote_clients([known.pop(oldest)])
        if len(known) >= most:
            return next(iter(known.values()))  # It shares another's turns rather than fail.
        known[number] = self._node.new_remote_client(tenant, self._shared_budgets, self._outbox)
        return known[number]

    def close(self) -> None:
        self._node.forget_remote_clients(self._clients.values())
        self._store.close()

    def forget(self, number: int) -> None:
        self._store.forget(number)

    def check_room(self, transfer: Transfer) -> None:
        if refusal := self._transfers.stopped if self._hears_leaving else self._transfers.refusal:
            raise Unavailable(str(refusal))
        if len(transfer.client.transfers) > self._settings.client_calls:
            raise LimitExceeded("more transfers are running than the owner's client_calls")

    def template(
        self, token: str, putting: bool, where: Where, nbytes: int
    ) -> OfferTemplate | None:
        """For an offer with no keywords, which can then be served with no transfer and no plan.

        Without a template, one of the `start_` methods runs the transfer, or words its refusal.
        """
        access = self._tokens.live.get(token)
        if not (access and (access.write if putting else access.read)):
            return None
        if isinstance(where, Indexed):
            side = self._transfers.indexed.for_target(access.shape, where, putting)
            if not (side and side.pieces <= INLINE_PAYLOAD_PIECES and side.nbytes == nbytes):
                return None
            form, unpack = side.form, side.unpacker()

            def indexed_runs(indices: bytes, _: int) -> Runs | None:
                values = unpack(indices)
                return form.runs(values) if form.accepts(values, putting) else None

            return OfferTemplate(access, form.device, indexed_runs, side.pieces)
        if isinstance(where, int):
            kept = self._kept.get(where)
            if not (kept and kept.putting == putting and kept.tokens == [token]):
                return None
            if kept.side.pieces > INLINE_PAYLOAD_PIECES or kept.side.nbytes != nbytes:
                return None
            runs = kept.side.runs()
            return OfferTemplate(access, kept.side.device, lambda *_: runs, kept.side.pieces)
        if where[0] >= len(access.shape.parts):
            return None
        part = access.shape.parts[where[0]]

        def piece_runs(offset: int, size: int) -> Runs | None:
            return ((part.address + offset, size),) if 0 < size <= part.span - offset else None

        return OfferTemplate(access, part.device, piece_runs)

    def start_piece(
        self,
        transfer: Transfer,
        target: Transport[TransferSide],
        putting: bool,
        where: tuple[str, int, int],
        payload_size: int,
    ) -> None:
        """`where` is a token, a part and an offset. The size is of bytes that travel eagerly."""
        token, part, offset = where
        if token in self._tokens.guarded:
            steps = [Step(one_span(0, token, part, offset, transfer.nbytes))]
            self.start_steps(transfer, target, putting, token, lambda _: steps, payload_size)
            return
        (access,) = self._check_rights(transfer, (token,), putting)
        piece = checked_piece(access.shape, part, offset, transfer.nbytes)
        self._run(transfer, target, piece, payload_size)

    def start_indexed(
        self,
        transfer: Transfer,
        target: Transport[TransferSide],
        putting: bool,
        indexed: Indexed,
        size: int,
    ) -> None:
        """The index and the payload have `size` bytes."""
        access = self._allowing(transfer, indexed.token, putting)
        if side := self._transfers.indexed.for_target(access.shape, indexed, putting):
            self._check_rights(transfer, (indexed.token,), putting)
            self._run(transfer, target, side, size)
            return
        selection = indexed.selection()
        parts = range(len(access.shown.parts)) if selection.part is None else [selection.part]
        steps = [Step(selection, parts, [b""] * len(parts))]
        self.start_steps(transfer, target, putting, None, lambda _: steps, size)

    def start_expected(
        self,
        transfer: Transfer,
        target: Transport[TransferSide],
        putting: bool,
        token: str,
        decode: Callable[[CheckBudget], Expected],
        size: int,
    ) -> None:
        """For an initiator that does not know our shape. The offer has `size` bytes."""
        access = self._allowing(transfer, token, putting)
        if token in self._tokens.guarded and transfer.nbytes <= LARGEST_INDEXED:
            with suppress(TooLong):
                expected = decode(CheckBudget())
                if side := access.side_for(expected, putting, self._transfers.indexed):
                    self._check_rights(transfer, (token,), putting)
                    self._run(transfer, target, side, size)
                    return
        shape = access.shown

        def pair(budget: CheckBudget) -> list[Step]:
            return [paired_step(shape, decode(budget), putting, budget)]

        self.start_steps(transfer, target, putting, None, pair, size)

    def start_kept(
        self,
        transfer: Transfer,
        target: Transport[TransferSide],
        putting: bool,
        number: int,
        payload_size: int,
    ) -> None:
        kept = self._kept.get(number)
        if not kept or kept.putting != putting:
            raise NotFound("the offer names a plan that this node does not keep")
        self._check_rights(transfer, kept.tokens, putting)
        self._run(transfer, target, kept.side, payload_size)

    def _run(
        self, transfer: Transfer, target: Transport[TransferSide], side: TransferSide, size: int
    ) -> None:
        _check_size(transfer, side)
        if side.unaddressable:  # What came with the offer stays for as long as the device takes.
            transfer.charge(size)
        self._transfers.run(transfer, target, side)

    def start_steps(
        self,
        transfer: Transfer,
        target: Transport[TransferSide],
        putting: bool,
        first_token: str | None,
        decode: Callable[[CheckBudget], list[Step]],
        size: int,
        keep: Keep | None = None,
    ) -> None:
        """`decode` may be long, so it runs in the transfer's task. The offer has `size` bytes."""
        if first_token is not None:  # A peer that has no rights gets no decoding done for it.
            self._allowing(transfer, first_token, putting)
        transfer.charge(size)
        self._transfers.spawn(transfer, self._plan_and_run(transfer, target, putting, decode, keep))

    async def _plan_and_run(
        self,
        transfer: Transfer,
        target: Transport[TransferSide],
        putting: bool,
        decode: Callable[[CheckBudget], list[Step]],
        keep: Keep | None,
    ) -> Ran:
        steps = await self._transfers.run_check(transfer, decode)
        tokens = [step.selection.token for step in steps]
        accesses = self._check_rights(transfer, tokens, putting)

        def planning(budget: CheckBudget) -> TransferSide:
            own = [access.select_step(it) for access, it in zip(accesses, steps, strict=True)]
            shapes, own_steps = [shape for shape, _ in own], [step for _, step in own]
            return plan_target(shapes, own_steps, putting, self._settings, budget)

        side = await self._transfers.run_check(transfer, planning)
        _check_size(transfer, side)
        if keep:
            number, on_kept = keep
            if self._store.keep(number, KeptPlan(side, putting, list(set(tokens)))):
                on_kept()
        return await self._transfers.run_when_ready(transfer, target, side)

    def _check_rights(
        self, transfer: Transfer, tokens: Sequence[str], putting: bool
    ) -> list[Access]:
        accesses = [self._allowing(transfer, token, putting) for token in tokens]
        transfer.use(accesses)
        transfer.reserve_notification(accesses)
        return accesses

    def _allowing(self, transfer: Transfer, token: str, putting: bool) -> Access:
        # First, so that the owner's tenant sees even a transfer that lacks the right.
        if known := self._tokens.live.get(token) or self._tokens.guarded.get(token):
            transfer.about.owner = transfer.about.owner or known.owner
        return self._tokens.allowing(token, putting, transfer)


def _check_size(transfer: Transfer, side: TransferSide) -> None:
    transfer.about.pieces = side.pieces
    if side.nbytes != transfer.nbytes:
        theirs, ours = transfer.nbytes, side.nbytes
        read, written = (theirs, ours) if transfer.about.putting else (ours, theirs)
        raise InvalidRequest(f"source selects {read} bytes, but destination selects {written}")
