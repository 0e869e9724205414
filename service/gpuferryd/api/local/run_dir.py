"""Claim the directory that holds the sockets."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gpuferry._shared.target import check_ownership, user_run_dir

_MAX_SOCKET_PATH = 107


@contextmanager
def claimed(run_dir: Path) -> Iterator[tuple[Path, Path]]:
    """The free paths of the local and the gRPC socket. Raises OSError if a daemon has them."""
    sockets = run_dir.absolute() / "local.sock", run_dir.absolute() / "grpc.sock"
    if len(bytes(sockets[0])) > _MAX_SOCKET_PATH:
        raise OSError(f"run_dir: {sockets[0]} is longer than a socket's {_MAX_SOCKET_PATH} bytes")
    with ExitStack() as stack:
        lock = _open_lock(run_dir)
        stack.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"another gpuferryd is already serving {run_dir}") from None
        for path in sockets:
            path.unlink(missing_ok=True)
            stack.callback(path.unlink, missing_ok=True)
        yield sockets


def _open_lock(run_dir: Path) -> int:
    try:
        run_dir.mkdir(0o700 if run_dir == user_run_dir() else 0o777, parents=True, exist_ok=True)
        check_ownership(run_dir)
        # The kernel drops the lock with its holder, so it tells a live daemon from a dead one.
        # It is on a private file, or any client could take it and keep a restart out.
        return os.open(run_dir / "daemon.lock", os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
    except PermissionError as error:
        raise OSError(
            f"run_dir: user {os.geteuid()} may not write {error.filename}; for a daemon of your "
            "own, set GPUFERRY_RUN_DIR to another directory, for it and its clients alike"
        ) from None
