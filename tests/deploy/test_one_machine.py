"""The systemd unit and the compose file."""

import json
import re
import sys
from pathlib import Path

from gpuferryd.config import loading
from gpuferryd.config.settings import split_address
from tests.deploy import chart
from tests.deploy.programs import DEPLOY, attempt, output

UNIT = DEPLOY / "systemd/gpuferry.service"


def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    unit = tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace("/opt/gpuferry/bin", str(Path(sys.executable).parent)))
    done = attempt("systemd-analyze", "verify", unit)
    assert done.returncode == 0, done.stderr
    assert UNIT.name not in done.stderr  # An unknown key is only a warning.


def test_the_example_settings_load_and_fit_the_unit(tmp_path):
    text = (DEPLOY / "systemd/gpuferry.toml").read_text().replace("/etc/gpuferry", str(tmp_path))
    for name in "node.pem", "node.key", "ca.pem":
        (tmp_path / name).touch()
    (tmp_path / "all.toml").write_text(re.sub(r"(?m)^# (?=\[|\w+ = )", "", text))
    settings = loading.load(["--config", str(tmp_path / "all.toml")])
    unit = dict(re.findall(r"(?m)^(\w+)=(.*)", UNIT.read_text()))
    writable = {Path("/run", name) for name in unit["RuntimeDirectory"].split()}
    assert {settings.run_dir, settings.tenants["inference"].run_dir.parent} == writable
    assert int(unit["TimeoutStopSec"]) > settings.drain_timeout
    assert unit["RuntimeDirectoryPreserve"] == "yes"  # Clients reconnect through their mounts.


def test_the_compose_file_and_what_it_mounts():
    folder = DEPLOY / "compose"
    services = json.loads(output("docker-compose", "config", "--format", "json", cwd=folder))[
        "services"
    ]
    mounts = [mount for service in services.values() for mount in service["volumes"]]
    sources = {Path(mount["source"]) for mount in mounts if mount["type"] == "bind"}
    assert DEPLOY.resolve() / "monitoring/dashboard.json" in sources
    assert all(source.is_file() for source in sources)

    assert "rules found" in output("promtool", "check", "config", folder / "prometheus.yaml")
    (job,) = chart.documents((folder / "prometheus.yaml").read_text())[0]["scrape_configs"]
    port = split_address(loading.load(services["gpuferry"]["command"][1:]).metrics)[1]
    assert job["static_configs"] == [{"targets": [f"gpuferry:{port}"]}]
