"""The dashboard and the alert rules, against a real Prometheus."""

import importlib.util
import json
import math
import os
import re
import shutil
import subprocess
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pytest

import gpuferry
from tests.conftest import checked_daemon
from tests.support.hardware import busy_stream
from tests.support.nodes import free_address
from tests.support.processes import eventually, metric

ROOT = Path(__file__).parents[2]
RULES, NULL_NIC = ROOT / "deploy/monitoring/rules.yaml", ROOT / "build/null_nic.so"
READY = shutil.which("prometheus") and NULL_NIC.exists() and importlib.util.find_spec("pyverbs")

pytestmark = pytest.mark.skipif(
    not (READY or "MUST_RUN" in os.environ), reason="needs more: run `make test-monitoring`"
)


def test_the_rules_are_valid_and_fire_for_faults_but_not_for_aborts(tmp_path):
    subprocess.run(["promtool", "check", "rules", "--lint-fatal", RULES], check=True)

    def case(error, firing):
        labels = 'instance="n", tenant="t"'
        return {
            "interval": "1m",
            "input_series": [
                {"series": f"gpuferry_transfers_total{{{labels}}}", "values": "0+100x20"},
                {
                    "series": f'gpuferry_transfer_errors_total{{{labels}, error="{error}"}}',
                    "values": "0+5x20",
                },
            ],
            "promql_expr_test": [
                {
                    "expr": 'count(ALERTS{alertstate="firing"}) by (alertname)',
                    "eval_time": "20m",
                    "exp_samples": [{"labels": f'{{alertname="{n}"}}', "value": 1} for n in firing],
                }
            ],
        }

    cases = [
        case("Unavailable", ["GpuferryTransfersFailing"]),
        case("LimitExceeded", ["GpuferryAtALimit"]),
        case("Cancelled", []),
    ]
    (tmp_path / "cases").write_text(json.dumps({"rule_files": [str(RULES)], "tests": cases}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "cases"], check=True)


def test_an_alert_fires_when_all_traffic_has_fallen_to_tcp(tmp_path):
    rising, stopped = "0+100x30", "0+100x5 500x25"

    def case(reason, *, expected, nics, fires):
        series = {
            "gpuferry_rdma_expected{}": f"{expected}x30",
            f'gpuferry_fallbacks_total{{reason="{reason}"}}': rising,
        }
        for nic, (sent, received) in enumerate(nics):
            series[f'gpuferry_rdma_sent_bytes_total{{nic="{nic}"}}'] = sent
            series[f'gpuferry_rdma_received_bytes_total{{nic="{nic}"}}'] = received
        series = {name.replace("{", '{instance="n",'): it for name, it in series.items()}
        series['gpuferry_rdma_sent_bytes_total{instance="healthy"}'] = rising
        series['gpuferry_rdma_received_bytes_total{instance="healthy"}'] = rising
        firing = 'count(ALERTS{alertname="GpuferryAllOnTcp", alertstate="firing"}) by (instance)'
        samples = [{"labels": '{instance="n"}', "value": 1}] if fires else []
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": it} for name, it in series.items()],
            "promql_expr_test": [{"expr": firing, "eval_time": "30m", "exp_samples": samples}],
        }

    dead = stopped, stopped
    cases = [
        case("no_rail", expected=1, nics=[dead, dead], fires=True),
        case("no_rdma", expected=1, nics=[dead], fires=True),  # Its peers have none.
        case("no_rdma", expected=1, nics=[], fires=True),  # Those that it names are missing.
        case("no_rdma", expected=0, nics=[], fires=False),
        case("no_rail", expected=1, nics=[dead, (rising, stopped)], fires=False),
        case("no_rail", expected=1, nics=[dead, (stopped, rising)], fires=False),
        case("gpu_busy", expected=1, nics=[dead], fires=False),  # Nothing leaves the node.
    ]
    (tmp_path / "cases").write_text(json.dumps({"rule_files": [str(RULES)], "tests": cases}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "cases"], check=True)


