"""What transfers between a GPU and host memory cost a GEMM in another process. Needs PyTorch."""

import statistics
import time

import gpuferry
from gpuferry.bench.engine import Ferry
from gpuferry.bench.measure import End, Setup, connect
from gpuferry.bench.process import Process
from gpuferry.bench.report import duration, hardware
from gpuferry.bench.workloads import WORKLOADS

SECONDS = 1.5
SIZE, BATCH = 8192, 20


class Gemm:
    def teraflops(self, seconds: float) -> float:
        import torch

        matrix = torch.randn(SIZE, SIZE, dtype=torch.bfloat16, device="cuda")
        torch.matmul(matrix, matrix)
        torch.cuda.synchronize()
        began, products = time.perf_counter(), 0
        while time.perf_counter() - began < seconds:
            for _ in range(BATCH):
                torch.matmul(matrix, matrix)
            torch.cuda.synchronize()
            products += BATCH
        return 2 * SIZE**3 * products / (time.perf_counter() - began) / 1e12


def case(gemm: Process, engine: Ferry, name: str, setup: Setup) -> str:
    workload = WORKLOADS[name]
    with (
        Process(End, engine, workload, setup, True) as sender,
        Process(End, engine, workload, setup, False) as receiver,
    ):
        connect(sender, receiver)
        sender.call("move", 1)
        # A GPU slows as it warms up, so it is measured alone straight before.
        gemm.call("teraflops", SECONDS / 2)
        alone = gemm.call("teraflops", SECONDS)
        gemm.begin("teraflops", SECONDS)
        times, path, origins = sender.call("move", 10**6, SECONDS)
        beside, wrong = gemm.finish(), receiver.call("wrong_bytes", origins)
    return (
        f"{name:4} {setup.source:>6} to {setup.destination:6} "
        f"host {'packed' if setup.packed_host else 'shuffled':8}  "
        f"GEMM {beside:.0f} of {alone:.0f} TFLOP/s ({beside / alone:.0%})  "
        f"transfer {duration(statistics.median(times))} by {path}, {wrong} wrong bytes"
    )


def main() -> None:
    print(hardware("cuda:0"))
    with gpuferry.embedded() as daemon, Process(Gemm) as gemm:
        engine = Ferry(daemon.run_dir, daemon.run_dir)
        for name in "kv", "fine":
            for ends in ("cuda:0", "cpu"), ("cpu", "cuda:0"):
                for packed in False, True:
                    print(case(gemm, engine, name, Setup(*ends, packed, pause=0.005)), flush=True)


if __name__ == "__main__":
    main()
