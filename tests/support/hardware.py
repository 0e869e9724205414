"""Memory and streams for tests, on the real GPU if there is one and on the stand-in if not."""

import gc
import os
import threading
import weakref
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pytest

# These are the released names, since `test_releases.py` also runs this file on the last release.
from gpuferry import signals, streams
from gpuferry.bench.tensors import copy
from gpuferry.blocks import Block, gpu_named
from gpuferry.forms import checked_form
from gpuferry.gpu import driver as drivers

STANDIN = "STANDIN_MEMORY" in os.environ
standin_only = pytest.mark.skipif(not STANDIN, reason="injects faults through the stand-in")
real_gpu_only = pytest.mark.skipif(STANDIN, reason="needs a real GPU")
CHUNK = 2 << 20


class View:
    """An array on a GPU, as a framework that we have never heard of would present it."""

    def __init__(self, memory, offset, shape, dtype, strides):
        self.memory = memory
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (memory.address + offset, False),
            "shape": shape,
            "strides": strides,
            "typestr": np.dtype(dtype).str,
        }


class Memory:
    """Shareable bytes that a test reads and writes behind the daemon's back."""

    def __init__(self, size, device, seed=None):
        self.size, self.gpu = size, gpu_named(device)
        self.block = Block(size, self.gpu)
        self.address = self.block.address
        if seed is not None:
            self.write(noise(size, seed))

    @classmethod
    def chunked(cls, chunks, seed=None, shareable=True):
        """Virtual-memory-managed, as expandable segments are. vLLM's is not `shareable`."""
        self = cls(0, "cuda:0")
        self.size, self.shareable = chunks * CHUNK, shareable
        self.address = int(cuda("cuMemAddressReserve", self.size, 0, 0, 0)[0])
        _map_new_chunks(self.address, self.size, shareable)
        weakref.finalize(
            self, on_gpu, "unmap_chunks", self.address, [CHUNK] * chunks
        ).atexit = False
        self.write(np.zeros(self.size, np.uint8) if seed is None else noise(self.size, seed))
        return self

    def remap(self):
        """Put new chunks at the same addresses, as an allocator does after it has freed them."""
        with self.unmapped():
            pass

    @contextmanager
    def unmapped(self):
        """Within the block there are no chunks at its addresses, and afterwards new ones."""
        for at in range(self.address, self.address + self.size, CHUNK):
            cuda("cuMemUnmap", at, CHUNK)
        try:
            yield
        finally:
            _map_new_chunks(self.address, self.size, self.shareable)

    def write(self, data, offset=0):
        data = np.ascontiguousarray(data)
        copy(self.address + offset, data.ctypes.data, data.nbytes, self.gpu)

    def read(self, offset=0, size=None):
        data = np.empty(self.size - offset if size is None else size, np.uint8)
        copy(data.ctypes.data, self.address + offset, data.nbytes, self.gpu)
        return data

    def view(self, shape=None, dtype="uint8", offset=0, strides=None):
        shape = (self.size - offset,) if shape is None else shape
        if self.gpu is not None:
            return View(self, offset, shape, dtype, strides)
        whole = self.block.numpy(checked_form("uint8", [self.size]))
        return np.ndarray(shape, dtype, whole, offset, strides)


class Plain:
    def __init__(self, size):
        self.bytes = np.zeros(size, np.uint8)
        self.read = self.bytes.copy

    def write(self, data):
        self.bytes[:] = data

    def view(self, shape):
        return self.bytes.reshape(shape)


def memory(kind, size):
    """Zeroed: on a device, or with no handle as "plain" host or "private" GPU memory."""
    if kind == "plain":
        return Plain(size)
    if kind != "private":
        return Memory(size, kind)
    made = Memory(0, "cuda:0")
    made.size, made.address = size, int(cuda("cuMemAllocManaged", size, 1)[0])
    weakref.finalize(made, on_gpu, "free", made.address).atexit = False
    made.write(np.zeros(size, np.uint8))
    return made


def _map_new_chunks(address, size, shareable):
    from cuda.bindings import driver as cu

    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    kinds = cu.CUmemAllocationHandleType
    if shareable:
        properties.requestedHandleTypes = kinds.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    for at in range(address, address + size, CHUNK):
        (handle,) = cuda("cuMemCreate", CHUNK, properties, 0)
        cuda("cuMemMap", at, CHUNK, 0, handle, 0)
        cuda("cuMemRelease", handle)
    on_gpu("share_chunks", address, size, 0)


def noise(size, seed):
    return np.random.default_rng(seed).integers(1, 256, size, dtype=np.uint8)


def on_gpu(method, *arguments):
    with drivers.on_gpu(drivers.load(), 0):
        return getattr(drivers.load(), method)(*arguments)


def cuda(name, *arguments):
    """The results of a call to NVIDIA's driver, or to its stand-in."""
    from cuda.bindings import driver as cu

    return on_gpu("_call", getattr(cu, name), *arguments)[1:]


def used_gpu_bytes():
    free, total = cuda("cuMemGetInfo")
    return total - free


@contextmanager
def busy_stream():
    """A stream on which a very slow kernel seems to run, and the function that finishes it."""
    stream, page = on_gpu("create_stream", False), signals.page()
    signal = page.issue()
    # Freeing GPU memory waits for every stream, so nothing may be collected meanwhile.
    collecting = gc.isenabled()
    gc.disable()
    rescue = threading.Timer(30, page.give, [signal])
    rescue.start()
    streams.hold((0, int(stream)), signal)
    try:
        yield int(stream), lambda: page.give(signal)
    finally:
        page.give(signal)
        rescue.cancel()
        if collecting:
            gc.enable()


@contextmanager
def fault(daemon, name):
    flag = Path(os.environ["STANDIN_MEMORY"], f"{daemon.pid}.{name}")
    flag.touch()
    try:
        yield flag
    finally:
        flag.unlink()


def quick_gpu(daemon):
    """Only when it is erratic does the stand-in ever finish while the loop waits."""
    return fault(daemon, "erratic") if STANDIN else nullcontext()
