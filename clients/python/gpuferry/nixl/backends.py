"""List NIXL's plug-ins that the adapter stands in for, and keep what is registered with each."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpuferry.nixl.constants import DRAM_SEG, FILE_SEG, VRAM_SEG, nixl_mem_t
from gpuferry.nixl.descriptors import nixlRegDList
from gpuferry.nixl.errors import nixlNotFoundError
from gpuferry.nixl.files import Files
from gpuferry.nixl.network import Network
from gpuferry.nixl.registry import Registry


class Plugin(NamedTuple):
    """What a plug-in says of itself. Its parameters are accepted, and have no effect."""

    kinds: tuple[nixl_mem_t, ...]
    parameters: Mapping[str, str] = {}


PLUGINS = {
    "GDS": Plugin((DRAM_SEG, VRAM_SEG, FILE_SEG)),
    "GDS_MT": Plugin((DRAM_SEG, VRAM_SEG, FILE_SEG)),
    "LIBFABRIC": Plugin((DRAM_SEG, VRAM_SEG)),
    "POSIX": Plugin(
        (DRAM_SEG, FILE_SEG),
        {
            **dict.fromkeys(("use_aio", "use_posix_aio", "use_uring"), "false"),
            "ios_pool_size": "65536",
            "kernel_queue_size": "256",
        },
    ),
    "UCX": Plugin(
        (DRAM_SEG, VRAM_SEG),
        {"num_workers": "1", "ucx_devices": "", "ucx_error_handling_mode": "peer"},
    ),
}


def plugin_named(name: str) -> Plugin:
    if name not in PLUGINS:
        raise nixlNotFoundError(f"gpuferry's NIXL adapter has no back end {name!r}")
    return PLUGINS[name]


class Backend:
    """A plug-in that an agent has created.

    Those for networks all mean the daemon, and share one registry. Each for storage has its own.
    """

    def __init__(self, number: int, name: str, parameters: Mapping[str, str], network: Network):
        self.number, self.name, self.parameters = number, name, dict(parameters)
        self.kinds = plugin_named(name).kinds
        self.is_storage, self.files, self.registry = (
            FILE_SEG in self.kinds,
            Files(),
            network.registry,
        )
        if self.is_storage:
            self.registry = Registry(network.client, network.name, None, network.put_off)

    def has(self, kind: nixl_mem_t) -> bool:
        return bool(self.files) if kind == FILE_SEG else self.registry.memory.has(kind)

    def register(self, descs: nixlRegDList, tensors: Sequence[Any]) -> None:
        if descs.kind == FILE_SEG:
            self.files.register(descs.table, descs.texts)
        else:
            self.registry.register(descs.kind, descs.table, tensors)

    def deregister(self, descs: nixlRegDList) -> None:
        if descs.kind == FILE_SEG:
            self.files.deregister(descs.table)
        else:
            self.registry.deregister(descs.kind, descs.table)


def distinct(backends: Sequence[Backend]) -> list[Backend]:
    """One of those that share a registry, and all others."""
    return list({id(it.registry): it for it in reversed(backends)}.values())[::-1]
