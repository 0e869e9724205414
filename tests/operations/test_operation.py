"""Settings, probes, metrics and logs."""

import os
import stat
import subprocess
import sys
import urllib.request

import pytest

import gpuferry
from gpuferry import embedding
from gpuferryd.config import loading
from tests.conftest import checked_daemon
from tests.support.hardware import Memory
from tests.support.processes import await_log, metric


def test_flags_win_over_variables_and_both_over_the_file(tmp_path, monkeypatch):
    config = tmp_path / "gpuferry.toml"
    config.write_text("max_streams = 3\r\nmax_events = 3\r\nmax_poll = 3\r\n", "utf-8-sig")
    monkeypatch.setenv("GPUFERRY_CONFIG", str(config))
    monkeypatch.setenv("GPUFERRY_MAX_EVENTS", "4")
    monkeypatch.setenv("GPUFERRY_MAX_POLL", "4")
    loaded = loading.load(["--max-poll", "5", "--no-mapping-cache"])
    assert (loaded.max_streams, loaded.max_events, loaded.max_poll) == (3, 4, 5)
    assert not loaded.mapping_cache


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max_stream = 3", "'max_stream' is not a setting; the nearest is max_streams"),
        ("max_streams = 'many'", "max_streams: .*integer.*'many'"),
        ("max_streams = 1", "max_streams: .*greater than or equal to 2"),
        ("log_level = 'warn'", "log_level: .*the nearest is warning"),
        ("transports = ['rmda']", "transports.0: .*the nearest is rdma"),
        ("[tenants.a]\nwieght = 3", "'tenants.a.wieght' is not a setting; the nearest is weight"),
        ("[tenants.a]\nweight = 0", "tenants.a.weight: .*greater"),
        ("[tenants.a]\nweight = 3", "tenants.a.run_dir: .*needs one"),
        ("[tenants.a]\nrun_dir = '/run/gpuferry/a'", "of tenant a lies within that of default"),
        ("[tenants.'A b']\nrun_dir = '/a'", "A b.*pattern"),
        ("max_clients = true", "max_clients: it is no switch"),
        ("[tenants.default]\nweight = true", "weight: it is no switch"),
        ("max_streams = ", "cannot be read as TOML"),
        ("metrics = 'localhost'", "metrics: .*not HOST:PORT"),
        ("api_listen = '0.0.0.0:1'", "mutual TLS, or pass --insecure"),
        ("listen = '0.0.0.0:1'", "listen is off loopback"),
        ("listen = '0.0.0.0:1'\ninsecure = true", "advertise must name"),
        ("peers = ['10.0.0.0/8']", "peers is off loopback"),
        ("peers = '127.0.0.1/8'", "peers.0: .*network"),
        ("encrypt_payloads = true", "needs tls_cert"),
        (f"tls_key = '{__file__}'", "needs all of"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, cause):
    (tmp_path / "config").write_text(text)
    with pytest.raises(ValueError, match=cause):
        loading.load([f"--config={tmp_path}/config"])


def test_a_misspelt_flag_or_variable_is_named_with_the_nearest(monkeypatch):
    monkeypatch.setenv("GPUFERRY_SERVICE_PORT", "80")  # Kubernetes sets such things.
    with pytest.raises(ValueError, match=r"'--max-stream' .* the nearest is --max-streams"):
        loading.load(["--max-stream", "3"])
    monkeypatch.setenv("GPUFERRY_LISTN", "127.0.0.1:1")
    with pytest.raises(ValueError, match=r"'GPUFERRY_LISTN' .* the nearest is GPUFERRY_LISTEN"):
        loading.load([])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    path = tmp_path / "gpuferry.toml"
    path.write_text("# café\r\n[tenants.a]\r\nrun_dir = '/a'\r\nweight = 3\r\n", encoding)
    assert loading.load([f"--config={path}"]).tenants["a"].weight == 3
    path.write_text("run_dir = '/café'", encoding)
    if encoding == "cp1252":
        with pytest.raises(ValueError, match="run_dir is not UTF-8"):
            loading.load([f"--config={path}"])
    else:
        assert loading.load([f"--config={path}"]).run_dir.name == "café"


