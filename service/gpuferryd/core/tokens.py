"""Make, look up and end tokens."""

import asyncio
import math
import secrets
from collections.abc import Awaitable

from gpuferry.errors import AccessDenied, Error, InvalidRequest, NotFound
from gpuferryd.core.budgets import Budget
from gpuferryd.core.regions import Access, Region, quiet

_PREFIX = "gf1"


class Tokens:
    """A token reads `gf1.BOOT.REGION.SECRET`, so a dead one explains itself with nothing kept."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._boot = secrets.token_hex(6)
        self._live: dict[str, Access] = {}
        self._shared: dict[str, tuple[Region, Budget]] = {}

    def __len__(self) -> int:
        return len(self._live)

    def share(self, region: Region, budget: Budget, read: bool, write: bool, ttl: float) -> str:
        if not ttl > 0:
            raise InvalidRequest(f"ttl: must be a positive number of seconds, not {ttl}")
        budget.take()
        token = f"{_PREFIX}.{self._boot}.{region.number}.{secrets.token_urlsafe(18)}"
        access = self._live[token] = region.tokens[token] = Access(region, read, write)
        self._shared[str(region.number)] = region, budget
        if ttl < math.inf:
            access.expires = self._loop.time() + ttl
            access.expiry = self._loop.call_later(ttl, self._expire, token)
        return token

    def find(self, token: str) -> Access:
        access = self._live.get(token)
        if access is not None:
            if not access.expires or self._loop.time() < access.expires:
                return access
            self._expire(token)
        self._region_of(token)
        raise AccessDenied("token: it has been revoked or has expired")

    def _region_of(self, token: str) -> Region:
        fields = token.split(".", 4)
        if len(fields) != 4 or fields[0] != _PREFIX or len(fields[3]) != 24:
            raise InvalidRequest("token: not a gpuferry token, or not all of one")
        if fields[1] != self._boot:
            raise NotFound("token: it was made by another daemon, or before this one restarted")
        if fields[2] not in self._shared:
            raise NotFound("token: its region has been closed")
        return self._shared[fields[2]][0]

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
        access = self._live.pop(token, None)
        if access is None:
            return
        region = access.region
        del region.tokens[token]
        self._shared[str(region.number)][1].give()
        if access.expiry:
            access.expiry.cancel()
        access.stop(error)
        for transfer in access.transfers:
            region.draining[token] = access
            transfer.on_end(lambda _: self._drained(token, access))

    @staticmethod
    def _drained(token: str, access: Access) -> None:
        if not access.transfers:
            access.region.draining.pop(token, None)
