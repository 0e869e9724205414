"""Hand back what has not begun as the daemon drains, for its client to give to our successor."""

from gpuferry.errors import Error
from gpuferryd.core.clients.client import Client


def hand_back(client: Client, refusal: Error) -> None:
    for transfer in tuple(client.transfers.values()) if client.resubmits else ():
        if transfer.preconditions:
            transfer.stop(refusal)
