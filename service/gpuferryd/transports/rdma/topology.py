"""Which NICs are near a GPU, and which ports of two nodes make a rail."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, TypeAlias

from gpuferry.v1.peer_pb2 import Port

OUT_OF_REACH = 255
#: The farthest distance at each of `nvidia-smi topo`'s levels: behind one PCIe switch, under one
#: host bridge, in one NUMA node, and anywhere.
LEVELS = {"pxb": 15, "phb": 16, "node": 32, "sys": 64}
_IPV4 = bytes(10) + b"\xff\xff"
_LINK_LOCAL = b"\xfe\x80"

#: The positions of a port here and a port there.
Ends: TypeAlias = tuple[int, int]


class Place(NamedTuple):
    """A PCI device's bridges from the root down, and its NUMA node."""

    path: tuple[str, ...] = ()
    node: str = ""

    @classmethod
    def of(cls, link: Path) -> "Place":
        try:
            path, node = link.resolve(strict=True), (link / "numa_node").read_text()
        except OSError:  # Such as a software device.
            return cls()
        root = next((n for n, name in enumerate(path.parts) if name.startswith("pci")), 0)
        return cls(path.parts[root:], node.strip())

    def distance(self, nic: "Place") -> int:
        """Bridges up to the first that both are under, so NICs behind one switch are equal."""
        for shared in range(len(self.path), 0, -1):
            if self.path[:shared] == nic.path[:shared]:
                # The first name is the host bridge's. What shares more is behind one root port.
                return min(len(self.path) - shared, LEVELS["pxb"]) if shared > 1 else LEVELS["phb"]
        return LEVELS["node" if self.node and self.node == nic.node else "sys"]


def is_provisional(port: Port) -> bool:
    """Whether it has no address yet, or only the link-local one that RoCE has from the start."""
    return not port.gid or (port.ethernet and port.gid.startswith(_LINK_LOCAL))


def possible(ours: Sequence[Port], theirs: Sequence[Port]) -> list[Ends]:
    """Pairs of one kind, the likeliest to share a subnet first, and then those in like places.

    A port that has never been up has no GID, and is left out.
    """

    def unlikeness(ends: Ends) -> tuple[int, bool]:
        here, there = ours[ends[0]], theirs[ends[1]]
        # What is probably the subnet: a /24 of IPv4, or a /64.
        size = 15 if here.gid.startswith(_IPV4) else 8
        differing = int.from_bytes(here.gid[:size]) ^ int.from_bytes(there.gid[:size])
        return differing.bit_length(), ends[0] != ends[1]

    pairs = [
        (near, far)
        for near, here in enumerate(ours)
        for far, there in enumerate(theirs)
        if here.ethernet == there.ethernet and here.gid and there.gid
    ]
    return sorted(pairs, key=unlikeness)


def matched(pairs: Sequence[Ends]) -> list[Ends]:
    """One partner for each port, and a shared one for those that are left over."""
    chosen: list[Ends] = []
    for enough in all, any:
        for near, far in pairs:
            if enough(
                all(end != ends[side] for ends in chosen) for side, end in enumerate((near, far))
            ):
                chosen.append((near, far))
    return sorted(chosen)


def tiers(
    matches: Iterable[Ends], pairs: Iterable[Ends], ours: bytes, theirs: bytes
) -> list[list[Ends]]:
    """Rails for a transfer whose memory is at these distances from the ports, nearest first.

    A rail across matches may not be routed, so it is tried only if no match is as near.
    """

    def cost(ends: Ends) -> int:
        near, far = ours[ends[0]], theirs[ends[1]] if ends[1] < len(theirs) else 0
        return 2 * OUT_OF_REACH if OUT_OF_REACH in (near, far) else near + far

    rails, pairs = sorted(matches, key=cost), list(pairs)
    if not pairs:
        return []
    nearest = min(map(cost, pairs))
    if nearest < cost(rails[0]):
        rails[:0] = [ends for ends in pairs if cost(ends) == nearest]
    return [list(tier) for total, tier in groupby(rails, cost) if total < 2 * OUT_OF_REACH]
