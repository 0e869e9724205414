"""`gpuferry check-fabric` on nodes that no test machine resembles."""

import json
import sys
from types import SimpleNamespace

from gpuferry.bench.fabric import check, perftest
from gpuferry.bench.fabric.node import MAILBOX, Node
from gpuferry.cli import check_fabric
from gpuferry.v1.ferry_pb2 import Finding, NicStatus, StatusResponse
from gpuferryd.transports.rdma.fabric import MOST_PORTS

ODD = "[/x] [bold]:100: \x1b[2J $(id) -h"


def node_with_all_ports(address):
    """Such as one whose NICs have virtual functions."""
    nics, findings = [], []
    for number in range(MOST_PORTS):
        name, counts = f"mlx5_{number}:1", {"sent_bytes": 7**17 * number, "gid_index": 3}
        nics.append(NicStatus(name=name, traffic_class=106, **counts))
        findings += [
            Finding(subject="NICs", detail=f"{name}: RoCE"),
            Finding(
                subject="GIDs",
                detail=f"{name} has no RoCE v2 GID",
                cost="It is no rail so far.",
                fix="Bring its link up. For RoCE, give it an IP address in the daemon's network.",
            ),
        ]
    status = StatusResponse(address=address, nics=nics)
    return SimpleNamespace(status=lambda: status, diagnose=lambda: findings)


def test_the_description_of_a_node_with_the_most_ports_fits_in_an_answer(monkeypatch):
    bridges = "/".join(f"0000:{bus:02x}:00.0" for bus in range(6))
    hardware = {"hca_type": "MT4129", "fw_ver": "28.39.1002", "rate": "400 Gb/sec (4X NDR)"}
    hardware |= {"numa_node": "0", "place": f"/sys/devices/pci0000:00/{bridges}"}
    monkeypatch.setattr("gpuferry.bench.fabric.node._hardware", lambda _: hardware)
    there = Node(node_with_all_ports("there:1"))

    def call(method, *arguments):
        answer = json.dumps({"value": there._handle(method, arguments)})
        assert len(answer) <= MAILBOX.answer
        return json.loads(answer)["value"]

    monkeypatch.setattr(check, "Caller", lambda *_: SimpleNamespace(call=call))
    report = check.Check(node_with_all_ports("here:1"), "token", 1, 1).report
    assert report.there == there.describe()


def test_names_stay_text_on_the_terminal_and_in_the_report(tmp_path, capsys):
    node = {"doctor": [{"detail": ODD, "cost": "some"}]}
    rail = check.RailResult(ODD, ODD, not_compared=ODD)
    pair = check.PairResult("cpu", "cpu", "put", path=ODD, reason=ODD)
    report = check.Report(1, node, node, [], [rail], [pair], [ODD])
    path = tmp_path / "report.json"
    assert not check_fabric.run(SimpleNamespace(report=report, run=lambda say: say(ODD)), str(path))
    shown, (out, err) = ODD.replace("\x1b", r"\x1b"), capsys.readouterr()
    assert (out.count(shown), err) == (8, shown + "\n")
    assert json.loads(path.read_text())["problems"] == [ODD]


def test_names_stay_single_arguments_of_ib_write_bw(tmp_path, monkeypatch):
    program, record = tmp_path / "ib_write_bw", tmp_path / "arguments"
    program.write_text(
        f"#!{sys.executable} -S\nimport sys\n"
        f"open({str(record)!r}, 'w').write('\\n'.join(sys.argv))\nprint(8)\n"
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    assert perftest.send(NicStatus(name=f"{ODD}:2", pkey_index=4), f"-{ODD}", 1, 1) == 1e9
    arguments = record.read_text().split("\n")
    assert {f"--ib-dev={ODD}", "--ib-port=2", "--pkey_index=4"} < set(arguments)
    assert arguments[-2:] == ["--", f"-{ODD}"]
