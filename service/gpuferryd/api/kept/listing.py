"""The call that lists kept and open regions."""

import heapq
import math
import time
from collections.abc import Iterable

from gpuferry.v1 import ferry_pb2 as pb
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.node import Node
from gpuferryd.core.clients.tenant import Tenant
from gpuferryd.core.memory.kept import Kept, KeptRegions
from gpuferryd.core.memory.regions import RegionShape

_MOST_LISTED = 4096


def list_regions(node: Node, kept_regions: KeptRegions, viewer: Tenant) -> pb.RegionsResponse:
    sees, names = viewer.sees, kept_regions.by_name
    kept = [it for it in names.values() if sees(it.tenant)]
    named = {region for it in kept for region in it.holders}
    owners = (it for it in node.clients.values() if sees(it.tenant))
    others = [
        (it, region) for it in owners for region in it.regions.values() if region not in named
    ]
    answer = pb.RegionsResponse(omitted=max(0, len(kept) + len(others) - _MOST_LISTED))
    answer.regions.extend(map(_kept_status, heapq.nsmallest(_MOST_LISTED, kept, _by_name)))
    room, now = _MOST_LISTED - len(answer.regions), time.monotonic()
    for owner, region in heapq.nlargest(room, others, lambda it: it[1].own.shape.summary[0]):
        status = _region_status(owner.tenant, region.own.shape, [owner], now - region.opened)
        answer.regions.append(status)
    return answer


def _by_name(kept: Kept) -> tuple[str, str]:
    return kept.tenant.name, kept.name


def _kept_status(kept: Kept) -> pb.RegionStatus:
    age = max(0, time.time_ns() - kept.serial) / 1e9
    status = _region_status(kept.tenant, kept.shape, dict.fromkeys(kept.holders.values()), age)
    status.name = kept.name
    if kept.expires < math.inf:
        status.expires_in = max(0.0, kept.expires - time.monotonic())
    return status


def _region_status(
    tenant: Tenant, shape: RegionShape, holders: Iterable[Client], age: float
) -> pb.RegionStatus:
    nbytes, devices = shape.summary
    return pb.RegionStatus(
        tenant=tenant.name,
        nbytes=nbytes,
        parts=len(shape.parts),
        devices=devices,
        holders=[client.name for client in holders],
        age=age,
    )
