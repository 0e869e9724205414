"""Offer `nixl.logging`, which gives programs loggers that write to standard output."""

import logging
import logging.config
import os
from typing import Any

_LEVELS = {"TRACE": "DEBUG", "DEBUG": "DEBUG", "INFO": "INFO", "WARN": "WARNING"}
_LEVELS |= {"ERROR": "ERROR", "FATAL": "CRITICAL"}

#: In the form that `logging.config.dictConfig` takes, and under NIXL's names.
LOGGING_CONFIG: dict[str, Any] = {
    "version": 1,
    "disable_existing_loggers": False,
    "loggers": {"nixl": {"handlers": ["consoleHandler"], "level": "INFO", "propagate": False}},
    "handlers": {
        "consoleHandler": {
            "class": "logging.StreamHandler",
            "stream": "ext://sys.stdout",
            "formatter": "simpleFormatter",
            "level": "INFO",
        }
    },
    "formatters": {
        "simpleFormatter": {
            "datefmt": "%Y-%m-%d %H:%M:%S",
            "format": "%(asctime)s NIXL %(levelname)-7s %(filename)s:%(lineno)d %(message)s",
        }
    },
}


def set_log_level_by_env(nixl_logger: logging.Logger) -> None:
    if (name := os.environ.get("NIXL_LOG_LEVEL", "").upper()) in _LEVELS:
        nixl_logger.setLevel(_LEVELS[name])
    elif name:
        nixl_logger.warning("NIXL_LOG_LEVEL: %r is none of %s", name, ", ".join(_LEVELS))


def setup_logging() -> None:
    """Configure the logger `nixl`, unless that has been done."""
    if not (logger := logging.getLogger("nixl")).handlers:
        logging.config.dictConfig(LOGGING_CONFIG)
        set_log_level_by_env(logger)


def get_logger(name: str) -> logging.Logger:
    setup_logging()
    return logging.getLogger("nixl").getChild(name.lstrip("_"))
