"""Let a feature hold back the work for some tokens, until it has cleared them on a link."""

from collections.abc import Callable

from gpuferryd.core.transfers.transfer import Transfer


class Gate:
    """The dialer waits at it for a token whose key is not among its link's `cleared`.

    A transfer all of whose tokens have keys outlives its link, if it has not begun: it is withdrawn
    and waits here again. This base holds nothing back.
    """

    #: Gives a token's key, or "" for one that never waits. Each transfer calls it.
    key_of: Callable[[str], str] = staticmethod(lambda token: "")

    async def wait(self, transfer: Transfer, address: str, token: str) -> None:
        """Until some link to that address has had the token's key added to its `cleared`."""
