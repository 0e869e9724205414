"""One process writes rows of its table into chosen rows of another process's table.

    python examples/numpy_only.py

It needs only gpuferry, which brings NumPy: no GPU, no download and no running daemon.
"""

import multiprocessing
import sys

import numpy as np
from numpy.typing import NDArray

import gpuferry

SHAPE = 64, 1024
SOURCE_ROWS, DESTINATION_ROWS = [3, 41, 7], [10, 0, 63]


def senders_table() -> NDArray[np.float32]:
    return np.random.default_rng(seed=1).random(SHAPE, np.float32)


def send(run_dir: str, token: str) -> None:
    with gpuferry.connect(run_dir) as ferry:
        mine, theirs = ferry.register(senders_table()), ferry.open(token)
        ferry.put(mine[SOURCE_ROWS], theirs[DESTINATION_ROWS], notify=b"three rows").wait()


def main() -> None:
    table = np.zeros(SHAPE, np.float32)
    with gpuferry.embedded() as daemon, daemon.connect() as ferry:
        region = ferry.register(table)
        arguments = daemon.run_dir, region.share(write=True)
        sender = multiprocessing.get_context("spawn").Process(target=send, args=arguments)
        sender.start()
        print(f"received {region.receive(timeout=60).decode()}")
        sender.join()

    expected = np.zeros_like(table)
    expected[DESTINATION_ROWS] = senders_table()[SOURCE_ROWS]
    if not np.array_equal(table, expected):
        sys.exit("the table is wrong")
    print("every byte is right")


if __name__ == "__main__":
    main()
