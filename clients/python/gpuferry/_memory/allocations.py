"""Allocate memory that can be shared with the daemon, but that belongs to this process."""

import os
import re
import secrets
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gpuferry._shared import dlpack, dtypes, linux
from gpuferry._shared.array_spec import ArraySpec
from gpuferry._shared.gpu import driver as drivers
from gpuferry._shared.pages import HUGE_PAGE, fill_file, map_pages, unmap_pages
from gpuferry.errors import Error, InvalidRequest, LimitExceeded, NotFound, Unsupported

#: The live host buffers, by the number of each huge page that they touch. Every buffer begins on a
#: huge page's boundary, so no two share one.
_HOST_BUFFERS: "weakref.WeakValueDictionary[int, ShareableBuffer]" = weakref.WeakValueDictionary()
#: The live buffers that are chunks of a GPU's, by their address.
_CHUNKS: "weakref.WeakValueDictionary[int, ShareableBuffer]" = weakref.WeakValueDictionary()
#: Those of them that `lasting_unless_wasteful` has made for fewer than `SMALL_BYTES`.
_SMALL_CHUNKS: "weakref.WeakSet[ShareableBuffer]" = weakref.WeakSet()
SMALL_BYTES, MAX_SMALL_CHUNKS = 1 << 20, 64


