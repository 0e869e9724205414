"""Measure each rail with `ib_write_bw`, and each pair of devices with the two running daemons."""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gpuferry.bench.fabric import perftest
from gpuferry.bench.fabric.node import MAILBOX, Node, as_dict, unpacked
from gpuferry.bench.mailbox import Caller
from gpuferry.blocking import Client
from gpuferry.errors import Error, InvalidRequest

_REPEATS = 5


@dataclass
class RailResult:
    """A port on each node."""

    here: str
    there: str
    #: Why the daemons cannot use it, or "".
    failure: str = ""
    #: In bytes a second, from here to there. If None, `not_compared` says why.
    ib_write_bw: float | None = None
    not_compared: str = ""


@dataclass
class PairResult:
    """The transfers in one direction between a device on each node."""

    here: str
    there: str
    #: "put" is from here to there, and "get" back.
    direction: str
    failure: str = ""
    wrong_bytes: int = 0
    #: The first transfer includes any registration.
    first_seconds: float = 0
    bytes_per_second: float = 0
    #: What `ib_write_bw` has reached on the ports that carried it, added up.
    ib_write_bw: float | None = None
    path: str = ""
    reason: str = ""
    #: The bytes that each port has carried.
    ports_here: dict[str, int] = field(default_factory=dict)
    ports_there: dict[str, int] = field(default_factory=dict)


@dataclass
class Report:
    """All that is written to the file."""

    mebibytes: int
    here: dict[str, Any]
    there: dict[str, Any]
    link: list[dict[str, Any]] = field(default_factory=list)
    rails: list[RailResult] = field(default_factory=list)
    pairs: list[PairResult] = field(default_factory=list)
    #: Empty if the check has passed.
    problems: list[str] = field(default_factory=list)


class Check:
    """One run against a node that serves. Its memory on both nodes lasts until `run` ends."""

    def __init__(self, ferry: Client, token: str, mebibytes: int, tcp_port: int) -> None:
        self._ferry, self._here, self._there = ferry, Node(ferry), Caller(ferry, token, MAILBOX)
        self._tcp_port, self._nbytes = tcp_port, mebibytes << 20
        there = unpacked(self._there.call("packed_description"))
        #: It grows as the check goes, so one that is cut short has something to show.
        self.report = Report(mebibytes, self._here.describe(), there)
        if self.report.here["address"] == self.report.there["address"]:
            raise InvalidRequest("the token is from this node's own daemon: serve on the other")

    def run(self, progress: Callable[[str], None]) -> None:
        report = self.report
        for where, node in ("here", report.here), ("there", report.there):
            if unseen := node["unseen_gpus"]:
                report.problems.append(f"{where}, the command does not see {', '.join(unseen)}")
        try:
            with self._there:
                self._test_rails(progress)
                if any(not rail.failure for rail in report.rails):
                    gpus = itertools.product(report.here["gpus"], report.there["gpus"])
                    for here, there in ("cpu", "cpu"), *gpus:
                        progress(f"{here} and {there}")
                        self._test_pair(here, there)
                    self._note_idle_rails()
        finally:
            self._here.stop()

    def _test_rails(self, progress: Callable[[str], None]) -> None:
        report, address = self.report, self.report.there["address"]
        for finding in self._ferry.diagnose(address):
            if finding.subject not in ("link", "rails"):
                continue
            report.link.append(as_dict(finding))
            failure = finding.detail if finding.cost else ""
            report.problems += [failure] if failure else []
            if finding.port:
                report.rails.append(RailResult(finding.port, finding.peer_port, failure))
        if not (report.rails or report.problems):
            report.problems.append("this node's daemon is too old to list its rails")
        host = address.rpartition(":")[0].strip("[]")
        load = self._tcp_port, _REPEATS * self._nbytes
        for rail in report.rails:
            progress(f"ib_write_bw from {rail.here} to {rail.there}")
            try:
                self._there.call("listen", rail.there, *load)
                rail.ib_write_bw = perftest.send(self._here.nic(rail.here), host, *load)
            except Error as error:
                rail.not_compared = str(error)

    def _test_pair(self, here: str, there: str) -> None:
        for direction in "put", "get":
            self.report.pairs.append(result := PairResult(here, there, direction))
            try:
                self._measure(result)
            except (Error, TimeoutError) as error:
                result.failure = str(error)
            if result.failure or result.wrong_bytes:
                wrong = result.failure or f"{result.wrong_bytes} wrong bytes"
                self.report.problems.append(f"{direction} between {here} and {there}: {wrong}")

    def _measure(self, result: PairResult) -> None:
        here, there, putting = self._here, self._there, result.direction == "put"
        ours = here.hold(result.here, self.report.mebibytes)
        theirs = self._ferry.open(there.call("share", result.there, self.report.mebibytes))

        def move() -> float:
            began = time.perf_counter()
            if putting:
                receipt = self._ferry.put(ours, theirs, transport="rdma").wait()
            else:
                receipt = self._ferry.get(theirs, ours, transport="rdma").wait()
            result.path, result.reason = receipt.path, receipt.reason
            return time.perf_counter() - began

        result.first_seconds = move()
        # Only now is the destination wiped, so that what is checked is what was timed.
        here.fill(result.here, not putting)
        there.call("fill", result.there, putting)
        before = here.counters(), there.call("counters")
        seconds = statistics.median(move() for _ in range(_REPEATS))
        result.ports_here = self._carried(before[0], here.counters())
        result.ports_there = self._carried(before[1], there.call("counters"))
        result.wrong_bytes = (
            there.call("wrong_bytes", result.there) if putting else here.wrong_bytes(result.here)
        )
        result.bytes_per_second, result.ib_write_bw = self._nbytes / seconds, self._ceiling(result)

    def _carried(self, before: dict[str, int], after: dict[str, int]) -> dict[str, int]:
        """Leaves out a port that has seen only a trickle of other traffic."""
        moved = {name: count - before[name] for name, count in after.items()}
        return {name: count for name, count in moved.items() if count > self._nbytes // 16}

    def _ceiling(self, result: PairResult) -> float | None:
        rails = self.report.rails
        ends = (
            ({rail.here: rail.ib_write_bw for rail in rails}, result.ports_here),
            ({rail.there: rail.ib_write_bw for rail in rails}, result.ports_there),
        )
        speeds = [[speed.get(port) or 0.0 for port in ports] for speed, ports in ends]
        return min(map(sum, speeds)) if all(end and all(end) for end in speeds) else None

    def _note_idle_rails(self) -> None:
        """Host memory is spread over all rails, so its transfers have tested each both ways."""
        for result, rail in itertools.product(self.report.pairs[:2], self.report.rails):
            used = rail.here in result.ports_here and rail.there in result.ports_there
            if not (used or rail.failure or result.failure):
                self.report.problems.append(
                    f"{rail.here} to {rail.there} took no part in the {result.direction} of host "
                    "memory: it is slow or dead, or --mebibytes is too small to spread"
                )
