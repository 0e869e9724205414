"""The grpcurl walk-through of the manual."""

import os
import shutil
import signal
import subprocess
from contextlib import suppress

import pytest

from tests.clients.manual import examples
from tests.support.processes import eventually

MISSING = [program for program in ("grpcurl", "jq") if not shutil.which(program)]


@pytest.mark.skipif(bool(MISSING), reason=f"not on PATH: {', '.join(MISSING)}")
def test_the_walk_through_moves_bytes_between_two_daemons(daemon, second_daemon, between, tmp_path):
    log = tmp_path / "output"
    with (
        log.open("w") as sink,  # A failed script's attach streams would hold a pipe open.
        subprocess.Popen(
            ["bash", "-euo", "pipefail", "-c", examples("sh")],
            env={**os.environ, "A": daemon.run_dir, "B": second_daemon.run_dir},
            stdout=sink,
            stderr=sink,
            start_new_session=True,
        ) as shell,
    ):
        try:
            assert shell.wait(60) == 0, log.read_text()
            for node in daemon, second_daemon:
                with node.connect() as observer:
                    eventually(lambda: len(observer.status().clients) == 1)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    output = log.read_text()
    assert f'"transport": "{between}"' in output
    assert "\nreq-17\nintact: hello, ferry\n" in output
