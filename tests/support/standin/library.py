"""The driver's C library, for the few calls that are made through ctypes and not the bindings."""

import ctypes
from types import SimpleNamespace

from cuda.bindings import driver as cu


def _store(out, status, value):
    if not status:
        out[0] = int(value)
    return int(status)


def _handle(stream):
    return 0 if stream is None else stream.value


_FUNCTIONS = SimpleNamespace(
    cuCtxGetCurrent=lambda out: _store(out, *cu.cuCtxGetCurrent()),
    cuPointerGetAttribute=lambda out, attribute, address: _store(
        out, *cu.cuPointerGetAttribute(cu.CUpointer_attribute(attribute), address.value)
    ),
    cuStreamIsCapturing=lambda stream, out: _store(out, *cu.cuStreamIsCapturing(_handle(stream))),
    cuStreamQuery=lambda stream: int(cu.cuStreamQuery(_handle(stream))[0]),
    cuThreadExchangeStreamCaptureMode=lambda mode: _store(
        mode, *cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode(mode[0]))
    ),
)


def replace_the_library():
    for kind in ctypes.CDLL, ctypes.PyDLL:

        class Loader(kind):
            def __new__(cls, name, *arguments, **keywords):
                return _FUNCTIONS if name == "libcuda.so.1" else object.__new__(cls)

        setattr(ctypes, kind.__name__, Loader)
