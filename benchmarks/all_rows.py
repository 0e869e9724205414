"""Each workload on each engine from GPU to GPU: with the GPU idle, and then beside a GEMM."""

from typing import Annotated

import typer
from gemm import Gemm
from peers import peers

import gpuferry
from gpuferry.bench.engine import Engine, Ferry
from gpuferry.bench.measure import Pair, Result, Setup, measure_bare
from gpuferry.bench.report import duration, hardware
from gpuferry.bench.workloads import WORKLOADS, Workload

SETUP = Setup("cuda:0", "cuda:0")
#: For each timing, and the most that one transfer is given beside the GEMM.
SECONDS, PATIENCE = 1.5, 10


def told(result: Result) -> str:
    rate = f", {result.per_second:,.0f} a second" if result.per_second else ""
    return (
        f"{duration(result.median_seconds)} ({result.nbytes / result.median_seconds / 1e9:.3g} "
        f"GB/s){rate} by {result.path}, {result.repeats} times, {result.wrong_bytes} wrong bytes"
    )


def row(engine: Engine, workload: Workload, gemm: Gemm) -> None:
    label = f"{workload.name:8} {engine.name:9}"
    try:
        with Pair(engine, workload, SETUP) as pair:
            idle = pair.measure(SECONDS)
            print(label, f"idle {told(idle)}, registered in {duration(idle.register_seconds)}")
            pair.sender.patience = SECONDS + PATIENCE
            busy = pair.measure(SECONDS, beside=gemm.running)
            print(label, f"busy {told(busy)}", flush=True)
    except gpuferry.Error as error:
        print(label, error, flush=True)


def main(
    workloads: Annotated[list[str] | None, typer.Argument()] = None,
    two_daemons: bool = False,
    only: Annotated[list[str] | None, typer.Option(help="An engine's name.")] = None,
) -> None:
    with gpuferry.embedded() as here, gpuferry.embedded() as there, Gemm() as gemm:
        print(hardware(SETUP.source))
        ours = Ferry(here.run_dir, (there if two_daemons else here).run_dir)
        for workload in map(WORKLOADS.__getitem__, workloads or WORKLOADS):
            if not two_daemons:
                print(f"{workload.name:8} bare copy {duration(measure_bare(workload, SETUP))}")
            for engine in ours, *peers(ours, SETUP, two_daemons):
                if not only or engine.name in only:
                    row(engine, workload, gemm)


if __name__ == "__main__":
    typer.run(main)
