"""The driver's functions, under the bindings' names. Their types and constants stay the real ones.

Each returns what follows the status in the bindings' result, or raises `Failure`.
"""

import ctypes
import functools
import itertools
import mmap
import os
import time
import zlib
from pathlib import Path
from types import SimpleNamespace

from cuda.bindings import driver as cu

from tests.support.standin import kernel, machine, memory
from tests.support.standin.machine import (
    VISIBLE,
    Failure,
    current,
    fail_if,
    fault,
    stream,
    unsafe_call,
)

_DEVICE, _POINTER = cu.CUdevice_attribute, cu.CUpointer_attribute
_ON_A_GPU = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
_DESCRIPTOR = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_handles = itertools.count(100)
_unshareable = set()
_functions = {}


def replace_the_bindings():
    for name, function in globals().items():
        if name.startswith("cu") and name[2:3].isupper():
            assert hasattr(cu, name), name
            setattr(cu, name, _with_status(function))
    if hasattr(cu, "cuDeviceGetUuid_v2"):
        # As in CUDA 12 if the GPUs were MIG instances: only the second version tells them apart.
        cu.cuDeviceGetUuid_v2 = cu.cuDeviceGetUuid
        cu.cuDeviceGetUuid = _with_status(lambda device: SimpleNamespace(bytes=bytes(16)))


def _with_status(function):
    @functools.wraps(function)
    def call(*arguments):
        try:
            machine.thread.depth += 1
            result = function(*arguments)
        except Failure as failure:
            return getattr(cu.CUresult, f"CUDA_ERROR_{failure}"), None
        except OSError:
            return cu.CUresult.CUDA_ERROR_OPERATING_SYSTEM, None
        finally:
            machine.thread.depth -= 1
        values = result if isinstance(result, tuple) else () if result is None else (result,)
        return cu.CUresult.CUDA_SUCCESS, *values

    return call


# Devices and contexts. A context's handle is its ordinal plus one.


def cuInit(flags):
    pass


def cuDriverGetVersion():
    return 11080 if fault("cuda-11") else 13000


def cuGetErrorString(status):
    return b"says the stand-in"


def cuDeviceGetCount():
    return len(VISIBLE)


def cuDeviceGet(ordinal):
    return ordinal


def cuDeviceGetUuid(device):
    return SimpleNamespace(bytes=(VISIBLE[device] + 1).to_bytes(16))


def cuDeviceGetName(length, device):
    return b"Stand-in\0".ljust(length)


def cuDeviceGetPCIBusId(length, device):
    return b"0000:%02d:00.0\0" % VISIBLE[device]


def cuDeviceGetAttribute(attribute, device):
    return {
        _DEVICE.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: 4,
        _DEVICE.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: 1 << 20,
        _DEVICE.CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM: 1,
        _DEVICE.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS: 1,
        _DEVICE.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING: 0,
        _DEVICE.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: int(not fault("no-vmm")),
        _DEVICE.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: 1,
        _DEVICE.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: 1,
        _DEVICE.CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: int(not fault("export")),
        _DEVICE.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE: 3 * fault("taken"),
        _DEVICE.CU_DEVICE_ATTRIBUTE_MPS_ENABLED: int(fault("mps")),
    }[attribute]


def cuDeviceCanAccessPeer(device, peer):
    return int({VISIBLE[device], VISIBLE[peer]} == {0, 1})


def cuDevicePrimaryCtxRetain(device):
    if device >= len(VISIBLE):
        raise Failure("INVALID_DEVICE")
    if not fault("mps"):
        fail_if("taken", "DEVICE_UNAVAILABLE")
    return cu.CUcontext(device + 1)


def cuCtxGetCurrent():
    return cu.CUcontext(0 if machine.thread.gpu is None else machine.thread.gpu + 1)


def cuCtxSetCurrent(context):
    machine.thread.gpu = int(context) - 1 if int(context) else None


