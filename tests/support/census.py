"""A daemon that counts its live objects when asked, which shows leaks too small for RSS."""

import gc
import json
import os
import re
import runpy
import signal
import sys
from collections import Counter
from types import FrameType
from unittest import mock

from gpuferry import embedding
from tests.support.processes import eventually


def countable(collector=True):
    """Daemons that start within this block answer `census` and `garbage`."""
    command = [sys.executable, "-m", "tests.support.census", str(collector), embedding.COMMAND[-1]]
    return mock.patch.object(embedding, "COMMAND", command)


def census(daemon):
    """Objects by type, of those made since it began to serve."""
    return _ask(daemon, signal.SIGUSR1)


def garbage(daemon):
    """The daemon's answer to `own_garbage`."""
    return _ask(daemon, signal.SIGUSR2)


def own_garbage():
    """Our objects and frames, by name, that only a garbage collection would have freed."""
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    gc.set_debug(0)
    names = Counter(filter(None, map(_name_if_ours, gc.garbage)))
    gc.garbage.clear()
    gc.collect()
    return names


def _name_if_ours(thing):
    if isinstance(thing, FrameType):
        return thing.f_globals["__name__"].startswith("gpuferry") and thing.f_code.co_qualname
    return str(type(thing).__module__).startswith("gpuferry") and type(thing).__name__


def _ask(daemon, question):
    seen = len(daemon.log())
    os.kill(daemon.pid, question)
    line = eventually(lambda: re.search(r"census (\{.*\})\n", daemon.log()[seen:]))
    return Counter(json.loads(line[1]))


def _answer(question, _):
    counts = own_garbage()
    if question == signal.SIGUSR1:
        counts = Counter(type(it).__name__ for it in gc.get_objects())
    os.write(2, f"census {json.dumps(counts)}\n".encode())


if __name__ == "__main__":
    if sys.argv.pop(1) == "False":
        gc.disable()
    signal.signal(signal.SIGUSR1, _answer)
    signal.signal(signal.SIGUSR2, _answer)
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
