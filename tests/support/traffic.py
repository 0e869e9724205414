"""Steady transfers among reconnecting clients of two daemons, with a model of every byte."""

import itertools
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

import gpuferry
from tests.support.hardware import memory, noise
from tests.support.model import KINDS, failure_of
from tests.support.processes import eventually

ROWS, WIDTHS = 8, (700, 40_000, 300_000)


class Flow:
    """One thread's transfers between a region of its client and one of an owner's."""

    def __init__(self, traffic, client, owner, kinds, width, seed):
        self.traffic, self.client, self.random = traffic, client, np.random.default_rng(seed)
        self.memories = [memory(kind, ROWS * width) for kind in kinds]
        self.mine = client.register(self.memories[0].view((ROWS, width)))
        self.owned = owner.register(self.memories[1].view((ROWS, width)))
        self.renew_token()
        self.rounds, self.notes = 0, (b"%d" % number for number in itertools.count())
        self.promised, self.possible = [], set()

    def renew_token(self):
        self.theirs = self.client.open(self.owned.share(write=True))
        self.prepared = self.client.prepare_put(self.mine[6:], self.theirs[6:])

    def start(self, putting, where, **options):
        if putting:
            return self.client.put(self.mine[where], self.theirs[where], **options)
        return self.client.get(self.theirs[where], self.mine[where], **options)

    def round(self):
        putting, kills = self.random.random() < 0.6, self.traffic.kills
        source, destination = self.memories[:: 1 if putting else -1]
        before, size = destination.read().reshape(ROWS, -1), self.mine.parts[0].shape[1] * ROWS
        source.write(data := noise(size, self.random.integers(1 << 30)))
        note, lone_note = next(self.notes), next(self.notes)
        moves = [(0, self.start(putting, 0)), ([3, 1], self.start(putting, [3, 1]))]
        moves.append((2, noted := self.start(putting, 2, notify=note, after=[moves[0][1]])))
        if putting:
            moves.append((np.s_[6:], self.prepared.start()))
        failures = [failure_of(transfer) for _, transfer in moves]
        try:
            self.theirs.notify(lone_note)
            failures.append(None)
        except gpuferry.Unavailable as error:
            failures.append(error)
        for sent, failure in (note, failure_of(noted)), (lone_note, failures[-1]):
            self.possible.add(sent)
            self.promised += [] if failure else [sent]
        self.traffic.judge(failures, kills)
        if any(failures):  # Only once its token is revoked can no byte of a failed put land late.
            self.recover()
        data, now = data.reshape(ROWS, -1), destination.read().reshape(ROWS, -1)
        for (where, _), failure in zip(moves, failures, strict=False):
            if failure:
                assert ((now[where] == data[where]) | (now[where] == before[where])).all()
            before[where] = now[where] if failure else data[where]
        assert np.array_equal(now, before)
        assert np.array_equal(source.read(), data.ravel())
        self.rounds += 1

    def recover(self):
        self.owned.revoke(self.theirs.token)
        self.prepared.close()
        while True:
            kills = self.traffic.kills
            try:
                return self.renew_token()
            except gpuferry.Unavailable as error:
                self.traffic.judge([error], kills)

    def run(self):
        while self.traffic.running:
            self.round()

    def check_notifications(self):
        self.theirs.notify(b"end")
        heard = list(iter(lambda: self.owned.receive(10), b"end"))
        assert len(set(heard)) == len(heard)
        assert set(self.promised) <= set(heard) <= self.possible


class Traffic:
    def __init__(self, nodes, seed, carrier="local"):
        self.random, self._stack = np.random.default_rng(seed), ExitStack()
        #: Odd from just before a kill until every flow has got over it.
        self.kills, self.running = 0, True
        self.failures, self.successes = [], 0
        clients = [self._stack.enter_context(it.connect(30, carrier=carrier)) for it in nodes * 2]
        kinds = KINDS if carrier == "local" else ["cuda:0"]
        self.flows = [
            Flow(
                self, clients[a], clients[b], (self.pick(kinds), self.pick(kinds)), width, seed + n
            )
            for n, ((a, b), width) in enumerate(
                zip([(0, 2), (0, 3), (1, 2), (1, 3), (2, 1), (3, 0)], WIDTHS * 2, strict=True)
            )
        ]

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def judge(self, failures, kills_before):
        self.successes += failures.count(None)
        for failure in filter(None, failures):
            assert self.kills % 2 or self.kills != kills_before, f"with no kill: {failure!r}"
            assert isinstance(failure, gpuferry.Unavailable | gpuferry.Cancelled), repr(failure)
            self.failures.append(failure)

    def restart(self, nodes, how):
        time.sleep(self.random.random() / 10)
        self.kills += how == signal.SIGKILL
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda node: node.restart(how), nodes))
        self._await_progress()
        self.kills += how == signal.SIGKILL

    def _await_progress(self):
        for flow, running in zip(self.flows, self._running, strict=True):
            enough = flow.rounds + 2
            eventually(lambda: running.done() or flow.rounds >= enough, 60)
            if running.done():
                running.result()

    def __enter__(self):
        threads = self._stack.enter_context(ThreadPoolExecutor(len(self.flows)))
        self._running = [threads.submit(flow.run) for flow in self.flows]
        return self

    def __exit__(self, failed, *_):
        self.running = False
        with self._stack:
            for flow, running in zip(self.flows, self._running, strict=True):
                running.result()
                if not failed:
                    flow.check_notifications()
            for flow in [] if failed else self.flows:
                protocol = flow.client._session.reconnecting
                assert protocol._submitted == protocol._followers == protocol._requests == {}
