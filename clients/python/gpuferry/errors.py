"""The errors of the API, one gRPC status code each."""

from typing import ClassVar

from gpuferry.v1 import ferry_pb2 as pb


class Error(Exception):
    """Base of every gpuferry error."""

    code: ClassVar[int] = 2
    #: The daemon is exiting, and the request has had no effect.
    not_started = False

    def __init__(self, message: str, outcome_unknown: bool = False) -> None:
        super().__init__(message)
        #: Contact was lost at a moment when the transfer may already have succeeded.
        self.outcome_unknown = outcome_unknown


class Cancelled(Error):
    """The transfer was cancelled, or one that it came after failed."""

    code = 1


class InvalidRequest(Error):
    """An argument is wrong. Nothing was written."""

    code = 3


class DeadlineExceeded(Error):
    """The transfer did not finish within its timeout."""

    code = 4


class NotFound(Error):
    """The region is closed, or never existed on this run of the daemon."""

    code = 5


class AccessDenied(Error):
    """The token lacks the right, has been revoked or has expired."""

    code = 7


class LimitExceeded(Error):
    """A limit or one of the client's budgets would be passed."""

    code = 8


class Unsupported(Error):
    """The request makes sense, but not with this memory, carrier or machine."""

    code = 12


class DeviceError(Error):
    """The GPU or its driver failed."""

    code = 13


class Unavailable(Error):
    """The daemon cannot be contacted, or the client has ended."""

    code = 14


_BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}


def encode(error: Error) -> pb.Error:
    # Messages quote users' text, and gRPC carries them in a header of limited size.
    message = str(error)[:2000]
    return pb.Error(
        code=error.code,
        message=message,
        outcome_unknown=error.outcome_unknown,
        not_started=error.not_started,
    )


def decode(error: pb.Error) -> Error:
    decoded = _BY_CODE.get(error.code, Error)(error.message, error.outcome_unknown)
    decoded.not_started = error.not_started
    return decoded


def again(error: Error, longest: int | None = None) -> Error:
    """Copy a stored error in order to raise it, with at most so much of its message.

    Raising the stored one would add each caller's frames to its traceback, and keep them alive.
    """
    copy = type(error)(str(error)[:longest], error.outcome_unknown)
    copy.not_started = error.not_started
    return copy


def before_start(error: Error) -> Error:
    """Copy an error with `not_started` set."""
    copy = type(error)(str(error))
    copy.not_started = True
    return copy


def in_doubt(error: Error) -> Error:
    """Copy an error with `outcome_unknown` set, for a transfer that may have succeeded anyway."""
    return type(error)(str(error), outcome_unknown=True)
