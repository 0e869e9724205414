"""Draw the README's chart from the tables of docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
ENGINES = {"gpuferry": "#0b6bcb", "NIXL": "#8c959f", "Mooncake": "#c9ced4"}
WORKLOADS = {
    "kv": "KV cache: 32,768 x 32 KiB",
    "fine": "32,768 x 4 KiB",
    "weights": "Weights: 16 GB",
    "bulk": "One piece of 1 GiB",
    "small": "One piece of 4 KiB",
}
#: A section of the page, and its panel's title and workloads.
PANELS = {
    "GPU to GPU": ("Between processes", ["kv", "fine", "weights", "bulk", "small"]),
    "Between two daemons": ("Over loopback TCP", ["kv", "fine", "weights", "bulk", "small"]),
}
SECONDS = {"s": 1, "ms": 1e-3, "us": 1e-6}


def figures(section: str, workload: str) -> list[str]:
    text = (DOCS / "benchmarks.md").read_text().partition(f"## {section}\n")[2]
    row: str = re.findall(rf"^\| `{workload}` \| (.*) \|$", text, re.MULTILINE)[0]
    return row.split(" | ")[: len(ENGINES)]


def speed(figure: str) -> float:
    number, unit = figure.split()
    return 1 / (float(number) * SECONDS[unit]) if unit in SECONDS else float(number)


def main() -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gpuferry", "font.size": 9})
    chart = Figure((8.5, 4.2), layout="constrained")
    for axes, (section, (title, workloads)) in zip(
        chart.subplots(1, 2), PANELS.items(), strict=True
    ):
        rows = [figures(section, workload) for workload in workloads]
        for column, (engine, colour) in enumerate(ENGINES.items()):
            places = [4 * position + column for position in range(len(rows))]
            shares = [speed(row[column]) / max(map(speed, row)) for row in rows]
            bars = axes.barh(places, shares, 0.9, color=colour, label=engine)
            axes.bar_label(bars, [row[column] for row in rows], padding=3)
        axes.set_yticks(range(1, 4 * len(rows), 4), [WORKLOADS[name] for name in workloads])
        axes.set(title=title, xlim=(0, 1.4), ylim=(19, -1), xticks=[], frame_on=False)
        axes.tick_params(length=0)
    chart.legend(
        *axes.get_legend_handles_labels(), loc="outside lower right", ncols=3, frameon=False
    )
    chart.suptitle("GPU to GPU on an idle H100. A longer bar is faster")
    chart.savefig(DOCS / "benchmarks.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
