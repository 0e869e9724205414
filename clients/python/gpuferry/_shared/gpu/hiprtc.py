"""Compile a kernel for one AMD architecture."""

from collections.abc import Callable
from functools import cache
from typing import Any

from rocm.bindings import hiprtc

from gpuferry._shared.gpu.driver import DriverError
from gpuferry._shared.gpu.hip import text


@cache
def compiled(source: bytes, architecture: str) -> bytes:
    """A code object. `architecture` is as HIP names it, such as "gfx942:sramecc+:xnack-"."""
    try:
        program = _call(hiprtc.hiprtcCreateProgram, source, b"kernel.cu", 0, [], [])[1]
    except RuntimeError as error:  # The library is not installed.
        raise DriverError(f"hipRTC is needed to compile the kernel: {error}") from None
    try:
        options = [f"--offload-arch={architecture}".encode(), b"-O3"]
        if status := hiprtc.hiprtcCompileProgram(program, len(options), options)[0]:
            log = _fetch(hiprtc.hiprtcGetProgramLogSize, hiprtc.hiprtcGetProgramLog, program)
            raise DriverError(f"cannot compile for {architecture}: {status.name}, {text(log)}")
        return _fetch(hiprtc.hiprtcGetCodeSize, hiprtc.hiprtcGetCode, program)
    finally:
        hiprtc.hiprtcDestroyProgram(program.createRef())


def _fetch(measure: Callable[..., Any], read: Callable[..., Any], program: Any) -> bytes:
    size = _call(measure, program)[1]
    buffer = bytearray(size + 1)
    _call(read, program, buffer)
    return bytes(buffer[:size])


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    result = function(*arguments)
    if result[0]:
        raise DriverError(f"{function.__name__}: {result[0].name}")
    return result
