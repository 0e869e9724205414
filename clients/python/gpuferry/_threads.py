"""Start the client library's own threads."""

import threading
from collections.abc import Callable

from gpuferry.errors import LimitExceeded


def start_thread(name: str, run: Callable[[], object], daemon: bool = True) -> threading.Thread:
    """If this raises, `run` never runs. A `daemon` thread does not keep the process alive."""
    thread = threading.Thread(target=run, name=name, daemon=daemon)
    try:
        thread.start()
    except RuntimeError as error:
        raise LimitExceeded(f"this process cannot start another thread: {error}") from None
    return thread
