"""Define NIXL's exceptions, and translate gpuferry's errors into them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import gpuferry


class NixlError(Exception):
    """The base of the adapter's exceptions. NIXL itself has no common base."""


class nixlBackendError(NixlError):
    """A failure that no other exception describes, such as a timeout or a GPU's error."""


class nixlCancelledError(NixlError):
    """The transfer was cancelled."""


class nixlInvalidParamError(NixlError):
    """An argument is wrong."""


class nixlMismatchError(NixlError):
    """Metadata or serialized descriptors did not come from this adapter."""


class nixlNoTelemetryError(NixlError):
    """Telemetry is off, or the transfer has not ended."""


class nixlNotAllowedError(NixlError):
    """The daemon denied access."""


class nixlNotFoundError(NixlError):
    """An agent, a back end or some memory is unknown, or has been removed."""


class nixlNotPostedError(NixlError):
    """A handle's state was asked for before its transfer was started."""


class nixlNotSupportedError(NixlError):
    """The adapter or the daemon cannot do this."""


class nixlRemoteDisconnectError(NixlError):
    """The peer has died, restarted or deregistered the memory."""


class nixlRepostActiveError(NixlError):
    """A handle was posted again before its transfer had ended."""


class nixlUnknownError(NixlError):
    """Never raised here. It exists so that callers can name it."""


class Missing(nixlNotSupportedError, AttributeError):
    """The caller has asked for a part of NIXL that the adapter does not offer.

    It is also an AttributeError, so that testing for a feature with `hasattr` gives the right
    answer.
    """

    def __init__(self, name: str) -> None:
        super().__init__(f"gpuferry's NIXL adapter does not offer {name}")


#: What a token gives once its owner has deregistered the memory, died or restarted.
TOKEN_ENDED = gpuferry.NotFound, gpuferry.AccessDenied


@cache
def both(
    kind: type[Exception], released: type[Exception] = nixlInvalidParamError
) -> type[Exception]:
    """NIXL's class of exception, for a case in which release 0.1 raised another.

    It has the name of NIXL's, and can be caught as either.
    """
    members = {"__module__": kind.__module__, "__reduce__": lambda error: (kind, error.args)}
    return type(kind.__name__, (kind, released), members)


_KINDS: dict[type[Exception], type[NixlError]] = {
    gpuferry.InvalidRequest: nixlInvalidParamError,
    gpuferry.AccessDenied: nixlNotAllowedError,
    gpuferry.Unsupported: nixlNotSupportedError,
    gpuferry.Cancelled: nixlCancelledError,
}


def translate(error: Exception, with_peer: bool = False) -> NixlError:
    """NIXL's exception for an error. `with_peer` says that the call involved another agent."""
    # A token is not found once its owner has died, restarted or deregistered.
    if with_peer and isinstance(error, gpuferry.Unavailable | gpuferry.NotFound):
        return nixlRemoteDisconnectError(str(error))
    return _KINDS.get(type(error), nixlBackendError)(str(error))


@contextmanager
def translated(with_peer: bool = False) -> Iterator[None]:
    try:
        yield
    except (gpuferry.Error, TimeoutError) as error:
        raise translate(error, with_peer) from error
