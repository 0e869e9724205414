"""Make, look up and end tokens."""

import asyncio
import math
import re
import secrets
from collections import OrderedDict
from collections.abc import Awaitable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from gpuferry.errors import AccessDenied, Error, InvalidRequest, NotFound, again
from gpuferryd.core.clients.client import Client
from gpuferryd.core.memory.guard import Guard
from gpuferryd.core.memory.naming import Naming
from gpuferryd.core.memory.regions import Access, Region, quiet
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.budgets import Budget

_FORMAT = re.compile(r"gf1\.([0-9a-f]{12})\.([0-9a-f]{0,520})\.(\d{1,20})\.[\w-]{24}", re.ASCII)
_NONCE_BYTES = 16
# The causes of so many ends are remembered. A token that ended earlier gets a less exact error.
_MOST_CAUSES = 16_384
#: So many digits of a boot id are the same for each run of the daemon on one node.
NODE_DIGITS = 4
NO_LISTEN = "another daemon made it, and that one has no --listen for others to reach it"


class Rights(NamedTuple):
    """What a new token allows, and for how many seconds."""

    read: bool
    write: bool
    ttl: float
    #: For `Naming.secret`. Empty for a random token.
    nonce: bytes = b""


@lru_cache(maxsize=4096)
def parse(token: str) -> tuple[str, str, str]:
    """A token's issuer, its address and its region's name."""
    if match := _FORMAT.fullmatch(token):
        with suppress(ValueError):
            return match[1], bytes.fromhex(match[2]).decode(), match[3]
    raise InvalidRequest("token: not a gpuferry token, or not all of one")


def region_key(token: str) -> str:
    """Equal for all tokens of one region."""
    return token.rpartition(".")[0]


def check_same(given: str, derived: str) -> None:
    """A client may bring back only a token that can be derived from its own key."""
    if not secrets.compare_digest(given, derived):
        raise AccessDenied("token: this client did not make it, for this region and rights")


def check_nonce(nonce: bytes) -> None:
    if len(nonce) not in (0, _NONCE_BYTES):
        raise InvalidRequest(f"nonce: must have {_NONCE_BYTES} bytes")


class Issuers:
    """Knows who has issued this node's tokens. This base knows only this run of the daemon."""

    def claims(self, token: str, address: str, region_name: str, asker: Client) -> bool:
        """Whether a token is this node's, though it has another issuer and another address."""
        return False

    def check_pending(self, token: str) -> None:
        """For a token that is not live. Raises `NotYet` if it may become so."""

    def why_gone(self, token: str, boot: str) -> Error | None:
        """None if the token's issuer is known here. `boot` is this run's."""
        issuer, address, _ = parse(token)
        if issuer == boot:
            return None
        is_ours = address or issuer[:NODE_DIGITS] == boot[:NODE_DIGITS]
        return NotFound(f"token: {'its daemon has restarted' if is_ours else NO_LISTEN}")


