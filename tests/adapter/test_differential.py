"""The same calls on NIXL itself and on the adapter."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

REAL = Path(__file__).parents[2] / "build" / "nixl"
#: Set NIXL_SEEDS=FIRST,END for others.
SEEDS = range(*map(int, os.environ.get("NIXL_SEEDS", "0,10").split(",")))

pytestmark = pytest.mark.skipif(
    not (REAL.exists() or "MUST_RUN" in os.environ), reason="needs NIXL: run `make test-nixl`"
)


def observed(command, **env):
    env = {**os.environ, "PYTHONPATH": f"{REAL}:{os.environ['PYTHONPATH']}", **env}
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            command, env=env, cwd=folder, capture_output=True, text=True, timeout=150
        )
    assert "RESULT" in done.stdout, done.stderr[-3000:]
    return json.loads(done.stdout.partition("RESULT")[2])


def ours_and_theirs(daemon, script, *arguments, prefix=(), **env):
    command = [*prefix, sys.executable, Path(__file__).with_name(script), *map(str, arguments)]
    module, theirs = observed(command, UCX_NET_DEVICES="lo", NIXL_LOG_LEVEL="FATAL")
    assert module.startswith("nixl_cu")  # Installing gpuferry shadows nothing.
    run = sys.executable, "-m", "gpuferry", "run", "--nixl", "--"
    module, ours = observed(
        [*run, *command], GPUFERRY_RUN_DIR=daemon.run_dir, NIXL_LOG_LEVEL="FATAL", **env
    )
    assert module.startswith("gpuferry")
    return ours, theirs


def differences(ours, theirs):
    return [
        f"{key}: {ours.get(key)}, not {it}" for key, it in theirs.items() if ours.get(key) != it
    ]


def test_every_name_value_and_signature_of_nixl_is_there(daemon):
    ours, theirs = ours_and_theirs(daemon, "api_listing.py")
    for name, expected in list(theirs.items()):
        if name.endswith("HAVE_UCX_GPU_DEVICE_API"):
            theirs[name] = False
        elif name.endswith("nixlXferTelemetry.__init__"):  # A named tuple has only `__new__`.
            del theirs[name]
        elif expected == "overloaded" and name in ours:
            theirs[name] = ours[name]
        elif name.endswith("nixl_agent_config.__init__"):  # Our default list is made afresh.
            expected[5][1] = "<factory>"
        elif isinstance(expected, list) and name in ours:
            for parameter, our_parameter in zip(expected, ours[name], strict=False):
                if isinstance(parameter, list) and parameter[0] is None:  # C++ gives it no name.
                    parameter[0] = our_parameter[0]
    assert differences(ours, theirs) == []
    assert sum(name.startswith("nixl._api.nixl_agent.") for name in theirs) > 40


def test_bytes_states_notifications_and_failures_agree(daemon):
    ours, theirs = ours_and_theirs(daemon, "scenarios.py")
    assert ours == theirs
    assert sum("'DONE'" in outcome for outcome in ours.values()) > 20


def test_corner_cases_of_every_call_agree(daemon):
    ours, theirs = ours_and_theirs(daemon, "corner_cases.py")
    assert differences(ours, theirs) == []
    assert not {"NameError", "SyntaxError", "AttributeError"} & {*theirs.values()}


def test_listeners_and_stores_agree(daemon):
    namespace = "unshare", "--map-root-user", "--net"
    if subprocess.run([*namespace, "true"]).returncode and "MUST_RUN" not in os.environ:
        pytest.skip("needs a network namespace")
    ours, theirs = ours_and_theirs(daemon, "listeners.py", prefix=namespace)
    assert differences(ours, theirs) == []
    assert sum("'DONE'" in outcome for outcome in ours.values()) == 5


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs_agree(daemon, second_daemon, seed):
    env = {"RUN_DIR_OF_C": second_daemon.run_dir} if seed % 2 else {}
    ours, theirs = ours_and_theirs(daemon, "random_program.py", seed, **env)
    assert differences(ours, theirs)[:3] == []
    assert sum("'DONE'" in outcome for outcome in ours.values()) > 20
