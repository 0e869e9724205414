"""The client library's driver calls share a context with the application's."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuferry
from gpuferry._shared.gpu import driver as drivers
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


def test_allocated_memory_is_freed_only_after_the_work_that_is_queued(ferry):
    with ferry.allocate(CHUNK, device="cuda:0") as region:
        views = region.arrays(lambda view: view)
    del region
    with ThreadPoolExecutor(1) as thread, busy_stream() as (_, finish):
        freeing = thread.submit(views.clear)
        with pytest.raises(TimeoutError):
            freeing.result(0.3)
        finish()
        freeing.result()


def in_a_thread_with_a_context(call):
    """As a framework's thread has one. Returns the call's result and the capture mode after it."""
    from cuda.bindings import driver as cu

    def run():
        cu.cuCtxSetCurrent(cu.cuDevicePrimaryCtxRetain(0)[1])
        result = call()
        mode = cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode(0))[1]
        return result, mode.name.rpartition("_")[2]

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def test_the_quick_look_at_a_stream_tells_its_states_apart_and_spoils_no_capture():
    from cuda.bindings import driver as cu

    def look(stream):
        return in_a_thread_with_a_context(
            lambda: [is_idle(int(stream), it) for it in (False, True)]
        )

    idle, capturing = on_gpu("create_stream", False), on_gpu("create_stream", False)
    is_idle = drivers.load().idle_test(0)
    with busy_stream() as (busy, _):
        assert look(busy) == ([False, True], "GLOBAL")
    cuda("cuStreamBeginCapture", capturing, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    try:
        assert look(idle) == ([True, True], "GLOBAL")
        assert look(capturing) == ([False, False], "GLOBAL")
    finally:
        cuda("cuStreamEndCapture", capturing)
    with ThreadPoolExecutor(1) as without_a_context:
        assert not without_a_context.submit(is_idle, 0, False).result()


def test_the_quick_probe_gives_an_allocations_id_until_it_is_freed():
    driver, address = drivers.load(), on_gpu("allocate", CHUNK)
    probe = driver.buffer_probe(address)
    assert probe() == driver.buffer_id(address) != 0
    on_gpu("free", address)
    assert probe() == 0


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
