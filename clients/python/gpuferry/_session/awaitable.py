"""Let a transfer or a lease of the asyncio client stand where asyncio expects a future."""

import warnings
from collections.abc import Callable, Generator
from contextlib import suppress
from contextvars import Context
from typing import Any, Generic, Self, TypeVar

from gpuferry import errors
from gpuferry._session.loop import LoopSession
from gpuferry._session.protocol import Pending
from gpuferry._session.session import seconds
from gpuferry.errors import Cancelled, Error

T = TypeVar("T")


class Awaitable(Pending, Generic[T]):
    """It has what `asyncio.wait` needs, and warns if it fails and nobody has looked at that."""

    _session: LoopSession
    #: What messages call it.
    _noun: str
    _observed = False
    #: By callback, what has it called.
    _relays: dict[Callable[[Any], object], Callable[[], None]] | None = None

    def done(self) -> bool:
        raise NotImplementedError

    def _success(self) -> T:
        """Its result, or its error raised."""
        raise NotImplementedError

    async def wait(self, timeout: float | None = None) -> T:
        if not (await self._session.ended(self, seconds(timeout, "timeout")) or self.done()):
            raise TimeoutError(f"the {self._noun} has not ended in {timeout:g} s")
        return self.result()

    def __await__(self) -> Generator[Any, None, T]:
        return self.wait().__await__()

    def result(self) -> T:
        """What `wait` gives or raises, once it is done."""
        self.exception()
        return self._success()

    def exception(self) -> Error | None:
        """Its error, once it is done."""
        if not self.done():
            raise TimeoutError(f"the {self._noun} has not ended yet")
        self._observed = True
        return self.error and errors.again(self.error)

    def cancelled(self) -> bool:
        """Always False: one that is cancelled fails with `gpuferry.Cancelled`."""
        return False

    def add_done_callback(
        self, callback: Callable[[Self], object], *, context: Context | None = None
    ) -> None:
        """Have the loop call `callback` with this object, once it has ended."""
        session = self._session
        relays = self._relays = self._relays or {}

        def relay() -> None:
            if relays.pop(callback, None):
                with suppress(RuntimeError):  # The loop has closed.
                    session.loop.call_soon_threadsafe(callback, self, context=context)

        relays[callback] = relay
        session.connection.run(self.on_end, relay, wake=False)
        session.keep_sending()

    def remove_done_callback(self, callback: Callable[[Self], object]) -> int:
        if not (relay := self._relays and self._relays.pop(callback, None)):
            return 0
        self._session.connection.run(self.forget, relay, wake=False)
        return 1

    def _is_failure_expected(self) -> bool:
        """Whoever cancels it, or closes its client, expects it to fail."""
        return isinstance(self.error, Cancelled)

    def __del__(self) -> None:
        if self.error and not (self._observed or self._is_failure_expected()):
            failure = f"{type(self.error).__name__}: {self.error}"
            message = f"a gpuferry {self._noun} failed, and was never awaited: {failure}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