def test_a_node_with_a_nic_meets_that_alert_s_terms_beside_a_peer_with_none(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", str(NULL_NIC))
    monkeypatch.setenv("NULL_NIC", str(tmp_path))
    with (
        checked_daemon(require_rdma=True) as here,
        checked_daemon(transports="tcp") as there,
        here.connect() as ferry,
        there.connect() as owner,
    ):
        ferry.put(ferry.allocate(1 << 20), owner.allocate(1 << 20).share(write=True)).wait()
        assert [metric(it, "gpuferry_rdma_expected") for it in (here, there)] == [1, 0]
        assert metric(here, "gpuferry_fallbacks_total", reason="no_rdma") == 1
        assert metric(here, "gpuferry_rdma_sent_bytes_total") == 0


def test_a_peer_s_count_of_slow_transfers_exists_before_the_first(ferry, daemon, second_daemon):
    with second_daemon.connect() as owner:
        ferry.put(ferry.allocate(8), owner.allocate(8).share(write=True)).wait()
    series = f'gpuferry_slow_transfers_total{{peer="{second_daemon.address}",tenant="default"}}'
    with urllib.request.urlopen(daemon.metrics_url) as page:
        assert series in page.read().decode()


def test_every_query_of_the_dashboard_gets_data(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", str(NULL_NIC))
    monkeypatch.setenv("NULL_NIC", str(tmp_path))
    with ExitStack() as stack:
        daemons = [stack.enter_context(checked_daemon()) for _ in range(2)]
        monkeypatch.delenv("LD_PRELOAD")
        ferry, owner = (stack.enter_context(daemon.connect()) for daemon in daemons)
        targets, address = [daemon.metrics_url.split("/")[2] for daemon in daemons], free_address()
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(RULES)],
            "scrape_configs": [{"job_name": "gpuferry", "static_configs": [{"targets": targets}]}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        flags = f"--config.file={tmp_path}/config", f"--storage.tsdb.path={tmp_path}/data"
        server = subprocess.Popen(["prometheus", *flags, f"--web.listen-address={address}"])
        stack.enter_context(server)
        stack.callback(server.kill)
        mine, owned = ferry.allocate((2, 1 << 20), device="cuda:0"), owner.allocate((2, 1 << 20))
        theirs, plain = (
            ferry.open(owned.share(write=True)),
            ferry.register(np.ones(1 << 20, np.uint8)),
        )

        def ask(path, **query):
            with urllib.request.urlopen(
                f"http://{address}/api/v1/{path}?{urlencode(query)}"
            ) as page:
                return json.load(page)["data"]

        dashboard = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())
        empty = {
            re.sub(r"\$(instance|tenant)", ".*", target["expr"]).replace("$__rate_interval", "30s")
            for panel in dashboard["panels"]
            for target in panel.get("targets", ())
        }
        assert len(empty) > 20

        def all_have_data():
            with busy_stream() as (stream, finish):  # Through a scrape, and past slow_seconds.
                slow = ferry.put(mine, theirs, stream=stream)
                time.sleep(2.5)
                finish()
            slow.wait()
            for transport in "rdma", "tcp":
                ferry.put(mine, theirs, transport=transport).wait()
            ferry.put(plain, mine[0]).wait()
            with pytest.raises(gpuferry.InvalidRequest):
                ferry.put(mine[0], mine[:]).wait()
            with pytest.raises(gpuferry.AccessDenied):
                ferry.put(mine, owned.share()).wait()
            with suppress(OSError):  # It is still starting.
                for query in list(empty):
                    values = (float(it["value"][1]) for it in ask("query", query=query)["result"])
                    if not all(map(math.isnan, values)):
                        empty.remove(query)
            return not empty

        with suppress(AssertionError):
            eventually(all_have_data, 60)
        assert not empty
        names = set(ask("label/__name__/values"))
        assert set(re.findall(r"gpuferry_\w+", RULES.read_text())) <= names
        assert {rule["health"] for rule in ask("rules")["groups"][0]["rules"]} == {"ok"}
        with urllib.request.urlopen(daemons[0].metrics_url) as page:
            subprocess.run(["promtool", "check", "metrics"], input=page.read(), check=True)
