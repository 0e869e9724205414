"""An object that lives in a process of its own, and is called through a pipe."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Protocol, Self

from gpuferry.errors import Error, Unavailable

CALL_SECONDS = 600


class Worker(Protocol):
    """An object in another process, called by method name until its `with` block ends."""

    def begin(self, method: str, *arguments: object) -> None:
        """Start a call without waiting for it."""

    def finish(self) -> Any:
        """Wait for the call that `begin` started, and return its result."""

    def __exit__(self, *_: object) -> None: ...
    def __enter__(self) -> Self:
        return self

    def call(self, method: str, *arguments: object) -> Any:
        self.begin(method, *arguments)
        return self.finish()


class Process(Worker):
    """A `Worker` in a child process, which it owns and kills at the end of its `with` block.

    The child builds the object with `make(*arguments)` when the first call arrives.
    """

    #: Seconds that a call may take.
    patience: float = CALL_SECONDS

    def __init__(self, make: Callable[..., object], *arguments: object) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, make, arguments), daemon=True)
        self._process.start()
        theirs.close()

    def begin(self, method: str, *arguments: object) -> None:
        self._pipe.send((method, arguments))

    def finish(self) -> Any:
        try:
            if not self._pipe.poll(self.patience):
                raise Unavailable(f"a worker process has not answered in {self.patience:g} s")
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise Unavailable("a worker process has died") from None
        if isinstance(answer, Error):
            raise answer
        return answer

    def send_signal(self, number: int) -> None:
        if self._process.pid and self._process.is_alive():
            os.kill(self._process.pid, number)

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(pipe: Connection, make: Callable[..., object], arguments: tuple[object, ...]) -> None:
    # Ctrl-C goes to the parent too, which then kills this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    served = None
    while True:
        try:
            method, given = pipe.recv()
        except EOFError:
            return
        try:
            served = served or make(*arguments)
            pipe.send(getattr(served, method)(*given))
        except Error as error:
            pipe.send(error)
