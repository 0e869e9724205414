"""`small` with its counting and a scrape every second, and with neither, in turns on one daemon.

With `--listing`, the same for keeping the list of transfers, and reading it every second.
"""

import os
import signal
import statistics
import sys
import threading
import time
import urllib.request

import typer

import gpuferry
from gpuferry import embedding

# SIGUSR1 turns the counting off and on.
DAEMON = """
import signal
from gpuferryd.__main__ import main
from gpuferryd.core.transfers.counters import Counters
ways = [Counters.count, lambda *_: None]
signal.signal(signal.SIGUSR1, lambda *_: (ways.reverse(), setattr(Counters, "count", ways[0])))
main()
"""
LISTING_DAEMON = """
import gc, signal
from gpuferryd.__main__ import main
from gpuferryd.core.clients.client import Client
others = {}
def switch(*_):
    for it in list(others) or [it for it in gc.get_objects() if type(it) is Client]:
        it._list_ordinary, others[it] = others.get(it, id), it._list_ordinary
signal.signal(signal.SIGUSR1, switch)
main()
"""
ROUNDS, SECONDS = 10, 0.5


def main(device: str = "cuda:0", listing: bool = False) -> None:
    embedding.COMMAND = [sys.executable, "-c", LISTING_DAEMON if listing else DAEMON]
    means: tuple[list[float], list[float]] = [], []
    with gpuferry.embedded() as daemon, daemon.connect() as ferry:
        region = ferry.allocate((2, 4096), device=device)
        for turn in range(2 * ROUNDS):
            scrape = threading.Thread(target=urllib.request.urlopen, args=[daemon.metrics_url])
            scrape = threading.Thread(target=ferry.transfers) if listing else scrape
            if turn % 4 == 0:
                scrape.start()
            began, count = time.perf_counter(), 0
            while (took := time.perf_counter() - began) < SECONDS:
                ferry.put(region[0], region[1]).wait()
                count += 1
            means[turn % 2].append(took / count)
            os.kill(daemon.pid, signal.SIGUSR1)
    on, off = (1e6 * statistics.mean(times) for times in means)
    what = "the listing" if listing else "metrics"
    print(f"mean {on:.1f} us with {what} and {off:.1f} us without: {on / off - 1:+.1%}")


if __name__ == "__main__":
    typer.run(main)
