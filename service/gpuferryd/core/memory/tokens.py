"""Make, look up and end tokens."""

import asyncio
import math
import re
import secrets
from collections import OrderedDict
from collections.abc import Awaitable, Container
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from gpuferry.errors import AccessDenied, Error, InvalidRequest, NotFound, Unavailable, again
from gpuferryd.core.memory.guard import Guard
from gpuferryd.core.memory.identities import Identities, Identity, reconnect_seconds
from gpuferryd.core.memory.regions import Access, Region, quiet
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.budgets import Budget

_FORMAT = re.compile(r"gf1\.([0-9a-f]{12})\.([0-9a-f]{0,520})\.(\d{1,20})\.[\w-]{24}", re.ASCII)
_NONCE_BYTES = 16
# The causes of so many ends are remembered. A token that ended earlier gets a less exact error.
_MOST_CAUSES = 16_384
#: So many digits of a boot id are the same for each run of the daemon on one node.
NODE_DIGITS = 4


class OwnerAway(Unavailable):
    """A token's owner has yet to come back from a restart. `OwnerWaits` can wait for that."""

    token = ""

    @classmethod
    def of(cls, token: str) -> "OwnerAway":
        error = cls("token: its owner has not come back since its daemon restarted")
        error.token = token
        return error


class Rights(NamedTuple):
    """What a new token allows, and for how many seconds."""

    read: bool
    write: bool
    ttl: float
    #: Tells apart the tokens of a client that has an identity. Empty for a random one.
    nonce: bytes = b""


@lru_cache(maxsize=4096)
def parse(token: str) -> tuple[str, str, str]:
    """A token's boot id or identity, its address and its region's name."""
    if match := _FORMAT.fullmatch(token):
        with suppress(ValueError):
            return match[1], bytes.fromhex(match[2]).decode(), match[3]
    raise InvalidRequest("token: not a gpuferry token, or not all of one")


@lru_cache(maxsize=4096)
def owner_of(token: str) -> tuple[str, int]:
    """The identity that made a token and how long to wait for it, or "" and 0 if none did."""
    maker, _, region = parse(token)
    return (maker, seconds) if (seconds := reconnect_seconds(region)) else ("", 0)


def region_key(token: str) -> str:
    """Equal for all tokens of one region."""
    return token.rpartition(".")[0]


def check_nonce(nonce: bytes) -> None:
    if len(nonce) not in (0, _NONCE_BYTES):
        raise InvalidRequest(f"nonce: must have {_NONCE_BYTES} bytes")


class Tokens:
    """Owns the access behind each of this daemon's tokens, until it is revoked, expires or closes.

    A token reads `gf1.BOOT.ADDRESS.REGION.SECRET`, so it says which daemon to ask. For an owner
    that has an `Identity`, that gives BOOT, REGION and SECRET, so the token is good for later
    daemons too. A guarded token has a REGION of its own, since other nodes remember shapes by that.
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
        self.identities = Identities()
        #: Regions that have had a token, by `region_key`, each with the budget for its tokens.
        self._shared: dict[str, tuple[Region, Budget]] = {}

    def remote_address(self, token: str, former: Container[str] = ()) -> str:
        """The address of the other daemon that made a token, or "" if it would be ours.

        `former` are those that the caller knows earlier daemons of this node to have had.
        """
        if token in self.guarded:  # Each is new, and so would have to be parsed.
            return ""
        boot, address, region = parse(token)
        if boot == self.boot or address == self.address:
            return ""
        moved = reconnect_seconds(region) and (
            address in former or region_key(token) in self._shared
        )
        return "" if moved else address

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

    def share(
        self, region: Region, budget: Budget, rights: Rights, identity: Identity | None
    ) -> str:
        check_nonce(rights.nonce)
        prefix, secret = self._prefix(region, identity, self.address), secrets.token_urlsafe(18)
        if identity and rights.nonce:
            secret = identity.secret(prefix, rights.read, rights.write, rights.nonce)
        self._add(token := f"{prefix}.{secret}", region, budget, rights)
        return token

    def restore(
        self, token: str, region: Region, budget: Budget, rights: Rights, identity: Identity
    ) -> None:
        """Make a token of an earlier daemon work again, if `identity` made it with these rights."""
        prefix = self._prefix(region, identity, parse(token)[1])
        secret = identity.secret(prefix, rights.read, rights.write, rights.nonce)
        if not secrets.compare_digest(token, f"{prefix}.{secret}"):
            raise AccessDenied("token: this client did not make it, for this region and rights")
        if token not in identity.revoked:
            self._add(token, region, budget, rights)

    def add_guarded(self, token: str, access: Access, region: Region, budget: Budget) -> None:
        """For a token that `guard` covers, and whose REGION is its own."""
        if (prefix := region_key(token)) in self._shared:
            raise InvalidRequest(f"nonce: another {self.guard.noun} has it")
        budget.take()
        self._list(prefix, region, budget)
        self.guarded[token] = region.tokens[token] = access

    def note_restored(self, region: Region, budget: Budget, identity: Identity) -> None:
        """From now on, a token of this region that has not come back counts as revoked."""
        self._list(self._prefix(region, identity, self.address), region, budget)

    @staticmethod
    def _made_by(token: str, region: Region, identity: Identity) -> bool:
        name, _, region_name = parse(token)
        return (name, region_name) == (identity.name, identity.region_name(region.number))

    def _prefix(self, region: Region, identity: Identity | None, address: str) -> str:
        maker = identity.name if identity else self.boot
        name = identity.region_name(region.number) if identity else region.number
        return f"gf1.{maker}.{address.encode().hex()}.{name}"

    def _list(self, prefix: str, region: Region, budget: Budget) -> None:
        if self._shared.setdefault(prefix, (region, budget))[0] is not region:
            raise AccessDenied("token: another region has its name")
        region.prefixes.add(prefix)

    def _add(self, token: str, region: Region, budget: Budget, rights: Rights) -> None:
        if not rights.ttl > 0:
            raise InvalidRequest(f"ttl: must be a positive number of seconds, not {rights.ttl}")
        if token in self.live:  # The same request has been made before.
            return
        self._list(region_key(token), region, budget)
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
        if self.identities.seconds_left(*owner_of(token)):
            raise OwnerAway.of(token)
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
        maker, address, region = parse(token)
        no_listen = "another daemon made it, and that one has no --listen for others to reach it"
        if reconnect_seconds(region) and not self.identities.knows(maker):
            return NotFound("token: its owner has gone" + f", or {no_listen}" * (not address))
        if not reconnect_seconds(region) and maker != self.boot:
            is_ours = address or maker[:NODE_DIGITS] == self.boot[:NODE_DIGITS]
            return NotFound(f"token: {'its daemon has restarted' if is_ours else no_listen}")
        if self.guard.covers(token):
            return AccessDenied(f"token: its {self.guard.noun} has ended")
        return NotFound("token: its region has been closed")

    def revoke(
        self, region: Region, token: str, identity: Identity | None
    ) -> Awaitable[None] | None:
        """Takes effect at once. The result, if any, ends when the token's transfers have."""
        has_ended = self.guard.covers(token) and token not in self.guarded
        if identity and self._made_by(token, region, identity):
            identity.note_revoked(token)
        elif not has_ended and self._region_of(token) is not region:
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
