"""Draw the sweeps in docs/sweep/ as the curves of docs/benchmarks.svg.

Usage: chart.py [FOLDER_OF_SWEEPS [IMAGE]]
"""

import hashlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

DOCS = Path(__file__).parent.parent / "docs"
# The background is transparent, so every colour is a middle tone that shows on white and on black.
TEXT = "#768390"
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "gpuferry",
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.markersize": 3.5,
    "lines.linewidth": 1.2,
    "grid.alpha": 0.25,
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "grid.color"), TEXT),
    **dict.fromkeys(("xtick.color", "ytick.color"), TEXT),
}
OURS = {"color": "#2f81f7", "marker": "o", "linewidth": 1.5}
CURVES: dict[str, dict[str, Any]] = {
    "gpuferry": {**OURS, "label": "gpuferry"},
    "prepared": {**OURS, "label": "gpuferry, prepared", "dashes": (3, 1.5), "marker": "x"},
    # Hollow and larger, since on one piece Mooncake's curve lies on top of it.
    "PyTorch": {"label": "PyTorch", "color": "#e5602b", "marker": "s", "mfc": "none", "ms": 6},
    "NIXL": {"label": "NIXL", "color": "#2da44e", "marker": "^"},
    "Mooncake": {"label": "Mooncake", "color": "#b562d6", "marker": "D"},
    "bare": {"label": "bare copy", "color": TEXT, "dashes": (1, 1.5), "marker": "_"},
}
TIMES = {1e-6: "1 us", 1e-5: "10 us", 1e-4: "100 us", 1e-3: "1 ms", 0.01: "10 ms", 0.1: "100 ms"}
TIMES |= {1: "1 s", 10: "10 s"}
COUNTS = {1: "1", 8: "8", 128: "128", 2048: "2,048", 32_768: "32,768"}

Result = dict[str, Any]


class Panel(NamedTuple):
    """One column of the chart."""

    title: str
    shows: Callable[[Result], bool]
    #: The field of a result that goes along the horizontal axis.
    across: str
    ticks: dict[int, str]
    #: False if its cases differ in more than that field, so that a line would mean nothing.
    joined: bool = True


PANELS = [
    Panel(
        "One piece, by size",
        lambda it: not it["idle"] and it["pieces"] == 1,
        "piece_bytes",
        {1 << 12: "4 KiB", 1 << 18: "256 KiB", 1 << 24: "16 MiB", 1 << 30: "1 GiB"},
    ),
    Panel(
        "Pieces of 4 KiB, by count",
        lambda it: not it["idle"] and it["piece_bytes"] == 4 << 10,
        "pieces",
        COUNTS,
    ),
    Panel(
        "Pieces of 32 KiB, by count",
        lambda it: not it["idle"] and it["piece_bytes"] == 32 << 10,
        "pieces",
        COUNTS,
    ),
    Panel(
        "After 20 ms idle",
        lambda it: it["idle"],
        "pieces",
        {1: "1 x\n4 KiB", 8: "8 x\n32 KiB", 2048: "2,048 x\n32 KiB"},
        joined=False,
    ),
]


def draw_panel(axes: Any, panel: Panel, results: list[Result]) -> None:
    for engine, style in CURVES.items():
        points = sorted(
            (it[panel.across], it["median_seconds"])
            for it in results
            if it["engine"] == engine and panel.shows(it) and not it["wrong_bytes"]
        )
        if points:
            (line,) = axes.plot(*zip(*points, strict=True), **style)
            if not panel.joined:
                line.set_linestyle("none")
    axes.set(xscale="log", yscale="log", xlim=(min(panel.ticks) / 2, max(panel.ticks) * 2))
    axes.set_xticks(list(panel.ticks), list(panel.ticks.values()), fontsize=8)
    axes.set_yticks(list(TIMES), list(TIMES.values()))
    times = [it["median_seconds"] for it in results]
    axes.set_ylim(min(times) / 1.5, max(times) * 1.5)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_minor_locator(NullLocator())
    axes.grid()


def main(folder: str | Path = DOCS / "sweep", image: str | Path = DOCS / "benchmarks.svg") -> None:
    contents = [path.read_bytes() for path in sorted(Path(folder).glob("*.json"))]
    sweeps = sorted(map(json.loads, contents), key=lambda it: (it["gemm"], "TCP" in it["mode"]))
    matplotlib.rcParams.update(STYLE)
    chart = Figure((9.5, 0.8 + 2.5 * len(sweeps)), layout="constrained")
    rows = chart.subplots(
        len(sweeps), len(PANELS), sharey="row", squeeze=False, width_ratios=[3, 3, 3, 2.8]
    )
    for row, sweep in zip(rows, sweeps, strict=True):
        for axes, panel in zip(row, PANELS, strict=True):
            draw_panel(axes, panel, sweep["results"])
        mode = sweep["mode"][0].upper() + sweep["mode"][1:]
        row[0].set_ylabel(f"{mode}, beside a GEMM" if sweep["gemm"] else mode, fontweight="bold")
    for axes, panel in zip(rows[0], PANELS, strict=True):
        axes.set_title(panel.title)
    lines = {line.get_label(): line for row in rows for line in row[0].get_lines()}
    chart.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines), frameon=False)
    cards = " and ".join(sorted({sweep["hardware"] for sweep in sweeps}))
    chart.suptitle(f"Median time of one transfer on {cards}, on logarithmic axes. Lower is faster")
    # The digest lets a test tell, without matplotlib, whether the chart shows today's sweeps.
    digest = hashlib.sha256(b"".join(contents)).hexdigest()
    metadata = {"Date": None, "Creator": None, "Description": digest}
    chart.savefig(image, transparent=True, metadata=metadata)


if __name__ == "__main__":
    main(*sys.argv[1:])
