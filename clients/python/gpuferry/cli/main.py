"""The `gpuferry` command line."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated

import rich
import typer
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message

from gpuferry import __version__
from gpuferry._shared.gpu import driver
from gpuferry._shared.target import typed_path
from gpuferry._shared.text import printable
from gpuferry.bench import far, report
from gpuferry.bench.engine import Engine, Ferry
from gpuferry.bench.fabric.check import Check
from gpuferry.bench.fabric.node import Node
from gpuferry.bench.measure import Setup
from gpuferry.bench.workloads import WORKLOADS
from gpuferry.blocking import connect
from gpuferry.cli import check_fabric as fabric
from gpuferry.cli import doctor as checks
from gpuferry.cli import regions as listing
from gpuferry.cli import status as state
from gpuferry.cli import transfers as history
from gpuferry.cli.demo import demo as run_demo
from gpuferry.embedding import embedded
from gpuferry.errors import Error, InvalidRequest, Unsupported
from gpuferry.v1.ferry_pb2 import DiagnoseResponse

app = typer.Typer(
    help="Move bytes between processes' GPU and host memory.",
    no_args_is_help=True,
    add_completion=False,
)


def _path(text: str | None) -> str | None:
    try:
        return text and typed_path(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"gpuferry {__version__}")
        raise typer.Exit


Device = Annotated[
    str | None, typer.Option(help="cpu or cuda:N.", show_default="the first GPU, else cpu")
]
Target = Annotated[
    str | None,
    typer.Option(
        "--target",
        "--run-dir",
        callback=_path,
        help="A daemon's run directory.",
        show_default="$GPUFERRY_RUN_DIR, /run/gpuferry, /tmp/gpuferry-UID",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]
TwoDaemons = Annotated[
    bool, typer.Option("--two-daemons", help="Go between two private daemons, over loopback TCP.")
]


@app.callback()
def before_any_command(
    context: typer.Context,
    run_dir: Annotated[
        str | None,
        typer.Option(callback=_path, help="A daemon's run directory, for any command."),
    ] = None,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    if run_dir:
        os.environ["GPUFERRY_RUN_DIR"] = run_dir
        # The variable alone would leave the benchmark on a private daemon.
        context.default_map = {"bench": {"target": run_dir}}


@app.command()
def demo(device: Device = None, two_daemons: TwoDaemons = False) -> None:
    """Hand a KV cache from one process to another through a private daemon, and verify it."""
    with _explained():
        raise typer.Exit(not run_demo(device or _best_device(), 1 + two_daemons))


def bench_command(peers: Callable[[Ferry, Setup, bool], Sequence[Engine]]) -> Callable[..., None]:
    """Make the `bench` command. `peers` returns any other engines to measure beside gpuferry."""

    def bench(
        workloads: Annotated[
            list[str] | None, typer.Argument(help=f"Some of {', '.join(WORKLOADS)}.")
        ] = None,
        source: Device = None,
        destination: Device = None,
        target: Annotated[
            str | None,
            typer.Option(
                "--target",
                "--run-dir",
                callback=_path,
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
        json: Json = False,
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
            ours = Ferry(target, there)
            engines = [ours, *(() if other else peers(ours, setup, two_daemons))]
            raise typer.Exit(not report.run(engines, chosen, setup, json, other))

    return bench


app.command()(bench_command(lambda *_: ()))


@app.command()
def status(target: Target = None, json: Json = False) -> None:
    """Show a running daemon's GPUs, tenants, clients, NICs and links."""
    with _explained():
        now = state.fetch(target)
    if json:
        typer.echo(_as_json(now))
    else:
        rich.print(state.shown(now))


@app.command()
def top(
    target: Target = None,
    interval: Annotated[float, typer.Option(min=0.05, max=3600, help="Seconds.")] = 1,
    count: Annotated[int | None, typer.Option(min=1, help="Stop after so many updates.")] = None,
) -> None:
    """The same, live, with rates. Ctrl-C ends it."""
    with _explained(), suppress(KeyboardInterrupt):
        state.top(target, interval, count)


