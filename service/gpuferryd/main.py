"""Wire the daemon together, run it, and shut it down."""

import asyncio
import ctypes
import gc
import hashlib
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import uvloop

from gpuferry._shared import compact
from gpuferry._shared.gpu import driver as drivers
from gpuferry.errors import DeviceError, Error, Unavailable, Unsupported
from gpuferryd.api import peers
from gpuferryd.api.dispatch import Dispatch, NodeFacts
from gpuferryd.api.grpc.server import GrpcServer
from gpuferryd.api.kept.calls import KeptCalls, tell_name_ended
from gpuferryd.api.leases.calls import LeaseCalls, tell_owner
from gpuferryd.api.leases.frames import decode_handoff
from gpuferryd.api.local.ring.replays import Replays
from gpuferryd.api.local.ring.sharing import share_ring
from gpuferryd.api.local.run_dir import claimed
from gpuferryd.api.local.server import LocalServer
from gpuferryd.api.local.session import SessionCalls
from gpuferryd.api.offers import Offers
from gpuferryd.api.prepared.calls import PreparedCalls
from gpuferryd.api.restarts.calls import RestartCalls
from gpuferryd.config import loading
from gpuferryd.config.settings import (
    DEFAULT_TENANT,
    Settings,
    host_threads,
    join_address,
    split_address,
)
from gpuferryd.config.tls import Credentials
from gpuferryd.core.clients.node import Node
from gpuferryd.core.clients.tenant import Tenant, configured
from gpuferryd.core.leases.handoffs import Handoffs
from gpuferryd.core.leases.holders import Holders
from gpuferryd.core.leases.owners import LeaseOwners
from gpuferryd.core.memory.kept import KeptRegions
from gpuferryd.core.memory.mappings import Mappings
from gpuferryd.core.memory.registry import Registry
from gpuferryd.core.memory.tokens import NODE_DIGITS, Tokens
from gpuferryd.core.prepared.peer_plans import PeerPlans
from gpuferryd.core.prepared.prepared import release_all
from gpuferryd.core.prepared.transfers import PreparedTransfers
from gpuferryd.core.restarts.draining import hand_back
from gpuferryd.core.restarts.identities import Identities
from gpuferryd.core.restarts.owner_waits import OwnerWaits
from gpuferryd.core.restarts.tokens import LastingTokens
from gpuferryd.core.transfers.region_io import RegionIo
from gpuferryd.core.transfers.remote_regions import RemoteRegions
from gpuferryd.core.transfers.submission import Transfers
from gpuferryd.devices.file.device import Files
from gpuferryd.devices.gpu.device import GpuDevice
from gpuferryd.devices.host import HostDevice
from gpuferryd.devices.owner import Owners
from gpuferryd.runtime.checks import LongChecks
from gpuferryd.runtime.large_messages import LargeMessages
from gpuferryd.runtime.poller import Poller
from gpuferryd.telemetry import logs
from gpuferryd.telemetry.doctor import Doctor
from gpuferryd.telemetry.http import MetricsServer
from gpuferryd.telemetry.metrics import NodeCollector
from gpuferryd.telemetry.status import Status
from gpuferryd.transports.link.accepter import Accepter
from gpuferryd.transports.link.dialer import Dialer
from gpuferryd.transports.link.leases.holding import LinkHolds
from gpuferryd.transports.link.leases.owning import follow_holders
from gpuferryd.transports.link.link import LinkContext
from gpuferryd.transports.link.restarts.returns import Returns
from gpuferryd.transports.local.transport import LocalTransport
from gpuferryd.transports.rdma.fabric import RdmaFabric
from gpuferryd.transports.staging.windows import Staging
from gpuferryd.transports.tcp.fabric import TcpFabric

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 5
# Clients get this long to read their last outcomes and notifications.
_FLUSH_SECONDS = 2
# After a GPU is lost, probes get this long to see the failure before the process exits.
_LINGER_SECONDS = 1


