"""Nodes pass versions on, as deltas where those are smaller, and pass over those that fail."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import gpuferry
from gpuferry.weights import Publisher, Subscriber
from gpuferry.weights._buffers import HostAccess
from tests.conftest import checked_daemon
from tests.support.hardware import noise

SIZES = {"large": 5 << 20, "odd": 700_001, "small": 3}
NBYTES = 2 * sum(SIZES.values())


@pytest.fixture(scope="module")
def nodes():
    with ExitStack() as stack:
        yield [stack.enter_context(checked_daemon(transports="local,tcp")) for _ in range(3)]


class Trainer:
    def __init__(self, ferry, stack, **keywords):
        self.ferry, self.stack, self.version, self.replicas = ferry, stack, 0, []
        self.weights = {name: noise(2 * n, n).view("uint16").copy() for name, n in SIZES.items()}
        self.publisher = stack.enter_context(Publisher(ferry, self.weights, **keywords))

    def add_replica(self, node, names=SIZES, **keywords):
        served = {name: np.zeros_like(self.weights[name]) for name in names}
        with node.connect() as ferry:
            subscriber = Subscriber(ferry, self.publisher.token, served, **keywords)
        self.replicas.append((self.stack.enter_context(subscriber), served))
        return self.replicas[-1]

    def step(self, changed):
        random, self.version = np.random.default_rng(self.version), self.version + 1
        for weight in self.weights.values():
            weight[random.random(len(weight)) < changed] += 1
        self.publisher.publish(self.version)

    def sent(self):
        return sum(it.served_bytes for it in self.ferry.status().clients if "publisher" in it.name)

    def copies_sent_to(self, replicas):
        before = self.sent()
        with ThreadPoolExecutor(len(replicas)) as pool:
            versions = list(pool.map(lambda it: (it[0].wait(60), it[0].apply()), replicas))
        assert set(versions) == {(self.version, self.version)}
        for _, served in replicas:
            assert all(np.array_equal(it, self.weights[name]) for name, it in served.items())
        return (self.sent() - before) / NBYTES


@pytest.mark.slow
def test_the_trainer_sends_one_copy_and_then_only_what_has_changed(ferry, stack, nodes, device):
    trainer = Trainer(ferry, stack, device=device)
    replicas = [trainer.add_replica(node, device=device) for node in nodes for _ in range(2)]
    for changed, least, most in (1, 1, 1.3), (0.02, 0.03, 0.11), (0, 0, 0.001), (0.3, 1, 1.3):
        trainer.step(changed)
        assert least < trainer.copies_sent_to(replicas) < most


def test_some_tensors_change_wholly_and_others_hardly(ferry, stack, nodes):
    trainer = Trainer(ferry, stack)
    replicas = [trainer.add_replica(nodes[0]), trainer.add_replica(nodes[1], ["odd"])]
    trainer.step(1)
    trainer.copies_sent_to(replicas)
    trainer.weights["odd"] += 1
    trainer.weights["large"][[0, 32766, 32767, 32768, 1 << 20, -1]] += 1
    trainer.step(0)
    assert 0.11 < trainer.copies_sent_to(replicas) < 0.3


def test_small_tensors_travel_whole(ferry, stack, nodes, monkeypatch):
    """To compare and patch each one would take far longer than to send it."""
    sizes = {f"bias{it}": 8 for it in range(300)} | {"large": 5 << 20}
    monkeypatch.setattr(f"{__name__}.SIZES", sizes)
    trainer = Trainer(ferry, stack)
    replicas = [trainer.add_replica(node, sizes) for node in nodes[:2]]
    trainer.step(1)
    trainer.copies_sent_to(replicas)
    read, spans = HostAccess.read, set()
    monkeypatch.setattr(HostAccess, "read", lambda *them: spans.add(them[2]) or read(*them))
    for _ in range(2):
        trainer.step(0.02)
        assert trainer.copies_sent_to(replicas) < 0.11
    assert min(spans) == 300


def test_without_deltas(ferry, stack, nodes):
    trainer = Trainer(ferry, stack, deltas=False)
    replicas = [trainer.add_replica(nodes[0])]
    for _ in range(2):
        trainer.step(0.01)
        assert 1 <= trainer.copies_sent_to(replicas) < 1.01


def test_deltas_take_a_buffer_of_a_fixed_size(ferry, stack, nodes):
    trainer = Trainer(ferry, stack, delta_bytes=300_000)
    replicas = [trainer.add_replica(node) for node in nodes[:2]]
    for changed, least, most in (1, 1, 1.3), (0.008, 0.01, 0.03), (0.02, 1, 1.3):
        trainer.step(changed)
        assert least <= trainer.copies_sent_to(replicas) < most
    with nodes[0].connect() as replica:
        for node in ferry, replica:
            kept = (it for it in node.regions().regions if trainer.publisher._id in it.name)
            deltas, *versions = sorted(it.nbytes for it in kept)
            assert 250_000 < deltas < 301_000
            assert versions == [pytest.approx(NBYTES, abs=1000)] * 2
    with pytest.raises(gpuferry.InvalidRequest, match="delta_bytes: must be at least 1"):
        Publisher(ferry, trainer.weights, delta_bytes=0)


def test_a_late_joiner_and_one_that_has_missed_a_version_get_it_from_a_relay(ferry, stack, nodes):
    trainer = Trainer(ferry, stack)
    first, lazy = (trainer.add_replica(node) for node in nodes[:2])
    for replicas in [first, lazy], [first], [first]:
        trainer.step(0.02)
        trainer.copies_sent_to(replicas)
    assert trainer.copies_sent_to([lazy, trainer.add_replica(nodes[2], ["large"])]) < 0.001


def test_deltas_patch_in_place_while_a_slow_replica_holds_the_other_buffer(ferry, stack, nodes):
    trainer = Trainer(ferry, stack)
    quick, (slow, served) = (trainer.add_replica(nodes[0]) for _ in range(2))
    trainer.step(1)
    slow.wait(60)
    first = trainer.weights["large"].copy()
    for _ in range(3):
        trainer.step(0.02)
        assert trainer.copies_sent_to([quick]) < 0.11
    slow.apply()
    assert np.array_equal(served["large"], first)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_relay_is_passed_over(ferry, stack, nodes, how, monkeypatch):
    monkeypatch.setattr("gpuferry.weights._mailbox.RECONNECT_SECONDS", 0.5)
    relay, trainer = stack.enter_context(checked_daemon()), Trainer(ferry, stack)
    trainer.step(1)
    trainer.copies_sent_to([trainer.add_replica(relay)])
    os.kill(relay.pid, how)
    try:
        assert 1 <= trainer.copies_sent_to([trainer.add_replica(it) for it in nodes]) < 2
    finally:
        os.kill(relay.pid, signal.SIGCONT)


def test_a_replica_that_finds_both_buffers_held_is_told_why_it_waits(ferry, stack, nodes):
    trainer = Trainer(ferry, stack)
    *slow, last = (trainer.add_replica(nodes[0]) for _ in range(3))
    for subscriber, _ in slow:
        trainer.step(1)
        subscriber.wait(60)
    trainer.step(1)
    with pytest.raises(TimeoutError, match="have not applied their versions yet"):
        last[0].wait(2)
    assert slow[0][0].apply() == 1
    trainer.copies_sent_to([last])


def test_versions_travel_whole_if_there_is_no_memory_for_deltas(ferry, stack, nodes, caplog):
    def refuse(*_):
        raise gpuferry.LimitExceeded("no room")

    trainer = Trainer(ferry, stack)
    trainer.publisher._new_buffer, replica = refuse, trainer.add_replica(nodes[0])
    for _ in range(3):
        trainer.step(0.01)
        assert replica[0].wait(10) == trainer.version
        replica[0].apply()
        assert np.array_equal(replica[1]["large"], trainer.weights["large"])
    assert caplog.text.count("travels whole, not as deltas: no room") == 2
