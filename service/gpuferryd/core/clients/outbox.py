"""What the core tells a client unasked."""

from collections import OrderedDict
from collections.abc import Sequence

from gpuferry.errors import Error
from gpuferryd.core.transfers.transfer import Outcome

_MOST_SKIPPED_NAMES = 1 << 18


class Outbox:
    """Takes what a client is told unasked. This base drops it all; `api/news.py` sends it."""

    #: The client wants outcomes and notifications as they come, instead of asking for each.
    pushes = False
    #: By the numbers of its latest transfers that have left parts out: those parts' names.
    skipped: OrderedDict[int, Sequence[str]] | None = None
    _skipped_names = 0

    def note_skipped(self, number: int, names: Sequence[str]) -> None:
        """Before that transfer's outcome. They are no part of it, since those are kept longer."""
        kept = self.skipped = self.skipped or OrderedDict()
        self._skipped_names -= len(kept.pop(number, ()))
        while kept and (self.pushes or self._skipped_names >= _MOST_SKIPPED_NAMES):
            self._skipped_names -= len(kept.popitem(last=False)[1])
        kept[number] = names
        self._skipped_names += len(names)

    def tell_outcome(self, number: int, outcome: Outcome, alone: bool) -> None:
        """With `alone`, the client has no other transfer whose outcome could share a message."""

    def tell_notification(self, region: int, payload: bytes) -> None: ...

    def tell_answer(self, number: int, error: Error | None) -> None:
        """A call has ended, which the client has given this number."""

    def tell_draining(self) -> None:
        """The daemon has begun to exit."""

    def tell_farewell(self, reason: Error, exiting: bool) -> None:
        """The last word. All of the client's memory is quiet."""

    def flush(self) -> None:
        """Send now what was being held back to share a message."""
