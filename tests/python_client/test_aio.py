"""The asyncio client."""

import asyncio
import os
import select
import signal
import threading

import numpy as np
import psutil
import pytest
import uvloop

import gpuferry
from gpuferry.v1.local_pb2 import Request
from tests.conftest import checked_daemon, target
from tests.support.hardware import busy_stream, noise
from tests.support.processes import eventually


def test_a_whole_handoff(daemon, carrier, devices):
    async def main():
        where = target(daemon, carrier)
        receiver = await gpuferry.aio.connect(where)
        async with gpuferry.aio.connect(where) as sender, receiver:
            mine = await sender.allocate((8, 100), device=devices[0])
            owned = await receiver.allocate((8, 100), device=devices[1])
            data = noise((8, 100), seed=1)
            await mine.write(data)
            token = await owned.share(write=True)
            theirs = await sender.open(token)
            waiting = asyncio.create_task(owned.receive())
            receipt = await sender.put(mine[[7, 0, 3]], theirs[:3], notify=b"here")
            assert (receipt.nbytes, await waiting) == (300, b"here")
            await asyncio.gather(*(sender.get(theirs[n], mine[4 + n]) for n in range(3)))
            assert await mine.read(offset=400, length=300) == data[[7, 0, 3]].tobytes()
            await theirs.notify(b"alone")
            assert await owned.receive(timeout=5) == b"alone"
            with pytest.raises(TimeoutError):
                await owned.receive(timeout=0.01)
            await owned.revoke(token)
            with pytest.raises(gpuferry.AccessDenied):
                await sender.put(mine, theirs)
            async with owned:
                waiting = asyncio.create_task(owned.receive())
            with pytest.raises(gpuferry.NotFound):
                await waiting

    asyncio.run(main())


def test_a_cancelled_task_cancels_no_transfer_and_loses_no_notification(daemon, carrier):
    async def main():
        async with gpuferry.aio.connect(target(daemon, carrier)) as ferry:
            region = await ferry.allocate((2, 4))
            with busy_stream() as (stream, finish):
                transfer = ferry.put(region[0], region[1], stream=stream, notify=b"kept")
                for wait in transfer.wait(), region.receive(), transfer.wait(0), ferry.flush(0.01):
                    with pytest.raises(TimeoutError):
                        await asyncio.wait_for(wait, 0.05)
                finish()
                await ferry.flush()
            assert transfer.done()
            assert await region.receive(0) == b"kept"

    asyncio.run(main())


def test_transfers_past_the_limit_queue_and_large_requests_leave_unattended():
    async def main(daemon):
        async with gpuferry.aio.connect(daemon.run_dir) as ferry:
            region = await ferry.allocate((2, 2_000_000))
            view = np.asarray(region)
            view[0] = noise(2_000_000, seed=2)
            with busy_stream() as (stream, finish):
                held = [ferry.put(region[0, n], region[1, n], stream=stream) for n in range(2)]
                dropped, late = (ferry.put(region[0], region[1], timeout=t) for t in (60, 0.02))
                dropped.cancel()
                order = np.random.default_rng(0).permutation(2_000_000)
                large = ferry.put(region[0, order], region[1], after=held, notify=b"large")
                with pytest.raises(gpuferry.Cancelled):
                    await dropped
                with pytest.raises(gpuferry.DeadlineExceeded):
                    await late
                finish()
            assert await region.receive(20) == b"large"
            assert (await large).nbytes == 2_000_000
            assert np.array_equal(view[1], view[0, order])

    with checked_daemon(max_in_flight=2) as daemon:
        asyncio.run(main(daemon))


def test_a_dead_daemon_ends_the_waits():
    async def main(daemon):
        async with gpuferry.aio.connect(daemon.run_dir) as ferry:
            region = await ferry.allocate(1)
            daemon._process.kill()
            with pytest.raises(gpuferry.Unavailable):
                await region.receive()

    with checked_daemon() as daemon:
        asyncio.run(main(daemon))


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_a_daemon_that_dies_with_bytes_unread_on_both_sides_ends_the_waits(run):
    async def main(daemon):
        async with gpuferry.aio.connect(daemon.run_dir) as ferry:
            region, process = await ferry.allocate((2, 8)), psutil.Process(daemon.pid)
            # Nothing yields to the loop until the daemon has gone, so its answer stays unread.
            answered = ferry.put(region[0], region[1])
            assert select.select([ferry._session.connection.carrier], [], [], 5)[0]
            process.suspend()
            eventually(lambda: process.status() == psutil.STATUS_STOPPED)
            unanswered = ferry.put(region[1], region[0])
            ferry._session.call(Request(status={}))  # The put may have gone by the ring.
            daemon._process.kill()
            daemon._process.wait()
            async with asyncio.timeout(2):
                with pytest.raises(gpuferry.Unavailable):
                    await unanswered
                assert (await answered).nbytes == 8

    with checked_daemon() as daemon:
        run(main(daemon))


def test_what_a_cancelled_call_made_is_closed(daemon):
    async def main():
        async with gpuferry.aio.connect(daemon.run_dir) as ferry:
            for call in ferry.allocate(1 << 20), gpuferry.aio.connect(daemon.run_dir):
                task = asyncio.create_task(call)
                await asyncio.sleep(0)
                task.cancel()
            await asyncio.sleep(0.3)
            async with asyncio.timeout(10):
                while [client.regions for client in (await ferry.status()).clients] != [0]:
                    await asyncio.sleep(0.01)

    asyncio.run(main())


def test_a_cancelled_connect_that_outlasts_its_loop_leaves_no_client(daemon, ferry):
    def clients():
        return {client.number for client in ferry.status().clients}

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(gpuferry.aio.connect(daemon.run_dir), 0.05)

    before = clients()
    os.kill(daemon.pid, signal.SIGSTOP)
    try:
        asyncio.run(main())
        (connecting,) = (it for it in threading.enumerate() if it.name == "gpuferry-call")
    finally:
        os.kill(daemon.pid, signal.SIGCONT)
    connecting.join(10)
    eventually(lambda: clients() <= before, 5)
