"""Other processes for tests, and waiting for what they do."""

import inspect
import os
import subprocess
import sys
import textwrap
import time
import urllib.request
from contextlib import contextmanager

import psutil
from prometheus_client.parser import text_string_to_metric_families

PRELUDE = """
import os, sys, time
import numpy as np
import pytest
import gpuferry
from tests.support import standin
standin.install()
from tests.support.hardware import *
"""


@contextmanager
def child(function, *arguments, env=None, prefix=()):
    """Run a function's source in a new interpreter. It talks through `print` and `input`."""
    source = textwrap.dedent(inspect.getsource(function))
    program = f"{PRELUDE}\n{source}\n{function.__name__}(*{arguments!r})"
    with subprocess.Popen(
        [*prefix, sys.executable, "-u", "-c", program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        bufsize=1,
        env={**os.environ, **(env or {})},
    ) as process:
        process.hear = lambda: process.stdout.readline().strip()
        process.say = lambda line="": print(line, file=process.stdin)
        try:
            yield process
        finally:
            process.kill()


def run_child(function, *arguments, **options):
    """Its output, once it has succeeded."""
    with child(function, *arguments, **options) as process:
        output = process.stdout.read()
        assert process.wait() == 0
    return output.strip()


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def await_log(daemon, text):
    """A thread writes the log, so a line may come after the answer that it is about."""
    eventually(lambda: text in daemon.log())


def metric(daemon, name, **labels):
    with urllib.request.urlopen(daemon.metrics_url) as page:
        families = text_string_to_metric_families(page.read().decode())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def await_probe_gone(daemon):
    """For a new daemon with one client: the start-up probe's socket outlives it for a moment."""

    def local_sockets():
        sockets = psutil.Process(daemon.pid).net_connections("unix")
        return sum(it.laddr.endswith("/local.sock") for it in sockets)

    eventually(lambda: local_sockets() == 2)  # The listener, and that client's.
