"""Decode a put, a get or the preparing of one, and hand it to the core."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from gpuferry._shared.compact import PACKED_DTYPES
from gpuferry.errors import Error, InvalidRequest, LimitExceeded, again
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1 import memory_pb2
from gpuferryd.config.settings import TRANSPORTS, Settings
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.node import Node
from gpuferryd.core.planning.plan import Integers
from gpuferryd.core.planning.selection import Selection, Spans
from gpuferryd.core.planning.views import Positions, Term
from gpuferryd.core.transfers.about import About, checked_label
from gpuferryd.core.transfers.request import DEFAULT_TIMEOUT, WEIGHTS, Options, PieceRequest
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.checks import CheckBudget, TooLong
from gpuferryd.runtime.failures import as_error

_MOST_TERMS = 64
# The loop looks for leases among so many selections of a refused request, which may have millions.
_MOST_LEASES_TOLD = 1024

#: The selections of a request's two sides.
_Sides = tuple[list[Selection], list[Selection]]


class TransferCalls:
    """Put, Get and Prepare, for every carrier. A refusal is raised, and is a transfer's outcome."""

    def __init__(self, node: Node) -> None:
        self._settings, self._poller = node.settings, node.poller
        self._transfers, self._prepared = node.transfers, node.prepared
        self._max_in_flight, self._detach = node.settings.max_in_flight, node.detach

    def submit(
        self, client: Client, message: pb.Transfer, putting: bool, fingerprint: int | None = None
    ) -> Awaitable[None] | None:
        """Start a transfer, or raise if it is refused.

        If it must wait for room or for a long check, return an awaitable that may yet raise. A call
        that can be retried comes with a `fingerprint`, which tells a retry from a reused id.
        """
        if not (number := message.id):
            raise InvalidRequest("id: must not be 0")
        if number in client.transfers or number in client.outcomes:
            _check_retry(client, number, fingerprint)
            return None
        if len(client.transfers) >= self._max_in_flight:
            return self._submit_later(client, message, putting, fingerprint)
        if fingerprint is not None:
            client.fingerprints[number] = fingerprint
        transfer = self._transfers.accept(client, number, About(putting))
        try:
            if label := message.label:
                transfer.about.label = checked_label(label)
            if message.prepared:
                self._start_prepared(transfer, message, putting)
                return None
            self._transfers.apply(transfer, _options(message))
            if not message.HasField("piece"):
                return self._start_selections(transfer, message, putting)
            self._transfers.start_piece(transfer, putting, _piece(message), message.piece.token)
        except Exception as error:
            self._end_refused(transfer, message, as_error(error))
            raise
        return None

    def _end_refused(self, transfer: Transfer, message: pb.Transfer, error: Error) -> None:
        """A request that cannot be decoded has not reached its leases, so they are told here."""
        transfer.end(error)
        theirs = message.destinations if transfer.about.putting else message.sources
        tokens = message.piece.token, *(it.token for it in theirs[:_MOST_LEASES_TOLD])
        self._transfers.holders.refused(transfer.client, tokens, error)

    @staticmethod
    def refuse(client: Client, number: int, error: Error) -> None:
        """Give an outcome to a transfer whose request could not even be parsed."""
        if number and number not in client.transfers and number not in client.outcomes:
            Transfer(client.flows, client, number).end(error)

    async def _submit_later(
        self, client: Client, message: pb.Transfer, putting: bool, fingerprint: int | None
    ) -> None:
        with client.budgets.queued_bytes.held(message.ByteSize()):
            await client.wait_for_room()
        if checking := self.submit(client, message, putting, fingerprint):
            await checking

    def restore_prepared(self, client: Client, request: pb.PrepareRequest) -> pb.PrepareResponse:
        """Too small a budget ends the client, whose starts would otherwise fail with no cause."""
        number, message = request.prepared, request.transfer
        try:
            what = request.put, _options_to_keep(message), self._decoding(message, request.put)
            self._prepared.restore(client, number, *what, request.ByteSize())
        except LimitExceeded as error:
            reason = LimitExceeded(f"its prepared transfers cannot be brought back: {error}")
            self._detach(client, reason)
            raise
        return pb.PrepareResponse(prepared=number)

    async def prepare(self, client: Client, request: pb.PrepareRequest) -> pb.PrepareResponse:
        options = _options_to_keep(message := request.transfer)
        with client.budgets.queued_bytes.held(request.ByteSize()):
            number = await self._prepared.prepare(
                client, request.put, options, self._decoding(message, request.put)
            )
        return pb.PrepareResponse(prepared=number)

    def _start_prepared(self, transfer: Transfer, message: pb.Transfer, putting: bool) -> None:
        if message.sources or message.destinations or message.HasField("piece"):
            raise InvalidRequest("prepared: cannot be combined with selections or a piece")
        prepared = self._prepared.find(transfer.client, message.prepared)
        if prepared.putting != putting:
            raise InvalidRequest(f"prepared: it was made for {'Get' if putting else 'Put'}")
        given, kept = _options(message), prepared.options
        timeout = given.timeout if message.HasField("timeout") else kept.timeout
        options = given._replace(
            timeout=timeout, priority=kept.priority, direct=kept.direct, transport=kept.transport
        )
        label = transfer.about.label
        transfer.about = replace(prepared.about, label=label) if label else prepared.about
        self._transfers.apply(transfer, options)
        self._prepared.start(transfer, prepared)

    def _decoding(self, message: pb.Transfer, putting: bool) -> Callable[[CheckBudget], _Sides]:
        """What decodes the caller's own side and the other, on any thread."""
        count, limit = len(message.sources), self._settings.max_parts
        if count != len(message.destinations):
            raise InvalidRequest(f"{count} sources, but {len(message.destinations)} destinations")
        if count > limit:
            raise LimitExceeded(f"{count} selections exceed max_parts ({limit})")

        def decode(budget: CheckBudget) -> _Sides:
            sources, destinations = decode_sides(message, self._settings, budget)
            return (sources, destinations) if putting else (destinations, sources)

        return decode

    def _start_selections(
        self, transfer: Transfer, message: pb.Transfer, putting: bool
    ) -> Awaitable[None] | None:
        decode = self._decoding(message, putting)
        try:
            sides = decode(CheckBudget())
        except TooLong:
            # The transfer must reach an end even if its caller hangs up.
            work = self._decode_in_thread(transfer, message, putting, decode)
            return asyncio.shield(self._poller.spawn(work))
        return self._transfers.start_selections(transfer, putting, *sides)

    async def _decode_in_thread(
        self,
        transfer: Transfer,
        message: pb.Transfer,
        putting: bool,
        decode: Callable[[CheckBudget], _Sides],
    ) -> None:
        try:
            sides = await self._transfers.check_in_thread(transfer, decode, message.ByteSize())
            transfer.raise_if_stopped()
            checking = self._transfers.start_selections(transfer, putting, *sides)
        except Exception as error:
            self._end_refused(transfer, message, refusal := as_error(error))
            raise again(refusal) from None
        if checking:
            await checking


