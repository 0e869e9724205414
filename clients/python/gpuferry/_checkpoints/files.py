"""Open files, and make a region whose parts lie in them."""

import errno
import os
import stat
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from gpuferry._checkpoints.header import Tensor
from gpuferry._memory.export import Export
from gpuferry._memory.held import HeldArrays
from gpuferry._session.registration import RegionState, send_export
from gpuferry._session.session import Session
from gpuferry.errors import (
    AccessDenied,
    DeviceError,
    Error,
    InvalidRequest,
    LimitExceeded,
    NotFound,
    Unsupported,
)
from gpuferry.selection import Part
from gpuferry.v1 import memory_pb2

_ERRORS: dict[int | None, type[Error]] = {
    **dict.fromkeys((errno.ENOENT, errno.ENOTDIR), NotFound),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), AccessDenied),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE), LimitExceeded),
    **dict.fromkeys((errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO), InvalidRequest),
}


def checked_path(session: Session, path: Any, call: str) -> Path:
    """Check that this client can use files at all, and make the path absolute."""
    session.check_takes_files(call)
    if not session.connection.carrier.passes_descriptors:
        raise Unsupported(
            f"{call}: files cross as descriptors, which gRPC cannot carry; "
            "connect to the daemon's run directory instead"
        )
    if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
        raise InvalidRequest(f"path: {path!r} is not a path")
    return Path(os.path.expanduser(os.fsdecode(path))).absolute()


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Have errors say which file they are about."""
    title = f"file {str(path)!r}"
    try:
        yield
    except Error as error:
        raise type(error)(f"{title}: {error}") from None
    except OSError as error:
        is_dangling = error.errno == errno.ENOENT and os.path.islink(path)
        cause = "is a symbolic link to nothing" if is_dangling else error.strerror
        raise _ERRORS.get(error.errno, DeviceError)(f"{title}: {cause}") from None
    except ValueError as error:  # The path has a null character.
        raise InvalidRequest(f"{title}: {error}") from None


class File:
    """Owns an open descriptor until `close`, or until nothing refers to it."""

    def __init__(self, path: Path, descriptor: int, writable: bool) -> None:
        self.path, self.descriptor, self.writable = path, descriptor, writable
        self.close = weakref.finalize(self, os.close, descriptor)
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise InvalidRequest("is not a regular file")
        self.size, self.modified = status.st_size, status.st_mtime_ns

    @classmethod
    def to_read(cls, path: Path) -> Self:
        with naming(path):
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            file = cls(path, os.open(path, os.O_RDONLY | os.O_NONBLOCK), writable=False)
            os.set_blocking(file.descriptor, True)
        return file

    def read(self, count: int, offset: int) -> bytes:
        return os.pread(self.descriptor, count, offset)

    def duplicate(self) -> int:
        if not self.close.alive:
            raise InvalidRequest(f"file {str(self.path)!r}: has been closed")
        return os.dup(self.descriptor)


def register_files(session: Session, files: Mapping[File, Sequence[Tensor]]) -> RegionState:
    """It blocks. A client that reconnects keeps the files open, to give them to the next daemon."""
    export = Export([], [])
    for position, (file, tensors) in enumerate(files.items()):
        described = memory_pb2.File(
            descriptor=position,
            name=str(file.path).encode(errors="replace").decode(),
            size=file.size,
            modified=file.modified,
            writable=file.writable,
        )
        export.request.memories.add(file=described)
        export.descriptors.append(file.duplicate)
        for name, spec, offset in tensors:
            part = memory_pb2.Part(
                name=name, dtype=spec.dtype, shape=spec.shape, strides=spec.strides, device="file"
            )
            placement = export.request.placements.add(part=part)
            if spec.nbytes:
                placement.memory, placement.offset = position, offset
    parts = tuple(Part.decode(it.part) for it in export.request.placements)

    def send(generation: int) -> RegionState:
        number, held = send_export(session, export), HeldArrays([], [], [])
        return RegionState(session.open_region(number, generation, held, export), parts, held)

    return session.across_restarts(send)._replace(export=export)
