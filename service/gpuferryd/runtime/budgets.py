"""What one client or tenant may hold, so that it cannot starve the others."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpuferry.errors import LimitExceeded
from gpuferryd.config.settings import Settings

#: What it costs, generously, to remember that one thing waits for another.
WAIT_BYTES = 16 << 10


class Budget:
    """A count with a limit, named after the setting that an error should point to."""

    __slots__ = ("_limit", "_parent", "_setting", "used")

    def __init__(self, setting: str, limit: int, parent: "Budget | None" = None) -> None:
        """What is taken from it is taken from its parent too."""
        self._setting, self._limit, self._parent = setting, limit, parent
        self.used = 0

    def take(self, amount: int = 1) -> None:
        if self.used + amount > self._limit:
            raise LimitExceeded(
                f"{self._setting} is {self._limit}; {self.used} in use and {amount} more asked for"
            )
        if self._parent:
            self._parent.take(amount)
        self.used += amount

    def give(self, amount: int = 1) -> None:
        self.used -= amount
        if self._parent:
            self._parent.give(amount)

    @property
    def left(self) -> int:
        return self._limit - self.used

    def tightest(self) -> tuple[str, int]:
        """The name and the limit of this budget or its parent, whichever is lower."""
        least = self._parent if self._parent and self._parent._limit < self._limit else self
        return least._setting, least._limit

    def leave_parent(self) -> None:
        if self._parent:
            self._parent.give(self.used)
            self._parent = None

    @contextmanager
    def held(self, amount: int = 1) -> Iterator[None]:
        self.take(amount)
        try:
            yield
        finally:
            self.give(amount)


class Budgets:
    """One client's budgets. `close` hands what is left in them back to its tenant's."""

    def __init__(self, settings: Settings, tenants: dict[str, Budget]) -> None:
        def budget(name: str) -> Budget:
            return Budget(f"client_{name}", getattr(settings, f"client_{name}"), tenants.get(name))

        self.regions = budget("regions")
        self.parts = budget("parts")
        self.mappings = budget("mappings")
        self.mapped_bytes = budget("mapped_bytes")
        self.allocated_bytes = budget("allocated_bytes")
        self.descriptors = budget("descriptors")
        self.tokens = budget("tokens")
        self.calls = budget("calls")
        self.queued_bytes = budget("queued_bytes")
        self.unread_bytes = budget("unread_bytes")

    def close(self) -> None:
        for budget in vars(self).values():
            budget.leave_parent()
