"""Encode and decode the `lease` message."""

from gpuferry import errors
from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.leases.holders import Event, LeaseNews
from gpuferryd.core.leases.lease import LONGEST_CAUSE


def encode(news: LeaseNews) -> pb.PeerMessage:
    token, event, client, error = news
    message = pb.PeerMessage()
    it = message.lease
    it.token, it.event, it.client = token, int(event), client  # type: ignore[assignment]
    if error and event is Event.FAILED:
        it.error.CopyFrom(errors.encode(error))
    return message


def decode(message: pb.LeaseNews) -> LeaseNews | None:
    """None for an event of a later release."""
    if not min(Event) <= message.event <= max(Event):
        return None
    error = errors.decode(message.error) if message.HasField("error") else None
    cause = error and errors.again(error, LONGEST_CAUSE)
    return LeaseNews(message.token, Event(message.event), message.client, cause)