def test_a_daemon_that_cannot_start_says_why(daemon, tmp_path):
    taken = daemon.metrics_url.split("/")[2]
    for given, error, cause in (
        ({"max_stream": 3}, gpuferry.InvalidRequest, "max-stream"),
        ({"metrics": taken}, gpuferry.Unavailable, f"cannot listen on {taken}"),
        ({"run_dir": tmp_path / ("x" * 100)}, gpuferry.Unavailable, "longer than"),
    ):
        with pytest.raises(error, match=cause) as caught:
            gpuferry.embedded(**given).__enter__()
        assert "Traceback" not in str(caught.value)


def test_connecting_to_nothing(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GPUFERRY_RUN_DIR", str(tmp_path_factory.mktemp("run")))
    with pytest.raises(gpuferry.Unavailable, match=os.environ["GPUFERRY_RUN_DIR"]):
        gpuferry.connect(timeout=0.05)
    with pytest.raises(gpuferry.InvalidRequest, match="target"):
        gpuferry.connect("http://127.0.0.1:1")


def test_a_run_directory_with_odd_characters_and_a_mode(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("r") / "a b%20#é?"
    with checked_daemon(run_dir=run_dir, socket_mode="600") as daemon:
        gpuferry.connect(f"grpc+unix://{run_dir}/grpc.sock").close()
        daemon.connect().close()
        assert {stat.S_IMODE(path.stat().st_mode) for path in run_dir.iterdir()} == {0o600}
    assert not list(run_dir.glob("*.sock"))


def test_without_a_gpu_it_serves_host_memory_and_says_so(monkeypatch):
    monkeypatch.setattr(embedding, "COMMAND", [embedding.COMMAND[0], "-m", "gpuferryd"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with checked_daemon() as daemon, daemon.connect() as ferry:
        await_log(daemon, "serving host memory only: no usable NVIDIA GPU")
        assert "no usable NVIDIA GPU" in ferry.status().no_gpu_reason
        region = ferry.allocate((2, 4))
        assert ferry.put(region[0], region[1]).wait().nbytes == 4


def test_metrics_count_from_the_first_transfer():
    with checked_daemon() as daemon, daemon.connect() as ferry:
        for probe in "healthz", "readyz":
            with urllib.request.urlopen(daemon.metrics_url.replace("metrics", probe)) as page:
                assert page.read() == b"ok\n"
        region = ferry.allocate((4, 10))
        ferry.put(region[0], region[1]).wait()
        assert metric(daemon, "gpuferry_transfers_total", transport="local") == 1
        ferry.put(region[::2], region[1::2]).wait()
        ferry.put(region[0], region[4])
        ferry.flush()
        assert metric(daemon, "gpuferry_transfer_bytes_total", staged="false") == 30
        assert metric(daemon, "gpuferry_transfer_seconds_bucket", le="+Inf") == 2
        assert metric(daemon, "gpuferry_transfer_errors_total", error="InvalidRequest") == 1
        assert metric(daemon, "gpuferry_clients") == metric(daemon, "gpuferry_regions") == 1


def test_the_debug_log_shows_driver_calls_and_no_secret():
    with checked_daemon(log_level="debug") as daemon, daemon.connect() as ferry:
        region = ferry.register(Memory(32, "cuda:0").view((4, 8)))
        token = region.share(write=True)
        ferry.put(region[::2], ferry.open(token)[1::2]).wait()
        for call in "cuIpcOpenMemHandle(...", "cuLaunchKernel(", "cuEventQuery(":
            await_log(daemon, call)
        assert token not in daemon.log()


def test_sigterm_ends_a_start_that_hangs_even_in_a_containers_first_process(tmp_path):
    (tmp_path / "uvloop.py").write_text("import time; print(flush=True); time.sleep(60)")
    environment = {**os.environ, "PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    # Like process 1, it ignores the signal until it has a handler.
    command = ["sh", "-c", 'trap "" TERM; exec "$0" -m gpuferryd', sys.executable]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as daemon:
        try:
            daemon.stdout.readline()
            daemon.terminate()
            assert daemon.wait(10) == 143
        finally:
            daemon.kill()
