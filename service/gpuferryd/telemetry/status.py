"""The state of the whole daemon, for Status and for metrics."""

import importlib.metadata
import os
from collections import defaultdict
from collections.abc import Callable
from time import monotonic, perf_counter
from typing import Any

from gpuferry.v1 import ferry_pb2 as pb
from gpuferryd.config.settings import DEFAULT_TENANT
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.node import Node
from gpuferryd.core.clients.tenant import Tenant
from gpuferryd.core.memory.device import GpuState
from gpuferryd.core.transfers.about import ClientRecord
from gpuferryd.transports.link.accepter import Accepter
from gpuferryd.transports.link.dialer import Dialer
from gpuferryd.transports.rdma.fabric import RdmaFabric
from gpuferryd.transports.staging.windows import Staging

_SUMMED = "regions", "tokens", "transfers", "mapped_bytes", "leases"


class Status:
    """Reads the other parts of the daemon on request. It keeps nothing of its own."""

    def __init__(
        self, node: Node, staging: Staging, dialer: Dialer, accepter: Accepter, rdma: RdmaFabric
    ) -> None:
        self._rdma = rdma
        self._node, self._staging, self._dialer, self._accepter = node, staging, dialer, accepter
        self._version, self._started = importlib.metadata.version("gpuferry"), monotonic()
        self.metrics_url = self.api_address = ""
        #: What features count for the node, a tenant and a client, by the name of its field.
        self.node_counts: dict[str, Callable[[], Any]] = {}
        self.tenant_counts: dict[str, Callable[[Tenant], Any]] = {}
        self.client_counts: dict[str, Callable[[Client], Any]] = {}

    def status(self, viewer: Tenant) -> pb.StatusResponse:
        node, registry, dialer = self._node, self._node.registry, self._dialer
        gpus = {gpu.name: gpu.state() for gpu in registry.gpus}
        # By owner, of the transfers that other nodes have started.
        ages, now = defaultdict[ClientRecord, list[float]](list), perf_counter()
        for transfer in node.running_transfers():
            if owner := transfer.about.owner:
                ages[owner].append(now - transfer.began)
        clients = [
            pb.ClientStatus(
                number=client.number,
                name=client.name,
                tenant=client.tenant.name,
                regions=len(client.regions),
                tokens=client.budgets.tokens.used,
                transfers=len(client.transfers),
                mapped_bytes=client.budgets.mapped_bytes.used + client.budgets.allocated_bytes.used,
                moved_bytes=client.moved,
                served_bytes=client.record.served_bytes,
                serving=len(ages[client.record]),
                serving_seconds=max(ages[client.record], default=0),
                served_errors=client.record.served_errors,
                **{field: count(client) for field, count in self.client_counts.items()},
            )
            for client in node.clients.values()
            if viewer.sees(client.tenant)
        ]
        tenants = filter(viewer.sees, node.tenants.values())
        return pb.StatusResponse(
            version=self._version,
            gpus=[_gpu(uuid, state) for uuid, state in gpus.items()],
            no_gpu_reason=registry.no_gpu,
            clients=clients,
            mappings=len(registry.mappings),
            metrics_url=self.metrics_url,
            api_address=self.api_address,
            address=registry.tokens.address,
            pid=os.getpid(),
            tenants=[_tenant(it, clients, self.tenant_counts) for it in tenants],
            nics=self._rdma.status(),
            no_rdma_reason=self._rdma.absent,
            links=self._links() if viewer.name == DEFAULT_TENANT else (),
            link_failures=dialer.failures + self._accepter.failures,
            staging=self._staging.status(),
            pinned_bytes=sum(state.pinned_bytes for state in gpus.values()),
            uptime=monotonic() - self._started,
            draining=node.transfers.refusal is not None,
            **{field: count() for field, count in self.node_counts.items()},
        )

    def _links(self) -> list[pb.LinkStatus]:
        dialled = [peer.link for peer in self._dialer.peers.values() if peer.link]
        return [
            pb.LinkStatus(
                peer=link.name,
                dialled=link.dialled,
                transfers=len(link.exchanges),
                no_rdma_reason=link.unavailable.get("rdma", ""),
            )
            for link in (*dialled, *self._accepter.links.values())
        ]


def _gpu(uuid: str, state: GpuState) -> pb.GpuStatus:
    model, active, streams, events, _ = state
    return pb.GpuStatus(uuid=uuid, name=model, active=active, streams=streams, events=events)


def _tenant(
    tenant: Tenant, clients: list[pb.ClientStatus], counts: dict[str, Callable[[Tenant], Any]]
) -> pb.TenantStatus:
    own = [client for client in clients if client.tenant == tenant.name]
    kept = tenant.kept_budgets
    status = pb.TenantStatus(
        name=tenant.name,
        weight=tenant.weight,
        clients=len(own),
        moved_bytes=tenant.counters.nbytes,
        served_bytes=tenant.served.nbytes,
        errors=tenant.counters.errors.total(),
        **{field: count(tenant) for field, count in counts.items()},
        kept_regions=kept.regions.used,
        kept_bytes=kept.mapped_bytes.used + kept.allocated_bytes.used,
        fallbacks=tenant.counters.fallbacks + tenant.served.fallbacks,
    )
    for field in _SUMMED:
        setattr(status, field, sum(getattr(client, field) for client in own))
    return status
