"""The `gpuferryd` command."""

import gc
import os
import signal


def main() -> None:
    # A container's first process ignores a signal for which it has no handler. The daemon's own
    # handlers come only once it has started, which can take long.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    # NumPy's BLAS would start a thread per core at import, and the daemon never uses it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # gRPC's own log goes straight to standard error, where a stalled reader would block it.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    gc.disable()  # Imports leave little garbage, and looking for it takes a tenth of their time.
    from gpuferryd.main import run

    gc.enable()
    run()


if __name__ == "__main__":
    main()
