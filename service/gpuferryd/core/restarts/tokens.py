"""Recognize the tokens that identities have made, and bring those of an earlier daemon back."""

from functools import partial

from gpuferry.errors import Error, NotFound
from gpuferryd.core.clients.client import Client
from gpuferryd.core.memory.regions import Region
from gpuferryd.core.memory.tokens import (
    NO_LISTEN,
    Issuers,
    Rights,
    Tokens,
    check_same,
    parse,
    region_key,
)
from gpuferryd.core.restarts.identities import Identities, Identity, owner_of, reconnect_seconds
from gpuferryd.core.restarts.owner_waits import OWNER_AWAY, OwnerWaits
from gpuferryd.core.transfers.not_yet import NotYet


class LastingTokens(Issuers):
    """It owns nothing. The tokens belong to `Tokens`."""

    def __init__(self, tokens: Tokens, identities: Identities, waits: OwnerWaits) -> None:
        self._tokens, self._identities, self._waits = tokens, identities, waits

    def claims(self, token: str, address: str, region_name: str, asker: Client) -> bool:
        """This node's address may have changed in a restart."""
        # The length alone spares most tokens a call.
        if len(region_name) < 20 or not reconnect_seconds(region_name):
            return False
        was_ours = isinstance(it := asker.naming, Identity) and address in it.former_addresses
        return was_ours or self._tokens.is_listed(region_key(token))

    def check_pending(self, token: str) -> None:
        if self._identities.seconds_left(token):
            raise self._not_yet(token)

    def _not_yet(self, token: str) -> NotYet:
        error = NotYet(OWNER_AWAY)
        error.delay = partial(self._waits.until_back, token=token)
        return error

    def why_gone(self, token: str, boot: str) -> Error | None:
        if not (owner := owner_of(token)):
            return super().why_gone(token, boot)
        if self._identities.knows(owner):
            return None
        return NotFound("token: its owner has gone" + f", or {NO_LISTEN}" * (not parse(token)[1]))

    def restore(
        self, client: Client, identity: Identity, token: str, region: Region, rights: Rights
    ) -> None:
        """Make a token of an earlier daemon work again, if `identity` made it with these rights."""
        prefix = self._tokens.prefix(identity, parse(token)[1], identity.region_name(region.number))
        secret = identity.secret(prefix, rights.read, rights.write, rights.nonce)
        check_same(token, f"{prefix}.{secret}")
        if token not in identity.revoked:
            self._tokens.add(token, region, client.budgets.tokens, rights)

    def restored(self, client: Client, identity: Identity) -> None:
        """From now on, a token of the client's that has not come back counts as revoked."""
        tokens = self._tokens
        for region in client.regions.values():
            prefix = tokens.prefix(identity, tokens.address, identity.region_name(region.number))
            tokens.list_region(prefix, region, client.budgets.tokens)
        self._identities.restored(identity)
