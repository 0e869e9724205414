"""Two daemons on null NICs that copy, with a proxy between them. They need no guest."""

import importlib.util
import os
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest

from gpuferry import embedding
from tests.conftest import checked_daemon
from tests.support.hardware import STANDIN
from tests.support.nodes import free_address
from tests.support.proxy import Proxy

NULL_NIC = Path(__file__).parents[2] / "build/null_nic.so"
PRELOADED = [NULL_NIC] if STANDIN else [NULL_NIC, NULL_NIC.with_name("null_nic_cuda.so")]
READY = all(map(Path.exists, PRELOADED)) and importlib.util.find_spec("pyverbs")
null_nic_only = pytest.mark.skipif(
    not (READY or os.environ.get("MUST_RUN")), reason="run `make test-null-nic`"
)
WRITE, WRITE_WITH_IMM = 0, 1


class Request(NamedTuple):
    nic: str
    opcode: int
    size: int
    source: int
    destination: int


@contextmanager
def null_nodes(nics=2, **settings):
    """NIC number N claims to be on NUMA node N."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for number in range(nics):
            (device := folder / f"sysfs/null{number}/device").mkdir(parents=True)
            (device / "numa_node").write_text(f"{number}\n")
        (trace := folder / "trace").touch()
        variables = {"NULL_NIC": folder, "NULL_NIC_COUNT": nics}
        variables |= {"NULL_NIC_COPIES": 1, "NULL_NIC_TRACE": trace}
        variables["LD_PRELOAD"] = ":".join(map(str, PRELOADED))
        command = ["env", *(f"{name}={value}" for name, value in variables.items())]
        command += [sys.executable, "-m", "tests.rdma.null_daemon"]
        proxy = stack.enter_context(Proxy())
        proxy.upstream, settings = free_address(), {"peer_timeout": 60, **settings}
        with mock.patch.object(embedding, "COMMAND", command):
            here = stack.enter_context(checked_daemon(**settings))
            far = {"listen": proxy.upstream, "advertise": proxy.address}
            there = stack.enter_context(checked_daemon(**settings, **far))

        def posted():
            """All that both have posted since the last call."""
            lines = trace.read_text().splitlines()
            trace.write_text("")
            return [Request(nic, *map(int, rest)) for nic, *rest in map(str.split, lines)]

        def break_queue_pairs():
            """The next write to any of those that exist fails."""
            for queue in folder.glob("queue-*"):
                with queue.open("r+b", buffering=0) as shared:
                    os.pwrite(shared.fileno(), bytes(4), 4)  # Its `open`.

        yield SimpleNamespace(**locals())
