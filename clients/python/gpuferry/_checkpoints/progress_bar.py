"""Show on a terminal how far the long transfers of checkpoints have come."""

import os
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from gpuferry._session.protocol import Pending
from gpuferry._session.session import Session
from gpuferry._threads import start_thread
from gpuferry.errors import Error
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Request

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_FIRST_SHOWN_AFTER, _REDRAWN_EVERY = 1.0, 0.2


class _Bars:
    """The process's one display. It owns a thread for as long as it has transfers to watch."""

    def __init__(self) -> None:
        # It is never held during a call to a daemon, since `_remove` takes it inside a step.
        self._lock = threading.RLock()
        self._watched: dict[Pending, tuple[Session, float]] = {}
        self._tasks: dict[Pending, TaskID] = {}
        self._display: Progress | None = None
        self._running = False

    def add(self, session: Session, transfer: Pending) -> None:
        with self._lock, suppress(Error):
            self._watched[transfer] = session, time.monotonic()
            if not self._running:
                start_thread("gpuferry-progress-bar", self._run)
                self._running = True
        # The bar must be gone by the time that `wait` returns and its caller prints something.
        session.connection.run(transfer.on_end, partial(self._remove, transfer), wake=False)

    def _remove(self, transfer: Pending) -> None:
        with self._lock, suppress(OSError, ValueError):
            self._watched.pop(transfer, None)
            if self._display and transfer in self._tasks:
                self._display.remove_task(self._tasks.pop(transfer))
                if not self._tasks:
                    self._display.stop()

    def _run(self) -> None:
        while True:
            time.sleep(_REDRAWN_EVERY)
            with self._lock:
                if not (watched := list(self._watched.items())):
                    self._running = False
                    return
            for transfer, (session, began) in watched:
                if time.monotonic() - began > _FIRST_SHOWN_AFTER:
                    with suppress(Error, OSError, ValueError):
                        request = Request(wait=pb.WaitRequest(id=transfer.number, timeout=0))
                        self._draw(transfer, pb.WaitResponse.FromString(session.ask(request)))

    def _draw(self, transfer: Pending, news: pb.WaitResponse) -> None:
        with self._lock:
            if transfer not in self._watched or not news.nbytes:
                return
            display = self._display = self._display or _new_display()
            if transfer not in self._tasks:
                self._tasks[transfer] = display.add_task("checkpoint", total=news.nbytes)
                display.start()
            display.update(self._tasks[transfer], completed=news.moved, refresh=True)


def _new_display() -> "Progress":
    from rich import console, progress  # It is slow to import, and most clients never need it.

    return progress.Progress(
        *progress.Progress.get_default_columns(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        console=console.Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )


_BARS = _Bars()
os.register_at_fork(after_in_child=partial(_Bars.__init__, _BARS))


def show_if_watched(session: Session, transfer: Pending) -> None:
    if sys.stderr and not sys.stderr.closed and sys.stderr.isatty():
        _BARS.add(session, transfer)
