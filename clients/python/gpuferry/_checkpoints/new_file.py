"""Make a file that appears at its path whole, or not at all."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gpuferry._checkpoints.files import File, naming
from gpuferry.errors import InvalidRequest


@contextmanager
def new_file(path: Path, beginning: bytes, size: int) -> Iterator[File]:
    """A file of `size` bytes, which takes its place at `path` if the block ends without an error.

    Until then it has no name, so a process that is killed leaves nothing. On a file system that
    cannot do that, such as NFS, it has a hidden name instead.
    """
    hidden = f".gpuferry-{secrets.token_hex(8)}.partial"
    with ExitStack() as stack:
        with naming(path):
            if path.exists() and not path.is_file():
                raise InvalidRequest("is a folder or a device; name a file")
            folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, folder)
            stack.callback(_remove, hidden, folder)
            descriptor, has_name = _create(hidden, folder)
            file = File(path, descriptor, writable=True)
            stack.callback(file.close)
            with suppress(OSError):  # A private file stays private when it is replaced.
                os.fchmod(descriptor, path.stat().st_mode & 0o777)
            with open(descriptor, "wb", closefd=False) as stream:
                stream.write(beginning)
            os.ftruncate(descriptor, size)
            file.size = size
        yield file
        with naming(path):
            # Otherwise a power cut could leave the name on a file that lacks its bytes.
            os.fsync(descriptor)
            if not has_name:  # A link cannot replace a file, so it takes the hidden name first.
                os.link(f"/proc/self/fd/{descriptor}", hidden, dst_dir_fd=folder)
            os.replace(hidden, path.name, src_dir_fd=folder, dst_dir_fd=folder)
            os.fsync(folder)


def _create(hidden: str, folder: int) -> tuple[int, bool]:
    """A descriptor of an empty file in the folder, and whether it has the hidden name."""
    try:
        return os.open(".", os.O_RDWR | os.O_TMPFILE, 0o666, dir_fd=folder), False
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
            raise
    return os.open(hidden, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder), True


def _remove(name: str, folder: int) -> None:
    with suppress(OSError):
        os.unlink(name, dir_fd=folder)
