"""The calls of AMD's HSA runtime, under HIP, that `hip-python` does not bind."""

import ctypes
from ctypes import byref, c_bool, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from gpuferry._shared.gpu.driver import DriverError

#: Kinds of memory: allocated by this process, and the two kinds of import.
ALLOCATED, IMPORTED = 1, (3, 4)

_DMA_BUF_SUPPORTED, _AGENT_BDF, _AGENT_DOMAIN = 0x204, 0xA006, 0xA00F
_EXPORT = "hsa_amd_portable_export_dmabuf"


class PointerInfo(ctypes.Structure):
    """The start of HSA's `hsa_amd_pointer_info_t`, which says what is mapped at an address."""

    _fields_ = (
        ("own_size", c_uint32),
        ("kind", c_int),
        ("base", c_uint64),
        ("host_base", c_uint64),
        ("size", c_size_t),
        ("user_data", c_void_p),
        ("agent", c_uint64),
    )


class Hsa:
    """The HSA runtime that this process has loaded. HIP must have started it, and owns it."""

    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            meaning = c_char_p()
            self._library.hsa_status_string(status, byref(meaning))
            raise DriverError(f"{name}: {(meaning.value or b'%#x' % status).decode()}")

    def pointer_info(self, address: int) -> PointerInfo:
        info = PointerInfo(ctypes.sizeof(PointerInfo))
        self._call("hsa_amd_pointer_info", c_void_p(address), byref(info), None, None, None)
        return info

    def pci_slot(self, agent: int) -> str:
        """Domain, bus and device, as sysfs spells them."""
        domain, bdf = c_uint32(), c_uint32()
        self._call("hsa_agent_get_info", c_uint64(agent), _AGENT_DOMAIN, byref(domain))
        self._call("hsa_agent_get_info", c_uint64(agent), _AGENT_BDF, byref(bdf))
        return f"{domain.value:04x}:{bdf.value >> 8 & 0xFF:02x}:{bdf.value >> 3 & 0x1F:02x}"

    def exports_dma_bufs(self) -> bool:
        supported = c_bool()
        # An old runtime does not have this attribute, and returns an error.
        unknown = self._library.hsa_system_get_info(_DMA_BUF_SUPPORTED, byref(supported))
        return not unknown and supported.value and hasattr(self._library, _EXPORT)

    def export_dma_buf(self, address: int, size: int) -> tuple[int, int]:
        # Check first, because the runtime dereferences a null pointer if given imported memory.
        if self.pointer_info(address).kind != ALLOCATED:
            raise DriverError("only the process that allocated the memory can export a dma-buf")
        descriptor, offset = c_int(), c_uint64()
        self._call(_EXPORT, c_void_p(address), c_size_t(size), byref(descriptor), byref(offset))
        return descriptor.value, offset.value
