"""Put a transfer or a call off, for a token that is unknown now and may be good later."""

from collections.abc import Awaitable, Callable
from typing import TypeAlias, TypeVar

from gpuferry.errors import Unavailable
from gpuferryd.core.transfers.transfer import Transfer

T = TypeVar("T")
#: Returns once it is worth asking again, and raises if that transfer or call is stopped first.
Delay: TypeAlias = Callable[[Transfer], Awaitable[None]]


class NotYet(Unavailable):
    """Raised by `Issuers.check_pending`. Whoever cannot wait passes it on as a refusal."""

    delay: Delay


async def once_known(transfer: Transfer, attempt: Callable[[], T]) -> T:
    """Call `attempt` until it no longer raises `NotYet`."""
    while True:
        try:
            return attempt()
        except NotYet as not_yet:
            delay = not_yet.delay
        await delay(transfer)
