"""Every feature at once, through every kind of trouble, with every byte checked.

By default there are only two restarts. With SOAK_SECONDS each trouble comes once, and then they go
on at random, by SOAK_SEED. With RELEASE_PATH a third daemon, of the last release, takes part.
"""

import os
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import gpuferry
from tests.release.test_releases import environment
from tests.soak.workers import RELEASED, Worker
from tests.soak.workloads import WORKLOADS
from tests.support import faults
from tests.support.model import DELAYS, SHORTAGE_ERRORS, SHORTAGES, Model, inflicted
from tests.support.nodes import Restartable
from tests.support.processes import eventually

PEER_TIMEOUT = 8
#: What fails because something else has: a transfer after another, or on a lease that has ended.
KNOCK_ON = {gpuferry.Cancelled, gpuferry.AccessDenied}
LOST_CONTACT = {gpuferry.Unavailable, *KNOCK_ON}


class Trouble(NamedTuple):
    name: str
    errors: set = frozenset()
    restarts: bool = False
    ends_clients: bool = False

    def excuses(self, with_released):
        """The released daemon does not wait for a token's owner to come back."""
        if with_released and self.restarts:
            return {gpuferry.NotFound, *LOST_CONTACT}
        return self.errors


CALM = Trouble("calm")


class Soak:
    def __init__(self, nodes, seed, folder):
        self.nodes, self.random = nodes, np.random.default_rng(seed)
        self.running, self.troubles = True, [CALM]
        self.workers = [
            Worker(self, workload, where, [seed, number], folder)
            for number, (workload, where) in enumerate(WORKLOADS)
            if max(where) < len(nodes)
        ]

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def __enter__(self):
        for worker in self.workers:
            worker.thread.start()
        return self

    def __exit__(self, failed, *_):
        self.running = False
        for worker in self.workers:
            worker.thread.join(5 if failed else 120)
            print(f"{worker.name}: {worker.rounds} rounds; failures: {dict(worker.failures)}")
        if not failed:
            self.check()
            assert not [it.name for it in self.workers if it.thread.is_alive()]

    def check(self):
        for worker in self.workers:
            if worker.error:
                raise worker.error

    def endure(self, trouble, inflict):
        """It excuses failures until every workload has got over it."""
        self.troubles.append(trouble)
        inflict(self)
        for worker, enough in [(it, it.rounds + 2) for it in self.workers]:
            eventually(lambda: self.check() or worker.rounds >= enough, 120)
        self.troubles.append(CALM)

    def restart(self, how):
        with ThreadPoolExecutor() as threads:
            which = self.pick([self.nodes[:1], self.nodes[1:2], self.nodes[:2]])
            list(threads.map(lambda node: node.restart(how), which))

    def random_steps(self, troubles):
        """Other clients cancel, revoke, drop their connections, get Ctrl-C and are killed."""
        with closing(Model(self.nodes[:2], self.random.integers(1 << 30), troubles)) as model:
            for _ in range(3):
                model.round()
            model.kill_a_process()

    def shortage(self, what):
        with inflicted(what, self.pick(self.nodes[:2])):
            time.sleep(0.5)

    def freeze(self, seconds):
        with faults.frozen_for(seconds, self.pick(self.nodes)):
            pass

    def signal_every_thread(self):
        """Each system call that can be interrupted is."""
        for _ in range(100):
            for worker in self.workers:
                self.check()
                signal.pthread_kill(worker.thread.ident, signal.SIGUSR1)
            time.sleep(0.003)


SHORT = SHORTAGE_ERRORS | KNOCK_ON
TROUBLES = [
    (Trouble("SIGTERM", restarts=True), lambda soak: soak.restart(signal.SIGTERM)),
    (Trouble("SIGKILL", LOST_CONTACT, restarts=True), lambda soak: soak.restart(signal.SIGKILL)),
    (Trouble("signals"), Soak.signal_every_thread),
    (Trouble("a short freeze"), lambda soak: soak.freeze(0.5)),
    (Trouble("a long freeze", LOST_CONTACT), lambda soak: soak.freeze(PEER_TIMEOUT + 2)),
    (Trouble("no threads", SHORT, ends_clients=True), lambda soak: soak.shortage("address space")),
    (Trouble("a shortage", SHORT, ends_clients=True), lambda it: it.shortage(it.pick(SHORTAGES))),
    (Trouble("random steps"), lambda soak: soak.random_steps(DELAYS)),
]


@pytest.fixture
def nodes():
    settings = {"transports": "local,tcp", "eager_bytes": 512 << 10, "peer_timeout": PEER_TIMEOUT}
    with ExitStack() as stack:
        started = [stack.enter_context(Restartable(**settings)) for _ in range(RELEASED)]
        if "RELEASE_PATH" in os.environ:
            with mock.patch.dict(os.environ, environment("released")):
                started.append(stack.enter_context(Restartable(transports="local,tcp")))
        stack.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, lambda *_: 0))
        yield started


@pytest.mark.timeout(0 if "SOAK_SECONDS" in os.environ else None)
@pytest.mark.slow
def test_soak(nodes, tmp_path):
    def new_threads():
        """The stand-in's streams have threads too."""
        return [it.name for it in set(threading.enumerate()) - threads if "gpuferry" in it.name]

    threads = set(threading.enumerate())
    until = time.monotonic() + float(os.environ.get("SOAK_SECONDS", 0))
    with Soak(nodes, int(os.environ.get("SOAK_SEED", 0)), tmp_path) as soak:
        soak.endure(CALM, lambda _: None)
        for trouble in TROUBLES if "SOAK_SECONDS" in os.environ else TROUBLES[:2]:
            soak.endure(*trouble)
        while time.monotonic() < until:
            soak.endure(*soak.pick(TROUBLES))
    print(dict(Counter(it.name for it in soak.troubles if it is not CALM)))
    for node in nodes[:RELEASED]:  # Nothing is left, once the kept regions have expired.
        with node.connect(reconnect=0) as ferry:
            eventually(lambda: len(ferry.status().clients) == 1 == ferry.status().mappings, 90)
    with suppress(AssertionError):
        eventually(lambda: not new_threads())
    assert not new_threads()
