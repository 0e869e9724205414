"""A daemon that counts its live objects when asked, which shows leaks too small for RSS."""

import gc
import json
import os
import re
import runpy
import signal
import sys
from collections import Counter
from unittest import mock

from gpuferry import embedding
from tests.processes import eventually


def countable():
    """Daemons that start within this block answer `census`."""
    command = [sys.executable, "-m", "tests.census", embedding.COMMAND[-1]]
    return mock.patch.object(embedding, "COMMAND", command)


def census(daemon):
    """Objects by type, of those made since it began to serve."""
    seen = len(daemon.log())
    os.kill(daemon.pid, signal.SIGUSR1)
    line = eventually(lambda: re.search(r"census (\{.*\})\n", daemon.log()[seen:]))
    return Counter(json.loads(line[1]))


def _answer(*_):
    gc.collect()
    counts = Counter(type(it).__name__ for it in gc.get_objects())
    os.write(2, f"census {json.dumps(counts)}\n".encode())


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, _answer)
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
