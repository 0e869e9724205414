"""Start the commonest transfers in the fewest steps: within a device, or to another node.

A small copy takes a GPU ten microseconds, and so does a few dozen calls' worth of Python. These are
for transfers with no options. Whatever is unusual or wrong gives False with nothing moved, and the
general way then takes the same transfer, and runs it or words its refusal.
"""

import asyncio
from collections.abc import Sequence
from functools import partial

from gpuferryd.config.settings import Settings
from gpuferryd.core.memory.device import IndexedCopy
from gpuferryd.core.memory.regions import Access
from gpuferryd.core.memory.tokens import Tokens
from gpuferryd.core.planning.indexed import FEW_INDICES, Indexed, IndexedSide
from gpuferryd.core.planning.plan import Piece, RemotePlan
from gpuferryd.core.transfers.submission import Transfers
from gpuferryd.core.transfers.transfer import Transfer

_new = tuple.__new__  # A named tuple's own constructor is written in Python.


class Template:
    """An indexed transfer with all worked out but its indices' values. It keeps no rights alive."""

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


class _ToAnotherNode(IndexedCopy):
    """Checks a few indices, and runs the plan that they complete."""

    def __init__(
        self, transfers: Transfers, plan: RemotePlan, near: IndexedSide, far: IndexedSide
    ) -> None:
        """The `plan` is of such a transfer, and has these sides."""
        super().__init__(*((near, far) if plan.putting else (far, near)))
        self._transfers, self._plan, self._near = transfers, plan, near

    def start(self, transfer: Transfer, source: bytes, destination: bytes) -> bool:
        first, putting = self._plan, self._plan.putting
        if not (first.indexed and self._checked(source, destination)):
            return False
        near, far = (source, destination) if putting else (destination, source)
        side = IndexedSide(self._near.form, near, self._near.width)
        index = _new(Indexed, (0, first.token, first.indexed.form, far, first.indexed.width))
        plan = _new(RemotePlan, (first.address, putting, side, first.token, 0, 0, b"", index, 0))
        transfer.remote = True
        return self._transfers.network.start(transfer, plan)


class Shortcuts:
    """It owns nothing. Whoever asks for a template keeps it."""

    def __init__(self, settings: Settings, tokens: Tokens, transfers: Transfers) -> None:
        self._tokens, self._transfers = tokens.live, transfers
        self._address_of = tokens.remote_address
        self._allowed, self._now = "local" in settings.transports, asyncio.get_running_loop().time

    def start_piece(
        self, transfer: Transfer, putting: bool, piece: Sequence[int], token: str
    ) -> bool:
        """Takes the arguments of `Transfers.start_piece`, and may raise as that does."""
        size, region, part, offset, other_region, other_part, other_offset = piece
        regions = transfer.client.regions
        try:
            own = regions[region].own
            ours = own.shape.parts[part]
            other = self._tokens.get(token) if token else regions[other_region].own
            theirs = other and other.shape.parts[other_part]
        except LookupError:
            return False
        if not (0 < size <= ours.span - offset and ours.mapping):
            return False
        transfer.nbytes, near = size, ours.address + offset
        if not (other and theirs):  # The token is no live one of this node.
            if not (address := self._address_of(token)):
                return False
            transfer.use((own,))
            transfer.remote, side = True, Piece(ours.mapping, near, size)
            fields = address, putting, side, token, other_part, other_offset, b"", None, 0
            return self._transfers.network.start(transfer, _new(RemotePlan, fields))
        if not (self._allowed and (other.write if putting else other.read)):
            return False
        if size > theirs.span - other_offset or (other.expires and other.expires <= self._now()):
            return False
        device, apart = ours.mapping.device, abs(ours.alias + offset - theirs.alias - other_offset)
        if device is not theirs.device or apart < size:
            return False
        transfer.use((own, other))
        if putting:
            return device.start_piece(transfer, theirs.address + other_offset, near, size)
        return device.start_piece(transfer, near, theirs.address + other_offset, size)

    def template(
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
        return Template(own, other, sides[0].nbytes, copy) if copy else None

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
        return Template(own, own, sides[0].nbytes, _ToAnotherNode(self._transfers, plan, *sides))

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
