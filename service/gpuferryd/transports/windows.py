"""Keep several windows of a transfer in flight."""

import asyncio
from collections.abc import Awaitable, Callable

from gpuferryd.core.plan import Windows
from gpuferryd.core.transfer import Transfer
from gpuferryd.core.transfers import as_error


async def run_windows(
    transfer: Transfer, windows: Windows, step: Callable[[], Awaitable[None]], width: int
) -> None:
    """Call `step`, which takes a window and moves it, until none is left or the transfer stops.

    No step is ever abandoned, so the memory is quiet when this ends.
    """
    skipped = False

    async def work() -> None:
        nonlocal skipped
        try:
            while windows:
                transfer.check()
                await step()
        except Exception as error:
            skipped = True
            transfer.stop(as_error(error))

    others = [asyncio.create_task(work()) for _ in range(width - 1)]
    await work()
    for other in others:
        await other
    if skipped:
        transfer.check()
