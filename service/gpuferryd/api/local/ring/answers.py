"""Tell a client of successes through its ring: by answers, and sooner by the flag."""

import asyncio
from collections.abc import Callable, Sequence

from gpuferry._shared import ring
from gpuferry._shared.pieces import MEMORY
from gpuferry._shared.ring import (
    ANSWER_BYTES,
    ANSWERS,
    ANSWERS_READ,
    ANSWERS_WRITTEN,
    CLIENT_SLEEPS,
    FINISHED,
    LAUNCHED,
    LAUNCHED_BYTES,
    LAUNCHED_ROUTE,
    LAUNCHED_VALUE,
    NEVER_POLLS,
    SOCKET_WRITES,
)
from gpuferryd.api.local.news import COMPACT_ROUTES
from gpuferryd.core.memory.device import Gpu, Mapping
from gpuferryd.core.transfers.transfer import Route, Transfer
from gpuferryd.runtime.poller import Poller

_pack_answer = ring.ANSWER.pack_into


class RingAnswers:
    """The part of `Ring` that writes to the client. That client owns the mapping."""

    # A whole `Ring` has over thirty fields, and without slots Python is then slower to reach them.
    __slots__ = (
        "_answered", "_answers", "_fence", "_gpus", "_mapping", "_memory", "_paths", "_pinning",
        "_poller", "_ring_doorbell", "_routes", "_socket_writes", "_woken", "flag", "words",
    )  # fmt: skip

    def __init__(
        self,
        mapping: Mapping,
        poller: Poller,
        gpus: Sequence[Gpu],
        ring_doorbell: Callable[[], None],
    ) -> None:
        self._mapping, self._poller, self._ring_doorbell = mapping, poller, ring_doorbell
        self._memory = memory = MEMORY[mapping.address : mapping.address + ring.SIZE]
        self.words = memory[: ring.HEADER_BYTES].cast("Q")
        self._answers, self._fence = memory[ring.ANSWERS_AT :], ring.new_fence()
        self._routes, self._paths = memory[ring.ROUTES_AT :], COMPACT_ROUTES.copy()
        self._answered = self._socket_writes = 0
        #: The client's sleep that we last ended.
        self._woken = 0
        #: The `Transfer.flag` for this client. It is 0 until the ring has been pinned.
        self.flag = 0
        self._gpus = gpus if all(gpu.reaches_host for gpu in gpus) else ()
        self._pinning: asyncio.Task[None] | None = None
        mapping.releases[self] = self._pinning_ended

    def answer(self, route: Route, number: int, nbytes: int, seconds: float, waited: float) -> bool:
        words, count = self.words, self._answered
        if words[CLIENT_SLEEPS] == NEVER_POLLS or count - words[ANSWERS_READ] >= ANSWERS:
            return False
        if (path := self._paths.get(route)) is None and (path := self._name(route)) is None:
            return False
        at = count % ANSWERS * ANSWER_BYTES
        _pack_answer(self._answers, at, path, number, nbytes, seconds, waited)
        words[ANSWERS_WRITTEN] = self._answered = count + 1
        with self._fence:
            sleeps = words[CLIENT_SLEEPS]
        if sleeps != self._woken:
            self._woken = sleeps
            self._ring_doorbell()
        return True

    def _name(self, route: Route) -> int | None:
        """Write a route into the ring's table, and give it a number, if there is room."""
        path, text = len(self._paths), "\0".join(route[:2]) + f"\0{route.staged:d}\0{route.reason}"
        if path >= ring.ROUTES or len(data := text.encode()) > ring.ROUTE_BYTES - 2:
            return None
        at = path * ring.ROUTE_BYTES
        self._routes[at : at + 2 + len(data)] = len(data).to_bytes(2, "little") + data
        self._paths[route] = path
        return path

    def note_socket_write(self) -> None:
        self.words[SOCKET_WRITES] = self._socket_writes = self._socket_writes + 1

    # The flag, which reports success some microseconds before an answer can.

    def launched(self, transfer: Transfer) -> None:
        """A transfer is running. Tell the client what it would mean if the flag were set."""
        if not transfer.route or transfer.route not in self._paths:
            return
        if transfer.flag:
            self.explain_flag(transfer.number, transfer.number, transfer.nbytes, transfer.route)
        elif not self._pinning and self.words[CLIENT_SLEEPS] != NEVER_POLLS:
            # Any GPU pins memory for all of them, but one that is not in use would need a context.
            gpu = next((gpu for gpu in self._gpus if gpu.active), None)
            self._pinning = self._poller.spawn(self._pin(gpu)) if gpu else None

    def explain_flag(self, value: int, number: int, nbytes: int, route: Route) -> None:
        """Tell the client which success this value stands for, once an answer has named `route`."""
        if (path := self._paths.get(route)) is None:
            return
        words = self.words
        # The client reads the id before and after the rest, and so notices a change between.
        words[LAUNCHED], words[LAUNCHED_VALUE] = 0, value
        words[LAUNCHED_BYTES], words[LAUNCHED_ROUTE] = nbytes, path
        words[LAUNCHED] = number

    async def _pin(self, gpu: Gpu) -> None:
        if not await gpu.admit(self._mapping):
            self.flag = self._mapping.address + 8 * FINISHED

    async def _pinning_ended(self) -> None:
        if self._pinning:
            await asyncio.wait([self._pinning])
