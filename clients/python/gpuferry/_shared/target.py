"""Say where a daemon serves, and where its clients look for it, when nobody names a directory."""

import os
import socket
import stat
import time
import unicodedata
from pathlib import Path

from gpuferry.errors import InvalidRequest, Unavailable

SYSTEM_RUN_DIR = Path("/run/gpuferry")
_POLL_SECONDS = 0.02


def user_run_dir() -> Path:
    """The directory of a daemon that cannot have the system's.

    It depends on no variable, since a user's shells, services and batch jobs have different ones.
    """
    return Path(f"/tmp/gpuferry-{os.geteuid()}")


def check_ownership(run_dir: Path) -> None:
    """Raise OSError if this is the user's directory, and others could put a socket in it."""
    if run_dir != user_run_dir():
        return
    found = run_dir.lstat()
    others_write = found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or others_write:
        raise OSError(
            f"{run_dir} is not a directory of yours alone ({stat.filemode(found.st_mode)}, "
            f"user {found.st_uid}): have it removed, or name another in GPUFERRY_RUN_DIR"
        )


def typed_path(text: str) -> str:
    """Expand `~`. Raise ValueError for a control character, such as a Windows line end leaves."""
    for character in text:
        if unicodedata.category(character) == "Cc":
            raise ValueError(f"the path holds the control character {character!r}")
    return os.path.expanduser(text)


def default_run_dir() -> Path:
    """Where a daemon serves."""
    nearest = SYSTEM_RUN_DIR if os.path.exists(SYSTEM_RUN_DIR) else SYSTEM_RUN_DIR.parent
    writable = os.access(nearest, os.W_OK, effective_ids=True)
    return SYSTEM_RUN_DIR if writable or _system_comes_first() else user_run_dir()


def default_target() -> str:
    """Where a client looks at this moment."""
    return _found() or str(SYSTEM_RUN_DIR)


def await_default_target(timeout: float) -> str:
    """The same, for a client that may start first, and so cannot yet tell which daemon will."""
    deadline = time.monotonic() + timeout
    while not (target := _found()):
        if time.monotonic() >= deadline:
            raise Unavailable(
                f"no daemon at {SYSTEM_RUN_DIR} or {user_run_dir()} ({_user_daemon_absence()}); "
                "start gpuferryd, or name its run directory in connect() or GPUFERRY_RUN_DIR"
            )
        time.sleep(_POLL_SECONDS)
    return target


def _found() -> str | None:
    if named := os.environ.get("GPUFERRY_RUN_DIR"):
        try:
            return typed_path(named)
        except ValueError as error:
            raise InvalidRequest(f"GPUFERRY_RUN_DIR: {error}, got {named!r}") from None
    if _system_comes_first():
        return str(SYSTEM_RUN_DIR)
    return None if _user_daemon_absence() else str(user_run_dir())


def _system_comes_first() -> bool:
    """For root, in a container that is given the directory, and wherever a daemon has it."""
    if os.geteuid() == 0 or os.path.ismount(SYSTEM_RUN_DIR):
        return True
    try:
        (SYSTEM_RUN_DIR / "local.sock").lstat()
    except OSError as error:
        # Whoever is kept out of the directory should be told so, and not be sent elsewhere.
        return isinstance(error, PermissionError)
    return True


def _user_daemon_absence() -> str:
    """Why the user's own daemon cannot be reached, or "" if it can."""
    try:
        check_ownership(user_run_dir())
        # A killed daemon leaves its socket behind, so only connecting tells.
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
            probe.connect(str(user_run_dir() / "local.sock"))
    except OSError as error:
        return error.strerror or str(error)
    return ""
