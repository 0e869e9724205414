"""How time and the daemon's memory grow at ten times the usual pieces, parts, tokens and clients.

All memory is on the host, and small, so that what is measured is the bookkeeping.
"""

import re
import resource
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import gpuferry

ROUNDS = 3
Work = Callable[[gpuferry.Embedded, int], None]


def pieces(daemon: gpuferry.Embedded, count: int) -> None:
    random = np.random.default_rng(0)
    with daemon.connect() as ferry:
        region = ferry.allocate((2, count, 16))
        for _ in range(20):
            reads, writes = random.permutation(count), random.permutation(count)
            ferry.put(region[0, reads], region[1, writes]).wait()


def parts(daemon: gpuferry.Embedded, count: int) -> None:
    with daemon.connect() as ferry:
        mine, owned = (
            ferry.register({f"layer.{number}": row for number, row in enumerate(side)})
            for side in np.asarray(ferry.allocate((2, count, 4, 4)))
        )
        ferry.put(mine[::2], ferry.open(owned.share(write=True))[1::2]).wait()


def tokens(daemon: gpuferry.Embedded, count: int) -> None:
    with daemon.connect() as ferry:
        region = ferry.allocate(1)
        for token in [region.share(ttl=3600) for _ in range(count)]:
            region.revoke(token)


def regions(daemon: gpuferry.Embedded, count: int) -> None:
    with daemon.connect() as ferry:
        for _ in range(count):
            ferry.allocate(1)


def clients(daemon: gpuferry.Embedded, count: int) -> None:
    with ExitStack() as stack:
        for _ in range(count):
            ferry = stack.enter_context(daemon.connect())
            region = ferry.allocate((2, 4))
            ferry.put(region[0], region[1]).wait()


USUAL: dict[Work, int] = {pieces: 32_768, parts: 2910, tokens: 5000, regions: 1000, clients: 100}


def peak(daemon: gpuferry.Embedded) -> int:
    status = Path(f"/proc/{daemon.pid}/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


def measure(work: Work, count: int) -> tuple[float, int]:
    """Seconds, and the bytes by which a new daemon's peak rose."""
    with gpuferry.embedded() as daemon:
        work(daemon, 2)
        before, began = peak(daemon), time.perf_counter()
        work(daemon, count)
        return time.perf_counter() - began, peak(daemon) - before


def main() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # Each allocation keeps a file open.
    for work, usual in USUAL.items():
        (seconds, size), (longer, larger) = (
            map(statistics.median, zip(*(measure(work, count) for _ in range(ROUNDS)), strict=True))
            for count in (usual, 10 * usual)
        )
        print(
            f"{usual:,} {work.__name__}: {seconds:.2f} s and {size / 1e6:.1f} MB; ten times as "
            f"many: {longer:.2f} s ({longer / seconds:.1f}x) and {larger / 1e6:.1f} MB "
            f"({larger / max(size, 1):.1f}x)",
            flush=True,
        )


if __name__ == "__main__":
    main()
