"""`Publisher` and `Subscriber` for asyncio. Each does its blocking work on a thread."""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Generic, Self, TypeVar

import numpy as np

from gpuferry.aio import Client
from gpuferry.weights import publisher, subscriber
from gpuferry.weights._layout import DELTA_BYTES

__all__ = ["Publisher", "Subscriber"]

T = TypeVar("T")
Blocking = TypeVar("Blocking", publisher.Publisher, subscriber.Subscriber)


def _on_a_thread(work: Callable[[], T]) -> "asyncio.Future[T]":
    """The current stream belongs to a thread, so the work is given that of the caller."""
    # A framework has no `cuda` yet if another thread is importing it.
    torch_cuda, cupy_cuda = (getattr(sys.modules.get(it), "cuda", None) for it in ("torch", "cupy"))
    streams = [cupy_cuda.get_current_stream()] if cupy_cuda else []
    if torch_cuda and torch_cuda.is_initialized():
        streams.append(torch_cuda.stream(torch_cuda.current_stream()))

    def run() -> T:
        with ExitStack() as stack:
            for stream in streams:
                stack.enter_context(stream)
            return work()

    return asyncio.get_running_loop().run_in_executor(None, run)


async def _to_the_end(work: Callable[[], T]) -> T:
    """If the caller is cancelled, it still waits, so that its arrays are quiet when it goes on."""
    future = _on_a_thread(work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await asyncio.wait([future])
        raise


class _Opened(Generic[Blocking]):
    """Await one to open it, or use it in `async with`, which closes it too."""

    _blocking: Blocking

    def __init__(self, make: Callable[[], Blocking]) -> None:
        self._make: Callable[[], Blocking] = make

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if not hasattr(self, "_blocking"):
            try:
                await _to_the_end(lambda: setattr(self, "_blocking", self._make()))
            except asyncio.CancelledError:
                await self.close()
                raise
        return self

    async def close(self) -> None:
        if hasattr(self, "_blocking"):
            await _to_the_end(self._blocking.close)

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Publisher(_Opened[publisher.Publisher]):
    """See `gpuferry.weights.Publisher`."""

    def __init__(
        self,
        ferry: Client,
        tensors: Mapping[str, Any],
        dtype: Any = None,
        device: Any = "cpu",
        deltas: bool = True,
        delta_bytes: int = DELTA_BYTES,
    ) -> None:
        arguments = ferry, tensors, dtype, device, deltas, delta_bytes
        super().__init__(partial(publisher.Publisher, *arguments))

    @property
    def token(self) -> str:
        return self._blocking.token

    async def publish(self, version: int) -> None:
        await _to_the_end(partial(self._blocking.publish, version))


class Subscriber(_Opened[subscriber.Subscriber]):
    """See `gpuferry.weights.Subscriber`."""

    def __init__(
        self,
        ferry: Client,
        tokens: str | Sequence[str],
        tensors: Mapping[str, Any] | None = None,
        device: Any = None,
    ) -> None:
        super().__init__(partial(subscriber.Subscriber, ferry, tokens, tensors, device))

    async def wait(self, timeout: float | None = None, version: int | None = None) -> int:
        blocking = self._blocking
        latest, waiting = blocking._latest, _on_a_thread(partial(blocking.wait, timeout, version))
        try:
            return await asyncio.shield(waiting)
        except asyncio.CancelledError:
            blocking._interrupt(True)
            while not waiting.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([waiting])
            blocking._interrupt(False)
            if not waiting.exception():  # It found a version, which the next wait must return.
                blocking._latest = latest
            raise

    async def apply(self) -> int:
        return await _to_the_end(self._blocking.apply)

    async def tensors(
        self, convert: Callable[[Any], Any] = np.asarray, device: Any = None
    ) -> AsyncIterator[tuple[str, Any]]:
        pairs = self._blocking.tensors(convert, device)
        while pair := await _to_the_end(lambda: next(pairs, None)):
            yield pair
