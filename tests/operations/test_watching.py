"""Logs, and the commands with which an operator looks at a daemon."""

import json
import os
import pty
import subprocess
import sys
import urllib.error
import urllib.request

import pytest
from typer.testing import CliRunner

import gpuferry
from gpuferry import embedding
from gpuferry.cli.main import app
from tests.conftest import GPUS, checked_daemon
from tests.support.hardware import STANDIN, busy_stream
from tests.support.nodes import free_address
from tests.support.processes import await_log, eventually, metric

NASTY = "[red]x[bold]\x1b[2J\n\u202eé"
SPELT = r"[red]x[bold]\x1b[2J\n\u202eé"


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "200"})


def named(name, target, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "argv", [name])
        return gpuferry.connect(target)


def test_logs_are_json_off_a_terminal_and_hold_no_token(monkeypatch):
    with checked_daemon(log_format="auto") as daemon, daemon.connect() as ferry:
        token = ferry.allocate(4).share()
        for name in NASTY, token:
            named(name, daemon.run_dir, monkeypatch).close()
        await_log(daemon, "(a token)")
        records = [json.loads(line) for line in daemon.log().splitlines()]
        assert all({"time", "level", "logger", "message"} <= record.keys() for record in records)
        assert any(SPELT in record["message"] for record in records)
        assert token[-24:] not in daemon.log()


def test_logs_are_plain_lines_on_a_terminal(tmp_path_factory, monkeypatch):
    (screen, terminal), run_dir = pty.openpty(), tmp_path_factory.mktemp("run")
    with subprocess.Popen([*embedding.COMMAND, f"--run-dir={run_dir}"], stderr=terminal) as daemon:
        named(NASTY, run_dir, monkeypatch).close()
        daemon.terminate()
    text = os.read(screen, 1 << 16).decode()
    assert f"INFO    serving {run_dir}" in text
    assert SPELT in text
    assert "\x1b" not in text


def test_the_table_of_clients_keeps_its_headings_whole_in_80_columns(daemon, ferry, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    command = [sys.executable, "-m", "gpuferry", "status", "--target", daemon.run_dir]
    words = subprocess.check_output(command, text=True).split()
    assert {"regions", "tokens", "leases", "running"} <= set(words)


def test_status_and_top(daemon, second_daemon, monkeypatch):
    with named(NASTY, daemon.run_dir, monkeypatch) as ferry, second_daemon.connect() as owner:
        token = (owned := owner.allocate(5000)).share()
        ferry.get(ferry.open(token), ferry.allocate(5000)).wait()
        table = run("status", "--target", daemon.run_dir).stdout
        (row,) = (line for line in table.splitlines() if SPELT in line)
        assert row.split()[-5:] == ["5.0", "kB", "0", "bytes", "-"]
        assert second_daemon.address in table
        assert token not in table
        status = json.loads(run("status", "--json", "--target", daemon.run_dir).stdout)
        assert {it["name"].rpartition("[")[0]: it["moved_bytes"] for it in status["clients"]}[
            NASTY
        ] == "5000"
        live = run("top", "--target", daemon.run_dir, "--interval=0.1", "--count=2").stdout
        (row,) = (line for line in live.splitlines() if SPELT in line)
        assert row.split()[-5:-3] == ["0", "bytes/s"]
        owned.close()


def findings(*arguments):
    result = run("doctor", "--json", *arguments)
    found = json.loads(result.stdout)["findings"]
    assert all(bool(it["cost"]) == bool(it["fix"]) for it in found)
    assert result.exit_code == any(it["broken"] for it in found)
    return {it["subject"]: it for it in sorted(found, key=lambda it: bool(it["cost"]))}


def test_doctor_checks_the_node_and_a_link(daemon, second_daemon):
    found = findings("--target", daemon.run_dir, "--peer", second_daemon.address)
    assert {
        "sockets",
        "driver",
        "GPUs",
        "peer access",
        "dma-buf",
        "pyverbs",
        "memlock",
    } < found.keys()
    assert not any(it["broken"] for it in found.values())
    assert not found["link"]["cost"]
    assert "rdma is not in --transports" in found["rails"]["detail"]
    if STANDIN:
        assert found["peer access"]["detail"] == "none between 0 and 2, 1 and 2"
    for peer, cause in (free_address(), "nothing listens"), ("nonsense", "not HOST:PORT"):
        link = findings(f"--target=grpc+unix://{daemon.run_dir}/grpc.sock", "--peer", peer)["link"]
        assert link["broken"]
        assert cause in link["detail"]
    assert "Fix: " in run("doctor", "--target", daemon.run_dir).stdout


def test_doctor_finds_no_daemon_an_open_directory_and_a_hidden_gpu(tmp_path_factory, monkeypatch):
    run_dir = tmp_path_factory.mktemp("run")
    found = findings("--target", run_dir)
    assert found["sockets"]["broken"]
    assert "memlock" in found
    assert "no daemon" in run("status", "--target", run_dir).output
    run_dir.chmod(0o777)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0" if len(GPUS) > 1 else "")
    with checked_daemon(run_dir=run_dir):
        found = findings("--target", run_dir)
    assert "chmod o-w" in found["sockets"]["fix"]
    assert "the daemon does not" in found["GPUs"]["detail"]


def test_a_full_daemon_can_still_be_looked_at():
    with checked_daemon(max_clients=2) as daemon, daemon.connect():
        eventually(lambda: metric(daemon, "gpuferry_clients") == 1)
        with daemon.connect():
            assert run("status", "--target", daemon.run_dir).exit_code == 0
            assert "Raise that setting" in findings("--target", daemon.run_dir)["sockets"]["fix"]


def test_sigterm_fails_readiness_drains_and_releases_everything():
    with checked_daemon(drain_timeout=30) as daemon, daemon.connect() as ferry:
        region = ferry.allocate((2, 4), device="cuda:0")
        with busy_stream() as (stream, finish):
            transfer = ferry.put(region[0], region[1], stream=stream)
            ferry.status()
            daemon._process.terminate()
            eventually(lambda: metric(daemon, "gpuferry_draining"))
            with pytest.raises(urllib.error.HTTPError, match="503"):
                urllib.request.urlopen(daemon.metrics_url.replace("metrics", "readyz"))
            urllib.request.urlopen(daemon.metrics_url.replace("metrics", "healthz")).close()
            assert "draining" in run("status", "--target", daemon.run_dir).stdout
            for attempt in daemon.connect, lambda: ferry.allocate(4):
                with pytest.raises(gpuferry.Unavailable, match="shutting down"):
                    attempt()
            finish()
        assert transfer.wait().nbytes == 4
        assert daemon._process.wait(10) == 0
        assert os.listdir(daemon.run_dir) == ["daemon.lock"]
        assert "ended: the daemon has shut down" in daemon.log()
