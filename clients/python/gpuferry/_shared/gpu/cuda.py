"""The driver interface on NVIDIA's driver API. Uses nothing newer than CUDA 12.0."""

import array
import ctypes
import logging
import mmap
import os
import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ctypes import addressof
from functools import lru_cache, partial
from typing import Any

from cuda.bindings import driver as cu

from gpuferry._shared import dlpack
from gpuferry._shared.gpu.cuda_checks import Checks
from gpuferry._shared.gpu.driver import (
    THREADS,
    Allocation,
    DriverError,
    Event,
    GpuInfo,
    Graph,
    Kernel,
    KernelCall,
    Problem,
    Stream,
    StreamState,
    never_idle,
)
from gpuferry.errors import Unsupported

log = logging.getLogger("gpuferry.driver")

_OUT_OF_MEMORY, _NOT_READY, _PEER_ALREADY_ENABLED, _CAPTURE_IMPLICIT = 2, 600, 704, 906
_INVALID_VALUE, _NOT_SUPPORTED = 1, 801
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_UNIFIED = cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED
_SUCCESS, _UNFINISHED = cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_NOT_READY
# The statuses after which a context is unusable, such as an illegal address or an ECC error.
_STICKY = frozenset({214, 226, 700, 702, 710, *range(714, 720), 721, 810, 911})
_UNSHARED_MODES = {2: "prohibited", 3: "exclusive-process"}
_POINTER, _DEVICE = cu.CUpointer_attribute, cu.CUdevice_attribute
_BUFFER_ID = _POINTER.CU_POINTER_ATTRIBUTE_BUFFER_ID
_DESCRIPTOR = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_VMM = _DEVICE.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
_DESCRIPTORS = _DEVICE.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
_RDMA_WITH_VMM = _DEVICE.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
_FLUSH_FROM_HOST = int(
    cu.CUflushGPUDirectRDMAWritesOptions.CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST
)
_TO_ALL_DEVICES = cu.CUflushGPUDirectRDMAWritesScope.CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES

_stream = lru_cache(maxsize=256)(cu.CUstream)


class _TwoRows(threading.local):
    """Each thread's description of a 2-D copy, which takes longer to make than to queue."""

    def __init__(self) -> None:
        self.description = rows = cu.CUDA_MEMCPY2D()
        rows.srcMemoryType = rows.dstMemoryType = _UNIFIED
        rows.Height = 2


