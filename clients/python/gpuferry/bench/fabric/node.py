"""One node's part in the check. The other node calls its methods, so they take and give JSON."""

import base64
import json
import platform
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from gpuferry import __version__
from gpuferry._shared.gpu import driver
from gpuferry.bench.fabric import perftest
from gpuferry.bench.mailbox import Mailbox, answer_calls
from gpuferry.bench.tensors import Tensors
from gpuferry.bench.workloads import Workload
from gpuferry.blocking import Client, Region
from gpuferry.errors import InvalidRequest, Unsupported
from gpuferry.v1.ferry_pb2 import NicStatus

# An answer is small enough to go on the link's socket, so the calls do not depend on the rails.
MAILBOX = Mailbox(64 << 10, 31 << 10, "the token is not from `gpuferry check-fabric --serve`")
_METHODS = "packed_description", "share", "fill", "wrong_bytes", "counters", "listen", "stop"
_ROWS_IN_A_MEBIBYTE = 16


def as_dict(message: Message) -> dict[str, Any]:
    return MessageToDict(message, preserving_proto_field_name=True)


def unpacked(description: str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(description)))


class Node:
    """Owns some memory on each device, and an `ib_write_bw` that listens, until `stop`."""

    def __init__(self, ferry: Client) -> None:
        self._ferry, self._listening = ferry, ExitStack()
        self._tensors: dict[str, Tensors] = {}
        self._regions: dict[str, Region] = {}

    def serve(self, announce: Callable[[str], None]) -> NoReturn:
        try:
            answer_calls(self._ferry, MAILBOX, self._handle, announce)
        finally:
            self._listening.close()

    def _handle(self, method: str, arguments: list[Any]) -> object:
        if method not in _METHODS:
            raise InvalidRequest(f"gpuferry {__version__} has no step {method!r}")
        return getattr(self, method)(*arguments)

    def describe(self) -> dict[str, Any]:
        status, gpus = self._ferry.status(), dict[str, Any]()
        with suppress(Unsupported):
            gpus = {f"cuda:{it.ordinal}": [it.name, it.uuid, it.pci] for it in driver.load().gpus}
        seen = {uuid for _, uuid, _ in gpus.values()}
        return {
            "address": status.address,
            "gpuferry": status.version,
            "system": platform.platform(),
            "gpu_driver": _text(Path("/proc/driver/nvidia/version")),
            "gpus": gpus,
            "unseen_gpus": [it.uuid for it in status.gpus if it.uuid not in seen],
            "nics": [as_dict(nic) | _hardware(nic.name) for nic in status.nics],
            "doctor": [as_dict(finding) for finding in self._ferry.diagnose()],
        }

    def packed_description(self) -> str:
        """For `unpacked`. As plain JSON, that of a node with many ports is too long an answer."""
        return base64.b64encode(zlib.compress(json.dumps(self.describe()).encode())).decode()

    def hold(self, device: str, mebibytes: int) -> Region:
        """So much memory on a device. It is made once."""
        rows = mebibytes * _ROWS_IN_A_MEBIBYTE
        if device not in self._regions or self._tensors[device].all[0].rows != rows:
            workload = Workload("bulk", (1 << 20) // _ROWS_IN_A_MEBIBYTE, (rows,), 0, 0)
            tensors = Tensors(workload, device)
            self._regions[device] = self._ferry.register(tensors.all[0])
            self._tensors[device] = tensors
        return self._regions[device]

    def share(self, device: str, mebibytes: int) -> str:
        return self.hold(device, mebibytes).share(write=True)

    def fill(self, device: str, zeros: bool) -> None:
        self._tensors[device].fill(zeros)

    def wrong_bytes(self, device: str) -> int:
        tensors = self._tensors[device]
        return tensors.wrong_bytes(np.arange(tensors.all[0].rows))

    def counters(self) -> dict[str, int]:
        """The bytes that each port has carried, both ways."""
        return {it.name: it.sent_bytes + it.received_bytes for it in self._ferry.status().nics}

    def nic(self, name: str) -> NicStatus:
        for nic in self._ferry.status().nics:
            if nic.name == name:
                return nic
        raise InvalidRequest(f"the daemon has no port {name!r}")

    def listen(self, name: str, tcp_port: int, nbytes: int) -> None:
        """Start the receiving end of `ib_write_bw`, in place of any earlier one."""
        self._listening.close()
        process = perftest.listen(self.nic(name), int(tcp_port), int(nbytes))
        self._listening.enter_context(process)
        self._listening.callback(process.terminate)

    def stop(self) -> None:
        self._listening.close()
        while self._regions:
            self._regions.popitem()[1].close()
        self._tensors.clear()


def _hardware(name: str) -> dict[str, str]:
    device, _, port = name.rpartition(":")
    folder = Path("/sys/class/infiniband", device)
    files = "hca_type", "fw_ver", f"ports/{port}/rate", "device/numa_node"
    found = {file.rpartition("/")[2]: _text(folder / file) for file in files}
    return found | {"place": str((folder / "device").resolve())}


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
