"""Show a daemon's running and recent transfers, for `gpuferry transfers`."""

from rich.console import Group
from rich.filesize import decimal
from rich.text import Text

from gpuferry._session.session import checked_text
from gpuferry._shared.target import await_default_target
from gpuferry._shared.text import printable
from gpuferry.cli.status import table
from gpuferry.v1.ferry_pb2 import TransfersRequest, TransfersResponse, TransferStatus


def fetch(
    target: str | None, texts: dict[str, str], states: list[str], limit: int
) -> TransfersResponse:
    # As for its status, this does not attach, and gRPC is loaded only now.
    from gpuferry._session.carriers.grpc import ask_unattached

    wanted = TransfersRequest(
        limit=limit, states=[checked_text(it.lower(), "state") for it in states]
    )
    for field, text in texts.items():
        setattr(wanted, field, checked_text(text, field))
    target = target or await_default_target(timeout=0)
    answer = ask_unattached(target, "Transfers", wanted.SerializeToString(), 10)
    return TransfersResponse.FromString(answer)


def shown(listed: TransfersResponse) -> Group:
    """Errors and reasons are too long for a column, so they follow the table, by id."""
    if not listed.transfers:
        return Group(Text("No transfer is running or remembered that matches."))
    headings = "id,state,client,label,direction,peer,size,pieces,path,waited,moving,age"
    notes = [(it.id, note) for it in listed.transfers if (note := _note(it))]
    return Group(
        table(headings, map(_row, listed.transfers)),
        *([Text(f"And {listed.omitted} more.")] if listed.omitted else []),
        *([Text()] if notes else []),
        *(Text(printable(f"{name}: {note}")) for name, note in notes),
    )


def _row(it: TransferStatus) -> tuple[object, ...]:
    return (
        *(it.id, it.state + ", slow" * it.slow, it.client or "-", it.label or "-"),
        *(f"peer's {it.direction}" if it.served else it.direction or "-", it.peer or "-"),
        *(decimal(it.nbytes), it.pieces, f"{it.path} ({it.transport})" if it.path else "-"),
        *map(_duration, (it.waited, it.moving, it.age)),
    )


def _note(it: TransferStatus) -> str:
    waiting = it.waiting_for and f"waiting for {it.waiting_for}"
    moved = f"{decimal(it.moved)} have moved" if it.moved else ""
    return "; ".join(filter(None, (it.error.message, moved, waiting, it.reason)))


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"
