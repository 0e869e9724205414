"""The least that a prepared copy of one piece can take in Python, with gpuferry's promises.

There is no gpuferry here but its driver calls. One process writes a word of shared memory and spins
on another. The second spins too, queues the copy and the GPU's write of that word, and retires the
copy through an event. With `checks`, the first also makes sure that its tensor has not moved and
that its stream is idle, as every transfer of a PyTorch tensor must.
"""

import mmap
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

from gpuferry._shared.gpu import driver as drivers
from gpuferry._shared.pages import map_pages
from gpuferry._shared.pieces import MEMORY
from gpuferry.bench.process import Process
from gpuferry.bench.report import duration, hardware

SIZES, REPEATS = (4 << 10, 1 << 20, 16 << 20, 32 << 20, 1 << 30), 300
# Words in different cache lines.
ASKED, SIZE, DONE = 0, 1, 16


def _shared_page(descriptor: int) -> tuple[int, Any]:
    address = map_pages(mmap.PAGESIZE, descriptor)
    return address, MEMORY[address : address + mmap.PAGESIZE].cast("Q")


class Daemon:
    """Copies whenever it is asked to, until its process is killed."""

    def serve(self, path: str) -> None:
        driver = drivers.load()
        driver.enter(0)
        page, words = _shared_page(os.open(path, os.O_RDWR))
        flag = driver.pin(page, mmap.PAGESIZE) + 8 * DONE
        source, destination = (driver.allocate(max(SIZES)) for _ in range(2))
        stream, event, served = driver.create_stream(True), driver.create_event(False), 0
        while True:
            if words[ASKED] != served:
                served = words[ASKED]
                driver.copy(destination, source, words[SIZE], stream)
                driver.write_word(stream, flag, served)
                driver.record(event, stream)
                while not driver.event_done(event):
                    pass


def median(words: Any, check: Callable[[], object]) -> str:
    times = []
    for _ in range(REPEATS):
        number, began = words[ASKED] + 1, time.perf_counter()
        check()
        words[ASKED] = number
        while words[DONE] != number:
            pass
        times.append(time.perf_counter() - began)
    return duration(statistics.median(times))


def main() -> None:
    import torch

    tensor, driver = torch.zeros(1, device="cuda"), drivers.load()
    address, storage_bytes = tensor.data_ptr, tensor.untyped_storage().nbytes
    current_stream = torch._C._cuda_getCurrentRawStream
    driver.stream_state(0, 0)

    def checks() -> object:
        unmoved = storage_bytes() and driver.buffer_id(address())
        return unmoved and driver.plainly_idle(0, current_stream(0))

    os.ftruncate(descriptor := os.memfd_create("ceiling"), mmap.PAGESIZE)
    _, words = _shared_page(descriptor)
    print(hardware("cuda:0"))
    with Process(Daemon) as daemon:
        daemon.begin("serve", f"/proc/{os.getpid()}/fd/{descriptor}")
        for size in SIZES:
            words[SIZE] = size
            print(f"{size:>10} bytes: {median(words, int)}, with checks {median(words, checks)}")


if __name__ == "__main__":
    main()