class ShareableBuffer:
    """Zeroed memory that the daemon can map: a sealed memfd, or an allocation on a GPU.

    It owns that memory, which therefore outlives any daemon. There is no `close`: the memory is
    freed with the last reference, and an open region and each array that views the buffer hold one.
    """

    def __init__(self, size: int, gpu: int | None) -> None:
        """Allocate on the GPU with ordinal `gpu`, or with None on the host."""
        self.size, self.gpu = size, gpu
        self.address = self.descriptor = 0
        #: For a chunk: the secret by which the daemon knows it, whichever holder registers it.
        self.identity = b""
        if size and gpu is None:
            self._allocate_on_host()
        elif size and gpu is not None:
            self._allocate_on_gpu(gpu)

    @classmethod
    def lasting(cls, size: int, gpu: int | None) -> Self:
        """One that a descriptor can hold, and so can outlive this process, where that works."""
        if not size or gpu is None or drivers.load().why_no_chunks(gpu):
            return cls(size, gpu)
        self = cls(0, gpu)
        with _allocating_on(gpu, size) as driver:
            self.address, self.size = driver.create_chunk(size)
        self._own_chunk(gpu, secrets.token_bytes(16))
        return self

    @classmethod
    def lasting_unless_wasteful(cls, size: int, gpu: int | None) -> Self:
        """A chunk takes whole pages of 2 MiB, so thousands of small ones would fill the GPU."""
        if gpu is None or not 0 < size < SMALL_BYTES:
            return cls.lasting(size, gpu)
        if len(_SMALL_CHUNKS) >= MAX_SMALL_CHUNKS:
            return cls(size, gpu)
        _SMALL_CHUNKS.add(self := cls.lasting(size, gpu))
        return self

    @classmethod
    def mapped(cls, descriptor: int, size: int, gpu: int | None, identity: bytes) -> Self:
        """Map memory that exists already. This takes the descriptor over, whatever happens."""
        self = cls(0, gpu)
        self.size, self.descriptor = size, descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        if gpu is None:
            try:
                self._map_on_host()
            except OSError as error:
                raise LimitExceeded(f"cannot map {size} bytes: {error.strerror}") from None
        else:
            with drivers.on_gpu(driver := drivers.load(), gpu):
                self.address = driver.map_chunks([descriptor], [size])
            self._own_chunk(gpu, identity)
        return self

    def _own_chunk(self, gpu: int, identity: bytes) -> None:
        self.identity = identity
        weakref.finalize(self, _unmap, os.getpid(), gpu, self.address, self.size).atexit = False
        _CHUNKS[self.address] = self

    def open_descriptor(self) -> int:
        """A new descriptor for host memory or a chunk, which the caller closes."""
        # Only a chunk's maker can export it. It does so when asked, to keep few files open.
        if self.gpu is not None and not self.descriptor:
            with drivers.on_gpu(driver := drivers.load(), self.gpu):
                return driver.export_chunk(self.address)
        return os.dup(self.descriptor)

    @property
    def outlives_process(self) -> bool:
        return self.gpu is None or bool(self.identity) or not self.size

    def _allocate_on_host(self) -> None:
        # The kernel would not refuse the allocation; it would kill something halfway through it.
        if self.size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise LimitExceeded(f"shape: {self.size} bytes are more than this machine's memory")
        try:
            self.descriptor = linux.memfd_create("gpuferry")
            weakref.finalize(self, os.close, self.descriptor).atexit = False
            fill_file(self.descriptor, self.size)
            # The daemon maps only a file that cannot shrink, since touching a page beyond the end
            # of a file would kill it.
            linux.add_seals(self.descriptor, linux.SEAL_SHRINK | linux.SEAL_GROW | linux.SEAL_SEAL)
            self._map_on_host()
        except OSError as error:
            raise LimitExceeded(f"cannot allocate {self.size} bytes: {error.strerror}") from None

    def _map_on_host(self) -> None:
        self.address = map_pages(self.size, self.descriptor)
        weakref.finalize(self, unmap_pages, self.address, self.size).atexit = False
        for address in range(self.address, self.address + self.size, HUGE_PAGE):
            _HOST_BUFFERS[address // HUGE_PAGE] = self

    def _allocate_on_gpu(self, gpu: int) -> None:
        with _allocating_on(gpu, self.size) as driver:
            self.address = driver.allocate(self.size)
        weakref.finalize(self, _free, os.getpid(), gpu, self.address).atexit = False

    def numpy(self, spec: ArraySpec, offset: int = 0) -> NDArray[Any]:
        """View a host buffer as a NumPy array, which keeps the buffer alive."""
        if self.gpu is not None:
            raise Unsupported("NumPy cannot view GPU memory; use torch.from_dlpack(region)")
        try:
            return self._words(spec, offset).view(np.dtype(spec.dtype))
        except TypeError:
            raise Unsupported(f"NumPy has no {spec.dtype}; use torch.from_dlpack(region)") from None

    def capsule(self, spec: ArraySpec, max_version: tuple[int, int] | None, offset: int = 0) -> Any:
        """View the buffer as a DLPack capsule, which keeps the buffer alive."""
        # NumPy makes the capsule and looks after its lifetime; we correct its device and type.
        capsule = self._words(spec, offset).__dlpack__(max_version=max_version)
        tensor = dlpack.tensor_in(capsule)
        tensor.device_type, tensor.device_id = self.dlpack_device()
        tensor.code = dtypes.DTYPES[spec.dtype].dlpack_code
        if spec.dtype == "float4_e2m1fn_x2":
            tensor.bits, tensor.lanes = 4, 2
        return capsule

    def dlpack_device(self) -> tuple[int, int]:
        return (dlpack.CPU, 0) if self.gpu is None else (drivers.load().dlpack_type, self.gpu)

    def _words(self, spec: ArraySpec, offset: int) -> NDArray[Any]:
        """View the buffer with a stand-in dtype of the right size, since NumPy lacks some of ours.

        For a GPU's buffer, the result only carries the address, and must never be read.
        """
        word = "<c16" if spec.itemsize == 16 else f"<u{spec.itemsize}"
        if not spec.nbytes:
            return np.empty(spec.shape, word)
        return np.asarray(_View(self, offset, spec, word))


class _View:
    """Presents a buffer's address to NumPy. The array keeps this alive, and this the buffer."""

    def __init__(self, buffer: ShareableBuffer, offset: int, spec: ArraySpec, typestr: str) -> None:
        self.buffer = buffer
        self.__array_interface__ = {
            "version": 3,
            "typestr": typestr,
            "shape": spec.shape,
            "strides": None if spec.contiguous else spec.strides,
            "data": (buffer.address + offset, False),
        }


@contextmanager
def _allocating_on(gpu: int, size: int) -> Iterator[drivers.Driver]:
    try:
        with drivers.on_gpu(driver := drivers.load(), gpu):
            yield driver
    except drivers.DriverError as error:
        if error.out_of_memory:
            raise LimitExceeded(f"cuda:{gpu} has no room for {size} bytes") from None
        raise


def _free(owner: int, gpu: int, address: int) -> None:
    # A forked child cannot use its parent's GPU context.
    if os.getpid() == owner:
        with suppress(Error), drivers.on_gpu(drivers.load(), gpu):
            drivers.load().free(address)


def _unmap(owner: int, gpu: int, address: int, size: int) -> None:
    if os.getpid() == owner:
        with suppress(Error), drivers.on_gpu(driver := drivers.load(), gpu):
            driver.synchronize_all()  # Kernels that use the last view may still be queued.
            driver.unmap_chunks(address, [size])


def chunk_at(address: int) -> ShareableBuffer | None:
    """The buffer that is a chunk and contains an address, if there is one."""
    if first_try := _CHUNKS.get(address):  # So that each `allocate` does not look at all others.
        return first_try
    for reference in _CHUNKS.valuerefs():
        if (buffer := reference()) and 0 <= address - buffer.address < buffer.size:
            return buffer
    return None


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
