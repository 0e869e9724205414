"""One prepared transfer, and the table of a client's."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from gpuferry.errors import NotFound
from gpuferryd.core.clients.client import Client
from gpuferryd.core.memory.regions import Access
from gpuferryd.core.planning.plan import Piece, Plan, RemotePlan
from gpuferryd.core.planning.selection import Selection
from gpuferryd.core.transfers.about import About
from gpuferryd.core.transfers.request import Options
from gpuferryd.core.transfers.submission import Checked
from gpuferryd.core.transfers.transfer import Transfer
from gpuferryd.core.transfers.transport import Transport
from gpuferryd.runtime.checks import CheckBudget

#: Gives the caller's own selections, and then those of the other side.
Decode = Callable[[CheckBudget], tuple[Sequence[Selection], Sequence[Selection]]]


class Prepared:
    """A plan, with the rights that it was checked against. It keeps none of those alive.

    It owns what its transport has kept for it, and a charge to its client's budget. They go when it
    has been released and its last transfer has ended.
    """

    def __init__(
        self,
        planning: Transfer,
        checked: Checked,
        options: Options,
        transport: Transport[Any],
        plan: Plan | RemotePlan,
        held: ExitStack,
        guarded: set[str],
    ) -> None:
        self.putting, self.options = checked.putting, options
        self.transport, self.plan = transport, plan
        #: Frees all that is kept for it, once it has been released and no transfer runs it.
        self.held = held
        self.address, self.others = checked.address, checked.others
        self.nbytes, self.about, self.skipped = planning.nbytes, planning.about, planning.skipped
        self.accesses: Sequence[Access] = list({*checked.own, *checked.others})
        #: Tokens with a time to live. The timer that ends one may be late, so each start looks.
        pairs = zip(checked.theirs, checked.others, strict=False)
        self.expiring = {selection.token for selection, access in pairs if access.expires}
        #: Tokens whose `Guard` must see each start.
        self.guarded = guarded
        self.has_options = options != Options(label=options.label)
        #: A start has nothing to count or to tell another node, and so may be launched early.
        self.is_plain = not (self.has_options or guarded or (options.label and self.address))
        self.shortcut = _shortcut(plan) if isinstance(plan, Plan) else None
        self.running, self._released = 0, False

    def run_by(self, transfer: Transfer) -> None:
        """It now stays until that transfer has ended."""
        transfer.use(self.accesses)
        transfer.nbytes, transfer.plan_owner = self.nbytes, self
        self.running += 1

    def transfer_ended(self) -> None:
        self.running -= 1
        if self._released and not self.running:
            self.held.close()

    def release(self) -> None:
        self._released = True
        if not self.running:
            self.held.close()


class Unplanned(NamedTuple):
    """One that a client has brought back from an earlier daemon, until it has a plan again.

    Planning may have to wait for a token's owner, or fail. Meanwhile each start is a plain
    transfer, which waits or fails for itself.
    """

    putting: bool
    options: Options
    decode: Decode
    #: Gives back its charge to the client's budget.
    release: Callable[[], None]

    @property
    def has_options(self) -> bool:
        return self.options != Options()

    @property
    def is_plain(self) -> bool:
        return not self.has_options

    @property
    def about(self) -> About:
        return About(self.putting, self.options.label)


def _shortcut(plan: Plan) -> Callable[[Transfer], bool] | None:
    """What starts a plan within one device, with none of a transport's choices."""
    if plan.resident:
        return plan.resident.start
    source, destination = plan.source, plan.destination
    if not (isinstance(source, Piece) and isinstance(destination, Piece)):
        return None
    start, write, read = source.device.start_piece, destination.address, source.address
    within = source.device is destination.device
    return (lambda transfer: start(transfer, write, read, source.size)) if within else None


class PreparedTable:
    """One client's, by their numbers. It is kept in `Client.state`."""

    def __init__(self) -> None:
        self.planned: dict[int, Prepared] = {}
        #: Those that it has brought back from an earlier daemon, and that have no plan yet.
        self.unplanned: dict[int, Unplanned] = {}

    def find(self, number: int) -> Prepared | Unplanned:
        if found := self.planned.get(number) or self.unplanned.get(number):
            return found
        raise NotFound(f"prepared: {number} has been released, or is not this client's")

    def release(self, number: int) -> None:
        if prepared := self.planned.pop(number, None) or self.unplanned.pop(number, None):
            prepared.release()


def release_all(client: Client) -> None:
    table = client.state(PreparedTable)
    for number in [*table.planned, *table.unplanned]:
        table.release(number)
