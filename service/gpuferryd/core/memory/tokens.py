"""Make, look up and end tokens."""

import asyncio
import math
import re
import secrets
from collections.abc import Awaitable
from contextlib import suppress
from functools import lru_cache

from gpuferry.errors import AccessDenied, Error, InvalidRequest, NotFound
from gpuferryd.core.memory.regions import Access, Region, quiet
from gpuferryd.runtime.budgets import Budget

_FORMAT = re.compile(r"gf1\.([0-9a-f]{12})\.([0-9a-f]{0,520})\.(\d{1,20})\.[\w-]{24}", re.ASCII)


@lru_cache(maxsize=4096)
def _parse(token: str) -> tuple[str, str, str]:
    """A token's boot id, address and region."""
    if match := _FORMAT.fullmatch(token):
        with suppress(ValueError):
            return match[1], bytes.fromhex(match[2]).decode(), match[3]
    raise InvalidRequest("token: not a gpuferry token, or not all of one")


def region_key(token: str) -> str:
    """Equal for all tokens of one region."""
    return token.rpartition(".")[0]


def lacks_right(writing: bool) -> AccessDenied:
    side, right = ("destination", "write") if writing else ("source", "read")
    return AccessDenied(f"{side}: the token was shared without {right}=True")


class Tokens:
    """Owns the access behind each of this daemon's tokens, until it is revoked, expires or closes.

    A token reads `gf1.BOOT.ADDRESS.REGION.SECRET`. So it says which daemon to ask, and the cause of
    a dead token's failure can be named with no record of dead tokens.
    """

    def __init__(self, address: str) -> None:
        self._loop = asyncio.get_running_loop()
        self.boot, self.address = secrets.token_hex(6), address
        self.live: dict[str, Access] = {}
        #: Regions that have had a token, by number, each with the budget that its tokens count in.
        self._shared: dict[str, tuple[Region, Budget]] = {}

    def remote_address(self, token: str) -> str:
        """The address of the other daemon that made a token, or "" if it would be ours."""
        boot, address, _ = _parse(token)
        return "" if boot == self.boot or address == self.address else address

    def allowing(self, token: str, writing: bool) -> Access:
        """A token's access, if it has the right to be written to, or else read from."""
        access = self.live.get(token)
        if access is None or access.expires:
            access = self.find(token)
        if not (access.write if writing else access.read):
            raise lacks_right(writing)
        return access

    def share(self, region: Region, budget: Budget, read: bool, write: bool, ttl: float) -> str:
        if not ttl > 0:
            raise InvalidRequest(f"ttl: must be a positive number of seconds, not {ttl}")
        budget.take()
        where = f"{self.boot}.{self.address.encode().hex()}.{region.number}"
        token = f"gf1.{where}.{secrets.token_urlsafe(18)}"
        access = Access(region.number, region.own.shape, region.mailbox, read, write)
        self.live[token] = region.tokens[token] = access
        self._shared[str(region.number)] = region, budget
        if ttl < math.inf:
            access.expires = self._loop.time() + ttl
            access.expiry = self._loop.call_later(ttl, self._expire, token)
        return token

    def find(self, token: str) -> Access:
        access = self.live.get(token)
        if access is not None:
            if not access.has_expired():
                return access
            self._expire(token)
        self._region_of(token)  # It raises if there is a more exact cause.
        raise AccessDenied("token: it has been revoked or has expired")

    def _region_of(self, token: str) -> Region:
        boot, _, region = _parse(token)
        if boot != self.boot:
            raise NotFound("token: its daemon has restarted, or is another that has no --listen")
        if region not in self._shared:
            raise NotFound("token: its region has been closed")
        return self._shared[region][0]

    def revoke(self, region: Region, token: str) -> Awaitable[None] | None:
        """Takes effect at once. The result, if any, ends when the token's transfers have."""
        if self._region_of(token) is not region:
            raise InvalidRequest("token: it was made for another region")
        self._end(token, AccessDenied("token: it has been revoked"))
        return quiet([region.draining[token]]) if token in region.draining else None

    def close(self, region: Region, error: Error) -> None:
        for token in list(region.tokens):
            self._end(token, error)
        self._shared.pop(str(region.number), None)

    def _expire(self, token: str) -> None:
        self._end(token, AccessDenied("token: it has expired"))

    def _end(self, token: str, error: Error) -> None:
        access = self.live.pop(token, None)
        if access is None:
            return
        region, budget = self._shared[str(access.region_number)]
        del region.tokens[token]
        budget.give()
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
