"""The interface to each kind of memory. `devices/` implements it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from gpuferry._shared.array_spec import MAX_BYTES
from gpuferry.errors import Error
from gpuferryd.core.transfers.pools import Pool, StallTracker
from gpuferryd.core.transfers.transfer import Route, Transfer
from gpuferryd.runtime.budgets import Budgets

if TYPE_CHECKING:
    from gpuferryd.core.planning.indexed import IndexedSide
    from gpuferryd.core.planning.plan import Run, Runs, ScatterList, TransferSide

#: The most that passes through one of a GPU's own staging buffers.
STAGING_WINDOW = 16 << 20
#: The most for one launch within a GPU. Each launch on a busy GPU waits for a time slice, so this
#: is as large as a prompt cancel allows: about a millisecond of work.
GPU_WINDOW = 1 << 30
#: The loop itself copies host memory of up to this size, in so many pieces on both sides together.
#: Handing such a copy to a thread would take longer than the copy.
INLINE_BYTES, INLINE_PIECES = 256 << 10, 256
#: Between nodes, a payload of that size is copied while the loop waits if it has at most so many
#: pieces. Each takes a driver call, or a copy in Python.
INLINE_PAYLOAD_PIECES = 32
#: Up to this size, a copy that must pass through the host has a pinned slot for that.
SMALL_COPY_BYTES = 32 << 10

#: Called when a copy's memory is quiet, with its failure or None.
Done: TypeAlias = Callable[[Error | None], None]
#: Takes over a transfer whose indices a GPU has rejected, so that nothing has moved. It gets the
#: source's and the destination's, checks them exactly, and runs the transfer or refuses it.
Recheck: TypeAlias = Callable[[Transfer, bytes, bytes], None]


class DmaBuf(NamedTuple):
    """The kernel's handle by which a NIC registers GPU memory."""

    descriptor: int
    #: Of the mapping's first byte.
    offset: int


class FileFacts(NamedTuple):
    """What a client says of a file that it has opened."""

    name: str
    size: int
    #: In nanoseconds since 1970.
    modified: int
    writable: bool


class Handle(NamedTuple):
    """How a client names memory that the daemon is to map. Its descriptors stay the caller's."""

    kind: Literal["memfd", "cuda_ipc", "cuda_vmm", "file"]
    #: "cpu", or a GPU's UUID.
    device: str
    #: The memfd or the file, or one for each chunk.
    descriptors: Sequence[int]
    ipc: bytes = b""
    #: Each VMM chunk's id and size, and the first one's address in the client.
    chunks: tuple[tuple[int, int], ...] = ()
    address: int = 0
    #: The client's export of the memory for NICs, or why it has none, or "" if it has not tried.
    dma_buf: DmaBuf | str = ""
    #: For a chunk that may be kept: a secret that all its holders know it by.
    identity: bytes = b""
    file: FileFacts | None = None


class Mapping:
    """A range of one device's memory. Its size is the real one, never a client's claim.

    It owns all that was done to the memory, such as pinning it, until `Mappings.sweep` undoes that.
    """

    #: The name of its part, if it may not be written.
    read_only = ""
    #: What `Mappings` knows it by.
    key: Hashable = None
    #: The daemon has allocated it.
    allocated = False

    def __init__(
        self, device: "Device", address: int, size: int, chunk_sizes: Sequence[int] = ()
    ) -> None:
        self.device, self.address, self.size = device, address, size
        #: Set if it is virtual-memory-managed. Each other GPU then has to be given access to it.
        self.chunk_sizes = chunk_sizes
        #: Bytes with no page yet. The daemon is charged for those that it touches first.
        self.absent = 0
        #: Undoes the mapping and whatever was added to it. It blocks, so it is closed on a thread.
        self.undo = ExitStack()
        #: Awaited on the loop before `undo`. A NIC adds one to drop its registration.
        self.releases: dict[Hashable, Callable[[], Awaitable[None]]] = {}
        #: What a NIC registers GPU memory by, or why there is none, or "" if nobody has tried.
        self.dma_buf: DmaBuf | str = ""
        #: Attempts to open it to other devices. Each ends in "" or the reason for its failure.
        self.admissions: dict[Hashable, asyncio.Future[str]] = {}


