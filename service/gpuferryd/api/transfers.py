"""Decode a put or a get, and hand it to the core."""

import asyncio
from collections.abc import Awaitable, Callable

from gpuferry._shared.defaults import DEFAULT_TIMEOUT
from gpuferry.errors import Error, InvalidRequest, LimitExceeded, Unsupported, again
from gpuferry.v1 import ferry_pb2 as pb
from gpuferryd.api.selections import SelectionDecoder
from gpuferryd.config.settings import TRANSPORTS, Settings
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.node import Node
from gpuferryd.core.planning.selection import Selection
from gpuferryd.core.transfers.about import About, checked_label
from gpuferryd.core.transfers.request import WEIGHTS, Options, PieceRequest
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.checks import CheckBudget, TooLong
from gpuferryd.runtime.failures import as_error

# The loop reads the tokens of so many selections of a refused request, which may have millions.
_MOST_TOKENS_TOLD = 1024

#: The selections of a request's two sides.
_Sides = tuple[list[Selection], list[Selection]]


class TransferCalls:
    """Put and Get, for every carrier. A refusal is raised, and is a transfer's outcome."""

    def __init__(self, node: Node) -> None:
        self._settings, self._poller = node.settings, node.poller
        self._transfers, self._tokens = node.transfers, node.registry.tokens
        self._max_in_flight = node.settings.max_in_flight
        #: Starts a transfer whose request gives a number in place of its sides, or raises.
        self.start_numbered: Callable[[Transfer, pb.Transfer, bool], None] = _refuse_numbered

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
                self.start_numbered(transfer, message, putting)
                return None
            self._transfers.apply(transfer, options_in(message))
            if not message.HasField("piece"):
                return self._start_selections(transfer, message, putting)
            self._transfers.start_piece(transfer, putting, _piece(message), message.piece.token)
        except Exception as error:
            self._end_refused(transfer, message, as_error(error))
            raise
        return None

    def _end_refused(self, transfer: Transfer, message: pb.Transfer, error: Error) -> None:
        """A request that cannot be decoded has not reached the guard, so that is told here."""
        transfer.end(error)
        theirs = message.destinations if transfer.about.putting else message.sources
        tokens = message.piece.token, *(it.token for it in theirs[:_MOST_TOKENS_TOLD])
        self._tokens.guard.refused(transfer.client, tokens, error)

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

    def decoding(self, message: pb.Transfer, putting: bool) -> Callable[[CheckBudget], _Sides]:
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
        decode = self.decoding(message, putting)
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


def _refuse_numbered(transfer: Transfer, message: pb.Transfer, putting: bool) -> None:
    raise Unsupported("prepared: this daemon prepares no transfers")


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


def options_in(message: pb.Transfer) -> Options:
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