def _check_retry(client: Client, number: int, fingerprint: int | None) -> None:
    """A retry moves nothing, and raises again if the transfer has failed."""
    if fingerprint is not None and fingerprint != client.fingerprints.get(number):
        raise InvalidRequest(f"id: {number} already names another transfer; use a new one")
    if number in client.outcomes and (error := client.outcomes[number].error):
        raise again(error)


def fingerprint_of(request: pb.PutRequest | pb.GetRequest) -> int:
    """Equal for a request and its retry, which may well have less time left."""
    transfer = request.transfer
    timeout = transfer.timeout if transfer.HasField("timeout") else None
    transfer.ClearField("timeout")
    fingerprint = hash((type(request), transfer.SerializeToString()))
    if timeout is not None:
        transfer.timeout = timeout
    return fingerprint


def _options(message: pb.Transfer) -> Options:
    timeout = message.timeout if message.HasField("timeout") else DEFAULT_TIMEOUT
    if not timeout > 0:
        raise InvalidRequest(f"timeout: must be positive seconds, not {timeout}")
    if (transport := message.transport) and transport not in TRANSPORTS:
        names = f"{', '.join(TRANSPORTS[:-1])} or {TRANSPORTS[-1]}"
        raise InvalidRequest(f"transport: {transport!r} is not {names}")
    return Options(
        timeout,
        checked_priority(message.priority),
        message.direct,
        transport,
        message.notify if message.HasField("notify") else None,
        message.after[:],
        [(signal.slot, signal.value) for signal in message.ready[:]],
        message.held,
    )


def _options_to_keep(message: pb.Transfer) -> Options:
    if message.HasField("piece") or message.prepared:
        raise InvalidRequest("transfer: Prepare takes sources and destinations")
    label = checked_label(message.label)
    return _options(message)._replace(
        notification=None, after=(), ready=(), held=False, label=label
    )


def checked_priority(priority: int) -> int:
    if priority not in WEIGHTS:
        raise InvalidRequest(f"priority: {priority} is unknown")
    return priority


def _piece(message: pb.Transfer) -> PieceRequest:
    if message.sources or message.destinations:
        raise InvalidRequest("piece: cannot be combined with selections")
    it = message.piece
    return it.length, it.region, it.part, it.offset, it.other_region, it.other_part, it.other_offset


