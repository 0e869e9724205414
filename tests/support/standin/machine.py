"""Three pretend GPUs, of which 0 and 1 are peers: their contexts, streams and injected faults.

A file named PID.FAULT in the memory folder injects a fault into that process:

stall    streams stop
slow     each operation takes 20 ms
busy     work within a GPU waits 5 ms, as it does for another process's time slice
erratic  operations take random times, and events seem to finish late or between two polls
sticky   the next operation poisons the context
reject   launches and copies are refused
half     an upload fails after it has queued a copy
pin      pinning fails
full     allocating memory fails
import   opening an IPC handle finds no room
handles  making a stream, an event or a graph fails
export   no dma-buf can be exported
flush    flushing a NIC's writes fails
external a device outside CUDA has reported an error
taken    the GPUs are in exclusive-process mode, and another process has them
mps      with `taken`: that process is MPS, which shares them
cuda-11  the driver is older than any bindings

If PID.flush_record exists, each flush writes to it the CRC-32 of every allocation that is open.
"""

import os
import queue
import random
import threading
import time
from pathlib import Path

from cuda.bindings import driver as cu

FOLDER = Path(os.environ["STANDIN_MEMORY"])
#: The GPU behind each ordinal.
VISIBLE = [int(n) for n in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2").split(",")]
GLOBAL = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
dice = random.Random(0)


class Failure(Exception):
    """A driver call's status, such as "INVALID_VALUE"."""


class _Thread(threading.local):
    gpu = None
    capture_mode = GLOBAL
    #: How many of the driver's calls it is within. A stream's thread counts as within one.
    depth = 0


class _Process:
    poisoned = False
    #: Held by a free while it waits for every stream. No work can be queued meanwhile.
    freeing = threading.Lock()


thread, process = _Thread(), _Process()
#: By handle. Each GPU's default stream is under ("default", ordinal).
streams = {}


def fault(name):
    return os.path.exists(f"{FOLDER}/{os.getpid()}.{name}")


def fail_if(name, status):
    if fault(name):
        raise Failure(status)


def current():
    """The ordinal of the calling thread's GPU."""
    if process.poisoned:
        raise Failure("ILLEGAL_ADDRESS")
    if thread.gpu is None:
        raise Failure("INVALID_CONTEXT")
    return thread.gpu


def unsafe_call(in_any_mode=False):
    """As on hardware, such a call spoils any thread's capture, unless its own mode is relaxed."""
    capturing = [it for it in list(streams.values()) if it.capture]
    if capturing and (in_any_mode or thread.capture_mode == GLOBAL):
        for it in capturing:
            it.capture = "spoiled"
        raise Failure("STREAM_CAPTURE_UNSUPPORTED")


class Stream:
    """A thread that runs operations in order. One that raises poisons the context."""

    def __init__(self):
        self.gpu, self.capture, self.work = current(), None, queue.Queue()
        try:
            threading.Thread(target=self.run, daemon=True).start()
        except RuntimeError:
            raise Failure("OUT_OF_MEMORY") from None

    def run(self):
        thread.depth = 1
        while operation := self.work.get():
            try:
                operation()
            except Failure:
                process.poisoned = True
            self.work.task_done()

    def enqueue(self, operation):
        fail_if("reject", "INVALID_VALUE")
        fail_if("external", "EXTERNAL_DEVICE")

        def run():
            while fault("stall"):
                time.sleep(0.002)
            if fault("slow"):
                time.sleep(0.02)
            if fault("erratic"):
                time.sleep(dice.choice([0, 0, 0.0002, 0.003]))
            fail_if("sticky", "ILLEGAL_ADDRESS")
            if not process.poisoned:
                operation(self.gpu)

        with process.freeing:
            self.work.put(run)


def stream(handle):
    """0 and 1 both name the default stream."""
    key = int(handle) if int(handle) > 1 else ("default", current())
    if key not in streams and int(handle) <= 1:
        streams.setdefault(key, Stream())
    if key not in streams or streams[key].gpu != current():
        raise Failure("INVALID_HANDLE")
    return streams[key]


def await_every_stream():
    # Unlike a real driver, this one is Python, so the garbage collector can call it from within
    # itself. That call would wait for the one that it has interrupted.
    if thread.depth > 1:
        return
    with process.freeing:
        for it in list(streams.values()):
            if it.gpu == current():
                it.work.join()


class Event:
    def __init__(self):
        self.gpu, self.done = current(), None

    def record(self, on):
        if on.gpu != self.gpu:
            raise Failure("INVALID_HANDLE")
        self.done = threading.Event()
        on.work.put(self.done.set)

    def query(self):
        if fault("erratic"):
            if dice.random() < 0.3:
                return False
            self.done.wait(dice.choice([0, 0.005]))
        return self.done.is_set()
