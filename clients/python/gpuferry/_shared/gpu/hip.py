"""Load the HIP runtime, and check every call to it."""

import ctypes
import logging
import os
from collections.abc import Callable, Container
from functools import cache
from pathlib import Path
from typing import Any

from rocm.bindings import hip

from gpuferry._shared.gpu.driver import DriverError

log = logging.getLogger("gpuferry.driver")

_OUT_OF_MEMORY = 2
# The statuses after which the GPU is unusable in this process, such as an illegal address.
_STICKY = frozenset({214, 700, 702, 710, 719})


def call(function: Callable[..., Any], *arguments: Any, expect: Container[int] = ()) -> Any:
    """Call a HIP function, and raise `DriverError` if it fails with a status not in `expect`."""
    result = function(*arguments)
    status = result[0]
    if log.isEnabledFor(logging.DEBUG):
        # Show only integers, since whoever read an IPC handle in the log could open its memory.
        shown = (str(a) if isinstance(a, int) else "..." for a in arguments)
        log.debug("%s(%s) -> %s", function.__name__, ", ".join(shown), status.name)
    if status:
        # Clear HIP's last error, or the application would blame its own next kernel for it.
        hip.hipGetLastError()
        if status not in expect:
            raise DriverError(
                f"{function.__name__}: {status.name}, {text(hip.hipGetErrorString(status)[1])}",
                sticky=status in _STICKY,
                out_of_memory=status == _OUT_OF_MEMORY,
            )
    return result


def text(string: Any) -> str:
    return bytes(string).partition(b"\0")[0].decode(errors="replace")


def loaded(library: str) -> list[Path]:
    """The copies of a shared library that this process has mapped."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        paths = {line.split(maxsplit=5)[-1].strip() for line in maps if f"/{library}.so" in line}
    return sorted(map(Path, paths))


@cache
def _runtime() -> ctypes.CDLL:
    return ctypes.CDLL(str(loaded("libamdhip64")[0]))


def exchange_capture_mode(wanted: int) -> int:
    """Set the thread's stream capture mode, and return the earlier one.

    This uses ctypes, because the bindings treat the call's in-and-out argument as output only.
    """
    mode = ctypes.c_int(wanted)
    if status := _runtime().hipThreadExchangeStreamCaptureMode(ctypes.byref(mode)):
        raise DriverError(f"hipThreadExchangeStreamCaptureMode: error {status}")
    return mode.value


def relax_thread() -> None:
    """Let the thread make any call while another captures a graph, from now on."""
    exchange_capture_mode(int(hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed))


def initialize() -> None:
    """Start the runtime that the process already has, if any: a PyTorch wheel brings its own."""
    theirs, root = loaded("libamdhip64"), os.environ.get("ROCM_PATH")
    try:
        # At their first call, the bindings load the runtime from under ROCM_PATH.
        if theirs:
            os.environ["ROCM_PATH"] = str(theirs[0].parent.parent)
        call(hip.hipInit, 0)
    finally:
        if root is None:
            os.environ.pop("ROCM_PATH", None)
        else:
            os.environ["ROCM_PATH"] = root
    if len(copies := loaded("libamdhip64")) > 1:
        raise DriverError(
            f"this process has loaded both {copies[0]} and {copies[1]}, "
            "and neither knows the other's memory or streams"
        )
