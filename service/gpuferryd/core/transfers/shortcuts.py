"""Start the commonest transfers in the fewest steps: within a device, or to another node.

A small copy takes a GPU ten microseconds, and so does a few dozen calls' worth of Python. These are
for transfers with no options. Whatever is unusual or wrong gives False with nothing moved, and the
general way then takes the same transfer, and runs it or words its refusal.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from gpuferryd.config.settings import Settings
from gpuferryd.core.memory.device import INLINE_PAYLOAD_PIECES, Device, IndexedCopy, Mapping
from gpuferryd.core.memory.regions import Access, Part
from gpuferryd.core.memory.tokens import Tokens
from gpuferryd.core.planning.indexed import FEW_INDICES, Indexed, IndexedSide
from gpuferryd.core.planning.plan import Piece, RemotePlan
from gpuferryd.core.transfers.submission import Transfers
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.core.transfers.transport import Network

#: Starts a transfer of which all has been worked out but the values that it is given, the caller's
#: side first. For a piece those are each side's offset and size, and otherwise its index array.
Template: TypeAlias = Callable[[Transfer, Sequence[Any]], bool]


class PieceWithin:
    """The template for one piece within a device."""

    def __init__(
        self,
        device: Device,
        accesses: tuple[Access, Access],
        ours: Part,
        theirs: Part,
        putting: bool,
    ) -> None:
        self.device, self.accesses = device, accesses
        self._ours, self._theirs, self._putting = ours, theirs, putting
        self._apart = ours.alias - theirs.alias

    def locate(self, values: Sequence[int]) -> tuple[int, int, int] | None:
        """The piece's destination, source and size. None if it is out of bounds or overlaps."""
        (offset, size, other_offset, other_size), ours, theirs = values, self._ours, self._theirs
        inside = 0 < size <= ours.span - offset and size == other_size <= theirs.span - other_offset
        if not (inside and abs(self._apart + offset - other_offset) >= size):
            return None
        near, far = ours.address + offset, theirs.address + other_offset
        return (far, near, size) if self._putting else (near, far, size)

    def __call__(self, transfer: Transfer, values: Sequence[int]) -> bool:
        if not ((found := self.locate(values)) and transfer.try_use(self.accesses)):
            return False
        write, read, transfer.nbytes = found
        return self.device.start_piece(transfer, write, read, transfer.nbytes)


def _piece_to_another_node(
    network: Network, own: Access, ours: Part, mapping: Mapping, like: RemotePlan
) -> Template:
    """The other side's rights and bounds are for its owner's daemon to check."""
    accesses, putting, put_inline = (own, own), like.putting, network.inline_put(like)

    def start(transfer: Transfer, values: Sequence[int]) -> bool:
        offset, size, other_offset, other_size = values
        if not (0 < size == other_size <= ours.span - offset and transfer.try_use(accesses)):
            return False
        transfer.nbytes, transfer.remote, at = size, True, ours.address + offset
        if putting and put_inline(transfer, ((at, size),), other_offset):
            return True
        side = Piece(mapping, at, size)
        plan = RemotePlan(like.address, putting, side, like.token, like.part, other_offset)
        return network.start(transfer, plan)

    return start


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


def _indexed_template(
    accesses: tuple[Access, Access], nbytes: int, copy: IndexedCopy, putting: bool
) -> Template:
    start_copy, source, destination = copy.start, int(not putting), int(putting)

    def start(transfer: Transfer, values: Sequence[bytes]) -> bool:
        transfer.nbytes = nbytes
        return transfer.try_use(accesses) and start_copy(
            transfer, values[source], values[destination]
        )

    return start


class _IndexedToAnotherNode(IndexedCopy):
    """Checks a few indices, and runs the plan that they complete."""

    def __init__(
        self, network: Network, like: RemotePlan, near: IndexedSide, far: IndexedSide
    ) -> None:
        """`like` is the plan of such a transfer, and has these sides."""
        super().__init__(*((near, far) if like.putting else (far, near)))
        self._network, self._like, self._near = network, like, near
        few = like.putting and near.pieces <= INLINE_PAYLOAD_PIECES
        self._put_inline = network.inline_put(like) if few else None

    def start(self, transfer: Transfer, source: bytes, destination: bytes) -> bool:
        if not (indices := self._checked(source, destination)):
            return False
        transfer.remote, like, form = True, self._like, self._near.form
        if self._put_inline and self._put_inline(transfer, form.runs(indices[0]), destination):
            return True
        assert like.indexed is not None
        near, far = (source, destination) if like.putting else (destination, source)
        side = IndexedSide(form, near, self._near.width)
        index = Indexed(0, like.token, like.indexed.form, far, like.indexed.width)
        plan = RemotePlan(like.address, like.putting, side, like.token, indexed=index)
        return self._network.start(transfer, plan)


class Shortcuts:
    """It owns nothing. Whoever asks for a template keeps it, and that keeps no rights alive."""

    def __init__(self, settings: Settings, tokens: Tokens, transfers: Transfers) -> None:
        self._tokens, self._transfers = tokens.live, transfers
        self._address_of = tokens.remote_address
        self._allowed = "local" in settings.transports

    def piece(
        self, transfer: Transfer, putting: bool, piece: Sequence[int], token: str
    ) -> Template | None:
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
        if not (mapping := ours.mapping):
            return None
        if not (other and theirs):  # The token is no live one of this node.
            if not (address := self._address_of(token)):
                return None
            like = RemotePlan(address, putting, Piece(mapping, ours.address, 0), token, other_part)
            return _piece_to_another_node(self._transfers.network, own, ours, mapping, like)
        allowed = self._allowed and (other.write if putting else other.read)
        if not (allowed and mapping.device is theirs.device):
            return _piece_by_the_general_way(self._transfers, putting, piece, token)
        return PieceWithin(mapping.device, (own, other), ours, theirs, putting)

    def indexed(
        self, transfer: Transfer, putting: bool, ours: Indexed, theirs: Indexed
    ) -> Template | None:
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
        return _indexed_template((own, other), sides[0].nbytes, copy, putting) if copy else None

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
        plan = RemotePlan(address, putting, sides[0], theirs.token, indexed=theirs)
        copy = _IndexedToAnotherNode(self._transfers.network, plan, *sides)
        return _indexed_template((own, own), sides[0].nbytes, copy, putting)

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
