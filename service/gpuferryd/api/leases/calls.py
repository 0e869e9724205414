"""The calls that make leases and bring them back, and those of Wait and Cancel that name one."""

from collections.abc import Awaitable
from contextlib import suppress

from gpuferry import errors
from gpuferry._shared.array_spec import MOST_TERMS
from gpuferry._shared.compact import PACKED_WIDTHS
from gpuferry._shared.tokens import is_lease
from gpuferry.errors import Error, InvalidRequest
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1 import memory_pb2
from gpuferryd.api.durations import seconds_in, within
from gpuferryd.api.news import News
from gpuferryd.api.selections import SelectionDecoder
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.node import Node
from gpuferryd.core.leases.holders import Holders
from gpuferryd.core.leases.lease import LeaseTerms
from gpuferryd.core.leases.owners import LeaseOwners, checked
from gpuferryd.core.planning.indexed import FEW_INDICES, Indexed
from gpuferryd.runtime.checks import CheckBudget, TooLong

_ALL = memory_pb2.Index(slice=memory_pb2.Slice(start=0))


class LeaseCalls:
    """As `Dispatch` wants them. It owns no state."""

    def __init__(self, node: Node, owners: LeaseOwners, holders: Holders) -> None:
        self._node, self._leases, self._holders = node, owners, holders

    def lease(
        self, client: Client, request: pb.LeaseRequest
    ) -> pb.LeaseResponse | Awaitable[pb.LeaseResponse]:
        try:
            return self._grant(client, request, self._terms(client, request, CheckBudget()))
        except TooLong:
            return self._grant_after_long_check(client, request)

    async def _grant_after_long_check(
        self, client: Client, request: pb.LeaseRequest
    ) -> pb.LeaseResponse:
        shape = client.region(request.selection.region).own.shape

        def check(budget: CheckBudget) -> LeaseTerms:
            return checked(shape, self._decode(request, budget), budget)

        with client.stoppable_call() as call:
            terms = await self._node.transfers.check_in_thread(call, check, request.ByteSize())
        return self._grant(client, request, terms)

    def _grant(self, client: Client, it: pb.LeaseRequest, terms: LeaseTerms) -> pb.LeaseResponse:
        return pb.LeaseResponse(token=self._leases.grant(client, it.id, terms, it.nonce))

    def restore(self, client: Client, it: pb.RestoredToken, budget: CheckBudget) -> None:
        terms = self._terms(client, it.lease, budget)
        self._leases.grant(client, it.lease.id, terms, it.lease.nonce, it.token)

    def _terms(self, client: Client, request: pb.LeaseRequest, budget: CheckBudget) -> LeaseTerms:
        limits, message = _limits_in(request), request.selection
        shape = client.region(message.region).own.shape
        blocks = _few_blocks_in(message)
        if terms := blocks and self._leases.checked_quickly(shape, blocks, *limits):
            return terms
        return checked(shape, self._decode(request, budget), budget)

    def _decode(self, request: pb.LeaseRequest, budget: CheckBudget) -> LeaseTerms:
        decoder = SelectionDecoder(self._node.settings, budget, False)
        return LeaseTerms(decoder.decode(request.selection, "selection"), *_limits_in(request))

    def hold(self, client: Client, request: pb.HoldRequest) -> None:
        if not is_lease(token := request.token):
            raise InvalidRequest("token: it is no lease's")
        self._holders.resume(client, token)
        if request.HasField("error"):
            self._holders.fail(client, token, errors.decode(request.error))

    async def wait(self, client: Client, request: pb.WaitRequest) -> pb.WaitResponse:
        with suppress(TimeoutError):
            async with within(request):
                error = await self._leases.ended(client, request.lease)
                failure = errors.encode(error) if error else None
                return pb.WaitResponse(outcome=pb.Outcome(id=request.lease, error=failure))
        return pb.WaitResponse()

    def cancel(self, client: Client, request: pb.CancelRequest) -> Awaitable[None] | None:
        async def once_quiet(ending: Awaitable[object]) -> None:
            await ending

        ending = self._leases.cancel(client, request.lease)
        return once_quiet(ending) if ending else None


def tell_owner(
    client: Client, number: int, succeeded: int, ended: bool, error: Error | None
) -> None:
    """One of its leases has ended, or has had another success."""
    if isinstance(news := client.outbox, News) and news.pushes:
        failure = errors.encode(error) if error else None
        news.next_message().leases.add(id=number, succeeded=succeeded, ended=ended, error=failure)
        news.flush()  # At once, so that it is there before the sender learns of success.


def _limits_in(request: pb.LeaseRequest) -> tuple[bool, int, float]:
    """Whether it is to write, for how many transfers, and for how long."""
    if not request.id:
        raise InvalidRequest("id: must not be 0")
    if request.selection.token:
        raise InvalidRequest("selection: must be of the caller's own region, not of a token")
    count = request.transfers if request.HasField("transfers") else 1
    if not count or not (timeout := seconds_in(request, "timeout", 60)):
        raise InvalidRequest(f"{'timeout' if count else 'transfers'}: must not be 0")
    return request.write, count, timeout


def _few_blocks_in(message: memory_pb2.Selection) -> Indexed | None:
    """The usual selection, decoded without NumPy. None for any other."""
    if message.HasField("spans") or not 0 < len(message.index) <= MOST_TERMS + 1:
        return None
    *terms, last = message.index[:]
    form = [message.part if message.HasField("part") else -1]
    for term in terms:
        if term.HasField("at") and term.at >= 0:
            form.append(term.at)
        elif term == _ALL:
            form.append(-1)
        else:
            return None
    if len(fields := last.array.ListFields()) != 1:
        return None
    width, indices = PACKED_WIDTHS.get(fields[0][0].name), fields[0][1]
    if not width or len(indices) % width or len(indices) > FEW_INDICES * width:
        return None
    return Indexed(message.region, "", tuple(form), indices, width)
