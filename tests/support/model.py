"""Random steps by several clients of two daemons, with a model of every byte."""

import itertools
import signal
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest

import gpuferry
from tests.support import faults
from tests.support.hardware import STANDIN, fault, memory, noise
from tests.support.processes import child, eventually

ROWS, CLIENTS = 24, 4
WIDTHS = 1, 700, 40_000, 400_000
KINDS = "plain", "cpu", "cuda:0", "private"
SHORTAGES = ["descriptors", "address space", *["full", "pin", "handles"] * STANDIN]
SHORTAGE_ERRORS = {gpuferry.LimitExceeded, gpuferry.DeviceError, gpuferry.Unavailable}
DELAYS = ["frozen", "huge request", *["erratic", "erratic", "busy"] * STANDIN]


@dataclass(eq=False)
class Held:
    client: gpuferry.Client
    memory: object
    region: gpuferry.Region
    expected: np.ndarray
    #: Rows that this round's transfers have not yet taken.
    free: list = field(default_factory=list)
    open: bool = True

    def read(self):
        return self.memory.read().reshape(self.expected.shape)


@dataclass(eq=False)
class Move:
    ours: Held
    theirs: Held
    token: str
    target: Held
    where: tuple
    data: np.ndarray
    note: bytes
    start: Callable[[], gpuferry.Transfer]
    #: What it may fail with, after what was done to it.
    excuses: set
    transfer: gpuferry.Transfer | None = None


def doomed(run_dir, token, kind, shape):
    """Owns a region, and puts it over the first rows of another until it is killed."""
    ferry, made = gpuferry.connect(run_dir, name="doomed"), memory(kind, shape[0] * shape[1])
    made.write(noise(shape[0] * shape[1], 0))
    mine, theirs = ferry.register(made.view(shape)), ferry.open(token)
    ferry.put(mine[0], theirs[0]).wait()
    print(mine.share())
    while True:
        for transfer in [ferry.put(mine[row], theirs[row]) for row in range(shape[0])]:
            transfer.wait()


