"""The ways that one end's windows went, and the receipt that they add up to."""

from functools import reduce

from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.transfers.transfer import Route

# A path that is not worth a mention beside another.
_PLAIN = "sockets", "verbs"


class Routes:
    def __init__(self, transport: str) -> None:
        """`transport` is named if no window moves."""
        self._transport, self._taken = transport, {Route("", "none"): None}

    def took(self, route: Route) -> None:
        self._taken[route] = None

    def fell_to_tcp(self, reason: str, cause: str) -> None:
        self.took(Route("tcp", "", False, reason, frozenset({cause})))

    def summary(self, verdict: pb.Verdict | None = None) -> Route:
        """How our side went, and with the owner's verdict how both did."""
        route = reduce(Route.joined, self._taken)
        if verdict:
            reasons = (verdict.staged or verdict.reason)[:2000].split("; ")
            new = (f"at the peer, {r}" for r in reasons if r and r not in route.reason)
            route = route.joined(Route("", verdict.path[:99], bool(verdict.staged), "; ".join(new)))
        paths = [path for path in route.path.split("+") if path != "none"] or ["none"]
        return route._replace(
            transport="+".join(sorted(route.transport.split("+"))) or self._transport,
            path="+".join([path for path in paths if path not in _PLAIN] or paths),
        )
