"""The calls that give memory a name, take it by that name, and drop the name."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from gpuferry.errors import InvalidRequest, NotFound
from gpuferry.v1 import ferry_pb2 as pb
from gpuferryd.api.durations import seconds_in
from gpuferryd.api.regions import decode_handle, encode_parts
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.node import Node
from gpuferryd.core.memory.device import Gpu
from gpuferryd.core.memory.kept import MOST_MEMORIES
from gpuferryd.runtime.checks import CheckBudget

T = TypeVar("T")

# For so long after a restart, a name's holder may be a little behind whoever asks for that name.
_RETURNING_SECONDS, _RETURNING_PERIOD = 5, 0.02


class KeptCalls:
    """Keep, Kept and Drop, as `Dispatch` wants them. It owns no state."""

    def __init__(self, node: Node) -> None:
        self._node, self._kept = node, node.kept

    def keep(self, client: Client, request: pb.KeepRequest) -> pb.KeepResponse:
        with ExitStack() as stack:
            descriptors, memories = client.take_bundle(request.bundle, stack), request.memories
            if len(memories) > MOST_MEMORIES or any(len(it.cuda_vmm.chunks) > 1 for it in memories):
                raise InvalidRequest(f"memories: at most {MOST_MEMORIES}, of one chunk each")
            handles = [decode_handle(memory, descriptors, CheckBudget()) for memory in memories]
            region, ttl = client.region(request.region), seconds_in(request, "ttl")
            serial = self._kept.keep(client, region, request.name, ttl, handles, request.serial)
        return pb.KeepResponse(serial=serial)

    def kept(
        self, client: Client, request: pb.KeptRequest
    ) -> pb.KeptResponse | Awaitable[pb.KeptResponse]:
        return self._once_known(client, request.name, partial(self._take, client, request.name))

    def _take(self, client: Client, name: str) -> pb.KeptResponse:
        self._node.transfers.check_open()
        kept = self._kept.find(client.tenant, name)
        answer = pb.KeptResponse(region=self._kept.take(client, kept).number, serial=kept.serial)
        if kept.ttl < math.inf:
            answer.ttl = kept.ttl
        positions = {it.mapping: position for position, it in enumerate(kept.shared)}
        for part, encoded in zip(kept.shape.parts, encode_parts(kept.shape), strict=True):
            placement = answer.placements.add(part=encoded)
            if part.mapping and part.mapping in positions:
                placement.memory = positions[part.mapping]
                placement.offset = part.address - part.mapping.address
        for mapping, _, identity in kept.shared:
            gpu = mapping.device.name if isinstance(mapping.device, Gpu) else ""
            answer.memories.add(gpu=gpu, size=mapping.size, identity=identity)
        return answer

    def descriptors(self, secret: str, number: int) -> list[int]:
        """Of a region that Kept has made. They stay ours."""
        if not (client := self._node.clients.get(secret)):
            raise NotFound("fetch: that client has ended, or never attached")
        if not (names := client.region(number).kept):
            raise InvalidRequest(f"region: {number} is not over kept memory")
        return [memory.descriptor for memory in names[0].shared]

    def drop(self, client: Client, request: pb.DropRequest) -> Awaitable[None] | None:
        client.check_alive()
        drop = partial(self._kept.drop, client.tenant, request.name)
        return self._once_known(client, request.name, drop)

    def _once_known(self, client: Client, name: str, use: Callable[[], T]) -> T | Awaitable[T]:
        """A client that has just come back may ask for a name before its holder has."""
        loop, identities = self._node.poller.loop, self._node.registry.tokens.identities

        def may_yet_come() -> bool:
            recent = loop.time() < identities.serving_since + _RETURNING_SECONDS
            return recent and (client.tenant, name) not in self._kept.by_name

        async def wait_and_use() -> T:
            with client.stoppable_call() as call:
                # If the caller's time is up, the answer is that nothing is kept.
                until, call.longest_owner_wait = loop.time() + call.longest_owner_wait, math.inf
                with self._node.transfers.owner_waits.waiting(call, lambda: "name: it is not back"):
                    while may_yet_come() and loop.time() < until:
                        pause = asyncio.create_task(asyncio.sleep(_RETURNING_PERIOD))
                        await call.unless_stopped(pause)
            return use()

        has_returned = client.identity and client.identity.has_returned
        return wait_and_use() if has_returned and may_yet_come() else use()
