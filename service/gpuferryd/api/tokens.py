"""The calls that make, end and use tokens."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from gpuferry.v1 import ferry_pb2 as pb
from gpuferryd.api.durations import seconds_in
from gpuferryd.api.regions import encode_access
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.node import Node
from gpuferryd.core.memory.tokens import Rights
from gpuferryd.core.transfers.not_yet import NotYet, once_known
from gpuferryd.transports.link.dialer import Dialer

T = TypeVar("T")


class TokenCalls:
    """Share, Revoke, Open and Notify, as `Dispatch` wants them. It owns no state."""

    def __init__(self, node: Node, dialer: Dialer) -> None:
        self._dialer = dialer
        self._tokens, self._transfers = node.registry.tokens, node.transfers

    def share(self, client: Client, request: pb.ShareRequest) -> pb.ShareResponse:
        region, budget = client.region(request.region), client.budgets.tokens
        token = self._tokens.share(region, budget, rights_in(request), client.naming)
        return pb.ShareResponse(token=token)

    def revoke(self, client: Client, request: pb.RevokeRequest) -> Awaitable[None] | None:
        return self._tokens.revoke(client.region(request.region), request.token, client.naming)

    def open(
        self, client: Client, request: pb.OpenRequest
    ) -> pb.OpenResponse | Awaitable[pb.OpenResponse]:
        if self._tokens.guard.covers(token := request.token):
            self._tokens.guard.opened(client, token)
        if address := self._transfers.remote_address(client, token):
            return self._open_remote(client, address, token)
        return self._now_or_later(client, lambda: encode_access(self._tokens.find(token)))

    async def _open_remote(self, client: Client, address: str, token: str) -> pb.OpenResponse:
        self._refuse_if_it_can_ask_again(client)
        with client.stoppable_call() as call:
            answer = await self._dialer.describe(call, address, token)
        regions = self._transfers.remote_regions
        if not regions.known(client, token):
            regions.remember(client, token, self._dialer.parts_in(answer))
        return answer.region

    def notify(self, client: Client, request: pb.NotifyRequest) -> Awaitable[None] | None:
        if address := self._transfers.remote_address(client, request.token):
            return self._notify_remote(client, address, request)
        return self._now_or_later(client, partial(self._notify_here, request))

    def _notify_here(self, request: pb.NotifyRequest) -> None:
        self._tokens.find(request.token).notify(request.payload)

    async def _notify_remote(self, client: Client, address: str, request: pb.NotifyRequest) -> None:
        self._refuse_if_it_can_ask_again(client)
        with client.stoppable_call() as call:
            await self._dialer.notify(call, address, request)

    def _refuse_if_it_can_ask_again(self, client: Client) -> None:
        """A call that began during a drain might be cut off at its end."""
        if client.resubmits:
            self._transfers.check_open()

    def _now_or_later(self, client: Client, use_token: Callable[[], T]) -> T | Awaitable[T]:
        async def later() -> T:
            with client.stoppable_call() as call:
                return await once_known(call, use_token)

        try:
            return use_token()
        except NotYet:
            return later()


def rights_in(request: pb.ShareRequest) -> Rights:
    return Rights(request.read, request.write, seconds_in(request, "ttl"), request.nonce)
