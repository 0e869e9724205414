"""Wait until a version of the weights is whole on this node, and then take it."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from google.protobuf.message import DecodeError

from gpuferry import Client, Error, InvalidRequest, NotFound, Unavailable, Unsupported
from gpuferry.v1 import weights_pb2 as pb
from gpuferry.weights._applying import Applier, Held, one_by_one
from gpuferry.weights._fetching import Fetcher
from gpuferry.weights._layout import mask_of
from gpuferry.weights._mailbox import Mailbox, own_client
from gpuferry.weights._manifests import checked_integer, read_manifests
from gpuferry.weights._resharding import Catalog
from gpuferry.weights._subscription import Subscription, Surroundings
from gpuferry.weights._workers import Workers
from gpuferry.weights.shards import register_boxes

if TYPE_CHECKING:
    from gpuferry import aio

_TICK_SECONDS = 0.25
# How long `wait` waits to hear of the very latest versions, and `close` for its farewells to go.
_LEAVING_SECONDS = 3
_BRIEF_SECONDS = 1
_THREADS_PER_PUBLISHER, _MOST_THREADS = 4, 128


class Subscriber:
    """One rank of a replica. Use it from one thread at a time.

    It owns a client, some threads and its share in the node's buffers, until `close`.
    """

    def __init__(
        self,
        ferry: "Client | aio.Client",
        tokens: str | Sequence[str],
        tensors: Mapping[str, Any] | None = None,
        device: Any = None,
    ) -> None:
        """`tokens` are those of all the publishers. This raises unless they can fill `tensors`.

        Each value of `tensors` is an array, a DTensor or a `Shard`. With none, every tensor is
        fetched, for the method `tensors`. Versions wait on `device`, or by default on the host. On
        a publisher's own node they are read from its snapshots, unless `device` is another.
        """
        self._ferry, self._lock = own_client(ferry, "subscriber"), threading.Condition()
        self._subscriptions: list[Subscription] = []
        self._closed = self._is_interrupted = False
        #: The version that the trackers have been asked for, and whether `wait` has returned it.
        self._wanted: int | None = None
        self._is_held = False
        #: What `wait` returned last.
        self._latest = -math.inf
        try:
            self._open(tokens, tensors, device)
        except BaseException:
            self.close()
            raise

    def _open(
        self, tokens: str | Sequence[str], tensors: Mapping[str, Any] | None, device: Any
    ) -> None:
        ferry, node = self._ferry, self._ferry.status().address
        manifests = read_manifests(ferry, tokens, node)
        catalog = Catalog(list(manifests.values()))
        self._applier: Applier | None = None
        if tensors is None:
            self._tensors = {name: catalog.tensor(name) for name in catalog.names}
            needed = list(self._tensors.values())
        else:
            arrays, boxes = register_boxes(ferry, tensors, skip_replicas=False)
            needed = catalog.tensors_for(boxes)
            self._applier = Applier(ferry, arrays, boxes, needed)
        self._device = "" if device is None else ferry.allocate(0, device=device).parts[0].device
        pool = Workers(
            "gpuferry-fetch", min(_THREADS_PER_PUBLISHER * len(manifests), _MOST_THREADS)
        )
        self._around = Surroundings(
            ferry, self._lock, Mailbox(ferry), pool, Fetcher(ferry), node, self._device
        )
        positions: list[list[int]] = [[] for _ in manifests]
        for source in (it for tensor in needed for it in tensor.sources):
            positions[source.publisher].append(source.box)
        self._subscriptions = [
            Subscription(self._around, title, manifest, mask_of(some))
            for (title, manifest), some in zip(manifests.items(), positions, strict=True)
        ]
        threading.Thread(None, self._listen, "gpuferry-subscriber", daemon=True).start()
        with self._lock:
            self._tell_all(Subscription.report)
            while not all(it.has_joined for it in self._subscriptions):
                self._raise_any_failure()
                self._lock.wait(_TICK_SECONDS)

    def _tell_all(self, tell: Callable[[Subscription], None]) -> None:
        for subscription in self._subscriptions:
            tell(subscription)
        self._around.mailbox.wake()

    def _listen(self) -> None:
        mailbox, wait = self._around.mailbox, _TICK_SECONDS
        by_publisher = {it.manifest.publisher: it for it in self._subscriptions}
        try:
            while not self._closed:
                messages = mailbox.receive(wait)
                with self._lock:
                    for message in () if self._closed else messages:
                        with suppress(DecodeError):
                            reply = pb.Reply.FromString(message)
                            if subscription := by_publisher.get(reply.publisher):
                                subscription.hear(reply)
                    for subscription, error in mailbox.failures().items():
                        subscription.sending_failed(error)
                    now = time.monotonic()
                    wait = min(it.keep_alive(now) for it in self._subscriptions)
                    wait = max(0, min(wait, _TICK_SECONDS) if mailbox.is_sending else wait)
                    self._lock.notify_all()
        except Error as error:  # The client has ended.
            with self._lock:
                for subscription in self._subscriptions:
                    subscription.end(Unavailable(f"cannot be reached: {error}"))
                self._lock.notify_all()

    def _check_open(self) -> None:
        if self._closed:
            raise Unavailable("the subscriber has been closed")

    def _raise_any_failure(self) -> None:
        self._check_open()
        if failure := next(filter(None, (it.failure() for it in self._subscriptions)), None):
            if not self._is_held:
                self._want(None)
            raise failure

    def _want(self, version: int | None) -> None:
        if (version, False) != (self._wanted, self._is_held):
            self._wanted, self._is_held = version, False
            self._tell_all(lambda it: it.want(version))

    def wait(self, timeout: float | None = None, version: int | None = None) -> int:
        """Return once a version newer than the last one returned is whole on this node.

        With `version`, wait for exactly that one, or raise `NotFound` if it can no longer be had.
        The model is not touched. After `TimeoutError`, a fetch that has begun goes on.
        """
        if timeout is not None and not (isinstance(timeout, Real) and timeout >= 0):
            raise InvalidRequest(f"timeout: {timeout!r} is not a number of seconds")
        version = None if version is None else checked_integer(version, "version")
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with self._lock:
            self._check_open()
            if version is None:
                version = self._await_newer(deadline)
            elif not (self._is_held and self._wanted == version):
                self._want(version := int(version))
                if not self._await_wanted(deadline):
                    raise NotFound(f"version {version}: has been overwritten, or was skipped")
        if self._applier:
            self._applier.prepare(self._held())
        self._latest = version
        return version

    def _await_newer(self, deadline: float) -> int:
        subscriptions, refused = self._subscriptions, set[int]()
        if (left := deadline - time.monotonic()) > 0 and (self._is_held or self._wanted is None):
            self._tell_all(Subscription.report)
            self._lock.wait_for(
                lambda: all(it.is_answered or it.failure() for it in subscriptions),
                min(left / 2, _BRIEF_SECONDS),
            )
        while True:
            common = set.intersection(*({*it.reply.versions} for it in subscriptions))
            newer = sorted(it for it in common - refused if it > self._latest)
            # An earlier call may have left a request. We go on with it if its version exists.
            reached = min(max(it.reply.versions, default=-math.inf) for it in subscriptions)
            if self._wanted is None or not self._latest < self._wanted <= reached:
                if not newer:
                    self._pause(deadline, "no newer version has been published")
                    continue
                # The trainer has overtaken us. Publishers spare the oldest that is being fetched.
                self._want(newer[0] if refused else newer[-1])
            version = self._wanted
            assert version is not None
            if self._await_wanted(deadline):
                return version
            refused.add(version)

    def _await_wanted(self, deadline: float) -> bool:
        """Returns False if it can no longer be had."""
        while not (self._is_held or all(it.is_ready for it in self._subscriptions)):
            if any(it.is_refused for it in self._subscriptions):
                self._want(None)
                return False
            late = next(it for it in self._subscriptions if not it.is_ready)
            is_listed = self._wanted in late.reply.versions
            state = "not whole on this node" if is_listed else "not published"
            if late.reply.blocked:
                state = "held up by subscribers on this node that have not applied their versions"
            self._pause(deadline, f"{late.title}: version {self._wanted} is {state}")
        if not self._is_held:
            for subscription in self._subscriptions:
                subscription.hold()
            self._is_held = True
        return True

    def _pause(self, deadline: float, why: str) -> None:
        self._raise_any_failure()
        if (left := deadline - time.monotonic()) <= 0 or self._is_interrupted:
            raise TimeoutError(f"{why} yet")
        self._lock.wait(min(left, 60))

    def _interrupt(self, is_interrupted: bool) -> None:
        """While this is set, `wait` times out at once. That is how asyncio cancels it."""
        with self._lock:
            self._is_interrupted = is_interrupted
            self._lock.notify_all()

    def _held(self) -> Held:
        with self._lock:
            self._check_open()
            if not self._is_held:
                raise InvalidRequest("no version is ready; call wait first")
            return tuple(tuple(it.held.values()) for it in self._subscriptions)

    def apply(self) -> int:
        """Copy the version that `wait` returned into the arrays, and return its number.

        The copy follows the work on the current stream, and is complete on return.
        """
        if not self._applier:
            raise Unsupported("this subscriber was given no arrays; use tensors()")
        self._applier.prepare(held := self._held())
        self._applier.apply(held)
        with self._lock:
            version = self._wanted
            assert version is not None
            self._want(None)
        return version

    def tensors(
        self, convert: Callable[[Any], Any] = np.asarray, device: Any = None
    ) -> Iterator[tuple[str, Any]]:
        """Yield the names and whole tensors of the version that `wait` returned.

        `convert` makes each array, as `torch.from_dlpack` does. Each is valid until the next, since
        all share one piece of memory on `device`, or by default where the versions wait.
        """
        if self._applier:
            raise Unsupported("this subscriber was given arrays; use apply()")
        held, version = self._held(), self._wanted

        def generate() -> Iterator[tuple[str, Any]]:
            views = one_by_one(self._ferry, held, self._tensors, device or self._device or "cpu")
            for name, view in views:
                # Had the version been released, its buffers might have been overwritten.
                if self._held() != held or self._wanted != version:
                    raise InvalidRequest("wait was called before tensors() had finished")
                yield name, convert(view)
            with self._lock:
                if self._wanted == version:
                    self._want(None)

        return generate()

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._lock.notify_all()
        if self._subscriptions:
            self._leave()
        self._ferry.close()
        if self._subscriptions:
            self._around.pool.stop()
            self._around.mailbox.close()
            for subscription in self._subscriptions:
                subscription.forget_buffers()
        self._applier = None

    def _leave(self) -> None:
        """Tell the publishers, unless a fetch is stuck. They then notice the silence."""
        self._around.fetcher.stop()
        if self._around.pool.stop(_LEAVING_SECONDS):
            with self._lock:
                self._tell_all(lambda it: it.report(leaving=True))
            self._around.mailbox.finish_sending(_BRIEF_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
