"""What the core and the transports need from a device."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack
from typing import NamedTuple, Protocol, TypeAlias, cast

from gpuferry.errors import DeviceError, Error, InvalidRequest
from gpuferry.v1 import ferry_pb2, memory_pb2
from gpuferryd.core.planning.layout import Run, ScatterList
from gpuferryd.core.transfers.pools import Pool
from gpuferryd.core.transfers.transfer import Transfer

#: The most that passes through one of a GPU's own staging buffers.
STAGING_WINDOW = 16 << 20

Done: TypeAlias = Callable[[Error | None], None]


class DmaBuf(NamedTuple):
    descriptor: int
    #: Of the mapping's first byte.
    offset: int


class Mapping:
    """Memory in the daemon's address space. Its size is the real one, never a client's claim."""

    #: Its owner serves it, and its address is not ours.
    served = False
    #: The name of its part, if it may not be written.
    read_only = ""

    def __init__(self, device: "Place", address: int, size: int, chunked: bool = False) -> None:
        self.device, self.address, self.size = device, address, size
        #: Virtual-memory-managed, so other GPUs need their own grant.
        self.chunked = chunked
        #: Bytes with no page yet. The daemon is charged for those that it touches first.
        self.absent = 0
        #: Undoes the mapping and whatever was added to it. Blocks.
        self.undo = ExitStack()
        #: Awaited before that, by those who keep something of it on the loop.
        self.releases: dict[Hashable, Callable[[], Awaitable[None]]] = {}
        #: What a NIC registers GPU memory by, or why there is none, or "" if nobody has tried.
        self.dma_buf: DmaBuf | str = ""
        #: Attempts to open it to other devices. Each ends in "" or the reason for its failure.
        self.admissions: dict[Hashable, asyncio.Future[str]] = {}


def check_writable(mappings: Iterable[Mapping]) -> None:
    for mapping in mappings:
        if mapping.read_only:
            raise InvalidRequest(f"destination: {mapping.read_only} is read-only")


class Place(Protocol):
    """Where memory is: on a device, or with an owner that serves it."""

    #: "cpu", the GPU's UUID, or "owner".
    name: str


class Device(Place, Protocol):
    def cache_key(self, memory: memory_pb2.Memory, descriptors: Sequence[int]) -> Hashable | None:
        """Equal for the same memory of one client. None if it must not be shared."""

    async def map(self, memory: memory_pb2.Memory, descriptors: Sequence[int]) -> Mapping: ...
    async def allocate(self, size: int) -> Mapping: ...
    async def copy(self, transfer: Transfer, source: ScatterList, destination: ScatterList) -> None:
        """Copy within memory that this device reaches. Once it ends in any way, all is quiet."""


class Host(Device, Protocol):
    threads: int


class Gpu(Device, Protocol):
    #: Buffers of `STAGING_WINDOW` bytes that other GPUs copy into.
    inboxes: "Pool[Buffer]"
    #: Its kernels can reach pinned host memory.
    reaches_host: bool
    #: Its place on PCIe, as sysfs spells it.
    pci: str
    #: What a NIC writes to it can be made visible.
    takes_remote_writes: bool

    def status(self) -> ferry_pb2.GpuStatus: ...
    def pinned_bytes(self) -> int:
        """Host memory that was pinned through it."""

    def start_copy(
        self,
        transfer: Transfer,
        destination: int,
        source: int,
        size: int,
        done: Done,
        upload: bool = False,
    ) -> bool:
        """Start one copy with no wait for a turn, or return False. An `upload` is from the host."""

    def start_window(
        self, transfer: Transfer, source: ScatterList, destination: ScatterList, done: Done
    ) -> bool:
        """The same for `copy`."""

    def admitted(self, mapping: Mapping) -> bool:
        """Whether `admit` has already succeeded."""

    async def admit(self, mapping: Mapping) -> str:
        """Open another device's memory to this GPU's copy engine. Returns why not, or ""."""

    async def admit_nic(self, mapping: Mapping) -> None:
        """Make a mapping ready for registration, with a dma-buf if one can still be had."""

    def flush_remote_writes(self) -> None:
        """Make all that a NIC has written visible to kernels."""

    def idle(self) -> bool:
        """Whether no other process is using the GPU's multiprocessors."""

    def contended(self) -> bool:
        """Whether a lone small copy within it would wait for a time slice. Cheaper than `idle`."""

    async def copy_across(
        self, transfer: Transfer, source: ScatterList, destination: ScatterList
    ) -> None:
        """`copy`, with one side in pinned host memory."""

    async def send(self, transfer: Transfer, source: ScatterList, runs: Sequence[Run]) -> bool:
        """Copy out to admitted memory by copy engine. Returns whether a kernel gathered first."""

    async def fetch(
        self, transfer: Transfer, runs: Sequence[Run], destination: ScatterList
    ) -> bool:
        """The reverse of `send`."""


class Buffer:
    """Staging memory, made on first use."""

    def __init__(self, device: Device, size: int) -> None:
        self._device, self._size = device, size
        self.made: Mapping | None = None

    @classmethod
    def around(cls, mapping: Mapping) -> "Buffer":
        buffer = cls(cast(Device, mapping.device), mapping.size)
        buffer.made = mapping
        return buffer

    async def mapping(self) -> Mapping:
        if self.made is None:
            self.made = await self._device.allocate(self._size)
        return self.made


async def admit(gpu: Gpu, buffer: Mapping) -> None:
    if closed := await gpu.admit(buffer):
        buffer.admissions.clear()  # The buffer outlives this transfer, so let others retry.
        raise DeviceError(f"staging: {closed}")