def run() -> None:
    try:
        settings = loading.load(sys.argv[1:])
    except ValueError as error:
        print(f"gpuferryd: {error}", file=sys.stderr)
        sys.exit(2)
    log_writer = logs.set_up(settings)
    for limit in resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK:
        most = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (most, most))
    # Otherwise a long check on a thread would keep the loop from the GIL for 5 ms at a time, and
    # the loop would keep a socket's thread from it between each two records.
    sys.setswitchinterval(0.00002)
    _keep_freed_memory()
    try:
        uvloop.run(_serve_and_exit(settings, log_writer))
    except (OSError, Error) as error:
        log.critical("cannot start: %s", error)
        sys.exit(1)


def _keep_freed_memory() -> None:
    """Plans and copies make many short-lived arrays, and faulting in new pages for each is slow."""
    trim_threshold, mmap_threshold = -1, -3
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(mmap_threshold, 8 << 20)
    mallopt(trim_threshold, 16 << 20)


async def _serve_and_exit(settings: Settings, log_writer: logs.Writer) -> None:
    status = await _serve(settings, lambda: log_writer.dropped)
    logging.shutdown()
    os._exit(status)  # An orderly exit would wait for threads that may be stuck in a driver.


async def _serve(settings: Settings, dropped_lines: Callable[[], int]) -> int:
    loop = asyncio.get_running_loop()
    # libuv starts its threads at its first name look-up, and aborts the process if it cannot. So
    # that is done now, with a numeric look-up that needs no name server.
    await loop.getnameinfo(("127.0.0.1", 0), socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)
    stopping = asyncio.Event()
    lost: list[DeviceError] = []

    def on_lost(error: DeviceError) -> None:
        if not lost:
            log.critical("%s; exiting, since only a new process can use it again", error)
            lost.append(error)
            node.stop_transfers(error)
            stopping.set()

    async with AsyncExitStack() as stack:
        tenants = configured(settings)
        sockets = {it: stack.enter_context(claimed(it.run_dir)) for it in tenants.values()}
        listener = stack.enter_context(peers.bind(settings.listen)) if settings.listen else None
        tls, operator = _credentials(settings), tenants[DEFAULT_TENANT]

        # The runtime, and memory.
        poller = Poller(settings.spin_seconds)
        checks = LongChecks(poller)
        large_messages = LargeMessages(settings, checks)
        host = HostDevice(poller, host_threads(settings))
        gpus, no_gpu = _find_gpus(settings, poller, on_lost)
        tokens = Tokens(_advertised(settings, listener), _node_name(settings))
        registry = Registry(settings, poller, tokens, host, gpus, no_gpu, Mappings(poller))

        # Transports.
        staging, rdma = Staging(settings, poller, host), RdmaFabric(settings, poller)
        if settings.require_rdma and settings.allows_rdma and rdma.absent:
            raise Unsupported(f"require_rdma is set: {rdma.absent}")
        fabrics = rdma, TcpFabric(settings, poller, tls)  # The fastest first.
        names, room_for = (tokens.boot, tokens.address), staging.eager.room_for
        links = LinkContext(settings, poller, large_messages, tls, *names, fabrics, room_for, [])
        within_node, dialer = LocalTransport(settings, staging), Dialer(links, staging)

        # The core.
        remote_regions = RemoteRegions(settings, host, dialer)
        transfers = Transfers(settings, poller, checks, tokens, within_node, dialer, remote_regions)
        node = Node(settings, poller, tenants, registry, transfers)

        # The ways in.
        accepter = Accepter(links, partial(Offers, node, staging))
        report = Status(node, staging, dialer, accepter, rdma)
        facts = NodeFacts(report.status, Doctor(rdma, dialer).run, rdma.gpudirect)
        owners = Owners(registry, settings)
        dispatch = Dispatch(node, RegionIo(host), owners, dialer, large_messages, facts)
        session_calls: SessionCalls = {}
        _add_features(_Parts(node, dispatch, session_calls, links, dialer, report))
        if settings.eager_contexts:
            await asyncio.gather(*(gpu.start() for gpu in gpus))

        if settings.metrics:
            report.metrics_url = MetricsServer(
                settings.metrics,
                NodeCollector(node, partial(report.status, operator), dropped_lines),
                sick=lambda: str(lost[0]) if lost else "",
                unready=lambda: str(transfers.refusal or ""),
            ).url
        bound = [_bind(dispatch, session_calls, it, *paths) for it, paths in sockets.items()]
        servers = [server for _, server in bound]
        if settings.api_listen:
            servers.append(GrpcServer(dispatch, operator, on_this_machine=False))
            port = servers[-1].bind(settings.api_listen, tls.for_grpc_server() if tls else None)
            report.api_address = join_address(split_address(settings.api_listen)[0], port)
        for server in servers:
            await server.start()
            stack.push_async_callback(server.close)
        if listener:
            port_server = peers.PeerServer(
                listener,
                poller,
                large_messages,
                tokens,
                accepter,
                tls.for_grpc_server() if tls else None,
            )
            await port_server.start()
            stack.push_async_callback(port_server.close)
            log.info("other daemons reach this one at %s", tokens.address)
        _stop_when_asked(settings, stopping)
        node.serving_since = loop.time()
        for local, _ in bound:
            local.start()
            stack.callback(local.close)
        log.info("serving %s", ", ".join(str(tenant.run_dir) for tenant in tenants.values()))
        gc.freeze()  # Spares every later collection a walk through the imported modules.

        await stopping.wait()
        for server in servers:
            await server.fail_health()
        if not lost:
            log.info("draining for at most %g s", settings.drain_timeout)
            await node.drain(settings.drain_timeout, accepter.leave())
        reason = lost[0] if lost else Unavailable("the daemon has shut down")
        await asyncio.wait([loop.create_task(node.close(reason))], timeout=_CLOSE_SECONDS)
        flushing = [loop.create_task(local.flushed()) for local, _ in bound]
        await asyncio.wait(flushing, timeout=_FLUSH_SECONDS)
        if lost:
            await asyncio.sleep(_LINGER_SECONDS)
    return os.EX_SOFTWARE if lost else os.EX_OK


