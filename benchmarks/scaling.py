"""How time and the daemon's memory grow at ten times the usual counts and lengths of queues.

All memory is small, so that what is measured is the bookkeeping. Rows that involve streams need
PyTorch and a GPU, and run with `--gpu`. Other arguments choose rows by name.
"""

import asyncio
import os
import re
import resource
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import gpuferry
from gpuferry import aio, nixl

ROUNDS = 3
Work = Callable[[gpuferry.Embedded, int], None]


def pieces(daemon: gpuferry.Embedded, count: int) -> None:
    random = np.random.default_rng(0)
    with daemon.connect() as ferry:
        region = ferry.allocate((2, count, 16))
        for _ in range(20):
            reads, writes = random.permutation(count), random.permutation(count)
            ferry.put(region[0, reads], region[1, writes]).wait()


def parts(daemon: gpuferry.Embedded, count: int) -> None:
    with daemon.connect() as ferry:
        mine, owned = (
            ferry.register({f"layer.{number}": row for number, row in enumerate(side)})
            for side in np.asarray(ferry.allocate((2, count, 4, 4)))
        )
        ferry.put(mine[::2], ferry.open(owned.share(write=True))[1::2]).wait()


def tokens(daemon: gpuferry.Embedded, count: int) -> None:
    with daemon.connect() as ferry:
        region = ferry.allocate(1)
        for token in [region.share(ttl=3600) for _ in range(count)]:
            region.revoke(token)


def regions(daemon: gpuferry.Embedded, count: int) -> None:
    with daemon.connect() as ferry:
        for _ in range(count):
            ferry.allocate(1)


def clients(daemon: gpuferry.Embedded, count: int) -> None:
    with ExitStack() as stack:
        for _ in range(count):
            ferry = stack.enter_context(daemon.connect())
            region = ferry.allocate((2, 4))
            ferry.put(region[0], region[1]).wait()


