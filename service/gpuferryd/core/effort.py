"""Keeps long checks off the loop: one that turns out to be long is started over on a thread."""

import math


class TooLong(Exception):
    pass


class Effort:
    """Counts the work that a check is about to do, in rough nanoseconds."""

    def __init__(self, on_loop: bool) -> None:
        self._left = 1_500_000 if on_loop else math.inf

    def spend(self, nanoseconds: int) -> None:
        self._left -= nanoseconds
        if self._left < 0:
            raise TooLong
