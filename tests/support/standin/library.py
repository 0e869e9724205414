"""The driver's C library, for the few calls that are made through ctypes and not the bindings."""

import ctypes
from ctypes import c_int, c_uint64
from types import SimpleNamespace

from cuda.bindings import driver as cu


def _address(pointer):
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


def _at(pointer, kind):
    return kind.from_address(_address(pointer))


def _store(out, kind, status, value):
    if not status:
        _at(out, kind).value = int(value)
    return int(status)


_FUNCTIONS = SimpleNamespace(
    cuCtxGetCurrent=lambda out: _store(out, c_uint64, *cu.cuCtxGetCurrent()),
    cuPointerGetAttribute=lambda out, which, pointer: _store(
        out, c_uint64, *cu.cuPointerGetAttribute(cu.CUpointer_attribute(which), _address(pointer))
    ),
    cuStreamIsCapturing=lambda stream, out: _store(
        out, c_int, *cu.cuStreamIsCapturing(_address(stream))
    ),
    cuStreamQuery=lambda stream: int(cu.cuStreamQuery(_address(stream))[0]),
    cuThreadExchangeStreamCaptureMode=lambda mode: _store(
        mode,
        c_int,
        *cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode(_at(mode, c_int).value)),
    ),
)


def replace_the_library():
    for kind in ctypes.CDLL, ctypes.PyDLL:

        class Loader(kind):
            def __new__(cls, name, *arguments, **keywords):
                return _FUNCTIONS if name == "libcuda.so.1" else object.__new__(cls)

        setattr(ctypes, kind.__name__, Loader)