@app.command()
def transfers(
    target: Target = None,
    json: Json = False,
    state: Annotated[
        list[str] | None,
        typer.Option(help="running, done, failed, refused or slow. Repeat it for several."),
    ] = None,
    number: Annotated[str, typer.Option("--id", help="The same on both nodes.")] = "",
    client: Annotated[str, typer.Option(help="Text in the client's name.")] = "",
    label: Annotated[str, typer.Option(help="Text in the label.")] = "",
    peer: Annotated[str, typer.Option(help="Text in the other node's address.")] = "",
    tenant: Annotated[str, typer.Option(help="A tenant's name.")] = "",
    limit: Annotated[int, typer.Option(min=1, max=4096, help="List at most so many.")] = 100,
) -> None:
    """List running and recent transfers, with those that other nodes have started."""
    texts = {"id": number, "client": client, "label": label, "peer": peer, "tenant": tenant}
    with _explained():
        listed = history.fetch(target, texts, state or [], limit)
    if json:
        typer.echo(_as_json(listed))
    else:
        rich.print(history.shown(listed))


@app.command()
def regions(target: Target = None, json: Json = False) -> None:
    """List the kept and the open regions, with their size, device, holders and age."""
    with _explained(), connect(target) as ferry:
        listed = ferry.regions()
    if json:
        typer.echo(_as_json(listed))
    else:
        rich.print(listing.shown(listed))


@app.command()
def drop(
    name: Annotated[str, typer.Argument(help="The name of a kept region.")], target: Target = None
) -> None:
    """End a kept region's name. Its memory goes with its last holder."""
    with _explained(), connect(target) as ferry:
        ferry.drop(name)


@app.command()
def doctor(
    target: Target = None,
    peer: Annotated[str, typer.Option(metavar="HOST:PORT", help="Test the link to it too.")] = "",
    json: Json = False,
) -> None:
    """Check this node, and say what each problem costs and how to fix it. Fails if one is fatal."""
    with _explained():
        findings = checks.examine(target, peer)
    if json:
        typer.echo(_as_json(DiagnoseResponse(findings=findings)))
    else:
        rich.print(checks.shown(findings))
    raise typer.Exit(any(finding.broken for finding in findings))


@app.command()
def check_fabric(
    token: Annotated[str, typer.Argument(help="What --serve has printed on the other node.")] = "",
    serve: Annotated[
        bool, typer.Option("--serve", help="Be the other node, and print a token.")
    ] = False,
    target: Target = None,
    report: Annotated[
        str, typer.Option(callback=_path, help="The file to write.")
    ] = "gpuferry-report.json",
    mebibytes: Annotated[int, typer.Option(min=1, max=65_536, help="In each transfer.")] = 512,
    perftest_port: Annotated[
        int, typer.Option(min=1, max=65_535, help="The TCP port for ib_write_bw on the other node.")
    ] = 18_515,
) -> None:
    """Test every rail and GPU pair between two nodes, beside ib_write_bw, and write a report."""
    with _explained():
        if serve == bool(token):
            raise InvalidRequest("use --serve on one node, and give its token on the other")
        with connect(target) as ferry:
            if serve:
                Node(ferry).serve(lambda token: print(token, flush=True))
            passed = fabric.run(Check(ferry, token, mebibytes, perftest_port), report)
    raise typer.Exit(not passed)


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(help="The program and its arguments, after --.")],
    nixl: Annotated[
        bool, typer.Option("--nixl", help="Make `import nixl` give our adapter.")
    ] = False,
) -> None:
    """Run a program, and its children, on gpuferry. Their Python must have gpuferry installed."""
    with _explained():
        if not nixl:
            raise InvalidRequest("say what gpuferry is to stand in for: --nixl")
        shadow = Path(__file__).parents[1] / "nixl" / "shadow"
        paths = filter(None, (str(shadow), os.environ.get("PYTHONPATH")))
        try:
            os.execvpe(command[0], command, {**os.environ, "PYTHONPATH": os.pathsep.join(paths)})
        except OSError as error:
            raise InvalidRequest(f"cannot run {command[0]!r}: {error.strerror}") from None


def _as_json(message: Message) -> str:
    return MessageToJson(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )


def _best_device() -> str:
    try:
        return "cuda:0" if driver.load().gpus else "cpu"
    except Unsupported:
        return "cpu"


@contextmanager
def _explained() -> Iterator[None]:
    """Turn an expected error into a message and exit status 1, with no traceback."""
    try:
        yield
    except (Error, TimeoutError) as error:
        typer.echo("\n".join(map(printable, f"gpuferry: {error}".split("\n"))), err=True)
        raise typer.Exit(1) from None
