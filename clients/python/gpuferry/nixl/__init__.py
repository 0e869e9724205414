"""NIXL 1.5.2's Python API on gpuferry. See docs/nixl.md."""

import sys
from logging import getLogger

from gpuferry.nixl import buffers
from gpuferry.nixl.agent import nixl_agent, nixl_agent_config
from gpuferry.nixl.bindings import nixlAgent, nixlAgentConfig
from gpuferry.nixl.buffers import ba_buf, free_passthru, malloc_passthru, verify_transfer
from gpuferry.nixl.constants import (
    BLK_SEG,
    DEFAULT_COMM_PORT,
    DRAM_SEG,
    FILE_SEG,
    HAVE_UCX_GPU_DEVICE_API,
    NIXL_INIT_AGENT,
    OBJ_SEG,
    VRAM_SEG,
    nixl_cost_t,
    nixl_mem_t,
    nixl_status_t,
    nixl_thread_sync_t,
    nixl_xfer_op_t,
)
from gpuferry.nixl.descriptors import nixlRegDList, nixlRemoteDList, nixlXferDList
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
from gpuferry.nixl.handles import nixl_prepped_dlist_handle, nixl_xfer_handle
from gpuferry.nixl.logging import LOGGING_CONFIG, get_logger, set_log_level_by_env, setup_logging
from gpuferry.nixl.requests import nixlXferTelemetry

#: NIXL spreads its names over these modules, and then gathers them in `nixl`. Here they are one.
nixlBind = _api = _bindings = sys.modules[__name__]
_utils, nixl_backend_handle = buffers, int
logger = getLogger("nixl.api")

# Each member of an enumeration is also a name of the module, such as NIXL_SUCCESS.
_MEMBERS = {
    name: member
    for kind in (nixl_cost_t, nixl_status_t, nixl_thread_sync_t, nixl_xfer_op_t)
    for name, member in kind.__members__.items()
}
globals().update(_MEMBERS)

__all__ = [
    "BLK_SEG",
    "DEFAULT_COMM_PORT",
    "DRAM_SEG",
    "FILE_SEG",
    "HAVE_UCX_GPU_DEVICE_API",
    "LOGGING_CONFIG",
    "NIXL_INIT_AGENT",
    "OBJ_SEG",
    "VRAM_SEG",
    "ba_buf",
    "free_passthru",
    "get_logger",
    "malloc_passthru",
    "nixlAgent",
    "nixlAgentConfig",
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
    "nixlRemoteDList",
    "nixlRemoteDisconnectError",
    "nixlRepostActiveError",
    "nixlUnknownError",
    "nixlXferDList",
    "nixlXferTelemetry",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_cost_t",
    "nixl_mem_t",
    "nixl_prepped_dlist_handle",
    "nixl_status_t",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
    "nixl_xfer_op_t",
    "set_log_level_by_env",
    "setup_logging",
    "verify_transfer",
]
__all__ += _MEMBERS


def __getattr__(name: str) -> object:
    raise Missing(f"nixl.{name}")
