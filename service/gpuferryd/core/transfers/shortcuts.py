"""Start the commonest transfers in the fewest steps: within a device, or to another node.

A small copy takes a GPU ten microseconds, and so does a few dozen calls' worth of Python. These are
for transfers with no options. Whatever is unusual or wrong gives False with nothing moved, and the
general way then takes the same transfer, and runs it or words its refusal.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from gpuferryd.core.clients.client import Client
from gpuferryd.core.memory.device import (
    INLINE_PAYLOAD_PIECES,
    Device,
    EarlyLaunch,
    EarlyPiece,
    IndexedCopy,
)
from gpuferryd.core.memory.regions import Access, Part
from gpuferryd.core.memory.tokens import Tokens
from gpuferryd.core.planning.indexed import FEW_INDICES, Indexed, IndexedSide
from gpuferryd.core.planning.plan import Piece, RemotePlan
from gpuferryd.core.transfers.submission import Transfers
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.core.transfers.transport import InlinePut, Network

#: Starts a transfer of which all has been worked out but the values that it is given, the caller's
#: side first. For a piece those are each side's offset and size, and otherwise its index array.
Template: TypeAlias = Callable[[Transfer, Sequence[Any]], bool]


class EarlyTemplate(ABC):
    """A template whose transfer may also be launched before it has a `Transfer`."""

    #: The rights that it needs. Whoever launches it checks them first.
    accesses: tuple[Access, Access]
    #: The work to launch, or None if its device or its direction has no early launches.
    early: EarlyLaunch | None

    @abstractmethod
    def __call__(self, transfer: Transfer, values: Sequence[Any]) -> bool: ...

    @abstractmethod
    def check(self, values: Sequence[Any], flag: int, value: int) -> int:
        """Check the values, and `early` with them. Returns the transfer's size, or 0."""


class _PieceWithin(EarlyTemplate):
    """One piece within a device."""

    early: EarlyPiece | None

    def __init__(
        self,
        device: Device,
        accesses: tuple[Access, Access],
        ours: Part,
        theirs: Part,
        putting: bool,
    ) -> None:
        self._device, self.early, self.accesses = device, device.early_piece, accesses
        self._ours, self._theirs, self._putting = ours, theirs, putting
        self._apart = ours.alias - theirs.alias

    def _locate(self, values: Sequence[int]) -> tuple[int, int, int] | None:
        """The piece's destination, source and size. None if it is out of bounds or overlaps."""
        (offset, size, other_offset, other_size), ours, theirs = values, self._ours, self._theirs
        inside = 0 < size <= ours.span - offset and size == other_size <= theirs.span - other_offset
        if not (inside and abs(self._apart + offset - other_offset) >= size):
            return None
        near, far = ours.address + offset, theirs.address + other_offset
        return (far, near, size) if self._putting else (near, far, size)

    def __call__(self, transfer: Transfer, values: Sequence[int]) -> bool:
        if not ((found := self._locate(values)) and transfer.try_use(self.accesses)):
            return False
        write, read, transfer.nbytes = found
        return self._device.start_piece(transfer, write, read, transfer.nbytes)

    def check(self, values: Sequence[int], flag: int, value: int) -> int:
        if not (self.early and (found := self._locate(values))):
            return 0
        write, read, size = found
        return size if self.early.check(write, read, size, flag, value) else 0


