"""Choose the numbers and the tokens' secrets for what one client makes."""

import secrets
from collections.abc import Container, Iterator

from gpuferry.errors import InvalidRequest


class Naming:
    """This base gives names that end with this run of the daemon. A feature may give others."""

    #: Stands in the client's tokens in place of the daemon's boot id, unless it is empty.
    issuer = ""
    #: How long holders of its tokens wait for it, if they cannot reach it.
    seconds = 0
    #: The client is bringing back names that it has had before.
    restoring = False

    def new_number(self, counter: Iterator[int]) -> int:
        """For a region, or whatever else the client names by a number of the daemon's choice."""
        return next(counter)

    def check_old_number(self, number: int, what: str, *in_use: Container[int]) -> None:
        """Raise unless the client may choose this number itself."""
        raise InvalidRequest(f"{what}: only a client that has returned may give its old number")

    def region_name(self, number: int) -> str:
        """The REGION of that region's tokens."""
        return str(number)

    def serial(self, purpose: bytes, counter: Iterator[int]) -> int:
        """For a token that needs a REGION of its own. No two of those have the same `purpose`."""
        return next(counter)

    def secret(self, prefix: str, read: bool, write: bool, nonce: bytes) -> str:
        """The end of a token."""
        return secrets.token_urlsafe(18)

    def revoking(self, token: str, region: int) -> bool:
        """Told of each revoke. True if the token is sure to be of that region, even if unknown."""
        return False