def cuCtxGetDevice():
    return current()


def cuCtxSynchronize():
    unsafe_call(in_any_mode=True)
    machine.await_every_stream()


def cuCtxEnablePeerAccess(context, flags):
    if (pair := (current(), int(context) - 1)) in memory.peers:
        raise Failure("PEER_ACCESS_ALREADY_ENABLED")
    memory.peers.add(pair)


# Memory.


def cuMemGetInfo():
    return memory.TOTAL - memory.used_bytes(), memory.TOTAL


def cuMemAlloc(size):
    unsafe_call()
    return memory.map_file(memory.new_file(size), "ipc").address


def cuMemAllocManaged(size, flags):
    unsafe_call()
    return memory.map_file(memory.new_file(size), "managed").address


def cuMemFree(address):
    unsafe_call()
    machine.await_every_stream()
    memory.remove(address).file.unlink()


def cuMemHostRegister(address, size, flags):
    current(), unsafe_call(), fail_if("pin", "OPERATING_SYSTEM")
    if memory.find(address):
        raise Failure("HOST_MEMORY_ALREADY_REGISTERED")
    memory.add(memory.Range(address, size, None, "pinned"))


def cuMemHostGetDevicePointer(address, flags):
    _found(address)
    return address


def cuMemHostUnregister(address):
    current(), unsafe_call(), memory.remove(address)


def _found(address, status="INVALID_VALUE"):
    if not (found := memory.find(address)):
        raise Failure(status)
    return found


def cuMemGetAddressRange(address):
    current()
    found = _found(address, "NOT_FOUND")
    return found.address, found.size


def cuPointerGetAttribute(attribute, address):
    found, types = _found(address), cu.CUmemorytype
    kind = types.CU_MEMORYTYPE_HOST if found.gpu is None else types.CU_MEMORYTYPE_DEVICE
    return {
        _POINTER.CU_POINTER_ATTRIBUTE_MEMORY_TYPE: int(kind),
        _POINTER.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: found.gpu or 0,
        _POINTER.CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: found.kind == "ipc",
        _POINTER.CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES: int(_DESCRIPTOR)
        * (found.kind == "vmm" and found.shareable),
        _POINTER.CU_POINTER_ATTRIBUTE_IS_MANAGED: found.kind == "managed",
        _POINTER.CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: 0,
        _POINTER.CU_POINTER_ATTRIBUTE_BUFFER_ID: found.id,
    }[attribute]


def cuPointerGetAttributes(count, attributes, address):
    return [cuPointerGetAttribute(it, address) if memory.find(address) else 0 for it in attributes]


def cuPointerSetAttribute(value, attribute, address):
    if _found(address).kind == "vmm":
        raise Failure("NOT_SUPPORTED")


def cuIpcGetMemHandle(address):
    handle, pid = cu.CUipcMemHandle(), os.getpid().to_bytes(8, "little")
    data = b"stand-in" + pid + _found(address).file.name.encode().ljust(48)
    ctypes.memmove(handle.getPtr(), data, 64)
    return handle


def cuIpcOpenMemHandle(handle, flags):
    data = ctypes.string_at(handle.getPtr(), 64)
    if data[8:16] == os.getpid().to_bytes(8, "little"):
        raise Failure("INVALID_CONTEXT")
    name = data[16:].strip().decode("latin1")
    if not name.replace("-", "").isalnum() or not (path := machine.FOLDER / name).is_file():
        raise Failure("INVALID_VALUE")
    current(), fail_if("import", "OUT_OF_MEMORY")
    for known in list(memory.ranges.values()):
        if known.file == path:
            known.users += 1
            return known.address
    return memory.map_file(path, "imported").address


def cuIpcCloseMemHandle(address):
    found = _found(address)
    found.users -= 1
    if not found.users:
        memory.remove(address)


