"""Run perftest's `ib_write_bw` on a port, addressed as the daemon addresses it."""

import shutil
import subprocess
import time

from gpuferry.errors import Unavailable, Unsupported
from gpuferry.v1.ferry_pb2 import NicStatus

_MESSAGE, _QUEUE_PAIRS = 1 << 20, 4
_LISTEN_SECONDS, _RUN_SECONDS = 30, 120


def _command(nic: NicStatus, tcp_port: int, nbytes: int) -> list[str]:
    if not shutil.which("ib_write_bw"):
        raise Unsupported("ib_write_bw is not installed: it is in the package perftest")
    device, _, port = nic.name.rpartition(":")
    options = {
        "ib-dev": device,
        "ib-port": port,
        "gid-index": nic.gid_index,
        "pkey_index": nic.pkey_index,
        "tclass": nic.traffic_class,
        "sl": nic.service_level,
        "port": tcp_port,
        "size": _MESSAGE,
        "qp": _QUEUE_PAIRS,
        "iters": max(5, nbytes // (_MESSAGE * _QUEUE_PAIRS)),
        "output": "bandwidth",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    # It polls, which at its usual priority would take a core from a software NIC.
    return ["nice", "-n", "19", "ib_write_bw", "--CPU-freq", "--report_gbits", *flags]


def listen(nic: NicStatus, tcp_port: int, nbytes: int) -> "subprocess.Popen[bytes]":
    """Start the receiving end, which the caller must stop. It ends by itself if that dies."""
    command = ["timeout", str(_LISTEN_SECONDS + _RUN_SECONDS), *_command(nic, tcp_port, nbytes)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def send(nic: NicStatus, host: str, tcp_port: int, nbytes: int) -> float:
    """Bytes a second, from host memory to host memory."""
    command = [*_command(nic, tcp_port, nbytes), "--", host]
    deadline = time.monotonic() + _LISTEN_SECONDS
    while True:
        try:
            ended = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=_RUN_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise Unavailable(f"ib_write_bw has not ended in {_RUN_SECONDS} s") from None
        said = " ".join((ended.stdout + ended.stderr).split())
        # The other end does not say when it listens.
        if "Couldn't connect" not in said or time.monotonic() > deadline:
            break
        time.sleep(0.5)
    try:
        gigabits = 0.0 if ended.returncode else float(ended.stdout.split()[-1])
    except (ValueError, IndexError):
        gigabits = 0.0
    if not gigabits > 0:
        raise Unavailable(f"ib_write_bw has failed: {said[-300:]!r}")
    return gigabits * 1e9 / 8
