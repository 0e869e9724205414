"""The daemons' own CPU time for RDMA, with real pyverbs on a NIC that moves no byte."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import typer

import gpuferry
from gpuferry.bench.workloads import WORKLOADS

REPEATS, WINDOW, NIC_BYTES_PER_SECOND = 40, 32 << 20, 50e9


def cpu_seconds(daemon: gpuferry.Embedded) -> float:
    threads = Path(f"/proc/{daemon.pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def measure(name: str, here: gpuferry.Embedded, there: gpuferry.Embedded) -> list[float]:
    """Median seconds of the sender's CPU, the receiver's CPU and the clock."""
    workload, random, samples = WORKLOADS[name], np.random.default_rng(1), []
    rows, shape = workload.rows[0], (workload.rows[0], workload.row_bytes)
    with here.connect() as ferry, there.connect() as owner:
        mine, owned = ferry.allocate(shape), owner.allocate(shape)
        theirs = ferry.open(owned.share(write=True))
        for _ in range(REPEATS):
            reads, writes = (
                random.choice(rows, workload.picks, replace=False) if workload.picks else ...
                for _ in range(2)
            )
            before = cpu_seconds(here), cpu_seconds(there), time.perf_counter()
            ferry.put(mine[reads], theirs[writes], transport="rdma", direct=True).wait()
            ended = time.perf_counter()
            samples.append(np.subtract((cpu_seconds(here), cpu_seconds(there), ended), before))
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def main(null_nic: Path = Path("build/null_nic.so")) -> None:
    with tempfile.TemporaryDirectory() as fifos:
        os.environ.update(LD_PRELOAD=str(null_nic.resolve(strict=True)), NULL_NIC=fifos)
        settings = {"spin_seconds": 0, "rdma_window_bytes": WINDOW}
        with gpuferry.embedded(**settings) as here, gpuferry.embedded(**settings) as there:
            bulk, kv = (measure(name, here, there) for name in ("bulk", "kv"))
    nbytes, pieces = WORKLOADS["kv"].nbytes, WORKLOADS["kv"].picks
    windows = nbytes // WINDOW
    print(f"a 400 Gb/s NIC takes {1e6 * WINDOW / NIC_BYTES_PER_SECOND:.0f} us for a window")
    for side, one, many in zip(("sender", "receiver"), bulk, kv, strict=False):
        print(
            f"{side:9} {1e6 * one / windows:4.0f} us a window of bulk, {1e6 * many / windows:4.0f} "
            f"of kv: {1e9 * (many - one) / pieces:.0f} ns more for each piece"
        )
    print(f"by the clock: bulk {nbytes / bulk[2] / 1e9:.0f} GB/s, kv {nbytes / kv[2] / 1e9:.0f}")


if __name__ == "__main__":
    typer.run(main)
