"""`gpuferry check-fabric`: run the check, write its report, and show a summary."""

import json
from dataclasses import asdict
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from gpuferry._shared.text import printable
from gpuferry.bench.fabric.check import Check, Report
from gpuferry.errors import InvalidRequest


def run(check: Check, path: str) -> bool:
    """Returns whether it has passed. The report is written however the check ends."""
    errors, report = Console(stderr=True, markup=False, highlight=False, emoji=False), check.report
    _write(report, path, unfinished=True)  # A path that will not do is refused before the wait.
    try:
        check.run(lambda step: errors.print(printable(step)))
    except BaseException as error:
        report.problems.append(f"the check was cut short: {error!r}")
        raise
    finally:
        _write(report, path, unfinished=False)
    _show(report, path)
    return not report.problems


def _write(report: Report, path: str, unfinished: bool) -> None:
    content = {"passed": not (unfinished or report.problems), **asdict(report)}
    try:
        Path(path).write_text(json.dumps(content, indent=2) + "\n")
    except OSError as error:
        raise InvalidRequest(f"--report: cannot write {path!r}: {error.strerror}") from None


def _speed(bytes_per_second: float | None) -> str:
    return f"{bytes_per_second / 1e9:.3g}" if bytes_per_second else ""


def _show(report: Report, path: str) -> None:
    rails = Table("port here", "port there", "works", "ib_write_bw GB/s", box=box.SIMPLE_HEAD)
    for rail in report.rails:
        cells = rail.here, rail.there, "NO" if rail.failure else "yes", _speed(rail.ib_write_bw)
        rails.add_row(*map(printable, cells))
    headings = "here", "there", "", "GB/s", "of ib_write_bw", "path", "ports here", "bytes"
    pairs = Table(*headings, box=box.SIMPLE_HEAD)
    for it in report.pairs:
        share = f"{it.bytes_per_second / it.ib_write_bw:.0%}" if it.ib_write_bw else ""
        verdict = "FAILED" if it.failure else "WRONG" if it.wrong_bytes else "right"
        row = it.here, it.there, it.direction, _speed(it.bytes_per_second), share, it.path
        pairs.add_row(*map(printable, (*row, " ".join(it.ports_here), verdict)))
    notes = [f"Not compared: {it.not_compared}" for it in report.rails if it.not_compared]
    notes += [f"Fell back: {it.reason}" for it in report.pairs if it.reason]
    for where, node in ("here", report.here), ("there", report.there):
        notes += [f"Doctor says {where}: {it['detail']}" for it in node["doctor"] if "cost" in it]
    notes += [f"Problem: {problem}" for problem in report.problems]
    notes.append(f"{'Failed' if report.problems else 'Passed'}. The report is in {path}.")
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    console.print(rails, pairs, *map(printable, dict.fromkeys(notes)), sep="\n")
