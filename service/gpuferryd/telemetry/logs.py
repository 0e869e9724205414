"""Logs: plain lines for a person, or JSON for a collector, and never a token."""

import logging
import re
import sys

from pythonjsonlogger.json import JsonFormatter

from gpuferry.text import printable
from gpuferryd.settings import Settings

# We log none ourselves, but a client's name or an exception's text might hold one.
_TOKEN = re.compile(r"gf1\.[0-9a-f]{12}\.[\w.-]*", re.ASCII)


class _Lines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    def format(self, record: logging.LogRecord) -> str:
        return _TOKEN.sub("(a token)", super().format(record))


def set_up(settings: Settings) -> None:
    handler = _Handler()
    if settings.log_format == "text" or (settings.log_format == "auto" and sys.stderr.isatty()):
        handler.setFormatter(_Lines("%(asctime)s %(levelname)-7s %(message)s"))
    else:
        names = {"levelname": "level", "name": "logger", "exc_info": "exception"}
        fields = ["levelname", "name", "message"]
        handler.setFormatter(JsonFormatter(fields, rename_fields=names, timestamp="time"))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    for package in "gpuferry", "gpuferryd":
        logging.getLogger(package).setLevel(settings.log_level.upper())
