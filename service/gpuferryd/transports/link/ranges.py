"""Cut the bytes of a transfer between nodes into windows."""

from collections import deque
from collections.abc import Iterable
from itertools import pairwise


class Ranges:
    """Hands out windows as their beginnings and ends. None crosses one of the `edges`.

    It takes from the ranges between edges in turn. Each may have a NIC of its own, and in order
    they would keep only one of those busy at a time.
    """

    def __init__(self, end: int, edges: Iterable[int], begin: int = 0) -> None:
        self.left = end - begin
        self._ranges = deque(pairwise(sorted({begin, *(it for it in edges if it > begin), end})))

    def take(self, size: int, expanded: bool) -> tuple[int, int]:
        begin, end = self._ranges.popleft()
        if begin + size < end:
            self._ranges.append((begin + size, end))
            end = begin + size
        self.left -= end - begin
        return begin, end
