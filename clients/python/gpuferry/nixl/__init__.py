"""NIXL's Python API on gpuferry, as far as vLLM and SGLang use it. See docs/nixl.md."""

import sys

from gpuferry.nixl.agent import nixl_agent, nixl_agent_config, nixl_thread_sync_t
from gpuferry.nixl.descriptors import nixl_mem_t, nixlRegDList, nixlXferDList
from gpuferry.nixl.errors import (
    Missing,
    nixlBackendError,
    nixlCancelledError,
    nixlInvalidParamError,
    nixlMismatchError,
    nixlNotAllowedError,
    nixlNoTelemetryError,
    nixlNotFoundError,
    nixlNotPostedError,
    nixlNotSupportedError,
    nixlRemoteDisconnectError,
    nixlRepostActiveError,
    nixlUnknownError,
)
from gpuferry.nixl.memory import nixl_prepped_dlist_handle
from gpuferry.nixl.transfers import nixl_xfer_handle, nixlXferTelemetry

DRAM_SEG, VRAM_SEG = nixl_mem_t.DRAM_SEG, nixl_mem_t.VRAM_SEG
#: NIXL keeps its exceptions and descriptor lists in a module of this name. Here it is this module.
nixlBind = sys.modules[__name__]

__all__ = [
    "DRAM_SEG",
    "VRAM_SEG",
    "nixlBackendError",
    "nixlCancelledError",
    "nixlInvalidParamError",
    "nixlMismatchError",
    "nixlNoTelemetryError",
    "nixlNotAllowedError",
    "nixlNotFoundError",
    "nixlNotPostedError",
    "nixlNotSupportedError",
    "nixlRegDList",
    "nixlRemoteDisconnectError",
    "nixlRepostActiveError",
    "nixlUnknownError",
    "nixlXferDList",
    "nixlXferTelemetry",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_mem_t",
    "nixl_prepped_dlist_handle",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
]


def __getattr__(name: str) -> object:
    raise Missing(f"nixl.{name}")
