"""Threads that make blocking calls for the loop."""

import asyncio
import errno
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from gpuferryd.runtime.failures import as_error

T = TypeVar("T")
_Item: TypeAlias = "tuple[Callable[[], Any], asyncio.Future[Any] | None]"


class Workers:
    """Threads that take work from one queue, in order, until `stop`.

    All of them start at once. `ThreadPoolExecutor` starts one after it has queued the work, so
    when that fails it raises, and yet runs the work later, on memory that may have been freed.
    """

    def __init__(self, name: str, count: int) -> None:
        """Raises OSError if the process may have no more threads."""
        self._loop, self._count = asyncio.get_running_loop(), count
        self._queue: queue.SimpleQueue[_Item | None] = queue.SimpleQueue()
        try:
            for _ in range(count):
                threading.Thread(target=self._serve, name=name, daemon=True).start()
        except RuntimeError:
            self.stop()
            raise OSError(errno.EAGAIN, "cannot start a thread") from None

    def run(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        """If this raises, the work will never run."""
        future: asyncio.Future[T] = self._loop.create_future()
        self._queue.put((work, future))
        return future

    def start(self, work: Callable[[], None]) -> None:
        """For work whose end nobody awaits."""
        self._queue.put((work, None))

    def stop(self) -> None:
        """The threads end once the work that is already queued is done."""
        for _ in range(self._count):
            self._queue.put(None)

    def _serve(self) -> None:
        while item := self._queue.get():
            future, (result, error) = item[1], _attempt(item[0])
            if future:
                self._loop.call_soon_threadsafe(_resolve, future, result, error)
            elif error:
                as_error(error)
            del item, future, result, error  # An idle thread must keep no memory alive.


def _attempt(work: Callable[[], T]) -> tuple[T | None, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return None, error


def _resolve(future: "asyncio.Future[Any]", result: object, error: Exception | None) -> None:
    if future.cancelled():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(result)
