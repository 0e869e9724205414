"""Faults inside one machine: shortages, pauses, interruptions and oversized requests."""

import itertools
import os
import resource
import signal
import sys
import threading
from contextlib import contextmanager

import psutil

from gpuferry._shared.framing import framed
from gpuferry.v1.local_pb2 import Request
from tests.support.hardware import fault
from tests.support.raw import Raw

MIB = 1 << 20


@contextmanager
def limited(daemon, kind, limit):
    before = resource.prlimit(daemon.pid, kind)
    resource.prlimit(daemon.pid, kind, (limit, before[1]))
    try:
        yield
    finally:
        resource.prlimit(daemon.pid, kind, before)


def short_of(what, daemon):
    process = psutil.Process(daemon.pid)
    if what == "descriptors":
        # No number below it is free. Under a far lower limit `poll` fails too, which no
        # real shortage causes, and which NVIDIA's driver does not survive.
        used = set(map(int, os.listdir(f"/proc/{daemon.pid}/fd")))
        return limited(daemon, resource.RLIMIT_NOFILE, min(set(range(len(used) + 1)) - used))
    if what == "address space":  # Less than a thread's stack, so it is short of threads too.
        return limited(daemon, resource.RLIMIT_AS, process.memory_info().vms + 6 * MIB)
    return fault(daemon, what)


@contextmanager
def at_point(number, interrupt):
    """Python runs handlers as a function starts, and after a call into C. Yields whether it did."""
    points, reached = itertools.count(), []

    def count(frame, event, _):
        ours = frame.f_globals["__name__"].startswith("gpuferry")
        if ours and event in ("call", "c_return") and next(points) == number:
            reached.append(True)
            interrupt()

    sys.setprofile(count)
    try:
        yield reached
    finally:
        sys.setprofile(None)


def ctrl_c():
    raise KeyboardInterrupt


def field(number, content):
    size, length = len(content), b""
    while size > 127:
        length, size = length + bytes([size & 127 | 128]), size >> 7
    return bytes([number << 3 | 2]) + length + bytes([size]) + content


@contextmanager
def frozen_for(seconds, daemon):
    """The daemon stands still from the start of the block, and goes on by itself."""
    os.kill(daemon.pid, signal.SIGSTOP)
    (thaw := threading.Timer(seconds, os.kill, [daemon.pid, signal.SIGCONT])).start()
    try:
        yield
    finally:
        thaw.join()


@contextmanager
def beside_a_huge_request(daemon):
    put = field(1, b"\x08\x01" + field(2, b"") * (4 * MIB))
    with Raw(daemon) as raw:
        raw.sock.sendall(framed(field(Request.PUT_FIELD_NUMBER, put)))
        yield
        raw.call(detach={})