class GpuStaging(NamedTuple):
    """A device's own buffers on a GPU, through which its bytes reach a GPU without the host."""

    gpu: "Gpu"
    #: Holds all of the buffers.
    memory: Mapping
    buffer_bytes: int
    outboxes: "Pool[Buffer]"
    inboxes: "Pool[Buffer]"
    #: What a receipt says about bytes that went this way.
    route: Route


class EarlyLaunch(ABC):
    """Work that can be launched before it has a `Transfer`.

    Each kind has a `check`, which moves nothing, and returns False if the work would have to wait.
    Otherwise `launch` may follow, before the loop does anything else.
    """

    #: Of the last launch.
    route: Route
    #: The number of its offer, if it went to another node.
    offer = 0
    #: It is a copy within one GPU, which stores a value at a flag as soon as it has succeeded.
    sets_flag = False

    @abstractmethod
    def launch(self) -> bool:
        """Returns False if it has done nothing after all. Otherwise call `finish` or `follow`."""

    @abstractmethod
    def finish(self, is_awaited: Callable[[], bool]) -> bool:
        """Whether it has succeeded, perhaps after a spin. If not, call `follow` at once.

        A spin of more than a few microseconds lasts only while `is_awaited()`.
        """

    @abstractmethod
    def follow(self, transfer: Transfer) -> None:
        """End the transfer when the launch has ended."""


class EarlyPiece(EarlyLaunch):
    """Any one piece within a GPU."""

    @abstractmethod
    def check(self, write: int, read: int, size: int, flag: int, value: int) -> bool: ...


class Replay(EarlyLaunch):
    """A prepared transfer's work. Its flag and that flag's value are fixed when it is made."""

    @abstractmethod
    def check(self) -> bool: ...

    def close(self) -> None:
        """Call once no launch of it is running."""


class ResidentCopy(ABC):
    """A copy within one GPU that is ready to launch. It owns its tables there, until `close`."""

    #: As `Device.start_piece`.
    start: Callable[[Transfer], bool]

    @abstractmethod
    async def record(self, flag: int, value: int) -> Replay | None:
        """None if the driver cannot. Close the result before this copy."""

    @abstractmethod
    def close(self) -> None:
        """Call once no launch of it is running."""


class IndexedCopy(ABC):
    """A copy between two forms on one device, for any indices. It needs no closing."""

    #: Set if it can be launched early.
    early: EarlyLaunch | None = None

    def __init__(self, source: "IndexedSide", destination: "IndexedSide") -> None:
        """It takes as many indices as these have, and of the same width."""
        self._count = source.count
        self._read_limit, self._write_limit = source.form.limit, destination.form.limit
        self._unpack_reads, self._unpack_writes = source.unpacker(), destination.unpacker()

    def _checked(self, source: bytes, destination: bytes) -> tuple[Sequence[int], ...] | None:
        """Both sides' indices, if all are in range and the destination's are all different."""
        reads, writes = self._unpack_reads(source), self._unpack_writes(destination)
        inside = max(reads) < self._read_limit and max(writes) < self._write_limit
        return (reads, writes) if inside and len(set(writes)) == self._count else None

    @abstractmethod
    def start(self, transfer: Transfer, source: bytes, destination: bytes) -> bool:
        """As `Device.start_piece`. Nothing moves unless the indices are good."""

    def check(self, source: bytes, destination: bytes, flag: int, value: int) -> bool:
        """The `check` of `early`, which includes that of the indices."""
        return False


