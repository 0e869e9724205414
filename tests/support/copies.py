"""Ending a transfer while its owner is in the middle of a copy."""

import os
import signal
import threading
import time
from contextlib import contextmanager


@contextmanager
def caught_copying(monkeypatch, holder, name, seconds):
    """Holds the next call of `holder.name` for a while. Yields a function that waits for it."""
    inside, real = threading.Event(), getattr(holder, name)

    def slow(*arguments, **keywords):
        if not inside.is_set():
            inside.set()
            time.sleep(seconds)
        real(*arguments, **keywords)

    monkeypatch.setattr(holder, name, slow)
    yield lambda: inside.wait(20)


def end_by(ending, transfer, region, token, owner, daemon):
    """Ends a transfer into `owner`'s region, which it shared as `token`."""
    {
        "cancel": transfer.cancel,
        "revoke": lambda: region.revoke(token),
        "close": region.close,
        "leave": owner.close,
        "daemon dies": lambda: os.kill(daemon.pid, signal.SIGKILL),
    }[ending]()
