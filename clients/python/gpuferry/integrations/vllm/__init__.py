"""Plug-ins for vLLM, which finds `register` by the entry point `vllm.general_plugins`."""

import logging


def register() -> None:
    """Add the load format and the weight-transfer back end. A second call does nothing."""
    try:
        from gpuferry.integrations.vllm import _registration  # noqa: F401
    except ImportError as error:
        # Every vLLM beside gpuferry comes here, so one that wants no plug-in must still start.
        logging.getLogger("gpuferry.vllm").warning("no plug-in is registered: %s", error)
