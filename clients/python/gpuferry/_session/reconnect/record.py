"""Remember what the daemon holds for a client, so that its successor can be given the same."""

import math
import secrets
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from gpuferry._memory.export import Export
from gpuferry._session.reconnect.leases import LeaseRecord
from gpuferry._shared.framing import MOST_RESTORED
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Request

_MOST_ENDED_NAMES = 1024
# The daemon checks a Restore call on its loop, and a lease may have many indices.
_LONG = 128 << 10


@dataclass(slots=True)
class Shared:
    """A request for a token, and the time of `time.monotonic` by which that token has expired."""

    request: pb.ShareRequest
    # This is counted from the sending, so it is never later than the daemon's own.
    expires: float


@dataclass(slots=True)
class RecordedRegion:
    """One open region."""

    #: How its memory gets to a daemon. None if it was the daemon's, and so ends with that.
    export: Export | None
    tokens: dict[str, Shared] = field(default_factory=dict)
    #: With this many tokens, the expired ones are cleared out.
    sweep_at: int = 64


@dataclass(slots=True)
class Name:
    """The name of kept memory that some of the client's regions are over."""

    name: str
    ttl: float
    regions: set[int] = field(default_factory=set)


class Record:
    """Follows a client's requests and their answers. It holds nothing that needs closing.

    Something is added once the daemon has made it, and removed as soon as its end is asked for. So
    whatever the moment of a crash, nothing that was revoked or closed comes back.
    """

    def __init__(self) -> None:
        self.regions: dict[int, RecordedRegion] = {}
        self.prepared: dict[int, pb.PrepareRequest] = {}
        #: Released, but perhaps started before that. Each has the number of the next transfer.
        self._released: dict[int, pb.PrepareRequest] = {}
        self._released_before: deque[tuple[int, int]] = deque()
        #: By serial.
        self.names: dict[int, Name] = {}
        #: The latest serials to end. That news may overtake the answer that tells of the name.
        self.ended_names: deque[int] = deque(maxlen=_MOST_ENDED_NAMES)
        self.leases = LeaseRecord()
        #: By nonce, the tokens that have been asked for.
        self._sharing: dict[bytes, Shared] = {}

    def sending(self, request: Request) -> None:
        """Call before each sending of a call. It may add to the request."""
        self.leases.sending(request)
        kind = request.WhichOneof("call")
        if kind == "share":
            share = request.share
            share.nonce = share.nonce or secrets.token_bytes(16)
            self._sharing[share.nonce] = Shared(share, time.monotonic() + _ttl(share))
        elif kind == "revoke" and (region := self.regions.get(request.revoke.region)):
            region.tokens.pop(request.revoke.token, None)
        elif kind == "close":
            self.regions.pop(request.close.region, None)
            for serial, name in list(self.names.items()):
                name.regions.discard(request.close.region)
                if not name.regions:
                    self.names.pop(serial, None)

    def answered(self, request: Request, answer: bytes | None) -> None:
        """`answer` is None if the call has failed."""
        kind = request.WhichOneof("call")
        if kind == "share":
            shared = self._sharing.pop(request.share.nonce, None)
            region = self.regions.get(request.share.region)
            if answer is not None and shared and region:
                _add_token(region, pb.ShareResponse.FromString(answer).token, shared)
        elif kind == "lease":
            self.leases.answered(request.lease, answer)
        elif kind == "prepare" and answer is not None:
            self.leases.note_transfer(request.prepare.transfer)
            self.prepared[pb.PrepareResponse.FromString(answer).prepared] = request.prepare
        elif kind == "keep" and answer is not None:
            keep = request.keep
            serial = pb.KeepResponse.FromString(answer).serial
            self._add_name(serial, Name(keep.name, _ttl(keep)), keep.region)
        elif kind == "kept" and answer is not None:
            kept = pb.KeptResponse.FromString(answer)
            self._add_name(kept.serial, Name(request.kept.name, _ttl(kept)), kept.region)

    def _add_name(self, serial: int, name: Name, region: int) -> None:
        if serial not in self.ended_names:
            self.names.setdefault(serial, name).regions.add(region)

    def end_names(self, serials: Iterable[int]) -> None:
        for serial in serials:
            self.names.pop(serial, None)
            self.ended_names.append(serial)

    def release(self, prepared: int, next_transfer: int, oldest_running: int) -> None:
        """A start of it may yet be handed back, so it stays until all earlier transfers end."""
        if request := self.prepared.pop(prepared, None):
            self._released[prepared] = request
            self._released_before.append((prepared, next_transfer))
        while self._released_before and self._released_before[0][1] <= oldest_running:
            del self._released[self._released_before.popleft()[0]]

    def request_of(self, prepared: int) -> pb.PrepareRequest | None:
        return self.prepared.get(prepared) or self._released.get(prepared)

    def _tokens(self) -> Iterator[pb.RestoredToken]:
        now = time.monotonic()
        for region in list(self.regions.values()):
            for token, shared in list(region.tokens.items()):
                if shared.expires > now:
                    restored = pb.RestoredToken(token=token, share=shared.request)
                    restored.share.ttl = shared.expires - now
                    yield restored
        yield from self.leases.restoring()

    def restoring(self) -> Iterator[Request]:
        """What brings the tokens and the prepared transfers back, once the regions are."""
        request, size = Request(restore=pb.RestoreRequest()), 0
        for token in self._tokens():
            size += (own_size := token.ByteSize())
            if (count := len(request.restore.tokens)) == MOST_RESTORED or (count and size > _LONG):
                request.restore.more = True
                yield request
                request, size = Request(restore=pb.RestoreRequest()), own_size
            request.restore.tokens.append(token)
        yield request
        yield from self.leases.holding()
        for number, made in self.prepared.items():
            request = Request(prepare=made)
            request.prepare.prepared = number
            yield request

    def clear(self) -> None:
        for table in self.regions, self.prepared, self._released, self._sharing, self.names:
            table.clear()
        self._released_before.clear()
        self.leases.clear()


def _ttl(message: pb.ShareRequest | pb.KeepRequest | pb.KeptResponse) -> float:
    return message.ttl if message.HasField("ttl") else math.inf


def _add_token(region: RecordedRegion, token: str, shared: Shared) -> None:
    tokens = region.tokens
    tokens[token] = shared
    if len(tokens) >= region.sweep_at:
        now = time.monotonic()
        for expired in [token for token, it in list(tokens.items()) if it.expires <= now]:
            tokens.pop(expired, None)
        region.sweep_at = max(64, 2 * len(tokens))
