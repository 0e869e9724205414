"""Decide for how long to poll a ring or a socket after its last news."""

from time import perf_counter

from gpuferry._shared.spinning import YIELD_EVERY


class Spin:
    """One input's time to poll. It owns nothing.

    Waking up takes ten times as long as a small transfer. So an input that has just slept through a
    short pause, such as an engine's step, is polled through the next. A long pause undoes that.
    """

    def __init__(self, shortest: float, longest: float) -> None:
        self._seconds = self._shortest = shortest
        # With few cores, or with spinning turned off, a longer spin would cost more than it saves.
        self._longest = longest if YIELD_EVERY and shortest else 0.0
        #: When polling is to stop, by `perf_counter`.
        self.until = self._heard = 0.0

    def renew(self) -> float:
        """There has been news. Returns the new `until`."""
        now = perf_counter()
        if now > self.until:
            pause = now - self._heard
            longer = min(2 * pause, self._longest) if pause < self._longest else 0.0
            self._seconds = max(self._shortest, longer)
        self._heard, self.until = now, now + self._seconds
        return self.until
