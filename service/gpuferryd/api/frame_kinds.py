"""Let a feature decode a kind of compact frame of its own."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gpuferry._shared.compact import PREPARED, UNOPENED
from gpuferry.errors import Unsupported
from gpuferryd.core.clients.client import Client
from gpuferryd.core.transfers.shortcuts import Template

#: Takes a frame and the position of its values, and returns those.
Unpack: TypeAlias = Callable[[Any, int], Sequence[Any]]
#: How to read the values of one description's frames, and a template that starts every one of them.
#: That template gives each transfer its `about`.
Decoded: TypeAlias = tuple[Unpack, Template]
#: Takes a description and the size of its values. Raises `struct.error` if they are malformed.
FrameKind: TypeAlias = Callable[[Client, bytes, int], Decoded]


def optional_kinds() -> dict[int, FrameKind]:
    """By a description's first byte, those of `local.proto` that are refused until replaced."""
    return dict.fromkeys((PREPARED, UNOPENED, UNOPENED + 1), _refuse)


def _refuse(client: Client, description: bytes, size: int) -> Decoded:
    raise Unsupported("this daemon takes no such compact frame")
