"""The driver interface on AMD's HIP runtime, 6.0 or later."""

import ctypes
import os
import re
import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any, NoReturn

from rocm.bindings import hip

from gpuferry._shared import dlpack
from gpuferry._shared.gpu import hiprtc, hsa, rocm_dma_buf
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
from gpuferry._shared.gpu.hip import call, exchange_capture_mode, initialize, loaded, text
from gpuferry.errors import Unsupported

_INVALID_VALUE, _INVALID_POINTER, _NOT_READY = 1, 17, 600
_PEER_ALREADY_ENABLED, _NOT_SUPPORTED, _CAPTURE_IMPLICIT = 704, 801, 906
_POINTER, _DEVICE = hip.hipPointer_attribute, hip.hipDeviceAttribute_t
_ANY_DIRECTION = hip.hipMemcpyKind.hipMemcpyDefault
_RELAXED = int(hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed)
_ALL_BITS = 2**64 - 1
_RELEASE_TO_SYSTEM = hip.hipEventReleaseToSystem % 2**32  # The bindings make it negative.
# HIP's markers in the `extra` list of a launch: the arguments' buffer, its size, and the end.
_ARGUMENTS, _ARGUMENTS_SIZE, _END = 1, 2, 3

# HIP's handle holds the HSA runtime's (32 bytes), a size, an offset and a pid. That is not
# documented, but is so in the sources up to 7.2.
_HANDLE_BYTES, _HANDLE_OFFSET, _HANDLE_PID = 64, slice(40, 48), slice(48, 52)
_TAG_BYTES = 16
# It chooses between two ways to share memory, and a handle of one cannot be opened by the other.
_IPC_MODE = "HSA_ENABLE_IPC_MODE_LEGACY"


