"""Decide who fetches which chunk of one version from whom. It does no I/O, and has no clock.

The publisher's own snapshot, the *origin*, sends a chunk only if no healthy relay has it or is
getting it. So it sends about one copy, however many nodes listen. Among the chunks that a relay can
give, the rarest goes first, so that soon every node has something to pass on.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from gpuferry.weights._layout import bits_in, mask_of

# With two uploads and two downloads at a time, a link is busy while an order is on its way.
_SLOTS = 2
# A fetch is overdue after this many times the usual duration, but never sooner than the floor.
_OVERDUE_FACTOR, _OVERDUE_FLOOR = 4, 1.0
# Until a fetch has been timed, links are taken to move this many bytes a second.
_ASSUMED_SPEED = 200e6
# A relay that has failed is passed over for so many seconds.
_SUSPECT_SECONDS = 30


@dataclass(eq=False)
class Holder:
    """A buffer that has some of the version."""

    boxes: int
    #: The chunks that it has, and those whose deltas it has too.
    chunks: int = 0
    deltas: int = 0
    #: The chunks that it neither has nor is fetching.
    lacks: int = 0
    is_fetching: bool = False
    #: Its node has the version that the deltas apply to.
    takes_deltas: bool = False
    #: Fetches from it that are not overdue, and fetches into it.
    uploads: int = 0
    downloads: int = 0
    #: How many of its own fetches have timed out. Its own link may be the slow one.
    timeouts: int = 0
    is_removed: bool = False


@dataclass(eq=False)
class Fetch:
    """One chunk on its way."""

    source: Holder
    target: Holder
    chunk: int
    as_delta: bool
    began: float
    timeout: float | None
    is_overdue: bool = False


class Swarm:
    """The holders of one version. After any change, `assign` gives the fetches that can start."""

    def __init__(self, chunk_boxes: Sequence[int], chunk_bytes: int, boxes: int) -> None:
        self._chunk_boxes = chunk_boxes
        self.origin = Holder(boxes, chunks=(1 << len(chunk_boxes)) - 1)
        #: The chunks whose deltas the origin has, or is going to have.
        self._promised = 0
        self._usual_seconds, self._is_timed = chunk_bytes / _ASSUMED_SPEED, False
        self._copies = [0] * len(chunk_boxes)
        self._suspect_until: dict[Holder, float] = {}
        # These dicts serve as ordered sets, so that everybody gets a turn.
        self.relays: dict[Holder, None] = {}
        self.fetches: dict[Fetch, None] = {}
        self._can_upload: dict[Holder, None] = {}
        self._can_download: dict[Holder, None] = {}
        #: Only these can have a new partner, so an event need not look at every pair.
        self._changed: dict[Holder, None] = {}
        #: By their boxes: the chunks, and the deltas, that healthy relays have or are getting.
        self._relayed: dict[int, tuple[int, int]] = {}
        self._serves = lru_cache(maxsize=None)(self._chunks_served)
        self._note(self.origin)

    def add(self, boxes: int) -> Holder:
        needed = mask_of(at for at, some in enumerate(self._chunk_boxes) if some & boxes)
        self.relays[holder := Holder(boxes, lacks=needed)] = None
        return holder

    def remove(self, holder: Holder) -> None:
        """Its buffer is about to be overwritten, or has gone. No fetch from it counts any more."""
        holder.is_removed, holder.is_fetching = True, False
        self.relays.pop(holder, None)
        if holder is self.origin:
            self._promised = 0
        self._start_afresh()

    def set_fetching(self, holder: Holder, is_fetching: bool) -> None:
        holder.is_fetching = is_fetching
        self._note(holder)

    def forget_deltas(self, holder: Holder) -> None:
        """Its buffer of deltas is about to be overwritten, or has gone."""
        holder.takes_deltas = False
        if holder.deltas or holder is self.origin:
            holder.deltas = 0
            self.promise_deltas(0 if holder is self.origin else self._promised)

    def promise_deltas(self, chunks: int) -> None:
        self._promised = chunks
        self._start_afresh()

    def add_delta(self, chunk: int) -> None:
        self.origin.deltas |= 1 << chunk
        self._note(self.origin)

    def cannot_complete(self, holder: Holder) -> bool:
        return self.origin.is_removed and bool(holder.lacks & ~self._relayed_for(holder))

    def finish(self, fetch: Fetch, succeeded: bool, now: float) -> bool:
        """Returns whether the chunk counts. It does not if its source has changed meanwhile."""
        source, target, bit = fetch.source, fetch.target, 1 << fetch.chunk
        is_intact = not source.is_removed and bool(source.deltas & bit or not fetch.as_delta)
        if not (succeeded and is_intact):
            if is_intact and source is not self.origin:
                target.timeouts += fetch.is_overdue
                self._suspect_until[source] = now + _SUSPECT_SECONDS
            self.abandon(fetch)
            return False
        self._end(fetch)
        target.chunks |= bit
        target.deltas |= bit if fetch.as_delta and target.takes_deltas else 0
        if not fetch.is_overdue:
            weight = 0.1 if self._is_timed else 1
            self._usual_seconds += weight * (now - fetch.began - self._usual_seconds)
            self._is_timed = True
        self._note_relayed(target, target.chunks, target.deltas)
        self._note(source)
        self._note(target)
        return True

    def abandon(self, fetch: Fetch) -> None:
        self._end(fetch)
        fetch.target.lacks |= 1 << fetch.chunk
        self._start_afresh()

    def _end(self, fetch: Fetch) -> None:
        del self.fetches[fetch]
        fetch.source.uploads -= not fetch.is_overdue
        fetch.target.downloads -= 1

    def tick(self, now: float) -> None:
        """An overdue fetch may still succeed, but nobody else waits for it any more."""
        limit = now - self._patience()
        overdue = [it for it in self.fetches if it.began < limit and not it.is_overdue]
        for fetch in overdue:
            fetch.is_overdue = True
            fetch.source.uploads -= 1
        forgiven = [it for it, until in self._suspect_until.items() if until < now]
        for holder in forgiven:
            del self._suspect_until[holder]
        if overdue or forgiven:
            self._start_afresh()

    def assign(self, now: float) -> list[Fetch]:
        started: list[Fetch] = []
        changed, self._changed = self._changed, {}
        for source in sorted(changed, key=lambda it: it is not self.origin):
            while source in self._can_upload and (
                target := next((it for it in self._can_download if self._offer(source, it)), None)
            ):
                started.append(self._start(source, target, now))
        for target in changed:
            while target in self._can_download and (found := self._source_for(target)):
                started.append(self._start(found, target, now))
        self._changed.clear()  # Starting a fetch gives nobody a new partner.
        return started

    def _source_for(self, target: Holder) -> Holder | None:
        if self.origin in self._can_upload and self._offer(self.origin, target):
            return self.origin
        return next((it for it in self._can_upload if self._offer(it, target)), None)

    def _offer(self, source: Holder, target: Holder) -> int:
        """The chunks that the source may send to the target."""
        if not (chunks := source.chunks & target.lacks):
            return 0
        if target.takes_deltas:
            chunks &= source.deltas | ~self._promised
        if source is self.origin:
            return chunks & ~self._relayed_for(target)
        return chunks & self._serves(source.boxes, target.boxes)

    def _chunks_served(self, boxes: int, wanted: int) -> int:
        """The chunks in which a buffer for `boxes` has all that one for `wanted` needs."""
        return mask_of(at for at, it in enumerate(self._chunk_boxes) if not it & wanted & ~boxes)

    def _relayed_for(self, target: Holder) -> int:
        found, whole = 0, ~self._promised if target.takes_deltas else -1
        for boxes, (chunks, deltas) in self._relayed.items():
            found |= chunks & (deltas | whole) & self._serves(boxes, target.boxes)
        return found

    def _start(self, source: Holder, target: Holder, now: float) -> Fetch:
        chunk = min(bits_in(self._offer(source, target)), key=self._copies.__getitem__)
        bit = 1 << chunk
        as_delta = target.takes_deltas and bool(self._promised & bit)
        timeout = None if source is self.origin else self._patience() * 2 ** (1 + target.timeouts)
        self.fetches[fetch := Fetch(source, target, chunk, as_delta, now, timeout)] = None
        self._copies[chunk] += 1
        source.uploads += 1
        target.downloads += 1
        target.lacks &= ~bit
        self._note_relayed(target, bit, bit if as_delta else 0)
        self._note(source)
        self._note(target)
        return fetch

    def _patience(self) -> float:
        return max(_OVERDUE_FLOOR, _OVERDUE_FACTOR * self._usual_seconds)

    def _note(self, holder: Holder) -> None:
        """Put a holder that has changed at the back of the lines that it belongs in."""
        self._can_upload.pop(holder, None)
        self._can_download.pop(holder, None)
        if holder.chunks and holder.uploads < _SLOTS and self._is_healthy(holder):
            self._can_upload[holder] = None
        if holder.is_fetching and holder.lacks and holder.downloads < _SLOTS:
            self._can_download[holder] = None
        self._changed[holder] = None

    def _is_healthy(self, holder: Holder) -> bool:
        return not holder.is_removed and holder not in self._suspect_until

    def _note_relayed(self, holder: Holder, chunks: int, deltas: int) -> None:
        if self._is_healthy(holder):
            before = self._relayed.get(holder.boxes, (0, 0))
            self._relayed[holder.boxes] = before[0] | chunks, before[1] | deltas

    def _start_afresh(self) -> None:
        """Something has been lost, which is rare. Work out again all that follows from the rest."""
        self._relayed, self._can_upload, self._can_download = {}, {}, {}
        for holder in self.relays:
            self._note_relayed(holder, holder.chunks, holder.deltas)
        for fetch in self.fetches:
            if not (fetch.is_overdue or fetch.source.is_removed):
                bit = 1 << fetch.chunk
                keeps_delta = fetch.as_delta and fetch.target.takes_deltas
                self._note_relayed(fetch.target, bit, bit if keeps_delta else 0)
        for holder in self.origin, *self.relays:
            self._note(holder)
