"""Make the system calls that some builds of Python lack.

conda-forge builds Python against an old C library, and so leaves out `os.memfd_create`,
`os.pidfd_open` and the seals of `fcntl`, whatever the machine has.
"""

import ctypes
import fcntl
import os

# From linux/fcntl.h and linux/memfd.h.
SEAL_SEAL, SEAL_SHRINK, SEAL_GROW = 1, 2, 4
_ADD_SEALS, _GET_SEALS = 1033, 1034
_CLOEXEC, _ALLOW_SEALING = 1, 2
# The C library has a function for it only from version 2.36 on.
_SYS_PIDFD_OPEN = 434

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def memfd_create(name: str) -> int:
    """One that can be sealed. Like the others here, it raises OSError."""
    return _checked(_libc.memfd_create(name.encode(), _CLOEXEC | _ALLOW_SEALING))


def add_seals(descriptor: int, seals: int) -> None:
    fcntl.fcntl(descriptor, _ADD_SEALS, seals)


def seals_of(descriptor: int) -> int:
    return fcntl.fcntl(descriptor, _GET_SEALS)


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))