class _Parts(NamedTuple):
    """What features are plugged into."""

    node: Node
    dispatch: Dispatch
    session_calls: SessionCalls
    links: LinkContext
    dialer: Dialer
    report: Status


def _add_features(parts: _Parts) -> None:
    """All that a put or a get can do without. Nothing but this file imports these features."""
    leases = _add_leases(parts)
    restarts = _add_restarts(parts)
    prepared = _add_prepared(parts)
    kept = _add_kept_regions(parts)
    _add_ring(parts)
    _add_files(parts)
    # Where two features meet.
    replays = Replays(parts.node.poller, prepared.decode_frame)
    parts.dispatch.frame_kinds[compact.PREPARED] = replays.decode_frame
    restarts.restore_lease = leases.restore
    kept.once_named = restarts.once_named


def _add_leases(parts: _Parts) -> LeaseCalls:
    node, dispatch, _, links, dialer, report = parts
    tokens, transfers = node.registry.tokens, node.transfers
    link_holds, lease_owners = LinkHolds(dialer), LeaseOwners(tokens, transfers, tell_owner)
    tokens.guard = holders = Holders(node, link_holds)
    node.on_detach.append(holders.client_ended)
    links.on_link.extend([partial(link_holds.watch, holders.forget), partial(follow_holders, node)])
    leases = LeaseCalls(node, lease_owners, holders)
    dispatch.methods.update(lease=leases.lease, hold=leases.hold)
    dispatch.divert("wait", "lease", leases.wait)
    dispatch.divert("cancel", "lease", leases.cancel)
    hand_off = partial(decode_handoff, Handoffs(tokens, transfers))
    dispatch.frame_kinds.update({compact.UNOPENED: hand_off, compact.UNOPENED + 1: hand_off})
    dispatch.offered.leases = True
    report.client_counts["leases"] = lease_owners.count
    return leases


def _add_restarts(parts: _Parts) -> RestartCalls:
    node, dispatch, _, _, dialer, report = parts
    tokens, waits = node.registry.tokens, OwnerWaits(identities := Identities(node))
    tokens.issuers = lasting_tokens = LastingTokens(tokens, identities, waits)
    node.on_refusal.append(waits.refuse)
    node.on_drain.append(hand_back)
    dialer.gate = Returns(node.poller, waits, dialer.peer_at)
    restarts = RestartCalls(node, identities, waits, lasting_tokens)
    dispatch.on_attach, dispatch.methods["restore"] = restarts.identify, restarts.restore
    dispatch.offered.restores = True
    report.node_counts["awaiting_owners"] = partial(len, waits)
    report.tenant_counts["reconnects"] = lambda tenant: identities.reconnects[tenant]
    return restarts


