"""A stand-in for the GPU driver, so that streams, events and wake-ups are tested with no GPU."""

import os
import sys
from pathlib import Path

from gpuferry import embedding
from gpuferry.gpu import driver as drivers
from tests.standin.driver import StandIn


def install():
    """Use the stand-in here and in daemons started from here, if STANDIN_MEMORY names a folder."""
    if folder := os.environ.get("STANDIN_MEMORY"):
        instance = StandIn(Path(folder))
        drivers.load = lambda: instance
        embedding.COMMAND = [sys.executable, "-m", "tests.standin"]