class Model:
    def __init__(self, daemons, seed, troubles=SHORTAGES + DELAYS):
        self.daemons, self.random, self.troubles = daemons, np.random.default_rng(seed), troubles
        self.names, self._serials = {}, itertools.count()
        self.clients = [self.connect(position) for position in range(CLIENTS)]
        self.held, self.notes, self.outcomes = [], 0, set()
        #: Memory of closed regions, which is registered again later.
        self.spare = {}

    def connect(self, position):
        self.names[position] = name = f"model {next(self._serials)}"
        return gpuferry.connect(self.daemons[position % 2].run_dir, name=name)

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def register(self):
        client, kind, width = self.pick(self.clients), self.pick(KINDS), self.pick(WIDTHS)
        spare = self.spare.setdefault((kind, width), [])
        made = spare.pop() if spare else memory(kind, ROWS * width)
        made.write(data := noise(ROWS * width, self.random.integers(1 << 30)))
        made.spare = spare
        region = client.register(made.view((ROWS, width)))
        self.held.append(Held(client, made, region, data.reshape(ROWS, width)))

    def choose_move(self):
        ours = self.pick(self.held)
        theirs = self.pick([it for it in self.held if it.expected.shape == ours.expected.shape])
        count, putting = int(self.random.integers(1, 9)), self.random.random() < 0.5
        if min(len(ours.free), len(theirs.free)) < 2 * count:
            return None
        width = ours.expected.shape[1]
        columns = self.pick([np.s_[:], np.s_[width // 3 :]])
        near, far = (([it.free.pop() for _ in range(count)], columns) for it in (ours, theirs))
        if count == 1:
            near, far = (near[0][0], columns), (far[0][0], columns)
        token, excuses = theirs.region.share(write=True), set()
        self.notes += 1
        options = {"notify": b"%d" % self.notes, "priority": self.pick(["high", "normal", "low"])}
        if self.random.random() < 0.1:
            options["timeout"], excuses = (
                self.random.random() / 200 + 1e-6,
                {gpuferry.DeadlineExceeded},
            )
        remote = ours.client.open(token)
        sides = ours.region[near], remote[far]
        if self.random.random() < 0.1:
            refused = ours.client.put(ours.region[[0, 1]], remote[[0, ROWS]], notify=b"refused")
            assert isinstance(failure_of(refused), gpuferry.InvalidRequest)
        start = (
            partial(ours.client.put, *sides, **options)
            if putting
            else partial(ours.client.get, *sides[::-1], **options)
        )
        (source, reads), (target, writes) = ((ours, near), (theirs, far))[:: 1 if putting else -1]
        data = source.expected[reads].copy()
        return Move(ours, theirs, token, target, writes, data, options["notify"], start, excuses)

    def disturb(self, moves):
        move = self.pick(moves)
        victim = self.pick([move.ours, move.theirs])
        match self.pick(["cancel", "revoke", "close", "drop", "ctrl-c", "handler", "", ""]):
            case "cancel":
                move.excuses.add(gpuferry.Cancelled)
                move.transfer.cancel()
            case "revoke":
                move.excuses.add(gpuferry.AccessDenied)
                move.theirs.region.revoke(move.token)
            case "close":
                self.note_closed([victim], moves)
                victim.region.close()
            case "drop":
                self.note_closed([it for it in self.held if it.client is victim.client], moves)
                self.drop(victim.client)
            case "ctrl-c":
                self.ctrl_c(move, moves)
            case "handler":
                with faults.at_point(self.random.integers(20), victim.region.close) as reached:
                    failure_of(move.transfer)
                self.note_closed([victim] * len(reached), moves)

    def note_closed(self, gone, moves):
        for it in moves:
            if it.ours in gone or it.theirs in gone:
                it.excuses |= {gpuferry.NotFound, gpuferry.Unavailable}
        for it in gone:
            it.open = False

    def ctrl_c(self, move, moves):
        client = move.ours.client
        with suppress(KeyboardInterrupt), faults.at_point(self.random.integers(20), faults.ctrl_c):
            failure_of(move.transfer)
        try:
            client.status()
        except gpuferry.Unavailable:
            self.note_closed([it for it in self.held if it.client is client], moves)
            client.close()
            position = self.clients.index(client)
            self.clients[position] = self.connect(position)

    def move_a_tensor(self):
        """Its old address soon belongs to another tensor, which a put must not reach."""
        import torch

        owner, held = self.pick(self.clients), self.pick([it for it in self.held if it.open])
        tensor = torch.zeros(held.expected.shape, dtype=torch.uint8)
        with owner.register(tensor) as region:
            remote = held.client.open(region.share(write=True))
            tensor.untyped_storage().resize_(0)
            successors = [torch.zeros(held.expected.shape, dtype=torch.uint8) for _ in range(4)]
            with pytest.raises(gpuferry.Error, match="freed or moved"):
                held.client.put(held.region, remote).wait()
        assert not any(it.any() for it in successors)

    def drop(self, client):
        """Its connection drops with no farewell, and all that it held must go."""
        position = self.clients.index(client)
        name = self.names[position]
        self.clients[position] = watcher = self.connect(position)
        assert name in attached(watcher)
        client._session.disconnect()
        eventually(lambda: name not in attached(watcher))

    def kill_a_process(self):
        """SIGKILL, perhaps after SIGSTOP, while it writes to one of us and we read from it."""
        self.round()
        held, daemon = self.pick([it for it in self.held if it.open]), self.pick(self.daemons)
        data = noise(held.expected.size // 2, 0).reshape(ROWS // 2, -1)
        token, kind = held.region.share(write=True), self.pick(KINDS)
        with daemon.connect() as watcher:
            with child(doomed, daemon.run_dir, token, kind, data.shape) as process:
                theirs = held.client.open(process.hear())
                assert "doomed" in attached(watcher)
                time.sleep(self.random.random() / 100)
                if self.random.random() < 0.3:
                    process.send_signal(signal.SIGSTOP)
                gets = [
                    held.client.get(theirs[row], held.region[len(data) + row])
                    for row in range(len(data))
                ]
            failures = [failure_of(get) for get in gets]
            eventually(lambda: "doomed" not in attached(watcher))
        held.region.revoke(token)
        now = held.read()
        assert ((now == np.vstack([data, data])) | (now == held.expected)).all()
        assert np.array_equal(now[0], data[0])
        for failure, got, wanted in zip(failures, now[len(data) :], data, strict=True):
            assert isinstance(failure, gpuferry.NotFound | gpuferry.Unavailable | None), failure
            assert failure or np.array_equal(got, wanted)
        held.expected[:] = now

    def run(self, moves):
        trouble = self.pick(self.troubles) if self.random.random() < 0.25 else None
        with inflicted(trouble, self.pick(self.daemons)):
            for move in moves:
                move.transfer = move.start()
            if trouble in SHORTAGES:
                for move in moves:
                    move.excuses |= SHORTAGE_ERRORS
            else:
                self.disturb(moves)
            for move in moves:
                failure_of(move.transfer)

    def judge(self, moves):
        failures = {move: failure_of(move.transfer) for move in moves}
        for move in moves:  # Only from now on can no byte of a failed put land late.
            if move.theirs.open:
                move.theirs.region.revoke(move.token)
        notes = [note for client in self.clients for note in client.notifications()]
        assert len(set(notes)) == len(notes)
        assert set(notes) <= {move.note for move in moves}
        found = {it: it.read() for it in self.held}
        for move, failure in failures.items():
            self.outcomes.add(type(failure))
            now, before = found[move.target][move.where], move.target.expected[move.where]
            assert failure is None or type(failure) in move.excuses, failure
            if failure is None:
                receipt = move.transfer.wait()
                assert receipt.nbytes == move.data.size
                assert receipt.reason or not receipt.staged
                assert move.note in notes or not move.theirs.open
            if failure is None or move.note in notes:
                assert np.array_equal(now, move.data)
            assert ((now == move.data) | (now == before)).all()
            move.target.expected[move.where] = now
        for it, contents in found.items():
            assert np.array_equal(contents, it.expected)

    def round(self):
        # A closed region is watched for one round more, in case a byte lands late.
        closed = [it for it in self.held if not it.open]
        self.held = [it for it in self.held if it.open]
        while len(self.held) < 10:
            self.register()
        for it in self.held:
            it.free = self.random.permutation(ROWS).tolist()
        if moves := list(filter(None, (self.choose_move() for _ in range(8)))):
            self.run(moves)
            self.judge(moves)
        if self.random.random() < 0.05 and any(it.open for it in self.held):
            self.move_a_tensor()
        for it in closed:
            assert np.array_equal(it.read(), it.expected)
            it.memory.spare.append(it.memory)

    def close(self):
        for client in self.clients:
            with suppress(gpuferry.Error):
                client.close()


def attached(watcher):
    return {client.name for client in watcher.status().clients}


def inflicted(trouble, daemon):
    if trouble in SHORTAGES:
        return faults.short_of(trouble, daemon)
    if trouble == "frozen":  # Long enough for the other daemon to recall its windows.
        return faults.frozen_for(0.4, daemon)
    if trouble == "huge request":
        return faults.beside_a_huge_request(daemon)
    return fault(daemon, trouble) if trouble else nullcontext()


def failure_of(transfer):
    try:
        transfer.wait(60)
    except gpuferry.Error as error:
        return error
    return None
