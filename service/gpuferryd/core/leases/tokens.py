"""Make a lease's token. Its REGION is 2, the seconds to wait, `is_single` and a serial."""

import itertools

from gpuferryd.core.clients.client import Client
from gpuferryd.core.leases.lease import Lease
from gpuferryd.core.memory.naming import Naming
from gpuferryd.core.memory.regions import Region
from gpuferryd.core.memory.tokens import Tokens, check_nonce, check_same, parse

# The sixth of REGION's twenty digits, counted from the token's end, past a dot and the secret.
_IS_SINGLE_AT = 5 - 20 - 1 - 24


def is_for_one_transfer(token: str) -> bool:
    """Another node then knows, unasked, that a success has ended the lease."""
    return token[_IS_SINGLE_AT] == "1"


class LeaseTokens:
    """It owns only a count. The tokens belong to `Tokens`."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens, self._serials = tokens, itertools.count(1)

    def add(self, lease: Lease, client: Client, region: Region, nonce: bytes, old: str) -> str:
        """Give a lease a token: a new one, or the `old` one that this client has made."""
        check_nonce(nonce)
        tokens, naming = self._tokens, client.naming if nonce else Naming()
        address = parse(old)[1] if old else tokens.address
        is_single = is_for_one_transfer(old) if old and nonce else lease.terms.transfers == 1
        serial = naming.serial(b"lease %d %s" % (region.number, nonce), self._serials) % 10**14
        name = f"2{naming.seconds:04}{is_single:d}{serial:014}"
        prefix = tokens.prefix(naming, address, name)
        token = f"{prefix}.{naming.secret(prefix, lease.read, lease.write, nonce)}"
        if old:
            check_same(old, token)
        tokens.add_guarded(token, lease, region, client.budgets.tokens)
        return token