class _PieceToAnotherNode(EarlyTemplate):
    """The other side's rights and bounds are for its owner's daemon to check."""

    early: InlinePut | None

    def __init__(
        self, network: Network, client: Client, own: Access, ours: Part, like: RemotePlan
    ) -> None:
        self._network, self.accesses, self._ours, self._like = network, (own, own), ours, like
        self.early = network.inline_put(like, client) if like.putting else None

    def _locate(self, values: Sequence[int]) -> tuple[int, int, int] | None:
        """Our address, the size and the other side's offset. None if ours is out of bounds."""
        (offset, size, other_offset, other_size), ours = values, self._ours
        inside = 0 < size == other_size <= ours.span - offset
        return (ours.address + offset, size, other_offset) if inside else None

    def __call__(self, transfer: Transfer, values: Sequence[int]) -> bool:
        if not ((found := self._locate(values)) and transfer.try_use(self.accesses)):
            return False
        (at, size, other_offset), like = found, self._like
        transfer.nbytes = size
        if self.early and self.early.start(transfer, ((at, size),), other_offset):
            return True
        assert self._ours.mapping is not None
        side = Piece(self._ours.mapping, at, size)
        plan = RemotePlan(like.address, like.putting, side, like.token, like.part, other_offset)
        return self._network.start(transfer, plan)

    def check(self, values: Sequence[int], flag: int, value: int) -> int:
        if not (self.early and (found := self._locate(values))):
            return 0
        at, size, other_offset = found
        return size if self.early.check(size, ((at, size),), other_offset) else 0


def _piece_by_the_general_way(
    transfers: Transfers, putting: bool, piece: Sequence[int], token: str
) -> Template:
    """For two devices, between which a transport must choose. It saves decoding the frame again."""
    _, region, part, _, other_region, other_part, _ = piece

    def start(transfer: Transfer, values: Sequence[int]) -> bool:
        offset, size, other_offset, other_size = values
        if size == other_size:
            request = size, region, part, offset, other_region, other_part, other_offset
            transfers.start_piece(transfer, putting, request, token)
        return size == other_size

    return start


class _IndexArrays(EarlyTemplate):
    """An index array on each side."""

    def __init__(
        self, accesses: tuple[Access, Access], nbytes: int, copy: IndexedCopy, putting: bool
    ) -> None:
        self.accesses, self._nbytes, self._copy, self.early = accesses, nbytes, copy, copy.early
        self._source, self._destination = int(not putting), int(putting)

    def __call__(self, transfer: Transfer, values: Sequence[bytes]) -> bool:
        transfer.nbytes, arrays = self._nbytes, (values[self._source], values[self._destination])
        return transfer.try_use(self.accesses) and self._copy.start(transfer, *arrays)

    def check(self, values: Sequence[bytes], flag: int, value: int) -> int:
        passed = self._copy.check(values[self._source], values[self._destination], flag, value)
        return self._nbytes if passed else 0


class _IndexedToAnotherNode(IndexedCopy):
    """Checks a few indices, and runs the plan that they complete."""

    early: InlinePut | None

    def __init__(
        self,
        network: Network,
        client: Client,
        like: RemotePlan,
        near: IndexedSide,
        far: IndexedSide,
    ) -> None:
        """`like` is the plan of such a transfer, and has these sides."""
        super().__init__(*((near, far) if like.putting else (far, near)))
        self._network, self._like, self._near = network, like, near
        few = like.putting and near.pieces <= INLINE_PAYLOAD_PIECES
        self.early = network.inline_put(like, client) if few else None

    def check(self, source: bytes, destination: bytes, flag: int, value: int) -> bool:
        if not (self.early and (indices := self._checked(source, destination))):
            return False
        return self.early.check(self._near.nbytes, self._near.form.runs(indices[0]), destination)

    def start(self, transfer: Transfer, source: bytes, destination: bytes) -> bool:
        if not (indices := self._checked(source, destination)):
            return False
        like, form = self._like, self._near.form
        if self.early and self.early.start(transfer, form.runs(indices[0]), destination):
            return True
        assert like.indexed is not None
        near, far = (source, destination) if like.putting else (destination, source)
        side = IndexedSide(form, near, self._near.width)
        index = Indexed(0, like.token, like.indexed.form, far, like.indexed.width)
        plan = RemotePlan(like.address, like.putting, side, like.token, indexed=index)
        return self._network.start(transfer, plan)


