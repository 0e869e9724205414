"""Describe arrays to the daemon, by handles that it can map or as memory that must be served."""

import weakref
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial

from gpuferry._memory.allocations import ShareableBuffer, chunk_at, host_buffer_at
from gpuferry._memory.arrays import Array, Probe
from gpuferry._shared.gpu import driver as drivers
from gpuferry._shared.gpu.driver import Allocation
from gpuferry.errors import Error, InvalidRequest
from gpuferry.v1 import ferry_pb2, memory_pb2


class Export:
    """The Register request for some arrays, and the means to open the descriptors that it names.

    The request lists *memories*, which the daemon maps, and gives each array a *placement* in one:

    - A `ShareableBuffer` that is host memory or a chunk is sent as a descriptor.
    - An ordinary GPU allocation is sent as an IPC handle.
    - GPU memory made of virtual-memory-managed *chunks* is sent as one descriptor for each chunk.
    - Anything else has no handle, and is marked for the serving thread to copy.

    It owns nothing that needs closing: descriptors are opened only by `open_descriptors`.
    """

    def __init__(self, names: Sequence[str], arrays: Sequence[Array]) -> None:
        self.request = ferry_pb2.RegisterRequest()
        #: Functions that each open one descriptor, in the order in which the request numbers them.
        self.descriptors: list[Callable[[], int]] = []
        #: The GPU and the size of each memory that is on a GPU, by its first address.
        self._on_gpus: dict[int, tuple[int, int]] = {}
        #: The devices that have memory with no handle: a GPU's ordinal, or None for the host.
        self.served_devices: set[int | None] = set()
        #: For each GPU, how many bytes with no handle its kernels could copy: its own, and pinned.
        self.served_bytes: Counter[int] = Counter()
        #: The pinned arrays among those: each one's GPU, placement and probes, and one more probe.
        self._pinned: list[tuple[int, memory_pb2.Placement, list[Probe], Probe]] = []
        #: For each part, the checks that its memory is still the memory that was registered.
        self.probes: list[list[Probe]] = [list(array.probes) for array in arrays]
        self._probes_by_address: dict[int, Probe] = {}
        self._mapped_probes: dict[int, Probe] = {}
        #: Each memory's position in the request, by its first address.
        self._memories: dict[int, int] = {}
        self._chunks: dict[int, tuple[int, Allocation]] = {}
        chunked: list[tuple[memory_pb2.Placement, Array]] = []
        for position, (name, array) in enumerate(zip(names, arrays, strict=True)):
            placement, spec = self.request.placements.add(), array.spec
            device = "cpu" if array.gpu is None else f"cuda:{array.gpu}"
            placement.part.CopyFrom(
                memory_pb2.Part(
                    name=name,
                    dtype=spec.dtype,
                    shape=spec.shape,
                    strides=spec.strides,
                    device=device,
                )
            )
            try:
                if spec.nbytes and not self._place(placement, array, self.probes[position]):
                    chunked.append((placement, array))
            except Error as error:
                raise type(error)(f"part {name or position!r}: {error}") from None
        starts = self._join_chunks()
        for placement, array in chunked:
            start = starts[bisect_right(starts, array.address) - 1]
            placement.memory, placement.offset = self._memories[start], array.address - start

    def open_descriptors(self, with_dma_bufs: bool) -> Iterator[int]:
        """Open and yield the request's descriptors, for the caller to close.

        They come one by one, because a model can have more chunks than a process may have open
        files. With `with_dma_bufs`, a dma-buf of each GPU memory follows, and the request is
        updated with its position, or with the reason why there is none.
        """
        for memory in self.request.memories:  # From an earlier daemon, which may have had NICs.
            memory.ClearField("dma_buf")
        yield from (make() for make in self.descriptors)
        position = len(self.descriptors)
        for start, (gpu, size) in self._on_gpus.items() if with_dma_bufs else ():
            driver, dma_buf = drivers.load(), self.request.memories[self._memories[start]].dma_buf
            try:
                with drivers.on_gpu(driver, gpu):
                    driver.admit_nic(start)
                    descriptor, dma_buf.offset = driver.export_dma_buf(start, size)
            except drivers.DriverError as error:
                dma_buf.failure = str(error)
                continue
            dma_buf.descriptor, position = position, position + 1
            yield descriptor

    def mapped_parts(self) -> list[int]:
        """The positions of the parts that the daemon maps."""
        return [at for at, it in enumerate(self.request.placements) if it.HasField("memory")]

    def offer_pinned(self, gpus: Container[int]) -> None:
        """Let the daemon have pinned arrays copied by the kernels of these GPUs."""
        for gpu, placement, probes, still_pinned in self._pinned:
            if gpu in gpus:
                placement.unmapped.pinned_for = gpu
                probes.append(still_pinned)

    def _add_memory(self, start: int) -> memory_pb2.Memory:
        self._memories[start] = len(self.request.memories)
        return self.request.memories.add()

    def _place(self, placement: memory_pb2.Placement, array: Array, probes: list[Probe]) -> bool:
        """Fill in an array's placement, add to its probes, and return True.

        For chunked memory, return False instead: it can be placed only once all chunks are known.
        """
        low, high = array.address + array.spec.low, array.address + array.spec.high
        if array.gpu is None:
            if (start := self._host_memory(low)) is None:
                gpu = array.pinned_for
                if gpu is not None and (still_pinned := _pinned_probe(gpu, low, high)):
                    self._pinned.append((gpu, placement, probes, still_pinned))
                    self.served_bytes[gpu] += array.spec.nbytes
                return self._serve(placement, array)
        elif chunk := chunk_at(low):
            start = self._own_chunk(chunk, array.gpu)
        else:
            driver = drivers.load()
            with drivers.on_gpu(driver, array.gpu):
                allocation = self._allocation(low)
                if allocation.kind == "private":
                    probes += self._still_mapped(allocation, high)
                    self.served_bytes[array.gpu] += array.spec.nbytes
                    return self._serve(placement, array)
                if allocation.kind == "vmm":
                    chunks = self._note_chunks(array.gpu, allocation, high)
                    # There can be thousands of chunks, too many to probe before each transfer.
                    # Freeing the array unmaps every chunk that it does not share with a neighbour,
                    # so one from the middle is enough.
                    some = chunks if len(chunks) < 3 else [chunks[len(chunks) // 2]]
                    probes += map(self._probe, some)
                    return False
                # Our own buffers need no probe, since nobody can free them while they are held.
                if not isinstance(array.owner, ShareableBuffer):
                    probes.append(self._probe(allocation))
                start = allocation.address
                if start not in self._memories:
                    handle, memory = driver.export_ipc(start), self._add_memory(start)
                    memory.gpu, memory.cuda_ipc = driver.gpus[array.gpu].uuid, handle
                    self._on_gpus[start] = array.gpu, allocation.size
        placement.memory, placement.offset = self._memories[start], array.address - start
        return True

    def _probe(self, allocation: Allocation) -> Probe:
        """A check that an allocation still exists.

        Memory that is freed and allocated again often has the old address, but never the old id.
        """
        if allocation.address not in self._probes_by_address:
            ask = drivers.load().buffer_probe(allocation.address)
            self._probes_by_address[allocation.address] = Probe(ask, ask())
        return self._probes_by_address[allocation.address]

    def _still_mapped(self, first: Allocation, high: int) -> list[Probe]:
        """Checks that GPU memory is mapped at both ends of an array that begins in `first`.

        A kernel that touches unmapped memory ruins this process's GPU context. Any memory will do,
        since an engine that sleeps unmaps its arrays, and maps new memory there when it wakes.
        """
        ends = [first.address] if high <= first.address + first.size else [first.address, high - 1]
        return [
            self._mapped_probes.setdefault(address, Probe(partial(_is_mapped, address), True))
            for address in ends
            if _is_mapped(address)
        ]

    def _serve(self, placement: memory_pb2.Placement, array: Array) -> bool:
        """Mark an array as one that the serving thread copies. Returns True, as `_place` does."""
        where = memory_pb2.Unmapped(address=array.address, gpu=array.gpu, read_only=array.read_only)
        placement.unmapped.CopyFrom(where)
        self.served_devices.add(array.gpu)
        return True

    def _host_memory(self, address: int) -> int | None:
        """Add the `ShareableBuffer` around an address to the request, and return its start.

        Returns None if the address is in other host memory, which has no handle.
        """
        if (buffer := host_buffer_at(address)) is None:
            return None
        if buffer.address not in self._memories:
            self._add_memory(buffer.address).memfd = len(self.descriptors)
            self._add_descriptor_of(buffer)
        return buffer.address

    def _own_chunk(self, buffer: ShareableBuffer, gpu: int) -> int:
        """Add a `ShareableBuffer` that is a chunk to the request, and return its start."""
        if buffer.address not in self._memories:
            memory = self._add_memory(buffer.address)
            memory.gpu, memory.cuda_vmm.identity = drivers.load().gpus[gpu].uuid, buffer.identity
            memory.cuda_vmm.chunks.add(descriptor=len(self.descriptors), size=buffer.size)
            self._add_descriptor_of(buffer)
            self._on_gpus[buffer.address] = gpu, buffer.size
        return buffer.address

    def _add_descriptor_of(self, buffer: ShareableBuffer) -> None:
        # The reference is weak, so that an export never keeps memory alive.
        self.descriptors.append(partial(_descriptor_of, weakref.ref(buffer)))

    @staticmethod
    def _allocation(address: int) -> Allocation:
        try:
            return drivers.load().allocation(address)
        except drivers.DriverError as error:
            if error.sticky:
                raise
            raise InvalidRequest(f"no GPU memory is mapped at {address:#x}: {error}") from None

    def _note_chunks(self, gpu: int, chunk: Allocation, high: int) -> list[Allocation]:
        """Record and return the chunks from `chunk` up to the address `high`."""
        chunks = []
        while True:
            chunks.append(chunk)
            self._chunks[chunk.address] = gpu, chunk
            if chunk.address + chunk.size >= high:
                return chunks
            chunk = self._allocation(chunk.address + chunk.size)

    def _join_chunks(self) -> list[int]:
        """Make one memory of each run of neighbouring chunks. Returns where they begin."""
        starts: list[int] = []
        next_in_run = None
        for address, (gpu, chunk) in sorted(self._chunks.items()):
            if (gpu, address) != next_in_run:
                starts.append(address)
                memory = self._add_memory(address)
                memory.gpu, memory.cuda_vmm.address = drivers.load().gpus[gpu].uuid, address
            memory.cuda_vmm.chunks.add(
                descriptor=len(self.descriptors), size=chunk.size, id=chunk.id
            )
            self.descriptors.append(partial(_export_chunk, gpu, address))
            self._on_gpus[starts[-1]] = gpu, address + chunk.size - starts[-1]
            next_in_run = gpu, address + chunk.size
        return starts


def _descriptor_of(reference: "weakref.ref[ShareableBuffer]") -> int:
    if not (buffer := reference()):
        raise InvalidRequest("its memory has been freed")
    return buffer.open_descriptor()


def _is_mapped(address: int) -> bool:
    return drivers.load().buffer_id(address) != 0


def _pinned_probe(gpu: int, low: int, high: int) -> Probe | None:
    """A check that host memory stays pinned, or None unless a GPU's kernels reach all of it."""
    driver = drivers.load()
    try:
        with drivers.on_gpu(driver, gpu):
            # An array may be pinned only in part, or appear to the GPU at another address.
            number = driver.buffer_id(low)
            whole = number and number == driver.buffer_id(high - 1)
            if whole and driver.pinned_address(low) == low:
                return Probe(partial(driver.buffer_id, low), number)
    except drivers.DriverError as error:
        if error.sticky:
            raise
    return None


def _export_chunk(gpu: int, address: int) -> int:
    with drivers.on_gpu(drivers.load(), gpu):
        return drivers.load().export_chunk(address)
