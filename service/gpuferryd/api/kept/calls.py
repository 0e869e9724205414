"""The calls that give memory a name, take it by that name, and drop the name."""

import math
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeAlias, TypeVar

from gpuferry.errors import InvalidRequest, NotFound
from gpuferry.v1 import ferry_pb2 as pb
from gpuferryd.api.durations import seconds_in
from gpuferryd.api.kept.listing import list_regions
from gpuferryd.api.news import News
from gpuferryd.api.regions import decode_handle, encode_parts
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.node import Node
from gpuferryd.core.memory.device import Gpu
from gpuferryd.core.memory.kept import MOST_MEMORIES, KeptRegions
from gpuferryd.runtime.checks import CheckBudget

T = TypeVar("T")
_OnceNamed: TypeAlias = Callable[[Client, Callable[[], bool], Callable[[], Any]], Any]


class KeptCalls:
    """Keep, Kept, Drop and Regions, as `Dispatch` wants them. It owns no state."""

    def __init__(self, node: Node, kept: KeptRegions) -> None:
        self._node, self._kept = node, kept
        #: Takes a client, whether a name exists, and what uses it. It may wait for the name first.
        self.once_named: _OnceNamed = lambda client, is_named, use: use()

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
        if not (names := self._kept.names_of.get(client.region(number))):
            raise InvalidRequest(f"region: {number} is not over kept memory")
        return [memory.descriptor for memory in names[0].shared]

    def drop(self, client: Client, request: pb.DropRequest) -> Awaitable[None] | None:
        client.check_alive()
        drop = partial(self._kept.drop, client.tenant, request.name)
        return self._once_known(client, request.name, drop)

    def regions(self, client: Client, _: pb.RegionsRequest) -> pb.RegionsResponse:
        return list_regions(self._node, self._kept, client.tenant)

    def _once_known(self, client: Client, name: str, use: Callable[[], T]) -> T | Awaitable[T]:
        key, names = (client.tenant, name), self._kept.by_name
        result: T | Awaitable[T] = self.once_named(client, lambda: key in names, use)
        return result


def tell_name_ended(holder: Client, serial: int) -> None:
    if isinstance(news := holder.outbox, News):
        news.next_message().ended_names.append(serial)
        news.flush()  # At once, so that it holds even if the daemon is killed next.
