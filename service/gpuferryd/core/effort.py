"""Keeps long checks off the loop: one that turns out to be long is started over on a thread."""

from collections.abc import Callable


class TooLong(Exception):
    pass


class Effort:
    """Counts the work that a check is about to do, in rough nanoseconds."""

    def __init__(self, check: Callable[[], None] | None = None) -> None:
        """With `check`, which raises if the work is no longer wanted, it may take any time."""
        self._check, self._left = check, 1_500_000

    def spend(self, nanoseconds: int) -> None:
        self._left -= nanoseconds
        if self._check:
            self._check()
        elif self._left < 0:
            raise TooLong
