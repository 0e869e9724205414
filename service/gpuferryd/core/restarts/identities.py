"""Recognize a client that was attached to an earlier run of the daemon, with nothing on disk.

Such a client chooses a secret key. Its tokens are derived from that key, so it can bring them back,
and nobody else can.
"""

import asyncio
import base64
import hmac
import math
import secrets
from collections import Counter, OrderedDict
from collections.abc import Collection, Container, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache

from gpuferry.errors import InvalidRequest, LimitExceeded, Unavailable
from gpuferryd.core.clients.client import Client
from gpuferryd.core.clients.node import Node
from gpuferryd.core.clients.tenant import Tenant
from gpuferryd.core.memory.naming import Naming
from gpuferryd.core.memory.tokens import parse

KEY_BYTES = 32
#: A token has four digits for the time that its holders wait.
LONGEST_WAIT = 9999
# Holders of a forgotten client's tokens merely wait for it in vain.
_MOST_REMEMBERED = 65_536
_MOST_REVOKED = 4096
# A client with an identity gets random numbers for its regions and prepared transfers. It keeps
# them across restarts, and no daemon gives it one of them again, even long after it was closed.
_LASTING_NUMBERS = range(1 << 59, 1 << 60)


class Identity(Naming):
    """What makes one client the same across restarts. It ends with that client."""

    def __init__(
        self, key: bytes, seconds: float, returning: bool, former_addresses: Collection[str]
    ) -> None:
        if len(key) != KEY_BYTES or not seconds > 0:
            raise InvalidRequest(f"identity: needs a key of {KEY_BYTES} bytes, and some seconds")
        self._key, self.seconds = key, math.ceil(min(seconds, LONGEST_WAIT))
        self.issuer = self._derive(b"name")[:6].hex()
        self.has_returned = self.restoring = returning
        #: Those that it knows earlier daemons of this node to have had.
        self.former_addresses = former_addresses
        #: Tokens that it has revoked while restoring. Such a call may overtake the token's return.
        self.revoked: set[str] = set()

    def _derive(self, purpose: bytes) -> bytes:
        return hmac.digest(self._key, purpose, "sha256")

    def new_number(self, counter: Iterator[int]) -> int:
        return secrets.choice(_LASTING_NUMBERS)

    def check_old_number(self, number: int, what: str, *in_use: Container[int]) -> None:
        if not (self.has_returned and number in _LASTING_NUMBERS):
            super().check_old_number(number, what)
        if any(number in numbers for numbers in in_use):
            raise InvalidRequest(f"{what}: {number} is in use")

    def region_name(self, number: int) -> str:
        """Twenty digits, which no other region's name has: 1, the seconds to wait, and a hash."""
        digest = int.from_bytes(self._derive(b"region %d" % number)) % 10**15
        return f"1{self.seconds:04}{digest:015}"

    def serial(self, purpose: bytes, counter: Iterator[int]) -> int:
        return int.from_bytes(self._derive(purpose))

    def secret(self, prefix: str, read: bool, write: bool, nonce: bytes) -> str:
        """It covers the rights, so the token can come back with no others."""
        if not nonce:
            return super().secret(prefix, read, write, nonce)
        digest = self._derive(b"token %s %d %d %s" % (prefix.encode(), read, write, nonce))
        return base64.urlsafe_b64encode(digest[:18]).decode()

    def revoking(self, token: str, region: int) -> bool:
        issuer, _, region_name = parse(token)
        is_ours = (issuer, region_name) == (self.issuer, self.region_name(region))
        if is_ours and self.restoring:
            if len(self.revoked) >= _MOST_REVOKED:
                raise LimitExceeded("token: too many have been revoked ahead of Restore")
            self.revoked.add(token)
        return is_ours


def reconnect_seconds(region_name: str) -> int:
    """How long to wait for the owner of a region with this name. 0 if it never comes back."""
    return int(region_name[1:5]) if len(region_name) == 20 else 0


@lru_cache(maxsize=4096)
def owner_of(token: str) -> str:
    """The identity that made a token, or "" if none did."""
    issuer, _, region_name = parse(token)
    return issuer if reconnect_seconds(region_name) else ""


def seconds_to_wait(token: str) -> int:
    return reconnect_seconds(parse(token)[2])


class Identities:
    """Knows which identities are here, which have gone for good, and which may yet come."""

    def __init__(self, node: Node) -> None:
        self._node, self._loop = node, node.poller.loop
        self._present: dict[str, Identity] = {}
        self._gone: OrderedDict[str, None] = OrderedDict()
        #: By name, futures that end at the next news of it. A dict serves as an ordered set.
        self._watchers: dict[str, dict[asyncio.Future[None], None]] = {}
        #: How many of each tenant's clients have come back.
        self.reconnects: Counter[Tenant] = Counter()

    def arrive(self, identity: Identity, client: Client, held: ExitStack) -> None:
        """Give a new client its identity, until `held` closes."""
        if identity.issuer in self._present:
            raise Unavailable("identity: the client that had it has not ended yet")
        self._present[identity.issuer] = client.naming = identity
        self._gone.pop(identity.issuer, None)
        self._tell(identity.issuer)
        held.callback(self._leave, identity)
        client.resubmits = True
        self.reconnects[client.tenant] += identity.has_returned

    def restored(self, identity: Identity) -> None:
        identity.restoring = False
        identity.revoked.clear()
        self._tell(identity.issuer)

    def _leave(self, identity: Identity) -> None:
        del self._present[identity.issuer]
        if not (identity.restoring or self._node.exiting):
            self._gone[identity.issuer] = None
            if len(self._gone) > _MOST_REMEMBERED:
                self._gone.popitem(last=False)
        self._tell(identity.issuer)

    def knows(self, name: str) -> bool:
        """Whether that client is attached, or has been lately."""
        return name in self._present or name in self._gone

    def seconds_left(self, token: str) -> float:
        """How much longer to wait for a token's owner."""
        name, seconds = owner_of(token), seconds_to_wait(token)
        if not seconds or name in self._gone:
            return 0
        identity = self._present.get(name)
        if self._node.exiting or (identity and identity.restoring):
            return math.inf
        # It lost its daemon before this one started, so by then it has given up.
        return 0 if identity else max(0, self._node.serving_since + seconds - self._loop.time())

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
