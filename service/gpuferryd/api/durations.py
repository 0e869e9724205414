"""Decode the fields of requests that hold a number of seconds."""

import asyncio
import math

from google.protobuf.message import Message

from gpuferry.errors import InvalidRequest
from gpuferry.v1 import ferry_pb2 as pb


def seconds_in(request: Message, field: str, default: float = math.inf) -> float:
    """The value of an optional field, or the default if it is left out."""
    seconds: float = getattr(request, field) if request.HasField(field) else default
    if not seconds >= 0:
        raise InvalidRequest(f"{field}: {seconds} is not a number of seconds")
    return seconds


def within(request: pb.WaitRequest | pb.ReceiveRequest) -> asyncio.Timeout:
    """Bounds a block by the request's timeout."""
    seconds = seconds_in(request, "timeout")
    return asyncio.timeout(seconds if seconds < math.inf else None)
