"""A plain NumPy array to and from shared host memory: its speed, and the memory that it takes."""

import ctypes
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import gpuferry


def seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(9):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def resident(pid: int | str, field: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) >> 10


def case(size: int) -> None:
    with gpuferry.embedded() as daemon, daemon.connect() as ferry:
        array = np.frombuffer(bytearray(np.random.default_rng(1).bytes(size)), np.uint8)
        shared = ferry.allocate(size)
        view = np.asarray(shared)
        bare = seconds(lambda: ctypes.memmove(view.ctypes.data, array.ctypes.data, size))
        view[:] = 0
        before = resident("self", "VmRSS"), resident(daemon.pid, "RssAnon")
        plain = ferry.register(array)
        out = seconds(lambda: ferry.put(plain, shared).wait())
        grown = resident("self", "VmRSS") - before[0], resident(daemon.pid, "RssAnon") - before[1]
        right = np.array_equal(array, view)
        array[:] = 0
        back = seconds(lambda: ferry.get(shared, plain).wait())
        print(
            f"{size >> 20} MiB: memcpy {size / bare / 1e9:.1f} GB/s; from the plain array "
            f"{bare / out:.0%} of that, to it {bare / back:.0%}; the client grew by {grown[0]} MiB "
            f"and the daemon by {grown[1]}; bytes right: {right and np.array_equal(array, view)}"
        )


if __name__ == "__main__":
    for gibibytes in 1, 3:
        case(gibibytes << 30)
