"""NIXL's exceptions, and which of ours becomes which."""

from collections.abc import Iterator
from contextlib import contextmanager

import gpuferry


class NixlError(Exception):
    """NIXL itself has no common base."""


class nixlBackendError(NixlError): ...


class nixlCancelledError(NixlError): ...


class nixlInvalidParamError(NixlError): ...


class nixlMismatchError(NixlError): ...


class nixlNoTelemetryError(NixlError): ...


class nixlNotAllowedError(NixlError): ...


class nixlNotFoundError(NixlError): ...


class nixlNotPostedError(NixlError): ...


class nixlNotSupportedError(NixlError): ...


class nixlRemoteDisconnectError(NixlError): ...


class nixlRepostActiveError(NixlError): ...


class nixlUnknownError(NixlError): ...


class Missing(nixlNotSupportedError, AttributeError):
    """An AttributeError too, so that a caller's test for a feature gives the right answer."""

    def __init__(self, name: str) -> None:
        super().__init__(f"gpuferry's NIXL adapter does not offer {name}")


_KINDS: dict[type[Exception], type[NixlError]] = {
    gpuferry.InvalidRequest: nixlInvalidParamError,
    gpuferry.AccessDenied: nixlNotAllowedError,
    gpuferry.Unsupported: nixlNotSupportedError,
    gpuferry.Cancelled: nixlCancelledError,
}


def translate(error: Exception, with_peer: bool = False) -> NixlError:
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