def decode_sides(message: pb.Transfer, limits: Settings, budget: CheckBudget) -> _Sides:
    many = len(message.sources) > 1
    decoder = SelectionDecoder(limits, budget, many, message.skip_missing)
    sources, destinations = [], []
    for number, (source, destination) in enumerate(
        zip(message.sources[:], message.destinations[:], strict=False)
    ):
        try:
            sources.append(decoder.decode(source, "source"))
            destinations.append(decoder.decode(destination, "destination"))
        except InvalidRequest as error:
            raise InvalidRequest(f"selection {number}: {error}" if many else str(error)) from None
    return sources, destinations


class SelectionDecoder:
    """Decodes the selections of one request. If it has `many`, equal ones become one object."""

    def __init__(
        self, limits: Settings, budget: CheckBudget, many: bool, skips_missing: bool = False
    ) -> None:
        self._skips_missing = skips_missing
        self._max_pieces, self._budget, self._many = limits.max_pieces, budget, many
        self._selections: dict[bytes, Selection] = {}
        self._indices: dict[tuple[bytes, ...], Sequence[Term]] = {}

    def decode(self, message: memory_pb2.Selection, side: str) -> Selection:
        """`side` is what errors call it."""
        if len(message.index) > _MOST_TERMS:
            raise InvalidRequest(f"{side} index: more terms than any part has dimensions")
        terms = message.index[:]
        if not self._many:
            return self._selection(message, side, self._index(terms, side))
        whole = message.SerializeToString()
        self._budget.spend(3000 + 1000 * len(terms) + len(whole))
        if whole not in self._selections:
            key = tuple(term.SerializeToString() for term in terms)
            if key not in self._indices:
                self._indices[key] = self._index(terms, side)
            self._selections[whole] = self._selection(message, side, self._indices[key])
        return self._selections[whole]

    def _selection(
        self, message: memory_pb2.Selection, side: str, index: Sequence[Term]
    ) -> Selection:
        spans = None
        if message.HasField("spans"):
            if index:
                raise InvalidRequest(f"{side}: has both an index and spans")
            given = message.spans
            spans = Spans(
                self._integers(given.offsets, f"{side} offsets"),
                self._integers(given.lengths, f"{side} lengths"),
                self._integers(given.parts, f"{side} parts") if given.HasField("parts") else None,
            )
        part = message.part if message.HasField("part") else None
        return Selection(message.region, message.token, part, index, spans, self._skips_missing)

    def _index(self, messages: Iterable[memory_pb2.Index], side: str) -> list[Term]:
        terms: list[Term] = []
        for term in messages:
            kind = term.WhichOneof("kind")
            if kind == "at":
                terms.append(term.at)
            elif kind == "slice":
                terms.append(_slice(term.slice, side))
            elif kind == "ellipsis" and ... not in terms:
                terms.append(...)
            elif kind == "array" and not any(isinstance(it, Positions) for it in terms):
                terms.append(Positions(self._integers(term.array, f"{side} index")))
            else:
                problem = f"only one {kind} is allowed" if kind else "empty term"
                raise InvalidRequest(f"{side} index: {problem}")
        return terms

    def _integers(self, message: memory_pb2.Integers, what: str) -> Integers:
        if not (fields := message.ListFields()):
            return np.zeros(0, np.int64)
        packing, content = PACKED_DTYPES.get(fields[0][0].name), fields[0][1]
        count, rest = divmod(len(content), packing.itemsize if packing is not None else 1)
        if rest or len(fields) > 1:
            raise InvalidRequest(f"{what}: needs exactly one field, holding whole integers")
        if count > self._max_pieces:
            raise LimitExceeded(f"{what}: {count} entries exceed max_pieces ({self._max_pieces})")
        if packing is not None:
            self._budget.spend(count)
            return np.frombuffer(content, packing)
        self._budget.spend(100 * count)
        return _narrowest(np.fromiter(content, np.int64, count))


def _narrowest(values: Integers) -> Integers:
    """Small numbers stay small, in the kernel's tables and in an offer to another node."""
    least, most = values.min(), values.max()
    fitting = (
        it for it in PACKED_DTYPES.values() if np.iinfo(it).min <= least <= most <= np.iinfo(it).max
    )
    return values.astype(next(fitting), copy=False)


def _slice(bounds: memory_pb2.Slice, side: str) -> slice:
    step = bounds.step if bounds.HasField("step") else 1
    if step < 1:
        raise InvalidRequest(f"{side} index: a slice's step must be positive, not {step}")
    return slice(bounds.start, bounds.stop if bounds.HasField("stop") else None, step)