class CudaDriver:
    """The `Driver` for NVIDIA GPUs.

    It retains a GPU's primary context on first use, and keeps it until the process exits.
    """

    dlpack_type = dlpack.CUDA

    def __init__(self) -> None:
        self._tracing = log.isEnabledFor(logging.DEBUG)
        self._contexts: dict[int, Any] = {}
        self._handles: dict[int, int] = {}
        self._two_rows = _TwoRows()
        try:
            self._call(cu.cuInit, 0)
        except (RuntimeError, DriverError) as error:  # RuntimeError: libcuda is not installed.
            raise Unsupported(f"no usable NVIDIA GPU: {error}") from None
        self._checks = Checks(self._handles)
        if old := self._old_driver():
            log.warning("%s. %s", old.detail, old.fix)
        self.gpus: Sequence[GpuInfo] = [
            self._describe(ordinal) for ordinal in range(self._call(cu.cuDeviceGetCount)[1])
        ]

    def problems(self) -> list[Problem]:
        found = self._old_driver(), *(self._unshared(gpu.ordinal) for gpu in self.gpus)
        return [problem for problem in found if problem]

    def _old_driver(self) -> Problem | None:
        ours, theirs = cu.CUDA_VERSION // 1000, self._call(cu.cuDriverGetVersion)[1] // 1000
        if theirs >= ours:
            return None
        return Problem(
            f"the NVIDIA driver is for CUDA {theirs}, and cuda-bindings is for CUDA {ours}",
            "NVIDIA does not support that, and any call to the GPU may fail.",
            "Use driver 580 or later, or with a CUDA 12 driver pip install 'cuda-bindings<13'.",
        )

    def _unshared(self, ordinal: int) -> Problem | None:
        """The daemon and its clients each need a context, which some compute modes forbid."""
        ask = cu.cuDeviceGetAttribute
        mode = int(self._call(ask, _DEVICE.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, ordinal)[1])
        if mode not in _UNSHARED_MODES:
            return None
        # MPS is the one process, and shares its context. Drivers before 12.3 do not say.
        mps = _DEVICE.CU_DEVICE_ATTRIBUTE_MPS_ENABLED
        unknown, through_mps = self._call(ask, mps, ordinal, expect=_INVALID_VALUE)
        if through_mps and not unknown:
            return None
        return Problem(
            f"{self.gpus[ordinal].uuid} is in {_UNSHARED_MODES[mode]} compute mode",
            "The daemon and a client cannot both use it.",
            "Run `nvidia-smi --compute-mode=DEFAULT`, or put both under MPS.",
            broken=not unknown,
        )

    def _call(self, function: Callable[..., Any], *arguments: Any, expect: int = 0) -> Any:
        """Make a driver call. `expect` is a status that is no failure."""
        result = function(*arguments)
        if result[0] is _SUCCESS and not self._tracing:
            return result
        return self._check(function, arguments, result, expect)

    def _check(
        self, function: Callable[..., Any], arguments: Sequence[Any], result: Any, expect: int = 0
    ) -> Any:
        """Log a call if that is wanted, and raise if it has failed."""
        status = result[0]
        if self._tracing:
            # Leave IPC handles out, since whoever read one in the log could open its memory.
            shown = ("..." if isinstance(a, bytes | cu.CUipcMemHandle) else a for a in arguments)
            log.debug("%s(%s) -> %s", function.__name__, ", ".join(map(str, shown)), status.name)
        if status and status != expect:
            meaning = (cu.cuGetErrorString(status)[1] or b"unknown").decode()
            raise DriverError(
                f"{function.__name__}: {status.name}, {meaning}",
                sticky=int(status) in _STICKY,
                out_of_memory=status == _OUT_OF_MEMORY,
            )
        return result

    def _describe(self, ordinal: int) -> GpuInfo:
        device = self._call(cu.cuDeviceGet, ordinal)[1]
        # In CUDA 12 the plain call gives all MIG instances of a GPU the same UUID. In 13 the second
        # version has taken its name.
        get_uuid = getattr(cu, "cuDeviceGetUuid_v2", cu.cuDeviceGetUuid)
        identity = uuid.UUID(bytes=bytes(self._call(get_uuid, device)[1].bytes))
        name = self._call(cu.cuDeviceGetName, 128, device)[1].split(b"\0")[0].decode()
        processors, l2_bytes, reaches_host, flushes, ordering = (
            self._call(cu.cuDeviceGetAttribute, attribute, device)[1]
            for attribute in (
                _DEVICE.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                _DEVICE.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE,
                _DEVICE.CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
                _DEVICE.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS,
                _DEVICE.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING,
            )
        )
        pci = self._call(cu.cuDeviceGetPCIBusId, 32, device)[1].split(b"\0")[0].decode().lower()
        writes: Any = "ordered" if ordering else "unordered"
        if flushes & _FLUSH_FROM_HOST and ordering < _TO_ALL_DEVICES:
            writes = "flushed"
        return GpuInfo(
            ordinal, f"GPU-{identity}", name, processors, bool(reaches_host), pci, writes, l2_bytes
        )

    def _attributes(self, address: int, *attributes: Any) -> list[int]:
        # The plural call gives zeros, not an error, for an address that CUDA does not know.
        values = self._call(cu.cuPointerGetAttributes, len(attributes), attributes, address)[1]
        return [int(value) for value in values]

    def _current(self) -> int:
        return int(self._call(cu.cuCtxGetDevice)[1])

    def _context(self, ordinal: int) -> Any:
        if ordinal not in self._contexts:
            try:
                context = self._call(cu.cuDevicePrimaryCtxRetain, ordinal)[1]
            except DriverError as error:
                if ordinal < len(self.gpus) and (mode := self._unshared(ordinal)):
                    raise DriverError(f"{error}: {mode.detail}. {mode.fix}") from None
                raise
            self._handles[ordinal] = int(context)
            self._contexts[ordinal] = context
        return self._contexts[ordinal]

    def gpu_of(self, address: int) -> int | None:
        return self._ordinal_if(cu.CUmemorytype.CU_MEMORYTYPE_DEVICE, address)

    def pinned_by(self, address: int) -> int | None:
        return self._ordinal_if(cu.CUmemorytype.CU_MEMORYTYPE_HOST, address)

    def _ordinal_if(self, wanted: Any, address: int) -> int | None:
        kind, ordinal = self._attributes(
            address,
            _POINTER.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            _POINTER.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        )
        return ordinal if kind == int(wanted) else None

    def buffer_id(self, address: int) -> int:
        status, number = self._call(
            cu.cuPointerGetAttribute, _BUFFER_ID, address, expect=_INVALID_VALUE
        )
        return 0 if status else int(number)

    def buffer_probe(self, address: int) -> Callable[[], int]:
        return self._checks.buffer_probe(address)

    def can_reach(self, ordinal: int, peer: int) -> bool:
        return bool(self._call(cu.cuDeviceCanAccessPeer, ordinal, peer)[1])

    def enter(self, ordinal: int) -> Any:
        context = self._call(cu.cuCtxGetCurrent)[1]
        if int(context) == self._handles.get(ordinal):
            context = None
        else:
            self._call(cu.cuCtxSetCurrent, self._context(ordinal))
        return context, self._call(cu.cuThreadExchangeStreamCaptureMode, _RELAXED)[1]

    def leave(self, previous: Any) -> None:
        context, capture_mode = previous
        self._call(cu.cuThreadExchangeStreamCaptureMode, capture_mode)
        if context is not None:
            self._call(cu.cuCtxSetCurrent, context)

    def allocate(self, size: int) -> int:
        address = int(self._call(cu.cuMemAlloc, size)[1])
        with ExitStack() as undo:
            undo.callback(self.free, address)
            self._zero(address, size)
            undo.pop_all()
        return address

    def _zero(self, address: int, size: int) -> None:
        # A stream of its own, because the default one would wait for the application's work.
        stream = self.create_stream(urgent=False)
        try:
            self._call(cu.cuMemsetD8Async, address, 0, size, stream)
            self.synchronize(stream)
        finally:
            self.destroy_stream(stream)

    def free(self, address: int) -> None:
        self._call(cu.cuMemFree, address)

    def pin(self, address: int, size: int) -> int:
        flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
        self._call(cu.cuMemHostRegister, address, size, flags)
        return self.pinned_address(address)

    def pinned_address(self, address: int) -> int:
        return int(self._call(cu.cuMemHostGetDevicePointer, address, 0)[1])

    def unpin(self, address: int) -> None:
        self._call(cu.cuMemHostUnregister, address)

    def allocation(self, address: int) -> Allocation:
        ipc, handle_types, managed, pool, buffer = self._attributes(
            address,
            _POINTER.CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            _POINTER.CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
            _POINTER.CU_POINTER_ATTRIBUTE_IS_MANAGED,
            _POINTER.CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
            _POINTER.CU_POINTER_ATTRIBUTE_BUFFER_ID,
        )
        _, base, size = self._call(cu.cuMemGetAddressRange, address)
        if managed or pool or not (ipc or handle_types & int(_DESCRIPTOR)):
            return Allocation("private", int(base), size, buffer)
        return Allocation("ipc" if ipc else "vmm", int(base), size, buffer)

    def export_ipc(self, address: int) -> bytes:
        handle = self._call(cu.cuIpcGetMemHandle, address)[1]
        return ctypes.string_at(handle.getPtr(), cu.CU_IPC_HANDLE_SIZE)

    def open_ipc(self, handle: bytes) -> tuple[int, int]:
        if len(handle) != cu.CU_IPC_HANDLE_SIZE:
            raise DriverError(f"an IPC handle has {cu.CU_IPC_HANDLE_SIZE} bytes, not {len(handle)}")
        native = cu.CUipcMemHandle()
        ctypes.memmove(native.getPtr(), _not_ours(handle), len(handle))
        flags = cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        address = int(self._call(cu.cuIpcOpenMemHandle, native, flags)[1])
        with ExitStack() as undo:
            undo.callback(self.close_ipc, address)
            if self.gpu_of(address) != self._current():
                raise DriverError("the memory is on another GPU")
            _, base, size = self._call(cu.cuMemGetAddressRange, address)
            undo.pop_all()
        return address, int(base) + size - address

    def close_ipc(self, address: int) -> None:
        self._call(cu.cuIpcCloseMemHandle, address)

    def export_chunk(self, address: int) -> int:
        handle = self._call(cu.cuMemRetainAllocationHandle, address)[1]
        try:
            return int(self._call(cu.cuMemExportToShareableHandle, handle, _DESCRIPTOR, 0)[1])
        finally:
            self._call(cu.cuMemRelease, handle)

    def _supports(self, ordinal: int, attribute: Any) -> bool:
        return bool(self._call(cu.cuDeviceGetAttribute, attribute, ordinal)[1])

    def why_no_chunks(self, ordinal: int) -> str:
        if self._supports(ordinal, _VMM) and self._supports(ordinal, _DESCRIPTORS):
            return ""
        return "this GPU's driver cannot hold memory by a file descriptor"

    def create_chunk(self, size: int) -> tuple[int, int]:
        wanted, ordinal = cu.CUmemAllocationProp(), self._current()
        wanted.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        wanted.requestedHandleTypes = _DESCRIPTOR
        wanted.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        wanted.location.id = ordinal
        wanted.allocFlags.gpuDirectRDMACapable = int(self._supports(ordinal, _RDMA_WITH_VMM))
        least = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        size += -size % self._call(cu.cuMemGetAllocationGranularity, wanted, least)[1]
        handle = self._call(cu.cuMemCreate, size, wanted, 0)[1]
        with ExitStack() as undo:
            try:
                address = int(self._call(cu.cuMemAddressReserve, size, 0, 0, 0)[1])
                undo.callback(self._call, cu.cuMemAddressFree, address, size)
                self._call(cu.cuMemMap, address, size, 0, handle, 0)
            finally:
                self._call(cu.cuMemRelease, handle)  # The mapping keeps the memory.
            undo.callback(self._call, cu.cuMemUnmap, address, size)
            self.share_chunks(address, size, ordinal)
            self._zero(address, size)
            undo.pop_all()
        return address, size

    def synchronize_all(self) -> None:
        # Freeing waits for every stream too. Unlike cuCtxSynchronize, it does not invalidate a
        # graph that another thread is capturing.
        status, address = self._call(cu.cuMemAlloc, 1, expect=_OUT_OF_MEMORY)
        if status:
            self._call(cu.cuCtxSynchronize)
        else:
            self.free(int(address))

    def map_chunks(self, descriptors: Sequence[int], sizes: Sequence[int]) -> int:
        total, ordinal = sum(sizes), self._current()
        at = address = int(self._call(cu.cuMemAddressReserve, total, 0, 0, 0)[1])
        with ExitStack() as undo:
            undo.callback(self._call, cu.cuMemAddressFree, address, total)
            for descriptor, size in zip(descriptors, sizes, strict=True):
                handle = self._call(cu.cuMemImportFromShareableHandle, descriptor, _DESCRIPTOR)[1]
                try:
                    made = self._call(cu.cuMemGetAllocationPropertiesFromHandle, handle)[1].location
                    on_a_gpu = made.type == cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
                    if not on_a_gpu or made.id != ordinal:
                        raise DriverError("the memory is on another device")
                    self._call(cu.cuMemMap, at, size, 0, handle, 0)
                finally:
                    self._call(cu.cuMemRelease, handle)  # The mapping keeps the memory.
                undo.callback(self._call, cu.cuMemUnmap, at, size)
                at += size
            self.share_chunks(address, total, ordinal)
            undo.pop_all()
        return address

    def share_chunks(self, address: int, size: int, peer: int) -> None:
        access = cu.CUmemAccessDesc()
        access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.location.id = peer
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self._call(cu.cuMemSetAccess, address, size, [access], 1)

    def unmap_chunks(self, address: int, sizes: Sequence[int]) -> None:
        at = address
        for size in sizes:
            self._call(cu.cuMemUnmap, at, size)
            at += size
        self._call(cu.cuMemAddressFree, address, at - address)

    def enable_peer(self, peer: int) -> None:
        self._call(cu.cuCtxEnablePeerAccess, self._context(peer), 0, expect=_PEER_ALREADY_ENABLED)

    def admit_nic(self, address: int) -> None:
        attribute = _POINTER.CU_POINTER_ATTRIBUTE_SYNC_MEMOPS
        # Virtual-memory-managed memory has no such attribute.
        self._call(cu.cuPointerSetAttribute, 1, attribute, address, expect=_NOT_SUPPORTED)

    def why_no_dma_buf(self, ordinal: int) -> str:
        supported = self._supports(ordinal, _DEVICE.CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)
        return "" if supported else "the NVIDIA driver does not export dma-bufs"

    def export_dma_buf(self, address: int, size: int) -> tuple[int, int]:
        offset = address % mmap.PAGESIZE
        pages = address - offset, offset + size + -(offset + size) % mmap.PAGESIZE
        kind = cu.CUmemRangeHandleType.CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
        return int(self._call(cu.cuMemGetHandleForAddressRange, *pages, kind, 0)[1]), offset

    def flush_remote_writes(self) -> None:
        targets = cu.CUflushGPUDirectRDMAWritesTarget
        here = targets.CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX
        self._call(cu.cuFlushGPUDirectRDMAWrites, here, _TO_ALL_DEVICES)

    def create_stream(self, urgent: bool) -> Stream:
        _, least, greatest = self._call(cu.cuCtxGetStreamPriorityRange)
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        return self._call(cu.cuStreamCreateWithPriority, flags, greatest if urgent else least)[1]

    def destroy_stream(self, stream: Stream) -> None:
        self._call(cu.cuStreamDestroy, stream)

    def stream_state(self, ordinal: int, stream: Stream) -> StreamState:
        previous, call = self.enter(ordinal), self._call
        try:
            stream = _stream(int(stream))
            status, capture = call(cu.cuStreamIsCapturing, stream, expect=_CAPTURE_IMPLICIT)
            # This is asked first, because querying a stream that is capturing would spoil the
            # capture.
            if status or capture:
                return "capturing"
            return "busy" if call(cu.cuStreamQuery, stream, expect=_NOT_READY)[0] else "idle"
        finally:
            self.leave(previous)

    def idle_test(self, ordinal: int) -> Callable[[int, bool], bool]:
        # Its calls would be missing from a trace.
        return never_idle if self._tracing else self._checks.idle_test(ordinal)

    def synchronize(self, stream: Stream) -> None:
        self._call(cu.cuStreamSynchronize, stream)

    def write_word(self, stream: Stream, address: int, value: int) -> None:
        # Without flags the write is fenced after all earlier work of the stream.
        self._call(cu.cuStreamWriteValue64, stream, address, value, 0)

    def await_word(self, stream: Stream, address: int, value: int) -> None:
        at_least = cu.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_GEQ
        self._call(cu.cuStreamWaitValue64, stream, address, value, at_least)

    def create_event(self, blocking: bool) -> Event:
        flags = int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        flags |= cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC if blocking else 0
        return self._call(cu.cuEventCreate, flags)[1]

    def destroy_event(self, event: Event) -> None:
        self._call(cu.cuEventDestroy, event)

    def record(self, event: Event, stream: Stream) -> None:
        # Like the other calls that every small copy makes, it skips `_call` to save time.
        if (result := cu.cuEventRecord(event, stream))[0] is not _SUCCESS or self._tracing:
            self._check(cu.cuEventRecord, (event, stream), result)

    def event_done(self, event: Event) -> bool:
        status = (result := cu.cuEventQuery(event))[0]
        if not (status is _SUCCESS or status is _UNFINISHED) or self._tracing:
            self._check(cu.cuEventQuery, (event,), result, _NOT_READY)
        return status is _SUCCESS

    def sleep_until(self, event: Event) -> None:
        self._call(cu.cuEventSynchronize, event)

    def copy(self, destination: int, source: int, size: int, stream: Stream) -> None:
        result = cu.cuMemcpyAsync(destination, source, size, stream)
        if result[0] is not _SUCCESS or self._tracing:
            self._check(cu.cuMemcpyAsync, (destination, source, size, stream), result)

    def upload(self, destination: int, source: int, size: int, stream: Stream) -> None:
        # On a shared GPU, driver 580 delays a plain upload of under 32 KiB until this process's
        # next time slice. It does not delay a 2-D copy, so send the bytes as two rows. An odd last
        # byte goes in a second copy, together with the byte before it.
        if not 1 < size < 32 << 10:
            result = cu.cuMemcpyHtoDAsync(destination, source, size, stream)
            if result[0] is not _SUCCESS or self._tracing:
                self._check(cu.cuMemcpyHtoDAsync, (destination, source, size, stream), result)
            return
        rows = self._two_rows.description
        rows.dstDevice, rows.srcDevice = destination, source
        rows.srcPitch = rows.dstPitch = rows.WidthInBytes = size // 2
        self._call(cu.cuMemcpy2DAsync, rows, stream)
        if size % 2:
            self.upload(destination + size - 2, source + size - 2, 2, stream)

    def load_kernels(self, source: bytes, ptx: bytes, names: Sequence[str]) -> list[Kernel]:
        module = self._call(cu.cuModuleLoadData, ptx + b"\0")[1]
        return [self._call(cu.cuModuleGetFunction, module, name.encode())[1] for name in names]

    def load_kernel(self, source: bytes, ptx: bytes, name: str) -> Kernel:
        return self.load_kernels(source, ptx, [name])[0]

    def bind(
        self, kernel: Kernel, parameter: "ctypes.Array[ctypes.c_char]"
    ) -> Callable[[int, Stream], None]:
        pointer, launch, tracing = ctypes.pointer(parameter), cu.cuLaunchKernel, self._tracing

        def queue(blocks: int, stream: Stream) -> None:
            # This skips `_call`, since passing eleven arguments through it delays a small copy.
            result = launch(kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream, addressof(pointer), 0)
            if result[0] is not _SUCCESS or tracing:
                self._check(launch, (kernel, blocks, stream), result)

        return queue

    def make_graph(self, calls: Sequence[KernelCall]) -> Graph:
        # Not by capturing a stream, which another thread's free or unmap could spoil.
        description, last = self._call(cu.cuGraphCreate, 0)[1], list[Any]()
        try:
            for call in calls:
                node, pointer = cu.CUDA_KERNEL_NODE_PARAMS(), ctypes.c_char_p(call.parameter)
                node.func, node.gridDimX, node.blockDimX = call.kernel, call.blocks, THREADS
                node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
                node.kernelParams = addressof(pointer)
                last = [self._call(cu.cuGraphAddKernelNode, description, last, len(last), node)[1]]
            graph = self._call(cu.cuGraphInstantiate, description, 0)[1]
        finally:
            self._call(cu.cuGraphDestroy, description)
        destroy = partial(self._call, cu.cuGraphExecDestroy, graph)
        return Graph(partial(self._launch_graph, graph), destroy)

    def _launch_graph(self, graph: Any, stream: Stream) -> None:
        if (result := cu.cuGraphLaunch(graph, stream))[0] is not _SUCCESS or self._tracing:
            self._check(cu.cuGraphLaunch, (graph, stream), result)

    def launch(self, kernel: Kernel, blocks: int, words: Sequence[int], stream: Stream) -> None:
        values = array.array("q", words)
        first = values.buffer_info()[0]
        pointers = array.array("q", range(first, first + 8 * len(words), 8))
        parameters = pointers.buffer_info()[0]
        self._call(cu.cuLaunchKernel, kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream, parameters, 0)


def _not_ours(handle: bytes) -> bytes:
    """Change the pid in an IPC handle if it equals this process's, and return the handle.

    The driver refuses a handle that seems to be our own, but a client in another container may have
    the same pid. Where the pid lies is not documented: this is where driver 580 puts it. Only a
    handle that would be refused anyway is changed.
    """
    if handle[8:16] != os.getpid().to_bytes(8, "little"):
        return handle
    return handle[:8] + (os.getpid() | 1 << 30).to_bytes(8, "little") + handle[16:]