def cuMemGetHandleForAddressRange(address, size, kind, flags):
    """The file behind an allocation. Chunks are several, so they cannot be exported."""
    if (address | size) % mmap.PAGESIZE:
        raise Failure("INVALID_VALUE")
    found = memory.find(address) or _found(address + memory.margin(1))
    if fault("export") or found.kind != "ipc":
        raise Failure("NOT_SUPPORTED")
    return os.open(found.file, os.O_RDWR)


def cuFlushGPUDirectRDMAWrites(target, scope):
    current(), fail_if("flush", "UNKNOWN")
    if fault("flush_record"):
        opened = [it for it in list(memory.ranges.values()) if it.kind == "imported"]
        sums = [zlib.crc32(ctypes.string_at(it.address, it.size)) for it in opened]
        (machine.FOLDER / f"{os.getpid()}.flush_record").write_text(" ".join(map(str, sums)))


# Virtual memory management. A handle is its file's path.


def cuMemGetAllocationGranularity(properties, option):
    return memory.GRANULE


def cuMemCreate(size, properties, flags):
    handle = memory.new_file(size)
    if not int(properties.requestedHandleTypes):
        _unshareable.add(handle)
    return handle


def cuMemRetainAllocationHandle(address):
    return _found(address).file


def cuMemRelease(handle):
    pass


def cuMemExportToShareableHandle(handle, kind, flags):
    return os.open(handle, os.O_RDWR)


def cuMemImportFromShareableHandle(descriptor, kind):
    path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
    memory.described(path)
    return path


def cuMemGetAllocationPropertiesFromHandle(handle):
    properties = cu.CUmemAllocationProp()
    properties.location.type, properties.location.id = _ON_A_GPU, memory.described(handle)[0]
    return properties


def cuMemAddressReserve(size, alignment, address, flags):
    if size % memory.GRANULE:
        raise Failure("INVALID_VALUE")
    return memory.reserve(size)


def cuMemAddressFree(address, size):
    if memory.find(address):
        raise Failure("INVALID_VALUE")


def cuMemMap(address, size, offset, handle, flags):
    if size != memory.described(handle)[1]:
        raise Failure("INVALID_VALUE")
    memory.map_file(handle, "vmm", address).shareable = handle not in _unshareable


def cuMemUnmap(address, size):
    memory.remove(address)


def cuMemSetAccess(address, size, descriptions, count):
    end = address + size
    while address < end:
        (found := _found(address)).readers.add(descriptions[0].location.id)
        address += found.size


# Streams and events.


def cuCtxGetStreamPriorityRange():
    return 0, -5


def cuStreamCreateWithPriority(flags, priority):
    fail_if("handles", "OUT_OF_MEMORY")
    machine.streams[handle := next(_handles)] = machine.Stream()
    return cu.CUstream(handle)


def cuStreamDestroy(handle):
    stream(handle).work.put(None)
    del machine.streams[int(handle)]


def cuStreamQuery(handle):
    unsafe_call()
    if stream(handle).work.unfinished_tasks:
        time.sleep(0.001)  # Its thread needs the GIL, as a GPU would not.
    if stream(handle).work.unfinished_tasks:
        raise Failure("NOT_READY")


def cuStreamSynchronize(handle):
    unsafe_call()
    stream(handle).work.join()


def cuThreadExchangeStreamCaptureMode(mode):
    before, machine.thread.capture_mode = machine.thread.capture_mode, mode
    return before


def cuStreamBeginCapture(handle, mode):
    stream(handle).capture = "active"


def cuStreamIsCapturing(handle):
    return cu.CUstreamCaptureStatus(int(bool(stream(handle).capture)))


def cuStreamEndCapture(handle):
    capture, stream(handle).capture = stream(handle).capture, None
    if capture == "spoiled":
        raise Failure("STREAM_CAPTURE_INVALIDATED")


def cuStreamWriteValue64(handle, address, value, flags):
    word = ctypes.c_uint64.from_address(address)
    stream(handle).enqueue(lambda _: setattr(word, "value", value))


