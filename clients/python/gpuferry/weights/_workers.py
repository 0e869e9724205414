"""Run blocking work on threads that do not hold up the process's exit.

The standard library's pool takes no work once the main thread has ended, and at exit it waits for
every fetch, even one from a node that does not answer.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue


class Workers:
    """Starts up to `most` threads as they are needed, and owns them until `stop`."""

    def __init__(self, name: str, most: int) -> None:
        self._name, self._most, self._stopped = name, most, False
        self._queue: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._threads: list[threading.Thread] = []

    def submit(self, work: Callable[[], None]) -> None:
        """Call it from one thread at a time. The work must not raise."""
        if self._stopped:
            return
        if not self._idle.acquire(blocking=False) and len(self._threads) < self._most:
            (thread := threading.Thread(None, self._run, self._name, daemon=True)).start()
            self._threads.append(thread)
        self._queue.put(work)

    def _run(self) -> None:
        while not self._stopped:
            self._queue.get()()
            self._idle.release()

    def stop(self, seconds: float | None = None) -> bool:
        """Wait until no work is running, and say if so. Work that is still queued may never run."""
        self._stopped = True
        for _ in self._threads:
            self._queue.put(lambda: None)
        for thread in self._threads:
            thread.join(seconds)
            if thread.is_alive():
                return False
        self._queue = SimpleQueue()
        return True