@contextmanager
def paused(daemon: gpuferry.Embedded) -> Iterator[None]:
    """So that a queue reaches its whole length before any of it is served."""
    os.kill(daemon.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(daemon.pid, signal.SIGCONT)


def queued_transfers(daemon: gpuferry.Embedded, count: int) -> None:
    """Most wait in the client, past `max_in_flight`, and a task awaits each."""

    async def run() -> None:
        async with aio.connect(daemon.run_dir) as ferry:
            region = await ferry.allocate((2, 4))
            with paused(daemon):
                transfers = [ferry.put(region[0], region[1]) for _ in range(count)]
            await asyncio.gather(*(transfer.wait() for transfer in transfers))

    asyncio.run(run())


def cancelled_transfers(daemon: gpuferry.Embedded, count: int) -> None:
    async def run() -> None:
        async with aio.connect(daemon.run_dir) as ferry:
            region = await ferry.allocate((2, 4))
            with paused(daemon):
                for transfer in [ferry.put(region[0], region[1]) for _ in range(count)][::-1]:
                    transfer.cancel()
            await ferry.flush()

    asyncio.run(run())


def chained_transfers(daemon: gpuferry.Embedded, count: int) -> None:
    with daemon.connect() as ferry:
        region = ferry.allocate((2, 1 << 20))
        last = ferry.put(region[0], region[1])
        for _ in range(count):
            last = ferry.put(region[0, :4], region[1, :4], after=[last])
        last.wait()


def transfers_for_an_owner(daemon: gpuferry.Embedded, count: int) -> None:
    """They queue for the few slots through which an owner serves memory that has no handle."""
    with daemon.connect() as ferry:
        served, region = ferry.register(bytearray(4)), ferry.allocate(4)
        with paused(daemon):
            for _ in range(count):
                ferry.put(served, region)
        ferry.flush()


def transfers_ended_by_close(daemon: gpuferry.Embedded, count: int) -> None:
    with daemon.connect() as ferry:
        region = ferry.allocate((2, 64 << 20))
        with paused(daemon):
            for _ in range(count):
                ferry.put(region[0], region[1])


def unread_notifications(daemon: gpuferry.Embedded, count: int) -> None:
    with daemon.connect() as ferry:
        region = ferry.allocate((2, 4))
        for _ in range(count):
            ferry.put(region[0], region[1], notify=b"note")
        ferry.flush()
        for _ in range(count):
            region.receive()


def waiting_receivers(daemon: gpuferry.Embedded, count: int) -> None:
    async def run() -> None:
        async with aio.connect(daemon.run_dir) as ferry:
            region = await ferry.allocate(1)
            remote = await ferry.open(await region.share(write=True))
            receivers = asyncio.gather(*(region.receive() for _ in range(count)))
            for _ in range(count):
                await remote.notify(b"note")
            await receivers

    asyncio.run(run())


def waiting_grpc_calls(daemon: gpuferry.Embedded, count: int) -> None:
    with gpuferry.connect(f"grpc+unix://{daemon.run_dir}/grpc.sock") as ferry:
        region = ferry.allocate((2, 4))
        with paused(daemon):
            for _ in range(count):
                ferry.put(region[0], region[1])
        ferry.flush()


def nixl_notifications(daemon: gpuferry.Embedded, count: int) -> None:
    os.environ["GPUFERRY_RUN_DIR"] = str(daemon.run_dir)
    sender, receiver = nixl.nixl_agent("sender"), nixl.nixl_agent("receiver")
    sender.add_remote_agent(receiver.get_agent_metadata())
    notes = [b"%09d" % number for number in range(count)]
    for note in notes:
        sender.send_notif("receiver", note)
    for note in notes:
        while not receiver.check_remote_xfer_done("sender", note):
            sender.get_new_notifs()


def transfers_behind_a_stream(daemon: gpuferry.Embedded, count: int) -> None:
    """Each waits for a kernel of its own, and holds a second stream until its end."""
    import torch

    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    with daemon.connect() as ferry, torch.cuda.stream(producer):
        region = ferry.allocate((2, 4))
        transfers = []
        for _ in range(count):
            torch.cuda._sleep(400_000)
            transfers.append(ferry.put(region[0], region[1], stream=producer))
        for transfer in transfers:
            transfer.wait_on(consumer)
        consumer.synchronize()


USUAL: dict[Work, int] = {
    pieces: 32_768,
    parts: 2910,
    tokens: 5000,
    regions: 1000,
    clients: 100,
    queued_transfers: 10_000,
    cancelled_transfers: 10_000,
    chained_transfers: 2000,
    transfers_for_an_owner: 400,
    transfers_ended_by_close: 400,
    unread_notifications: 1000,
    waiting_receivers: 1000,
    waiting_grpc_calls: 400,
    nixl_notifications: 3000,
}
ON_A_GPU: dict[Work, int] = {transfers_behind_a_stream: 400}


def peak(daemon: gpuferry.Embedded) -> int:
    status = Path(f"/proc/{daemon.pid}/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


def measure(work: Work, count: int) -> tuple[float, int]:
    """Seconds, and the bytes by which a new daemon's peak rose."""
    with gpuferry.embedded() as daemon:
        work(daemon, 2)
        before, began = peak(daemon), time.perf_counter()
        work(daemon, count)
        return time.perf_counter() - began, peak(daemon) - before


def main(
    rows: Annotated[list[str] | None, typer.Argument(help="Names of rows, such as pieces.")] = None,
    gpu: Annotated[bool, typer.Option("--gpu", help="Add the rows that need a GPU.")] = False,
) -> None:
    cases = USUAL | ON_A_GPU if gpu else USUAL
    names = [work.__name__ for work in cases]
    if unknown := set(rows or ()) - set(names):
        raise typer.BadParameter(f"{min(unknown)!r} is not one of {', '.join(names)}")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # Each allocation keeps a file open.
    for work, usual in cases.items():
        if rows and work.__name__ not in rows:
            continue
        (seconds, size), (longer, larger) = (
            map(statistics.median, zip(*(measure(work, count) for _ in range(ROUNDS)), strict=True))
            for count in (usual, 10 * usual)
        )
        print(
            f"{usual:,} {work.__name__}: {seconds:.2f} s and {size / 1e6:.1f} MB; ten times as "
            f"many: {longer:.2f} s ({longer / seconds:.1f}x) and {larger / 1e6:.1f} MB "
            f"({larger / max(size, 1):.1f}x)",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
