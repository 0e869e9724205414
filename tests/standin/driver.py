"""Three pretend GPUs. Memory is shared files, a stream is a thread, and the kernel is a loop.

It is as strict as hardware: touching an address that the GPU cannot reach poisons the context.
GPUs 0 and 1 are peers. A file named PID.FAULT in the memory folder injects a fault:
stall (streams stop), slow (20 ms an operation), busy (work within a GPU waits 5 ms),
sticky (the next operation poisons the context), pin (pinning fails), full (allocating fails),
reject (launches and copies are refused), export (no dma-buf can be exported),
half (an upload fails after it has queued a copy), flush (flushing a NIC's writes fails).
"""

import ctypes
import itertools
import mmap
import os
import queue
import secrets
import threading
import time
from bisect import bisect_right
from dataclasses import dataclass, field
from pathlib import Path

from gpuferry import dlpack
from gpuferry.gpu.driver import Allocation, DriverError, GpuInfo, on_gpu
from gpuferry.pages import _libc, map_pages, unmap_pages

MAP_FIXED = 0x10
# An allocation begins this far into its file, as it may in a dma-buf.
MARGIN = 2 * mmap.PAGESIZE


@dataclass
class Range:
    address: int
    size: int
    gpu: int | None
    kind: str = "pinned"
    file: Path | None = None
    users: int = 1
    guests: set = field(default_factory=set)
    id: int = field(default_factory=itertools.count(1).__next__)


class Stream:
    def __init__(self, driver, gpu):
        self.driver, self.gpu, self.capturing = driver, gpu, False
        self.work = queue.Queue()
        threading.Thread(target=self.run, daemon=True).start()

    def run(self):
        while True:
            operation = self.work.get()
            try:
                operation()
            except DriverError as error:
                self.driver.poison = str(error)
            self.work.task_done()


class Event:
    done = None


