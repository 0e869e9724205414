"""Look inside a DLPack capsule, which stays unconsumed and so still owns its tensor."""

import ctypes
from typing import Any

CPU, CUDA, CUDA_HOST, ROCM, ROCM_HOST, CUDA_MANAGED = 1, 2, 3, 10, 11, 13
ON_GPU = (CUDA, CUDA_MANAGED, ROCM)
ON_HOST = (CPU, CUDA_HOST, ROCM_HOST)


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
# In the versioned layout, a version, a context, a deleter and flags come before the tensor.
_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}


def tensor_in(capsule: Any) -> Tensor:
    name = _name(capsule)
    return Tensor.from_address(_pointer(capsule, name) + _OFFSETS[name])
