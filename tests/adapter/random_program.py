"""Run a seeded random program on whichever package `import nixl` gives, and print each outcome.

A program's choices follow from its seed and the outcomes so far. It keeps clear only of what NIXL
leaves undefined, which is a transfer over memory that has been deregistered since it was located.
"""

import os
import random
import sys
import zlib
from collections import Counter

import nixl
import numpy as np
from outcomes import finish, report, see, seen, soon

NAMES, BUFFERS, SIZE, BLOCK, STEPS = "abc", 5, 1024, 64, 600


class Program:
    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        config = nixl.nixl_agent_config(capture_telemetry=True)
        self.agents = {name: nixl.nixl_agent(name, config) for name in "ab"}
        if "RUN_DIR_OF_C" in os.environ:  # It is on another node.
            os.environ["GPUFERRY_RUN_DIR"] = os.environ["RUN_DIR_OF_C"]
        self.agents["c"] = nixl.nixl_agent("c", config)
        shape = len(NAMES), BUFFERS, SIZE
        self.bytes = np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)
        #: How often each (owner, buffer) is registered, and how often that has fallen.
        self.counts, self.drops = Counter(), Counter()
        #: How often it has fallen to 0, which is its "life".
        self.lives = Counter()
        #: For (initiator, owner, buffer), the lives of which the initiator has had metadata.
        self.heard = {}
        self.metadata, self.lists, self.handles, self.sent = [], [], [], Counter()

    def address(self, owner, buffer):
        return self.bytes[NAMES.index(owner), buffer].ctypes.data

    def some_buffers(self):
        return self.random.sample(range(BUFFERS), self.random.choice([1, 1, 2, 3, BUFFERS]))

    def registered(self, owner):
        """Usually buffers that are registered, and now and then any."""
        buffers = [it for it in self.some_buffers() if self.counts[owner, it]]
        return buffers if buffers and self.random.random() < 0.9 else self.some_buffers()

    def reg_list(self, owner, buffers):
        rows = [(self.address(owner, it), SIZE, 0, "") for it in buffers]
        return self.agents[owner].get_reg_descs(rows, "DRAM")

    def register(self, name):
        buffers = self.some_buffers()
        self.agents[name].register_memory(self.reg_list(name, buffers))
        self.counts.update((name, it) for it in buffers)

    def deregister(self, name):
        buffers = self.registered(name)
        # If only some are registered, NIXL fails halfway: it drops them for loopback alone.
        buffers = [it for it in buffers if not self.counts[name, it]] or buffers
        self.agents[name].deregister_memory(self.reg_list(name, buffers))
        for key in ((name, it) for it in buffers):
            self.counts[key] -= 1
            self.drops[key] += 1
            self.lives[key] += not self.counts[key]

    def describe(self, name):
        agent, buffers = self.agents[name], range(BUFFERS)
        # Partial metadata of an agent with no memory leaves that agent half known in NIXL.
        if self.random.random() < 0.7 or not any(self.counts[name, it] for it in buffers):
            data = agent.get_agent_metadata()
        else:
            buffers, connects = self.registered(name), self.random.random() < 0.5
            data = agent.get_partial_agent_metadata(self.reg_list(name, buffers), connects)
        lives = {it: self.lives[name, it] for it in buffers if self.counts[name, it]}
        self.metadata.append((name, data, lives))

    def add(self, name):
        if self.random.random() < 0.7 or not self.metadata:
            self.describe(self.random.choice(NAMES))
        owner, data, lives = self.random.choice(self.metadata[-self.random.choice([1, 1, 5]) :])
        result = self.agents[name].add_remote_agent(data)
        for buffer, life in lives.items():
            self.heard.setdefault((name, owner, buffer), set()).add(life)
        return result

    def remove(self, name):
        peer = self.random.choice(NAMES)
        self.collect(peer)  # NIXL drops what is still on its way when it disconnects.
        self.heard = {key: it for key, it in self.heard.items() if key[:2] != (name, peer)}
        return self.agents[name].remove_remote_agent(peer)

    def check(self, name):
        peer = self.random.choice(NAMES)
        descs = self.random.choice([None, self.reg_list(peer, self.some_buffers()).trim()])
        return self.agents[name].check_remote_metadata(peer, descs)

    def stamp(self, name, owner, buffers):
        """Changes once a list over these buffers is undefined in NIXL. None if it is so already."""
        if name == owner:
            return [self.drops[owner, it] for it in buffers]
        lives = [self.lives[owner, it] for it in buffers]
        heard = [self.heard.get((name, owner, it)) for it in buffers]
        return (
            lives
            if all(not it or life in it for it, life in zip(heard, lives, strict=True))
            else None
        )

    def blocks(self, owner, buffers, half):
        """The sides of a transfer lie in different halves, since they may be the same buffer."""
        starts = range(half * SIZE // 2, (half + 1) * SIZE // 2, BLOCK)
        return [(self.address(owner, it) + at, BLOCK, 0) for it in buffers for at in starts]

    def side(self, name, owner, half):
        """Its blocks, and a test of whether NIXL still defines a transfer over them."""
        buffers = self.registered(owner)
        stamp = self.stamp(name, owner, buffers)
        return self.blocks(
            owner, buffers, half
        ), lambda: stamp is not None and stamp == self.stamp(name, owner, buffers)

    def prepare(self, name):
        agent, peer, made = self.agents[name], self.random.choice(NAMES), []
        for half, (owner, called) in enumerate([(name, "NIXL_INIT_AGENT"), (peer, peer)]):
            blocks, is_defined = self.side(name, owner, half)
            if self.random.random() < 0.5:
                each = SIZE // 2 // BLOCK
                strided = np.array([(*it, BLOCK, each) for it in blocks[::each]], np.uint64)
                handle = agent.prep_xfer_dlist(called, strided, "DRAM")
            else:
                handle = agent.prep_xfer_dlist(called, blocks, "DRAM")
            made.append((handle, len(blocks), is_defined))
        self.lists.append((name, peer, *made))

    def indices(self, *counts):
        count = self.random.randint(1, min(counts))
        if self.random.random() < 0.3:
            return [list(range(count))] * 2
        return [self.random.sample(range(it), count) for it in counts]

    def note(self):
        return self.random.choice([b"", b"%d" % self.random.randrange(1000)])

    def make(self, _):
        if not self.lists:
            return None
        name, peer, *sides = self.random.choice(self.lists[-4:])
        (here, there), counts, tests = zip(*sides, strict=True)
        if not all(it() for it in tests):
            return "undefined"
        ours, theirs = self.indices(*counts)
        operation, note = self.random.choice(["READ", "WRITE"]), self.note()
        handle = self.agents[name].make_prepped_xfer(operation, here, ours, there, theirs, note)
        self.handles.append([name, peer, handle, tests, note])
        return self.post(name, self.handles[-1])

    def initialize(self, name):
        agent, peer = self.agents[name], self.random.choice(NAMES)
        blocks, tests = zip(self.side(name, name, 0), self.side(name, peer, 1), strict=True)
        lists = [
            agent.get_xfer_descs([some[it] for it in rows], "DRAM")
            for some, rows in zip(blocks, self.indices(*map(len, blocks)), strict=True)
        ]
        operation, note = self.random.choice(["READ", "WRITE"]), self.note()
        self.handles.append(
            [name, peer, agent.initialize_xfer(operation, *lists, peer, note), tests, note]
        )
        return self.post(name, self.handles[-1]) if self.random.random() < 0.8 else None

    def post(self, _, entry=None):
        if not self.handles:
            return None
        name, peer, handle, tests, _ = entry = entry or self.random.choice(self.handles[-6:])
        if not all(it() for it in tests):
            return "undefined"
        agent, note = self.agents[name], self.note()
        state = finish(agent, handle, note)
        entry[-1] = note or entry[-1]
        self.sent[peer] += bool(entry[-1])
        figures = agent.get_xfer_telemetry(handle)
        return state, figures.totalBytes, figures.descCount, zlib.crc32(self.bytes)

    def poll(self, _):
        if self.handles:
            name, _, handle, *_ = self.random.choice(self.handles)
            return self.agents[name].check_xfer_state(handle)

    def release(self, _):
        if self.handles:
            name, _, handle, *_ = self.handles.pop(self.random.randrange(len(self.handles)))
            return self.agents[name].release_xfer_handle(handle)

    def notify(self, name):
        self.agents[name].send_notif(peer := self.random.choice(NAMES), self.note())
        self.sent[peer] += 1

    def collect(self, name):
        """Nothing orders a lone notification and a transfer's, so they are sorted."""
        agent, expected = self.agents[name], self.sent.pop(name, 0)
        soon(lambda: sum(map(len, agent.update_notifs().values())) >= expected)
        notes, agent.notifs = agent.update_notifs(), {}
        return {sender: sorted(it) for sender, it in notes.items()}

    def run(self):
        weights = {
            **{"register": 3, "deregister": 3, "describe": 1, "add": 6, "remove": 1, "check": 2},
            **{"prepare": 4, "make": 4, "initialize": 5, "post": 4, "poll": 1, "release": 1},
            **{"notify": 2, "collect": 2},
        }
        for step, call in enumerate(self.random.choices([*weights], [*weights.values()], k=STEPS)):
            name = self.random.choice(NAMES)
            see(f"seed {self.seed}, step {step}: {name}.{call}", getattr(self, call), name)
        seen[f"seed {self.seed}, at the end"] = repr(
            [sorted(self.collect(it).items()) for it in NAMES]
        )


# It is kept to the end, since NIXL may crash as it frees an agent before its handles.
program = Program(int(sys.argv[1]))
program.run()
report()
