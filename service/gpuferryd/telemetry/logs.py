"""Logs: plain lines for a person, or JSON for a collector, and never a token."""

import logging
import os
import re
import select
import sys
import threading
from contextlib import suppress

from pythonjsonlogger.json import JsonFormatter

from gpuferry._shared.text import printable
from gpuferryd.config.settings import MIB, Settings

log = logging.getLogger(__name__)

# We never log a token, but a client's name or an exception's text might hold one.
_TOKEN = re.compile(r"gf1\.[0-9a-f]{12}\.[\w.-]*", re.ASCII)
_BACKLOG_BYTES = MIB
_FLUSH_SECONDS = 1
_STDERR = 2


class _Lines(logging.Formatter):
    """Plain lines, with control characters spelt out."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


class Writer(logging.Handler):
    """Writes to standard error on a thread, so that a stalled collector stalls nothing else.

    Lines that find the backlog full, or no memory, are dropped and counted.
    """

    def __init__(self) -> None:
        super().__init__()
        self.dropped = self._reported = self._backlog_bytes = 0
        self._backlog: list[bytes] = []
        self._changed = threading.Condition()
        threading.Thread(target=self._write_backlog, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = _TOKEN.sub("(a token)", self.format(record))
            data = f"{line}\n".encode(errors="backslashreplace")
        except MemoryError:  # The caller may be in the middle of cleaning up after that shortage.
            data = b""
        with self._changed:
            if not data or self._backlog_bytes > _BACKLOG_BYTES:
                self.dropped += 1
            else:
                self._backlog.append(data)
                self._backlog_bytes += len(data)
                self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog_bytes, _FLUSH_SECONDS)

    def _write_backlog(self) -> None:
        while True:
            # Nothing would start this thread again.
            with suppress(MemoryError):
                self._write_batch()

    def _write_batch(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._backlog)
            lines, self._backlog = self._backlog, []
        lost = len(lines)
        try:
            lost = _write(b"".join(lines)).count(b"\n")
        finally:
            with self._changed:
                self._backlog_bytes -= sum(map(len, lines))
                self.dropped += lost
                self._changed.notify_all()
        if not lost and (news := self.dropped - self._reported):
            self._reported += news
            log.warning("%d lines were dropped: the log went unread, or memory ran out", news)


def _write(data: bytes) -> bytes:
    """Returns what could not be written, because the reader has gone or the disk is full."""
    while data:
        try:
            data = data[os.write(_STDERR, data) :]
        except BlockingIOError:  # Whoever shares the descriptor has made it non-blocking.
            select.select([], [_STDERR], [])
        except OSError:
            break
    return data


def set_up(settings: Settings) -> Writer:
    writer = Writer()
    if settings.log_format == "text" or (settings.log_format == "auto" and sys.stderr.isatty()):
        writer.setFormatter(_Lines("%(asctime)s %(levelname)-7s %(message)s"))
    else:
        names = {"levelname": "level", "name": "logger", "exc_info": "exception"}
        fields = ["levelname", "name", "message"]
        writer.setFormatter(JsonFormatter(fields, rename_fields=names, timestamp="time"))
    logging.basicConfig(handlers=[writer])
    # Python itself would write these two kinds straight to standard error.
    logging.captureWarnings(True)
    sys.unraisablehook = lambda it: log.error("ignored in a finalizer", exc_info=it.exc_value)
    # When it is out of descriptors, gRPC logs an error's text with the memory that follows it.
    logging.getLogger("grpc._cython.cygrpc").addFilter(
        lambda record: not str(record.msg).startswith("Invalid encoding")
    )
    for package in "gpuferry", "gpuferryd":
        logging.getLogger(package).setLevel(settings.log_level.upper())
    return writer
