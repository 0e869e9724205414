"""A disk that stalls delays only its own transfers, and a terminal shows how far they are."""

import os
import pty
import select
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import gpuferry
from tests.conftest import checked_daemon
from tests.support.processes import child, eventually


@pytest.fixture
def daemon(monkeypatch):
    command = [sys.executable, "-m", "tests.support.slow_disk"]
    monkeypatch.setattr(gpuferry.embedding, "COMMAND", command)
    with checked_daemon() as running:
        yield running


@pytest.fixture
def files(tmp_path):
    for name in "slow", "quick":
        save_file({"w": np.ones(40 << 20, "uint8")}, tmp_path / name)
    (stall := tmp_path / "slow.stalled").touch()
    return tmp_path / "slow", tmp_path / "quick", stall


def test_other_transfers_go_on(ferry, files, device):
    slow, quick = map(ferry.open_checkpoint, files[:2])
    stalled = [ferry.put(slow, ferry.allocate_like(slow, device)) for _ in range(6)]
    ferry.put(quick, loaded := ferry.allocate_like(quick, device)).wait(30)
    assert loaded.read("w", 0, 4) == b"\1" * 4
    assert not any(it.done() for it in stalled)
    assert "a disk" in ferry.transfers(states="running").transfers[0].waiting_for
    files[2].unlink()
    assert [it.wait().nbytes for it in stalled] == [40 << 20] * 6


def test_a_transfer_that_times_out_is_quiet_although_its_reads_go_on(ferry, files):
    loaded = ferry.allocate_like(slow := ferry.open_checkpoint(files[0]))
    with pytest.raises(gpuferry.DeadlineExceeded, match="a disk on this node"):
        ferry.put(slow, loaded, timeout=0.3).wait(10)
    files[2].unlink()
    assert slow.read("w", 0, 1) == b"\1"
    slow.close()
    assert not loaded.arrays()["w"].any()


def load(run_dir, path, terminal):
    sys.stderr = open(terminal, "w")  # noqa: SIM115
    with gpuferry.connect(run_dir) as ferry:
        checkpoint = ferry.open_checkpoint(path)
        ferry.put(checkpoint, ferry.allocate_like(checkpoint)).wait()
        print("loaded", file=sys.stderr, flush=True)


def test_a_terminal_shows_a_long_load(daemon, files):
    screen, terminal = pty.openpty()
    shown = bytearray()

    def shows(text):
        if select.select([screen], [], [], 0)[0]:
            shown.extend(os.read(screen, 1 << 16))
        return text in shown

    arguments = daemon.run_dir, str(files[0]), os.ttyname(terminal)
    with child(load, *arguments, env={"TERM": "xterm", "COLUMNS": "100"}):
        eventually(lambda: shows(b"0.0/41.9 MB"), 30)
        files[2].unlink()
        eventually(lambda: shows(b"loaded"))
    assert shown.rindex(b"\x1b[?25h") < shown.index(b"loaded")  # The cursor is back by then.
    os.close(screen)
    os.close(terminal)


def test_a_log_gets_no_progress_bar(daemon, files, tmp_path):
    with child(load, daemon.run_dir, str(files[0]), str(tmp_path / "log")) as process:
        with daemon.connect() as ferry:
            eventually(
                lambda: any(it.waited + it.moving > 2 for it in ferry.transfers().transfers), 30
            )
        files[2].unlink()
        process.wait()
    assert (tmp_path / "log").read_text() == "loaded\n"