def _add_prepared(parts: _Parts) -> PreparedCalls:
    node, dispatch = parts.node, parts.dispatch
    node.transfers.new_plan_store = partial(PeerPlans, node.settings)
    node.on_quiet.append(release_all)
    core = PreparedTransfers(node.poller, node.registry.tokens, node.transfers)
    prepared = PreparedCalls(node, core, dispatch.transfers)
    dispatch.methods.update(prepare=prepared.prepare, release=prepared.release)
    dispatch.transfers.start_numbered = prepared.start
    dispatch.frame_kinds[compact.PREPARED] = prepared.decode_frame
    dispatch.offered.prepares = True
    return prepared


def _add_kept_regions(parts: _Parts) -> KeptCalls:
    node, dispatch = parts.node, parts.dispatch
    kept = KeptCalls(node, KeptRegions(node.poller, node.registry, tell_name_ended))
    dispatch.methods.update(keep=kept.keep, kept=kept.kept, drop=kept.drop, regions=kept.regions)
    dispatch.fetch, dispatch.offered.keeps = kept.descriptors, True
    return kept


def _add_ring(parts: _Parts) -> None:
    parts.session_calls["share_ring"] = partial(share_ring, parts.node)
    parts.dispatch.offered.takes_ring = True


def _add_files(parts: _Parts) -> None:
    node, registry = parts.node, parts.node.registry
    threads = node.settings.host_threads
    registry.storage = Files(node.poller, registry.host, registry.mappings, threads)
    parts.dispatch.offered.files = True


def _bind(
    dispatch: Dispatch, calls: SessionCalls, tenant: Tenant, local: Path, grpc: Path
) -> tuple[LocalServer, GrpcServer]:
    # With a chmod afterwards, anybody could connect in between.
    umask = os.umask(0o777 & ~tenant.socket_mode)
    servers = LocalServer(dispatch, calls, local, tenant), GrpcServer(dispatch, tenant, True)
    servers[1].bind(f"unix:{quote(str(grpc))}")
    os.umask(umask)
    return servers


def _find_gpus(
    settings: Settings, poller: Poller, on_lost: Callable[[DeviceError], None]
) -> tuple[list[GpuDevice], str]:
    try:
        driver = drivers.load()
    except Unsupported as error:
        # GPUs are looked for only once, so it takes a new process to find a driver that is late.
        if settings.require_gpus:
            raise Unsupported(f"require_gpus is set: {error}") from None
        log.info("serving host memory only: %s", error)
        return [], str(error)
    for gpu in driver.gpus:
        log.info("found %s (%s)", gpu.uuid, gpu.name)
    return [GpuDevice(driver, gpu, settings, poller, on_lost) for gpu in driver.gpus], ""


def _credentials(settings: Settings) -> Credentials | None:
    if settings.tls_cert and settings.tls_key and settings.tls_ca:
        return Credentials(settings.tls_cert, settings.tls_key, settings.tls_ca)
    return None


def _advertised(settings: Settings, listener: socket.socket | None) -> str:
    if listener is None:
        return ""
    host, port = split_address(settings.advertise or settings.listen)
    return join_address(host, port or listener.getsockname()[1])


def _node_name(settings: Settings) -> str:
    """Tells a token of our predecessor from one of another daemon, if neither has an address."""
    machine = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    return hashlib.sha256(machine + bytes(settings.run_dir.resolve())).hexdigest()[:NODE_DIGITS]


def _stop_when_asked(settings: Settings, stopping: asyncio.Event) -> None:
    loop = asyncio.get_running_loop()
    for number in signal.SIGTERM, signal.SIGINT:
        loop.add_signal_handler(number, stopping.set)

    def check_stdin() -> None:
        if not os.read(0, 4096):
            loop.remove_reader(0)
            stopping.set()

    if settings.exit_with_stdin:
        loop.add_reader(0, check_stdin)
