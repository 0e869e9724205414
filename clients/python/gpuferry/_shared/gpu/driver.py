"""The narrow interface between gpuferry and a GPU vendor's driver."""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from gpuferry.errors import DeviceError, Unsupported

Stream: TypeAlias = Any
Event: TypeAlias = Any
Kernel: TypeAlias = Any
StreamState: TypeAlias = Literal["idle", "busy", "capturing"]


class DriverError(DeviceError):
    """A driver call failed."""

    def __init__(self, message: str, sticky: bool = False, out_of_memory: bool = False) -> None:
        super().__init__(message)
        #: Whether the error has ruined the GPU context. Only a new process then gets a working one.
        self.sticky = sticky
        self.out_of_memory = out_of_memory


#: In each block of every launch.
THREADS = 256


class KernelCall(NamedTuple):
    """One launch of a kernel that takes one struct."""

    kernel: Kernel
    blocks: int
    parameter: bytes


class Graph(NamedTuple):
    """Kernel calls that the driver has recorded, and so queues in less time."""

    launch: Callable[[Stream], None]
    #: It may block. The graph's GPU must be current.
    destroy: Callable[[], object]


class GpuInfo(NamedTuple):
    """What the driver says of one GPU."""

    ordinal: int
    uuid: str
    name: str
    multiprocessors: int
    #: Whether kernels can reach pinned host memory by its host address.
    reaches_host: bool
    #: Its place on PCIe, as sysfs spells it.
    pci: str
    #: When kernels see what a NIC has written: at once, after a flush, or at no known time.
    remote_writes: Literal["ordered", "flushed", "unordered"]
    #: The size of its L2 cache. 0 on ROCm, where no kernel needs it.
    l2_bytes: int = 0


class Problem(NamedTuple):
    """Something in the driver's set-up that its administrator should change."""

    detail: str
    cost: str
    fix: str
    #: Transfers are sure to fail.
    broken: bool = False


class Allocation(NamedTuple):
    """One allocation, or one chunk of virtual-memory-managed memory."""

    #: How another process can map it: by an IPC handle, by a descriptor for each chunk, or not at
    #: all.
    kind: Literal["ipc", "vmm", "private"]
    address: int
    size: int
    #: Unlike the address, this is never used again within the process.
    id: int


