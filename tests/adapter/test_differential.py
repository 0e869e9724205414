"""The same calls on NIXL itself and on the adapter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

REAL = Path(__file__).parents[2] / "build" / "nixl"


def observed(*prefix, **env):
    command = [*prefix, sys.executable, Path(__file__).with_name("scenarios.py")]
    env = {**os.environ, "PYTHONPATH": f"{REAL}:{os.environ['PYTHONPATH']}", **env}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=150)
    assert "RESULT" in done.stdout, done.stderr[-3000:]
    return json.loads(done.stdout.partition("RESULT")[2])


@pytest.mark.skipif(
    not (REAL.exists() or "MUST_RUN" in os.environ), reason="needs NIXL: run `make test-nixl`"
)
def test_bytes_states_notifications_and_failures_agree(daemon):
    module, theirs = observed(UCX_NET_DEVICES="lo", NIXL_LOG_LEVEL="FATAL")
    assert module.startswith("nixl_cu")  # Installing gpuferry shadows nothing.
    run = sys.executable, "-m", "gpuferry", "run", "--nixl", "--"
    module, ours = observed(*run, GPUFERRY_RUN_DIR=daemon.run_dir)
    assert module.startswith("gpuferry")
    assert ours == theirs
    assert sum("'DONE'" in outcome for outcome in ours.values()) > 20
