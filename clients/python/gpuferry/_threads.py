"""Start the client library's own threads, and let asyncio wait for one."""

import asyncio
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from gpuferry.errors import LimitExceeded

T = TypeVar("T")


def start_thread(name: str, run: Callable[[], object], daemon: bool = True) -> threading.Thread:
    """If this raises, `run` never runs. A `daemon` thread does not keep the process alive."""
    thread = threading.Thread(target=run, name=name, daemon=daemon)
    try:
        thread.start()
    except RuntimeError as error:
        raise LimitExceeded(f"this process cannot start another thread: {error}") from None
    return thread


async def in_thread(make: Callable[[], T], discard: Callable[[T], object]) -> T:
    """Run the blocking call `make` on a new thread, and return its result.

    A thread cannot be cancelled. So if the caller is cancelled, `make` still finishes, and its
    result is passed to `discard`.
    """
    loop = asyncio.get_running_loop()
    made: asyncio.Future[list[Any]] = loop.create_future()

    def deliver(outcome: list[Any]) -> None:
        if not made.cancelled():
            made.set_result(outcome)
        elif outcome[1] is None:
            discard(outcome[0])

    def run(work: list[Callable[[], T]]) -> None:
        # `make` comes in a list and is taken out, so that this thread holds no reference to it, or
        # to the caller's arrays, by the time that the caller resumes.
        outcome = _outcome_of(work.pop())
        try:
            loop.call_soon_threadsafe(deliver, outcome)
        except RuntimeError:  # The loop has closed, so the caller has gone too.
            if outcome[1] is None:
                discard(outcome[0])

    # The loop's executor will not do: if it cannot start a thread it raises, but may still run the
    # work later, when nobody would discard the result.
    start_thread("gpuferry-call", partial(run, [make]))
    try:
        outcome = await made
    except asyncio.CancelledError:
        if made.done() and not made.cancelled() and made.result()[1] is None:
            discard(made.result()[0])
        raise
    if outcome[1] is not None:
        # Take the error out of the list. Its traceback holds this frame, so a reference from here
        # would make a cycle.
        raise outcome.pop()
    result: T = outcome[0]
    return result


def _outcome_of(work: Callable[[], object]) -> list[Any]:
    """Call `work`, and return `[result, None]` or `[None, error]`."""
    try:
        return [work(), None]
    except Exception as error:
        return [None, error]