def cuStreamWaitValue64(handle, address, value, flags):
    def wait(_):
        while ctypes.c_uint64.from_address(address).value < value:
            time.sleep(0.001)

    stream(handle).enqueue(wait)


def cuEventCreate(flags):
    fail_if("handles", "OUT_OF_MEMORY")
    return machine.Event()


def cuEventDestroy(event):
    pass


def cuEventRecord(event, handle):
    event.record(stream(handle))


def cuEventQuery(event):
    done = event.query()
    if machine.process.poisoned:
        raise Failure("ILLEGAL_ADDRESS")
    if not done:
        raise Failure("NOT_READY")


def cuEventSynchronize(event):
    current(), event.done.wait()


# Copies and the kernel.


def cuMemsetD8Async(address, value, size, handle):
    """A new file is zeros already, and writing them would give it pages."""
    assert value == 0
    stream(handle)


def cuMemcpyAsync(destination, source, size, handle):
    def run(gpu):
        if int(handle):  # Tests fill and read memory on the default stream, from plain arrays.
            memory.reach(gpu, source, size, by_copy_engine=True)
            memory.reach(gpu, destination, size, by_copy_engine=True)
            if fault("busy") and memory.find(source).gpu == gpu == memory.find(destination).gpu:
                time.sleep(0.005)
        ctypes.memmove(destination, source, size)

    stream(handle).enqueue(run)


def cuMemcpyHtoDAsync(destination, source, size, handle):
    if _found(destination).gpu is None:
        raise Failure("INVALID_VALUE")
    cuMemcpyAsync(destination, source, size, handle)


def cuMemcpy2DAsync(rows, handle):
    assert rows.srcPitch == rows.dstPitch == rows.WidthInBytes
    cuMemcpyAsync(int(rows.dstDevice), int(rows.srcDevice), rows.Height * rows.srcPitch, handle)
    fail_if("half", "INVALID_VALUE")


def cuModuleLoadData(ptx):
    assert ptx.endswith(b"\0")
    return SimpleNamespace(ptx=ptx, gpu=current())


def cuModuleGetFunction(module, name):
    if b".entry %s(" % name not in module.ptx:
        raise Failure("NOT_FOUND")
    released = b"scatter_param_11" in module.ptx
    name = "released_scatter" if released else name.decode()
    _functions[handle := next(_handles)] = SimpleNamespace(name=name, gpu=module.gpu)
    return cu.CUfunction(handle)


def cuLaunchKernel(function, *arguments):
    blocks, _, _, threads, _, _, _, handle, parameters, _ = arguments
    stream(handle).enqueue(_kernel_call(_functions[int(function)], blocks, threads, parameters))


def _kernel_call(function, blocks, threads, parameters):
    if function.gpu != current() or not 0 < blocks < 1 << 31 or threads != 256:
        raise Failure("INVALID_VALUE")
    words = kernel.parameters(function.name, parameters)

    def run(gpu):
        if fault("busy"):
            time.sleep(0.005)
        getattr(kernel, function.name)(gpu, words)

    return run


# Graphs, each a chain of kernels.


def cuGraphCreate(flags):
    return []


def cuGraphAddKernelNode(graph, dependencies, count, node):
    assert dependencies == graph[-1:]
    function = _functions[int(node.func)]
    graph.append(_kernel_call(function, node.gridDimX, node.blockDimX, node.kernelParams))
    return graph[-1]


def cuGraphInstantiate(graph, flags):
    fail_if("handles", "OUT_OF_MEMORY")
    return list(graph)


def cuGraphDestroy(graph):
    graph.clear()


def cuGraphExecDestroy(graph):
    graph.clear()


def cuGraphLaunch(graph, handle):
    assert graph, "it has been destroyed"
    kernels = list(graph)
    stream(handle).enqueue(lambda gpu: [run(gpu) for run in kernels])
