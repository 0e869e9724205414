"""An object in a process of its own under `gpuferry run --nixl`, called through JSON lines."""

import json
import os
import pkgutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

BUILD = Path(__file__).parents[2] / "build"


def needs(folder, target):
    if not (BUILD / folder).exists():
        stop = pytest.fail if "MUST_RUN" in os.environ else pytest.skip
        stop(f"needs build/{folder}: run `make {target}`")


class Driven:
    def __init__(self, process):
        self.process = process

    def __call__(self, method, *arguments):
        print(json.dumps([method, *arguments]), file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, "it died: see its stderr"
        return json.loads(answer)


@contextmanager
def driven(kind, arguments, daemon, folder, home, **env):
    home.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "gpuferry", "run", "--nixl", "--"]
    command += [sys.executable, "-m", __name__, kind, *arguments]
    env = {
        **os.environ,
        "PYTHONPATH": f"{BUILD / folder}:{os.environ['PYTHONPATH']}",
        "GPUFERRY_RUN_DIR": daemon.run_dir,
        "HOME": str(home),  # For the frameworks' caches.
        # Compiling their thousands of modules would take most of each start.
        "PYTHONDONTWRITEBYTECODE": "",
        "HF_HUB_OFFLINE": "1",
        **env,
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, cwd=home, text=True, **pipes) as process:
        try:
            yield Driven(process)
        finally:
            process.kill()


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The frameworks log to stdout.
    served = pkgutil.resolve_name(sys.argv[1])(*sys.argv[2:])
    for method, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(getattr(served, method)(*arguments)), file=answers, flush=True)
