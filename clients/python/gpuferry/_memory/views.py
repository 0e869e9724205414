"""Present one part of allocated memory to NumPy and to DLPack."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpuferry._memory.allocations import ShareableBuffer
from gpuferry._memory.arrays import Array
from gpuferry._shared.array_spec import ArraySpec


class PartView:
    """An array within a buffer. It keeps that buffer alive, as does whatever is made from it."""

    def __init__(self, buffer: ShareableBuffer, offset: int, spec: ArraySpec) -> None:
        self.buffer, self.offset, self.spec = buffer, offset, spec

    def described(self) -> Array:
        buffer = self.buffer
        return Array(buffer.address + self.offset, self.spec, buffer.gpu, "", buffer)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.buffer.numpy(self.spec, self.offset), dtype, copy=copy)

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or (dl_device and tuple(dl_device) != self.buffer.dlpack_device()):
            raise BufferError("a region is only ever viewed, on its own device")
        return self.buffer.capsule(self.spec, max_version, self.offset)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.buffer.dlpack_device()
