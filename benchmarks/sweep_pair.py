"""Start the processes and daemons of one engine, and measure cells on them."""

import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import prototype_engine
from bare_engine import Bare
from certificate import self_signed
from mooncake_engine import Mooncake
from nixl_engine import Nixl
from prepared_engine import PreparedFerry, UnorderedFerry
from sweep_cells import Cell
from sweep_ends import BothEnds, Receiver, Sender
from torch_engine import PyTorch

import gpuferry
from gpuferry.bench.engine import Engine, Ferry
from gpuferry.bench.process import Process

OURS = "gpuferry", "prepared", "unordered", "encrypted"
PEERS = "PyTorch", "NIXL", "Mooncake"
ENGINES = (*OURS, "prototype", "bare", *PEERS)
#: Seconds for a process to import its libraries and fill its memory, and for an engine to start.
_SET_UP_SECONDS, _START_SECONDS = 120, 30
#: Most of a cell after idleness is spent asleep, so its budget is this many times as long.
_IDLE_BUDGET = 5


class SweepPair:
    """One engine's sender, receiver and daemons, which it owns until `close`.

    No other engine uses them, so one that fails or hangs spoils no other's figures.
    """

    def __init__(self, name: str, tcp: bool, device: str, nbytes: int) -> None:
        self._name, self._tcp, self._device, self._nbytes = name, tcp, device, nbytes
        self._stack, self._piece_bytes = ExitStack(), 0
        self._daemons: list[gpuferry.Embedded] = []
        self._spinning_daemons: list[Process] = []
        self.closed = False
        #: After `close`: the end of each daemon's log that reports an exception.
        self.tracebacks: list[str] = []

    def set_up(self) -> None:
        """Start the processes and fill their memory, after which they use no CPU."""
        arguments = self._engine(), self._nbytes, self._device
        kinds = [BothEnds] if self._name == "bare" else [Sender, Receiver]
        self._ends = [self._stack.enter_context(Process(kind, *arguments)) for kind in kinds]
        self._sender, self._receiver = self._ends[0], self._ends[-1]
        self._call_both("ready", _SET_UP_SECONDS)

    def start(self) -> None:
        """Start the engine, and stop its processes until `measure`."""
        self._call_both("start", _START_SECONDS)
        self._signal(signal.SIGSTOP)

    def _signal(self, number: int) -> None:
        """A peer's threads may spin, so its processes run only in its turns."""
        for process in *self._ends, *self._spinning_daemons:
            process.send_signal(number)

    def _call_both(self, method: str, seconds: float) -> None:
        for end in self._ends:
            end.patience = seconds
            end.begin(method)
        for end in self._ends:
            end.finish()

    def _engine(self) -> Engine:
        if self._name in OURS:
            settings: dict[str, Any] = {}
            if self._name == "encrypted":
                folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
                settings = {"encrypt_payloads": True, **self_signed(folder)}
            for _ in range(2 if self._tcp else 1):
                self._daemons.append(self._stack.enter_context(gpuferry.embedded(**settings)))
            kind = {"prepared": PreparedFerry, "unordered": UnorderedFerry}.get(self._name, Ferry)
            return kind(self._daemons[0].run_dir, self._daemons[-1].run_dir)
        if self._name == "prototype":
            engine, self._spinning_daemons = prototype_engine.start_daemons(self._stack, self._tcp)
            return engine
        others: dict[str, Engine] = {
            "bare": Bare(),
            "PyTorch": PyTorch(),
            "NIXL": Nixl(self._tcp),
            # Within a node Mooncake has IPC for GPU memory, and only TCP for host memory.
            "Mooncake": Mooncake(self._tcp or self._device == "cpu"),
        }
        return others[self._name]

    def measure(self, cell: Cell, budget: float, timeout: float) -> dict[str, Any]:
        """Time and verify a cell. Raises `Unavailable` if a step overruns by `timeout` seconds."""
        if self._name == "bare":
            cell = Cell(1, cell.nbytes, cell.idle)
        self._signal(signal.SIGCONT)
        try:
            return self._measure(cell, budget, timeout)
        finally:
            self._signal(signal.SIGSTOP)

    def _measure(self, cell: Cell, budget: float, timeout: float) -> dict[str, Any]:
        sender, receiver = self._sender, self._receiver
        budget *= _IDLE_BUDGET if cell.idle else 1
        sender.patience = receiver.patience = budget + timeout
        if cell.piece_bytes != self._piece_bytes:
            sender.call("connect", cell.piece_bytes, receiver.call("offer", cell.piece_bytes))
            self._piece_bytes = cell.piece_bytes
        sender.call("warm_up", cell, budget)
        # Wipe the destination, so that what is checked below was moved by the timed transfers.
        receiver.call("clear")
        figures, origins = sender.call("time", cell, budget)
        return {**figures, "wrong_bytes": receiver.call("wrong_bytes", origins)}

    def close(self) -> None:
        if not self.closed:
            logs = (daemon.log() for daemon in self._daemons)
            self.closed, self.tracebacks = True, [log[-1500:] for log in logs if "Traceback" in log]
            self._stack.close()
