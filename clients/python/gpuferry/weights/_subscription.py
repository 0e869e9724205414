"""A subscriber's side of its dealings with one publisher's tracker."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from gpuferry import AccessDenied, Client, Error, InvalidRequest, NotFound, Unavailable
from gpuferry._shared.defaults import RECONNECT_SECONDS
from gpuferry.v1 import weights_pb2 as pb
from gpuferry.weights import _deltas
from gpuferry.weights._buffers import Buffer, kept_name
from gpuferry.weights._fetching import Fetcher
from gpuferry.weights._layout import Layout, packed, unpacked
from gpuferry.weights._mailbox import Mailbox
from gpuferry.weights._workers import Workers

# The seconds between reports, when the tracker has something of ours to look after and when not.
_BUSY_PERIOD, _IDLE_PERIOD = 1, 10
# After so many fetches in a row have failed, `wait` raises the last one's error.
_MOST_FAILURES = 12
_PAUSE_AFTER_FAILURE = 0.05


@dataclass
class Surroundings:
    """What all the subscriptions of one subscriber share."""

    ferry: Client
    #: Guards every subscription, and is notified when one has changed.
    lock: threading.Condition
    mailbox: "Mailbox[Subscription]"
    pool: Workers
    fetcher: Fetcher
    node: str
    device: str


class Subscription:
    """Owns the buffers that the tracker lists for it. Call it with the lock held."""

    def __init__(self, around: Surroundings, title: str, manifest: pb.Manifest, boxes: int) -> None:
        self._around, self.title, self.manifest, self._boxes = around, title, manifest, boxes
        self._layout = Layout(manifest.boxes, manifest.delta_bytes)
        self._serial = self._request = 0
        self._version: int | None = None
        self.reply = pb.Reply()
        self._sent_at = time.monotonic()
        #: The later of the tracker's latest reply, and our first report that it has not answered.
        self._silent_since = self._sent_at
        self._buffers: dict[int, Buffer] = {}
        #: The buffers with the version that the subscriber holds. They stay, whatever we hear.
        self.held: dict[int, Buffer] = {}
        self._mapping: set[int] = set()
        #: For each buffer that was not found: the serial of our first report since then.
        self._not_found: dict[int, int] = {}
        #: How many groups of subscribers on this node we have found that we cannot share with.
        self._group = 0
        #: By order: whether it has succeeded, or None while it runs.
        self._results: dict[int, bool | None] = {}
        self._failures = 0
        self._last_failure: Error | None = None
        #: Why it can go on no longer.
        self._ended: Error | None = None

    # What the subscriber asks.

    def want(self, version: int | None) -> None:
        """This releases whatever it held."""
        self._request, self._version, self.held, self._failures = self._request + 1, version, {}, 0
        self.report()

    @property
    def is_answered(self) -> bool:
        return self.reply.heard == self._serial

    @property
    def has_joined(self) -> bool:
        return self.is_answered and all(it.id in self._buffers for it in self.reply.buffers)

    @property
    def is_refused(self) -> bool:
        return self.reply.request == self._request and self.reply.gone

    @property
    def is_ready(self) -> bool:
        is_mapped = all(it in self._buffers for it in self.reply.pinned)
        return self.reply.request == self._request and self.reply.ready and is_mapped

    def hold(self) -> None:
        self.held = {it: self._buffers[it] for it in self.reply.pinned}

    def failure(self) -> Error | None:
        """Why there is no use in waiting."""
        cause, silence = self._last_failure, time.monotonic() - self._silent_since
        if self._ended:
            return type(self._ended)(f"{self.title}: {self._ended}")
        if cause and self._failures >= _MOST_FAILURES:
            return type(cause)(f"{self.title}: fetching keeps failing: {cause}")
        if silence > RECONNECT_SECONDS and not self.is_answered:
            detail = f": {cause}" if cause else ""
            return Unavailable(f"{self.title}: has not answered for {silence:.0f} s{detail}")
        return None

    # Messages.

    def report(self, leaving: bool = False) -> None:
        if self._ended:
            return
        around, self._sent_at = self._around, time.monotonic()
        if self.is_answered:
            self._silent_since = self._sent_at
        self._serial += 1
        report = pb.Report(
            inbox=around.mailbox.token,
            serial=self._serial,
            node=around.node + "/" * self._group,
            device=around.device,
            boxes=packed(self._boxes),
            request=self._request,
            version=self._version,
            tokens={number: buffer.token for number, buffer in self._buffers.items()},
            results={number: it for number, it in self._results.items() if it is not None},
            leaving=leaving,
        )
        around.mailbox.send(self, self.manifest.inbox, report.SerializeToString())

    def end(self, reason: Error) -> None:
        self._ended = self._ended or reason

    def sending_failed(self, error: Error) -> None:
        self._last_failure = error
        if isinstance(error, NotFound | AccessDenied | InvalidRequest):
            self.end(Unavailable(f"its publisher has gone: {error}"))

    def keep_alive(self, now: float) -> float:
        """Report if that is due, and return the seconds until it next is."""
        is_busy = self._version is not None or bool(self._results) or not self.is_answered
        period = _BUSY_PERIOD if is_busy else _IDLE_PERIOD
        if now >= self._sent_at + period:
            self.report()
        return _IDLE_PERIOD if self._ended else self._sent_at + period - now

    def hear(self, reply: pb.Reply) -> None:
        if reply.serial <= self.reply.serial:
            return
        self.reply, self._silent_since = reply, time.monotonic()
        if reply.closed:
            self.end(Unavailable("its publisher has closed"))
        if self._ended:
            return
        listed = {it.id: it for it in reply.buffers}
        for number in self._buffers.keys() - listed.keys() - self.held.keys():
            self._in_background(self._buffers.pop(number).close)
        self._not_found = {it: since for it, since in self._not_found.items() if it in listed}
        if any(reply.heard >= since for since in self._not_found.values()):
            # It exists, but for another tenant or on a GPU that we cannot see, or its holders have
            # just died. Subscribers that are like us will come to the same group.
            self._group, self._not_found = self._group + 1, {}
            self.report()
            return
        for number in listed.keys() - self._buffers.keys() - self._mapping - self._not_found.keys():
            self._mapping.add(number)
            self._in_background(partial(self._map, listed[number]))
        known, self._results = self._results, {it.id: None for it in reply.orders}
        for order in reply.orders:
            if order.id in known:
                self._results[order.id] = known[order.id]
            else:
                self._in_background(partial(self._fetch, order, dict(self._buffers)))

    # The work that blocks.

    def _in_background(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:  # Otherwise `wait` would wait for ever.
                with self._around.lock:
                    self.end(error if isinstance(error, Error) else Unavailable(repr(error)))
                    self._around.lock.notify_all()

        self._around.pool.submit(run)

    def _map(self, listed: pb.WeightBuffer) -> None:
        ferry, layout, boxes = self._around.ferry, self._layout, unpacked(listed.boxes)
        name, buffer = kept_name(self.manifest.publisher, listed.id), None
        if listed.make and listed.holds_deltas:
            nbytes = _deltas.buffer_bytes(layout, boxes)
            buffer = Buffer.make(ferry, layout, boxes, name, nbytes, "cpu")
        elif listed.make:
            nbytes, device = layout.placement(boxes).nbytes, self._around.device or "cpu"
            buffer = Buffer.make(ferry, layout, boxes, name, nbytes, device)
        else:
            with suppress(NotFound):
                buffer = Buffer(ferry, layout, boxes, ferry.kept(name))
        with self._around.lock:
            self._mapping.discard(listed.id)
            if buffer:
                self._buffers[listed.id] = buffer
            else:
                self._not_found[listed.id] = self._serial + 1
            self.report()
            self._around.lock.notify_all()

    def _fetch(self, order: pb.FetchOrder, buffers: dict[int, Buffer]) -> None:
        failure = None
        try:
            self._around.fetcher.fetch(order, buffers)
        except Error as error:
            failure = type(error)(str(error))
            time.sleep(_PAUSE_AFTER_FAILURE * min(self._failures, _MOST_FAILURES))
        with self._around.lock:
            self._failures = self._failures + 1 if failure else 0
            self._last_failure = failure
            if order.id in self._results:
                self._results[order.id] = not failure
                self.report()

    def forget_buffers(self) -> None:
        self._buffers, self.held = {}, {}
