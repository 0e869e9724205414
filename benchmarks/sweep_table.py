"""Print a sweep as a table, with gpuferry's ratio to the best peer: `sweep_table.py FILE...`."""

import json
import sys
from pathlib import Path
from typing import Any

from sweep_pair import ENGINES, PEERS

from gpuferry.bench.report import duration


def _comparison(seconds: dict[str, float]) -> tuple[list[str], list[str]]:
    """One cell's ratios to the best peer, and remarks on it."""
    best = min((name for name in PEERS if name in seconds), key=seconds.__getitem__, default=None)
    ratios, remarks = [], []
    for ours, word in ("gpuferry", "fresh"), ("prepared", "prepared"):
        if best is None or ours not in seconds:
            ratios.append("-")
            continue
        ratios.append(f"{seconds[ours] / seconds[best]:#.3g}".rstrip("."))
        if seconds[ours] > seconds[best]:
            remark = f"{word} +{duration(seconds[ours] - seconds[best])}"
            if ours == "prepared" and "bare" in seconds:
                remark += f" ({seconds[ours] / seconds['bare']:.2f}x bare)"
            remarks.append(remark)
    if remarks:
        remarks[0] = f"SLOWER than {best}: {remarks[0]}"
    if {"encrypted", "gpuferry"} <= seconds.keys():
        remarks.append(f"encrypted at {seconds['gpuferry'] / seconds['encrypted']:.0%} of clear")
    return ratios, remarks


def table(sweep: dict[str, Any]) -> str:
    cells: dict[tuple[bool, int, int, int], list[dict[str, Any]]] = {}
    for result in sweep["results"]:
        # Keep each curve together: one piece, then each size of many pieces, then after idleness.
        order = result["idle"], result["pieces"] > 1, result["piece_bytes"], result["pieces"]
        cells.setdefault(order, []).append(result)
    engines = [name for name in ENGINES if any(it["engine"] == name for it in sweep["results"])]
    rows = [["cell", *engines, "fresh/peer", "prep/peer", ""]]
    for _, results in sorted(cells.items()):
        seconds = {result["engine"]: result["median_seconds"] for result in results}
        ratios, remarks = _comparison(seconds)
        remarks += [f"WRONG BYTES from {it['engine']}" for it in results if it["wrong_bytes"]]
        label = f"{results[0]['name'].removesuffix('-idle')} {results[0]['cell']}".strip()
        times = [duration(seconds[name]) if name in seconds else "-" for name in engines]
        rows.append([label, *times, *ratios, ", ".join(remarks)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths[-1] = 0
    lines = [" ".join(map(str.rjust, row, widths)).rstrip() for row in rows]
    title = f"{sweep['hardware']}, {sweep['mode']}{', beside a GEMM' if sweep['gemm'] else ''}"
    return "\n".join([title, *lines, *sweep["problems"]])


if __name__ == "__main__":
    for path in sys.argv[1:]:
        print(table(json.loads(Path(path).read_text())))