class StandIn:
    dlpack_type = dlpack.CUDA

    def __init__(self, folder):
        self.folder = folder
        self.visible = [int(n) for n in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2").split(",")]
        self.gpus = [
            GpuInfo(
                ordinal,
                f"GPU-standin-{real}",
                "Stand-in",
                4,
                True,
                f"0000:{real:02}:00.0",
                "flushed",
            )
            for ordinal, real in enumerate(self.visible)
        ]
        self.poison = None
        self.top = 1 << 45  # Allocations lie end to end, as the real driver's do.
        self.ranges, self.streams, self.peers = {}, {}, set()
        self.local = threading.local()
        self.handles = itertools.count(100)

    def fault(self, name):
        return (self.folder / f"{os.getpid()}.{name}").exists()

    def current(self):
        if self.poison:
            raise DriverError(f"CUDA_ERROR_ILLEGAL_ADDRESS: {self.poison}", sticky=True)
        if getattr(self.local, "gpu", None) is None:
            raise DriverError("CUDA_ERROR_INVALID_CONTEXT")
        return self.local.gpu

    def find(self, address):
        ranges = list(self.ranges.values())
        return next((r for r in ranges if r.address <= address < r.address + r.size), None)

    def gpu_of(self, address):
        found = self.find(address)
        return found.gpu if found else None

    def can_reach(self, ordinal, peer):
        return {self.visible[ordinal], self.visible[peer]} == {0, 1}

    def enter(self, ordinal):
        previous, self.local.gpu = getattr(self.local, "gpu", None), ordinal
        return previous

    def leave(self, previous):
        self.local.gpu = previous

    def new_file(self, size):
        if self.fault("full") or size > 1 << 36:
            raise DriverError("CUDA_ERROR_OUT_OF_MEMORY", out_of_memory=True)
        path = self.folder / f"{self.visible[self.current()]}-{secrets.token_hex(31)}"
        path.touch()
        os.truncate(path, size)
        return path

    def map_file(self, path, kind):
        with path.open("r+b") as file:
            size = path.stat().st_size - MARGIN
            address, self.top = self.top, self.top + size + -size % mmap.PAGESIZE
            rights = mmap.PROT_READ | mmap.PROT_WRITE
            _libc.mmap(address, size, rights, mmap.MAP_SHARED | MAP_FIXED, file.fileno(), MARGIN)
        self.ranges[address] = Range(address, size, self.current(), kind, path)
        return address

    def allocate(self, size, kind="ipc"):
        return self.map_file(self.new_file(MARGIN + size), kind)

    def free(self, address):
        gone = self.ranges.pop(address)
        unmap_pages(address, gone.size)
        gone.file.unlink()

    def allocate_chunks(self, sizes):
        paths = [self.new_file(size) for size in sizes]
        descriptors = [os.open(path, os.O_RDWR) for path in paths]
        at = address = self.map_chunks(descriptors, sizes)
        for path, size, descriptor in zip(paths, sizes, descriptors, strict=True):
            os.close(descriptor)
            self.ranges[at] = Range(at, size, self.current(), "vmm", path)
            at += size
        return address

    def pin(self, address, size):
        self.current()
        if self.fault("pin"):
            raise DriverError("CUDA_ERROR_OPERATING_SYSTEM")
        if self.find(address):
            raise DriverError("CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED")
        self.ranges[address] = Range(address, size, None)
        return address

    def pinned_address(self, address):
        return address

    def unpin(self, address):
        del self.ranges[address]

    def allocation(self, address):
        found = self.find(address)
        if not found or found.gpu is None:
            raise DriverError("CUDA_ERROR_NOT_FOUND")
        return Allocation(found.kind, found.address, found.size, found.id)

    def export_ipc(self, address):
        return self.ranges[address].file.name.encode()

    def check_gpu(self, name):
        if not name.startswith(f"{self.visible[self.current()]}-"):
            raise DriverError("the memory is on another GPU")

    def open_ipc(self, handle):
        path = self.folder / handle.decode("latin1").replace("\0", "").replace("/", "")
        if len(handle) != 64 or not path.is_file():
            raise DriverError("CUDA_ERROR_INVALID_VALUE")
        self.check_gpu(path.name)
        for known in list(self.ranges.values()):
            if known.file == path:
                known.users += 1
                return known.address, known.size
        address = self.map_file(path, "imported")
        return address, self.ranges[address].size

    def close_ipc(self, address):
        self.ranges[address].users -= 1
        if not self.ranges[address].users:
            unmap_pages(address, self.ranges.pop(address).size)

    def export_chunk(self, address):
        return os.open(self.find(address).file, os.O_RDWR)

    def map_chunks(self, descriptors, sizes):
        for descriptor, size in zip(descriptors, sizes, strict=True):
            self.check_gpu(Path(os.readlink(f"/proc/self/fd/{descriptor}")).name)
            if os.fstat(descriptor).st_size != size:
                raise DriverError("CUDA_ERROR_INVALID_VALUE")
        at = address = map_pages(sum(sizes), populate=False)
        for descriptor, size in zip(descriptors, sizes, strict=True):
            rights = mmap.PROT_READ | mmap.PROT_WRITE
            _libc.mmap(at, size, rights, mmap.MAP_SHARED | MAP_FIXED, descriptor, 0)
            at += size
        self.ranges[address] = Range(address, sum(sizes), self.current(), "chunks")
        return address

    def share_chunks(self, address, size, peer):
        self.ranges[address].guests.add(peer)

    def unmap_chunks(self, address, sizes):
        unmap_pages(address, self.ranges.pop(address).size)

    def enable_peer(self, peer):
        self.peers.add((self.current(), peer))

    def admit_nic(self, address):
        self.allocation(address)

    def why_no_dma_buf(self, ordinal):
        return "it is a stand-in" if self.fault("export") else ""

    def export_dma_buf(self, address, size):
        """The file behind an allocation. Chunks are several, so they cannot be exported."""
        found = self.find(address)
        if self.fault("export") or found.kind != "ipc":
            raise DriverError("CUDA_ERROR_NOT_SUPPORTED")
        return os.open(found.file, os.O_RDWR), MARGIN + address - found.address

    def flush_remote_writes(self):
        self.current()
        if self.fault("flush"):
            raise DriverError("the flush has failed")

    def create_stream(self, urgent):
        handle = next(self.handles)
        self.streams[handle] = Stream(self, self.current())
        return handle

    def stream(self, handle):
        gpu = self.current()
        key = handle or ("default", gpu)
        if key not in self.streams:
            self.streams[key] = Stream(self, gpu)
        if self.streams[key].gpu != gpu:
            raise DriverError("CUDA_ERROR_INVALID_HANDLE: a stream of another context")
        return self.streams[key]

    def enqueue(self, handle, operation):
        stream = self.stream(handle)
        if self.fault("reject"):
            raise DriverError("CUDA_ERROR_INVALID_VALUE")

        def run():
            while self.fault("stall"):
                time.sleep(0.002)
            if self.fault("slow"):
                time.sleep(0.02)
            if self.fault("sticky"):
                raise DriverError("injected")
            if not self.poison:
                operation(stream.gpu)

        stream.work.put(run)

    def stream_state(self, ordinal, stream):
        with on_gpu(self, ordinal):
            found = self.stream(stream)
        if found.work.unfinished_tasks:
            time.sleep(0.001)  # Its thread needs the GIL, as a GPU would not.
        return "capturing" if found.capturing else "busy" if found.work.unfinished_tasks else "idle"

    def ignore_captures(self):
        self.current()

    def synchronize(self, stream):
        self.stream(stream).work.join()

    def write_word(self, stream, address, value):
        word = ctypes.c_uint64.from_address(address)
        self.enqueue(stream, lambda _: setattr(word, "value", value))

    def await_word(self, stream, address, value):
        def wait(_):
            while ctypes.c_uint64.from_address(address).value < value:
                time.sleep(0.001)

        self.enqueue(stream, wait)

    def create_event(self, blocking):
        self.current()
        return Event()

    def record(self, event, stream):
        event.done = threading.Event()
        self.stream(stream).work.put(event.done.set)

    def event_done(self, event):
        done = event.done.is_set()
        if self.poison:
            self.current()
        return done

    def sleep_until(self, event):
        self.current()
        event.done.wait()

    def reach(self, gpu, address, size, engine):
        """The daemon must only ever name memory that this GPU, or its copy engine, can reach."""
        found = self.find(address)
        if not found or address + size > found.address + found.size:
            raise DriverError(f"{size} bytes at {address:#x} are not mapped")
        peer = gpu in found.guests if found.kind == "chunks" else (gpu, found.gpu) in self.peers
        if found.gpu not in (None, gpu) and not (engine and peer):
            raise DriverError(f"GPU {gpu} cannot reach GPU {found.gpu}")

    def copy(self, destination, source, size, stream):
        def run(gpu):
            if stream:  # Tests fill and read memory on the default stream, from plain arrays.
                self.reach(gpu, source, size, engine=True)
                self.reach(gpu, destination, size, engine=True)
                if self.fault("busy") and self.gpu_of(source) == gpu == self.gpu_of(destination):
                    time.sleep(0.005)
            ctypes.memmove(destination, source, size)

        self.enqueue(stream, run)

    def upload(self, destination, source, size, stream):
        self.copy(destination, source, size, stream)
        if self.fault("half"):
            raise DriverError("CUDA_ERROR_INVALID_VALUE")

    def load_kernel(self, source, ptx, name):
        assert f" {name}(".encode() in source
        assert f".entry {name}(".encode() in ptx
        return self.current()

    def launch(self, kernel, blocks, words, stream):
        assert kernel == self.current()
        assert blocks > 0

        def run(gpu):
            if self.fault("busy"):
                time.sleep(0.005)
            size, at = words[10], 0
            read, write = locator(*words[:5]), locator(*words[5:10])
            while at < size:
                (source, readable), (destination, writable) = read(at), write(at)
                step = min(size - at, readable, writable)
                self.reach(gpu, source, step, engine=False)
                self.reach(gpu, destination, step, engine=False)
                ctypes.memmove(destination, source, step)
                at += step

        self.enqueue(stream, run)


def locator(table, rows, begin, width, scale):
    """Reads one side's parameters as scatter.cu documents them."""
    if not rows:
        return lambda at: (table + at, 1 << 62)
    words = ctypes.cast(table, ctypes.POINTER(ctypes.c_int64))
    kind = {2: ctypes.c_uint16, 4: ctypes.c_int32, 8: ctypes.c_int64}[width]
    offsets = ctypes.cast(table + 8 * (4 * rows + 1), ctypes.POINTER(kind))
    starts = words[: rows + 1]
    assert len(set(starts)) == len(starts), "an empty row"

    def locate(at):
        row = bisect_right(starts, at + begin) - 1
        address, length, first = (words[n * rows + 1 + row] for n in (1, 2, 3))
        piece, skip = divmod(at + begin - starts[row], length)
        return address + scale * offsets[first + piece] + skip, length - skip

    return locate
