"""The client library's driver calls share a context with the application's."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuferry
from tests.support.hardware import CHUNK, Memory, busy_stream, cuda, memory, on_gpu
from tests.support.processes import run_child


def test_no_call_spoils_a_capture_in_another_thread(daemon):
    from cuda.bindings import driver as cu

    def every_call():
        with daemon.connect() as ferry, ferry.allocate(CHUNK, device="cuda:0") as new:
            whole, chunked, served = (ferry.register(it.view((CHUNK,))) for it in memories)
            ferry.put(whole, new).wait_on(int(side))
            ferry.flush()
            ferry.put(new, chunked, stream=int(side)).wait()
            ferry.put(chunked, served).wait()
        return cu.cuThreadExchangeStreamCaptureMode(strict)[1]

    strict = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    memories = Memory(CHUNK, "cuda:0", seed=1), Memory.chunked(1), memory("private", CHUNK)
    capturing, side = on_gpu("create_stream", False), on_gpu("create_stream", False)
    cuda("cuStreamBeginCapture", capturing, strict)
    try:
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(every_call).result() == strict  # Its own mode is as it was.
    finally:
        cuda("cuStreamEndCapture", capturing)
    assert np.array_equal(memories[2].read(), memories[0].read())


def frees_after_wait_on(run_dir, way):

    size = 16 << 20
    source, served = Memory(size, "cuda:0", seed=1), memory("private", size)
    held, doomed = on_gpu("create_stream", False), on_gpu("allocate", 4096)
    with gpuferry.connect(run_dir) as ferry, gpuferry.connect(run_dir) as other:
        mine, owned = ferry.register(source.view()), other.register(served.view())
        theirs = (
            ferry.open(owned.share(write=True)) if way == "token" else ferry.register(served.view())
        )
        with busy_stream() as (stream, finish):
            threading.Timer(0.3, finish).start()
            transfer = ferry.put(mine, theirs, stream=stream)
            if way == "after":
                transfer = ferry.put(mine[:1], mine[1:2], after=[transfer], stream=False)
            transfer.wait_on(int(held))
            on_gpu("free", doomed)  # It waits for every stream, and holds back new copies.
        transfer.wait(5)
        print(np.array_equal(served.read(2), source.read(2)))


@pytest.mark.timeout(40)
@pytest.mark.parametrize("way", ["own region", "token", "after"])
def test_a_free_after_wait_on_does_not_deadlock_with_serving_gpu_memory(daemon, way):
    assert run_child(frees_after_wait_on, daemon.run_dir, way) == "True"
