"""The calls that make leases and bring them back, and those of Wait and Cancel that name one."""

from collections.abc import Awaitable

from gpuferry import errors
from gpuferry.errors import InvalidRequest
from gpuferry.v1 import ferry_pb2 as pb
from gpuferryd.api.durations import seconds_in
from gpuferryd.api.transfers import SelectionDecoder
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.node import Node
from gpuferryd.core.leases.lease import LeaseTerms
from gpuferryd.core.leases.owners import checked
from gpuferryd.core.memory.tokens import is_lease
from gpuferryd.runtime.checks import CheckBudget, TooLong


class LeaseCalls:
    """As `Dispatch` wants them. It owns no state."""

    def __init__(self, node: Node) -> None:
        self._node, self._leases = node, node.leases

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
        terms = self._decode(request, budget)
        shape = client.region(terms.selection.region).own.shape
        return self._leases.checked_quickly(shape, terms) or checked(shape, terms, budget)

    def _decode(self, request: pb.LeaseRequest, budget: CheckBudget) -> LeaseTerms:
        if not request.id:
            raise InvalidRequest("id: must not be 0")
        if request.selection.token:
            raise InvalidRequest("selection: must be of the caller's own region, not of a token")
        count = request.transfers if request.HasField("transfers") else 1
        if not count or not (timeout := seconds_in(request, "timeout", 60)):
            raise InvalidRequest(f"{'timeout' if count else 'transfers'}: must not be 0")
        decoder = SelectionDecoder(self._node.settings, budget, False)
        selection = decoder.decode(request.selection, "selection")
        return LeaseTerms(selection, request.write, count, timeout)

    def hold(self, client: Client, request: pb.HoldRequest) -> None:
        if not is_lease(token := request.token):
            raise InvalidRequest("token: it is no lease's")
        holders = self._node.transfers.holders
        # What it had delivered before the restart is not known, so closing must not fail the lease.
        holders.hold(client, token).has_delivered = True
        if request.HasField("error"):
            holders.fail(client, token, errors.decode(request.error))

    async def outcome(self, client: Client, number: int) -> pb.Outcome:
        error = await self._leases.ended(client, number)
        return pb.Outcome(id=number, error=errors.encode(error) if error else None)

    def cancel(self, client: Client, number: int) -> Awaitable[None] | None:
        async def once_quiet(ending: Awaitable[object]) -> None:
            await ending

        ending = self._leases.cancel(client, number)
        return once_quiet(ending) if ending else None
