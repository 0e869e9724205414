"""What an initiator knows in advance, so that its transfers need not wait for a grant.

For a put that is a standing grant: a channel and memory that it may write its first window to,
again and again. For a get it is how the other side has introduced itself before, so that its own
grants can go with the offer.
"""

import struct
from collections.abc import Hashable

from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.core.memory.device import INLINE_BYTES
from gpuferryd.core.planning.plan import RemotePlan
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.runtime.poller import Poller
from gpuferryd.transports.channel import MOST_STANDING, OneWindowChannels

#: A grant that has not been used for this long is closed within as long again.
IDLE_SECONDS = 15.0
_MOST_KNOWN, _LONGEST_ACCEPTANCE = 4096, 4096
# So many puts in a row must lack a grant before a declined one is asked for again.
_MISSES_BETWEEN_ASKS = 16
# Small puts from one device that may be under way at once with no grant of their own.
_BUFFERS_EACH = 4


def shortened(grant: pb.Grant, end: int) -> pb.Grant:
    """A copy that ends there at the latest, since a channel must fill all that it is granted."""
    copy = pb.Grant()
    copy.CopyFrom(grant)
    if end < grant.end:
        sizes, copy.end = list[int](), end
        for (size,) in struct.iter_unpack("<I", grant.sizes[: len(grant.sizes) & ~3]):
            sizes.append(min(size, end))
            if not (end := end - sizes[-1]):
                break
        count = len(sizes)
        copy.addresses, copy.keys = grant.addresses[: 8 * count], grant.keys[: 4 * count]
        copy.sizes = struct.pack(f"<{count}I", *sizes)
    return copy


class _Purpose:
    """The grants for one prepared put, or for small puts from one device."""

    def __init__(self, number: int, key: Hashable) -> None:
        self.number, self.key = number, key
        self.free: list[pb.Standing] = []
        self.berths: set[int] = set()
        #: Nothing is asked for a put that is made only once.
        self.misses_left, self.used = 1, True


class HeldGrants:
    """Owns a link's standing grants until they are idle. Their channels end with the link."""

    def __init__(self, poller: Poller, channels: OneWindowChannels) -> None:
        self._loop, self._channels = poller.loop, channels
        self._by_key: dict[Hashable, _Purpose] = {}
        self._by_number: dict[int, _Purpose] = {}
        self._count, self._sweeping = 0, False
        #: By the other side of a get: its `PeerMessage.distances`.
        self.distances: dict[Hashable, bytes] = {}
        #: Likewise: its last acceptance, if its owner takes grants before the next.
        self._acceptances: dict[Hashable, pb.PeerMessage] = {}

    def note_acceptance(self, key: Hashable, message: pb.PeerMessage) -> None:
        if len(self._acceptances) >= _MOST_KNOWN:
            self._acceptances.clear()
        if message.takes_early_grants:
            self._acceptances[key] = kept = pb.PeerMessage()
            kept.cue, kept.served, kept.staged = message.cue, message.served, message.staged
            kept.distances = message.distances[:256]
            # Without them, the first windows of a side on several devices may take a farther rail.
            if message.ByteSize() <= _LONGEST_ACCEPTANCE:
                kept.segments.extend(message.segments)

    def acceptance(self, key: Hashable, ours: bytes) -> pb.PeerMessage | None:
        """The last one for that other side, if a get to the distances `ours` can go by it.

        One that leaves no way may be out of date, and a get that failed by it would fetch no other.
        """
        known = self._acceptances.get(key)
        return known if known and self._channels.connects(ours, known.distances) else None

    def note_distances(self, key: Hashable, distances: bytes) -> None:
        if len(self.distances) >= _MOST_KNOWN:
            self.distances.clear()
        if distances:
            self.distances[key] = distances[:256]
        else:
            self.distances.pop(key, None)

    def take(
        self, transfer: Transfer, plan: RemotePlan, ours: bytes, offer: pb.Offer
    ) -> pb.Standing | None:
        """A free grant that suits a put, whose side has the distances `ours`.

        If there is none, the offer may ask for one. The caller must `add` or `close` the result.
        """
        if plan.number:
            standing = self._take_free(plan.number, 1, offer)
            offer.prepared = True
            if offer.wants_standing:
                offer.clock = self._loop.time()
        elif transfer.direct or transfer.nbytes > INLINE_BYTES:
            return None
        else:
            standing = self._take_free(ours, _BUFFERS_EACH, offer)
        if not standing:
            return None
        if standing.buffered:
            suits = not transfer.direct
        else:  # The target must have nothing left to check that could refuse this put.
            notification, suits = transfer.notification, not (offer.steps or plan.is_unopened)
            has_room = notification is None or (
                standing.HasField("notify_bytes") and len(notification) <= standing.notify_bytes
            )
            if not (has_room and self.is_still_good(standing)):
                self.close(standing)  # The next will have room for a notification like this.
                return None
        if not suits:
            self.add(standing)
        return standing if suits else None

    def is_still_good(self, standing: pb.Standing) -> bool:
        return not standing.HasField("good_until") or self._loop.time() < standing.good_until

    def _take_free(self, key: Hashable, most: int, offer: pb.Offer) -> pb.Standing | None:
        """The offer may ask for up to `most` for this key."""
        if not (purpose := self._by_key.get(key)):
            if len(self._by_key) >= _MOST_KNOWN:
                return None
            self._count += 1
            purpose = self._by_key[key] = self._by_number[self._count] = _Purpose(self._count, key)
            self._sweep_later()
        purpose.used, is_open = True, self._channels.sending_channel
        while purpose.free:
            if is_open((found := purpose.free.pop()).grant.berth):
                return found
        purpose.berths = set(filter(is_open, purpose.berths))
        if purpose.misses_left:
            purpose.misses_left -= 1
        elif len(purpose.berths) < most:
            offer.wants_standing, purpose.misses_left = purpose.number, _MISSES_BETWEEN_ASKS
        return None

    def add(self, standing: pb.Standing) -> None:
        """A new one, or one whose transfer has ended without closing it."""
        purpose, berth = self._by_number.get(standing.purpose), standing.grant.berth
        if purpose and len(purpose.free) < MOST_STANDING:
            if berth not in purpose.berths:
                purpose.misses_left = 0
                purpose.berths.add(berth)
            purpose.free.append(standing)
        else:
            self.close(standing)

    def close(self, standing: pb.Standing) -> None:
        if channel := self._channels.sending_channel(standing.grant.berth):
            channel.close()

    def drop(self, key: Hashable) -> None:
        if purpose := self._by_key.pop(key, None):
            del self._by_number[purpose.number]
            for standing in purpose.free:
                self.close(standing)

    def _sweep_later(self) -> None:
        if self._by_key and not self._sweeping:
            self._sweeping = True
            self._loop.call_later(IDLE_SECONDS, self._sweep)

    def _sweep(self) -> None:
        """A grant holds a registration at the peer, which may need the room."""
        for purpose in list(self._by_key.values()):
            if not purpose.used:
                self.drop(purpose.key)
            purpose.used = False
        self._sweeping = False
        self._sweep_later()
