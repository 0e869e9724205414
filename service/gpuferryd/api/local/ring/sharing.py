"""The call by which a client shares its ring."""

import asyncio
from collections.abc import Awaitable
from contextlib import ExitStack
from functools import partial

from gpuferry._shared import ring
from gpuferry.errors import InvalidRequest, Unsupported
from gpuferry.v1 import local_pb2 as pb
from gpuferryd.api.local.ring.early import EarlyLaunches
from gpuferryd.api.local.ring.ring import Ring
from gpuferryd.api.local.session import Session
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.node import Node


def share_ring(
    node: Node, session: Session, client: Client, request: pb.ShareRingRequest
) -> Awaitable[pb.Done]:
    """One of `SessionCalls`, once it has the `node`."""
    return asyncio.shield(node.poller.spawn(_open(node, session, client, request.bundle)))


async def _open(node: Node, session: Session, client: Client, bundle: int) -> pb.Done:
    with ExitStack() as stack:
        descriptors = client.take_bundle(bundle, stack)
        if not ring.SUPPORTED:
            raise Unsupported("ring: it needs an x86-64 processor")
        async with node.registry.fixed_mapping(client, descriptors, ring.SIZE) as (memory, held):
            if session.connection.bypass:
                raise InvalidRequest("ring: a client has only one")
            client.check_alive()
            early = EarlyLaunches(node.transfers, client, session.news)
            gpus = node.registry.gpus
            session.open_bypass(partial(Ring, memory, node.poller, node.settings, gpus, early))
            held.callback(session.connection.close_bypass)
    return pb.Done()
