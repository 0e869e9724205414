"""Sweep bytes and pieces on gpuferry and its peers, back to back and after idleness."""

import importlib.metadata
import json
import platform
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from subprocess import CalledProcessError
from typing import Annotated, Any

import prototype_engine
import typer
from gemm import Gemm
from sweep_cells import CELLS, MEMORY, NAMED, Cell, matching
from sweep_pair import ENGINES, PEERS, SweepPair
from sweep_table import table

import gpuferry
from gpuferry.bench.report import hardware

_PACKAGES = "gpuferry", "torch", "nixl", "mooncake-transfer-engine-cuda13", "numpy", "cuda-bindings"
#: Times after idleness drift the most, and a round has only a few of them. On one or two pieces,
#: the engines differ by less than two rounds of one engine do.
_ROUNDS, _IDLE_ROUNDS, _CLOSE_ROUNDS = 5, 11, 15
#: If a transfer takes longer than this, a peer has only one round, and any other engine `_ROUNDS`.
_SLOW_SECONDS = 0.02


def _default_engines(tcp: bool, device: str) -> list[str]:
    """Those that suit the mode and are installed."""
    wanted = {
        "encrypted": tcp,
        "prototype": device == "cuda:0",
        "bare": not tcp,
        "PyTorch": not tcp and device != "cpu",
        "NIXL": find_spec("nixl"),
        "Mooncake": find_spec("mooncake"),
    }
    return [name for name in ENGINES if wanted.get(name, True)]


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    with suppress(OSError):
        versions["driver"] = Path("/sys/module/nvidia/version").read_text().strip()
    return versions


def _measure(
    pairs: dict[str, SweepPair], cell: Cell, budget: float, timeout: float
) -> Iterator[dict[str, Any] | str]:
    """Yield each engine's result on a cell, or a sentence on what went wrong.

    A shared machine's speed drifts, so the engines take turns, and each counts its middle round.
    """
    rounds: dict[str, list[dict[str, Any]]] = {name: [] for name in pairs}
    for _ in range(_IDLE_ROUNDS if cell.idle else _CLOSE_ROUNDS if cell.pieces <= 2 else _ROUNDS):
        for name, done in list(rounds.items()):
            enough = len(done) >= (1 if name in PEERS else _ROUNDS)
            if enough and done[0]["median_seconds"] > _SLOW_SECONDS:
                continue
            try:
                done.append(pairs[name].measure(cell, budget / _ROUNDS, timeout))
            except gpuferry.Error as error:
                del rounds[name]
                if isinstance(error, gpuferry.Unavailable):  # A process has died or is stuck.
                    pairs[name].close()
                yield f"{name}: {'stopped at ' * pairs[name].closed}{cell.label}: {error}"
    for name, done in rounds.items():
        middle = sorted(done, key=lambda figures: figures["median_seconds"])[len(done) // 2]
        totals = {key: sum(figures[key] for figures in done) for key in ("repeats", "wrong_bytes")}
        yield {
            "engine": name,
            "cell": cell.label,
            "name": cell.name,
            **asdict(cell),
            **middle,
            **totals,
        }


def _chosen_cells(patterns: list[str] | None, nbytes: int) -> list[Cell]:
    try:
        cells = matching(patterns) if patterns else CELLS
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    if not (cells := [cell for cell in cells if 2 * cell.nbytes <= nbytes]):
        raise typer.BadParameter("--shrink leaves no room for any of these cells")
    return cells


def main(
    cells: Annotated[
        list[str] | None,
        typer.Argument(help="Names, labels or patterns: few, 8x4KiB, '*-idle', named."),
    ] = None,
    engines: Annotated[
        str, typer.Option(help=f"Some of {','.join(ENGINES)}.", show_default="all that can run")
    ] = "",
    tcp: Annotated[bool, typer.Option("--tcp", help="Between two daemons on loopback.")] = False,
    gemm: Annotated[bool, typer.Option("--gemm", help="Beside a GEMM in another process.")] = False,
    device: str = "cuda:0",
    shrink: Annotated[
        int,
        typer.Option(
            min=1, help="Divide the memory by this power of two, and omit what no longer fits."
        ),
    ] = 1,
    budget: Annotated[float, typer.Option(min=0, help="Seconds of timing for a cell.")] = 0.1,
    timeout: Annotated[
        float, typer.Option(min=0, help="Give up on an engine whose step overruns by this long.")
    ] = 15,
    output: Annotated[Path | None, typer.Option("--json", help="Rewritten at each cell.")] = None,
) -> None:
    """Exits with 1 if an engine failed, or a byte was wrong."""
    names = list(dict.fromkeys(engines.split(","))) if engines else _default_engines(tcp, device)
    if unknown := set(names) - set(ENGINES):
        raise typer.BadParameter(f"--engines: {min(unknown)!r} is not one of {', '.join(ENGINES)}")
    if "encrypted" in names and not tcp:
        raise typer.BadParameter("--engines: encrypted needs --tcp")
    if shrink.bit_count() != 1:
        raise typer.BadParameter("--shrink must be a power of two")
    chosen = _chosen_cells(cells, MEMORY // shrink)
    plan = dict.fromkeys(names, chosen)
    if not engines and tcp:
        # Unless it is asked for by name, encryption is measured only on `bulk`.
        plan["encrypted"] = [cell for cell in chosen if cell == NAMED["bulk"]]
    if "prototype" in plan:
        plan["prototype"] = [cell for cell in chosen if prototype_engine.can_move(cell, tcp)]
    sweep: dict[str, Any] = {
        "hardware": hardware(device),
        "versions": _versions(),
        "mode": "loopback TCP" if tcp else "one node",
        "gemm": gemm,
        "memory_bytes": MEMORY // shrink,
        "results": [],
        "problems": [],
    }
    if output:
        output.parent.mkdir(parents=True, exist_ok=True)

    began = time.monotonic()
    with ExitStack() as stack:
        pairs = {
            name: stack.enter_context(closing(SweepPair(name, tcp, device, MEMORY // shrink)))
            for name in plan
            if plan[name]
        }
        # Starting processes is the main cost, so all start together, and before any timing.
        threads = stack.enter_context(ThreadPoolExecutor(len(pairs)))
        set_ups = {name: threads.submit(pair.set_up) for name, pair in pairs.items()}
        if gemm:
            stack.enter_context(stack.enter_context(Gemm()).running())
        wait(set_ups.values())
        print(f"{time.monotonic() - began:.0f} s: set up", file=sys.stderr)
        for name, pair in pairs.items():
            try:
                set_ups[name].result()
                pair.start()
            except (gpuferry.Error, OSError, CalledProcessError) as error:
                sweep["problems"].append(f"{name}: stopped at starting: {error}")
                pair.close()
        for cell in chosen:
            able = {name: it for name, it in pairs.items() if cell in plan[name] and not it.closed}
            for result in _measure(able, cell, budget, timeout):
                sweep["problems" if isinstance(result, str) else "results"].append(result)
            if output:
                output.write_text(json.dumps(sweep, indent=1) + "\n")
            print(f"{time.monotonic() - began:.0f} s: {cell.label}", file=sys.stderr)
        for name, pair in pairs.items():
            pair.close()
            sweep["problems"] += [f"{name}: {it}" for it in pair.tracebacks]
        if output:
            output.write_text(json.dumps(sweep, indent=1) + "\n")
        print(table(sweep), flush=True)
    if sweep["problems"] or any(result["wrong_bytes"] for result in sweep["results"]):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
