"""Keep the kernel's tables on a GPU, for prepared transfers and for the forms of indices."""

from collections import defaultdict
from collections.abc import Awaitable, Callable

from gpuferry.errors import LimitExceeded

# All that a GPU's resident tables may take. Past this, each launch uploads its own.
_MOST_BYTES = 64 << 20
_SMALLEST = 4 << 10


class TableStore:
    """Lends blocks of GPU memory whose sizes are powers of two.

    It keeps those that come back until the daemon exits, since freeing GPU memory would wait for
    every stream.
    """

    def __init__(self, allocate: Callable[[int], Awaitable[int]]) -> None:
        self._allocate, self._total = allocate, 0
        self._free: defaultdict[int, list[int]] = defaultdict(list)

    async def take(self, size: int) -> int:
        """A block's address, or 0 if there is no room."""
        if free := self._free[size := _rounded(size)]:
            return free.pop()
        if self._total + size > _MOST_BYTES:
            return 0
        self._total += size
        try:
            return await self._allocate(size)
        except LimitExceeded:
            self._total -= size
            return 0

    def give(self, address: int, size: int) -> None:
        """Safe on any thread."""
        self._free[_rounded(size)].append(address)


def _rounded(size: int) -> int:
    return max(_SMALLEST, 1 << (size - 1).bit_length())
