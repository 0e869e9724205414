"""Run a private daemon for the length of a `with` block."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from gpuferry.blocking import Client, connect
from gpuferry.errors import InvalidRequest, Unavailable
from gpuferry.v1.ferry_pb2 import StatusResponse

COMMAND = [sys.executable, "-m", "gpuferryd"]
_START_SECONDS, _STOP_SECONDS = 120, 20
# The daemon's exit status when it refuses its settings.
_BAD_SETTINGS = 2


class Embedded:
    """A running private daemon. The `embedded` block that made it owns and stops its process."""

    def __init__(self, process: "subprocess.Popen[bytes]", run_dir: Path, log: IO[bytes]) -> None:
        self._process, self._log = process, log
        self.pid, self.run_dir = process.pid, str(run_dir)
        started = self._await_start()
        #: The HOST:PORT to which other daemons connect, and the URL of its metrics.
        self.address, self.metrics_url = started.address, started.metrics_url

    def connect(self, timeout: float = 10) -> Client:
        return connect(self.run_dir, timeout)

    def log(self) -> str:
        """What the daemon has logged so far."""
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), size, 0).decode(errors="replace")

    def _await_start(self) -> StatusResponse:
        deadline = time.monotonic() + _START_SECONDS
        while (status := self._process.poll()) is None and time.monotonic() < deadline:
            with suppress(Unavailable, TimeoutError), self.connect(timeout=0.1) as client:
                status_now = client.status()
                if status_now.pid == self.pid:  # Another daemon may be holding the directory.
                    return status_now
        kind = InvalidRequest if status == _BAD_SETTINGS else Unavailable
        raise kind(f"the daemon did not start: {self.log()[-1000:].strip()}")


@contextmanager
def embedded(**settings: Any) -> Iterator[Embedded]:
    """Start a daemon with these settings, which are those of `gpuferryd`.

    It stops at the end of the `with` block, or when this process dies.
    """
    owner = os.getpid()
    stack = ExitStack()
    try:
        if not (run_dir := settings.pop("run_dir", None)):
            run_dir = tempfile.mkdtemp(prefix="gpuferry-")
            stack.callback(shutil.rmtree, run_dir, ignore_errors=True)
        run_dir = Path(os.path.expanduser(run_dir)).absolute()
        log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        defaults = {
            "listen": "127.0.0.1:0",
            "metrics": "127.0.0.1:0",
            "drain_timeout": 0,
            "exit_with_stdin": True,
            "log_format": "text",
        }
        flags = [_flag(*item) for item in {**defaults, "run_dir": run_dir, **settings}.items()]
        # In a session of its own the daemon does not get the terminal's Ctrl-C. This process can
        # then close its clients first, and stop the daemon afterwards.
        process = subprocess.Popen(
            [*COMMAND, *flags],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        stack.callback(_stop, process)
        yield Embedded(process, run_dir, log)
    finally:
        if os.getpid() == owner:  # A forked child leaves its parent's daemon alone.
            stack.close()


def _flag(name: str, value: Any) -> str:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    if isinstance(value, dict):
        return f"--{flag}={json.dumps(value, default=str)}"
    return f"--{flag}={','.join(value) if isinstance(value, list | tuple) else value}"


def _stop(process: "subprocess.Popen[bytes]") -> None:
    with process:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        process.kill()
