"""At the end that has accepted a link: hear of the peer's clients that hold our leases."""

from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.clients.node import Node
from gpuferryd.core.leases.remote_holders import RemoteHolders
from gpuferryd.transports.link.leases.news import decode, encode
from gpuferryd.transports.link.link import Link


def follow_holders(node: Node, link: Link) -> None:
    """For each new link, until it ends."""
    if link.dialled:
        return
    holders = RemoteHolders(node.registry.tokens, lambda news: link.send_soon(encode(news)))

    def hear(message: pb.PeerMessage) -> None:
        if news := decode(message.lease):
            holders.hear(news, link.name)

    link.handlers["lease"] = hear
    link.held.callback(lambda: holders.close(None if node.transfers.refusal else link.lost))
