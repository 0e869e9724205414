"""Run workloads on engines with progress shown, and print a table or JSON."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from gpuferry._memory.allocations import gpu_named
from gpuferry._shared.gpu import driver
from gpuferry.bench.engine import Engine
from gpuferry.bench.far import FarReceiver
from gpuferry.bench.measure import IN_FLIGHT, Setup, measure, measure_bare, near_receiver
from gpuferry.bench.workloads import Workload
from gpuferry.errors import Error, LimitExceeded


def run(
    engines: Sequence[Engine],
    workloads: Sequence[Workload],
    setup: Setup,
    as_json: bool,
    far: FarReceiver | None = None,
) -> bool:
    """Measure each workload on each engine, and print the results.

    Returns whether every workload that fitted in memory ran, with every byte right.
    """
    there = f"{far.call('device')!r} of another machine" if far else hardware(setup.destination)
    ends = [hardware(setup.source), there]
    rows: list[dict[str, Any]] = []
    problems: list[str] = []
    good = True
    errors = Console(stderr=True, markup=False, highlight=False)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task("starting", total=len(engines) * len(workloads))
        for workload in workloads:
            bare = 0.0
            for engine in engines:
                label = f"{workload.name} on {engine.name}"

                def report(stage: str, label: str = label) -> None:
                    progress.update(task, description=f"{label}: {stage}")

                try:
                    report("bare copy")
                    bare = bare or measure_bare(workload, setup)
                    result = measure(
                        engine, workload, setup, report, far.start if far else near_receiver
                    )
                except Error as error:
                    problems.append(f"{label} did not run: {error}")
                    good &= isinstance(error, LimitExceeded)
                else:
                    rows.append({**asdict(result), "bare_copy_seconds": bare})
                    good &= not result.wrong_bytes
                    # Print each result at once, so that a run that is cut short still shows it.
                    errors.print(
                        f"{label}: {duration(result.median_seconds)}, bare copy {duration(bare)}, "
                        f"{result.wrong_bytes} wrong bytes",
                        soft_wrap=True,
                    )
                progress.advance(task)
    if as_json:
        found = {"hardware": ends, **asdict(setup), "results": rows, "not_run": problems}
        print(json.dumps(found, indent=2))
    else:
        _print_table(" to ".join(ends), rows, problems)
    return good and bool(rows)


def hardware(device: str) -> str:
    gpu = gpu_named(device)
    if gpu is None:
        return f"host memory ({len(os.sched_getaffinity(0))} cores)"
    return driver.load().gpus[gpu].name


def duration(seconds: float) -> str:
    for unit, size in ("s", 1), ("ms", 1e-3):
        if seconds >= 0.9995 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds / 1e-6:.3g} us"


def _print_table(title: str, rows: list[dict[str, Any]], problems: list[str]) -> None:
    table = Table("workload", "engine", title=title, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    for heading in "median", "p90", "GB/s", "bare", "register", "path", "bytes":
        table.add_column(heading, justify="right")
    notes = []
    for row in rows:
        table.add_row(
            row["workload"],
            row["engine"],
            duration(row["median_seconds"]),
            duration(row["p90_seconds"]),
            f"{row['nbytes'] / row['median_seconds'] / 1e9:.2f}",
            duration(row["bare_copy_seconds"]),
            duration(row["register_seconds"]),
            row["path"],
            f"{row['wrong_bytes']} WRONG" if row["wrong_bytes"] else "right",
        )
        if rate := row["per_second"]:
            notes.append(f"small on {row['engine']}, {IN_FLIGHT} in flight: {rate:,.0f} a second")
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 120
    console.print(table, *notes, *problems, sep="\n")
