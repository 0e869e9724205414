"""A stand-in for NVIDIA's driver, beneath our `gpu/cuda.py`, so that tests need no GPU."""

import os
import sys

from gpuferry import embedding


def install():
    """Use the stand-in here and in daemons started from here, if STANDIN_MEMORY names a folder."""
    if os.environ.get("STANDIN_MEMORY"):
        from tests.support.standin import calls, library

        calls.replace_the_bindings()
        library.replace_the_library()
        embedding.COMMAND = [sys.executable, "-m", "tests.support.standin"]
