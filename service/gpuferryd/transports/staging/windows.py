"""Keep several windows of a transfer in flight."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.failures import as_error

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class WindowSource(Protocol[T_co]):
    """Hands out a transfer's windows in order, each as the two arguments for `move`."""

    @property
    def left(self) -> int: ...
    def take(self, size: int, expanded: bool) -> tuple[T_co, T_co]: ...


async def run_windows(
    transfer: Transfer,
    windows: WindowSource[T],
    move: Callable[[T, T], Awaitable[None]],
    size: int,
    width: int,
    expanded: bool = True,
) -> None:
    """Move windows of at most `size` bytes, `width` at a time, until done or stopped.

    No window is ever abandoned, so the memory is quiet when this ends.
    """
    unfinished = False

    async def work() -> None:
        nonlocal unfinished
        try:
            while windows.left:
                transfer.check()
                await move(*windows.take(size, expanded))
        except Exception as error:
            unfinished = True
            transfer.stop(as_error(error))

    helpers = min(width, -(-windows.left // size)) - 1
    others = [asyncio.create_task(work()) for _ in range(helpers)]
    await work()
    for other in others:
        await other
    if unfinished:
        transfer.check()
