"""Follow another node's clients that hold leases of this one."""

from collections.abc import Callable

from gpuferry.errors import Error, Unavailable
from gpuferryd.core.leases.holders import Event, LeaseNews
from gpuferryd.core.leases.lease import Lease
from gpuferryd.core.memory.tokens import Tokens

# Past this many on one lease, the end of the link fails it whatever they have said since.
_MOST_HOLDERS = 1024


class RemoteHolders:
    """For one link, until `close`. It keeps no lease alive."""

    def __init__(self, tokens: Tokens, tell: Callable[[LeaseNews], None]) -> None:
        self._leases, self._tell = tokens.guarded, tell
        #: For each lease, the numbers of the peer's clients that hold it and end with the link.
        self._held: dict[Lease, set[int]] = {}

    def hear(self, news: LeaseNews, peer: str) -> None:
        token, event, client, error = news
        if not isinstance(lease := self._leases.get(token), Lease):
            self._tell(LeaseNews(token, Event.ENDED))
            return
        holders = self._held.setdefault(lease, set())
        lease.has_holder, lease.watchers[self._ended] = True, None
        if event is Event.FAILED and error:
            lease.finish(type(error)(f"{error} (at peer {peer})"))
        elif len(holders) < _MOST_HOLDERS:
            (holders.add if event is Event.HELD else holders.discard)(client)

    def _ended(self, lease: Lease) -> None:
        del self._held[lease]
        self._tell(LeaseNews(lease.token, Event.ENDED))

    def close(self, cause: Error | None) -> None:
        """With no `cause`, it is this daemon that is going, and the leases stay as they are."""
        while self._held:
            lease, holders = self._held.popitem()
            lease.watchers.pop(self._ended, None)
            if holders and cause:
                lease.finish(Unavailable(f"lease: its holder's node is gone: {cause}"))