class Shortcuts:
    """It owns nothing. Whoever asks for a template keeps it, and that keeps no rights alive."""

    def __init__(self, tokens: Tokens, transfers: Transfers) -> None:
        self._tokens, self._transfers = tokens, transfers
        self._address_of = transfers.remote_address
        self._local_allowed = transfers.local_allowed

    def piece(
        self, transfer: Transfer, putting: bool, piece: Sequence[int], token: str
    ) -> Template | None:
        """Takes the arguments of `Transfers.start_piece`, and may raise as that does."""
        _, region, part, _, other_region, other_part, _ = piece
        regions, transfer.about.pieces = transfer.client.regions, 1
        try:
            own = regions[region].own
            ours = own.shape.parts[part]
            other = self._tokens.live.get(token) if token else regions[other_region].own
            theirs = other and other.shape.parts[other_part]
        except LookupError:
            return None
        if not (mapping := ours.mapping):
            return None
        if not (other and theirs):  # The token is no live one of this node.
            if self._tokens.guard.covers(token):
                return None
            if not (address := self._address_of(transfer.client, token)):
                return None
            transfer.about.peer = address
            like = RemotePlan(address, putting, Piece(mapping, ours.address, 0), token, other_part)
            return _PieceToAnotherNode(self._transfers.network, transfer.client, own, ours, like)
        allowed = self._local_allowed and (other.write if putting else other.read)
        if not (allowed and mapping.device is theirs.device):
            return _piece_by_the_general_way(self._transfers, putting, piece, token)
        return _PieceWithin(mapping.device, (own, other), ours, theirs, putting)

    def indexed(
        self, transfer: Transfer, putting: bool, ours: Indexed, theirs: Indexed
    ) -> Template | None:
        """For this transfer, and any that differs from it only in its indices' values."""
        regions = transfer.client.regions
        if self._tokens.guard.covers(theirs.token) or not (region := regions.get(ours.region)):
            return None
        if address := self._address_of(transfer.client, theirs.token):
            return self._remote_template(transfer, address, putting, region.own, ours, theirs)
        if not self._local_allowed:
            return None
        other_region, own = regions.get(theirs.region), region.own
        other = (
            self._tokens.live.get(theirs.token)
            if theirs.token
            else other_region and other_region.own
        )
        if not (other and (other.write if putting else other.read)):
            return None
        sides = self._transfers.indexed.unchecked(putting, own.shape, ours, other.shape, theirs)
        if not sides or sides[0].device is not sides[1].device:
            return None
        transfer.about.pieces = sides[0].pieces
        bare = ours._replace(indices=b""), theirs._replace(indices=b"")
        copy = sides[0].device.indexed_copy(*sides, partial(self._recheck, putting, *bare))
        return _IndexArrays((own, other), sides[0].nbytes, copy, putting) if copy else None

    def _remote_template(
        self,
        transfer: Transfer,
        address: str,
        putting: bool,
        own: Access,
        ours: Indexed,
        theirs: Indexed,
    ) -> Template | None:
        sides = self._transfers.remote_sides(transfer.client, address, own, ours, theirs)
        if not sides or sides[0].count > FEW_INDICES:
            return None
        transfer.about.peer, transfer.about.pieces = address, sides[0].pieces
        plan = RemotePlan(address, putting, sides[0], theirs.token, indexed=theirs)
        copy = _IndexedToAnotherNode(self._transfers.network, transfer.client, plan, *sides)
        return _IndexArrays((own, own), sides[0].nbytes, copy, putting)

    def _recheck(
        self,
        putting: bool,
        ours: Indexed,
        theirs: Indexed,
        transfer: Transfer,
        source: bytes,
        destination: bytes,
    ) -> None:
        transfer.flag = 0  # Its client has been told to expect the route that it has now left.
        near, far = (source, destination) if putting else (destination, source)
        sides = ours._replace(indices=near), theirs._replace(indices=far)
        self._transfers.start_indexed(transfer, putting, *sides)
