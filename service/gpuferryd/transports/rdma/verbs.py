"""pyverbs, which a node may lack. Its errors leave here as OSError."""

import importlib
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from errno import ENOMEM, EPERM
from functools import cache
from types import SimpleNamespace

# From verbs.h, where they cannot change. pyverbs moves its copies from release to release.
TRANSPORT_IB, LINK_LAYER_ETHERNET, PORT_ACTIVE, GRH_REQUIRED, GID_ROCE_V2 = 0, 2, 4, 1, 2
LOCAL_WRITE, REMOTE_WRITE, RELAXED_ORDERING = 1, 2, 1 << 20
RC, STATE_MASK, RESET = 2, 1, 0
WRITE, WRITE_WITH_IMM, SIGNALED = 0, 1, 2
HINT_MASK = 2

_MODULES = "addr", "cq", "device", "mr", "pd", "pyverbs_error", "qp", "wr"


@cache
def load() -> SimpleNamespace:
    """pyverbs' modules. Raises ImportError."""
    # Otherwise libibverbs cannot free what belonged to a NIC that has been reset.
    os.environ.setdefault("RDMAV_ALLOW_DISASSOC_DESTROY", "1")
    return SimpleNamespace(**{n: importlib.import_module(f"pyverbs.{n}") for n in _MODULES})


@contextmanager
def doing(action: str, locks_memory: bool = False) -> Iterator[None]:
    try:
        yield
    except load().pyverbs_error.PyverbsError as error:
        code = abs(getattr(error, "error_code", None) or 0)
        cause = os.strerror(code) if code > 1 or (code and locks_memory) else str(error)
        raise failure(action, code, cause, locks_memory) from None


def failure(action: str, code: int, cause: str, locks_memory: bool) -> OSError:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if locks_memory and code in (ENOMEM, EPERM) and limit != resource.RLIM_INFINITY:
        cause += (
            f" (the daemon's memlock limit is {limit} bytes: "
            "raise it with `ulimit -l unlimited`, or grant CAP_IPC_LOCK)"
        )
    return OSError(code, f"cannot {action}: {cause}")
