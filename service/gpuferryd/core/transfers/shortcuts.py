"""Start the commonest transfers in the fewest steps: within a device, or to another node.

A small copy takes a GPU ten microseconds, and so does a few dozen calls' worth of Python. These are
for transfers with no options. Whatever is unusual or wrong gives False with nothing moved, and the
general way then takes the same transfer, and runs it or words its refusal.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

from gpuferryd.config.settings import Settings
from gpuferryd.core.memory.device import IndexedCopy, Mapping
from gpuferryd.core.memory.regions import Access, Part
from gpuferryd.core.memory.tokens import Tokens
from gpuferryd.core.planning.indexed import FEW_INDICES, Indexed, IndexedSide
from gpuferryd.core.planning.plan import Piece, RemotePlan
from gpuferryd.core.transfers.submission import Transfers
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.core.transfers.transport import Network

_new = tuple.__new__  # A named tuple's own constructor is written in Python.
#: The other node's address, whether the transfer is a put, the token and the part's position.
_FarPart = tuple[str, bool, str, int]


class PieceTemplate(ABC):
    """A piece between two parts, with all worked out but its size and its offsets."""

    @abstractmethod
    def start(self, transfer: Transfer, size: int, offset: int, other_offset: int) -> bool:
        """`offset` is in the caller's own part."""


class _PieceWithinADevice(PieceTemplate):
    def __init__(self, own: Access, ours: Part, other: Access, theirs: Part, putting: bool) -> None:
        assert ours.device is not None
        self._accesses, self._parts, self._putting = (own, other), (ours, theirs), putting
        self._start, self._now = ours.device.start_piece, asyncio.get_running_loop().time

    def start(self, transfer: Transfer, size: int, offset: int, other_offset: int) -> bool:
        (own, other), (ours, theirs) = self._accesses, self._parts
        if own.ended or other.ended or (other.expires and other.expires <= self._now()):
            return False
        if not (0 < size <= ours.span - offset and size <= theirs.span - other_offset):
            return False
        if -size < ours.alias + offset - theirs.alias - other_offset < size:
            return False
        transfer.use(self._accesses)
        transfer.nbytes, near, far = size, ours.address + offset, theirs.address + other_offset
        if self._putting:
            return self._start(transfer, far, near, size)
        return self._start(transfer, near, far, size)


class _PieceToAnotherNode(PieceTemplate):
    """The other side's rights and bounds are for its owner's daemon to check."""

    def __init__(
        self, network: Network, own: Access, ours: Part, mapping: Mapping, far: _FarPart
    ) -> None:
        self._network, self._own, self._ours = network, own, ours
        self._mapping, self._far = mapping, far

    def start(self, transfer: Transfer, size: int, offset: int, other_offset: int) -> bool:
        if self._own.ended or not 0 < size <= self._ours.span - offset:
            return False
        transfer.use((self._own,))
        transfer.nbytes, transfer.remote = size, True
        address, putting, token, part = self._far
        side = Piece(self._mapping, self._ours.address + offset, size)
        fields = address, putting, side, token, part, other_offset, b"", None, 0
        return self._network.start(transfer, _new(RemotePlan, fields))


class IndexedTemplate:
    """An indexed transfer with all worked out but its indices' values."""

    def __init__(self, own: Access, other: Access, nbytes: int, copy: IndexedCopy) -> None:
        self._accesses, self._nbytes, self._start = (own, other), nbytes, copy.start
        self._now = asyncio.get_running_loop().time

    def start(self, transfer: Transfer, source: bytes, destination: bytes) -> bool:
        own, other = self._accesses
        if own.ended or other.ended or (other.expires and other.expires <= self._now()):
            return False
        transfer.use(self._accesses)
        transfer.nbytes = self._nbytes
        return self._start(transfer, source, destination)


