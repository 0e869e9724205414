"""Two tenants with weights 3 and 1, and a small urgent transfer beside a stream of large ones."""

import statistics
import tempfile
import time
from collections import deque

import typer

import gpuferry
from gpuferry.bench.process import Process
from gpuferry.bench.report import duration, hardware

SECONDS, IN_FLIGHT, MIB = 2.0, 4, 1 << 20


class Streamer:
    def __init__(self, run_dir: str, size: int, source: str, destination: str) -> None:
        self._ferry = gpuferry.connect(run_dir)
        self._sides = [self._ferry.allocate(size, device=it) for it in (source, destination)]
        self.ready()

    def ready(self) -> None:
        self._ferry.put(*self._sides).wait()

    def stream(self, until: float, in_flight: int) -> int:
        """Bytes of the transfers that ended by then."""
        running = deque(self._ferry.put(*self._sides) for _ in range(in_flight))
        moved = 0
        while (receipt := running.popleft().wait()) and time.monotonic() < until:
            moved += receipt.nbytes
            running.append(self._ferry.put(*self._sides))
        self._ferry.flush()
        return moved


def shares(source: str, destination: str) -> None:
    size = 1024 * MIB if "cpu" not in (source, destination) else 128 * MIB
    with tempfile.TemporaryDirectory() as heavy:
        tenants = {"heavy": {"run_dir": heavy, "weight": 3}}
        with (
            gpuferry.embedded(tenants=tenants) as daemon,
            Process(Streamer, heavy, size, source, destination) as first,
            Process(Streamer, daemon.run_dir, size, source, destination) as second,
        ):
            second.call("ready")
            first.call("ready")
            alone = first.call("stream", time.monotonic() + SECONDS / 2, IN_FLIGHT) * 2
            until = time.monotonic() + SECONDS
            for process in first, second:
                process.begin("stream", until, IN_FLIGHT)
            alone, more, less = (
                n / SECONDS / 1e9 for n in (alone, first.finish(), second.finish())
            )
    print(
        f"{source} to {destination}: {more:.1f} and {less:.1f} GB/s, {more / less:.2f} to 1; "
        f"one alone has {alone:.1f} GB/s",
        flush=True,
    )


def urgency(device: str, size: int) -> None:
    with (
        gpuferry.embedded() as daemon,
        Process(Streamer, daemon.run_dir, size, device, device) as other,
        daemon.connect() as ferry,
    ):
        region, times = ferry.allocate((2, MIB), device=device), []
        ferry.put(region[0], region[1]).wait()
        other.call("ready")
        other.begin("stream", until := time.monotonic() + SECONDS, 2)
        while time.sleep(0.003) or time.monotonic() < until:  # type: ignore[func-returns-value]
            began = time.perf_counter()
            ferry.put(region[0], region[1], priority="high").wait()
            times.append(time.perf_counter() - began)
        rate = other.finish() / SECONDS / 1e9
    print(
        f"1 MiB at high priority beside transfers of {size / 1e9:.0f} GB at {rate:.0f} GB/s: "
        f"median {duration(statistics.median(times))}, "
        f"longest of {len(times)} {duration(max(times))}"
    )


def main(device: str = "cuda:0", gigabytes: int = 16) -> None:
    print(hardware(device))
    for source, destination in dict.fromkeys([(device, device), (device, "cpu"), ("cpu", "cpu")]):
        shares(source, destination)
    urgency(device, gigabytes * 10**9)


if __name__ == "__main__":
    typer.run(main)
