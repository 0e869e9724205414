"""A simulation: how long many nodes take to get one version, under the real tracker.

No byte moves. Every node has a full-duplex link, which its fetches share evenly, and the network
between the links is never the limit. The tracker is the real one, and answers real messages one
batch at a time. It is charged the CPU time that it takes here, and a fixed time for each message.
"""

import heapq
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated

import typer

from gpuferry.bench.workloads import WORKLOADS
from gpuferry.v1 import weights_pb2 as pb
from gpuferry.weights._layout import Layout, packed
from gpuferry.weights._tracker import Tracker

#: One way, between two processes on different nodes.
LATENCY = 200e-6
#: For two nodes to open a link, the first time that one fetches from the other.
HANDSHAKE = 2e-3
#: The tracker's thread takes this long to receive one message, or to send one.
MESSAGE_SECONDS = 30e-6
TICK = 0.25


@dataclass(eq=False)
class Node:
    name: str
    serial: int = 0
    version: int | None = None
    tokens: dict[int, str] = field(default_factory=dict)
    #: By order: whether it has ended.
    orders: dict[int, bool] = field(default_factory=dict)
    linked: set["Node"] = field(default_factory=set)
    uploads: list["Flow"] = field(default_factory=list)
    downloads: list["Flow"] = field(default_factory=list)
    ready_at: float | None = None


@dataclass(eq=False)
class Flow:
    source: Node
    target: Node
    order: int
    left: float
    rate: float = 0
    since: float = 0
    #: Only its latest event counts.
    events: int = 0


class Simulation:
    def __init__(self, count: int, bytes_a_second: float) -> None:
        rows = WORKLOADS["weights"].rows
        self._layout = Layout([pb.PublishedBox(dtype="bfloat16", shape=[n, 4096]) for n in rows])
        self.nbytes = int(self._layout.span_lengths.sum())
        self._tracker = Tracker("p", self._layout, ("trainer", "cpu"), sends_deltas=False)
        self._nodes = {it: Node(it) for it in ("trainer", *map(str, range(count)))}
        self._speed, self._now, self._numbers = bytes_a_second, 0.0, itertools.count()
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._inbox: list[bytes] = []
        self._is_tracker_busy, self._next_tick = False, 0.0
        self.sent_bytes = self.tracker_seconds = 0.0

    def run(self) -> float:
        """The seconds from `publish` until the version is whole on the last node."""
        _, *nodes = self._nodes.values()
        for node in nodes:
            node.version = 1
            self._report(node)
        self._run_events()
        began, self.tracker_seconds = self._now, 0
        self._tracker.publish(self._tracker.add_snapshot(0, "trainer"), 1)
        self._serve()
        self._run_events()
        return max(node.ready_at or float("inf") for node in nodes) - began

    def _after(self, seconds: float, work: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self._now + seconds, next(self._numbers), work))

    def _run_events(self) -> None:
        while self._events:
            self._now, _, work = heapq.heappop(self._events)
            work()

    def _report(self, node: Node) -> None:
        node.serial += 1
        report = pb.Report(inbox=node.name, node=node.name, serial=node.serial, request=1)
        report.boxes, report.version = packed(self._layout.all_boxes), 1
        report.tokens.update(node.tokens)
        report.results.update({number: True for number, ended in node.orders.items() if ended})
        self._after(LATENCY, partial(self._arrive, report.SerializeToString()))

    def _arrive(self, message: bytes) -> None:
        self._inbox.append(message)
        if not self._is_tracker_busy:
            self._serve()

    def _serve(self) -> None:
        messages, self._inbox, began = self._inbox, [], time.thread_time()
        for message in messages:
            self._tracker.hear(pb.Report.FromString(message), self._now)
        if self._now >= self._next_tick:
            self._tracker.tick(self._now)
            self._next_tick = self._now + TICK
        replies = [(it.inbox, r.SerializeToString()) for it, r in self._tracker.replies(self._now)]
        busy = time.thread_time() - began + MESSAGE_SECONDS * len(messages)
        for name, reply in replies:
            busy += MESSAGE_SECONDS
            self._after(busy + LATENCY, partial(self._hear, self._nodes[name], reply))
        self._is_tracker_busy, self.tracker_seconds = True, self.tracker_seconds + busy
        self._after(busy, self._tracker_is_free)

    def _tracker_is_free(self) -> None:
        self._is_tracker_busy = False
        if self._inbox:
            self._serve()

    def _hear(self, node: Node, message: bytes) -> None:
        reply, known = pb.Reply.FromString(message), node.orders
        if reply.ready:
            node.ready_at = node.ready_at or self._now
        if new := {it.id: node.name for it in reply.buffers if it.id not in node.tokens}:
            node.tokens |= new
            self._report(node)
        node.orders = {it.id: known.get(it.id, False) for it in reply.orders}
        for order in (it for it in reply.orders if it.id not in known):
            source, layout = self._nodes[order.source], self._layout
            nbytes = layout.span_lengths[layout.spans_in(order.chunk, layout.all_boxes)].sum()
            self.sent_bytes += nbytes * (source.name == "trainer")
            delay = 2 * LATENCY + HANDSHAKE * (source not in node.linked)
            node.linked.add(source)
            self._after(delay, partial(self._begin, Flow(source, node, order.id, float(nbytes))))

    def _begin(self, flow: Flow) -> None:
        flow.source.uploads.append(flow)
        flow.target.downloads.append(flow)
        self._share_links(flow)

    def _end(self, flow: Flow, event: int) -> None:
        if event == flow.events:
            flow.source.uploads.remove(flow)
            flow.target.downloads.remove(flow)
            self._share_links(flow)
            flow.target.orders[flow.order] = True
            self._report(flow.target)

    def _share_links(self, changed: Flow) -> None:
        for flow in dict.fromkeys([*changed.source.uploads, *changed.target.downloads]):
            flow.left -= flow.rate * (self._now - flow.since)
            flow.rate = self._speed / max(len(flow.source.uploads), len(flow.target.downloads))
            flow.since, flow.events = self._now, flow.events + 1
            self._after(max(0, flow.left) / flow.rate, partial(self._end, flow, flow.events))


def main(
    gigabits: Annotated[list[float], typer.Option(help="Each link's speed.")] = [25, 100, 200, 400],  # noqa: B006
) -> None:
    print("A simulation of 16.06 GB, by the links' speed and the number of nodes")
    for speed in gigabits:
        alone = Simulation(1, speed * 1e9 / 8).run()
        for count in 4, 16, 64, 256:
            seconds = (it := Simulation(count, speed * 1e9 / 8)).run()
            print(
                f"{speed:4.0f} Gbit/s, {count:3} nodes: {seconds:5.2f} s, {seconds / alone:.2f} "
                f"times one node's; the trainer sent {it.sent_bytes / it.nbytes:.2f} copies, and "
                f"its tracker worked for {it.tracker_seconds:.2f} s"
            )


if __name__ == "__main__":
    typer.run(main)
