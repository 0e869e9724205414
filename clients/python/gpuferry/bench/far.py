"""Put the benchmark's receiving process on another machine."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any, Self

from gpuferry.bench.engine import Engine, Ferry
from gpuferry.bench.mailbox import Caller, Mailbox, answer_calls
from gpuferry.bench.measure import Setup, near_receiver
from gpuferry.bench.workloads import Workload
from gpuferry.blocking import Client, connect

_MAILBOX = Mailbox(2 << 20, 4096, "--receiver: the token is not from `gpuferry bench --serve`")
_METHODS = ("register", "clear", "wrong_bytes")


def serve(target: str | None, device: str, announce: Callable[[str], None]) -> None:
    """Be the receiver for one sender after another, until interrupted."""
    receiver: Any = None

    def handle(method: str, arguments: list[Any]) -> object:
        nonlocal receiver
        if method in _METHODS:
            return receiver.call(method, *arguments)
        if method in ("start", "stop"):
            current.close()
        if method == "start":
            workload, setup = Workload(**arguments[0]), Setup(device, device, arguments[1])
            receiver = current.enter_context(near_receiver(Ferry(None, target), workload, setup))
        return device

    with connect(target) as ferry, ExitStack() as current:
        answer_calls(ferry, _MAILBOX, handle, announce)


class FarReceiver(Caller):
    """Stands in for the receiving process, which `serve` runs on another machine.

    `start` creates that process there, and leaving the `with` block ends it.
    """

    def __init__(self, ferry: Client, token: str) -> None:
        super().__init__(ferry, token, _MAILBOX)

    def start(self, _: Engine, workload: Workload, setup: Setup) -> Self:
        self.call("start", asdict(workload), setup.packed_host)
        return self
