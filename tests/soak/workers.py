"""Run a workload on a thread, and judge its failures by what the daemons were going through."""

import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress

import numpy as np

import gpuferry
from tests.support.hardware import noise

RELEASED = 2


class Worker:
    """Owns a thread and its clients. It has what a `Flow` needs of a `Traffic`."""

    def __init__(self, soak, workload, nodes, seed, folder):
        self.soak, self.workload, self.nodes, self.folder = soak, workload, nodes, folder
        self.name = f"{workload.__name__} on {' '.join(map(str, nodes))}"
        self.random, self.clients = np.random.default_rng(seed), {}
        self.rounds, self.failures, self.error = 0, Counter(), None
        #: The position in the soak's troubles at which this round began.
        self.kills = 0
        self.thread = threading.Thread(target=self._run, name=self.name, daemon=True)

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def noise(self, size):
        return noise(size, self.random.integers(1 << 30))

    def hold(self, thing):
        self.at_end(thing.close)
        return thing

    def at_end(self, close):
        self._closing.append(close)

    def judge(self, failures, _=None):
        troubles = self.soak.troubles[self.kills :]
        excuses = {it for trouble in troubles for it in trouble.excuses(RELEASED in self.nodes)}
        for failure in filter(None, failures):
            if type(failure) not in excuses:
                names = [it.name for it in troubles]
                raise AssertionError(f"{self.name}, during {names}: {failure!r}") from failure
            self.failures[type(failure).__name__] += 1

    def _client(self, position, node):
        """The same one throughout, unless it has had cause to end."""
        if client := self.clients.get(position):
            try:
                client.status()
                return client
            except gpuferry.Unavailable:
                self.clients.pop(position).close()
                if not any(it.ends_clients for it in self.soak.troubles[self.kills :]):
                    raise AssertionError(f"{self.name}: its client has ended") from None
        patience = {} if node == RELEASED else {"reconnect": 60}
        self.clients[position] = gpuferry.connect(self.soak.nodes[node].run_dir, 60, **patience)
        return self.clients[position]

    def _run_workload(self):
        with ExitStack() as stack:
            self._closing = []
            stack.callback(lambda: [self._close(it) for it in reversed(self._closing)])
            for _ in self.workload(self, *(self._client(*it) for it in enumerate(self.nodes))):
                self.rounds, self.kills = self.rounds + 1, len(self.soak.troubles) - 1
                if not self.soak.running:
                    return

    def _close(self, close):
        try:
            close()
        except gpuferry.Error as error:
            self.judge([error])

    def _run(self):
        try:
            while self.soak.running:
                try:
                    self._run_workload()
                except gpuferry.Error as error:
                    self.judge([error])
                    time.sleep(0.05)
        except BaseException as error:
            self.error = error
        for client in self.clients.values():
            with suppress(gpuferry.Error):
                client.close()
