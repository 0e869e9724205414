"""What the blocking and asyncio regions share: their state, and the requests that they send."""

import math
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpuferry._memory.held import HeldArrays, held_arrays_for
from gpuferry._memory.views import PartView
from gpuferry._session import kept
from gpuferry._session.allocation import ties_in
from gpuferry._session.registration import RegionState
from gpuferry._session.session import Session, seconds
from gpuferry._shared import dtypes
from gpuferry._shared.array_spec import checked_spec, spec_of
from gpuferry._streams import ordering
from gpuferry.errors import InvalidRequest, Unsupported
from gpuferry.selection import Part, Selectable
from gpuferry.v1 import ferry_pb2 as pb
from gpuferry.v1.local_pb2 import Request

# `read` and `write` move at most this many bytes in one call to the daemon.
_CHUNK = 2 << 20


class RegionBase(Selectable):
    """What a transfer needs from a region, be it the caller's own or one opened by a token."""

    #: How to find the GPU streams on which the caller may have queued work on its arrays.
    origins: tuple[ordering.Origin, ...] = ()
    #: Its arrays, if they are in this process and a transfer must check them or wait for them.
    held: HeldArrays | None = None

    def __init__(
        self, session: Session, parts: tuple[Part, ...], ties: tuple[int | None, ...] = ()
    ) -> None:
        super().__init__(parts, ties)
        self.session = session
        #: It is a checkpoint.
        self.is_files = bool(parts) and parts[0].device == "file"

    def __repr__(self) -> str:
        sizes = (math.prod(part.shape) * dtypes.itemsize(part.dtype) for part in self.parts)
        return f"<{type(self).__name__}: {len(self.parts)} parts, {sum(sizes)} bytes>"


class OwnRegion(RegionBase):
    """A region of the caller's own memory. Subclasses add the calls that wait, such as `close`.

    If this process allocated the memory, the region holds it until then, and offers views of it.
    """

    def __init__(self, session: Session, registered: RegionState) -> None:
        super().__init__(session, registered.parts, registered.ties)
        self._inbox, self._views = registered.inbox, registered.views
        self._is_allocated = registered.views is not None or registered.export is None
        # An export refers to the caller's arrays, which a closed region must not keep alive.
        self._export = registered.export if self._is_allocated else None
        #: For a checkpoint: the text in its headers.
        self.metadata = dict(registered.metadata)
        self.number, self.origins = registered.inbox.region, registered.origins
        if registered.held and registered.held.affects_transfers:
            self.held = registered.held

    def _all_views(self) -> tuple[PartView, ...]:
        if self.is_files:
            raise Unsupported("a checkpoint lies in files; use allocate_like, put, and view that")
        if self._views is None:
            raise Unsupported(
                "only an open region that this process allocated can be viewed; over gRPC the "
                "daemon holds host memory, so use the region's read() and write()"
            )
        return self._views

    def _only_view(self) -> PartView:
        if len(views := self._all_views()) != 1:
            raise Unsupported(f"it has {len(views)} parts, so view it with arrays()")
        return views[0]

    def arrays(self, convert: Callable[[Any], Any] = np.asarray) -> Any:
        """Views of an allocated region's parts: a dict if they have names, and else a list.

        `convert` makes each, as `torch.from_dlpack` does. Tied parts get the same object.
        """
        made: list[Any] = []
        for view, tied_to in zip(self._all_views(), self.ties, strict=True):
            made.append(convert(view) if tied_to is None else made[tied_to])
        names = [part.name for part in self.parts]
        return dict(zip(names, made, strict=True)) if any(names) else made

    def view(self, offset: int, shape: Sequence[int], dtype: Any) -> PartView:
        """A row-major array within an allocated region of one part, `offset` bytes from its start.

        `numpy.asarray`, `torch.from_dlpack` and `Client.register` take the result.
        """
        whole, spec = self._only_view(), checked_spec(dtypes.name_of(dtype), shape)
        self._range(0, offset, spec.nbytes)
        if offset % spec.itemsize:
            raise InvalidRequest(f"offset: {offset} is no multiple of the size of {spec.dtype}")
        return PartView(whole.buffer, whole.offset + offset, spec)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return self._only_view().__array__(dtype, copy)

    def __dlpack__(self, **request: Any) -> Any:
        return self._only_view().__dlpack__(**request)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._only_view().__dlpack_device__()

    def _keep(self, name: str, ttl: float | None, streams: Sequence[ordering.Stream]) -> None:
        """This blocks. Nobody finds the name before the work on these streams is done."""
        self._inbox.check_open()
        if not self._is_allocated:
            raise Unsupported("only an allocated region can be kept; use allocate_like, and put")
        kept.check_keepable(self._views or ())
        ordering.synchronize(streams)
        kept.keep(self.session, self.number, self._export, name, ttl)

    def _share(self, read: bool, write: bool, ttl: float | None) -> Request:
        life = seconds(ttl, "ttl")
        share = pb.ShareRequest(region=self.number, read=bool(read), write=bool(write), ttl=life)
        return Request(share=share)

    def _token_in(self, answer: bytes) -> str:
        """Take the token from the answer to Share, and remember that it leads to these arrays."""
        token = pb.ShareResponse.FromString(answer).token
        if self.held:
            self.held.note_token(token)
        return token

    def _revoke(self, token: str) -> Request:
        return Request(revoke=pb.RevokeRequest(region=self.number, token=checked_token(token)))

    def _reads(self, part: str | int, offset: int, length: int | None) -> Iterator[Request]:
        position = self._position(part)
        offset, end = self._range(position, offset, length)
        for at in range(offset, end, _CHUNK):
            size = min(_CHUNK, end - at)
            yield Request(
                read=pb.ReadRequest(region=self.number, part=position, offset=at, length=size)
            )

    def _writes(self, data: Any, part: str | int, offset: int) -> Iterator[Request]:
        position, view = self._position(part), memoryview(as_bytes(data, "data"))
        self._range(position, offset, len(view))
        for at in range(0, len(view), _CHUNK):
            chunk = view[at : at + _CHUNK].tobytes()
            write = pb.WriteRequest(
                region=self.number, part=position, offset=offset + at, data=chunk
            )
            yield Request(write=write)

    def _range(self, position: int, offset: int, length: int | None) -> tuple[int, int]:
        """Check a byte range of a part, and return its start and end.

        The daemon checks too, but sees one chunk at a time, and so could refuse a write halfway.
        """
        if self.held:
            self.held.check(position)
        part = self.parts[position]
        size = spec_of(part.dtype, part.shape, part.strides).nbytes
        if not isinstance(offset, Integral) or not isinstance(length or 0, Integral):
            raise InvalidRequest(f"offset {offset!r} and length {length!r} must be integers")
        end = size if length is None else offset + length
        if not 0 <= offset <= end <= size:
            raise InvalidRequest(f"offset {offset} and length {length} are outside {size} bytes")
        return offset, end


