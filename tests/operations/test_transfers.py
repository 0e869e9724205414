"""Seeing each transfer: in the list, in status, in metrics and in the log."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest

import gpuferry
from tests.conftest import checked_daemon, target
from tests.support.hardware import busy_stream
from tests.support.processes import await_log, child, eventually, metric

NASTY = '[red]\x1b[2J\n"é\u202e'


def listed(ferry, **filters):
    return ferry.transfers(**filters).transfers


@contextmanager
def two_nodes(**settings):
    settings = {"transports": "local,tcp", **settings}
    with checked_daemon(**settings) as here, checked_daemon(**settings) as there:
        yield here, there


def logged(daemon):
    lines = (json.loads(line) for line in daemon.log().splitlines() if line.startswith("{"))
    return [line for line in lines if "transfer" in line]


@pytest.mark.parametrize("repeats", [1, 12], ids=["first", "by a shortcut"])
def test_each_way_of_starting_is_listed_in_full(daemon, far_daemon, device, repeats, between):
    name, is_far = f"{device} {repeats} {far_daemon.pid}", far_daemon is not daemon
    with (
        gpuferry.connect(daemon.run_dir, name=f"sender {name}") as ferry,
        gpuferry.connect(far_daemon.run_dir, name=f"owner {name}") as owner,
    ):
        mine, owned = (it.allocate((8, 512), device=device) for it in (ferry, owner))
        theirs, ids = ferry.open(owned.share(write=True)), np.array([5, 1, 3])
        prepared = ferry.prepare_put(mine[ids], theirs[ids])
        for direction, pieces, start in (
            ("put", 1, lambda: ferry.put(mine[0], theirs[0])),
            ("get", 1, lambda: ferry.get(theirs[0], mine[0])),
            ("put", 3, lambda: ferry.put(mine[ids], theirs[ids])),
            ("put", 3, prepared.start),
            ("get", 4, lambda: ferry.get(theirs[::2], mine[::2], label="req-17")),
        ):
            before = len(listed(ferry, client=f"sender {name}"))
            receipt = [start().wait() for _ in range(repeats)][-1]
            eventually(
                lambda: (
                    len(listed(ferry, client=f"sender {name}", states=["done"])) == before + repeats
                )
            )
            rows = listed(ferry, client=f"sender {name}")
            assert len({it.id for it in rows}) == len(rows)
            row = rows[0]
            assert (row.direction, row.pieces, row.nbytes) == (direction, pieces, 512 * pieces)
            assert (row.path, row.reason, row.label) == (
                receipt.path,
                receipt.reason,
                "req-17" * (pieces == 4),
            )
            assert (row.peer, row.served) == (far_daemon.address * is_far, False)
            assert 0 <= row.waited < row.waited + row.moving <= row.age < 60
            if is_far:
                (far,) = eventually(lambda: listed(owner, id=row.id, states=["done"]))
                assert (far.client, far.peer, far.served) == (f"owner {name}", daemon.address, True)
                same = "direction", "nbytes", "pieces", "label"
                assert [getattr(far, it) for it in same] == [getattr(row, it) for it in same]


def test_a_wait_shows_in_the_list_and_in_the_receipt(daemon, owner, carrier):
    with gpuferry.connect(target(daemon, carrier), name=f"waits {carrier}") as ferry:
        for size in 64, 8 << 20:
            mine, token = (
                ferry.allocate(size, device="cuda:0"),
                owner.allocate(size).share(write=True),
            )
            theirs = ferry.open(token)
            with busy_stream() as (stream, finish):
                first = ferry.put(mine, theirs, stream=stream)
                second = ferry.put(mine, theirs, after=[first])
                time.sleep(0.2)
                rows = listed(ferry, client=f"waits {carrier}", states=["running"])
                assert "GPU stream" in rows[0].waiting_for
                assert "comes after" in rows[1].waiting_for
                assert [(it.moving, it.waited > 0.1) for it in rows] == [(0, True)] * 2
                finish()
            for receipt in first.wait(), second.wait():
                assert 0.1 < receipt.waited < receipt.seconds
                assert len(receipt) == 6


def test_refused_failed_and_slow_ones_outlast_the_rest():
    with (
        checked_daemon(listed_transfers=8, slow_seconds=0.3, log_format="json") as daemon,
        daemon.connect() as ferry,
    ):
        mine = ferry.allocate((2, 8), device="cuda:0")
        with pytest.raises(gpuferry.InvalidRequest):
            ferry.put(mine[[2]], mine[[0]], label="refused").wait()
        with pytest.raises(gpuferry.InvalidRequest):
            ferry.prepare_put(mine, mine, label="refused")
        with busy_stream() as (stream, finish):
            slow = ferry.put(mine[0], mine[1], stream=stream, label="slow")
            ferry.put(mine[0], mine[1], after=[slow], timeout=0.01, label="failed")
            time.sleep(0.4)
            finish()
        slow.wait()
        for _ in range(100):
            ferry.put(mine[0], mine[1]).wait()
        for state, count in ("refused", 2), ("failed", 1), ("slow", 1):
            assert [it.label for it in listed(ferry, states=[state])] == [state] * count
        assert "out of range" in listed(ferry, states=["refused"])[-1].error.message
        eventually(lambda: ferry.transfers(limit=5).omitted == 8 + 4 - 5)
        assert metric(daemon, "gpuferry_slow_transfers_total") == 1
        await_log(daemon, "was slow")
        assert [line["label"] for line in logged(daemon)] == ["refused"] * 2 + ["failed", "slow"]


def test_a_flood_of_failures_logs_few_lines_and_counts_the_rest():
    with checked_daemon(log_format="json") as daemon, daemon.connect() as ferry:
        mine, began = ferry.allocate(8), time.monotonic()
        for count in 300, 1:
            time.sleep(0.6)
            for _ in range(count):
                with pytest.raises(gpuferry.InvalidRequest):
                    ferry.put(mine, mine).wait()
        await_log(daemon, "were not logged")
        assert 20 < len(logged(daemon)) <= 21 + 2 * (time.monotonic() - began)


def serves(run_dir):
    ferry = gpuferry.connect(run_dir, name="decode")
    print(ferry.register(np.zeros(8 << 20, "uint8")).share(write=True))
    input()


def test_a_frozen_owner_shows_on_its_own_node():
    with (
        two_nodes(slow_seconds=0.2) as (here, there),
        child(serves, there.run_dir) as owner,
        here.connect() as ferry,
        there.connect() as operator,
    ):

        def row():
            return next(it for it in operator.status().clients if it.name == "decode")

        mine, token = ferry.allocate(8 << 20), owner.hear()
        ferry.put(mine, token).wait()
        assert (row().served_bytes, row().serving, row().served_errors) == (8 << 20, 0, 0)
        owner.send_signal(signal.SIGSTOP)
        stuck = ferry.put(mine, token, timeout=1.5, label="req-17")
        eventually(lambda: row().serving_seconds > 0.3)
        (running,) = listed(operator, states=["running"])
        assert "'decode'" in running.waiting_for
        labels = {"peer": here.address, "waiting_for": "owner"}
        assert metric(there, "gpuferry_slow_transfers_running", **labels) == 1
        cause = f"waiting for peer {there.address}. The peer was waiting for client .*'decode'"
        with pytest.raises(gpuferry.DeadlineExceeded, match=cause):
            stuck.wait()
        assert (row().serving, row().served_errors) == (0, 1)
        for daemon, other, by in (here, there, "us"), (there, here, "peer"):
            await_log(daemon, running.id)
            labels = {"peer": other.address, "started_by": by}
            assert metric(daemon, "gpuferry_peer_errors_total", **labels) == 1
            assert metric(daemon, "gpuferry_peer_seconds_count", **labels) == 1
            assert metric(daemon, "gpuferry_peer_bytes_total", **labels) == 8 << 20
        assert metric(there, "gpuferry_served_errors_total") == 1
        assert metric(there, "gpuferry_served_seconds_count") == 1
        assert [link.peer for link in operator.status().links] == [here.address]


def test_a_peer_with_no_address_is_named_by_where_it_dials_from():
    with (
        checked_daemon(listen="", peers="127.0.0.0/8") as here,
        checked_daemon() as there,
        here.connect() as ferry,
        there.connect() as owner,
    ):
        ferry.put(ferry.allocate(8), owner.allocate(8).share(write=True)).wait()
        assert eventually(lambda: listed(owner))[0].peer == "127.0.0.1"


def test_a_token_cannot_make_up_a_metrics_label():
    with checked_daemon() as daemon, daemon.connect() as ferry:
        mine = ferry.allocate(8)
        fields = mine.share(write=True).split(".")
        fields[1:3] = "0" * 12, b"no such place".hex()
        with pytest.raises(gpuferry.Error):
            ferry.put(mine, ".".join(fields)).wait()
        assert metric(daemon, "gpuferry_peer_errors_total", peer="other") == 1


def test_a_tenant_sees_its_own_and_what_peers_do_to_its_regions(tmp_path):
    tenants = {name: {"run_dir": tmp_path / name} for name in ("red", "blue")}
    with (
        checked_daemon(tenants=tenants) as there,
        checked_daemon() as here,
        here.connect() as ferry,
        there.connect() as operator,
        gpuferry.connect(tmp_path / "red") as red,
        gpuferry.connect(tmp_path / "blue") as blue,
    ):
        for label, sender, owner in ("own", red, red), ("peer", ferry, red), ("blue", blue, blue):
            sender.put(sender.allocate(8), owner.allocate(8).share(write=True), label=label).wait()
        assert [it.label for it in listed(red)] == ["peer", "own"]
        assert [it.label for it in listed(blue)] == ["blue"]
        assert not listed(blue, tenant="red")
        assert len(listed(operator)) == 3
        assert listed(operator, tenant="red", peer=here.address)[0].label == "peer"


def test_the_command_and_the_log_keep_names_and_labels_as_text():
    with (
        checked_daemon(log_format="text") as daemon,
        gpuferry.connect(daemon.run_dir, name=NASTY) as ferry,
    ):

        def command(*arguments):
            program = sys.executable, "-m", "gpuferry", "transfers", f"--run-dir={daemon.run_dir}"
            wide = {**os.environ, "COLUMNS": "250"}
            return subprocess.run([*program, *arguments], capture_output=True, text=True, env=wide)

        assert "No transfer" in command().stdout
        mine = ferry.allocate((2, 8))
        ferry.put(mine[0], mine[1], label="fine").wait()
        with pytest.raises(gpuferry.InvalidRequest):
            ferry.put(mine, mine, label=NASTY).wait()
        (row,) = json.loads(command("--json", "--state=REFUSED").stdout)["transfers"]
        assert (row["client"], row["label"]) == (NASTY, NASTY)
        await_log(daemon, row["id"])
        for text in command().stdout, command("--id", row["id"]).stdout, daemon.log():
            assert r"[red]\x1b[2J\n" in text
            assert "overlaps" in text
            assert not {"\x1b", "\u202e"} & set(text)
        assert "overlaps" not in command("--label=fine").stdout
        wrong = command("--state=late")
        assert (wrong.returncode, "not one of running" in wrong.stderr) == (1, True)


def test_bad_names_and_labels(daemon, ferry):
    mine = ferry.allocate((2, 8))
    for bad in b"x", "x" * 257:
        with pytest.raises(gpuferry.InvalidRequest, match="label: "):
            ferry.put(mine[0], mine[1], label=bad)
        with pytest.raises(gpuferry.InvalidRequest, match="name: "):
            gpuferry.connect(daemon.run_dir, name=bad)
    ferry.put(mine[0], mine[1], label="\ud800").wait()
    with pytest.raises(gpuferry.InvalidRequest, match="filters: "):
        ferry.transfers(lable="x")


def test_one_state_may_be_given_without_a_list(ferry):
    mine = ferry.allocate(8)
    ferry.put(mine[:4], mine[4:], label="lone state").wait()
    assert ferry.transfers(states="done", label="lone state").transfers
    assert not ferry.transfers(states="failed", label="lone state").transfers
