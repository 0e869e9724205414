"""Recognize a client that was attached to an earlier run of the daemon, with nothing on disk.

Such a client chooses a secret key. Its tokens are derived from that key, so it can bring them back,
and nobody else can.
"""

import asyncio
import base64
import hmac
import math
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

from gpuferry.errors import InvalidRequest, LimitExceeded, Unavailable

KEY_BYTES = 32
#: A token has four digits for the time that its holders wait.
LONGEST_WAIT = 9999
# Holders of a forgotten client's tokens merely wait for it in vain.
_MOST_REMEMBERED = 65_536
_MOST_REVOKED = 4096


class Identity:
    """What makes one client the same across restarts. It ends with that client."""

    def __init__(self, key: bytes, seconds: float, returning: bool) -> None:
        if len(key) != KEY_BYTES or not seconds > 0:
            raise InvalidRequest(f"identity: needs a key of {KEY_BYTES} bytes, and some seconds")
        self._key, self._seconds = key, math.ceil(min(seconds, LONGEST_WAIT))
        #: Stands in its tokens where others have the daemon's boot id.
        self.name = self._derive(b"name")[:6].hex()
        self.has_returned = returning
        #: It has yet to bring all its tokens back.
        self.restoring = returning
        #: Tokens that it has revoked meanwhile. Such a call may overtake the token's restoring.
        self.revoked: set[str] = set()

    def _derive(self, purpose: bytes) -> bytes:
        return hmac.digest(self._key, purpose, "sha256")

    def region_name(self, number: int) -> str:
        """Twenty digits, which no other region's name has: 1, the seconds to wait, and a hash."""
        digest = int.from_bytes(self._derive(b"region %d" % number)) % 10**15
        return f"1{self._seconds:04}{digest:015}"

    def lease_name(self, number: int, nonce: bytes, is_single: bool) -> str:
        """For a lease on that region: 2, the seconds to wait, `is_single`, and a hash."""
        digest = int.from_bytes(self._derive(b"lease %d %s" % (number, nonce))) % 10**14
        return f"2{self._seconds:04}{is_single:d}{digest:014}"

    def secret(self, prefix: str, read: bool, write: bool, nonce: bytes) -> str:
        """The end of a token. It covers the rights, so the token can come back with no others."""
        digest = self._derive(b"token %s %d %d %s" % (prefix.encode(), read, write, nonce))
        return base64.urlsafe_b64encode(digest[:18]).decode()

    def note_revoked(self, token: str) -> None:
        if self.restoring:
            if len(self.revoked) >= _MOST_REVOKED:
                raise LimitExceeded("token: too many have been revoked ahead of Restore")
            self.revoked.add(token)


def reconnect_seconds(region_name: str) -> int:
    """How long to wait for the owner of a region with this name. 0 if it never comes back."""
    return int(region_name[1:5]) if len(region_name) == 20 else 0


class Identities:
    """Knows which identities are here, which have gone for good, and which may yet come."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._present: dict[str, Identity] = {}
        self._gone: OrderedDict[str, None] = OrderedDict()
        #: By name, futures that end at the next news of it. A dict serves as an ordered set.
        self._watchers: dict[str, dict[asyncio.Future[None], None]] = {}
        #: When clients could first attach.
        self.serving_since = self._loop.time()
        #: Set once the daemon ends its clients in order to exit. They will be back.
        self.exiting = False

    def arrive(self, identity: Identity) -> None:
        if identity.name in self._present:
            raise Unavailable("identity: the client that had it has not ended yet")
        self._present[identity.name] = identity
        self._gone.pop(identity.name, None)
        self._tell(identity.name)

    def restored(self, identity: Identity) -> None:
        identity.restoring = False
        identity.revoked.clear()
        self._tell(identity.name)

    def leave(self, identity: Identity) -> None:
        del self._present[identity.name]
        if not (identity.restoring or self.exiting):
            self._gone[identity.name] = None
            if len(self._gone) > _MOST_REMEMBERED:
                self._gone.popitem(last=False)
        self._tell(identity.name)

    def knows(self, name: str) -> bool:
        """Whether that client is attached, or has been lately."""
        return name in self._present or name in self._gone

    def seconds_left(self, name: str, seconds: int) -> float:
        """How much longer to wait for a client that waits so many `seconds` for a new daemon."""
        if not seconds or name in self._gone:
            return 0
        identity = self._present.get(name)
        if self.exiting or (identity and identity.restoring):
            return math.inf
        # It lost its daemon before this one started, so by then it has given up.
        return 0 if identity else max(0, self.serving_since + seconds - self._loop.time())

    @contextmanager
    def news_of(self, name: str, within: float) -> Iterator["asyncio.Future[None]"]:
        """A future that ends when that client comes, is restored or goes, or the time is up."""
        news: asyncio.Future[None] = self._loop.create_future()
        watchers = self._watchers.setdefault(name, {})
        watchers[news] = None
        timer = self._loop.call_later(min(within, LONGEST_WAIT), _resolve, news)
        try:
            yield news
        finally:
            timer.cancel()
            del watchers[news]
            if not watchers:
                del self._watchers[name]

    def _tell(self, name: str) -> None:
        for news in self._watchers.get(name, ()):
            _resolve(news)


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)