class Device(ABC):
    """One kind of memory in one place. It states what it can do, and transports choose by that.

    A device that implements only `pack`, `staging` and `staged_route` works with every transport.
    """

    #: "cpu", a GPU's UUID, or a word for another kind.
    name: str
    #: Its addresses are valid in the daemon, so copy engines, sockets and NICs can be given them.
    #: Otherwise they only tell its bytes apart, and `pack` is the one way to those bytes.
    addressable = True
    #: For a device that is not addressable: its bytes are in a GPU's memory.
    on_a_gpu = False
    #: For such a device: it may have `gpu_staging`, and a receipt says so if it has none.
    packs_on_gpus = False
    #: Set if `pack` waits for another process, and so may stall. Nothing shared is held meanwhile.
    stalls: StallTracker | None = None
    #: The most bytes, and the most pieces, that `pack` takes at once. A device with buffers of its
    #: own must set `largest_window` to their size.
    largest_window = most_pieces = MAX_BYTES
    #: `pack` copies a scatter list that has a `grid` by its strides, whatever `most_pieces` is.
    takes_grids = False
    #: A quicker `start_piece` for a client that waits, if this device has one.
    early_piece: EarlyPiece | None = None

    @abstractmethod
    async def pack(
        self, transfer: Transfer, pieces: "ScatterList", buffer: Mapping, at: int, outward: bool
    ) -> None:
        """Copy pieces, end to end, to address `at` in a host buffer. Unless `outward`, from it."""

    def start_piece(self, transfer: Transfer, write: int, read: int, size: int) -> bool:
        """The fast path for a transfer that is one piece within this device.

        Returns False if it has done nothing. Otherwise it notes the route, and will call `end`.
        """
        return False

    def indexed_copy(
        self, source: "IndexedSide", destination: "IndexedSide", recheck: Recheck
    ) -> IndexedCopy | None:
        """For sides like these within this device.

        A copy that checks its indices only after `start` has returned calls `recheck`, and not
        `end`, if they may be bad.
        """
        return None

    def staging(self, outward: bool) -> "Pool[Buffer] | None":
        """The buffers that `pack` must be given. None, if any will do, needs `addressable`."""
        return None

    def gpu_staging(self) -> "GpuStaging | None":
        """Buffers on a GPU that `pack` takes too, if a device that is not addressable has any."""
        return None

    def staged_route(self, transport: str) -> Route:
        """What a receipt says about a device that is not addressable."""
        raise NotImplementedError


class Storage(ABC):
    """Makes the device for a region of files."""

    @abstractmethod
    async def open(
        self, handles: Sequence[Handle], budgets: Budgets, held: ExitStack
    ) -> list[Mapping]:
        """One for each file, whose addresses are its aliases too. They last until `held` closes."""


class MappingDevice(Device):
    """A device whose memory the daemon maps into its own address space."""

    takes_grids = True

    @abstractmethod
    def cache_key(self, handle: Handle) -> Hashable | None:
        """Equal for the same memory of one client. None if the mapping must not be shared."""

    @abstractmethod
    async def map(self, handle: Handle) -> Mapping: ...

    @abstractmethod
    async def allocate(self, size: int) -> Mapping: ...

    @abstractmethod
    async def copy(
        self, transfer: Transfer, source: "ScatterList", destination: "ScatterList"
    ) -> None:
        """Copy within memory that this device reaches. Once it ends in any way, all is quiet."""


class Host(MappingDevice):
    """The machine's own memory, which the daemon's threads can touch directly."""

    threads: int

    @abstractmethod
    async def map_exactly(self, descriptor: int, size: int) -> Mapping:
        """Map a sealed memfd, which must have this size."""


class GpuState(NamedTuple):
    """What `gpuferry status` shows of a GPU."""

    model: str
    #: The daemon has a context on it.
    active: bool
    streams: int
    events: int
    #: Host memory that was pinned through it.
    pinned_bytes: int


