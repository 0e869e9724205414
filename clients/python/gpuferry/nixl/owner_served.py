"""Warn, once for an agent, when GPU memory has been copied by its owner instead of the daemon."""

import logging
from collections.abc import Callable
from functools import partial

import gpuferry
from gpuferry.nixl.constants import VRAM_SEG
from gpuferry.nixl.memory import Registration

log = logging.getLogger(__name__)

#: What a receipt's reason, and the refusal of a direct transfer, say of such memory.
_SIGN = "has no handle"


class OwnerServedWarning:
    """Looks at receipts until it has warned."""

    def __init__(
        self, client: gpuferry.Client, put_off: Callable[[Callable[[], None]], None]
    ) -> None:
        self._client, self._put_off = client, put_off
        self._warned = self._has_asked = False

    def check(self, receipt: gpuferry.Receipt, near: Registration, far: Registration) -> None:
        if self._warned or _SIGN not in receipt.reason:
            return
        on_gpus = [it for it in (near, far) if next(iter(it.keys.values()))[0] == VRAM_SEG]
        if len(on_gpus) == 2:
            self._warn()
        elif on_gpus and not self._has_asked:
            # Host memory is usually owner-served, and a receipt does not say which side was.
            self._has_asked = True
            self._put_off(partial(self._ask_about, on_gpus[0]))

    def _ask_about(self, registration: Registration) -> None:
        """Try to read one of its bytes directly, which the daemon refuses for such memory."""
        byte = registration.part(next(iter(registration.keys))).spans(0, 1)
        try:
            with self._client.allocate(1) as scratch:
                self._client.get(byte, scratch, direct=True, stream=False).wait()
        except gpuferry.Error as error:
            if _SIGN in str(error):
                self._warn()

    def _warn(self) -> None:
        self._warned = True
        log.warning(
            "Some GPU memory in a transfer, this agent's or its peer's, has no handle that the "
            "daemon can map. Its own process copies it instead, which is several times slower and "
            "needs that process's GIL. To avoid that, take it from cudaMalloc, PyTorch's own "
            "allocator or gpuferry's Client.allocate, and not from cudaMallocAsync, managed "
            "memory, or cuMemCreate without a file descriptor handle (as in vLLM's sleep mode). In "
            "vLLM, set kv_connector_module_path to gpuferry.integrations.vllm.connector."
        )
