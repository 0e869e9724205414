"""Run one workload on one engine, between a sending and a receiving process."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np

from gpuferry.bench.engine import Engine
from gpuferry.bench.process import Process, Worker
from gpuferry.bench.tensors import Rows, Tensors, bare_copy_seconds
from gpuferry.bench.workloads import Workload
from gpuferry.errors import LimitExceeded

IN_FLIGHT = 256
_TIME_BUDGET = 3.0


@dataclass(frozen=True)
class Setup:
    """The conditions of a measurement: the device at each end, and how transfers are made."""

    source: str
    destination: str
    #: Take neighbouring rows on a host side, as a packed offload buffer would.
    packed_host: bool = False
    #: Seconds between transfers.
    pause: float = 0.0


@dataclass(frozen=True)
class Result:
    """The figures of one workload on one engine."""

    workload: str
    engine: str
    nbytes: int
    repeats: int
    median_seconds: float
    p90_seconds: float
    register_seconds: float
    path: str
    #: Transfers a second with `IN_FLIGHT` of them running at once. Measured only for single rows.
    per_second: float | None
    wrong_bytes: int


StartReceiver: TypeAlias = Callable[[Engine, Workload, Setup], Worker]


class End:
    """The sender or the receiver. It owns its tensors and engine until its process is killed."""

    def __init__(self, engine: Engine, workload: Workload, setup: Setup, sending: bool) -> None:
        self._engine, self._workload, self._setup = engine, workload, setup
        self.tensors = Tensors(workload, setup.source if sending else setup.destination)
        if sending:
            self.tensors.fill()
        engine.start(sending)
        self._random = np.random.default_rng(1)
        #: On the sender: the source row that each destination row should hold, or -1 for zeros.
        self._origins = np.full(max(workload.rows), -1)

    def register(self) -> tuple[Any, float]:
        began = time.perf_counter()
        return self._engine.register(self.tensors.all), time.perf_counter() - began

    def connect(self, receiver: Any) -> None:
        self._engine.connect(receiver)

    def _draw(self, device: str, count: int) -> Rows:
        rows = self._workload.rows[0]
        if device == "cpu" and self._setup.packed_host:
            return np.arange(count) + self._random.integers(rows - count + 1)
        return self._random.choice(rows, count, replace=False)

    def move(self, repeats: int, budget: float = 0) -> tuple[list[float], str, Rows]:
        """Time up to `repeats` transfers within `budget` seconds, but at least one.

        Returns their times, their usual path, and the source row that each destination row should
        now hold.
        """
        times: list[float] = []
        picks, setup, paths = self._workload.picks, self._setup, []
        deadline = time.monotonic() + budget
        while not times or (len(times) < repeats and time.monotonic() < deadline):
            if picks:
                rows = self._draw(setup.source, picks), self._draw(setup.destination, picks)
                move, self._origins[rows[1]] = self._engine.mover(*rows), rows[0]
            else:
                move, self._origins = self._engine.mover(None, None), np.arange(len(self._origins))
            began = time.perf_counter()
            path = move()
            times.append(time.perf_counter() - began)
            paths.append(path)
            if setup.pause:
                time.sleep(setup.pause)
        return times, statistics.mode(paths), self._origins

    def pipeline(self, budget: float) -> tuple[float | None, Rows]:
        """Move single rows, many at once. Returns their rate, and what each row should now hold."""
        count = self._workload.rows[0]
        sources, destinations = self._random.permutation(count), self._random.permutation(count)
        pairs = list(zip(sources.tolist(), destinations.tolist(), strict=True))
        began, sent = time.perf_counter(), 0

        def in_time() -> Iterator[tuple[int, int]]:
            nonlocal sent
            while sent < count and time.perf_counter() < began + budget:
                yield from (batch := pairs[sent : sent + IN_FLIGHT])
                sent += len(batch)

        if not self._engine.pipeline(in_time(), IN_FLIGHT):
            return None, self._origins
        rate = sent / (time.perf_counter() - began)
        self._origins[destinations[:sent]] = sources[:sent]
        return rate, self._origins

    def wrong_bytes(self, origins: Rows) -> int:
        return self.tensors.wrong_bytes(np.asarray(origins))

    def clear(self) -> None:
        self.tensors.fill(zeros=True)

    def forget(self) -> None:
        """On the sender, note that the receiver's rows are all zeros again."""
        self._origins[:] = -1


