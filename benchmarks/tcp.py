"""Between two daemons on loopback: plain sockets beside us, and our memory."""

import ctypes
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import typer

import gpuferry
from gpuferry._memory.allocations import ShareableBuffer
from gpuferry.bench.engine import Ferry
from gpuferry.bench.measure import Setup, measure
from gpuferry.bench.process import Process
from gpuferry.bench.report import duration, hardware
from gpuferry.bench.workloads import WORKLOADS

SOCKETS, SIZE, REPEATS = 8, 1 << 30, 7


class PlainEnd:
    """A thread and a socket for each eighth of a buffer like ours, and nothing else."""

    def __init__(self) -> None:
        self._block, share = ShareableBuffer(SIZE, None), SIZE // SOCKETS
        whole = memoryview((ctypes.c_char * SIZE).from_address(self._block.address))
        self._shares = [whole[at : at + share] for at in range(0, SIZE, share)]
        self._listener = socket.create_server(("127.0.0.1", 0))

    def port(self) -> Any:
        return self._listener.getsockname()[1]

    def receive(self) -> None:
        def one(share: memoryview) -> None:
            with self._listener.accept()[0] as sock:
                while sock.recv_into(share, 0, socket.MSG_WAITALL):
                    sock.send(b"\1")

        with ThreadPoolExecutor(SOCKETS) as threads:
            list(threads.map(one, self._shares))

    def send(self, port: int) -> float:
        def one(sock: socket.socket, share: memoryview) -> None:
            sock.sendall(share)
            sock.recv(1)

        socks = [socket.create_connection(("127.0.0.1", port)) for _ in range(SOCKETS)]
        times = []
        with ThreadPoolExecutor(SOCKETS) as threads:
            for _ in range(REPEATS):
                began = time.perf_counter()
                list(threads.map(one, socks, self._shares))
                times.append(time.perf_counter() - began)
        for sock in socks:
            sock.close()
        return statistics.median(times)


def own_megabytes(daemon: gpuferry.Embedded) -> int:
    """Without the clients' memory, which it maps but does not own."""
    lines = Path(f"/proc/{daemon.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) >> 10


def case(label: str, names: list[str], device: str) -> None:
    with gpuferry.embedded() as here, gpuferry.embedded() as there:
        for name in names:
            engine, workload = Ferry(here.run_dir, there.run_dir), WORKLOADS[name]
            result = measure(engine, workload, Setup(device, device))
            print(
                f"{label:24} {name:8} {duration(result.median_seconds):>8} "
                f"{result.nbytes / result.median_seconds / 1e9:6.2f} GB/s, "
                f"{result.wrong_bytes} wrong bytes; "
                f"the daemons hold {own_megabytes(here)} and {own_megabytes(there)} MiB",
                flush=True,
            )


def main(device: str = "cuda:0") -> None:
    print(hardware(device))
    with Process(PlainEnd) as sender, Process(PlainEnd) as receiver:
        port = receiver.call("port")
        receiver.begin("receive")
        print(f"{'host, plain sockets':24} {SIZE / sender.call('send', port) / 1e9:24.2f} GB/s")
    case("host", ["bulk", "kv"], "cpu")
    if device != "cpu":
        case(device, ["weights"], device)


if __name__ == "__main__":
    typer.run(main)
