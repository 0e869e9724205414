"""Regions, their parts, and the rights by which they are reached."""

import asyncio
import itertools
from contextlib import ExitStack
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING

from gpuferry._shared.array_spec import ArraySpec
from gpuferry._shared.packing import ties
from gpuferry.errors import Error
from gpuferryd.core.memory.device import Mapping
from gpuferryd.core.memory.notifications import Mailbox, Sender
from gpuferryd.core.transfers.about import ClientRecord
from gpuferryd.core.transfers.transfer import Transfer, ended

if TYPE_CHECKING:
    from gpuferryd.core.planning.expected import Expected
    from gpuferryd.core.planning.indexed import Form, IndexedPlans
    from gpuferryd.core.planning.pairing import Selected
    from gpuferryd.core.planning.plan import Plan, TransferSide
    from gpuferryd.core.planning.selection import Selection, Step


class Part:
    """An array whose every byte is known to lie inside its mapping. An empty one has none."""

    __slots__ = (
        "address",
        "alias",
        "device",
        "label",
        "mapping",
        "name",
        "position",
        "span",
        "spec",
    )

    def __init__(
        self,
        position: int,
        name: str,
        spec: ArraySpec,
        mapping: Mapping | None = None,
        offset: int = 0,
        base: int = 0,
        label: str = "",
    ) -> None:
        """Its first element is `offset` bytes into the mapping, whose alias is `base`."""
        self.position, self.name, self.spec, self.mapping = position, name, spec, mapping
        self.device = mapping.device if mapping else None
        #: Its device as its owner calls it, such as "cuda:1". The daemon may count GPUs otherwise.
        self.label = label
        #: The size that spans must stay within, or -1 since a part with gaps takes no spans.
        self.span = spec.nbytes if spec.contiguous else -1
        self.address = mapping.address + offset if mapping else 0
        #: Like the address, but equal for the same byte even if it is mapped twice.
        self.alias = base + offset

    def __str__(self) -> str:
        return f"part {self.name!r}" if self.name else f"part {self.position}"


class RegionShape:
    """The parts that an access shows, which is all that planning knows of a region."""

    _numbers = itertools.count(1)

    def __init__(self, parts: list[Part]) -> None:
        self.number, self.parts = next(self._numbers), parts
        self.by_name = {part.name: part for part in parts if part.name}
        #: The plan for putting all of it to another shape, with that shape's number.
        self.last_plan: tuple[int, Plan] | None = None
        #: What is known about indexing it; see `IndexedPlans`.
        self.forms: dict[tuple[int, ...], Form | None] = {}

    def ties(self) -> tuple[int | None, ...]:
        """For each part, the position of an earlier one that is the very same array."""
        return ties([part.mapping and (part.alias, part.spec) for part in self.parts])

    @cached_property
    def has_ties(self) -> bool:
        """Whether two parts begin at the same byte."""
        aliases = [part.alias for part in self.parts if part.mapping]
        return len(set(aliases)) < len(aliases)

    @cached_property
    def alike(self) -> list[tuple[int, Part]]:
        """For each run of parts with one array spec: how many they are, and the first."""
        runs = (list(run) for _, run in itertools.groupby(self.parts, lambda part: part.spec))
        return [(len(run), run[0]) for run in runs]

    @cached_property
    def summary(self) -> tuple[int, list[str]]:
        """The size of its parts, where tied ones count once, and the names of their devices."""
        sizes = {(part.alias, part.spec): part.spec.nbytes for part in self.parts}
        return sum(sizes.values()), sorted({it.device.name for it in self.parts if it.device})


class Access(Sender):
    """The rights of a region's owner, or of one token. Transfers reach memory only through one.

    It knows the transfers that use it, so that ending it can stop them and wait until they are
    quiet. The owner's ends with its region; `Tokens` ends the others.
    """

    #: Whose region it is.
    owner: ClientRecord

    def __init__(
        self, region_number: int, shape: RegionShape, mailbox: Mailbox, read: bool, write: bool
    ) -> None:
        self.region_number, self.shape, self.mailbox = region_number, shape, mailbox
        self.read, self.write = read, write
        self.transfers: set[Transfer] = set()
        #: The loop's time at which a token expires; 0 for never.
        self.expires = 0.0
        self.expiry: asyncio.TimerHandle | None = None
        #: Why it has ended.
        self.ended: Error | None = None

    # The access of a guarded token overrides these, to reach only some of its region.

    @property
    def shown(self) -> RegionShape:
        """The parts that its holders are told of."""
        return self.shape

    def select(self, selection: "Selection") -> "tuple[RegionShape, Selection]":
        """What a holder's selection means in the region itself."""
        return self.shape, selection

    def select_step(self, step: "Step") -> "tuple[RegionShape, Step]":
        return self.shape, step

    def check_pairing(self, other: "Selected", selection: "Selection", writing: bool) -> None:
        """Raises if the two sides do not pair as its holders see them."""

    def side_for(
        self, expected: "Expected", writing: bool, plans: "IndexedPlans"
    ) -> "TransferSide | None":
        """Its side of another node's transfer, if it can tell that without the planner."""
        return None

    def count(self, transfer: Transfer) -> None:
        """A transfer is about to use it. It may raise, or join that transfer's `observers`."""

    def has_expired(self) -> bool:
        """The timer that ends a token may be late, so each use of one with `expires` asks this."""
        return 0 < self.expires <= asyncio.get_running_loop().time()

    def notify(self, payload: bytes) -> None:
        self.mailbox.reserve(self, payload)
        self.mailbox.deliver(self, payload)

    def stop(self, error: Error) -> None:
        self.ended = error
        for transfer in self.transfers:
            transfer.stop(error)


class Region:
    """A client's registered arrays. It owns their mappings and tokens until `Registry.close`."""

    def __init__(
        self, number: int, owner: ClientRecord, parts: list[Part], mailbox: Mailbox, held: ExitStack
    ) -> None:
        self.number, self.mailbox = number, mailbox
        #: Gives back the budgets and the mappings.
        self.held = held
        self.own = Access(number, RegionShape(parts), mailbox, read=True, write=True)
        self.own.owner = owner
        self.tokens: dict[str, Access] = {}
        #: What its tokens begin with. There are several if the daemon's address has changed.
        self.prefixes: set[str] = set()
        #: Tokens that have ended while transfers through them had not.
        self.draining: dict[str, Access] = {}
        self.opened = monotonic()


async def quiet(accesses: list[Access]) -> None:
    """Wait until no transfer uses these. They must have ended, so that no new one can."""
    for access in accesses:
        await ended(access.transfers)
