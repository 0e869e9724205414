"""What transfers between a GPU and host memory cost a GEMM in another process."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from gemm import Gemm

import gpuferry
from gpuferry.bench.engine import Ferry
from gpuferry.bench.measure import Pair, Setup
from gpuferry.bench.report import duration, hardware
from gpuferry.bench.workloads import WORKLOADS

SECONDS = 1.5


def case(gemm: Gemm, engine: Ferry, name: str, setup: Setup) -> str:
    alone = 0.0

    @contextmanager
    def beside() -> Iterator[None]:
        nonlocal alone
        for share in 0.5, 1:  # A GPU slows as it warms up, so it is measured alone straight before.
            with gemm.running():
                time.sleep(share * SECONDS)
        alone = gemm.teraflops
        with gemm.running():
            yield

    with Pair(engine, WORKLOADS[name], setup) as pair:
        result = pair.measure(SECONDS, 10**6, beside)
    return (
        f"{name:4} {setup.source:>6} to {setup.destination:6} "
        f"host {'packed' if setup.packed_host else 'shuffled':8}  "
        f"GEMM {gemm.teraflops:.0f} of {alone:.0f} TFLOP/s ({gemm.teraflops / alone:.0%})  "
        f"transfer {duration(result.median_seconds)} by {result.path}, "
        f"{result.wrong_bytes} wrong bytes"
    )


def main() -> None:
    print(hardware("cuda:0"))
    with gpuferry.embedded() as daemon, Gemm() as gemm:
        engine = Ferry(daemon.run_dir, daemon.run_dir)
        for name in "kv", "fine":
            for ends in ("cuda:0", "cpu"), ("cpu", "cuda:0"):
                for packed in False, True:
                    print(case(gemm, engine, name, Setup(*ends, packed, pause=0.005)), flush=True)


if __name__ == "__main__":
    main()
