"""Take snapshots of a trainer's weights, and run the tracker that tells nodes where to fetch."""

import logging
import os
import secrets
import threading
import time
import zlib
from collections.abc import Mapping
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from google.protobuf.message import DecodeError

from gpuferry import AccessDenied, Client, Error, InvalidRequest, NotFound, Unavailable
from gpuferry._shared.dtypes import name_of
from gpuferry.v1 import weights_pb2 as pb
from gpuferry.weights import _deltas
from gpuferry.weights._buffers import Buffer, HostAccess, kept_name
from gpuferry.weights._layout import DELTA_BYTES, Layout
from gpuferry.weights._mailbox import Mailbox, own_client
from gpuferry.weights._manifests import checked_integer, share_manifest
from gpuferry.weights._snapshots import SnapshotWriter
from gpuferry.weights._stores import Member, Slot
from gpuferry.weights._tracker import IDLE_SILENCE, Encoding, Tracker
from gpuferry.weights.shards import LocalBox, register_boxes

if TYPE_CHECKING:
    from gpuferry import aio

log = logging.getLogger("gpuferry.weights")

_CAST_DTYPES = "float16", "bfloat16", "float32", "float64"
_TICK_SECONDS = 0.25
_FAREWELL_SECONDS = 1
_MOST_ENCODERS = 8


