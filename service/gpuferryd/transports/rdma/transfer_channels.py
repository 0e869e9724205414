"""Which NICs can serve one end of a transfer, and how each wire meets its memory."""

import asyncio
from contextlib import ExitStack

from gpuferryd.core.planning.half import TransferSide
from gpuferryd.core.transfers.transfer import Route, Transfer
from gpuferryd.transports.channel import Domain, Reach
from gpuferryd.transports.rdma import topology
from gpuferryd.transports.rdma.rails import Rails

_MOST_REASONS = 64


class Reaches:
    def __init__(
        self, rails: Rails | None, transfer: Transfer, side: TransferSide, receiving: bool
    ) -> None:
        self._transfer, self._side, self._receiving = transfer, side, receiving
        self._nics = rails.memories if rails else ()
        #: For each port, how far it is from the memory at its end.
        self.ours, self.theirs = rails.distances(side) if rails else b"", b""
        #: Why NICs are out of reach.
        self.ruled_out: dict[str, None] = {}
        self._known: dict[Domain, Reach] = {}
        self._asking, self._held = asyncio.Lock(), ExitStack()

    async def by(self, domain: Domain) -> Reach:
        """Good until `close`."""
        if domain not in self._known:
            async with self._asking:
                self._known[domain] = self._known.get(domain) or await domain.reach(
                    self._transfer, self._side, self._receiving, self._held
                )
        return self._known[domain]

    async def nearest(self) -> list[Route]:
        """Register with the nearest NICs. A direct transfer goes on to farther ones if it must."""
        direct, routes = self._transfer.direct, list[Route]()
        nics = list(zip(self.ours, self._nics, strict=True))
        for distance in sorted(set(self.ours)):
            tier = {nic: (await self.by(nic)).route for far, nic in nics if far == distance}
            for nic, route in tier.items():
                if direct and route.staged:
                    self.rule_out(nic, route.reason)
            routes += tier.values()
            if not (direct and all(route.staged for route in tier.values())):
                break
        return routes

    def rule_out(self, useless: Domain, reason: str) -> None:
        """A NIC is of no use to this transfer, though it may be to others."""
        self.ours = bytes(
            topology.OUT_OF_REACH if nic is useless else distance
            for nic, distance in zip(self._nics, self.ours, strict=True)
        )
        self.ruled_out[reason] = None

    def peer_ruled_out(self, distances: bytes, reason: str) -> None:
        if len(self.ruled_out) < _MOST_REASONS:
            self.theirs = distances
            self.ruled_out[f"at the peer, {reason[:400]!r}"] = None

    def close(self) -> None:
        self._held.close()
