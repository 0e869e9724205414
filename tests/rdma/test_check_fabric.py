"""`gpuferry check-fabric`, between two daemons of this machine."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
from typer.testing import CliRunner

from gpuferry.bench.fabric.node import Node
from gpuferry.cli.main import app
from tests.rdma.conftest import IN_GUEST, guest_only
from tests.support.nodes import free_address
from tests.support.processes import child

host_only = pytest.mark.skipif(IN_GUEST, reason="needs a machine with no RDMA")


@contextmanager
def serving(daemon, **variables):
    def program(run_dir):
        from gpuferry.cli.main import app

        app(["check-fabric", "--serve", "--target", run_dir])

    with child(program, daemon.run_dir, env=variables) as process:
        yield process.hear()


def check(daemon, token, path, *more):
    port = free_address().rpartition(":")[2]
    options = "--target", daemon.run_dir, "--report", str(path), "--perftest-port", port
    return CliRunner().invoke(app, ["check-fabric", token, *options, "--mebibytes", "4", *more])


@guest_only
def test_every_rail_and_pair_is_verified_and_compared_with_ib_write_bw(pair, tmp_path):
    path = tmp_path / "report.json"
    with serving(pair.there) as token:
        result = check(pair.here, token, path)
    print(result.output)
    report = json.loads(path.read_text())
    assert (result.exit_code, report["passed"], report["problems"]) == (0, True, [])
    rails = [(it["here"], it["there"], it["ib_write_bw"] > 0) for it in report["rails"]]
    assert rails == [("rxe0:1", "rxe1:1", True), ("rxe2:1", "rxe3:1", True)]
    gpus = [(f"cuda:{here}", f"cuda:{there}") for here in range(3) for there in range(3)]
    assert [(it["here"], it["there"], it["direction"]) for it in report["pairs"]] == [
        (*devices, direction) for devices in [("cpu", "cpu"), *gpus] for direction in ("put", "get")
    ]
    host = report["pairs"][0]
    assert sum(host["ports_here"].values()) == sum(host["ports_there"].values()) == 5 * (4 << 20)
    assert host["ib_write_bw"] == sum(it["ib_write_bw"] for it in report["rails"])
    assert report["pairs"][-1]["path"] == "peer-memory"
    assert [nic["name"] for nic in report["there"]["nics"]] == ["rxe1:1", "rxe3:1"]
    assert token not in path.read_text()


@guest_only
def test_a_wrong_byte_and_a_dead_rail_fail_it_and_perftest_may_be_missing(pair, tmp_path):
    path, real = tmp_path / "report.json", Node.fill

    def fill_wrongly(self, device, zeros):
        real(self, device, zeros)
        self._regions[device].write(b"\0" if self._regions[device].read(length=1)[0] else b"\1")

    with (
        serving(pair.there, PATH="/nowhere") as token,
        mock.patch.object(Node, "fill", fill_wrongly),
        mock.patch("gpuferry.bench.fabric.node.driver.load", return_value=mock.Mock(gpus=[])),
    ):
        subprocess.run(["ip", "link", "set", "net3", "down"], check=True)
        try:
            result = check(pair.here, token, path)
        finally:
            subprocess.run(["ip", "link", "set", "net3", "up"], check=True)
    report = json.loads(path.read_text())
    assert (result.exit_code, report["passed"]) == (1, False)
    for text in (
        "put between cpu and cpu: 1 wrong bytes",
        "Problem: rxe2:1 to 'rxe3:1'",
        "Doctor says there: rxe3:1 is down",
        "ib_write_bw is not installed",
        "here, the command does not see GPU-",
    ):
        assert text in result.output


@host_only
def test_with_no_rdma_the_report_says_why(daemon, second_daemon, tmp_path):
    with serving(second_daemon) as token:
        result = check(daemon, token, tmp_path / "report.json")
        unwritable = check(daemon, token, tmp_path / "absent" / "report.json")
        own = check(second_daemon, token, tmp_path / "own.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (result.exit_code, report["passed"], report["pairs"]) == (1, False, [])
    assert report["problems"] == ["no RDMA: rdma is not in --transports"]
    assert report["there"]["gpus"]
    assert report["there"]["doctor"]
    assert "--report: cannot write" in unwritable.output
    assert "this node's own daemon" in own.output


@host_only
def test_a_wrong_or_missing_token_is_explained(daemon, ferry, tmp_path):
    region = ferry.allocate(8)
    result = check(daemon, region.share(), tmp_path / "report.json")
    assert "not from `gpuferry check-fabric --serve`" in result.output
    assert not os.listdir(tmp_path)
    bare = subprocess.run(
        [sys.executable, "-m", "gpuferry", "check-fabric"], capture_output=True, text=True
    )
    assert (bare.returncode, "use --serve on one node" in bare.stderr) == (1, True)
