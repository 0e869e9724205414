"""Hear what a NIC's driver announces: a port that goes down or changes, and a reset."""

import asyncio
import logging
import os
from collections.abc import Callable
from pathlib import Path

from gpuferryd.transports.rdma.nic import Nic

log = logging.getLogger(__name__)

# From enum ibv_event_type.
_CQ_ERR, _DEVICE_FATAL, _PORT_ACTIVE, _PORT_ERR, _LID_CHANGE = 0, 8, 9, 10, 11
_PKEY_CHANGE, _GID_CHANGE = 12, 18


class Events:
    """Reads one NIC's events from the loop, until it has called `on_reset`.

    `on_failure` says why none of the NIC's queue pairs can go on. `on_change` means that its port
    may have a new address.
    """

    def __init__(
        self,
        nic: Nic,
        on_change: Callable[[], None],
        on_failure: Callable[[str], None],
        on_reset: Callable[[], None],
    ) -> None:
        self._nic, self._loop = nic, asyncio.get_running_loop()
        self._on_change, self._on_failure, self._on_reset = on_change, on_failure, on_reset
        os.set_blocking(nic.c_domain.events, False)
        self._loop.add_reader(nic.c_domain.events, self._read)
        node = os.fstat(nic.context.cmd_fd).st_rdev
        self._in_sysfs = Path(f"/sys/dev/char/{os.major(node)}:{os.minor(node)}")
        self._timer: asyncio.TimerHandle | None = None
        if self._in_sysfs.exists():
            self._check_presence()

    def _read(self) -> None:
        name = self._nic.name
        try:
            kind, port = self._nic.c_domain.next_event()
        except BlockingIOError:
            return
        except OSError:  # The kernel has taken the device from us.
            kind, port = _DEVICE_FATAL, 0
        log.debug("%s reports event %d", name, kind)
        if kind == _DEVICE_FATAL:
            self._reset()
        elif kind == _CQ_ERR:
            self._on_failure(f"a completion queue of {name} has failed")
        elif port != self._nic.port:
            return
        elif kind == _PORT_ERR:
            self._on_failure(f"{name} has gone down")
        elif kind in (_PORT_ACTIVE, _LID_CHANGE, _PKEY_CHANGE, _GID_CHANGE):
            self._on_change()

    def _check_presence(self) -> None:
        """Some drivers send no event when a device is removed. They wait until all close it."""
        if self._in_sysfs.exists():
            period = self._nic.settings.rdma_retry_seconds
            self._timer = self._loop.call_later(period, self._check_presence)
        else:
            self._reset()

    def _reset(self) -> None:
        self._loop.remove_reader(self._nic.c_domain.events)
        if self._timer:
            self._timer.cancel()
        self._on_reset()