class Publisher:
    """One trainer rank's share of a model's weights.

    It owns a client, two snapshots and some threads, until `close`. Subscribers can fetch only
    while it is open.
    """

    def __init__(
        self,
        ferry: "Client | aio.Client",
        tensors: Mapping[str, Any],
        dtype: Any = None,
        device: Any = "cpu",
        deltas: bool = True,
        delta_bytes: int = DELTA_BYTES,
    ) -> None:
        """Each value of `tensors` is an array, a DTensor or a `Shard`, and must stay where it is.

        Floating-point tensors of 16 bits or more are cast to `dtype`, which may also be a dict by
        name. Snapshots lie on `device`. With `deltas`, nodes fetch only what has changed, through
        a buffer of at most `delta_bytes` on each.
        """
        self._delta_bytes = checked_integer(delta_bytes, "delta_bytes", 1)
        self._ferry = own_client(ferry, "publisher")
        self._lock, self._publishing = threading.Condition(), threading.Lock()
        self._closed, self._threads = False, list[threading.Thread]()
        try:
            self._open(tensors, dtype, device or "cpu", deltas)
        except BaseException:
            self._ferry.close()
            raise

    def _open(self, tensors: Mapping[str, Any], dtype: Any, device: Any, deltas: bool) -> None:
        ferry, self._id = self._ferry, secrets.token_hex(8)
        with ferry.allocate(0, device=device) as nothing:
            self._device = nothing.parts[0].device
        arrays, boxes = register_boxes(ferry, tensors, skip_replicas=True)
        if isinstance(dtype, Mapping) and (unknown := dtype.keys() - tensors.keys()):
            raise InvalidRequest(f"dtype: there is no tensor {unknown.pop()!r}")
        self._mailbox, node = Mailbox[Member](ferry), ferry.status().address
        manifest = pb.Manifest(publisher=self._id, inbox=self._mailbox.token, node=node)
        manifest.boxes.extend(_described(box, dtype) for box in boxes)
        manifest.delta_bytes = self._delta_bytes
        self._layout = Layout(manifest.boxes, self._delta_bytes)
        self._tracker = Tracker(self._id, self._layout, (node, self._device), deltas)
        self._writer = SnapshotWriter(ferry, arrays, boxes, self._layout, self._device)
        self._snapshots: dict[Slot, Buffer] = {}
        for _ in range(2):
            self._add_snapshot()
        #: What a `Subscriber` needs from this rank. Whoever has it can read the weights.
        self.token = share_manifest(ferry, manifest)
        for name, run in ("tracker", self._track), ("encoder", self._encode):
            self._threads.append(threading.Thread(None, run, f"gpuferry-{name}", daemon=True))
            self._threads[-1].start()

    def _new_buffer(self, nbytes: int, device: str) -> tuple[int, Buffer]:
        layout, number = self._layout, next(self._tracker.numbers)
        name = kept_name(self._id, number)
        return number, Buffer.make(self._ferry, layout, layout.all_boxes, name, nbytes, device)

    def _add_snapshot(self) -> Slot:
        nbytes = self._layout.placement(self._layout.all_boxes).nbytes
        number, snapshot = self._new_buffer(nbytes, self._device)
        self._writer.prepare(snapshot)
        with self._lock:
            self._snapshots[slot := self._tracker.add_snapshot(number, snapshot.token)] = snapshot
        return slot

    def publish(self, version: int) -> None:
        """Take a snapshot, after the work on the current stream. On return the arrays may change.

        `version` must be greater than the last one.
        """
        with self._publishing:
            with self._lock:
                self._check(version)
                slot = self._tracker.take_snapshot()
                given_up = self._snapshots.keys() - self._tracker.origin.slots
                buffers = [self._snapshots.pop(it) for it in given_up]
            for buffer in buffers:  # Its memory lasts while a subscriber still reads it.
                self._writer.forget(buffer)
                buffer.close()
            snapshot = self._snapshots[slot := slot or self._add_snapshot()]
            try:
                self._writer.write(snapshot)
            except Unavailable:  # The daemon has died in mid-copy. The client waits for the next.
                self._writer.write(snapshot)
            with self._lock:
                self._tracker.publish(slot, int(version))
                has_listeners = bool(self._tracker.members)
            if has_listeners:
                self._mailbox.wake()

    def _check(self, version: int) -> None:
        if self._closed:
            raise Unavailable("the publisher has been closed")
        checked_integer(version, "version")
        if (published := self._tracker.published) and version <= published[-1]:
            raise InvalidRequest(f"version: {version} is not greater than {published[-1]}")

    def _track(self) -> None:
        tracker, mailbox, next_tick, pause = self._tracker, self._mailbox, 0.0, None
        with suppress(Error):  # The client has ended, and `publish` will say why.
            while not self._closed:
                messages = mailbox.receive(pause)
                with self._lock:
                    now = time.monotonic()
                    for message in messages:
                        with suppress(DecodeError, zlib.error):
                            tracker.hear(pb.Report.FromString(message), now)
                    if now >= next_tick:
                        self._tick(now)
                        next_tick = now + _TICK_SECONDS
                        is_busy = tracker.is_busy
                    else:
                        is_busy = True  # The next tick will see.
                    replies = tracker.replies(now)
                    if tracker.encoding:
                        self._lock.notify_all()
                    idle_wait = IDLE_SILENCE if tracker.members else None
                for member, reply in replies:
                    mailbox.send(member, member.inbox, reply.SerializeToString())
                pause = _TICK_SECONDS if is_busy or mailbox.is_sending else idle_wait

    def _tick(self, now: float) -> None:
        tracker = self._tracker
        for member, error in self._mailbox.failures().items():
            if tracker.members.get(member.inbox) is member:
                if isinstance(error, NotFound | AccessDenied | InvalidRequest):
                    tracker.forget(member)
                else:
                    tracker.tell_again(member)
        tracker.tick(now)

    def _encode(self) -> None:
        """Work out deltas when a node can use them, so that `publish` need not wait for that."""
        threads = min(_MOST_ENCODERS, len(os.sched_getaffinity(0)))
        access = HostAccess(self._ferry)
        with ThreadPoolExecutor(threads, "gpuferry-encoder") as pool:
            while job := self._next_encoding():
                encoding = job[0]
                try:
                    self._encode_version(pool, access, *job)
                except (Error, RuntimeError) as error:
                    if self._tracker.encoding is encoding and not self._closed:
                        log.warning("this version travels whole, not as deltas: %s", str(error))
                with self._lock:
                    self._tracker.end_encoding(encoding)
                self._mailbox.wake()

    @cached_property
    def _delta_buffer(self) -> Buffer:
        """A publisher whose subscribers are all on its own node never needs it."""
        nbytes = _deltas.buffer_bytes(self._layout, self._layout.all_boxes)
        return self._new_buffer(nbytes, "cpu")[1]

    def _encode_version(
        self, pool: Executor, access: HostAccess, encoding: Encoding, base: Buffer, target: Buffer
    ) -> None:
        layout, deltas = self._layout, self._delta_buffer
        for chunk in range(len(layout.chunk_boxes)):
            spans = _deltas.begin_encoding(deltas, layout.spans_in(chunk, layout.all_boxes))
            jobs = [pool.submit(_deltas.encode, access, base, target, deltas, it) for it in spans]
            wait(jobs)  # If one fails, none may still be writing when we go on.
            for it in jobs:
                it.result()
            with self._lock:
                if self._tracker.encoding is not encoding or self._closed:
                    return
                self._tracker.encoded(encoding, chunk, deltas.token)
            self._mailbox.wake()

    def _next_encoding(self) -> tuple[Encoding, Buffer, Buffer] | None:
        with self._lock:
            self._lock.wait_for(lambda: self._closed or self._tracker.encoding)
            if self._closed or not (it := self._tracker.encoding):
                return None
            return it, self._snapshots[it.base], self._snapshots[it.target]

    def close(self) -> None:
        """Subscribers keep a version that they hold, and can get no other."""
        with self._publishing:
            with self._lock:
                if self._closed:
                    return
                self._closed = True
                self._lock.notify_all()
            self._mailbox.wake()
            for thread in self._threads:
                thread.join(_FAREWELL_SECONDS)
            with self._lock:
                for member in self._tracker.members.values():
                    (reply := self._tracker.reply_to(member)).closed = True
                    self._mailbox.send(member, member.inbox, reply.SerializeToString())
            self._mailbox.finish_sending(_FAREWELL_SECONDS)
            self._ferry.close()
            self._mailbox.close()
            for snapshot in self._snapshots.values():
                self._writer.forget(snapshot)
            self._snapshots.clear()
            del self._writer
            self.__dict__.pop("_delta_buffer", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _described(box: LocalBox, dtype: Any) -> pb.PublishedBox:
    if isinstance(dtype, Mapping):
        dtype = next((dtype[name] for name in box.names if name in dtype), None)
    elif dtype is not None and name_of(dtype) not in _CAST_DTYPES:
        raise InvalidRequest(f"dtype: {name_of(dtype)} is not one of {', '.join(_CAST_DTYPES)}")
    is_cast = dtype is not None and box.part.dtype in _CAST_DTYPES
    return pb.PublishedBox(
        names=box.names,
        dtype=name_of(dtype) if is_cast else box.part.dtype,
        offset=box.offset,
        shape=box.part.shape,
        whole_shape=box.whole_shape,
    )
