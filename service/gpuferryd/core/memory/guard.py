"""Let a feature have tokens whose every use it sees."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gpuferry.errors import Error
from gpuferryd.core.transfers.transfer import Transfer

if TYPE_CHECKING:
    from gpuferryd.core.clients.client import Client


class Guard:
    """Hears what this node's clients do with the tokens that it covers. This base covers none.

    Those tokens may be of any node. No template is made for one, and no shortcut takes it.
    """

    #: What errors call the thing behind such a token.
    noun = "token"

    @staticmethod
    def covers(token: str) -> bool:
        """It may be given any string."""
        return False

    def opened(self, client: "Client", token: str) -> None:
        """The client has called Open with one of them."""

    def used(self, transfer: Transfer, tokens: Iterable[str]) -> None:
        """A transfer names some of them. Raises to refuse it."""

    def refused(self, client: "Client", tokens: Iterable[str], error: Error) -> None:
        """A transfer has been refused, perhaps too early for `used`. Any tokens may be given."""
