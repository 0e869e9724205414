"""Remember the shapes of regions on other nodes, so that a transfer need not ask for them."""

import itertools
from collections.abc import Sequence

from gpuferryd.config.settings import Settings
from gpuferryd.core.clients.client import Client
from gpuferryd.core.memory.device import Host, Mapping
from gpuferryd.core.memory.regions import Part, RegionShape
from gpuferryd.core.memory.tokens import region_key
from gpuferryd.core.planning.pairing import Selected
from gpuferryd.core.planning.selection import Selection
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.core.transfers.transport import Network, RemotePart

# Each guarded token has a shape of its own.
_MOST_PER_CLIENT = 16_384


class RemoteRegions:
    """Fills and bounds each client's `remote_shapes`, which end with that client."""

    def __init__(self, settings: Settings, host: Host, network: Network) -> None:
        self._settings, self._network = settings, network
        self._numbers = itertools.count(1)
        # The planner takes a part with no mapping to be empty. Nothing moves through this one.
        self._nowhere = Mapping(host, 0, 0)

    @staticmethod
    def known(client: Client, token: str) -> RegionShape | None:
        return client.remote_shapes.get(region_key(token))

    def remember(self, client: Client, token: str, described: Sequence[RemotePart]) -> RegionShape:
        # Parts with one alias count as tied, so each region gets a range of aliases of its own.
        base = next(self._numbers) << 32
        parts = [
            Part(
                at,
                it.name,
                it.spec,
                self._nowhere if it.spec.nbytes else None,
                0,
                base | it.alias,
                it.label,
            )
            for at, it in enumerate(described)
        ]
        known, room = client.remote_shapes, self._settings.client_parts
        self.forget(client, token)
        shape = known[region_key(token)] = RegionShape(parts)
        client.remote_parts += len(parts)
        while len(known) > _MOST_PER_CLIENT or (len(known) > 1 and client.remote_parts > room):
            client.remote_parts -= len(known.popitem(last=False)[1].parts)
        return shape

    @staticmethod
    def forget(client: Client, token: str) -> None:
        if shape := client.remote_shapes.pop(region_key(token), None):
            client.remote_parts -= len(shape.parts)

    async def selected(
        self, transfer: Transfer, address: str, selections: Sequence[Selection]
    ) -> list[Selected]:
        """Each selection with its region's shape, which is fetched if it is not remembered."""
        client, shapes = transfer.client, dict[str, RegionShape]()
        for token in (selection.token for selection in selections):
            if (key := region_key(token)) in shapes:
                continue
            if not (shape := self.known(client, token)):
                parts = await self._network.parts_of(transfer, address, token)
                shape = self.known(client, token) or self.remember(client, token, parts)
            shapes[key] = shape
        return [(shapes[region_key(it.token)], it) for it in selections]
