"""The daemons' own CPU time for RDMA, with real pyverbs on eight NICs that move no byte.

Transfers are kept in flight, as a node that fills its NICs must keep them. A daemon's figure is the
bytes that it moves in a second of CPU time, counting all of its threads as if they shared one core.
"""

import os
import statistics
import tempfile
from collections import deque
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import typer

import gpuferry
from gpuferry.bench.workloads import WORKLOADS

NICS, MIB = 8, 1 << 20


class Case(NamedTuple):
    """Some rows of a workload's tensor for each transfer."""

    workload: str
    #: Rows of each transfer, if they are a slice. 0: as the workload chooses them.
    rows: int
    at_once: int
    #: In each round.
    transfers: int


CASES = {
    "bulk": Case("bulk", 0, at_once=NICS, transfers=100),
    "kv": Case("kv", 0, at_once=NICS, transfers=48),
    "32MiB": Case(
        "bulk", 32 * MIB // WORKLOADS["bulk"].row_bytes, at_once=8 * NICS, transfers=2000
    ),
}


def cpu_seconds(daemon: gpuferry.Embedded) -> float:
    threads = Path(f"/proc/{daemon.pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def indices(case: Case) -> Iterator[Any]:
    workload, random = WORKLOADS[case.workload], np.random.default_rng(1)
    (rows,) = workload.rows
    if workload.picks:
        return cycle([random.choice(rows, workload.picks, replace=False) for _ in range(31)])
    step = case.rows or rows
    return cycle([slice(first, first + step) for first in range(0, rows, step)])


def moved(transfer: gpuferry.Transfer) -> int:
    receipt = transfer.wait()
    if receipt.transport != "rdma" or receipt.staged:
        raise RuntimeError(f"a transfer did not go straight by RDMA: {receipt}")
    return receipt.nbytes


def measure(
    case: Case, putting: bool, rounds: int, here: gpuferry.Embedded, there: gpuferry.Embedded
) -> list[tuple[float, ...]]:
    """Each round's bytes for a second of CPU time: the sender's, and then the receiver's."""
    workload, chosen, samples = WORKLOADS[case.workload], indices(case), []
    shape, daemons = (*workload.rows, workload.row_bytes), (here, there)[:: 1 if putting else -1]
    with here.connect() as ferry, there.connect() as owner:
        mine = ferry.allocate(shape)
        theirs = ferry.open((owned := owner.allocate(shape)).share(write=True))
        start, source, destination = (
            (ferry.put, mine, theirs) if putting else (ferry.get, theirs, mine)
        )
        for _ in range(1 + rounds):  # The first registers memory and opens queue pairs.
            before, nbytes = [cpu_seconds(it) for it in daemons], 0
            running: deque[gpuferry.Transfer] = deque()
            for reads, writes in islice(zip(chosen, chosen, strict=True), case.transfers):
                if len(running) == case.at_once:
                    nbytes += moved(running.popleft())
                running.append(start(source[reads], destination[writes]))
            nbytes += sum(map(moved, running))
            samples.append(nbytes / np.subtract([cpu_seconds(it) for it in daemons], before))
        owned.close()
    return list(zip(*samples[1:], strict=True))


def summary(rates: tuple[float, ...]) -> str:
    worst, median, best = (it(rates) / 1e9 for it in (min, statistics.median, max))
    return f"{median:4.0f} ({worst:.0f} to {best:.0f})".ljust(21)


def main(
    null_nic: Path = Path("build/null_nic.so"), only: str = ",".join(CASES), rounds: int = 15
) -> None:
    with tempfile.TemporaryDirectory() as queues:
        preload = str(null_nic.resolve(strict=True))
        os.environ.update(LD_PRELOAD=preload, NULL_NIC=queues, NULL_NIC_COUNT=str(NICS))
        # Polling would count as work.
        with gpuferry.embedded(spin_seconds=0) as here, gpuferry.embedded(spin_seconds=0) as there:
            print(f"GB/s on one core, as median (worst to best). {NICS} NICs of 400 Gb/s carry 400")
            print(f"{'':10} {'sender':21} receiver")
            for name in only.split(","):
                for call in "put", "get":
                    rates = measure(CASES[name], call == "put", rounds, here, there)
                    print(f"{name:6} {call}", *map(summary, rates), flush=True)


if __name__ == "__main__":
    typer.run(main)
