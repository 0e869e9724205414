"""Between two daemons on loopback, in the clear and encrypted: plain sockets beside us."""

import socket
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import typer
from certificate import self_signed

import gpuferry
from gpuferry._memory.allocations import ShareableBuffer
from gpuferry._shared.pieces import MEMORY
from gpuferry.bench.engine import Ferry
from gpuferry.bench.measure import Setup, measure
from gpuferry.bench.process import Process
from gpuferry.bench.report import duration, hardware
from gpuferry.bench.workloads import WORKLOADS
from gpuferryd.transports.records import TAG_BYTES, Cipher

SOCKETS, SIZE, RECORD_BYTES, REPEATS = 8, 1 << 30, 1 << 20, 7


class PlainSocket:
    """One socket, and the share of a buffer that it moves. Whoever made the socket closes it."""

    def __init__(self, sock: socket.socket, share: memoryview) -> None:
        self._sock, self._share = sock, share

    def send(self) -> None:
        self._sock.sendall(self._share)

    def receive(self) -> bool:
        """False once the sender has closed the socket."""
        return self._sock.recv_into(self._share, 0, socket.MSG_WAITALL) > 0


class SealedSocket(PlainSocket):
    """The least that encryption can add: it seals from the share, and opens straight into it."""

    def __init__(self, sock: socket.socket, share: memoryview) -> None:
        super().__init__(sock, share)
        self._parts = [share[at : at + RECORD_BYTES] for at in range(0, len(share), RECORD_BYTES)]
        self._record = memoryview(bytearray(RECORD_BYTES + TAG_BYTES))
        self._cipher = Cipher(b"a benchmark has no secrets", b"")

    def send(self) -> None:
        for part in self._parts:
            self._sock.sendall(self._cipher.seal(b"", part, self._record))

    def receive(self) -> bool:
        for part in self._parts:
            if not self._sock.recv_into(self._record, 0, socket.MSG_WAITALL):
                return False
            self._cipher.open(b"", self._record, part)
        return True


class PlainEnd:
    """A thread and a socket for each eighth of a buffer like ours, and nothing else."""

    def __init__(self) -> None:
        self._block, share = ShareableBuffer(SIZE, None), SIZE // SOCKETS
        whole = MEMORY[self._block.address : self._block.address + SIZE]
        self._shares = [whole[at : at + share] for at in range(0, SIZE, share)]
        # A CPU may skip writing zeros over zeros, which would flatter the sockets.
        noise = np.random.default_rng().bytes(share)
        for it in self._shares:
            it[:] = noise
        self._listener = socket.create_server(("127.0.0.1", 0))

    def port(self) -> Any:
        return self._listener.getsockname()[1]

    def receive(self, sealed: bool) -> None:
        def one(share: memoryview) -> None:
            with self._listener.accept()[0] as sock:
                end = (SealedSocket if sealed else PlainSocket)(sock, share)
                while end.receive():
                    sock.send(b"\1")

        with ThreadPoolExecutor(SOCKETS) as threads:
            list(threads.map(one, self._shares))

    def send(self, port: int, sealed: bool) -> float:
        def one(sock: socket.socket, end: PlainSocket) -> None:
            end.send()
            sock.recv(1)

        socks = [socket.create_connection(("127.0.0.1", port)) for _ in range(SOCKETS)]
        ends = list(map(SealedSocket if sealed else PlainSocket, socks, self._shares))
        times = []
        with ThreadPoolExecutor(SOCKETS) as threads:
            for _ in range(REPEATS):
                began = time.perf_counter()
                list(threads.map(one, socks, ends))
                times.append(time.perf_counter() - began)
        for sock in socks:
            sock.close()
        return statistics.median(times)


def own_megabytes(daemon: gpuferry.Embedded) -> int:
    """Without the clients' memory, which it maps but does not own."""
    lines = Path(f"/proc/{daemon.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) >> 10


def case(label: str, names: list[str], device: str, **settings: Any) -> None:
    with gpuferry.embedded(**settings) as here, gpuferry.embedded(**settings) as there:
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
        for sealed, label in (False, "host, plain sockets"), (True, "the same, sealed"):
            receiver.begin("receive", sealed)
            print(f"{label:24} {SIZE / sender.call('send', port, sealed) / 1e9:24.2f} GB/s")
            receiver.finish()
    case("host", ["bulk", "kv"], "cpu")
    with tempfile.TemporaryDirectory() as folder:
        encrypted = {"encrypt_payloads": True, **self_signed(Path(folder))}
        case("host, encrypted", ["bulk"], "cpu", **encrypted)
        if device != "cpu":
            case(device, ["bulk", "weights"], device)
            case(f"{device}, encrypted", ["bulk"], device, **encrypted)


if __name__ == "__main__":
    typer.run(main)