class Gpu(MappingDevice):
    """A GPU. To admit memory is to open it to a device that it does not belong to.

    The `start_` methods are fast paths: each queues its work now and later calls `done`, or returns
    False and has done nothing. One whose work is the whole of a transfer has the GPU store the
    transfer's number at `Transfer.flag`, if it has one.
    """

    #: Buffers of `STAGING_WINDOW` bytes that other GPUs copy into.
    inboxes: "Pool[Buffer]"
    #: The daemon has a context on it.
    active = False
    #: Its kernels can reach pinned host memory.
    reaches_host: bool
    #: Its place on PCIe, as sysfs spells it.
    pci: str
    #: What a NIC writes to it can be made visible.
    takes_remote_writes: bool

    @abstractmethod
    def state(self) -> GpuState: ...

    @abstractmethod
    def start_copy(
        self,
        transfer: Transfer,
        source: "ScatterList",
        destination: "ScatterList",
        done: Done,
        upload: bool = False,
        whole: bool = False,
    ) -> bool:
        """The fast path of `copy`, for what `start_piece` cannot do.

        `upload` says that it is from the host, and `whole` that it is all of the transfer.
        """

    @abstractmethod
    def start_indexed(
        self, transfer: Transfer, source: "IndexedSide", destination: "IndexedSide"
    ) -> bool:
        """`start_piece` for a few checked indices. One side may be in pinned host memory."""

    @abstractmethod
    def start_pack(
        self, transfer: Transfer, side: "TransferSide", at: int, outward: bool, done: Done
    ) -> bool:
        """The fast path of `pack`, for a whole small side and a buffer that has been admitted."""

    @abstractmethod
    def pack_inline(self, runs: "Runs", at: int, outward: bool) -> None:
        """Queue the copies of `pack` for a few small pieces. Call `packed_inline` next."""

    @abstractmethod
    def packed_inline(self) -> bool:
        """Spin for a moment, and return whether those copies have ended."""

    @abstractmethod
    def when_packed(self, done: Done, failure: Exception | None) -> None:
        """For copies that have not. `failure` is what either call above has raised, if anything."""

    @abstractmethod
    async def make_resident(
        self, source: "ScatterList", destination: "ScatterList"
    ) -> ResidentCopy | None:
        """None if there is no room for its tables."""

    @abstractmethod
    def admitted(self, mapping: Mapping) -> bool:
        """Whether `admit` has already succeeded."""

    @abstractmethod
    async def admit(self, mapping: Mapping) -> str:
        """Open another device's memory to this GPU's copy engine. Returns why not, or ""."""

    @abstractmethod
    async def admit_buffer(self, buffer: Mapping) -> None:
        """`admit` for staging, which is the last resort, so a failure is raised."""

    @abstractmethod
    async def admit_nic(self, mapping: Mapping) -> None:
        """Make a mapping ready for registration, with a dma-buf if one can still be had."""

    @abstractmethod
    def flush_remote_writes(self) -> None:
        """Make all that a NIC has written visible to kernels."""

    @abstractmethod
    def idle(self) -> bool:
        """Whether no other process is using the GPU's multiprocessors."""

    @abstractmethod
    def contended(self) -> bool:
        """Whether a lone small copy within it would wait for a time slice. Cheaper than `idle`."""

    @abstractmethod
    async def copy_across(
        self, transfer: Transfer, source: "ScatterList", destination: "ScatterList"
    ) -> None:
        """`copy`, with one side in pinned host memory."""

    @abstractmethod
    async def send(self, transfer: Transfer, source: "ScatterList", runs: "Sequence[Run]") -> bool:
        """Copy out to admitted memory by copy engine. Returns whether a kernel gathered first."""

    @abstractmethod
    async def fetch(
        self, transfer: Transfer, runs: "Sequence[Run]", destination: "ScatterList"
    ) -> bool:
        """The reverse of `send`."""


class Buffer:
    """Staging memory. It is allocated on first use, and then kept for as long as its pool is."""

    def __init__(self, device: MappingDevice, size: int, made: Mapping | None = None) -> None:
        self._device, self._size, self.made = device, size, made

    async def mapping(self) -> Mapping:
        if self.made is None:
            self.made = await self._device.allocate(self._size)
        return self.made
