"""`gpuferry doctor`: check the node as this process sees it, and add the daemon's own checks."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from rich.table import Table
from rich.text import Text

from gpuferry._shared.gpu import driver
from gpuferry._shared.target import default_target
from gpuferry._shared.text import printable
from gpuferry.blocking import Client, connect
from gpuferry.embedding import embedded
from gpuferry.errors import AccessDenied, Error, LimitExceeded, Unsupported
from gpuferry.v1.ferry_pb2 import Finding


def examine(target: str | None, peer: str) -> list[Finding]:
    """Run every check. If no client can attach, say why, and ask a private daemon instead."""
    target = target or default_target()
    with ExitStack() as stack:
        try:
            client = stack.enter_context(connect(target, timeout=2))
            findings = [*_sockets(target), *_gpus(client)]
        except Error as error:
            fix = "Start gpuferryd, and mount its run directory or set GPUFERRY_RUN_DIR."
            if isinstance(error, AccessDenied):
                fix = "Join the group that owns the sockets, or change the daemon's socket_mode."
            elif isinstance(error, LimitExceeded):
                fix = "Raise that setting, or end some of the clients that `gpuferry status` lists."
            elif "shutting down" in str(error):
                fix = "Wait for it to be started again."
            cost = "No new client can attach. What follows is from a private daemon, run as you."
            findings = [
                Finding(subject="sockets", detail=str(error), cost=cost, fix=fix, broken=True)
            ]
            client, peer = stack.enter_context(stack.enter_context(embedded()).connect()), ""
        return findings + client.diagnose(peer)


def _sockets(target: str) -> Iterator[Finding]:
    if "://" in target:
        return
    folder, sock = Path(target).stat(), Path(target, "local.sock").stat()
    detail = f"{stat.filemode(sock.st_mode)}, user {sock.st_uid}, group {sock.st_gid}"
    finding = Finding(subject="sockets", detail=detail)
    if folder.st_mode & stat.S_IWOTH and not folder.st_mode & stat.S_ISVTX:
        finding.detail += ", in a directory that anyone can write"
        finding.cost = "Any user can put a socket of their own there, and so get clients' memory."
        finding.fix = f"Take that right away: chmod o-w {os.fsdecode(target)!r}."
    yield finding


def _gpus(client: Client) -> Iterator[Finding]:
    served = {gpu.uuid for gpu in client.status().gpus}
    with suppress(Unsupported):
        if unseen := [gpu.uuid for gpu in driver.load().gpus if gpu.uuid not in served]:
            yield Finding(
                subject="GPUs",
                detail=f"this process sees {', '.join(unseen)}, and the daemon does not",
                cost="Memory there cannot be registered.",
                fix="Give the daemon every GPU, and no CUDA_VISIBLE_DEVICES.",
                broken=True,
            )


def shown(findings: list[Finding]) -> Table:
    table = Table(box=None, pad_edge=False, show_header=False)
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for it in findings:
        sound = ("warning", "yellow") if it.cost else ("ok", "green")
        verdict = ("broken", "red") if it.broken else sound
        lines = [it.detail, *((f"Cost: {it.cost}", f"Fix: {it.fix}") if it.cost else ())]
        table.add_row(
            Text(*verdict), Text(printable(it.subject)), Text("\n".join(map(printable, lines)))
        )
    return table
