"""Turn any exception into the error that a client or a peer is told."""

import errno
import logging
import os

from gpuferry.errors import Error, LimitExceeded

log = logging.getLogger(__name__)

#: The system has no more threads, descriptors or memory for us.
EXHAUSTED = errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS


def as_error(exception: BaseException) -> Error:
    """Call where an exception stops travelling. A bug of ours is logged, and becomes an error too.

    The exception loses its traceback, whose frames hold the whole request, and usually also the
    future that holds the exception. Only a garbage collection would free such a cycle.
    """
    error: Error
    if getattr(exception, "out_of_memory", False):  # The GPU's driver says so.
        error = LimitExceeded(f"the GPU has no room: {exception}")
    elif isinstance(exception, Error):
        error = exception
    elif isinstance(exception, MemoryError):
        error = LimitExceeded("the daemon is out of memory")
    elif isinstance(exception, OSError) and exception.errno in EXHAUSTED:
        cause = exception.strerror or os.strerror(exception.errno)
        error = LimitExceeded(f"the daemon is out of resources: {cause}")
    else:
        log.error("internal error", exc_info=exception)
        error = Error(f"internal error in the daemon: {exception!r}")
    drop_frames(exception)
    return error


def drop_frames(exception: BaseException | None) -> None:
    """Let go of the frames of an exception, and of those that led to it."""
    while exception is not None:
        earlier = exception.__context__
        exception.__traceback__ = exception.__context__ = exception.__cause__ = None
        exception = earlier
