"""Say where to look for the daemon when the caller names none."""

import os


def default_target() -> str:
    """The daemon's run directory: `$GPUFERRY_RUN_DIR`, or else `/run/gpuferry`."""
    return os.environ.get("GPUFERRY_RUN_DIR") or "/run/gpuferry"
