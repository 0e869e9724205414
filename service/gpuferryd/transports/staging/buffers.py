"""The pools of staging buffers for one direction: on the host, and on each GPU."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from gpuferryd.core.memory.device import Buffer, Gpu, Host
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.poller import Poller
from gpuferryd.transports.staging.numa import NodeBuffer

# As many as a rail has windows at once, by default.
_ON_EACH_GPU = 4


class HostBuffers(Pool[Buffer]):
    """They are dealt out among the NUMA nodes that have NICs. `take` gives any of them."""

    def __init__(
        self, poller: Poller, host: Host, size: int, count: int, nodes: Sequence[int]
    ) -> None:
        homes = [nodes[at % len(nodes)] if nodes else None for at in range(count)]
        buffers = [NodeBuffer(poller, host, size, node) for node in homes]
        super().__init__(buffers)
        self._homes: dict[Buffer, int | None] = dict(zip(buffers, homes, strict=True))
        #: A turn for each buffer of a node, so that its NICs never want more than it has.
        self._turns = {node: Pool([True] * homes.count(node)) for node in nodes if node in homes}

    async def borrow(
        self, transfer: Transfer, size: int, node: int | None, held: ExitStack
    ) -> tuple[Buffer, list[Pool[Any]]]:
        """One on this node until `held` closes, unless `take` has given all of those to others.

        It comes with the pools that its holder keeps others waiting for.
        """
        turns = None if node is None else self._turns.get(node)
        if turns:
            held.callback(turns.give, await turns.take(transfer, size))
        lent, free = await self.take(transfer, size), self._free
        if turns and self._homes[lent] != node:
            for at in reversed(range(len(free))):
                if self._homes[free[at]] == node:
                    lent, free[at] = free[at], lent
                    break
        held.callback(self.give, lent)
        return lent, [self, turns] if turns else [self]


class GpuBuffers(dict[Gpu, Pool[Buffer]]):
    """A pool for each GPU. Its buffers are made on first use, and kept until the daemon exits."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __missing__(self, gpu: Gpu) -> Pool[Buffer]:
        return self.setdefault(gpu, Pool(Buffer(gpu, self._size) for _ in range(_ON_EACH_GPU)))