class OtherRegion(RegionBase):
    """A region that was opened by a token. It owns nothing, in this process or in the daemon."""

    def __init__(self, session: Session, token: str, answer: bytes) -> None:
        parts = pb.OpenResponse.FromString(answer).parts
        super().__init__(session, tuple(map(Part.decode, parts)), ties_in(parts))
        self.token = checked_token(token)
        self.token_bytes, self.held = self.token.encode(), held_arrays_for(self.token)

    def _notify(self, payload: bytes) -> Request:
        return Request(
            notify=pb.NotifyRequest(token=self.token, payload=as_bytes(payload, "payload"))
        )


class BareToken(RegionBase):
    """A token as a side of a transfer. It has not been opened, so its parts are not known."""

    def __init__(self, session: Session, token: str) -> None:
        super().__init__(session, ())
        if not (token := checked_token(token)):
            raise InvalidRequest("token: not a gpuferry token")
        self.token, self.held = token, held_arrays_for(token)


def listing_transfers(session: Session, filters: dict[str, Any]) -> Request:
    if not session.welcome.leases:
        raise Unsupported(f"the daemon's release, {session.welcome.version}, lists no transfers")
    if isinstance(state := filters.get("states"), str):  # It would be read as a list of letters.
        filters = {**filters, "states": [state]}
    try:
        return Request(transfers=pb.TransfersRequest(**filters))
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"filters: {error}") from None


def opening(token: str) -> Request:
    """The request that opens a token."""
    return Request(open=pb.OpenRequest(token=checked_token(token)))


def dropping(session: Session, name: str) -> Request:
    session.check_keeps()
    return Request(drop=pb.DropRequest(name=kept.checked_name(name)))


def listing(session: Session) -> Request:
    session.check_keeps()
    return Request(regions=pb.RegionsRequest())


def checked_token(token: str) -> str:
    if not isinstance(token, str):
        raise InvalidRequest(f"token: must be a str, not {type(token).__name__}")
    if not token.isascii():
        raise InvalidRequest("token: not a gpuferry token")
    return token.strip()  # It may have come through a file or a pipe.


def as_bytes(value: Any, what: str) -> bytes:
    try:
        return value if type(value) is bytes else memoryview(value).tobytes()
    except (TypeError, ValueError):
        raise InvalidRequest(f"{what}: must be bytes, not {type(value).__name__}") from None
