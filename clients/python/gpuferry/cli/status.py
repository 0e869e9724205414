"""Show a daemon's status, once for `gpuferry status` and live for `gpuferry top`."""

import time
from collections.abc import Iterable, Iterator

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.live import Live
from rich.table import Table
from rich.text import Text

from gpuferry._shared.target import await_default_target
from gpuferry._shared.text import printable
from gpuferry.v1.ferry_pb2 import ClientStatus, StatusResponse


def fetch(target: str | None) -> StatusResponse:
    # The public client would have to attach, which a daemon that is draining or full refuses.
    # The import is here because gRPC is slow to load, and the other commands do not need it.
    from gpuferry._session.carriers.grpc import status_of

    return status_of(target or await_default_target(timeout=0), timeout=10)


def table(headings: str, rows: Iterable[Iterable[object]]) -> Table:
    """A table with comma-separated `headings`. Cells are shown as they are, never as markup."""
    made = Table(box=None, pad_edge=False)
    for heading in headings.split(","):
        made.add_column(heading, overflow="fold")
    for row in rows:
        made.add_row(*(Text(printable(str(cell))) for cell in row))
    return made


def shown(now: StatusResponse, before: StatusResponse | None = None) -> Group:
    """Lay out a status for the terminal. Given an earlier one, show bytes moved as rates."""
    sections = (part for it in _sections(now, before) for part in (Text(), it))
    state = "draining" if now.draining else f"up for {now.uptime:.0f} s"
    listening = f"at {now.address}" if now.address else "not listening for peers"
    return Group(
        Text(printable(f"gpuferryd {now.version}, pid {now.pid}, {state}, {listening}")), *sections
    )


def _sections(now: StatusResponse, before: StatusResponse | None) -> Iterator[RenderableType]:
    earlier = before or StatusResponse()

    def moved(total: int, then: int) -> str:
        return (
            f"{decimal(int((total - then) / (now.uptime - before.uptime)))}/s"
            if before
            else decimal(total)
        )

    gpus = [(gpu.uuid, gpu.name, "yes" if gpu.active else "no") for gpu in now.gpus]
    yield (
        table("GPU,model,in use", gpus) if gpus else Text(f"No GPU: {printable(now.no_gpu_reason)}")
    )
    tenants = {it.name: it for it in earlier.tenants}
    yield table(
        "tenant,weight,clients,running,mapped,moved,served,errors,fallbacks",
        (
            (
                *(it.name, f"{it.weight:g}", it.clients, it.transfers, decimal(it.mapped_bytes)),
                moved(it.moved_bytes, tenants.get(it.name, it).moved_bytes),
                moved(it.served_bytes, tenants.get(it.name, it).served_bytes),
                it.errors,
                ", ".join(f"{cause} {count}" for cause, count in sorted(it.fallbacks.items())),
            )
            for it in now.tenants
        ),
    )
    totals = {it.number: it.moved_bytes for it in earlier.clients}
    served = {it.number: it.served_bytes for it in earlier.clients}
    clients = table(
        "client,name,tenant,regions,tokens,leases,running,mapped,moved,served,for peers",
        (
            (
                *(it.number, it.name, it.tenant, it.regions, it.tokens, it.leases, it.transfers),
                decimal(it.mapped_bytes),
                moved(it.moved_bytes, totals.get(it.number, 0)),
                moved(it.served_bytes, served.get(it.number, 0)),
                _for_peers(it),
            )
            for it in sorted(now.clients, key=lambda it: totals.get(it.number, 0) - it.moved_bytes)
        ),
    )
    # Otherwise the headings of its counts would be cut in two on a terminal of 80 columns.
    clients.collapse_padding = True
    for column in clients.columns[3:7]:
        column.no_wrap = True
    yield clients if now.clients else Text("No client is attached.")
    nics = {it.name: it for it in earlier.nics}
    rows = [
        (
            *(it.name, it.rails_up, it.rails_down, decimal(it.registered_bytes)),
            moved(it.sent_bytes, nics.get(it.name, it).sent_bytes),
            moved(it.received_bytes, nics.get(it.name, it).received_bytes),
        )
        for it in now.nics
    ]
    headings = "NIC,rails up,down,registered,sent,received"
    yield table(headings, rows) if rows else Text(f"No RDMA: {printable(now.no_rdma_reason)}")
    if now.links:
        links = (
            (
                it.peer,
                "dialled" if it.dialled else "accepted",
                it.transfers,
                it.no_rdma_reason or "RDMA",
            )
            for it in now.links
        )
        yield table("peer,link,running,payload", links)
    staging = (
        f"{it.pool} {decimal(it.used_bytes)} of {decimal(it.limit_bytes)}" for it in now.staging
    )
    yield Text(f"Staging: {', '.join(staging)}. Pinned: {decimal(now.pinned_bytes)}.")


def _for_peers(client: ClientStatus) -> str:
    """The transfers that other nodes have started on its regions."""
    running = f"{client.serving} running for {client.serving_seconds:.1f} s"
    counted = (running, client.serving), (f"{client.served_errors} failed", client.served_errors)
    return ", ".join(text for text, count in counted if count) or "-"


def top(target: str | None, interval: float, count: int | None) -> None:
    before, rounds = fetch(target), 0
    with Live(shown(before), auto_refresh=False) as live:
        while rounds != count:
            time.sleep(interval)
            now, rounds = fetch(target), rounds + 1
            live.update(shown(now, before if now.uptime > before.uptime else None), refresh=True)
            before = now