class RocmDriver:
    """The `Driver` for AMD GPUs. It owns nothing that needs closing.

    It shares memory only by IPC handles. Virtual-memory-managed memory is served by its owner.
    """

    dlpack_type = dlpack.ROCM

    def __init__(self) -> None:
        try:
            initialize()
            self.gpus: Sequence[GpuInfo] = [
                _describe(ordinal) for ordinal in range(call(hip.hipGetDeviceCount)[1])
            ]
        except (RuntimeError, DriverError) as error:  # RuntimeError: HIP is not installed.
            raise Unsupported(f"no usable AMD GPU: {error}") from None
        if len(libraries := loaded("libhsa-runtime64")) != 1:
            raise Unsupported(f"no usable AMD GPU: {len(libraries)} HSA runtimes are loaded")
        self._hsa = hsa.Hsa(libraries[0])
        self._process_tag = secrets.token_bytes(8)

    def problems(self) -> list[Problem]:
        return []

    def _current(self) -> int:
        return int(call(hip.hipGetDevice)[1])

    def gpu_of(self, address: int) -> int | None:
        status, found = call(hip.hipPointerGetAttributes, address, expect=(_INVALID_VALUE,))
        on_gpu = not status and (
            found.isManaged or found.type == hip.hipMemoryType.hipMemoryTypeDevice
        )
        return int(found.device) if on_gpu else None

    def pinned_by(self, address: int) -> int | None:
        status, found = call(hip.hipPointerGetAttributes, address, expect=(_INVALID_VALUE,))
        pinned = not status and found.type == hip.hipMemoryType.hipMemoryTypeHost
        return int(found.device) if pinned else None

    def buffer_id(self, address: int) -> int:
        return _attribute(address, _POINTER.HIP_POINTER_ATTRIBUTE_BUFFER_ID)

    def buffer_probe(self, address: int) -> Callable[[], int]:
        return partial(self.buffer_id, address)

    def can_reach(self, ordinal: int, peer: int) -> bool:
        return bool(call(hip.hipDeviceCanAccessPeer, ordinal, peer)[1])

    def enter(self, ordinal: int) -> Any:
        device = self._current()
        if device != ordinal:
            call(hip.hipSetDevice, ordinal)
        return None if device == ordinal else device, exchange_capture_mode(_RELAXED)

    def leave(self, previous: Any) -> None:
        device, capture_mode = previous
        exchange_capture_mode(capture_mode)
        if device is not None:
            call(hip.hipSetDevice, device)

    def allocate(self, size: int) -> int:
        address = int(call(hip.hipMalloc, size)[1])
        with ExitStack() as undo:
            undo.callback(self.free, address)
            # A stream of its own, because the default one would wait for the application's work.
            stream = self.create_stream(urgent=False)
            try:
                call(hip.hipMemsetAsync, address, 0, size, stream)
                self.synchronize(stream)
            finally:
                self.destroy_stream(stream)
            undo.pop_all()
        return address

    def free(self, address: int) -> None:
        call(hip.hipFree, address)

    def pin(self, address: int, size: int) -> int:
        flags = hip.hipHostRegisterPortable | hip.hipHostRegisterMapped
        call(hip.hipHostRegister, address, size, flags)
        return self.pinned_address(address)

    def pinned_address(self, address: int) -> int:
        return int(call(hip.hipHostGetDevicePointer, address, 0)[1])

    def unpin(self, address: int) -> None:
        call(hip.hipHostUnregister, address)

    def allocation(self, address: int) -> Allocation:
        _, base, size = call(hip.hipMemGetAddressRange, address)
        kind: Any = "ipc" if self._has_handle(int(base)) else "private"
        return Allocation(kind, int(base), size, self.buffer_id(address))

    def _has_handle(self, base: int) -> bool:
        if (
            _attribute(base, _POINTER.HIP_POINTER_ATTRIBUTE_IS_MANAGED)
            or _attribute(base, _POINTER.HIP_POINTER_ATTRIBUTE_MEMPOOL_HANDLE)
            or self._hsa.pointer_info(base).kind != hsa.ALLOCATED
        ):
            return False
        # Most releases cannot say whether memory is fit for IPC or comes from a pool, so try to get
        # a handle. One with an offset is of no use, since `open_ipc` refuses it.
        unfit = _INVALID_VALUE, _INVALID_POINTER, _NOT_SUPPORTED
        status, handle = call(hip.hipIpcGetMemHandle, base, expect=unfit)
        return not status and not any(_bytes_of(handle)[_HANDLE_OFFSET])

    def export_ipc(self, address: int) -> bytes:
        # HIP's handle may be no more than a pid and an address, which a later allocation can
        # repeat. The daemon caches mappings by handle, so append a tag that is unique to this
        # allocation.
        tag = self._process_tag + self.buffer_id(address).to_bytes(8, "little")
        return _bytes_of(call(hip.hipIpcGetMemHandle, address)[1]) + tag

    def open_ipc(self, handle: bytes) -> tuple[int, int]:
        if len(handle) not in (_HANDLE_BYTES, _HANDLE_BYTES + _TAG_BYTES):
            raise DriverError(f"an IPC handle has {_HANDLE_BYTES} bytes, not {len(handle)}")
        # HIP would add the offset unchecked, so a forged one could reach other clients' mappings.
        if any(handle[_HANDLE_OFFSET]):
            raise DriverError("the IPC handle is not for the start of an allocation")
        native = hip.hipIpcMemHandle_t()
        ctypes.memmove(int(native), _not_ours(handle), _HANDLE_BYTES)
        flags = hip.hipIpcMemLazyEnablePeerAccess
        try:
            address = int(call(hip.hipIpcOpenMemHandle, native, flags)[1])
        except DriverError as error:
            if error.sticky or error.out_of_memory:
                raise
            ours = repr(os.environ[_IPC_MODE]) if _IPC_MODE in os.environ else "unset"
            advice = f"client and daemon must agree on {_IPC_MODE}, which is {ours} in the daemon"
            raise DriverError(f"{error} ({advice})") from None
        with ExitStack() as undo:
            undo.callback(self.close_ipc, address)
            size = self._true_size(address)
            undo.pop_all()
        return address, size

    def _true_size(self, address: int) -> int:
        """The size of an imported allocation, after checking that all of it is on the current GPU.

        HIP only repeats the size and the GPU in the handle, which a client could forge. So ask HSA
        what is really mapped.
        """
        _, base, size = call(hip.hipMemGetAddressRange, address)
        if int(base) != address or not 0 < size <= _ALL_BITS - address:
            raise DriverError("the IPC handle names no allocation")
        first, last = map(self._hsa.pointer_info, (address, address + size - 1))
        for end in first, last:
            if end.kind not in hsa.IMPORTED or end.base != address or end.size < size:
                raise DriverError(f"the IPC handle claims {size} bytes, which are not all there")
        here = self.gpus[self._current()].pci.rpartition(".")[0]
        if not first.agent or self._hsa.pci_slot(first.agent) != here:
            raise DriverError("the memory is on another GPU")
        return int(size)

    def close_ipc(self, address: int) -> None:
        call(hip.hipIpcCloseMemHandle, address)

    def export_chunk(self, address: int) -> int:
        _refuse_chunks()

    def why_no_chunks(self, ordinal: int) -> str:
        return "on ROCm, GPU memory ends with the process that allocated it"

    def create_chunk(self, size: int) -> tuple[int, int]:
        _refuse_chunks()

    def synchronize_all(self) -> None:
        _refuse_chunks()  # Only they need it.

    def map_chunks(self, descriptors: Sequence[int], sizes: Sequence[int]) -> int:
        _refuse_chunks()

    def share_chunks(self, address: int, size: int, peer: int) -> None:
        _refuse_chunks()

    def unmap_chunks(self, address: int, sizes: Sequence[int]) -> None:
        _refuse_chunks()

    def enable_peer(self, peer: int) -> None:
        call(hip.hipDeviceEnablePeerAccess, peer, 0, expect=(_PEER_ALREADY_ENABLED,))

    def admit_nic(self, address: int) -> None:
        attribute, yes = _POINTER.HIP_POINTER_ATTRIBUTE_SYNC_MEMOPS, ctypes.c_uint(1)
        unable = _INVALID_VALUE, _NOT_SUPPORTED
        call(hip.hipPointerSetAttribute, ctypes.addressof(yes), attribute, address, expect=unable)

    @cached_property
    def _dma_buf_obstacle(self) -> str:
        return rocm_dma_buf.obstacle(self._hsa)

    def why_no_dma_buf(self, ordinal: int) -> str:
        return self._dma_buf_obstacle

    def export_dma_buf(self, address: int, size: int) -> tuple[int, int]:
        if self._dma_buf_obstacle:
            raise DriverError(self._dma_buf_obstacle)
        return self._hsa.export_dma_buf(address, size)

    def flush_remote_writes(self) -> None:
        raise DriverError("HIP cannot flush a NIC's writes")

    def create_stream(self, urgent: bool) -> Stream:
        _, least, greatest = call(hip.hipDeviceGetStreamPriorityRange)
        priority = greatest if urgent else least
        return int(call(hip.hipStreamCreateWithPriority, hip.hipStreamNonBlocking, priority)[1])

    def destroy_stream(self, stream: Stream) -> None:
        call(hip.hipStreamDestroy, stream)

    def idle_test(self, ordinal: int) -> Callable[[int, bool], bool]:
        return never_idle

    def stream_state(self, ordinal: int, stream: Stream) -> StreamState:
        previous = self.enter(ordinal)
        try:
            status, capture = call(hip.hipStreamIsCapturing, stream, expect=(_CAPTURE_IMPLICIT,))
            # This is asked first, because querying a stream that is capturing would spoil the
            # capture.
            if status or capture:
                return "capturing"
            return "busy" if call(hip.hipStreamQuery, stream, expect=(_NOT_READY,))[0] else "idle"
        finally:
            self.leave(previous)

    def synchronize(self, stream: Stream) -> None:
        call(hip.hipStreamSynchronize, stream)

    def write_word(self, stream: Stream, address: int, value: int) -> None:
        call(hip.hipStreamWriteValue64, stream, address, value, 0)

    def await_word(self, stream: Stream, address: int, value: int) -> None:
        call(hip.hipStreamWaitValue64, stream, address, value, hip.hipStreamWaitValueGte, _ALL_BITS)

    def create_event(self, blocking: bool) -> Event:
        # When the event fires, the bytes must be visible to the host and to other GPUs too.
        flags = hip.hipEventDisableTiming | _RELEASE_TO_SYSTEM
        if blocking:
            flags |= hip.hipEventBlockingSync
            # Up to 6.2, HIP ignores that flag and spins unless the device has this one. Later
            # releases heed it only on an event that has no other flag.
            call(hip.hipSetDeviceFlags, hip.hipDeviceScheduleBlockingSync)
        return call(hip.hipEventCreateWithFlags, flags)[1]

    def destroy_event(self, event: Event) -> None:
        call(hip.hipEventDestroy, event)

    def record(self, event: Event, stream: Stream) -> None:
        call(hip.hipEventRecord, event, stream)

    def event_done(self, event: Event) -> bool:
        return not call(hip.hipEventQuery, event, expect=(_NOT_READY,))[0]

    def sleep_until(self, event: Event) -> None:
        call(hip.hipEventSynchronize, event)

    def copy(self, destination: int, source: int, size: int, stream: Stream) -> None:
        call(hip.hipMemcpyAsync, destination, source, size, _ANY_DIRECTION, stream)

    upload = copy

    def load_kernels(self, source: bytes, ptx: bytes, names: Sequence[str]) -> list[Kernel]:
        architecture = call(hip.hipGetDeviceProperties, self._current())[1].gcnArchName
        module = call(hip.hipModuleLoadData, hiprtc.compiled(source, architecture))[1]
        return [call(hip.hipModuleGetFunction, module, name.encode())[1] for name in names]

    def load_kernel(self, source: bytes, ptx: bytes, name: str) -> Kernel:
        return self.load_kernels(source, ptx, [name])[0]

    def bind(
        self, kernel: Kernel, parameter: "ctypes.Array[ctypes.c_char]"
    ) -> Callable[[int, Stream], None]:
        return partial(_launch, kernel, parameter)

    def make_graph(self, calls: Sequence[KernelCall]) -> Graph | None:
        return None  # Nobody has measured whether HIP launches one any sooner than a kernel.

    def launch(self, kernel: Kernel, blocks: int, words: Sequence[int], stream: Stream) -> None:
        _launch(kernel, (ctypes.c_int64 * len(words))(*words), blocks, stream)


