"""The element types that regions can hold."""

from typing import Any, NamedTuple

import numpy as np

from gpuferry.errors import InvalidRequest


class Dtype(NamedTuple):
    """An element type, as DLPack's type code and a size in bytes."""

    dlpack_code: int
    itemsize: int


_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")

DTYPES: dict[str, Dtype] = {
    **{f"int{8 * size}": Dtype(0, size) for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}": Dtype(1, size) for size in (1, 2, 4, 8)},
    **{f"float{8 * size}": Dtype(2, size) for size in (2, 4, 8)},
    "bfloat16": Dtype(4, 2),
    **{f"complex{8 * size}": Dtype(5, size) for size in (4, 8, 16)},
    "bool": Dtype(6, 1),
    **{f"float8_{kind}": Dtype(code, 1) for code, kind in enumerate(_FLOAT8, start=7)},
    "float4_e2m1fn_x2": Dtype(17, 1),
}


def itemsize(name: str) -> int:
    if name not in DTYPES:
        raise InvalidRequest(f"dtype: {name!r} is not one of {', '.join(DTYPES)}")
    return DTYPES[name].itemsize


def name_of(dtype: Any) -> str:
    """Our name for a dtype given as NumPy, PyTorch or this module would give it."""
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        try:
            # Unlike `.name`, `str` shows a foreign byte order, so that such a dtype is refused
            # below.
            name = str(np.dtype(dtype))
        except TypeError:
            name = str(dtype)
    itemsize(name)
    return name
