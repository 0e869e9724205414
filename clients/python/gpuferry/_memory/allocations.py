"""Allocate memory that can be shared with the daemon, but that belongs to this process."""

import fcntl
import os
import re
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuferry._shared import dlpack, dtypes
from gpuferry._shared.array_spec import ArraySpec
from gpuferry._shared.gpu import driver as drivers
from gpuferry._shared.pages import HUGE_PAGE, fill_file, map_pages, unmap_pages
from gpuferry.errors import Error, InvalidRequest, LimitExceeded, NotFound, Unsupported

#: The live host buffers, by the number of each huge page that they touch. Every buffer begins on a
#: huge page's boundary, so no two share one.
_HOST_BUFFERS: "weakref.WeakValueDictionary[int, ShareableBuffer]" = weakref.WeakValueDictionary()


class ShareableBuffer:
    """Zeroed memory that the daemon can map: a sealed memfd, or an allocation on a GPU.

    It owns that memory, which therefore outlives any daemon. There is no `close`: the memory is
    freed with the last reference, and an open region and each array that views the buffer hold one.
    """

    def __init__(self, size: int, gpu: int | None) -> None:
        """Allocate on the GPU with ordinal `gpu`, or with None on the host."""
        self.size, self.gpu = size, gpu
        self.address = self.descriptor = 0
        if size and gpu is None:
            self._allocate_on_host()
        elif size and gpu is not None:
            self._allocate_on_gpu(gpu)

    def _allocate_on_host(self) -> None:
        # The kernel would not refuse the allocation; it would kill something halfway through it.
        if self.size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise LimitExceeded(f"shape: {self.size} bytes are more than this machine's memory")
        try:
            self.descriptor = os.memfd_create("gpuferry", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            weakref.finalize(self, os.close, self.descriptor).atexit = False
            fill_file(self.descriptor, self.size)
            # The daemon maps only a file that cannot shrink, since touching a page beyond the end
            # of a file would kill it.
            seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
            fcntl.fcntl(self.descriptor, fcntl.F_ADD_SEALS, seals)
            self.address = map_pages(self.size, self.descriptor)
        except OSError as error:
            raise LimitExceeded(f"cannot allocate {self.size} bytes: {error.strerror}") from None
        weakref.finalize(self, unmap_pages, self.address, self.size).atexit = False
        for address in range(self.address, self.address + self.size, HUGE_PAGE):
            _HOST_BUFFERS[address // HUGE_PAGE] = self

    def _allocate_on_gpu(self, gpu: int) -> None:
        driver = drivers.load()
        try:
            with drivers.on_gpu(driver, gpu):
                self.address = driver.allocate(self.size)
        except drivers.DriverError as error:
            if error.out_of_memory:
                raise LimitExceeded(f"cuda:{gpu} has no room for {self.size} bytes") from None
            raise
        weakref.finalize(self, _free, os.getpid(), gpu, self.address).atexit = False

    def numpy(self, spec: ArraySpec) -> NDArray[Any]:
        """View a host buffer as a row-major NumPy array, which keeps the buffer alive."""
        if self.gpu is not None:
            raise Unsupported("NumPy cannot view GPU memory; use torch.from_dlpack(region)")
        try:
            return self._words(spec).view(np.dtype(spec.dtype))
        except TypeError:
            raise Unsupported(f"NumPy has no {spec.dtype}; use torch.from_dlpack(region)") from None

    def capsule(self, spec: ArraySpec, max_version: tuple[int, int] | None) -> Any:
        """View the buffer as a DLPack capsule, which keeps the buffer alive."""
        # NumPy makes the capsule and looks after its lifetime; we correct its device and type.
        capsule = self._words(spec).__dlpack__(max_version=max_version)
        tensor = dlpack.tensor_in(capsule)
        tensor.device_type, tensor.device_id = self.dlpack_device()
        tensor.code = dtypes.DTYPES[spec.dtype].dlpack_code
        if spec.dtype == "float4_e2m1fn_x2":
            tensor.bits, tensor.lanes = 4, 2
        return capsule

    def dlpack_device(self) -> tuple[int, int]:
        return (dlpack.CPU, 0) if self.gpu is None else (drivers.load().dlpack_type, self.gpu)

    def _words(self, spec: ArraySpec) -> NDArray[Any]:
        """View the buffer with a stand-in dtype of the right size, since NumPy lacks some of ours.

        For a GPU's buffer, the result only carries the address, and must never be read.
        """
        word = "<c16" if spec.itemsize == 16 else f"<u{spec.itemsize}"
        return (
            np.asarray(_View(self, spec.shape, word)) if self.size else np.empty(spec.shape, word)
        )


class _View:
    """Presents a buffer's address to NumPy. The array keeps this alive, and this the buffer."""

    def __init__(self, buffer: ShareableBuffer, shape: tuple[int, ...], typestr: str) -> None:
        self.buffer = buffer
        self.__array_interface__ = {
            "version": 3,
            "typestr": typestr,
            "shape": shape,
            "data": (buffer.address, False),
        }


def _free(owner: int, gpu: int, address: int) -> None:
    # A forked child cannot use its parent's GPU context.
    if os.getpid() == owner:
        with suppress(Error), drivers.on_gpu(drivers.load(), gpu):
            drivers.load().free(address)


def host_buffer_at(address: int) -> ShareableBuffer | None:
    """The host buffer that contains an address, if there is one."""
    buffer = _HOST_BUFFERS.get(address // HUGE_PAGE)
    return buffer if buffer and address < buffer.address + buffer.size else None


def gpu_named(device: object) -> int | None:
    """The ordinal for "cuda", "cuda:N" or a UUID, and None for "cpu"."""
    name = str(device)
    if name == "cpu":
        return None
    if not re.fullmatch(r"cuda(:\d+)?|GPU-.+", name):
        raise InvalidRequest(f"device: {name!r} is not 'cpu', 'cuda', 'cuda:N' or a GPU's UUID")
    gpus = drivers.load().gpus
    for gpu in gpus:
        if name in (gpu.uuid, f"cuda:{gpu.ordinal}", "cuda"):
            return gpu.ordinal
    raise NotFound(f"device: this process sees {len(gpus)} GPUs, and {name} is not among them")
