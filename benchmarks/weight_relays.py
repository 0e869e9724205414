"""How much a trainer's node sends to four other nodes with two ranks each, all on loopback.

Two trainer ranks publish rows, and each replica's ranks take columns. Every rank is a process. The
count is of the bytes that the trainer's daemon has served and sent, messages included. The exit
status is 1 if a byte is wrong.
"""

import time
import zlib
from contextlib import ExitStack
from typing import Annotated, Any

import numpy as np
import typer

import gpuferry
from gpuferry.bench.process import Process
from gpuferry.bench.workloads import WORKLOADS
from gpuferry.weights import Publisher, Shard, Subscriber

NODES, RANKS, COLUMNS = 4, 2, 4096
WIDTH = COLUMNS // RANKS


def rows_by_name(shrink: int) -> dict[str, int]:
    return {f"tensor.{at}": n for at, n in enumerate(WORKLOADS["weights"].shrunk(shrink).rows)}


def checksum(arrays: list[Any]) -> list[int]:
    return [zlib.crc32(np.ascontiguousarray(it).data) for it in arrays]


class ReplicaRank:
    """Lives in a process of its own."""

    def __init__(self, run_dir: str, tokens: list[str], rank: int, shrink: int) -> None:
        shapes = rows_by_name(shrink)
        self._arrays = [np.zeros((rows, WIDTH), np.uint16) for rows in shapes.values()]
        shards = (Shard(it, (0, rank * WIDTH)) for it in self._arrays)
        with gpuferry.connect(run_dir) as ferry:
            self._subscriber = Subscriber(ferry, tokens, dict(zip(shapes, shards, strict=True)))

    def start(self) -> None: ...

    def wait(self) -> int:
        return self._subscriber.wait(300)

    def apply(self) -> list[int]:
        self._subscriber.apply()
        return checksum(self._arrays)


def on_all(ranks: list[Process], method: str) -> list[Any]:
    for rank in ranks:
        rank.begin(method)
    return [rank.finish() for rank in ranks]


def sent_bytes(ferry: gpuferry.Client) -> int:
    """A message is a put of one byte, so each counts as a kilobyte, which is more than any has."""
    return sum(it.served_bytes + 1024 * it.moved_bytes for it in ferry.status().clients)


def main(
    shrink: Annotated[int, typer.Option(min=1, help="Use so many times fewer rows.")] = 64,
) -> None:
    random = np.random.default_rng(0)
    model = {n: np.zeros((rows, COLUMNS), np.uint16) for n, rows in rows_by_name(shrink).items()}
    nbytes = sum(it.nbytes for it in model.values())
    with ExitStack() as stack:
        trainer, *nodes = (stack.enter_context(gpuferry.embedded()) for _ in range(1 + NODES))
        ferry, publishers = stack.enter_context(trainer.connect()), []
        for rank in range(RANKS):
            cuts = {
                n: (len(it) * rank // RANKS, len(it) * (rank + 1) // RANKS)
                for n, it in model.items()
            }
            shards = {n: Shard(model[n][a:b], (a, 0)) for n, (a, b) in cuts.items()}
            publishers.append(stack.enter_context(Publisher(ferry, shards)))
        tokens = [it.token for it in publishers]
        ranks = [
            stack.enter_context(Process(ReplicaRank, node.run_dir, tokens, rank, shrink))
            for node in nodes
            for rank in range(RANKS)
        ]
        on_all(ranks, "start")
        for version, changed in enumerate((1, 1, 0.02, 0.02, 0.005, 0.05, 0.1)):
            for array in model.values():
                is_changed = random.random(array.shape, np.float32) < changed
                array += is_changed * random.integers(1, 1 << 16, array.shape, np.uint16)
            for publisher in publishers:
                publisher.publish(version)
            before, began = sent_bytes(ferry), time.perf_counter()
            on_all(ranks, "wait")
            seconds, copies = time.perf_counter() - began, (sent_bytes(ferry) - before) / nbytes
            columns = (slice(rank * WIDTH, (rank + 1) * WIDTH) for rank in range(RANKS))
            expected = [checksum([it[:, some] for it in model.values()]) for some in columns]
            if on_all(ranks, "apply") != expected * NODES:
                raise SystemExit("a byte is wrong")
            print(f"{changed:6.1%} changed: {copies:.3f} copies, in {seconds:.2f} s", flush=True)
        with nodes[0].connect() as far:
            kept = sum(it.nbytes for it in far.regions().regions if it.name)
        print(f"a replica's node holds {kept / nbytes:.3f} copies of {nbytes / 1e9:.2f} GB")


if __name__ == "__main__":
    typer.run(main)
