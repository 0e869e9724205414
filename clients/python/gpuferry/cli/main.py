"""The `gpuferry` command line."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Annotated

import typer

from gpuferry.bench import far, report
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
TwoDaemons = Annotated[
    bool, typer.Option("--two-daemons", help="Go between two private daemons, over loopback TCP.")
]


@app.command()
def demo(device: Device = None, two_daemons: TwoDaemons = False) -> None:
    """Hand a KV cache from one process to another through a private daemon, and verify it."""
    with _explained():
        raise typer.Exit(not run_demo(device or _best_device(), 1 + two_daemons))


def bench_command(peers: Callable[[Setup, bool], Sequence[Engine]]) -> Callable[..., None]:
    """The `bench` command, with other engines to measure beside ours."""

    def bench(
        workloads: Annotated[
            list[str] | None, typer.Argument(help=f"Some of {', '.join(WORKLOADS)}.")
        ] = None,
        source: Device = None,
        destination: Device = None,
        target: Annotated[
            str | None,
            typer.Option(
                help="A running daemon.",
                show_default="a private one; with --serve or --receiver, this node's",
            ),
        ] = None,
        two_daemons: TwoDaemons = False,
        serve: Annotated[
            bool,
            typer.Option("--serve", help="Be the receiver for another machine, and print a token."),
        ] = False,
        receiver: Annotated[
            str | None, typer.Option(metavar="TOKEN", help="Send to the machine that printed this.")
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
            if two_daemons and (target or serve or receiver):
                raise InvalidRequest(
                    "--two-daemons starts its own: drop --target, --serve and --receiver"
                )
            if serve:
                far.serve(target, setup.destination, lambda token: print(token, flush=True))
            if not (target or receiver):
                target = stack.enter_context(embedded()).run_dir
            there = stack.enter_context(embedded()).run_dir if two_daemons else target
            ferry = stack.enter_context(connect(target))
            other = far.FarReceiver(ferry, receiver) if receiver else None
            engines = [Ferry(target, there), *(() if other else peers(setup, two_daemons))]
            raise typer.Exit(not report.run(engines, chosen, setup, json, other))

    return bench


app.command()(bench_command(lambda *_: ()))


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
