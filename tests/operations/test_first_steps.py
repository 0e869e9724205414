"""Settings as people type them, the commands' common flags, and the example for NumPy alone."""

import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import gpuferry
from gpuferryd.config import loading
from tests.conftest import checked_daemon


def python(*arguments, **env):
    command = sys.executable, *arguments
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, **env})


@pytest.fixture(params=["flag", "variable", "file"])
def load(request, tmp_path, monkeypatch):
    """Give one setting in each of the three ways."""

    def load(name, value):
        if request.param == "file":
            (tmp_path / "config").write_text(f"{name} = {json.dumps(value)}")
            return loading.load([f"--config={tmp_path}/config"])
        if request.param == "flag":
            return loading.load([f"--{name.replace('_', '-')}={value}"])
        monkeypatch.setenv(f"GPUFERRY_{name.upper()}", str(value))
        return loading.load([])

    monkeypatch.setenv("HOME", "/home/ada")
    return load


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("log_level", "DEBUG", "debug"),
        ("log_format", "Json", "json"),
        ("transports", "Local, TCP", ["local", "tcp"]),
        ("staging_bytes", "512MiB", 512 << 20),
        ("staging_bytes", "512Mi", 512 << 20),
        ("staging_bytes", "1.5 gb", 1_500_000_000),
        ("staging_bytes", "100_000_000", 100_000_000),
        ("rdma_min_piece", "4KiB", 4096),
        ("peer_timeout", "30s", 30),
        ("peer_timeout", "500MS", 0.5),
        ("peer_timeout", "2 min", 120),
        ("spin_seconds", "1e-3", 0.001),
        ("socket_mode", 640, "640"),
        ("socket_mode", "0660", "0660"),
        ("run_dir", "~/ferry", Path("/home/ada/ferry")),
    ],
)
def test_a_value_as_typed(load, name, typed, meant):
    assert getattr(load(name, typed), name) == meant


@pytest.mark.parametrize(
    ("name", "typed", "cause"),
    [
        ("staging_bytes", "1,5GB", "no size"),
        ("staging_bytes", "10s", "no size"),
        ("staging_bytes", "1MiB", "greater than or equal"),
        ("peer_timeout", "1m30s", "no time"),
        ("peer_timeout", "10MB", "no time"),
        ("peer_timeout", "1ms", "greater than or equal"),
        ("max_streams", "8k", "integer"),
        ("socket_mode", 680, "pattern"),
        ("run_dir", "/tmp/ferry\r", r"control character '\\r'"),
        ("tls_ca", "ca\t.pem", "control character"),
    ],
)
def test_a_value_that_cannot_be_read(load, name, typed, cause):
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        load(name, typed)


@pytest.mark.parametrize("text", ["socket_mode = 0o660", "owner_timeout = nan"])
def test_a_number_that_would_be_misread(tmp_path, text):
    (tmp_path / "config").write_text(text)
    with pytest.raises(ValueError, match=r"octal digits|finite"):
        loading.load([f"--config={tmp_path}/config"])


def test_a_daemon_and_its_tenant_obey_such_values(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("GPUFERRY_MAX_STREAMS", "")
    (home / "config").write_text(
        "log_level = 'INFO'\nsocket_mode = 600\n"
        "[tenants.a]\nrun_dir = '~/a'\nsocket_mode = 640.0\nmapped_bytes = '1MiB'"
    )
    with checked_daemon(config="~/config", run_dir="~/main", peer_timeout="5s"):
        for name, mode in ("main", 0o600), ("a", 0o640):
            assert stat.S_IMODE((home / name / "local.sock").stat().st_mode) == mode
        monkeypatch.setenv("GPUFERRY_RUN_DIR", "~/a")
        with (
            gpuferry.connect() as ferry,
            pytest.raises(gpuferry.LimitExceeded, match=r"tenants\.a\.mapped_bytes"),
        ):
            ferry.allocate(2 << 20)
    monkeypatch.setenv("GPUFERRY_RUN_DIR", "~/a\r")
    with pytest.raises(gpuferry.InvalidRequest, match="control character"):
        gpuferry.connect()


def test_empty_variables_are_unset(tmp_path, monkeypatch):
    (tmp_path / "config").write_text("max_streams = 3")
    flags = [f"--config={tmp_path}/config"]
    expected = loading.load(flags)
    for name in type(expected).model_fields:
        monkeypatch.setenv(f"GPUFERRY_{name.upper()}", "")
    assert loading.load(flags).model_dump() == expected.model_dump()


@pytest.mark.parametrize("name", ["listen", "api_listen", "metrics"])
def test_an_empty_variable_or_flag_closes_a_port_that_the_file_opens(name, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(f"{name} = '127.0.0.1:1'")
    flags = [f"--config={tmp_path}/config"]
    assert not getattr(loading.load([*flags, f"--{name.replace('_', '-')}="]), name)
    monkeypatch.setenv(f"GPUFERRY_{name.upper()}", "")
    assert not getattr(loading.load(flags), name)


def test_a_variable_like_no_setting_only_warns(monkeypatch):
    links = "SERVICE_HOST", "SERVICE_PORT_HTTP", "PORT", "PORT_7800_TCP", "PORT_7800_TCP_ADDR"
    names = ["VERSION", "HOME", "IMAGE", "TOKEN", *links, *(f"METRICS_{it}" for it in links)]
    for name in names:
        monkeypatch.setenv(f"GPUFERRY_{name}", "1")
    with checked_daemon() as daemon:
        (warning,) = (line for line in daemon.log().splitlines() if "ignored" in line)
    assert all(f"GPUFERRY_{name}" in warning for name in names)


@pytest.mark.parametrize(
    "name", ["LISTN", "RUNDIR", "PERES", "TLS_CERTIFICATE", "LISTEN_ADDRESS", "MAX_STREAM"]
)
def test_a_misspelt_variable_stops_the_start(name, monkeypatch):
    monkeypatch.setenv(f"GPUFERRY_{name}", "1")
    with pytest.raises(ValueError, match=f"GPUFERRY_{name}' is not a setting"):
        loading.load([])


@pytest.mark.parametrize("command", ["gpuferry", "gpuferryd"])
def test_the_version(command, daemon):
    done = python("-m", command, "--version", GPUFERRY_LISTN="1")
    assert (done.returncode, done.stdout) == (0, f"{command} {gpuferry.__version__}\n")
    with daemon.connect() as ferry:
        assert ferry.status().version == gpuferry.__version__


def test_run_dir_goes_before_a_command_or_after_it(daemon):
    home, name = os.path.split(daemon.run_dir)
    flag = f"--run-dir=~/{name}"
    for words in ("status", flag), (flag, "status"):
        assert f"pid {daemon.pid}" in python("-m", "gpuferry", *words, HOME=home).stdout
    refused = python("-m", "gpuferry", flag, "bench", "--two-daemons", HOME=home)
    assert "starts its own" in refused.stderr


def test_the_example_for_numpy_needs_no_framework(tmp_path):
    for name in "torch", "transformers", "cupy", "jax":
        (tmp_path / f"{name}.py").write_text("raise ModuleNotFoundError")
    path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    done = python(Path(__file__).parents[2] / "examples/numpy_only.py", PYTHONPATH=path)
    assert done.stdout.endswith("every byte is right\n"), done.stderr
