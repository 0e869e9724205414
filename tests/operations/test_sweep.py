"""The benchmark's sweep runs, and would notice a wrong byte. Nothing here depends on speed."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
ENGINES = ["gpuferry", "prepared", "unordered"]


def test_the_sweep_times_and_verifies_each_cell(tmp_path):
    cells = ["1x4KiB", "1x1MiB", "8x32KiB", "8x32KiB-idle", "128x4KiB"]
    options = "--device=cpu", "--shrink=256", "--budget=0.01", f"--engines={','.join(ENGINES)}"
    command = [sys.executable, BENCHMARKS / "sweep.py", *cells, *options]
    table = subprocess.check_output([*command, f"--json={tmp_path}/sweep.json"], text=True)
    results = json.loads((tmp_path / "sweep.json").read_text())["results"]
    assert [(it["engine"], it["cell"], it["wrong_bytes"]) for it in results] == [
        (engine, cell, 0) for cell in cells for engine in ENGINES
    ]
    assert "few 8x32KiB-idle" in table


def test_the_receiver_finds_missing_and_stray_bytes(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    from bare_engine import Bare
    from sweep_cells import Cell
    from sweep_ends import BothEnds

    ends, cell = BothEnds(Bare(), 1 << 20, "cpu"), Cell(1, 4096)
    ends.connect(4096, ends.offer(4096))
    ends.warm_up(cell, 0)
    ends.clear()
    _, origins = ends.time(cell, 0)
    assert ends.wrong_bytes(origins) == 0
    assert ends.wrong_bytes(np.full_like(origins, -1)) > 4000
    ends.clear()
    assert ends.wrong_bytes(origins) > 4000