def _launch(kernel: Kernel, parameters: "ctypes.Array[Any]", blocks: int, stream: Stream) -> None:
    size = ctypes.c_size_t(ctypes.sizeof(parameters))
    extra = (ctypes.c_uint64 * 5)(
        _ARGUMENTS, ctypes.addressof(parameters), _ARGUMENTS_SIZE, ctypes.addressof(size), _END
    )
    shape = blocks, 1, 1, THREADS, 1, 1
    call(hip.hipModuleLaunchKernel, kernel, *shape, 0, stream, None, ctypes.addressof(extra))


def _describe(ordinal: int) -> GpuInfo:
    name = text(call(hip.hipDeviceGetName, 128, ordinal)[1])
    pci = text(call(hip.hipDeviceGetPCIBusId, 32, ordinal)[1]).lower()
    # AMD's UUID is 16 hexadecimal digits, as `rocminfo` prints them. Some cards have none.
    identity = text(_bytes_of(call(hip.hipDeviceGetUuid, ordinal)[1]))
    if not re.fullmatch("(?!0+$)[0-9a-f]{16}", identity):
        identity = pci
    processors, reaches_host = (
        call(hip.hipDeviceGetAttribute, attribute, ordinal)[1]
        for attribute in (
            _DEVICE.hipDeviceAttributeMultiprocessorCount,
            _DEVICE.hipDeviceAttributeCanUseHostPointerForRegisteredMem,
        )
    )
    # HIP neither promises that kernels see a NIC's writes, nor has a call that flushes them.
    writes: Any = "unordered"
    return GpuInfo(ordinal, f"GPU-{identity}", name, processors, bool(reaches_host), pci, writes)


def _attribute(address: int, attribute: Any) -> int:
    """A pointer attribute, or 0 if it does not apply here or this release of HIP lacks it."""
    # Some attributes are narrower than 64 bits, and leave the rest of this zero.
    value = ctypes.c_uint64()
    unknown = _INVALID_VALUE, _NOT_SUPPORTED
    call(hip.hipPointerGetAttribute, ctypes.addressof(value), attribute, address, expect=unknown)
    return value.value


def _bytes_of(structure: Any) -> bytes:
    return ctypes.string_at(int(structure), structure.c_sizeof())


def _not_ours(handle: bytes) -> bytes:
    """Change the pid in an IPC handle if it equals this process's, and return the handle.

    HIP refuses a handle that seems to be our own, but a client in another container may have the
    same pid.
    """
    changed = bytearray(handle)
    if handle[_HANDLE_PID] == os.getpid().to_bytes(4, "little"):
        changed[_HANDLE_PID] = (os.getpid() | 1 << 30).to_bytes(4, "little")
    return bytes(changed)


def _refuse_chunks() -> NoReturn:
    # HIP does not say how large an imported chunk is, so no bounds could be checked.
    raise DriverError("on ROCm, virtual-memory-managed memory is served by its owner, not mapped")
