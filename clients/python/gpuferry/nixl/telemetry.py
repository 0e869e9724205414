"""Follow NIXL's telemetry variables."""

import os

_ON = "y", "yes", "on", "true", "enable", "1"
_OFF = "n", "no", "off", "false", "disable", "0"


def is_enabled(configured: bool) -> bool:
    """NIXL_TELEMETRY_ENABLE, if it is set, overrides an agent's configuration either way."""
    if (value := os.environ.get("NIXL_TELEMETRY_ENABLE")) is None:
        return configured
    if value.lower() not in _ON + _OFF:
        raise RuntimeError(f"NIXL_TELEMETRY_ENABLE: {value!r} is none of {', '.join(_ON + _OFF)}")
    return value.lower() in _ON
