"""Word the receipt of a transfer between nodes from the ways that its windows went."""

from functools import lru_cache, reduce

from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.transfers.transfer import Route

# Paths that a receipt leaves out if it has another to name.
_PLAIN_PATHS = "sockets", "verbs"


def route_of(ours: tuple[Route, ...], fabric: str, verdict: pb.Verdict | None = None) -> Route:
    """How our side went, and with the target's verdict how both did.

    `fabric` is named if no window has moved.
    """
    if verdict is None:
        return _joined(ours, fabric, "", False, "")
    staged = verdict.staged
    return _joined(ours, fabric, verdict.path[:99], bool(staged), (staged or verdict.reason)[:2000])


@lru_cache(maxsize=256)
def _joined(ours: tuple[Route, ...], fabric: str, path: str, staged: bool, why: str) -> Route:
    route = reduce(Route.joined, ours, Route("", "none"))
    new = (f"at the peer, {it}" for it in why.split("; ") if it and it not in route.reason)
    route = route.joined(Route("", path, staged, "; ".join(new)))
    paths = [path for path in route.path.split("+") if path != "none"] or ["none"]
    return route._replace(
        transport="+".join(sorted(route.transport.split("+"))) or fabric,
        path="+".join([path for path in paths if path not in _PLAIN_PATHS] or paths),
    )
