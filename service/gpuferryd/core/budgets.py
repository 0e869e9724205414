"""What one client may hold, so that it cannot starve the others."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpuferry.errors import LimitExceeded
from gpuferryd.settings import Settings

#: What it costs, generously, to remember that one thing waits for another.
WAIT_BYTES = 16 << 10


class Budget:
    __slots__ = ("_limit", "_setting", "used")

    def __init__(self, settings: Settings, setting: str) -> None:
        self._setting = setting
        self._limit: int = getattr(settings, setting)
        self.used = 0

    def take(self, amount: int = 1) -> None:
        if self.used + amount > self._limit:
            raise LimitExceeded(
                f"{self._setting} is {self._limit}; {self.used} in use and {amount} more asked for"
            )
        self.used += amount

    def give(self, amount: int = 1) -> None:
        self.used -= amount

    @contextmanager
    def held(self, amount: int = 1) -> Iterator[None]:
        self.take(amount)
        try:
            yield
        finally:
            self.give(amount)


class Budgets:
    def __init__(self, settings: Settings) -> None:
        self.regions = Budget(settings, "client_regions")
        self.parts = Budget(settings, "client_parts")
        self.mappings = Budget(settings, "client_mappings")
        self.mapped_bytes = Budget(settings, "client_mapped_bytes")
        self.allocated_bytes = Budget(settings, "client_allocated_bytes")
        self.descriptors = Budget(settings, "client_descriptors")
        self.tokens = Budget(settings, "client_tokens")
        self.calls = Budget(settings, "client_calls")
        self.queued_bytes = Budget(settings, "client_queued_bytes")
        self.unread_bytes = Budget(settings, "client_unread_bytes")
