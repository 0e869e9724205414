"""Keep the buffers of files for a while, so that the next load need not make and pin its own."""

import asyncio
from contextlib import ExitStack
from functools import partial

from gpuferryd.config.settings import MIB
from gpuferryd.core.memory.device import Host, Mapping
from gpuferryd.core.memory.mappings import Mappings
from gpuferryd.runtime.poller import Poller

BUFFER_BYTES = 16 * MIB
# Ranks and shards load one after another, with seconds between them.
_KEPT_SECONDS = 30


class SpareBuffers:
    """Owns at most `most` buffers that no region is using, until none has been used for a while."""

    def __init__(self, poller: Poller, host: Host, mappings: Mappings, most: int) -> None:
        self._poller, self._host, self._mappings, self._most = poller, host, mappings, most
        #: Each with what frees it.
        self._spares: list[tuple[Mapping, ExitStack]] = []
        self._timer: asyncio.TimerHandle | None = None

    async def lend(self, until: ExitStack) -> Mapping:
        if self._spares:
            mapping, held = self._spares.pop()
        else:
            with ExitStack() as making:
                allocate = partial(self._host.allocate, BUFFER_BYTES)
                mapping = await self._mappings.acquire_unlisted(allocate, making)
                held = making.pop_all()
        until.callback(self._take_back, mapping, held)
        return mapping

    def _take_back(self, mapping: Mapping, held: ExitStack) -> None:
        self._spares.append((mapping, held))
        self._free_all_but(self._most)
        if self._timer:
            self._timer.cancel()
        self._timer = self._poller.loop.call_later(_KEPT_SECONDS, self._free_all_but, 0)

    def _free_all_but(self, count: int) -> None:
        if len(self._spares) > count:
            while len(self._spares) > count:
                self._spares.pop()[1].close()
            self._poller.spawn(self._mappings.sweep())
