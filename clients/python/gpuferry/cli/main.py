"""The `gpuferry` command line."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Annotated

import typer

from gpuferry.bench import report
from gpuferry.bench.engine import Engine, Ferry
from gpuferry.bench.measure import Setup
from gpuferry.bench.workloads import WORKLOADS
from gpuferry.blocking import connect
from gpuferry.cli.demo import demo as run_demo
from gpuferry.embedding import embedded
from gpuferry.errors import Error, InvalidRequest, Unsupported
from gpuferry.gpu import driver

app = typer.Typer(
    help="Move bytes between processes' GPU and host memory.",
    no_args_is_help=True,
    add_completion=False,
)

Device = Annotated[
    str | None, typer.Option(help="cpu or cuda:N.", show_default="the first GPU, else cpu")
]


@app.command()
def demo(device: Device = None) -> None:
    """Hand a KV cache from one process to another through a private daemon, and verify it."""
    with _explained():
        raise typer.Exit(not run_demo(device or _best_device()))


def bench_command(peers: Callable[[Setup], Sequence[Engine]]) -> Callable[..., None]:
    """The `bench` command, with other engines to measure beside ours."""

    def bench(
        workloads: Annotated[
            list[str] | None, typer.Argument(help=f"Some of {', '.join(WORKLOADS)}.")
        ] = None,
        source: Device = None,
        destination: Device = None,
        target: Annotated[
            str | None, typer.Option(help="A running daemon.", show_default="a private one")
        ] = None,
        packed_host: Annotated[
            bool, typer.Option("--packed-host", help="Use neighbouring rows on a host side.")
        ] = False,
        shrink: Annotated[int, typer.Option(min=1, help="Use so many times fewer rows.")] = 1,
        json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    ) -> None:
        """Time the workloads between two processes, verifying every byte."""
        with _explained(), ExitStack() as stack:
            for name in set(workloads or ()) - WORKLOADS.keys():
                raise InvalidRequest(f"{name!r} is not one of {', '.join(WORKLOADS)}")
            chosen = [WORKLOADS[name].shrunk(shrink) for name in workloads or WORKLOADS]
            setup = Setup(source or _best_device(), destination or _best_device(), packed_host)
            target = target or stack.enter_context(embedded()).run_dir
            connect(target).close()  # So that a wrong target fails once, and at once.
            engines = [Ferry(target, target), *peers(setup)]
            raise typer.Exit(not report.run(engines, chosen, setup, json))

    return bench


app.command()(bench_command(lambda _: ()))


def _best_device() -> str:
    try:
        return "cuda:0" if driver.load().gpus else "cpu"
    except Unsupported:
        return "cpu"


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Error as error:
        typer.echo(f"gpuferry: {error}", err=True)
        raise typer.Exit(1) from None
