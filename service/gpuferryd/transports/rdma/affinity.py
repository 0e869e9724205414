"""How far each GPU is from each NIC: as the settings say, or else as the PCIe tree does."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from gpuferry._shared.gpu import driver as drivers
from gpuferry.errors import Unsupported
from gpuferryd.config.settings import Settings
from gpuferryd.core.memory.device import Gpu
from gpuferryd.transports.rdma import topology
from gpuferryd.transports.rdma.nic import Nic

log = logging.getLogger(__name__)


@lru_cache(maxsize=256)
def _place(pci: str) -> topology.Place:
    return topology.Place.of(Path("/sys/bus/pci/devices", pci))


class Affinity:
    """It owns nothing, and does not change."""

    def __init__(self, settings: Settings, nics: Sequence[Nic]) -> None:
        self._limit = settings.gpudirect_distance
        #: By a GPU's UUID, the names of the ports that `rdma_gpu_nics` gives it.
        self._given: dict[str, set[str]] = {}
        for entry in settings.rdma_gpu_nics if nics else ():
            gpu, _, port = entry.partition("=")
            uuids = _gpus_named(gpu)
            ports = {nic.name for nic in nics if port in (nic.name, nic.device)}
            if not (uuids and ports):
                log.warning("rdma_gpu_nics: %r is not here", port if uuids else gpu)
            for uuid in uuids if ports else ():
                self._given.setdefault(uuid, set()).update(ports)

    def distance(self, gpu: Gpu, nic: Nic) -> int:
        given, in_tree = self._given.get(gpu.name), _place(gpu.pci).distance(nic.place)
        if given is None:
            return in_tree
        return 0 if nic.name in given else max(in_tree, topology.LEVELS["phb"])

    def why_too_far(self, gpu: Gpu, nic: Nic) -> str:
        """Why this NIC should not reach into this GPU, or "". If nothing is known, it may."""
        known = gpu.name in self._given or (_place(gpu.pci).path and nic.place.path)
        distance = self.distance(gpu, nic)
        if not known or distance <= topology.LEVELS[self._limit]:
            return ""
        level = next(name for name, farthest in topology.LEVELS.items() if distance <= farthest)
        return f"{nic.name} is at {level} from the GPU, and gpudirect_distance is {self._limit}"


def _gpus_named(name: str) -> list[str]:
    """The UUIDs for an index, a UUID or a PCI address, which MIG instances share."""
    # nvidia-smi prints eight digits of the PCI domain, and sysfs four.
    wanted = name.lower().removeprefix("0000") if name.find(":") == 8 else name.lower()
    with suppress(Unsupported):
        gpus = drivers.load().gpus
        return [it.uuid for it in gpus if wanted in (str(it.ordinal), it.uuid.lower(), it.pci)]
    return []
