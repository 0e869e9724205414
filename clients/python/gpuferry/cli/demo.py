"""Hand a KV cache from one process to another through private daemons."""

from contextlib import ExitStack

from rich.console import Console

from gpuferry.bench.engine import Ferry
from gpuferry.bench.measure import Setup, measure
from gpuferry.bench.report import duration, hardware
from gpuferry.bench.workloads import Workload
from gpuferry.embedding import embedded

# 2,048 tokens of Llama-3.1-8B: keys and values of 32 layers, in blocks of 16 tokens.
_CACHE = Workload("demo", row_bytes=32 << 10, rows=(192,) * 64, picks=128, repeats=10)


def demo(device: str, daemons: int) -> bool:
    """Run the demo through one or two daemons, and return whether every byte arrived."""
    console = Console(markup=False, highlight=False, soft_wrap=True)
    with console.status("starting") as status, ExitStack() as stack:
        nodes = [stack.enter_context(embedded()) for _ in range(daemons)]
        for node in nodes:
            console.print(f"daemon    pid {node.pid} at {node.address}")
        console.print(f"memory    {hardware(device)}")
        engine = Ferry(nodes[0].run_dir, nodes[-1].run_dir)
        result = measure(engine, _CACHE, Setup(device, device), status.update)
    pieces, seconds = _CACHE.picks * len(_CACHE.rows), result.median_seconds
    console.print(f"KV cache  {result.nbytes >> 20} MiB in {pieces:,} shuffled blocks")
    console.print(f"path      {result.path}, from one process's memory into another's")
    console.print(f"speed     {duration(seconds)}, {result.nbytes / seconds / 1e9:,.1f} GB/s")
    verdict = f"{result.wrong_bytes} WRONG BYTES" if result.wrong_bytes else "every byte is right"
    console.print(f"verified  {verdict}")
    return not result.wrong_bytes
