"""The counted cache of mappings: many tensors share one allocation."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Hashable
from contextlib import ExitStack
from typing import Any

from gpuferry.errors import Error
from gpuferryd.core.memory.device import Mapping
from gpuferryd.runtime.poller import Poller

log = logging.getLogger(__name__)


class _Entry:
    """A mapping, which may still be being made, and how many regions use it."""

    def __init__(self, making: "asyncio.Task[Mapping]") -> None:
        self.making = making
        self.users = 0


class Mappings:
    """Owns every mapping of clients' memory. Each ends in the `sweep` after its last user left."""

    def __init__(self, poller: Poller) -> None:
        self._poller = poller
        self._entries: dict[Hashable, _Entry] = {}
        self._unused: list[Mapping] = []
        self.hits = self.misses = self._unlisted = 0

    def __len__(self) -> int:
        return len(self._entries) - self._unlisted

    async def acquire(
        self,
        key: Hashable | None,
        make: Callable[[], Coroutine[Any, Any, Mapping]],
        held: ExitStack,
    ) -> Mapping:
        """The mapping stays until `held` closes. Follow that with `sweep`."""
        key = object() if key is None else key
        if key in self._entries:
            self.hits += 1
        else:
            self.misses += 1
            self._entries[key] = _Entry(asyncio.create_task(make()))
        entry = self._entries[key]
        entry.users += 1
        held.callback(self._release, key)
        mapping = await entry.making
        mapping.key = key
        return mapping

    def share(self, mapping: Mapping, held: ExitStack) -> None:
        """`acquire` for a mapping that is in use."""
        self._entries[mapping.key].users += 1
        held.callback(self._release, mapping.key)

    async def acquire_unlisted(
        self, make: Callable[[], Coroutine[Any, Any, Mapping]], held: ExitStack
    ) -> Mapping:
        """For what is no client's memory, and so is left out of the counts."""
        self._count_unlisted(1)
        self.misses -= 1
        held.callback(self._count_unlisted, -1)
        return await self.acquire(None, make, held)

    def _count_unlisted(self, change: int) -> None:
        self._unlisted += change

    def _release(self, key: Hashable) -> None:
        entry = self._entries[key]
        entry.users -= 1
        if not entry.users:
            del self._entries[key]
            if not entry.making.cancelled() and not entry.making.exception():
                self._unused.append(entry.making.result())

    async def sweep(self) -> None:
        """Unmap what nobody uses. Nothing idle is kept: it would pin its owner's memory."""
        if unused := self._unused:
            self._unused = []
            for mapping in unused:
                while mapping.releases:
                    await mapping.releases.popitem()[1]()
            await self._poller.in_thread(lambda: _unmap(unused))


def _unmap(mappings: list[Mapping]) -> None:
    for mapping in mappings:
        try:
            mapping.undo.close()
        except Error as error:
            log.warning("could not unmap memory of %s: %s", mapping.device.name, error)