class Driver(Protocol):
    """The GPU calls that gpuferry needs, in terms that fit every vendor.

    `load` makes one for the process, and it is never closed. Whatever a call creates belongs to its
    caller. Calls raise `DriverError`. Those listed after `enter` act on the thread's current GPU,
    so make them inside `on_gpu`.
    """

    gpus: Sequence[GpuInfo]
    #: The DLPack device type of its memory.
    dlpack_type: int

    def problems(self) -> list[Problem]:
        """What `gpuferry doctor` should report. Makes no context."""

    def gpu_of(self, address: int) -> int | None:
        """The ordinal of the GPU that holds an address, or None for host memory."""

    def pinned_by(self, address: int) -> int | None:
        """The ordinal of the GPU through which host memory was pinned, if it was."""

    def buffer_id(self, address: int) -> int:
        """The `Allocation.id` of what is mapped at an address now, or 0 if nothing is."""

    def buffer_probe(self, address: int) -> Callable[[], int]:
        """A quicker `buffer_id` for one address."""

    def can_reach(self, ordinal: int, peer: int) -> bool:
        """Whether the GPU `ordinal` can access the memory of the GPU `peer` directly."""

    def enter(self, ordinal: int) -> Any:
        """Make a GPU current, creating its context if need be. Returns what `leave` needs.

        It also relaxes the thread's capture mode. By default, while any thread captures a graph,
        calls such as allocating or querying a stream fail in all threads and spoil that capture.
        """

    def leave(self, previous: Any) -> None: ...
    def allocate(self, size: int) -> int:
        """Zeroed memory that `export_ipc` accepts."""

    def free(self, address: int) -> None: ...
    def pin(self, address: int, size: int) -> int:
        """Page-lock host memory for every GPU. Returns the current GPU's address for it."""

    def pinned_address(self, address: int) -> int: ...
    def unpin(self, address: int) -> None: ...
    def allocation(self, address: int) -> Allocation: ...
    def export_ipc(self, address: int) -> bytes: ...
    def open_ipc(self, handle: bytes) -> tuple[int, int]:
        """The address and the true size of another process's allocation."""

    def close_ipc(self, address: int) -> None: ...
    def export_chunk(self, address: int) -> int:
        """A new file descriptor for the chunk at an address."""

    def why_no_chunks(self, ordinal: int) -> str:
        """Why `create_chunk` cannot be used on this GPU, or "" if it can. Needs no current GPU."""

    def create_chunk(self, size: int) -> tuple[int, int]:
        """Zeroed memory that lives for as long as any process has it mapped, or its descriptor.

        Returns the address at which it is mapped here, and the size, which has been rounded up.
        """

    def synchronize_all(self) -> None:
        """Wait for all work on the current GPU. Unlike `free`, `unmap_chunks` does not."""

    def map_chunks(self, descriptors: Sequence[int], sizes: Sequence[int]) -> int:
        """Map chunks end to end. Fails if one is smaller than stated or on another GPU."""

    def share_chunks(self, address: int, size: int, peer: int) -> None:
        """Let the GPU `peer` read and write a range that `map_chunks` has mapped."""

    def unmap_chunks(self, address: int, sizes: Sequence[int]) -> None: ...
    def enable_peer(self, peer: int) -> None:
        """Let the current GPU access the ordinary allocations of the GPU `peer`."""

    def admit_nic(self, address: int) -> None:
        """Prepare an allocation for a NIC's access, where the driver has a way to.

        A blocking copy to it then returns only once the bytes are there for a NIC to read.
        """

    def why_no_dma_buf(self, ordinal: int) -> str:
        """Why this GPU cannot export dma-bufs, or "" if it can. Needs no current GPU."""

    def export_dma_buf(self, address: int, size: int) -> tuple[int, int]:
        """A new descriptor that covers a range, and the offset of that range within it."""

    def flush_remote_writes(self) -> None:
        """Make what a NIC has written to the current GPU visible to kernels."""

    def create_stream(self, urgent: bool) -> Stream: ...
    def destroy_stream(self, stream: Stream) -> None: ...
    def idle_test(self, ordinal: int) -> Callable[[int, bool], bool]:
        """A quicker `stream_state` for the usual case. It gives False only to mean "ask that".

        It takes a stream's handle, and whether it is enough that the stream is not capturing.
        """

    def stream_state(self, ordinal: int, stream: Stream) -> StreamState:
        """Whether a stream is idle, busy or capturing a graph.

        This needs no current GPU, and does not disturb a capture.
        """

    def synchronize(self, stream: Stream) -> None: ...
    def write_word(self, stream: Stream, address: int, value: int) -> None:
        """Have a stream write a 64-bit word once the work that is queued on it is done."""

    def await_word(self, stream: Stream, address: int, value: int) -> None:
        """Hold a stream until the 64-bit word at an address is at least `value`."""

    def create_event(self, blocking: bool) -> Event:
        """A new event. `sleep_until` needs a blocking one, which takes some 5 us longer to fire.

        On ROCm, making one stops all of this process's waits for that GPU from spinning.
        """

    def destroy_event(self, event: Event) -> None: ...
    def record(self, event: Event, stream: Stream) -> None: ...
    def event_done(self, event: Event) -> bool: ...
    def sleep_until(self, event: Event) -> None:
        """Block the thread, using no CPU, until the event is done or the context fails."""

    def copy(self, destination: int, source: int, size: int, stream: Stream) -> None: ...
    def upload(self, destination: int, source: int, size: int, stream: Stream) -> None:
        """Like `copy`, from pinned host memory to the GPU.

        Where possible it avoids waiting for this process's next time slice on a shared GPU.
        """

    def load_kernels(self, source: bytes, ptx: bytes, names: Sequence[str]) -> list[Kernel]:
        """`ptx` is `source` compiled for NVIDIA. Other vendors compile `source`."""

    def load_kernel(self, source: bytes, ptx: bytes, name: str) -> Kernel:
        """`load_kernels` for a single one."""

    def launch(self, kernel: Kernel, blocks: int, words: Sequence[int], stream: Stream) -> None:
        """Launch with `THREADS` threads a block. Every parameter is one 64-bit word."""

    def bind(
        self, kernel: Kernel, parameter: "ctypes.Array[ctypes.c_char]"
    ) -> Callable[[int, Stream], None]:
        """A quicker `launch`, of so many blocks on a stream, for a kernel that takes one struct.

        Each call passes what the buffer `parameter` holds at that time.
        """

    def make_graph(self, calls: Sequence[KernelCall]) -> Graph | None:
        """The calls run one after another. None if this vendor's graphs are not used.

        It may block.
        """


def never_idle(handle: int, or_busy: bool) -> bool:
    """The `idle_test` of a driver that has no quicker way."""
    return False


@cache
def load() -> Driver:
    """This machine's driver. Raises `Unsupported`, saying why, if it has no usable GPU."""
    makers, reasons = {"cuda": _cuda, "rocm": _rocm}, []
    chosen = os.environ.get("GPUFERRY_GPU_DRIVER")
    if chosen and chosen not in makers:
        raise Unsupported(f"GPUFERRY_GPU_DRIVER is {chosen!r}, not 'cuda' or 'rocm'")
    for name in [chosen] if chosen else makers:
        try:
            return makers[name]()
        except Unsupported as error:
            reasons.append(str(error))
    raise Unsupported("; ".join(reasons))


def _cuda() -> Driver:
    # CUDA's bindings are slow to import, and a process that uses only host memory never needs them.
    from gpuferry._shared.gpu.cuda import CudaDriver

    return CudaDriver()


def _rocm() -> Driver:
    try:
        from gpuferry._shared.gpu.rocm import RocmDriver
    except ImportError as error:
        raise Unsupported(f"no usable AMD GPU: install gpuferry[rocm] ({error})") from None
    return RocmDriver()


@contextmanager
def on_gpu(driver: Driver, ordinal: int) -> Iterator[None]:
    """Make a GPU the thread's current one for the length of a `with` block."""
    previous = driver.enter(ordinal)
    try:
        yield
    finally:
        driver.leave(previous)
