"""Two ratios that need no GPU: what scattering costs, and what a transfer adds to a bare socket."""

import socket
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import typer

import gpuferry
from gpuferry.bench.process import Process
from gpuferry.bench.report import duration, hardware

ROWS, ROW_BYTES, MESSAGE = 4096, 4096, 1 << 20
#: The two sides of a ratio take turns, so that a change in the machine's load touches both.
TURNS, BATCH = 10, 16

Move = Callable[[], object]


class Answerer:
    """The far end of a bare socket, which answers each whole message with one byte."""

    def __init__(self) -> None:
        self._listener = socket.create_server(("127.0.0.1", 0))

    def port(self) -> Any:
        return self._listener.getsockname()[1]

    def answer(self) -> None:
        message = bytearray(MESSAGE)
        with self._listener.accept()[0] as sock:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while sock.recv_into(message, 0, socket.MSG_WAITALL):
                sock.send(b"\1")


class Regions:
    """A random source on one daemon and a destination on another or the same, from `allocate`.

    Their clients end with `stack`.
    """

    def __init__(
        self, stack: ExitStack, daemons: Sequence[gpuferry.Embedded], shape: tuple[int, int]
    ) -> None:
        self._ferry, owner = (stack.enter_context(daemon.connect()) for daemon in daemons)
        self._ours, self._owned = self._ferry.allocate(shape), owner.allocate(shape)
        self._theirs = self._ferry.open(self._owned.share(write=True))
        self._random = np.random.default_rng(0)
        np.asarray(self._ours)[:] = self._random.integers(256, size=shape, dtype=np.uint8)
        self._origins = np.full(shape[0], -1)

    def draw(self, count: int) -> Move:
        """Return a call that moves `count` random rows. Calls must be made in the order drawn."""
        rows = [self._random.choice(len(self._origins), count, replace=False) for _ in range(2)]
        self._origins[rows[1]] = rows[0]
        source, destination = (int(it[0]) if count == 1 else it for it in rows)
        return lambda: self._ferry.put(self._ours[source], self._theirs[destination]).wait()

    def verify(self) -> None:
        expected = np.asarray(self._ours)[self._origins]
        expected[self._origins < 0] = 0
        if not np.array_equal(np.asarray(self._owned), expected):
            raise SystemExit("the destination holds wrong bytes")


def compare(cases: dict[str, Callable[[], Move]], seconds: float) -> str:
    """Time two cases, each of which returns its next call, and describe their ratio."""
    times: dict[str, list[float]] = {label: [] for label in cases}
    for _ in range(TURNS):
        for label, draw in cases.items():
            deadline = time.perf_counter() + seconds / TURNS
            while not times[label] or time.perf_counter() < deadline:
                for move in [draw() for _ in range(BATCH)]:
                    began = time.perf_counter()
                    move()
                    times[label].append(time.perf_counter() - began)
    (first, over), (second, under) = ((label, statistics.median(times[label])) for label in times)
    return f"{first} {duration(over)}, {second} {duration(under)}: {over / under:.2f}x"


def main(seconds: float = 1) -> None:
    print(hardware("cpu"))
    with ExitStack() as stack:
        here, there = (stack.enter_context(gpuferry.embedded()) for _ in range(2))
        answerer = stack.enter_context(Process(Answerer))
        sock = stack.enter_context(socket.create_connection(("127.0.0.1", answerer.call("port"))))
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        answerer.begin("answer")
        message = np.random.default_rng(0).bytes(MESSAGE)

        def send_and_await_answer() -> None:
            sock.sendall(message)
            sock.recv(1)

        near = Regions(stack, (here, here), (ROWS, ROW_BYTES))
        scattering = {"8 rows of 4 KiB": lambda: near.draw(8), "one piece": lambda: near.draw(1)}
        print("One node:", compare(scattering, seconds))
        near.verify()
        # One row, because the bare socket too sends from one buffer into one buffer.
        far = Regions(stack, (here, there), (1, MESSAGE))
        sending = {"1 MiB": lambda: far.draw(1), "a bare socket": lambda: send_and_await_answer}
        print("Two daemons:", compare(sending, seconds))
        far.verify()


if __name__ == "__main__":
    typer.run(main)