class _IndexedToAnotherNode(IndexedCopy):
    """Checks a few indices, and runs the plan that they complete."""

    def __init__(
        self, network: Network, plan: RemotePlan, near: IndexedSide, far: IndexedSide
    ) -> None:
        """The `plan` is of such a transfer, and has these sides."""
        super().__init__(*((near, far) if plan.putting else (far, near)))
        self._network, self._plan, self._near = network, plan, near

    def start(self, transfer: Transfer, source: bytes, destination: bytes) -> bool:
        first, putting = self._plan, self._plan.putting
        if not (first.indexed and self._checked(source, destination)):
            return False
        near, far = (source, destination) if putting else (destination, source)
        side = IndexedSide(self._near.form, near, self._near.width)
        index = _new(Indexed, (0, first.token, first.indexed.form, far, first.indexed.width))
        plan = _new(RemotePlan, (first.address, putting, side, first.token, 0, 0, b"", index, 0))
        transfer.remote = True
        return self._network.start(transfer, plan)


class Shortcuts:
    """It owns nothing. Whoever asks for a template keeps it, and that keeps no rights alive."""

    def __init__(self, settings: Settings, tokens: Tokens, transfers: Transfers) -> None:
        self._tokens, self._transfers = tokens.live, transfers
        self._address_of = tokens.remote_address
        self._allowed = "local" in settings.transports

    def piece(
        self, transfer: Transfer, putting: bool, piece: Sequence[int], token: str
    ) -> PieceTemplate | None:
        """Takes the arguments of `Transfers.start_piece`, and may raise as that does."""
        _, region, part, _, other_region, other_part, _ = piece
        regions = transfer.client.regions
        try:
            own = regions[region].own
            ours = own.shape.parts[part]
            other = self._tokens.get(token) if token else regions[other_region].own
            theirs = other and other.shape.parts[other_part]
        except LookupError:
            return None
        if not ours.mapping:
            return None
        if not (other and theirs):  # The token is no live one of this node.
            if not (address := self._address_of(token)):
                return None
            far = address, putting, token, other_part
            return _PieceToAnotherNode(self._transfers.network, own, ours, ours.mapping, far)
        allowed = self._allowed and (other.write if putting else other.read)
        within = allowed and ours.device is theirs.device
        return _PieceWithinADevice(own, ours, other, theirs, putting) if within else None

    def indexed(
        self, transfer: Transfer, putting: bool, ours: Indexed, theirs: Indexed
    ) -> IndexedTemplate | None:
        """For this transfer, and any that differs from it only in its indices' values."""
        regions = transfer.client.regions
        if not (region := regions.get(ours.region)):
            return None
        if theirs.token and (address := self._address_of(theirs.token)):
            return self._remote_template(transfer, address, putting, region.own, ours, theirs)
        if not self._allowed:
            return None
        other_region, own = regions.get(theirs.region), region.own
        other = (
            self._tokens.get(theirs.token) if theirs.token else other_region and other_region.own
        )
        if not (other and (other.write if putting else other.read)):
            return None
        near, far = (own.shape, ours), (other.shape, theirs)
        source, destination = (near, far) if putting else (far, near)
        sides = self._transfers.indexed.unchecked(*source, *destination)
        if not sides or sides[0].device is not sides[1].device:
            return None
        bare = ours._replace(indices=b""), theirs._replace(indices=b"")
        copy = sides[0].device.indexed_copy(*sides, partial(self._doubted, putting, *bare))
        return IndexedTemplate(own, other, sides[0].nbytes, copy) if copy else None

    def _remote_template(
        self,
        transfer: Transfer,
        address: str,
        putting: bool,
        own: Access,
        ours: Indexed,
        theirs: Indexed,
    ) -> IndexedTemplate | None:
        sides = self._transfers.remote_sides(transfer.client, address, own, ours, theirs)
        if not sides or sides[0].count > FEW_INDICES:
            return None
        plan = RemotePlan(address, putting, sides[0], theirs.token, indexed=theirs)
        copy = _IndexedToAnotherNode(self._transfers.network, plan, *sides)
        return IndexedTemplate(own, own, sides[0].nbytes, copy)

    def _doubted(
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