def near_receiver(engine: Engine, workload: Workload, setup: Setup) -> Worker:
    """Start the receiving process on this machine."""
    return Process(End, engine, workload, setup, False)


class Pair:
    """A sender and a receiver that are connected and warmed up.

    It owns both processes, and ends them when its `with` block ends.
    """

    def __init__(
        self,
        engine: Engine,
        workload: Workload,
        setup: Setup,
        report: Callable[[str], None] = lambda stage: None,
        start_receiver: StartReceiver = near_receiver,
    ) -> None:
        _check_memory(workload, setup)
        self._name, self._workload, self._report = engine.name, workload, report
        with ExitStack() as stack:
            self.sender = sender = stack.enter_context(Process(End, engine, workload, setup, True))
            self._receiver = stack.enter_context(start_receiver(engine, workload, setup))
            report("filling")
            # A process sets up its memory at its first call. Give the sender a trivial one and do
            # not wait for it yet, so that both set up at the same time.
            sender.begin("forget")
            receiver_info, _ = self._receiver.call("register")
            sender.finish()
            self._registering = sender.call("register")[1]
            sender.call("connect", receiver_info)
            report("warming up")
            sender.call("move", 1)
            self._processes = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._processes.close()

    def measure(
        self,
        budget: float = _TIME_BUDGET,
        repeats: int = 0,
        beside: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> Result:
        """Time and verify the workload. The context `beside` is entered only during the timing."""
        sender, receiver, workload = self.sender, self._receiver, self._workload
        # Wipe the destination, so that what is checked below was moved by the timed transfers.
        receiver.call("clear")
        sender.call("forget")
        self._report("timing")
        with beside():
            times, path, origins = sender.call("move", repeats or workload.repeats, budget)
        self._report("verifying")
        wrong, rate = receiver.call("wrong_bytes", origins), None
        if workload.name == "small":
            with beside():
                rate, origins = sender.call("pipeline", budget)
            wrong += receiver.call("wrong_bytes", origins)
        return Result(
            workload=workload.name,
            engine=self._name,
            nbytes=workload.nbytes,
            repeats=len(times),
            median_seconds=statistics.median(times),
            p90_seconds=float(np.quantile(times, 0.9)),
            register_seconds=self._registering,
            path=path,
            per_second=rate,
            wrong_bytes=wrong,
        )


def measure(
    engine: Engine,
    workload: Workload,
    setup: Setup,
    report: Callable[[str], None] = lambda stage: None,
    start_receiver: StartReceiver = near_receiver,
) -> Result:
    with Pair(engine, workload, setup, report, start_receiver) as pair:
        return pair.measure()


class _Bare:
    """Offers `bare_copy_seconds` as a method, which is what a `Process` can call."""

    seconds = staticmethod(bare_copy_seconds)


def measure_bare(workload: Workload, setup: Setup) -> float:
    """The seconds that one plain copy of the workload's size takes, in a process of its own."""
    _check_memory(workload, setup)
    with Process(_Bare) as process:
        seconds: float = process.call("seconds", workload.nbytes, (setup.source, setup.destination))
    return seconds


def _check_memory(workload: Workload, setup: Setup) -> None:
    needed = workload.footprint * (setup.source, setup.destination).count("cpu")
    if needed > 0.7 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise LimitExceeded(f"needs {needed / 1e9:.0f} GB of host memory; try --shrink")
