"""Offer a publisher's manifest under a token, and read those behind a subscriber's tokens."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral

import numpy as np
from google.protobuf.message import DecodeError

from gpuferry import Client, Error, InvalidRequest, LimitExceeded, Unsupported
from gpuferry.v1.weights_pb2 import Manifest
from gpuferry.weights._buffers import LABEL
from gpuferry.weights._layout import bytes_of

# The name of the region's one part. Whatever changes how peers work together must change it too.
_PART = "gpuferry.v1.Manifest"
# A subscriber lists every span of what is published, which takes about a second for this much.
_MOST_BYTES = 4 << 40


def share_manifest(ferry: Client, manifest: Manifest) -> str:
    data = manifest.SerializeToString()
    region = ferry.allocate_like({_PART: np.frombuffer(data, np.uint8)})
    region.write(data)
    return region.share()


def read_manifests(ferry: Client, tokens: str | Sequence[str], node: str) -> dict[str, Manifest]:
    """By what errors call each. All subscribers get the same order, however they order `tokens`."""
    if isinstance(tokens, bytes | Mapping) or not isinstance(tokens, Iterable):
        kind = type(tokens).__name__
        raise InvalidRequest(f"tokens: must be a Publisher's token or a list of them, not {kind}")
    if not (tokens := [tokens] if isinstance(tokens, str) else list(tokens)):
        raise InvalidRequest("tokens: needs those of all the publishers, but is empty")
    found: dict[str, tuple[str, Manifest]] = {}
    for position, token in enumerate(tokens):
        title = f"tokens[{position}]"
        try:
            manifest = _read(ferry, token)
        except Error as error:
            raise type(error)(f"{title}: {error}") from None
        if manifest.node and not node:
            raise Unsupported(f"{title}: cannot answer, since this node's daemon has no --listen")
        found[manifest.publisher] = title, manifest
    return dict(found[publisher] for publisher in sorted(found))


def _read(ferry: Client, token: str) -> Manifest:
    theirs = ferry.open(token)
    if [part.name for part in theirs.parts] != [_PART]:
        raise InvalidRequest("is not the token of a Publisher")
    with ferry.allocate_like(theirs, "cpu") as mine:
        ferry.get(theirs, mine, label=LABEL).wait()
        return _checked(mine.read())


def _checked(data: bytes) -> Manifest:
    try:
        manifest = Manifest.FromString(data)
    except DecodeError:
        raise InvalidRequest("its manifest cannot be decoded") from None
    for box in manifest.boxes:
        dimensions, numbers = len(box.shape), [*box.offset, *box.shape, *box.whole_shape]
        has_rank = len(box.offset) == dimensions and len(box.whole_shape) in (0, dimensions)
        if not (has_rank and dimensions <= 32 and all(0 <= it < 1 << 50 for it in numbers)):
            raise InvalidRequest("its manifest has a box that lies in no tensor")
    nbytes = sum(map(bytes_of, manifest.boxes))
    if nbytes > _MOST_BYTES:
        raise LimitExceeded(f"publishes {nbytes} bytes; one publisher may have {_MOST_BYTES}")
    return manifest


def checked_integer(value: object, name: str, least: int = 1 - (1 << 63)) -> int:
    """An argument that is to travel in a message."""
    if not (isinstance(value, Integral) and abs(number := int(value)) < 1 << 63):
        raise InvalidRequest(f"{name}: {value!r} is not a 64-bit integer")
    if number < least:
        raise InvalidRequest(f"{name}: must be at least {least}, not {number}")
    return number
