"""Decide whether this process may export an AMD GPU's memory as a dma-buf."""

import gzip
import os
from contextlib import suppress
from pathlib import Path

from gpuferry._shared.gpu.hsa import Hsa

SETTING = "GPUFERRY_ROCM_DMA_BUF"
_RELEASE = os.uname().release
KERNEL_CONFIGS = [
    Path("/proc/config.gz"),
    Path(f"/boot/config-{_RELEASE}"),
    Path(f"/lib/modules/{_RELEASE}/config"),
]
# Without these kernel options the export succeeds, but the NIC gets no direct access to the GPU.
_NEEDED = ("CONFIG_DMABUF_MOVE_NOTIFY", "CONFIG_PCI_P2PDMA")


def obstacle(hsa: Hsa) -> str:
    """Why this process may not export dma-bufs, or "" if it may."""
    setting = os.environ.get(SETTING) or "off"
    if setting not in ("on", "trust-kernel"):
        return f"{SETTING} is {setting!r}, not 'on' or 'trust-kernel'"
    if not hsa.exports_dma_bufs():
        return "the HSA runtime does not support dma-buf"
    options = _kernel_options()
    if options is None:
        if setting == "trust-kernel":
            return ""
        return (
            f"the kernel's config is unreadable; if it has {' and '.join(_NEEDED)}, "
            f"set {SETTING}=trust-kernel"
        )
    missing = [name for name in _NEEDED if f"{name}=y" not in options]
    return f"the kernel lacks {' and '.join(missing)}" if missing else ""


def _kernel_options() -> list[str] | None:
    for path in KERNEL_CONFIGS:
        with suppress(OSError, EOFError):
            content = path.read_bytes()
            content = gzip.decompress(content) if path.suffix == ".gz" else content
            return content.decode(errors="replace").splitlines()
    return None
