"""Look inside a DLPack capsule, which stays unconsumed and so still owns its tensor."""

import ctypes
from typing import Any

CPU, CUDA, CUDA_HOST, ROCM, ROCM_HOST, CUDA_MANAGED = 1, 2, 3, 10, 11, 13
ON_GPU = (CUDA, CUDA_MANAGED, ROCM)
ON_HOST = (CPU, CUDA_HOST, ROCM_HOST)
READ_ONLY, IS_COPIED, PADDED = 1, 2, 4


class Tensor(ctypes.Structure):
    """DLPack's `DLTensor`, with its device and dtype structures flattened into it."""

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
_FLAGS_OFFSET = 24


def export(array: Any) -> Any:
    """A capsule of the array's own memory. Raises what its `__dlpack__` raises."""
    try:
        return array.__dlpack__(max_version=(1, 0), copy=False)
    except TypeError:
        # The array's library predates these keywords. DLPack did not allow a copy then either.
        return array.__dlpack__()


def flags_of(capsule: Any) -> int:
    """A capsule's flags, such as `READ_ONLY`. Raises BufferError if its layout is unknown."""
    if (name := _name(capsule)) == b"dltensor":
        return 0
    address = _pointer(capsule, name)
    if name not in _OFFSETS or ctypes.c_uint32.from_address(address).value != 1:
        raise BufferError("its capsule is not one of DLPack 0 or 1")
    return ctypes.c_uint64.from_address(address + _FLAGS_OFFSET).value


def tensor_in(capsule: Any) -> Tensor:
    """A writable view of a capsule's tensor, valid only while the capsule is alive."""
    name = _name(capsule)
    return Tensor.from_address(_pointer(capsule, name) + _OFFSETS[name])