class Tokens:
    """Owns the access behind each of this daemon's tokens, until it is revoked, expires or closes.

    A token reads `gf1.BOOT.ADDRESS.REGION.SECRET`, so it says which daemon to ask. Its owner's
    `Naming` may choose BOOT, REGION and SECRET. A guarded token has a REGION of its own, since
    other nodes remember shapes by that.
    """

    def __init__(self, address: str, node: str) -> None:
        """`node` has `NODE_DIGITS` hexadecimal digits."""
        self._loop = asyncio.get_running_loop()
        self.boot, self.address = node + secrets.token_hex(6)[NODE_DIGITS:], address
        self.live: dict[str, Access] = {}
        #: Those that `guard` covers are apart, since the fast paths look only in `live`.
        self.guarded: dict[str, Access] = {}
        self.guard = Guard()
        #: Why the latest tokens, and regions by their `region_key`, have ended.
        self._causes: OrderedDict[str, Error] = OrderedDict()
        self.issuers = Issuers()
        #: Regions that have had a token, by `region_key`, each with the budget for its tokens.
        self._shared: dict[str, tuple[Region, Budget]] = {}

    def remote_address(self, token: str, asker: Client) -> str:
        """The address of the other daemon that made a token, or "" if it would be ours."""
        if token in self.guarded:  # Each is new, and so would have to be parsed.
            return ""
        boot, address, region = parse(token)
        if boot == self.boot or address == self.address:
            return ""
        return "" if self.issuers.claims(token, address, region, asker) else address

    def allowing(self, token: str, writing: bool, transfer: Transfer) -> Access:
        """A token's access, if it lets this transfer write, or else read."""
        access = self.live.get(token)
        if access is None or access.expires:
            (access := self.find(token)).count(transfer)
        if not (access.write if writing else access.read):
            raise self.lacks_right(writing, token)
        return access

    def lacks_right(self, writing: bool, token: str) -> AccessDenied:
        side, right = ("destination", "write") if writing else ("source", "read")
        if self.guard.covers(token):
            return AccessDenied(f"{side}: the {self.guard.noun} was made with write={not writing}")
        return AccessDenied(f"{side}: the token was shared without {right}=True")

    def share(self, region: Region, budget: Budget, rights: Rights, naming: Naming) -> str:
        check_nonce(rights.nonce)
        prefix = self.prefix(naming, self.address, naming.region_name(region.number))
        token = f"{prefix}.{naming.secret(prefix, rights.read, rights.write, rights.nonce)}"
        self.add(token, region, budget, rights)
        return token

    def add_guarded(self, token: str, access: Access, region: Region, budget: Budget) -> None:
        """For a token that `guard` covers, and whose REGION is its own."""
        if (prefix := region_key(token)) in self._shared:
            raise InvalidRequest(f"nonce: another {self.guard.noun} has it")
        budget.take()
        self.list_region(prefix, region, budget)
        self.guarded[token] = region.tokens[token] = access

    def prefix(self, naming: Naming, address: str, region_name: str) -> str:
        """All of a token but its secret."""
        return f"gf1.{naming.issuer or self.boot}.{address.encode().hex()}.{region_name}"

    def is_listed(self, prefix: str) -> bool:
        return prefix in self._shared

    def list_region(self, prefix: str, region: Region, budget: Budget) -> None:
        """From now on, a token with this prefix that is not live counts as revoked."""
        if self._shared.setdefault(prefix, (region, budget))[0] is not region:
            raise AccessDenied("token: another region has its name")
        region.prefixes.add(prefix)

    def add(self, token: str, region: Region, budget: Budget, rights: Rights) -> None:
        if not rights.ttl > 0:
            raise InvalidRequest(f"ttl: must be a positive number of seconds, not {rights.ttl}")
        if token in self.live:  # The same request has been made before.
            return
        self.list_region(region_key(token), region, budget)
        budget.take()
        access = Access(region.number, region.own.shape, region.mailbox, rights.read, rights.write)
        self.live[token] = region.tokens[token] = access
        access.owner = region.own.owner
        if rights.ttl < math.inf:
            access.expires = self._loop.time() + rights.ttl
            access.expiry = self._loop.call_later(rights.ttl, self._expire, token)

    def find(self, token: str) -> Access:
        access = self.live.get(token) or self.guarded.get(token)
        if access is not None:
            if not access.has_expired():
                return access
            self._expire(token)
        self.issuers.check_pending(token)
        if cause := self._causes.get(token):
            raise again(cause)
        self._region_of(token)  # It raises if there is a more exact cause.
        raise AccessDenied("token: it has been revoked or has expired")

    def _region_of(self, token: str) -> Region:
        key = region_key(token)
        if shared := self._shared.get(key):
            return shared[0]
        raise again(self._causes.get(key) or self._unknown(token))

    def _unknown(self, token: str) -> Error:
        """For a token whose region is not open, and whose end is not remembered."""
        if error := self.issuers.why_gone(token, self.boot):
            return error
        if self.guard.covers(token):
            return AccessDenied(f"token: its {self.guard.noun} has ended")
        return NotFound("token: its region has been closed")

    def revoke(self, region: Region, token: str, naming: Naming) -> Awaitable[None] | None:
        """Takes effect at once. The result, if any, ends when the token's transfers have."""
        has_ended = self.guard.covers(token) and token not in self.guarded
        is_of_region = naming.revoking(token, region.number)
        if not (is_of_region or has_ended) and self._region_of(token) is not region:
            raise InvalidRequest("token: it was made for another region")
        self.end(token, AccessDenied("token: it has been revoked"))
        return quiet([region.draining[token]]) if token in region.draining else None

    def close(self, region: Region, error: Error) -> None:
        for token in list(region.tokens):
            # One cause will do for all of its tokens, except for guarded ones, with other keys.
            self.end(token, error, remember=token in self.guarded)
        # A holder that comes later must learn which of its arguments is at fault.
        cause = type(error)("token: " + str(error).removeprefix("token: "))
        while region.prefixes:
            del self._shared[prefix := region.prefixes.pop()]
            self._remember(prefix, cause)

    def _remember(self, key: str, cause: Error) -> None:
        self._causes[key] = cause
        if len(self._causes) > _MOST_CAUSES:
            self._causes.popitem(last=False)

    def _expire(self, token: str) -> None:
        self.end(token, AccessDenied("token: it has expired"))

    def end(self, token: str, error: Error, remember: bool = True) -> None:
        """Stop its transfers with this error, and refuse new ones."""
        guarded = self.guarded.pop(token, None)
        if (access := guarded or self.live.pop(token, None)) is None:
            return
        region, budget = self._shared[key := region_key(token)]
        if guarded:
            del self._shared[key]
            region.prefixes.remove(key)
        del region.tokens[token]
        budget.give()
        if remember:
            self._remember(token, error)
        if access.expiry:
            access.expiry.cancel()
        access.stop(error)
        for transfer in access.transfers:
            region.draining[token] = access
            transfer.on_end(lambda _: self._drained(region, token, access))

    @staticmethod
    def _drained(region: Region, token: str, access: Access) -> None:
        if not access.transfers:
            region.draining.pop(token, None)
