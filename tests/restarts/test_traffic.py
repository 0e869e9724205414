"""Daemons restart while bytes move. `make soak` keeps it up for ten minutes."""

import os
import signal
import time

import pytest

from tests.support.traffic import Traffic


@pytest.mark.parametrize("carrier", ["local", "grpc"])
@pytest.mark.slow
def test_an_upgrade_under_traffic_fails_no_transfer(node, far_node, carrier):
    with Traffic([node, far_node], seed=1, carrier=carrier) as traffic:
        for which in [node], [far_node], [node, far_node]:
            traffic.restart(which, signal.SIGTERM)
    assert not traffic.failures


def test_after_a_kill_every_byte_and_notification_is_accounted_for(node, far_node):
    with Traffic([node, far_node], seed=2) as traffic:
        for which in [node], [far_node], [node, far_node]:
            traffic.restart(which, signal.SIGKILL)
    assert any(failure.outcome_unknown for failure in traffic.failures)


@pytest.mark.timeout(0)
@pytest.mark.skipif("SOAK_SECONDS" not in os.environ, reason="takes long: run `make soak`")
def test_soak(node, far_node):
    until, restarts = time.monotonic() + float(os.environ["SOAK_SECONDS"]), 0
    with Traffic([node, far_node], seed=100) as traffic:
        while time.monotonic() < until:
            which = traffic.pick([[node], [far_node], [node, far_node]])
            traffic.restart(which, traffic.pick([signal.SIGTERM, signal.SIGKILL]))
            restarts += len(which)
    print(f"{restarts} restarts, {traffic.successes} successes, {len(traffic.failures)} failures")
    assert traffic.successes > restarts
