"""A daemon whose reads of a file stall for as long as there is a file with ".stalled" added."""

import os
import runpy
import time


def stalling(descriptor, *arguments, read=os.preadv):
    while os.path.exists(os.readlink(f"/proc/self/fd/{descriptor}") + ".stalled"):
        time.sleep(0.01)
    return read(descriptor, *arguments)


if __name__ == "__main__":
    os.preadv = stalling
    daemon = "tests.support.standin" if os.environ.get("STANDIN_MEMORY") else "gpuferryd"
    runpy.run_module(daemon, run_name="__main__")
