"""Start the commonest transfers within a device in the fewest steps, with no plan.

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
from gpuferryd.core.planning.indexed import Indexed
from gpuferryd.core.transfers.submission import Transfers
from gpuferryd.core.transfers.transfer import Transfer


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


class Shortcuts:
    """It owns nothing. Whoever asks for a template keeps it."""

    def __init__(self, settings: Settings, tokens: Tokens, transfers: Transfers) -> None:
        self._tokens, self._transfers = tokens.live, transfers
        self._allowed, self._now = "local" in settings.transports, asyncio.get_running_loop().time

    def start_piece(
        self, transfer: Transfer, putting: bool, piece: Sequence[int], token: str
    ) -> bool:
        """Takes the arguments of `Transfers.start_piece`."""
        size, region, part, offset, other_region, other_part, other_offset = piece
        regions = transfer.client.regions
        if not self._allowed or (token and token not in self._tokens):
            return False
        try:
            own = regions[region].own
            other = self._tokens[token] if token else regions[other_region].own
            ours, theirs = own.shape.parts[part], other.shape.parts[other_part]
        except LookupError:
            return False
        if not (other.write if putting else other.read):
            return False
        if other.expires and other.expires <= self._now():
            return False
        if not 0 < size <= ours.span - offset or size > theirs.span - other_offset:
            return False
        device, apart = ours.device, abs(ours.alias + offset - theirs.alias - other_offset)
        if device is not theirs.device or apart < size:
            return False
        transfer.use((own, other))
        transfer.nbytes, near, far = size, ours.address + offset, theirs.address + other_offset
        assert device is not None
        if putting:
            return device.start_piece(transfer, far, near, size)
        return device.start_piece(transfer, near, far, size)

    def template(
        self, transfer: Transfer, putting: bool, ours: Indexed, theirs: Indexed
    ) -> Template | None:
        """For this transfer, and any that differs from it only in its indices' values."""
        regions = transfer.client.regions
        if not (self._allowed and (region := regions.get(ours.region))):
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

    def _doubted(
        self,
        putting: bool,
        ours: Indexed,
        theirs: Indexed,
        transfer: Transfer,
        source: bytes,
        destination: bytes,
    ) -> None:
        near, far = (source, destination) if putting else (destination, source)
        sides = ours._replace(indices=bytes(near)), theirs._replace(indices=bytes(far))
        self._transfers.start_indexed(transfer, putting, *sides)
