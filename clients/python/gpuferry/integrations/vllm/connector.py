"""vLLM's NIXL connectors, changed only in asking for a KV cache that the daemon can map.

Name this module as `kv_connector_module_path`. The classes have vLLM's own names, because vLLM
tells by the name whether NIXL is in use.
"""

from gpuferry.integrations.vllm import _version_check  # noqa: F401

# isort: split
from vllm.config.kv_transfer import KVCacheAccess, KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import connector as nixl


def _access(config: KVTransferConfig) -> KVCacheAccess:
    if config.kv_buffer_device == "cpu":  # Only buffers on the host are registered.
        return KVCacheAccess.IN_PROCESS
    return KVCacheAccess.REGISTERS | KVCacheAccess.EXPORTS_FD


class NixlConnector(nixl.NixlPullConnector):
    """Decode reads from prefill."""

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        # vLLM picks the class by `transfer_mode` only among its own.
        if (mode := kv_transfer_config.get_from_extra_config("transfer_mode", "pull")) != "pull":
            raise ValueError(f"transfer_mode: for {mode!r}, name NixlPushConnector instead")
        return _access(kv_transfer_config)


class NixlPushConnector(nixl.NixlPushConnector):
    """Prefill writes to decode."""

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        return _access(kv_transfer_config)
