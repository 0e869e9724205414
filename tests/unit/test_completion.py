"""Every copy's end is reported, whenever and in whatever order the GPU's events finish."""

import asyncio
import os
import time

import numpy as np
import pytest

from gpuferry._shared.gpu import driver as drivers
from gpuferryd.config.settings import Settings
from gpuferryd.devices.gpu.completion import Completions, Context
from gpuferryd.runtime.poller import Poller
from tests.conftest import checked_daemon
from tests.support.hardware import fault, on_gpu, standin_only


def on_a_stream(scenario):
    async def main():
        context = Context(drivers.load(), 0, Settings(), Poller(0), print)
        await asyncio.wait_for(scenario(Completions(context, on_gpu("create_stream", False))), 5)

    asyncio.run(main())


def test_work_that_a_callback_queues_during_a_poll_is_not_forgotten():
    async def scenario(stream):
        ended = asyncio.Event()
        stream.when_done(lambda _: stream.when_done(lambda _: ended.set()))
        stream.when_done(lambda _: None)
        stream.mark()
        time.sleep(0.1)  # Both events are done before the first poll.
        await ended.wait()

    on_a_stream(scenario)


def test_a_callback_that_raises_does_not_hide_the_end_of_other_copies():
    def fail(_):
        raise MemoryError

    async def scenario(stream):
        stream.when_done(lambda _: None)
        stream.when_done(fail)
        assert await stream.finished() is None

    on_a_stream(scenario)


@standin_only
@pytest.mark.parametrize("max_events", [1, 64])
def test_small_and_scattered_copies_all_end_on_a_busy_and_erratic_gpu(max_events):
    with checked_daemon(max_events=max_events) as daemon, daemon.connect() as ferry:
        gpu, host = ferry.allocate((8, 4096), device="cuda:0"), ferry.allocate((2, 4096))
        with fault(daemon, "busy"), fault(daemon, "erratic"):
            for number in range(120):
                gpu.write(sent := os.urandom(8 * 4096))
                rows = np.frombuffer(sent, np.uint8).reshape(8, -1).copy()
                transfers = [ferry.put(gpu[0], gpu[1], timeout=60), ferry.put(gpu[2], host[0])]
                if number % 4 == 0:
                    transfers.append(ferry.put(gpu[[3, 5]], gpu[[6, 4]]))
                    rows[[6, 4]] = rows[[3, 5]]
                for transfer in transfers:
                    transfer.wait(5)
                rows[1] = rows[0]
                assert gpu.read() == rows.tobytes()
                assert host.read(length=4096) == rows[2].tobytes()
