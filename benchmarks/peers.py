"""`gpuferry bench`, with NIXL and Mooncake measured in the same run. Both must be installed."""

import typer
from mooncake_engine import Mooncake
from nixl_engine import Adapter, Nixl

from gpuferry.bench.engine import Engine, Ferry
from gpuferry.bench.measure import Setup
from gpuferry.cli.main import bench_command


def peers(ours: Ferry, setup: Setup, tcp: bool) -> list[Engine]:
    # Within a node Mooncake has IPC for GPU memory, and only TCP for host memory.
    return [Adapter(ours), Nixl(tcp), Mooncake(tcp or "cpu" in (setup.source, setup.destination))]


if __name__ == "__main__":
    typer.run(bench_command(peers))
