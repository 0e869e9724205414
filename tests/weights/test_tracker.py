"""The real tracker among modelled subscribers, whose messages are lost, late and out of order.

Subscribers also freeze for longer than the tracker waits, and then carry on as if nothing had
happened. Memory is a version's number for each chunk of each buffer.
"""

import os
from collections import defaultdict
from random import Random

import pytest

from gpuferry.v1 import weights_pb2 as pb
from gpuferry.weights._layout import Layout, packed, unpacked
from gpuferry.weights._tracker import Tracker

LAYOUT = Layout([pb.PublishedBox(dtype="uint8", shape=[n << 10]) for n in (100, 64, 60)])
CHUNKS = range(len(LAYOUT.chunk_boxes))
TORN = "torn"


class World:
    def __init__(self, seed):
        self.random, self.now, self.version = Random(seed), 0.0, 0
        self.tracker = Tracker("p", LAYOUT, ("trainer", "cpu"), sends_deltas=True)
        self.memory, self.post, self.writing, self.encoded = defaultdict(dict), [], None, {}
        places = [("trainer", 7)] * 2 + [("a", 1), ("a", 7), ("a", 7), ("b", 7), ("b", 7), ("c", 6)]
        self.members = {str(at): Member(self, str(at), *it) for at, it in enumerate(places)}

    def train(self):
        """Publishing takes two calls, and others run between them."""
        tracker = self.tracker
        if slot := self.writing:
            self.version, self.writing = self.version + 1, None
            self.memory[slot.id] = dict.fromkeys(CHUNKS, self.version)
            tracker.publish(slot, self.version)
        else:
            number = next(tracker.numbers)
            self.writing = tracker.take_snapshot() or tracker.add_snapshot(number, str(number))
            self.memory[self.writing.id] = dict.fromkeys(CHUNKS, TORN)

    def encode(self):
        if job := self.tracker.encoding:
            if (chunk := self.encoded.get(job, 0)) in CHUNKS:
                self.memory[0][chunk] = tuple(self.memory[it.id][chunk] for it in job[:2])
                self.tracker.encoded(job, chunk, "0")
                self.encoded[job] = chunk + 1
            else:
                self.tracker.end_encoding(job)

    def step(self, is_stormy):
        random, self.now = self.random, self.now + 0.01
        member = random.choice(list(self.members.values()))
        if is_stormy and random.random() < 0.01:
            self.train()
        if is_stormy and random.random() < 0.002:
            member.frozen_until = self.now + random.choice([2, 15])
        if self.now > member.frozen_until:
            member.step()
        self.encode()
        for _ in range(min(3, len(self.post))):
            to, message = self.post.pop(random.randrange(len(self.post)))
            if is_stormy and random.random() < 0.05:
                continue
            to.inbox.append(message) if to else self.tracker.hear(message, self.now)
        self.tracker.tick(self.now)
        self.post += [(self.members[it.inbox], r) for it, r in self.tracker.replies(self.now)]


class Member:
    def __init__(self, world, name, node, boxes):
        self.world, self.report = world, pb.Report(inbox=name, node=node, boxes=packed(boxes))
        self.reply, self.inbox, self.running = pb.Reply(), [], {}
        self.frozen_until = self.sent_at = self.applied = self.updates = 0
        self.held = None

    def send(self):
        self.report.serial += 1
        self.sent_at = self.world.now
        self.world.post.append((None, pb.Report.FromString(self.report.SerializeToString())))

    def want(self, version):
        self.report.request += 1
        self.report.ClearField("version")
        self.report.MergeFrom(pb.Report(version=version))
        self.held = None
        self.send()

    def step(self):
        random, report = self.world.random, self.report
        while self.inbox:
            if (reply := self.inbox.pop()).serial > self.reply.serial:
                self.hear(reply)
        if self.running:
            self.fetch(random.choice(list(self.running)))
        is_answered = self.reply.request == report.request
        if self.held:
            for buffer in self.held:
                for chunk in CHUNKS:
                    if LAYOUT.chunk_boxes[chunk] & unpacked(buffer.boxes):
                        assert self.world.memory[buffer.id].get(chunk) == report.version
            if random.random() < 0.2:
                self.applied, self.updates = report.version, self.updates + 1
                self.want(None)
        elif not report.HasField("version"):
            if newer := [it for it in self.reply.versions if it > self.applied]:
                self.want(random.choice(newer))
        elif is_answered and self.reply.gone:
            self.want(None)
        elif is_answered and self.reply.ready:
            self.held = [it for it in self.reply.buffers if it.id in self.reply.pinned]
        if self.world.now > self.sent_at + 1:
            self.send()

    def hear(self, reply):
        known, self.reply = {it.id for it in self.reply.orders}, reply
        self.running |= {it.id: (it, False) for it in reply.orders if it.id not in known}
        for number in self.report.results.keys() - {it.id for it in reply.orders}:
            del self.report.results[number]
        if (tokens := {it.id: str(it.id) for it in reply.buffers}) != dict(self.report.tokens):
            self.report.ClearField("tokens")
            self.report.tokens.update(tokens)
            self.send()

    def fetch(self, number):
        """It takes two calls, between which the target is torn."""
        (order, base), memory = self.running[number], self.world.memory
        chunk, target = order.chunk, memory[order.target]
        if base is False:
            self.running[number] = order, memory[order.base].get(chunk) if order.base else None
            target[chunk] = memory[order.deltas or order.target][chunk] = TORN
            return
        succeeded = self.report.results[number] = self.world.random.random() > 0.02
        if succeeded and order.source_deltas:
            delta = memory[order.deltas][chunk] = memory[int(order.source_deltas)].get(chunk)
            target[chunk] = delta[1] if isinstance(delta, tuple) and delta[0] == base else TORN
        elif succeeded:
            target[chunk] = memory[int(order.source)].get(chunk)
        del self.running[number]
        self.send()


@pytest.mark.parametrize("seed", range(int(os.environ.get("TRACKER_SEEDS", 8))))
def test_what_is_held_is_whole_and_everybody_catches_up(seed):
    world = World(seed)
    for _ in range(8000):
        world.step(is_stormy=True)
    if world.writing:
        world.train()
    while any(it.applied != world.version for it in world.members.values()):
        world.step(is_stormy=False)
        assert world.now < 200
    assert sum(it.updates for it in world.members.values()) > 30
