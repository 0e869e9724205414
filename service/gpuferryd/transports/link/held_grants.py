"""What an initiator knows in advance, so that its transfers need not wait for a grant.

For a put that is a standing grant: a channel and memory that it may write to again and again. For a
get it is which NICs suit the other side, so that its own grant can go with the offer.
"""

from collections.abc import Hashable

from gpuferry.v1 import peer_pb2 as pb
from gpuferryd.runtime.poller import Poller
from gpuferryd.transports.channel import MOST_STANDING, OneWindowChannels

#: A grant that has not been used for this long is closed within as long again.
IDLE_SECONDS = 15.0
_MOST_KNOWN = 4096
# So many puts in a row must lack a grant before a declined one is asked for again.
_MISSES_BETWEEN_ASKS = 16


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

    def note_distances(self, key: Hashable, distances: bytes) -> None:
        if len(self.distances) >= _MOST_KNOWN:
            self.distances.clear()
        if distances:
            self.distances[key] = distances[:256]
        else:
            self.distances.pop(key, None)

    def take(self, key: Hashable, most: int, offer: pb.Offer) -> pb.Standing | None:
        """A free grant. If there is none, the offer may ask for one, up to `most` for this key."""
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
