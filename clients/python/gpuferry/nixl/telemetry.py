"""Follow NIXL's telemetry variables, and write the ring of events that NIXL's tools read."""

import logging
import mmap
import os
import struct
import threading
from fnmatch import fnmatchcase

from gpuferry.nixl.errors import nixlRemoteDisconnectError
from gpuferry.nixl.requests import Request

log = logging.getLogger(__name__)

_ON = "y", "yes", "on", "true", "enable", "1"
_OFF = "n", "no", "off", "false", "disable", "0"
#: The ring's header: the next positions to write and read, its format twice, its size, and a mask.
_HEADER, _FORMAT = struct.Struct("<QQIIQQ"), 4
_POSITION, _EVENT = struct.Struct("<Q"), struct.Struct("<I4xQ")
#: The events that the adapter records, with NIXL's numbers.
_EVENTS = {
    "agent_tx_bytes": 0,
    "agent_rx_bytes": 1,
    "agent_tx_requests_num": 2,
    "agent_rx_requests_num": 3,
    "agent_memory_registered": 4,
    "agent_memory_deregistered": 5,
    "agent_xfer_time": 6,
    "agent_xfer_post_time": 7,
    "agent_err_backend": 10,
    "agent_err_remote_disconnect": 17,
}


def is_enabled(configured: bool) -> bool:
    """NIXL_TELEMETRY_ENABLE, if it is set, overrides an agent's configuration either way."""
    if (value := os.environ.get("NIXL_TELEMETRY_ENABLE")) is None:
        return configured
    if value.lower() not in _ON + _OFF:
        raise RuntimeError(f"NIXL_TELEMETRY_ENABLE: {value!r} is none of {', '.join(_ON + _OFF)}")
    return value.lower() in _ON


def exporter(agent: str) -> "EventRing | None":
    """What the variables ask for, for an agent whose telemetry is enabled."""
    name = os.environ.get("NIXL_TELEMETRY_EXPORTER") or "BUFFER"
    if name in ("prometheus", "prometheus_mp", "doca"):
        log.warning("NIXL_TELEMETRY_EXPORTER=%s is ignored: scrape gpuferryd's --metrics", name)
    elif name not in ("BUFFER", "NOP"):
        raise RuntimeError(f"NIXL_TELEMETRY_EXPORTER: there is no exporter {name!r}")
    folder = os.environ.get("NIXL_TELEMETRY_DIR")
    return EventRing(os.path.join(folder, agent)) if folder and name == "BUFFER" else None


class EventRing:
    """A file that another process takes events from. While it is full, new ones are dropped."""

    def __init__(self, path: str) -> None:
        size = os.environ.get("NIXL_TELEMETRY_BUFFER_SIZE", "4096")
        if not size.isdecimal() or int(size).bit_count() != 1:
            raise RuntimeError(f"NIXL_TELEMETRY_BUFFER_SIZE: {size!r} is no power of two")
        self._size, self._lock = int(size), threading.RLock()
        patterns = (os.environ.get("NIXL_TELEMETRY_ENABLED_METRICS") or "*").split(",")
        self._wanted = {it for it in _EVENTS if any(fnmatchcase(it, p.strip()) for p in patterns)}
        try:
            with open(path, "w+b") as file:
                file.truncate(_HEADER.size + self._size * _EVENT.size)
                self._ring = mmap.mmap(file.fileno(), 0)
        except OSError as error:
            raise RuntimeError(f"NIXL_TELEMETRY_DIR: {error}") from None
        _HEADER.pack_into(self._ring, 0, 0, 0, _FORMAT, _FORMAT, self._size, self._size - 1)

    def record(self, **values: int) -> None:
        with self._lock:
            for name, value in values.items():
                at, read, *_ = _HEADER.unpack_from(self._ring)
                if name in self._wanted and (following := (at + 1) % self._size) != read:
                    _EVENT.pack_into(
                        self._ring, _HEADER.size + at * _EVENT.size, _EVENTS[name], value
                    )
                    _POSITION.pack_into(self._ring, 0, following)

    def record_end(self, request: Request) -> None:
        if request.failure:
            gone = request.failure[0] is nixlRemoteDisconnectError
            self.record(**{"agent_err_remote_disconnect" if gone else "agent_err_backend": 1})
            return
        figures, way = request.figures(), "tx" if request.writing else "rx"
        self.record(
            agent_xfer_post_time=figures.postDuration,
            agent_xfer_time=figures.xferDuration,
            **{f"agent_{way}_bytes": figures.totalBytes, f"agent_{way}_requests_num": 1},
        )
